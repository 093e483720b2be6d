"""What the benchmarks share: two cores, a veth pair between two namespaces, and native tools."""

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
NATIVE = ROOT / "target/release/benchmarks"
SERVICE = "198.18.0.10"
CLIENT_NETWORK = IPv4Network("100.64.0.0/10")

Server = Callable[[], AbstractContextManager[Any]]
Point = TypeVar("Point")


def output(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_bundle(chain: Path) -> Path:
    return bundle.seal(load(chain)).write(None)


def add_published(results: Results, system: str, name: str, unit: str, value: float) -> None:
    """A figure from a paper, to stand beside ours."""
    note = "published, from other hardware"
    results.add(Measurement(name, unit, [value], f"{system} (published)", note=note))


class Rig(ExitStack):
    """The server under test has one core to itself, and the load generator another."""

    def __init__(self, isolations: list[str], scale: float) -> None:
        super().__init__()
        self.isolations, self.scale = isolations, scale
        # Of `in_both_modes`, those that the targets are for.
        self.subjects_with_targets = ["process, sockets", "process, packets"] * (
            "process" in isolations
        )
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._server_namespace, self._client_namespace = (
            f"edgectl-{secrets.token_hex(4)}" for _ in range(2)
        )
        first, *_, self._server_cpu = sorted(os.sched_getaffinity(0))
        self.server_prefix = [
            "ip",
            "netns",
            "exec",
            self._server_namespace,
            "taskset",
            "-c",
            str(self._server_cpu),
        ]
        self._client_prefix = [
            "ip",
            "netns",
            "exec",
            self._client_namespace,
            "taskset",
            "-c",
            str(first),
        ]
        self.generator = Generator(SERVICE, self._client_prefix, CLIENT_NETWORK)

    def set_up(self) -> None:
        # With the daemon's packages named too, what `ci/install` has compiled is used again.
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
            f"{edge} link set far up",
            # A middlebox's uplink leads back to the generator, which also has a bare pair.
            f"{clients} link add back up type veth peer name up0 netns {edge}",
            f"{edge} link set up0 up",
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
        """Of a curve. A shrunken one has only its ends."""
        return full if self.scale == 1 else [full[0], full[-1]]

    def compile(self, name: str, *arguments: object) -> Path:
        """Compiles it from these, or else from the file of its name."""
        arguments = arguments or (HERE / f"peers/{name}.c",)
        output("cc", "-O2", "-Wl,--as-needed,-z,now", *arguments, "-o", self.folder / name)
        return self.folder / name

    def chain(self, *stages: object, name: str = "bench", **keys: object) -> Path:
        """A stage is a built-in's name or a whole entry."""
        entries = [{"use": stage} if isinstance(stage, str) else stage for stage in stages]
        path = self.folder / f"{name}.yaml"
        keys = {"name": name, "address": SERVICE, "stages": entries} | keys
        path.write_text(json.dumps({key: it for key, it in keys.items() if it is not None}))
        return path

    def counter(self, **keys: Any) -> Path:
        """The counter example's stages, with these keys."""
        stage = {"source": str(ROOT / "chains/counter.c")}
        return self.chain("udp", stage, listen="udp/7000", **keys)

    @contextmanager
    def _kernel_address(self) -> Iterator[None]:
        ip = ["ip", "-n", self._server_namespace]
        output(*ip, "address", "add", f"{SERVICE}/24", "dev", "far")
        output(*ip, "route", "add", CLIENT_NETWORK, "via", "198.18.0.1")
        try:
            yield
        finally:
            output(*ip, "address", "flush", "dev", "far")

    @contextmanager
    def host(
        self, chains: Path | list[Path], isolation: str, mode: str = "packets", *more: str
    ) -> Iterator[Host]:
        options = [*(["--interface", "far"] if mode == "packets" else ["--bind", SERVICE]), *more]
        paths = [chains] if isinstance(chains, Path) else chains
        with (
            nullcontext() if mode == "packets" else self._kernel_address(),
            Host(
                *paths, isolation=isolation, options=options, prefix=self.server_prefix, timeout=600
            ) as it,
        ):
            yield it

    @contextmanager
    def peer_servers(self, *commands: Sequence[object]) -> Iterator[None]:
        """Runs servers that each open one socket."""
        with self._kernel_address(), ExitStack() as stack:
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
        return {it: functools.partial(self.host, chains, it) for it in self.isolations}

    def in_both_modes(self, chains: Path | list[Path]) -> dict[str, Server]:
        return {
            f"{isolation}, {mode}": functools.partial(self.host, chains, isolation, mode)
            for isolation in self.isolations
            for mode in ("sockets", "packets")
        }

    def one_request_each(
        self, count: int, rate: float, first: int | None = None, expected_count: int = 1
    ) -> Outcome:
        """So many of a counter's clients ask once each, after one that is not timed."""
        generator = (
            self.generator
            if first is None
            else Generator(SERVICE, self._client_prefix, CLIENT_NETWORK, first)
        )
        traffic = Traffic("udp", 7000, b"hi", b"%d\n" % expected_count)
        return generator.run(traffic, seconds=count / rate, rate=rate, clients=4096, is_fresh=True)

    def run_on_client(self, *command: object) -> Any:
        """Runs a program that prints JSON, on the clients' side."""
        return json.loads(output(*self._client_prefix, *command))

    def run_generator(self, *arguments: object) -> Any:
        """Runs one of the generators in src/."""
        return self.run_on_client(NATIVE, *arguments)

    def load(self, *arguments: object) -> Outcome:
        outcome = Outcome.of(self.run_generator(*arguments))
        assert outcome.answered
        return outcome

    def run_on_server(self, *command: object) -> Any:
        """Runs a program that times itself, on the server's core."""
        return json.loads(output(*self.server_prefix, *command))

    def compare_programs(
        self, results: Results, commands: Mapping[str, Sequence[object]], like: Measurement
    ) -> None:
        """Five rounds in turns of programs that each print one figure."""
        for name in [*commands] * self.rounds(5):
            figure = self.run_on_server(*commands[name])
            assert figure > 0
            results.add(replace(like, subject=name, rounds=[figure]))

    def idle_seconds(self) -> float:
        """Of the server's core."""
        row = re.findall(
            rf"^cpu{self._server_cpu} (.*)", Path("/proc/stat").read_text(), re.MULTILINE
        )
        return sum(map(int, row[0].split()[3:5])) / os.sysconf("SC_CLK_TCK")

    def used_memory(self) -> int:
        """The whole machine's, the kernel's included, once it has settled."""
        time.sleep(self.seconds(3))
        Path("/proc/sys/vm/stat_refresh").write_text("1")
        fields = dict(re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text()))
        per_cpu_free = re.findall(r"count:\s+(\d+)", Path("/proc/zoneinfo").read_text())
        not_used = sum(int(fields[name]) for name in ("MemFree", "Active(file)", "Inactive(file)"))
        return (int(fields["MemTotal"]) - not_used - 4 * sum(map(int, per_cpu_free))) << 10
