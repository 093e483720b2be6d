"""Unmodified Flask, Node and Go servers, with a fresh instance for each connection."""

import functools
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from rig import HERE, Rig, Server, build_bundle, output

from edgectl._internal.bench.results import Results
from edgectl._internal.bench.traffic import Traffic
from edgectl.testing import Measurement

PROGRAMS = HERE / "programs"
PORT = 8000
CLIENTS = 4
PYTHON = "/usr/bin/python3"  # Debian's, which has Flask
FLASK_PACKAGES = ("flask", "werkzeug", "jinja2", "markupsafe", "itsdangerous", "click", "blinker")


@dataclass(frozen=True)
class Program:
    name: str
    command: list[str]  # without its last argument, the port
    files: list[Path]  # each at the same path in the guest
    warm_ups: int  # requests for `/` before the snapshot


def program(rig: Rig, name: str) -> Program:
    if name == "flask":
        packages = Path("/usr/lib/python3/dist-packages")
        library = output(PYTHON, "-c", "import os; print(os.path.dirname(os.__file__))").strip()
        files = [PROGRAMS / "app.py", Path(library)]
        files += filter(Path.exists, (packages / package for package in FLASK_PACKAGES))
        return Program(name, [PYTHON, str(PROGRAMS / "app.py")], files, 200)
    if name == "node":
        command = [str(shutil.which("node")), str(PROGRAMS / "app.js")]
        return Program(name, command, [PROGRAMS / "app.js"], rig.count(10_000))
    server = rig.folder / "go-server"
    if not server.exists():
        output("go", "build", "-o", server, PROGRAMS / "app.go")
    return Program(name, [str(server)], [server], 200)


def bundle_of(rig: Rig, program: Program, *warm_up: object, **keys: Any) -> Path:
    stage = {
        "program": [*program.command, str(PORT)],
        "files": {str(path): str(path) for path in program.files},
        "warm_up": [*warm_up, {"path": "/", "times": program.warm_ups}],
    }
    return build_bundle(rig.chain("tcp", stage, listen=f"tcp/{PORT}", **keys))


def request(path: str, expected: str) -> Traffic:
    head = f"GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
    return Traffic("tcp", PORT, head.encode(), expected.encode(), is_http=True)


def shared_and_fresh(rig: Rig, program: Program, bundle: Path) -> dict[str, Server]:
    servers: dict[str, Server] = {"shared": lambda: rig.peer_servers([*program.command, PORT])}
    for isolation in rig.isolations:
        servers[isolation] = functools.partial(rig.host, bundle, isolation, "sockets")
    return servers


def under_gvisor(rig: Rig) -> str:
    """The words that run a command under gVisor."""
    # Without `--rootless`, `runsc do` makes a network of its own, whatever `--network` says.
    return (
        f"setpriv --pdeathsig KILL env TMPDIR={rig.folder} runsc --rootless "
        f"--ignore-cgroups --network=host --root={rig.folder}/runsc do --quiet"
    )


def started_for_each(rig: Rig, program: Program) -> dict[str, Server]:
    sandboxes = {
        "bubblewrap": "bwrap --unshare-all --share-net --die-with-parent --ro-bind / / --dev /dev",
        "gVisor": under_gvisor(rig),
    }
    launcher = [sys.executable, PROGRAMS / "start_each.py", PORT]
    return {
        name: functools.partial(rig.peer_servers, [*launcher, *sandbox.split(), *program.command])
        for name, sandbox in sandboxes.items()
    }


