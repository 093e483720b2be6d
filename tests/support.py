import os
import platform
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import programs
import pytest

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
    """Skips without `condition`, which may be what `shutil.which` gave for a program."""
    if not condition or programs.is_placeholder(condition):
        programs.lack(reason, obtainable)


def copy_examples(folder):
    """Copies chains/, without what a build of the Rust example has left there."""
    built = shutil.ignore_patterns("target", ".edgectl")
    return shutil.copytree(ROOT / "chains", folder, ignore=built, dirs_exist_ok=True)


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
    def parent(stat):
        with suppress(OSError):  # the process has ended
            return int(stat.read_bytes().rpartition(b")")[2].split()[1])

    processes = sorted(int(it.name) for it in Path("/proc").iterdir() if it.name.isdecimal())
    return [it for it in processes if parent(Path(f"/proc/{it}/stat")) == pid]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def line_of(file, comment):
    """`file:line` of the line in a test stage that ends with this comment."""
    lines = (STAGES / file).read_text().splitlines()
    return f"{file}:{next(n for n, text in enumerate(lines, 1) if f'/* {comment} */' in text)}"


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


def built(folder):
    """Builds the chain in a folder as a user would. Returns the bundle, and the error output."""
    command = [sys.executable, "-Pm", "edgectl", "build", ".", "-o", "a.bundle"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "a.bundle", done.stderr
