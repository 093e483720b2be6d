"""Sandboxes map one large snapshot, and own only the pages that they write."""

import os
import random
import signal
import struct
from collections import Counter
from pathlib import Path

import pytest
from in_lab import IN_LAB
from support import ON_ARM, REUSED, TIMEOUT, assert_silent, children, eventually, need, row, under

from edgectl._internal.abi import ABI

PAGE, WORDS, MIB = ABI["PAGE"], ABI["PAGE"] // 8, 1 << 20
PAGES, BLANK = 2048, 512
ONE = {"warm": 1, "max": 1}
# Where a `process` sandbox has its memory file and the snapshot's file mapped with no access.
MEMORY_SOURCE, SNAPSHOT_SOURCE = 1 << 32, 2 << 32
SYSTEM_CALL = bytes.fromhex("010000d4" if ON_ARM else "0f05")
CALLS = dict(
    zip(
        ["getppid", "mremap", "mprotect", "rt_sigprocmask", "rt_sigreturn"],
        [173, 216, 226, 135, 139] if ON_ARM else [110, 25, 10, 14, 15],
        strict=True,
    )
)


def command(letter, *arguments):
    return struct.pack(f"<8s{len(arguments)}Q", letter, *arguments)


def ask(client, letter, *arguments):
    return client.request(command(letter, *arguments), 4 * TIMEOUT)


def changes(client, first=0, end=PAGES + BLANK):
    """How many words of these pages differ from the snapshot, and by how much in all."""
    return tuple(map(int, ask(client, b"c", first, end).split()))


def leave(host, client):
    """Ends the host's only instance, and waits until its sandbox has been reset."""
    ask(client, b"x")
    eventually(lambda: (row(host)["instances"], row(host)["warm"]) == (0, 1))


@pytest.fixture
def stateful(start):
    def serve(pages=PAGES, blank=BLANK, **keys):
        stage = {"source": "state.c", "with": {"pages": pages, "blank": blank}}
        defaults = {"pool": ONE, "idle_timeout": "10min", "cpu_limit": "60s"}
        return start(stage, workers=1, memory=(pages + blank + 16) * PAGE, **defaults | keys)

    return serve


@under(*REUSED)
def test_no_write_to_a_shared_snapshot_reaches_the_next_client(stateful):
    host, rng = stateful(), random.Random(1)
    every_word = range((PAGES + BLANK) * WORDS)
    usual = rng.sample(every_word, 30)
    for turn in range(10 if IN_LAB else 40):
        client = host.client()
        # Reading the blank pages makes the sandbox own them, so most clients leave them alone.
        assert changes(client, 0, PAGES if turn % 8 else PAGES + BLANK) == (0, 0)
        # Pages come and go: the usual ones are often left out, and the others are mostly new.
        words = Counter(rng.sample(usual, rng.choice([0, 10, 30])) + rng.sample(every_word, 60))
        ask(client, b"w", *words.elements())
        run = range(start := rng.randrange(PAGES * WORDS), start + 40 * WORDS, 300)
        ask(client, b"s", run.start, run.stop, run.step)
        words.update(run)
        in_table = [count for word, count in words.items() if word < PAGES * WORDS]
        assert changes(client, 0, PAGES) == (len(in_table), sum(in_table))
        leave(host, client)
    assert changes(host.client()) == (0, 0)
    assert row(host)["created"] == 1, "the sandbox was replaced, so no reset was tested"
    assert host.status()["packet_path_allocations"] == 0


@under(*REUSED)
def test_no_write_to_a_shared_snapshot_reaches_another_sandbox(stateful):
    host = stateful(pool={"warm": 3})
    reader, writer = host.client(), host.client()
    assert changes(reader) == (0, 0)
    ask(writer, b"s", 0, (PAGES + BLANK) * WORDS, WORDS)
    assert changes(writer) == (PAGES + BLANK, PAGES + BLANK)
    assert changes(reader) == changes(host.client()) == (0, 0)


@under(*REUSED)
def test_a_sandbox_keeps_the_usual_pages_and_gives_up_the_others(stateful):
    host = stateful()
    usual = [page * WORDS for page in range(0, 200, 5)]
    left_as_found = [page * WORDS for page in range(300, 400, 5)]

    def pages_kept_after(*words):
        client = host.client()
        ask(client, b"w", *usual, *words)
        ask(client, b"u", *left_as_found)
        leave(host, client)
        return row(host)["memory"] // PAGE

    settled = [pages_kept_after() for _ in range(24)][3:]
    assert max(settled) - min(settled) < 5, "a page that every client writes was given up"
    once = [page * WORDS for page in range(1000, PAGES + BLANK, 3)]
    assert pages_kept_after(*once) >= min(settled) + len(once)
    assert pages_kept_after() < max(settled) + 5
    assert row(host)["created"] == 1


