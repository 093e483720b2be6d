"""Fuzzes `http`, `route` and a handler on the real runtime. fuzz/runtime/ has the harness.

FUZZ_RUNS and FUZZ_SEED apply, as in test_fuzz.py.
"""

import struct

import fuzz_harness
import hpack
import pytest
from fuzz_harness import (
    BACKEND,
    CHILD,
    LEAVE_OUTBOX,
    MORE,
    REPEAT,
    REPLY,
    REQUEST,
    STREAM,
    Group,
    both,
    opening,
    record,
)
from test_fuzz import RUNS, head
from test_http2 import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PING,
    PREFACE,
    RST_STREAM,
    SETTINGS,
    frame,
)
from web import OK

PRIORITY, WINDOW_UPDATE, PADDED = 2, 8, 8
MINUTE = str(60 * 10**9)
ROUTES = [  # fuzz/runtime/requests.c knows what these may send to each backend
    {"path": "/api", "backend": "api"},
    {"path": "/h2", "backend": "h2", "protocol": "h2"},
    {"hosts": "*.b c", "methods": "POST", "backend": "posts"},
    {"path": "/old", "redirect": "/", "status": "308"},
    {
        **{"path": "/a/b", "backend": "rest", "strips_prefix": "true"},
        **{"request.remove": "x-a cookie", "request.0.name": "X-A", "request.0.value": "b"},
        **{"response.remove": "x-b", "response.0.name": "X-B", "response.0.value": "c"},
    },
    {"path": "/k", "backend": "rooms", "key.segment": 2},
    {"path": "/x", "backend": "headed", "key.header": "x-key"},
    {"path": "/c", "backend": "crumbs", "key.cookie": "k", "protocol": "h2"},
    {"path": "/me", "backend": "app", "key": "session"},
    {"path": "/in", "backend": "login", "login_for": "app"},
]
SERVERS = ("api", "h2", "posts", "rest", "fetched", "login")
ORIGINS = {f"edgectl:origin.{it}": "http://o" for it in SERVERS}
ORIGINS |= {f"edgectl:origin.{it}": "chain://o" for it in ("rooms", "headed", "crumbs", "app")}
SETTINGS_BY_STAGE = {
    "http": {
        **{"max_body": "999999", "access_log": "true", "streams": "all"},
        **{f"{it}_timeout": MINUTE for it in ("header", "body", "keepalive", "send")},
    },
    "route": {
        **{"count": len(ROUTES), "keepalive_timeout": 4 * 10**9, **ORIGINS},
        **{
            f"{number}.{key}": value
            for number, route in enumerate(ROUTES)
            for key, value in {**route, "timeout": MINUTE}.items()
        },
    },
    "web_handler": ORIGINS,
}


def group(*stages, last=False):
    kinds = both(STREAM if stages[0] == "http" else REQUEST, *[REQUEST] * len(stages))
    return Group(kinds, list(stages), last, settings=SETTINGS_BY_STAGE)


FRONT = group("http", "route", "web_handler", last=True)

# ---- What clients and backends say ----

UPGRADE = (
    *("Connection: upgrade", "Upgrade: websocket"),
    *("Sec-WebSocket-Version: 13", f"Sec-WebSocket-Key: {'A' * 22}=="),
)
SWITCHING = b"HTTP/1.1 101 a\r\nUpgrade: websocket\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
RESPONSES = [
    OK,
    CHUNKED + b"2;a=b\r\nhi\r\nA \r\n0123456789\r\n0\r\nA: b\r\n\r\n",
    b"HTTP/1.1 100 a\r\n\r\nHTTP/1.1 103 a\nA: b\n\nHTTP/1.1 204 a\r\nX-B: a\r\n\r\n",
    b"HTTP/1.0 200 OK\r\nConnection: a, close\r\nA: b\r\nDate: c\r\n\r\nto the end",
    SWITCHING + b"data",
    OK + OK,
]
HELLO = PREFACE + frame(SETTINGS, 0, 0) + frame(SETTINGS, 1, 0)


