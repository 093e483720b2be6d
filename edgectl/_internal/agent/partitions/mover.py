"""Gives this host's partitions to other hosts by live moves: for balance, a drain or a stop.

The owner plans its own moves. It marks them in the chain's table with one write, has its daemon
make them one by one, and records their outcomes with another.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log, log_sparingly
from edgectl._internal.agent.partitions import candidates, key_spaces, rules, table
from edgectl._internal.agent.partitions.daemon_link import DaemonLink
from edgectl._internal.agent.partitions.table import Entry, Holder, Table
from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.records import Release, drain_target
from edgectl._internal.daemon_protocol import MoveKeysReply, MoveKeysRequest

_WORKERS = 4  # how many chains have moves under way at once
_MAX_SLOW_REFUSALS = 3  # in a row; the other moves to that host then wait for the next retry
# All in seconds.
_SETTLE = 2  # for which the live hosts must stay the same, before partitions move for balance
_RECORD_AFTER = 1  # a longer series of moves records its outcomes as it goes
_SLOW = 1  # a refusal that takes longer is slow
_FIRST_RETRY = 2  # of refused moves; retries back off exponentially
_LAST_RETRY = 120
_RETRY_AFTER_ERROR = 1

NO_OTHER_HOST = "no other host serves the chain"


@dataclass
class Totals:
    """What has moved away."""

    partitions: int = 0
    uncertain: int = 0  # of those partitions, the ones whose instances may have ended
    instances: int = 0
    longest_pause_ns: int = 0


@dataclass
class _Refusals:
    """The moves of one chain that have been refused since its last retry."""

    reasons: dict[tuple[int, Holder], str] = field(default_factory=dict)
    pause: float = _FIRST_RETRY
    retry: asyncio.TimerHandle | None = None


class Mover:
    """`served` gives the release of a chain that this host serves, if that is per-key."""

    def __init__(
        self,
        store: Store,
        daemon: DaemonClient,
        link: DaemonLink,
        served: Callable[[str], Release | None],
    ) -> None:
        self._store = store
        self._daemon = daemon
        self._link = link
        self._served = served
        self.totals = Totals()
        # By chain that this host should give up: how many partitions cannot move, by the reason.
        self._stayed: dict[str, Counter[str]] = {}
        self._refusals = defaultdict[str, _Refusals](_Refusals)
        self._seen: set[str] = set()  # the chains that have had a step
        self._due: set[str] = set()
        self._active: set[str] = set()
        self._locks = WeakValueDictionary[tuple[str, int], asyncio.Lock]()
        self._pauses = 0
        self._changed = asyncio.Event()
        self._terms: dict[str, str | None] = {}  # of the live hosts
        self._settled_at = 0.0
        store.listeners.append(self._on_change)

    @property
    def is_leaving(self) -> bool:
        presence = self._store.get("hosts", self._link.own.host) or {}
        return bool(presence.get("is_leaving"))

    def lock(self, chain: str, partition: int) -> asyncio.Lock:
        return self._locks.setdefault((chain, partition), asyncio.Lock())

    # ---- Scheduling ----

    def _signal(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def holds(self, chain: str) -> bool:
        """Whether the chain's table names this host in its present term."""
        record = self._store.get(table.KIND, chain)
        is_valid = table.is_valid(record, self._store.get(key_spaces.KIND, chain))
        return is_valid and [*self._link.own] in record["holders"]

    def _held_chains(self) -> list[str]:
        return list(filter(self.holds, self._store.values[table.KIND]))

    def _wake(self, chain: str) -> None:
        if self.holds(chain):
            self._due.add(chain)
        elif chain in self._seen:
            self._stayed.pop(chain, None)
            self._forget_refusals(chain)
        elif not self.is_leaving:
            return
        self._signal()

    def _wake_all(self) -> None:
        if self._store.values[table.KIND]:
            self._due.update(self._held_chains())
            self._signal()

    def _on_change(self, kind: str, name: str) -> None:
        if kind in ("chains", key_spaces.KIND, table.KIND):
            self._wake(name)
        elif kind == "reports":
            self._wake(name.rpartition("/")[0])
        elif kind in ("pool", "members", "hosts"):
            presence = self._store.get("hosts", name) or {}
            if kind == "hosts" and self._terms.get(name) != presence.get("term"):
                self._terms[name] = presence.get("term")
                self._settled_at = time.monotonic() + _SETTLE
                asyncio.get_running_loop().call_later(_SETTLE + 0.01, self._wake_all)
            self._wake_all()

    def _forget_refusals(self, chain: str) -> None:
        if (refusals := self._refusals.pop(chain, None)) and refusals.retry:
            refusals.retry.cancel()

    def _retry_later(self, chain: str) -> None:
        refusals = self._refusals[chain]

        def retry() -> None:
            self._refusals[chain] = _Refusals(pause=min(2 * refusals.pause, _LAST_RETRY))
            self._wake(chain)

        if not refusals.retry:
            refusals.retry = asyncio.get_running_loop().call_later(refusals.pause, retry)
            reasons = Counter(refusals.reasons.values())
            log("warning", "partitions cannot move", chain=chain, reasons=reasons)

    def start_over(self) -> None:
        """Forgets what has moved or was refused, and looks at every chain again."""
        self.totals = Totals()
        self.retry()

    def has_refusals(self) -> bool:
        return any(reason != NO_OTHER_HOST for it in self._stayed.values() for reason in it)

    def retry(self) -> None:
        """Tries the refused moves again now."""
        self._stayed = {}
        for chain in list(self._refusals):
            self._forget_refusals(chain)
        self._wake_all()

    def stayed(self) -> dict[str, Counter[str]]:
        """By chain, how many partitions this host has failed to give up, by the reason."""
        return self._stayed

    def is_settled(self) -> bool:
        """Whether every partition that this host should give up has been tried."""
        return all(chain in self._stayed for chain in self._held_chains())

    async def settled(self) -> None:
        await self._until(lambda: self._store.problem or self.is_settled())

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Waits for the moves under way to be recorded, and starts none while the block runs."""
        self._pauses += 1
        try:
            await self._until(lambda: not self._active)
            yield
        finally:
            self._pauses -= 1
            self._signal()

    def _must_stop(self) -> bool:
        return bool(self._pauses or self._store.problem)

    async def _work(self) -> None:
        while True:
            await self._until(lambda: not self._must_stop() and self._due - self._active)
            chain = min(self._due - self._active)
            self._due.remove(chain)
            self._active.add(chain)
            try:
                await self._step(chain)
            except Problem as error:
                log_sparingly("error", "cannot move partitions", chain=chain, error=str(error))
                asyncio.get_running_loop().call_later(_RETRY_AFTER_ERROR, self._wake, chain)
            finally:
                self._active.remove(chain)
                self._signal()
            await asyncio.sleep(0)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_WORKERS):
                tasks.create_task(self._work())

    # ---- Planning ----

    def _plan_balance(self, pool: PoolView, name: str, entries: Table) -> rules.Moves:
        own = self._link.own
        group = [it.holder for it in candidates.key_servers(pool, name) if not it.is_draining]
        if own not in group or pool.chains[name]["target"] or time.monotonic() < self._settled_at:
            return {}
        moves = rules.plan_balance(entries, own, group, self._refusals[name].reasons)
        # What an operator has sent here stays for as long as its source drains.
        live_members = (pool.members[host] for host in pool.hosts if host in pool.members)
        if moves and (
            own.host in map(drain_target, live_members) or candidates.awaited(pool, name)
        ):
            return {}
        return moves

    def _plan_evacuation(
        self, pool: PoolView, name: str, entries: Table, release: Release
    ) -> rules.Moves:
        """Also notes in `_stayed` why nothing can move, unless that is about to change."""
        own = self._link.own
        chain = pool.chains[name]
        preferred = drain_target(pool.members[own.host])
        awaited = candidates.awaited(pool, name)
        if preferred in awaited:
            return {}
        targets = [
            server.holder
            for server in candidates.key_servers(pool, name)
            if server.holder != own
            and not (server.is_draining or server.is_changing)
            and (server.release["content"] == release["content"] or not chain["target"])
        ]
        reasons = self._refusals[name].reasons
        moves = rules.plan_evacuation(entries, own, targets, preferred, reasons)
        if not moves and not awaited and not chain["target"]:
            self._stayed[name] = Counter(
                "; ".join(reasons[partition, it] for it in targets[:3]) or NO_OTHER_HOST
                for partition in rules.owned_by(entries, own)
            )
        return moves

    def _plan(self, pool: PoolView, name: str, entries: Table, release: Release) -> rules.Moves:
        host = self._link.own.host
        if name not in pool.chains or host not in pool.members:
            return {}
        is_placed = host in pool.chains[name]["seats"]
        if self.is_leaving or pool.members[host]["draining"] or not is_placed:
            return self._plan_evacuation(pool, name, entries, release)
        return self._plan_balance(pool, name, entries)

    # ---- Moving ----

    async def _step(self, chain: str) -> None:
        """Does what is due for one chain. Whatever it writes wakes the chain again."""
        link = self._link
        entries = link.table(chain)
        owned = rules.owned_by(entries, link.own)
        marked = [partition for partition in owned if entries[partition].next]
        if chain not in self._seen and self._store.is_taken_over:
            # The previous agent may have made these moves.
            link.decisions[chain] |= {it: rules.moved(entries[it]) for it in marked}
        self._seen.add(chain)
        pool = PoolView.of(self._store)
        release = self._served(chain)
        if link.decisions.get(chain):
            await self._record(chain)
        elif marked:
            await self._make_moves(chain)
        elif not owned:
            return
        elif not release:
            # A host that is about to serve the chain may be given partitions a moment early.
            if link.own not in [server.holder for server in candidates.key_servers(pool, chain)]:
                link.decisions[chain] |= {it: rules.released(entries[it]) for it in owned}
                await self._record(chain)
        elif moves := self._plan(pool, chain, entries, release):
            transaction = Transaction(self._store)
            key_space = transaction.get(key_spaces.KIND, chain)
            transaction.put(table.KIND, chain, table.encode(rules.mark(entries, moves), key_space))
            if await transaction.commit():
                await self._make_moves(chain)
            self._wake(chain)
        elif self._refusals[chain].reasons:
            self._retry_later(chain)

    async def _make_moves(self, chain: str) -> None:
        """Makes the moves that the table has marked, and records them."""
        link = self._link
        entries = link.table(chain)
        await link.sync(chain)
        marked = [it for it in rules.owned_by(entries, link.own) if entries[it].next]
        random.shuffle(marked)  # or a few busy partitions could keep all after them from a try
        slow_refusals = Counter[Holder]()  # in a row
        unresponsive: dict[Holder, str] = {}
        recorded_at = time.monotonic()
        for partition in marked:
            entry = entries[partition]
            if not (target := entry.next) or link.table(chain)[partition] != entry:
                continue
            if self._must_stop() or not table.is_live(target, self._store.values["hosts"]):
                self._decide(chain, partition, rules.stayed(entry))
                continue
            if target in unresponsive:
                self._note(chain, partition, entry, _failure("refused", unresponsive[target]))
                continue
            async with self.lock(chain, partition):
                start = time.monotonic()
                reply = await self._ask_daemon(chain, partition)
            self._note(chain, partition, entry, reply)
            is_slow = reply["outcome"] == "refused" and time.monotonic() - start > _SLOW
            slow_refusals[target] = slow_refusals[target] + 1 if is_slow else 0
            is_uncertain = reply["outcome"] == "uncertain"
            if is_uncertain or slow_refusals[target] == _MAX_SLOW_REFUSALS:
                unresponsive[target] = f"not tried, after other moves failed: {reply['reason']}"
            # After an uncertain move, the partition's calls wait until its next owner is told.
            if is_uncertain or time.monotonic() - recorded_at > _RECORD_AFTER:
                await self._record(chain)
                recorded_at = time.monotonic()
        await self._record(chain)

    async def _ask_daemon(self, chain: str, partition: int) -> MoveKeysReply:
        try:
            request = MoveKeysRequest(chain=chain, partition=partition)
            reply: MoveKeysReply = await self._daemon.call("/move/keys", request)
        except Unavailable as error:
            return _failure("uncertain", str(error))
        except Problem as error:
            return _failure("refused", str(error))
        return reply

    def _decide(self, chain: str, partition: int, decision: rules.Decision) -> None:
        if self._link.table(chain)[partition] == decision.before:
            self._link.decisions[chain][partition] = decision

    def _note(self, chain: str, partition: int, entry: Entry, reply: MoveKeysReply) -> None:
        assert entry.next
        to, reason = entry.next.host, reply["reason"]
        if reply["outcome"] == "refused":
            self._refusals[chain].reasons[partition, entry.next] = f"to {to}: {reason}"
            self._decide(chain, partition, rules.stayed(entry))
            return
        self._decide(chain, partition, rules.moved(entry))
        self.totals.partitions += 1
        if reply["outcome"] == "moved":
            self.totals.instances += reply["instances"]
            self.totals.longest_pause_ns = max(self.totals.longest_pause_ns, reply["pause_ns"])
        else:
            self.totals.uncertain += 1
            message = "a move's outcome is uncertain, so its instances may have ended"
            log("warning", message, chain=chain, partition=partition, to=to, reason=reason)

    async def _record(self, chain: str) -> None:
        """Writes this host's decisions to the store, once its daemon has them."""

        def edit(transaction: Transaction) -> None:
            key_space = transaction.get(key_spaces.KIND, chain)
            before = table.decode(transaction.get(table.KIND, chain), key_space)
            after = rules.with_decisions(before, self._link.decisions.get(chain, {}))
            if after != before:
                transaction.put(table.KIND, chain, table.encode(after, key_space))

        await self._link.sync(chain)
        await self._store.transact(edit)


def _failure(outcome: str, reason: str) -> MoveKeysReply:
    return MoveKeysReply(outcome=outcome, instances=0, pause_ns=0, reason=reason)
