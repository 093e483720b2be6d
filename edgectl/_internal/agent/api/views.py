"""Turns the store's records of chains and hosts into the JSON that the API shows."""

import enum
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from edgectl._internal.agent.acme import status as acme_status
from edgectl._internal.agent.partitions import candidates, table
from edgectl._internal.agent.rollout.planner import PoolView, why_unfit
from edgectl._internal.agent.store.acme_records import ordering_host
from edgectl._internal.agent.store.records import (
    Chain,
    Release,
    drain_of,
    newest_release,
    placed_release,
)

Row = dict[str, Any]


class DeploymentState(enum.StrEnum):
    LIVE = "live"
    ROLLING = "rolling"
    DEGRADED = "degraded"
    FAILED = "failed"


def of_tenant(pool: PoolView, tenant: str | None) -> dict[str, Chain]:
    """A tenant's chains. The operator, whose `tenant` is None, gets all."""
    prefix = "" if tenant is None else f"{tenant}/"
    return {name: chain for name, chain in pool.chains.items() if name.startswith(prefix)}


def _placed_host(pool: PoolView, name: str, chain: Chain, host: str) -> Row:
    """The state of a chain on a host that has a placement for it."""
    report = pool.report(name, host, placed_release(chain, host))
    error = report["error"] if report else None
    if host not in pool.hosts:
        state = "lost"
    elif error:
        state = "failed"
    elif report:
        state = "ready"
    else:
        state = "starting"
    return {"revision": chain["seats"][host], "state": state, "error": error}


def _unplaced_host(pool: PoolView, chain: Chain, release: Release, host: str) -> Row:
    """Why a host that fits the release has no placement for it."""
    if host not in pool.hosts:
        return {"revision": None, "state": "lost", "error": None}
    error = pool.obstacle(chain, release, host)
    return {"revision": None, "state": "full" if error else "waiting", "error": error}


def _hosts_of_chain(pool: PoolView, name: str, chain: Chain) -> dict[str, Row]:
    """The hosts with a placement; and if those are too few, the other hosts that fit."""
    rows = {host: _placed_host(pool, name, chain, host) for host in chain["seats"]}
    release = newest_release(chain)
    if release and len(rows) < (release["policy"]["replicas"] or len(pool.members)):
        for host in pool.members.keys() - rows.keys():
            if not why_unfit(release, pool.members[host]):
                rows[host] = _unplaced_host(pool, chain, release, host)

    def is_retired(host: str) -> bool:
        """Whether the host was drained and then stopped, so that it is not missed."""
        return host not in pool.hosts and host in pool.members and pool.members[host]["draining"]

    return {host: row for host, row in rows.items() if not is_retired(host)}


def _certificate(pool: PoolView, tenant: str, release: Release | None) -> Row | None:
    """The state of the release's certificate, if it has `acme`."""
    if not release or not (request := release["needs"].get("acme")):
        return None
    host = ordering_host(pool.members, pool.hosts)
    directory = pool.members[host]["acme"] if host else None
    return acme_status.describe(pool.certificates, tenant, request["domains"], directory)


def _owners(pool: PoolView, name: str) -> list[str | None] | None:
    """The live owner of each partition, if the chain is per-key and in a host pool."""
    is_shared = any("term" in presence for presence in pool.hosts.values())
    if not candidates.per_key_release(pool.chains[name]) or not is_shared:
        return None
    entries = table.decode(pool.partitions.get(name), pool.key_spaces.get(name))
    return table.live_owners(entries, pool.hosts)


def _partitions(pool: PoolView, name: str) -> dict[str, int] | None:
    """How many partitions each host owns."""
    owners = _owners(pool, name)
    return None if owners is None else dict(Counter(sorted(filter(None, owners))))


def summary(pool: PoolView, name: str) -> Row:
    """The state of the chain TENANT/NAME, overall and on each host."""
    chain = pool.chains[name]
    tenant, _, short_name = name.partition("/")
    current = chain["current"]
    target = chain["target"]
    release = newest_release(chain)
    hosts = _hosts_of_chain(pool, name, chain)
    wanted = (release["policy"]["replicas"] or len(hosts)) if release else 0
    ready = sum(row["state"] == "ready" for row in hosts.values())
    if target:
        state = DeploymentState.ROLLING
    elif not current:
        state = DeploymentState.FAILED
    elif 0 < wanted <= ready:
        state = DeploymentState.LIVE
    else:
        state = DeploymentState.DEGRADED
    return {
        "tenant": tenant,
        "name": short_name,
        "state": state.value,
        "revision": current and current["revision"],
        "digest": current and current["digest"],
        "target": target and target["revision"],
        "wanted": wanted,
        "hosts": hosts,
        "partitions": _partitions(pool, name),
        "certificate": _certificate(pool, tenant, release),
    }


def summaries(pool: PoolView, tenant: str | None) -> list[Row]:
    return [summary(pool, name) for name in sorted(of_tenant(pool, tenant))]


def detail(pool: PoolView, name: str) -> Row:
    """A chain's summary, policy and history, and a `tag` that changes with any of them."""
    chain = pool.chains[name]
    row = summary(pool, name)
    outcomes = {row["revision"]: "current", row["target"]: "rolling"}

    def history_row(entry: Mapping[str, Any]) -> Row:
        shown = {key: entry.get(key) for key in ("revision", "digest", "time", "by", "error")}
        outcome = "failed" if shown["error"] else outcomes.get(entry["revision"], "replaced")
        return shown | {"outcome": outcome}

    release = newest_release(chain)
    row["policy"] = release and release["policy"]
    row["owners"] = _owners(pool, name)
    row["history"] = [history_row(entry) for entry in chain["history"]]
    if chain["target"]:
        row["history"].append(history_row(chain["target"]))
    checksum = zlib.crc32(json.dumps(row, sort_keys=True).encode())
    return row | {"tag": f"{checksum:08x}"}


def _drain(pool: PoolView, host: str) -> Row | None:
    """A host's drain, with what the host has reported of it so far."""
    if not (drain := drain_of(pool.members[host])):
        return None
    report = pool.drains.get(host)
    return {
        **drain,
        **(report if report and report["id"] == drain["id"] else {"is_settled": False}),
    }


def hosts(pool: PoolView, tenant: str | None) -> list[Row]:
    """The members of the host pool. A tenant learns nothing of other tenants' load."""
    visible = pool
    if tenant is not None:
        visible = PoolView(of_tenant(pool, tenant), pool.members, pool.hosts, reports={})
    partitions = Counter[str]()
    for name in visible.chains:
        partitions.update(_partitions(pool, name))
    rows = []
    for host, member in sorted(pool.members.items()):
        is_live = host in pool.hosts
        if not is_live:
            state = "lost"
        elif member["draining"]:
            state = "draining"
        else:
            state = "live"
        rows.append(
            {
                "name": host,
                "state": state,
                "chains": visible.load.chains[host],
                "partitions": partitions[host],
                "drain": _drain(pool, host) if tenant is None else None,
                "free_memory": pool.free_memory(host) if tenant is None and is_live else None,
                "labels": member["labels"],
                "arch": member["arch"],
                "isolations": member["isolations"],
                "url": member["url"],
            }
        )
    return rows