@under(*REUSED)
def test_a_spare_that_no_one_needs_does_not_hold_a_client_s_pages_for_ever(stateful):
    host = stateful()
    at_first, client = row(host)["memory"], host.client()
    ask(client, b"s", 0, PAGES * WORDS, WORDS)
    ask(client, b"x")
    eventually(lambda: (row(host)["created"], row(host)["warm"]) == (2, 1))
    assert row(host)["memory"] < at_first + 8 * PAGE


@under(*REUSED)
def test_large_sandboxes_of_any_group_are_freed_and_replaced(start):
    stages = ("through.c", {"source": "load.c", "group": "app"})
    host = start(*stages, workers=1, pool=ONE, memory="64M", cpu_limit="60s")
    for _ in range(4):  # more than the warm pool could hold, if any stayed
        client = host.client()
        assert client.request(b"fill 2000", 4 * TIMEOUT) == b"1"
        client.send(b"crash")
        host.wait_for_log(f"client {client.address}: crashed")
    eventually(lambda: len(children(host.process.pid)) <= 2)


@under(*REUSED)
def test_a_snapshot_is_held_and_counted_once(stateful, isolation):
    def shared_memory():
        lines = Path("/proc/meminfo").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Shmem:")) * 1024

    before = shared_memory()
    host = stateful(pages=64 * MIB // PAGE, pool={"warm": 32})
    for _ in range(32):
        assert changes(host.client(), 0, 1024) == (0, 0)
    each = MIB // 4 if isolation == "process" else 5 * MIB // 4
    assert 64 * MIB < row(host)["memory"] < 65 * MIB + row(host)["sandboxes"] * each
    assert shared_memory() - before < 1024 * MIB  # loosely, since other tests may be running


@under(*REUSED)
def test_large_instances_are_parked_and_wake_whole(stateful):
    host, rng = stateful(), random.Random(2)
    states = {host.client(): Counter() for _ in range(3)}
    for _ in range(4):
        for client, words in states.items():
            run = range(rng.randrange(1000), (PAGES + BLANK) * WORDS, rng.choice([61, 700, 3001]))
            ask(client, b"s", run.start, run.stop, run.step)
            words.update(run)
            assert changes(client) == (len(words), words.total())
    assert row(host)["woken"] >= 9  # on a slow machine, a client may also be parked for idling
    assert (row(host)["crashed"], row(host)["created"]) == (0, 1)
    assert host.status()["packet_path_allocations"] == 0


@under("process")
def test_more_scattered_pages_than_a_process_may_have_mappings(stateful):
    pages = 80_000
    host = stateful(pages=pages, blank=0)
    scattering, other = host.client(), host.client()
    ask(scattering, b"s", 0, pages * WORDS, 2 * WORDS)
    ask(other, b"w")  # which parks the first
    assert changes(scattering, 0, pages) == (pages // 2, pages // 2)
    assert (row(host)["woken"], row(host)["crashed"]) == (1, 0)


@under(*REUSED)
def test_others_are_served_while_a_large_instance_is_parked_and_woken(stateful):
    pages = 96 * MIB // PAGE
    host = stateful(pages=64, blank=pages, pool={"warm": 4})
    large, small = host.client(), host.client()
    small.send(command(b"w"))  # with a second packet, a client is not parked in a hurry
    assert (ask(small, b"w"), small.receive()) == (b"1", b"2")
    ask(large, b"s", 0, pages * WORDS, 8)
    whole = row(host)["memory"]

    def is_served_midway():
        ask(small, b"w")
        now = row(host)
        assert not now["parked"], "no request was answered while the instance was being parked"
        return now["memory"] > whole + 8 * MIB

    eventually(is_served_midway)
    eventually(lambda: ask(small, b"w") and row(host)["parked"] == 1)
    woken = row(host)["woken"]
    large.send(command(b"w"))
    eventually(lambda: row(host)["woken"] > woken)
    ask(small, b"w")
    with pytest.raises(TimeoutError):
        large.receive(0.0001)
    assert large.receive(4 * TIMEOUT) == b"2"
    assert changes(large, 0, pages) == (pages * WORDS // 8,) * 2


@under(*REUSED)
def test_the_snapshot_can_be_neither_run_nor_reached_at_its_source(stateful):
    host = stateful()
    table = int(ask(host.client(), b"a"))
    attacks = [command(b"j", table)]
    for source in (SNAPSHOT_SOURCE, MEMORY_SOURCE):
        attacks += [command(b"p", source + PAGE, 1), command(b"r", source + PAGE, 8)]
    for attack in attacks:
        (client := host.client()).send(attack)
        assert "memory access" in host.wait_for_log(f"client {client.address}: crashed")["message"]
    assert changes(host.client()) == (0, 0)


def call_sites(host):
    """The address of each system call instruction in the trampoline."""
    code = ask(host.client(), b"r", ABI["YIELD"], 1024)
    return [ABI["YIELD"] + at for at in range(len(code)) if code.startswith(SYSTEM_CALL, at)]


def crash_at(host, site, call, *arguments, client=None):
    client = client or host.client()
    client.send(command(b"k", site, CALLS[call], *arguments, *[0] * (6 - len(arguments))))
    return host.wait_for_log(f"client {client.address}: crashed")


@under("process")
def test_a_guest_cannot_make_the_trampoline_s_calls(stateful):
    host = stateful()
    table = int(ask(host.client(), b"a"))
    sites = call_sites(host)
    assert len(sites) >= 7
    for site in sites:
        for call, *arguments in [
            ("mprotect", table, PAGE, 7),
            ("mremap", SNAPSHOT_SOURCE, 0, PAGE, 3, table),
            ("rt_sigprocmask", 0, table, 0, 8),
            ("rt_sigreturn",),
        ]:
            assert "system call" in crash_at(host, site, call, *arguments)["message"]
    assert changes(host.client()) == (0, 0)


@under("process")
def test_the_key_does_not_go_to_a_yield_that_claims_a_fault(stateful):
    host = stateful()
    table, the_yield = int(ask(host.client(), b"a")), call_sites(host)[0]
    # Given the key there, the trampoline would do this list of the guest's, and yield.
    client = host.client()
    for word, value in enumerate([SNAPSHOT_SOURCE, PAGE, table, 1]):
        ask(client, b"p", ABI["CONTROL"] - PAGE + 8 * word, value)
    fault = (signal.SIGSEGV, table + 100 * PAGE, ABI["IMAGE"])
    record = crash_at(host, the_yield, "getppid", *fault, client=client)
    assert record["message"].endswith(f"memory access at {table + 100 * PAGE:#x}")


@pytest.mark.skipif(ON_ARM, reason="the stage forges a frame only on x86-64")
@under("process")
def test_no_frame_of_a_guest_s_choosing_reaches_sigreturn(stateful):
    host = stateful()
    for site in call_sites(host):
        (client := host.client()).send(command(b"f", site, 100 * WORDS))
        host.wait_for_log(f"client {client.address}: crashed")
        assert_silent(client, 0.01)


@under("process")
def test_the_key_and_the_remappings_are_wiped(stateful):
    host = stateful()
    for words in (range(0, PAGES * WORDS, 40 * WORDS), [], []):
        client = host.client()
        assert ask(client, b"r", ABI["CONTROL"] - PAGE, 1024) == bytes(1024)
        ask(client, b"w", *words)
        leave(host, client)
    assert row(host)["created"] == 1


@under("process")
def test_a_sandbox_that_is_stopped_from_outside_is_still_reset(stateful):
    host, rng = stateful(), random.Random(3)
    (sandbox,) = children(host.process.pid)
    for _ in range(10):
        client = host.client()
        assert changes(client, 0, PAGES) == (0, 0)
        ask(client, b"w", *rng.sample(range(PAGES * WORDS), 500))
        ask(client, b"x")
        os.kill(sandbox, signal.SIGSTOP)  # which mostly finds it in the middle of remapping
        eventually(lambda: (row(host)["instances"], row(host)["warm"]) == (0, 1))
    assert (row(host)["created"], row(host)["crashed"]) == (1, 0)


@under("process")
def test_a_process_maps_a_shared_snapshot_only_to_read(stateful):
    need(os.geteuid() == 0, "only root may look into a sandbox")
    host = stateful()
    proc = Path(f"/proc/{children(host.process.pid)[0]}")
    lines = [line.split() for line in (proc / "maps").read_text().splitlines()]
    assert {words[1] for words in lines if "/memfd:edgectl-snapshot" in words} == {"r--s", "---s"}
    assert list((proc / "fd").iterdir()) == []
