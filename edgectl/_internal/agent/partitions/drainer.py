"""Carries out an operator's drain of this host, and publishes what has come of it.

The mover gives up the partitions. With a target, this also moves the per-client instances there,
for as long as the host drains: clients may keep coming until the operator's route has followed.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.gate import Gate
from edgectl._internal.agent.logs import log, log_sparingly
from edgectl._internal.agent.partitions import candidates
from edgectl._internal.agent.partitions.mover import Mover
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import Drain, DrainReport, Stayed, drain_of
from edgectl._internal.daemon_protocol import MoveClientsReply, MoveClientsRequest

KIND = "drains"
# In seconds.
_FIRST_POLL = 0.05  # between two rounds; it doubles up to `_POLL`
_POLL = 1
_LAST_RETRY = 30  # of clients that could not move; retries back off exponentially
# What a report holds at most.
_MAX_STAYED = 50
_LONGEST_REASON = 500  # characters


@dataclass
class _Attempt:
    """The last attempt to move one chain's clients, which has left some here."""

    stayed: dict[str, int]  # by the reason
    started: int  # the chain's counter; once it has grown, there are new clients to try
    pause: float
    retry_at: float


@dataclass
class _Progress:
    drain: Drain
    clients: int = 0
    uncertain_clients: int = 0
    longest_pause_ns: int = 0
    attempts: dict[str, _Attempt] = field(default_factory=dict)  # by chain


class Drainer:
    def __init__(self, store: Store, daemon: DaemonClient, mover: Mover, host: str) -> None:
        self._store = store
        self._daemon = daemon
        self._mover = mover
        self._host = host
        self.gate = Gate()  # every move of clients passes it
        self._drain: Drain | None = None
        self._has_changed = asyncio.Event()
        store.listeners.append(self._on_change)

    def _on_change(self, kind: str, name: str) -> None:
        if (kind, name) == ("members", self._host):
            member = self._store.get(kind, name)
            if (drain := member and drain_of(member)) != self._drain:
                self._drain = drain
                self._mover.start_over()
                self._has_changed.set()

    @property
    def moves_clients(self) -> bool:
        return bool(self._drain and self._drain["to"])

    async def _move_clients(
        self, progress: _Progress, name: str, to: str, started: int
    ) -> dict[str, int]:
        """Moves a chain's clients, if it is time to try. Returns how many stay, by the reason."""
        last = progress.attempts.get(name)
        if last and last.started == started and time.monotonic() < last.retry_at:
            return last.stayed
        request = MoveClientsRequest(chain=name, to=to)
        async with self.gate.passing(f"a move of the clients of {name}"):
            reply: MoveClientsReply = await self._daemon.call("/move/clients", request)
        progress.clients += reply["moved"]
        progress.uncertain_clients += reply["uncertain"]
        progress.longest_pause_ns = max(progress.longest_pause_ns, reply["pause_ns"])
        if reply["moved"]:
            log("info", "clients have moved", chain=name, to=to, instances=reply["moved"])
        if reply["uncertain"]:
            message = "a move's outcome is uncertain, so its instances may have ended"
            log("warning", message, chain=name, to=to, instances=reply["uncertain"])
        pause = min(2 * last.pause, _LAST_RETRY) if last else _POLL
        progress.attempts[name] = _Attempt(
            reply["stayed"], started, pause, time.monotonic() + pause
        )
        return reply["stayed"]

    async def _drain_clients(self, progress: _Progress, row: Any) -> dict[str, int] | None:
        """Does a round's work for the chain that has this status. Returns how many of its instances
        stay, by the reason; or None while it waits for a rollout.
        """
        name, to = f"{row['tenant']}/{row['name']}", progress.drain["to"]
        pool = PoolView.of(self._store)
        if row["instance"] == "shared":
            return {"a `shared` instance does not move": row["instances"]}
        if not to:
            return {"without --to, only keys move": row["instances"]}
        if name not in pool.chains:
            return {}
        if pool.chains[name]["target"] or to in candidates.awaited(pool, name):
            return None
        targets = [it.holder.host for it in candidates.servers(pool, name) if not it.is_draining]
        if to not in targets:
            return {f"{to} does not serve the chain, or is lost or draining": row["instances"]}
        try:
            return await self._move_clients(progress, name, to, row["started"])
        except Problem as error:
            return {str(error): row["instances"]}

    async def _round(self, progress: _Progress) -> DrainReport:
        stayed = []
        is_settled = True
        for row in (await self._daemon.call("/v1/status"))["chains"]:
            if row["instance"] != "per-key" and row["instances"] and self._drain == progress.drain:
                reasons = await self._drain_clients(progress, row)
                is_settled &= reasons is not None
                name = f"{row['tenant']}/{row['name']}"
                stayed += [
                    Stayed(chain=name, partitions=0, clients=count, reason=why[:_LONGEST_REASON])
                    for why, count in (reasons or {}).items()
                ]
        stayed[:0] = [
            Stayed(chain=name, partitions=count, clients=0, reason=why[:_LONGEST_REASON])
            for name, reasons in sorted(self._mover.stayed().items())
            for why, count in reasons.items()
        ]
        totals = self._mover.totals
        return DrainReport(
            id=progress.drain["id"],
            is_settled=is_settled and self._mover.is_settled(),
            partitions=totals.partitions,
            uncertain=totals.uncertain,
            keys=totals.instances,
            clients=progress.clients,
            uncertain_clients=progress.uncertain_clients,
            longest_pause_ns=max(totals.longest_pause_ns, progress.longest_pause_ns),
            stayed=stayed[:_MAX_STAYED],
            stayed_omitted=max(len(stayed) - _MAX_STAYED, 0),
        )

    async def _follow(self, drain: Drain) -> None:
        """Works on one drain, until the operator ends or replaces it."""
        progress = _Progress(drain)
        published_at = 0.0
        pause = _FIRST_POLL
        while self._drain == drain:
            # The store logs its own problems.
            if not await self._store.until(lambda: not self._store.problem, _POLL):
                continue
            try:
                report = await self._round(progress)
            except Problem as error:
                log_sparingly("error", "cannot drain", error=str(error))
            else:
                # Every host is sent each report, so progress alone is published only now and then.
                if report["is_settled"] or time.monotonic() > published_at + _POLL:
                    self._store.announce((KIND, self._host), report)
                    published_at = time.monotonic()
            await self._store.until(lambda: self._drain != drain, pause)
            pause = min(2 * pause, _POLL)

    async def run(self) -> None:
        while True:
            self._has_changed.clear()
            if self._drain:
                await self._follow(self._drain)
            else:
                self._store.announce((KIND, self._host), None)
                await self._has_changed.wait()
