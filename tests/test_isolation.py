"""One misbehaving stage for each promise in docs/security.md."""

import functools
import os
import random
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from in_lab import IN_LAB
from support import (
    ON_ARM,
    REUSED,
    assert_silent,
    children,
    eventually,
    is_alive,
    line_of,
    need,
    row,
    spin,
    under,
)

from edgectl._internal.abi import ABI
from edgectl.testing import HostError

GETPID, GETPPID = ("ac", "ad") if ON_ARM else ("27", "6e")


def crash(host, command):
    """Sends a command that must cost its sender the instance, and nobody else anything."""
    attacker, bystander = host.client(), host.client()
    assert (attacker.request(b"hi"), bystander.request(b"hi")) == (b"1", b"1")
    attacker.send(command.encode())
    record = host.wait_for_log(f"client {attacker.address}: crashed")
    assert bystander.request(b"hi") == b"2"
    assert attacker.request(b"hi") == b"1"
    return record


@under(*REUSED, "firecracker")
def test_a_system_call_ends_the_instance(start):
    host = start("syscalls.c")
    the_yield = GETPPID
    write, mmap, exit_group = ("40", "de", "5e") if ON_ARM else ("1", "9", "e7")
    line = line_of("syscalls.c", "svc" if ON_ARM else "the system call")
    for number in (GETPID, write, mmap, exit_group, the_yield):
        record = crash(host, f"syscall {number}")
        assert "system call" in record["message"]
        assert (record["chain"], record["stage"]) == ("test", "syscalls")
        assert record["backtrace"][0].endswith(line)
    others = ("hypervisor", "interrupts", "context") if ON_ARM else ("int80 14", "vsyscall", "port")
    for command in (*others, "privileged"):
        crash(host, command)


@under("process")
def test_the_trampoline_makes_no_other_system_call(start):
    assert "system call" in crash(start("syscalls.c"), f"trampoline {GETPID}")["message"]


@under(*REUSED, "firecracker")
@pytest.mark.on_stand_in
def test_a_stage_can_use_avx(start):
    need("avx" in CPU_FLAGS, "this processor has no AVX", obtainable=False)
    assert start("avx.c").client().request(b"") == b"\xff" * 32


@under(*REUSED, "firecracker")
def test_code_and_constants_are_read_only(start):
    host = start("memory.c")
    record = crash(host, "write-code")
    assert "memory access" in record["message"]
    innermost, caller = record["backtrace"]
    assert innermost.startswith("store at ")
    assert innermost.endswith(line_of("memory.c", "the store"))
    assert caller.endswith(line_of("memory.c", "the caller"))
    for command in ("write-constant", f"write {ABI['YIELD']:x}", f"write {ABI['IMAGE'] - 1:x}"):
        assert "memory access" in crash(host, command)["message"]


@under("unikraft")
def test_unikraft_guards_code_constants_and_the_stack(start):
    host = start("memory.c")
    assert crash(host, "write-code")["backtrace"][0].endswith(line_of("memory.c", "the store"))
    for command in ("write-constant", "read 0", "recurse", "leap 1f000000"):
        crash(host, command)


def test_data_is_not_executable(start, isolation):
    host = start("memory.c")
    for place in ("global", "stack", "heap", "message", *["constant"] * (isolation != "unikraft")):
        assert "memory access" in crash(host, f"run-{place}")["message"]


@under(*REUSED, "firecracker")
def test_nothing_outside_its_memory_can_be_read(start):
    host = start("memory.c")
    assert host.client().request(b"read %x" % ABI["DATA"]) == b"1"
    maps = Path(f"/proc/{host.process.pid}/maps").read_text().splitlines()
    daemon = [int(line.split("-")[0], 16) for line in maps if line.endswith(("[heap]", "[stack]"))]
    near = [0, ABI["YIELD"] - 1, ABI["IMAGE_END"], ABI["STACK"] - 1, ABI["DATA"] + (1 << 20)]
    for address in [*near, *daemon, 0x7FFF_FFFF_E000, 0xFFFF_FFFF_8100_0000, 1 << 62]:
        crash(host, f"read {address:x}")


