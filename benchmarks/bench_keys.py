"""An instance for each key, beside Durable Objects on workerd.

Both servers get the same requests, `POST /count/KEY` on kept connections, and answer with the key's
count. The load generator knows what each count must be, and fails on any other answer.
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import workerd
from rig import CLIENT_NETWORK, HERE, ROOT, SERVICE, Rig, build_bundle

from edgectl._internal.bench.generator import Outcome
from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement

PORT = 7000
CLIENTS = 100
PEER = "workerd"
SHARED_FRONT = "process, shared front"


@dataclass
class Counters:
    """The load generator, with its record of the counts that one server must have."""

    rig: Rig
    program: Path
    record: Path
    storage: Path  # the folder for the server's own data

    def _run(self, *plan: object) -> Outcome:
        addresses = (CLIENT_NETWORK[0], SERVICE, PORT)
        report = self.rig.run_on_client(self.program, *addresses, self.record, *plan)
        return Outcome.of(report)

    def once_each(
        self, keys: range, *, sample: int | None = None, clients: int = CLIENTS, gap_us: int = 0
    ) -> Outcome:
        """Increments each key, or a random `sample` of them, once and in a random order."""
        return self._run(clients, keys.start, len(keys), "each", sample or len(keys), gap_us)

    def at_random(self, keys: range, seconds: float) -> Outcome:
        """Increments random keys for that long, from clients that each ask again at once."""
        return self._run(min(CLIENTS, len(keys)), keys.start, len(keys), "random", seconds, 0)


@contextmanager
def _folder_on_disk() -> Iterator[Path]:
    """A temporary folder that is not in /tmp, which may be in memory."""
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        yield Path(folder)


# Makes a `Counters` whose keys are all new, and which lasts for a `with` block.
NewCounters = Callable[[], AbstractContextManager[Counters]]


@pytest.fixture(scope="module")
def new_counters(rig: Rig) -> NewCounters:
    program = rig.compile("keyed_counts", HERE / "loads/keyed_counts.c")

    @contextmanager
    def new() -> Iterator[Counters]:
        with tempfile.NamedTemporaryFile() as record, _folder_on_disk() as storage:
            yield Counters(rig, program, Path(record.name), storage)

    return new


def _front(rig: Rig, callee: str, key: object, instance: str | None = None) -> Path:
    """The bundle of a chain that sends each request to the instance that `key` picks."""
    route = {"use": "route", "with": {"routes": [{"backend": "app", "key": key}]}}
    keys = {"listen": f"tcp/{PORT}", "backends": {"app": f"chain://{callee}"}}
    return build_bundle(rig.chain("tcp", "http", route, name="front", instance=instance, **keys))


def _bundles(rig: Rig, *, is_stored: bool, **stage: object) -> list[Path]:
    """The front chain, and the counter's chain. `stage` has further keys for the counter."""
    source = HERE / "stages" / ("stored_counter.c" if is_stored else "keyed_counter.c")
    counter = rig.chain(
        "http",
        {"source": str(source), **stage},
        name="counter",
        address=None,
        instance="per-key",
        storage="1KiB" if is_stored else None,
    )
    return [_front(rig, "counter", {"segment": 2}), build_bundle(counter)]


def _compare(
    rig: Rig,
    results: Results,
    new_counters: NewCounters,
    measure: Callable[[Counters], Iterator[Measurement]],
    *,
    is_stored: bool,
    with_shared_front: bool = False,
) -> None:
    """Measures workerd, and edgectl under each isolation, each time without any key at first."""
    bundles = _bundles(rig, is_stored=is_stored)
    subjects = [PEER, *rig.isolations]
    if with_shared_front and "process" in rig.isolations:
        subjects.append(SHARED_FRONT)

    @contextmanager
    def serving(subject: str) -> Iterator[Counters]:
        with new_counters() as counters:
            server: AbstractContextManager[object]
            if subject == PEER:
                server = workerd.serve(rig, PORT, counters.storage if is_stored else None)
            elif subject == SHARED_FRONT:
                chains = [_front(rig, "counter", {"segment": 2}, "shared"), bundles[1]]
                server = rig.host(chains, "process", "sockets", state=counters.storage)
            else:
                server = rig.host(bundles, subject, "sockets", state=counters.storage)
            with server:
                yield counters

    servers = {subject: partial(serving, subject) for subject in subjects}
    results.in_turns(servers, measure, rig.rounds())


def _rate(rig: Rig, keys: range, counters: Counters) -> Iterator[Measurement]:
    counters.once_each(keys)
    counters.at_random(keys, rig.seconds(3))  # so that V8 has compiled the peer's code
    outcome = counters.at_random(keys, rig.seconds(4))
    yield outcome.rate("requests")
    yield outcome.latency()


