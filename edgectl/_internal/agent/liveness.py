"""Finds out whether the daemon's workers are turning."""

import asyncio
import time

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem

_TIMEOUT = 2  # seconds; a daemon that runs at all gives up on a worker after about one
_SPACING = 0.05  # seconds between the starts of two probes


class Liveness:
    """Callers share a probe, since anyone may ask and each probe wakes every worker."""

    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon, self._next_start, self._was_alive = daemon, 0.0, True
        self._probe: asyncio.Task[bool] | None = None

    async def is_alive(self) -> bool:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask())
        return await asyncio.shield(self._probe)

    async def _ask(self) -> bool:
        await asyncio.sleep(self._next_start - time.monotonic())
        self._next_start, cause = time.monotonic() + _SPACING, None
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._daemon.read("/health")
        except (Problem, OSError) as error:
            cause = str(error) or f"the daemon did not answer in {_TIMEOUT} s"
        if cause and self._was_alive:
            log("error", "the daemon fails its health check", error=cause)
        elif not cause and not self._was_alive:
            log("info", "the daemon passes its health check again")
        self._was_alive = not cause
        return self._was_alive
