"""Moves between real daemons, whose messages a relay alters, holds, repeats and drops."""

import copy
import hashlib
import json
import os
import random
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import moving
import program_hosts
import pytest
from daemons import SECOND
from keyed_programs import evaluator
from links import Link
from move_relay import Cut, Message
from moving import MOVED, PORT, RECORD_SIZE, Bundles, Clients, Hosts, Keys, Outcome, Visitor
from support import SERVICE, TIMEOUT, eventually, need, repeats, under
from three_hosts import has_time_namespaces

from edgectl._internal.plugins.compiler import xdp_filter

SEED = int(os.environ.get("EDGECTL_TEST_SEED", "1"))
DAY = 86_400


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return Bundles(tmp_path_factory.mktemp("chains"))


@pytest.fixture
def hosts(tmp_path, bundles):
    with Hosts(tmp_path, bundles) as hosts:
        yield hosts
        hosts.check()


@pytest.fixture
def pair(hosts):
    return hosts.add("a"), hosts.add("b", workers=2)


@pytest.fixture
def clients(hosts):
    return Clients(hosts)


@pytest.fixture(params=[Clients, Keys])
def app(request, hosts):
    return request.param(hosts)


def counted(app, host):
    """A new visitor, whose instance has counted to 1."""
    visitor = app.visitor(host)
    assert visitor.count() == 1
    return visitor


def assert_stays(app, visitor, source, target, reason):
    """A move fails for that reason, the instance goes on, and the target keeps nothing."""
    before, count = target.instances(), visitor.count()
    outcome = app.move(source, target)
    assert outcome[:2] == (0, 0)
    assert reason in outcome.reason
    assert visitor.count() == count + 1
    eventually(lambda: target.instances() == before)
    assert (source.row("app")["moved_out"], target.row("app")["moved_in"]) == (0, 0)
    target.relay.on.clear()


def cut(_message):
    raise Cut


def put(offset, number, layout="<I"):
    return lambda message: struct.pack_into(layout, message.data, offset, number)


def test_an_instance_moves_there_and_back(app, hosts, pair):
    a, b, c = *pair, hosts.add("c")
    app.serve(a, b, c)
    visitor, counts = counted(app, a), iter(range(2, 99))
    for source, target in (a, b), (b, a), (a, b), (b, c), (c, a):
        assert app.move(source, target) == MOVED
        assert visitor.count() == next(counts)
        assert app.again(visitor, target).count() == next(counts)
    assert [it.row("app")["started"] for it in (a, b, c)] == [1, 0, 0]


def test_a_real_move_has_the_layout_of_format_1(hosts, pair):
    (a, b), keys = pair, Keys(hosts)
    keys.serve(a, b)
    mark = int(counted(keys, a).ask("mark"))
    assert keys.move(a, b) == MOVED
    assert b.relay.last("format").body == 1

    snapshot = b.relay.last("snapshot").data
    windows, protections, count = struct.unpack_from("<3Q", snapshot)
    assert (windows, protections, len(snapshot)) == (0, 0, 24 + count * (8 + 4096))
    assert struct.pack("<Q", mark) in snapshot[24 + 8 * count :]
    image = b.relay.last("images").data
    flows, lines = struct.unpack_from("<II", image, moving.FLOW_COUNT)
    assert (flows, len(image)) == (1, 168 + 272 + 152 + lines * 72)
    assert struct.unpack_from("<IIc", image, RECORD_SIZE) == (1, 1, b"k")
    assert len(b.relay.last("commit").data) == 32 + 32


