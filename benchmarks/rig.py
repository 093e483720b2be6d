"""What the benchmarks share: two cores, a veth pair between two namespaces, and native tools."""

import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address
from pathlib import Path

from edgectl.testing import Host

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
SERVICE = "198.18.0.10"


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
            output("cc", "-O2", "-Wall", "-Wextra", "-Werror", peer, "-o", self.folder / peer.stem)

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
            f"{edge} link set far up",
        ):
            output("ip", "-n", *command.split())
        cpus = sorted(os.sched_getaffinity(0))
        self.server = ["ip", "netns", "exec", edge, "taskset", "-c", str(cpus[-1])]
        self._client = ["ip", "netns", "exec", clients, "taskset", "-c", str(cpus[0])]

    def counter(self, **keys: object) -> Path:
        """The counter example's stages, with these keys."""
        stages = [{"use": "udp"}, {"source": str(ROOT / "chains/counter.c")}]
        chain = {"name": "counter", "address": SERVICE, "listen": "udp/7000", "stages": stages}
        path = self.folder / "chain.yaml"
        path.write_text(json.dumps(chain | keys))
        return path

    def host(self, chain: Path, isolation: str) -> Host:
        return Host(chain, isolation=isolation, options=["--interface", "far"], prefix=self.server)

    @contextmanager
    def peer(self, mode: str) -> Iterator[None]:
        output(*self._edge, "address", "add", f"{SERVICE}/24", "dev", "far")
        output(*self._edge, "route", "add", "198.19.0.0/16", "via", "198.18.0.1")
        command = [*self.server, str(self.folder / "udp_server"), mode]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                server.stdout.readline()
                yield
            finally:
                server.kill()
                output(*self._edge, "address", "flush", "dev", "far")

    def load(self, clients: int, interval_us: int, first: int = 0) -> list[int | None]:
        """Each new client's first-reply time in nanoseconds, or None if it got none."""
        source = str(IPv4Address("198.19.0.1") + first)
        arguments = (f"{SERVICE}:7000", source, clients, interval_us, "1\n")
        return list(json.loads(output(*self._client, ROOT / "target/release/load", *arguments)))
