"""Makes each tenant's quota `storage` count its data on all hosts, a second or two late."""

import asyncio
from collections import Counter

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log_sparingly
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.key_records import USAGE

_ROUND_SECONDS = 1


def _stored_elsewhere(store: Store, host: str) -> Counter[str]:
    """By each tenant that has storage, the bytes that other hosts or no host count."""
    elsewhere = Counter[str]()
    for chain, key_space in store.values[key_spaces.KIND].items():
        if "object_store" in key_space:
            elsewhere[chain.partition("/")[0]] += key_space.get("kept", 0)
    for name, cost in store.values[USAGE].items():
        tenant, _, other = name.partition("/")
        if other != host and tenant in elsewhere:
            elsewhere[tenant] += cost
    return elsewhere


async def share(store: Store, daemon: DaemonClient, host: str) -> None:
    """Keeps telling the daemon what the other hosts store, and them what this host does."""
    tenants: set[str] = set()  # those that the daemon has last been told of
    while True:
        await asyncio.sleep(_ROUND_SECONDS)
        elsewhere = _stored_elsewhere(store, host)
        if store.problem or not (elsewhere or tenants):
            continue
        try:
            here = await daemon.call("/keys/usage", elsewhere)
        except Problem as error:
            log_sparingly("error", "cannot count the tenants' storage", error=str(error))
            continue
        for tenant in tenants | elsewhere.keys():
            store.announce((USAGE, f"{tenant}/{host}"), here.get(tenant) or None)
        tenants = set(elsewhere)
