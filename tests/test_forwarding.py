"""Calls across the hosts of a pool, between real daemons and against a scripted one.

Host `a` has the front, and does not serve the chain `app`. Hosts `b` and `c` serve both.
"""

import hashlib
import itertools
import json
import random
import select
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
import scripted_peer as wire
from daemons import SECOND, Authority, Cable, Daemon, Refused
from hosts import bundled
from scripted_peer import Peer, context_of, text
from support import ROOT, STAGES, TIMEOUT, eventually, exchange, read
from test_calls import NAME, SESSION, Line
from typed_calls import OK, Driver, driver, tally

from edgectl._internal.agent.api import peer_metrics
from edgectl._internal.places import LIBS

HURRIED = 7001  # the port of a front with a deadline
TYPED = 7002


def relay(folder, name, instance, port=None, **keys):
    stage = {"source": str(STAGES / "relay.c"), "include": [str(LIBS / "runtime")]}
    keys = {"name": name, "instance": instance, "pool": {"warm": 1}, **keys}
    keys |= {"backends": {"app": "chain://app"}, "stages": [stage]}
    if port:
        keys |= {"listen": f"tcp/{port}", "stages": [{"use": "tcp"}, stage]}
    path = folder / f"chain{len(list(folder.glob('chain*.yaml')))}.yaml"
    path.write_text(json.dumps(keys))
    return bundled(path, "process")


class Pool:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.authority = folder, stack, Authority()
        self.epochs, self.names = itertools.count(1), itertools.count()
        self.front = relay(folder, "front", "per-flow", 7000)
        self.app = relay(folder, "app", "per-key", idle_timeout="10m")
        self.hosts = []
        self.a, self.b, self.c = self.add("a"), self.add("b", workers=2), self.add("c")
        self.give("b")
        for host in self.hosts:
            host.serve(self.front)
        self.a.serve(relay(folder, "hurried", "per-flow", HURRIED, deadline="5s"))
        self.b.serve(self.app)
        self.c.serve(self.app)
        self.introduce()

    def add(self, name, **options):
        self.hosts.append(self.start(name, **options))
        return self.hosts[-1]

    def start(self, name, authority=None, **options):
        address = f"127.{random.randrange(2, 255)}.{random.randrange(256)}.{next(self.names) + 1}"
        host = Daemon(self.folder, name, address, authority or self.authority, **options)
        return self.stack.enter_context(closing(host))

    def introduce(self):
        for host in self.hosts:
            host.post(
                "/peers/addresses", **{it.name: f"{it.address}:{it.port}" for it in self.hosts}
            )

    def give(self, owner, *hosts, chain="app"):
        """Tells these hosts, or all, that `owner` has every partition in a new epoch."""
        epoch = next(self.epochs)
        for host in hosts or self.hosts:
            host.define(chain, owner, epoch)
        return epoch

    def outsider(self, name, addresses, **options):
        """A host with only the front, which the others do not know, and for which `b` owns all."""
        host = self.start(name, **options)
        host.define("app", "b", 1)
        host.serve(self.front)
        host.post("/peers/addresses", **addresses)
        return host

    def peer(self, host, name):
        context = context_of(self.folder, self.authority.issue(name), self.authority)
        return self.stack.enter_context(closing(Peer(host, context)))

    def call(self, host, key, *commands, port=7000):
        line = Line(host.connect(port), f"call app {NAME} {key}", *commands)
        return self.stack.enter_context(closing(line))


@pytest.fixture(scope="module")
def shared_pool(tmp_path_factory):
    with ExitStack() as stack:
        yield Pool(tmp_path_factory.mktemp("pool"), stack)


@pytest.fixture
def pool(shared_pool):
    """`b` owns every key, and has no instance."""
    pool = shared_pool
    pool.epoch = pool.give("b")
    eventually(lambda: pool.b.row("app")["instances"] == pool.c.row("app")["instances"] == 0)
    with ExitStack() as pool.stack:
        yield pool
    for host in pool.hosts:
        assert host.status()["packet_path_allocations"] == 0
        host.renew()


def has_ended(line):
    try:
        return read(line.sock) == b""
    except ConnectionResetError:
        return True


