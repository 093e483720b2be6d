"""The old agent's handle on the new agent's process: its messages, its errors and its end."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from edgectl._internal import syscalls
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.reload import protocol
from edgectl._internal.agent.reload.supervision import Supervision
from edgectl._internal.config import units

_KEPT_ERRORS = 4096  # the last so many bytes of its standard error
_KILL_SECONDS = 10  # to wait for killed processes to be gone


async def _until_readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)


def _explain_end(status: int, errors: str) -> str:
    """Why a new agent has ended. The first line is the cause, as in any Problem."""
    lines = errors.strip().splitlines()
    if status < 0:
        return f"the new edgectl was ended by signal {-status} ({signal.strsignal(-status)})"
    if frames := [line.strip() for line in lines if line.lstrip().startswith('File "')]:
        return f"the new edgectl crashed: {lines[-1]}\n{frames[-1]}"
    for number, line in enumerate(lines):
        if "error: " in line.lower():  # a Mistake or a usage error, perhaps after some warnings
            cause = line.removeprefix("error: ").replace(": error: ", ": ", 1)
            return "\n".join([cause, *lines[number + 1 :]])
    said = f": {lines[-1]}" if lines else ""
    return f"the new edgectl ended with status {status}{said}"


class NewAgent(ExitStack):
    """Has the supervisor start the new agent. Leaving the context closes this side's files."""

    def __init__(self, supervisor: Supervision) -> None:
        super().__init__()
        self.awaited = ""  # what the reload is waiting for, to explain a timeout
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._errors = b""
        self._status = 0
        self._has_ended = asyncio.Event()
        self._is_host_stopping = False
        self._limit: asyncio.Timeout | None = None
        self._yields_to_stop = False
        self._daemon: int | None = None  # a pidfd
        with ExitStack() as ours, ExitStack() as theirs:
            self._channel, their_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self._channel)
            theirs.enter_context(their_channel)
            self._error_pipe, their_errors = os.pipe()
            ours.callback(os.close, self._error_pipe)
            theirs.callback(os.close, their_errors)
            os.set_blocking(self._error_pipe, False)
            supervisor.tell("start", [their_channel.fileno(), their_errors])
            self.push(ours.pop_all())
        self._loop.add_reader(self._error_pipe, self._read_errors)
        self.callback(self._loop.remove_reader, self._error_pipe)
        self._loop.add_reader(supervisor.link, self._hear_supervisor)
        self.callback(self._loop.remove_reader, supervisor.link)

    def _read_errors(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._error_pipe, 1 << 16):
                self._errors = (self._errors + data)[-_KEPT_ERRORS:]
            else:
                self._loop.remove_reader(self._error_pipe)

    def _hear_supervisor(self) -> None:
        word, _, status = self._supervisor.receive().partition(" ")
        if word == "stopping":
            self._is_host_stopping = True
        elif word == "ended":
            self._status = int(status)
            self._read_errors()
            self._has_ended.set()
        if self._limit and not self._limit.expired() and self._interruption():
            self._limit.reschedule(self._loop.time())

    def _interruption(self) -> str | None:
        if self._is_host_stopping and self._yields_to_stop:
            return "the host is stopping"
        if self._has_ended.is_set():
            return _explain_end(self._status, self._errors.decode(errors="replace"))
        return None

    @asynccontextmanager
    async def within(self, seconds: float, *, yields_to_stop: bool = False) -> AsyncIterator[None]:
        """Ends the block with a Problem after `seconds`, or as soon as the new agent has ended.

        With `yields_to_stop`, a stop signal to the host ends the block too.
        """
        self._yields_to_stop = yields_to_stop
        try:
            async with asyncio.timeout(0 if self._interruption() else seconds) as self._limit:
                yield
        except TimeoutError:
            time = units.show_duration(round(seconds * units.SECOND))
            late = f"after {time}, the reload was still waiting for {self.awaited}"
            raise Problem(self._interruption() or late) from None
        finally:
            self._limit = None
        # The block may have finished in the same turn of the loop as a stop signal came.
        if self._is_host_stopping and yields_to_stop:
            raise Problem("the host is stopping")

    def send(self, name: str, body: object = None, descriptors: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # the next `receive` says why the agent has ended
            protocol.send(self._channel, name, body, descriptors)

    async def receive(self, name: str, awaited: str) -> Any:
        """The body of the next message. Call it `within` a limit."""
        self.awaited = awaited
        await _until_readable(self._channel.fileno())
        try:
            message = protocol.receive(self._channel, name)
        except ConnectionError:
            # The agent is about to end, and may not have written why yet.
            return await self._loop.create_future()
        for descriptor in message.descriptors:
            self.callback(os.close, descriptor)
        if name == "daemon":
            self._daemon = message.descriptors[0]
        return message.body

    async def kill(self) -> None:
        """Ends the new agent and its daemon, even if they hang, and waits until both are gone."""
        self._supervisor.tell("abort")
        with suppress(TimeoutError):
            async with asyncio.timeout(_KILL_SECONDS):
                if self._daemon is not None:
                    with suppress(ProcessLookupError):
                        syscalls.pidfd_send_signal(self._daemon, signal.SIGKILL)
                    await _until_readable(self._daemon)
                await self._has_ended.wait()
