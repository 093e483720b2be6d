"""Accepts the connections of one socket, and bounds what they can hold of the agent.

asyncio's own server accepts a whole backlog before anything can refuse a connection, and when it
runs out of descriptors it logs a traceback for each.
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

_STRANGER_SECONDS, _HANDSHAKE_SECONDS, _CLOSING_SECONDS = 10, 5, 120
_MAX_CONNECTIONS = 4096
_HEADROOM = 8 << 20  # bytes of memory that connections must leave to the rest of the agent
_STRANGERS_WHEN_SHORT = 8
_BACKLOG = 1024
_PAUSE = 0.1  # seconds for which a listener rests when it cannot accept


class _State(Enum):
    STRANGER = auto()  # it has shown no token
    SERVED = auto()
    CLOSING = auto()  # it has had its answer


@dataclass
class _Connection:
    sock: socket.socket  # asyncio closes it when the connection ends
    address: str
    deadline: asyncio.TimerHandle
    setup: asyncio.Task[None]  # held, since the loop keeps only a weak reference
    state: _State = _State.STRANGER


def _is_short_of_memory() -> bool:
    """Python's event loop does not survive an allocation that fails, so this looks ahead."""
    try:
        mmap.mmap(-1, _HEADROOM, mmap.MAP_PRIVATE).close()
    except OSError:
        return True
    return False


class Listener:
    """Strangers may hold an eighth of the agent's descriptors, and all connections a quarter."""

    dropped: ClassVar[int] = 0  # connections that any listener ended for want of room or time
    _all: ClassVar[set["Listener"]] = set()

    def __init__(
        self,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        new_handler: Callable[[], web.RequestHandler],
        max_strangers: int,
    ) -> None:
        self._sock, self._tls, self._new_handler = sock, tls, new_handler
        self._loop, self._max_strangers = asyncio.get_running_loop(), max_strangers
        self._connections: dict[web.RequestHandler, _Connection] = {}  # the oldest first
        sock.setblocking(False)
        sock.listen(_BACKLOG)
        self._all.add(self)
        self._resume()

    def close(self) -> None:
        self._all.remove(self)
        self._loop.remove_reader(self._sock)
        self._sock.close()

    def _resume(self) -> None:
        if self in self._all:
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
            for listener in self._all:  # the limit on descriptors may have been lowered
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
            self._loop.call_later(_STRANGER_SECONDS, self.drop, handler),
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
        for handler in [key for key, it in self._connections.items() if it.sock.fileno() < 0]:
            self.drop(handler)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        while len(self._connections) > min(_MAX_CONNECTIONS, descriptors // 4) and (
            idle := self._in_state(_State.CLOSING) or self._in_state(_State.STRANGER)
        ):
            self._drop_one_of(idle)
        most = min(
            _STRANGERS_WHEN_SHORT if is_short_of_memory else self._max_strangers, descriptors // 8
        )
        while len(idle := self._in_state(_State.STRANGER)) > most:
            self._drop_one_of(idle)

    def _in_state(self, state: _State) -> dict[web.RequestHandler, str]:
        """Those connections' addresses."""
        return {key: it.address for key, it in self._connections.items() if it.state is state}

    def _drop_one_of(self, addresses: dict[web.RequestHandler, str]) -> None:
        """Drops the oldest connection; but if one address has over half, the oldest of those."""
        ((busiest, count),) = Counter(addresses.values()).most_common(1)
        if 2 * count > len(addresses):
            addresses = {key: it for key, it in addresses.items() if it == busiest}
        self.drop(next(iter(addresses)))

    def drop(self, handler: web.RequestHandler) -> None:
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

    def admit(self, handler: web.RequestHandler) -> None:
        """The connection has shown a token, and its request has limits of its own."""
        if connection := self._connections.get(handler):
            connection.deadline.cancel()
            connection.state = _State.SERVED

    def release(self, handler: web.RequestHandler) -> None:
        """The connection's request is over."""
        if (connection := self._connections.get(handler)) and connection.state is _State.SERVED:
            connection.deadline = self._loop.call_later(_CLOSING_SECONDS, self.drop, handler)
            connection.state = _State.CLOSING
