"""The `memcached` stage beside the real one, over UDP: 135-byte values, 95% gets."""

from collections.abc import Iterator
from pathlib import Path

from rig import SERVICE, Rig, Server

from edgectl._internal.bench.generator import Outcome
from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement


def _memcached_servers(rig: Rig, count: int) -> Server:
    # Without its background threads, which would only get in each other's way on one core.
    command = f"memcached -u root -t 1 -m 64 -p 0 -l {SERVICE}"
    command += " -o no_lru_maintainer,no_lru_crawler,no_slab_reassign,no_slab_automove"
    return lambda: rig.peer_servers(
        *([*command.split(), "-U", str(7000 + n)] for n in range(count))
    )


def chains(rig: Rig, count: int) -> list[Path]:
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
    """500 tenants' caches, at a steady part of the highest rate that 500 memcached answer."""
    count, parts = rig.count(500, 2), {"at half": 0.5, "at 90%": 0.9}
    real = _memcached_servers(rig, count)
    with real():
        most = results.add(load(rig, count).rate("the most", subject="memcached")).value

    def measure(_: object) -> Iterator[Measurement]:
        for name, part in parts.items():
            yield load(rig, count, "--rate", part * most).latency(name)

    results.in_turns(
        {"memcached": real} | rig.in_both_modes(chains(rig, count)), measure, rig.rounds()
    )
    for name in rig.subjects_with_targets:
        for part in parts:
            ours, theirs = (results.get(it, part).percentile(99) for it in (name, "memcached"))
            results.target(f"{name} / memcached: p99 {part}", ours / theirs, at_most=0.2)
