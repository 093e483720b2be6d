"""The API's handlers that remove a chain, and delete the data that its keys have left."""

from contextlib import suppress
from typing import Any

from edgectl._internal.agent.api import call_warnings
from edgectl._internal.agent.api.call import LONGEST_WAIT, Call
from edgectl._internal.agent.api.keyed_chains import ask_daemon
from edgectl._internal.agent.api.pooled_keys import actions, kept_data
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.problems import Busy, NotFound, Problem
from edgectl._internal.agent.store import subscriber_writes
from edgectl._internal.agent.store.desired_state import Transaction
from edgectl._internal.config import units
from edgectl._internal.daemon_protocol import Summary


async def _purge_here(call: Call, *, if_empty: bool) -> dict[str, Any]:
    summary: Summary = await ask_daemon(call, "summary", {})
    if if_empty and summary["count"]:
        return {"deleted": False, **summary}
    await ask_daemon(call, "purge", {})

    def forget_key_space(transaction: Transaction) -> None:
        if transaction.get("chains", call.chain) is None:
            transaction.put(key_spaces.KIND, call.chain, None)

    await call.host.store.transact(forget_key_space)
    return {"deleted": True, **summary}


async def _purge(call: Call, *, if_empty: bool) -> dict[str, Any]:
    """Deletes a removed chain's data and its session secret."""
    if call.host.settings.pool:
        answer = await kept_data.purge(actions.owners_of(call), if_empty=if_empty)
    else:
        answer = await _purge_here(call, if_empty=if_empty)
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
    if not store.get(key_spaces.KIND, name):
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
        # A rollout that has failed may have named another object store than the one with the data.
        current = (transaction.get("chains", name) or {}).get("current") or {}
        if "object_store" in current and (key_space := transaction.get(key_spaces.KIND, name)):
            where = {"object_store": current["object_store"]}
            transaction.put(key_spaces.KIND, name, key_space | where)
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
    if store.get(key_spaces.KIND, name):
        try:
            answer["data"] = await _purge(call, if_empty=fate == "keep")
        except Problem as problem:
            answer["data"] = {"deleted": False, "count": None, "size": None, "error": str(problem)}
    return answer
