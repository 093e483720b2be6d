"""Runs the planner and commits its steps, while this host is the leader (see `Store.is_leader`).

While hosts disagree on who leads, two may try a step. Each step is a transaction, so only one wins.
"""

import asyncio
import time

from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Store, Transaction

_MAX_ERRORS_LOGGED = 10


class Leader:
    """Runs on every host, and acts only on the one that leads.

    When this host regains contact with the store, the others may have been cut off too. So it gives
    them `grace` seconds to come back before it moves their chains.
    """

    def __init__(self, store: Store, host: str, grace: float) -> None:
        self._store = store
        self._host = host
        self._grace = grace
        self._due: set[str] = set()  # the chains that may need a step
        self._are_all_due = True
        self._grace_end = 0.0
        store.listeners.append(self._on_change)

    def _on_change(self, kind: str, name: str) -> None:
        if kind == "chains":
            self._due.add(name)
        elif kind == "reports":
            chain, _, _host = name.rpartition("/")
            self._due.add(chain)
        elif kind in ("pool", "members", "hosts"):
            self._are_all_due = True
        if kind == "pool":
            self._grace_end = time.monotonic() + self._grace

    def _has_work(self) -> bool:
        store = self._store
        if store.problem or not (self._due or self._are_all_due):
            return False
        are_all_live = store.values["hosts"].keys() >= store.values["members"].keys()
        is_settled = are_all_live or time.monotonic() > self._grace_end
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
            self._due = set()
            self._are_all_due = False
            failed = {}
            for name in names:
                try:
                    await self._step(pool, name)
                except Problem as error:
                    failed[name] = str(error)
                await asyncio.sleep(0)
            if failed:
                errors = dict(list(failed.items())[:_MAX_ERRORS_LOGGED])
                log("error", "cannot record placements", errors=errors)
                await asyncio.sleep(1)
                self._due |= failed.keys()
