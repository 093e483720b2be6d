"""Decides which agent answers each request during a reload, so that none is refused or lost.

A change waits while the host is being handed over. After the commit, the old agent passes on to the
new one every request that it has accepted and not begun to answer.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web
from yarl import URL

from edgectl._internal.agent.api.call import Call, Route
from edgectl._internal.agent.api.forwarding import relay
from edgectl._internal.agent.api.handlers import administration
from edgectl._internal.agent.problems import Unavailable

# On the local socket, this header marks a request that came from that address over TLS. Such a
# request needs its token, like any other from there. Agents of all releases must agree on it.
SOURCE_HEADER = "Edgectl-Source"
_NOT_PASSED_ON = ("Host", "Connection", "Expect", "Transfer-Encoding", SOURCE_HEADER)
_DESCRIBED_PATH = 200  # characters

Work = Callable[[], Awaitable[web.StreamResponse]]


class Admission:
    """`local_path` is the local socket's, which the new agent accepts on after the commit."""

    def __init__(self, local_path: str) -> None:
        self._local_path = local_path
        self._is_handed_over = False
        self._reload_turn = asyncio.Lock()
        self._reads: dict[asyncio.Timeout, Call] = {}  # under way, by what interrupts each
        self._changes: dict[int, Call] = {}  # under way, by `id`

    async def run(self, route: Route, call: Call, work: Work) -> web.StreamResponse:
        """Answers with `work`, or has the new agent answer."""
        if route.method != "GET":
            response = await self._change(route, call, work)
        else:
            response = await self._read(call, work)
        return await self._pass_on(route, call) if response is None else response

    async def _read(self, call: Call, work: Work) -> web.StreamResponse | None:
        if self._is_handed_over:
            return None
        interruption = asyncio.timeout(None)
        try:
            async with interruption:
                self._reads[interruption] = call
                return await work()
        except TimeoutError:
            if not interruption.expired():
                raise
            return None
        finally:
            del self._reads[interruption]

    async def _change(self, route: Route, call: Call, work: Work) -> web.StreamResponse | None:
        gate = call.host.changes
        async with AsyncExitStack() as stack:
            if route.handler is administration.reload:
                await stack.enter_async_context(self._reload_turn)
            if route.outlasts_reload:
                await gate.until_open()
            else:
                request = f"{call.request.method} {call.request.raw_path[:_DESCRIBED_PATH]}"
                await stack.enter_async_context(gate.passing(f"the request {request}"))
                self._changes[id(call)] = call
                stack.callback(self._changes.pop, id(call))
            return None if self._is_handed_over else await work()

    async def _pass_on(self, route: Route, call: Call) -> web.StreamResponse:
        request = call.request
        headers = request.headers.copy()
        for name in _NOT_PASSED_ON:
            headers.popall(name, None)
        if call.source is not None:
            headers[SOURCE_HEADER] = call.source
        has_body = route.method != "GET" and request.body_exists
        if not has_body:
            headers.popall("Content-Length", None)
        connector = aiohttp.UnixConnector(self._local_path, force_close=True)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as new,
                new.request(
                    request.method,
                    URL(f"http://agent{request.rel_url.raw_path_qs}", encoded=True),
                    headers=headers,
                    data=request.content.iter_any() if has_body else None,
                    allow_redirects=False,
                ) as answer,
            ):
                return await relay(call, answer)
        except (aiohttp.ClientError, ConnectionError) as error:
            raise Unavailable(f"this host's new agent does not answer: {error}") from None

    def cut_off_tenants(self) -> None:
        """Closes the connection of each tenant's change that is under way."""
        for call in self._changes.values():
            if call.caller.tenant is not None and (transport := call.request.transport):
                transport.abort()

    async def hand_over(self) -> None:
        """Passes all requests on from now. On return, no read uses this agent's databases."""
        self._is_handed_over = True
        now = asyncio.get_running_loop().time()
        silent = {it for it, call in self._reads.items() if not call.request.writer.output_size}
        for interruption in silent:
            interruption.reschedule(now)
        while silent & self._reads.keys():
            await asyncio.sleep(0.001)
