"""A client of a host's HTTP API: on its private socket, or over TLS with a token."""

import http.client
import itertools
import json
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import urlencode

from edgectl._internal.errors import Mistake

DEFAULT_PORT = 7443
BUNDLE_KIND = "application/x-tar"
_CHUNK = 1 << 20  # bytes of a file that are sent or received at a time
_CONNECT_SECONDS = 5
_READ_SECONDS = 30  # to wait for the answer to a GET
_CHANGE_SECONDS = 600  # to wait for the answer to any other method
_BACKOFF_SECONDS = (0.1, 0.3, 1, 3, 10)  # before each retry of a rate-limited request


class Refused(Mistake):
    """The host answered with an error. `status` is its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Upload:
    """A request's body, to be sent as it is."""

    size: int
    chunks: Callable[[], Iterable[bytes]]  # called again for each try
    kind: str  # its Content-Type

    @classmethod
    def of(cls, content: bytes, kind: str) -> Self:
        return cls(len(content), lambda: [content], kind)

    @classmethod
    def of_file(cls, path: Path, kind: str) -> Self:
        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    yield chunk

        with path.open("rb") as file:  # a file that cannot be read fails before any request
            return cls(file.seek(0, os.SEEK_END), chunks, kind)

    @property
    def content(self) -> bytes:
        return b"".join(self.chunks())


def deploy_form(request: dict[str, Any], bundle: bytes | Upload) -> Upload:
    """The multipart body of a deploy: its options as JSON, and then the bundle."""
    part = bundle if isinstance(bundle, Upload) else Upload.of(bundle, BUNDLE_KIND)
    return form(request, "bundle", part)


def form(request: dict[str, Any], part_name: str, part: Upload) -> Upload:
    """A multipart body: the part `request` as JSON, and then a file."""
    boundary = os.urandom(16).hex()

    def heading(name: str) -> str:
        return f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'

    before = f"{heading('request')}{json.dumps(request)}\r\n{heading(part_name)}".encode()
    after = f"\r\n--{boundary}--\r\n".encode()
    return Upload(
        len(before) + part.size + len(after),
        lambda: itertools.chain([before], part.chunks(), [after]),
        f"multipart/form-data; boundary={boundary}",
    )


