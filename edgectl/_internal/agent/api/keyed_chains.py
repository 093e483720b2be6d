"""Finds a request's per-key chain, and asks this host's daemon about that chain's keys."""

import json
import re
from typing import Any

from edgectl._internal.agent.api.call import Call
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.problems import NotFound, Problem
from edgectl._internal.agent.store.records import KeySpace


def masked(text: str) -> str:
    """Shortens whatever could be a cookie or a session's whole hash, even if given as a name."""
    return re.sub(r"([0-9a-fA-F]{16})[0-9a-fA-F]{48,}", r"\1...", text)


def key_space_of(call: Call) -> KeySpace:
    """Raises NotFound unless the request's chain has keys, or has had some that are kept."""
    name = call.chain
    call.host.store.check_fresh()
    key_space: KeySpace | None = call.host.store.get(key_spaces.KIND, name)
    if not key_space:
        call.pool(name)
        raise NotFound(f"chain {name} has no keys\nOnly a chain with `instance: per-key` has.")
    return key_space


async def status_row(host: Host, chain: str) -> dict[str, Any] | None:
    """The chain's row in the daemon's status, if the daemon serves the chain."""
    tenant, _, name = chain.partition("/")
    status = await host.daemon.call(f"/v1/status?tenant={tenant}")
    return next((row for row in status["chains"] if row["name"] == name), None)


async def read_daemon(host: Host, route: str, body: dict[str, Any]) -> bytes:
    """As `DaemonClient.read`, but a refusal shows no scratch file's path, and no cookie."""
    try:
        return await host.daemon.read(route, body)
    except Problem as problem:
        text = str(problem).replace(str(body["path"]), "the file") if "path" in body else problem
        raise type(problem)(masked(str(text))) from None


async def call_daemon(host: Host, route: str, body: dict[str, Any]) -> Any:
    return json.loads(await read_daemon(host, route, body))


async def ask_daemon(call: Call, action: str, body: dict[str, Any]) -> Any:
    """Calls one of a standalone host's routes for the request's chain."""
    route = f"/v1/chains/{call.chain}/instances/{action}".removesuffix("/")
    return await call_daemon(call.host, route, body)
