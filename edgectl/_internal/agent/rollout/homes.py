"""Keeps each per-key chain on its *home*: the one host that has its keys' data and session secret.

Hosts do not share keys. On a second host, a user would get another instance with other data.
"""

from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import Home, Release

HOW_TO_MOVE = (
    "A per-key chain stays with its data. To move it, run `edgectl instances backup`, "
    "`edgectl remove --delete-data`, `edgectl deploy` and `edgectl instances restore`."
)


def of_tenant(store: Store, tenant: str | None) -> dict[str, Home]:
    """The homes of a tenant's chains, by TENANT/NAME. The operator, as None, gets all."""
    prefix = "" if tenant is None else f"{tenant}/"
    return {name: home for name, home in store.values["homes"].items() if name.startswith(prefix)}


def host_of(pool: PoolView, home: Home) -> str | None:
    """The present name of the home, or None if no member has its state folder any more."""
    names = [name for name, it in pool.members.items() if it["identity"] == home["identity"]]
    # A host that came back under a new name is also a lost member under its old name.
    return max(names, key=lambda name: (name in pool.hosts, name == home["host"]), default=None)


def check_replicas(name: str, count: int) -> None:
    if count > 1:
        cause = f"{name} is per-key, so it cannot be on {count} hosts: hosts do not share keys"
        raise Problem(f"{cause}\nDeploy it with --replicas 1, and choose its host with --label.")


def check_members(pool: PoolView) -> None:
    """Refuses a host pool that could get a leader which knows nothing of homes."""
    if old := [name for name, member in pool.members.items() if "format" not in member]:
        cause = f"host {min(old)} runs release 0.1.0, and could move a per-key chain from its data"
        raise Problem(f"{cause}\nUpgrade that host first, or forget it.")


def choose(pool: PoolView, name: str, release: Release, hosts: list[str]) -> Home:
    """The home for a chain that has none, given the hosts that the planner would choose."""
    check_replicas(name, max(release["policy"]["replicas"], len(hosts)))
    return Home(identity=pool.members[hosts[0]]["identity"], host=hosts[0])
