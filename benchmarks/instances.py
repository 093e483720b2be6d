"""What an instance costs to start and to keep."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from rig import ROOT, Rig, output, percentile, used_kib


def first_reply(rig: Rig, isolations: list[str], scale: float) -> None:
    """A new client every millisecond over veth: from its first packet to its first reply."""
    chain, clients = rig.counter(idle_timeout="2500us"), int(2000 * scale)
    samples: dict[str, list[int | None]] = {name: [] for name in ("plain", "fork", *isolations)}
    for _ in range(3):
        for name in samples:
            with (
                rig.host(chain, name)
                if name in isolations
                else rig.peers([rig.folder / "udp_server", name])
            ):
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


def density(rig: Rig, isolations: list[str], scale: float) -> None:
    """4,000 live instances: the memory of each, and the first and last clients' first replies."""
    count, edge = int(4000 * scale), int(200 * scale)
    chain = rig.counter(idle_timeout="10min", pool={"warm": count, "max": count})
    output(sys.executable, "-Pm", "edgectl", "build", chain)
    for name in isolations:
        before = used_kib(scale)
        with rig.host(chain, name) as host:
            rig.load(1, 1000)  # resolves the address
            latencies = rig.load(count - 1, 1000, first=1)
            live = host.status()["chains"][0]["instances"]
            each = (used_kib(scale) - before) / live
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
            time.sleep(6)  # until they are parked, and the spares that this leaves have gone
            before, seconds = cpu_ns(host.process.pid), 10 * scale
            time.sleep(seconds)
            print(f"{name:12} {(cpu_ns(host.process.pid) - before) / seconds / 1e7:.4f}% of a core")
