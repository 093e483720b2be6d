"""The API's handlers for status, metrics, logs and captures. A tenant sees only its own."""

import json
import re
from typing import Any

from pydantic import Field

from edgectl._internal.agent.api import metrics, views
from edgectl._internal.agent.api.call import Body, Call
from edgectl._internal.agent.api.forwarding import NO_TIME_LIMIT, relay
from edgectl._internal.agent.api.listener import Listener
from edgectl._internal.agent.logs import writer
from edgectl._internal.agent.problems import Busy, Forbidden, Problem
from edgectl._internal.agent.rollout.planner import PoolView

TENANT_CAPTURE_SECONDS = 600
_capturers: list[str | None] = []  # the tenant of each capture under way; None is the operator


class Capture(Body):
    chain: str | None = Field(None, description="TENANT/NAME. Without it, the host's links.")
    group: int = Field(0, ge=0, le=255, description="How many of its groups come before the tap.")
    stage: int = Field(0, ge=0, le=255, description="How many stages of the next group do too.")
    backends: bool = Field(False, description="Also capture the chain's connections to backends.")
    count: int | None = Field(None, ge=1, lt=1 << 63)


def _with_keys(text: bytes, more: dict[str, Any]) -> bytes:
    """Adds keys to a JSON object without parsing it, since it may have megabytes."""
    return b"%s,%s" % (text[:-1], json.dumps(more).encode()[1:])


async def _status_json(call: Call) -> bytes:
    """The daemon's status, cut to what the caller may see."""
    if (tenant := call.caller.tenant) is None:
        agent = {"agent_log_lines_lost": writer().lost, "api_connections_dropped": Listener.dropped}
        return _with_keys(await call.host.daemon.read("/v1/status"), agent)
    status = await call.host.daemon.call(f"/v1/status?tenant={tenant}")
    return json.dumps({key: status[key] for key in ("tenants", "chains")}).encode()


def _deployments(call: Call) -> list[dict[str, Any]]:
    return views.summaries(PoolView.of(call.host.store), call.caller.tenant)


async def status(call: Call) -> Any:
    """Show this host's chains and counters, and the deployments."""
    host = call.host
    more: dict[str, Any] = {"host": host.name, "problem": None, "reloads": host.reloads}
    if host.store.problem:
        more["problem"] = f"this host is out of touch with its pool: {host.store.problem}"
    counters = await _status_json(call)
    if call.number("deployments", default=1):
        more["deployments"] = _deployments(call)
    return _with_keys(counters, more)


async def show_metrics(call: Call) -> Any:
    """Show this host's metrics, for Prometheus."""
    host = call.host
    counters = json.loads(await _status_json(call))
    is_ready = call.caller.tenant is None and host.is_all_ready and await host.liveness.is_alive()
    return await metrics.render(host, counters, _deployments(call), is_ready)


async def logs(call: Call) -> Any:
    """List what stages logged on this host, and their crashes."""
    records = await call.host.daemon.call(f"/v1/logs?after={call.number('after')}")
    return [record for record in records if call.caller.tenant in (None, record["tenant"])]


async def access_log(call: Call) -> Any:
    """Show a page of a chain's access log on this host."""
    route = f"/v1/chains/{call.chain}/access-log"
    query = call.request.query
    if "last" in query:
        if "after" in query:
            raise Problem("give `after` or `last`, not both")
        route += f"?last={call.number('last')}"
    elif "after" in query:
        if not re.fullmatch("[0-9a-f-]{1,64}", query["after"]):
            raise Problem("`after` is not the `next` of an earlier answer")
        route += f"?after={query['after']}"
    return await call.host.daemon.read(route)


async def flows(call: Call) -> Any:
    """List what `monitor` stages have counted on this host."""
    tenant = call.caller.tenant
    return await call.host.daemon.read(f"/v1/flows?tenant={tenant}" if tenant else "/v1/flows")


async def audit(call: Call) -> Any:
    """List the changes that this host was asked for, refused ones included."""
    records = call.host.database.audit(call.number("after"), call.caller.tenant)
    return [
        record | {"text": "{time} {by} from {source}: {request}: {outcome}".format_map(record)}
        for record in records
    ]


async def capture(call: Call) -> Any:
    """Stream traffic as pcapng. A host has one capture at a time; the operator's comes first."""
    body = await call.body(Capture)
    tenant = call.caller.tenant
    call.outcome = [f"of {(body.chain or 'the links')[:127]}"]
    if tenant is not None:
        if body.chain is None:
            raise Forbidden("only the operator may capture a link\nName a chain.")
        call.caller.check_tenant(body.chain.partition("/")[0])
        if any(other != tenant for other in _capturers):
            raise Busy("somebody else is capturing on this host\nTry again later.")
    _capturers.append(tenant)
    try:
        async with call.host.daemon.request("/v1/capture", body.model_dump()) as source:
            seconds = NO_TIME_LIMIT if tenant is None else TENANT_CAPTURE_SECONDS
            response = await relay(call, source, seconds)
    finally:
        _capturers.remove(tenant)
    # If a reload has ended the capture, the status must show that once the caller sees the end.
    await call.host.changes.until_open()
    return response