def fields(stream, flags, *pairs):
    """Without Huffman's code or a table, so that the fuzzer can change the text."""
    pairs = [hpack.NeverIndexedHeaderTuple(*it) for it in pairs]
    return frame(HEADERS, flags, stream, hpack.Encoder().encode(pairs, huffman=False))


def h2_request(stream, path, *pairs, method="GET", end=END_STREAM):
    own = [(":method", method), (":scheme", "http"), (":path", path), (":authority", "a")]
    return fields(stream, END_HEADERS | end, *own, *pairs)


def h2_post(stream, path, *pairs):
    return h2_request(stream, path, *pairs, method="POST", end=0)


def h2_response(stream, *pairs):
    return (
        fields(stream, END_HEADERS, (":status", "200"), *pairs)
        + frame(DATA, 0, stream, b"hi")
        + fields(stream, END_HEADERS | END_STREAM, ("grpc-status", "0"))
    )


def window(size):
    return frame(SETTINGS, 0, 0, struct.pack("!HI", 4, size))


H2_RESPONSES = [
    frame(SETTINGS, 0, 0) + it
    for it in (
        h2_response(1, ("content-length", "2")) + frame(PING, 0, 0, bytes(8)),
        fields(1, END_HEADERS, (":status", "103"), ("a", "b")) + h2_response(1),
        fields(1, END_HEADERS | END_STREAM, (":status", "404")) + frame(GOAWAY, 0, 0, bytes(8)),
        frame(RST_STREAM, 0, 1, bytes(4)),
    )
]


def masked(first_byte, payload):
    length = [0x80 | len(payload)] if len(payload) < 126 else [0xFE, 0, len(payload)]
    return bytes([first_byte, *length]) + b"\1\1\1\1" + bytes(it ^ 1 for it in payload)


FRAMES = [
    masked(0x81, "aé€😀".encode()) + masked(0x89, b"ping") + masked(0x88, b"\x03\xe8done"),
    masked(1, b"\xc3") + masked(0x8A, b"") + masked(0x80, b"\xa9") + masked(0x82, b"bye"),
    masked(0x82, bytes(130)) + b"\x82\xff" + (2).to_bytes(8) + b"maskhi",
]

# ---- Scripts for peers.c ----

SEND, SEND_OFTEN, TRICKLE, END, CLOSE, STALL, SLEEP, USE_HEAP = range(8)
CLIENT, OTHER_CLIENT, SERVER, OLDER_SERVER = range(4)


def step(action, who=CLIENT, data=b"", number=0):
    return bytes([action | who << 4, len(data), number]) + data


def client(data, filler=0):
    return step(SEND, CLIENT, data, filler)


def server(data, filler=0):
    return step(SEND, SERVER, data, filler)


def long_data(send, stream):
    """A DATA frame of 16 KiB."""
    return send((16384).to_bytes(3) + frame(DATA, 0, stream)[3:], 64)