def bench_keyed_requests(rig: Rig, results: Results, new_counters: NewCounters) -> None:
    """100 clients increment counters in memory, each time at a random one of 10,000 keys. Every key
    has had a request before, and the server 3 s of the same load. The front has an instance for
    each connection, which is the default, except where it is shared, as workerd's own is.
    """
    measure = partial(_rate, rig, range(rig.count(10_000)))
    _compare(rig, results, new_counters, measure, is_stored=False, with_shared_front=True)
    if "process" in rig.isolations:
        ratio = results.ratio("process", PEER, "requests")
        results.target(f"process / {PEER}", ratio, at_least=2)


def bench_new_keys(rig: Rig, results: Results, new_counters: NewCounters) -> None:
    """The first reply of 2,000 new keys, to one client on a kept connection. A key comes every
    millisecond, or else as soon as the last is answered. The server has first had 3 s of load on
    100 other keys.
    """
    gaps_us = {"first reply": 1000, "first reply, back to back": 0}
    count = rig.count(2000)

    def measure(counters: Counters) -> Iterator[Measurement]:
        keys = range(rig.count(100, 2))
        counters.at_random(keys, rig.seconds(3))
        for name, gap_us in gaps_us.items():
            keys = range(keys.stop, keys.stop + count)
            yield counters.once_each(keys, clients=1, gap_us=gap_us).latency(name)

    _compare(rig, results, new_counters, measure, is_stored=False)
    if "process" in rig.isolations:
        for name in gaps_us:
            ratio = results.ratio("process", PEER, name)
            results.target(f"process / {PEER}: {name}", ratio, at_most=0.5)


def bench_durable_increments(rig: Rig, results: Results, new_counters: NewCounters) -> None:
    """100 clients each increment a stored counter of their own. Both servers sync a count to the
    disk before its reply leaves. The server has first had 3 s of the same load.
    """
    keys = range(rig.count(100, 4))
    _compare(rig, results, new_counters, partial(_rate, rig, keys), is_stored=True)
    if "process" in rig.isolations:
        ratio = results.ratio("process", PEER, "requests")
        results.target(f"process / {PEER}", ratio, at_least=1)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bench_stored_keys(rig: Rig, results: Results, new_counters: NewCounters) -> None:
    """A durable increment of one of 1,000,000 stored keys, and of one of 1,000. Each round starts a
    new host on the store, so no key has an instance. One client then asks once for each of 1,000
    random keys, at most one a millisecond. The store's files are in the page cache, except in the
    rounds that start "from disk".
    """
    isolation = rig.isolations[0]
    sample = rig.count(1000, 10)
    sizes = {"few keys": sample, "many keys": rig.count(1_000_000)}
    bundles = _bundles(rig, is_stored=True)
    filling = _bundles(rig, is_stored=True, define=["EXIT_AFTER_REPLY"])

    with new_counters() as few, new_counters() as many:
        stores = dict(zip(sizes, (few, many), strict=True))
        for subject, counters in stores.items():
            with rig.host(filling, isolation, "sockets", state=counters.storage):
                outcome = counters.once_each(range(sizes[subject]))
            results.add(outcome.rate("keys stored", subject=subject))
            results.add(Measurement("size on disk", "B", [_size(counters.storage)], subject))

        for name in ("latency", "latency, from disk"):
            for subject, counters in [*stores.items()] * rig.rounds():
                if name != "latency":
                    _drop_from_page_cache(counters.storage)
                with rig.host(bundles, isolation, "sockets", state=counters.storage):
                    keys = range(sizes[subject])
                    outcome = counters.once_each(keys, sample=sample, clients=1, gap_us=1000)
                results.add(outcome.latency(name, subject=subject))
            ratio = results.ratio("many keys", "few keys", name)
            results.target(f"{isolation}: many keys / few keys: {name}", ratio, at_most=2)


def bench_notes(rig: Rig, results: Results) -> None:
    """200 sessions of the notes example, which is Flask and SQLite, each load its page on a new
    connection without TLS. They do so as new sessions, again once their instances are parked, and
    again from a new host that has only their storage. Memory and disk are for each session.
    """
    bundles = [_front(rig, "notes-app", "session"), build_bundle(ROOT / "chains/notes/app")]
    count = rig.count(200, 2)

    def visit(name: str, isolation: str) -> None:
        client = [sys.executable, HERE / "notes_client.py", SERVICE, PORT]
        times_us = rig.run_on_client(*client, rig.folder / f"sessions-{isolation}", count)
        results.add(Measurement(name, "us", [statistics.median(times_us)], isolation))

    for isolation in rig.isolations:
        with _folder_on_disk() as storage:
            with rig.host(bundles, isolation, "sockets", state=storage):
                before = rig.used_memory()
                visit("a new session", isolation)
                memory = (rig.used_memory() - before) / count
                visit("a parked session", isolation)
            results.add(Measurement("memory while parked", "B", [memory], isolation))
            results.add(Measurement("size on disk", "B", [_size(storage) / count], isolation))
            with rig.host(bundles, isolation, "sockets", state=storage):
                visit("a stored session", isolation)