def test_a_key_has_one_instance_whichever_host_is_asked(pool):
    forwarded, received = pool.a.counts("app"), pool.b.counts("app")
    for key in "one", "two", "é/..":
        answers = [pool.call(host, key).who() for host in pool.hosts]
        assert answers == [(visits, "127.1.2.3", NAME, key) for visits in (1, 2, 3)]
    assert (pool.b.row("app")["instances"], pool.c.row("app")["instances"]) == (3, 0)
    assert pool.a.counts("app")["calls_forwarded"] == forwarded["calls_forwarded"] + 3
    assert pool.b.counts("app")["calls_received"] == received["calls_received"] + 6


def test_the_metrics_and_the_docs_have_each_count(pool):
    assert pool.call(pool.a, "k").who()
    peers = pool.a.peers()
    samples = [it for family in peer_metrics.families(peers) for it in family.samples]
    values = {
        (it.name.removeprefix("edgectl_peer_"), *it.labels.values()): it.value for it in samples
    }
    counts = peers["chains"]["default/app"]
    assert {key: values[f"{key}_total", "default", "app"] for key in counts} == counts
    assert {key: values["failures_total", key] for key in peers["failures"]} == peers["failures"]
    assert values["links",] >= 2
    assert counts["calls_forwarded"] > 0
    page = (ROOT / "docs/forwarding.md").read_text()
    assert [it for it in (*peers, *counts, *peers["failures"]) if f"`{it}`" not in page] == []


def test_a_session_holds_on_every_host_until_its_logout(pool):
    def visit(host, cookie=""):
        with closing(Line(host.connect(), f"call app {SESSION} {cookie}")) as line:
            return line.who(), line.cookie

    first, cookie = visit(pool.a)
    assert visit(pool.c, cookie)[0] == first._replace(visits=2)
    id = hashlib.sha256(bytes([SESSION]) + first.key.encode()).digest()[:8]
    logout = [int.from_bytes(id, "little"), int(time.time()) + 1]
    pool.a.post("/keyspace/logouts", chain="default/app", logouts=[logout])
    assert visit(pool.a, cookie)[0].key != first.key


def test_expired_logouts_make_room_for_new_ones(pool):
    pool.give(None, pool.a, chain="old")
    numbers = random.Random(1)
    for until in 1, int(time.time()):
        logouts = [[numbers.getrandbits(63) + 1, until] for _ in range(70_000)]
        pool.a.post("/keyspace/logouts", chain="default/old", logouts=logouts)
    with pytest.raises(Refused, match="has no room for logout"):
        pool.a.post(
            "/keyspace/logouts", chain="default/old", logouts=[[id + 1, at] for id, at in logouts]
        )
    pool.a.post("/keyspace/remove", chain="default/old")


def test_a_daemon_that_hands_over_refuses_a_change_of_steering(pool):
    successor = pool.a.spawn("--take-over")
    with pytest.raises(Refused, match="a reload is under way"):
        pool.a.request("/v1/steering", "[]")
    successor.kill()

    def takes_changes():
        with suppress(Refused):
            return pool.a.request("/v1/steering", "[]")

    eventually(takes_changes)


def test_typed_calls_are_forwarded(pool):
    pool.give("c", chain="tally")
    pool.c.serve(bundled(tally(pool.folder, "tally", "per-key"), "process"))
    pool.a.serve(bundled(driver(pool.folder, TYPED, "tally"), "process"))
    with closing(Driver(pool.a.connect(TYPED))) as client:
        results = [client.call("Add", number, key=key) for number, key in enumerate("abab", 1)]
    assert [(it.status, it.number) for it in results] == [(OK, 1), (OK, 2), (OK, 4), (OK, 6)]


def test_depth_and_deadline_cross_hosts(pool):
    assert read(Line(pool.stack.enter_context(pool.a.connect()), "loop app").sock) == b"." * 9
    before = pool.b.row("app")
    assert pool.call(pool.a, "k").who()
    assert pool.b.row("app")["deadlines_met"] == before["deadlines_met"]
    assert pool.call(pool.a, "k", port=HURRIED).who()
    eventually(lambda: pool.b.row("app")["deadlines_met"] == before["deadlines_met"] + 1)


