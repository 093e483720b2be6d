"""Counts and deletes the data of a chain that is not deployed, and so has no owners."""

import json
from typing import Any

from edgectl._internal.agent.api.pooled_keys.owners import Owners
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.problems import Busy, Misdirected, Problem, Unavailable
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.key_records import PURGES, Purge


def hosts_with(store: Store, object_store: str) -> list[str]:
    """The live hosts whose `pool.storage.url` this is, sorted."""
    live = store.values["members"].keys() & store.values["hosts"].keys()
    return sorted(it for it in live if store.get("members", it).get("object_store") == object_store)


def is_still_served(store: Store, chain: str) -> bool:
    return any(store.get("reports", f"{chain}/{host}") for host in store.values["hosts"])


async def _ask(owners: Owners, object_store: str, step: str) -> Any:
    if not (hosts := hosts_with(owners.host.store, object_store)):
        cause = f"the data of {owners.chain} is in {object_store}"
        raise Unavailable(f"{cause}, and no live host has that as its `pool.storage`")
    to = owners.host.name if owners.host.name in hosts else hosts[0]
    try:
        return json.loads(await owners.send(to, step, []))
    except Misdirected as problem:
        raise Unavailable(f"host {to} has the object store, but {problem}") from None


async def totals(owners: Owners) -> dict[str, int]:
    """The `count`, `size` and `cost` of the keys, as the object store has them."""
    if not (object_store := owners.key_space().get("object_store")):
        return {"count": 0, "size": 0, "cost": 0}
    return dict(await _ask(owners, object_store, "stored"))


async def purge(owners: Owners, *, if_empty: bool) -> dict[str, Any]:
    """Deletes a removed chain's data, secret and logouts. Returns `deleted`, `count` and `size`.

    The key space goes first, so that no deploy finds half of the data.
    """
    store, chain = owners.host.store, owners.chain
    object_store = owners.key_space().get("object_store")
    if if_empty and object_store and is_still_served(store, chain):
        raise Busy(f"a host still serves {chain}, so its keys cannot be counted yet")

    def history() -> object:
        """This changes if the chain is served again, and so may have data that was not counted."""
        epochs = [entry.epoch for entry in owners.host.partitions.link.table(chain)]
        return owners.key_space().get("object_store"), epochs if if_empty and object_store else None

    before_counting = history()
    summary: dict[str, Any]
    try:
        stored = await totals(owners)
        summary = {"count": stored["count"], "size": stored["size"]}
    except Problem:
        if if_empty:
            raise
        summary = {"count": None, "size": None}  # damaged data can be deleted too
    if if_empty and summary["count"]:
        return {"deleted": False, **summary}

    def forget(transaction: Transaction) -> None:
        if transaction.get("chains", chain):
            raise Busy(f"{chain} has been deployed again")
        if history() != before_counting:
            raise Busy(f"{chain} has been deployed and removed meanwhile\nTry again.")
        transaction.put(key_spaces.KIND, chain, None)
        if object_store:
            transaction.put(PURGES, owners.store_id, Purge(chain=chain, object_store=object_store))

    await store.transact(forget)
    if object_store:
        try:
            await _ask(owners, object_store, "purge")
        except Problem as problem:
            fix = "No deploy will find that data, and the hosts go on trying to delete it."
            raise Unavailable(f"{problem}\n{fix}") from None
    return {"deleted": True, **summary}
