"""A pool's store: one prefix in etcd, through its JSON gateway. It has one lease and one watch."""

import asyncio
import base64
import itertools
import json
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from edgectl._internal.agent import http_client, settings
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
_MAX_OPERATIONS, _MAX_BYTES = 120, 1400 << 10
_PAGE = 2000


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


class EtcdStore(Store):
    """`vet` sees the whole of a pool before this host follows it, and may raise a Problem. `join`
    is called each time after that.
    """

    def __init__(
        self,
        pool: settings.Pool,
        host: str,
        vet: Callable[[dict[Key, Any]], None],
        join: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._host, self._vet, self._join, self._compacts = host, vet, join, pool.etcd.compact
        self._prefix, self._ttl = f"/edgectl/{pool.name}/", math.ceil(pool.lease / units.SECOND)
        self._range = {"key": _encode(self._prefix), "range_end": _encode(f"{self._prefix[:-1]}0")}
        self._client = EtcdClient(pool.etcd, self._name(("pool", "pool")), min(self._ttl / 8, 1))
        self._compactor = Compactor(self._client)
        self._lease, self._revision = "", 0
        self._own: dict[Key, Any] = {}
        self._unsent: dict[Key, None] = {}
        self._has_unsent = asyncio.Event()

    def _name(self, key: Key) -> str:
        return _encode(self._prefix + "/".join(key))

    def _item(self, pair: dict[str, str]) -> tuple[Key, Any, int]:
        kind, _, name = base64.b64decode(pair["key"]).decode()[len(self._prefix) :].partition("/")
        try:
            value = json.loads(base64.b64decode(pair["value"])) if "value" in pair else None
        except ValueError:
            cause = f"the key {shown(f'{kind}/{name}')} under {self._prefix} in etcd is not JSON"
            raise Unavailable(f"{cause}. Delete it") from None
        return (kind, name), value, int(pair["mod_revision"])

    def _write(self, key: Key, value: Any, lease: str = "0") -> dict[str, Any]:
        if value is None:
            return {"request_delete_range": {"key": self._name(key)}}
        text = json.dumps(value, separators=(",", ":"))
        return {"request_put": {"key": self._name(key), "value": _encode(text), "lease": lease}}

    async def commit(self, read: dict[Key, int], written: dict[Key, Any]) -> bool:
        success = [self._write(*item) for item in written.items()]
        if len(read) > _MAX_OPERATIONS or len(json.dumps(success)) * 3 // 4 > _MAX_BYTES:
            limits = f"{_MAX_OPERATIONS} records and {units.show_size(_MAX_BYTES)}"
            raise TooLarge(f"in a pool, one change may concern up to {limits}")
        compare = [
            {"key": self._name(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
            for key, revision in read.items()
        ]
        await self._client.check_member()
        try:
            answer = await self._client.call("kv/txn", {"compare": compare, "success": success})
        except Unavailable as error:
            raise Unavailable(
                f"{error}\n`edgectl status` shows whether the change was made."
            ) from None
        if is_made := bool(answer.get("succeeded")):
            await self.until(lambda: self._revision >= int(answer["header"]["revision"]), 5)
        else:
            await self.until(
                lambda: any(self.revisions.get(key, 0) != read[key] for key in read), 1
            )
        return is_made

    def announce(self, key: Key, value: Any) -> None:
        if self._own.get(key) != value:
            self._own[key], self._unsent[key] = value, None
            self._has_unsent.set()

    async def _send_own(self) -> None:
        while keys := list(itertools.islice(self._unsent, _MAX_OPERATIONS)):
            writes = [self._write(key, self._own.get(key), self._lease) for key in keys]
            for key in keys:
                del self._unsent[key]
            await self._client.call_repeatable("kv/txn", {"success": writes})

    async def _keep_sending(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._ttl):
                    await self._has_unsent.wait()
            except TimeoutError:  # a member that had hung may have made an old write late
                self._unsent |= {key: None for key, it in self._own.items() if self.get(*key) != it}
            self._has_unsent.clear()
            await self._send_own()

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 4)
            request = {"ID": self._lease}
            answer = await self._client.call_hedged("lease/keepalive", request, self._ttl / 2)
            if int(answer.get("TTL", 0)) <= 0:
                raise Unavailable("its lease has ended")

    async def _read_all(self) -> None:
        request: dict[str, Any] = {**self._range, "limit": _PAGE, "revision": 0}
        items: list[tuple[Key, Any, int]] = []
        while True:
            page = await self._client.call_repeatable("kv/range", request, 60)
            request["revision"] = request["revision"] or page["header"]["revision"]
            items += map(self._item, page.get("kvs", []))
            if not page.get("more"):
                break
            request["key"] = _encode(self._prefix + "/".join(items[-1][0]) + "\0")
        self._vet(found := {key: value for key, value, _ in items})
        for key in self.revisions.keys() - found.keys():
            self.apply(key, None, 0)
        for key, value, revision in items:
            if self.revisions.get(key) != revision:
                self.apply(key, value, revision)
        self._revision = int(request["revision"])

    async def _keep_watching(self) -> None:
        while True:
            await first_of(self._watch(), self._client.moved())
            await self._client.find_member()

    async def _watch(self) -> None:
        request = {"create_request": {**self._range, "start_revision": self._revision + 1}}
        async with aclosing(self._client.watch(request)) as messages:
            async for message in messages:
                self._take([event["kv"] for event in message.get("events", [])])

    def _take(self, pairs: list[dict[str, str]]) -> None:
        items = [self._item(pair) for pair in pairs]
        for key, value, _ in items:  # before any of its chains is taken to be gone
            before = self.get(*key) if key[0] == "pool" else None
            if before and value not in (before, {**before, "format": FORMAT}):
                raise Unavailable("the pool has been emptied or replaced")
        for key, value, self._revision in items:
            self.apply(key, value, self._revision)
        for pair in pairs:
            self._compactor.count(len(pair.get("value", "")), len(self.revisions))

    async def _follow(self) -> None:
        """Ends only by raising. The lease before is left to run out, so a host that cannot follow
        the pool is soon taken for lost.
        """
        self._client.log_out()
        self._lease = (await self._client.call_hedged("lease/grant", {"TTL": self._ttl}))["ID"]
        await first_of(self._keep_lease(), self._catch_up())

    async def _catch_up(self) -> None:
        await self._read_all()
        await first_of(self._keep_watching(), self._take_part())

    async def _take_part(self) -> None:
        await self._join()
        stale = (("reports", it) for it in self.values["reports"] if it.endswith(f"/{self._host}"))
        self._unsent = dict.fromkeys([*stale, *self._own])
        await self._send_own()
        await self.until(lambda: self.get("hosts", self._host), 5)
        self.problem = None
        self.notify("pool", "pool")
        log("info", "in touch with the pool", etcd=self._client.member)
        await self._keep_sending()

    async def _keep_following(self) -> None:
        while True:
            before = self.problem
            try:
                await self._follow()
            except (Problem, MemoryError, *http_client.FAILURES) as error:
                before, self.problem = self.problem, http_client.cause(error)
                self.notify("pool", "pool")
                if before != self.problem:
                    log("error", "out of touch with the pool", error=self.problem)
            # The first try is prompt, so that it comes while the lease still lasts.
            await asyncio.sleep(random.uniform(0.2, 1) if before else random.uniform(0, 0.2))

    async def _keep_compacting(self) -> None:
        while not await self.until(lambda: self._revision, 600):
            pass
        await self._compactor.run(
            lambda: self._revision, lambda: self._compacts and self.is_leader(self._host)
        )

    async def run(self) -> None:
        try:
            await first_of(self._keep_following(), self._keep_compacting())
        finally:
            with suppress(Unavailable):
                if self._lease:  # so that its chains go elsewhere at once
                    await self._client.call_hedged("lease/revoke", {"ID": self._lease}, 1.5)
            await self._client.close()