def test_an_idle_close_wakes_nobody(pool):
    line = Line(pool.a.connect(), "quiet", f"call app {NAME} a")
    with closing(line):
        assert line.who()
        eventually(lambda: pool.b.row("app")["parked"] == 1)
        woken = pool.b.row("app")["woken"]
    eventually(lambda: pool.b.status()["tenants"][0]["connections"] == 0)
    assert pool.b.row("app")["woken"] == woken


def test_a_stalled_stream_holds_up_no_other_and_is_charged(pool):
    deaf = pool.call(pool.a, "a", "echo").sock
    deaf.setblocking(False)
    for _ in range(1000):
        if not select.select([], [deaf], [], 0.5)[1]:
            break
        deaf.send(bytes(1 << 16))
    else:
        pytest.fail("a client that reads nothing has sent 64 MB")
    assert 128 << 10 < pool.b.status()["tenants"][0]["socket_memory"] < 1 << 20

    data = random.Random(1).randbytes(2 << 20)
    assert exchange(pool.call(pool.a, "b", "echo").sock, data) == data  # with a half-close
    deaf.close()
    eventually(lambda: pool.a.peers()["streams"] == pool.b.peers()["streams"] == 0)
    eventually(lambda: pool.b.status()["tenants"][0]["socket_memory"] == 0)


def test_a_transfer_outlasts_cuts_of_its_link(pool):
    cable = pool.stack.enter_context(closing(Cable(pool.b)))
    cable.cut_every = 700_000
    host = pool.outsider("cut", {"b": cable.address})
    blobs = [random.Random(seed).randbytes(3 << 20) for seed in range(3)]

    def echo(blob):
        return hashlib.sha256(exchange(pool.call(host, "k", "echo").sock, blob)).digest()

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(echo, blobs)) == [hashlib.sha256(it).digest() for it in blobs]
    assert cable.cuts >= 10
    assert host.failures("stream_lost") == 0

    # Each call is counted once, though many a cut comes between its opening and its answer.
    cable.cut_every = 5000
    for visits in range(1, 101):
        with closing(pool.call(host, "counted")) as line:
            assert line.who().visits == visits
    assert cable.cuts >= 13


def test_calls_outlast_reloads_of_either_host(pool):
    is_over = threading.Event()
    lost = [host.failures("stream_lost") for host in (pool.a, pool.b)]

    def echo():
        sock, rng = pool.call(pool.a, "echoing", "echo").sock, random.Random(1)
        while not is_over.is_set():
            sock.sendall(data := rng.randbytes(rng.randrange(1, 200_000)))
            assert read(sock, len(data)) == data

    def count(key):
        visits = 0
        while not is_over.is_set():
            with closing(Line(pool.a.connect(), f"call app {NAME} {key}")) as line:
                visits += 1
                assert line.who().visits == visits
        return visits

    with ThreadPoolExecutor() as threads:
        echoing, *counting = threads.submit(echo), *(threads.submit(count, it) for it in "xyz")
        try:
            for host in 3 * (pool.a, pool.b):
                before = pool.a.counts("app")["calls_forwarded"]
                assert host.reload()["ended"] == {}
                eventually(
                    lambda before=before: pool.a.counts("app")["calls_forwarded"] > before + 20, 2
                )
        finally:
            is_over.set()
            echoing.result()
            assert all(it.result() > 1 for it in counting)
    assert [host.failures("stream_lost") for host in (pool.a, pool.b)] == lost

    pool.give(None, pool.a)
    waiting = pool.call(pool.a, "waiting", "who")
    eventually(lambda: pool.a.peers()["waiting_calls"] == 1)
    pool.a.reload()
    pool.give("b")
    assert waiting.readline().startswith("1 ")


