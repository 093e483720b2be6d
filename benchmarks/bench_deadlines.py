"""The share of deadlines met under load, beside a Linux process for each client.

edgectl runs stages/work.c and Linux runs peers/work_server.c. Both spin for as many steps as a
request asks for.
"""

import functools
import json
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rig import CLIENT_NETWORK, HERE, NATIVE, SERVICE, Rig, Server, add_published, output

from edgectl._internal.bench.generator import Outcome
from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement

ENDLESS = 2**32 - 1  # as a number of steps, asks for an endless loop


@dataclass(frozen=True)
class Tenant:
    """One tenant's workload: its port, its clients, and what each request asks for."""

    name: str
    port: int
    clients: int
    work: float  # processor time for each request, in seconds
    deadline: float  # in seconds

    @property
    def first_address(self) -> str:
        """The first client's address. Each tenant has a block of 1,000 addresses."""
        return str(CLIENT_NETWORK[1 + 1000 * (self.port - 7000)])

    def chain(self, rig: Rig, **keys: object) -> Path:
        stage = {"source": str(HERE / "stages/work.c")}
        keys |= {"tenant": self.name, "deadline": f"{self.deadline}s", "cpu_limit": "60s"}
        return rig.chain("udp", stage, name=self.name, listen=f"udp/{self.port}", **keys)

    def stream(self, rig: Rig, rate: float, **changes: object) -> dict[str, object]:
        """Describes `rate` requests a second, as a `Stream` of src/work_load.rs."""
        steps = int(self.work * steps_per_second(rig))
        return {**vars(self), "first": self.first_address, "rate": rate, "steps": steps} | changes

    def percent_met(self, outcome: Outcome) -> float:
        """The percentage of requests, lost ones included, that were answered by the deadline."""
        counts = (count for ns, count in outcome.histogram.items() if ns <= self.deadline * 1e9)
        return 100 * sum(counts) / max(outcome.answered + outcome.lost, 1)


LIGHT = Tenant("light", port=7000, clients=50, work=40e-6, deadline=0.01)
HEAVY = Tenant("heavy", port=7001, clients=10, work=5e-3, deadline=0.5)
LOOPS = [Tenant(f"loop{n}", port=7002 + n, clients=1, work=0, deadline=0.01) for n in range(4)]


@functools.cache
def _work_server(rig: Rig) -> Path:
    return rig.compile("work_server")


@functools.cache
def steps_per_second(rig: Rig) -> float:
    """Measures how many steps of work the server's core does in a second."""
    return statistics.median(
        float(output(*rig.server_prefix, _work_server(rig))) for _ in range(rig.rounds(5))
    )


def send(rig: Rig, seconds: float, *streams: dict[str, object]) -> list[Outcome]:
    """Sends all the streams at once, and returns an outcome for each."""
    reports = rig.run_generator("work-load", f"{SERVICE}:0", seconds, json.dumps(streams))
    return [Outcome.of(report) for report in reports]


def servers(rig: Rig, tenants: list[Tenant], *options: str) -> dict[str, Server]:
    """Linux, and edgectl under each isolation. Starting a server includes a warm-up, in which the
    tenants' clients get their instances.
    """

    @contextmanager
    def warmed(name: str) -> Iterator[object]:
        server: AbstractContextManager[object]
        if name == "Linux":
            server = rig.peer_servers(
                *([_work_server(rig), it.port, it.first_address, it.clients] for it in tenants)
            )
        else:
            server = rig.host([tenant.chain(rig) for tenant in tenants], name, "packets", *options)
        with server as host:
            streams = (it.stream(rig, 40 * it.clients, steps=0, deadline=0.05) for it in tenants)
            assert send(rig, rig.seconds(0.5), *streams)[0].answered
            yield host

    return {name: functools.partial(warmed, name) for name in ("Linux", *rig.isolations)}


