"""Has this host serve what the store says, and reports how that went.

Out of touch with the store, it goes on with what it served last.
"""

import asyncio
import time
from contextlib import suppress

from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.subscriber_sync import SubscriberSource
from edgectl._internal.agent.rollout.versions import Versions
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import (
    Chain,
    Release,
    Report,
    newest_release,
    placed_release,
)
from edgectl._internal.agent.store.subscriber_records import Subscribers
from edgectl._internal.config import units

_LONGEST_PAUSE = 60
_LONGEST_ERROR = 2000
# A host that is back in its pool may be without a seat for a moment.
_SEAT_GRACE = 2


class Reconciler:
    def __init__(self, store: Store, versions: Versions, host: str) -> None:
        self._store, self._versions, self._host = store, versions, host
        self._untended = asyncio.Queue[str]()
        self._news: dict[str, asyncio.Event] = {}  # for each chain that has a task
        self._leaving: set[str] = set()
        self._last = versions.stored()
        self._restored = {name: asyncio.Event() for name in self._last}
        store.listeners.append(self._on_change)
        self._on_change("pool", "")

    async def run(self) -> None:
        """Restores what was served before, and from then on follows the store."""
        async with asyncio.TaskGroup() as tasks:
            while name := await self._untended.get():
                tasks.create_task(self._tend(name))

    async def restored(self, *, only_middleboxes: bool = False) -> None:
        """Waits until each has been tried once."""
        for name, release in list(self._last.items()):
            if name in self._restored and (release["needs"]["matches"] or not only_middleboxes):
                await self._restored[name].wait()

    def _on_change(self, kind: str, name: str) -> None:
        if kind == "pool":
            for each in {*self._last, *self._store.values["chains"]}:
                self._wake(each)
        elif kind in ("chains", "subscribers"):
            self._wake(name)

    def _wake(self, name: str) -> None:
        if name in self._news:
            self._news[name].set()
        elif name in self._last or self._wanted(name):
            self._news[name] = asyncio.Event()
            self._untended.put_nowait(name)

    def _wanted(self, name: str) -> Release | None:
        if self._store.problem:
            return self._last.get(name)
        chain: Chain | None = self._store.get("chains", name)
        return placed_release(chain, self._host) if chain else None

    def _subscribers(self, name: str) -> SubscriberSource:
        return lambda: None if self._store.problem else Subscribers.read(self._store.get, name)

    async def follow_subscribers(self, name: str) -> None:
        """Puts the chain's stored subscribers in force here, even in the middle of a rollout."""
        await self._versions.subscribers.follow(name, self._subscribers(name))

    def is_ready(self, name: str) -> bool:
        is_served = name in self._versions.served or name in self._versions.watched
        return is_served and name not in self._leaving

    def is_all_ready(self) -> bool:
        """What counts is what it has served before, and what all other hosts serve already. If a
        rollout counted, one deploy could take every host out at once.
        """

        def is_owed(name: str) -> bool:
            chain: Chain | None = self._store.get("chains", name)
            current = chain["current"] if chain and not chain["target"] else None
            return name in self._last or bool(current and not current["policy"]["replicas"])

        unserved = (name for name in self._news if name not in self._versions.served)
        return not any(self._wanted(name) and is_owed(name) for name in unserved)

    def _report(self, name: str, release: Release | None, error: str | None = None) -> None:
        memory = served.memory if (served := self._versions.served.get(name)) else 0
        report = Report(release=release["id"], error=error, memory=memory) if release else None
        self._store.announce(("reports", f"{name}/{self._host}"), report)

    async def _pause(self, name: str, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news[name].wait()

    async def _serve(self, name: str, release: Release) -> None:
        chain: Chain | None = self._store.get("chains", name)
        is_fresh, before = not self._store.problem, self._versions.served.get(name)

        def is_wanted() -> bool:
            return bool(self._store.problem) or self._wanted(name) == release

        if before and before.release["content"] != release["content"]:
            # It is about to serve another, so a rollback has to wait for its word.
            report = Report(release="", error=None, memory=before.memory)
            self._store.announce(("reports", f"{name}/{self._host}"), report)
        await self._versions.start(
            name,
            release,
            self._subscribers(name),
            is_wanted
            if is_fresh and chain and chain["current"] and chain["target"] == release
            else None,
        )
        self._last[name] = release
        self._leaving.discard(name)
        self._report(name, release)
        if not before or before.release["id"] != release["id"]:
            log(
                "info",
                "serving",
                chain=name,
                revision=release["revision"],
                digest=release["digest"],
            )

    async def _leave(self, name: str) -> None:
        """A chain that has moved keeps its clients here for a while; a removed one does not."""
        served, start = self._versions.served.get(name), time.monotonic()
        while served and not self._wanted(name) and (chain := self._store.get("chains", name)):
            if not (release := newest_release(chain)):  # its first rollout has failed
                break
            drain = release["policy"]["drain_ns"] / units.SECOND
            if (waited := time.monotonic() - start) > _SEAT_GRACE:
                self._leaving.add(name)
                is_noticed = waited > 2 * _SEAT_GRACE
                if waited > drain or (is_noticed and not await self._versions.has_clients(name)):
                    break
            self._news[name].clear()
            await self._pause(name, 0.25)
        if self._wanted(name):
            return self._news[name].set()
        await self._versions.end(name)
        self._last.pop(name, None)
        self._leaving.discard(name)
        self._report(name, None)
        if served:
            log("info", "no longer serving", chain=name)

    async def _tend(self, name: str) -> None:
        news, pause = self._news[name], 1.0
        if name in self._restored:
            with suppress(Problem):  # the loop tries again, and says why not
                await self._versions.start(name, self._last[name], lambda: None)
            self._restored.pop(name).set()
        while True:
            news.clear()
            release = self._wanted(name)
            try:
                await (self._serve(name, release) if release else self._leave(name))
            except Problem as problem:
                if self._wanted(name) != release:
                    continue
                error = str(problem)[:_LONGEST_ERROR]
                log(
                    "error",
                    "cannot serve",
                    chain=name,
                    revision=release and release["revision"],
                    error=error,
                )
                if release:
                    self._report(name, release, error)
                end, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
                while self._wanted(name) == release and (left := end - time.monotonic()) > 0:
                    news.clear()
                    await self._pause(name, left)
                continue
            if not news.is_set():
                del self._news[name]
                return
