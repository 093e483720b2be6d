"""What the benchmarks share: two cores, a veth pair between two namespaces, and native tools."""

import functools
import json
import math
import os
import re
import secrets
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from edgectl.testing import Host

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
SERVICE = "198.18.0.10"
CROWD = IPv4Address("100.64.0.0")  # the first of four million clients

Server = Callable[[], AbstractContextManager[object]]
Tally = dict[str, float]


def output(*command: str | Path | int) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


class Rig(ExitStack):
    """The server under test has one core to itself, and the load generator another."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        output(
            "cargo", "build", "-q", "--release", "--locked", "--manifest-path", HERE / "Cargo.toml"
        )
        for peer in HERE.glob("peers/*.c"):
            output(
                "cc",
                "-O2",
                peer,
                "-o",
                self.folder / peer.stem,
                "-Wl,--as-needed,-z,now",
                "-lssl",
                "-lcrypto",
            )

        edge, clients = (f"edgectl-{secrets.token_hex(4)}" for _ in range(2))
        for name in (edge, clients):
            output("ip", "netns", "add", name)
            self.callback(output, "ip", "netns", "delete", name)
        self._edge = ["ip", "-n", edge]
        for command in (
            f"{clients} link add near type veth peer name far netns {edge}",
            f"{clients} link set lo up",
            f"{clients} link set near up",
            f"{clients} address add 198.18.0.1/24 dev near",
            f"{clients} route add local 198.19.0.0/16 dev lo",
            f"{clients} route add local {CROWD}/10 dev lo",
            f"{edge} link set far up",
            # A middlebox's uplink leads back to the generator, which also has a bare pair.
            f"{clients} link add back up type veth peer name up0 netns {edge}",
            f"{edge} link set up0 up",
            f"{clients} link add loop0 up type veth peer name loop1",
            f"{clients} link set loop1 up",
        ):
            output("ip", "-n", *command.split())
        cpus = sorted(os.sched_getaffinity(0))
        self._cpu = cpus[-1]
        self.server = ["ip", "netns", "exec", edge, "taskset", "-c", str(self._cpu)]
        self._client = ["ip", "netns", "exec", clients, "taskset", "-c", str(cpus[0])]

    def chain(self, *stages: object, name: str = "bench", **keys: object) -> Path:
        """A stage is a built-in's name or a whole entry."""
        entries = [{"use": stage} if isinstance(stage, str) else stage for stage in stages]
        path = self.folder / f"{name}.yaml"
        keys = {"name": name, "address": SERVICE, "stages": entries} | keys
        path.write_text(json.dumps({key: it for key, it in keys.items() if it is not None}))
        return path

    def counter(self, **keys: Any) -> Path:
        """The counter example's stages, with these keys."""
        return self.chain(
            "udp", {"source": str(ROOT / "chains/counter.c")}, listen="udp/7000", **keys
        )

    @contextmanager
    def _address(self) -> Iterator[None]:
        output(*self._edge, "address", "add", f"{SERVICE}/24", "dev", "far")
        output(*self._edge, "route", "add", "198.19.0.0/16", "via", "198.18.0.1")
        output(*self._edge, "route", "add", f"{CROWD}/10", "via", "198.18.0.1")
        try:
            yield
        finally:
            output(*self._edge, "address", "flush", "dev", "far")

    @contextmanager
    def host(
        self, chains: Path | list[Path], isolation: str, mode: str = "packets", *more: str
    ) -> Iterator[Host]:
        options = ["--interface", "far"] if mode == "packets" else ["--bind", SERVICE]
        paths = [chains] if isinstance(chains, Path) else chains
        with (
            nullcontext() if mode == "packets" else self._address(),
            Host(
                *paths,
                isolation=isolation,
                options=[*options, *more],
                prefix=self.server,
                timeout=600,
            ) as host,
        ):
            yield host

    @contextmanager
    def peers(self, *commands: Sequence[str | Path]) -> Iterator[None]:
        """Runs servers that each open one socket."""
        with self._address(), ExitStack() as stack:
            for command in commands:
                server = stack.enter_context(subprocess.Popen([*self.server, *command]))
                stack.callback(server.kill)
            deadline = time.monotonic() + 60
            while len(output(*self.server, "ss", "-Hltun").splitlines()) < len(commands):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{commands[0][0]} did not start")
                time.sleep(0.05)
            yield

    def servers(self, chains: Path | list[Path], isolations: list[str]) -> dict[str, Server]:
        """edgectl under each isolation, in both gateway modes."""
        return {
            f"{isolation}, {mode}": functools.partial(self.host, chains, isolation, mode)
            for isolation in isolations
            for mode in ("sockets", "packets")
        }

    def generator(self, name: str, *arguments: object) -> list[str]:
        return [
            *self._client,
            str(ROOT / "target/release" / name),
            *([] if name == "frame_load" else [f"{SERVICE}:7000"]),
            *map(str, arguments),
        ]

    def load(
        self, clients: int, interval_us: int, first: int = 0, count: int = 1
    ) -> list[int | None]:
        """Each client's reply time in nanoseconds, or None if it was not told this `count`."""
        command = self.generator("load", CROWD + 1 + first, clients, interval_us, f"{count}\n")
        return list(json.loads(output(*command)))

    def tally(self, name: str, *arguments: object) -> Tally:
        """What a generator reports; how `busy` the server's core was meanwhile; and how much of
        either core's time was `stolen` by the hypervisor, which puts a floor under the tails.
        """

        def seconds() -> tuple[float, float]:
            rows = {
                it.split()[0]: it.split()[1:] for it in Path("/proc/stat").read_text().splitlines()
            }
            own, tick = rows[f"cpu{self._cpu}"], os.sysconf("SC_CLK_TCK")
            return (int(own[3]) + int(own[4])) / tick, int(rows["cpu"][7]) / tick

        start, before = time.monotonic(), seconds()
        report = json.loads(output(*self.generator(name, *arguments)))
        idle, stolen = (
            (now - then) / (time.monotonic() - start)
            for now, then in zip(seconds(), before, strict=True)
        )
        report |= {"busy": 1 - idle, "stolen": stolen}
        return {key: math.inf if value is None else value for key, value in report.items()}


