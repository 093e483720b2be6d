"""Firecracker's snapshot pool, and the isolations side by side."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import bench_cache
import pytest
from rig import Rig, Server

from edgectl._internal import daemon
from edgectl._internal.bench.results import Results
from edgectl.testing import Host, Measurement

_UNJAILED = ", no jailer"


def _micro_vms(results: Results) -> list[str]:
    """Labels for the microVM isolations that work here. The others get a note in `results`.

    An isolation that uses the jailer gets a second label, for a run without the jailer.
    """
    found = daemon.ask("probe")
    labels = []
    for name in ("firecracker", "unikraft"):
        if problem := found[name]["problem"]:
            results.notes.append(f"{name} is left out: {problem.splitlines()[0]}")
        else:
            labels.append(name)
            if "in its jailer" in found[name]["using"]:
                labels.append(name + _UNJAILED)
    return labels


@contextmanager
def _host(rig: Rig, chain: Path, label: str) -> Iterator[Host]:
    changes = {"EDGECTL_JAILER": ""} if label.endswith(_UNJAILED) else {}
    isolation = label.removesuffix(_UNJAILED)
    with mock.patch.dict(os.environ, changes), rig.host(chain, isolation) as host:
        yield host


def bench_warm_pool(rig: Rig, results: Results) -> None:
    """A new client every 100 ms, from a clone restored on demand, or one of 8 restored ahead."""
    if not (labels := _micro_vms(results)):
        pytest.skip(results.notes[0])
    servers: dict[str, Server] = {}
    for name, warm in (("on demand", 0), ("ahead", 8)):
        chain = rig.counter(name=f"warm{warm}", idle_timeout="50ms", pool={"warm": warm})
        servers |= {f"{label}, {name}": partial(_host, rig, chain, label) for label in labels}

    def measure(_: Host) -> Iterator[Measurement]:
        outcome = rig.one_request_each(rig.count(30), 10)
        assert outcome.answered, outcome.problem
        yield outcome.latency("first reply")

    results.in_turns(servers, measure, rig.rounds())
    for label in labels:
        ratio = results.ratio(f"{label}, on demand", f"{label}, ahead", "first reply")
        results.target(f"{label}: on demand / ahead", ratio, at_least=8)


def bench_isolations(rig: Rig, results: Results) -> None:
    """500 instances are made ahead, and each gets a client that stays. A client comes every 10 ms,
    so it finds the worker asleep. Memory includes the host's own. The request rate is that of one
    memcached instance.
    """
    count = rig.count(500, 2)
    for label in dict.fromkeys(rig.isolations + _micro_vms(results)):
        with _host(rig, bench_cache.chains(rig, 1)[0], label):
            results.add(bench_cache.load(rig, 1).rate("memcached requests", subject=label))
        with _host(rig, rig.counter(pool={"warm": 0}), label):
            pass  # a first run fills the caches, so that they are not counted below
        before = rig.used_memory()
        chain = rig.counter(idle_timeout="10min", pool={"warm": count, "max": count})
        with _host(rig, chain, label) as host:
            results.add(rig.one_request_each(count - 1, 100).latency("first reply", subject=label))
            assert host.status()["chains"][0]["instances"] == count
            each = (rig.used_memory() - before) / count
        results.add(Measurement("memory for each", "B", [each], label))
        if label.startswith("firecracker"):
            results.target(f"{label}: MiB each", each / 2**20, at_most=2.5)
