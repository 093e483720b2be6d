"""What a large snapshot, or an instance that writes a lot, costs."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import HERE, NATIVE, ROOT, SERVICE, Rig, build_bundle
from rivals import FORK

from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement

SMALL, LARGE = 64, 512  # the snapshots' sizes, in MiB
WRITTEN_KIB = 32 * 4
SAME, DIFFERENT = "the same pages", "different pages"


def _table(rig: Rig, mebibytes: int, pages: str) -> Path:
    """The bundle of a stage that holds a table of this size, of which a client writes 32 pages."""
    settings = {"mebibytes": mebibytes} | ({"varies": 1} if pages == DIFFERENT else {})
    stage = {"source": str(HERE / "stages/table.c"), "with": settings}
    memory = f"{mebibytes + 1}MiB"
    return build_bundle(rig.chain("udp", stage, listen="udp/7000", memory=memory, cpu_limit="60s"))


def bench_large_cycle(rig: Rig, results: Results) -> None:
    """Start, one message and reset, as in `cycle`, with a large snapshot. Each client writes to 32
    pages that are spread evenly over it: the same pages, or different ones each time. Fork's parent
    holds the same table.
    """
    counter, fork = build_bundle(ROOT / "chains/counter.yaml"), rig.compile("fork_table")
    commands: dict[tuple[str, str], list[object]] = {
        (name, "the counter"): [NATIVE, "cycle", counter, name, 64, rig.count(20_000)]
        for name in rig.isolations
    }
    for size in (SMALL, LARGE):
        for pages, cycles in ((SAME, 20_000), (DIFFERENT, 1000)):
            case, bundle = f"{size} MiB, {pages}", _table(rig, size, pages)
            commands[FORK, case] = [fork, rig.count(100), size, *["varies"] * (pages == DIFFERENT)]
            for name in rig.isolations:
                commands[name, case] = [NATIVE, "cycle", bundle, name, 64, rig.count(cycles)]
    for subject, case in [*commands] * rig.rounds(5):
        times = rig.run_on_server(*commands[subject, case])
        nanoseconds = times if subject == FORK else times[0]
        assert results.add(Measurement(case, "us", [nanoseconds / 1000], subject)).value

    if "process" in rig.isolations:
        cases = ("the counter", f"{SMALL} MiB, {SAME}", f"{LARGE} MiB, {SAME}")
        base, small, large = (results.get("process", case).value for case in cases)
        results.target(f"{SMALL} MiB / the counter", small / base, at_most=3)
        results.target(f"{SMALL} MiB / fork", results.ratio("process", FORK, cases[1]), at_most=0.1)
        results.target(f"{LARGE} MiB / {SMALL} MiB", large / small, at_most=1.2)


def bench_large_density(rig: Rig, results: Results) -> None:
    """What each further sandbox costs besides its client's 32 pages: the growth in the whole
    machine's memory, the kernel's included, from 16 sandboxes to 1,016 that have served clients.
    """
    further = rig.count(1000, 2)

    def used_with(bundle: Path, isolation: str, sandboxes: int) -> int:
        command = [NATIVE, "cycle", bundle, isolation, sandboxes, 1, "--hold"]
        words = [*rig.server_prefix, *map(str, command)]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            assert program.stdout
            assert program.stdout.readline()
            return rig.used_memory()

    for size in rig.points(SMALL, LARGE):
        bundle = _table(rig, size, SAME)
        for name in rig.isolations:
            few, many = (used_with(bundle, name, count) for count in (16, 16 + further))
            kibibytes = (many - few) / further / 1024 - WRITTEN_KIB
            results.add(Measurement(f"{size} MiB: each sandbox", "B", [kibibytes * 1024], name))
            if name == "process":
                results.target(f"{size} MiB: KiB for each sandbox", kibibytes, at_most=256)


def bench_large_neighbour(rig: Rig, results: Results) -> None:
    """A new client of the counter every millisecond, beside a client of another tenant whose
    instance has written 256 MiB. That client sends a datagram every 2 s, so its instance is parked
    and woken in between. Both chains have a deadline of 5 ms.
    """
    size = rig.count(256, 2)
    stage = {"source": str(HERE / "stages/hoard.c"), "with": {"mebibytes": size}}
    keys = {"listen": "udp/7001", "memory": f"{size + 1}MiB", "cpu_limit": "60s", "deadline": "5ms"}
    hoard = rig.chain("udp", stage, name="hoard", tenant="other", **keys)
    counter = rig.counter(idle_timeout="2500us", deadline="5ms")
    seconds = rig.seconds(12)
    requests, interval = rig.count(6, 2), rig.seconds(2)
    occasional_client = [sys.executable, HERE / "occasional_client.py", SERVICE, 7001]
    occasional_client += [requests, interval]

    def counter_figures(case: str) -> Iterator[Measurement]:
        outcome = rig.one_request_each(int(seconds * 997), 997)
        assert outcome.answered, outcome.problem
        for percent in (99, 99.9):
            yield Measurement(f"{case}: {percent}% within", "us", [outcome.percentile(percent)])

    def measure(_: object) -> Iterator[Measurement]:
        yield from counter_figures("alone")
        with ThreadPoolExecutor(1) as thread:
            large = thread.submit(rig.run_on_client, *occasional_client)
            time.sleep(0.2)  # while Python starts on the generator's core
            yield from counter_figures("beside it")
            _first, *wakes = large.result()
            yield Measurement("the large client's reply", "us", [statistics.median(wakes)])

    results.in_turns(rig.hosts([counter, hoard]), measure, rig.rounds(3))
