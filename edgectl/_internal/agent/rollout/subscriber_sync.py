"""Keeps the daemon's subscribers in step with the store's.

It also saves a copy in the host records, for a restart while the store is out of reach.
"""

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
        self._daemon = daemon
        self._database = database
        self._in_force: dict[str, Subscribers] = {}  # for each chain that the daemon has
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def _lock(self, chain: str) -> asyncio.Lock:
        return self._locks.setdefault(chain, asyncio.Lock())

    def _saved(self, chain: str) -> Subscribers:
        return Subscribers.read(lambda *key: self._database.host_records.get(key), chain)

    def _save(self, new: Subscribers) -> None:
        """Updates the saved copy, writing only the parts that differ."""
        if self._database.host_records.get((HEADS, new.chain)) == new.head:
            return
        old = self._saved(new.chain)
        records: dict[Key, Any] = {}
        for name in old.parts.keys() - new.parts.keys():
            records[PARTS, name] = None
        for name, packed in new.parts.items():
            if name not in old.parts:
                records[PARTS, name] = packed
        records[HEADS, new.chain] = new.head
        self._database.update_host_records(records)

    async def _send_to_daemon(self, new: Subscribers) -> None:
        if (old := self._in_force[new.chain]).head != new.head:
            await self._daemon.call(f"/v1/chains/{new.chain}/clients", await new.daemon_edit(old))
            self._in_force[new.chain] = new

    async def begin(self, chain: str, source: SubscriberSource) -> None:
        """Gives a newly loaded chain its subscribers: the source's, or else the saved copy."""
        async with self._lock(chain):
            self._in_force[chain] = Subscribers.none(chain)
            wanted = source() or self._saved(chain)
            await self._send_to_daemon(wanted)
            self._save(wanted)

    def adopt(self, chain: str) -> None:
        """Notes that the daemon has the saved copy already, as it does after a reload."""
        self._in_force[chain] = self._saved(chain)

    async def follow(self, chain: str, source: SubscriberSource) -> None:
        """Brings a loaded chain's subscribers up to date.

        On return, the daemon has what the source had at the call, or something newer.
        """
        async with self._lock(chain):
            if chain in self._in_force and (wanted := source()):
                await self._send_to_daemon(wanted)
                self._save(wanted)

    async def withdraw(self, chain: str) -> None:
        """Clears the chain's subscribers in the daemon, or its next deploy could get them."""
        async with self._lock(chain):
            if chain in self._in_force:
                with suppress(Problem):
                    await self._send_to_daemon(Subscribers.none(chain))
                del self._in_force[chain]

    def forget(self, chain: str) -> None:
        """Deletes the saved copy."""
        self._save(Subscribers.none(chain))
