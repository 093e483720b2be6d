"""Keeps the daemon's key spaces, its addresses of other hosts and its lease in step with the store.

While this host's `Presence` lasts, nobody else changes its entries, so each renewal of the lease
goes straight to the daemon. After any lapse, the daemon must first have every table as it is now.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log_sparingly
from edgectl._internal.agent.partitions import candidates, key_spaces, rules, table
from edgectl._internal.agent.partitions.table import Holder, Table
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import LEASE, NOT_READ_YET, Store
from edgectl._internal.agent.store.records import KeySpace, Release
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.daemon_protocol import (
    PARTITIONS,
    ChainRequest,
    KeySpaceRequest,
    LeaseRequest,
)

_RETRY_SECONDS = 0.5
_FIRST_READ_SECONDS = 2  # how long a load at start-up waits for the store
_FENCE_SECONDS = 1.5


class DaemonLink:
    """`served` gives the release of a chain that this host serves, if that is per-key."""

    def __init__(
        self,
        store: Store,
        daemon: DaemonClient,
        database: Database,
        vault: Vault,
        host: str,
        served: Callable[[str], Release | None],
    ) -> None:
        self._store = store
        self._daemon = daemon
        self._database = database
        self._vault = vault
        self._host = host
        self._served = served
        # Each is awaited with a chain's name once the daemon has its key space, and no owners yet.
        self.preparers: list[Callable[[str], Awaitable[None]]] = []
        # By chain and partition: what this host has decided, and the store does not show yet.
        self.decisions = defaultdict[str, dict[int, rules.Decision]](dict)
        self._sent: dict[str, KeySpaceRequest] = {}
        self._prepared: dict[str, str] = {}  # by chain, the `store_id` for which `preparers` ran
        self._sent_addresses: dict[str, str] | None = None
        self._due: set[str] = set()  # the chains whose key spaces may have changed
        self._has_work = asyncio.Event()
        self._sync_lock = asyncio.Lock()
        self._lapses = 0  # how often this host has been unsure of its `Presence`
        self._in_step_since: int | None = None  # `_lapses` when the daemon last got all tables
        self._is_fenced = False
        self._sent_deadline_ns: int | None = None
        self._lease_has_changed = asyncio.Event()
        self._lease_request: asyncio.Task[object] | None = None
        store.listeners.append(self._on_change)

    @property
    def own(self) -> Holder:
        return Holder(self._host, self._store.term)

    def table(self, chain: str) -> Table:
        """The chain's table as the store has it."""
        get = self._store.get
        return table.decode(get(table.KIND, chain), get(key_spaces.KIND, chain))

    def prepared_store(self, chain: str) -> str | None:
        """The `store_id` of the chain's key space in the daemon, once `preparers` have run."""
        return self._prepared.get(chain)

    def _on_change(self, kind: str, name: str) -> None:
        if kind in (LEASE, "hosts", "pool"):
            if not self._store.lease_deadline_ns:
                self._lapses += 1
            self._lease_has_changed.set()
            self._has_work.set()
            if kind == "pool":
                self._due.update(self._store.values[key_spaces.KIND], self._sent)
        elif kind in ("chains", key_spaces.KIND, table.KIND):
            self._on_chain_change(name)
        elif kind == "reports" and name.endswith(f"/{self._host}"):
            self._on_chain_change(name.rpartition("/")[0])

    def _on_chain_change(self, chain: str) -> None:
        if chain in self._sent or self._store.get(key_spaces.KIND, chain):
            self._drop_lapsed_decisions(chain)
            self._due.add(chain)
            self._has_work.set()

    def _drop_lapsed_decisions(self, chain: str) -> None:
        if decisions := self.decisions.pop(chain, None):
            stored = self.table(chain)
            self.decisions[chain] = {
                partition: it
                for partition, it in decisions.items()
                if stored[partition] == it.before
            }

    # ---- Key spaces ----

    def _is_store_read(self) -> bool:
        return bool(self._store.revisions)

    def _request(self, chain: str, key_space: KeySpace, release: Release) -> KeySpaceRequest:
        decided = rules.with_decisions(self.table(chain), self.decisions.get(chain, {}))
        return KeySpaceRequest(
            chain=chain,
            store_id=key_space["store_id"],
            secret=key_spaces.open_secret(self._vault, chain, key_space),
            session_lifetime_ns=release["needs"]["session_lifetime_ns"],
            new_session_lifetime_ns=release["needs"]["new_session_lifetime_ns"],
            owners=rules.for_daemon(decided, self.own),
        )

    async def _send(self, request: KeySpaceRequest) -> None:
        chain = request["chain"]
        if self._sent.get(chain) != request:
            try:
                await self._daemon.call("/keyspace", request)
            except Problem:
                if chain in self._sent:  # the daemon may have either, so the next is sent anyway
                    self._sent[chain] = {**self._sent[chain], "owners": []}
                raise
            self._sent[chain] = request

    async def _prepare(self, request: KeySpaceRequest) -> None:
        """Runs the preparers. After a reload the daemon keeps the owners that it has meanwhile."""
        chain = request["chain"]
        is_inherited = self._store.is_taken_over and chain not in self._prepared
        await self._send(request if is_inherited else {**request, "owners": [None] * PARTITIONS})
        for prepare in self.preparers:
            await prepare(chain)
        self._prepared[chain] = request["store_id"]

    def _save(self, chain: str, key_space: KeySpace | None) -> None:
        """Keeps a copy of a served chain's record, for a start without etcd."""
        try:
            self._database.update_host_records({(key_spaces.KIND, chain): key_space})
        except Problem as error:
            log_sparingly("error", "cannot record a key space", chain=chain, error=str(error))

    async def sync(self, chain: str, loading: Release | None = None) -> None:
        """Returns once the daemon has the chain's key space as this host's copy of the store does.

        `loading` is a release that this host is about to load.
        """
        async with self._sync_lock:
            saved = self._database.host_records.get((key_spaces.KIND, chain))
            if self._is_store_read():
                key_space = self._store.get(key_spaces.KIND, chain)
            elif loading and not self._store.is_taken_over:
                key_space = saved
            else:
                return
            deployed = candidates.per_key_release(self._store.get("chains", chain))
            release = deployed or loading or self._served(chain)
            if key_space and release:
                if self._prepared.get(chain) != key_space["store_id"]:
                    await self._prepare(self._request(chain, key_space, release))
                await self._send(self._request(chain, key_space, release))
                if loading or saved:
                    self._save(chain, key_space)
                return
            if chain in self._sent or self._store.is_taken_over:
                await self._daemon.call("/keyspace/remove", ChainRequest(chain=chain))
                self._sent.pop(chain, None)
                self._prepared.pop(chain, None)
            self._save(chain, None)

    async def before_load(self, chain: str, release: Release) -> None:
        await self._store.until(lambda: self._store.problem != NOT_READ_YET, _FIRST_READ_SECONDS)
        await self.sync(chain, release)

    def _may_own(self, chain: str) -> bool:
        """Whether the daemon may believe that it owns some of the chain's partitions."""
        if chain not in self._sent:
            return self._store.is_taken_over
        owners = self._sent[chain]["owners"]
        return not owners or any(it and self._host in (it["host"], it.get("next")) for it in owners)

    async def _send_addresses(self) -> None:
        hosts = self._store.values["hosts"].items()
        addresses = {host: presence["peer"] for host, presence in hosts if "peer" in presence}
        if addresses and addresses != self._sent_addresses:
            await self._daemon.call("/peers/addresses", addresses)
            self._sent_addresses = addresses

    async def _catch_up(self) -> bool:
        """Sends the daemon all that has changed. Returns whether that succeeded."""
        lapses = self._lapses if self._store.lease_deadline_ns else None
        due, self._due = self._due, set()
        errors = []
        try:
            await self._send_addresses()
        except Problem as error:
            errors.append(str(error))
        for chain in sorted(due):
            try:
                await self.sync(chain)
            except Problem as error:
                errors.append(f"{chain}: {error}")
                self._due.add(chain)
                if self._may_own(chain):
                    lapses = None
        if lapses is not None:
            self._in_step_since = lapses
            self._lease_has_changed.set()
        if errors:
            log_sparingly("error", "cannot tell the daemon of the pool", error=errors[0])
        return not errors

    async def keep_tables(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            if not await self._catch_up():
                await asyncio.sleep(_RETRY_SECONDS)
                self._has_work.set()

    # ---- The lease ----

    def _deadline_to_send(self) -> int | None:
        """The daemon's deadline, or None while the one that it has may stand."""
        if not self._is_store_read() or self._is_fenced:
            return None
        if not table.is_live(self.own, self._store.values["hosts"]):
            return 0  # etcd can end a lease early, as when its own leader has hung
        is_in_step = self._in_step_since == self._lapses
        return (self._store.lease_deadline_ns or None) if is_in_step else None

    async def _send_deadline(self, until_ns: int) -> None:
        # A request is never abandoned, or it could overtake the next one.
        if self._lease_request:
            await asyncio.wait([self._lease_request])
        request = self._daemon.call("/lease", LeaseRequest(until_ns=until_ns))
        self._lease_request = asyncio.create_task(request)
        self._lease_request.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._lease_request)
        self._sent_deadline_ns = until_ns

    async def keep_lease(self) -> None:
        while True:
            await self._lease_has_changed.wait()
            self._lease_has_changed.clear()
            until_ns = self._deadline_to_send()
            if until_ns is not None and until_ns != self._sent_deadline_ns:
                try:
                    await self._send_deadline(until_ns)
                except Problem as error:  # the next renewal tries again
                    log_sparingly("error", "cannot renew the daemon's lease", error=str(error))

    async def fence(self) -> bool:
        """Ends the daemon's lease for good. Returns whether other hosts may now take its keys."""
        self._is_fenced = True
        if not any(map(self._may_own, {*self._sent, *self._due})) or self._daemon.has_ended():
            return True
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(_FENCE_SECONDS):
                await self._send_deadline(0)
                return True
        return self._daemon.has_ended()
