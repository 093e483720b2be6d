"""Stops a host within a deadline, and works out which error, if any, to report as the cause."""

import asyncio
import math
import os
import signal
from types import TracebackType
from typing import Self

from edgectl._internal.agent import draining, logs
from edgectl._internal.agent.daemon_client import DaemonClient, DaemonEnded
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.reload.supervision import Supervision

_SECONDS = 20  # how long a stop may take after its drain, before the host is ended by force


class Shutdown:
    """A context manager around a host's run, which stops the daemon on exit.

    If a signal asked for the stop, any exception is suppressed. Otherwise, if the daemon ended
    first, DaemonEnded replaces the errors that followed from that.
    """

    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon = daemon
        self._was_signalled = False
        self._has_begun = False
        self._drained: tuple[Host, Supervision] | None = None
        self._draining: asyncio.Task[None] | None = None

    def drain_first(self, host: Host, supervisor: Supervision) -> None:
        """Has the first signal drain this host, which has started, before it takes effect."""
        self._drained = host, supervisor

    def cancel_on_signals(self) -> None:
        """Makes SIGINT, SIGTERM and SIGHUP cancel the calling task, after any drain."""
        task = asyncio.current_task()
        assert task

        def end() -> None:
            self.begin()
            if not task.cancelling():
                task.cancel()

        async def drain(host: Host) -> None:
            try:
                await draining.drain(host)
            finally:
                end()

        def stop(stop_signal: signal.Signals) -> None:
            log("info", "stopping", signal=stop_signal.name)
            self._was_signalled = True
            if self._draining:
                self._draining.cancel()
            if self._draining or self._has_begun or not self._drained:
                return end()
            host, supervisor = self._drained
            seconds = math.ceil(draining.longest(host.settings)) + _SECONDS
            self._set_deadline(seconds)
            supervisor.tell(f"extend {seconds}")
            self._draining = asyncio.create_task(drain(host))

        for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(stop_signal, stop, stop_signal)

    def begin(self) -> None:
        """Starts the last part of the stop, in which nothing waits for clients."""
        if not self._has_begun:
            self._has_begun = True
            self._set_deadline(_SECONDS)

    def _set_deadline(self, seconds: int) -> None:
        """The deadline uses SIGALRM, since the loop, a thread or the daemon may hang."""
        signal.signal(signal.SIGALRM, lambda *_: self._force_exit(seconds))
        signal.alarm(seconds)

    def _force_exit(self, seconds: int) -> None:
        """Exits with no clean-up. That is safe, since the host's files survive a power cut."""
        log("warning", f"the host did not stop in {seconds} s, so it is ended by force")
        self._daemon.process.kill()
        logs.flush()
        os._exit(0 if self._was_signalled else 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.begin()
        returncode = self._daemon.process.poll()
        self._daemon.stop()
        if self._was_signalled:
            return True
        if returncode is not None:
            raise DaemonEnded(returncode)
        if isinstance(error, ExceptionGroup) and isinstance(error.exceptions[0], Problem):
            raise error.exceptions[0]
        return False
