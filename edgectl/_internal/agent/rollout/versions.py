"""Starts and ends versions of chains in the daemon, for the reconciler.

A version is a release that is loaded into one of the daemon's slots. It is loaded, switched to,
perhaps watched for failures, and at last retired. The host records say which releases are served.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.gate import Gate
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout import acme_secrets, verdicts
from edgectl._internal.agent.rollout.bundles import BundleFiles, describe
from edgectl._internal.agent.rollout.restoring import MAX_LOADS, MAX_TENANT_LOADS
from edgectl._internal.agent.rollout.subscriber_sync import SubscriberSource, SubscriberSync
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.records import Release
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units
from edgectl._internal.credentials.tls_secrets import TlsSecrets
from edgectl._internal.daemon import listen_entry
from edgectl._internal.daemon_protocol import (
    LoadReply,
    LoadRequest,
    Reservation,
    RetireRequest,
    RevisionRequest,
    VersionReply,
    VersionRequest,
)
from edgectl._internal.errors import Mistake

_FILL_POLL = 0.01  # seconds
_WATCH_POLL = 0.05  # seconds
_UNUSED_NUMBER = 1 << 30  # for the trial of a chain that has no number yet


class ServedVersion(NamedTuple):
    release: Release
    slot: int  # by which the daemon knows the version
    memory: int  # the bytes of its warm pools


class Versions:
    def __init__(
        self, daemon: DaemonClient, database: Database, bundles: BundleFiles, vault: Vault
    ) -> None:
        self._daemon = daemon
        self._database = database
        self._bundles = bundles
        self._vault = vault
        self.served: dict[str, ServedVersion] = {}  # by chain
        # The chains whose new version is being watched, each with the monotonic time of the end.
        self.watched: dict[str, float] = {}
        self.gate = Gate()  # every start and end of a version passes it
        # The chains whose ports the daemon holds until they are restored, by number.
        self._reserved: dict[int, str] = {}
        self._restoring: set[str] = set()
        self.subscribers = SubscriberSync(daemon, database)
        # Awaited before a release is loaded, though not for a trial. It may raise a Problem.
        self.before_load: Callable[[str, Release], Awaitable[None]] | None = None
        self._load_limit = asyncio.Semaphore(MAX_LOADS)
        self._tenant_load_limits = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_TENANT_LOADS)
        )

    def stored(self) -> dict[str, Release]:
        """The releases that are recorded as served, by chain. A restart restores these."""
        return self._database.host_records_of("served")

    def _chain_number(self, name: str) -> int:
        """Gives a chain's name a number for good, since plugins know chains by their numbers."""
        records = self._database.host_records
        if ("numbers", name) not in records:
            number = records.get(("host", "numbers"), 0)
            self._database.update_host_records(
                {("numbers", name): number, ("host", "numbers"): number + 1}
            )
        return int(records["numbers", name])

    async def _secrets(self, name: str, release: Release, path: Path) -> dict[str, str]:
        """Unseals the secrets. Keys and certificates are checked, and put in the form for `tls`."""
        if not (values := self._vault.open(f"a release of {name}", release["secrets"])):
            return {}
        values |= acme_secrets.pair(self._vault, name, release)
        try:
            return await asyncio.to_thread(TlsSecrets.of(await describe(path), values, {}).usable)
        except Mistake as error:
            raise Problem(error.message.replace(": error: ", ": ", 1)) from None

    async def _send_load(self, name: str, release: Release, path: Path, *, is_trial: bool) -> Any:
        trial_number = self._database.host_records.get(("numbers", name), _UNUSED_NUMBER)
        request = LoadRequest(
            bundle=str(path),
            secrets=await self._secrets(name, release, path),
            ticket_secret=self._vault.derive(f"the TLS tickets of {name}"),
            number=trial_number if is_trial else self._chain_number(name),
            is_trial=is_trial,
            serves_early=name in self._restoring,
        )
        return await self._daemon.call("/load", request)

    async def _load(
        self, name: str, release: Release, *, is_trial: bool, upload: Path | None = None
    ) -> Any:
        """Loads a release into the daemon. Returns a `LoadReply`, or None for a trial.

        If the load fails because the installed file is missing or damaged, that is pulled from the
        registry.
        """
        digest = release["digest"]
        path = upload or self._bundles.path(digest)
        with self._bundles.holding(path):
            try:
                return await self._send_load(name, release, path, is_trial=is_trial)
            except Problem:
                if upload or not await self._bundles.repair(digest):
                    raise
            return await self._send_load(name, release, path, is_trial=is_trial)

    async def try_load(self, name: str, release: Release, upload: Path | None) -> None:
        """Raises what would stop the release from starting, and keeps nothing loaded.

        `upload` is the bundle's file, if that is not installed yet.
        """
        await self._load(name, release, is_trial=True, upload=upload)

    async def _counts(self, slot: int) -> VersionReply:
        reply: VersionReply = await self._daemon.call("/version", VersionRequest(slot=slot))
        return reply

    async def _watch(
        self,
        name: str,
        slot: int,
        seconds: float,
        subscribers: SubscriberSource,
        is_wanted: Callable[[], bool],
    ) -> None:
        """Watches a new version for `seconds`. Raises Problem if it crashes or answers 5xx."""
        start = time.monotonic()
        old = self.served.get(name)
        while True:
            # A failure here is not this release's fault. The reconciler reports it afterwards.
            with suppress(Problem):
                await self.subscribers.follow(name, subscribers)
            counts = await self._counts(slot)
            elapsed = time.monotonic() - start
            left = seconds - elapsed
            verdicts.check_crashes(counts, elapsed, is_over=left <= 0)
            if seconds and verdicts.answers_mostly_5xx(counts, elapsed, is_over=left <= 0):
                verdicts.check_5xx(counts, await self._counts(old.slot) if old else None)
                if left <= 0:
                    log("warning", "it answers mostly 5xx, as the old version does", chain=name)
            if not is_wanted():
                raise Problem("it is no longer wanted")
            if left <= 0:
                if verdicts.is_mostly_abandoned(counts):
                    log("warning", "most clients leave before it answers: it may hang", chain=name)
                return
            await asyncio.sleep(min(left, _WATCH_POLL))

    def _record(self, name: str, served: ServedVersion) -> None:
        self._database.update_host_records({("served", name): served.release})
        self.served[name] = served

    async def start(
        self,
        name: str,
        release: Release,
        subscribers: SubscriberSource,
        watch_while: Callable[[], bool] | None = None,
    ) -> None:
        """Serves the release, and lets the previous version drain.

        If this raises, the previous version still serves. With `watch_while`, the new version is
        first watched for failures, and is abandoned if that function returns False. It is recorded
        only once it has passed, so a restart during the watch brings back the previous version.
        """
        async with self.gate.passing(f"the rollout of {name}"):
            await self._start(name, release, subscribers, watch_while)

    async def _start(
        self,
        name: str,
        release: Release,
        subscribers: SubscriberSource,
        watch_while: Callable[[], bool] | None,
    ) -> None:
        old = self.served.get(name)
        policy = release["policy"]
        await self.subscribers.follow(name, subscribers)
        if old and old.release["content"] == release["content"]:
            if old.release["revision"] != release["revision"]:
                await self._set_revision(old.slot, release)
            self._record(name, old._replace(release=release))
            return
        if self.before_load:
            await self.before_load(name, release)
        tenant = name.partition("/")[0]
        async with AsyncExitStack() as limits:
            if name not in self._restoring:  # or else `restoring` has applied them
                await limits.enter_async_context(self._tenant_load_limits[tenant])
                await limits.enter_async_context(self._load_limit)
            loaded: LoadReply = await self._load(name, release, is_trial=False)
        slot = loaded["slot"]
        try:
            await self._set_revision(slot, release)
            if not old:
                await self.subscribers.begin(name, subscribers)
            if watch_while and not watch_while():
                raise Problem("it is no longer wanted")
            await self._daemon.call("/switch", VersionRequest(slot=slot))
            if watch_while:
                seconds = policy["watch_ns"] / units.SECOND
                self.watched[name] = time.monotonic() + seconds
                await self._watch(name, slot, seconds, subscribers, watch_while)
            self._record(name, ServedVersion(release, slot, loaded["memory"]))
        except Problem:
            if not old:
                await self.subscribers.withdraw(name)
            await self._retire(slot, drain_ns=0)
            raise
        finally:
            self.watched.pop(name, None)
        if old:
            longer = acme_secrets.renewal_drain_ns(old.release, release)
            drain_ns = max(policy["drain_ns"], longer)
            await self._retire(old.slot, drain_ns, is_provisional=longer > 0)

    async def reserve(self, releases: Mapping[str, Release]) -> None:
        """Has the daemon hold these chains' ports until `restore`, so that their clients queue."""
        reservations = []
        for name, release in releases.items():
            number, needs = self._chain_number(name), release["needs"]
            self._reserved[number] = name
            listen = [listen_entry(word) for word in needs["listen"]]
            reservations.append(
                Reservation(number=number, listen=listen, addresses=needs["addresses"])
            )
        await self._daemon.call("/reserve", reservations)

    async def awaited(self) -> list[str]:
        """The reserved chains for which a client is waiting, as far as the daemon can tell now."""
        with suppress(Problem):
            numbers: list[int] = await self._daemon.call("/awaited")
            return [self._reserved[number] for number in numbers]
        return []

    async def restore(self, name: str, release: Release) -> None:
        """Serves a reserved chain, while its warm pools are still filling."""
        self._restoring.add(name)
        try:
            await self.start(name, release, subscribers=lambda: None)
        except Problem:
            await self._daemon.call("/unreserve", self._chain_number(name))
            raise
        finally:
            self._restoring.discard(name)

    async def warm_pools_filled(self) -> None:
        """Waits until the warm pools of the chains restored so far are full, or cannot grow."""
        with suppress(Problem):
            while await self._daemon.call("/filling"):
                await asyncio.sleep(_FILL_POLL)

    async def _set_revision(self, slot: int, release: Release) -> None:
        request = RevisionRequest(slot=slot, revision=release["revision"])
        await self._daemon.call("/revision", request)

    async def _retire(self, slot: int, drain_ns: int, *, is_provisional: bool = False) -> None:
        """Has the daemon end a version, whose clients may stay for up to `drain_ns`."""
        request = RetireRequest(slot=slot, drain_ns=drain_ns, is_provisional=is_provisional)
        await self._daemon.call("/retire", request)

    async def has_clients(self, name: str) -> bool:
        counts = await self._counts(self.served[name].slot)
        return counts["instances"] > 0

    async def end(self, name: str) -> None:
        """Stops serving the chain at once, and deletes its saved release and subscribers."""
        async with self.gate.passing(f"the removal of {name}"):
            if served := self.served.get(name):
                await self.subscribers.withdraw(name)
                await self._retire(served.slot, drain_ns=0)
                del self.served[name]
            self._database.update_host_records({("served", name): None})
            self.subscribers.forget(name)

    def hand_over(self) -> dict[str, LoadReply]:
        """Each served chain's slot, for the next agent. The gate must be closed and empty."""
        served = self.served.items()
        return {name: LoadReply(slot=it.slot, memory=it.memory) for name, it in served}

    async def take_over(
        self, slots: dict[str, LoadReply], replaced: dict[str, LoadReply]
    ) -> list[str]:
        """Adopts the previous agent's versions. Returns a line for each step that has failed.

        `replaced` is from the daemon's `TakeOverReport`. The versions that it replaces now drain.
        """
        failures = []
        releases = self.stored()
        for name, old in slots.items():
            release = releases[name]
            new = replaced.get(str(old["slot"]), old)
            self.served[name] = ServedVersion(release, new["slot"], new["memory"])
            self.subscribers.adopt(name)
            if new is not old:
                try:
                    await self._retire(old["slot"], release["policy"]["drain_ns"])
                    await self._set_revision(new["slot"], release)
                except Problem as problem:
                    failures.append(f"cannot finish the update of {name}: {problem}")
        return failures
