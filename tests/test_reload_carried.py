"""What a reload hands over besides instances: sockets, ports, steering, records and ledgers.

In the block of `reloading`, the new daemon has made its early copy, and the old one still serves.
"""

import itertools
import json
import os
import re
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from frames import ACK, CLIENT_MAC, RST, SYN, checksum, frame, tcp, udp
from handing_over import LASTING, QUICK, configure, fail_to_reload, reload, reloading, started
from hosts import Traffic
from keyed import ask, front, keyed
from support import SERVICE, TIMEOUT, assert_silent, eventually, exchange, is_alive, read, tool
from test_access_log import LOGGING, fetch
from test_caplets import KEY, OWNER
from test_dhcp import answer, request

from edgectl._internal.caplets.channel import Request, Status, sequence_now
from edgectl.testing import Client

ECHO = ("tcp", "udp", "echo")
BOTH = {"listen": ["udp/7000", "tcp/7000"], **LASTING}
STRANGER, OTHER_ADDRESS = "198.18.0.77", "198.18.0.11"


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda *paths, **settings: started(stack, tmp_path, *paths, **settings)


@contextmanager
def echoing(link):
    """Bursts of datagrams and of connections, each of which must be answered exactly once."""
    clients, numbers = [link.client(4, 1 + n % 2) for n in range(4)], itertools.count()

    def send_datagrams():
        burst = sorted(b"%d" % next(numbers) for _ in range(4))
        for client, data in itertools.product(clients, burst):
            client.send(data)
        return all(sorted(it.receive() for _ in burst) == burst for it in clients)

    def connect():
        with link.inside(link.clients), ExitStack() as stack:
            address = (SERVICE[4], 7000)
            burst = [stack.enter_context(socket.create_connection(address, TIMEOUT)) for _ in "12"]
            return all(exchange(sock, b"hi") == b"hi" for sock in burst)

    with Traffic(send_datagrams, 0.002) as datagrams, Traffic(connect, 0.02) as connections:
        yield
    assert {*datagrams.answers, *connections.answers} == {True}


# ---- Socket mode ----


def test_workers_and_addresses_change_and_no_client_notices(start, chain, link):
    def has_sockets(*addresses):
        def listed(kind):
            lines = tool(*link.prefix(link.edge), "ss", "-ln", kind)
            return sorted(re.findall(r"(\S+):7000 ", lines))

        return eventually(lambda: listed("-u") == listed("-t") == sorted(addresses))

    def is_served(address):
        sock = link.socket(socket.AF_INET, socket.SOCK_DGRAM)
        sock.connect((address, 7000))
        try:
            return Client(sock).request(b"hi") == b"hi"
        except ConnectionRefusedError:
            return False

    own = SERVICE[4]
    for address in (own, OTHER_ADDRESS):
        link.ip(f"address add {address}/24 dev far", link.edge)
    ticker = chain("udp", "ticker.c", name="ticker", listen="udp/7001", **LASTING)
    node = start(chain(*ECHO, **BOTH), ticker, link=link, bind="127.0.0.1")
    reload(node, bind="0.0.0.0", workers=2)
    assert has_sockets("127.0.0.1", "127.0.0.1", "0.0.0.0", "0.0.0.0")

    # This client sends just once, so its flow's route is never renewed.
    listener = link.client(port=7001)
    listener.send(b"")
    with Traffic(lambda: int(listener.receive()), 0) as ticks, echoing(link):
        fail_to_reload(node, bind=own)
        assert is_served(OTHER_ADDRESS)
        configure(node, bind="198.18.0.12")
        assert "Give --bind an address" in node.cli("reload", status=1)
        reload(node, bind=own, workers=3)
        assert has_sockets(own, own, own)
        assert not is_served(OTHER_ADDRESS)
        reload(node, bind=[own, OTHER_ADDRESS], workers=1)
        assert has_sockets(own, own, own, OTHER_ADDRESS)
        assert is_served(OTHER_ADDRESS)
    assert ticks.answers == list(range(1, len(ticks.answers) + 1))
    node.cli("remove", "test")
    assert has_sockets()


# ---- Packet mode ----


def next_frame(raw, is_wanted):
    raw.settimeout(TIMEOUT)
    while not is_wanted(data := raw.recv(2048)):
        pass
    return data


