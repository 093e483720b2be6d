"""The store of a host pool: the keys under one prefix in etcd.

Each host reads them all, and then follows their changes with one watch. It holds one lease, to
which its ephemeral records are attached. After any failure it starts over, with a new lease.

The host's `Presence` is what other hosts see of the lease, so it is written by compare-and-swap. A
late write could otherwise attach it to an earlier lease, which would end before its deadline.
"""

import asyncio
import base64
import itertools
import json
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from edgectl._internal import http_failures
from edgectl._internal.agent import settings
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem, TooLarge, Unavailable
from edgectl._internal.agent.store.compaction import Compactor
from edgectl._internal.agent.store.desired_state import LEASE, Key, Store
from edgectl._internal.agent.store.etcd_client import EtcdClient
from edgectl._internal.agent.store.records import FORMAT, HostPool
from edgectl._internal.agent.tasks import first_of
from edgectl._internal.config import units
from edgectl._internal.errors import shown

# Under etcd's defaults for --max-txn-ops and --max-request-bytes.
_MAX_OPERATIONS = 120
_MAX_BYTES = 1400 << 10
_PAGE = 2000  # records in one answer, when all are read
_NO_LEASE = "0"
_MARGIN = 0.1  # of a lease's length, for clocks that run at different rates


class _Record(NamedTuple):
    key: Key
    value: Any  # None if the record was deleted
    revision: int
    lease: str


def lease_deadline(sent_ns: int, ttl: int) -> int:
    """When a lease of `ttl` seconds is sure to last until, if its renewal was sent at `sent_ns`.

    etcd counts from when the request arrives. The answer may take any time to come back.
    """
    return sent_ns + int(ttl * units.SECOND * (1 - _MARGIN))


