"""Each kind of instance and of connection goes on through reloads, and through one that fails.

Most checks are generators, so that they can share one host and its reloads. Each sets itself up,
and then has a turn after each reload. Its `yield` gives whether that turn is the last.
"""

import hashlib
import itertools
import json
import socket
from contextlib import ExitStack, closing, suppress
from functools import partial

import program_hosts
import pytest
from backends import Server
from handing_over import LASTING, QUICK, configure, fail_to_reload, reload, reloading, started
from hosts import Traffic
from keyed import Caller, front, keyed
from keyed_programs import evaluator
from reloading import Upgradable
from support import ON_ARM, REUSED, SERVICE, TIMEOUT, eventually, exchange, read, tool, under
from tls_keys import client_context

PATTERN = bytes(range(251)) * 40_000
ONE_SPARE = {"pool": {"warm": 1}, **LASTING}


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda *paths, **settings: started(stack, tmp_path, *paths, **settings)


def is_counting(answers):
    return answers == list(range(1, len(answers) + 1))


def connect(node, port):
    return node.socket(port, socket.SOCK_STREAM)


def until_last():
    while not (yield):
        pass


def counters(node, version):
    """Idle and busy clients of a per-client chain, a shared chain and a version that drains."""

    def write(word, port, **keys):
        return version(word, name=f"on{port}", listen=f"udp/{port}", **ONE_SPARE, **keys)

    node.cli("deploy", write("old", 7001), *QUICK)
    node.cli("deploy", write("all", 7002, instance="shared"), *QUICK)
    old = node.client(7001)
    assert old.request(b"") == b"old 1"
    node.cli("deploy", write("new", 7001), *QUICK)
    busy, *idle = (node.client(7001) for _ in range(20))

    def check(turn):
        assert {it.request(b"") for it in idle} == {b"new %d" % turn}
        assert old.request(b"") == b"old %d" % (turn + 1)
        assert node.client(7002).request(b"") == b"all %d" % turn

    check(1)
    with Traffic(lambda: int(busy.request(b"").split()[1]), 0.02) as traffic:
        for turn in itertools.count(2):
            is_last = yield
            check(turn)
            if is_last:
                break
    assert is_counting(traffic.answers)


def timers(node, chain):
    node.cli("deploy", chain("udp", "ticker.c", name="ticker", **ONE_SPARE), *QUICK)
    (client := node.client()).send(b"")
    with Traffic(lambda: int(client.receive()), 0) as ticks:
        yield from until_last()
    assert is_counting(ticks.answers)


