"""Reaches the data of a request's per-key chain: finds its host, and asks that host's daemon."""

import re
from typing import Any

from edgectl._internal.agent.api.call import Call
from edgectl._internal.agent.problems import NotFound, Problem, Unavailable
from edgectl._internal.agent.rollout import homes


def masked(text: str) -> str:
    """Shortens whatever could be a cookie or a session's whole hash, even if given as a name."""
    return re.sub(r"([0-9a-fA-F]{16})[0-9a-fA-F]{48,}", r"\1...", text)


def home_host(call: Call) -> str:
    """The name of the live host that has the data of the request's chain."""
    name = call.chain
    pool = call.pool()
    if not (home := call.host.store.get("homes", name)):
        call.pool(name)
        raise NotFound(f"chain {name} has no keys\nOnly a chain with `instance: per-key` has.")
    host = homes.host_of(pool, home)
    if host not in pool.hosts:
        raise Unavailable(f"host {host or home['host']}, which has the data of {name}, is lost")
    assert host
    return host


async def ask_daemon(call: Call, action: str, body: dict[str, Any]) -> Any:
    """Calls one of the daemon's routes for the request's chain."""
    if action not in ("summary", "purge") and call.chain not in call.pool().chains:
        raise NotFound(f"chain {call.chain} has been removed\nDeploy it again to reach its data.")
    route = f"/v1/chains/{call.chain}/instances/{action}".removesuffix("/")
    try:
        return await call.host.daemon.call(route, body)
    except Problem as problem:
        text = str(problem).replace(str(body["path"]), "the file") if "path" in body else problem
        raise type(problem)(masked(str(text))) from None
