"""A client of a host's HTTP API: on its private socket, or over TLS with a token."""

import http.client
import json
import os
import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from edgectl._internal.errors import Mistake

DEFAULT_PORT = 7443
_CONNECT_SECONDS, _READ_SECONDS, _CHANGE_SECONDS = 5, 30, 600
_TOO_MANY = 429


class Refused(Mistake):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Upload:
    content: bytes
    kind: str


def deploy_form(request: dict[str, Any], bundle: bytes) -> Upload:
    boundary = os.urandom(16).hex()
    parts = [
        f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode() + content
        for name, content in (("request", json.dumps(request).encode()), ("bundle", bundle))
    ]
    content = b"\r\n".join([*parts, f"--{boundary}--\r\n".encode()])
    return Upload(content, f"multipart/form-data; boundary={boundary}")


@dataclass(frozen=True)
class Api:
    """The local host with this folder; or else the first of `servers` that takes a connection."""

    folder: Path
    servers: list[tuple[str, int]] = field(default_factory=list)
    token: str | None = None
    ca: Path | None = None
    is_pool: bool = False
    host: str | None = None  # another in the pool, to which requests are passed on

    def at(self, host: str) -> Self:
        return replace(self, host=host)

    def _local(self) -> socket.socket:
        folder = os.open(self.folder, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as sock:
            try:  # by way of the descriptor, because a socket's path may be only 107 bytes long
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
        problems, fix = [], "Check the address, and `api` in that host's file."
        for server in list(self.servers):
            try:
                sock = socket.create_connection(server, _CONNECT_SECONDS)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return context.wrap_socket(sock, server_hostname=server[0])
            except OSError as error:
                cause = getattr(error, "verify_message", error.strerror or error)
                problems.append(f"{server[0]} port {server[1]} ({cause})")
                if isinstance(error, ssl.SSLCertVerificationError):
                    fix = (
                        "Give --ca the certificate that signed the host's, and use a name in that."
                    )
                self.servers.sort(key=server.__eq__)  # the next request tries it last
        raise Mistake(f"cannot reach {', '.join(problems)}", fix=fix)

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
        given = {name: it for name, it in (query | {"host": self.host}).items() if it is not None}
        headers = {"Authorization": f"Bearer {self.token}"} if self.servers and self.token else {}
        if body is not None and not isinstance(body, Upload):
            body = Upload(json.dumps(body).encode(), "application/json")
        headers |= {"Content-Type": body.kind} if body else {}
        url = f"{route}?{urlencode(given)}" if given else route
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = self._connect()
            connection.sock.settimeout(_READ_SECONDS if method == "GET" else _CHANGE_SECONDS)
            with _answering(method):
                with suppress(ConnectionError, ssl.SSLEOFError):  # it may refuse early, and say why
                    connection.request(method, url, body.content if body else None, headers)
                response = connection.getresponse()
                if response.status != 200:
                    with response:
                        raise Refused(response.status, json.load(response)["error"])
            with response:
                yield response

    def call(self, method: str, route: str, body: object = None, **query: object) -> Any:
        """Waits a little if the host says that there are too many requests."""
        for patience in (0.1, 0.3, 1, 3, 10, None):
            try:
                with self.request(method, route, body, **query) as response, _answering(method):
                    return json.load(response)
            except Refused as refusal:
                if refusal.status != _TOO_MANY or patience is None:
                    raise
                time.sleep(patience)

    def get(self, route: str, **query: object) -> Any:
        return self.call("GET", route, **query)

    def status(self) -> dict[str, Any]:
        return dict(self.get("/v1/status"))

    def steer(self, changes: Sequence[object]) -> Any:
        """Has the host make all of them or none. They are in force when this returns."""
        return self.call("POST", "/v1/steering", changes)


@contextmanager
def _answering(method: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError):
        raise Mistake("the answer is not from edgectl", fix="Check the address and port.") from None
    except (OSError, http.client.HTTPException) as error:
        fix = "" if method == "GET" else "`edgectl status` shows whether the change was made."
        raise Mistake(f"the host stopped answering: {error}", fix=fix) from None
