"""Forwards an API request to another host of the host pool, and streams answers to the caller."""

import asyncio
import io
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from edgectl._internal import http_failures
from edgectl._internal.agent.api import tokens
from edgectl._internal.agent.api.call import Call
from edgectl._internal.agent.problems import NotFound, Problem, Unavailable
from edgectl._internal.errors import shown

NO_TIME_LIMIT = 1e9  # seconds
# For a request that moves a chain's data, which may take long before it answers.
BULK_TIMEOUT = aiohttp.ClientTimeout(connect=5, sock_read=600)
_MAX_BODY = 64 << 20
_POLL = 0.1  # seconds between checks that the caller is still there, while the source is silent


async def relay(
    call: Call, source: aiohttp.ClientResponse, seconds: float = NO_TIME_LIMIT
) -> web.StreamResponse:
    """Streams `source` to the caller, until it ends, the caller leaves or `seconds` have passed."""
    response = web.StreamResponse(status=source.status)
    response.content_type = source.content_type
    response.content_length = source.content_length  # by which the caller notices a cut
    response.force_close()
    end = time.monotonic() + seconds
    with suppress(aiohttp.ClientError, ConnectionError):
        await response.prepare(call.request)
        while call.request.transport and time.monotonic() < end and not source.content.at_eof():
            try:
                async with asyncio.timeout(_POLL):
                    chunk = await source.content.readany()
            except TimeoutError:
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(end - time.monotonic()):
                    await response.write(chunk)
    return response


@asynccontextmanager
async def asking(
    call: Call, to: str, method: str, url: URL, headers: dict[str, str], **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Sends a request to the host named `to`, on the caller's behalf. `url` is relative."""
    host = call.host
    member = host.store.get("members", to)
    if member is None:
        raise NotFound(f"there is no host {shown(to)}")
    if not member["url"]:
        raise Unavailable("it has no `api` that other hosts can reach\nSet `api.url` in its file.")
    url = URL(member["url"]).with_path(url.path).with_query(url.query).without_query_params("host")
    token = tokens.forwarding_token(host.vault, call.caller, to)
    headers = headers | {"Authorization": f"Bearer {token}"}
    try:
        async with host.peers.request(
            method, url, headers=headers, allow_redirects=False, **options
        ) as response:
            yield response
    except http_failures.FAILURES as error:
        raise Unavailable(f"{host.name} cannot reach it: {http_failures.cause(error)}") from None


async def forward(call: Call, to: str, *, is_bulk: bool = False) -> web.StreamResponse:
    """Makes the same request of the host named `to`, on the caller's behalf.

    With `is_bulk`, the body is streamed, and the other host limits its size and its time.
    """
    request = call.request
    options: dict[str, Any] = {"timeout": BULK_TIMEOUT} if is_bulk else {}
    headers = {}
    if request.body_exists and is_bulk:
        if request.content_length is None:
            raise Problem("the request needs a Content-Length")
        headers["Content-Length"] = str(request.content_length)
        headers["Content-Type"] = request.headers.get("Content-Type", "application/octet-stream")
        options["data"] = request.content.iter_any()
    elif request.body_exists:
        async with call.receiving(_MAX_BODY):
            options["data"] = io.BytesIO(await request.content.read())
    async with asking(call, to, request.method, request.rel_url, headers, **options) as source:
        return await relay(call, source)
