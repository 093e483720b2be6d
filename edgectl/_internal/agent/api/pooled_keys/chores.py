"""Finishes in the background what a failed request or a lost host has left half done.

Every chore may be repeated, also by two hosts at once.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from edgectl._internal.agent.api.pooled_keys import adoptions, backups, kept_data
from edgectl._internal.agent.api.pooled_keys.owners import Owners, partition_of
from edgectl._internal.agent.api.tokens import Caller
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.logs import log_sparingly
from edgectl._internal.agent.partitions import key_spaces, logouts
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.desired_state import Key, Transaction
from edgectl._internal.agent.store.key_records import (
    ADOPTIONS,
    COPY_LOCKS,
    LOGOUTS,
    PURGES,
    Adoption,
    store_of,
)

_ROUND_SECONDS = 1
_ADOPTION_SECONDS = 3  # for which an adoption is left to the host that began it
# A purge may have failed, or a write that was under way may have landed after it. So it is repeated
# after the first of these times, and once more after the second.
_PURGE_SECONDS = 2
_LAST_PURGE_SECONDS = 600
_EXPIRY_SECONDS = 3600  # between two searches for logouts that have expired
_AT_ONCE = 32


class Chores:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._first_seen: dict[str, dict[tuple[str, int], float]] = {}  # see `_older_than`
        self._purged: set[str] = set()  # the stores whose purge has been repeated once
        self._next_expiry = 0.0

    def _owners(self, chain: str, store_id: str) -> Owners:
        return Owners(self._host, Caller(f"host {self._host.name}", None, {}), chain, store_id)

    def _older_than(self, kind: str, seconds: float) -> list[str]:
        """The names of the records that this host has seen unchanged for so long."""
        now = time.monotonic()
        before = self._first_seen.get(kind, {})
        versions = [(name, self._store.revisions[kind, name]) for name in self._store.values[kind]]
        seen = self._first_seen[kind] = {version: before.get(version, now) for version in versions}
        return [name for (name, _), since in seen.items() if now - since >= seconds]

    def _is_first_with(self, object_store: str) -> bool:
        return kept_data.hosts_with(self._store, object_store)[:1] == [self._host.name]

    def _is_void(self, name: str) -> bool:
        """Whether a record belongs to a key space that has been purged."""
        chain, store_id = store_of(name)
        key_space = self._store.get(key_spaces.KIND, chain)
        return not key_space or key_space["store_id"] != store_id

    async def _delete(self, keys: list[Key]) -> None:
        def edit(transaction: Transaction) -> None:
            for kind, name in keys:
                transaction.put(kind, name, None)

        await self._store.transact(edit)

    async def _finish_adoption(self, owners: Owners, name: str, record: Adoption) -> None:
        async with self._host.changes.passing(f"a login to {owners.chain}"):
            await adoptions.finish(owners, name, record)

    async def _finish_adoptions(self) -> None:
        """The owners of both keys try, since one may lack an `api` for the other to reach."""
        work: list[Awaitable[None]] = []
        for name in self._older_than(ADOPTIONS, _ADOPTION_SECONDS):
            chain, store_id = store_of(name)
            record = self._store.get(ADOPTIONS, name)
            owners = self._host.partitions.owners(chain)
            keys = record["session"], f"account:{record['account']}"
            is_own = any(owners[partition_of(key)] == self._host.name for key in keys)
            if is_own and not self._is_void(name) and len(work) < _AT_ONCE:
                work.append(self._finish_adoption(self._owners(chain, store_id), name, record))
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _tidy_records(self) -> None:
        store, own_name = self._store, self._host.name
        is_leader = store.is_leader(own_name)
        for chain, lock in list(store.values[COPY_LOCKS].items()):
            is_left = lock["host"] == own_name and lock["id"] not in backups.held_locks
            if is_left or (is_leader and lock["host"] not in store.values["hosts"]):
                await backups.unlock(store, chain, lock)
        if not is_leader:
            return
        records = ((kind, name) for kind in (ADOPTIONS, LOGOUTS) for name in store.values[kind])
        await self._delete([key for key in records if self._is_void(key[1])][:_AT_ONCE])
        if time.monotonic() > self._next_expiry:
            await logouts.delete_expired(store)
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS

    async def _repeat_purges(self) -> None:
        last = set(self._older_than(PURGES, _LAST_PURGE_SECONDS))
        due = set(self._older_than(PURGES, _PURGE_SECONDS))
        self._purged &= due
        for store_id in last | (due - self._purged):
            purge = self._store.get(PURGES, store_id)
            if purge and self._is_first_with(purge["object_store"]):
                await self._owners(purge["chain"], store_id).send(self._host.name, "purge", [])
                self._purged.add(store_id)
                if store_id in last:
                    await self._delete([(PURGES, store_id)])

    async def _count_kept_data(self) -> None:
        """Records what each chain without owners takes of its tenant's quota."""
        store = self._store
        for chain, key_space in list(store.values[key_spaces.KIND].items()):
            if "kept" in key_space or "object_store" not in key_space:
                continue
            if self._host.partitions.has_keys(chain):
                continue
            if not store.get("chains", chain) and kept_data.is_still_served(store, chain):
                continue
            if self._is_first_with(key_space["object_store"]):
                key = (key_spaces.KIND, chain)
                read = {it: store.revisions.get(it, 0) for it in (key, ("chains", chain))}
                totals = await kept_data.totals(self._owners(chain, key_space["store_id"]))
                if store.get(*key) is key_space:
                    await store.commit(read, {key: {**key_space, "kept": totals["cost"]}})

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            try:
                if not self._store.problem:
                    await chore()
            except (Problem, OSError, MemoryError) as error:
                log_sparingly("warning", "cannot tidy up a per-key chain", error=str(error))

    async def run(self) -> None:
        chores = (
            self._finish_adoptions,
            self._tidy_records,
            self._repeat_purges,
            self._count_kept_data,
        )
        await asyncio.gather(*map(self._repeat, chores))
