"""The interface to the desired state, which etcd_store.py and local_store.py implement.

Every host has all the records in memory, so reads never wait. Writes are optimistic transactions:
compare-and-swap on the revisions of the records that were read. records.py has their formats.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from edgectl._internal.agent.problems import Busy, Unavailable

Key = tuple[str, str]  # a record's kind and name, such as ("chains", "default/echo")
Result = TypeVar("Result")

NOT_READ_YET = "it has not been read yet"  # a new store's `problem`
LEASE = "lease"  # the kind with which listeners hear that `lease_deadline_ns` has changed
_TRIES = 20  # of a transaction that keeps meeting conflicts


class Store(ABC):
    """This host's copy of the records. All readers share the values: never change one in place."""

    is_shared = False  # whether it is a host pool's

    def __init__(self) -> None:
        self.values: dict[str, dict[str, Any]] = defaultdict(dict)  # by kind, then name
        self.revisions: dict[Key, int] = {}  # at which each record last changed
        self.problem: str | None = NOT_READ_YET  # why the values may be stale
        # Each is called with the kind and name of a record that has changed. When `problem` is set
        # or cleared, they are called for the record ("pool", "pool").
        self.listeners: list[Callable[[str, str], None]] = []
        self._changed = asyncio.Event()
        self.term = os.urandom(8).hex()  # for this host's `Presence`
        self.is_taken_over = False  # whether this agent continues another's term, after a reload
        # Called before the host revokes its lease. If it returns False, the lease is left to end.
        self.before_revoking: Callable[[], Awaitable[bool]] | None = None

    @property
    def lease_deadline_ns(self) -> int:
        """The CLOCK_BOOTTIME up to which this host's `Presence` is sure to last, or 0 if unknown.

        Until then, no other host takes a partition that this copy shows as this host's.
        """
        return 0

    def hand_over(self) -> dict[str, Any]:
        """What the next agent needs for `take_over`, as JSON. It changes nothing."""
        return {"term": self.term}

    def take_over(self, state: dict[str, Any]) -> None:
        """Continues the previous agent's term and lease. Call it before the host starts."""
        self.term = state["term"]
        self.is_taken_over = True

    def detach(self) -> None:  # noqa: B027
        """Leaves the lease to the next agent: from now on, the end of `run` does not revoke it."""

    def get(self, kind: str, name: str) -> Any:
        return self.values[kind].get(name)

    def is_leader(self, host: str) -> bool:
        """Whether `host` is the host pool's leader: the live host whose name sorts first."""
        return not self.problem and min(self.values["hosts"], default=None) == host

    def check_fresh(self) -> None:
        """Raises Unavailable if the values may be stale."""
        if self.problem:
            fix = "What is deployed is still served. Try again, or through another host."
            raise Unavailable(f"this host is out of touch with its pool: {self.problem}\n{fix}")

    def apply(self, key: Key, value: Any, revision: int) -> None:
        """Updates this copy with a change that has been committed. None deletes the record."""
        kind, name = key
        if value is None:
            self.values[kind].pop(name, None)
            self.revisions.pop(key, None)
        else:
            self.values[kind][name] = value
            self.revisions[key] = revision
        self.notify(kind, name)

    def notify(self, kind: str, name: str) -> None:
        """Calls the listeners, and wakes the tasks that wait in `until`."""
        for listener in self.listeners:
            listener(kind, name)
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Waits up to `seconds` for a change to make `condition` hold. Returns whether it does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def transact(self, edit: Callable[["Transaction"], Result]) -> Result:
        """Runs `edit` in a transaction, and again in a new one after each conflict."""
        for _ in range(_TRIES):
            transaction = Transaction(self)
            result = edit(transaction)
            if await transaction.commit():
                return result
        raise Busy("others keep changing the same thing")

    @abstractmethod
    async def commit(self, read: dict[Key, int], written: dict[Key, Any]) -> bool:
        """Writes the records of `written` atomically, if no record of `read` has changed.

        `read` gives the revision that each record must have, or 0 if it must be absent. Returns
        False on a conflict. Either way, this copy then shows the outcome.
        """

    @abstractmethod
    def announce(self, key: Key, value: Any) -> None:
        """Sets an ephemeral record, which lasts only while this host is live. None deletes it."""

    def announced(self, key: Key) -> Any:
        """The value that was last given to `announce`, by this agent or the one before a reload."""
        return self.get(*key)

    @abstractmethod
    async def run(self) -> None:
        """Keeps the values fresh, for ever."""


class Transaction:
    """Collects reads and writes for one `Store.commit`."""

    def __init__(self, store: Store) -> None:
        store.check_fresh()
        self.store = store
        self._read: dict[Key, int] = {}
        self._written: dict[Key, Any] = {}

    def get(self, kind: str, name: str) -> Any:
        """Reads a record, which must then stay unchanged. It does not see earlier `put`s."""
        self._read.setdefault((kind, name), self.store.revisions.get((kind, name), 0))
        return self.store.get(kind, name)

    def put(self, kind: str, name: str, value: Any) -> None:
        """Writes a record, or with None deletes it. This counts as reading the record too."""
        if self.get(kind, name) is not None or value is not None:
            self._written[kind, name] = value

    async def commit(self) -> bool:
        """Returns False, and writes nothing, if a record that was read has changed."""
        return not self._written or await self.store.commit(self._read, self._written)
