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
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.problems import NotFound, Unavailable
from edgectl._internal.errors import shown

NO_TIME_LIMIT = 1e9  # seconds
# For a request that moves a chain's data, which may take long before it answers.
BULK_TIMEOUT = aiohttp.ClientTimeout(connect=5, sock_read=600)
_MAX_BODY = 64 << 20
_POLL = 0.1  # seconds between checks that the caller is still there, while the source is silent


class NotSent(Unavailable):
    """No connection was made, so the other host has done nothing."""


class Untrusted(NotSent):
    """The other host's certificate was refused."""


def _kind_of(error: BaseException) -> type[Unavailable]:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return Untrusted
    is_unsent = isinstance(error, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError))
    return NotSent if is_unsent else Unavailable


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
    host: Host, caller: tokens.Caller, to: str, method: str, url: URL, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Sends a request to the host named `to`, on the caller's behalf. `url` is relative."""
    member = host.store.get("members", to)
    if member is None:
        raise NotFound(f"there is no host {shown(to)}")
    if not member["url"]:
        raise Unavailable("it has no `api` that other hosts can reach\nSet `api.url` in its file.")
    url = URL(member["url"]).with_path(url.path).with_query(url.query).without_query_params("host")
    token = tokens.forwarding_token(host.vault, caller, to)
    headers = {"Authorization": f"Bearer {token}"}
    try:
        async with host.peers.request(
            method, url, headers=headers, allow_redirects=False, **options
        ) as response:
            yield response
    except http_failures.FAILURES as error:
        cause = f"{host.name} cannot reach it: {http_failures.cause(error)}"
        raise _kind_of(error)(cause) from None


async def forward(call: Call, to: str) -> web.StreamResponse:
    """Makes the same request of the host named `to`, on the caller's behalf."""
    request = call.request
    data = None
    if request.body_exists:
        async with call.receiving(_MAX_BODY):
            data = io.BytesIO(await request.content.read())
    url = request.rel_url
    async with asking(call.host, call.caller, to, request.method, url, data=data) as source:
        return await relay(call, source)