def test_calls_follow_their_instance_and_leave_its_old_host(pool):
    """No table lists the new owner, so `a` learns of it from the old one's refusal."""
    eventually(lambda: pool.b.peers()["streams"] == 0)
    data = random.Random(1).randbytes(3 << 20)
    lines = [pool.call(host, "k") for host in pool.hosts]
    assert [it.who().visits for it in lines] == [1, 2, 3]
    for host in pool.hosts:
        host.define("app", "b", pool.epoch, next="c")
    partition = hashlib.sha256(bytes([NAME]) + b"k").digest()[0] % 64

    echoing = pool.call(pool.a, "k", "echo").sock
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(echoing.sendall, data)
        start = read(echoing, 100_000)
        moved = pool.b.post("/move/keys", chain="default/app", partition=partition)
        assert (moved["outcome"], moved["instances"]) == ("moved", 1), moved
        assert start + read(echoing, len(data) - len(start)) == data
        sending.result()
    lines.append(pool.call(pool.a, "k"))
    assert [it.who().visits for it in lines] == [4, 5, 6, 7]
    assert pool.b.peers()["streams"] == 1  # that of its own front
    next(pool.epochs)  # which the move has used


def test_a_call_waits_for_an_owner_and_follows_a_refusal(pool):
    pool.give(None, pool.a)
    line = pool.call(pool.a, "k")
    line.send("who")
    eventually(lambda: pool.a.peers()["waiting_calls"] == 1)
    pool.give("c", pool.b, pool.c)
    pool.a.define("app", "b", pool.epoch)  # which is out of date
    assert line.readline().startswith("1 ")
    assert pool.call(pool.c, "k").who().visits == 2


def test_a_refused_call_is_served_once_its_own_host_has_the_key(pool):
    pool.give(None, pool.b)
    line = pool.call(pool.c, "k", "who")
    eventually(lambda: pool.c.peers()["waiting_calls"] == 1)
    pool.give("c")
    assert line.readline().startswith("1 ")
    assert line.who().visits == 2
    assert pool.c.row("app")["instances"] == 1


@pytest.mark.parametrize("owner", ["b", "c", None])
def test_instances_end_with_their_epoch(pool, owner):
    fenced = pool.b.counts("app")["instances_fenced"]
    lines = [pool.call(pool.a, "far"), pool.call(pool.b, "near")]
    assert all(it.who() for it in lines)
    pool.b.define("app", "b", pool.epoch, next="c")
    assert [it.who().visits for it in lines] == [2, 2]
    pool.give(owner)
    assert all(map(has_ended, lines))
    assert pool.b.counts("app")["instances_fenced"] == fenced + 2
    pool.give("b")
    assert pool.call(pool.a, "far").who().visits == 1


def test_past_its_lease_a_host_runs_no_instance_and_forwards_no_call(pool):
    busy = pool.call(pool.b, "busy")
    assert busy.who()
    assert pool.call(pool.a, "idle").who()
    pool.b.renew(0.05)
    eventually(lambda: pool.b.peers()["lease_left_ns"] == 0)
    assert busy.who() is None
    lines = [pool.call(host, "idle", "who") for host in (pool.a, pool.b)]
    assert not select.select([it.sock for it in lines], [], [], 0.3)[0]
    pool.b.renew()
    assert sorted(it.readline()[0] for it in lines) == ["2", "3"]
    assert pool.call(pool.a, "busy").who().visits == 1

    pool.a.renew(0)
    line = pool.call(pool.a, "idle", "who")
    assert not select.select([line.sock], [], [], 0.3)[0]
    pool.a.renew()
    assert line.readline().startswith("4 ")


def test_a_chain_without_a_key_space_takes_no_calls(pool):
    line = pool.call(pool.b, "k")
    assert line.who()
    pool.b.post("/keyspace/remove", chain="default/app")
    assert has_ended(line)
    assert pool.call(pool.b, "k").who() is None
    with pytest.raises(Refused, match="has no key space"):
        pool.b.post("/keyspace/logouts", chain="default/app", logouts=[])
    with pytest.raises(Refused, match="epoch 70368744177664 is too large"):
        pool.b.define("app", "b", 1 << 46)


