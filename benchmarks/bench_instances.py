"""What an instance costs to start and to keep."""

import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rivals
from rig import NATIVE, ROOT, Rig, Server, add_published, build_bundle
from rivals import BUBBLEWRAP, FORK, PLAIN, WASMTIME

from edgectl._internal.bench.results import Results
from edgectl.testing import Host, Measurement


def bench_first_reply(rig: Rig, results: Results) -> None:
    """A new client of the counter every millisecond, over veth; for bubblewrap, every 50 ms.
    Instances expire after 2.5 ms, so sandboxes are being reset and reused throughout.
    """
    servers: dict[str, Server] = {
        name: partial(rig.peer_servers, [rivals.counter(rig, name), 0])
        for name in (PLAIN, WASMTIME, FORK)
    }
    slow = {BUBBLEWRAP: partial(rig.peer_servers, [rivals.counter(rig, BUBBLEWRAP), 0])}

    def measure(count: int, rate: int, _: object) -> Iterator[Measurement]:
        rig.one_request_each(rig.count(count // 10), rate)  # to warm up
        outcome = rig.one_request_each(rig.count(count), rate)
        assert outcome.answered, outcome.problem
        yield outcome.latency("first reply")
        yield Measurement("90% answered within", "us", [outcome.percentile(90)])

    # Not 1,000 a second, or every client would come at the same point between two timer ticks.
    servers |= rig.hosts(rig.counter(idle_timeout="2500us"))
    for _ in range(rig.rounds(5)):
        results.in_turns(servers, partial(measure, 2000, 997), 1)
        results.in_turns(slow, partial(measure, 40, 20), 1)
    add_published(results, "EdgeOS", "90% answered within", "us", 50)
    for name, peer, most in (("process", PLAIN, 2), ("process", FORK, 0.2), ("kvm", FORK, 0.7)):
        if name in rig.isolations:
            results.target(
                f"{name} / {peer}", results.ratio(name, peer, "first reply"), at_most=most
            )


def bench_cycle(rig: Rig, results: Results) -> None:
    """Start, one message and reset, with no network. edgectl takes 64 sandboxes round robin, or
    reuses one, as Wasmtime reuses its slot. Fork's child takes 8 page faults. Each round's figure
    is a mean.
    """
    bundle = build_bundle(ROOT / "chains/counter.yaml")
    cycles = rig.count(20_000)
    commands: dict[str, list[object]] = {
        WASMTIME: [rivals.counter(rig, WASMTIME), cycles],
        FORK: [rig.compile("fork_cycle"), rig.count(4000)],
        BUBBLEWRAP: [rivals.counter(rig, BUBBLEWRAP), rig.count(100)],
        **{name: [NATIVE, "cycle", bundle, name, 64, cycles] for name in rig.isolations},
        "process, one sandbox": [NATIVE, "cycle", bundle, "process", 1, cycles],
    }
    for subject in [*commands] * rig.rounds(5):
        times = rig.run_on_server(*commands[subject])
        if not isinstance(times, list):  # a peer prints only the time of a cycle
            times = [times]
        for name, ns in zip(("cycle", "making a sandbox"), times, strict=False):
            assert results.add(Measurement(name, "us", [ns / 1000], subject)).value
    add_published(results, "EdgeOS's activation", "cycle", "us", 6.2)
    add_published(results, "EdgeOS's creation", "making a sandbox", "us", 48)
    for name, least in (("process", 12), ("kvm", 2.5)):
        if name in rig.isolations:
            results.target(f"fork / {name}", results.ratio(FORK, name, "cycle"), at_least=least)
    for name in (it for it in commands if it.startswith("process")):
        results.target(f"{name} / Wasmtime", results.ratio(name, WASMTIME, "cycle"), at_most=3)


def bench_density(rig: Rig, results: Results) -> None:
    """4,000 clients arrive, one a millisecond, and stay. Their sandboxes were made ahead. Memory is
    the growth in the whole machine's use, the kernel's included.
    """
    step = rig.count(500, 2)
    steps = range(step, 9 * step, step)
    chain = rig.counter(idle_timeout="10min", pool={"warm": steps[-1], "max": steps[-1]})
    build_bundle(chain)  # now, so that the build is not counted as memory in use
    for name, server in rig.hosts(chain).items():
        before = rig.used_memory()
        with server() as host:
            for live in steps:
                outcome = rig.one_request_each(step - 1, 1000)
                results.add(outcome.latency("first reply", subject=name, axis="clients", at=live))
            assert host.status()["chains"][0]["instances"] == steps[-1]
            each = (rig.used_memory() - before) / steps[-1]
        results.add(Measurement("memory for each", "B", [each], name))
        first, last = (results.get(name, "first reply", steps[n]).value for n in (0, -1))
        results.target(f"{name}: KiB each", each / 1024, at_most=160 if name == "process" else 750)
        results.target(f"{name}: the last clients / the first", last / first, at_most=1.2)
    add_published(results, "EdgeOS", "memory for each", "B", 1e9 / 2000)


def _cpu_ns(pid: int) -> int:
    """The processor time that a process and its living descendants have used."""
    tasks = list(Path(f"/proc/{pid}/task").iterdir())
    own = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return own + sum(_cpu_ns(int(child)) for child in found.stdout.split())


def bench_idle(rig: Rig, results: Results) -> None:
    """The processor time of a host with 100 idle instances and a warm pool, sandboxes included."""

    def measure(host: Host) -> Iterator[Measurement]:
        assert not rig.one_request_each(rig.count(100), 200).lost
        # Wait until the instances are parked, and the sandboxes that they gave up are destroyed.
        time.sleep(rig.seconds(6))
        seconds = rig.seconds(5)
        before = _cpu_ns(host.process.pid)
        time.sleep(seconds)
        ns_per_second = (_cpu_ns(host.process.pid) - before) / seconds
        yield Measurement("of a core", "%", [ns_per_second / 1e7])

    results.in_turns(rig.hosts(rig.counter(idle_timeout="10min")), measure, 1)
    for name in rig.isolations:
        results.target(f"{name}: % of a core", results.get(name, "of a core").value, at_most=1)
