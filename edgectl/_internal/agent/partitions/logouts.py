"""Keeps a host pool's logouts in etcd, and gives them to every daemon, since each checks cookies.

A chain's logouts are spread over a fixed number of records, so that each stays small. Every host
publishes the revision up to which its daemon has the logouts and the session secrets, by which a
request knows when its change holds everywhere.
"""

import asyncio
import hashlib
import itertools
import time
from collections import defaultdict

from edgectl._internal import typed_keys
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log_sparingly
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.partitions.daemon_link import DaemonLink
from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.key_records import LOGOUTS, LOGOUTS_APPLIED, prefix_of, store_of

# As on a standalone host. No `session_lifetime` is longer than a logout is kept.
CAPACITY = 100_000  # for each chain
KEPT_DAYS = 400
_BUCKETS = 256  # records for each chain
_BUCKETS_AT_ONCE = 32  # in one transaction
_RETRY_SECONDS = 0.5
_CATCH_UP_SECONDS = 5

Logouts = dict[int, int]  # by a key's id, the Unix time up to which its sessions are over
Bucket = dict[str, int]  # the same in a record, with the ids in hexadecimal


def id_of(key: str) -> int:
    """As `Logout::id_of` in edged/src/keys/logouts.rs."""
    return max(int.from_bytes(typed_keys.digest(key)[:8], "little"), 1)


def _bucket_name(chain: str, store_id: str, key_id: int) -> str:
    # Users choose their accounts' names, but do not know the store's id, so they cannot fill one.
    number = hashlib.sha256(f"{store_id} {key_id}".encode()).digest()[0] % _BUCKETS
    return f"{prefix_of(chain, store_id)}{number}"


def _buckets(store: Store, chain: str, store_id: str) -> list[Bucket]:
    prefix = prefix_of(chain, store_id)
    return [store.get(LOGOUTS, f"{prefix}{number}") or {} for number in range(_BUCKETS)]


def _unexpired(bucket: Bucket) -> Bucket:
    oldest = time.time() - KEPT_DAYS * 24 * 3600
    return {key_id: until for key_id, until in bucket.items() if until >= oldest}


def _decode(buckets: list[Bucket]) -> Logouts:
    return {int(key_id, 16): until for it in buckets for key_id, until in _unexpired(it).items()}


def of_store(store: Store, chain: str, store_id: str) -> Logouts:
    return _decode(_buckets(store, chain, store_id))


def check_room(count: int) -> None:
    if count > CAPACITY:
        raise Problem(f"a chain keeps the logouts of up to {CAPACITY} keys, for {KEPT_DAYS} days")


async def log_out(store: Store, chain: str, store_id: str, key: str) -> int:
    """Records a logout, and returns a revision for `await_hosts`."""
    key_id = id_of(key)
    name, field = _bucket_name(chain, store_id, key_id), f"{key_id:x}"

    def edit(transaction: Transaction) -> int:
        bucket = transaction.get(LOGOUTS, name) or {}
        if field not in bucket:
            check_room(sum(map(len, _buckets(store, chain, store_id))) + 1)
        # A login in the same second as a logout begins a second later.
        until: int = max(int(time.time()), bucket.get(field, 0) + 1)
        transaction.put(LOGOUTS, name, _unexpired(bucket) | {field: until})
        return until

    until = await store.transact(edit)
    if not await store.until(
        lambda: (store.get(LOGOUTS, name) or {}).get(field, 0) >= until, _CATCH_UP_SECONDS
    ):
        raise Unavailable("etcd has not confirmed the logout in time\nTry again.")
    return store.revisions[LOGOUTS, name]


async def _merge(store: Store, additions: dict[str, Bucket]) -> None:
    """Adds to the named records, and drops what has expired from them."""
    names = iter(additions)

    def edit(transaction: Transaction) -> None:
        for name in batch:
            bucket = dict(transaction.get(LOGOUTS, name) or {})
            for field, until in additions[name].items():
                bucket[field] = max(until, bucket.get(field, 0))
            transaction.put(LOGOUTS, name, _unexpired(bucket) or None)

    while batch := list(itertools.islice(names, _BUCKETS_AT_ONCE)):
        await store.transact(edit)


async def add(store: Store, chain: str, store_id: str, logouts: Logouts) -> None:
    """Adds a backup's logouts to the chain's."""
    additions = defaultdict[str, Bucket](dict)
    for key_id, until in logouts.items():
        additions[_bucket_name(chain, store_id, key_id)][f"{key_id:x}"] = until
    await _merge(store, additions)


async def delete_expired(store: Store) -> None:
    buckets = store.values[LOGOUTS].items()
    await _merge(store, {name: {} for name, bucket in buckets if _unexpired(bucket) != bucket})


async def await_hosts(store: Store, revision: int, what_is_done: str, seconds: float) -> None:
    """Waits until each live host's daemon has the logouts and secrets of this revision."""

    def behind() -> list[str]:
        # A host without a term is of release 0.1.0, and checks no cookies.
        hosts = [host for host, presence in store.values["hosts"].items() if "term" in presence]
        return sorted(host for host in hosts if (store.get(LOGOUTS_APPLIED, host) or 0) < revision)

    if not await store.until(lambda: not behind(), seconds):
        cause = f"{what_is_done}, but {', '.join(behind())} may not know that yet"
        raise Unavailable(f"{cause}\nA host that does not catch up leaves the host pool.")


class LogoutFeed:
    """Gives this host's daemon all logouts of each key space that it gets, and then new ones."""

    def __init__(self, store: Store, daemon: DaemonClient, link: DaemonLink, host: str) -> None:
        self._store = store
        self._daemon = daemon
        self._link = link
        self._host = host
        self._due = defaultdict[str, set[str]](set)  # by chain, the records that have changed
        self._revision = 0  # of the latest change
        self._has_work = asyncio.Event()
        store.listeners.append(self._on_change)
        link.preparers.append(self._send_all)

    def _on_change(self, kind: str, name: str) -> None:
        if kind == LOGOUTS:
            self._due[store_of(name)[0]].add(name)
        elif kind == key_spaces.KIND:
            self._due.setdefault(name, set())
        else:
            return
        self._revision = max(self._revision, self._store.revisions.get((kind, name), 0))
        self._has_work.set()

    async def _send(self, chain: str, logouts: Logouts) -> None:
        if logouts:
            body = {"chain": chain, "logouts": [*logouts.items()]}
            await self._daemon.call("/keyspace/logouts", body)

    async def _send_all(self, chain: str) -> None:
        if key_space := self._store.get(key_spaces.KIND, chain):
            await self._send(chain, of_store(self._store, chain, key_space["store_id"]))

    async def _send_changes(self, chain: str, names: set[str]) -> None:
        await self._link.sync(chain)
        if store_id := self._link.prepared_store(chain):
            own = [name for name in names if name.startswith(prefix_of(chain, store_id))]
            await self._send(chain, _decode([self._store.get(LOGOUTS, it) or {} for it in own]))

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            revision, due, self._due = self._revision, self._due, defaultdict(set)
            has_failed = False
            for chain, names in due.items():
                try:
                    await self._send_changes(chain, names)
                except Problem as error:
                    log_sparingly("error", "cannot apply logouts", chain=chain, error=str(error))
                    self._due[chain] |= names
                    has_failed = True
            if has_failed:
                await asyncio.sleep(_RETRY_SECONDS)
                self._has_work.set()
            else:
                self._store.announce((LOGOUTS_APPLIED, self._host), revision)
