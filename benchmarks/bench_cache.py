"""The `memcached` stage beside the real one, over UDP: 135-byte values, 95% gets."""

from collections.abc import Iterator
from pathlib import Path

from rig import SERVICE, Rig, Server

from edgectl._internal.bench.generator import Outcome
from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement


def _memcached_servers(rig: Rig, count: int) -> Server:
    """`count` memcached processes, on UDP ports from 7000 up."""
    # memcached's background threads are off, since on one core they would only compete for it.
    command = f"memcached -u root -t 1 -m 64 -p 0 -l {SERVICE}"
    command += " -o no_lru_maintainer,no_lru_crawler,no_slab_reassign,no_slab_automove"
    return lambda: rig.peer_servers(
        *([*command.split(), "-U", str(7000 + n)] for n in range(count))
    )


def chains(rig: Rig, count: int) -> list[Path]:
    """`count` tenants' chains of the `memcached` stage, on UDP ports from 7000 up."""
    return [
        rig.chain(
            "udp",
            "memcached",
            name=f"cache{n}",
            tenant=f"tenant{n}",
            listen=f"udp/{7000 + n}",
            instance="shared",
            memory="64MiB",
        )
        for n in range(count)
    ]


def load(rig: Rig, caches: int, *more: object) -> Outcome:
    return rig.load("cache-load", f"{SERVICE}:7000", caches, rig.seconds(3), *more)


def bench_memcached(rig: Rig, results: Results) -> None:
    """One cache, with 128 requests in flight: 135-byte values over UDP, 95% gets, all checked."""
    servers = {"memcached": _memcached_servers(rig, 1)} | rig.in_both_modes(chains(rig, 1))
    results.in_turns(servers, lambda _: [load(rig, 1).rate("requests")], rig.rounds())
    for name in rig.subjects_with_targets:
        ratio = results.ratio(name, "memcached", "requests")
        results.target(f"{name} / memcached", ratio, at_least=1.5)


def bench_tenants(rig: Rig, results: Results) -> None:
    """The latency of 500 tenants' caches, at 50% and at 90% of the highest rate that 500 memcached
    processes answer.
    """
    count = rig.count(500, 2)
    fractions = {"at half": 0.5, "at 90%": 0.9}
    memcached = _memcached_servers(rig, count)
    with memcached():
        peak_rate = results.add(load(rig, count).rate("the most", subject="memcached")).value

    def measure(_: object) -> Iterator[Measurement]:
        for level, fraction in fractions.items():
            yield load(rig, count, "--rate", fraction * peak_rate).latency(level)

    servers = {"memcached": memcached} | rig.in_both_modes(chains(rig, count))
    results.in_turns(servers, measure, rig.rounds())
    for name in rig.subjects_with_targets:
        for level in fractions:
            ours = results.get(name, level).percentile(99)
            theirs = results.get("memcached", level).percentile(99)
            results.target(f"{name} / memcached: p99 {level}", ours / theirs, at_most=0.2)