def test_no_wait_is_for_ever(pool):
    """Each takes about ten seconds, so they run side by side."""
    frozen, caller = pool.start("frozen"), pool.start("caller")
    for host in frozen, caller:
        host.define("app", "frozen", 1)
    frozen.serve(pool.app)
    caller.serve(pool.front)
    caller.post("/peers/addresses", frozen=f"{frozen.address}:{frozen.port}")
    line = pool.call(caller, "k")
    assert line.who()
    frozen.process.send_signal(signal.SIGSTOP)
    pool.give(None, pool.a)
    ownerless = pool.call(pool.a, "k", "who")
    mute = pool.stack.enter_context(socket.create_connection((pool.c.address, pool.c.port)))

    for sock in mute, line.sock, ownerless.sock:
        sock.settimeout(10 + TIMEOUT)
    assert read(mute) == b""
    assert pool.c.failures("handshake_timeout") == 1
    assert has_ended(line)
    assert has_ended(ownerless)
    assert caller.failures("link_silent") == caller.failures("stream_lost") == 1
    assert "closed the link to frozen: it has fallen silent" in caller.log()
    assert "default/app: a call was reset after waiting for a host: its key has no" in pool.a.log()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no certificate", "peer sent no certificates"),
        ("another authority", "invalid peer certificate"),
        ("another name", "the certificate is not that of host a"),
        ("TLS 1.2", "peer is incompatible"),
    ],
)
def test_only_a_host_of_the_pool_gets_a_link(pool, fault, cause):
    identity = {"no certificate": None, "another authority": Authority().issue("a")}.get(
        fault, pool.authority.issue("z" if fault == "another name" else "a")
    )
    context = context_of(pool.folder, identity, pool.authority)
    if fault == "TLS 1.2":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    before = pool.b.failures("handshake")
    for _ in range(3):
        try:
            with closing(Peer(pool.b, context)) as peer:
                peer.hello("a")
                assert peer.receive() is None
        except (ssl.SSLError, ConnectionError):
            pass
    eventually(lambda: pool.b.failures("handshake") == before + 3)
    assert 1 <= pool.b.log().count(f"refused a connection from 127.0.0.1: {cause}") < 3


def test_a_host_dials_only_the_host_that_it_means(pool):
    stranger = pool.outsider(
        "stranger", {"b": f"{pool.b.address}:{pool.b.port}"}, authority=Authority()
    )
    misled = pool.outsider("misled", {"b": f"{pool.c.address}:{pool.c.port}"})
    for host in stranger, misled:
        eventually(lambda host=host: "invalid peer certificate" in host.log())
        assert not host.peers()["links"]["b"]["connected"]
    with pytest.raises(Refused, match="not that of host misled"):
        misled.post("/peers", listen="127.0.0.1:0", **pool.b.identity | {"name": "misled"})
    assert (
        misled.post("/peers", listen=f"{misled.address}:0", **misled.identity)["port"]
        == misled.port
    )


def test_a_flood_of_connections_keeps_no_host_out(pool):
    def connect(source):
        sock = socket.create_connection((pool.b.address, pool.b.port), TIMEOUT, (source, 0))
        return pool.stack.enter_context(sock)

    slow, flood = connect("127.1.0.1"), [connect("127.1.0.2") for _ in range(140)]
    assert read(flood[0]) == b""
    assert pool.b.failures("handshakes_full") > 0
    assert not select.select([slow], [], [], 0)[0]
    assert pool.peer(pool.b, "late").link("late") == 0


def test_a_newer_protocol_is_refused_by_name(pool):
    peer = pool.peer(pool.b, "newer")
    peer.hello("newer", version=2)
    assert peer.expect(wire.HELLO, "H")[0] == 1
    assert peer.receive() is None
    assert "it speaks version 2 of the protocol between hosts" in pool.b.log()


def test_what_a_call_carries(pool):
    peer = pool.peer(pool.a, "owner")
    peer.link("owner")
    epoch = pool.give("owner", pool.a)
    sock = pool.stack.enter_context(pool.a.connect(HURRIED))
    Line(sock, f"call app {SESSION}", "hello")
    call = peer.expect_open()
    assert (call.epoch, call.chain, call.kind, call.is_new) == (epoch, "default/app", SESSION, True)
    assert (call.client, call.port) == (wire.mapped("127.1.2.3"), sock.getsockname()[1])
    assert call.depth == 1
    assert -TIMEOUT * SECOND < call.asked <= 0
    assert abs(call.due - call.asked - 5 * SECOND) < SECOND
    assert peer.expect(wire.DATA, "QQ") == (call.id, 0, b"hello\n")

    peer.send(wire.DATA, "QQ", call.id ^ 1, 0, rest=b"one\n")
    peer.send(wire.DATA, "QQ", call.id ^ 1, 2, rest=b"e\ntwo\n")  # two of its bytes are repeats
    peer.send(wire.CLOSE, "QQB?", call.id ^ 1, 8, wire.ENDED, False)
    assert read(sock).partition(b"\n")[2] == b"one\ntwo\n"  # after the cookie
    sock.shutdown(socket.SHUT_WR)
    assert peer.expect(wire.CLOSE, "QQB")[:2] == (call.id, 6)