def test_a_damaged_or_newer_image_is_refused_by_name(app, pair):
    a, b = pair
    app.serve(a, b)
    visitor = counted(app, a)
    flow = RECORD_SIZE + (moving.KEY_SIZE if isinstance(app, Keys) else 0)
    line = -moving.LINE_SIZE
    for kind, change, reason in [
        ("snapshot", put(-4, 0xBAD), "damaged: a snapshot does not match its digest"),
        ("format", lambda _: [Message("format", 2)], "newer: its format is version 2"),
        ("format", lambda _: [Message("format", 0)], "damaged: it has no format"),
        ("offer", lambda it: it.body.pop("chain"), "a message of the move is damaged"),
        (
            "offer",
            lambda it: it.body["versions"][0]["snapshots"].pop(),
            "damaged: it does not name",
        ),
        ("offer", lambda _: [Message("prepare")], "came out of turn"),
        ("images", lambda it: it.data.pop(), "damaged: it is cut short"),
        ("images", put(moving.LINE_COUNT, 2**32 - 1), "damaged: it is cut short"),
        ("images", put(moving.ID, 2**32 - 1), "damaged: no host has an instance with its number"),
        ("images", put(flow + moving.CONN, 0), "damaged: one of its flows is not valid"),
        ("images", put(flow + moving.TAGS_LEN, 9, "B"), "damaged: one of its flows is not valid"),
        ("images", put(line, 0, "<Q"), "damaged: it has memory outside its guests' own"),
        ("images", put(line + 7, 1, "B"), "damaged: it has memory outside its guests' own"),
        ("images", put(moving.SLOT, 77), "foreign: it is of a version that was not offered"),
    ]:
        b.relay.on[kind] = change
        assert_stays(app, visitor, a, b, reason)
    count = visitor.count()
    assert app.move(a, b) == MOVED
    assert visitor.count() == count + 1


def test_an_image_is_bound_to_its_revision_and_its_secrets(app, pair):
    a, b = pair
    secret = {"word": {"secret": "word"}}
    app.serve(a, settings=secret, secrets={"word": "one"})
    visitor = counted(app, a)
    assert "it does not serve the chain" in app.move(a, b).reason
    app.serve(b)
    assert_stays(app, visitor, a, b, "foreign: it is of another revision")
    app.serve(b, settings=secret, secrets={"word": "two"})
    assert_stays(app, visitor, a, b, "foreign: it is of another revision")
    app.serve(b, settings=secret, secrets={"word": "one"})
    assert app.move(a, b) == MOVED
    assert visitor.ask("word") == "one"


def test_a_keys_image_is_bound_to_its_tenant_chain_partition_and_epoch(hosts, pair):
    (a, b), keys = pair, Keys(hosts)
    keys.serve(a, b)
    visitor = counted(keys, a)
    for number, (tenant, name) in enumerate([("acme", "twin"), ("default", "twin")], 3):
        b.define(chain := f"{tenant}/{name}", "a", 1, next="b")
        b.load(keys.bundle(tenant=tenant, name=name), number)
        b.relay.on["offer"] = lambda it, chain=chain: it.body.update(chain=chain)
        assert_stays(keys, visitor, a, b, "foreign: it is of another revision")

    own, other = Keys.PARTITION, Keys.PARTITION ^ 1
    for subject, reason in [
        ({"keys": {"partition": other, "epoch": 1}}, f"its key is not in partition {other}"),
        ({"keys": {"partition": own, "epoch": 2}}, f"partition {own} is not being moved here"),
        ({"clients": {"is_socket_mode": True}}, "its version has no instance for each client"),
    ]:
        b.relay.on["offer"] = lambda it, subject=subject: it.body.update(subject=subject)
        assert_stays(keys, visitor, a, b, f"foreign: {reason}")
    b.relay.on["images"] = put(RECORD_SIZE + 8, ord("x"), "B")
    assert_stays(keys, visitor, a, b, "damaged: its key is not valid, or is not its client's")
    b.renew(0)
    assert_stays(keys, visitor, a, b, "it has no lease")


def test_a_key_of_a_draining_version_does_not_move_as_a_client(hosts, pair, clients):
    (a, b), keys = pair, Keys(hosts)
    keys.serve(a, b)
    visitor = counted(keys, a)
    clients.serve(a, b)
    assert_stays(clients, visitor, a, b, "foreign: its version has no instance for each client")


def test_a_host_that_cannot_run_an_image_refuses_it(app, pair):
    a, b = pair
    app.serve(a, b)
    visitor = counted(app, a)
    for change, reason in [
        (lambda it: it.body["processor"]["features"].append("amx"), "its processor lacks amx"),
        (lambda it: it.body["processor"].update(arch="riscv64"), "the image is for riscv64"),
        (
            lambda it: it.body["versions"][0].update(isolation="kvm"),
            "it runs the chain under `process`, and the image is of `kvm`",
        ),
    ]:
        b.relay.on["offer"] = change
        assert_stays(app, visitor, a, b, reason)
    b.relay.on["offer"] = lambda it: it.body["processor"]["features"].pop()
    assert app.move(a, b) == MOVED


