"""Chains between two links, with the kernel's own stacks at both ends."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from frames import CLIENT_MAC, frame, udp
from support import ROOT, SERVICE, eventually, exchange, is_dropped, read, row, there_and_back, tool

from edgectl.testing import HostError

KINDS = pytest.mark.parametrize("kind", ["packet:", "xdp:"])
OUT = {"action": "accept", "direction": "out"}


def firewall(*rules, **keys):
    return {"use": "firewall", "with": {"rules": rules}, **keys}


def test_both_directions_meet_one_instance_through_every_group(
    serve, middlebox, wire, isolation, edgectl
):
    path = middlebox({"use": "firewall", "group": "a"}, "stamp.c", {"use": "monitor", "group": "c"})
    host = serve(path, isolation=isolation, workers=2, **wire.between())
    server = wire.server()
    for number, expected in [(1, 2), (1, 4), (2, 2), (1, 6)]:
        client = wire.client(4, number)
        client.send(b"s...")
        server.sendto(*server.recvfrom(99))
        assert client.receive()[1] == expected
    server.sendto(b"uninvited", ("::ffff:198.18.0.1", 9))
    eventually(lambda: row(host)["drops"]["filtered"] == 1)

    def counted():
        flows = json.loads(edgectl("flows", "--json", "--client", "198.18.0.1", home=host.home))
        return sorted((it["packets_up"], it["bytes_up"], it["packets_down"]) for it in flows)

    eventually(lambda: counted() == [(0, 0, 1), (1, 32, 1), (1, 32, 1), (1, 32, 1)])
    assert f"{SERVICE[4]}:7000" in edgectl("flows", "test", home=host.home)
    assert host.status()["packet_path_allocations"] == 0


@KINDS
def test_the_example_carries_real_traffic_with_default_offloads(serve, wire, kind):
    subscribers = f"firewall={ROOT / 'chains/subscribers/firewall.yaml'}"
    host = serve(
        ROOT / "chains/firewall.yaml",
        workers=2,
        **wire.between("--clients", subscribers, kind=kind),
    )
    assert (
        host.status()["ports"][0]
        == {"packet:": "far (AF_PACKET)", "xdp:": "far (AF_XDP, copying)"}[kind]
    )
    listener, server, rng = wire.server(kind=socket.SOCK_STREAM), wire.server(), random.Random(1)

    def echo():
        with listener.accept()[0] as sock:
            sock.sendall(read(sock))

    for version, address in SERVICE.items():
        data = rng.randbytes(10**7)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(echo)
            assert exchange(wire.connect(version=version), data) == data
        client = wire.client(version)
        for size in (0, 1400, 1473, 30_000):
            assert there_and_back(client, server, data[:size]) == data[:size]
        tool(*wire.prefix(), "ping", "-c", "1", "-w", "20", address)
        # The error comes from the remote stack, and belongs to the datagram's flow.
        with pytest.raises(ConnectionRefusedError):
            wire.client(version, port=7001).request(b"hi")
    assert row(host)["started"] <= 4
    assert host.status()["packet_path_allocations"] == 0


@KINDS
def test_unmatched_traffic_passes_and_a_link_may_go_down(serve, middlebox, wire, kind):
    host = serve(
        middlebox(firewall({"action": "drop"}), match={"port": 7001}), **wire.between(kind=kind)
    )
    client, server = wire.client(), wire.server()
    for name in ("far", "up0"):
        wire.ip(f"link set {name} down", wire.edge)
        wire.ip(f"link set {name} up", wire.edge)
    for namespace in (wire.clients, wire.remote):
        eventually(lambda: "state UP" in tool(*wire.prefix(namespace), "ip", "link"))  # noqa: B023
    assert there_and_back(client, server, bytes(5000)) == bytes(5000)
    assert row(host)["started"] == 0
    assert is_dropped(host, wire.client(port=7001))


def test_tags_stay_on_and_make_clients_distinct(serve, middlebox, wire):
    host = serve(middlebox("stamp.c", match={"vlan": "10-20"}), **wire.between())
    near, far = wire.raw(), wire.raw(wire.remote)
    far.setsockopt(263, 8, 1)  # SOL_PACKET, PACKET_AUXDATA: the kernel moves the tag there
    far.settimeout(10)
    for vlan, stamp in [(10, 1), (20, 1), (10, 2), (30, ord("."))]:
        near.send(frame(udp("198.18.0.77", "198.18.0.200", data=b"s..."), vlan=vlan))
        while (got := far.recvmsg(2000, 64))[0][6:12] != CLIENT_MAC:
            pass
        assert (int.from_bytes(got[1][0][2][16:18], "little"), got[0][43]) == (vlan, stamp)
    assert row(host)["started"] == 2


def test_a_middlebox_cannot_leave_its_flow_and_fails_closed(serve, middlebox, wire):
    host = serve(middlebox("stamp.c"), **wire.between())
    client, server = wire.client(), wire.server()
    there_and_back(client, server)
    for offset in (9, 15, 19, 21, 23):  # the protocol, both addresses and both ports
        client.send(b"f" + bytes([offset]) + b"..")
    eventually(lambda: sum(row(host)["drops"].values()) == 5)
    assert row(host)["drops"]["forged"] >= 2
    client.send(b"c...")
    host.wait_for_log("crashed")
    client.send(b"s...")
    assert server.recv(99)[:2] == b"s\1"
    assert row(host)["messages_out"] == 3


def test_subscribers_get_their_own_settings_live(serve, middlebox, wire, edgectl, tmp_path):
    stamp = {"source": "stamp.c", "group": "b", "with": {"marks": ["x", "y"]}}
    host = serve(middlebox(firewall(OUT), stamp), workers=2, **wire.between())
    server, first, second = wire.server(), wire.client(4, 1), wire.client(4, 2)

    def client(*arguments, **more):
        return edgectl("client", *arguments, home=host.home, **more)

    def stamped(sender):
        sender.send(b"s...")
        return server.recv(99)[1:]

    assert [stamped(first), stamped(second)] == [b"\1xy", b"\1xy"]
    client(
        "set",
        "test",
        "home",
        "198.18.0.1",
        "198.18.0.2",
        "2001:db8::/64",
        "--with",
        "stamp.marks=[a]",
    )
    assert [stamped(first), stamped(second)] == [b"\1a1", b"\2a1"]
    started = row(host)["started"]
    there_and_back(wire.client(6), server)
    client("set", "test", "home", "--with", "stamp.marks=[b]")
    assert stamped(first) == b"\3b2"
    # Connections that are open are judged again.
    client("set", "test", "home", "--with", "firewall.rules=[]", "--with", "stamp.marks=")
    assert is_dropped(host, first)
    client("set", "test", "home", "--with", "firewall.rules=[{action: accept, port: 7000}]")
    assert stamped(first) == b"\4xy"
    # One that came from outside and is no longer allowed cannot be taken up from inside.
    client("set", "test", "home", "--with", "firewall.rules=[{action: accept}]")
    server.sendto(b"hi", ("::ffff:198.18.0.1", (third := wire.client()).socket.getsockname()[1]))
    assert third.receive() == b"hi"
    client("set", "test", "home", "--with", "Firewall.rules=[{action: accept, direction: out}]")
    assert is_dropped(host, third)
    assert row(host)["started"] == started
    for setting, message in [("firewall.rule=", "no setting"), ("firewall.rule=[]", "`rules`?")]:
        assert message in client("set", "test", "home", "--with", setting, status=1)

    (tmp_path / "saved.json").write_text(client("list", "test", "--json"))
    assert "firewall.rules" in client("list", "test")
    assert "both have 198.18.0.1/32" in client("set", "test", "other", "198.18.0.1", status=1)
    client("remove", "test", "home")
    assert "no subscriber" in client("remove", "test", "home", status=1)
    lines = (f"s{n}: {{prefixes: 198.19.{n // 256}.{n % 256}}}\n" for n in range(3000))
    (tmp_path / "many.yaml").write_text("".join(lines))
    client("load", "test", "many.yaml")
    client("load", "test", "saved.json")
    assert len(json.loads(client("list", "test", "--json"))) == 3001
    client("load", "test", "saved.json", "--replace")
    assert client("list", "test", "--json") == (tmp_path / "saved.json").read_text()
    assert host.status()["packet_path_allocations"] == 0


def test_required_stages_surround_every_chain(serve, middlebox, chain, wire):
    before = middlebox(firewall({"action": "drop", "port": "7001,7003"}, OUT), name="before")
    after = middlebox(firewall({"action": "drop", "port": 7002}, OUT), name="after")
    service = chain(
        "tcp",
        "udp",
        "echo",
        name="echo",
        address="198.18.0.20",
        listen=["udp/7001", "udp/7002", "tcp/7002"],
    )
    host = serve(
        middlebox("stamp.c"), service, **wire.between("--before", before, "--after", after)
    )
    assert [group["required"] for group in row(host)["groups"]] == [True, False, True]
    there_and_back(wire.client(), wire.server())
    assert is_dropped(host, wire.client(port=7001))
    assert is_dropped(host, wire.client(port=7002))
    # The tenant rewrites a port, to get past the last firewall on a connection that it accepted.
    before = row(host)["drops"]["filtered"]
    wire.client().send(b"f\x17..")
    eventually(lambda: row(host)["drops"]["filtered"] == before + 1)

    allowed, refused = wire.client(), wire.client()
    allowed.socket.connect(("198.18.0.20", 7002))
    refused.socket.connect(("198.18.0.20", 7001))
    assert allowed.request(b"hi") == b"hi"
    assert is_dropped(host, refused, index=1)
    stream = wire.socket()
    stream.settimeout(20)
    stream.connect(("198.18.0.20", 7002))
    assert exchange(stream, bytes(300_000)) == bytes(300_000)


def test_overload_is_shed_and_passes(serve, middlebox, wire):
    host = serve(middlebox("firewall"), workers=1, **wire.between())
    client, server, raw = wire.client(), wire.server(), wire.raw()
    there_and_back(client, server)
    host.process.send_signal(19)  # SIGSTOP, so that it cannot keep up
    for port in range(10_000):
        raw.send(frame(udp("198.18.0.77", "198.18.0.200", (port, 53))))
    host.process.send_signal(18)
    eventually(lambda: row(host)["messages_in"] > 4000)
    there_and_back(client, server)
    assert 10_000 <= host.status()["drops"]["port_full"] + row(host)["messages_in"] < 10_050
    assert host.status()["packet_path_allocations"] == 0


def test_mistakes(serve, middlebox, chain, wire):
    one = middlebox("firewall", tenant="a", match={"client": "198.18.0.0/25"})
    apart = middlebox(
        "firewall", tenant="b", match=[{"client": "198.18.0.128/25"}, {"remote": "::/0"}]
    )
    clashing = middlebox("firewall", tenant="c", match={"remote": "0.0.0.0/0", "port": 80})
    serve(one, apart, **wire.between()).close()
    for chains, settings, message in [
        ((one, clashing), wire.between(), "a/test and c/test match some of the same"),
        ((one,), wire.serving, "Add --uplink"),
        ((one,), {}, "is a middlebox"),
        ((one,), wire.between("--before", chain("udp", "echo")), "cannot be put around"),
        ((one,), wire.between(kind="dpdk:"), "only packet:, xdp:"),
    ]:
        with pytest.raises(HostError, match=message):
            serve(*chains, **settings)
