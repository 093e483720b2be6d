"""Joins this package's parts for a host, and answers the rest of the agent's questions."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from edgectl._internal.agent import settings
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.partitions import candidates, key_spaces, table, usage
from edgectl._internal.agent.partitions.daemon_link import DaemonLink
from edgectl._internal.agent.partitions.drainer import Drainer
from edgectl._internal.agent.partitions.logouts import LogoutFeed
from edgectl._internal.agent.partitions.mover import Mover
from edgectl._internal.agent.partitions.object_store import ObjectStore
from edgectl._internal.agent.partitions.peer_listener import PeerListener
from edgectl._internal.agent.partitions.takeover import Takeover
from edgectl._internal.agent.rollout.versions import Versions
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import Release
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units

_WRITE_SECONDS = 5
_PAUSES_BEFORE_RETRIES = (0.2, 1, 3)  # of refused moves, in a stop; in seconds


class Partitions:
    """On a standalone host no partition has an owner, and the methods that act do nothing.

    `amend_presence` changes some fields of this host's `Presence`.
    """

    def __init__(
        self,
        host: settings.Host,
        store: Store,
        daemon: DaemonClient,
        database: Database,
        vault: Vault,
        versions: Versions,
        amend_presence: Callable[..., None],
    ) -> None:
        self._store = store
        self._daemon = daemon
        self._versions = versions
        self._amend_presence = amend_presence
        pool = host.pool
        self._listener = PeerListener(host, pool, daemon, vault) if pool else None
        self.object_store = (
            ObjectStore(pool.storage, daemon, vault) if pool and pool.storage else None
        )
        self.link = DaemonLink(store, daemon, database, vault, host.name, self._served)
        self._mover = Mover(store, daemon, self.link, self._served)
        self._drainer = Drainer(store, daemon, self._mover, host.name)
        self._takeover = Takeover(store, host.name, grace=pool.lease / units.SECOND if pool else 0)
        self._logouts = LogoutFeed(store, daemon, self.link, host.name)
        store.before_revoking = self.link.fence

    def _served(self, chain: str) -> Release | None:
        version = self._versions.served.get(chain)
        return version.release if version and "per_key" in version.release["needs"] else None

    # ---- Who owns what ----

    def has_keys(self, chain: str) -> bool:
        """Whether the chain is deployed as per-key, so that its partitions get owners."""
        return candidates.per_key_release(self._store.get("chains", chain)) is not None

    def owners(self, chain: str) -> list[str | None]:
        """By partition, the live host that owns it. During a move, that is the source."""
        return table.live_owners(self.link.table(chain), self._store.values["hosts"])

    def lock(self, chain: str, partition: int) -> asyncio.Lock:
        """While this is held, the partition does not move away from this host."""
        return self._mover.lock(chain, partition)

    # ---- The host's life ----

    async def configure_object_store(self) -> None:
        if self.object_store:
            await self.object_store.configure()

    async def start(self, pool_id: str | None) -> None:
        """Readies the daemon for its first load. `pool_id` is None until the host has joined."""
        if not self._store.is_taken_over:  # a reload does this itself, and outlasts a refusal
            await self.configure_object_store()
        if pool_id:
            await self.join(pool_id)

    async def join(self, pool_id: str) -> None:
        if self._listener:
            presence = self._store.announced(("hosts", self.link.own.host)) or {}
            peer = await self._listener.open(pool_id, presence.get("peer"))
            self._amend_presence(term=self._store.term, peer=peer)

    async def run(self) -> None:
        if not self._listener:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._takeover.run())
            while not await self._store.until(lambda: self._is_pooled, 600):
                pass
            for work in (self.link.keep_tables, self.link.keep_lease, self._mover.run):
                tasks.create_task(work())
            tasks.create_task(self._drainer.run())
            tasks.create_task(self._logouts.run())
            tasks.create_task(usage.share(self._store, self._daemon, self.link.own.host))

    @property
    def _is_pooled(self) -> bool:
        return bool(self._listener and self._listener.is_open)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """For a reload: waits for the moves under way, and starts none during the block."""
        async with self._mover.paused():
            with self._drainer.gate.closed():
                await self._drainer.gate.until_empty()
                yield

    async def leave(self) -> None:
        """For a stop: moves this host's keys away, and takes no more. It may be cancelled.

        Returns once nothing more can move, and at once if the store is out of reach.
        """
        if not self._is_pooled:
            return
        mover = self._mover
        self._amend_presence(is_leaving=True)
        if self._store.values[key_spaces.KIND]:  # plans depend on this host's copy of its presence
            await self._store.until(lambda: self._store.problem or mover.is_leaving, _WRITE_SECONDS)
        mover.start_over()
        await mover.settled()
        # The instances end with the host, so a target that is reloading is worth a short wait.
        for pause in _PAUSES_BEFORE_RETRIES:
            if self._store.problem or not mover.has_refusals():
                break
            await asyncio.sleep(pause)
            mover.retry()
            await mover.settled()
        if mover.totals.partitions or mover.stayed():
            moved = {"partitions": mover.totals.partitions, "instances": mover.totals.instances}
            log("info", "keys have left", **moved, stayed=mover.stayed())

    # ---- For rollouts ----

    async def check_store(self, release: Release) -> None:
        """Raises Problem if the release's object store is this host's too, and is unusable."""
        if self.object_store and release.get("object_store") == self.object_store.url:
            await self.object_store.check()

    async def before_load(self, chain: str, release: Release) -> None:
        if not self._is_pooled or "per_key" not in release["needs"]:
            return
        # Only a rollout checks the store. A restart must work while the store is unreachable.
        target = (self._store.get("chains", chain) or {}).get("target")
        stored = self._versions.stored().get(chain)
        is_restart = stored and stored["id"] == release["id"]
        is_new = target and target["id"] == release["id"] and not is_restart
        if is_new and self.object_store and "object_store" in release:
            await self.object_store.check_once()
        await self.link.before_load(chain, release)

    def is_needed(self, chain: str) -> bool:
        """Whether a chain that has moved away should stay loaded here though it has no instances.

        It may still own partitions, or forward for clients that have moved.
        """
        return self._mover.holds(chain) or (self._drainer.moves_clients and not self._served(chain))
