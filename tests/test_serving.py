"""Instances, the pool and the daemon's life, in socket mode."""

import json
import os
import random
import signal
import socket
import time
from pathlib import Path

import pytest
from support import (
    MICRO_VMS,
    REUSED,
    ROOT,
    TIMEOUT,
    assert_silent,
    children,
    eventually,
    is_alive,
    row,
    spin,
    under,
)

from edgectl.testing import Client, HostError


@pytest.mark.on_stand_in
def test_the_counter_example(serve, example, isolation):
    host = serve(example("counter.yaml"), isolation=isolation)
    first, second = host.client(), host.client()
    replies = [client.request(b"hi") for client in (first, first, second, first, second)]
    assert replies == [b"1\n", b"2\n", b"1\n", b"3\n", b"2\n"]
    assert row(host)["isolation"] == isolation


@pytest.mark.parametrize("group", ["main", "own"])
def test_datagrams_of_every_size_come_back_whole(start, group):
    client, rng = start({"use": "echo", "group": group}).client(), random.Random(1)
    for size in [0, 1, 51, 52, 53, 1472, 9000, 65507, *(rng.randrange(65507) for _ in range(30))]:
        data = rng.randbytes(size)
        assert client.request(data) == data


@pytest.mark.parametrize(
    ("instance", "expected"),
    [("per-client", [1, 2, 1, 3]), ("per-flow", [1, 1, 1, 2]), ("shared", [1, 2, 3, 4])],
)
def test_who_shares_an_instance(start, instance, expected):
    host = start("api.c", instance=instance)
    first = host.client()
    clients = [first, host.client(address=first.address), host.client(), first]
    assert [int(client.request(b"hi")) for client in clients] == expected


def test_one_client_on_many_ports_meets_one_instance(start):
    host = start("api.c", workers=4)
    address = host.client().address
    ports = [host.client(7000, address=address) for _ in range(300)]
    assert [int(port.request(b"hi")) for port in ports] == list(range(1, 301))
    assert ports[-1].request(b"hooks") == b"1 1 0 44", "256 stay open, and the oldest are closed"
    assert ports[0].request(b"hi") == b"301"


def test_a_per_flow_instance_ends_with_its_connection(start):
    client = start("api.c", instance="per-flow").client()
    assert [client.request(word) for word in (b"hi", b"close", b"hi")] == [b"1", b"2", b"1"]


def test_idle_timeout(start):
    host = start("api.c", idle_timeout="600ms")
    client = host.client()
    for count in range(1, 10):  # longer than the timeout, but never idle for it
        assert client.request(b"hi") == b"%d" % count
        time.sleep(0.1)
    eventually(lambda: row(host)["expired"] == 1)
    assert client.request(b"hi") == b"1"


@under(*MICRO_VMS)
def test_a_reply_that_takes_longer_than_the_idle_timeout_still_leaves(start):
    host = start("echo", idle_timeout="1ms", cpu_limit="5s")
    for _ in range(3):
        assert host.client().request(bytes(60_000)) == bytes(60_000)


def test_work_that_outlasts_the_idle_timeout_is_still_answered(start):
    host = start("load.c", idle_timeout="5ms", cpu_limit="30s")
    assert host.client().request(b"work 32", 6 * TIMEOUT) == b"1"
    eventually(lambda: row(host)["expired"] == 1)


def test_a_burst_grows_the_pool_and_it_shrinks_again(start):
    host = start("echo", pool={"warm": 4}, idle_timeout="1s")
    clients = [host.client(7000) for _ in range(64)]
    for round_ in range(3):
        for client in clients:
            client.send(f"{client.address} {round_}".encode())
    for client in clients:
        replies = [client.receive(6 * TIMEOUT).decode() for _ in range(3)]
        assert sorted(replies) == [f"{client.address} {round_}" for round_ in range(3)]
    assert row(host)["started"] == 64
    eventually(lambda: (row(host)["instances"], row(host)["sandboxes"]) == (0, 4))
    eventually(lambda: len(children(host.process.pid)) <= 4)
    assert host.status()["packet_path_allocations"] == 0


def test_waiting_for_a_sandbox_keeps_a_client_s_packets_in_order(start):
    host = start("echo", pool={"warm": 0}, workers=1)
    clients = [host.client(7000) for _ in range(8)]
    for number in range(20):
        for client in clients:
            client.send(bytes([number]))
    for client in clients:
        assert [client.receive(6 * TIMEOUT)[0] for _ in range(20)] == list(range(20))


@pytest.mark.parametrize(
    ("limit", "reason"), [({"pool": {"max": 3}}, "pool_max"), ({"max_clients": 3}, "max_clients")]
)
def test_past_a_limit_a_newcomer_is_refused_and_counted(start, isolation, limit, reason):
    if reason == "pool_max" and isolation in REUSED:
        pytest.skip("an idle instance is parked instead")
    host = start("api.c", **limit)
    *admitted, newcomer = (host.client() for _ in range(4))
    assert [client.request(b"hi") for client in admitted] == [b"1"] * 3
    newcomer.send(b"hi")
    eventually(lambda: row(host)["drops"][reason] == 1)
    assert_silent(newcomer)
    assert admitted[0].request(b"exit") == b"2"
    eventually(lambda: row(host)["instances"] == 2)
    assert newcomer.request(b"hi") == b"1"


def test_a_full_inbox_is_a_counted_drop(start):
    host = start("spin.c", cpu_limit="30s")
    client = host.client()
    spin(host, client)
    for sent in range(1, 9):
        client.send(bytes(60_000))
        eventually(lambda: row(host)["messages_in"] == 1 + sent)  # noqa: B023
    eventually(lambda: row(host)["drops"]["ring_full"] == 4)


