"""The desired state. Every host has all of it in memory, and changes it by transactions."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from edgectl._internal.agent.problems import Busy, Unavailable

Key = tuple[str, str]  # a kind and a name
Result = TypeVar("Result")

NOT_READ_YET = "it has not been read yet"
_TRIES = 20


class Store(ABC):
    """Values are shared, so nobody changes one in place."""

    def __init__(self) -> None:
        self.values: dict[str, dict[str, Any]] = defaultdict(dict)
        self.revisions: dict[Key, int] = {}
        self.problem: str | None = NOT_READ_YET  # why the values may be stale
        self.listeners: list[Callable[[str, str], None]] = []
        self._changed = asyncio.Event()

    def get(self, kind: str, name: str) -> Any:
        return self.values[kind].get(name)

    def is_leader(self, host: str) -> bool:
        """Whether `host` is the host pool's leader: the live host whose name sorts first."""
        return not self.problem and min(self.values["hosts"], default=None) == host

    def check_fresh(self) -> None:
        if self.problem:
            fix = "What is deployed is still served. Try again, or through another host."
            raise Unavailable(f"this host is out of touch with its pool: {self.problem}\n{fix}")

    def apply(self, key: Key, value: Any, revision: int) -> None:
        """Takes in a change that has been made. None deletes."""
        kind, name = key
        if value is None:
            self.values[kind].pop(name, None)
            self.revisions.pop(key, None)
        else:
            self.values[kind][name], self.revisions[key] = value, revision
        self.notify(kind, name)

    def notify(self, kind: str, name: str) -> None:
        for listener in self.listeners:
            listener(kind, name)
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def transact(self, edit: Callable[["Transaction"], Result]) -> Result:
        """Calls `edit` again until nothing that it read has changed meanwhile."""
        for _ in range(_TRIES):
            result = edit(transaction := Transaction(self))
            if await transaction.commit():
                return result
        raise Busy("others keep changing the same thing")

    @abstractmethod
    async def commit(self, read: dict[Key, int], written: dict[Key, Any]) -> bool:
        """Writes all, if each of `read` is still at that revision, or absent at 0. Either way the
        values then show the outcome.
        """

    @abstractmethod
    def announce(self, key: Key, value: Any) -> None:
        """Sets, or with None deletes, a value that lasts only while this host does."""

    @abstractmethod
    async def run(self) -> None:
        """Keeps the values fresh, for ever."""


class Transaction:
    def __init__(self, store: Store) -> None:
        store.check_fresh()
        self.store = store
        self._read: dict[Key, int] = {}
        self._written: dict[Key, Any] = {}

    def get(self, kind: str, name: str) -> Any:
        self._read.setdefault((kind, name), self.store.revisions.get((kind, name), 0))
        return self.store.get(kind, name)

    def put(self, kind: str, name: str, value: Any) -> None:
        if self.get(kind, name) is not None or value is not None:
            self._written[kind, name] = value

    async def commit(self) -> bool:
        return not self._written or await self.store.commit(self._read, self._written)