def test_a_move_that_is_sent_again_makes_no_second_copy(app, hosts, pair):
    a, b, c = *pair, hosts.add("c")
    app.serve(a, b, c)
    visitor = counted(app, a)
    b.relay.on["commit"] = lambda it: [it, it]
    assert app.move(a, b) == MOVED
    recording = b.relay.recording()
    assert visitor.ask("exit") == "2"
    if isinstance(app, Keys):
        visitor.sock.close()
    eventually(lambda: b.instances() == 0)

    def replay(target):
        answer = target.relay.play("a", recording)
        assert answer.kind == "refused"
        assert target.instances() == 0
        return answer.body

    if isinstance(app, Keys):
        assert "is not being moved here from a in epoch 1" in replay(b)
        c.define("app", "a", 1, next="c")  # a table that is wrong
    else:
        assert "foreign: its commit is another move's" in replay(b)
    assert "foreign: its commit is another move's" in replay(c)
    assert [it.row("app")["moved_in"] for it in (b, c)] == [1, 0]


def test_a_cut_before_the_commit_leaves_the_instance_on_the_source(app, pair):
    a, b = pair
    app.serve(a, b)
    visitor = counted(app, a)
    for kind in "offer", "wanted", "snapshot", "accepted", "images", "prepare", "ready":
        b.relay.on[kind] = cut
        assert_stays(app, visitor, a, b, "it has closed the connection")


def test_a_silent_target_holds_no_instance_for_ever(clients, pair):
    a, b = pair
    clients.serve(a, b)
    visitor = counted(clients, a)
    b.relay.on["ready"] = lambda _: []
    assert_stays(clients, visitor, a, b, "it does not answer")


@pytest.mark.parametrize("lost", ["commit", "done"])
def test_a_move_without_an_answer_to_its_commit_is_uncertain(app, pair, lost):
    a, b = pair
    app.serve(a, b)
    visitor = counted(app, a)
    b.relay.on[lost] = cut
    assert app.move(a, b)[:2] == (0, 1)
    has_arrived = lost == "done"
    eventually(lambda: b.instances() == has_arrived)
    assert app.again(visitor, a).count() == (2 if has_arrived else 1)
    assert [it.row("app")["started"] for it in pair] == [1, not has_arrived]


def test_neither_copy_has_a_turn_until_the_commit(app, pair):
    a, b = pair
    app.serve(a, b)
    visitor = counted(app, a)
    direct, is_held, may_go_on = app.again(visitor, b), threading.Event(), threading.Event()
    if isinstance(app, Keys):
        assert direct.ask("mark") == visitor.ask("mark")
        eventually(lambda: a.row("app")["parked"] == 1)  # so that an image goes before the pause

    def hold(_message):
        is_held.set()
        may_go_on.wait(TIMEOUT)

    def change_it_before_the_pause(_message):
        assert (visitor.ask("timer 1f4"), visitor.count()) == ("set", 2)
        b.relay.on = {"ready": hold}

    b.relay.on["ready" if isinstance(app, Keys) else "accepted"] = change_it_before_the_pause
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(app.move, a, b)
        assert is_held.wait(TIMEOUT)
        for each in visitor, direct:
            each.sock.send(b"count")
        early = select.select([visitor.sock, direct.sock], [], [], 0.7)[0]
        may_go_on.set()
        assert (early, outcome.result()) == ([], MOVED)
    answers = direct.receive()
    while len(answers) < len("34rang"):
        answers += visitor.receive()
    assert sorted(answers) == sorted("34rang")


def test_an_instance_stays_if_its_copy_has_ended_before_the_commit(hosts, pair):
    """An earlier attempt, whose images come late, replaces the copy and then discards its own."""
    (a, b), keys = pair, Keys(hosts)
    keys.serve(a, b)
    visitor = counted(keys, a)

    def play_an_earlier_attempt(_message):
        earlier = b.relay.recording()
        if earlier[-2].kind == "images":
            eventually(lambda: b.instances() == 1)
            assert b.relay.play("a", earlier).kind == "ready"
            eventually(lambda: b.instances() == 0)

    b.relay.on["prepare"] = play_an_earlier_attempt
    assert_stays(keys, visitor, a, b, "its copy there has ended before the commit")


