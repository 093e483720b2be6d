"""Starts and ends versions of chains in the engine, and records which this host serves."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.bundles import BundleFiles, describe
from edgectl._internal.agent.rollout.subscriber_sync import SubscriberSource, SubscriberSync
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.records import Release
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units
from edgectl._internal.credentials.tls_secrets import TlsSecrets
from edgectl._internal.errors import Mistake

_AT_ONCE, _AT_ONCE_FOR_A_TENANT = 16, 2
_SURE = 5  # crashes after which there is no need to watch on


class ServedVersion(NamedTuple):
    release: Release
    slot: int
    memory: int


class Versions:
    def __init__(
        self, daemon: DaemonClient, database: Database, bundles: BundleFiles, vault: Vault
    ) -> None:
        self._daemon, self._database, self._bundles, self._vault = daemon, database, bundles, vault
        self.served: dict[str, ServedVersion] = {}
        self.watched: set[str] = set()
        self.subscribers = SubscriberSync(daemon, database)
        self._starts = asyncio.Semaphore(_AT_ONCE)
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_AT_ONCE_FOR_A_TENANT)
        )

    def stored(self) -> dict[str, Release]:
        return self._database.host_records_of("served")

    def _number(self, name: str) -> int:
        """A plugin knows a chain by it, so it stays the name's for good."""
        own = self._database.host_records
        if ("numbers", name) not in own:
            number = own.get(("host", "numbers"), 0)
            self._database.update_host_records(
                {("numbers", name): number, ("host", "numbers"): number + 1}
            )
        return int(own["numbers", name])

    async def _secrets(self, name: str, release: Release, path: Path) -> dict[str, str]:
        """With keys and certificates checked, and in the form that `tls` reads."""
        if not (values := self._vault.open(f"a release of {name}", release["secrets"])):
            return {}
        try:
            return await asyncio.to_thread(TlsSecrets.of(await describe(path), values, {}).usable)
        except Mistake as error:
            raise Problem(error.message.replace(": error: ", ": ", 1)) from None

    async def _load(self, name: str, release: Release, path: Path, is_trial: bool) -> Any:
        known = self._database.host_records.get(("numbers", name), 1 << 30)
        request = {
            "bundle": str(path),
            "secrets": await self._secrets(name, release, path),
            "number": known if is_trial else self._number(name),
            "is_trial": is_trial,
        }
        return await self._daemon.call("/load", request)

    async def load(
        self, name: str, release: Release, *, is_trial: bool = False, upload: Path | None = None
    ) -> Any:
        """Returns its slot and memory. A trial only raises what would keep it from starting."""
        digest = release["digest"]
        with self._bundles.holding(path := upload or self._bundles.path(digest)):
            try:
                return await self._load(name, release, path, is_trial)
            except Problem:
                if upload or not await self._bundles.mend(digest):
                    raise
            return await self._load(name, release, path, is_trial)

    async def _watch(
        self,
        name: str,
        slot: int,
        seconds: float,
        subscribers: SubscriberSource,
        is_wanted: Callable[[], bool],
    ) -> None:
        end = time.monotonic() + seconds
        while True:
            with suppress(Problem):  # no fault of this release's; the steward reports it afterwards
                await self.subscribers.follow(name, subscribers)
            counts, left = await self._daemon.call("/version", slot), end - time.monotonic()
            crashed, started = counts["crashed"], counts["started"]
            if 2 * crashed > started and (crashed >= _SURE or left <= 0):
                fix = "`edgectl logs` shows where."
                raise Problem(f"it crashed on {crashed} of its first {started} clients\n{fix}")
            if not is_wanted():
                raise Problem("it is no longer wanted")
            if left <= 0:
                return
            await asyncio.sleep(min(left, 0.05))

    def _record(self, name: str, served: ServedVersion) -> None:
        self._database.update_host_records({("served", name): served.release})
        self.served[name] = served

    async def start(
        self,
        name: str,
        release: Release,
        subscribers: SubscriberSource,
        is_wanted: Callable[[], bool] | None = None,
    ) -> None:
        """If this raises, the version before still serves. With `is_wanted` the release is
        watched, and recorded only once it has passed: a restart before that brings back the old.
        """
        old, policy = self.served.get(name), release["policy"]
        await self.subscribers.follow(name, subscribers)
        if old and old.release["content"] == release["content"]:
            return self._record(name, old._replace(release=release))
        async with self._turns[name.partition("/")[0]], self._starts:
            slot, memory = await self.load(name, release)
        try:
            if not old:
                await self.subscribers.begin(name, subscribers)
            if is_wanted and not is_wanted():
                raise Problem("it is no longer wanted")
            await self._daemon.call("/switch", slot)
            if is_wanted:
                self.watched.add(name)
                seconds = policy["watch_ns"] / units.SECOND
                await self._watch(name, slot, seconds, subscribers, is_wanted)
            self._record(name, ServedVersion(release, slot, memory))
        except Problem:
            if not old:
                await self.subscribers.withdraw(name)
            await self._daemon.call("/retire", [slot, 0])
            raise
        finally:
            self.watched.discard(name)
        if old:
            await self._daemon.call("/retire", [old.slot, policy["drain_ns"]])

    async def has_clients(self, name: str) -> bool:
        return bool((await self._daemon.call("/version", self.served[name].slot))["instances"])

    async def end(self, name: str) -> None:
        if served := self.served.get(name):
            await self.subscribers.withdraw(name)
            await self._daemon.call("/retire", [served.slot, 0])
            del self.served[name]
        self._database.update_host_records({("served", name): None})
        self.subscribers.forget(name)
