"""Chains and hosts as the API shows them."""

import json
import zlib
from typing import Any

from edgectl._internal.agent.rollout.planner import PoolView, why_unfit
from edgectl._internal.agent.store.records import Chain, newest_release, placed_release

Row = dict[str, Any]


def _hosts(pool: PoolView, name: str, chain: Chain) -> dict[str, Row]:
    """Those that have a seat, and those that should."""
    rows, release = {}, newest_release(chain)
    for host in chain["seats"]:
        report = pool.report(name, host, placed_release(chain, host))
        error = report["error"] if report else None
        state = "failed" if error else "ready" if report else "starting"
        state = state if host in pool.hosts else "lost"
        rows[host] = {"revision": chain["seats"][host], "state": state, "error": error}
    if release and len(rows) < (release["policy"]["replicas"] or len(pool.members)):
        for host in pool.members.keys() - rows.keys():
            if not why_unfit(release, pool.members[host]):
                error = pool.obstacle(chain, release, host) if host in pool.hosts else None
                state = "full" if error else "waiting" if host in pool.hosts else "lost"
                rows[host] = {"revision": None, "state": state, "error": error}

    def is_retired(host: str) -> bool:
        return host not in pool.hosts and host in pool.members and pool.members[host]["draining"]

    return {host: row for host, row in rows.items() if not is_retired(host)}


def summary(pool: PoolView, name: str) -> Row:
    chain, (tenant, _, own) = pool.chains[name], name.partition("/")
    current, target, release = chain["current"], chain["target"], newest_release(chain)
    hosts = _hosts(pool, name, chain)
    wanted = (release["policy"]["replicas"] or len(hosts)) if release else 0
    is_whole = 0 < wanted <= sum(it["state"] == "ready" for it in hosts.values())
    settled = "failed" if not current else "live" if is_whole else "degraded"
    return {
        "tenant": tenant,
        "name": own,
        "state": "rolling" if target else settled,
        "revision": current and current["revision"],
        "digest": current and current["digest"],
        "target": target and target["revision"],
        "wanted": wanted,
        "hosts": hosts,
    }


def summaries(pool: PoolView, tenant: str | None) -> list[Row]:
    return [summary(pool, name) for name in sorted(of_tenant(pool, tenant))]


def detail(pool: PoolView, name: str) -> Row:
    chain, row = pool.chains[name], summary(pool, name)

    def past(it: Any) -> Row:
        words = {row["revision"]: "current", row["target"]: "rolling"}
        outcome = "failed" if it.get("error") else words.get(it["revision"], "replaced")
        return {key: it.get(key) for key in ("revision", "digest", "time", "by", "error")} | {
            "outcome": outcome
        }

    release = newest_release(chain)
    row["policy"] = release and release["policy"]
    row["history"] = [past(it) for it in (*chain["history"], chain["target"]) if it]
    return row | {"tag": f"{zlib.crc32(json.dumps(row, sort_keys=True).encode()):08x}"}


def hosts(pool: PoolView, tenant: str | None) -> list[Row]:
    """A tenant learns nothing of the others' load."""
    own = (
        pool if tenant is None else PoolView(of_tenant(pool, tenant), pool.members, pool.hosts, {})
    )
    return [
        {
            "name": host,
            "state": "lost" if host not in pool.hosts else "draining" if it["draining"] else "live",
            "chains": own.load[0][host],
            "free_memory": pool.free_memory(host)
            if tenant is None and host in pool.hosts
            else None,
            **{
                key: value
                for key, value in it.items()
                if key in ("labels", "arch", "isolations", "url")
            },
        }
        for host, it in sorted(pool.members.items())
    ]


def of_tenant(pool: PoolView, tenant: str | None) -> dict[str, Chain]:
    """All chains, for the operator."""
    start = "" if tenant is None else f"{tenant}/"
    return {name: it for name, it in pool.chains.items() if name.startswith(start)}