def test_a_failed_move_back_leaves_the_client_its_way_to_its_instance(clients, pair):
    a, b = pair
    clients.serve(a, b)
    visitor = counted(clients, a)
    assert clients.move(a, b) == MOVED

    def repeat_the_flow(message):
        message.data[RECORD_SIZE:RECORD_SIZE] = message.data[RECORD_SIZE:][: moving.FLOW_SIZE]
        put(moving.FLOW_COUNT, 2)(message)

    for count, changes in enumerate([{"ready": cut}, {"images": repeat_the_flow}], 2):
        a.relay.on = changes
        assert clients.move(b, a).moved == 0
        assert visitor.count() == count
    assert "its flows repeat" in "".join(clients.stayed)


def test_a_client_that_has_reached_the_target_first_keeps_both_instances(clients, pair):
    a, b = pair
    clients.serve(a, b)
    visitor = counted(clients, a)
    assert (direct := clients.again(visitor, b)).count() == 1
    assert_stays(clients, visitor, a, b, "its client has another instance there already")
    assert direct.count() == 2


def test_two_hosts_cannot_move_one_client_to_a_third_at_once(clients, hosts, pair):
    a, b, c = *pair, hosts.add("c")
    clients.serve(a, b, c)
    first, outcomes = counted(clients, a), []
    second = clients.again(first, b)
    assert [second.count() for _ in range(3)] == [1, 2, 3]

    def let_the_other_try(_message):
        c.relay.on.clear()
        outcomes.append(Clients(hosts).move(b, c))

    c.relay.on["ready"] = let_the_other_try
    assert clients.move(a, c) == MOVED
    assert outcomes == [Outcome(0, 0, "its client has another instance there already")]
    assert (first.count(), second.count()) == (2, 4)


def test_a_target_adopts_snapshots_that_differ_from_its_own(clients, pair):
    a, b = pair
    _, own = clients.serve(a, b)
    mark, visitors = None, []
    for wanted in [0], []:
        visitors.append(counted(clients, a))
        mark = visitors[-1].ask("mark")
        assert clients.move(a, b) == MOVED
        assert b.relay.last("wanted").body == wanted
    assert counted(clients, b).ask("mark") != mark
    assert b.versions() == {own: 1, own + 1: 2}
    assert b.row("app")["older_versions"] == []

    for host in pair:
        assert host.reload()["ended"] == {}
    assert [(it.ask("mark"), it.count()) for it in visitors] == 2 * [(mark, 2)]
    assert counted(clients, b).ask("mark") != mark
    assert [it.ask("exit") for it in visitors] == ["3", "3"]
    eventually(lambda: b.instances() == 2)
    b.reload()  # which frees what is unused, without the usual wait
    assert b.versions() == {own: 2}


def test_an_adopted_version_is_retired_with_its_revision(clients, pair):
    a, b = pair
    _, old = clients.serve(a, b)
    visitor = counted(clients, a)
    assert clients.move(a, b) == MOVED
    [new] = clients.serve(b, max_clients=5)
    b.post("/retire", slot=old, drain_ns=3600 * SECOND)
    eventually(lambda: b.versions() == {old + 1: 1, new: 0})
    assert visitor.count() == 2
    assert visitor.ask("exit") == "3"
    eventually(lambda: b.versions() == {new: 0})

    [again] = clients.serve(b)
    b.post("/retire", slot=new, drain_ns=0)
    counted(clients, a)
    assert clients.move(a, b) == MOVED
    b.post("/retire", slot=again, drain_ns=3600 * SECOND)  # as a removal does
    eventually(lambda: b.versions() == {})


def test_an_adopted_version_never_gets_new_clients(clients, pair):
    a, b = pair
    [older] = clients.serve(b, max_clients=5)
    _, newest = clients.serve(a, b)
    counted(clients, a)
    assert clients.move(a, b) == MOVED
    b.post("/retire", slot=newest, drain_ns=3600 * SECOND)
    counted(clients, b)
    eventually(lambda: b.versions() == {older: 1})