def download(node, chain, dial, **keys):
    """The client reads slowly, so the instance always has more to send."""
    path = chain("tcp", "tls", "stream.c", name="download", listen="tcp/8443", **ONE_SPARE, **keys)
    node.cli("deploy", path, *QUICK)
    (plain := dial(8443)).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    digest, steps = hashlib.sha256(), iter(range(len(PATTERN) // 2 // 1024))
    with client_context().wrap_socket(plain) as sock:
        sock.sendall(b"bulk %x" % len(PATTERN))
        with Traffic(lambda: next(steps, 0) and digest.update(read(sock, 1024)), 0.01) as traffic:
            yield from until_last()
        assert not any(traffic.answers)
        digest.update(read(sock))
    assert digest.hexdigest() == hashlib.sha256(PATTERN).hexdigest()


def keys(node, chain):
    """Calls that stay open, to an instance that counts in memory and one that counts in storage."""
    for path in (
        keyed(chain, "keyed.c", name="app", isolation=None, **ONE_SPARE),
        keyed(chain, "notebook.c", name="book", isolation=None, storage="1MiB", **ONE_SPARE),
        front(chain, "app", "book", isolation=None, **ONE_SPARE),
    ):
        node.cli("deploy", path, *QUICK)
    with (
        closing(Caller(node, "ann")) as app,
        closing(Caller(node, "ann", "book")) as book,
        Traffic(lambda: int(app.ask("/").body.split()[0]), 0.02) as visits,
        Traffic(lambda: int(book.ask("/count").body), 0.02) as counts,
    ):
        yield from until_last()
    assert is_counting(visits.answers)
    assert is_counting(counts.answers)


def program(node, folder):
    top = {"name": "python", "listen": "tcp/7003", **ONE_SPARE}
    path = program_hosts.bundled(folder, top, **evaluator("seen = []"))
    node.cli("deploy", path, *QUICK)
    lines = node.enter_context((sock := connect(node, 7003)).makefile("rb"))

    def ask():
        sock.sendall(json.dumps("time.sleep(0.01); seen.append(0); len(seen)").encode() + b"\n")
        return int(lines.readline())

    with Traffic(ask, 0.05) as traffic:
        yield from until_last()
    assert is_counting(traffic.answers)


def proxy(node, chain, server, port):
    backends = {"a": {"url": server.url, "connect_timeout": "60s"}}
    settings = {"name": f"on{port}", "listen": f"tcp/{port}", "backends": backends, **ONE_SPARE}
    node.cli("deploy", chain("tcp", "proxy", **settings), *QUICK)


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def backend(node, chain):
    """The server would not count on if the host connected again."""

    def count(sock):
        for number in itertools.count(1):
            if not sock.recv(1):
                return
            sock.sendall(number.to_bytes(4))

    proxy(node, chain, node.enter_context(Server()).serve(count), 7004)
    client = connect(node, 7004)

    def ask():
        client.sendall(b"?")
        return int.from_bytes(read(client, 4))

    with Traffic(ask, 0.02) as traffic:
        yield from until_last()
    assert is_counting(traffic.answers)


def run(checks, *reloads):
    for check in checks:
        next(check)
    for step in reloads:
        step()
        for check in checks:
            if step is reloads[-1]:
                with pytest.raises(StopIteration):
                    check.send(True)
            else:
                check.send(False)


@under(*REUSED)
def test_every_kind_of_instance_goes_on(start, chain, version, isolation, tmp_path):
    node = start(isolation=isolation)
    checks = [
        counters(node, version),
        timers(node, chain),
        download(node, chain, lambda port: connect(node, port)),
        keys(node, chain),
        backend(node, chain),
        *([] if ON_ARM else [program(node, tmp_path / "python")]),
    ]
    for check in checks:
        node.callback(check.close)
    run(
        checks,
        lambda: fail_to_reload(node),
        lambda: reload(node, workers=3),
        lambda: reload(node, workers=2),
    )
    assert {it["crashed"] for it in node.api.status()["chains"]} == {0}


def test_a_download_goes_on_in_packet_mode(start, chain, link):
    node = start(link=link, interface="far", workers=2)
    with closing(download(node, chain, link.connect, address=[SERVICE[4]])) as check:
        run([check], lambda: fail_to_reload(node), lambda: reload(node))


def test_a_connection_that_has_yet_to_open_and_one_that_has_yet_to_close(start, chain):
    node = start(chain("tcp", "stream.c", listen="tcp/7000", instance="per-flow", **ONE_SPARE))
    server = node.enter_context(Server()).go_silent()
    proxy(node, chain, server, 7001)
    slow = node.enter_context(socket.socket())
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    slow.settimeout(TIMEOUT)
    slow.connect((node.address, 7000))
    slow.sendall(b"bulk %x" % 100_000)
    slow.shutdown(socket.SHUT_WR)
    (waiting := connect(node, 7001)).sendall(b"early ")
    eventually(lambda: node.row()["exited"] == 1)
    eventually(lambda: f":{server.port}" in tool("ss", "-tn", "state", "syn-sent"))
    fail_to_reload(node)
    configure(node, workers=2)
    assert node.json("reload")["connections"] == 3
    assert read(slow) == PATTERN[:100_000]
    server.serve(echo)
    waiting.settimeout(4 * TIMEOUT)
    assert exchange(waiting, b"late") == b"early late"


def test_a_host_that_is_out_of_descriptors_keeps_every_connection(tmp_path, chain):
    def echoes(sock):
        with suppress(ConnectionError):
            sock.sendall(b"hi")
            return sock.recv(2) == b"hi"

    with Upgradable(tmp_path) as node:
        node.command[:0] = ["prlimit", "--nofile=256"]
        node.start()
        path = chain("tcp", "echo", listen="tcp/7000", instance="per-flow", **ONE_SPARE)
        node.cli("deploy", path, *QUICK)
        taken = list(itertools.takewhile(echoes, (connect(node, 7000) for _ in range(256))))
        assert 50 < len(taken) < 256
        assert node.json("reload")["connections"] == len(taken)
        assert all(map(echoes, taken))


@under("kvm")
def test_a_new_isolation_applies_to_new_clients(start, version, isolation):
    node = start(version("one", **LASTING))
    old = node.client()
    assert old.request(b"") == b"one 1"
    with reloading(node, isolation=isolation):
        assert old.request(b"") == b"one 2"
    assert node.word() == "one"
    assert old.request(b"") == b"one 3"
    reload(node)
    assert old.request(b"") == b"one 4"
    row = node.row()
    assert (row["isolation"], row["instances"]) == ("kvm", 2)
    assert [it["instances"] for it in row["older_versions"]] == [1]


def test_an_instance_that_never_rests_is_ended_and_holds_up_no_other_chain(start, chain, version):
    spinning = chain("udp", "spin.c", name="spin", listen="udp/7001", cpu_limit="60s", **LASTING)
    working = chain("udp", "spin.c", name="work", listen="udp/7002", cpu_limit="60s", **ONE_SPARE)
    node = start(spinning, working, version("one", **LASTING))
    spinner, neighbour, client = node.client(7001), node.client(7001), node.client()
    assert neighbour.request(b"") == b"1"
    with Traffic(lambda: int(client.request(b"").split()[1]), 0.05) as traffic, ExitStack() as work:
        with node.waiting_before("take_over") as outcome:
            assert spinner.request(b"spin") == b"spinning"
            # One of these is at work in nearly every attempt, also when the spinner's time is up.
            for milliseconds in 90, 110, 130:
                ask = partial(node.client(7002).request, b"work %x" % milliseconds)
                work.enter_context(Traffic(ask, 0))
            before = len(traffic.answers)
        assert outcome.result()["ended"] == {"default/spin": 1}
    assert is_counting(traffic.answers)
    assert len(traffic.answers) > before + 20
    assert [it.request(b"") for it in (spinner, neighbour)] == [b"1", b"2"]
