"""The time to change one subscriber among 100 and among 100,000, on each kind of host."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path

import pytest
from bench_deploys import HostHome, started
from rig import EDGECTL, ROOT, Rig, output

from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement

SERVICES = "127.200.0.5"  # where a host pool's etcd and registry listen
ROUTE = "/v1/chains/default/bench/clients"


def _address(number: int) -> str:
    """A subscriber's address in 10.0.0.0/8.

    The addresses are scattered, as real ones are, since consecutive ones would compress better.
    """
    return str(IPv4Address("10.0.0.0") + number * 7_368_787 % (1 << 24))


def _subscribers_file(rig: Rig, count: int) -> Path:
    line = "s{}: {{prefixes: {}, with: {{version: {{word: plan{}}}}}}}\n"
    path = rig.folder / f"subscribers{count}.yaml"
    path.write_text("".join(line.format(n, _address(n), n % 5) for n in range(count)))
    return path


@contextmanager
def _pool_services(rig: Rig) -> Iterator[None]:
    """Runs the etcd and the registry that a host pool needs."""
    client, peer = (f"http://{SERVICES}:{port}" for port in (2379, 2380))
    storage = {"filesystem": {"rootdirectory": str(rig.folder / "registry")}}
    registry = {"version": "0.1", "storage": storage, "http": {"addr": f"{SERVICES}:5000"}}
    (rig.folder / "registry.yaml").write_text(json.dumps(registry))
    (rig.folder / "pool.key").write_text(os.urandom(32).hex())
    commands = [
        f"etcd --data-dir subscribers.etcd --listen-client-urls {client} "
        f"--advertise-client-urls {client} --listen-peer-urls {peer}",
        "docker-registry serve registry.yaml",
    ]
    with ExitStack() as stack:
        for command in commands:
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(command.split(), cwd=rig.folder, stdout=quiet, stderr=quiet)
            stack.callback(stack.enter_context(process).kill)
        output("etcdctl", "--endpoints", client, "--command-timeout=30s", "endpoint", "health")
        yield


@contextmanager
def _host(rig: Rig, kind: str, address: str) -> Iterator[HostHome]:
    """Starts a host that serves one chain.

    `kind` is "run" or "serve" for those commands, or "pool" for `serve` in a host pool.
    """
    stage = {"source": str(ROOT / "tests/stages/version.c"), "with": {"word": "none"}}
    chain = rig.chain("udp", stage, listen="udp/7000")
    settings: dict[str, object] = {"health": f"{address}:8080"}
    if kind == "pool":
        settings["secrets_key"] = "pool.key"
        settings["pool"] = {
            "name": address,
            "etcd": {"endpoints": f"http://{SERVICES}:2379"},
            "registry": {"url": f"http://{SERVICES}:5000/bundles"},
        }
    file = rig.folder / "host.yaml"
    file.write_text(json.dumps(settings))
    words = ["run", str(chain)] if kind == "run" else ["serve", str(file)]
    with started(rig, [*EDGECTL, *words, "--isolation", "process", "--bind", address]) as host:
        if kind != "run":
            while host.api.status()["problem"]:
                time.sleep(0.1)
            host.timed("deploy", chain, "--watch", "0")
        yield host


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return 1000 * (time.monotonic() - start)


def _load(host: HostHome, file: Path, health: str | None) -> dict[str, float]:
    """Times `edgectl client load`, and meanwhile polls the `health` URL, if any, every 10 ms.

    Returns milliseconds, by the figure's name.
    """
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    waits = []
    start = time.monotonic()
    with host.start("client", "load", "bench", file) as command:
        while command.poll() is None:
            if health:
                waits.append(_milliseconds(lambda: direct.open(health, timeout=600).close()))
            time.sleep(0.01)
    assert not command.returncode, "the load failed"
    times = {"client load": 1000 * (time.monotonic() - start)}
    if waits:
        times["the slowest /health in it"] = max(waits)
    return times


def _changes(host: HostHome, number: int) -> dict[str, float]:
    """Changes and removes one subscriber through the API, and then by the commands.

    Returns milliseconds, by the figure's name.
    """
    name = f"s{number}"
    settings = {"version": {"word": "changed"}}
    prefixes = [f"{_address(number)}/32"]
    entry = {"name": name, "prefixes": prefixes, "settings": settings, "given": settings}

    def edit(**keys: object) -> float:
        body = {"replace": False, "remove": [], "set": []} | keys
        return _milliseconds(partial(host.api.call, "PATCH", ROUTE, body))

    times = {"API: set": edit(set=[entry]), "API: remove": edit(remove=[name])}
    edit(set=[entry])  # puts the subscriber back, for the commands
    times["client set"] = host.timed("client", "set", "bench", name, "--with", "version.word=again")
    times["client remove"] = host.timed("client", "remove", "bench", name)
    return times


@pytest.mark.parametrize("kind", ["run", "serve", "pool"])
def bench_subscribers(rig: Rig, results: Results, kind: str) -> None:
    """Two hosts in turns, with 100 subscribers and with 100,000. Each round changes and removes
    another subscriber. With `pool`, each host is a host pool of its own, on the same etcd.
    """
    hosts = {}
    with ExitStack() as stack:
        if kind == "pool":
            stack.enter_context(_pool_services(rig))
        for number, count in enumerate((100, rig.count(100_000, 200)), 6):
            address = f"127.200.0.{number}"
            subject = f"{count:,} subscribers"
            hosts[subject] = host = stack.enter_context(_host(rig, kind, address))
            health = None if kind == "run" else f"http://{address}:8080/health"
            for name, value in _load(host, _subscribers_file(rig, count), health).items():
                results.add(Measurement(name, "ms", [value], subject))
        for number in range(rig.rounds(15)):
            for subject, host in hosts.items():
                times = _changes(host, 6 * number)
                for name, value in times.items():
                    results.add(Measurement(name, "ms", [value], subject))
    few, many = hosts
    for name in times:
        results.target(f"{name}: {many} / {few}", results.ratio(many, few, name), at_most=2)