@pytest.mark.parametrize("name", ["flask", "node", "go"])
def bench_program(rig: Rig, results: Results, name: str) -> None:
    """A small response on a new connection, 4 clients at a time, in socket mode. The peers are the
    same program shared by all clients; forked for each connection, for Flask; and started for each
    under bubblewrap and gVisor, one at a time. The processor time is all that the server's core
    used. Each server first has 3 s of the same load, and edgectl's replies show a fresh instance.
    """
    served = program(rig, name)
    servers = shared_and_fresh(rig, served, bundle_of(rig, served))
    if name == "flask":
        servers["forked"] = lambda: rig.peer_servers([*served.command, PORT, "fork"])
    slow_servers = started_for_each(rig, served)

    for subject, server in [*servers.items()] * rig.rounds(5) + [*slow_servers.items()]:
        expected = f"hello {served.warm_ups + 1}\n" if subject in rig.isolations else "hello"
        load = functools.partial(
            rig.generator.run, request("/", expected), is_fresh=True, timeout=30
        )
        with server():
            is_slow = subject in slow_servers
            if not is_slow:
                load(seconds=rig.seconds(3), clients=CLIENTS)
            seconds = max(rig.seconds(4), 3 if is_slow else 0.2)
            with rig.generator.prepared(
                request("/", expected),
                seconds=seconds,
                clients=1 if is_slow else CLIENTS,
                is_fresh=True,
                timeout=30,
            ) as prepared:
                start, idle = time.monotonic(), rig.idle_seconds()
                outcome = prepared.run()
                busy = time.monotonic() - start - (rig.idle_seconds() - idle)
        assert outcome.answered, outcome.problem
        results.add(outcome.rate("requests", subject=subject))
        results.add(Measurement("processor time", "us", [1e6 * busy / outcome.answered], subject))

    if "process" in rig.isolations:
        ratio = results.ratio("process", "shared", "processor time")
        results.target("process / shared", ratio, at_most=1.5 if name == "flask" else 2.5)
        if name == "flask":
            ratio = results.ratio("process", "forked", "requests")
            results.target("process / forked, in requests", ratio, at_least=5)


@pytest.mark.parametrize("name", ["flask", "go"])
def bench_computing_program(rig: Rig, results: Results, name: str) -> None:
    """The latency of a request that computes for about 10 ms, with one client at a time, each on a
    new connection. The peer is the same program, shared by all clients.
    """
    served = program(rig, name)

    def latency(steps: int, seconds: float) -> Measurement:
        traffic = request(f"/compute/{steps}", "hello")
        outcome = rig.generator.run(traffic, seconds=max(seconds, 0.2), clients=1, is_fresh=True)
        assert outcome.answered, outcome.problem
        return outcome.latency()

    steps = 100_000
    with rig.peer_servers([*served.command, PORT]):
        for _ in range(3):
            steps = int(steps * 10_000 / latency(steps, rig.seconds(0.5)).value)

    def measure(_: object) -> Iterator[Measurement]:
        latency(steps, rig.seconds(0.5))
        yield latency(steps, rig.seconds(2))

    bundle = bundle_of(rig, served, {"path": f"/compute/{steps}", "times": 10})
    results.in_turns(shared_and_fresh(rig, served, bundle), measure, rig.rounds(7))
    if "process" in rig.isolations:
        ratio = results.ratio("process", "shared", "latency")
        results.target("process / shared", ratio, at_most=1.05)


def bench_idle_programs(rig: Rig, results: Results) -> None:
    """The memory of 10,000 idle Flask instances, each of which has served a request, with the
    host's own and the kernel's. Each client then sends a second request, whose reply shows that it
    has its own instance still.
    """
    served = program(rig, "flask")
    bundle = bundle_of(rig, served, instance="per-client", idle_timeout="1h")
    count = rig.count(10_000, 20)
    for isolation in rig.isolations:
        rate = 300 if isolation == "process" else 100
        before = rig.used_memory()
        with rig.host(bundle, isolation, "sockets"):
            first = rig.generator.used
            for number in (1, 2):
                rig.generator.used = first
                traffic = request("/", f"hello {served.warm_ups + number}\n")
                outcome = rig.generator.run(
                    traffic,
                    seconds=count / rate,
                    rate=rate,
                    clients=4096,
                    is_fresh=True,
                    timeout=30,
                )
                assert outcome.answered >= count, outcome.problem
                results.add(outcome.latency(f"request {number}", subject=isolation))
                if number == 1:
                    used = rig.used_memory() - before
        results.add(Measurement("memory", "B", [used], isolation))
        if isolation == "process":
            results.target("process: GiB", used / 2**30, at_most=2)
