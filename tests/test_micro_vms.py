"""The snapshot pool of `firecracker` and `unikraft`, and what goes wrong with it."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from reloading import Upgradable, fail_at_the_commit, inherited
from support import MICRO_VMS, children, eventually, is_alive, need, row, under

from edgectl._internal import places
from edgectl._internal.build import libraries
from edgectl.testing import HostError

pytestmark = pytest.mark.on_stand_in


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Gives the test a cache with the compiled objects but no snapshots."""
    (tmp_path / "home/cache/snapshots").mkdir(parents=True)
    (places.cache() / "objects").mkdir(parents=True, exist_ok=True)
    (tmp_path / "home/cache/objects").symlink_to(places.cache() / "objects")
    monkeypatch.setenv("EDGECTL_HOME", str(tmp_path / "home"))
    return tmp_path / "home/cache/snapshots"


@pytest.fixture
def run(serve, chain, stand_in, snapshots, monkeypatch):
    """Serves from the stand-in, and checks afterwards that none of its processes is left."""
    hosts = []

    def run(isolation="firecracker", **keys):
        hosts.append(serve(chain("udp", "api.c", isolation=isolation, **keys), workers=1))
        return hosts[-1]

    def is_ours(environment):
        try:
            return f"STAND_IN={stand_in}\0".encode() in environment.read_bytes()
        except OSError:
            return False

    yield run
    for host in hosts:
        host.close()
    eventually(lambda: not any(map(is_ours, Path("/proc").glob("[0-9]*/environ"))))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@under(*MICRO_VMS)
def test_a_clone_serves_one_client_and_the_pool_refills(start):
    host = start("api.c", workers=1, pool={"warm": 2})
    first = set(children(host.process.pid))
    assert len(first) == 2
    assert [host.client().request(b"exit") for _ in range(2)] == [b"1", b"1"]
    eventually(lambda: not any(map(is_alive, first)), timeout=60)
    eventually(lambda: (row(host)["warm"], row(host)["created"]) == (2, 4), timeout=60)
    assert host.client().request(b"hi") == b"1"


@under(*MICRO_VMS)
def test_a_clone_s_tap_is_alone_in_a_network_without_addresses(start):
    need(os.geteuid() == 0, "only root may look into a sandbox")
    host = start("echo", workers=1, pool={"warm": 2})
    pids = [host.process.pid, *children(host.process.pid)]
    assert len({Path(f"/proc/{pid}/ns/net").readlink() for pid in pids}) == 3
    for pid in pids[1:]:
        shown = subprocess.check_output(["nsenter", "-t", str(pid), "-n", "ip", "-j", "address"])
        up = [(x["ifname"], x["addr_info"]) for x in json.loads(shown) if "UP" in x["flags"]]
        assert up == [("link", [])]


@under("firecracker")
def test_a_stage_that_drives_the_device_itself_harms_only_its_instance(start):
    host = start("wire.c")
    bystander = host.client()
    assert bystander.request(b"hi") == b"1"
    for command, said in (("flood", "flooded its link"), ("slot", "damaged its rings")):
        attacker = host.client()
        attacker.send(command.encode())
        assert said in host.wait_for_log(f"{attacker.address}: crashed", timeout=30)["message"]
    assert bystander.request(b"hi") == b"2"


@under(*MICRO_VMS)
def test_real_clones_are_jailed_filtered_and_share_their_memory_file(start, edgectl):
    using = json.loads(edgectl("doctor", "--json"))["checks"]["firecracker"]["using"]
    need("in its jailer" in using, "Firecracker and its jailer are not usable", obtainable=False)
    clones = [Path(f"/proc/{pid}") for pid in children(start("echo", workers=1).process.pid)]
    assert len({0, *(clone.stat().st_uid for clone in clones)}) == 3
    for clone in clones:
        assert not (clone / "root/etc").exists()
        threads = [
            task for task in clone.glob("task/*") if "kvm" not in (task / "comm").read_text()
        ]
        assert all("Seccomp:\t2" in (task / "status").read_text() for task in threads)
    lines = [line.split() for clone in clones for line in (clone / "maps").read_text().splitlines()]
    first, second = (words[1:5] for words in lines if words[-1].endswith("/memory"))
    assert first == second
    assert first[0] == "rw-p"


