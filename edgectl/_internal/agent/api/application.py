"""Serves the API. This is the path of every request, from its token to its handler.

A request is authenticated, charged to its tenant's limits, audited if it changes something, and
authorized. Then it goes to its route's handler, or to another host.
"""

import asyncio
import functools
import json
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Any

from aiohttp import web

from edgectl._internal.agent.api import health, tokens
from edgectl._internal.agent.api.admission import SOURCE_HEADER, Admission
from edgectl._internal.agent.api.call import Call, Route
from edgectl._internal.agent.api.forwarding import forward
from edgectl._internal.agent.api.handlers import administration, instances, removal
from edgectl._internal.agent.api.http_server import HttpServer
from edgectl._internal.agent.api.routes import ROUTES
from edgectl._internal.agent.api.tenant_limits import TenantLimiter
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.sockets import HostSockets
from edgectl._internal.config import fields

_ANSWER_SECONDS = 120  # for the caller to read the answer

# How many characters of each an audit record keeps.
_AUDITED_PATH = 200
_AUDITED_NAME = fields.MAX_NAME
_AUDITED_OUTCOME = 2000
_AUDITED_REFUSAL = 500


def _is_removal(route: Route, call: Call) -> bool:
    """Whether the request will remove a chain, data or a token, and so may use the disk reserve.

    A request that will be refused does not count, or anybody's mistakes would use the reserve up.
    """
    store = call.host.store
    path = call.request.match_info
    tenant = call.caller.tenant
    if route.handler is removal.remove and tenant in (None, path["tenant"]):
        record = store.get("chains", f"{path['tenant']}/{path['name']}")
    elif route.handler is removal.purge and tenant in (None, path["tenant"]):
        record = store.get(key_spaces.KIND, f"{path['tenant']}/{path['name']}")
    elif route.handler is instances.delete and tenant in (None, path["tenant"]):
        # There is no end to the keys that a tenant can name, so half is kept for other removals.
        name = f"{path['tenant']}/{path['name']}"
        has_keys = store.get("chains", name) and store.get(key_spaces.KIND, name)
        record = has_keys and call.host.database.reserve.has_over_half()
    elif route.handler is administration.revoke_token and tenant is None:
        record = store.get("tokens", path["id"])
    else:
        return False
    return bool(record) and not store.problem


def _outcome(call: Call) -> str:
    return "; ".join(call.outcome)[:_AUDITED_OUTCOME] or "done"


class _ApiServer(HttpServer):
    def __init__(self, host: Host, admission: Admission, *, is_local: bool) -> None:
        super().__init__()
        self._host = host
        self._admission = admission
        self._is_local = is_local
        self.open_audits: dict[int, tuple[dict[str, Any], Call]] = {}  # by sequence number
        self._limiters = defaultdict[str, TenantLimiter](TenantLimiter)  # by tenant
        for route in ROUTES:
            self.app.router.add_route(
                route.method, route.path, functools.partial(self._handle, route)
            )

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        """Authenticates the request, and runs it within its tenant's limits."""
        host = self._host
        source = request.headers.get(SOURCE_HEADER) if self._is_local else request.remote or "?"
        if source is None:
            caller = tokens.LOCAL
        else:
            header = request.headers.get("Authorization", "")
            caller = tokens.authenticate(
                host.store, host.vault, host.name, header, request.rel_url.raw_path
            )
        respond = functools.partial(self._respond, route, Call(host, request, caller, source))
        if caller.tenant is None:
            return await respond()
        return await self._limiters[caller.tenant].run(respond, is_change=route.is_change)

    async def _respond(self, route: Route, call: Call) -> web.StreamResponse:
        """Runs the request and sends its answer.

        Sending here, rather than leaving that to aiohttp, keeps the request counted against its
        tenant's limits until the caller has read the answer.
        """

        async def work() -> web.StreamResponse:
            with self._audited(route, call) if route.is_audited else nullcontext():
                return await self._dispatch(route, call)

        request = call.request
        self.listener.mark_authenticated(request.protocol)
        response = await self._admission.run(route, call, work)
        response.force_close()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            self.listener.drop(request.protocol)
        return response

    @contextmanager
    def _audited(self, route: Route, call: Call) -> Iterator[None]:
        """Writes an audit record before the block, and its outcome after."""
        request = call.request
        database = self._host.database
        path = request.match_info
        is_removal = _is_removal(route, call)
        names_chain = "tenant" in path and "name" in path
        record = database.begin_audit(
            call.caller.tenant or "",
            {
                "by": call.caller.name,
                "source": call.source or "the socket",
                "request": f"{request.method} {request.raw_path[:_AUDITED_PATH]}",
                "tenant": call.caller.tenant or path.get("tenant", "")[:_AUDITED_NAME] or None,
                "chain": path["name"][:_AUDITED_NAME] if names_chain else None,
            },
            is_removal=is_removal,
        )
        self.open_audits[record["sequence"]] = record, call
        try:
            yield
            record["outcome"] = _outcome(call)
        except Problem as problem:
            record["outcome"] = f"refused: {str(problem).splitlines()[0][:_AUDITED_REFUSAL]}"
            raise
        finally:
            del self.open_audits[record["sequence"]]
            database.end_audit(record, is_removal=is_removal)

    async def _dispatch(self, route: Route, call: Call) -> web.StreamResponse:
        """Authorizes the request, and gives it to its handler or to the host that it names."""
        if route.access == "operator":
            call.caller.check_operator()
        elif route.access in ("tenant", "host"):
            call.caller.check_tenant(call.request.match_info["tenant"])
        if route.access == "host":
            call.caller.check_forwarded()
        wanted_host = call.request.query.get("host", self._host.name)
        if route.is_per_host and wanted_host != self._host.name:
            return await forward(call, wanted_host)
        answer = await route.handler(call)
        if isinstance(answer, web.StreamResponse):
            return answer
        body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        return web.Response(body=body, content_type=route.content_type)


class Servers:
    """A host's HTTP servers, as a reload needs them."""

    def __init__(self, host: Host, sockets: HostSockets) -> None:
        self.admission = Admission(sockets.local_path)
        self.apis: list[_ApiServer] = []
        self.health: list[HttpServer] = []  # none or one
        self._database = host.database

    def close_api(self) -> None:
        for server in self.apis:
            server.listener.close()

    def close_health(self) -> None:
        for server in self.health:
            server.listener.close()

    def has_connections(self) -> bool:
        return any(server.listener.has_connections() for server in (*self.apis, *self.health))

    def save_open_audits(self) -> None:
        """Stores the outcome so far of each audited request that is still under way."""
        for server in self.apis:
            for record, call in server.open_audits.values():
                self._database.save_audit(record | {"outcome": _outcome(call)})


@asynccontextmanager
async def serving(
    host: Host, sockets: HostSockets, tls: ssl.SSLContext | None
) -> AsyncIterator[Servers]:
    """Serves the API and the health checks while the block runs. `tls` is for `sockets.api`."""
    servers = Servers(host, sockets)
    async with AsyncExitStack() as stack:
        for sock, context in ((sockets.local, None), (sockets.api, tls)):
            if sock:
                servers.apis.append(
                    _ApiServer(host, servers.admission, is_local=sock is sockets.local)
                )
                await stack.enter_async_context(servers.apis[-1].open(sock, context))
        if sockets.health:
            servers.health.append(health.server(host))
            await stack.enter_async_context(servers.health[-1].open(sockets.health))
        yield servers