def test_the_end_of_an_adopted_version_cuts_no_drain_short(clients, pair):
    a, b = pair
    [renewed] = clients.serve(b, max_clients=5)
    staying = counted(clients, b)
    clients.serve(a, b)
    b.post("/retire", slot=renewed, drain_ns=3600 * SECOND, is_provisional=True)
    visitor = counted(clients, a)
    assert clients.move(a, b) == MOVED
    assert visitor.ask("exit") == "2"
    eventually(lambda: b.instances() == 1)
    for _ in range(2):
        b.reload()
    assert len(b.versions()) == 2
    assert staying.count() == 2


def test_an_instances_clocks_never_go_back_and_its_timer_fires(app, hosts):
    need(has_time_namespaces(), "this needs time namespaces", obtainable=False)
    a, b = hosts.add("a", prefix=["unshare", "--time", f"--monotonic={DAY}"]), hosts.add("b")
    app.serve(a, b)
    visitor = app.visitor(a)
    readings = [visitor.clocks()]

    def be_a_day_ahead(message):
        message.body["wall_ns"] += DAY * SECOND

    b.relay.on["images"] = be_a_day_ahead
    for source, target in (a, b), (b, a):
        assert visitor.ask("timer 1f4") == "set"
        assert app.move(source, target) == MOVED
        assert visitor.receive() == "rang"
        readings += visitor.clocks("work 20"), visitor.clocks()
    a.reload()
    readings.append(visitor.clocks())
    monotonic, wall = zip(*readings, strict=True)
    assert (list(monotonic), list(wall)) == (sorted(monotonic), sorted(wall))
    assert SECOND <= monotonic[-1] - monotonic[0] < 3600 * SECOND
    assert wall[1] - wall[0] >= DAY * SECOND


def test_a_subscriber_is_known_by_name(clients, pair):
    a, b = pair
    clients.serve(a, b)

    def subscribe(host, name, prefix, word):
        settings = {"traveller": {"word": word}}
        entry = {"name": name, "prefixes": [prefix], "settings": settings, "given": {}}
        host.post("/v1/chains/default/app/clients", replace=False, remove=[], set=[entry])

    subscribe(a, "ann", "127.9.1.0/24", "from a")
    subscribe(b, "bob", "127.9.2.0/24", "for bob")  # with the id that Ann has on the source
    visitor = clients.visitor(a, "127.9.1.1")
    assert visitor.ask("word") == "from a"
    assert_stays(clients, visitor, a, b, "its subscriber is unknown there")
    subscribe(b, "ann", "127.9.1.0/24", "from b")
    assert clients.move(a, b) == MOVED
    assert (visitor.count(), visitor.ask("word")) == (3, "from b")
    assert clients.visitor(b, "127.9.1.2").count() == 4
    assert clients.visitor(b, "127.9.2.1").count() == 1


@under("kvm")
def test_an_instance_moves_under_another_isolation(app, pair, isolation):
    a, b = pair
    app.serve(a, b, isolation=isolation)
    visitor = counted(app, a)
    for count, (source, target) in enumerate([(a, b), (b, a)], 2):
        assert app.move(source, target) == MOVED
        assert visitor.count() == count


def test_a_linux_program_moves_with_its_open_call(hosts, pair, tmp_path):
    (a, b), keys = pair, Keys(hosts)
    top = {"name": "app", "listen": None, "instance": "per-key", "pool": {"warm": 1}}
    bundle = program_hosts.bundled(tmp_path / "app", top, before=(), **evaluator("seen = []"))
    keys.bundle = lambda: bundle
    keys.serve(a, b)
    sock = keys.visitor(a).sock
    lines = hosts.enter_context(sock.makefile("rb"))

    def note_the_time():
        source = (
            "time.sleep(0.01); seen.append(time.monotonic()); [len(seen), seen == sorted(seen)]"
        )
        sock.sendall(json.dumps(source).encode() + b"\n")
        return json.loads(lines.readline())

    assert note_the_time() == [1, True]
    for count, (source, target) in enumerate([(a, b), (b, a)], 2):
        assert keys.move(source, target) == MOVED
        assert note_the_time() == [count, True]