@under(*REUSED, "firecracker")
@pytest.mark.on_stand_in
def test_the_stack_has_a_guard(start):
    host = start("memory.c")
    assert "overflowed its stack" in crash(host, "recurse")["message"]
    assert "overflowed its stack" in crash(host, "leap 1f000000")["message"]


@under("process")
def test_a_process_has_nothing_but_its_image_and_memory(start):
    need(os.geteuid() == 0, "only root may look into a sandbox")
    host = start("echo")
    proc = Path(f"/proc/{children(host.process.pid)[0]}")
    lines = [line.split() for line in (proc / "maps").read_text().splitlines()]
    assert [(words[1], words[5]) for words in lines if words[-1] != "[vsyscall]"] == [
        ("r-xp", "/memfd:edgectl-sandbox"),
        ("r--p", "/memfd:edgectl-sandbox"),
        ("r-xp", "/memfd:edgectl-sandbox"),
        ("r--p", "/memfd:edgectl-sandbox"),
        ("rw-s", "/memfd:edgectl-memory"),
    ]
    assert list((proc / "fd").iterdir()) == []
    assert "CapPrm:\t0000000000000000" in (proc / "status").read_text()


@under("process", "firecracker")
@pytest.mark.on_stand_in
def test_sandboxes_are_killed_first_for_memory_and_a_dead_spare_costs_no_client(start):
    host = start("api.c", workers=1, pool={"warm": 2})
    spares = children(host.process.pid)
    assert [Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in spares] == ["1000\n"] * 2
    for pid in spares:
        os.kill(pid, signal.SIGKILL)
    # A process with threads has closed its files only when the last of them has gone.
    threads = [it for pid in spares for it in Path(f"/proc/{pid}/task").glob("*")]
    eventually(lambda: not any(is_alive(it.name) for it in threads))
    assert host.client().request(b"hi", 60) == b"1"
    assert row(host)["crashed"] == 0


@pytest.mark.parametrize("group", ["main", "own"])
def test_a_damaged_ring_ends_the_instance(start, group):
    host = start({"source": "rings.c", "group": group})
    host_only = [ABI["EVENT_INIT"], ABI["EVENT_START"], ABI["EVENT_OPEN"], 0, 200]
    commands = ["head 1001", "head ffffffff", "tail 100", "tail ffffffff"]
    commands += ["length 1000", "length ffffffff", *(f"event {event:x}" for event in host_only)]
    for command in commands:
        assert "damaged its rings" in crash(host, command)["message"]
    assert "without taking its messages" in crash(host, "stall")["message"]


def test_random_scribbles_harm_no_one_else(start, isolation):
    host = start({"source": "rings.c", "group": "own"}, cpu_limit="100ms", idle_timeout="10s")
    bystander = host.client()
    seeds = 100 if isolation in REUSED else 10
    for seed in range(1, seeds + 1):
        host.client().send(b"scribble %x" % seed)
        assert bystander.request(b"hi") == b"%d" % seed
    eventually(lambda: row(host)["crashed"] > seeds / 5)


@pytest.mark.on_stand_in
def test_an_instance_can_send_only_on_its_own_flows(start):
    host = start("rings.c", workers=1)
    victim, attacker = host.client(), host.client()
    victims = [victim, *(host.client(address=victim.address) for _ in range(3))]
    for each in victims:
        each.request(b"hi")
    assert attacker.request(b"others 100") == b"1"
    assert row(host)["drops"]["no_flow"] == 0xFF
    for each in victims:
        assert_silent(each, 0.05)


def test_an_endless_loop_is_preempted_and_then_ended(start, isolation):
    host = start("spin.c", workers=1, cpu_limit="2s")
    spinner, other = host.client(), host.client()
    spin(host, spinner)
    assert [other.request(b"hi") for _ in range(20)] == [b"%d" % n for n in range(1, 21)]
    assert row(host)["crashed"] == 0, "the others were only served after the loop had ended"
    record = host.wait_for_log("cpu_limit", timeout=60)
    if isolation != "unikraft":
        assert record["stage"] == "spin"
        assert record["backtrace"][0].endswith(line_of("spin.c", "the loop"))
    if isolation == "firecracker":
        assert spinner.receive() == b"spinning"
    assert spinner.request(b"hi") == b"1"


