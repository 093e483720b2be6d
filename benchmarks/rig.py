"""The test rig that every bench_*.py file gets as its `rig` fixture.

The server under test and the load generator each have a core and a network namespace. The veth pair
`near` (clients) and `far` (server) joins the namespaces. A *peer* is another server, with which
edgectl is compared.
"""

import functools
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, TypeVar

from edgectl._internal.bench.generator import Generator, Outcome
from edgectl._internal.bench.measurement import Measurement
from edgectl._internal.bench.results import Results
from edgectl._internal.bench.traffic import Traffic
from edgectl._internal.build import bundle
from edgectl._internal.build.chain import load
from edgectl.testing import Host

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
EDGECTL = [sys.executable, "-Pm", "edgectl"]
NATIVE = ROOT / "target/release/benchmarks"  # the Rust program in src/
SERVICE = "198.18.0.10"  # the address of the server under test
CLIENT_NETWORK = IPv4Network("100.64.0.0/10")  # the clients' source addresses
_PAGE_KIB = 4

# Starts a server, which runs for the length of a `with` block.
Server = Callable[[], AbstractContextManager[Any]]
Point = TypeVar("Point")


def output(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_bundle(chain: Path) -> Path:
    """Builds a chain's file into the cache, and returns the bundle's path."""
    return bundle.seal(load(chain)).write(None)


def add_published(results: Results, system: str, name: str, unit: str, value: float) -> None:
    """Adds a figure from a paper, which the report shows beside the measured figures."""
    note = "published, from other hardware"
    results.add(Measurement(name, unit, [value], f"{system} (published)", note=note))


def _command_prefix(namespace: str, cpu: int) -> list[str]:
    """The words that make a command run in a network namespace, pinned to one CPU."""
    return ["ip", "netns", "exec", namespace, "taskset", "-c", str(cpu)]


class Rig(ExitStack):
    """Starts servers and load generators. Closing the rig deletes its namespaces and files.

    `scale` is 1 for a full run. Below 1, `count`, `seconds`, `rounds` and `points` shrink a
    benchmark.
    """

    def __init__(self, isolations: list[str], scale: float) -> None:
        super().__init__()
        self.isolations = isolations
        self.scale = scale
        # The keys of `in_both_modes` for which benchmarks record targets.
        self.subjects_with_targets: list[str] = []
        if "process" in isolations:
            self.subjects_with_targets = ["process, sockets", "process, packets"]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._server_namespace = f"edgectl-{secrets.token_hex(4)}"
        self._client_namespace = f"edgectl-{secrets.token_hex(4)}"
        client_cpu, *_, self._server_cpu = sorted(os.sched_getaffinity(0))
        self.server_prefix = _command_prefix(self._server_namespace, self._server_cpu)
        self.client_prefix = _command_prefix(self._client_namespace, client_cpu)
        self.generator = Generator(SERVICE, self.client_prefix, CLIENT_NETWORK)

    def set_up(self) -> None:
        """Builds the Rust programs, and makes the namespaces and their links."""
        # Naming the daemon's packages too lets Cargo reuse what `ci/install` has compiled.
        packages = [f"--package={it}" for it in ("benchmarks", "edged", "load")]
        manifest = f"--manifest-path={ROOT}/Cargo.toml"
        output("cargo", "build", "-q", "--release", "--locked", manifest, *packages)
        edge, clients = self._server_namespace, self._client_namespace
        for name in (edge, clients):
            output("ip", "netns", "add", name)
            self.callback(output, "ip", "netns", "delete", name)
        for command in (
            f"{clients} link add near type veth peer name far netns {edge}",
            f"{clients} link set lo up",
            f"{clients} link set near up",
            f"{clients} address add 198.18.0.1/24 dev near",
            f"{clients} route add local {CLIENT_NETWORK} dev lo",
            f"{edge} link set lo up",
            f"{edge} link set far up",
            # A middlebox's uplink, `up0`, leads back to the generator.
            f"{clients} link add back up type veth peer name up0 netns {edge}",
            f"{edge} link set up0 up",
            # A pair with no server in between, to measure the latency of the link alone.
            f"{clients} link add loop0 up type veth peer name loop1",
            f"{clients} link set loop1 up",
        ):
            output("ip", "-n", *command.split())

    def count(self, full: int, least: int = 1) -> int:
        return max(int(full * self.scale), least)

    def seconds(self, full: float) -> float:
        return max(full * self.scale, 0.05)

    def rounds(self, full: int = 3) -> int:
        return full if self.scale == 1 else 1

    def points(self, *full: Point) -> Sequence[Point]:
        """The points of a curve to measure: all in a full run, otherwise the first and last."""
        return full if self.scale == 1 else [full[0], full[-1]]

    def compile(self, name: str, *arguments: object) -> Path:
        """Compiles a C program called `name`, from `arguments` or else from peers/NAME.c."""
        arguments = arguments or (HERE / f"peers/{name}.c",)
        output("cc", "-O2", "-Wl,--as-needed,-z,now", *arguments, "-o", self.folder / name)
        return self.folder / name

    def chain(self, *stages: object, name: str = "bench", **keys: object) -> Path:
        """Writes a chain's file, and returns its path.

        Each stage is a built-in stage's name or a whole entry of `stages`. `keys` are the file's
        other keys, and a key whose value is None is left out.
        """
        entries = [{"use": stage} if isinstance(stage, str) else stage for stage in stages]
        path = self.folder / f"{name}.yaml"
        keys = {"name": name, "address": SERVICE, "stages": entries} | keys
        document = {key: value for key, value in keys.items() if value is not None}
        path.write_text(json.dumps(document))
        return path

    def counter(self, **keys: Any) -> Path:
        """Writes a chain of the counter example, which replies with its count of requests."""
        stage = {"source": str(ROOT / "chains/counter.c")}
        return self.chain("udp", stage, listen="udp/7000", **keys)

    @contextmanager
    def kernel_address(self) -> Iterator[None]:
        """Gives the service's address to the kernel, for a server that uses sockets."""
        ip = ["ip", "-n", self._server_namespace]
        output(*ip, "address", "add", f"{SERVICE}/24", "dev", "far")
        output(*ip, "route", "add", CLIENT_NETWORK, "via", "198.18.0.1")
        try:
            yield
        finally:
            output(*ip, "address", "flush", "dev", "far")

    @contextmanager
    def host(
        self,
        chains: Path | list[Path],
        isolation: str,
        mode: str = "packets",
        *more: str,
        state: Path | None = None,
    ) -> Iterator[Host]:
        """Runs edgectl on the server's core. `mode` is "packets" or "sockets".

        `more` are further options for its command line. `state` is a folder for the keys' storage,
        which then outlasts the host.
        """
        address: AbstractContextManager[None]
        if mode == "packets":
            options = ["--interface", "far", *more]
            address = nullcontext()
        else:
            options = ["--bind", SERVICE, *more]
            address = self.kernel_address()
        paths = [chains] if isinstance(chains, Path) else chains
        prefix = self.server_prefix
        if state:
            link_state = 'ln -s "$0" "$EDGECTL_HOME/state" && exec "$@"'
            prefix = ["sh", "-c", link_state, str(state), *prefix]
        with (
            address,
            Host(*paths, isolation=isolation, options=options, prefix=prefix, timeout=600) as host,
        ):
            yield host

    @contextmanager
    def peer_servers(self, *commands: Sequence[object]) -> Iterator[None]:
        """Runs the commands on the server's core, and waits until each has a listening socket."""
        with self.kernel_address(), ExitStack() as stack:
            for command in commands:
                server = stack.enter_context(
                    subprocess.Popen([*self.server_prefix, *map(str, command)])
                )
                stack.callback(server.kill)
            deadline = time.monotonic() + 60
            while len(output(*self.server_prefix, "ss", "-Hltun").splitlines()) < len(commands):
                assert time.monotonic() < deadline, f"{commands[0][0]} did not start"
                time.sleep(0.02)
            yield

    def hosts(self, chains: Path | list[Path]) -> dict[str, Server]:
        """edgectl under each isolation, in packet mode."""
        return {
            isolation: functools.partial(self.host, chains, isolation)
            for isolation in self.isolations
        }

    def in_both_modes(self, chains: Path | list[Path]) -> dict[str, Server]:
        """edgectl under each isolation, in socket mode and in packet mode."""
        return {
            f"{isolation}, {mode}": functools.partial(self.host, chains, isolation, mode)
            for isolation in self.isolations
            for mode in ("sockets", "packets")
        }

    def one_request_each(
        self, count: int, rate: float, first: int | None = None, expected_count: int = 1
    ) -> Outcome:
        """Sends one request to a counter from each of `count` clients, at `rate` a second.

        One more client goes before them, and is not timed. The clients are new, unless `first`
        gives the index of the source address to start from. A reply other than `expected_count`
        counts as lost.
        """
        generator = self.generator
        if first is not None:
            generator = Generator(SERVICE, self.client_prefix, CLIENT_NETWORK, first)
        traffic = Traffic("udp", 7000, b"hi", b"%d\n" % expected_count)
        return generator.run(traffic, seconds=count / rate, rate=rate, clients=4096, is_fresh=True)

    def run_on_client(self, *command: object) -> Any:
        """Runs a program on the generator's core, and returns the JSON that it prints."""
        return json.loads(output(*self.client_prefix, *command))

    def run_generator(self, *arguments: object) -> Any:
        """Runs one of the load generators in src/, and returns its report."""
        return self.run_on_client(NATIVE, *arguments)

    def load(self, *arguments: object) -> Outcome:
        """Like `run_generator`, for a report that is one `Outcome`. Fails if nothing answered."""
        outcome = Outcome.of(self.run_generator(*arguments))
        assert outcome.answered
        return outcome

    def run_on_server(self, *command: object) -> Any:
        """Runs a program on the server's core, and returns the JSON that it prints."""
        return json.loads(output(*self.server_prefix, *command))

    def compare_programs(
        self, results: Results, commands: Mapping[str, Sequence[object]], like: Measurement
    ) -> None:
        """Runs programs that each print one figure, in turns, for five rounds.

        `commands` are keyed by subject. `like` gives the figure's name and unit.
        """
        for name in [*commands] * self.rounds(5):
            figure = self.run_on_server(*commands[name])
            assert figure > 0
            results.add(replace(like, subject=name, rounds=[figure]))

    def idle_seconds(self) -> float:
        """How long the server's core has been idle since boot."""
        stat = Path("/proc/stat").read_text()
        row = re.findall(rf"^cpu{self._server_cpu} (.*)", stat, re.MULTILINE)[0]
        _user, _nice, _system, idle, iowait, *_ = map(int, row.split())
        return (idle + iowait) / os.sysconf("SC_CLK_TCK")

    def used_memory(self) -> int:
        """Waits for memory use to settle, and returns the bytes that the whole machine uses.

        That includes the kernel's memory, but not the page cache of files.
        """
        time.sleep(self.seconds(3))
        # This folds each CPU's pending counts into the totals of /proc/meminfo.
        Path("/proc/sys/vm/stat_refresh").write_text("1")
        kib = dict(re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text()))
        # MemFree leaves out the pages on each CPU's own free list.
        per_cpu_pages = re.findall(r"count:\s+(\d+)", Path("/proc/zoneinfo").read_text())
        unused_kib = sum(int(kib[name]) for name in ("MemFree", "Active(file)", "Inactive(file)"))
        unused_kib += _PAGE_KIB * sum(map(int, per_cpu_pages))
        return (int(kib["MemTotal"]) - unused_kib) * 1024
