"""Limits one tenant's use of one host's API: its request rate, concurrency and CPU time."""

import time
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from edgectl._internal.agent.problems import TooMany

RATE = 50  # requests a second
BURST = 400  # requests
READS_AT_ONCE = 64
CHANGES_AT_ONCE = 4
_CPU_COST = 5  # seconds charged for a second of CPU time: a tenant gets a fifth of the agent's

Result = TypeVar("Result")


class TenantLimiter:
    """A leaky bucket, kept as the time until which the tenant has used up its share.

    Each request moves that time on by 1/RATE seconds, and further by the CPU time that it takes.
    Requests are refused while the time is more than a burst ahead of the clock.
    """

    def __init__(self) -> None:
        self._paid_until = 0.0
        self._under_way = Counter[str]()  # of "reads" and of "changes"

    def _charge(self, seconds: float) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + seconds

    @types.coroutine
    def _metered(self, work: Coroutine[Any, Any, Result]) -> Generator[Any, None, Result]:
        """Awaits `work`, and charges for its CPU time.

        It drives the coroutine by hand, so as to time only the steps between its suspensions. Those
        hold up the event loop, and with it the health checks and the lease.
        """
        thrown: BaseException | None = None
        while True:
            start = time.thread_time()
            try:
                awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                self._charge(_CPU_COST * (time.thread_time() - start))
            try:
                thrown = None
                yield awaited
            except BaseException as error:  # such as a cancellation, which `work` must get
                thrown = error

    async def run(
        self, work: Callable[[], Coroutine[Any, Any, Result]], *, is_change: bool
    ) -> Result:
        """Runs one request, or raises TooMany."""
        if self._paid_until > time.monotonic() + BURST / RATE:
            raise TooMany(f"a tenant may make up to {RATE} requests a second, and fewer large ones")
        kind = "changes" if is_change else "reads"
        limit = CHANGES_AT_ONCE if is_change else READS_AT_ONCE
        if self._under_way[kind] >= limit:
            raise TooMany(f"a tenant may have {limit} such requests under way")
        self._charge(1 / RATE)
        self._under_way[kind] += 1
        try:
            return await self._metered(work())
        finally:
            self._under_way[kind] -= 1
