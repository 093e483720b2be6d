"""The leader's job: gives an owner to each partition that has none, or whose owner is gone.

While hosts disagree on who leads, two may try. Each try is a transaction, so only one wins.
"""

import asyncio
import time

from edgectl._internal.agent.logs import log, log_sparingly
from edgectl._internal.agent.partitions import candidates, key_spaces, rules, table
from edgectl._internal.agent.partitions.table import Holder
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Store, Transaction

# What one transaction may concern. With two records for each chain, this is within etcd's limit.
_MAX_CHAINS = 20
_MAX_HOSTS = 70


class Takeover:
    """Runs on every host, and acts only on the one that leads.

    When this host regains contact with the store, the others may have been cut off too. So a member
    that it has not seen since gets `grace` seconds to come back, and so to keep its instances.
    """

    def __init__(self, store: Store, host: str, grace: float) -> None:
        self._store = store
        self._host = host
        self._grace = grace
        self._grace_end = 0.0
        self._awaited: set[str] = set()  # the members that the grace applies to
        self._due: set[str] = set()  # chains
        self._are_all_due = True
        store.listeners.append(self._on_change)

    def _on_change(self, kind: str, name: str) -> None:
        values = self._store.values
        if kind in ("chains", "reports", key_spaces.KIND, table.KIND):
            chain = name.rpartition("/")[0] if kind == "reports" else name
            if chain in values[key_spaces.KIND] or chain in values[table.KIND]:
                self._due.add(chain)
        elif kind == "pool":
            self._are_all_due = True
            self._awaited = values["members"].keys() - values["hosts"].keys()
            self._grace_end = time.monotonic() + self._grace
        elif kind in ("members", "hosts"):
            self._are_all_due = True
            if name in values["hosts"] or name not in values["members"]:
                self._awaited.discard(name)

    def _has_work(self) -> bool:
        if self._awaited and time.monotonic() > self._grace_end:
            self._awaited = set()
            self._are_all_due = True
        values = self._store.values
        is_due = self._due or (
            self._are_all_due and (values[key_spaces.KIND] or values[table.KIND])
        )
        return bool(is_due) and self._store.is_leader(self._host)

    async def _step(self, names: list[str]) -> None:
        """Takes chains off the end of `names`, and commits their new tables in one transaction."""
        store = self._store
        pool = PoolView.of(store)
        transaction = Transaction(store)
        replaced: set[str] = set()  # hosts
        changed: list[str] = []  # chains

        def is_over(holder: Holder) -> bool:
            if table.is_live(holder, pool.hosts) or holder.host in self._awaited:
                return False
            if holder.host not in replaced and len(replaced) == _MAX_HOSTS:
                return False  # until the next transaction
            replaced.add(holder.host)
            transaction.get("hosts", holder.host)  # so the commit fails if the host is back by then
            return True

        while names and len(changed) < _MAX_CHAINS:
            name = names.pop()
            key_space, record = store.get(key_spaces.KIND, name), store.get(table.KIND, name)
            before = table.decode(record, key_space)
            if all(table.is_live(entry.owner, pool.hosts) for entry in before):
                continue
            heirs = self._heirs(pool, name) if key_space else []
            after = rules.take_over(before, is_over, heirs, now_ms=int(time.time() * 1000))
            if after != before or (record and not key_space):
                transaction.get(key_spaces.KIND, name)
                transaction.put(table.KIND, name, key_space and table.encode(after, key_space))
                changed.append(name)
        self._due.update(changed)
        if await transaction.commit() and changed and replaced:
            log("info", "partitions are taken over", chains=changed, hosts=sorted(replaced))

    @staticmethod
    def _heirs(pool: PoolView, name: str) -> list[Holder]:
        """A first deploy waits for all of its hosts, so that no partition has to move later."""
        chain = pool.chains.get(name)
        if chain and not chain["current"] and candidates.awaited(pool, name):
            return []
        return candidates.heirs(pool, name)

    async def run(self) -> None:
        values = self._store.values
        while True:
            if not await self._store.until(self._has_work, 1):
                continue
            if self._are_all_due:
                self._due.update(values[key_spaces.KIND], values[table.KIND])
            names = sorted(self._due)
            self._due = set()
            self._are_all_due = False
            try:
                while names:
                    await self._step(names)
            except Problem as error:
                log_sparingly("error", "cannot record owners of partitions", error=str(error))
                self._are_all_due = True
                await asyncio.sleep(1)
