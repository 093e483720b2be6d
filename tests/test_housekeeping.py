"""Work that no client is waiting for yields to live clients, and a backlog has an age limit."""

import signal
from contextlib import contextmanager

import pytest
from support import REUSED, TIMEOUT, eventually, read, row, under

CROWD = 800


@contextmanager
def stopped(host):
    """All that happens meanwhile reaches the host at once."""
    host.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        host.process.send_signal(signal.SIGCONT)


@under(*REUSED)
@pytest.mark.parametrize(
    ("mode", "instance"),
    [("sockets", "per-flow"), ("sockets", "per-client"), ("packets", "per-flow")],
)
def test_a_live_client_overtakes_a_crowd_of_closes(edge, instance, mode):
    host = edge("closing.c", workers=1, instance=instance, pool={"warm": 4})
    crowd = [host.dial(7000) for _ in range(CROWD)]
    for sock in crowd:
        sock.sendall(b"hi")
        read(sock, 1)
    live = host.dial(7000)
    eventually(lambda: row(host)["parked"] == CROWD + 1 and row(host)["sandboxes"] == 4)
    created = row(host)["created"]
    with stopped(host):
        for sock in crowd:
            sock.close()
        live.sendall(b"log")
    assert read(live, 1)
    eventually(lambda: host.status()["tenants"][0]["connections"] == 1)
    eventually(lambda: len(host.logs()) >= 500)  # which is all that the log allows at once
    # The log has them in the order in which they were served.
    messages = [record["message"] for record in host.logs()]
    assert messages.index("served") < CROWD / 4
    assert row(host)["created"] - created < 20
    assert host.status()["packet_path_allocations"] == 0


@under("process")
@pytest.mark.parametrize("mode", ["sockets", "packets"])
def test_slow_closes_make_few_new_sandboxes(edge, mode):
    host = edge("closing.c", workers=1, instance="per-flow", pool={"warm": 4})
    crowd = [host.dial(7000) for _ in range(200)]
    for sock in crowd:
        sock.sendall(b"delay %x" % 5_000_000)
        read(sock, 1)
    eventually(lambda: row(host)["parked"] == len(crowd) and row(host)["sandboxes"] == 4)
    created = row(host)["created"]
    with stopped(host):
        for sock in crowd:
            sock.close()
    eventually(lambda: len(host.logs()) == len(crowd))
    assert row(host)["created"] - created < 20


@under("process")
@pytest.mark.parametrize("mode", ["packets"])
def test_a_client_whose_close_is_waiting_is_served_on_its_other_connection(edge, link):
    host = edge("closing.c", workers=1, instance="per-client", pool={"warm": 4})
    for number in range(20, 220):
        link.ip(f"address add 198.18.0.{number}/24 dev near")
    crowd = [link.connect(number=number) for number in range(20, 220)]
    closing, live = link.connect(), link.connect()
    eventually(lambda: row(host)["parked"] == len(crowd) + 1)
    with stopped(host):
        for sock in (*crowd, closing):
            sock.close()
        live.sendall(b"log")
    eventually(lambda: len(host.logs()) == len(crowd) + 2)
    assert [record["message"] for record in host.logs()].index("served") < len(crowd) / 2


@under(*REUSED)
def test_a_backlog_of_crashing_datagrams_does_not_outlast_the_flood(start):
    # One at a time, the 500 would take 10 s.
    host = start("closing.c", workers=1, pool={"warm": 1, "max": 1})
    sources = [host.client(7000) for _ in range(500)]
    with stopped(host):
        for source in sources:
            source.send(b"slowly crash")
    eventually(lambda: row(host)["drops"]["backlog_timeout"] > 0)
    eventually(lambda: row(host)["instances"] == 0)
    assert row(host)["crashed"] < 400
    assert host.client().request(b"hi") == b"1"


@under("process")
def test_a_few_newcomers_wait_for_as_long_as_a_slow_chain_needs(start):
    host = start("load.c", workers=1, pool={"warm": 1, "max": 1}, cpu_limit="30s")
    slow, *others = (host.client(7000) for _ in range(4))
    slow.send(b"work a00")
    eventually(lambda: row(host)["started"] == 1)
    for client in others:
        client.send(b"hi")
    assert [client.receive(12 * TIMEOUT) for client in others] == [b"1"] * 3
