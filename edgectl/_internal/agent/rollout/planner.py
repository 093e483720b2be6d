"""Decides which host serves which revision of a chain. It does no I/O; leader.py commits its steps.

A placement assigns one revision of a chain to one host, and is stored in the chain's `seats`. A
step compares the placements with the hosts' reports, and moves a rollout on by at most one batch.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from edgectl._internal.agent.store.acme_records import CERTIFICATES, Certificate
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import (
    Chain,
    DrainReport,
    HistoryEntry,
    KeySpace,
    Member,
    PartitionTable,
    Presence,
    Release,
    Report,
    drain_target,
    newest_release,
    placed_release,
)
from edgectl._internal.config import isolations, units

# How many entries a chain's history keeps.
BUNDLES_KEPT = 10  # of rollouts that succeeded, each with a different bundle
FAILURES_KEPT = 5
# Why a host in each mode cannot run a chain that lacks that mode.
_MODE_MISMATCHES = {
    "sockets": "it has no interface, which the chain's packet stages need",
    "endpoint": "it has an interface, so a chain needs `address`; and no uplink for a middlebox",
    "middlebox": "it has an interface, so a chain needs `address`",
}


def _isolation(release: Release, member: Member) -> str:
    wanted = release["needs"]["isolation"]
    return member["auto"] if wanted == "auto" else wanted


def _warm_pool_size(release: Release, member: Member) -> int:
    return release["needs"]["memory"][_isolation(release, member)]


def why_unfit(release: Release, member: Member) -> str | None:
    """Why the host can never serve the release, whatever its load; or None if it fits."""
    needs = release["needs"]
    isolation = _isolation(release, member)
    platform = f"{member['arch']}-{isolations.platform_of(isolation)}"
    if (url := release.get("object_store")) and url != member.get("object_store"):
        return f"its `pool.storage` is not {url}, which has the chain's data"
    for key, value in release["policy"]["labels"].items():
        if member["labels"].get(key) != value:
            return f"it has no label {key}={value}"
    if isolation not in member["isolations"]:
        return f"isolation {isolation} does not work there"
    if platform not in needs["platforms"]:
        lacks_arch = f"{member['arch']}-{isolations.SANDBOX_PLATFORM}" not in needs["platforms"]
        fix = f"; build it with --arch {member['arch']}" if lacks_arch else ""
        return f"the bundle has no image for {platform}{fix}"
    if member["mode"] not in needs["modes"]:
        return _MODE_MISMATCHES[member["mode"]]
    return None


def _history_with(chain: Chain, release: Release, error: str | None) -> list[HistoryEntry]:
    """The chain's history with the outcome of this release's rollout, cut to its limits."""
    new = HistoryEntry(
        revision=release["revision"],
        digest=release["digest"],
        needs=release["needs"],
        time=release["time"],
        by=release["by"],
        error=error,
    )
    succeeded = [entry for entry in chain["history"] if not entry["error"]]
    failed = [entry for entry in chain["history"] if entry["error"]]
    if error:
        failed.append(new)
    else:  # a bundle is listed once, under its latest revision
        succeeded = [entry for entry in succeeded if entry["digest"] != new["digest"]]
        succeeded.append(new)
    kept = succeeded[-BUNDLES_KEPT:] + failed[-FAILURES_KEPT:]
    return sorted(kept, key=lambda entry: entry["revision"])


class Load(NamedTuple):
    """What the placements add up to, by host."""

    chains: Counter[str]
    memory: Counter[str]  # the bytes of their warm pools


@dataclass
class PoolView:
    """The records of a host pool that placement depends on, by name. Make one for each use."""

    chains: Mapping[str, Chain]
    members: Mapping[str, Member]
    hosts: Mapping[str, Presence]  # the members that are live
    reports: Mapping[str, Report]
    # The rest is only for the views.
    certificates: Mapping[str, Certificate] = field(default_factory=dict)
    key_spaces: Mapping[str, KeySpace] = field(default_factory=dict)
    partitions: Mapping[str, PartitionTable] = field(default_factory=dict)
    drains: Mapping[str, DrainReport] = field(default_factory=dict)
    _load: Load | None = field(default=None, init=False)

    @classmethod
    def of(cls, store: Store) -> "PoolView":
        kinds = ("chains", "members", "hosts", "reports")
        for_views = (CERTIFICATES, "keyspaces", "partitions", "drains")
        return cls(*(store.values[kind] for kind in (*kinds, *for_views)))

    @property
    def load(self) -> Load:
        """Each host's load. It takes a pass over all chains, so it is counted at its first use."""
        if self._load is None:
            self._load = Load(chains=Counter(), memory=Counter())
            for name, chain in self.chains.items():
                self._add_load(self._load, name, chain, chain["seats"])
        return self._load

    def _add_load(self, load: Load, name: str, chain: Chain, hosts: Iterable[str]) -> None:
        for host in hosts:
            if (release := placed_release(chain, host)) and host in self.members:
                load.chains[host] += 1
                if report := self.reports.get(f"{name}/{host}"):
                    load.memory[host] += report["memory"]
                else:
                    load.memory[host] += _warm_pool_size(release, self.members[host])

    def free_memory(self, host: str) -> int:
        used = max(self.hosts[host]["memory_used"], self.load.memory[host])
        return max(self.members[host]["memory"] - used, 0)

    def report(self, name: str, host: str, release: Release | None) -> Report | None:
        """The host's report on the chain `name`, if that report is about this release."""
        report = self.reports.get(f"{name}/{host}")
        return report if report and release and report["release"] == release["id"] else None

    def obstacle(self, chain: Chain, release: Release, host: str) -> str | None:
        """Why the release cannot be placed on the host at present; or None if it can."""
        member = self.members[host]
        if reason := why_unfit(release, member):
            return reason
        if host not in self.hosts:
            return "it is lost"
        if host not in chain["seats"]:
            size = _warm_pool_size(release, member)
            if size > self.free_memory(host):
                free = units.show_size(self.free_memory(host))
                return f"it has {free} free, and the warm pool takes {units.show_size(size)}"
        return None

    def choose(self, name: str, chain: Chain, release: Release) -> list[str]:
        """The hosts that should serve the release, sorted. Existing placements are preferred."""
        needs = release["needs"]
        invited = {drain_target(self.members[it]) for it in chain["seats"] if it in self.members}

        def rank(host: str) -> tuple[object, ...]:
            """A sort key: the best host is the lowest, and False is lower than True."""
            report = self.report(name, host, placed_release(chain, host))
            has_failed = bool(report and report["error"])
            lacks_store = "storage" in needs and "object_store" not in self.members[host]
            # The keys of a host that is stopping need another host before it has gone.
            is_leaving = "per_key" in needs and self.hosts[host].get("is_leaving", False)
            is_draining = self.members[host]["draining"] or is_leaving
            is_new = host not in chain["seats"]
            is_starting = report is None
            chain_count = self.load.chains[host] if is_new else 0
            tie_breaker = zlib.crc32(f"{name}/{host}".encode())  # differs by chain, to spread them
            drawbacks = lacks_store, has_failed, is_draining, is_new, is_starting
            return *drawbacks, host not in invited, chain_count, tie_breaker

        hosts = [host for host in self.members if not self.obstacle(chain, release, host)]
        replicas = release["policy"]["replicas"]
        if 0 < replicas < len(hosts):
            hosts = sorted(hosts, key=rank)[:replicas]
        return sorted(hosts)

    def with_outcome(self, chain: Chain, release: Release, error: str | None) -> Chain:
        """The chain once this release's rollout has succeeded, or has failed with `error`.

        After a failure, every placement goes back to the current release.
        """
        current = chain["current"] if error else release
        placements = {
            host: current["revision"]
            for host in chain["seats"].keys() & self.members.keys()
            if current and not why_unfit(current, self.members[host])
        }
        history = _history_with(chain, release, error)
        return {"current": current, "target": None, "seats": placements, "history": history}

    def step(self, name: str) -> Chain:
        """The chain's next record, which equals the present one if there is nothing to do yet."""
        chain = self.chains[name]
        target = chain["target"]
        release = newest_release(chain)
        if release is None:
            return chain
        reports = {host: self.report(name, host, release) for host in chain["seats"]}
        chosen = self.choose(name, chain, release)

        # A rollout fails as soon as it fails on any host.
        if target:
            for host, report in sorted(reports.items()):
                if report and report["error"]:
                    return self.with_outcome(chain, target, f"on {host}: {report['error']}")
            if not chosen:
                return self.with_outcome(chain, target, "as no host is left that fits")

        # Place the release on the chosen hosts. An update goes a batch at a time.
        revision = release["revision"]
        policy = release["policy"]
        placements = {host: each for host, each in chain["seats"].items() if host in self.members}
        to_place = [host for host in chosen if placements.get(host) != revision]
        if target and chain["current"]:
            batch = policy["batch"] or math.ceil(len(chosen) / 4)
            starting = [
                host for host in chosen if placements.get(host) == revision and not reports[host]
            ]
            to_place = to_place[: max(batch - len(starting), 0)]
        placements |= dict.fromkeys(to_place, revision)
        chain = {**chain, "seats": placements}
        if self._load is not None:  # the next chain's step must see the hosts that were added
            self._add_load(self._load, name, chain, placements.keys() - reports.keys())
        serving = [host for host in chosen if (report := reports.get(host)) and not report["error"]]
        if not chosen or len(serving) < len(chosen):
            return chain

        # All chosen hosts serve the release, so the other hosts can give the chain up. If the chain
        # is for every host that fits, a lost host keeps its placement, for when it comes back.
        def stays(host: str) -> bool:
            is_expected = not policy["replicas"] and not why_unfit(release, self.members[host])
            return host in chosen or is_expected

        chain = {**chain, "seats": {host: each for host, each in placements.items() if stays(host)}}
        return self.with_outcome(chain, target, None) if target else chain