@dataclass(frozen=True)
class Api:
    """Talks to the first of `servers` that takes a connection, or with none to the local host."""

    folder: Path  # has the local host's control socket
    servers: list[tuple[str, int]] = field(default_factory=list)  # socket addresses: host, port
    token: str | None = None
    ca: Path | None = None
    is_pool: bool = False  # whether the command is about the whole host pool
    host: str | None = None  # a host of that pool, to which the server forwards each request

    def at(self, host: str) -> Self:
        """A client whose requests are forwarded to the named host of the host pool."""
        return replace(self, host=host)

    def _local(self) -> socket.socket:
        folder = os.open(self.folder, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as sock:
            try:
                # The descriptor shortens the path, which for a socket can have only 107 bytes.
                sock.connect(f"/proc/self/fd/{folder}/control.sock")
            finally:
                os.close(folder)
            return sock.dup()

    def _remote(self) -> socket.socket:
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except ssl.SSLError:
            raise Mistake("it is not a file of PEM certificates", where=str(self.ca)) from None
        except OSError as error:
            raise Mistake(f"cannot read it: {error.strerror}", where=str(self.ca)) from None
        problems = []
        fix = "Check the address, and `api` in that host's file."
        for server in list(self.servers):
            hostname, port = server
            try:
                sock = socket.create_connection(server, _CONNECT_SECONDS)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return context.wrap_socket(sock, server_hostname=hostname)
            except OSError as error:
                cause = getattr(error, "verify_message", error.strerror or error)
                problems.append(f"{hostname} port {port} ({cause})")
                if isinstance(error, ssl.SSLCertVerificationError):
                    fix = (
                        "Give --ca the certificate that signed the host's, and use a name in that."
                    )
                self._try_last(server)
        raise Mistake(f"cannot reach {', '.join(problems)}", fix=fix)

    def _try_last(self, failed: tuple[str, int]) -> None:
        """Moves a server to the end of the list, so that the next request tries others first."""
        self.servers[:] = sorted(self.servers, key=lambda server: server == failed)

    def _connect(self) -> socket.socket:
        try:
            return self._remote() if self.servers else self._local()
        except (FileNotFoundError, ConnectionError):
            fix = "Start one with `edgectl serve` or `edgectl run CHAIN`, as this user and with the"
            cause = f"no host is running at {self.folder}"
            raise Mistake(cause, fix=f"{fix} same EDGECTL_HOME.") from None
        except OSError as error:
            raise Mistake(f"cannot reach the host at {self.folder}: {error}") from None

    @contextmanager
    def request(
        self, method: str, route: str, body: object = None, **query: object
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends one request, and yields the response for the caller to read. Raises Refused.

        `body` is an `Upload`, or a value to send as JSON. A None in `query` is left out.
        """
        query["host"] = self.host
        parameters = {name: value for name, value in query.items() if value is not None}
        url = f"{route}?{urlencode(parameters)}" if parameters else route
        if body is not None and not isinstance(body, Upload):
            body = Upload.of(json.dumps(body).encode(), "application/json")
        headers = {}
        if self.servers and self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        if body:
            headers["Content-Type"] = body.kind
            headers["Content-Length"] = str(body.size)
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = self._connect()
            connection.sock.settimeout(_READ_SECONDS if method == "GET" else _CHANGE_SECONDS)
            with _explaining_failures(method):
                # The host may refuse before it has read the whole body. Its answer says why.
                with suppress(ConnectionError, ssl.SSLEOFError):
                    connection.request(method, url, body.chunks() if body else None, headers)
                response = connection.getresponse()
                if response.status != HTTPStatus.OK:
                    with response:
                        raise Refused(response.status, json.load(response)["error"])
            with response:
                yield response

    def call(self, method: str, route: str, body: object = None, **query: object) -> Any:
        """Sends a request and returns its JSON answer. Backs off and retries if rate-limited."""

        def attempt() -> Any:
            with (
                self.request(method, route, body, **query) as response,
                _explaining_failures(method),
            ):
                return json.load(response)

        return _with_backoff(attempt)

    def download(self, route: str, body: object, output: IO[bytes]) -> None:
        """Sends a POST, and copies its answer to `output`. A cut answer is a Mistake."""

        def attempt() -> None:
            with self.request("POST", route, body) as response:
                while response.length:  # the bytes that are still to come
                    with _explaining_failures("GET"):
                        if not (chunk := response.read(_CHUNK)):
                            raise ConnectionError("its answer was cut short")
                    output.write(chunk)
                if response.length is None:
                    raise Mistake("the answer has no Content-Length", fix="Check for a proxy.")

        _with_backoff(attempt)

    def get(self, route: str, **query: object) -> Any:
        return self.call("GET", route, **query)

    def status(self) -> dict[str, Any]:
        return dict(self.get("/v1/status"))

    def steer(self, changes: Sequence[object]) -> Any:
        """Applies changes to the plugin, its maps or the subscribers: all of them or none.

        The changes are in force when this returns.
        """
        return self.call("POST", "/v1/steering", changes)


def _with_backoff(attempt: Callable[[], Any]) -> Any:
    for seconds in _BACKOFF_SECONDS:
        try:
            return attempt()
        except Refused as refusal:
            if refusal.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            time.sleep(seconds)
    return attempt()


@contextmanager
def _explaining_failures(method: str) -> Iterator[None]:
    """Turns a malformed answer, or a broken connection, into a Mistake."""
    try:
        yield
    except (ValueError, KeyError):
        raise Mistake("the answer is not from edgectl", fix="Check the address and port.") from None
    except (OSError, http.client.HTTPException) as error:
        fix = "" if method == "GET" else "`edgectl status` shows whether the change was made."
        raise Mistake(f"the host stopped answering: {error}", fix=fix) from None