def http1_scripts():
    get, fetch = client(head("GET /api")), client(head("GET /fetch"))
    chunked = head("POST /api", "Transfer-Encoding: chunked", "Expect: 100-continue")
    claims = ("X_Forwarded.For: forged", "Connection: a", "A: b", "X-A: c", "Content_Length: 1")
    targets = ("//%61pi%2Fa?b", "/api/%2e.;/", "/api\\..", "/a//b/c", "/old//a?b", "http://c/api")
    for target in targets:
        yield client(head(f"GET {target}", *claims)) + server(OK)
    for response in RESPONSES:
        yield client(head("GET /api") * 2) + step(TRICKLE, SERVER, response) + step(END, SERVER)
        yield fetch + server(response) + fetch + step(END, SERVER)
    yield client(b"POST / HTTP/1.0\r\nHost: a.b.:1\r\nContent-Length: 1\r\n\r\na") + server(OK)
    yield get + server(OK) + get + step(CLOSE, SERVER) + server(OK) + step(SLEEP, number=50)
    yield get + step(SEND, OTHER_CLIENT, head("GET /api")) + server(OK) + step(SLEEP, number=255)
    yield get + step(END) + step(SLEEP, number=40)
    yield client(chunked) + step(TRICKLE, CLIENT, b"2\r\nhi\r\n0\r\n\r\n") + server(OK)
    yield client(chunked) + step(STALL, SERVER) + client(b"ff00\r\n", 255) * 3 + server(OK)
    yield get + step(STALL) + server(CHUNKED + b"fffff\r\n") + server(b"", 255) * 4 + step(STALL)
    for path in ("/", "/early", "/api"):
        yield client(head(f"PUT {path}", "Content-Length: 130560")) + client(b"", 255) * 2
    yield (
        fetch + server(OK) + client(head("GET /exit")) + step(END, SERVER) + step(SLEEP, number=255)
    )
    yield step(STALL) + step(SEND_OFTEN, CLIENT, head("GET /old"), 255) * 6 + step(STALL)


COOKIES = ("Cookie: k=a;edgectl-session-app=abcd; b", "Edgectl_Session: forged!")
PLANTING = b"HTTP/1.1 204 a\r\nSet-Cookie: =Edgectl-Session-app=a\r\nEdgectl-Session: abc\r\n\r\n"


def keyed_scripts():
    def asks(target, *headers, answer=OK):
        return client(head(f"GET {target}", *headers)) + server(answer)

    yield (
        asks("/k/a") + asks("//k//%61/b?c") + asks("/k/aa") + asks("/k/a") + step(SLEEP, number=30)
    )
    yield b"".join(asks(f"/k/{it}") for it in ("", "a%2fb", "%c2%80", "%f0%9f%98%80", "%e0%80"))
    yield client(b"GET /k/", 2) + client(b" HTTP/1.0\r\n\r\n")
    yield asks("/k/a") + client(head("GET /k/a")) + step(CLOSE, SERVER) + server(OK)
    yield b"".join(
        client(f"GET /k/{n} HTTP/1.1\nHost:a\n\n".encode()) + server(OK) for n in range(70)
    )
    yield (
        asks("/x", "X-Key: a")
        + asks("/x", "X-Key: b", "x-key: b")
        + asks("/x", "X-Key: a", "x-key: b")
    )
    yield asks("/c", *COOKIES, "Cookie: k = a", answer=H2_RESPONSES[0]) + asks("/c", "Cookie: k")
    yield asks("/me") + asks("/me") + asks("/me", "Cookie: edgectl-session-app=a") * 2
    yield client(head("POST /me", "Origin: http://b")) + client(head("POST /me", "Origin: null"))
    yield client(head("GET /me", *UPGRADE)) + server(SWITCHING) + client(b"a")
    for target in ("/me", "/in", "/api", "/", "/old"):
        yield asks(target, *COOKIES, answer=PLANTING) * 2
        yield client(head(f"PUT {target}", *COOKIES, "Content-Length: 65280")) + client(b"", 255)


def websocket_scripts():
    for frames in FRAMES:
        yield client(head("GET /", *UPGRADE)) + client(frames) + step(END)
    long = client(b"\x81\xfe\xff\0" + bytes(4), 255)
    yield client(head("GET /", *UPGRADE)) + step(STALL) + long * 3 + step(STALL)
    tunnel = client(head("GET /api", *UPGRADE) + b"early") + server(SWITCHING)
    yield tunnel + client(b"", 255) + server(b"", 255) + step(END) + step(END, SERVER)
    yield tunnel + step(STALL, SERVER) + client(b"", 255) * 3 + step(END, SERVER)


