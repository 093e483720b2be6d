"""Typed calls between chains, on real hosts. stages/typed has the callers and callees."""

import json
import random
import shutil
import socket
import urllib.request

import pytest
from hosts import Traffic
from rust_projects import TARGET_FOLDER
from support import ROOT, STAGES, TIMEOUT, eventually, need, read, under
from typed_calls import (
    BAD_REPLY,
    BAD_REQUEST,
    BUSY,
    CALL,
    FAILED,
    FAILURE,
    FULL,
    HEADER,
    INVALID,
    MALFORMED,
    NO_PROCEDURE,
    NO_SUCH,
    OK,
    RESULT,
    TIMED_OUT,
    TYPED,
    UNAVAILABLE,
    UNREADABLE,
    Driver,
    Result,
    bundles,
    driver,
    frame,
    read_frame,
    tally,
    write_chain,
)
from web import Origin

from edgectl._internal.build.proto import compiler
from edgectl._internal.build.rust import fwp_crate
from edgectl.testing import Host

VISITS = ROOT / "chains/visits"
# The port of the driver that calls each of these chains.
PORTS = {"shared": 7001, "keyed": 7002, "own": 7003, "absent": 7004, "scripted": 7005}
PORTS |= {"mirror": 7006}
DIRECT = 7010  # where tally.c itself listens
CLOSED = "the connection closed without an answer"
REFUSED = "the host refused the call, and its log says why"


def mirror(folder):
    stage = {"source": str(STAGES / "mirror.c"), "service": str(STAGES / "mirror.proto")}
    keys = {"name": "mirror", "backends": None, "stages": [stage]}
    return write_chain(folder, TYPED / "tally.yaml", **keys)


@pytest.fixture(scope="module")
def script():
    """The server behind the chain `scripted`, through which a test plays the callee."""
    with Origin() as origin:
        yield origin