def test_churn_and_crashes_allocate_nothing_on_the_packet_path(start):
    host = start({"source": "api.c", "group": "own"}, idle_timeout="20ms")
    clients, rng = [host.client(7000) for _ in range(20)], random.Random(1)
    words = [b"hi", b"exit", b"close", b"timer 1", b"log x", b"bulk 200", b"divide 0"]
    for word in rng.choices(words, [20, 20, 20, 20, 5, 1, 1], k=1500):
        rng.choice(clients).send(word)
        time.sleep(0.0005)
    eventually(lambda: row(host)["instances"] == 0, timeout=60)
    totals = row(host)
    assert totals["started"] == totals["exited"] + totals["expired"] + totals["crashed"] > 20
    assert host.status()["packet_path_allocations"] == 0


def test_several_chains_and_tenants(serve, chain, isolation, edgectl):
    host = serve(
        chain("udp", "api.c", tenant="acme", listen=["udp/7000", "udp/7001"]),
        chain("udp", "api.c", tenant="bravo", listen="udp/7002", isolation="process"),
        isolation=isolation,
    )
    address = host.client().address
    replies = [host.client(port, address=address).request(b"hi") for port in (7000, 7001, 7002)]
    assert replies == [b"1", b"2", b"1"]
    chains = json.loads(edgectl("status", "--json", home=host.home))["chains"]
    assert [(c["tenant"], c["isolation"], c["messages_in"]) for c in chains] == [
        ("acme", isolation, 2),
        ("bravo", "process", 1),
    ]
    assert "bravo/test" in edgectl("status", home=host.home)


@pytest.mark.parametrize(
    ("bind", "target"), [("::1", "::1"), ("0.0.0.0", "127.0.0.9"), ("::", "127.0.0.9")]
)
def test_replies_come_from_the_address_that_was_asked(serve, chain, link, bind, target):
    link.ip("link set lo up")
    serve(chain("udp", "echo"), options=["--bind", bind], prefix=link.prefix())
    sock = link.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM)
    sock.connect((target, 7000))
    assert Client(sock).request(b"hi") == b"hi"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_daemon(serve, chain, isolation, edgectl, ending):
    path = chain("udp", "spin.c", cpu_limit="30s")
    host = serve(path, isolation=isolation, options=["--stop-timeout", "100ms"])
    spin(host, host.client())
    sandboxes = children(host.process.pid)
    assert bool(sandboxes) == (isolation != "kvm")
    host.process.send_signal(ending)
    assert host.process.wait(30) == (-ending if ending == signal.SIGKILL else 0)
    eventually(lambda: not any(map(is_alive, sandboxes)))
    assert (host.home / "run/control.sock").exists() == (ending == signal.SIGKILL)
    assert "no host is running" in edgectl("status", home=host.home, status=1)


@under("process")
def test_a_sandbox_that_someone_else_stops_or_kills(start):
    host = start("api.c", workers=1, pool={"warm": 1, "max": 1})
    client = host.client()
    assert client.request(b"hi") == b"1"
    (sandbox,) = children(host.process.pid)
    os.kill(sandbox, signal.SIGSTOP)
    eventually(lambda: Path(f"/proc/{sandbox}/stat").read_text().split()[2] == "T")
    assert client.request(b"hi") == b"2"
    os.kill(sandbox, signal.SIGKILL)
    eventually(lambda: not is_alive(sandbox))
    client.send(b"hi")
    host.wait_for_log("lost its sandbox")
    assert client.request(b"hi") == b"1"


def test_an_idle_host_makes_no_wakeups(start):
    """The daemon's only timer at rest is for backends' names, and fires every 30 s."""
    quiet_seconds = 6
    host = start("echo")
    host.client().request(b"hi")

    def switches():
        files = Path(f"/proc/{host.process.pid}/task").glob("*/status")
        return [line for file in files for line in file.read_text().splitlines() if "ctxt" in line]

    def is_quiet():
        before = switches()
        time.sleep(quiet_seconds)
        states = Path(f"/proc/{host.process.pid}/task").glob("*/stat")
        return switches() == before and all(") S " in file.read_text() for file in states)

    eventually(is_quiet, timeout=40)


def test_a_busy_port(serve, chain, edgectl):
    path = chain("udp", "echo")
    host = serve(path, workers=2)
    error = edgectl("run", path, "--bind", host.address, status=1)
    assert f"cannot listen on {host.address}:7000: Address already in use" in error
    assert host.client().request(b"hi") == b"hi"


@pytest.mark.parametrize(
    ("second", "message"),
    [({"name": "other"}, "both claim udp/7000"), ({"listen": "udp/7001"}, "two chains named test")],
)
def test_chains_that_clash(serve, chain, second, message):
    with pytest.raises(HostError, match=message):
        serve(chain("udp", "echo"), chain("udp", "echo", **second))


@pytest.mark.parametrize("stages", [("ping", "udp", "echo"), ("api.c",)])
def test_socket_mode_refuses_packet_stages(serve, chain, stages):
    with pytest.raises(HostError, match=r"(?s)takes raw packets.*--interface"):
        serve(chain(*stages))


def test_missing_privilege(edgectl, link):
    drop = [*link.prefix(), "setpriv", "--bounding-set=-net_raw"]
    error = edgectl("run", ROOT / "chains/ping.yaml", "--interface", "near", status=1, prefix=drop)
    assert "needs root or CAP_NET_RAW" in error
