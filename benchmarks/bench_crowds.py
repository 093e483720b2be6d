"""Very many clients: parking them, admitting new ones, and serving through a flood."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import rivals
from bench_deadlines import LIGHT, send, servers
from rig import CLIENT_NETWORK, Rig, Server, build_bundle

from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement


def bench_parked(rig: Rig, results: Results) -> None:
    """100,000 parked counters, and under process then a million: their memory, the host's own
    included, and the time to wake an instance beside the time to start one. Every client sends a
    second request, whose reply must be 2.
    """
    chain = rig.counter(idle_timeout="1h", max_clients=1_010_000)
    sample = rig.count(2000)
    build_bundle(chain)  # now, so that the build is not counted as memory in use
    for name, server in rig.hosts(chain).items():
        sizes = [100_000, 1_000_000] if name == "process" else [100_000]
        rate = 20_000 if name == "process" else 5000
        before = rig.used_memory()
        first = 0  # the index of the first client that this size adds
        with server():
            for size in sizes:
                total = rig.count(size, size // 10_000)
                subject = f"{name}, {total:,} clients"
                # Each call also sends from one untimed client, hence the offsets of 1 and 2.
                arrived = rig.one_request_each(total - first - 1, rate, first)
                used = results.add(
                    Measurement("memory", "B", [rig.used_memory() - before], subject)
                )
                woken = rig.one_request_each(sample, 1000, first, expected_count=2)
                started = rig.one_request_each(sample, 1000, total)
                rest = rig.one_request_each(
                    total - first - sample - 2, rate, first + sample + 1, expected_count=2
                )
                assert rest.answered, rest.problem
                lost = arrived.lost + rest.lost
                waking = results.add(woken.latency("waking", subject=subject))
                starting = results.add(started.latency("starting", subject=subject))
                ratio = waking.value / starting.value
                results.target(f"{subject}: waking / starting", ratio, at_most=2)
                results.target(f"{subject}: lost or told otherwise", lost, at_most=0)
                if first == 0:
                    results.target(f"{subject}: GiB", used.value / 2**30, at_most=2)
                first = total + sample + 1


def bench_churn(rig: Rig, results: Results) -> None:
    """The highest rate of new clients, kept up for a second, at which 99% are answered within 20
    ms. The forking server's process ends with its reply. edgectl's instances either end too
    (leaving), or are all kept (staying).
    """

    def measure(_: object) -> Iterator[Measurement]:
        # A binary search for the rate, on a logarithmic scale.
        low, high = 1000.0, 256_000.0
        best = 0.0
        for _ in range(rig.count(7)):
            rate = math.sqrt(low * high)
            outcome = rig.one_request_each(int(rate * rig.seconds(1)), rate)
            assert outcome.answered, outcome.problem
            if outcome.percentile(99) < 20_000:
                low = best = rate
            else:
                high = rate
        yield Measurement("new clients", "/s", [best])

    chains = {
        "leaving": rig.counter(name="leaving", idle_timeout="1ms"),
        "staying": rig.counter(name="staying", max_clients=2_000_000),
    }
    fork = rivals.counter(rig, rivals.FORK)
    contenders: dict[str, Server] = {"fork": lambda: rig.peer_servers([fork, 0])}
    for name, (behaviour, chain) in itertools.product(rig.isolations, chains.items()):
        contenders[f"{name}, {behaviour}"] = functools.partial(rig.host, chain, name)
    results.in_turns(contenders, measure, rig.rounds())
    for name in (it for it in contenders if it.startswith("process")):
        results.target(f"{name} / fork", results.ratio(name, "fork", "new clients"), at_least=5)


def bench_flood(rig: Rig, results: Results) -> None:
    """200 established clients send 2,000 requests a second in all, during a flood from 100,000 new
    sources a second. The Linux server has a process for each established client, and forks for each
    new source.
    """
    tenant = dataclasses.replace(LIGHT, clients=200, work=0, deadline=1)

    def measure(_: object) -> Iterator[Measurement]:
        flood = tenant.stream(rig, 100_000, clients=0, first=str(CLIENT_NETWORK[100_000]))
        established, flooding = send(rig, rig.seconds(3), tenant.stream(rig, 2000), flood)
        yield established.latency("established clients")
        yield Measurement("their requests lost", "%", [100 - tenant.percent_met(established)])
        yield flooding.rate("new sources answered")

    results.in_turns(servers(rig, [tenant]), measure, rig.rounds())
    for name in rig.isolations:
        results.target(f"{name}: % lost", results.get(name, "their requests lost").value, at_most=1)
