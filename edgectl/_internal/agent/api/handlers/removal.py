"""The API's handlers that remove a chain, and delete the data that its keys have left."""

from contextlib import suppress
from http import HTTPStatus
from typing import Any

from yarl import URL

from edgectl._internal.agent.api import call_warnings
from edgectl._internal.agent.api.call import LONGEST_WAIT, Call
from edgectl._internal.agent.api.forwarding import BULK_TIMEOUT, asking
from edgectl._internal.agent.api.keyed_chains import ask_daemon, home_host
from edgectl._internal.agent.problems import Busy, NotFound, Problem
from edgectl._internal.agent.rollout import homes
from edgectl._internal.agent.store import subscriber_writes
from edgectl._internal.agent.store.desired_state import Transaction
from edgectl._internal.config import units
from edgectl._internal.daemon_protocol import Summary


async def _purge_here(call: Call, *, if_empty: bool) -> dict[str, Any]:
    summary: Summary = await ask_daemon(call, "summary", {})
    if if_empty and summary["count"]:
        return {"deleted": False, **summary}
    await ask_daemon(call, "purge", {})
    return {"deleted": True, **summary}


async def _purge_there(call: Call, host: str, *, if_empty: bool) -> dict[str, Any]:
    url = URL(f"/v1/chains/{call.chain}/storage").with_query(if_empty=int(if_empty))
    async with asking(call, host, "DELETE", url, {}, timeout=BULK_TIMEOUT) as response:
        answer: dict[str, Any] = await response.json()
    if response.status != HTTPStatus.OK:
        raise Problem(answer["error"])
    return answer


async def _purge(call: Call, *, if_empty: bool) -> dict[str, Any]:
    """Deletes a removed chain's data, and then lets the chain be deployed to any host again."""
    name = call.chain
    store = call.host.store
    answer: dict[str, Any]
    if homes.host_of(call.pool(), store.get("homes", name)) is None and not if_empty:
        answer = {"deleted": True, "count": None, "size": None}  # the data went with its host
    elif (host := home_host(call)) == call.host.name:
        answer = await _purge_here(call, if_empty=if_empty)
    else:
        answer = await _purge_there(call, host, if_empty=if_empty)

    def forget_home(transaction: Transaction) -> None:
        if transaction.get("chains", name) is None:
            transaction.put("homes", name, None)

    if answer["deleted"]:
        await store.transact(forget_home)
    if answer["count"]:
        amount = f"{units.show_count(answer['count'], 'key')}, {units.show_size(answer['size'])}"
        call.outcome.append(f"{'deleted' if answer['deleted'] else 'kept'} the data of {amount}")
    return answer


async def purge(call: Call) -> Any:
    """Delete the data that was kept when the chain was removed."""
    name = call.chain
    store = call.host.store
    if_empty = bool(call.number("if_empty"))
    # Another host may have removed the chain a moment before this host hears of that.
    if not await store.until(lambda: name not in call.pool().chains, 1):
        raise Busy(f"{name} is deployed\nRemove it to delete all its data.")
    if not store.get("homes", name):
        raise NotFound(f"no data of {name} is kept")
    return await _purge(call, if_empty=if_empty)


async def remove(call: Call) -> Any:
    """End a chain everywhere. `missed` lists the hosts that may still serve it."""
    name = call.chain
    store = call.host.store
    hosts = set(call.pool(name).chains[name]["seats"])
    if (fate := call.request.query.get("data", "keep")) not in ("keep", "delete"):
        raise Problem("`data` must be `keep` or `delete`")

    def edit(transaction: Transaction) -> None:
        for kind in ("chains", "subscribers"):
            transaction.put(kind, name, None)

    def still_serving() -> set[str]:
        return {host for host in hosts if store.get("reports", f"{name}/{host}")}

    callers = call_warnings.callers(call.pool(), name)
    await store.transact(edit)
    with suppress(Problem):  # the chain is gone anyway, and the next removal tries this again
        await subscriber_writes.delete_orphans(store)
    await store.until(lambda: not still_serving(), LONGEST_WAIT)
    call.host.delete_unused_bundles()
    missed = still_serving() | (hosts - store.values["hosts"].keys())
    answer: dict[str, Any] = {
        "chain": name,
        "hosts": sorted(hosts - missed),
        "missed": sorted(missed),
    }
    if callers:
        answer["callers"] = callers
    if store.get("homes", name):
        try:
            answer["data"] = await _purge(call, if_empty=fate == "keep")
        except Problem as problem:
            answer["data"] = {"deleted": False, "count": None, "size": None, "error": str(problem)}
    return answer
