"""Sees that a host ends once it has begun to, and finds the cause."""

import asyncio
import os
import signal
from types import TracebackType
from typing import Self

from edgectl._internal.agent import logs
from edgectl._internal.agent.daemon_client import DaemonClient, DaemonEnded
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem

_SECONDS = 20  # that an orderly end may take


class Shutdown:
    """Leaving its block stops the daemon. If a signal asked for that, the block raises nothing.
    Otherwise it raises Ended if the daemon went first, whatever else failed because of that.
    """

    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon, self._was_asked, self._has_begun = daemon, False, False

    def cancel_on_signals(self) -> None:
        """Has the signals that stop a host cancel the calling task."""
        task = asyncio.current_task()
        assert task

        def stop(ending: signal.Signals) -> None:
            log("info", "stopping", signal=ending.name)
            self._was_asked = True
            self.begin()
            task.cancel()

        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, stop, ending)

    def begin(self) -> None:
        """Sets the deadline. It is an alarm, since the loop, a thread or the daemon may hang."""
        if not self._has_begun:
            self._has_begun = True
            signal.signal(signal.SIGALRM, lambda *_: self._force())
            signal.alarm(_SECONDS)

    def _force(self) -> None:
        """The host's files are as safe as in a power cut."""
        log("warning", f"the host did not stop in {_SECONDS} s, so it is ended by force")
        self._daemon.process.kill()
        logs.flush()
        os._exit(0 if self._was_asked else 1)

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
        if self._was_asked:
            return True
        if returncode is not None:
            raise DaemonEnded(returncode)
        if isinstance(error, ExceptionGroup) and isinstance(error.exceptions[0], Problem):
            raise error.exceptions[0]
        return False
