"""A write that was acknowledged outlasts a kill, a full disk and a power cut, and is never torn."""

import functools
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from hosts import Edgectl, bundled, loopback
from in_lab import boots_lab
from program_hosts import PYTHON_LIBRARY, SERVERS
from stored_writes import KEYS, LARGE_PART, PORT, Clients, Write, kept, plan
from support import ON_ARM, ROOT, STAGES, TIMEOUT, children, need, tool

SEED = int(os.environ.get("EDGECTL_TEST_SEED", "1"))
SERVER_STAGES = {
    "stage": [{"use": "http"}, {"source": str(STAGES / "stored_writes.c")}],
    "program": [
        {
            "program": ["/usr/bin/python3", "/app.py"],
            "files": {"/app.py": str(SERVERS / "stored_writes.py"), PYTHON_LIBRARY: PYTHON_LIBRARY},
            "exclude": [f"{PYTHON_LIBRARY}/test"],
        }
    ],
}
FULL_DISK_ERRORS = {"stage": "FWP_FULL", "program": "database or disk is full"}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """Gives the bundles of a front chain and of these servers behind it."""

    def build(**keys):
        path = tmp_path_factory.mktemp("chain") / "chain0.yaml"
        path.write_text(json.dumps({"pool": {"warm": 2}, **keys}))
        return bundled(path, "process")

    @functools.cache
    def server(name):
        need(name != "program" or not ON_ARM, "programs need x86-64", obtainable=False)
        keys = {"instance": "per-key", "storage": "64MiB", "cpu_limit": "60s"}  # the lab VM is slow
        return build(name=name, stages=SERVER_STAGES[name], **keys)

    routes = [{"path": f"/{it}", "backend": it, "key": {"segment": 2}} for it in SERVER_STAGES]
    front = build(
        name="front",
        listen=f"tcp/{PORT}",
        backends={it: f"chain://{it}" for it in SERVER_STAGES},
        stages=[{"use": "tcp"}, {"use": "http"}, {"use": "route", "with": {"routes": routes}}],
    )
    return lambda *names: [front, *map(server, names)]


@pytest.fixture(params=SERVER_STAGES)
def server(request):
    return request.param


@pytest.fixture
def clients():
    return Clients(loopback(), 4 * TIMEOUT)


@pytest.fixture
def host(tmp_path, bundles, server, clients):
    """A host that is not started yet, and that keeps its storage when it is started again."""
    options = ["--isolation=process", "--workers=2", f"--bind={clients.address}"]
    with Edgectl(tmp_path / "home", ["run", *options, *bundles(server)]) as host:
        yield host
    print(host.log.read_text()[-20_000:], file=sys.stderr)


def write_until_killed(host, clients, writes, count, delay):
    """Kills the host `delay` seconds after that many writes. Returns the acknowledged writes."""
    acknowledged, lock, killed = set(), threading.Lock(), threading.Event()

    def acknowledge(write):
        with lock:
            acknowledged.add(write)
            is_last = len(acknowledged) == count
        if is_last:  # the other clients carry on
            time.sleep(delay)
            killed.set()
            host.kill()

    clients.write(writes, acknowledge, killed.is_set)
    assert killed.is_set()
    return acknowledged


def test_a_host_that_is_killed_keeps_each_acknowledged_write_whole(host, server, clients):
    rng = random.Random(SEED)
    # A kill also takes the writes that are in flight, so the plan has some to spare.
    writes = plan([server], 3000, SEED)
    unsent, promised = iter(writes), set()
    points = [0, *sorted(rng.sample(range(1, 1000), 11)), 1000]
    host.start()
    for earlier, point in itertools.pairwise(points):
        promised |= write_until_killed(host, clients, unsent, point - earlier, rng.random() / 500)
        host.start()
        found = kept(clients.listings([server]), writes)
        assert not promised - found
        promised = found  # what a client has read must stay too
    assert len(promised) >= 1000


def test_a_full_disk_fails_the_write_and_loses_nothing(host, server, clients):
    need(os.geteuid() == 0, "mounting needs root")
    (disk := host.home / "state").mkdir()
    tool("mount", "-t", "tmpfs", "-o", "size=24m", "edgectl", disk)
    host.callback(tool, "umount", "--lazy", disk)
    host.start()
    writes = plan([server], 40, SEED)
    promised = set()
    clients.write(iter(writes), promised.add)

    def write_large(key):
        writes.append(write := Write(server, key, len(writes), 4, LARGE_PART))
        status, body = clients.request("POST", write.path)
        if status == 200:
            promised.add(write)
        return status, body

    def assert_holds_just_the_acknowledged_writes():
        assert kept(clients.listings([server]), writes) == promised

    with (ballast := disk / "ballast").open("wb") as file:
        space = os.statvfs(disk)
        os.posix_fallocate(file.fileno(), 0, space.f_bavail * space.f_frsize)
    time.sleep(0.1)  # a program relies for 20 ms on what the host has told it of the disk's room
    for key in KEYS:
        # The store's files may have some room left within them.
        answers = (write_large(key) for _ in range(100))
        assert next(it for it in answers if it[0] != 200) == (507, FULL_DISK_ERRORS[server])
    assert_holds_just_the_acknowledged_writes()

    ballast.unlink()
    assert [write_large(key)[0] for key in KEYS] == [200] * len(KEYS)
    assert_holds_just_the_acknowledged_writes()
    host.kill()
    host.start()
    assert_holds_just_the_acknowledged_writes()


@contextmanager
def booted(disk, bundles, count):
    """Runs power_cut_guest.py in the lab VM. Yields lab.py's process, and the guest's listings."""
    guest = [ROOT / "tests/power_cut_guest.py", ",".join(SERVER_STAGES), str(count), str(SEED)]
    command = [sys.executable, ROOT / "ci/lab.py", "--disk", disk, "--", sys.executable, *guest]
    with subprocess.Popen([*command, *bundles], stdout=subprocess.PIPE, text=True) as lab:
        try:
            listings = lab.stdout.readline()
            assert listings, "the host in the lab VM gave no listings"
            yield lab, json.loads(listings)
        finally:
            lab.terminate()


@boots_lab
def test_a_power_cut_keeps_each_acknowledged_write_whole(tmp_path, bundles):
    """Unlike a kill, this loses the page cache, so it shows that the store syncs."""
    disk, chains = tmp_path / "disk", bundles(*SERVER_STAGES)
    tool("mkfs.ext4", "-q", disk, "256M")
    writes = plan(list(SERVER_STAGES), 5000, SEED)

    with booted(disk, chains, len(writes)) as (lab, _):
        (qemu,) = children(lab.pid)
        lines = [lab.stdout.readline() for _ in range(random.Random(SEED).randint(100, 200))]
        os.kill(qemu, signal.SIGKILL)
        lines += lab.stdout.readlines()
    # The cut may have torn the last line.
    promised = {writes[int(line)] for line in lines if line.endswith("\n")}
    assert 100 <= len(promised) < len(writes)
    assert {it.server for it in promised} == set(SERVER_STAGES)

    with booted(disk, chains, 0) as (_, listings):
        assert not promised - kept(listings, writes)
