"""The store of a host pool: the keys under one prefix in etcd.

Each host reads them all, and then follows their changes with one watch. It holds one lease, to
which its ephemeral records are attached. After any failure it starts over, with a new lease.
"""

import asyncio
import base64
import itertools
import json
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from edgectl._internal import http_failures
from edgectl._internal.agent import settings
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem, TooLarge, Unavailable
from edgectl._internal.agent.store.compaction import Compactor
from edgectl._internal.agent.store.desired_state import Key, Store
from edgectl._internal.agent.store.etcd_client import EtcdClient
from edgectl._internal.agent.store.records import FORMAT
from edgectl._internal.agent.tasks import first_of
from edgectl._internal.config import units
from edgectl._internal.errors import shown

# Under etcd's defaults for --max-txn-ops and --max-request-bytes.
_MAX_OPERATIONS = 120
_MAX_BYTES = 1400 << 10
_PAGE = 2000  # records in one answer, when all are read
_NO_LEASE = "0"


class _Record(NamedTuple):
    key: Key
    value: Any  # None if the record was deleted
    revision: int


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


class EtcdStore(Store):
    """Follows etcd while `run` runs.

    Each time that it connects, it calls `validate` with all the records before it applies any; that
    may raise a Problem to refuse them. Once it has applied them, it calls `join`.
    """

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
        self._prefix = f"/edgectl/{pool.name}/"
        self._ttl = math.ceil(pool.lease / units.SECOND)  # of the lease, in seconds
        # All keys with the prefix: "0" is the character after "/".
        self._range = {"key": _base64(self._prefix), "range_end": _base64(f"{self._prefix[:-1]}0")}
        self._client = EtcdClient(
            pool.etcd, probe_key=self._etcd_key(("pool", "pool")), hedge_after=min(self._ttl / 8, 1)
        )
        self._compactor = Compactor(self._client)
        self._lease = ""
        self._revision = 0  # the latest of etcd's that this copy reflects
        self._ephemeral: dict[Key, Any] = {}  # all that was given to `announce`
        self._unsent: dict[Key, None] = {}  # an ordered set: the ephemeral records yet to write
        self._has_unsent = asyncio.Event()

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
        return _Record((kind, name), value, int(pair["mod_revision"]))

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
        compare = [
            {
                "key": self._etcd_key(key),
                "target": "MOD",
                "result": "EQUAL",
                "mod_revision": revision,
            }
            for key, revision in read.items()
        ]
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

    async def _send_ephemeral(self) -> None:
        while keys := list(itertools.islice(self._unsent, _MAX_OPERATIONS)):
            writes = [
                self._write_request(key, self._ephemeral.get(key), self._lease) for key in keys
            ]
            for key in keys:
                del self._unsent[key]
            await self._client.call_repeatable("kv/txn", {"success": writes})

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
            self._has_unsent.clear()
            await self._send_ephemeral()

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 4)
            request = {"ID": self._lease}
            answer = await self._client.call_hedged("lease/keepalive", request, self._ttl / 2)
            if int(answer.get("TTL", 0)) <= 0:
                raise Unavailable("its lease has ended")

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
                self.apply(record.key, record.value, record.revision)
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
            self.apply(record.key, record.value, record.revision)
        for pair in pairs:
            self._compactor.count_change(len(pair.get("value", "")), len(self.revisions))

    async def _follow(self) -> None:
        """Takes a new lease, and follows etcd until something fails. It ends only by raising.

        The previous lease is left to run out, so the other hosts soon take a host that cannot
        follow etcd for lost.
        """
        self._client.log_out()
        self._lease = (await self._client.call_hedged("lease/grant", {"TTL": self._ttl}))["ID"]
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

    async def run(self) -> None:
        try:
            await first_of(self._keep_following(), self._keep_compacting())
        finally:
            with suppress(Unavailable):
                if self._lease:  # revoking it moves this host's chains to others at once
                    await self._client.call_hedged("lease/revoke", {"ID": self._lease}, 1.5)
            await self._client.close()
