"""HTTP/2 in the `http` stage: streams, flow control, timeouts and floods."""

import random
import struct
import time

import h2.settings
import hpack
import pytest
from support import eventually, read, row
from web import Http2, Origin, read_message, request

LARGE = random.Random(1).randbytes(1_000_000)
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, CONTINUATION = 0, 1, 3, 4, 6, 7, 9
END_STREAM, END_HEADERS = 1, 4
NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR, CANCEL, ENHANCE_YOUR_CALM = 0, 1, 2, 8, 11
GET = [(":method", "GET"), (":scheme", "http"), (":path", "/"), (":authority", "a")]


@pytest.fixture
def site(serve, chain, tmp_path):
    """Serves `static` and handler.c behind `http` with these settings."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/large").write_bytes(LARGE)

    def start(group="main", keys=None, **settings):
        stages = [
            {"use": "http", "with": {"h2": True, **settings}},
            {"use": "static", "group": group, "with": {"root": "site"}},
            {"source": "handler.c", "group": group},
        ]
        return serve(chain("tcp", *stages, listen="tcp/7000", **keys or {}), isolation="process")

    return start


@pytest.mark.parametrize("group", ["main", "own"])
def test_handlers_need_no_change(site, group):
    host = site(group)
    client = Http2(host.connect())
    got = client.get("/a%20b?c", ("x-note", "d"))
    assert (got.status, got.body) == (200, b"GET /a b c d 0 0")
    assert got.headers["content-length"] == "16"
    assert got.headers["date"].endswith("GMT")
    assert client.get("/parts").body == b"onetwo"
    assert client.get("/absent").status == 404
    assert client.get("/large", method="HEAD").headers["content-length"] == str(len(LARGE))
    assert client.post("/parts-seen", LARGE[: 48 << 10]).body == b"1 part"
    assert client.post("/", LARGE).body == b"POST /  - %d %d" % (len(LARGE), sum(LARGE))
    assert "keep-alive" not in client.get("/header/a?Keep-Alive").headers
    assert client.get("/header/a%0d%0ab:c?X").status == 500
    assert client.get("/short").reset == INTERNAL_ERROR
    assert client.get("/abort").reset == INTERNAL_ERROR

    early = client.start("/early", method="POST", end=False)
    client.send(early, LARGE[:60_000], end=False)
    client.wait(lambda: client.streams[early].reset is not None)
    assert (client.streams[early].status, client.streams[early].reset) == (403, NO_ERROR)

    with host.connect() as sock:  # HTTP/1.1 works on the same port
        sock.sendall(request())
        assert read_message(sock)[1] == b"GET /  - 0 0"
    client.start("/exit")
    assert b"bye" in read(client.sock)
    client.sock.close()
    eventually(lambda: row(host)["exited"] == 2)


@pytest.mark.parametrize("group", ["main", "own"])
def test_streams_do_not_wait_for_each_other(site, group):
    client = Http2(site(group).connect())
    client.reads = False
    stalled = [client.start("/large") for _ in range(98)]
    client.wait(lambda: all(len(client.streams[it].body) == 65535 for it in stalled))
    unfinished = client.start("/", method="POST", end=False)
    assert client.get("/a").status == 200
    client.send(unfinished, b"")
    assert client.result(unfinished).status == 200
    for stream in stalled[:5]:
        client.frames.increment_flow_control_window(len(LARGE), stream)
    client.flush()
    assert all(client.result(it).body == LARGE for it in stalled[:5])


def slow_client(host):
    """A client whose streams have room, but whose connection takes only what `take` allows."""
    client = Http2(host.connect(), extra_window=1)
    client.reads = False
    client.frames.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: len(LARGE)})
    return client


def take(client, count):
    client.frames.increment_flow_control_window(count)
    client.flush()
    client.wait(lambda: not client.frames.inbound_flow_control_window)


def test_streams_take_turns_on_a_slow_connection(site):
    client = slow_client(site())
    downloads = [client.start("/large") for _ in range(3)]
    small = client.start("/a")
    client.wait(lambda: client.streams[small].headers)
    for _ in range(40):
        take(client, 4000)
    assert client.streams[small].has_ended
    assert all(client.streams[it].body for it in downloads)


def test_a_stream_that_waits_for_its_turn_does_not_time_out(site):
    client = slow_client(site(send_timeout="1500ms"))
    urgent = client.start("/large", ("priority", "u=0"))
    client.wait(lambda: not client.frames.inbound_flow_control_window)
    waiting = client.start("/a")
    for _ in range(40):
        take(client, 100)
        time.sleep(0.05)
    assert (client.streams[waiting].body, client.streams[waiting].reset) == (b"", None)
    assert [client.result(it).reset for it in (urgent, waiting)] == [CANCEL] * 2  # once it stops


def test_streams_leave_nothing_behind(site):
    host = site(keys={"memory": "1MiB"}, access_log=True)
    client = Http2(host.connect())
    for _ in range(100):
        streams = [client.start(flush=False) for _ in range(100)]
        client.flush()
        assert {client.result(it).status for it in streams} == {200}
    eventually(lambda: row(host)["responses_2xx"] == 10_000)


def test_a_stream_that_was_answered_early_lingers_unless_it_is_grpc(site):
    client = Http2(site(max_body="1000").connect())
    long = ("content-length", "1001")
    ended, left = (client.start("/", long, method="POST", end=False) for _ in range(2))
    call = client.start("/", long, ("content-type", "application/grpc"), method="POST", end=False)
    assert [client.result(it).status for it in (ended, left, call)] == [413] * 3
    client.frames.reset_stream(ended)
    assert client.get().status == 200
    assert client.streams[call].reset == NO_ERROR
    client.wait(lambda: client.streams[left].reset is not None)
    assert client.streams[left].reset == NO_ERROR


def test_a_bad_preface_and_a_bad_request_each_get_their_own_error(site):
    host = site()
    with host.connect() as sock:
        sock.sendall(b"PRI * HTTP2\r\n\r\n")
        assert goaway(sock) == PROTOCOL_ERROR
    for text in (b"GET /\r\n\r\n", b"HELLO\r\n\r\n", b"GET a b\r\nHost: a\r\n\r\n"):
        with host.connect() as sock:
            sock.sendall(text)
            assert read(sock).startswith(b"HTTP/1.1 400")


def test_it_is_off_by_default(serve, chain):
    sock = serve(chain("tcp", "http", listen="tcp/7000"), isolation="process").connect()
    sock.sendall(PREFACE)
    assert read(sock).startswith(b"HTTP/1.1 505")


def test_a_bad_request_ends_only_its_stream(site):
    host = site(max_body="1000")
    client = Http2(host.connect())
    refused = [
        (("/../a",), 400),
        (("/%zz",), 400),
        (("/", ("host", "b.example")), 400),
        (("/", ("expect", "a")), 417),
        (("/", ("x-a", "a" * 17_000)), 431),
        (("/", *[("a", "b")] * 101), 431),
    ]
    for arguments, status in refused:
        assert client.get(*arguments).status == status, arguments[0]
    assert client.get("/", *[("cookie", "a=b")] * 200).status == 200
    assert client.post("/", bytes(1001)).status == 413
    assert client.get("/", ("content-length", "1001"), method="POST", end=False).status == 413
    host.wait_for_log("longer than `max_body`, which is 1000 bytes")


def test_timeouts(site):
    brief = dict.fromkeys(("header_timeout", "body_timeout", "send_timeout"), "300ms")
    host = site(**brief, keepalive_timeout="1h")
    client = Http2(host.connect())
    client.reads = False
    unread, unsent = client.start("/large"), client.start(method="POST", end=False)
    assert client.result(unread).reset == CANCEL
    assert client.result(unsent).status == 408
    client.sock.sendall(frame(HEADERS, 0, 5))  # and no CONTINUATION
    assert goaway(client.sock) == NO_ERROR
    assert goaway(Http2(host.connect()).sock) == NO_ERROR  # which makes no request
    assert row(host)["drops"]["timeout"] == 4

    idle = Http2(site(keepalive_timeout="100ms").connect())
    idle.get()
    for _ in range(1000):  # pings do not count as use
        idle.sock.sendall(frame(PING, 0, 0, bytes(8)))
        if not idle.sock.recv(1000):
            break
        time.sleep(0.01)
    else:
        pytest.fail("the connection stayed open")


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload


def goaway(sock):
    """Reads to the end of a connection, and returns the code of its GOAWAY."""
    data, code = read(sock), None
    while data:
        end = 9 + int.from_bytes(data[:3])
        if data[3] == GOAWAY:
            code = int.from_bytes(data[13:17])
        data = data[end:]
    return code


def rapid_resets():
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*it) for it in GET])
    return b"".join(
        frame(HEADERS, END_STREAM | END_HEADERS, n, block) + frame(RST_STREAM, 0, n, bytes(4))
        for n in range(1, 4000, 2)
    )


def provoked_resets():
    """Has the server reset each stream, for a name in its trailers."""
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*it) for it in GET])
    return b"".join(
        frame(HEADERS, END_HEADERS, n, block)
        + frame(HEADERS, END_STREAM | END_HEADERS, n, b"\0\1(\0")
        for n in range(1, 6, 2)
    )


def header_bomb():
    """Each byte after the first field stands for all of that field."""
    block = hpack.Encoder().encode([*GET, ("a", "b" * 4000)]) + b"\xbe" * 10_000
    return frame(HEADERS, END_STREAM | END_HEADERS, 1, block)


FLOODS = {
    "rapid reset": (rapid_resets, INTERNAL_ERROR),
    "provoked resets": (provoked_resets, PROTOCOL_ERROR),
    "continuation": (
        lambda: frame(HEADERS, 0, 1, b"\x82") + frame(CONTINUATION, 0, 1) * 100,
        ENHANCE_YOUR_CALM,
    ),
    "header bomb": (header_bomb, ENHANCE_YOUR_CALM),
    "ping": (lambda: frame(PING, 0, 0, bytes(8)) * 3000, ENHANCE_YOUR_CALM),
    "settings": (lambda: frame(SETTINGS, 0, 0) * 3000, ENHANCE_YOUR_CALM),
    "frames without a meaning": (lambda: frame(0x77, 0, 0) * 20_000, ENHANCE_YOUR_CALM),
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_ends_its_connection_and_harms_no_other(serve, chain, name):
    make, code = FLOODS[name]
    with Origin() as origin:
        stages = [
            {"use": "http", "with": {"h2": True}},
            {"use": "route", "with": {"routes": [{"path": "/", "method": "GET", "backend": "a"}]}},
        ]
        keys = {"listen": "tcp/7000", "backends": {"a": origin.url}, "instance": "shared"}
        host = serve(chain("tcp", *stages, **keys), isolation="process")
        other, sock = Http2(host.connect()), host.connect()
        sock.sendall(PREFACE + frame(SETTINGS, 0, 0) + make())
        assert goaway(sock) == code
        assert other.get(method="PUT").status == 404
        # A stream is opened only if a message ends between its HEADERS and its reset.
        assert sum(iter(origin.has_caller, False)) <= 3
        assert row(host)["crashed"] == 0