@under(*REUSED)
def test_work_within_the_limit_survives_preemption(start):
    host = start("spin.c", workers=1, cpu_limit="200ms")
    client = host.client()
    for _ in range(8):  # together they pass the limit, which is for each message
        client.send(b"work 32")
    assert [client.receive() for _ in range(8)] == [b"done"] * 8
    assert row(host)["preemptions"] > 8


@pytest.mark.on_stand_in
def test_an_endless_loop_in_init_is_ended(start, isolation):
    with pytest.raises(HostError, match=r"in its init, stage \w+ ran past its cpu_limit") as error:
        start({"source": "spin.c", "with": {"in_init": 1}}, cpu_limit="50ms")
    assert isolation == "unikraft" or line_of("spin.c", "the loop") in str(error.value)
    assert "raise `cpu_limit` above 50ms" in str(error.value)


CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
DIRTY_FLAGS = 0x240ED7  # ID, alignment check, direction and all the arithmetic flags
TRAP_FLAG = 0x100
# Pages of the marker's heap, the first half of which may be in its snapshot.
HEAP = range(ABI["DATA"] + 0x80000, ABI["DATA"] + 0x180000, ABI["PAGE"])


# For each part that an Arm processor may have, an instruction that is illegal without it.
ARM_PARTS = {
    "sve": 0x04BF5020,  # rdvl x0, 1
    "sme": 0xD53B4240,  # mrs x0, svcr
    "fpmr": 0xD53B4440,
    "por": 0xD53BA280,
    "dit": 0xD53B42A0,
    "ssbs": 0xD53B42C0,
    "tco": 0xD53B42E0,
}
STREAMING = 1


@functools.cache
def arm_has(part):
    """By trying it, since Linux does not announce all that works."""
    code = struct.pack("<II", ARM_PARTS[part], 0xD65F03C0)  # and ret
    script = f"""import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE)
page.write({code})
address = ctypes.addressof(ctypes.c_char.from_buffer(page))
ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, mmap.PROT_READ | mmap.PROT_EXEC)
ctypes.CFUNCTYPE(None)(address)()"""
    status = subprocess.run([sys.executable, "-Sc", script]).returncode
    assert status in (0, -signal.SIGILL)
    return status == 0


def arm_parts():
    return sum(1 << bit for bit, part in enumerate(ARM_PARTS) if ON_ARM and arm_has(part))


def command(letter, *arguments):
    return struct.pack(f"<8s{len(arguments)}Q", letter, *arguments)


@pytest.fixture(params=[1, 1 << 20], ids=["copied", "shared"])
def marker(request, start, isolation):
    """A host with one sandbox, and a way for a client to leave it with every register dirty."""
    settings = {"pkru": int("ospke" in CPU_FLAGS), "avx": int("avx" in CPU_FLAGS)}
    stages = [
        {"source": "marks.c", "with": settings},
        {"source": "load.c", "with": {"snapshot": request.param}},
    ]
    host = start(*stages, workers=1, memory="64M", pool={"warm": 1, "max": 1})

    def leave(client, flags=0 if ON_ARM else DIRTY_FLAGS):
        the_yield = ABI["YIELD"] + (12 if ON_ARM else 7 if isolation == "process" else 0)
        selector = 0x2B if isolation == "process" else 3
        last = arm_parts() if ON_ARM else selector
        assert client.request(command(b"x", the_yield, flags, last)) == b"leaving"
        eventually(lambda: row(host)["instances"] == 0)

    return host, leave