@under(*MICRO_VMS)
def test_a_stale_snapshot_is_taken_again(start, snapshots):
    def serve_once():
        with start({"source": "api.c", "with": {"init_log": "booted"}}, pool={"warm": 1}) as host:
            assert host.client().request(b"hi") == b"1"
            return [record["message"] for record in host.logs()]

    assert [serve_once(), serve_once()] == [["booted"], []]
    for name in ("memory", "state"):
        (file,) = snapshots.glob(f"*/{name}")
        half = file.read_bytes()[: file.stat().st_size // 2]
        file.unlink()
        file.write_bytes(half)
        assert serve_once() == ["booted"]


def test_a_snapshot_is_not_used_for_other_settings_or_another_firecracker(
    run, stand_in, monkeypatch
):
    def boots(**keys):
        run(pool={"warm": 0}, **keys).close()
        return (stand_in / "requests").read_text().count("/actions")

    assert [boots(), boots(), boots(memory="1M")] == [1, 1, 2]
    text = '[ "$1" = --version ] && echo Firecracker v1.17.0 || exec %s "$@"'
    newer = script(stand_in / "newer", text % os.environ["EDGECTL_FIRECRACKER"])
    monkeypatch.setenv("EDGECTL_FIRECRACKER", newer)
    assert boots() == 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "cannot run .*/program: No such file"),
        ("echo hello", "does not say that it is Firecracker"),
        ("sleep 8", "does not say that it is Firecracker"),
        ("echo Firecracker v1.4.0", "is version 1.4.0\nInstall firecracker and jailer 1.12"),
        ('[ "$1" = --version ] && echo Firecracker v1.16.1 || echo oops', "(?s)it ended.*oops"),
    ],
)
def test_a_missing_or_wrong_firecracker(run, stand_in, monkeypatch, text, said):
    path = stand_in / "program"
    monkeypatch.setenv("EDGECTL_FIRECRACKER", script(path, text) if text else str(path))
    monkeypatch.setenv("EDGECTL_MICROVM_TIMEOUT", "5")
    with pytest.raises(HostError, match=said):
        run()


def test_a_jailer_of_another_version(run, stand_in, monkeypatch):
    need(os.geteuid() == 0, "the jailer needs root")
    monkeypatch.setenv("EDGECTL_JAILER", script(stand_in / "jailer", "echo Jailer v1.13.0"))
    with pytest.raises(HostError, match=r"is version 1\.13\.0, and Firecracker is 1\.16\.1"):
        run()


def test_the_host_says_that_it_has_no_jailer(run, capsys):
    run(pool={"warm": 0}).close()
    assert "WITHOUT its jailer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read .*/kernel"),
        (b"\x7fELF Linux", "is not a Unikraft kernel"),
        (b"\x7fELF .uk_ Powered by Unikraft Telesto (0.16.3)", "is Unikraft 0.16.3, and 0.18"),
        (b"\x7fELF .uk_ Unikraft crash\0Unikraft Telesto 0.16.3\0", "is Unikraft 0.16.3, and 0.18"),
    ],
)
def test_a_missing_or_wrong_kernel(run, stand_in, monkeypatch, content, said):
    if content:
        (stand_in / "kernel").write_bytes(content)
    monkeypatch.setenv("EDGECTL_UNIKRAFT_KERNEL", str(stand_in / "kernel"))
    with pytest.raises(HostError, match=f"(?s){said}.*kraft pkg pull"):
        run("unikraft")


def test_a_guest_that_never_gets_ready(run, stand_in, monkeypatch):
    (stand_in / "fault").write_text("hang")
    monkeypatch.setenv("EDGECTL_MICROVM_TIMEOUT", "8")
    with pytest.raises(HostError, match=r"(?s)ready: no answer in 8 seconds.*guest's last words"):
        run()


