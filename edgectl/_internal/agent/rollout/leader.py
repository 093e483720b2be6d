"""Takes the planner's steps, on the live host whose name comes first.

While hosts disagree on who that is, two may try; each step is a transaction, so only one is taken.
"""

import asyncio
import time

from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Store, Transaction


class Leader:
    """After a gap in its own contact, it gives the other hosts `grace` seconds to be back too."""

    def __init__(self, store: Store, host: str, grace: float) -> None:
        self._store, self._host, self._grace = store, host, grace
        self._due: set[str] = set()
        self._are_all_due, self._patient_until = True, 0.0
        store.listeners.append(self._on_change)

    def _on_change(self, kind: str, name: str) -> None:
        if kind in ("chains", "reports"):
            self._due.add(name if kind == "chains" else name.rpartition("/")[0])
        self._are_all_due |= kind in ("pool", "members", "hosts")
        if kind == "pool":
            self._patient_until = time.monotonic() + self._grace

    def _has_work(self) -> bool:
        store = self._store
        if store.problem or not (self._due or self._are_all_due):
            return False
        hosts, members = store.values["hosts"], store.values["members"]
        is_settled = time.monotonic() > self._patient_until or hosts.keys() >= members.keys()
        return is_settled and store.is_leader(self._host)

    async def _step(self, pool: PoolView, name: str) -> None:
        transaction = Transaction(self._store)
        if (chain := transaction.get("chains", name)) and (after := pool.step(name)) != chain:
            transaction.put("chains", name, after)
            if not await transaction.commit():
                self._due.add(name)

    async def run(self) -> None:
        while True:
            if not await self._store.until(self._has_work, 1):
                continue
            pool = PoolView.of(self._store)
            names = sorted(pool.chains if self._are_all_due else self._due)
            self._due, self._are_all_due = set(), False
            failed = {}
            for name in names:
                try:
                    await self._step(pool, name)
                except Problem as error:
                    failed[name] = str(error)
                await asyncio.sleep(0)
            if failed:
                log("error", "cannot record placements", errors=dict([*failed.items()][:10]))
                await asyncio.sleep(1)
                self._due |= failed.keys()
