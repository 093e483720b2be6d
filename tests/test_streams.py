"""TCP and what fwp.h promises of streams, in both gateway modes."""

import random
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import REUSED, eventually, exchange, read, repeats, row, under

GROUPINGS = pytest.mark.parametrize("group", ["main", "own"])
RANDOM = random.Random(1).randbytes(10_000_000)


def ask(sock, word, count=1):
    sock.sendall(word)
    return read(sock, count)


def fill(sock):
    """Sends until the other end has taken nothing for a while, and returns what was sent."""
    timeout, sent = sock.gettimeout(), 0
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    sock.settimeout(0.5)
    with pytest.raises(TimeoutError):  # noqa: PT012
        while sent < 20 * len(RANDOM):
            sent += sock.send(RANDOM[sent % len(RANDOM) :][: 1 << 16])
    sock.settimeout(timeout)
    return (RANDOM * (sent // len(RANDOM) + 1))[:sent]


def test_a_long_stream_comes_back_whole_across_groups_after_a_half_close(edge, isolation):
    host = edge({"use": "echo", "group": "own"})
    data = RANDOM[: None if isolation in REUSED else 1_000_000]
    assert exchange(host.dial(), data) == data
    eventually(lambda: (row(host)["instances"], row(host)["exited"]) == (0, 1))
    assert host.status()["packet_path_allocations"] == 0


def test_a_stage_closes_aborts_exits_and_crashes(edge):
    host = edge("stream.c")
    assert ask(host.dial(), b"bulk 100000", None) == (bytes(range(251)) * 5000)[:0x100000]
    assert ask(host.dial(), b"exit", None) == bytes(180_000)
    for word in (b"abort", b"crash"):
        with pytest.raises(ConnectionResetError):
            ask(host.dial(), word)
    assert row(host)["crashed"] == 1


@under("process")
@GROUPINGS
def test_a_client_that_does_not_read_is_held_back_and_holds_up_no_other(edge, group):
    host = edge({"use": "echo", "group": group}, instance="shared", memory="2M")
    slow = host.dial()
    sent = fill(slow)
    assert exchange(host.dial(), RANDOM) == RANDOM
    assert read(slow, len(sent)) == sent
    assert host.logs() == []


@under("process")
def test_many_busy_connections_never_jam_three_groups(edge):
    stages = [{"source": "through.c", "group": "a"}, {"use": "echo", "group": "b"}]
    host = edge(*stages, instance="shared")
    parts = [RANDOM[n * 1000 :][:2_000_000] for n in range(16)]
    with ThreadPoolExecutor(len(parts)) as pool:
        assert list(pool.map(exchange, [host.dial() for _ in parts], parts)) == parts
    assert row(host)["crashed"] == 0


@under("process")
@GROUPINGS
def test_pause_and_resume(edge, group):
    sock = edge({"source": "stream.c", "group": group}).dial()
    assert ask(sock, b"pause 200") == b"p"
    assert ask(sock, b"hi", 2) == b"r1"


@under("process")
@GROUPINGS
def test_a_client_s_connections_share_an_instance_up_to_a_limit(edge, chain, mode, group):
    tcp = {"use": "tcp", "with": {"max_connections": 3}}
    keys = {"listen": "tcp/7000", "address": "198.18.0.10", "instance": "per-client"}
    host = edge(chain(tcp, {"source": "stream.c", "group": group}, **keys))
    first = host.dial()
    same = {"address": first.getsockname()[0]} if mode == "sockets" else {}
    socks = [first, host.dial(**same), host.dial(**same)]
    assert [ask(sock, b"hi") for sock in socks] == [b"1", b"2", b"3"]
    with pytest.raises(ConnectionError):
        ask(host.dial(**same), b"hi")
    assert row(host)["drops"]["max_connections"] == 1
    socks[1].close()
    socks[2].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socks[2].close()
    eventually(lambda: ask(first, b"hooks", 3) == b"3 2")
    assert ask(host.dial(**same), b"hi") == b"4"


@under("process")
def test_an_idle_connection_costs_nothing_and_ends_with_a_reset(edge):
    host = edge("stream.c", idle_timeout="2s", workers=1)
    sock = host.dial()
    assert ask(sock, b"hi") == b"1"
    time.sleep(0.5)

    def switches():
        files = host.home.joinpath(f"/proc/{host.process.pid}/task").glob("*/status")
        texts = [text for file in files if "worker" in (text := file.read_text())]
        return int(texts[0].split("voluntary_ctxt_switches:")[1].split()[0])

    before = switches()
    time.sleep(1)
    assert switches() - before < 10, "a timer of 25 ms would give 40"
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


@under("process")
@pytest.mark.parametrize("instance", ["per-flow", "shared"])
def test_thousands_of_short_connections_leave_nothing_behind(edge, instance):
    host = edge("echo", instance=instance, memory="256k", pool={"warm": 8})
    for _ in range(repeats(15_000 if instance == "shared" else 2000)):
        with host.dial(7000) as sock:
            sock.sendall(b"hi")
            sock.shutdown(socket.SHUT_WR)
            assert read(sock) == b"hi"
    eventually(lambda: row(host)["instances"] == (instance == "shared"))
    assert row(host)["created"] < 100
    assert (host.logs(), host.status()["packet_path_allocations"]) == ([], 0)


@under("process")
def test_running_out_of_memory_fails_one_connection_and_is_logged(edge):
    host = edge("stream.c", memory="48k")
    greedy, other = host.dial(), host.dial()
    with pytest.raises(ConnectionResetError):
        ask(greedy, b"bulk 1000000", None)
    assert "raise `memory`" in host.wait_for_log("out of memory")["message"]
    assert ask(other, b"hi") == b"1"


def test_connections_open_in_the_next_group_however_full_the_outbox_is(serve, chain):
    stages = ("tcp", "crowd.c", {"source": "stream.c", "group": "own"})
    path = chain(*stages, listen="tcp/7000", instance="shared", memory="16M")
    host = serve(path, isolation="process", workers=1)
    socks = [host.connect(7000) for _ in range(60)]
    host.process.send_signal(signal.SIGSTOP)
    for sock in socks:
        sock.sendall(b"facts")
    host.process.send_signal(signal.SIGCONT)
    assert {read(sock) for sock in socks} == {bytes(60_000) + b"- - - "}
