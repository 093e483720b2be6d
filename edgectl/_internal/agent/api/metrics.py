"""Renders the daemon's status and the deployments in Prometheus's text format.

Labels are only tenants, chains and fixed words, which bounds the number of series.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from edgectl._internal.agent.api import certificate_metrics, peer_metrics
from edgectl._internal.agent.api.views import DeploymentState
from edgectl._internal.agent.host import Host
from edgectl._internal.config import units
from edgectl._internal.daemon_protocol import RESPONSE_COUNTERS

Row = dict[str, Any]


class _ChainMetric(NamedTuple):
    family: type[GaugeMetricFamily | CounterMetricFamily]
    key: str  # of its value, in a chain's status
    help_text: str
    name: str = ""  # after `edgectl_`, if that is not the key
    unit: int = 1  # by which the value is divided


_GAUGE = GaugeMetricFamily
_COUNTER = CounterMetricFamily
# A row for each of a chain's counters, except those that have more labels: the drops, the
# responses and the latencies.
_CHAIN_METRICS = (
    _ChainMetric(_GAUGE, "instances", "Clients that have an instance."),
    _ChainMetric(_GAUGE, "parked", "Instances without a sandbox."),
    _ChainMetric(_GAUGE, "warm", "Instances that are ready ahead."),
    _ChainMetric(_GAUGE, "sandboxes", "Sandboxes in use or ready."),
    _ChainMetric(_COUNTER, "created", "Sandboxes made."),
    _ChainMetric(_COUNTER, "started", "Instances started."),
    _ChainMetric(_COUNTER, "exited", "Instances that ended by themselves."),
    _ChainMetric(
        _COUNTER, "expired", "Instances that were idle for too long, or outlasted a drain."
    ),
    _ChainMetric(_COUNTER, "crashed", "Instances that crashed."),
    _ChainMetric(_COUNTER, "crashed_connections", "Clients' connections that a crash cut."),
    _ChainMetric(_COUNTER, "evicted", "Instances ended for memory."),
    _ChainMetric(_COUNTER, "moved_in", "Instances that have come from another host."),
    _ChainMetric(_COUNTER, "moved_out", "Instances that have gone to another host."),
    _ChainMetric(_COUNTER, "woken", "Parked instances brought back."),
    _ChainMetric(_COUNTER, "syn_cookies", "SYNs answered with a cookie."),
    _ChainMetric(_COUNTER, "tls_signatures", "TLS handshakes that the host signed."),
    _ChainMetric(_COUNTER, "tls_resumptions", "TLS sessions that were resumed from a ticket."),
    _ChainMetric(_COUNTER, "storage_reads", "Reads of a key's storage."),
    _ChainMetric(_COUNTER, "storage_writes", "Transactions that were stored."),
    _ChainMetric(_COUNTER, "storage_commits", "Syncs of the disk that transactions shared."),
    _ChainMetric(_COUNTER, "storage_failures", "Calls of storage that failed."),
    _ChainMetric(_COUNTER, "connect_failures", "Failed attempts at a backend's address."),
    _ChainMetric(_COUNTER, "preemptions", "Turns that were cut short."),
    _ChainMetric(_COUNTER, "overruns", "Instances put in the background."),
    _ChainMetric(_COUNTER, "deadlines_met", "Messages finished in time."),
    _ChainMetric(_COUNTER, "deadlines_missed", "Messages finished late."),
    _ChainMetric(_COUNTER, "messages_in", "Messages from clients."),
    _ChainMetric(_COUNTER, "messages_out", "Messages sent."),
    _ChainMetric(_COUNTER, "abandoned_requests", "HTTP requests that ended with no response."),
    _ChainMetric(_COUNTER, "access_lines", "Lines written to the access log."),
    _ChainMetric(_COUNTER, "access_lines_lost", "Lines that the access log's disk did not take."),
    _ChainMetric(_GAUGE, "memory", "Memory of instances, spares and snapshots.", "memory_bytes"),
    _ChainMetric(_COUNTER, "bytes_in", "Bytes from clients.", "received_bytes"),
    _ChainMetric(_COUNTER, "bytes_out", "Bytes sent.", "sent_bytes"),
    _ChainMetric(_COUNTER, "cpu_ns", "Time in the chain's turns.", "cpu_seconds", units.SECOND),
    _ChainMetric(
        _COUNTER,
        "gateway_ns",
        "Time that the gateway spent on the chain's traffic.",
        "gateway_seconds",
        units.SECOND,
    ),
)
# Each metric's help text, by the key of its value in the host's status.
_HOST_COUNTERS = {
    "log_lines_lost": "Lines of the daemon's log that standard error did not take.",
    "agent_log_lines_lost": "Lines of the agent's log that standard error did not take.",
    "api_connections_dropped": "API and health connections ended for want of room or time.",
}
# The histogram's upper bounds, 16 µs to 17 s. Each is also a bound of one of the daemon's buckets.
_BUCKETS_NS = [1 << power for power in range(14, 35, 2)]
_CHAIN_LABELS = ["tenant", "chain"]


def _labels(chain: Row) -> list[str]:
    return [chain["tenant"], chain["name"]]


def _of_chains(chains: list[Row]) -> Iterator[Metric]:
    for row in _CHAIN_METRICS:
        metric = row.family(f"edgectl_{row.name or row.key}", row.help_text, labels=_CHAIN_LABELS)
        for chain in chains:
            metric.add_metric(_labels(chain), chain[row.key] / row.unit)
        yield metric


def _of_tenants(tenants: list[Row]) -> Iterator[Metric]:
    for name, help_text, key in (
        ("connections", "TCP connections, from clients and to backends.", "connections"),
        ("socket_memory_bytes", "The part of its memory that is its sockets'.", "socket_memory"),
        ("stored_bytes", "What counts against its quota `storage`.", "stored_bytes"),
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


def _responses(chains: list[Row]) -> Metric:
    metric = CounterMetricFamily(
        "edgectl_http_responses",
        "HTTP responses, by the class of their status.",
        labels=[*_CHAIN_LABELS, "class"],
    )
    for chain in chains:
        for status_class, key in RESPONSE_COUNTERS.items():
            metric.add_metric([*_labels(chain), status_class], chain[key])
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
        for state in DeploymentState:
            states.add_metric([*_labels(deployment), state.value], deployment["state"] == state)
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
    yield _responses(status["chains"])
    yield _latencies(status["chains"])
    yield from _of_tenants(status["tenants"])
    yield from _of_deployments(deployments)
    yield from certificate_metrics.families(deployments)
    if "pid" in status:  # only the operator's status has the host's own fields
        yield from _of_host(host, status, is_ready)
    if "peers" in status:
        yield from peer_metrics.families(status["peers"])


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
