"""Asks the daemon whether its workers still run their loops, for the host's health checks."""

import asyncio
import time

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem

_TIMEOUT = 2  # seconds; the daemon itself reports a stuck worker after about 1 s
_SPACING = 0.05  # seconds between the starts of two probes


class Liveness:
    """Probes the daemon.

    Concurrent callers share a probe, since health checks need no token and each probe wakes every
    worker.
    """

    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon = daemon
        self._next_start = 0.0  # the earliest time for the next probe
        self._was_alive = True
        self._probe: asyncio.Task[bool] | None = None

    async def is_alive(self) -> bool:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._run_probe())
        return await asyncio.shield(self._probe)

    async def _run_probe(self) -> bool:
        await asyncio.sleep(self._next_start - time.monotonic())
        self._next_start = time.monotonic() + _SPACING
        cause = None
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
