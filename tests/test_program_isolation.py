"""A program that is wholly taken over, its Linux layer included, harms only its own instance."""

import contextlib
import os
import random
import signal
import socket
from pathlib import Path

import pytest
from probing import CALLS, EXECUTE, ONE_SANDBOX, PAGE, READ, WRITE, Probe, stage
from support import REUSED, children, eventually, need, row, under
from tracing import key_of, system_call_stops, tracing

from edgectl._internal.abi import ABI

MARK = 0x5EC2E7_C0FFEE_11
ALL_ONES = (1 << 64) - 1
WINDOW = ABI["WINDOW_SIZE"]
# The stack, the rings, the fault stack and the layer's globals.
LAYERS_WINDOW = (ABI["STACK"], WINDOW)
LAYERS_HEAP = 0x4800_0000_0000
SOURCES = [ABI["FILES"] + (gib << 30) for gib in (20, 24)]  # the memory file's and the snapshot's


@pytest.fixture(params=REUSED)
def isolation(isolation):
    return isolation


@pytest.fixture
def host(serve, chain, isolation):
    """Every client gets the same sandbox, until that has to be replaced."""
    path = chain("tcp", stage(), listen="tcp/7000", pool=ONE_SANDBOX, cpu_limit="20s")
    return serve(path, isolation=isolation, workers=1)


def connect(host):
    return Probe(host.connect(7000))


def set_protections(probe, *entries):
    """Does as a layer that was taken over would: writes its table, and makes the host call."""
    for index, word in enumerate([len(entries), *entries]):
        probe.ask("poke", ABI["PROTECTIONS"] + 8 * index, word)
    return probe.ask("jump", ABI["LINUX_CALL"])


def discard(probe, page):
    """Asks the host to zero a page, as a layer that was taken over would."""
    probe.ask("poke", ABI["CONTROL"] + ABI["DISCARD"] + 8, page + PAGE)
    probe.ask("poke", ABI["CONTROL"] + ABI["DISCARD"], page)
    return probe.ask("jump", ABI["LINUX_CALL"])


def test_it_reaches_no_file_and_no_process_of_the_host(host, tmp_path):
    (secret := tmp_path / "secret").write_text("secret")
    probe, creates = connect(host), os.O_CREAT | os.O_WRONLY
    for path in (secret, f"/proc/{host.process.pid}/mem", f"/proc/self/root/..{secret}"):
        assert probe.call("open", str(path), os.O_RDONLY) == "ENOENT"
    assert probe.call("open", f"/tmp/{tmp_path.name}.made", creates, 0o644) > 2
    assert not Path(f"/tmp/{tmp_path.name}.made").exists()
    assert probe.call("kill", host.process.pid, 0) == "ESRCH"
    assert probe.call("ptrace", 16, host.process.pid) == "ENOSYS"
    host.wait_for_log("the system call ptrace is not supported")


@under("process")
def test_its_process_has_no_descriptor_and_can_write_only_its_own_memory(host):
    need(os.geteuid() == 0, "only root may look into a sandbox")
    probe = connect(host)
    assert set_protections(probe, WINDOW + (READ | WRITE | EXECUTE)) == "0"
    proc = Path(f"/proc/{children(host.process.pid)[0]}")
    lines = [line.split() for line in (proc / "maps").read_text().splitlines()]
    mapped = {(words[5], "w" in words[1]) for words in lines if words[-1] != "[vsyscall]"}
    assert {name for name, is_writable in mapped if is_writable} == {"/memfd:edgectl-memory"}
    assert all(name.startswith("/memfd:edgectl-") for name, _ in mapped)
    assert list((proc / "fd").iterdir()) == []


def test_no_table_of_protections_opens_what_is_not_its_own(host):
    probe = connect(host)
    first_word = probe.ask("peek", ABI["FILES"])
    assert set_protections(probe, READ | WRITE | EXECUTE) == "0"
    assert probe.ask("poke", 0x1234_5678_9000, 1) == "1"
    for address in (ABI["FILES"], ABI["LINUX_YIELD"], ABI["LINUX_IMAGE"], *SOURCES, 0, 1 << 47):
        assert probe.ask("poke", address, MARK) == "fault", hex(address)
    for address in (*SOURCES, ABI["STACK"] - PAGE, ABI["FILES"] + (1 << 30)):
        assert probe.ask("peek", address) == "fault", hex(address)
    probe.leave(host)
    assert connect(host).ask("peek", ABI["FILES"]) == first_word


