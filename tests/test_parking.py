"""An idle instance gives up its sandboxes, and comes back whole."""

import random
import socket
import ssl
import time
from contextlib import suppress

import pytest
from support import REUSED, children, eventually, read, row, spin, under

pytestmark = under(*REUSED)
ONE = {"warm": 1, "max": 1}


@pytest.mark.parametrize("most", [1, 3])
def test_many_clients_keep_their_state_in_few_sandboxes(start, most):
    stages = ("through.c", {"source": "load.c", "group": "app"})
    host = start(*stages, pool={"warm": 1, "max": most}, idle_timeout="1h")
    rng, counts = random.Random(1), {host.client(7000): 0 for _ in range(200)}
    for _ in range(40):
        for client in (burst := rng.sample(list(counts), 40)):
            client.send(b"fill 1")
        for client in burst:
            counts[client] += 1
            assert int(client.receive()) == counts[client]
    assert row(host)["created"] <= 2 * most
    assert row(host)["woken"] > 1000
    assert host.status()["packet_path_allocations"] == 0


def test_clients_that_keep_coming_back_get_sandboxes_of_their_own(start):
    host = start("api.c", workers=1)
    clients = [host.client(7000) for _ in range(40)]

    def none_was_woken():
        before = row(host)["woken"]
        for client in clients:
            client.request(b"hi")
            time.sleep(0.005)
        return row(host)["woken"] == before and row(host)["parked"] == 0

    eventually(none_was_woken, timeout=30)
    assert row(host)["sandboxes"] >= len(clients)


def test_a_chain_scales_to_zero_and_back(start):
    host = start("api.c", pool={"warm": 0})
    assert (client := host.client()).request(b"hi") == b"1"
    eventually(lambda: (row(host)["parked"], row(host)["sandboxes"]) == (1, 0))
    eventually(lambda: not children(host.process.pid))
    assert row(host)["memory"] < 32 << 10
    assert client.request(b"hi") == b"2"


def test_a_timer_wakes_it_even_if_it_has_to_wait_for_a_sandbox(start):
    host = start("through.c", {"source": "load.c", "group": "app"}, pool=ONE, cpu_limit="30s")
    sleeper, other = host.client(), host.client()
    assert sleeper.request(b"timer 12c") == b"1"
    assert other.request(b"work 258", 30) == b"1"
    assert (sleeper.receive(), row(host)["woken"]) == (b"2", 1)


def test_a_parked_instance_expires_without_waking(start):
    host = start("api.c", pool=ONE, idle_timeout="2s")
    assert [host.client().request(b"hi") for _ in range(3)] == [b"1"] * 3
    eventually(lambda: row(host)["expired"] == 3)
    assert (row(host)["woken"], row(host)["parked"]) == (0, 0)


def test_one_that_is_at_work_is_not_parked(start):
    host = start("spin.c", pool=ONE, cpu_limit="1s")
    waiting, spinning = host.client(), host.client()
    assert waiting.request(b"hi") == b"1"
    spin(host, spinning)
    assert (waiting.request(b"hi", 60), row(host)["crashed"]) == (b"2", 1)


def test_one_with_many_megabytes_is_parked_too(start):
    host = start("load.c", pool=ONE, memory="64M", cpu_limit="30s", idle_timeout="10min")
    large, other = host.client(), host.client()
    for turn in (b"1", b"2", b"3"):
        assert (large.request(b"fill 4000", 60), other.request(b"hi", 60)) == (turn, turn)
    assert row(host)["woken"] == 4


def test_a_tls_transfer_is_parked_at_random_points(edge):
    host = edge("tls", {"use": "echo", "group": "app"}, pool=ONE)
    context, rng = ssl.create_default_context(), random.Random(1)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls, sock, turns = context.wrap_bio(incoming, outgoing), host.dial(), []
    sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    with context.wrap_socket(host.dial()) as rival:

        def push_out():
            time.sleep(0.001)
            rival.sendall(b"x")
            turns.append(read(rival, 1))

        def patiently(step):
            while True:
                with suppress(ssl.SSLWantReadError):
                    return step()
                while part := outgoing.read(rng.randint(1, 1 + outgoing.pending // 2)):
                    sock.sendall(part)
                    push_out()
                incoming.write(part := sock.recv(rng.randint(1, 30_000)))
                assert part
                push_out()

        patiently(tls.do_handshake)
        for size in (1, 100_000, 300, 20_000, 150_000):
            tls.write(data := rng.randbytes(size))
            back = b""
            while len(back) < size:
                back += patiently(lambda: tls.read(1 << 16))
            assert back == data
    assert set(turns) == {b"x"}
    assert row(host)["woken"] > 100
    assert (row(host)["crashed"], row(host)["started"]) == (0, 2)