def test_a_busy_instance_stays(app, pair):
    a, b = pair
    app.serve(a, b)
    visitor = counted(app, a)

    def set_it_to_work(_message):
        before = a.row("app")["preemptions"]
        visitor.sock.send(b"work %x" % (3000 if isinstance(app, Keys) else 1000))
        eventually(lambda: a.row("app")["preemptions"] > before)
        b.relay.on.clear()

    b.relay.on["accepted"] = set_it_to_work
    assert app.move(a, b) == Outcome(0, 0, "an instance is at work, and does not come to rest")
    visitor.sock.settimeout(3 + TIMEOUT)
    assert visitor.receive()
    assert app.again(visitor, a).count() == 2
    assert app.move(a, b) == MOVED
    assert visitor.count() == 3


def test_a_client_with_a_socket_stays_and_a_key_loses_its_socket(app, hosts, pair):
    a, b = pair
    server = hosts.enter_context(socket.create_server(("127.0.0.1", 0)))
    server.settimeout(TIMEOUT)
    app.serve(a, b, backends={"far": f"tcp://127.0.0.1:{server.getsockname()[1]}"})
    visitor = app.visitor(a)
    assert visitor.ask("dial") == "1"
    (far := hosts.enter_context(server.accept()[0])).settimeout(TIMEOUT)
    if isinstance(app, Clients):
        assert_stays(app, visitor, a, b, "TCP connection in socket mode, cannot move")
        assert not select.select([far], [], [], 0)[0]
    else:
        assert app.move(a, b) == MOVED
        assert visitor.count() == 2
        with pytest.raises(ConnectionResetError):
            far.recv(1)


def test_a_client_whose_host_has_left_the_pool_gets_a_new_instance(clients, hosts, pair):
    a, b = pair
    clients.serve(a, b)
    visitor = counted(clients, a)
    assert clients.move(a, b) == MOVED
    assert visitor.count() == 2
    hosts.introduce(a)
    assert [visitor.count(), visitor.count()] == [1, 2]
    assert "it has no address" in clients.move(a, b).reason


def test_a_full_target_takes_as_many_clients_as_it_has_room_for(clients, hosts):
    a, b = hosts.add("a", workers=2), hosts.add("b")
    clients.serve(a, b, max_clients=5)
    visitors = [counted(clients, host) for host in (a, a, a, a, a, b, b)]
    assert clients.move(a, b)[:2] == (3, 0)
    [(reason, count)] = clients.stayed.items()
    assert (count, "there is no room for it, within `max_clients`" in reason) == (2, True)
    assert [it.count() for it in visitors] == 7 * [2]
    assert b.instances() == 5

    # Those that have left do not count as staying.
    b.relay.on["offer"] = lambda it: it.body["processor"]["features"].append("amx")
    clients.move(a, b)
    assert clients.stayed == {"its processor lacks amx": 2}


def test_an_offer_cannot_use_up_the_targets_numbers_for_hosts(clients, hosts, pair):
    a, b = pair
    clients.serve(a, b)
    counted(clients, a)
    assert clients.move(a, b) == MOVED
    start = b.relay.recording()[:2]
    start[1].body["hosts"] = [f"host-{number}" for number in range(16384)]
    assert b.relay.play("a", start).kind == "accepted"
    c = hosts.add("c")
    clients.serve(c)
    assert clients.move(b, c) == MOVED


def test_in_packet_mode_a_moved_clients_new_connection_follows_it(hosts, clients):
    link = hosts.enter_context(Link())
    link.ip("link add other type veth peer name unused", link.edge)
    for name in "other", "unused":
        link.ip(f"link set {name} up", link.edge)
    options = {"prefix": link.prefix(link.edge), "bind": None, "xdp_filter": xdp_filter()}
    with link.inside(link.edge):
        a, b = (
            hosts.add("a", interface="far", **options),
            hosts.add("b", interface="other", **options),
        )
    for host in a, b:
        keys = {"listen": f"tcp/{PORT}", "address": SERVICE[4], "instance": "per-client"}
        host.load(hosts.bundles.traveller("tcp", **keys))
        host.post("/open")
    first = Visitor(link.connect(PORT))
    assert first.count() == 1
    assert clients.move(a, b) == MOVED
    second = Visitor(link.connect(PORT))
    assert [second.count(), first.count()] == [2, 3]
    assert clients.move(b, a) == MOVED
    assert [second.count(), first.count(), Visitor(link.connect(PORT)).count()] == [4, 5, 6]
    assert Visitor(link.connect(PORT, number=2)).count() == 1


