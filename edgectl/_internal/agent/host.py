"""All the parts of a serving host, and its place in its pool."""

import asyncio
import os
import platform
from pathlib import Path
from typing import Any

from edgectl._internal.agent import http_client, settings
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.liveness import Liveness
from edgectl._internal.agent.logs import log, log_sparingly
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout import saved_steering
from edgectl._internal.agent.rollout.bundles import BundleFiles
from edgectl._internal.agent.rollout.leader import Leader
from edgectl._internal.agent.rollout.reconciler import Reconciler
from edgectl._internal.agent.rollout.registry import Registry
from edgectl._internal.agent.rollout.retagging import keep_tagged
from edgectl._internal.agent.rollout.versions import Versions
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import Key, Store
from edgectl._internal.agent.store.etcd_store import EtcdStore
from edgectl._internal.agent.store.local_store import LocalStore
from edgectl._internal.agent.store.records import FORMAT, HostPool, Member
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units

_TIDY_EVERY = 10


class Host:
    def __init__(
        self,
        own: settings.Host,
        folder: Path,
        database: Database,
        vault: Vault,
        daemon: DaemonClient,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.settings, self.name, self._tasks = own, own.name, tasks
        self.database, self.vault, self.daemon = database, vault, daemon
        self.store: Store = (
            EtcdStore(own.pool, own.name, self._vet, self._join)
            if own.pool
            else LocalStore(database)
        )
        self.bundles = BundleFiles(
            folder / "bundles", Registry(own.pool.registry) if own.pool else None
        )
        self.versions = Versions(daemon, database, self.bundles, vault)
        self.reconciler = Reconciler(self.store, self.versions, own.name)
        self.peers = http_client.session(own.api.ca if own.api else None)
        self.liveness = Liveness(daemon)
        self.hub: Hub | None = None
        self._member: Member
        self._is_open = asyncio.Event()
        self._identity = database.host_records.get(("host", "identity")) or os.urandom(8).hex()

    def _vet(self, values: dict[Key, Any]) -> None:
        """A host that followed an empty or a strange pool would end all its chains."""
        pool: HostPool | None = values.get(("pool", "pool"))
        known = self.database.host_records.get(("host", "pool"))
        if pool and pool["format"] > FORMAT:
            cause = f"it has format {pool['format']}, and this edgectl knows {FORMAT}"
            raise Problem(f"{cause}. Upgrade edgectl")
        if pool and pool["key"] != self.vault.fingerprint("key"):
            raise Problem("its secrets were sealed with another key than `secrets_key`")
        if known != (pool and pool["id"]) and self.versions.stored():
            fix = "Restore that, or give this host an empty state folder"
            raise Problem(f"this host's chains came from another pool, or from none. {fix}")
        other: Member | None = values.get(("members", self.name))
        if other and other["identity"] != self._identity and ("hosts", self.name) in values:
            raise Problem(f"another host there is named {self.name}. Give this one its own `name`")

    async def _join(self) -> None:
        store, mine = self.store, ("members", self.name)
        while True:
            pool, before = store.get("pool", "pool"), store.get(*mine)
            new = HostPool(format=FORMAT, id=os.urandom(8).hex(), key=self.vault.fingerprint("key"))
            member = {**self._member, "draining": bool(before and before["draining"])}
            written: dict[Key, Any] = {} if pool else {("pool", "pool"): new}
            written |= {} if member == before else {mine: member}
            if not self.settings.pool:  # its name has changed
                written |= {
                    ("members", it): None for it in store.values["members"] if it != self.name
                }
            if not written:
                break
            await store.commit({key: store.revisions.get(key, 0) for key in written}, written)
            self._vet({key: store.get(*key) for key in (("pool", "pool"), mine)})
        self.database.update_host_records(
            {("host", "pool"): pool["id"], ("host", "identity"): self._identity}
        )

    def _on_change(self, kind: str, name: str) -> None:
        if (kind, name) == ("members", self.name) and (member := self.store.get(kind, name)):
            try:
                self.database.update_host_records(
                    {("host", "draining"): member["draining"] or None}
                )
            except Problem as error:
                log("error", "cannot record that this host drains", error=str(error))

    @property
    def is_draining(self) -> bool:
        member = self.store.get("members", self.name)
        return bool(
            member["draining"] if member else self.database.host_records.get(("host", "draining"))
        )

    async def start(self, isolations: list[str]) -> None:
        own, status = self.settings, await self.daemon.call("/v1/status")
        self._member = Member(
            identity=self._identity,
            labels=own.labels,
            arch=platform.machine(),
            isolations=isolations,
            auto=self.daemon.startup_info["auto"],
            mode="middlebox" if own.uplink else "endpoint" if own.interface else "sockets",
            memory=status["memory_limit"] * 3 // 4,
            url=own.api.advertised if own.api else None,
            draining=False,
            format=FORMAT,
        )
        if not own.pool:
            try:
                self._vet({key: self.store.get(*key) for key in self.store.revisions})
            except Problem as error:
                raise Problem(f"cannot use {self.database.path}: {error}") from None
            await self._join()
        if steering := saved_steering.changes(self.database):
            await self.daemon.call("/v1/steering", steering)
        self.store.listeners.append(self._on_change)
        self.store.announce(("hosts", self.name), {"memory_used": 0})
        leader = Leader(self.store, self.name, own.pool.lease / units.SECOND if own.pool else 0)
        for work in (
            self.store.run(),
            self.reconciler.run(),
            leader.run(),
            self._open(),
            self._tidy(),
        ):
            self._tasks.create_task(work)
        if registry := self.bundles.registry:
            self._tasks.create_task(keep_tagged(self.store, self.name, registry, self.bundles))

    async def _open(self) -> None:
        """What no chain matches passes between the links, so middleboxes have to be there first."""
        await self.reconciler.restored(only_middleboxes=True)
        await self.daemon.call("/open", 0)
        self._is_open.set()

    async def ready(self) -> None:
        await self._is_open.wait()
        await self.reconciler.restored()

    @property
    def is_all_ready(self) -> bool:
        has_joined = ("host", "pool") in self.database.host_records
        return has_joined and self._is_open.is_set() and self.reconciler.is_all_ready()

    def sweep(self) -> None:
        """Without a registry, this host has the only copy of what a rollback needs."""
        releases: list[Any] = [*self.versions.stored().values()]
        for chain in self.store.values["chains"].values():
            releases += [chain["current"], chain["target"]]
            releases += (
                [] if self.settings.pool else [it for it in chain["history"] if not it["error"]]
            )
        if not self.store.problem:
            self.bundles.sweep({it["digest"] for it in releases if it})

    async def _tidy(self) -> None:
        told = 0
        while True:
            try:
                self.database.reserve.refill()
                self.sweep()
                used = (await self.daemon.call("/v1/status?tenant="))["memory"]
            except (Problem, OSError, MemoryError) as error:
                log_sparingly("error", "cannot tidy up", error=str(error))
            else:  # every host hears of it, so only of a large change
                if abs(used - told) > self._member["memory"] / 20:
                    self.store.announce(("hosts", self.name), {"memory_used": (told := used)})
            await asyncio.sleep(_TIDY_EVERY)

    async def close(self) -> None:
        await self.peers.close()
        if self.bundles.registry:
            await self.bundles.registry.close()
