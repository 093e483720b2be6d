"""Makes the TLS contexts and HTTP sessions for reaching etcd, the registry and other hosts."""

import socket
import ssl
from pathlib import Path
from typing import Any

import aiohttp

from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.agent.settings import Service

_KEEPALIVE = {
    socket.TCP_KEEPIDLE: 3,  # seconds of silence before the first probe
    socket.TCP_KEEPINTVL: 3,  # seconds between probes
    socket.TCP_KEEPCNT: 3,  # unanswered probes that end the connection
}


def tls(
    purpose: ssl.Purpose, ca: Path | None, cert: Path | None, key: Path | None
) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(purpose, cafile=ca)
        if cert:
            context.load_cert_chain(cert, key, password=b"")
    except OSError as error:
        files = " and ".join(str(path) for path in (ca, cert, key) if path)
        fix = "They must be PEM, and a key must be its certificate's and have no passphrase."
        raise Problem(f"cannot use {files}: {error.strerror}\n{fix}") from None
    return context


def password(service: Service) -> str:
    """Reads the password's file. Call it for each login: some passwords last only hours."""
    if not (file := service.password_file):
        return ""
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").rstrip("\r\n")
    except OSError as error:
        raise Unavailable(f"cannot read {file}: {error.strerror}") from None


def _probed(address: tuple[Any, ...]) -> socket.socket:
    """Makes a socket with TCP keepalive probes, for one result of `getaddrinfo`.

    An etcd watch may be silent for days, so only probes show that its peer has gone.
    """
    family, kind, protocol = address[:3]
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


def session(
    ca: Path | None, cert: Path | None = None, key: Path | None = None
) -> aiohttp.ClientSession:
    context = tls(ssl.Purpose.SERVER_AUTH, ca, cert, key)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=context, socket_factory=_probed),
        timeout=aiohttp.ClientTimeout(total=600, connect=5, sock_read=30),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
