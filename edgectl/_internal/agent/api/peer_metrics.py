"""The metrics of a host's links to the other hosts of its host pool."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from edgectl._internal.config import units

_CHAIN_COUNTERS = {
    "calls_forwarded": "Calls that another host has accepted from this one.",
    "calls_received": "Calls that this host has accepted from another.",
    "instances_fenced": "Instances ended because the host had lost their partition or its lease.",
}


def families(peers: dict[str, Any]) -> Iterator[Metric]:
    """`peers` is that part of the daemon's status."""
    for key, help_text in _CHAIN_COUNTERS.items():
        metric = CounterMetricFamily(f"edgectl_peer_{key}", help_text, labels=["tenant", "chain"])
        for chain, counts in peers["chains"].items():
            metric.add_metric(chain.split("/", 1), counts[key])
        yield metric

    failures = CounterMetricFamily(
        "edgectl_peer_failures", "Failures between this host and others.", labels=["cause"]
    )
    for cause, count in peers["failures"].items():
        failures.add_metric([cause], count)
    yield failures

    for key, help_text in (
        ("packets_sent", "Moved clients' packets, and replies, sent to another host."),
        ("packets_received", "Moved clients' packets, and replies, from another host."),
    ):
        yield CounterMetricFamily(f"edgectl_peer_{key}", help_text, peers[key])

    links = sum(link["connected"] for link in peers["links"].values())
    lease_left = peers["lease_left_ns"] / units.SECOND
    for name, help_text, value in (
        ("links", "Hosts to which this one is connected.", links),
        ("streams", "Calls that are forwarded or waiting.", peers["streams"]),
        ("waiting_calls", "Calls that no host has taken yet.", peers["waiting_calls"]),
        ("lease_left_seconds", "How much longer the host may run keys' instances.", lease_left),
    ):
        yield GaugeMetricFamily(f"edgectl_peer_{name}", help_text, value)