@under(*REUSED)
def test_no_mark_in_memory_reaches_the_next_client(marker):
    host, leave = marker
    rng = random.Random(1)
    in_use = [ABI["CONTROL"] + 0x800, ABI["OUTBOX"] + 0x800, ABI["CONTROL"] - 0xFF8]
    areas = [
        (ABI["STACK"], ABI["CONTROL"] - 0x4000),
        (ABI["INBOX"] + 0x1000, ABI["OUTBOX"]),
        (ABI["OUTBOX"] + 0x1000, ABI["FAULT_STACK"]),
        (ABI["FAULT_STACK"], ABI["DATA"]),
        (ABI["DATA"] + 0x2000, ABI["DATA"] + 0x14000),
        (HEAP.start, HEAP.stop),
    ]
    for _ in range(3):  # each round dirties pages that the last reset did not know of
        places = in_use + [rng.randrange(*area, 8) for area in areas for _ in range(10)]
        first, second = host.client(), host.client()
        assert int(first.request(command(b"m", *places))) >= 50
        leave(first)
        assert second.request(command(b"l", *places)) == b"0"
        leave(second)
    assert row(host)["created"] == 1, "the sandbox was replaced, so no reset was tested"


@under(*REUSED)
def test_no_mark_in_a_register_reaches_the_next_client(marker):
    host, leave = marker
    first = host.client()
    fresh = first.request(command(b"r", arm_parts()))
    leave(first)
    assert host.client().request(command(b"r", arm_parts())).hex(" ", -8) == fresh.hex(" ", -8)
    assert row(host)["created"] == 1, "the sandbox was replaced, so no reset was tested"


@under("process")
def test_streaming_mode_does_not_reach_the_next_client(marker):
    need(ON_ARM and arm_has("sme"), "only Arm's SME has a streaming mode", obtainable=False)
    host, leave = marker
    first = host.client()
    fresh = first.request(command(b"r", arm_parts()))
    leave(first, STREAMING)
    assert host.client().request(command(b"r", arm_parts())) == fresh
    assert (row(host)["created"], row(host)["crashed"]) == (1, 0)


@pytest.mark.skipif(ON_ARM, reason="an Arm process cannot step itself")
@pytest.mark.skipif(IN_LAB, reason="under QEMU, any process that steps into a call is killed")
@under("process")
def test_a_trap_flag_does_not_reach_the_next_client(marker):
    host, leave = marker
    earlier, first, second = host.client(), host.client(), host.client()
    # These pages are given up after `first`, so the trap flag is set when they are remapped.
    earlier.request(command(b"m", *HEAP[::8]))
    leave(earlier)
    fresh = first.request(command(b"r", arm_parts()))
    leave(first, DIRTY_FLAGS | TRAP_FLAG)
    assert second.request(command(b"r", arm_parts())) == fresh
    fault_stack = range(ABI["FAULT_STACK"], ABI["DATA"], ABI["PAGE"])
    assert second.request(command(b"l", *fault_stack, *HEAP[::8])) == b"0"
    assert (row(host)["created"], row(host)["crashed"]) == (1, 0)


@under(*REUSED)
def test_a_sandbox_with_too_much_to_reset_is_replaced(marker):
    host, leave = marker
    first, second = host.client(), host.client()
    pages = range(HEAP.start, HEAP.start + (33 << 20), ABI["PAGE"])
    for at in range(0, len(pages), 200):
        part = pages[at : at + 200]
        assert int(first.request(command(b"m", *part))) == len(part)
    leave(first)
    assert second.request(command(b"l", *pages[::50])) == b"0"
    assert row(host)["created"] == 2


@pytest.mark.on_stand_in
def test_instances_share_no_random_state(start, isolation):
    host = start("api.c", workers=1, pool={"warm": 1, "max": 1})
    draws = []
    for _ in range(10):
        client = host.client()
        draws += [client.request(b"random"), client.request(b"random")]
        client.request(b"exit")
        eventually(lambda: row(host)["instances"] == 0)
    for part in (slice(0, 8), slice(64, 72), slice(96, 100), slice(100, 104)):
        assert len({draw[part] for draw in draws}) == 20
    assert (row(host)["created"] == 1) == (isolation in REUSED)


def test_init_may_not_take_random_bytes(start):
    with pytest.raises(HostError, match="every client would share them"):
        start({"source": "api.c", "with": {"init_random": 1}})
