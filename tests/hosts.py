"""`edgectl serve` for tests, and the etcd, registry and certificates that a pool needs."""

import http.client
import itertools
import json
import os
import re
import secrets
import select
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from support import TIMEOUT, eventually, need, tool

from edgectl._internal import places
from edgectl._internal.build import bundle, chain, platforms
from edgectl._internal.cli import main
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake
from edgectl.testing import Client

KEYED = r'"(caplets|tls)"'
# For etcdctl: they make etcd ask for a login, and give the user `edge` a pool's keys.
ETCD_LOGIN_COMMANDS = (
    "user add root:other",
    "user add edge:sesame",
    "role add edge",
    "role grant-permission edge --prefix readwrite /edgectl/",
    "user grant-role edge edge",
    "auth enable",
)


def loopback():
    return f"127.{secrets.randbelow(127) + 128}.{secrets.randbelow(256)}.1"


def cli(*arguments, status=0, **env):
    """Runs a command in this process. Returns its output, or its errors if it should fail."""
    env = {f"EDGECTL_{name.upper()}": str(value) for name, value in env.items()}
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    cli.said = result.stderr
    return result.stderr if status else result.stdout


def bundled(path, isolation):
    """Builds a chainN.yaml in this process, which has the toolchain imported already, and with
    only the images for that isolation. `edgectl run` gets any other file as it is, and so too a
    chain that has a mistake, or may have keys, which a bundle would leave behind.
    """
    file, images = Path(path), platforms.for_isolation
    if re.fullmatch(r"chain\d+\.yaml", file.name) and not re.search(KEYED, file.read_text()):
        with suppress(Mistake):
            loaded = chain.load(file)
            wanted = loaded.file.isolation.replace("auto", isolation)
            with mock.patch.object(platforms, "for_isolation", lambda _, it: images(wanted, it)):
                return bundle.seal(loaded).write(None)
    return path


def certificate(folder, name, *addresses):
    """A self-signed one, which is its own authority."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    names = ",".join([f"DNS:{name}", *(f"IP:{it}" for it in addresses)])
    tool(
        *("openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-newkey", "ec"),
        *("-pkeyopt", "ec_paramgen_curve:P-256", "-addext", f"subjectAltName={names}"),
        *("-out", cert, "-keyout", key),
    )
    return {"cert": str(cert), "key": str(key)}


class Program(ExitStack):
    def __init__(self, log, command, env=None):
        super().__init__()
        self.log, self.command, self.env, self.process = log, list(map(str, command)), env, None
        log.touch()
        self.callback(self.kill)

    def spawn(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.env,
            )

    def kill(self):
        if self.process:
            with self.process:
                self.process.kill()


class Edgectl(Program):
    """A command that serves, with a home of its own and the tests' cache."""

    def __init__(self, home, arguments, prefix=()):
        self.home = home
        places.cache().mkdir(parents=True, exist_ok=True)
        home.mkdir(exist_ok=True)
        (home / "cache").symlink_to(places.cache())
        command = [*prefix, sys.executable, "-Pm", "edgectl", *arguments]
        env = {**os.environ, "EDGECTL_HOME": str(home)}
        super().__init__(home.with_name(f"{home.name}.log"), command, env)

    def await_ready(self):
        assert select.select([self.process.stdout], [], [], 24 * TIMEOUT)[0]
        assert self.process.stdout.readline().startswith(b"ready"), self.log.read_text()
        return self

    def start(self):
        self.spawn()
        return self.await_ready()

    def cli(self, *arguments, **more):
        return cli(*arguments, home=self.home, **more)


