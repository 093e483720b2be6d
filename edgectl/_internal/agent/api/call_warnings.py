"""Says which calls between a tenant's deployed chains cannot work, for a deploy or a removal."""

from collections.abc import Iterator

from edgectl._internal import chain_calls
from edgectl._internal.agent.api import views
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.records import Needs, newest_release


def _role(needs: Needs) -> chain_calls.Role:
    callees, keyless = needs.get("callees", {}), needs.get("keyless_callees", [])
    return chain_calls.Role(callees, keyless, "per_key" in needs, chain_calls.takes_calls(needs))


def _roles(pool: PoolView, name: str) -> dict[str, chain_calls.Role]:
    """The roles of all chains of the tenant that has the chain `name`."""
    chains = views.of_tenant(pool, name.partition("/")[0]).items()
    return {
        it: _role(release["needs"]) for it, chain in chains if (release := newest_release(chain))
    }


def callers(pool: PoolView, name: str) -> list[str]:
    """The other chains that have the chain TENANT/NAME as a backend."""
    short_name = name.partition("/")[2]
    roles = _roles(pool, name).items()
    return sorted(it for it, role in roles if it != name and short_name in role.callees)


def of_release(pool: PoolView, name: str, needs: Needs, hosts: list[str]) -> Iterator[str]:
    """The warnings for a release of the chain `name`, which is to be on `hosts`."""
    roles = _roles(pool, name) | {name: _role(needs)}
    yield from chain_calls.warnings(roles, absent="is not deployed", about=name)

    placed = {it: set(hosts if it == name else pool.chains[it]["seats"]) for it in roles}
    for caller, role in sorted(roles.items()):
        for short_name in sorted(role.callees):
            callee = chain_calls.callee_name(caller, short_name)
            # A call to a per-key chain goes to the key's owner, on whichever host that is.
            is_local = callee in roles and not roles[callee].is_per_key
            is_concerned = name in (caller, callee) and is_local
            if is_concerned and (apart := sorted(placed[caller] - placed[callee])):
                cause = f"{caller} calls chain://{short_name}, which is not on {', '.join(apart)}"
                yield f"{cause}, so those calls fail there: give both chains the same --label"
