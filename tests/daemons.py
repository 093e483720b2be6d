"""Daemons of a host pool that a test drives by their control sockets, with no agents or etcd."""

import datetime
import hashlib
import http.client
import json
import socket
import subprocess
import threading
import time
from contextlib import closing, suppress

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from support import TIMEOUT

from edgectl._internal import daemon

SECOND = 10**9


def dns_name(host):
    return hashlib.sha256(host.encode()).hexdigest()[:32] + ".host.edgectl"


class Authority:
    def __init__(self):
        self.key = Ed25519PrivateKey.generate()
        self.pem = self.sign("authority", self.key, x509.BasicConstraints(True, 0))

    def sign(self, subject, key, extension):
        names = (x509.Name.from_rfc4514_string(f"CN={it}") for it in ("authority", subject))
        period = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
        builder = x509.CertificateBuilder(*names, key.public_key(), 1, *period)
        certificate = builder.add_extension(extension, True).sign(self.key, None)
        return certificate.public_bytes(Encoding.PEM).decode()

    def issue(self, host):
        """The fields of /peers that say who a host is."""
        key = Ed25519PrivateKey.generate()
        cert = self.sign(host, key, x509.SubjectAlternativeName([x509.DNSName(dns_name(host))]))
        key = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
        return {"name": host, "ca": self.pem, "cert": cert, "key": key}


class Refused(Exception):
    pass


class Daemon:
    """One host, whose chains listen at `address`."""

    def __init__(self, folder, name, address, authority, prefix=(), **options):
        self.folder, self.name, self.address = folder / name, name, address
        self.folder.mkdir()
        options = {"workers": 1, "isolation": "process", "bind": address, **options}
        options |= {"cache": self.folder / "cache", "runtime_folder": self.folder}
        self.command = [*prefix, daemon.program(), "run", *daemon.options(options)]
        self.processes = []
        self.process = self.spawn()
        self.identity, self.chains = authority.issue(name), 0
        self.port = self.post("/peers", listen=f"{address}:0", **self.identity)["port"]
        self.renew()

    def spawn(self, *arguments):
        with (self.folder / "stderr").open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen([*self.command, *arguments], **pipes)
        self.processes.append(process)
        assert "auto" in json.loads(process.stdout.readline())
        return process

    def reload(self):
        """Has a successor take over, and returns its report."""
        self.process = self.spawn("--take-over")
        self.process.stdin.write(b"go\n")
        self.process.stdin.flush()
        report = json.loads(self.process.stdout.readline())
        assert "error" not in report, report
        return report

    def close(self):
        for process in self.processes:
            with process:
                process.kill()

    def request(self, route, body=None):
        with closing(http.client.HTTPConnection("edged")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(4 * TIMEOUT)
            connection.sock.connect(str(self.folder / "control.sock"))
            connection.request("POST" if body else "GET", route, body)
            response = connection.getresponse()
            answer = json.load(response)
        if response.status != 200:
            raise Refused(answer["error"])
        return answer

    def post(self, route, /, **body):
        return self.request(route, json.dumps(body))

    def renew(self, seconds=3600):
        now = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        self.post("/lease", until_ns=now + int(seconds * SECOND))

    def define(self, chain, host, epoch, **more):
        """Gives all of a chain's partitions to one host, or to none."""
        owner = host and {"host": host, "epoch": epoch, **more}
        self.post(
            "/keyspace",
            chain=chain if "/" in chain else f"default/{chain}",
            store_id="first",
            secret=hashlib.sha256(chain.encode()).hexdigest(),
            session_lifetime_ns=3600 * SECOND,
            new_session_lifetime_ns=60 * SECOND,
            owners=[owner] * 64,
        )

    def serve(self, bundle):
        self.chains += 1
        load = {"bundle": str(bundle), "secrets": {}, "number": self.chains, "is_trial": False}
        self.post("/switch", slot=self.post("/load", **load)["slot"])

    def connect(self, port=7000, source="127.1.2.3"):
        return socket.create_connection((self.address, port), TIMEOUT, (source, 0))

    def status(self):
        return self.request("/v1/status")

    def row(self, chain):
        return next(it for it in self.status()["chains"] if it["name"] == chain)

    def peers(self):
        return self.status()["peers"]

    def failures(self, cause):
        return self.peers()["failures"][cause]

    def counts(self, chain):
        return self.peers()["chains"][f"default/{chain}"]

    def log(self):
        return "\n".join(it["text"] for it in self.request("/v1/logs?after=0"))


class Cable:
    """A TCP relay to a daemon's listener, which cuts each connection after `cut_every` bytes."""

    def __init__(self, host):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.target = (host.address, host.port)
        self.cut_every, self.cuts, self.sockets = None, 0, []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(self.target)
                self.sockets += near, far
                for ends in (near, far), (far, near):
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, sink):
        carried = 0
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                carried += len(data)
                if self.cut_every and carried > self.cut_every:
                    sink.sendall(data[: len(data) // 2])
                    self.cuts += 1
                    break
                sink.sendall(data)
        self.shut_down(source, sink)

    def shut_down(self, *sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shut_down(self.listener, *self.sockets)
        for each in self.listener, *self.sockets:
            each.close()
