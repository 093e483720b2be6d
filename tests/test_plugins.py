"""Lookup plugins: what is refused, what the shipped ones do, and changes under traffic."""

import json
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from frames import CLIENT_MAC, frame, icmp, ip, udp
from support import TIMEOUT, assert_silent, need, row, there_and_back

from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake
from edgectl._internal.plugins import compiler as plugins

A, B, C, REMOTE = "198.18.0.65", "198.18.0.66", "198.18.0.99", "198.18.0.200"
OTHER_MAC = bytes.fromhex("020000000003")


@pytest.fixture
def plugin(tmp_path):
    """Writes one. Its body starts on line 5."""

    def write(body, before=""):
        path = tmp_path / "plugin.c"
        path.write_text(
            f"#include <edge_lookup.h>\n{before}\nEDGE_LOOKUP(packet, client)\n{{\n{body}\n}}\n"
        )
        return path.name

    return write


def stamp(source, ports=(5000, 53), **more):
    return frame(udp(source, REMOTE, ports, b"s..."), **more)


@pytest.mark.parametrize(
    ("body", "before", "reason"),
    [
        ("return packet->data[300];", "", "data_end"),
        (
            "return *edge_find(m, &packet->len);",
            "EDGE_HASH(m, uint32_t, uint32_t, 4);",
            "edge_find",
        ),
        (
            "return t[packet->remote_port];",
            "static const uint32_t t[3] = {1, 2, 5};",
            "size of its array",
        ),
        ("while (edge_now_ns()) {}\nreturn 0;", "", "constant bound"),
        ("return ((int (*)(void))7)();", "", "something other than edge_find"),
    ],
)
def test_a_refusal_quotes_the_reason_and_the_line(edgectl, plugin, body, before, reason):
    message = edgectl("plugin", "check", plugin(body, before), status=1)
    assert message.startswith("plugin.c:5: error: the plugin is refused: ")
    assert body.splitlines()[0] in message
    assert reason in message


def test_other_mistakes(edgectl, plugin):
    for arguments, message in [
        (("return oops;",), "plugin.c:5:8: error: use of undeclared"),
        (("return f();", "int f(void);"), "it uses `f`"),
        (("return 0;", "EDGE_ARRAY(m, uint64_t, 1 << 30);"), "map m is past the limits"),
    ]:
        assert message in edgectl("plugin", "check", plugin(*arguments), status=1)
    assert "Did you mean `by-mac`" in edgectl("plugin", "check", "by_mac", status=1)


def test_the_shipped_ones(middlebox, replay, tmp_path):
    path, other = middlebox("stamp.c"), middlebox("through.c", name="other", match={"port": 1})

    def stamps(frames, name, map_, entries):
        (tmp_path / "map.yaml").write_text(entries)
        passed = replay(frames, path, other, "--plugin", name, "--map", f"{map_}=map.yaml")
        return [it[-3] for it in passed]

    back, untouched = frame(udp(REMOTE, A, (53, 5000), b"s..."), True), ord(".")
    arp = b"\xff" * 6 + OTHER_MAC + b"\x08\x06" + bytes(28)
    frames = [stamp(A), stamp(B), back, stamp(A, vlan=5), stamp(A, mac=OTHER_MAC), arp]
    assert stamps(frames, "by-mac", "macs", f"{OTHER_MAC.hex(':')}: drop") == [1, 2, 3, 1]
    assert replay.report["drops"]["plugin"] == 2

    error = frame(icmp(REMOTE, A, (3, 1), bytes(4) + udp(A, REMOTE, data=b"...")), True)
    frames = [stamp(A), stamp(A, (5001, 53)), error, back, stamp(A, (1, 80)), stamp(A, (1, 81))]
    assert stamps(frames, "by-5-tuple", "ports", "80: other\n81: pass") == [
        1,
        1,
        untouched,
        2,
        untouched,
        untouched,
    ]
    assert [it["messages_in"] for it in replay.report["chains"]] == [4, 1]

    datagram = udp("2001:db8:1::1", "2001:db8::9")[40:]
    hidden = ip("2001:db8:1::1", "2001:db8::9", 60, b"\x11\x40" + bytes(518) + datagram)
    assert stamps([frame(hidden)], "by-5-tuple", "ports", "53: drop") == []

    entries = f"198.18.0.64/26: test\n{A}: test:7\n{B}: default/test:7\n198.18.0.96/28: drop"
    frames = [stamp(it) for it in (A, B, C, "198.18.0.70", "198.18.0.71", "198.18.0.1")]
    assert stamps([*frames, back], "by-prefix", "prefixes", entries) == [1, 2, 1, 1, untouched, 3]


