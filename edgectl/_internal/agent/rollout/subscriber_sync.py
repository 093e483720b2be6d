"""Keeps the daemon's subscribers, and this host's own copy of them, in step with the store's."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import Key
from edgectl._internal.agent.store.subscriber_records import HEADS, PARTS, Subscribers

# Gives the subscribers that a chain should have, or None if the store may be stale.
SubscriberSource = Callable[[], Subscribers | None]


class SubscriberSync:
    def __init__(self, daemon: DaemonClient, database: Database) -> None:
        self._daemon, self._database = daemon, database
        self._in_force: dict[str, Subscribers] = {}  # for each chain that the daemon has
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def _lock(self, chain: str) -> asyncio.Lock:
        return self._locks.setdefault(chain, asyncio.Lock())

    def _saved(self, chain: str) -> Subscribers:
        return Subscribers.read(lambda *key: self._database.host_records.get(key), chain)

    def _save(self, new: Subscribers) -> None:
        if self._database.host_records.get((HEADS, new.chain)) == new.head:
            return
        old = self._saved(new.chain)
        records: dict[Key, Any] = {(PARTS, it): None for it in old.parts.keys() - new.parts.keys()}
        records |= {(PARTS, name): it for name, it in new.parts.items() if name not in old.parts}
        self._database.update_host_records(records | {(HEADS, new.chain): new.head})

    async def _enforce(self, new: Subscribers) -> None:
        if (old := self._in_force[new.chain]).head != new.head:
            await self._daemon.call(f"/v1/chains/{new.chain}/clients", await new.daemon_edit(old))
            self._in_force[new.chain] = new

    async def begin(self, chain: str, source: SubscriberSource) -> None:
        """For a chain that the daemon has just loaded. Without the store, it gets the own copy."""
        async with self._lock(chain):
            self._in_force[chain] = Subscribers.none(chain)
            await self._enforce(wanted := source() or self._saved(chain))
            self._save(wanted)

    async def follow(self, chain: str, source: SubscriberSource) -> None:
        """When this returns, what the source had at the call is in force, or something newer."""
        async with self._lock(chain):
            if chain in self._in_force and (wanted := source()):
                await self._enforce(wanted)
                self._save(wanted)

    async def withdraw(self, chain: str) -> None:
        """Takes them from the daemon, where a chain that is loaded again soon would find them."""
        async with self._lock(chain):
            if chain in self._in_force:
                with suppress(Problem):
                    await self._enforce(Subscribers.none(chain))
                del self._in_force[chain]

    def forget(self, chain: str) -> None:
        """Deletes the own copy."""
        self._save(Subscribers.none(chain))
