"""A pool's store: one prefix in etcd, through its JSON gateway. It has one lease and one watch."""

import asyncio
import base64
import itertools
import json
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp

from edgectl._internal import units
from edgectl._internal.agent import outside, settings
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem, TooLarge, Unavailable
from edgectl._internal.agent.records import FORMAT
from edgectl._internal.agent.store import Key, Store

# Under etcd's defaults for --max-txn-ops and --max-request-bytes.
_MAX_OPERATIONS, _MAX_BYTES = 120, 1400 << 10
_PAGE = 2000
_UNAUTHENTICATED = 16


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
        etcd = self._settings = pool.etcd
        self._session = outside.session(etcd.ca, etcd.cert, etcd.key)
        self._password, self._host, self._vet, self._join = outside.password(etcd), host, vet, join
        self._prefix, self._ttl = f"/edgectl/{pool.name}/", math.ceil(pool.lease / units.SECOND)
        self._range = {"key": _encode(self._prefix), "range_end": _encode(f"{self._prefix[:-1]}0")}
        self._endpoint = self._lease = self._token = ""
        self._revision = 0
        self._own: dict[Key, Any] = {}
        self._unsent: dict[Key, None] = {}
        self._has_unsent = asyncio.Event()

    async def _post(
        self, route: str, body: object, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        # Without a leader, a member would keep a watch open and tell it nothing.
        headers = {"Grpc-Metadata-hasleader": "true"} | (
            {"Authorization": self._token} if self._token else {}
        )
        return await self._session.post(
            f"{self._endpoint}/v3/{route}", json=body, headers=headers, timeout=timeout
        )

    async def _call(
        self, route: str, body: object, seconds: float = 10, *, may_log_in: bool = True
    ) -> Any:
        try:
            async with await self._post(route, body, aiohttp.ClientTimeout(seconds)) as response:
                answer = await response.json(content_type=None)
                if not isinstance(answer, dict):
                    raise ValueError(f"it answered {response.status} {response.reason}")
        except outside.FAILURES as error:
            raise Unavailable(f"etcd at {self._endpoint}: {outside.cause(error)}") from None
        if refusal := answer.get("error") or answer.get("message"):
            details = refusal if isinstance(refusal, dict) else answer
            if may_log_in and _UNAUTHENTICATED in (details.get("code"), details.get("grpc_code")):
                await self._log_in()
                return await self._call(route, body, seconds, may_log_in=False)
            raise Unavailable(f"etcd at {self._endpoint}: {details.get('message', refusal)}")
        return answer.get("result", answer)

    async def _log_in(self) -> None:
        self._token = ""
        if self._settings.user:
            login = {"name": self._settings.user, "password": self._password}
            self._token = (await self._call("auth/authenticate", login, may_log_in=False))["token"]

    def _name(self, key: Key) -> str:
        return _encode(self._prefix + "/".join(key))

    def _item(self, pair: dict[str, str]) -> tuple[Key, Any, int]:
        kind, _, name = base64.b64decode(pair["key"]).decode()[len(self._prefix) :].partition("/")
        value = json.loads(base64.b64decode(pair["value"])) if "value" in pair else None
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
        try:
            answer = await self._call("kv/txn", {"compare": compare, "success": success})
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
            await self._call("kv/txn", {"success": writes})

    async def _keep_sending(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            await self._send_own()

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 4)
            answer = await self._call("lease/keepalive", {"ID": self._lease}, self._ttl / 2)
            if int(answer.get("TTL", 0)) <= 0:
                raise Unavailable("its lease has ended")

    async def _read_all(self) -> None:
        request: dict[str, Any] = {**self._range, "limit": _PAGE, "revision": 0}
        items: list[tuple[Key, Any, int]] = []
        while True:
            page = await self._call("kv/range", request, 60)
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

    async def _watch(self) -> None:
        request = {"create_request": {**self._range, "start_revision": self._revision + 1}}
        async with await self._post("watch", request, aiohttp.ClientTimeout(connect=5)) as response:
            pending = bytearray()
            async for chunk in response.content.iter_any():
                pending += chunk
                if b"\n" in chunk:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        self._take(json.loads(line))
        raise Unavailable("its watch has ended")

    def _take(self, message: dict[str, Any]) -> None:
        if "result" not in message or message["result"].get("canceled"):
            raise Unavailable(f"its watch has ended: {json.dumps(message)[:200]}")
        items = [self._item(event["kv"]) for event in message["result"].get("events", [])]
        for key, value, _ in items:  # before any of its chains is taken to be gone
            before = self.get(*key) if key[0] == "pool" else None
            if before and value not in (before, {**before, "format": FORMAT}):
                raise Unavailable("the pool has been emptied or replaced")
        for key, value, self._revision in items:
            self.apply(key, value, self._revision)

    async def _follow(self) -> None:
        await self._log_in()
        self._lease = (await self._call("lease/grant", {"TTL": self._ttl}, 3))["ID"]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_lease())
            await self._read_all()
            tasks.create_task(self._watch())
            await self._join()
            stale = (
                ("reports", it) for it in self.values["reports"] if it.endswith(f"/{self._host}")
            )
            self._unsent = dict.fromkeys([*stale, *self._own])
            await self._send_own()
            tasks.create_task(self._keep_sending())
            await self.until(lambda: self.get("hosts", self._host), 5)
            self.problem = None
            self.tell("pool", "pool")
            log("info", "in touch with the pool", etcd=self._endpoint)

    async def run(self) -> None:
        endpoints = random.sample(self._settings.endpoints, len(self._settings.endpoints))
        try:
            for self._endpoint in itertools.cycle(endpoints):
                try:
                    await self._follow()
                except* (Problem, *outside.FAILURES) as errors:
                    before, self.problem = self.problem, outside.cause(errors.exceptions[0])
                    self.tell("pool", "pool")
                    if before != self.problem:
                        log("error", "out of touch with the pool", error=self.problem)
                await asyncio.sleep(random.uniform(0.2, 1))
        finally:  # so that its chains go elsewhere at once
            with suppress(Unavailable):
                await self._call("lease/revoke", {"ID": self._lease or "0"}, 1)
            await self._session.close()