def test_a_firecracker_that_dies_in_a_restore(run, stand_in):
    host = run(pool={"warm": 0})
    (stand_in / "fault").write_text("die /snapshot/load")
    client = host.client()
    client.send(b"hi")
    message = host.wait_for_log("new clients have to wait", timeout=30)["message"]
    assert "/snapshot/load: it ended" in message
    assert "the monitor's last words" in message
    with pytest.raises(HostError, match=r"(?s)/snapshot/load: it ended.*last words"):
        run(pool={"warm": 1})
    eventually(lambda: row(host)["drops"]["backlog_timeout"] == 1)
    (stand_in / "fault").unlink()

    def asks_again():
        with suppress(TimeoutError):
            return client.request(b"hi")

    assert eventually(asks_again, timeout=60) == b"1"


def test_a_restore_that_hangs_holds_up_no_other_chain(serve, chain, stand_in):
    slow = chain("udp", "echo", name="slow", isolation="firecracker", pool={"warm": 0})
    quick = chain("udp", "echo", listen="udp/7001", isolation="process", pool={"warm": 0})
    host = serve(slow, quick, workers=1)
    (stand_in / "requests").unlink(missing_ok=True)
    (stand_in / "fault").write_text("wait /snapshot/load")
    waiting = host.client(7000)
    waiting.send(b"hi")
    eventually((stand_in / "requests").exists)
    assert host.client(7001).request(b"hi") == b"hi"
    (stand_in / "fault").unlink()
    assert waiting.receive(30) == b"hi"


def test_an_interrupt_ends_a_host_that_is_still_starting(chain, stand_in, snapshots):
    (stand_in / "fault").write_text("hang")
    path = chain("udp", "api.c", isolation="firecracker")
    command = [sys.executable, "-Pm", "edgectl", "run", "--bind", "127.3.2.1", path]
    with subprocess.Popen(command) as host:
        eventually((stand_in / "requests").exists, timeout=60)
        booting = children(host.pid)
        host.send_signal(signal.SIGINT)
        assert host.wait(10) == 0
    eventually(lambda: not any(map(is_alive, booting)))


@under("firecracker")
def test_a_clone_s_descriptor_table_does_not_grow_with_the_host_s(serve, chain, isolation):
    count = 2200
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    need(hard > 2 * count, "`ulimit -Hn` is too low", obtainable=False)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    clones = chain("udp", "echo", isolation=isolation, pool={"warm": 0})
    crowd = chain("tcp", "echo", name="crowd", listen="tcp/7001", instance="shared")
    host = serve(clones, crowd, isolation="process", workers=1)
    for _ in range(count):
        host.connect(7001)
    eventually(lambda: len([*Path(f"/proc/{host.process.pid}/fd").iterdir()]) > count)
    others = set(children(host.process.pid))
    assert host.client(7000).request(b"hi", 60) == b"hi"
    (clone,) = set(children(host.process.pid)) - others
    assert int(re.search(r"FDSize:\s(\d+)", Path(f"/proc/{clone}/status").read_text())[1]) <= 2048


@under("firecracker")
def test_no_core_file_can_hold_a_key(serve, chain, isolation):
    prefix = ["prlimit", "--core=unlimited"]
    host = serve(chain("udp", "echo"), isolation=isolation, prefix=prefix)
    for pid in (host.process.pid, *children(host.process.pid)):
        assert re.search("core file size +0 +0 ", Path(f"/proc/{pid}/limits").read_text())


def test_the_requests_that_boot_unikraft_fit_the_schema(run, stand_in, monkeypatch):
    is_pvm = Path("/sys/module/kvm_pvm").exists() and Path("/dev/kvm").exists()
    need(not is_pvm, "a host refuses Unikraft on PVM", obtainable=False)
    (stand_in / "kernel").write_bytes(b"\x7fELF .uk_")
    (stand_in / "fault").write_text("die /actions")
    monkeypatch.setenv("EDGECTL_UNIKRAFT_KERNEL", str(stand_in / "kernel"))
    with pytest.raises(HostError, match="/actions: it ended"):
        run("unikraft")