def http2_scripts():
    cookies = [("cookie", "a"), ("cookie", "b"), ("host", "a"), ("x-forwarded-for", "forged")]
    both_streams = client(h2_request(1, "/api", *cookies) + h2_request(3, "/api", method="HEAD"))
    for response in RESPONSES[:4]:
        yield both_streams + step(SEND, OLDER_SERVER, response) + server(response)
    for path in ("/", "/early", "/fetch", "/old", "/abort", "/close", "/exit", "/../", "/api"):
        start = h2_post(1, path, ("expect", "100-continue"), ("content-length", "2"))
        yield client(start) + client(frame(DATA, PADDED | END_STREAM, 1, b"\1hi\0")) + server(OK)
    call = h2_post(1, "/api", ("content-type", "application/grpc")) + frame(DATA, 0, 1, b"a")
    ended = client(fields(1, END_HEADERS | END_STREAM, ("a", "b")))
    for response in H2_RESPONSES:
        yield client(call) + ended + server(response) + client(h2_request(3, "/api"))
        again = client(h2_request(3, "/h2")) + server(h2_response(3))
        yield client(h2_request(1, "/h2")) + server(response) + again
    upload = long_data(client, 1) * 6
    yield client(h2_post(1, "/h2")) + upload + server(window(1 << 20)) + ended
    yield client(h2_post(1, "/api")) + step(STALL, SERVER) + upload * 2 + step(STALL, SERVER)
    yield client(h2_post(1, "/")) + upload + ended + client(window(1 << 20))
    more = frame(WINDOW_UPDATE, 0, 1, (9999).to_bytes(4))
    download = client(window(0) + h2_request(1, "/api")) + server(CHUNKED)
    yield download + server(b"ff00\r\n", 255) + client(more) + step(SLEEP, number=255)
    yield download + server(b"0\r\n\r\n")
    yield download + client(frame(RST_STREAM, 0, 1, bytes(4)) + frame(PRIORITY, 0, 3, bytes(5)))
    yield download + client(frame(WINDOW_UPDATE, 0, 1, b"\x7f\xff\xff\xff") * 2)
    yield download + step(END) + step(SLEEP, number=40)
    yield download + client(frame(GOAWAY, 0, 0, bytes(8))) + step(CLOSE)
    split = frame(HEADERS, END_STREAM, 1, b"\x82\x86") + frame(CONTINUATION, 4, 1, b"\x84\1\1a")
    yield step(TRICKLE, CLIENT, split) + step(SEND_OFTEN, CLIENT, frame(PING, 0, 0, bytes(8)), 99)