@pytest.fixture(scope="module")
def host(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("typed")
    served = {"source": "tally.c", "service": "tally.proto", "calls": {"next": "tally.proto"}}
    proxy = {"use": "proxy", "with": {"backend": "script"}}
    chains = [
        tally(folder, "shared"),
        tally(folder, "keyed", "per-key", storage="1MiB"),
        tally(folder, "own", "per-flow"),
        tally(
            folder, "direct", "per-flow", listen=f"tcp/{DIRECT}", stages=[{"use": "tcp"}, served]
        ),
        tally(folder, "scripted", "per-flow", stages=[proxy], backends={"script": script.url}),
        mirror(folder),
        *(driver(folder, port, callee) for callee, port in PORTS.items()),
    ]
    with Host(*bundles(chains), isolation="process", workers=2) as host:
        yield host


@pytest.fixture
def caller(host):
    """Connects to a fresh instance of the driver for a callee."""
    drivers = []

    def connect(callee):
        drivers.append(Driver(host.connect(PORTS[callee])))
        return drivers[-1]

    yield connect
    for each in drivers:
        each.close()


def chain_row(host, name):
    return next(it for it in host.status()["chains"] if it["name"] == name)


def test_the_same_caller_works_with_a_shared_and_a_keyed_callee(caller):
    def totals(callee):
        first, second = caller(callee), caller(callee)
        calls = [(first, 1, "a"), (second, 10, "b"), (second, 100, "a"), (first, 1000, "é/..")]
        results = [each.call("Add", number, key=key) for each, number, key in calls]
        assert {it.status for it in results} == {OK}
        return [(it.number, it.text) for it in results]

    assert totals("shared") == [(1, ""), (11, ""), (111, ""), (1111, "")]
    assert totals("keyed") == [(1, "a"), (10, "b"), (101, "a"), (1000, "é/..")]


@pytest.mark.parametrize("callee", ["shared", "keyed", "own"])
def test_a_procedure_fails_with_its_own_text(caller, callee):
    client = caller(callee)
    assert client.call("Fail", text="no") == Result(FAILED, text="no")
    assert client.call("Fail") == Result(FAILED)
    assert client.call("Fail", text="a" + "é" * 90) == Result(FAILED, text="a" + "é" * 59)
    too_long = client.call("Pad", 32_001)
    assert (too_long.status, "over its limits" in too_long.text) == (FAILED, True)


def test_a_bad_request_or_key_is_not_sent(host, caller):
    client = caller("keyed")
    for more in ({"padding": 32_001}, {"key": ""}, {"key": "k" * 257}):
        assert client.call("Add", 1, **more) == Result(INVALID, False)
    host.wait_for_log("Tally.Add of `tally` was not called: its request is over its limits")
    for key in ("-", "a\tb"):
        assert client.call("Add", 1, key=key) == Result(UNAVAILABLE, False, text=REFUSED)
    host.wait_for_log("is per-key, and the call has no key")
    assert client.call("Fail", key="k" * 256).status == FAILED


def test_a_callee_that_is_not_deployed_has_not_run(host, caller):
    client = caller("absent")
    client.start("Add", count=3)
    assert client.results(3) == [Result(UNAVAILABLE, False, text=REFUSED)] * 3
    host.wait_for_log("absent is not deployed")


def test_a_callee_of_another_proto_has_no_such_procedure(caller):
    assert caller("mirror").call("Add")[:2] == (NO_PROCEDURE, False)


def test_a_crash_fails_each_call_in_flight_and_the_next_gets_a_new_instance(host, caller):
    client = caller("keyed")
    assert client.call("Add", 5, key="crash").number == 5
    client.start("Crash", key="crash", count=2)
    assert client.results(2) == [Result(UNAVAILABLE, True, text=CLOSED)] * 2
    assert client.call("Add", 1, key="crash") == Result(OK, number=1, text="crash")

    assert client.call("Quit", 7, key="quit") == Result(OK, number=7)
    client.call("AnswerTwice", key="twice")
    host.wait_for_log("fwp_answer needs the `reply` of a procedure that has yet to answer")


def test_a_timeout_ends_one_call_and_leaves_the_stage_its_timer(caller):
    client = caller("own")
    client.start("Hold", 1, "timer")
    assert client.result().text == "on_timer"
    timed_out = client.call("Hold", 2, timeout_ms=20)
    assert timed_out == Result(TIMED_OUT, True, text="the callee did not answer in time")
    client.start("Release")  # the late answer comes first, and must give no second result
    assert [it.number for it in client.results(2)] == [1, 2]
    assert client.order == [1, 0, 2]


def test_the_callback_of_a_timeout_may_end_the_instance(host, caller):
    client = caller("own")
    assert client.call("Hold", text="exit", timeout_ms=1, count=2).status == TIMED_OUT
    assert client.lines.read() == b""
    assert chain_row(host, f"driver-{PORTS['own']}")["crashed"] == 0


def test_many_calls_are_in_flight_up_to_the_limit(caller):
    client, other = caller("keyed"), caller("keyed")
    client.start("Hold", 3, key="many", count=1025)
    assert (client.result(), client.order) == (Result(FULL, False), [1024])
    released = 0
    while released < 1024:
        released += eventually(lambda: other.call("Release", key="many").number)
    assert set(client.results(1024)) == {Result(OK, number=3)}

    client.start("Add", 1, key="in order", count=1000)
    assert [it.number for it in client.results(1000)] == list(range(1, 1001))


def test_large_messages_wait_for_room_both_ways(caller):
    client = caller("shared")
    client.start("Pad", 32_000, padding=31_999, count=100)
    assert set(client.results(100)) == {Result(OK, number=31_999, padding=32_000)}
    assert client.order == list(range(100))


def test_each_key_has_a_connection_which_makes_way_once_it_is_idle(caller):
    def answered():
        client.start("Peek", key="*", count=300)  # more than the instance's table holds
        statuses = [it.status for it in client.results(300)]
        assert set(statuses) <= {OK, FULL}
        return statuses.count(OK)

    client = caller("shared")
    assert answered() == 255
    eventually(lambda: answered() >= 255 - 64)


@pytest.mark.parametrize(
    ("callee", "text", "last_key"),
    [("shared", "", ""), ("keyed", "", "k"), ("keyed", "abcde", "de")],
)
def test_a_procedure_answers_after_a_call_of_its_own(caller, callee, text, last_key):
    assert caller(callee).call("Relay", 3, text) == Result(OK, number=3, text=last_key)


@pytest.mark.parametrize(
    ("callee", "text"), [("shared", ""), ("own", ""), ("keyed", ""), ("keyed", "a" * 99)]
)
def test_a_loop_of_calls_is_stopped(host, caller, callee, text):
    client = caller(callee)
    assert client.call("Relay", 7, text)[:3] == (OK, True, 7)
    stopped = client.call("Relay", 1_000_000, text)
    assert stopped.text in (CLOSED, REFUSED)
    assert 1 <= stopped.number <= 8
    host.wait_for_log("calls are nested over 8 deep")


# ---- A hostile callee ----


@pytest.mark.parametrize(
    ("answer", "status", "may_have_run", "text"),
    [
        (frame(RESULT, 1, b"\x12\1a\xa0\6\1\xaa\6\2hi"), OK, True, "a"),  # with newer fields
        (frame(RESULT, 1, b"\x08\1\x12\5a"), BAD_REPLY, True, "malformed"),
        (frame(RESULT, 1, b"\x12\xc9\1" + b"a" * 201), BAD_REPLY, True, "over its limits"),
        (frame(RESULT, 1, b"\x12\1\xff"), BAD_REPLY, True, "malformed"),
        (frame(RESULT, 2), BAD_REPLY, True, "answers no call"),
        (frame(CALL, 1), BAD_REPLY, True, "answers no call"),
        (frame(8, 1), BAD_REPLY, True, "answers no call"),
        (frame(RESULT, 1, version=2), BAD_REPLY, True, "version 1"),
        (b"HTTP/1.1 400 Bad Request\r\n", BAD_REPLY, True, "version 1"),
        (HEADER.pack(1, RESULT, 32_833, 1), BAD_REPLY, True, "too long"),
        (frame(UNREADABLE, 0, b"why"), BAD_REPLY, True, "cannot read"),
        (frame(FAILURE, 1, b"a\0\xffb" + b"c" * 9000), FAILED, True, "a??b" + "c" * 116),
        (frame(MALFORMED, 1), BAD_REQUEST, False, "for the callee"),
        (frame(BUSY, 1), UNAVAILABLE, False, "no room"),
        (frame(RESULT, 1, b"\x08\1")[:-1], UNAVAILABLE, True, CLOSED),
        (frame(RESULT, 1) * 2, OK, True, ""),
    ],
    ids=lambda it: it[:8].hex() if isinstance(it, bytes) else "",
)
def test_each_answer_gives_one_result(caller, script, answer, status, may_have_run, text):
    client = caller("scripted")
    client.start("Add")
    with script.accept() as callee:
        read_frame(callee)
        callee.sendall(answer)
    result = client.result()
    assert (result[:3], text in result.text) == ((status, may_have_run, 0), True)
    assert len(result.text) <= 200
    assert client.call("Add", key="").status == INVALID  # and no second result came before this


def test_only_an_idempotent_call_on_a_kept_connection_is_retried(caller, script):
    def drop(callee, procedure):
        with callee:
            assert read_frame(callee)[2] == f"Tally.{procedure}\n".encode()

    def kept():
        """A connection that has had an answer, and that a call which is never answered holds."""
        client = caller("scripted")
        client.start("Hold", count=2)
        callee = script.accept()
        assert [read_frame(callee)[1] for _ in range(2)] == [1, 2]
        callee.sendall(frame(RESULT, 2))
        assert client.result() == Result(OK)
        return client, callee

    lost = Result(UNAVAILABLE, True, text=CLOSED)
    client, callee = kept()
    client.start("Peek")
    drop(callee, "Peek")
    with script.accept() as callee:
        assert read_frame(callee) == (CALL, 1, b"Tally.Peek\n")
        callee.sendall(frame(RESULT, 1, b"\x08\7"))
        assert client.results(2) == [lost, Result(OK, number=7)]

    client, callee = kept()  # once, and no more
    client.start("Peek")
    drop(callee, "Peek")
    drop(script.accept(), "Peek")
    assert client.results(2) == [lost, lost]

    client, callee = kept()
    client.start("Add")
    drop(callee, "Add")
    assert client.results(2) == [lost, lost]

    client.start("Peek")  # on a new connection
    drop(script.accept(), "Peek")
    assert client.result() == lost
    assert not script.has_caller()


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_caller_lets_go_of_a_connection_even_if_it_keeps_calling(caller, script, is_busy):
    def answer():
        """Returns false if the caller has closed the connection instead of calling."""
        if not callee.recv(1, socket.MSG_PEEK):
            return False
        kind, id, body = read_frame(callee)
        assert (kind, body) == (CALL, b"Tally.Add\n\x08\1")
        callee.sendall(frame(RESULT, id))
        return client.result() == Result(OK)

    client = caller("scripted")
    client.start("Add", 1)
    with script.accept() as callee:
        assert answer()
        if is_busy:
            eventually(lambda: client.start("Add", 1) or not answer())
            script.accept().close()
        assert callee.recv(1) == b""


# ---- A hostile caller ----


def test_the_callee_answers_each_call_wherever_the_stream_is_cut(host):
    exchanges = [
        (b"Tally.Add\n\x08\2\xa0\6\1\xaa\6\2hi", RESULT, b"\x08\2"),  # with newer fields
        (b"Tally.Add\n", RESULT, b"\x08\2"),  # with fewer fields
        (b"Tally.Newer\n", NO_SUCH, b""),
        (b"Tally.Add", NO_SUCH, b""),
        (b"", NO_SUCH, b""),
        (b"Tally.Add\n\x08", MALFORMED, b""),
        (b"Tally.Add\n\x08\1\x12\xc9\1" + b"a" * 201, MALFORMED, b""),
        (b"Tally.Fail\n\x12\2no", FAILURE, b"no"),
        (b"Tally.Peek\n", RESULT, b"\x08\2"),
    ]
    stream = b"".join(frame(CALL, id, it[0]) for id, it in enumerate(exchanges))
    for seed in range(10):
        cuts = sorted(random.Random(seed).sample(range(1, len(stream)), 8 * seed))
        with host.connect(DIRECT) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
                sock.sendall(stream[start:end])
            for id, (_, kind, body) in enumerate(exchanges):
                assert read_frame(sock) == (kind, id, body)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (frame(CALL, 1, b"Tally.Add\n", version=2), b"only version 1"),
        (HEADER.pack(1, CALL, 32_833, 1), b"too long"),
        (frame(RESULT, 1, b"Tally.Add\n"), b"not a call"),
    ],
    ids=["version", "length", "kind"],
)
def test_an_unreadable_frame_ends_the_connection_with_its_cause(host, sent, cause):
    with host.connect(DIRECT) as sock:
        sock.sendall(sent + frame(CALL, 2, b"Tally.Add\n"))
        kind, _, text = read_frame(sock)
        assert (kind, cause in text, read(sock)) == (UNREADABLE, True, b"")


