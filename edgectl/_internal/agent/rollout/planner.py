"""Decides which host serves which revision. It is plain logic: one step for one chain at a time."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import (
    Chain,
    HistoryEntry,
    Member,
    Presence,
    Release,
    Report,
    newest_release,
    placed_release,
)
from edgectl._internal.config import units

BUNDLES_KEPT, FAILURES_KEPT = 10, 5
_MODES = {
    "sockets": "it has no interface, which the chain's packet stages need",
    "endpoint": "it has an interface, so a chain needs `address`; and no uplink for a middlebox",
    "middlebox": "it has an interface, so a chain needs `address`",
}


def _isolation(release: Release, member: Member) -> str:
    wanted = release["needs"]["isolation"]
    return member["auto"] if wanted == "auto" else wanted


def _size(release: Release, member: Member) -> int:
    return release["needs"]["memory"][_isolation(release, member)]


def why_unfit(release: Release, member: Member) -> str | None:
    """Why the host could never serve it."""
    needs, isolation = release["needs"], _isolation(release, member)
    platform = f"{member['arch']}-{'sandbox' if isolation in ('process', 'kvm') else isolation}"
    for key, value in release["policy"]["labels"].items():
        if member["labels"].get(key) != value:
            return f"it has no label {key}={value}"
    if isolation not in member["isolations"]:
        return f"isolation {isolation} does not work there"
    if platform not in needs["platforms"]:
        is_foreign = f"{member['arch']}-sandbox" not in needs["platforms"]
        fix = f"; build it with --arch {member['arch']}" if is_foreign else ""
        return f"the bundle has no image for {platform}{fix}"
    return None if member["mode"] in needs["modes"] else _MODES[member["mode"]]


@dataclass
class PoolView:
    """A view of a pool at one moment."""

    chains: Mapping[str, Chain]
    members: Mapping[str, Member]
    hosts: Mapping[str, Presence]
    reports: Mapping[str, Report]

    @classmethod
    def of(cls, store: Store) -> "PoolView":
        return cls(*(store.values[kind] for kind in ("chains", "members", "hosts", "reports")))

    @cached_property
    def load(self) -> tuple[Counter[str], Counter[str]]:
        """Each host's chains, and their warm pools' memory."""
        load = Counter[str](), Counter[str]()
        for name, chain in self.chains.items():
            self._count(load, name, chain, chain["seats"])
        return load

    def _count(
        self, load: tuple[Counter[str], Counter[str]], name: str, chain: Chain, hosts: Iterable[str]
    ) -> None:
        for host in hosts:
            if (release := placed_release(chain, host)) and host in self.members:
                load[0][host] += 1
                report = self.reports.get(f"{name}/{host}")
                load[1][host] += report["memory"] if report else _size(release, self.members[host])

    def free_memory(self, host: str) -> int:
        used = max(self.hosts[host]["memory_used"], self.load[1][host])
        return max(self.members[host]["memory"] - used, 0)

    def report(self, name: str, host: str, release: Release | None) -> Report | None:
        report = self.reports.get(f"{name}/{host}")
        return report if report and release and report["release"] == release["id"] else None

    def obstacle(self, chain: Chain, release: Release, host: str) -> str | None:
        """Why the host cannot be given it now."""
        if problem := why_unfit(release, member := self.members[host]):
            return problem
        if host not in self.hosts:
            return "it is lost"
        if host not in chain["seats"] and (size := _size(release, member)) > self.free_memory(host):
            free = units.show_size(self.free_memory(host))
            return f"it has {free} free, and the warm pool takes {units.show_size(size)}"
        return None

    def choose(self, name: str, chain: Chain, release: Release) -> list[str]:
        """The hosts that should serve it. Those that do already keep it if they can."""

        def rank(host: str) -> tuple[object, ...]:
            report = self.report(name, host, placed_release(chain, host))
            is_new = host not in chain["seats"]
            return (
                bool(report and report["error"]),
                self.members[host]["draining"],
                is_new,
                report is None,
                self.load[0][host] if is_new else 0,
                zlib.crc32(f"{name}/{host}".encode()),
            )

        able = [host for host in self.members if not self.obstacle(chain, release, host)]
        replicas = release["policy"]["replicas"]
        return sorted(sorted(able, key=rank)[:replicas] if 0 < replicas < len(able) else able)

    def with_outcome(self, chain: Chain, release: Release, error: str | None) -> Chain:
        """The chain once this release's rollout has ended."""
        revision, digest = release["revision"], release["digest"]
        past = HistoryEntry(
            revision=revision,
            digest=digest,
            needs=release["needs"],
            time=release["time"],
            by=release["by"],
            error=error,
        )
        good = [
            it for it in chain["history"] if not it["error"] and (error or it["digest"] != digest)
        ]
        bad = [it for it in chain["history"] if it["error"]]
        (bad if error else good).append(past)
        history = sorted(good[-BUNDLES_KEPT:] + bad[-FAILURES_KEPT:], key=lambda it: it["revision"])
        current = chain["current"] if error else release
        placements = {
            host: current["revision"]
            for host in chain["seats"].keys() & self.members.keys()
            if current and not why_unfit(current, self.members[host])
        }
        return {"current": current, "target": None, "seats": placements, "history": history}

    def step(self, name: str) -> Chain:
        """What the chain should be next, which is the same if there is nothing to do yet."""
        chain = self.chains[name]
        current, target, release = chain["current"], chain["target"], newest_release(chain)
        if release is None:
            return chain
        reports = {host: self.report(name, host, release) for host in chain["seats"]}
        chosen = self.choose(name, chain, release)
        if target:
            for host, report in sorted(reports.items()):
                if report and report["error"]:
                    return self.with_outcome(chain, target, f"on {host}: {report['error']}")
            if not chosen:
                return self.with_outcome(chain, target, "as no host is left that fits")

        revision, policy = release["revision"], release["policy"]
        placements = {host: it for host, it in chain["seats"].items() if host in self.members}
        waiting = [host for host in chosen if placements.get(host) != revision]
        if target and current:
            busy = sum(placements.get(host) == revision and not reports[host] for host in chosen)
            waiting = waiting[: max((policy["batch"] or math.ceil(len(chosen) / 4)) - busy, 0)]
        placements |= dict.fromkeys(waiting, revision)
        chain = {**chain, "seats": placements}
        if "load" in self.__dict__:  # for the next chain's step
            self._count(self.load, name, chain, placements.keys() - reports.keys())
        serving = [host for host in chosen if (report := reports.get(host)) and not report["error"]]
        if not chosen or len(serving) < len(chosen):
            return chain

        # Only now do others give it up. A lost host that would be given it again keeps its seat.
        def stays(host: str) -> bool:
            is_expected = not policy["replicas"] and not why_unfit(release, self.members[host])
            return host in chosen or is_expected

        chain = {**chain, "seats": {host: it for host, it in placements.items() if stays(host)}}
        return self.with_outcome(chain, target, None) if target else chain
