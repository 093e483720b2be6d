"""A real S3 store for tests, SeaweedFS, and a proxy in front of it that has faults on demand."""

import hashlib
import hmac
import http.client
import http.server
import json
import secrets
import socket
import socketserver
import threading
import time
from collections import namedtuple
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode
from xml.etree import ElementTree

from hosts import Service, loopback
from support import TIMEOUT, eventually

BUCKET, REGION = "edge", "us-east-1"
DOMAIN = "s3.test"  # the store also takes requests for BUCKET.DOMAIN
SERVERS = ("master", "volume", "filer", "s3")
CONDITIONS = ("if-match", "if-none-match")
Answer = namedtuple("Answer", "status headers body")
Exchange = namedtuple("Exchange", "source method target status")


def _local_sockets(port):
    """The Unix sockets of a SeaweedFS server. Their folder is fixed, and their names have only the
    port, so two stores with the same ports would reach each other's servers, from any namespace.
    """
    names = [f"{it}-{end}" for it in SERVERS for end in (port, f"grpc-{port + 10_000}")]
    return [Path(f"/tmp/seaweedfs-{name}.sock") for name in names]


def _unused_ports():
    """A port for each server. Its gRPC port is 10,000 higher, and still not an ephemeral one."""
    while True:
        first = 10_000 + secrets.randbelow(2_500) * len(SERVERS)
        ports = {name: first + n for n, name in enumerate(SERVERS)}
        if not any(path.exists() for port in ports.values() for path in _local_sockets(port)):
            return ports


class ObjectStore(Service):
    """SeaweedFS with one bucket and one login, in `folder`. It keeps its data over a `kill`."""

    def __init__(self, folder, address=None, prefix=()):
        address, ports = address or loopback(), _unused_ports()
        self.access_key, self.secret_key = secrets.token_hex(8), secrets.token_hex(20)
        (data := folder / "seaweedfs").mkdir()
        login = {"accessKey": self.access_key, "secretKey": self.secret_key}
        actions = ["Admin", "Read", "List", "Write"]
        identity = {"name": "edge", "credentials": [login], "actions": actions}
        (logins := data / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            "dir": data,
            "ip": address,
            "ip.bind": address,
            **{f"{name}.port": port for name, port in ports.items()},
            "master.telemetry": "false",
            "master.peers": "none",  # which skips the election
            "master.volumeSizeLimitMB": 64,
            "volume.max": 64,
            "volume.minFreeSpace": "64MiB",
            "s3": "true",
            "s3.config": logins,
            "s3.domainName": DOMAIN,
            "s3.iam": "false",
            "s3.port.iceberg": 0,
        }
        command = ["weed", "-logtostderr=true", "server"]
        command += [f"-{name}={value}" for name, value in options.items()]
        # This makes volumes one at a time, not seven.
        prefix = [*prefix, "env", "WEED_MASTER_VOLUME_GROWTH_COPY_1=1"]
        super().__init__(folder / "seaweedfs.log", command, (address, ports["s3"]), prefix)
        self._ports, self.url = ports, f"http://{address}:{ports['s3']}"

    def kill(self):
        super().kill()
        for port in self._ports.values():
            for path in _local_sockets(port):
                path.unlink(missing_ok=True)

    def await_ready(self):
        """Waits until the bucket takes writes, which is 15 s after `spawn`. SeaweedFS 4.18 takes
        one write at once, which makes a volume, and then holds all others for that warm-up.
        """

        def takes_writes():
            self.request("PUT", f"/{BUCKET}")
            statuses = [self.request("PUT", f"/{BUCKET}/ready", b"ready").status for _ in range(2)]
            return statuses == [200, 200]

        super().await_ready()
        eventually(takes_writes, timeout=60)
        self.delete("ready")
        return self

    def settings(self, **more):
        """What a client needs, by the names in the daemon's `/object-store`."""
        login = {"access_key": self.access_key, "secret_key": self.secret_key}
        place = {"endpoint": self.url, "region": REGION, "bucket": BUCKET, "path_style": True}
        return {**place, **login, **more}

    def sign(self, method, target, headers, body):
        """The headers of a request, in lower case, with a new Signature Version 4."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        digest = hashlib.sha256(body).hexdigest()
        headers = {name.lower(): value for name, value in headers.items()}
        headers |= {"x-amz-date": now, "x-amz-content-sha256": digest}
        names = sorted(it for it in headers if it == "host" or it.startswith("x-amz-"))
        path, _, query = target.partition("?")
        query = urlencode(sorted(parse_qsl(query, keep_blank_values=True)), quote_via=quote)
        lines = "".join(f"{name}:{headers[name]}\n" for name in names)
        canonical = "\n".join([method, path, query, lines, ";".join(names), digest])
        scope = [now[:8], REGION, "s3", "aws4_request"]
        text = ["AWS4-HMAC-SHA256", now, "/".join(scope)]
        text.append(hashlib.sha256(canonical.encode()).hexdigest())
        signature = f"AWS4{self.secret_key}".encode()
        for part in [*scope, "\n".join(text)]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.access_key}/{'/'.join(scope)},"
            f"SignedHeaders={';'.join(names)},Signature={signature.hex()}"
        )
        return headers

    def request(self, method, target, body=b"", headers=(), address=None):
        """One signed request, to the store or to a proxy's `address`."""
        host, port = address or self.address
        headers = self.sign(method, target, {"host": f"{host}:{port}", **dict(headers)}, body)
        with closing(http.client.HTTPConnection(host, port, timeout=8 * TIMEOUT)) as connection:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def _succeed(self, method, target, body=b""):
        answer = self.request(method, target, body)
        assert answer.status in (200, 204), answer
        return answer.body

    def get(self, name):
        return self._succeed("GET", f"/{BUCKET}/{quote(name)}")

    def put(self, name, body):
        self._succeed("PUT", f"/{BUCKET}/{quote(name)}", body)

    def delete(self, name):
        self._succeed("DELETE", f"/{BUCKET}/{quote(name)}")

    def names(self, prefix=""):
        """The names of the bucket's objects."""
        names, query = [], {"list-type": 2, "prefix": prefix}
        while True:
            target = f"/{BUCKET}?{urlencode(query, quote_via=quote)}"
            page = ElementTree.fromstring(self._succeed("GET", target))
            names += [it.text for it in page.findall("{*}Contents/{*}Key")]
            if page.findtext("{*}IsTruncated") != "true":
                return names
            query["continuation-token"] = page.findtext("{*}NextContinuationToken")