def test_a_verdict_is_remembered_unless_the_plugin_asks(middlebox, replay, plugin):
    body = """for (const uint8_t *at = packet->data + 42; at < packet->data + 46; at++)
    if (at + 1 <= packet->data_end && *at == '!')
        return EDGE_DROP + FLAG;
return CHAIN_test + FLAG;"""
    frames = [frame(udp(A, REMOTE, data=data)) for data in (b"ab", b"a!", b"ab")]
    path = middlebox("through.c", match={"port": 1})
    assert replay(frames, path, "--plugin", plugin(body, "#define FLAG 0")) == frames
    assert (
        replay(frames, path, "--plugin", plugin(body, "#define FLAG EDGE_EVERY_PACKET"))
        == frames[::2]
    )
    assert replay.report["chains"][0]["messages_in"] == 2


BY_FIRST_PACKET = """
if (edge_find(blocked, &packet->client) || packet->data + 43 > packet->data_end)
    return EDGE_DROP;
if (packet->data[42] != '!')
    return EDGE_DROP;
edge_set_key(client, packet->client_port);
return CHAIN_test;"""


def test_a_verdict_holds_for_its_flow_through_unrelated_changes(node, version, plugin, tmp_path):
    path = tmp_path / plugin(BY_FIRST_PACKET, "EDGE_HASH(blocked, edge_address, uint8_t, 64);")
    (tmp_path / "map.yaml").write_text("127.7.0.1: 1\n127.7.0.2: 1\n")
    lasting = {"idle_timeout": "1h"}
    node.cli("deploy", version("one", **lasting), "--watch", "0")
    node.cli("plugin", "load", path)
    client, refused = node.client(), node.client()
    assert client.request(b"!") == b"one 1"
    refused.send(b"no")
    changes = [
        ("deploy", version("other", name="other", listen="udp/7001"), "--watch", "0"),
        ("client", "set", "other", "shop", client.address),
        ("client", "set", "test", "shop", "127.9.0.0/16"),
        ("client", "remove", "test", "shop"),
        ("remove", "other"),
        ("plugin", "set", "blocked", "127.7.0.1", "1"),
        ("plugin", "fill", "blocked", tmp_path / "map.yaml"),
        ("plugin", "delete", "blocked", "127.7.0.1"),
        ("deploy", version("two", **lasting), "--watch", "0"),
    ]
    for count, change in enumerate(changes, 2):
        node.cli(*change)
        assert client.request(b"more") == b"one %d" % count, change
    refused.send(b"!")
    assert_silent(refused)

    # The plugin is asked again once something that it looked up has changed, or a plugin is loaded.
    node.cli("plugin", "set", "blocked", client.address, "1")
    client.send(b"!")
    assert_silent(client)
    node.cli("plugin", "load", path)
    assert refused.request(b"!") == b"two 1"
    assert node.api.status()["packet_path_allocations"] == 0


