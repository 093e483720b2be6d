"""The `fwp` crate and Rust's standard library, as stages/rust uses them on a real host."""

import http.client
import random
import re
import socket
import time

import pytest
from rust_projects import cargo  # noqa: F401
from support import (
    ROOT,
    STAGES,
    TIMEOUT,
    assert_silent,
    eventually,
    exchange,
    read,
    row,
    there_and_back,
    under,
)
from web import Http2, Origin, is_reset, read_head, read_message
from websocket_frames import BINARY, TEXT, WebSocket, closing, frame

from edgectl.testing import HostError


def probe(**settings):
    return {"source": "rust/Cargo.toml", "with": settings}


def place(comment):
    """`file:line` of the line of commands.rs that ends with this comment."""
    lines = (STAGES / "rust/src/commands.rs").read_text().splitlines()
    number = next(n for n, text in enumerate(lines, 1) if text.endswith(f"// {comment}"))
    return f"src/commands.rs:{number}"


def body_of(length):
    return (bytes(range(251)) * (length // 251 + 1))[:length]


@pytest.fixture
def commands(serve, chain):
    return serve(chain("udp", probe(words=["a", "b"]), isolation="process"))


def test_the_crate_has_all_that_fwp_h_has():
    header = re.sub(r"(?s)/\*.*?\*/", "", (ROOT / "libs/include/fwp.h").read_text())
    crate = "".join(path.read_text() for path in (ROOT / "libs/fwp/src").glob("*.rs"))
    missing = set(re.findall(r"(fwp_\w+)\(", header)) - set(re.findall(r"sys::(fwp_\w+)", crate))
    # std, or the stage's own state, does the work of these.
    assert missing == {
        *("fwp_reply", "fwp_context", "fwp_set_context"),
        *("fwp_now_ns", "fwp_wall_ns", "fwp_log", "fwp_fail"),
    }
    hooks = re.findall(r"\(\*(on_\w+)\)", header.partition("struct fwp_stage {")[2])
    assert set(hooks) == set(re.findall(r"(?:fwp_stage_|pub fn (?=on_idle))(\w+)", crate))
    for name, number in re.findall(r"FWP_(MAX_NAME|MAX_VALUE) ([0-9]+)", header):
        assert re.search(rf"{name}: usize = ([0-9_]+)", crate)[1].replace("_", "") == number
    assert f"MAX_LEN: usize = {int(re.search(r'FWP_MAX_LEN ([0-9]+)', header)[1]):_};" in crate


def test_std_and_ordinary_crates_work_in_each_instance_alone(start):
    host = start(probe())
    first, second = host.client(), host.client()
    # A HashMap that init made, a static Mutex, and a thread-local that init changed.
    assert first.request(b"count a") == b"1 11 121"
    assert first.request(b"count a") == b"2 12 122"
    assert second.request(b"count a") == b"1 11 121"
    assert first.request(b'json {"list": [1, {"a": 2.5}]}') == b'{"last":{"a":2.5}}'
    assert first.request(b"regex to ann@example now") == b"to example:ann now"
    assert int(first.request(b"clock")) == pytest.approx(time.time(), abs=10 * TIMEOUT)
    first.request(b"print 0.5")
    host.wait_for_log("1.41")
    assert [it["message"] for it in host.logs() if it["stage"] == "probe"] == ["one line", "1.41"]

    # From fwp, two versions of getrandom, and rand. The fifth, a hash, has its keys from init.
    numbers = [it for _ in range(4) for it in host.client().request(b"random").split()[:4]]
    assert len(set(numbers)) == 16


def test_a_panic_is_a_crash_with_its_message_and_a_backtrace(start):
    host = start(probe())
    client = host.client()
    assert client.request(b"count a") == b"1 11 121"
    client.send(b"unwrap 1,300")
    backtrace = host.wait_for_log("crashed")["backtrace"]
    said = host.wait_for_log("panicked")["message"]
    assert said.startswith(f"panicked at {place('the panic')}:")
    assert said.endswith(": a small number: ParseIntError { kind: PosOverflow }")
    assert backtrace[0].startswith("core::result::unwrap_failed at <std>/core/src/result.rs:")
    assert backtrace[1].startswith("probe::commands::parse")
    assert backtrace[1].endswith(f" at {place('the panic')}")
    assert f"<probe::commands::Commands>::answer at {place('the call')}" in backtrace
    assert client.request(b"count a") == b"1 11 121"


def test_calls_on_datagrams(commands):
    client = commands.client()
    source = "{}:{}".format(*client.socket.getsockname())
    assert client.request(b"peer") == f"Datagram {source} 7000".encode()
    assert client.request(b"setting words.1") == b'Some("b")'
    assert client.request(b"setting words\0") == client.request(b"setting other") == b"None"
    assert client.request(b"errors") == b"Err(TooBig) Err(NotOpen)"
    client.send(b"refuse")
    eventually(lambda: row(commands)["drops"]["filtered"] == 1)

    assert int(commands.client().request(b"timer 50")) >= 50
    client.send(b"timer 1000")
    client.request(b"cancel")
    assert_silent(client, 1.2)

    assert client.request(b"count a") == b"1 11 121"
    assert client.request(b"exit") == b"()"
    assert client.request(b"count a") == b"1 11 121"


def test_a_handler_s_error_is_logged_and_the_instance_goes_on(commands):
    client = commands.client()
    assert client.request(b"count a") == b"1 11 121"
    client.send(b"dance")
    commands.wait_for_log("on_message failed: no command dance")
    assert client.request(b"count a") == b"2 12 122"


def test_the_log_explains_a_missing_file_and_a_full_heap(commands):
    client = commands.client()
    assert client.request(b"file table.csv") == b"Err(NotFound)"
    assert "include_bytes!" in commands.wait_for_log("cannot open table.csv")["message"]
    assert client.request(b"allocate 7000000") == b"7000000"
    client.send(b"allocate 9000000")
    commands.wait_for_log("raise `memory` in chain.yaml")
    assert any("Commands>::answer" in it for it in commands.wait_for_log("crashed")["backtrace"])


@pytest.mark.parametrize(
    ("role", "cause"),
    [
        ("cook", "init failed: no role cook"),
        ("seeded", "every client would share them"),
        ("seeded the old way", "every client would share them"),
    ],
)
def test_an_error_or_a_random_number_in_init_stops_the_build(serve, chain, role, cause):
    with pytest.raises(HostError, match=cause):
        serve(chain("tcp", "http", probe(role=role), listen="tcp/7000", isolation="process"))


def test_a_backend(serve, chain):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        backends = {"upper": f"tcp://127.0.0.1:{server.getsockname()[1]}"}
        client = serve(chain("udp", probe(), backends=backends, isolation="process")).client()
        client.send(b"backend upper")
        with server.accept()[0] as connection:
            connection.sendall(read(connection, 5).upper())
        assert [client.receive(), client.receive()] == [b"HELLO", b"closed"]


@under("process")
def test_a_reply_waits_for_the_running_handler_even_if_its_sender_exits(start):
    client = start(probe(role="filter"), probe(role="filter"), probe()).client()
    assert client.request(b"count a") == b"1 11 121 #1 #1"
    assert client.request(b"count a") == b"2 12 122 #2 #2"
    assert client.request(b"exit") == b"() #3 #3"
    assert client.request(b"count a") == b"1 11 121 #1 #1"


def test_a_stream_with_facts_kept_messages_and_an_end(serve, chain):
    stages = ["tcp", probe(role="filter", fact="known"), probe(role="lines")]
    host = serve(chain(*stages, listen="tcp/7000", isolation="process"))
    assert exchange(host.connect(), b"a\nb\nc\n") == b'Some("known")[A\n][B\n][C\n]end'


def test_a_middlebox_with_a_subscriber_s_settings(serve, middlebox, wire, edgectl):
    host = serve(middlebox(probe(role="stamp", mark=1), isolation="process"), **wire.between())
    client, server = wire.client(4, 1), wire.server()
    assert there_and_back(client, server, b"ab") == b"a\1"
    edgectl("client", "set", "test", "home", "198.18.0.1", "--with", "probe.mark=2", home=host.home)
    assert there_and_back(wire.client(4, 1), server, b"ab") == b"a\2"
    eventually(lambda: '"bytes_up": 77' in edgectl("flows", "--json", home=host.home))


@pytest.fixture(params=["alone", "behind a filter"])
def web(request, serve, chain):
    """Returns a function that opens an HTTP connection. `http` has Rust of its own in the group."""
    filters = [] if request.param == "alone" else [probe(role="filter")]
    stages = ["tcp", "http", *filters, probe(role="web")]
    host = serve(chain(*stages, listen="tcp/7000", isolation="process"))

    def connect():
        connection = http.client.HTTPConnection("localhost")
        connection.sock = host.connect()
        return connection

    connect.host = host
    return connect


def get(connection, path, method="GET", **more):
    connection.request(method, path, **more)
    response = connection.getresponse()
    return response, response.read()


def test_a_request_and_its_response(web):
    connection = web()
    response, body = get(
        connection, "/a%20%FF?b=1", "PUT", body=bytes(200_000), headers={"Name": "c"}
    )
    assert (response.status, response.headers["Served-By"]) == (201, "Rust")
    assert body.decode() == 'PUT /a \ufffd b=1 Some("c") 200000 Err(ZeroByte)'
    assert get(connection, "/pass")[0].status == 404
    with pytest.raises(ConnectionError):
        get(connection, "/whole?many")
    web.host.wait_for_log("on_request failed: invalid digit")


def test_a_response_of_any_length_arrives_whole(web):
    connection = web()
    around_a_message = range(65_980, 66_004)
    lengths = [0, *around_a_message, 132_000, *random.Random(1).sample(range(3_000_000), 6)]
    for length in lengths:
        assert get(connection, f"/whole?{length}")[1] == body_of(length)
    # This is more than the heap holds, so it arrives only if backpressure reaches the stage.
    assert get(connection, "/parts?20080000")[1] == body_of(20_080_000)
    for path in ("/close", "/exit"):
        connection = web()
        assert get(connection, f"{path}?3000000")[1] == body_of(3_000_000)
        assert connection.sock.recv(1) == b""


@pytest.fixture
def chat(serve, chain):
    """A host whose `origin` is its backend. The filter's sends are answered before they return."""
    stages = [
        "tcp",
        {"use": "http", "with": {"h2": True}},
        probe(role="filter"),
        probe(role="chat"),
    ]
    with Origin() as origin:
        path = chain(*stages, listen="tcp/7000", backends={"app": origin.url})
        host = serve(path, isolation="process")
        host.origin = origin
        yield host


def test_a_request_s_target_id_and_headers(chat):
    client = chat.connect()
    client.sendall(b"GET /a/../%62?c HTTP/1.1\r\nHost: a\r\nB: \xff\r\nb:\r\n\r\n")
    headers = '[("Host", "a"), ("B", "\ufffd"), ("b", "")]'
    assert read_message(client)[1].decode() == f"/a/../%62?c 32 {headers} Err(NotOpen)"


def test_a_websocket(chat):
    client = WebSocket(chat.connect())
    assert client.text() == "Err(Invalid) Err(ZeroByte) Err(TooBig)"
    for opcode, data in [(TEXT, b""), (TEXT, "a€😀".encode() * 30_000), (BINARY, body_of(200_000))]:
        client.send(frame(opcode, data))
        got, parts = client.message()
        assert (got, b"".join(parts)) == (opcode, data)
    client.command("close")
    assert client.end() == closing(4000, b"asked")

    client = WebSocket(chat.connect(), early=frame(TEXT, b"!exit"))
    assert (client.text()[:3], client.text(), client.end()) == ("Err", "bye", closing(1000))

    client = WebSocket(chat.connect())
    client.command("dance")
    assert is_reset(client.sock)
    chat.wait_for_log("on_websocket failed: no command dance")


def test_requests_to_a_backend(chat):
    client = Http2(chat.connect())
    streams = [client.start(f"/fetch/{number}", method="PUT", end=False) for number in range(2)]
    servers = []
    for number, stream in enumerate(streams):
        client.send(stream, body_of(40_000))
        servers.append(chat.origin.accept())
        head, body = read_message(servers[-1])
        assert (head.line, head["A"], body) == (f"PUT /{number} HTTP/1.1", "b", body_of(40_000))
    for server, stream in zip(servers[::-1], streams[::-1], strict=True):
        head = b"HTTP/1.1 201 x\r\nNote: c\r\nD: e\r\nContent-Length: 200000\r\n"
        server.sendall(head + b"Connection: close\r\n\r\n" + body_of(200_000))
        got = client.result(stream)
        assert (got.status, got.headers["d"], got.body) == (201, "e", body_of(200_000))
        assert got.headers["seen"] == f'/{streams.index(stream)} Some("c")'

    def fetched(status, body):
        stream = client.start("/fetch/")
        read_head(server := chat.origin.accept())
        head = f"HTTP/1.1 {status} x\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        server.sendall(head.encode() + body)
        return client.result(stream)

    got = fetched(200, body_of(200_001))
    assert (got.status, got.body) == (502, b"its answer is longer than max_body")
    assert fetched(418, b"").reset is not None
    chat.wait_for_log("on_response failed: a teapot")
    assert client.get("/fetch/hurry").status == 504
    assert client.get("/mistakes").body == b"[Invalid, Invalid, ZeroByte, TooBig]"