def _now_ns() -> int:
    """A monotonic time that also counts while the machine is suspended."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def _prefix_of(pool: settings.Pool) -> str:
    return f"/edgectl/{pool.name}/"


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


class EtcdStore(Store):
    """Follows etcd while `run` runs.

    Each time that it connects, it calls `validate` with all the records before it applies any; that
    may raise a Problem to refuse them. Once it has applied them, it calls `join`.
    """

    is_shared = True

    def __init__(
        self,
        pool: settings.Pool,
        host: str,
        validate: Callable[[dict[Key, Any]], None],
        join: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._host = host
        self._validate = validate
        self._join = join
        self._may_compact = pool.etcd.compact
        self._prefix = _prefix_of(pool)
        self._ttl = math.ceil(pool.lease / units.SECOND)  # of the lease, in seconds
        # All keys with the prefix: "0" is the character after "/".
        self._range = {"key": _base64(self._prefix), "range_end": _base64(f"{self._prefix[:-1]}0")}
        self._client = EtcdClient(
            pool.etcd, probe_key=self._etcd_key(("pool", "pool")), hedge_after=min(self._ttl / 8, 1)
        )
        self._compactor = Compactor(self._client)
        self._lease = ""
        self._deadline_ns = 0  # of `_lease`
        self._inherited_lease = ""  # from `take_over`, until it is first renewed
        self._is_detached = False
        self._presence_key = ("hosts", host)
        self._presence_lease = _NO_LEASE  # to which this host's `Presence` is attached in this copy
        self._revision = 0  # the latest of etcd's that this copy reflects
        self._ephemeral: dict[Key, Any] = {}  # all that was given to `announce`
        self._unsent: dict[Key, None] = {}  # an ordered set: the ephemeral records yet to write
        self._has_unsent = asyncio.Event()

    @property
    def lease_deadline_ns(self) -> int:
        is_attached = self._presence_lease == self._lease and self.get(*self._presence_key)
        return self._deadline_ns if is_attached else 0

    def hand_over(self) -> dict[str, Any]:
        # The next agent tries a chain that has failed again, and makes its own report of that.
        ephemeral = [
            [*key, value]
            for key, value in self._ephemeral.items()
            if value and not (key[0] == "reports" and value["error"])
        ]
        state = {"lease": self._lease, "ttl": self._ttl, "ephemeral": ephemeral}
        return super().hand_over() | state

    def take_over(self, state: dict[str, Any]) -> None:
        super().take_over(state)
        self._inherited_lease = state["lease"]
        self._ttl = state["ttl"]  # a shorter lease could end before the daemon's deadline
        for kind, name, value in state["ephemeral"]:
            self.announce((kind, name), value)

    def detach(self) -> None:
        self._is_detached = True

    def _etcd_key(self, key: Key) -> str:
        return _base64(self._prefix + "/".join(key))

    def _decode(self, pair: dict[str, str]) -> _Record:
        """Decodes one of etcd's key-value pairs."""
        kind, _, name = base64.b64decode(pair["key"]).decode()[len(self._prefix) :].partition("/")
        try:
            value = json.loads(base64.b64decode(pair["value"])) if "value" in pair else None
        except ValueError:
            cause = f"the key {shown(f'{kind}/{name}')} under {self._prefix} in etcd is not JSON"
            raise Unavailable(f"{cause}. Delete it") from None
        return _Record((kind, name), value, int(pair["mod_revision"]), pair.get("lease", _NO_LEASE))

    def _apply_record(self, record: _Record) -> None:
        if record.key == self._presence_key:
            self._presence_lease = record.lease
        self.apply(record.key, record.value, record.revision)

    def _is_at(self, key: Key, revision: int) -> dict[str, Any]:
        """The condition of a transaction that the record has this revision, or with 0 is absent."""
        etcd_key = self._etcd_key(key)
        return {"key": etcd_key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}

    def _write_request(self, key: Key, value: Any, lease: str = _NO_LEASE) -> dict[str, Any]:
        if value is None:
            return {"request_delete_range": {"key": self._etcd_key(key)}}
        text = json.dumps(value, separators=(",", ":"))
        return {"request_put": {"key": self._etcd_key(key), "value": _base64(text), "lease": lease}}

    async def commit(self, read: dict[Key, int], written: dict[Key, Any]) -> bool:
        success = [self._write_request(key, value) for key, value in written.items()]
        decoded_size = len(json.dumps(success)) * 3 // 4  # nearly all of the text is base64
        if len(read) > _MAX_OPERATIONS or decoded_size > _MAX_BYTES:
            limits = f"{_MAX_OPERATIONS} records and {units.show_size(_MAX_BYTES)}"
            raise TooLarge(f"in a pool, one change may concern up to {limits}")
        compare = [self._is_at(key, revision) for key, revision in read.items()]
        await self._client.check_member()
        try:
            answer = await self._client.call("kv/txn", {"compare": compare, "success": success})
        except Unavailable as error:
            raise Unavailable(
                f"{error}\n`edgectl status` shows whether the change was made."
            ) from None
        # Wait for the watch to bring this write, or else the write that it conflicted with.
        is_made = bool(answer.get("succeeded"))
        if is_made:
            await self.until(lambda: self._revision >= int(answer["header"]["revision"]), 5)
        else:
            await self.until(
                lambda: any(self.revisions.get(key, 0) != read[key] for key in read), 1
            )
        return is_made

    def announce(self, key: Key, value: Any) -> None:
        if self._ephemeral.get(key) != value:
            self._ephemeral[key] = value
            self._unsent[key] = None
            self._has_unsent.set()

    def announced(self, key: Key) -> Any:
        return self._ephemeral.get(key)

    async def _send_ephemeral(self) -> None:
        while keys := list(itertools.islice(self._unsent, _MAX_OPERATIONS)):
            writes = [
                self._write_request(key, self._ephemeral.get(key), self._lease) for key in keys
            ]
            for key in keys:
                del self._unsent[key]
            if self._presence_key in keys:
                await self._send_with_presence(keys, writes)
            else:
                await self._client.call_repeatable("kv/txn", {"success": writes})

    async def _send_with_presence(self, keys: list[Key], writes: list[dict[str, Any]]) -> None:
        """Makes the writes if this copy has the latest `Presence`, or else queues them again."""
        revision = self.revisions.get(self._presence_key, 0)
        request = {"compare": [self._is_at(self._presence_key, revision)], "success": writes}
        if not (await self._client.call_repeatable("kv/txn", request)).get("succeeded"):
            self._unsent = dict.fromkeys(keys) | self._unsent
        await self.until(lambda: self.revisions.get(self._presence_key, 0) != revision, 1)

    async def _keep_sending(self) -> None:
        """Writes ephemeral records as they are announced, and repairs those that etcd has wrong."""
        while True:
            try:
                async with asyncio.timeout(self._ttl):
                    await self._has_unsent.wait()
            except TimeoutError:
                # An etcd member that had hung may have applied an old write after a newer one.
                for key, value in self._ephemeral.items():
                    if self.get(*key) != value:
                        self._unsent[key] = None
                if self._presence_lease != self._lease:
                    self._unsent[self._presence_key] = None
            self._has_unsent.clear()
            await self._send_ephemeral()

    async def _ask_for_lease(self, route: str, request: object, seconds: float) -> None:
        """Gets or renews the host's lease."""
        sent_ns = _now_ns()
        answer = await self._client.call_hedged(route, request, seconds)
        if (ttl := int(answer.get("TTL", 0))) <= 0:
            raise Unavailable("its lease has ended")
        self._lease = answer["ID"]
        self._deadline_ns = lease_deadline(sent_ns, min(ttl, self._ttl))
        self.notify(LEASE, "")

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 4)
            await self._ask_for_lease("lease/keepalive", {"ID": self._lease}, self._ttl / 2)

    async def _read_all(self) -> None:
        """Replaces this copy with etcd's records, read page by page at one revision."""
        request: dict[str, Any] = {**self._range, "limit": _PAGE, "revision": 0}
        records: list[_Record] = []
        while True:
            page = await self._client.call_repeatable("kv/range", request, seconds=60)
            request["revision"] = request["revision"] or page["header"]["revision"]
            records += map(self._decode, page.get("kvs", []))
            if not page.get("more"):
                break
            # The next page starts just after the last key.
            request["key"] = _base64(self._prefix + "/".join(records[-1].key) + "\0")
        found = {record.key: record.value for record in records}
        self._validate(found)
        for key in self.revisions.keys() - found.keys():
            self.apply(key, None, 0)
        for record in records:
            if self.revisions.get(record.key) != record.revision:
                self._apply_record(record)
        self._revision = int(request["revision"])

    async def _keep_watching(self) -> None:
        """Watches etcd, and watches anew whenever the client moves to another etcd member."""
        while True:
            await first_of(self._watch(), self._client.moved())
            await self._client.find_member()

    async def _watch(self) -> None:
        request = {"create_request": {**self._range, "start_revision": self._revision + 1}}
        async with aclosing(self._client.watch(request)) as messages:
            async for message in messages:
                self._apply_events([event["kv"] for event in message.get("events", [])])

    def _apply_events(self, pairs: list[dict[str, str]]) -> None:
        """Applies the changes in one message of the watch."""
        records = [self._decode(pair) for pair in pairs]
        # This check comes first, or the host would end its chains when it saw them deleted.
        for record in records:
            kind, name = record.key
            previous = self.get(kind, name) if kind == "pool" else None
            if previous and record.value not in (previous, {**previous, "format": FORMAT}):
                raise Unavailable("the pool has been emptied or replaced")
        for record in records:
            self._revision = record.revision
            self._apply_record(record)
        for pair in pairs:
            self._compactor.count_change(len(pair.get("value", "")), len(self.revisions))

    async def _follow(self) -> None:
        """Takes a new lease, and follows etcd until something fails. It ends only by raising.

        The previous lease is left to run out, so the other hosts soon take a host that cannot
        follow etcd for lost.
        """
        self._client.log_out()
        if lease := self._inherited_lease:
            self._inherited_lease = ""
            await self._ask_for_lease("lease/keepalive", {"ID": lease}, self._ttl / 2)
        else:
            await self._ask_for_lease("lease/grant", {"TTL": self._ttl}, 10)
        await first_of(self._keep_lease(), self._catch_up())

    async def _catch_up(self) -> None:
        await self._read_all()
        await first_of(self._keep_watching(), self._join_and_publish())

    async def _join_and_publish(self) -> None:
        """Joins the host pool, marks the store fresh, and keeps writing the ephemeral records."""
        await self._join()
        # All ephemeral records move to the new lease. A report of this host's that etcd still has,
        # and that has not been announced, is deleted.
        old_reports = [
            ("reports", name) for name in self.values["reports"] if name.endswith(f"/{self._host}")
        ]
        self._unsent = dict.fromkeys([*old_reports, *self._ephemeral])
        await self._send_ephemeral()
        await self.until(lambda: self.get("hosts", self._host), 5)
        self.problem = None
        self.notify("pool", "pool")
        log("info", "in touch with the pool", etcd=self._client.member)
        await self._keep_sending()

    async def _keep_following(self) -> None:
        while True:
            previous = self.problem
            try:
                await self._follow()
            except (Problem, MemoryError, *http_failures.FAILURES) as error:
                previous = self.problem
                self.problem = http_failures.cause(error)
                self.notify("pool", "pool")
                if previous != self.problem:
                    log("error", "out of touch with the pool", error=self.problem)
            # The first retry after losing touch is prompt, to come before the old lease runs out.
            await asyncio.sleep(random.uniform(0.2, 1) if previous else random.uniform(0, 0.2))

    async def _keep_compacting(self) -> None:
        while not await self.until(lambda: self._revision, 600):  # until etcd has been read
            pass
        await self._compactor.run(
            lambda: self._revision, lambda: self._may_compact and self.is_leader(self._host)
        )

    async def _revoke(self) -> None:
        """Ends the lease, which moves this host's chains and partitions to others at once."""
        if not self._lease or self._is_detached:
            return
        self._deadline_ns = 0
        if not self.before_revoking or await self.before_revoking():
            await self._client.call_hedged("lease/revoke", {"ID": self._lease}, 1.5)

    async def run(self) -> None:
        try:
            await first_of(self._keep_following(), self._keep_compacting())
        finally:
            with suppress(Unavailable):
                await self._revoke()
            await self._client.close()


async def read_pool_record(pool: settings.Pool) -> HostPool | None:
    """Reads the record that identifies the host pool, without joining. Raises Unavailable."""
    key = _base64(f"{_prefix_of(pool)}pool/pool")
    client = EtcdClient(pool.etcd, probe_key=key, hedge_after=1)
    try:
        pairs = (await client.call_hedged("kv/range", {"key": key}, 5)).get("kvs")
    finally:
        await client.close()
    record: HostPool | None = json.loads(base64.b64decode(pairs[0]["value"])) if pairs else None
    return record