def test_a_caller_may_have_only_so_many_calls_unanswered(host):
    with host.connect(DIRECT) as sock:
        sock.sendall(b"".join(frame(CALL, id, b"Tally.Hold\n") for id in range(1025)))
        assert read_frame(sock) == (BUSY, 1024, b"")


def test_a_caller_that_reads_slowly_and_half_closes_gets_every_answer(host):
    count = 600  # whose answers are more than the instance's heap holds
    with host.connect(DIRECT) as sock:
        calls = [frame(CALL, id, b"Tally.Pad\n\x08\x80\xfa\1") for id in range(count)]
        sock.sendall(b"".join(calls) + frame(CALL, count, b"Tally.Relay\n\x08\2") + b"\1\1")
        sock.shutdown(socket.SHUT_WR)
        for id in range(count):
            assert read_frame(sock) == (RESULT, id, b"\x1a\x80\xfa\1" + bytes(32_000))
        assert read_frame(sock) == (RESULT, count, b"\x08\2")
        assert read(sock) == b""


# ---- Deploys and storage ----


def test_calls_go_on_through_deploys_of_the_callee(node, tmp_path):
    def deploy(version, instance, **keys):
        path = tally(tmp_path, "tally", instance, {"with": {"version": version}}, **keys)
        node.cli("deploy", *bundles([path]))

    node.cli("deploy", *bundles([driver(tmp_path, 7000, "tally")]))
    client = Driver(node.socket(kind=socket.SOCK_STREAM))
    assert client.call("Add", 1)[:2] == (UNAVAILABLE, False)
    deploy("1", "shared")
    assert client.call("Add", 1) == Result(OK, number=1, text="1")
    deploy("2", "per-key", storage="1MiB")
    eventually(lambda: client.call("Peek").text == "k2")

    # No call fails, although none of these may be retried, and the stored count has no gap.
    with Traffic(lambda: (client.call("Step"), client.call("Add"))) as traffic:
        deploy("3", "per-key", storage="1MiB")
        eventually(lambda: traffic.answers[-1][1].text == "k3")
    steps, adds = zip(*traffic.answers, strict=True)
    assert list(steps) == [Result(OK, number=n + 1) for n in range(len(steps))]
    assert {it.text for it in adds} == {"k2", "k3"}
    client.close()


