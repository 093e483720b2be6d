"""Forwards an API request to another host of the host pool, and streams answers to the caller."""

import asyncio
import io
import time
from contextlib import suppress

import aiohttp
from aiohttp import web
from yarl import URL

from edgectl._internal import http_failures
from edgectl._internal.agent.api import tokens
from edgectl._internal.agent.api.call import Call
from edgectl._internal.agent.problems import NotFound, Unavailable
from edgectl._internal.errors import shown

NO_TIME_LIMIT = 1e9  # seconds
_MAX_BODY = 64 << 20
_POLL = 0.1  # seconds between checks that the caller is still there, while the source is silent


async def relay(
    call: Call, source: aiohttp.ClientResponse, seconds: float = NO_TIME_LIMIT
) -> web.StreamResponse:
    """Streams `source` to the caller, until it ends, the caller leaves or `seconds` have passed."""
    response = web.StreamResponse(status=source.status)
    response.content_type = source.content_type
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


async def forward(call: Call, to: str) -> web.StreamResponse:
    """Makes the same request of the host named `to`, on the caller's behalf."""
    host = call.host
    request = call.request
    member = host.store.get("members", to)
    if member is None:
        raise NotFound(f"there is no host {shown(to)}")
    if not member["url"]:
        raise Unavailable("it has no `api` that other hosts can reach\nSet `api.url` in its file.")
    body = None
    if request.body_exists:
        async with call.receiving(_MAX_BODY):
            body = io.BytesIO(await request.content.read())
    url = (
        URL(member["url"])
        .with_path(request.path)
        .with_query(request.query)
        .without_query_params("host")
    )
    headers = {"Authorization": f"Bearer {tokens.forwarding_token(host.vault, call.caller, to)}"}
    try:
        async with host.peers.request(
            request.method, url, data=body, headers=headers, allow_redirects=False
        ) as source:
            return await relay(call, source)
    except http_failures.FAILURES as error:
        raise Unavailable(f"{host.name} cannot reach it: {http_failures.cause(error)}") from None