def _servers_with_weighted(rig: Rig, tenants: list[Tenant]) -> dict[str, Server]:
    """`servers`, and one more edgectl host whose tenants have shares in the ratio of their clients.

    Linux shares the core in that ratio, since each client has a process.
    """
    share = LIGHT.clients // HEAVY.clients
    isolation = rig.isolations[0]
    quotas = rig.folder / "quotas.yaml"
    quotas.write_text(f"tenants: {{light: {{cpu_share: {share}}}}}")
    weighted = servers(rig, tenants, "--quotas", str(quotas))[isolation]
    return servers(rig, tenants) | {f"{isolation}, {share}:1": weighted}


def _mix(rig: Rig, percent: int, axis: str = "") -> Iterator[Measurement]:
    """Offers work for `percent` of the core, and yields each tenant's deadlines met.

    With an `axis`, the measurements are points of a curve, at `percent`.
    """
    parts = {LIGHT: 0.8, HEAVY: 0.2}
    streams = (
        tenant.stream(rig, percent / 100 * part / tenant.work) for tenant, part in parts.items()
    )
    for tenant, outcome in zip(parts, send(rig, rig.seconds(3), *streams), strict=True):
        name = f"{tenant.name} deadlines met"
        yield Measurement(
            name, "%", [tenant.percent_met(outcome)], axis=axis, at=percent if axis else 0
        )


def bench_mixed(rig: Rig, results: Results) -> None:
    """One tenant's 50 clients have requests of 40 µs, due in 10 ms, which are four fifths of the
    work. Another's 10 have requests of 5 ms, due in 500 ms. Load counts that work alone. Linux has
    a process for each client. Tenants have equal shares, or 5:1, as Linux gives those processes.
    """
    # 80 and 90 are at the ends so that a shrunken run keeps them, for the figures below.
    loads = rig.points(80, 50, 60, 70, 100, 90)
    met = "light deadlines met"
    contenders = _servers_with_weighted(rig, [LIGHT, HEAVY])

    def measure(_: object) -> Iterator[Measurement]:
        for load in sorted(loads):  # rising, so that no backlog is carried over to a lighter one
            yield from _mix(rig, load, "the stages' own work, % of the core")

    results.in_turns(contenders, measure, rig.rounds())
    for name in contenders:
        results.add(Measurement(f"{met} at 90% load", "%", results.get(name, met, 90).rounds, name))
    add_published(results, "Edge-RT", f"{met} at 90% load", "%", 95)
    for name in (it for it in contenders if it.startswith("process")):
        least = min(
            results.get(name, met, load).value - results.get("Linux", met, load).value
            for load in loads
        )
        results.target(f"{name}: % met at 80% load", results.get(name, met, 80).value, at_least=95)
        results.target(f"{name}: points above Linux, at worst", least, at_least=0)


def bench_loops(rig: Rig, results: Results) -> None:
    """The light and heavy tenants at 70% load, while four others each run an endless loop."""

    def measure(_: object) -> Iterator[Measurement]:
        # At this rate a stream sends just one request, at its start.
        started = send(rig, 0.05, *(it.stream(rig, 1e-3, steps=ENDLESS) for it in LOOPS))
        assert not any(it.answered for it in started), "a loop ended"
        yield from _mix(rig, 70)
        after = send(rig, 0.05, *(it.stream(rig, 1e-3, deadline=0.2) for it in LOOPS))
        assert not any(it.answered for it in after), "a loop did not last"

    contenders = _servers_with_weighted(rig, [LIGHT, HEAVY, *LOOPS])
    results.in_turns(contenders, measure, rig.rounds())
    for name in (it for it in contenders if it.startswith("process")):
        results.target(
            f"{name}: % met", results.get(name, "light deadlines met").value, at_least=99
        )


def bench_decisions(rig: Rig, results: Results) -> None:
    """The scheduler's own time for a turn, with 10 and with 5,000 instances runnable."""
    commands = {f"{jobs:,}": [NATIVE, "decide", jobs, rig.count(2_000_000)] for jobs in (10, 5000)}
    rig.compare_programs(results, commands, Measurement("a turn", "ns", []))
    results.target("5,000 / 10", results.ratio("5,000", "10", "a turn"), at_most=1.2)