@pytest.mark.parametrize(
    ("called", "timeout_ns"),
    [("", 0), ("other", 0), ("other", 1), ("\t", 0)],
    ids=["calls", "replies", "timeouts", "failures"],
)
def test_no_call_or_result_comes_between_two_reads_of_storage(caller, request, called, timeout_ns):
    client = caller("keyed")
    client.start("Step", timeout_ns, called, key=request.node.name, count=50)
    assert sorted(client.results(50)) == [Result(OK, number=n) for n in range(1, 51)]


def test_an_answer_in_the_backlog_is_withheld_if_its_write_fails(serve, tmp_path):
    callee = tally(tmp_path, "tally", "per-key", storage="1KiB", memory="4MiB")
    host = serve(callee, driver(tmp_path, 7000, "tally"), isolation="process")
    client = Driver(host.connect(7000))
    client.start("Pad", 32_000, "write", count=16)
    results = client.results(16)
    client.close()
    assert results[client.order.index(15)].status == UNAVAILABLE
    host.wait_for_log("What was sent after the write is withheld")


@under("process", "kvm")
def test_the_example_counts_in_each_keys_storage(serve, tmp_path, isolation):
    counter = write_chain(tmp_path, VISITS / "counter.yaml", idle_timeout="50ms")
    front = write_chain(tmp_path, VISITS / "front.yaml")
    host = serve(counter, front, driver(tmp_path, 7000, "tally"), isolation=isolation)

    def visit(path):
        with urllib.request.urlopen(f"http://{host.address}:8085{path}", timeout=TIMEOUT) as page:
            return page.read()

    assert [visit(path) for path in ("/a", "/a", "/b")] == [b"1\n", b"2\n", b"1\n"]
    client = Driver(host.connect(7000))
    client.start("Count", 1, key="/a", count=200)
    assert [it.number for it in client.results(200)] == list(range(3, 203))
    assert client.call("Count", 1001, key="/a") == Result(FAILED, text="add at most 1000")
    client.close()
    eventually(lambda: chain_row(host, "visits-counter")["instances"] == 0)
    assert visit("/a") == b"203\n"


