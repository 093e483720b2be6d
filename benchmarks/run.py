"""Measures edgectl beside its peers. Needs root, cargo, a C compiler and two quiet cores."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
from rig import ROOT, Rig, output


def percentile(latencies: Sequence[int | None], fraction: float) -> float:
    """In microseconds. A request that was lost counts as endless."""
    ordered = sorted(float("inf") if ns is None else ns / 1000 for ns in latencies)
    return ordered[int(len(ordered) * fraction)]


def first_reply(rig: Rig, isolations: list[str], scale: float) -> None:
    """A new client every millisecond over veth: from its first packet to its first reply."""
    chain, clients = rig.counter(idle_timeout="2500us"), int(2000 * scale)
    samples: dict[str, list[int | None]] = {name: [] for name in ("plain", "fork", *isolations)}
    for _ in range(3):
        for name in samples:
            with rig.host(chain, name) if name in isolations else rig.peer(name):
                rig.load(50, 1000, first=clients)
                samples[name] += rig.load(clients, 1000)
    for name, latencies in samples.items():
        median, p99 = percentile(latencies, 0.5), percentile(latencies, 0.99)
        ratio = median / percentile(samples["fork"], 0.5)
        lost = latencies.count(None)
        print(
            f"{name:12} median {median:7.1f} us  p99 {p99:7.1f} us  "
            f"{ratio:.2f} of fork  lost {lost}"
        )


def cycle(rig: Rig, isolations: list[str], scale: float) -> None:
    """Start, one message and reset over 64 sandboxes, against fork with 8 page faults."""
    bundle = rig.folder / "counter.bundle"
    output(sys.executable, "-Pm", "edgectl", "build", ROOT / "chains/counter.yaml", "-o", bundle)
    commands: dict[str, list[str | Path | int]] = {
        "fork": [rig.folder / "fork_cycle", int(4000 * scale)]
    }
    for name in isolations:
        commands[name] = [ROOT / "target/release/cycle", bundle, name, 64, int(20_000 * scale)]
    rounds = [
        {name: int(output(*rig.server, *words)) for name, words in commands.items()}
        for _ in range(5)
    ]
    medians = {name: statistics.median(each[name] for each in rounds) / 1000 for name in commands}
    for name, microseconds in medians.items():
        print(
            f"{name:12} {microseconds:7.1f} us  "
            f"{medians['fork'] / microseconds:.1f} times as fast as fork"
        )


def used_kib() -> int:
    """The whole machine's memory in use, the kernel's included, once it has settled."""
    time.sleep(3)
    Path("/proc/sys/vm/stat_refresh").write_text("1")
    fields = dict(re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    per_cpu_free = re.findall(r"count:\s+(\d+)", Path("/proc/zoneinfo").read_text())
    not_used = sum(int(fields[name]) for name in ("MemFree", "Active(file)", "Inactive(file)"))
    return int(fields["MemTotal"]) - not_used - 4 * sum(map(int, per_cpu_free))


def density(rig: Rig, isolations: list[str], scale: float) -> None:
    """4,000 live instances: the memory of each, and the first and last clients' first replies."""
    count, edge = int(4000 * scale), int(200 * scale)
    chain = rig.counter(idle_timeout="10min", pool={"warm": count, "max": count})
    output(sys.executable, "-Pm", "edgectl", "build", chain)
    for name in isolations:
        before = used_kib()
        with rig.host(chain, name) as host:
            rig.load(1, 1000)  # resolves the address
            latencies = rig.load(count - 1, 1000, first=1)
            live = host.status()["chains"][0]["instances"]
            each = (used_kib() - before) / live
        first, last = percentile(latencies[:edge], 0.5), percentile(latencies[-edge:], 0.5)
        print(
            f"{name:12} {live} live  {each:.0f} KiB each  "
            f"first {edge}: {first:.1f} us  last {edge}: {last:.1f} us"
        )


def idle(rig: Rig, isolations: list[str], scale: float) -> None:
    """The processor time of a host with 100 idle instances and a warm pool, sandboxes included."""

    def cpu_ns(pid: int) -> int:
        tasks = list(Path(f"/proc/{pid}/task").iterdir())
        own = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)
        found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
        return own + sum(cpu_ns(int(child)) for child in found.stdout.split())

    for name in isolations:
        with rig.host(rig.counter(idle_timeout="10min"), name) as host:
            rig.load(100, 5000)
            time.sleep(1)
            before, seconds = cpu_ns(host.process.pid), 10 * scale
            time.sleep(seconds)
            print(f"{name:12} {(cpu_ns(host.process.pid) - before) / seconds / 1e7:.4f}% of a core")


BENCHMARKS: dict[str, Callable[[Rig, list[str], float], None]] = {
    each.__name__.replace("_", "-"): each for each in (first_reply, cycle, density, idle)
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--isolation", "isolations", multiple=True, help="[default: all that work here]")
@click.option("--scale", default=1.0, help="Shrinks every count, for a quick try.")
def main(names: tuple[str, ...], isolations: tuple[str, ...], scale: float) -> None:
    if os.geteuid():
        raise click.ClickException("network namespaces need root")
    checks = json.loads(output(sys.executable, "-Pm", "edgectl", "doctor", "--json"))["checks"]
    chosen = list(isolations) or [name for name in ("process", "kvm") if checks[name]["ok"]]
    with Rig() as rig:
        for name in names or BENCHMARKS:
            print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
            BENCHMARKS[name](rig, chosen, scale)


if __name__ == "__main__":
    main()