def test_no_client_or_backend_breaks_the_front(tmp_path):
    scripts = [*http1_scripts(), *keyed_scripts(), *websocket_scripts()]
    scripts += [client(HELLO) + it for it in http2_scripts()]
    small_heaps = [step(USE_HEAP, number=size) + it for it in scripts for size in (9, 45, 70)]
    fuzz_harness.run(fuzz_harness.build("peers", FRONT, tmp_path), scripts + small_heaps, RUNS // 3)


def test_where_bytes_are_cut_changes_nothing(tmp_path):
    texts = [RESPONSES, RESPONSES, RESPONSES, H2_RESPONSES, RESPONSES, FRAMES]  # by request
    seeds = [
        bytes([request]) + cuts + text
        for request, of_request in enumerate(texts)
        for text in of_request
        for cuts in (bytes(4), b"\x20\1\7\0")
    ]
    fuzz_harness.run(fuzz_harness.build("cuts", FRONT, tmp_path), seeds, RUNS // 3, max_len=256)


# ---- Messages for neighbours.c, as libs/runtime/request.h lays them out ----

IS_WEBSOCKET, IS_TEXT = 2, 4
HAS_TRAILERS, IS_FRAMED = 2, 4


def request_message(target, *strings, flags=0, body=b"", method="GET", **keys):
    text = "\0".join([method, target, target, "0" * 32, "Host", "a", *strings, ""]).encode()
    return record("DATA", struct.pack("<HBB", len(text), 20, flags) + text + body, **keys)


def response_message(status, flags=0, steps=REPLY | MORE, **keys):
    return record("DATA", struct.pack("<qHHI", -1, status, flags, 4) + b"a\0b\0", steps, **keys)


def from_a_later_group():
    def part(data, more=MORE, **keys):
        return record("DATA", data, REPLY | more, **keys)

    streams = record("DATA", HELLO + h2_request(1, "/") + h2_post(3, "/"))
    for conn in (CHILD, CHILD + 1):
        begun = streams + response_message(200, HAS_TRAILERS, conn=conn)
        yield begun + part(b"hi", conn=conn, filler=100) + part(b"c\0d\0", 0, conn=conn)
        yield begun + part(b"hi", MORE | REPEAT | LEAVE_OUTBOX, conn=conn)
        for event in ("END", "CLOSE", "OPEN"):
            yield begun + record(event, steps=REPLY, conn=conn) + record(event, conn=conn)
    yield opening(6, conn=CHILD) + streams
    for flags in (0, IS_FRAMED):
        begun = record("DATA", head("GET /", *UPGRADE)) + response_message(101, flags)
        yield begun + record("DATA", FRAMES[1]) + part(b"\1a") + part(b"\x81b") + part(b"\x88")
        yield begun + part(b"\x82", filler=253) + record("END") + part(b"", 0)


def from_an_earlier_group():
    def answer(data):
        return record("DATA", data, REPLY, conn=BACKEND)

    tunnel_data = record("DATA", bytes([0, 0, 0, IS_TEXT]) + b"hi", MORE)
    for target in ("/api", "/h2", "/a/b/c", "/old", "/"):
        yield request_message(target, "A", "b") + answer(OK) + request_message(target)
        parts = [
            request_message(target, "Content-Length", "26002", body=b"a", steps=steps, filler=size)
            for steps, size in ((MORE, 100), (0, 0))
        ]
        yield b"".join(parts) + answer(H2_RESPONSES[0])
        yield request_message(target, flags=IS_WEBSOCKET) + answer(SWITCHING) + tunnel_data
    for target in ("/me", "/in", "/k/a", "/"):
        yield request_message(target, "Cookie", "a; edgectl-session-app=b", "Cookie") + answer(
            PLANTING
        )
    # Each of these would have the backend see a request that no route allows.
    smuggled = "\r\n\r\nGET /private HTTP/1.1\r\nA: "
    yield request_message("/api", "A", smuggled)
    yield request_message("/api", smuggled, "b")
    yield request_message("/api", method="GET /private HTTP/1.1\r\nA:")
    yield request_message("/api?" + smuggled)
    yield request_message("/api").replace(b"0" * 4, b"\r\n\r\n", 1)
    yield request_message("/api", flags=IS_WEBSOCKET, body=head("GET /private"))


def to_and_from_route():
    headers = b"Set-Cookie\0edgectl-session-app=a\0a\0b\0Edgectl-Session\0\0"
    for status in (200, 101):
        start = struct.pack("<qHHI", -1, status, 0, len(headers)) + headers
        answer = record("DATA", start + b"hi", REPLY | MORE) + record("DATA", start, REPLY)
        yield request_message("/", "Cookie", "edgectl-session-app=b") + answer * 2


NEIGHBOURS = {
    "http": (group("http"), from_a_later_group),
    "route": (group("route", "web_handler", last=True), from_an_earlier_group),
    "route_alone": (group("route"), to_and_from_route),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_no_neighbour_breaks_the_front(name, tmp_path):
    stages, talks = NEIGHBOURS[name]
    seeds = [b"\0" + opening(6) + talk for talk in talks()]
    fuzz_harness.run(fuzz_harness.build("neighbours", stages, tmp_path), seeds, RUNS // 2)