# ---- Languages ----


@pytest.mark.parametrize("language", ["cpp", "rust"])
def test_a_stage_in_another_language_serves_and_calls(serve, tmp_path, monkeypatch, language):
    source = tmp_path / ("relay.cpp" if language == "cpp" else "Cargo.toml")
    if language == "cpp":
        shutil.copy(TYPED / "relay.c", source)
    else:
        need(shutil.which("cargo"), "Rust stages need cargo")
        monkeypatch.setenv("CARGO_TARGET_DIR", str(TARGET_FOLDER))
        package = 'name = "relay"\nedition = "2024"'
        library = f"path = {json.dumps(str(TYPED / 'relay.rs'))}"
        lints = 'warnings = "deny"'
        tables = {"package": package, "lib": library, "lints.rust": lints}
        tables["dependencies"] = fwp_crate.DEPENDENCY
        source.write_text("".join(f"[{name}]\n{keys}\n" for name, keys in tables.items()))
    relay = write_chain(tmp_path, TYPED / "relay.yaml", {"source": str(source)})
    sock = serve(relay, mirror(tmp_path), isolation="process").connect(7000)
    service = compiler.read(STAGES / "mirror.proto")

    def call(name, **arguments):
        procedure = service.find(name)
        body = f"{procedure.name}\n".encode() + service.encode(procedure, arguments)
        sock.sendall(frame(CALL, 1, body))
        kind, _, body = read_frame(sock)
        return service.as_json(procedure.reply, body) if kind == RESULT else body.decode()

    inner = {"number": -1, "words": ["é", ""]}
    everything = {
        **{"i32": -1, "i64": "-2", "u32": 3, "u64": str(2**64 - 1), "s32": -5, "s64": "-6"},
        **{"f32": 7, "f64": "80000000000", "sf32": -9, "sf64": "-10", "real": 0.5, "double": 0.25},
        **{"flag": True, "text": "a€😀", "blob": "AAECAwQ=", "colour": "BELOW", "maybe": 0},
        **{"inner": inner, "inners": [inner, inner], "counts": [1, -1, 300], "reals": [1.0]},
        **{"blobs": ["", "AAEC"], "when": "2030-01-01T00:00:00Z"},
    }
    assert call("Echo", **everything) == everything
    printed = f"-1 -2 3 {2**64 - 1} -5 -6 7 80000000000 -9 -10 1 1 1 3"
    assert call("Print", **everything) == {"text": printed}
    if language == "cpp":
        assert call("Spoil", text="no") == "no"
        return
    assert call("Spoil", text="no") == "Failed true no"
    shown = '1 [All_Inner { number: -1, words: ["é", ""] }]'
    assert call("Spoil", colour="BLUE", inners=[inner]) == shown
    assert call("Spoil", colour="BELOW") == "it ran, but its result is over its limits"
    for refused in ({"colour": 7}, {"text": ""}):
        assert call("Spoil", **refused) == "the procedure ended without an answer"