def test_edits_of_a_large_map_are_saved_without_the_rest(node, tmp_path):
    def saved():
        node.stop()
        with closing(sqlite3.connect(node.home / "state/host.sqlite")) as database:
            rows = {*database.execute("SELECT * FROM own WHERE kind || name LIKE '%steering%'")}
        node.start()
        return rows

    entries = {f"10.0.{n >> 8}.{n & 255}/32": "drop" for n in range(3000)}
    (tmp_path / "map.json").write_text(json.dumps(entries))
    node.cli("plugin", "load", "by-prefix", "--map", f"prefixes={tmp_path}/map.json")
    before = saved()
    node.cli("plugin", "set", "prefixes", "10.0.0.1", "pass")
    node.cli("plugin", "set", "prefixes", "10.1.0.0/16", "pass")
    node.cli("plugin", "delete", "prefixes", "10.0.0.2")
    assert 0 < len(repr(saved() - before)) < 1000
    entries |= {"10.0.0.1/32": "pass", "10.1.0.0/16": "pass"}
    del entries["10.0.0.2/32"]
    assert [*node.json("plugin", "show", "prefixes").items()] == [*entries.items()]
    node.cli("plugin", "unload")
    assert saved() == set()


def test_swaps_under_traffic_lose_nothing(serve, middlebox, wire, edgectl, plugin):
    host = serve(middlebox("firewall"), workers=2, **wire.between("--plugin", "by-mac"))
    client, server, stop = wire.client(), wire.server(), threading.Event()
    there_and_back(client, server)
    answers = []

    def talk():
        while not stop.is_set() and len(answers) < 10**6:
            answers.append(there_and_back(client, server, b"%d" % len(answers)))

    def ask(*arguments, **more):
        return edgectl("plugin", *arguments, home=host.home, **more)

    counting = plugin(
        "uint64_t *n = edge_find(seen, &(uint32_t){1});\nif (n) __sync_fetch_and_add(n, 1);\n"
        "struct { edge_mac mac; uint16_t vlans[2]; } key = {packet->client_mac};\n"
        "edge_set_key(client, key);\nreturn CHAIN_default_test + EDGE_EVERY_PACKET;",
        "EDGE_ARRAY(seen, uint64_t, 2); EDGE_HASH(macs, edge_mac, edge_verdict, 65536);",
    )
    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk)
        try:
            ask("set", "macs", CLIENT_MAC.hex("-"), "broadcast")
            ask("load", counting)
            assert int(json.loads(ask("show", "seen", "--json"))["1"]) > 0
            assert "refused" in ask("load", plugin("return packet->data[99];"), status=1)
            assert host.status()["plugin"]["name"] == "plugin"
            assert "indices end at 1" in ask("set", "seen", "2", "0", status=1)
            ask("load", "by-mac")
        finally:
            stop.set()
        talking.result(TIMEOUT)
    assert json.loads(ask("show", "macs", "--json")) == {CLIENT_MAC.hex(":"): "broadcast"}
    assert len(answers) > 100
    assert (row(host)["started"], host.status()["packet_path_allocations"]) == (1, 0)


def test_the_daemon_verifies_for_itself(serve, chain, plugin, tmp_path):
    host = serve(chain("udp", "echo"))
    bad = plugins._compile(tmp_path / plugin("return packet->data[99];"), {})
    for compiled in (bad, bad[:200], b""):
        change = plugins.Plugin("bad", compiled, 0, []).change()
        with pytest.raises(Mistake, match="plugin bad is refused"):
            Api(host.home / "run").steer([change])
    assert host.client().request(b"hi") == b"hi"


def test_without_privilege_in_socket_mode(serve, chain, edgectl):
    need(
        shutil.which("setpriv") and os.geteuid() == 0, "dropping privileges needs root and setpriv"
    )
    chains = chain("udp", "api.c", name="a"), chain("udp", "echo", name="b", listen="udp/7001")
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    host = serve(*chains, options=["--plugin", "by-prefix"], prefix=powerless, isolation="process")
    first, second, third = (host.client(7000) for _ in range(3))
    first.send(b"hi")
    assert_silent(first)
    for client, value in [(first, "a:1"), (second, "a:1"), (third, "b")]:
        edgectl("plugin", "set", "prefixes", client.address, value, home=host.home)
    assert [it.request(b"hi") for it in (first, second, third)] == [b"1", b"2", b"hi"]
    edgectl("plugin", "unload", home=host.home)
    assert [it.request(b"hi") for it in (first, second, third)] == [b"1", b"1", b"1"]