EXTREMES = 0, 1, 2, 255, 2**15, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1


def spoil_a_number(rng, value):
    """Changes one number or flag somewhere in a message's JSON."""

    def places(parent):
        for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(child, int):
                yield parent, key
            elif isinstance(child, dict | list) and key != "subject":
                yield from places(child)

    parent, key = rng.choice(list(places(value)))
    parent[key] = not parent[key] if isinstance(parent[key], bool) else rng.choice(EXTREMES)


def spoil_bytes(rng, data, start, end):
    size = rng.choice([1, 1, 4, 8])
    offset = rng.randrange(start, end - size + 1) // size * size
    number = rng.choice([*EXTREMES, rng.getrandbits(64)]) % 256**size
    data[offset : offset + size] = number.to_bytes(size, "little")


def spoil(rng, messages):
    by_kind = {it.kind: it for it in messages}
    images, commit = by_kind["images"].data, by_kind["commit"].data
    lines = len(images) - moving.LINE_SIZE * struct.unpack_from("<I", images, moving.LINE_COUNT)[0]
    for _ in range(rng.randint(1, 5)):
        part = rng.choice(2 * ["record", "flow", "stream"] + ["anywhere", "number"])
        if part == "record":
            spoil_bytes(rng, images, *rng.choice([(0, moving.SLOT), (moving.ID + 4, RECORD_SIZE)]))
        elif part == "flow":
            spoil_bytes(rng, images, lines - moving.FLOW_SIZE, lines)
        elif part == "stream" and commit:
            spoil_bytes(rng, commit, 0, len(commit))
        elif part == "anywhere":
            spoil_bytes(rng, images, 0, len(images))
        elif part == "number":
            spoil_a_number(rng, by_kind[rng.choice(["offer", "images", "commit", "commit"])].body)


def test_a_target_survives_spoiled_copies_of_a_real_move(app, hosts, pair):
    a, b = pair
    app.serve(a, b, cpu_limit="50ms")
    visitor = counted(app, a)
    assert app.move(a, b) == MOVED
    recording, rng, answers = b.relay.recording(), random.Random(SEED), set()

    for turn in range(repeats(200)):
        messages = copy.deepcopy(recording)
        by_kind = {it.kind: it for it in messages}
        if isinstance(app, Keys):
            app.epoch += 1
            b.define("app", "a", app.epoch, next="b")
            by_kind["offer"].body["subject"]["keys"]["epoch"] = app.epoch
            by_kind["commit"].body["streams"][0]["progress"]["id"] = rng.getrandbits(60)
            app.epoch += 1
        else:
            address = next(hosts.addresses)
            for images in (it for it in messages if it.kind == "images"):
                for start in moving.CLIENT, RECORD_SIZE + moving.FLOW_KEY:
                    images.data[start + 12 : start + 16] = socket.inet_aton(address)
        if turn % 30 == 1:
            snapshot = by_kind["snapshot"].data
            spoil_bytes(rng, snapshot, 0, rng.choice([40, len(snapshot)]))
            digest = hashlib.sha256(snapshot).hexdigest()
            by_kind["offer"].body["versions"][0]["snapshots"] = [digest]
        elif turn:
            spoil(rng, messages)
        answers.add(answer := b.relay.play("a", messages, learns_nonce=True).kind)
        if answer == "done":
            # Its instance gets a turn, in which it may well crash.
            woken = app.visitor(b) if isinstance(app, Keys) else app.visitor(b, address)
            with woken.sock, suppress(OSError):
                woken.sock.settimeout(0.1 if turn else TIMEOUT)
                answers.add(woken.ask("count"))
    assert {"done", "refused", "2"} <= answers
    assert b.reload()["ended"] == {}
    if isinstance(app, Keys):
        app.epoch += 1
        app.define(b)
    else:
        assert visitor.count() == 2
    assert app.visitor(b).count() == 1
