"""Renders the daemon's status and the deployments in Prometheus's text format.

Labels are only tenants, chains and fixed words, which bounds the number of series.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from edgectl._internal.agent.host import Host
from edgectl._internal.config import units

Row = dict[str, Any]

# Each metric's help text, by the key of its value in the status.
_CHAIN_GAUGES = {
    "instances": "Clients that have an instance.",
    "parked": "Instances without a sandbox.",
    "warm": "Instances that are ready ahead.",
    "sandboxes": "Sandboxes in use or ready.",
}
_CHAIN_COUNTERS = {
    "started": "Instances started.",
    "exited": "Instances that ended by themselves.",
    "expired": "Instances that were idle for too long, or outlasted a drain.",
    "crashed": "Instances that crashed.",
    "evicted": "Instances ended for memory.",
    "woken": "Parked instances brought back.",
    "syn_cookies": "SYNs answered with a cookie.",
    "preemptions": "Turns that were cut short.",
    "overruns": "Instances put in the background.",
    "deadlines_met": "Messages finished in time.",
    "deadlines_missed": "Messages finished late.",
    "messages_in": "Messages from clients.",
    "messages_out": "Messages sent.",
}
_HOST_COUNTERS = {
    "log_lines_lost": "Lines of the daemon's log that standard error did not take.",
    "agent_log_lines_lost": "Lines of the agent's log that standard error did not take.",
    "api_connections_dropped": "API and health connections ended for want of room or time.",
}
# The histogram's upper bounds, 16 µs to 17 s. Each is also a bound of one of the daemon's buckets.
_BUCKETS_NS = [1 << power for power in range(14, 35, 2)]
_STATES = ("live", "rolling", "degraded", "failed")
_CHAIN_LABELS = ["tenant", "chain"]


def _labels(chain: Row) -> list[str]:
    return [chain["tenant"], chain["name"]]


def _of_chains(chains: list[Row]) -> Iterator[Metric]:
    def family(
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        help_text: str,
        key: str,
        unit: int = 1,
    ) -> Metric:
        metric = kind(f"edgectl_{name}", help_text, labels=_CHAIN_LABELS)
        for chain in chains:
            metric.add_metric(_labels(chain), chain[key] / unit)
        return metric

    gauge = GaugeMetricFamily
    counter = CounterMetricFamily
    for key, help_text in _CHAIN_GAUGES.items():
        yield family(gauge, key, help_text, key)
    for key, help_text in _CHAIN_COUNTERS.items():
        yield family(counter, key, help_text, key)
    yield family(gauge, "memory_bytes", "Memory of instances, spares and snapshots.", "memory")
    yield family(counter, "received_bytes", "Bytes from clients.", "bytes_in")
    yield family(counter, "sent_bytes", "Bytes sent.", "bytes_out")
    yield family(counter, "cpu_seconds", "Time in the chain's turns.", "cpu_ns", units.SECOND)
    help_text = "Time that the gateway spent on the chain's traffic."
    yield family(counter, "gateway_seconds", help_text, "gateway_ns", units.SECOND)


def _of_tenants(tenants: list[Row]) -> Iterator[Metric]:
    for name, help_text, key in (
        ("connections", "TCP connections, from clients and to backends.", "connections"),
        ("socket_memory_bytes", "The part of its memory that is its sockets'.", "socket_memory"),
    ):
        metric = GaugeMetricFamily(f"edgectl_tenant_{name}", help_text, labels=["tenant"])
        for tenant in tenants:
            metric.add_metric([tenant["name"]], tenant[key])
        yield metric


def _drops(chains: list[Row]) -> Metric:
    """Drops by reason. Counts of 0 are listed too, or `increase()` would miss the first drops."""
    metric = CounterMetricFamily(
        "edgectl_drops", "Messages that went no further.", labels=[*_CHAIN_LABELS, "reason"]
    )
    for chain in chains:
        for reason, count in chain["drops"].items():
            metric.add_metric([*_labels(chain), reason], count)
    return metric


def _latencies(chains: list[Row]) -> Metric:
    help_text = "From a message's arrival until it is finished."
    metric = HistogramMetricFamily("edgectl_latency_seconds", help_text, labels=_CHAIN_LABELS)
    for chain in chains:
        counts = chain["latency"]
        buckets = []
        for bound in _BUCKETS_NS:  # Prometheus's buckets are cumulative, and the daemon's are not
            count = sum(bucket["count"] for bucket in counts if bucket["under_ns"] <= bound)
            buckets.append((str(bound / units.SECOND), count))
        buckets.append(("+Inf", sum(bucket["count"] for bucket in counts)))
        metric.add_metric(_labels(chain), buckets, chain["latency_sum_ns"] / units.SECOND)
    return metric


def _of_deployments(deployments: list[Row]) -> Iterator[Metric]:
    states = GaugeMetricFamily(
        "edgectl_deployment_state",
        "1 for the state that a chain is in.",
        labels=[*_CHAIN_LABELS, "state"],
    )
    revisions = GaugeMetricFamily(
        "edgectl_deployment_revision",
        "The last revision that was rolled out whole.",
        labels=_CHAIN_LABELS,
    )
    for deployment in deployments:
        for state in _STATES:
            states.add_metric([*_labels(deployment), state], deployment["state"] == state)
        revisions.add_metric(_labels(deployment), deployment["revision"] or 0)
    yield states
    yield revisions


def _of_host(host: Host, status: Row, is_ready: bool) -> Iterator[Metric]:
    drops = CounterMetricFamily(
        "edgectl_gateway_drops", "Drops that belong to no chain.", labels=["reason"]
    )
    for reason, count in status["drops"].items():
        drops.add_metric([reason], count)
    yield drops
    for name, help_text, value in (
        ("memory_bytes", "Memory of all chains.", status["memory"]),
        ("memory_limit_bytes", "The most that they may use.", status["memory_limit"]),
        ("draining", "1 while it is draining.", host.is_draining),
        ("ready", "1 while it serves all that it should.", is_ready),
        ("in_touch", "1 while it follows its pool's store.", not host.store.problem),
    ):
        yield GaugeMetricFamily(f"edgectl_host_{name}", help_text, value)
    for key, help_text in _HOST_COUNTERS.items():
        yield CounterMetricFamily(f"edgectl_host_{key}", help_text, status[key])


def _families(host: Host, status: Row, deployments: list[Row], is_ready: bool) -> Iterator[Metric]:
    yield from _of_chains(status["chains"])
    yield _drops(status["chains"])
    yield _latencies(status["chains"])
    yield from _of_tenants(status["tenants"])
    yield from _of_deployments(deployments)
    if "pid" in status:  # only the operator's status has the host's own fields
        yield from _of_host(host, status, is_ready)


@dataclass
class _OneFamily(Collector):
    """Lets `generate_latest`, which takes a collector, render one family."""

    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def render(host: Host, status: Row, deployments: list[Row], is_ready: bool) -> bytes:
    """Renders all metrics. Other tasks run between families, since there may be many chains."""
    parts = []
    for family in _families(host, status, deployments, is_ready):
        parts.append(generate_latest(_OneFamily(family)))
        await asyncio.sleep(0)
    return b"".join(parts)
