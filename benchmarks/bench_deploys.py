"""Deploys to a serving host: under load, beside a build, and among many chains."""

import itertools
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import bench_web
from rig import EDGECTL, ROOT, Rig

from edgectl._internal import places
from edgectl._internal.bench.generator import Load
from edgectl._internal.bench.results import Results
from edgectl._internal.build import bundle, chain
from edgectl._internal.client.api import Api, deploy_form
from edgectl.testing import Measurement

ADDRESS = "127.200.0.1"


class HostHome:
    """A host's EDGECTL_HOME, for running commands and API calls against that host.

    All homes share one build cache.
    """

    def __init__(self, home: Path) -> None:
        home.mkdir()
        places.cache().mkdir(parents=True, exist_ok=True)
        (home / "cache").symlink_to(places.cache())
        self.api = Api(home / "run")
        self.env = {**os.environ, "EDGECTL_HOME": str(home)}

    def start(self, *arguments: object) -> subprocess.Popen[bytes]:
        command = [*EDGECTL, *map(str, arguments)]
        return subprocess.Popen(
            command, env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def timed(self, *arguments: object) -> float:
        """Runs an edgectl command to its end, and returns the milliseconds that it took."""
        start = time.monotonic()
        assert not self.start(*arguments).wait(), f"edgectl {arguments} failed"
        return 1000 * (time.monotonic() - start)


@contextmanager
def started(rig: Rig, command: list[str]) -> Iterator[HostHome]:
    """Runs a host's command in a new home, and waits until it is ready."""
    host = HostHome(rig.folder / f"home{time.monotonic_ns()}")
    with subprocess.Popen(
        command, env=host.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            assert process.stdout
            assert process.stdout.readline(), "the host did not start"
            yield host
        finally:
            process.terminate()


def _serving(
    rig: Rig, isolation: str, *options: str, prefix: list[str] | None = None
) -> AbstractContextManager[HostHome]:
    return started(rig, [*(prefix or []), *EDGECTL, "serve", "--isolation", isolation, *options])


def _version(rig: Rig, word: str, name: str = "bench", port: int = 7000, **keys: object) -> Path:
    """Writes a chain whose replies begin with `word`, which tells its versions apart."""
    stage = {"source": str(ROOT / "tests/stages/version.c"), "with": {"word": word}}
    return rig.chain("udp", stage, name=name, listen=f"udp/{port}", **keys)


def _in_turns(rig: Rig, results: Results, name: str, times: dict[str, Callable[[], float]]) -> None:
    """Calls each subject's function in turns, and records the milliseconds that it returns."""
    for subject in [*times] * rig.rounds(7):
        results.add(Measurement(name, "ms", [times[subject]()], subject))


def bench_updates(rig: Rig, results: Results) -> None:
    """Two minutes of updates of the HTTPS chain, each with a new key, under 8 clients that
    reconnect and 8 that stay.
    """
    seconds = max(rig.seconds(120), 2)
    isolation = rig.isolations[0]
    count = 0  # of the updates that finished under load
    with ExitStack() as stack:
        host = stack.enter_context(
            _serving(rig, isolation, "--interface", "far", prefix=rig.server_prefix)
        )
        host.timed("deploy", bench_web.https(rig), "--watch", "200ms")
        loads: dict[str, Load] = {}
        for name, kind in (("new clients", "close"), ("kept alive", "keep-alive")):
            # The generators run at once, so each takes its own half of the source addresses.
            generator = replace(rig.generator, used=len(loads) << 21)
            plan = generator.prepared(
                bench_web.get(kind), seconds=seconds, clients=8, is_fresh=kind == "close", timeout=5
            )
            loads[name] = stack.enter_context(plan)
        end = time.monotonic() + seconds
        for load in loads.values():
            load.start()
        while time.monotonic() < end:
            host.timed("deploy", bench_web.https(rig, max_clients=100_001 + count), "--watch", "1s")
            if time.monotonic() < end:
                count += 1
        outcomes = {name: load.finish() for name, load in loads.items()}
    for name, outcome in outcomes.items():
        assert outcome.answered, outcome.problem
        results.add(outcome.latency(subject=name, note=f"{outcome.answered:,} answered"))
    results.target("updates", count, at_least=20)
    results.target("failed requests", sum(it.lost for it in outcomes.values()), at_most=0)


def _first_reply(rig: Rig, host: HostHome, number: int, *, is_new: bool) -> float:
    """Deploys a new chain or an update, and returns the milliseconds from the command's start until
    a new client gets a reply from the new version.
    """
    word = f"word{number}"
    port = 7001 + number if is_new else 7000
    path = _version(rig, word, f"new{number}" if is_new else "bench", port, idle_timeout="50ms")
    host.timed("build", path)
    # A host tries a new port by binding it for a moment, and a datagram that comes then is lost.
    not_yet = (ConnectionRefusedError, TimeoutError) if is_new else ()
    start = time.monotonic()
    with host.start("deploy", path, "--watch", "0"):
        for source in range(60_000):
            with socket.socket(type=socket.SOCK_DGRAM) as sock, suppress(*not_yet):
                # A new source address makes a new client, which gets the newest version.
                sock.bind((f"127.3.{source >> 8}.{source & 255 or 1}", 0))
                sock.connect((ADDRESS, port))
                sock.settimeout(0.1 if is_new else 5)
                sock.send(b"")
                if sock.recv(100).split()[0] == word.encode():
                    return 1000 * (time.monotonic() - start)
            time.sleep(0.005)
    raise TimeoutError("the new version never answered")


def bench_deploy(rig: Rig, results: Results) -> None:
    """From `edgectl deploy` to the first reply, beside `edgectl build`. Both are whole commands,
    and build from the cache. A new client asks every 5 ms.
    """
    numbers = itertools.count()
    with _serving(rig, rig.isolations[0], "--bind", ADDRESS) as host:
        host.timed("deploy", _version(rig, "first"), "--watch", "0")
        times = {
            "build": lambda: host.timed("build", _version(rig, "first")),
            "a new chain": lambda: _first_reply(rig, host, next(numbers), is_new=True),
            "an update": lambda: _first_reply(rig, host, next(numbers), is_new=False),
        }
        _in_turns(rig, results, "time", times)
    for name in ("a new chain", "an update"):
        results.target(f"{name} / build", results.ratio(name, "build", "time"), at_most=2)


def deploy_idle_chains(rig: Rig, host: HostHome, count: int) -> None:
    def put(number: int) -> None:
        path = _version(rig, "idle", f"idle{number}", 20_000 + number, pool={"warm": 2})
        content = bundle.seal(chain.load(path)).content
        host.api.call("PUT", f"/v1/chains/default/idle{number}", deploy_form({}, content))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(put, range(count)))


def _fill(rig: Rig, host: HostHome, count: int) -> None:
    """Deploys `count` chains: idle ones, and last the chain that the benchmark updates."""
    deploy_idle_chains(rig, host, count - 1)
    host.timed("deploy", _version(rig, "first"), "--watch", "0")
    chains = host.api.get("/v1/chains")
    assert [it for it in chains if it["state"] != "live"] == []
    assert len(chains) == count


def bench_many_chains(rig: Rig, results: Results) -> None:
    """An update and `edgectl status`, whole commands, on hosts with 10 chains and with 1,000."""
    counts = (rig.count(10, 2), rig.count(1000, 3))
    numbers = itertools.count()
    hosts = {}

    def update(host: HostHome) -> float:
        return host.timed("deploy", _version(rig, f"word{next(numbers)}"), "--watch", "0")

    def status(host: HostHome) -> float:
        return host.timed("status")

    with ExitStack() as stack:
        for number, count in enumerate(counts, 2):
            host = stack.enter_context(_serving(rig, "process", "--bind", f"127.200.0.{number}"))
            _fill(rig, host, count)
            hosts[f"{count:,} chains"] = host
        few, many = hosts
        for name, time_of in (("deploy", update), ("status", status)):
            times: dict[str, Callable[[], float]] = {
                subject: partial(time_of, host) for subject, host in hosts.items()
            }
            _in_turns(rig, results, name, times)
            results.target(f"{name}: {many} / {few}", results.ratio(many, few, name), at_most=2)
