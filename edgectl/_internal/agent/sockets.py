"""Opens the agent's sockets, or keeps those of the agent that it replaces in a reload."""

import errno
import fcntl
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from edgectl._internal.agent import settings
from edgectl._internal.agent.problems import Problem


def _lock(folder: Path) -> int:
    """Locks the runtime folder, for as long as any process has the descriptor that this returns.

    `edgectl run` takes the same lock, and the kernel releases it however a host ends.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fix = "Stop it, or give this one its own EDGECTL_HOME."
        raise Problem(f"another host is running at {folder}\n{fix}") from None
    return descriptor


def _local_path(folder: int) -> str:
    """A socket's path may have only 108 bytes, so the folder is named by a descriptor."""
    return f"/proc/self/fd/{folder}/control.sock"


def _bind(endpoint: settings.AddressAndPort, kind: int, *, shares_port: bool) -> socket.socket:
    """Binds a socket. `::` takes IPv4 too."""
    sock = socket.socket(socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET, kind)
    try:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, endpoint.address != "::")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shares_port)
        sock.bind(endpoint)
        # A socket that shares its port takes the other's connections, so it listens only later.
        if kind == socket.SOCK_STREAM and not shares_port:
            sock.listen()
    except OSError:
        sock.close()
        raise
    return sock


def _reuse_or_bind(
    endpoint: settings.AddressAndPort, kind: int, inherited: list[socket.socket]
) -> socket.socket:
    """Takes the socket for this endpoint out of `inherited`, or else binds a new one."""
    on_port = [it for it in inherited if (it.type, it.getsockname()[1]) == (kind, endpoint.port)]
    for sock in on_port:
        if sock.getsockname()[0] == endpoint.address:
            inherited.remove(sock)
            return sock
    try:
        return _bind(endpoint, kind, shares_port=False)
    except OSError as error:
        if error.errno != errno.EADDRINUSE or not on_port:
            raise
    # The address changes to or from a wildcard, which overlaps the old socket's address.
    for sock in on_port:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    return _bind(endpoint, kind, shares_port=True)


@dataclass(frozen=True)
class HostSockets:
    lock: int  # a descriptor of the runtime folder
    local: socket.socket  # the Unix socket, whose callers are the operator and need no token
    health: socket.socket | None
    api: socket.socket | None  # for callers on other machines
    hub: socket.socket | None

    @classmethod
    def open(cls, host: settings.Host, runtime: Path) -> Self:
        lock = _lock(runtime)
        Path(_local_path(lock)).unlink(missing_ok=True)
        local = socket.socket(socket.AF_UNIX)
        local.bind(_local_path(lock))
        return cls._with_ports(host, lock, local, [])

    @classmethod
    def inherit(cls, host: settings.Host, descriptors: list[int]) -> Self:
        """Keeps those of another agent's `descriptors` that the settings still ask for."""
        lock, *others = descriptors
        local, *inherited = (socket.socket(fileno=descriptor) for descriptor in others)
        sockets = cls._with_ports(host, lock, local, inherited)
        for unused in inherited:
            unused.close()
        return sockets

    @classmethod
    def _with_ports(
        cls, host: settings.Host, lock: int, local: socket.socket, inherited: list[socket.socket]
    ) -> Self:
        def for_setting(
            key: str, endpoint: settings.AddressAndPort | None, kind: int = socket.SOCK_STREAM
        ) -> socket.socket | None:
            if not endpoint:
                return None
            try:
                return _reuse_or_bind(endpoint, kind, inherited)
            except OSError as error:
                place = f"{endpoint.address} port {endpoint.port}"
                raise Problem(f"`{key}` cannot listen on {place}: {error.strerror}") from None

        return cls(
            lock=lock,
            local=local,
            health=for_setting("health", host.health),
            api=for_setting("api", host.api.listen if host.api else None),
            hub=for_setting("hub", host.hub, socket.SOCK_DGRAM),
        )

    @property
    def local_path(self) -> str:
        return _local_path(self.lock)

    def descriptors(self) -> list[int]:
        sockets = (self.local, self.health, self.api, self.hub)
        return [self.lock, *(sock.fileno() for sock in sockets if sock)]
