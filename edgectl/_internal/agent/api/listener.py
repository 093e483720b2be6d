"""Accepts the connections of one socket, and limits the descriptors and memory that they hold.

It stands in for asyncio's own server, which accepts a whole backlog before anything can refuse a
connection, and logs a traceback for each when it runs out of descriptors.
"""

import asyncio
import mmap
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from aiohttp import web

from edgectl._internal.agent.logs import log_sparingly

_AUTHENTICATION_SECONDS = 10  # from accepting a connection until it must have shown a token
_HANDSHAKE_SECONDS = 5  # for TLS
_CLOSING_SECONDS = 120  # from the end of a request until its connection is dropped
_MAX_CONNECTIONS = 4096
_HEADROOM = 8 << 20  # bytes of memory that connections must leave to the rest of the agent
_MAX_UNAUTHENTICATED_WHEN_SHORT = 8  # while memory is short
_BACKLOG = 1024
_PAUSE = 0.1  # seconds for which a listener rests when it cannot accept


class _State(Enum):
    UNAUTHENTICATED = auto()
    SERVING = auto()  # its token was accepted, and its request is under way
    CLOSING = auto()  # its request is over


@dataclass
class _Connection:
    sock: socket.socket  # asyncio closes it when the connection ends
    address: str  # the peer's, or "" on a Unix socket
    deadline: asyncio.TimerHandle  # drops the connection
    setup: asyncio.Task[None]  # held, since the loop keeps only a weak reference
    state: _State = _State.UNAUTHENTICATED


def _is_short_of_memory() -> bool:
    """Whether _HEADROOM cannot be mapped. The event loop would not survive a failed allocation."""
    try:
        mmap.mmap(-1, _HEADROOM, mmap.MAP_PRIVATE).close()
    except OSError:
        return True
    return False


class Listener:
    """Hands each connection to a new aiohttp handler, which also identifies it in the methods.

    Unauthenticated connections may hold an eighth of the agent's descriptors, and all connections a
    quarter. A connection whose request is under way is never dropped to make room.
    """

    dropped: ClassVar[int] = 0  # connections that any listener ended for want of room or time
    _open_listeners: ClassVar[set["Listener"]] = set()

    def __init__(
        self,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        new_handler: Callable[[], web.RequestHandler],
        max_unauthenticated: int,
    ) -> None:
        self._sock = sock
        self._tls = tls
        self._new_handler = new_handler
        self._max_unauthenticated = max_unauthenticated
        self._loop = asyncio.get_running_loop()
        self._connections: dict[web.RequestHandler, _Connection] = {}  # the oldest first
        sock.setblocking(False)
        sock.listen(_BACKLOG)
        self._open_listeners.add(self)
        self._resume()

    def close(self) -> None:
        """Stops accepting. The open connections stay, and a second call does nothing."""
        if self in self._open_listeners:
            self._open_listeners.remove(self)
            self._loop.remove_reader(self._sock)
            self._sock.close()

    def has_connections(self) -> bool:
        return any(connection.sock.fileno() >= 0 for connection in self._connections.values())

    def _resume(self) -> None:
        if self in self._open_listeners:
            self._loop.add_reader(self._sock, self._accept)

    def _accept(self) -> None:
        """Takes one connection in each turn of the loop, so that a flood holds up nothing else."""
        try:
            sock, peer = self._sock.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._loop.remove_reader(self._sock)
            self._loop.call_later(_PAUSE, self._resume)
            log_sparingly("warning", "cannot accept a connection", error=str(error))
            # The limit on descriptors may have been lowered.
            for listener in self._open_listeners:
                listener._make_room(_is_short_of_memory())
            return
        is_short = _is_short_of_memory()
        if is_short and self._tls:  # asyncio gives each TLS connection a buffer of 256 KiB
            sock.close()
            Listener.dropped += 1
            log_sparingly("warning", "refusing TLS connections for want of memory")
        else:
            self._add(sock, peer[0] if peer else "")
        self._make_room(is_short)

    def _add(self, sock: socket.socket, address: str) -> None:
        handler = self._new_handler()
        self._connections[handler] = _Connection(
            sock,
            address,
            self._loop.call_later(_AUTHENTICATION_SECONDS, self.drop, handler),
            asyncio.create_task(self._set_up(sock, handler)),
        )

    async def _set_up(self, sock: socket.socket, handler: web.RequestHandler) -> None:
        with suppress(OSError, MemoryError):
            await self._loop.connect_accepted_socket(
                lambda: handler,
                sock,
                ssl=self._tls,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS if self._tls else None,
            )

    def _make_room(self, is_short_of_memory: bool) -> None:
        """Forgets the connections that have closed, and drops those that are over the limits."""
        for handler, connection in list(self._connections.items()):
            if connection.sock.fileno() < 0:
                self.drop(handler)

        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        while len(self._connections) > min(_MAX_CONNECTIONS, descriptors // 4):
            idle = self._in_state(_State.CLOSING) or self._in_state(_State.UNAUTHENTICATED)
            if not idle:
                break
            self._drop_one_of(idle)

        limit = _MAX_UNAUTHENTICATED_WHEN_SHORT if is_short_of_memory else self._max_unauthenticated
        limit = min(limit, descriptors // 8)
        while len(unauthenticated := self._in_state(_State.UNAUTHENTICATED)) > limit:
            self._drop_one_of(unauthenticated)

    def _in_state(self, state: _State) -> dict[web.RequestHandler, str]:
        """The peer's address of each connection in this state, the oldest first."""
        return {
            handler: connection.address
            for handler, connection in self._connections.items()
            if connection.state is state
        }

    def _drop_one_of(self, addresses: dict[web.RequestHandler, str]) -> None:
        """Drops the oldest of these connections; or of one address's, if that has over half."""
        busiest, count = Counter(addresses.values()).most_common(1)[0]
        candidates = list(addresses)
        if 2 * count > len(addresses):
            candidates = [handler for handler in candidates if addresses[handler] == busiest]
        self.drop(candidates[0])

    def drop(self, handler: web.RequestHandler) -> None:
        """Aborts a connection if it is still open, and forgets it."""
        if (connection := self._connections.pop(handler, None)) is None:
            return
        connection.deadline.cancel()
        if connection.sock.fileno() < 0:
            return
        if connection.state is not _State.CLOSING:
            Listener.dropped += 1
        if handler.transport:
            handler.transport.abort()
        else:  # TLS is starting or ending, and asyncio closes the socket when it finds it shut
            with suppress(OSError):
                connection.sock.shutdown(socket.SHUT_RDWR)

    def mark_authenticated(self, handler: web.RequestHandler) -> None:
        """Lifts the connection's deadline, since its request has time limits of its own."""
        if connection := self._connections.get(handler):
            connection.deadline.cancel()
            connection.state = _State.SERVING

    def mark_answered(self, handler: web.RequestHandler) -> None:
        """Starts the deadline for closing, since the connection's request is over."""
        if (connection := self._connections.get(handler)) and connection.state is _State.SERVING:
            connection.deadline = self._loop.call_later(_CLOSING_SECONDS, self.drop, handler)
            connection.state = _State.CLOSING
