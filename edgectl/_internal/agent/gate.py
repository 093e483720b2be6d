"""A gate that a reload closes, to keep new work out and to wait for the work that is under way."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager


class Gate:
    """A readers-writer lock that favours its one writer."""

    def __init__(self) -> None:
        self.under_way: list[str] = []  # a description of each piece of work that is passing
        self.is_closed = False
        self._changed = asyncio.Event()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def until_open(self) -> None:
        await self._until(lambda: not self.is_closed)

    async def until_closed(self) -> None:
        await self._until(lambda: self.is_closed)

    async def until_empty(self) -> None:
        await self._until(lambda: not self.under_way)

    @asynccontextmanager
    async def passing(self, description: str) -> AsyncIterator[None]:
        """Waits until the gate is open, and counts the block as work under way."""
        await self.until_open()
        self.under_way.append(description)
        try:
            yield
        finally:
            self.under_way.remove(description)
            self._notify()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Keeps new work out while the block runs."""
        self.is_closed = True
        self._notify()
        try:
            yield
        finally:
            self.is_closed = False
            self._notify()
