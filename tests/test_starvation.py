"""A host that runs out of descriptors, processes, memory or disk."""

import errno
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from hosts import Traffic, bundled
from support import REUSED, TIMEOUT, eventually, need, read, row, under

DESCRIPTORS = 512
FEW_DESCRIPTORS = ["prlimit", f"--nofile={DESCRIPTORS}"]
# The host's state is on a small disk that only it can see.
SMALL_DISK = (
    'mkdir "$EDGECTL_HOME/state" && mount -t tmpfs -o size=24m edgectl "$EDGECTL_HOME/state"'
)


def confinement():
    """A prefix that gives the host few descriptors and a small disk."""
    prefix = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    can_unshare = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    need(can_unshare, "a disk of its own needs root, or user namespaces")
    return [*prefix, "sh", "-c", f'{SMALL_DISK} && exec "$@"', "sh", *FEW_DESCRIPTORS]


@contextmanager
def soft_limit(pid, kind, value):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


@contextmanager
def no_new_tasks(*pids):
    """These can start no process or thread. `ulimit -u` does not bind root, but a cgroup does."""
    with ExitStack() as stack:
        if os.geteuid():
            for pid in pids:
                stack.enter_context(soft_limit(pid, resource.RLIMIT_NPROC, 1))
        else:
            memberships = Path("/proc/self/cgroup").read_text()
            version_1 = re.findall(r":pids:/(.*)", memberships)
            top = Path("/sys/fs/cgroup/pids" if version_1 else "/sys/fs/cgroup")
            home = top / (version_1 or re.findall(r"0::/(.*)", memberships))[0]
            need(os.access(top, os.W_OK), "cgroups are read-only here")
            # In version 2, only the top can have both processes and groups with limits.
            group = Path(tempfile.mkdtemp(prefix="edgectl-", dir=home if version_1 else top))
            stack.callback(lambda: eventually(lambda: remove_cgroup(group, home)))
            need((group / "pids.max").exists(), "the pids controller is not turned on")
            for pid in pids:
                (group / "cgroup.procs").write_text(str(pid))
            (group / "pids.max").write_text("1")
        yield


def remove_cgroup(group, heir):
    with suppress(OSError):
        for pid in (group / "cgroup.procs").read_text().split():
            (heir / "cgroup.procs").write_text(pid)
        group.rmdir()
        return True


