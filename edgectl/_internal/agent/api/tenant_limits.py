"""How much of one host's API a tenant may use."""

import time
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from edgectl._internal.agent.problems import TooMany

RATE, BURST, AT_ONCE, CHANGES_AT_ONCE = 50, 400, 64, 4
_PARTS = 5  # it gets one part in this many of the agent's time

Result = TypeVar("Result")


class TenantLimiter:
    def __init__(self) -> None:
        self._paid_until = 0.0
        self._under_way = Counter[bool]()

    def _charge(self, seconds: float) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + seconds

    @types.coroutine
    def _metered(self, work: Coroutine[Any, Any, Result]) -> Generator[Any, None, Result]:
        """Charges for each step, since the health checks and the lease wait while one runs."""
        thrown: BaseException | None = None
        while True:
            start = time.thread_time()
            try:
                awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                self._charge(_PARTS * (time.thread_time() - start))
            try:
                thrown = None
                yield awaited
            except BaseException as error:
                thrown = error

    async def spend(
        self, work: Callable[[], Coroutine[Any, Any, Result]], is_change: bool
    ) -> Result:
        if self._paid_until > time.monotonic() + BURST / RATE:
            raise TooMany(f"a tenant may make up to {RATE} requests a second, and fewer large ones")
        if self._under_way[is_change] >= (most := CHANGES_AT_ONCE if is_change else AT_ONCE):
            raise TooMany(f"a tenant may have {most} such requests under way")
        self._charge(1 / RATE)
        self._under_way[is_change] += 1
        try:
            return await self._metered(work())
        finally:
            self._under_way[is_change] -= 1
