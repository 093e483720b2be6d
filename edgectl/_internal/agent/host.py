"""Joins the agent's parts into one serving host, and makes that host a member of its host pool."""

import asyncio
import os
import platform
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from edgectl._internal.agent import http_client, settings
from edgectl._internal.agent.acme.issuer import Issuer
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.gate import Gate
from edgectl._internal.agent.liveness import Liveness
from edgectl._internal.agent.logs import log, log_sparingly
from edgectl._internal.agent.partitions.service import Partitions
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
from edgectl._internal.agent.store.records import FORMAT, HostPool, Member, Mode, Presence
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units

_MAINTENANCE_SECONDS = 10  # between two rounds of `_maintain`
_POOL_KEY = ("pool", "pool")


class Host:
    """Holds the parts that the API's handlers use, and runs their background tasks in `tasks`."""

    def __init__(
        self,
        host_settings: settings.Host,
        folder: Path,
        database: Database,
        vault: Vault,
        daemon: DaemonClient,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.settings = host_settings
        self.name = host_settings.name
        self.database = database
        self.vault = vault
        self.daemon = daemon
        self._tasks = tasks
        self.store: Store
        if pool := host_settings.pool:
            self.store = EtcdStore(pool, self.name, self._validate_pool, self._join)
        else:
            self.store = LocalStore(database)
        self.bundles = BundleFiles(folder / "bundles", Registry(pool.registry) if pool else None)
        # For exports, imports and backups on their way. A crash may have left some there.
        self.scratch = folder / "scratch"
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.versions = Versions(daemon, database, self.bundles, vault)
        self.reconciler = Reconciler(self.store, self.versions, self.name)
        self.partitions = Partitions(
            host_settings, self.store, daemon, database, vault, self.versions, self._amend_presence
        )
        self.versions.before_load = self.partitions.before_load
        self.reconciler.is_needed = self.partitions.is_needed
        # For requests that are forwarded to the APIs of other hosts.
        self.peers = http_client.session(host_settings.api.ca if host_settings.api else None)
        self.liveness = Liveness(daemon)
        self.hub: Hub | None = None
        self.is_stopping = False
        self.changes = Gate()  # the API's requests for changes pass it
        self.orders = Gate()  # and so do orders of certificates
        self.reload: Callable[[float], Awaitable[object]]  # takes a time limit; main.py sets it
        self.reloads = 0  # since the host's start
        self._member: Member  # this host's own record, which `start` makes
        self._takes_traffic = asyncio.Event()
        # Tells this state folder from that of another host with the same name.
        self._identity = database.host_records.get(("host", "identity")) or os.urandom(8).hex()

    def _validate_pool(self, values: dict[Key, Any]) -> None:
        """Raises Problem unless this host may follow the store that has these records.

        A host that followed an emptied store, or another host pool's, would end all its chains.
        """
        pool: HostPool | None = values.get(_POOL_KEY)
        if pool and pool["format"] > FORMAT:
            cause = f"it has format {pool['format']}, and this edgectl knows {FORMAT}"
            raise Problem(f"{cause}. Upgrade edgectl")
        if pool and pool["key"] != self.vault.fingerprint("key"):
            raise Problem("its secrets were sealed with another key than `secrets_key`")
        joined_id = self.database.host_records.get(("host", "pool"))
        if joined_id != (pool and pool["id"]) and self.versions.stored():
            fix = "Restore that, or give this host an empty state folder"
            raise Problem(f"this host's chains came from another pool, or from none. {fix}")
        namesake: Member | None = values.get(("members", self.name))
        if namesake and namesake["identity"] != self._identity and ("hosts", self.name) in values:
            raise Problem(f"another host there is named {self.name}. Give this one its own `name`")

    def _writes_to_join(self) -> dict[Key, Any]:
        """The records that must change for this host to be a member. None deletes a record."""
        writes: dict[Key, Any] = {}
        if not self.store.get(*_POOL_KEY):
            key = self.vault.fingerprint("key")
            writes[_POOL_KEY] = HostPool(format=FORMAT, id=os.urandom(8).hex(), key=key)
        stored = self.store.get("members", self.name)
        member = {**self._member, "draining": bool(stored and stored["draining"])}
        if stored and "drain" in stored:
            member["drain"] = stored["drain"]
        if member != stored:
            writes["members", self.name] = member
        if not self.settings.pool:
            # On a standalone host, any other member is this host under an earlier name.
            for name in self.store.values["members"]:
                if name != self.name:
                    writes["members", name] = None
        return writes

    async def _join(self) -> None:
        """Records this host as a member, and creates the host pool if the store has none."""
        store = self.store
        while writes := self._writes_to_join():
            await store.commit({key: store.revisions.get(key, 0) for key in writes}, writes)
            # Another host may have written these records first.
            keys = (_POOL_KEY, ("members", self.name))
            self._validate_pool({key: store.get(*key) for key in keys})
        pool_id = store.get(*_POOL_KEY)["id"]
        self.database.update_host_records(
            {("host", "pool"): pool_id, ("host", "identity"): self._identity}
        )
        await self.partitions.join(pool_id)

    def _amend_presence(self, **fields: Any) -> None:
        key = ("hosts", self.name)
        self.store.announce(key, (self.store.announced(key) or Presence(memory_used=0)) | fields)

    def _on_change(self, kind: str, name: str) -> None:
        """Saves whether this host drains, so that it knows after a restart without the store."""
        if (kind, name) == ("members", self.name) and (member := self.store.get(kind, name)):
            try:
                self.database.update_host_records(
                    {("host", "draining"): member["draining"] or None}
                )
            except Problem as error:
                log("error", "cannot record that this host drains", error=str(error))

    @property
    def is_draining(self) -> bool:
        if member := self.store.get("members", self.name):
            return bool(member["draining"])
        return bool(self.database.host_records.get(("host", "draining")))

    async def _describe_member(self, isolations: list[str]) -> Member:
        status = await self.daemon.call("/v1/status")
        mode: Mode
        if self.settings.uplink:
            mode = "middlebox"
        elif self.settings.interface:
            mode = "endpoint"
        else:
            mode = "sockets"
        member = Member(
            identity=self._identity,
            labels=self.settings.labels,
            arch=platform.machine(),
            isolations=isolations,
            auto=self.daemon.startup_info["auto"],
            mode=mode,
            memory=status["memory_limit"] * 3 // 4,
            url=self.settings.api.advertised if self.settings.api else None,
            draining=False,
            format=FORMAT,
        )
        if self.settings.acme:
            member["acme"] = self.settings.acme.directory
        if self.settings.pool and self.settings.pool.storage:
            member["object_store"] = self.settings.pool.storage.url
        return member

    async def start(self, isolations: list[str]) -> None:
        """Starts the background tasks. `isolations` are those that work on this machine."""
        pool = self.settings.pool
        self._member = await self._describe_member(isolations)
        if not pool:  # an EtcdStore takes these two steps itself, each time that it connects
            try:
                self._validate_pool({key: self.store.get(*key) for key in self.store.revisions})
            except Problem as error:
                raise Problem(f"cannot use {self.database.path}: {error}") from None
            await self._join()
        # After a reload, the daemon has the old daemon's steering.
        if not self.reloads and (steering := saved_steering.changes(self.database)):
            await self.daemon.call("/v1/steering", steering)
        self.store.listeners.append(self._on_change)
        await self.partitions.start(self.database.host_records.get(("host", "pool")))
        self._amend_presence(memory_used=0)
        leader = Leader(self.store, self.name, grace=pool.lease / units.SECOND if pool else 0)
        for work in (
            self.store.run(),
            self.reconciler.run(),
            leader.run(),
            self.partitions.run(),
            self._open_for_traffic(),
            self._maintain(),
        ):
            self._tasks.create_task(work)
        if registry := self.bundles.registry:
            self._tasks.create_task(keep_tagged(self.store, self.name, registry, self.bundles))
        if self.settings.acme:
            self._tasks.create_task(self._issue_certificates(self.settings.acme))

    async def _issue_certificates(self, acme: settings.Acme) -> None:
        await self._takes_traffic.wait()  # or a challenge could go unanswered
        await Issuer(self.store, self.vault, self.name, acme, self.orders).run()

    async def _open_for_traffic(self) -> None:
        """Lets the daemon take traffic once the middlebox chains are restored.

        Traffic that no chain matches passes between the links, so it would bypass them until then.
        """
        await self.reconciler.restored(only_middleboxes=True)
        await self.daemon.call("/open", {})
        self._takes_traffic.set()

    async def restored(self) -> None:
        """Waits until the daemon takes traffic, and every chain to restore has been tried once."""
        await self._takes_traffic.wait()
        await self.reconciler.restored()

    async def ready(self) -> None:
        """Waits until the host is `restored`, and the warm pools of those chains are full."""
        await self.restored()
        await self.versions.warm_pools_filled()

    @property
    def is_all_ready(self) -> bool:
        """Whether this host serves every chain that its health check requires."""
        has_joined = ("host", "pool") in self.database.host_records
        return has_joined and self._takes_traffic.is_set() and self.reconciler.is_all_ready()

    def delete_unused_bundles(self) -> None:
        """Deletes the bundle files that no release needs, unless the store may be stale."""
        if self.store.problem:
            return
        releases: list[Any] = [*self.versions.stored().values()]
        for chain in self.store.values["chains"].values():
            releases += [chain["current"], chain["target"]]
            if not self.settings.pool:
                # Without a registry, this host has the only copy of what a rollback needs.
                releases += [entry for entry in chain["history"] if not entry["error"]]
        self.bundles.delete_all_but({release["digest"] for release in releases if release})

    async def _maintain(self) -> None:
        """Periodically refills the disk reserve, deletes bundles and publishes the memory used."""
        published = 0
        while True:
            try:
                self.database.reserve.refill()
                self.delete_unused_bundles()
                used = (await self.daemon.call("/v1/status?tenant="))["memory"]
            except (Problem, OSError, MemoryError) as error:
                log_sparingly("error", "cannot tidy up", error=str(error))
            else:
                # Every host is sent each update, so only a change of over 5% is published.
                if abs(used - published) > self._member["memory"] / 20:
                    published = used
                    self._amend_presence(memory_used=used)
            await asyncio.sleep(_MAINTENANCE_SECONDS)

    async def close(self) -> None:
        await self.peers.close()
        if self.bundles.registry:
            await self.bundles.registry.close()
