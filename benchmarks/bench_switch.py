"""The throughput of the switch and of whole workers, between ports in memory.

The Rust program in src/ does the timing. No kernel link is involved.
"""

import json

from bench_middlebox import FIREWALL, chains_of_each_length, middlebox
from rig import NATIVE, Rig, add_published, output

from edgectl._internal.bench.results import Results
from edgectl._internal.plugins import compiler as plugins
from edgectl.testing import Measurement

_FRAMES = Measurement("frames", "/s", [])


def bench_copying(rig: Rig, results: Results) -> None:
    """1 KiB messages from ring to ring: the MMA, and plain memcpy over the same slots."""
    for _ in range(rig.rounds(5)):
        rates = rig.run_on_server(NATIVE, "copy", rig.count(50_000))
        for name, rate in zip(("MMA", "memcpy"), rates, strict=True):
            assert results.add(Measurement("copying", "Gb/s", [rate], name)).value
    add_published(results, "EdgeOS", "copying", "Gb/s", 54)
    results.target("MMA / memcpy", results.ratio("MMA", "memcpy", "copying"), at_least=0.6)


def bench_switch(rig: Rig, results: Results) -> None:
    """64-byte frames looked up, sorted and copied on one core, with no sandbox entered. The lookup
    is the built-in one, or the eBPF plugin `by-5-tuple`.
    """
    changes = rig.folder / "plugin.json"
    changes.write_text(json.dumps([plugins.build("by-5-tuple", []).change()]))
    sizes = {"one instance": 1, "many": rig.count(4096, 2)}
    commands = {}
    for size, count in sizes.items():
        path = middlebox(rig, FIREWALL, warm=count)
        commands[size] = [NATIVE, "switch", path, "process", count, rig.seconds(1), "--alone"]
        commands[f"{size}, plugin"] = [*commands[size], f"--changes={changes}"]
    rig.compare_programs(results, commands, _FRAMES)
    add_published(results, "REdge's 5-tuple lookup", "frames", "/s", 9.8e6)
    ratio = results.ratio("many", "one instance", "frames")
    results.target(f"{sizes['many']:,} instances / one", ratio, at_least=0.4)
    for size in sizes:
        ratio = results.ratio(f"{size}, plugin", size, "frames")
        results.target(f"{size}: plugin / built-in", ratio, at_least=0.9)


def bench_lengths_in_memory(rig: Rig, results: Results) -> None:
    """64-byte frames through 1 to 6 firewalls, with no link to hide what a stage costs."""
    chains = list(chains_of_each_length(rig))
    isolation = rig.isolations[0]
    for grouping, count, path in chains * rig.rounds(5):
        rate = rig.run_on_server(NATIVE, "switch", path, isolation, 1, rig.seconds(0.4))
        assert rate
        results.add(Measurement("frames", "/s", [rate], grouping, axis="stages", at=count))
    six, one = (results.get("one group", "frames", count).value for count in (6, 1))
    results.target(f"{isolation}: six stages / one", six / one, at_least=0.7)


def bench_workers(rig: Rig, results: Results) -> None:
    """64-byte frames through firewalls, on one worker and on two. There are 16 clients for each
    worker, so that batches are equally large in both cases. A frame arrives at either worker, so
    half must be handed to the other.
    """
    path = middlebox(rig, FIREWALL, warm=32)
    isolation = rig.isolations[0]
    for count in (1, 2) * rig.rounds(5):
        rate = float(output(NATIVE, "workers", path, isolation, 16 * count, rig.seconds(1), count))
        assert results.add(Measurement("frames", "/s", [rate], f"workers: {count}")).value
    ratio = results.ratio("workers: 2", "workers: 1", "frames")
    results.target(f"{isolation}: two workers / one", ratio, at_least=1.7)