def in_turns(
    servers: Mapping[str, Server], measure: Callable[[], Tally], scale: float
) -> dict[str, Tally]:
    """The median of each figure over three rounds, in which the servers take turns."""
    rounds: dict[str, list[Tally]] = {name: [] for name in servers}
    for _ in range(3 if scale >= 1 else 1):
        for name, server in servers.items():
            with server():
                rounds[name].append(measure())
    return {
        name: {key: statistics.median(each[key] for each in tallies) for key in tallies[0]}
        for name, tallies in rounds.items()
    }


def show(tallies: dict[str, Tally], key: str = "rate") -> None:
    """With each one's `key` as a multiple of the first server's."""
    peer = next(iter(tallies))
    for name, it in tallies.items():
        print(
            f"{name:18} {it['rate']:8.0f}/s  median {it['median']:7.0f} us  "
            f"p75 {it['p75']:7.0f} us  p99 {it['p99']:7.0f} us  lost {it['failed']:.0f}  "
            f"server {it['busy']:4.0%} busy  generator {it['idle']:4.0%} idle  "
            f"stolen {it['stolen']:4.0%}  "
            f"{key} {it[key]:.0f} is {it[key] / tallies[peer][key]:.2f} of {peer}'s",
            flush=True,
        )


def percentile(latencies: Sequence[int | None], fraction: float) -> float:
    """In microseconds. A request that was lost counts as endless."""
    ordered = sorted(float("inf") if ns is None else ns / 1000 for ns in latencies)
    return ordered[int(len(ordered) * fraction)]


def used_kib(scale: float) -> int:
    """The whole machine's memory in use, the kernel's included, once it has settled."""
    time.sleep(3 * scale)
    Path("/proc/sys/vm/stat_refresh").write_text("1")
    fields = dict(re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    per_cpu_free = re.findall(r"count:\s+(\d+)", Path("/proc/zoneinfo").read_text())
    not_used = sum(int(fields[name]) for name in ("MemFree", "Active(file)", "Inactive(file)"))
    return int(fields["MemTotal"]) - not_used - 4 * sum(map(int, per_cpu_free))
