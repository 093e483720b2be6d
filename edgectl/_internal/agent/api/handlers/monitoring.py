"""The API's handlers for what a host has seen. A tenant gets only its own."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web
from pydantic import Field

from edgectl._internal.agent.api import metrics, views
from edgectl._internal.agent.api.call import Body, Call
from edgectl._internal.agent.api.listener import Listener
from edgectl._internal.agent.logs import writer
from edgectl._internal.agent.problems import Busy, Forbidden
from edgectl._internal.agent.rollout.planner import PoolView

TENANT_CAPTURE_SECONDS = 600
_capturers: list[str | None] = []


class Capture(Body):
    chain: str | None = Field(None, description="TENANT/NAME. Without it, the host's links.")
    group: int = Field(0, ge=0, le=255, description="How many of its groups come before the tap.")
    count: int | None = Field(None, ge=1, lt=1 << 63)


def _joined(text: bytes, more: dict[str, Any]) -> bytes:
    """Adds keys to a JSON object as text, since there may be megabytes that need no change."""
    return b"%s,%s" % (text[:-1], json.dumps(more).encode()[1:])


async def _counters(call: Call) -> bytes:
    if (tenant := call.caller.tenant) is None:
        own = {"agent_log_lines_lost": writer().lost, "api_connections_dropped": Listener.dropped}
        return _joined(await call.host.daemon.read("/v1/status"), own)
    status = await call.host.daemon.call(f"/v1/status?tenant={tenant}")
    return json.dumps({key: status[key] for key in ("tenants", "chains")}).encode()


def _deployments(call: Call) -> list[dict[str, Any]]:
    return views.summaries(PoolView.of(call.host.store), call.caller.tenant)


async def status(call: Call) -> Any:
    """Show this host's chains and counters, and the deployments."""
    host, more = call.host, {"host": call.host.name, "problem": None}
    if host.store.problem:
        more["problem"] = f"this host is out of touch with its pool: {host.store.problem}"
    counters = await _counters(call)
    listed = {"deployments": _deployments(call)} if call.number("deployments", 1) else {}
    return _joined(counters, more | listed)


async def show_metrics(call: Call) -> Any:
    """Show this host's metrics, for Prometheus."""
    host, counters = call.host, json.loads(await _counters(call))
    is_ready = call.caller.tenant is None and host.is_all_ready and await host.liveness.is_alive()
    return await metrics.render(host, counters, _deployments(call), is_ready)


async def logs(call: Call) -> Any:
    """List what stages logged on this host, and their crashes."""
    records = await call.host.daemon.call(f"/v1/logs?after={call.number('after')}")
    return [it for it in records if call.caller.tenant in (None, it["tenant"])]


async def flows(call: Call) -> Any:
    """List what `monitor` stages have counted on this host."""
    tenant = call.caller.tenant
    return await call.host.daemon.read(f"/v1/flows?tenant={tenant}" if tenant else "/v1/flows")


async def audit(call: Call) -> Any:
    """List the changes that this host was asked for, refused ones included."""
    own = call.host.database.audit(call.number("after"), call.caller.tenant)
    return [
        it | {"text": "{time} {by} from {source}: {request}: {outcome}".format_map(it)}
        for it in own
    ]


async def relay(
    call: Call, source: aiohttp.ClientResponse, seconds: float = 1e9
) -> web.StreamResponse:
    """Passes an answer on as it comes, until it ends, the caller leaves or the time is up."""
    response = web.StreamResponse(status=source.status)
    response.content_type, end = source.content_type, time.monotonic() + seconds
    response.force_close()
    with suppress(aiohttp.ClientError, ConnectionError):
        await response.prepare(call.request)
        while call.request.transport and time.monotonic() < end and not source.content.at_eof():
            try:
                async with asyncio.timeout(0.1):
                    chunk = await source.content.readany()
            except TimeoutError:
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(end - time.monotonic()):
                    await response.write(chunk)
    return response


async def capture(call: Call) -> Any:
    """Stream traffic as pcapng. A host has one capture at a time; the operator's comes first."""
    wish, tenant = await call.body(Capture), call.caller.tenant
    call.outcome = [f"of {(wish.chain or 'the links')[:127]}"]
    if tenant is not None:
        if wish.chain is None:
            raise Forbidden("only the operator may capture a link\nName a chain.")
        call.caller.check_tenant(wish.chain.partition("/")[0])
        if any(other != tenant for other in _capturers):
            raise Busy("somebody else is capturing on this host\nTry again later.")
    _capturers.append(tenant)
    try:
        async with call.host.daemon.request("/v1/capture", wish.model_dump()) as source:
            return await relay(call, source, 1e9 if tenant is None else TENANT_CAPTURE_SECONDS)
    finally:
        _capturers.remove(tenant)