def address_space(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()


def echoes(sock):
    sock.sendall(b"hi")
    return read(sock, 2) == b"hi"


def idle_crowd(connect, stack, count):
    for _ in range(count):
        with suppress(ConnectionResetError):
            stack.enter_context(connect())


@under(*REUSED)
def test_a_starved_host_keeps_its_clients_counts_its_refusals_and_recovers(
    nodes, chain, version, isolation, tmp_path
):
    (quotas := tmp_path / "quotas.yaml").write_text("memory: 96MiB")
    node = nodes(prefix=confinement(), isolation=isolation, quotas=str(quotas)).start()
    for each in (
        chain("tcp", "echo", name="stream", listen="tcp/7000"),
        chain("udp", "load.c", name="counter", listen="udp/7000", memory="8M"),
        chain("udp", "echo", name="cold", listen="udp/7001", pool={"warm": 0}),
    ):
        node.cli("deploy", bundled(each, isolation))
    names = ("a", "b", "c", "d", "e")
    extras = iter(
        [bundled(version(it, name="extra", listen="udp/7002"), isolation) for it in names]
    )
    daemon, agent = node.api.status()["pid"], node.agent_pid()

    def drops(name, reason):
        return node.row(name)["drops"][reason]

    def connect():
        return node.socket(kind=socket.SOCK_STREAM)

    def commands_answer():
        assert {"stream", "counter", "cold"} <= {it["name"] for it in node.json("status")["chains"]}
        node.cli("logs")
        assert "edgectl_drops_total counter" in node.metrics()

    def deploy(status=0):
        return node.cli("deploy", next(extras), status=status)

    def has_recovered():
        with connect() as sock:
            assert echoes(sock)
        assert node.client(7000).request(b"hi") == b"1"
        assert node.client(7001).request(b"hi") == b"hi"
        commands_answer()

    stream, counter = connect(), node.client(7000)
    with Traffic(lambda: (echoes(stream), int(counter.request(b"hi"))), pause=0.02) as traffic:
        # Processes. A `kvm` sandbox is none, so there only the threads for commands are lacking.
        with no_new_tasks(daemon, agent):
            commands_answer()
            if isolation == "process":
                node.client(7001).send(b"hi")
                eventually(lambda: drops("cold", "backlog_timeout") == 1)
                assert "new clients have to wait" in node.cli("logs")
                deploy(status=1)
        has_recovered()

        # Descriptors: some are kept back, so even a deploy works.
        with ExitStack() as crowd:
            idle_crowd(connect, crowd, DESCRIPTORS + 100)
            eventually(lambda: drops("stream", "max_connections") >= 100)
            commands_answer()
            eventually(lambda: node.row("stream")["sandboxes"] <= 8)
            deploy()
            assert node.word(7002) in names
        eventually(lambda: node.row("stream")["instances"] == 1)
        has_recovered()

        # Memory, as addresses.
        with soft_limit(daemon, resource.RLIMIT_AS, address_space(daemon)):
            commands_answer()
            assert "memory" in deploy(status=1)
            commands_answer()
        has_recovered()

        # Memory, as the host's budget.
        greedy = []
        while not drops("counter", "memory"):
            assert len(greedy) < 500
            greedy.append(client := node.client(7000))
            client.send(b"fill 200")
            with suppress(TimeoutError):
                client.receive(0.2)
        commands_answer()
        for client in greedy:
            client.send(b"crash")
        eventually(lambda: node.api.status()["memory"] < 48 << 20)
        has_recovered()

        # Disk.
        filler = Path(f"/proc/{agent}/root{node.home}/state/filler")
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            filler.write_bytes(bytes(32 << 20))
        assert "Nothing was changed" in deploy(status=1)
        commands_answer()
        node.cli("remove", "extra")
        filler.unlink()
        deploy()
        has_recovered()

    assert traffic.answers == [(True, count + 1) for count in range(len(traffic.answers))]
    status = node.api.status()
    assert (status["pid"], status["packet_path_allocations"]) == (daemon, 0)
    node.stop()


@under(*REUSED)
def test_one_tenant_s_sandboxes_leave_descriptors_for_another_s_clients(serve, chain, isolation):
    # Its instances stay at work, so each keeps its sandbox.
    greedy = chain("udp", "spin.c", tenant="acme", cpu_limit="60s")
    other = chain("tcp", "echo", tenant="other", listen="tcp/7000", instance="shared")
    host = serve(greedy, other, isolation=isolation, workers=1, prefix=["prlimit", "--nofile=160"])
    for _ in range(80):
        host.client(7000).send(b"spin")
    host.wait_for_log("Too many open files", 8 * TIMEOUT)
    assert all(echoes(host.connect(7000)) for _ in range(2))


@under(*REUSED)
def test_idle_sandboxes_give_their_descriptors_to_a_burst_of_connections(serve, chain, isolation):
    # Clients' sockets stop at 600, and each instance would keep its sandbox for a second.
    path = chain("tcp", "echo", listen="tcp/7000", pool={"warm": 4})
    host = serve(path, isolation=isolation, workers=1, prefix=["prlimit", "--nofile=1024"])
    with ExitStack() as crowd:
        for _ in range(480):
            sock = crowd.enter_context(host.connect(7000))
            assert echoes(sock)
            assert echoes(sock)
            time.sleep(0.001)
        assert row(host)["instances"] == 480


@under(*REUSED)
def test_more_connections_than_descriptors_end_nothing(serve, chain, isolation):
    # No sandbox is ever destroyed, which would free a descriptor below the lowered limit.
    path = chain("tcp", "echo", listen="tcp/7000", pool={"warm": 8, "max": 8})
    host = serve(path, isolation=isolation, workers=2, prefix=FEW_DESCRIPTORS)
    assert echoes(first := host.connect(7000))
    with ExitStack() as crowd:
        idle_crowd(lambda: host.connect(7000), crowd, DESCRIPTORS + 100)
        refused = eventually(lambda: row(host)["drops"]["max_connections"])
        assert echoes(first)
        # Not even a limit that is lowered below what is in use keeps a command out.
        with soft_limit(host.process.pid, resource.RLIMIT_NOFILE, 100):
            idle_crowd(lambda: host.connect(7000), crowd, 10)
            eventually(lambda: host.status()["drops"]["max_connections"] >= 5)
            assert echoes(first)
    eventually(lambda: row(host)["instances"] == 1)
    assert echoes(host.connect(7000))
    assert refused <= row(host)["drops"]["max_connections"] < DESCRIPTORS


def test_sandboxes_make_room_before_the_ceiling_for_sockets_falls(serve, chain):
    """At 256 connections the ceiling falls from 1,920 to 1,440, which is less than is then open
    unless their instances have been parked."""
    ballast = chain("udp", "echo", name="ballast", listen="udp/7001", pool={"warm": 380})
    path = chain("tcp", "echo", listen="tcp/7000", pool={"warm": 8})
    host = serve(ballast, path, isolation="process", workers=1, prefix=["prlimit", "--nofile=2048"])
    with ExitStack() as crowd:
        for _ in range(300):
            assert echoes(crowd.enter_context(host.connect(7000)))
            time.sleep(0.004)  # for the warm pool to grow
