import ctypes
import os
import platform
import secrets
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from edgectl.testing import Client

ROOT = Path(__file__).parent.parent
STAGES = ROOT / "tests/stages"
ON_ARM = platform.machine() == "aarch64"
ISOLATIONS = ["process", "kvm", "firecracker", "unikraft"]
REUSED = ISOLATIONS[:2]
MICRO_VMS = ISOLATIONS[2:]
STAND_IN = {"EDGECTL_FIRECRACKER": str(ROOT / "tests/stand_in/firecracker"), "EDGECTL_JAILER": ""}
TIMEOUT = float(os.environ.get("EDGECTL_TEST_TIMEOUT", "5"))
BRIEF = bool(os.environ.get("EDGECTL_TEST_BRIEF"))
SERVICE = {4: "198.18.0.10", 6: "2001:db8::10"}


def need(condition, reason, obtainable=True):
    """Skips without `condition`; but in CI, lacking what it could have had is a failure."""
    if not condition:
        (pytest.fail if obtainable and os.environ.get("CI") else pytest.skip)(reason)


def repeats(count):
    return count // 5 if BRIEF else count


def under(*isolations):
    """Marks a test that applies only to these."""
    return pytest.mark.parametrize("isolation", isolations, indirect=True)


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout * TIMEOUT / 5
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


def row(host, index=0):
    return host.status()["chains"][index]


def console(host):
    """What a board has printed."""
    return (host.home / "stderr").read_text()


def board_counts(host):
    lines = [it for it in console(host).split("\n")[:-1] if it.startswith("counts: ")]
    pairs = (word.split("=") for line in lines[-1:] for word in line.split()[1:])
    return {name: int(count) for name, count in pairs}


def spin(host, client):
    """Sets spin.c looping. A microVM's reply would leave only when its handler ends."""
    before = row(host)["messages_in"]
    client.send(b"spin")
    if row(host)["isolation"] in REUSED:
        assert client.receive() == b"spinning"
    eventually(lambda: row(host)["messages_in"] > before)


def assert_silent(client, timeout=0.2):
    with pytest.raises(TimeoutError):
        client.receive(timeout)


def read(sock, count=None):
    """That many bytes of a stream, or all of it."""
    data = bytearray()
    while len(data) != count and (part := sock.recv(count - len(data) if count else 1 << 20)):
        data += part
    return bytes(data)


def exchange(sock, data):
    """Sends all of it and half-closes, while reading all that comes back."""

    def send():
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        answer = read(sock)
        sending.result()
    return answer


def tool(*command, status=0, input=b""):
    """Runs a program that is not ours, and returns all that it printed."""
    program = command[4] if command[:3] == ("ip", "netns", "exec") else command[0]
    need(shutil.which(program), f"{program} is not installed")
    done = subprocess.run(
        list(map(str, command)),
        input=input,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=40 * TIMEOUT,
    )
    assert status is None or done.returncode == status, done.stdout
    return done.stdout.decode(errors="replace")


def children(pid):
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return [int(word) for word in found.stdout.split()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def line_of(file, comment):
    """`file:line` of the line in a test stage that ends with this comment."""
    lines = (STAGES / file).read_text().splitlines()
    return f"{file}:{next(n for n, text in enumerate(lines, 1) if f'/* {comment} */' in text)}"


class Link(ExitStack):
    """Two network namespaces joined by a veth pair, with its default offloads."""

    def __init__(self):
        super().__init__()
        self.edge, self.clients = (f"edgectl-{secrets.token_hex(4)}" for _ in range(2))
        for name in (self.edge, self.clients):
            subprocess.run(["ip", "netns", "add", name], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        self.ip(f"link add near type veth peer name far netns {self.edge}")
        self.ip("link set far up", self.edge)
        self.ip("link set lo up", self.edge)
        self.ip("link set near up")
        for n in (1, 2):
            self.ip(f"address add 198.18.0.{n}/24 dev near")
            self.ip(f"address add 2001:db8::{n}/64 dev near nodad")
        self.serving = {"options": ["--interface", "far"], "prefix": self.prefix(self.edge)}

    def prefix(self, namespace=None):
        return ["ip", "netns", "exec", namespace or self.clients]

    def ip(self, command, namespace=None):
        subprocess.run(["ip", "-n", namespace or self.clients, *command.split()], check=True)

    def run(self, command):
        subprocess.run([*self.prefix(), *command.split()], check=True)

    @contextmanager
    def inside(self, namespace):
        setns = ctypes.CDLL(None).setns
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", namespace).open() as there,
        ):
            assert setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                setns(home.fileno(), 0)

    def socket(self, *arguments, namespace=None):
        """A socket on the clients' side, unless told otherwise."""
        with self.inside(namespace or self.clients):
            return self.enter_context(socket.socket(*arguments))

    def client(self, version=4, number=1, port=7000):
        sock = self.socket(socket.AF_INET if version == 4 else socket.AF_INET6, socket.SOCK_DGRAM)
        sock.bind((f"198.18.0.{number}" if version == 4 else f"2001:db8::{number}", 0))
        sock.connect((SERVICE[version], port))
        return Client(sock)

    def connect(self, port=7000, version=4, number=1):
        sock = self.socket(socket.AF_INET if version == 4 else socket.AF_INET6)
        sock.settimeout(4 * TIMEOUT)
        sock.bind((f"198.18.0.{number}" if version == 4 else f"2001:db8::{number}", 0))
        sock.connect((SERVICE[version], port))
        return sock

    def raw(self, namespace=None):
        sock = self.socket(socket.AF_PACKET, socket.SOCK_RAW, 0, namespace=namespace)
        sock.bind(("near", 3))  # every protocol
        return sock


class Wire(Link):
    """The same, and a third namespace beyond the edge's `up0`, with the addresses of `SERVICE`."""

    def __init__(self):
        super().__init__()
        self.remote = f"edgectl-{secrets.token_hex(4)}"
        subprocess.run(["ip", "netns", "add", self.remote], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", self.remote], check=True)
        self.ip(f"link add near type veth peer name up0 netns {self.edge}", self.remote)
        self.ip("link set up0 up", self.edge)
        self.ip("link set near up", self.remote)
        self.ip(f"address add {SERVICE[4]}/24 dev near", self.remote)
        self.ip(f"address add {SERVICE[6]}/64 dev near nodad", self.remote)

    def between(self, *options, kind=""):
        """`serve`'s settings for a host between the two."""
        options = ["--interface", f"{kind}far", "--uplink", f"{kind}up0", *map(str, options)]
        return {"options": options, "prefix": self.prefix(self.edge)}

    def server(self, port=7000, kind=socket.SOCK_DGRAM):
        """A socket at the remote end, for both versions."""
        sock = self.socket(socket.AF_INET6, kind, namespace=self.remote)
        sock.settimeout(TIMEOUT)
        sock.bind(("::", port))
        if kind == socket.SOCK_STREAM:
            sock.listen()
        return sock


def there_and_back(client, server, data=b"hi"):
    client.send(data)
    got, source = server.recvfrom(1 << 16)
    server.sendto(got, source)
    assert client.receive() == got
    return got


def is_dropped(host, client, reason="filtered", index=0):
    """Sends a datagram, and waits until the chain has counted it."""
    before = row(host, index)["drops"][reason]
    client.send(b"hi")
    return eventually(lambda: row(host, index)["drops"][reason] == before + 1)
