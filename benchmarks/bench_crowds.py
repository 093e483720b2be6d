"""Very many clients: keeping them, taking new ones, and a flood of them."""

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
    """100,000 counters, and under process then a million: their memory, the host's own included,
    and waking one beside starting one. Every client asks again, and must be told 2.
    """
    chain, sample = rig.counter(idle_timeout="1h", max_clients=1_010_000), rig.count(2000)
    build_bundle(chain)
    for name, server in rig.hosts(chain).items():
        sizes, rate = ((100_000, 1_000_000), 20_000) if name == "process" else ((100_000,), 5000)
        before, first = rig.used_memory(), 0
        with server():
            for total in (rig.count(size, size // 10_000) for size in sizes):
                subject = f"{name}, {total:,} clients"
                arrived = rig.one_request_each(total - first - 1, rate, first)
                used = results.add(
                    Measurement("memory", "B", [rig.used_memory() - before], subject)
                )
                woken = rig.one_request_each(sample, 1000, first, expected_count=2).latency(
                    "waking", subject=subject
                )
                new = rig.one_request_each(sample, 1000, total).latency("starting", subject=subject)
                rest = rig.one_request_each(
                    total - first - sample - 2, rate, first + sample + 1, expected_count=2
                )
                assert rest.answered, rest.problem
                lost = arrived.lost + rest.lost
                ratio = results.add(woken).value / results.add(new).value
                results.target(f"{subject}: waking / starting", ratio, at_most=2)
                results.target(f"{subject}: lost or told otherwise", lost, at_most=0)
                if not first:
                    results.target(f"{subject}: GiB", used.value / 2**30, at_most=2)
                first = total + sample + 1


def bench_churn(rig: Rig, results: Results) -> None:
    """The most new clients a second, kept up for a second, of whom 99% are answered within 20 ms.
    The peer's process ends with its reply. Our instances either end too, or are all kept.
    """

    def measure(_: object) -> Iterator[Measurement]:
        low, high, most = 1000.0, 256_000.0, 0.0
        for _ in range(rig.count(7)):
            rate = math.sqrt(low * high)
            outcome = rig.one_request_each(int(rate * rig.seconds(1)), rate)
            assert outcome.answered, outcome.problem
            if outcome.percentile(99) < 20_000:
                low = most = rate
            else:
                high = rate
        yield Measurement("new clients", "/s", [most])

    chains = {
        "leaving": rig.counter(name="leaving", idle_timeout="1ms"),
        "staying": rig.counter(name="staying", max_clients=2_000_000),
    }
    fork = rivals.counter(rig, rivals.FORK)
    each: dict[str, Server] = {"fork": lambda: rig.peer_servers([fork, 0])}
    for name, (fate, chain) in itertools.product(rig.isolations, chains.items()):
        each[f"{name}, {fate}"] = functools.partial(rig.host, chain, name)
    results.in_turns(each, measure, rig.rounds())
    for name in (it for it in each if it.startswith("process")):
        results.target(f"{name} / fork", results.ratio(name, "fork", "new clients"), at_least=5)


def bench_flood(rig: Rig, results: Results) -> None:
    """200 established clients ask 2,000 times a second, while 100,000 new sources a second do.
    Linux has a process for each of the former, and forks for the latter.
    """
    tenant = dataclasses.replace(LIGHT, clients=200, work=0, deadline=1)

    def measure(_: object) -> Iterator[Measurement]:
        sources = tenant.stream(rig, 100_000, clients=0, first=str(CLIENT_NETWORK[100_000]))
        own, others = send(rig, rig.seconds(3), tenant.stream(rig, 2000), sources)
        yield own.latency("established clients")
        yield Measurement("their requests lost", "%", [100 - tenant.percent_met(own)])
        yield others.rate("new sources answered")

    results.in_turns(servers(rig, [tenant]), measure, rig.rounds())
    for name in rig.isolations:
        results.target(f"{name}: % lost", results.get(name, "their requests lost").value, at_most=1)