@pytest.mark.parametrize("fate", ["lost", "received", "restarted"])
def test_a_call_is_made_again_only_if_it_never_arrived(pool, fate):
    peer = pool.peer(pool.a, fate)
    peer.link(fate)
    pool.give(fate, pool.a)
    line = pool.call(pool.a, "k", "who")
    call = peer.expect_open()
    peer.close()
    pool.give("b")

    peer = pool.peer(pool.a, fate)
    peer.link(fate, opens=int(fate == "received"), incarnation=2 if fate == "restarted" else 1)
    if fate == "lost":
        assert line.readline().startswith("1 ")
    else:
        assert peer.expect(wire.RESUME, "QQQ?")[:4] == (call.id, 0, 0, False)
        peer.send(wire.UNKNOWN, "Q", call.id ^ 1)
        assert has_ended(line)
        assert pool.call(pool.a, "k").who().visits == 1


def test_a_reset_crosses_hosts_after_the_data(pool):
    peer = pool.peer(pool.b, "resetting")
    peer.link("resetting")
    peer.open(10, "app", "k")
    peer.send(wire.DATA, "QQ", 10, 0, rest=b"who\n")
    assert peer.expect(wire.DATA, "QQ") == (11, 0, b"1 192.0.2.7 1 k\n")
    peer.send(wire.DATA, "QQ", 10, 4, rest=b"crash\n")
    assert peer.expect(wire.CLOSE, "QQB")[:3] == (11, 16, wire.RESET)
    peer.send(wire.GONE, "Q", 10)


def test_a_tunnelled_client_is_answered_the_way_it_came_last(pool, chain):
    stage = {"source": "version.c", "with": {"word": "seen"}}
    pool.c.serve(bundled(chain("udp", stage, name="udp", pool={"warm": 1}), "process"))
    client = pool.stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    client.bind(("127.1.2.3", 0))
    client.settimeout(TIMEOUT)
    ends = client.getsockname(), (pool.c.address, 7000)
    peer = pool.peer(pool.c, "gateway")
    peer.link("gateway")

    peer.send_datagram(wire.TO_INSTANCE, *ends, b"hi", "default/udp", listener=77)
    assert peer.expect_datagram() == (wire.TO_CLIENT, ends[0][1], 77, b"seen 1")
    client.sendto(b"hi", ends[1])
    assert client.recv(99) == b"seen 2"
    peer.send_datagram(wire.TO_CLIENT, *ends, b"from afar", listener=65535)
    assert client.recvfrom(99) == (b"from afar", ends[1])
    assert (pool.c.peers()["packets_sent"], pool.c.peers()["packets_received"]) == (1, 2)


# Each frame's kind, and its layout and fields after a stream's id.
VIOLATIONS = {
    "beyond the window": (wire.DATA, "QB", 1 << 16, 0),
    "acknowledges too much": (wire.ACK, "Q", 1),
    "a huge offset": (wire.DATA, "QB", 2**64 - 1, 0),
    "an unknown kind": (99, ""),
    "a short frame": (wire.ACK, ""),
    "a second sync": (wire.SYNC, ""),
}


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_a_hostile_host_loses_its_link(pool, violation):
    before = pool.b.failures("protocol")
    name, id = violation.replace(" ", "-"), 100 + 2 * list(VIOLATIONS).index(violation)
    peer = pool.peer(pool.b, name)
    peer.link(name)
    peer.open(id, "app", "k", depth=255, due=-(2**63))
    peer.open(30, "absent", "k")
    assert peer.expect(wire.REFUSE, "QQ") == (31, 0, text(""))
    kind, layout, *fields = VIOLATIONS[violation]
    peer.send(kind, f"Q{layout}", id, *fields)
    assert peer.is_closed()
    assert pool.b.failures("protocol") == before + 1
    assert pool.call(pool.a, "other").who()
