"""Makes this host serve the releases that the store places on it, and reports the outcomes.

A chain that needs attention gets a task of its own, which ends once the chain is as the store says.
While the store is out of reach, the host goes on with what it served last.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.restoring import restore_all
from edgectl._internal.agent.rollout.subscriber_sync import SubscriberSource
from edgectl._internal.agent.rollout.versions import Versions
from edgectl._internal.agent.store.acme_records import CERTIFICATES, with_certificate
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

_LONGEST_PAUSE = 60  # seconds between retries, which back off exponentially
_LONGEST_ERROR = 2000  # characters in a report
# Seconds for which a chain without a placement still passes its health check. A host that has just
# rejoined its host pool may lack its placements for a moment.
_PLACEMENT_GRACE = 2
_DRAIN_POLL = 0.25  # seconds


def _is_same(one: Release | None, other: Release) -> bool:
    """Whether two are the same release, whatever certificates they have."""
    return one is not None and one["id"] == other["id"]


class Reconciler:
    def __init__(self, store: Store, versions: Versions, host: str) -> None:
        self._store = store
        self._versions = versions
        self._host = host
        # Whether a chain that has moved to other hosts has work here besides its instances.
        self.is_needed: Callable[[str], bool] = lambda _: False
        # All of these hold, or are keyed by, the names of chains.
        self._needs_task = asyncio.Queue[str]()
        self._wakeups: dict[str, asyncio.Event] = {}  # for each chain that has a task
        self._draining: set[str] = set()  # still served, but moved to other hosts
        self._last_served = versions.stored()
        # Each event is set, and removed, after the first attempt to restore its chain at start-up.
        self._restored = {name: asyncio.Event() for name in self._last_served}
        store.listeners.append(self._on_change)
        self._on_change("pool", "")  # wakes every chain

    async def run(self) -> None:
        """Restores what was served before, and from then on follows the store."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._restore_all())
            while name := await self._needs_task.get():
                tasks.create_task(self._reconcile(name))

    async def _restore_all(self) -> None:
        """Tries each chain once. One that fails is tried again, and reported, by its own task."""
        releases = {name: self._last_served[name] for name in self._restored}
        for name in releases.keys() & self._versions.served.keys():  # as after a reload
            del releases[name]
            self._restored.pop(name).set()
        if not releases:
            return

        async def restore(name: str) -> None:
            with suppress(Problem):
                await self._versions.restore(name, releases[name])
            self._restored.pop(name).set()

        with suppress(Problem):
            await self._versions.reserve(releases)
        needs = {name: release["needs"] for name, release in releases.items()}
        await restore_all(needs, restore, self._versions.awaited)

    async def restored(self, *, only_middleboxes: bool = False) -> None:
        """Waits for one attempt to restore each chain that was served before this start."""
        for name, release in list(self._last_served.items()):
            is_middlebox = bool(release["needs"]["matches"])
            if name in self._restored and (is_middlebox or not only_middleboxes):
                await self._restored[name].wait()

    def _on_change(self, kind: str, name: str) -> None:
        if kind == "pool":
            for chain_name in {*self._last_served, *self._store.values["chains"]}:
                self._wake(chain_name)
        elif kind in ("chains", "subscribers"):
            self._wake(name)
        elif kind == CERTIFICATES:
            tenant = name.partition("/")[0]
            for chain_name, chain in self._store.values["chains"].items():
                release = placed_release(chain, self._host)
                if chain_name.startswith(f"{tenant}/") and release and "acme" in release["needs"]:
                    self._wake(chain_name)

    def _wake(self, name: str) -> None:
        """Wakes the chain's task, or asks for one if the chain concerns this host."""
        if name in self._wakeups:
            self._wakeups[name].set()
        elif name in self._last_served or self._wanted(name):
            self._wakeups[name] = asyncio.Event()
            self._needs_task.put_nowait(name)

    def _wanted(self, name: str) -> Release | None:
        """The release of the chain that this host should serve, if any."""
        if self._store.problem:
            return self._last_served.get(name)
        chain: Chain | None = self._store.get("chains", name)
        release = placed_release(chain, self._host) if chain else None
        return release and with_certificate(self._store.values[CERTIFICATES], name, release)

    def _subscriber_source(self, name: str) -> SubscriberSource:
        return lambda: None if self._store.problem else Subscribers.read(self._store.get, name)

    async def follow_subscribers(self, name: str) -> None:
        """Puts the chain's stored subscribers in force here, even in the middle of a rollout."""
        await self._versions.subscribers.follow(name, self._subscriber_source(name))

    def is_ready(self, name: str) -> bool:
        """Whether the chain passes its health check on this host."""
        is_served = name in self._versions.served or name in self._versions.watched
        return is_served and name not in self._draining

    def is_all_ready(self) -> bool:
        """Whether this host serves every placed chain that its own health check requires.

        A chain is required if this host has served it before, or if it is for every host and has no
        rollout under way. If a rollout counted, one deploy could fail every host's check at once.
        """

        def is_required(name: str) -> bool:
            chain: Chain | None = self._store.get("chains", name)
            current = chain["current"] if chain and not chain["target"] else None
            return name in self._last_served or bool(current and not current["policy"]["replicas"])

        unserved = (name for name in self._wakeups if name not in self._versions.served)
        return not any(self._wanted(name) and is_required(name) for name in unserved)

    def _report(self, name: str, release: Release | None, error: str | None = None) -> None:
        """Publishes this host's report on the chain. Without a release, deletes the report."""
        served = self._versions.served.get(name)
        memory = served.memory if served else 0
        report = Report(release=release["id"], error=error, memory=memory) if release else None
        self._store.announce(("reports", f"{name}/{self._host}"), report)

    async def _sleep_until_woken(self, name: str, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wakeups[name].wait()

    async def _serve(self, name: str, release: Release) -> None:
        chain: Chain | None = self._store.get("chains", name)
        before = self._versions.served.get(name)
        # If this host serves the release already, then at most its certificate is new.
        is_new = not before or not _is_same(before.release, release)
        # Only an update is watched: a first deploy has no release to go back to.
        is_rolling = chain and chain["current"] and _is_same(chain["target"], release)
        is_update = not self._store.problem and is_rolling and is_new

        def is_wanted() -> bool:
            return bool(self._store.problem) or _is_same(self._wanted(name), release)

        if is_new and before and before.release["content"] != release["content"]:
            # Withdraw the report on the old release. Otherwise a rollback to that release would
            # count this host as done while the host still serves the new one.
            report = Report(release="", error=None, memory=before.memory)
            self._store.announce(("reports", f"{name}/{self._host}"), report)
        await self._versions.start(
            name,
            release,
            self._subscriber_source(name),
            watch_while=is_wanted if is_update else None,
        )
        self._last_served[name] = release
        self._draining.discard(name)
        self._report(name, release)
        if is_new:
            log(
                "info",
                "serving",
                chain=name,
                revision=release["revision"],
                digest=release["digest"],
            )

    async def _drain(self, name: str) -> None:
        """Waits for the clients of a chain that has moved to other hosts, up to its drain time.

        Returns at once if the chain is removed, or is placed on this host again.
        """
        start = time.monotonic()
        while not self._wanted(name) and (chain := self._store.get("chains", name)):
            release = newest_release(chain)
            if not release:  # the chain's first rollout has failed
                return
            waited = time.monotonic() - start
            if waited > _PLACEMENT_GRACE:
                self._draining.add(name)
                if waited > release["policy"]["drain_ns"] / units.SECOND:
                    return
                # New clients may come until load balancers have noticed the failing health check.
                is_noticed = waited > 2 * _PLACEMENT_GRACE
                if (
                    is_noticed
                    and not self.is_needed(name)
                    and not await self._versions.has_clients(name)
                ):
                    return
            self._wakeups[name].clear()
            await self._sleep_until_woken(name, _DRAIN_POLL)

    async def _stop_serving(self, name: str) -> None:
        was_served = name in self._versions.served
        if was_served:
            await self._drain(name)
        if self._wanted(name):  # it was placed here again meanwhile
            self._wakeups[name].set()
            return
        await self._versions.end(name)
        self._last_served.pop(name, None)
        self._draining.discard(name)
        self._report(name, None)
        if was_served:
            log("info", "no longer serving", chain=name)

    def _report_failure(self, name: str, release: Release | None, problem: Problem) -> None:
        error = str(problem)[:_LONGEST_ERROR]
        revision = release["revision"] if release else None
        log("error", "cannot serve", chain=name, revision=revision, error=error)
        if release:
            self._report(name, release, error)

    async def _back_off(self, name: str, release: Release | None, seconds: float) -> None:
        """Waits for `seconds`, or until `release` is no longer the one that is wanted."""
        end = time.monotonic() + seconds
        while self._wanted(name) == release and (left := end - time.monotonic()) > 0:
            self._wakeups[name].clear()
            await self._sleep_until_woken(name, left)

    async def _reconcile(self, name: str) -> None:
        """One chain's task. It ends once the chain is as wanted, and has not changed meanwhile."""
        wakeup = self._wakeups[name]
        pause = 1.0
        if name in self._restored:
            await self._restored[name].wait()
        while True:
            wakeup.clear()
            release = self._wanted(name)
            try:
                if release:
                    await self._serve(name, release)
                else:
                    await self._stop_serving(name)
            except Problem as problem:
                if self._wanted(name) == release:
                    self._report_failure(name, release, problem)
                    await self._back_off(name, release, pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            if not wakeup.is_set():
                del self._wakeups[name]
                return
