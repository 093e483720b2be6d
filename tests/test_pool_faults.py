"""Three hosts under live traffic, while hosts, links and the object store fail, and hosts drain.

`Clients` checks each test's whole history as its block ends. `EDGECTL_TEST_SEED` sets the seed.
"""

import hashlib
import itertools
import os
import random
import socket
import ssl
import threading
import time
from contextlib import contextmanager, nullcontext

import pytest
from histories import failed
from hosts import Traffic, certificate
from list_clients import (
    IN_MEMORY,
    STORED,
    Clients,
    await_balance,
    deploy_lists,
    new_keys,
    owners,
    restart_from_the_object_store,
    write_chain,
)
from support import ROOT, SERVICE, STAGES, TIMEOUT, eventually, read
from three_hosts import NAMES, ThreeHosts, control_address
from websocket_frames import TEXT, WebSocket, frame

from edgectl._internal.places import LIBS

SEED = int(os.environ.get("EDGECTL_TEST_SEED", "1"))
LEASE = 3
# The seconds after which clients give up, so that traffic goes on while a host does not answer.
IMPATIENT = 1


@pytest.fixture(scope="module")
def shared_pool(tmp_path_factory, object_store):
    with ThreeHosts(tmp_path_factory.mktemp("pool"), store=object_store, lease=LEASE) as pool:
        deploy_lists(pool.start())
        yield pool


@pytest.fixture
def pool(shared_pool):
    """In socket mode. All three hosts serve, and each owns a third of the partitions."""
    recover(shared_pool)
    return shared_pool


def revive(pool):
    """Restarts the hosts that have been killed, and resumes those that have been drained."""
    for name in NAMES:
        if not pool.processes(name):
            pool.restart(name)
    for name, node in pool.nodes.items():
        pool.wait(lambda node=node: not node.api.status()["problem"])
        if pool.states(name)[name] != "live":
            node.cli("hosts", "resume", name)
    pool.await_live()


def recover(pool):
    revive(pool)
    await_balance(pool)


def others(name):
    return [it for it in NAMES if it != name]


def keys_by_host(pool, *chains, each=1):
    """For each host, keys that it owns and that no test has used."""
    return {
        name: [key for chain in chains for key in new_keys(pool, name, chain, each)]
        for name in NAMES
    }


def flat(keys):
    return [key for own in keys.values() for key in own]


def instances(operations):
    return {key: it.answer.instance for key, it in operations.items()}


def assert_nobody_noticed(clients):
    """No request has failed, and each key has had one instance all along."""
    operations = clients.history.operations
    assert list(map(str, failed(operations))) == []
    assert len({(it.key, it.answer.instance) for it in operations}) == len(clients.keys)
    clients.history.check()


@contextmanager
def chatting(pool, via, key):
    """Keeps one WebSocket to a key busy for a `with` block. No message may be lost or repeated."""

    def ask():
        room.send(frame(TEXT))
        instance, count = room.text().split()
        return instance, int(count)

    with pool.dial(via, timeout=8 * TIMEOUT) as sock:
        room = WebSocket(sock, f"/{key}")
        with Traffic(ask, 0.01) as traffic:
            yield
    instance, first = traffic.answers[0]
    assert traffic.answers == [(instance, first + n) for n in range(len(traffic.answers))]


def await_new_owners(pool, clients, old_owner):
    """Waits until the other hosts have taken over, and have acknowledged a write of each key."""
    witness = others(old_owner)[0]
    pool.wait(lambda: pool.states(witness)[old_owner] == "lost")
    pool.wait(lambda: not {old_owner, None} & {*owners(pool, clients.keys, witness).values()})
    return clients.write_each_key(via=witness)


def test_any_host_is_killed(pool):
    keys = keys_by_host(pool, STORED, each=2)
    with Clients(pool, flat(keys), patience=IMPATIENT) as clients:
        for victim in NAMES:  # the first is also the leader
            clients.await_answers()
            before, owned = instances(clients.read_each_key()), owners(pool, clients.keys)
            pool.kill(victim)
            after = instances(await_new_owners(pool, clients, victim))
            replaced = {key for key in clients.keys if after[key] != before[key]}
            assert replaced == {key for key in clients.keys if owned[key] == victim}
            recover(pool)