def test_a_firecracker_that_dies_while_it_serves(run):
    host = run(pool={"warm": 0})
    client = host.client()
    assert client.request(b"hi", 30) == b"1"
    (clone,) = children(host.process.pid)
    os.kill(clone, signal.SIGKILL)
    eventually(lambda: not is_alive(clone))
    client.send(b"hi")
    host.wait_for_log("lost its sandbox")
    assert client.request(b"hi", 30) == b"1"


def test_a_full_disk(run, snapshots):
    need(os.geteuid() == 0, "mounting needs root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "small", snapshots], check=True)
    try:
        with pytest.raises(HostError, match="write the snapshot to the cache: No space left"):
            run()
        assert [path for path in snapshots.rglob("*") if not path.is_dir()] == []
    finally:
        subprocess.run(["umount", snapshots], check=True)


def networks_in_use():
    found = set()
    for link in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # the process has ended meanwhile
            found.add(str((link / "ns/net").stat().st_ino))
    return found


def test_killing_the_daemon_leaves_no_process_tap_or_file(run, snapshots):
    host = run()
    assert host.client().request(b"hi") == b"1"
    networks = {str(Path(f"/proc/{n}/ns/net").stat().st_ino) for n in children(host.process.pid)}
    assert networks
    host.process.kill()
    host.process.wait()
    eventually(lambda: not networks & networks_in_use())
    files = sorted(path.name for path in snapshots.rglob("*") if not path.is_dir())
    assert files == ["memory", "seal", "state"]
    assert str(snapshots) not in Path("/proc/mounts").read_text()


def test_an_interrupt_just_before_the_guest_halts_loses_no_frame(run, tmp_path, monkeypatch):
    """QEMU raises an interrupt for the first frame that a clone sends, and no other until that one
    is acknowledged. This copy of the driver makes it come after the guest's last acknowledgement.
    """
    driver, copy = places.LIBS / "platform/firecracker/net.c", tmp_path / "net.c"
    notify, halt = "write_register(QUEUE_NOTIFY, TRANSMIT_QUEUE);", "machine_wait();"
    pause = "for (volatile int n = 0; n < 1000000; n++) {}"
    text = driver.read_text()
    assert (text.count(notify), text.count(halt)) == (1, 1)
    text = text.replace(notify, f"if (datagram->link.type != ABI_LINK_LAST) {notify}")
    copy.write_text(text.replace(halt, f"{notify} {pause} {halt}"))
    compile_own = libraries.compile_own

    def compile_copy(target, source, flags):
        if source == driver:
            return compile_own(target, copy, [*flags, f"-I{driver.parent}"])
        return compile_own(target, source, flags)

    monkeypatch.setattr(libraries, "compile_own", compile_copy)
    client = run(pool={"warm": 1}).client()
    time.sleep(0.5)  # for the spare to halt
    assert [client.request(b"hi") for _ in range(2)] == [b"1", b"2"]


@under(*MICRO_VMS)
def test_a_reload_hands_machines_over_running(tmp_path, chain, isolation):
    keys = {"isolation": isolation, "pool": {"warm": 1}, "idle_timeout": "1h", "cpu_limit": "30s"}
    with Upgradable(tmp_path) as node:
        node.start().cli("deploy", chain("udp", "spin.c", **keys))
        quiet, busy = node.client(), node.client()
        assert quiet.request(b"hi") == busy.request(b"hi") == b"1"
        fail_at_the_commit(node)
        assert quiet.request(b"hi") == b"2"

        # The second reload passes on machines that the daemon did not start, and moves one of them.
        for workers, count in ((1, b"3"), (2, b"4")):
            node.file.write_text(json.dumps(node.settings | {"workers": workers}))
            with node.waiting_before("take_over") as reloading:
                busy.send(b"work 300")
            assert (reloading.result()["instances"], reloading.result()["ended"]) == (2, {})
            assert (busy.receive(), quiet.request(b"hi")) == (b"done", count)
        eventually(lambda: len(inherited(node)) == 2)
        assert node.row()["crashed"] == node.api.status()["packet_path_allocations"] == 0
        node.cli("remove", "test")
        eventually(lambda: not inherited(node))