class Node(Edgectl):
    """`settings` are those of its file. Without an interface, it gets an address of its own."""

    def __init__(self, folder, name="edge", prefix=(), **settings):
        self.name, self.address = name, settings.get("bind", loopback())
        self.file, self.api = folder / f"{name}.yaml", Api(folder / name / "run")
        place = {} if "interface" in settings else {"bind": self.address}
        self.settings = {"name": name, "isolation": "process", "workers": 2, **place, **settings}
        self.settings.setdefault("stop_delay", "0s")
        self._sources = itertools.count(int(ip_address("127.1.0.1")))
        super().__init__(folder / name, ["serve", self.file], prefix)
        self.callback(self._check_log)

    def _check_log(self):
        text = self.log.read_text()
        print(text[-20_000:], file=sys.stderr)
        assert "Traceback" not in text

    def spawn(self):
        self.file.write_text(json.dumps(self.settings))
        super().spawn()

    def stop(self):
        with self.process:
            self.process.terminate()
        assert self.process.returncode == 0

    def agent_pid(self):
        """The process that was started is the supervisor. The agent is the daemon's parent."""
        stat = Path(f"/proc/{self.api.status()['pid']}/stat").read_text()
        return int(stat.rpartition(")")[2].split()[1])

    def json(self, *arguments, **more):
        return json.loads(self.cli(*arguments, "--json", **more))

    def background(self, *arguments):
        command = [sys.executable, "-Pm", "edgectl", *map(str, arguments)]
        return subprocess.Popen(
            command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def row(self, name="test"):
        return next((it for it in self.api.status()["chains"] if it["name"] == name), None)

    def deployment(self, name="default/test"):
        return self.api.get(f"/v1/chains/{name}")

    def metrics(self):
        """Their names, each with its type."""
        with self.api.request("GET", "/v1/metrics") as response:
            return re.findall(r"# TYPE (.+)", response.read().decode())

    def samples(self):
        """The metrics' values, by name and then the labels' values in the labels' order."""
        with self.api.request("GET", "/v1/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (it.name, *(value for _, value in sorted(it.labels.items()))): it.value
            for family in families
            for it in family.samples
        }

    def records(self, message):
        """The lines of its log that have this message. Every line must be JSON."""
        records = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [it for it in records if it["message"] == message]

    def socket(self, port=7000, kind=socket.SOCK_DGRAM, source=None):
        sock = self.enter_context(socket.socket(type=kind))
        sock.settimeout(TIMEOUT)
        sock.bind((source or str(ip_address(next(self._sources))), 0))
        sock.connect((self.address, port))
        return sock

    def client(self, port=7000):
        return Client(self.socket(port))

    def word(self, port=7000):
        """What a new client of version.c is told."""
        client = self.client(port)
        with client.socket:
            word, count = client.request(b"").decode().split()
        assert count == "1"
        return word


class Service(Program):
    def __init__(self, log, command, address, prefix):
        need(shutil.which(command[0]), f"{command[0]} is not installed")
        super().__init__(log, [*prefix, "sh", "-c", 'exec "$@" >&2', "sh", *command])
        self.address = address

    def await_ready(self):
        def listens():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(OSError), socket.create_connection(self.address, 1):
                return True

        eventually(listens)
        return self

    def start(self):
        self.spawn()
        return self.await_ready()


def etcd(folder, address, prefix=(), pair=None, options=(), cluster=()):
    """`cluster` has the addresses of all its members, if there are several."""
    url, peer = f"http{'s' * bool(pair)}://{address}:2379", f"http://{address}:2380"
    members = ",".join(f"{it}=http://{it}:2380" for it in cluster or [address])
    command = [
        *("etcd", "--name", address, "--data-dir", folder / "etcd", "--listen-client-urls", url),
        *("--advertise-client-urls", url, "--listen-peer-urls", peer),
        *("--initial-advertise-peer-urls", peer, "--initial-cluster", members),
        *("--heartbeat-interval", 20, "--election-timeout", 500 if cluster else 100),
        *options,
        *(("--cert-file", pair["cert"], "--key-file", pair["key"]) if pair else ()),
    ]
    service = Service(folder / "etcd.log", command, (address, 2379), prefix)
    service.url = url
    return service


def registry(folder, address, prefix=(), pair=None, auth=None):
    tls = {"tls": {"certificate": pair["cert"], "key": pair["key"]}} if pair else {}
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}},
        "http": {"addr": f"{address}:5000", **tls},
        **({"auth": auth} if auth else {}),
    }
    (file := folder / "registry.yaml").write_text(json.dumps(settings))
    service = Service(
        folder / "registry.log", ["docker-registry", "serve", file], (address, 5000), prefix
    )
    service.url = f"http{'s' * bool(pair)}://{address}:5000/edge/bundles"
    return service


def health(address, path="/health"):
    with closing(http.client.HTTPConnection(address, timeout=4 * TIMEOUT)) as connection:
        connection.request("GET", path)
        answer = connection.getresponse()
        word = answer.read().decode().strip()
    assert answer.status == (200 if word == "ready" else 503)
    return word


def poke(client):
    with client.socket:
        client.send(b"")


class Traffic(threading.Thread):
    """Calls `ask` again and again, and keeps what came of it: an answer, or the error."""

    def __init__(self, ask, pause=0.005):
        super().__init__()
        self.ask, self.pause, self.answers, self._done = ask, pause, [], threading.Event()

    def run(self):
        for _ in range(100_000):
            try:
                self.answers.append(self.ask())
            except Exception as error:
                self.answers.append(error)
            if self._done.wait(self.pause):
                return

    def __enter__(self):
        self.start()
        eventually(lambda: self.answers)
        return self

    def __exit__(self, *_):
        count = len(self.answers)
        eventually(lambda: len(self.answers) > count + 1)
        self._done.set()
        self.join()
