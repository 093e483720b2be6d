"""Works out which hosts can be given partitions of a chain. It does no I/O."""

import zlib
from typing import NamedTuple

from edgectl._internal.agent.partitions.table import Holder
from edgectl._internal.agent.rollout.planner import PoolView, why_unfit
from edgectl._internal.agent.store.records import Chain, Release, newest_release, placed_release


class Server(NamedTuple):
    """A live host that serves a chain."""

    holder: Holder
    release: Release
    is_draining: bool
    is_changing: bool  # it is between two releases, and `release` is the one that is to come


def per_key_release(chain: Chain | None) -> Release | None:
    """The chain's current release if that is per-key, or else its target if that is."""
    releases = (chain["current"], chain["target"]) if chain else ()
    return next((it for it in releases if it and "per_key" in it["needs"]), None)


def is_being_updated(chain: Chain) -> bool:
    """Whether a rollout may have the hosts on different revisions."""
    return bool(chain["current"] and chain["target"])


def servers(pool: PoolView, name: str) -> list[Server]:
    """The hosts that serve the chain and are not stopping.

    Their order differs by chain, so that ties do not always favour the same host.
    """
    if not (chain := pool.chains.get(name)):
        return []
    releases = {it["id"]: it for it in (chain["current"], chain["target"]) if it}
    found = []
    for host in sorted(chain["seats"], key=lambda host: zlib.crc32(f"{name}/{host}".encode())):
        presence, member = pool.hosts.get(host), pool.members.get(host)
        report = pool.reports.get(f"{name}/{host}")
        if not (presence and member and report) or report["error"]:
            continue
        is_changing = not report["release"] and is_being_updated(chain)
        release = placed_release(chain, host) if is_changing else releases.get(report["release"])
        is_linked = "peer" in presence and not presence.get("is_leaving")
        if is_linked and release and not why_unfit(release, member):
            holder = Holder(host, presence["term"])
            found.append(Server(holder, release, member["draining"], is_changing))
    return found


def key_servers(pool: PoolView, name: str) -> list[Server]:
    """Those of `servers` whose release is per-key."""
    return [server for server in servers(pool, name) if "per_key" in server.release["needs"]]


def heirs(pool: PoolView, name: str) -> list[Holder]:
    """The hosts for partitions that have no owner. Any server is better than none."""

    def drawback(server: Server) -> tuple[bool, bool]:
        return server.is_draining, server.is_changing

    found = key_servers(pool, name)
    least = min(map(drawback, found), default=None)
    return [server.holder for server in found if drawback(server) == least]


def awaited(pool: PoolView, name: str) -> list[str]:
    """The hosts that will soon serve the chain's newest release, or will have failed to."""
    chain = pool.chains.get(name)
    if not chain or not (release := newest_release(chain)):
        return []

    def stays(host: str) -> bool:
        return not pool.members[host]["draining"] and not pool.hosts[host].get("is_leaving")

    chosen = pool.choose(name, chain, release)
    return [host for host in chosen if stays(host) and not pool.report(name, host, release)]


def obstacles_to_drain(pool: PoolView, source: str, target: str) -> dict[str, str]:
    """By chain, why `target` cannot take the place of `source`.

    A chain that no other host could serve is not held against the target, unless all are so.
    """
    obstacles = {}
    unique = {}
    takes_any = False
    others = pool.hosts.keys() & pool.members.keys() - {source}
    for name, chain in pool.chains.items():
        if source not in chain["seats"] or not (release := newest_release(chain)):
            continue
        report = pool.report(name, target, release)
        failure = report and report["error"] and f"it has failed there: {report['error']}"
        if not (why := pool.obstacle(chain, release, target) or failure):
            takes_any = True
        elif any(not why_unfit(release, pool.members[host]) for host in others):
            obstacles[name] = why
        else:
            unique[name] = why
    return obstacles if takes_any else obstacles | unique
