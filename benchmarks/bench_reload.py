"""A reload under load, beside a stop and start, and beside nginx's binary upgrade."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench_deploys import HostHome, deploy_idle_chains
from bench_web import SITE
from rig import CLIENT_NETWORK, EDGECTL, HERE, SERVICE, Rig, output

from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement

PORT = 7080
# The subjects
ALONE = "left alone"
RELOAD = "reload"
RESTART = "stop and start"
UPGRADE = "nginx's binary upgrade"

NGINX = f"""
user root; pid nginx.pid; worker_rlimit_nofile 16384;
events {{ worker_connections 16000; }}
http {{ access_log off; server {{ listen {PORT} backlog=4096; root .; }} }}
"""


def _wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)


class Serve(ExitStack):
    """`edgectl serve` in socket mode, which keeps its chains when it is stopped and started."""

    def __init__(self, rig: Rig, isolation: str) -> None:
        super().__init__()
        self.home = HostHome(rig.folder / f"home{time.monotonic_ns()}")
        options = ["--isolation", isolation, "--bind", SERVICE]
        self._command = [*rig.server_prefix, *EDGECTL, "serve", *options]

    def start(self) -> None:
        process = subprocess.Popen(
            self._command, env=self.home.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.enter_context(process)
        self.callback(process.terminate)
        assert process.stdout
        assert process.stdout.readline(), "the host did not start"

    def restart(self) -> None:
        self.close()
        self.start()

    def reload(self) -> None:
        daemon = self.home.api.status()["pid"]
        self.home.timed("reload")
        assert self.home.api.status()["pid"] != daemon


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@contextmanager
def _nginx(rig: Rig) -> Iterator[Callable[[], None]]:
    """Runs nginx, and gives a function that upgrades it once.

    nginx only upgrades as a daemon, and only if it was started by its full path.
    """
    (rig.folder / "index.html").write_bytes((SITE / "index.html").read_bytes())
    (rig.folder / "nginx.conf").write_text(NGINX)
    pid_file, masters = rig.folder / "nginx.pid", []

    def await_master() -> None:
        def master() -> str:
            text = pid_file.read_text() if pid_file.exists() else ""
            return text if text and int(text) not in masters else ""

        _wait_until(master)
        masters.append(int(master()))

    def upgrade() -> None:
        os.kill(masters[0], signal.SIGUSR2)
        await_master()
        os.kill(masters[0], signal.SIGQUIT)
        _wait_until(lambda: not _is_running(masters[0]))

    options = ["-p", rig.folder, "-c", "nginx.conf", "-e", "nginx.log"]
    output(*rig.server_prefix, shutil.which("nginx"), *options)
    try:
        await_master()
        yield upgrade
    finally:
        for pid in filter(_is_running, masters):
            os.kill(pid, signal.SIGTERM)
        _wait_until(lambda: not any(map(_is_running, masters)))


class Probes:
    """Runs loads/probing_crowd.c, and records its reports."""

    def __init__(self, rig: Rig, results: Results) -> None:
        self.rig, self.results = rig, results
        self._program = rig.compile("probing_crowd", HERE / "loads/probing_crowd.c")
        # Each run has its own source addresses, above those of the parked clients.
        sources = [CLIENT_NETWORK[first] for first in range(1 << 21, 1 << 22, 1 << 17)]
        self._sources = itertools.cycle(sources)

    def measure(self, subject: str, event: Callable[[], object]) -> None:
        """Opens the connections, lets the server settle, and probes throughout `event`."""
        rig, pipe = self.rig, subprocess.PIPE
        arguments = (self._program, next(self._sources), SERVICE, PORT, rig.count(10_000))
        command = [*rig.client_prefix, *map(str, arguments)]
        # The last load's sockets and sandboxes hold descriptors for a while, which the crowd needs.
        time.sleep(rig.seconds(10))
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as load:
            assert load.stdin
            assert load.stdout
            assert load.stdout.readline(), "the crowd did not connect"
            time.sleep(rig.seconds(10))
            load.stdin.write("\n")
            time.sleep(rig.seconds(1))
            start = time.monotonic()
            event()
            took_us = 1e6 * (time.monotonic() - start)
            time.sleep(rig.seconds(2))
            report = json.loads(load.communicate()[0])
        assert report["answered"]
        for name, unit, value in (
            ("longest pause", "us", max(report["kept_pause_us"], report["new_pause_us"])),
            ("the same, on open connections", "us", report["kept_pause_us"]),
            ("the same, on new connections", "us", report["new_pause_us"]),
            ("failed requests", "", report["failed"]),
            ("connections ended", "", report["ended"]),
            ("time until done", "us", took_us),
        ):
            self.results.add(Measurement(name, unit, [value], subject))


def bench_reload(rig: Rig, results: Results) -> None:
    """A host in socket mode has 200 chains, 100,000 parked clients of a counter, and 10,000 open
    HTTP connections. One probe asks on those connections in turn, and another on new ones, each a
    millisecond after its last reply. A pause is the time between two of a probe's replies. nginx
    has the same connections and probes, but nothing in place of the chains and the parked clients.
    """
    probes, parked, forgotten = Probes(rig, results), rig.count(100_000), 0
    static = {"use": "static", "with": {"root": str(SITE)}}
    chains = [
        rig.counter(name="counter", idle_timeout="1h", max_clients=200_000),
        rig.chain("tcp", "http", static, name="web", listen=f"tcp/{PORT}"),
    ]
    rate = 10_000 if rig.isolations[0] == "process" else 5000
    with rig.kernel_address(), Serve(rig, rig.isolations[0]) as host:
        host.start()
        deploy_idle_chains(rig, host.home, rig.count(200, 3) - len(chains))
        for chain in chains:
            host.home.timed("deploy", chain, "--watch", "0")
        for _ in range(rig.rounds()):
            arrived = rig.one_request_each(parked, rate, first=0)
            assert arrived.answered, arrived.problem
            probes.measure(ALONE, partial(time.sleep, rig.seconds(5)))
            probes.measure(RELOAD, host.reload)
            returned = rig.one_request_each(parked, rate, first=0, expected_count=2)
            forgotten += max(arrived.answered - returned.answered, 0)
            probes.measure(RESTART, host.restart)
            host.close()
            with _nginx(rig) as upgrade:
                probes.measure(UPGRADE, upgrade)
            host.start()

    for name in ("failed requests", "connections ended"):
        results.target(f"{RELOAD}: {name}", sum(results.get(RELOAD, name).rounds), at_most=0)
    results.target(f"{RELOAD}: parked clients lost or told otherwise", forgotten, at_most=0)
    ratio = results.ratio(RELOAD, RESTART, "longest pause")
    results.target(f"{RELOAD} / {RESTART}: longest pause", ratio, at_most=0.1)