class Faults:
    """What a `Proxy` does to each request that arrives. Times are in seconds."""

    down = False  # closes the connection, and the store sees nothing
    status = None  # answers with this status, and the store sees nothing
    answer = None  # likewise, with this `Answer`
    delay = 0  # waits before the store sees the request, even if the client gives up meanwhile
    answer_delay = 0  # waits after the store has carried the request out
    loses_answers = False  # lets the store carry the request out, and then closes the connection
    strips_conditions = False  # acts as a store that ignores If-Match and If-None-Match
    drops_conditions = False  # acts as a proxy that does not pass those headers on

    def __init__(self, only=lambda source, method, target: True, times=None, **faults):
        """`only` picks the requests that meet the faults, and `times` limits how many do."""
        assert all(hasattr(Faults, name) for name in faults), faults
        self.__dict__.update(faults)
        self.only, self.times, self.count = only, times, 0
        self.ended, self._lock = threading.Event(), threading.Lock()

    def meets(self, source, method, target):
        with self._lock:
            is_met = self.count != self.times and bool(self.only(source, method, target))
            self.count += is_met
        return is_met


class _Relay(http.server.BaseHTTPRequestHandler):
    """One connection to a `Proxy`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        store = http.client.HTTPConnection(*self.server.store.address, timeout=12 * TIMEOUT)
        with closing(store) as self.store, suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, *_):
        pass

    def relay(self):
        proxy, request = self.server, (self.client_address[0], self.command, self.path)
        length = int(self.headers.get("content-length", 0))
        body, faults = self.rfile.read(length), proxy.faults
        if not faults.meets(*request):
            faults = Faults()
        if faults.down or len(body) < length:
            self.close_connection = True
            return
        if faults.status or faults.answer:
            answer = faults.answer or Answer(faults.status, {}, b"")
            length = {"Content-Length": len(answer.body)}
            self.answer(answer._replace(headers=answer.headers | length))
            return
        target, headers = self.path, dict(self.headers)
        if faults.strips_conditions or faults.drops_conditions:
            headers = {name: it for name, it in headers.items() if name.lower() not in CONDITIONS}
        if faults.strips_conditions and self.command == "PUT":  # the old signature covers them
            target = target.partition("?")[0]
            headers = proxy.store.sign(self.command, target, headers, body)
        faults.ended.wait(faults.delay)
        self.store.request(self.command, target, body or None, headers)
        response = self.store.getresponse()
        answer = Answer(response.status, dict(response.headers), response.read())
        proxy.exchanges.append(Exchange(*request, answer.status))
        faults.ended.wait(faults.answer_delay)
        if faults.loses_answers:
            self.close_connection = True
        else:
            self.answer(answer)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def answer(self, answer):
        headers = dict(answer.headers)
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(answer.body)
        self.send_response_only(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.body)


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 1024

    def __init__(self, address, store):
        super().__init__(address, _Relay)
        self.store, self.faults, self.exchanges, self.connections = store, Faults(), [], set()

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)

    def end_connections(self):
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Proxy(ExitStack):
    """Stands before an `ObjectStore`. `exchanges` has each request that the store has carried out.

    To listen in another network namespace, pass a context manager that enters it as `namespace`.
    To serve HTTPS, pass an `SSLContext` as `tls`.
    """

    def __init__(self, store, address=None, namespace=None, tls=None):
        super().__init__()
        with namespace or nullcontext():
            server = self._server = _Server((address or store.address[0], 0), store)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        self.enter_context(server)
        self.store, self.address, self.exchanges = store, server.server_address, server.exchanges
        self.url = "{}://{}:{}".format("https" if tls else "http", *self.address)
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        self.callback(server.end_connections)
        self.callback(server.shutdown)

    def settings(self, **more):
        return self.store.settings(endpoint=self.url, **more)

    @contextmanager
    def failing(self, **faults):
        """Has these `Faults` for a while. Their end also ends the delays that are under way."""
        faults = self._server.faults = Faults(**faults)
        try:
            yield faults
        finally:
            self._server.faults = Faults()
            faults.ended.set()