@pytest.mark.parametrize("end", ["source", "target"])
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_either_end_fails_during_a_move(pool, fault, end):
    """The fault comes a moment after a random number of the source's instances have moved."""
    chance = random.Random(f"{SEED} {fault} {end}")
    source, target, witness = chance.sample(NAMES, 3)
    victim = source if end == "source" else target
    keys = new_keys(pool, source, STORED, 16) + new_keys(pool, source, IN_MEMORY, 8)
    with Clients(pool, keys, patience=IMPATIENT, pause=0.005) as clients:
        clients.await_answers()

        pids, before = pool.processes(victim), pool.nodes[source].row(STORED)
        enough = before["moved_out"] + chance.randint(1, before["instances"] * 3 // 4)
        pool.nodes[witness].cli("hosts", "drain", source, "--to", target, "--wait", "0")
        eventually(lambda: pool.nodes[source].row(STORED)["moved_out"] >= enough)
        time.sleep(chance.uniform(0, 0.02))
        if fault == "killed":
            pool.kill(victim, pids)
        with pool.frozen(victim, pids) if fault == "frozen" else nullcontext():
            await_new_owners(pool, clients, victim)
        recover(pool)
        clients.await_answers()


def ask_the_old_owner(callers):
    """Sends a read and an append for each key. Returns the callers, whose answers are to come."""
    return [caller.send(key, is_append) for (key, is_append), caller in callers.items()]


def connected_callers(clients, via, keys):
    """Two open connections for each key, on which its instance has just answered."""
    callers = {it: clients.caller(via) for it in itertools.product(keys, [False, True])}
    assert all(caller.ask(key).answer for (key, _), caller in callers.items())
    return callers


@pytest.mark.parametrize("parts", [["etcd"], ["etcd", "peers", "store"]], ids="+".join)
def test_a_host_that_is_cut_off_stops_answering_for_its_keys(pool, parts):
    keys = keys_by_host(pool, STORED, IN_MEMORY)
    with Clients(pool, flat(keys), patience=IMPATIENT) as clients:
        callers = connected_callers(clients, "edge2", keys["edge2"])
        with pool.cut("edge2", *parts):
            await_new_owners(pool, clients, "edge2")
            asked = ask_the_old_owner(callers)
            clients.await_answers(5)
        for caller in asked:
            caller.receive()
        recover(pool)
        clients.write_each_key(via="edge2")


def test_a_host_that_is_frozen_and_thawed_does_not_answer_from_the_past(pool):
    """Requests wait in its sockets, and its daemon sees them before its agent can warn it."""
    keys = keys_by_host(pool, STORED, IN_MEMORY)
    with Clients(pool, flat(keys), patience=IMPATIENT) as clients:
        callers = connected_callers(clients, "edge1", keys["edge1"])
        with pool.frozen("edge1") as thaw_daemon:
            await_new_owners(pool, clients, "edge1")
            asked = ask_the_old_owner(callers)
            thaw_daemon()
            time.sleep(0.5)
        for caller in asked:
            caller.receive()
        recover(pool)
        clients.write_each_key(via="edge1")


def test_a_short_break_between_hosts_only_delays_requests(pool):
    keys = keys_by_host(pool, STORED, IN_MEMORY)
    (room,) = new_keys(pool, "edge3", IN_MEMORY)
    with Clients(pool, flat(keys)) as clients, chatting(pool, "edge1", room):
        with pool.cut("edge3", "peers"):
            waiting = clients.caller("edge1").send(keys["edge3"][0], is_append=True)
            assert clients.caller("edge3").ask(keys["edge3"][0], is_append=True).answer
            time.sleep(0.5)
        assert waiting.receive().answer
        clients.await_answers()
    assert_nobody_noticed(clients)


def is_put(source, method, target):
    return method == "PUT"


def test_the_object_store_is_slow_or_down(pool):
    keys = keys_by_host(pool, STORED)
    (in_memory,) = new_keys(pool, "edge1", IN_MEMORY)
    with Clients(pool, [*flat(keys), in_memory]) as clients:
        callers = {key: clients.caller("edge1") for key in flat(keys)}

        def append_to_each():
            asked = [caller.send(key, is_append=True) for key, caller in callers.items()]
            return [it.receive() for it in asked]

        with pool.proxy.failing(delay=0.3):
            assert all(it.answer and it.end - it.start >= 0.3 for it in append_to_each())
        for fault in ({"status": 503}, {"loses_answers": True}):
            with pool.proxy.failing(only=is_put, times=3, **fault) as faults:
                assert failed(append_to_each()) == []
                assert faults.count == 3
        with pool.proxy.failing(down=True):
            # The host answers, which it must do before the client gives up.
            assert {it.error for it in append_to_each()} == {"status 502"}
            assert clients.caller("edge2").ask(in_memory, is_append=True).answer
        clients.write_each_key()
        restart_from_the_object_store(pool)


def test_a_dead_owner_s_write_reaches_the_store_late(pool):
    """The lease does not fence the store, so only the write's condition can stop it."""
    keys = keys_by_host(pool, STORED, each=2)

    def is_from_edge3(source, method, target):
        return source == control_address("edge3") and method == "PUT"

    with Clients(pool, flat(keys), through=others("edge3"), patience=IMPATIENT) as clients:
        with pool.proxy.failing(only=is_from_edge3, delay=600) as faults:
            held = [clients.caller("edge3").send(it, is_append=True) for it in keys["edge3"]]
            eventually(lambda: faults.count)
            pool.kill("edge3")
            assert not any(it.receive().answer for it in held)
            await_new_owners(pool, clients, "edge3")
            first = len(pool.proxy.exchanges)
        eventually(lambda: any(is_from_edge3(*it[:3]) for it in pool.proxy.exchanges[first:]))
        clients.await_answers()
        restart_from_the_object_store(pool)


def test_a_drain_keeps_memory_and_open_connections(pool):
    keys = keys_by_host(pool, STORED, IN_MEMORY, each=3)
    rooms = [key for chain in (STORED, IN_MEMORY) for key in new_keys(pool, "edge1", chain)]
    with (
        Clients(pool, flat(keys), through=others("edge1")) as clients,
        chatting(pool, "edge2", rooms[0]),
        chatting(pool, "edge3", rooms[1]),
    ):
        pool.cli("hosts", "drain", "edge1")
        assert "edge1" not in owners(pool, clients.keys).values()
        pool.kill("edge1")
        clients.await_answers()
        recover(pool)  # which moves partitions back
        clients.await_answers()
    assert_nobody_noticed(clients)


def test_each_host_is_reloaded_under_forwarded_traffic(pool):
    keys = keys_by_host(pool, STORED, IN_MEMORY)
    (room,) = new_keys(pool, "edge2", IN_MEMORY)
    with Clients(pool, flat(keys)) as clients, chatting(pool, "edge1", room):
        before = owners(pool, clients.keys)
        for node in pool.nodes.values():
            daemon = node.api.status()["pid"]
            node.cli("reload")
            assert node.api.status()["pid"] != daemon
            clients.await_answers()
        assert owners(pool, clients.keys) == before
    assert_nobody_noticed(clients)


@pytest.fixture(scope="module")
def packet_pool(tmp_path_factory):
    with ThreeHosts(tmp_path_factory.mktemp("packets"), "packets", lease=LEASE) as pool:
        yield pool.start()


@pytest.fixture
def routed(request, mode):
    """A host pool in each mode, whose route points at edge1."""
    pool = request.getfixturevalue("pool" if mode == "sockets" else "packet_pool")
    revive(pool)
    pool.route("edge1")
    return pool


def deploy(pool, name, listen, *stages):
    pool.deploy(write_chain(pool.folder, name, *stages, listen=listen, address=SERVICE[4]))


def move_and_follow(pool, chain, await_progress):
    """Moves a chain's one instance from edge1 to edge2, whose client goes on at each step."""
    await_progress()
    assert pool.nodes["edge1"].row(chain)["instances"] == 1
    pool.cli("hosts", "drain", "edge1", "--to", "edge2")
    assert pool.nodes["edge2"].row(chain)["instances"] == 1
    await_progress()  # through edge1
    pool.route("edge2")
    await_progress()
    pool.kill("edge1")
    await_progress()


def test_a_udp_counter_moves_and_counts_on(routed):
    deploy(routed, "counter", "udp/7001", "udp", {"source": str(ROOT / "chains/counter.c")})
    client = routed.newcomer(port=7001)
    with Traffic(lambda: client.request(b""), 0.002) as traffic:

        def await_progress():
            count = len(traffic.answers)
            eventually(lambda: len(traffic.answers) > count + 20)

        move_and_follow(routed, "counter", await_progress)
    assert traffic.answers == [b"%d\n" % (n + 1) for n in range(len(traffic.answers))]


@pytest.mark.parametrize("mode", ["packets"])
def test_a_tls_download_moves_and_its_hash_matches(routed):
    pair = certificate(routed.folder, "download.example")
    include = [str(LIBS / "runtime"), str(LIBS / "stages")]
    sender = {"source": str(STAGES / "stream.c"), "include": include}
    deploy(routed, "download", "tcp/7443", "tcp", {"use": "tls", "with": pair}, sender)
    # Each step reads several times what the client's socket can hold.
    step, pattern, digest = 2 << 20, bytes(range(251)) * 100_000, hashlib.sha256()
    received = 0

    def receive(count):
        nonlocal received
        digest.update(data := read(sock, count))
        received += len(data)
        assert len(data) == count

    context = ssl.create_default_context(cafile=pair["cert"])
    plain = routed.dial(port=7443)
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    with context.wrap_socket(plain, server_hostname="download.example") as sock:
        sock.sendall(b"bulk %x" % len(pattern))
        lock = threading.Lock()

        def trickle():
            """Keeps segments in flight while the instance moves."""
            with lock:
                if received < len(pattern) - 4 * step:
                    receive(8192)

        def await_progress():
            with lock:
                receive(step)

        with Traffic(trickle, 0.002) as traffic:
            move_and_follow(routed, "download", await_progress)
        assert set(traffic.answers) == {None}
        digest.update(read(sock))
    assert digest.hexdigest() == hashlib.sha256(pattern).hexdigest()