def broadcast(packet):
    return b"\xff" * 6 + frame(packet)[6:]


def fragments(packet, at):
    def fragment(offset, payload, more):
        start = packet[:2] + struct.pack("!3H", 20 + len(payload), 9, more << 13 | offset // 8)
        start += packet[8:10]
        return start + checksum(start + packet[12:20]) + packet[12:20] + payload

    return fragment(0, packet[20 : 20 + at], 1), fragment(at, packet[20 + at :], 0)


@pytest.mark.parametrize("kind", ["packet", "xdp"])
def test_a_port_loses_no_frame_and_doubles_none(start, chain, link, kind):
    def filter_id():
        return re.findall(r"prog/xdp id (\d+)", tool(*link.prefix(link.edge), "ip", "-d", "link"))

    # The host's own stack has the address too, and would refuse whatever the filter let by.
    if kind == "xdp":
        link.ip(f"address add {SERVICE[4]}/24 dev far", link.edge)
    echo = chain(*ECHO, address=[SERVICE[4]], **BOTH)
    node = start(echo, link=link, interface=f"{kind}:far", workers=2)
    stream, first_filter = link.connect(), filter_id()
    with echoing(link):
        fail_to_reload(node)
        assert filter_id() == first_filter
        for _ in range(2):
            reload(node)
            stream.sendall(b"more")
            assert read(stream, 4) == b"more"
    assert exchange(stream, bytes(5 << 20)) == bytes(5 << 20)  # it takes every buffer in turn
    assert node.api.status()["drops"]["port_full"] == 0
    assert (filter_id() != first_filter) == (kind == "xdp")

    later = chain("tcp", "echo", address=[SERVICE[4]], name="later", listen="tcp/7001")
    node.cli("deploy", later, *QUICK)
    assert exchange(link.connect(7001), b"hi") == b"hi"
    node.stop()
    eventually(lambda: not filter_id())


def test_gateways_remember_cookies_fragments_and_dhcp_requests(start, chain, middlebox, wire):
    def from_service(port):
        wanted = socket.inet_aton(STRANGER) + struct.pack("!HH", 7000, port)
        return lambda data: data[:6] == CLIENT_MAC and data[30:38] == wanted

    def segment(flags, numbers, data=b""):
        return broadcast(tcp(STRANGER, OTHER_ADDRESS, (5001, 7000), flags, numbers, data))

    # Half of `max_clients` is taken, so each SYN gets a cookie.
    echo = chain(*ECHO, address=[OTHER_ADDRESS], name="echo", max_clients=4, **BOTH)
    node = start(echo, middlebox("firewall"), link=wire, interface="far", uplink="up0", workers=2)
    near, remote = wire.raw(), wire.raw(wire.remote)
    for source in (STRANGER, "198.18.0.78"):
        near.send(broadcast(udp(source, OTHER_ADDRESS, (4000, 7000))))
    eventually(lambda: node.row("echo")["instances"] == 2)
    text = bytes(range(200))
    head, tail = fragments(udp(STRANGER, OTHER_ADDRESS, (5000, 7000), text), 104)

    with reloading(node):
        near.send(broadcast(head))
        near.send(segment(SYN, (100, 0)))
        (cookie,) = struct.unpack_from("!I", next_frame(near, from_service(5001)), 38)
        near.send(request())
        next_frame(remote, request().__eq__)
    near.send(broadcast(tail))
    assert next_frame(near, from_service(5000)).endswith(text)
    near.send(segment(ACK, (101, (cookie + 1) % 2**32), b"proof"))
    reply = next_frame(near, lambda it: from_service(5001)(it) and (it[47] & RST or it[54:]))
    assert (reply[-5:], node.row("echo")["syn_cookies"]) == (b"proof", 1)
    remote.send(answer(xid=78))
    remote.send(answer())
    assert next_frame(near, {answer(xid=78), answer()}.__contains__) == answer()

    configure(node, workers=1)
    assert "in packet mode a reload cannot change `workers`" in node.cli("reload", status=1)


# ---- Steering ----

BY_FIRST_PACKET = """#include <edge_lookup.h>
EDGE_HASH(blocked, edge_address, uint8_t, 64);
EDGE_ARRAY(runs, uint64_t, 2);
static uint64_t total;

EDGE_LOOKUP(packet, client)
{
    uint64_t *shown = edge_find(runs, &(uint32_t){1});
    if (shown)
        *shown = ++total;
    if (edge_find(blocked, &packet->client) || packet->data + 43 > packet->data_end)
        return EDGE_DROP;
    if (packet->data[42] != '!')
        return EDGE_DROP;
    edge_set_key(client, packet->client_port);
    return CHAIN_test;
}
"""


def test_a_verdict_holds_for_its_flow_and_a_plugin_keeps_what_it_wrote(start, version, tmp_path):
    def runs():
        return int(node.json("plugin", "show", "runs")["1"])

    (tmp_path / "plugin.c").write_text(BY_FIRST_PACKET)
    node = start(version("one", **LASTING))
    node.cli("plugin", "load", tmp_path / "plugin.c")
    node.cli("plugin", "set", "blocked", "127.7.0.1", "1")
    early, late, refused = node.client(), node.client(), node.client()
    assert early.request(b"!") == b"one 1"
    with reloading(node):
        refused.send(b"no")
        assert late.request(b"!") == b"one 1"
    assert runs() == 3
    assert [early.request(b"more"), late.request(b"more")] == [b"one 2"] * 2
    reload(node, workers=3)
    blocked = Client(node.socket(source="127.7.0.1"))
    for client in (refused, blocked):
        client.send(b"!")
    assert [early.request(b"more"), late.request(b"more")] == [b"one 3"] * 2
    assert_silent(refused)
    assert_silent(blocked)
    eventually(lambda: runs() == 4)

    # An answer still depends on what the plugin looked up for it.
    node.cli("plugin", "set", "blocked", early.address, "1")
    early.send(b"!")
    assert late.request(b"more") == b"one 4"
    assert_silent(early)


def test_subscribers_keep_their_instances_and_their_settings(start, version):
    def ask(source):
        return Client(node.socket(source=source)).request(b"")

    def subscribe(name, prefix, word):
        node.cli("client", "set", "test", name, prefix, "--with", f"version.word={word}")

    node = start(version("shared", instance="shared", **LASTING))
    old = node.client()
    assert old.request(b"") == b"shared 1"
    # No subscriber fits the version that drains from here on.
    node.cli("deploy", version("one", **LASTING), *QUICK)
    subscribe("gone", "127.7.0.0/16", "gone")
    subscribe("shop", "127.9.0.0/16", "own")
    node.cli("client", "remove", "test", "gone")
    listed = node.json("client", "list", "test")
    assert ask("127.9.0.1") == b"own 1"
    reload(node)
    assert node.json("client", "list", "test") == listed
    assert old.request(b"") == b"shared 2"
    subscribe("first", "127.6.0.0/16", "first")
    subscribe("second", "127.8.0.0/16", "second")
    assert [ask(f"127.{n}.0.2") for n in (9, 8, 7)] == [b"own 2", b"second 1", b"one 1"]
    subscribe("shop", "127.9.0.0/16", "new")
    assert ask("127.9.0.3") == b"new 3"


# ---- Records ----


def test_the_log_the_counters_and_the_flows_go_on(start, version):
    def talk():
        client.request(b"log")
        client.request(b"count")

    def said():
        return [it for it in node.api.get("/v1/logs", after=0) if it["message"] == "said by one"]

    node = start(version("old", "message", **LASTING), workers=2)
    node.client().send(b"")
    eventually(lambda: node.row()["crashed"] == 1)
    node.cli("deploy", version("one", **LASTING), *QUICK)
    eventually(lambda: not node.row()["older_versions"])
    client = node.client()
    talk()
    first = eventually(said)
    for workers in (1, 2):
        with reloading(node, workers=workers):
            talk()
            before = node.samples()
        talk()
    eventually(lambda: len(said()) == 5)
    log = node.api.get("/v1/logs", after=0)
    assert [it["sequence"] for it in log] == list(range(1, len(log) + 1))
    assert said()[:1] == first
    assert eventually(lambda: node.records("said by one")[4:]) == said()[4:]

    row, after = node.row(), node.samples()
    counts = [row[it] for it in ("started", "crashed", "messages_in", "messages_out")]
    assert counts == [2, 1, 11, 10]
    totals = [it for it in before if re.search("_(total|count|bucket)$", it[0])]
    assert any(before[it] for it in totals if it[0].endswith("_bucket"))
    assert [it for it in totals if after[it] < before[it] and it[0].startswith("edge")] == []
    assert [(it["client"], it["packets_up"]) for it in node.api.get("/v1/flows")] == [
        (client.address, 5)
    ]


def test_the_access_log_has_every_request_once_and_in_order(start, chain):
    node = start(chain("tcp", LOGGING, "records.c", listen="tcp/7000", **LASTING))
    sock, numbers = node.socket(kind=socket.SOCK_STREAM), itertools.count()
    with Traffic(lambda: fetch(sock, f"/?{next(numbers)}"), 0.002) as traffic:
        fail_to_reload(node)
        reload(node)
    count = len(traffic.answers)
    assert traffic.answers == [200] * count
    eventually(lambda: node.row()["access_lines"] == count)
    lines = (node.home / "logs/default/test.log").read_text()
    assert re.findall(r'"target":"/\?(\d+)"', lines) == list(map(str, range(count)))


# ---- Ledgers ----


def test_no_request_is_admitted_twice_and_a_pending_one_waits_for_the_disk(start, chain, tmp_path):
    def status(request):
        return request.open(node.client().request(request.datagram)).status

    (tmp_path / "device.key").write_text(KEY)
    guard = {"use": "caplets", "group": "guard", "with": {"key": "device.key"}}
    node = start(chain("udp", guard, "echo", **LASTING))
    early, late, pending, last = (
        Request.make(OWNER.derive(), "Say", b"", sequence_now()) for _ in range(4)
    )
    obstacle, waiter = node.home / "state/ledgers/default/test.new", node.client()
    assert status(early) == Status.OK
    fail_to_reload(node)
    with reloading(node):
        assert status(late) == Status.OK
        obstacle.mkdir()
        gives_up = time.monotonic() + 4.5  # the stage waits for 5 s
        waiter.send(pending.datagram)
        eventually(lambda: "cannot store the ledger" in node.log.read_text())
    assert [status(it) for it in (early, late, pending)] == [Status.REPLAYED] * 3
    obstacle.rmdir()
    outcome = pending.open(waiter.receive()).status
    assert outcome == Status.OK or (outcome == Status.UNAVAILABLE and time.monotonic() > gives_up)
    assert status(last) == Status.OK
    stored = json.loads(obstacle.with_suffix(".json").read_text())
    assert len(stored["counters"]) == 4


# ---- The disk ----


def test_a_disk_that_is_stuck_or_fails_holds_up_only_what_needs_it(start, chain, tmp_path):
    (tmp_path / "device.key").write_text(KEY)
    guard = {"use": "caplets", "group": "guard", "with": {"key": "device.key"}}
    book = keyed(chain, "notebook.c", storage="1MiB", **LASTING)
    node = start(chain("udp", guard, "echo", **LASTING), book, front(chain, "app"))
    assert ask(node, "ann", "/count").body == b"1"
    pending = Request.make(OWNER.derive(), "Say", b"", sequence_now())
    stuck, old = node.home / "state/ledgers/default/test.new", node.api.status()["pid"]
    (lock,) = node.home.rglob("app.lock")
    with reloading(node):
        os.mkfifo(stuck)  # opening it blocks the old daemon's next write
        node.client().send(pending.datagram)
        assert pending.open(node.client().request(pending.datagram)).status == Status.REPLAYED
        lock.unlink()
        lock.mkdir()
    assert (node.health(), is_alive(old)) == ("ready", True)
    with ThreadPoolExecutor(1) as thread:
        listing = thread.submit(node.cli, "instances", "app")
        with pytest.raises(TimeoutError):
            listing.result(1.5)
        with stuck.open("rb") as reader:
            stuck.unlink()
            reader.read()
        assert "ann" in listing.result()
    eventually(lambda: "cannot use its store" in node.log.read_text())
    lock.rmdir()
    assert ask(node, "ann", "/count").body == b"2"