@pytest.mark.parametrize("table", [[2, 2 * PAGE, PAGE], [1, 8], [ALL_ONES]])
def test_a_malformed_table_of_protections_ends_the_instance(host, table):
    probe = connect(host)
    for index, word in reversed([*enumerate(table)]):
        probe.ask("poke", ABI["PROTECTIONS"] + 8 * index, word)
    assert probe.ask("jump", ABI["LINUX_CALL"]) == ""
    assert (connect(host).ask("count"), row(host)["crashed"]) == ("1", 1)


def test_nothing_that_it_leaves_in_memory_reaches_the_next_client(host):
    rng = random.Random(1)
    table = (probe := connect(host)).number("table")
    far = [rng.randrange(1 << 12, 1 << 24) * WINDOW for _ in range(3)]
    places = [(table, 64 * PAGE), LAYERS_WINDOW, (LAYERS_HEAP, WINDOW)]
    places += [(address, 16 * PAGE) for address in far]

    def marks(probe):
        return [probe.number("scan", start, size, MARK ^ ALL_ONES) for start, size in places]

    for round_ in range(4):
        for address in far:
            probe.map(16 * PAGE, address=address)
            probe.ask("fill", address + 8, 16, PAGE, MARK)
        probe.ask("fill", table + 8, 64, PAGE, MARK)
        probe.ask("fill", ABI["STACK"] + 8, 20, 8 * PAGE, MARK)
        probe.ask("fill", LAYERS_HEAP + WINDOW // 2, 20, PAGE, MARK)
        # What is given back, or made inaccessible, is no safer from the reset.
        assert probe.call("madvise", table + round_ * PAGE, PAGE, 4) == 0
        assert probe.call("madvise", far[0], 3 * PAGE, 4) == 0
        assert all(marks(probe))
        assert probe.call("mprotect", table + 10 * PAGE, 20 * PAGE, 0) == 0
        assert probe.call("mprotect", far[1], 16 * PAGE, 0) == 0
        probe.leave(host)

        probe = connect(host)
        assert {probe.ask("peek", table + page * PAGE) for page in range(64)} == {"1"}
        # An honest layer would zero these pages when it maps them.
        assert set_protections(probe, WINDOW + (READ | WRITE | EXECUTE)) == "0"
        assert not any(marks(probe))
        probe.leave(host)
        probe = connect(host)
    assert row(host)["created"] == 1


def test_giving_back_one_page_does_not_hide_another_from_the_reset(host):
    """A reset looks for new pages only if the sandbox's count of pages has changed."""
    start, pages = 1 << 40, 8
    for page in range(start, start + (pages - 1) * PAGE, PAGE):
        probe = connect(host)
        assert set_protections(probe, WINDOW + (READ | WRITE | EXECUTE)) == "0"
        assert probe.number("peek", page) == 0  # the last client wrote it
        assert discard(probe, page) == "0"
        assert probe.number("poke", page + PAGE, MARK) == MARK
        probe.leave(host)
    assert row(host)["created"] == 1


def test_its_protections_do_not_reach_the_next_client(serve, chain, isolation):
    # The warm-up leaves a thread's stack to reuse. Mapping a new one would make the host read the
    # new instance's protections, whatever the reset had done.
    path = chain("tcp", stage(warm_up=["/"]), listen="tcp/7000", pool=ONE_SANDBOX)
    host = serve(path, isolation=isolation, workers=1)
    probe = connect(host)
    table, code = probe.number("table"), probe.number("code")
    assert probe.ask("poke", code, probe.number("peek", code)) == "fault"
    probe.leave(host)
    for _ in range(2):
        probe = connect(host)
        assert probe.ask("poke", code, probe.number("peek", code)) == "fault"
        assert probe.ask("poke", table, 2) == "2"
        assert probe.call("mprotect", code, PAGE, READ | WRITE | EXECUTE) == 0
        assert probe.ask("poke", code, probe.number("peek", code)) != "fault"
        assert probe.call("mprotect", table, PAGE, READ) == 0
        assert probe.ask("poke", table, 2) == "fault"
        probe.leave(host)
    assert row(host)["created"] == 1


def test_a_change_of_protections_over_many_windows_is_whole_before_it_runs_on(host):
    probe, windows = connect(host), 300
    start = probe.map(windows * WINDOW)
    assert probe.ask("fill", start, windows, WINDOW, 1) == "0"
    assert probe.call("mprotect", start, windows * WINDOW, READ) == 0
    for window in (windows - 1, windows // 2, 0):
        assert probe.ask("poke", start + window * WINDOW, 2) == "fault"


def test_the_host_zeroes_no_signal_frame_for_it(host):
    assert discard(connect(host), ABI["FAULT_STACK"]) == ""


def test_its_data_cannot_be_executed_unless_it_asks(host):
    probe, returns = connect(host), 0xC3
    page = probe.map(PAGE)
    probe.ask("poke", page, returns)
    assert probe.call("mprotect", page, PAGE, READ | EXECUTE) == 0
    assert probe.ask("jump", page) == "0"
    assert probe.call("mprotect", page, PAGE, READ | WRITE) == 0
    assert probe.ask("jump", page) == ""
    host.wait_for_log(f"killed by SIGSEGV at {page:#x}")


def test_the_address_of_its_last_fault_does_not_reach_the_next_client(serve, chain, isolation):
    path = chain("tcp", stage(warm_up=["/"]), listen="tcp/7000", pool=ONE_SANDBOX)
    host, address = serve(path, isolation=isolation, workers=1), 0x1234_5678_9AB8
    for _ in range(6):  # so that a client has no fault of its own before it looks
        probe = connect(host)
        assert probe.number("scan", ABI["FAULT_STACK"], 15 * PAGE, address ^ ALL_ONES) == 0
        assert probe.ask("peek", address) == "fault"
        probe.leave(host)


def test_a_sandbox_with_too_many_windows_is_replaced_and_one_instance_is_bounded(host):
    probe = connect(host)
    start = probe.map(1 << 40)
    assert probe.ask("fill", start, 100, 1 << 30, 1) == "0"
    probe.leave(host)
    probe = connect(host)
    # If the first instance was parked and woken, it has used up two sandboxes.
    assert (probe.ask("count"), row(host)["created"]) in [("1", 2), ("1", 3)]
    assert probe.ask("fill", probe.map(1 << 42), 4000, 1 << 30, 1) == ""
    host.wait_for_log("in more separate places than the chain's `memory` allows")


def call_sites(probe):
    words = (probe.number("peek", ABI["LINUX_YIELD"] + at) for at in range(0, 1024, 8))
    code = b"".join(word.to_bytes(8, "little") for word in words)
    return [ABI["LINUX_YIELD"] + at for at in range(len(code)) if code.startswith(b"\x0f\x05", at)]


@under("process")
def test_a_wrong_guess_at_the_trampoline_s_key_ends_the_instance(host):
    sites = call_sites(probe := connect(host))
    table = probe.number("table")
    probe.leave(host)
    assert len(sites) >= 7
    for site in sites:
        probe = connect(host)
        assert probe.ask("jump", site, CALLS["mprotect"], table, PAGE, 7, MARK) == ""
        assert (
            "system call" in host.wait_for_log(f"{probe.socket.getsockname()[0]}: crashed")["text"]
        )


@under("process")
def test_no_forged_report_lets_its_code_run_again(host):
    report = call_sites(probe := connect(host))[-3]
    table = probe.number("table")
    probe.leave(host)
    trap_flag = 0x302
    for number, flags in [(11, 0), (24, 0), (11, trap_flag), (5, trap_flag)]:
        probe = connect(host)
        assert probe.ask("jump", report, CALLS["getppid"], number, table, table, 2, flags) == ""
    assert connect(host).ask("count") == "1"


@under("process")
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_forged_report_never_reaches_sigreturn(host, is_interrupted):
    need(os.geteuid() == 0, "only root may trace a sandbox")
    report = call_sites(probe := connect(host))[-3]
    pid = children(host.process.pid)[0]
    calls = []
    with tracing(pid):
        probe.send("jump", report, CALLS["getppid"], signal.SIGXCPU, 0, ABI["LINUX_IMAGE"])
        for number, stack in system_call_stops(pid):
            # The forged report is the one that is made on the program's own stack.
            if not ABI["STACK"] <= stack < ABI["DATA"]:
                calls.append(number)
                if is_interrupted and calls[-2:] == [CALLS["rt_sigprocmask"]] * 2:
                    os.kill(pid, signal.SIGXCPU)  # as that call returns
    assert CALLS["rt_sigprocmask"] in calls
    assert CALLS["rt_sigreturn"] not in calls
    assert probe.line() == ""


@under("process")
def test_the_key_is_in_no_frame_however_faults_and_interrupts_meet(host):
    need(os.geteuid() == 0, "only root may look into a sandbox")
    probe = connect(host)
    pid = children(host.process.pid)[0]
    key = key_of(pid)
    for _ in range(20):
        probe.ask("work", 7)
        assert probe.call("mprotect", probe.number("table"), 8 * PAGE, READ | WRITE | EXECUTE) == 0
        with Path(f"/proc/{pid}/mem").open("rb") as memory:
            memory.seek(ABI["STACK"])
            assert key not in memory.read(WINDOW)
        probe.leave(host)
        probe = connect(host)
    assert row(host)["created"] == 1


def test_it_reaches_no_address_but_its_backends(serve, chain, isolation):
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        port = other.getsockname()[1]
        path = chain("tcp", stage(), listen="tcp/7000", backends={"only": "tcp://127.0.0.1:9"})
        host = serve(path, isolation=isolation, workers=1)
        probe = connect(host)
        assert probe.ask("dial", "127.0.0.1", str(port), "hi") == "ECONNREFUSED"
        assert probe.ask("dial", "192.0.2.1", str(port), "hi") == "ENETUNREACH"
        assert probe.ask("dial", "example.org", "80", "hi") == "unknown host"
        host.wait_for_log(f"127.0.0.1:{port}, which is not among the chain's `backends`")

        # The layer's own table is no guard: with another name in it, the host refuses.
        name, forged = (int.from_bytes(it, "little") for it in (b"only", b"else"))
        for address in range(LAYERS_HEAP, LAYERS_HEAP + 8 * PAGE, 16):
            if (word := probe.number("peek", address)) & 0xFFFF_FFFF == name:
                probe.ask("poke", address, word - name + forged)
        assert probe.ask("dial", "only", str(port), "hi") == "ECONNREFUSED"
        host.wait_for_log("not among")
        eventually(lambda: any("not declare" in it["text"] for it in host.logs()))
        with pytest.raises(BlockingIOError):
            other.accept()


def test_random_writes_to_the_layer_harm_no_other_client(serve, chain, isolation):
    path = chain("tcp", stage(), listen="tcp/7000", cpu_limit="100ms")
    host, rng = serve(path, isolation=isolation, workers=1), random.Random(1)
    bystander = connect(host)
    targets = [(ABI["CONTROL"], 512), (ABI["DATA"], 1024), (LAYERS_HEAP, 8 * PAGE)]
    targets += [(ABI["PROTECTIONS"], 256), (ABI["CONTROL"] - PAGE, PAGE), (ABI["OUTBOX"], 128)]
    for count in range(1, 41):
        probe, commands = connect(host), []
        for _ in range(30):
            start, size = rng.choice(targets)
            value = rng.choice([0, 1, ALL_ONES, rng.getrandbits(12), rng.getrandbits(47)])
            commands.append(["poke", start + rng.randrange(0, size, 8), value])
            commands.append(rng.choice([["jump", ABI["LINUX_CALL"]], ["work", 1], ["count"]]))
        with contextlib.suppress(OSError):  # a crash resets the connection
            for command in commands:
                probe.send(*command)
            probe.socket.shutdown(socket.SHUT_WR)
        assert bystander.number("count") == count
    assert connect(host).ask("count") == "1"
    eventually(lambda: row(host)["crashed"] > 0)
    assert host.status()["packet_path_allocations"] == 0
