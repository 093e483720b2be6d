"""Serves the API and the health checks: who may ask, how much, and what is written down of it."""

import asyncio
import functools
import io
import json
import socket
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import NamedTuple

from aiohttp import web
from yarl import URL

from edgectl._internal.agent import http_client
from edgectl._internal.agent.api import tokens
from edgectl._internal.agent.api.call import Call, Route
from edgectl._internal.agent.api.handlers import administration, chains
from edgectl._internal.agent.api.handlers.monitoring import relay
from edgectl._internal.agent.api.http_server import HttpServer
from edgectl._internal.agent.api.routes import ROUTES
from edgectl._internal.agent.api.tenant_limits import TenantLimiter
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.problems import NotFound, Problem, Unavailable
from edgectl._internal.errors import shown

_ANSWER_SECONDS = 120
_MAX_PASSED_ON = 64 << 20


class Sockets(NamedTuple):
    local: socket.socket
    health: socket.socket | None
    api: socket.socket | None
    tls: ssl.SSLContext | None
    hub: socket.socket | None


def _is_removal(route: Route, call: Call) -> bool:
    """Whether the request is going to remove a chain or a token, and so may use the disk's reserve.
    One that is going to be refused may not, or anybody's mistakes would spend it.
    """
    store, about, tenant = call.host.store, call.request.match_info, call.caller.tenant
    if route.handler is chains.remove and tenant in (None, about["tenant"]):
        record = store.get("chains", f"{about['tenant']}/{about['name']}")
    elif route.handler is administration.revoke_token and tenant is None:
        record = store.get("tokens", about["id"])
    else:
        return False
    return bool(record) and not store.problem


class _Api(HttpServer):
    def __init__(self, host: Host, is_local: bool) -> None:
        super().__init__()
        self._host, self._is_local = host, is_local
        self._limiters = defaultdict[str, TenantLimiter](TenantLimiter)
        for route in ROUTES:
            self.app.router.add_route(
                route.method, route.path, functools.partial(self._handle, route)
            )

    @contextmanager
    def _audited(self, route: Route, call: Call) -> Iterator[None]:
        request, database = call.request, self._host.database
        about, is_removal = request.match_info, _is_removal(route, call)
        record = database.begin_audit(
            call.caller.tenant or "",
            {
                "by": call.caller.name,
                "source": "the socket" if self._is_local else request.remote,
                "request": f"{request.method} {request.raw_path[:200]}",
                "tenant": call.caller.tenant or about.get("tenant", "")[:63] or None,
                "chain": about["name"][:63] if about.keys() >= {"tenant", "name"} else None,
            },
            is_removal=is_removal,
        )
        try:
            yield
            record["outcome"] = "; ".join(call.outcome)[:2000] or "done"
        except Problem as problem:
            record["outcome"] = f"refused: {str(problem).splitlines()[0][:500]}"
            raise
        finally:
            database.end_audit(record, is_removal=is_removal)

    async def _pass_on(self, call: Call, name: str) -> web.StreamResponse:
        host, request, body = self._host, call.request, None
        if (member := host.store.get("members", name)) is None:
            raise NotFound(f"there is no host {shown(name)}")
        if not member["url"]:
            raise Unavailable(
                "it has no `api` that other hosts can reach\nSet `api.url` in its file."
            )
        if request.body_exists:
            async with call.receiving(_MAX_PASSED_ON):
                body = io.BytesIO(await request.content.read())
        url = (
            URL(member["url"])
            .with_path(request.path)
            .with_query(request.query)
            .without_query_params("host")
        )
        headers = {"Authorization": f"Bearer {tokens.pass_on(host.vault, call.caller, name)}"}
        try:
            async with host.peers.request(
                request.method, url, data=body, headers=headers, allow_redirects=False
            ) as source:
                return await relay(call, source)
        except http_client.FAILURES as error:
            raise Unavailable(f"{host.name} cannot reach it: {http_client.cause(error)}") from None

    async def _answer(self, route: Route, call: Call) -> web.StreamResponse:
        if route.access == "operator":
            call.caller.check_operator()
        elif route.access == "tenant":
            call.caller.check_tenant(call.request.match_info["tenant"])
        if (
            route.is_per_host
            and (other := call.request.query.get("host", self._host.name)) != self._host.name
        ):
            return await self._pass_on(call, other)
        answer = await route.handler(call)
        if isinstance(answer, web.StreamResponse):
            return answer
        body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        return web.Response(body=body, content_type=route.gives)

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        host, header = self._host, request.headers.get("Authorization", "")
        caller = (
            tokens.LOCAL
            if self._is_local
            else tokens.authenticate(
                host.store, host.vault, host.name, header, route.path == "/v1/metrics"
            )
        )
        work = functools.partial(self._respond, route, Call(host, request, caller))
        if caller.tenant is None:
            return await work()
        return await self._limiters[caller.tenant].spend(work, route.is_audited)

    async def _respond(self, route: Route, call: Call) -> web.StreamResponse:
        """It is not done until the caller has taken the answer, so that counts as under way."""
        request = call.request
        self.listener.admit(request.protocol)
        with self._audited(route, call) if route.is_audited else nullcontext():
            response = await self._answer(route, call)
        response.force_close()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            self.listener.drop(request.protocol)
        return response


def _health(host: Host) -> HttpServer:
    """It needs no token, so it does not tell a chain that is not ready from one that is unknown."""

    async def check(request: web.Request) -> web.Response:
        name, reconciler = request.match_info.get("chain"), host.reconciler
        is_ready = (
            reconciler.is_ready(name if "/" in name else f"default/{name}")
            if name
            else host.is_all_ready
        )
        is_ready = is_ready and await host.liveness.is_alive()
        word = "draining" if host.is_draining else "ready" if is_ready else "not ready"
        return web.Response(text=f"{word}\n", status=200 if word == "ready" else 503)

    server = HttpServer()
    server.app.add_routes(web.get(path, check) for path in ("/health", "/health/{chain:.+}"))
    return server


@asynccontextmanager
async def serving(host: Host, sockets: Sockets) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(_Api(host, is_local=True).open(sockets.local))
        if sockets.api:
            await stack.enter_async_context(
                _Api(host, is_local=False).open(sockets.api, sockets.tls)
            )
        if sockets.health:
            await stack.enter_async_context(_health(host).open(sockets.health))
        yield
