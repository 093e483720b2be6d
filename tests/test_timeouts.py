"""Clients that are too slow are cut off and counted, and connections that are only quiet stay."""

import http.client
import random
import select
import socket
import ssl
import time
from contextlib import ExitStack, suppress

import frames
import pytest
from support import SERVICE, TIMEOUT, eventually, read, row, under

from edgectl._internal.build.chain import load
from edgectl._internal.errors import Mistake

LIMIT = 1.5  # seconds: long enough for a loaded machine to send a request in
SHORT = f"{LIMIT}s"
LARGE = random.Random(1).randbytes(12_000_000)  # more than the sockets' buffers hold
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
HALF_A_HELLO = b"\x16\3\1\2\0\1\0\1\xfc\3\3"
INSTANCES = pytest.mark.parametrize("instance", ["per-flow", "per-client", "shared"])


def stage(name, *timeouts, limit=SHORT, **settings):
    return {"use": name, "with": {f"{it}_timeout": limit for it in timeouts} | settings}


@pytest.fixture
def secured():
    """Does a handshake on a socket, and closes the result after the test."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with ExitStack() as stack:
        yield lambda it: stack.enter_context(context.wrap_socket(it, suppress_ragged_eofs=False))


def response(sock):
    answer = http.client.HTTPResponse(sock)
    answer.begin()
    return answer.status, answer.read()


def rest(sock):
    """What comes until the connection is closed or reset."""
    data = b""
    with suppress(ConnectionResetError, BrokenPipeError):
        while part := sock.recv(1 << 20):
            data += part
    return data


def dribble_until_cut(sock, byte):
    deadline = time.monotonic() + LIMIT + TIMEOUT
    with suppress(ConnectionError):
        while not select.select([sock], [], [], 0.1)[0]:
            assert time.monotonic() < deadline, "dribbling keeps the connection"
            sock.sendall(byte)
    return rest(sock)


def timeouts(host):
    return row(host)["drops"]["timeout"]


def assert_let_go(host, count, instance="per-flow"):
    """The clients' sockets are still open, so nothing but the timeouts ends their instances."""
    eventually(lambda: timeouts(host) >= count)
    if instance == "per-flow":
        eventually(lambda: row(host)["instances"] == 0)
    assert (timeouts(host), row(host)["crashed"]) == (count, 0)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_bytes(b"top")
    return {"use": "static", "with": {"root": "site"}}


@pytest.fixture
def large_site(site, tmp_path):
    (tmp_path / "site/large").write_bytes(LARGE)
    return site


@pytest.fixture
def origin(edge):
    with edge.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        listener.settimeout(TIMEOUT)

        def accept():
            sock = listener.accept()[0]
            sock.settimeout(4 * TIMEOUT)
            return sock

        yield accept, {"a": f"tcp://127.0.0.1:{listener.getsockname()[1]}"}


@under("process")
@INSTANCES
def test_a_handshake_has_a_total_time(edge, secured, instance):
    host = edge(stage("tls", "handshake"), "echo", instance=instance)
    quiet = secured(host.dial())
    start = time.monotonic()
    silent, half, refused, dribbling = (host.dial() for _ in range(4))
    half.sendall(HALF_A_HELLO)
    refused.sendall(GET)  # which gets an alert, and does not close
    dribbling.sendall(HALF_A_HELLO)
    assert [dribble_until_cut(dribbling, b"\0"), rest(silent), rest(half)] == [b""] * 3
    assert time.monotonic() - start >= LIMIT
    assert_let_go(host, 4, instance=None)
    quiet.sendall(b"hi")
    assert quiet.recv(2) == b"hi"
    quiet.close()
    assert_let_go(host, 4, instance)


@under("process")
@INSTANCES
def test_a_head_has_a_total_time_and_a_body_one_for_each_piece(edge, site, instance):
    host = edge(stage("http", "header", "body"), site, instance=instance)
    kept = host.dial()
    kept.sendall(GET)
    assert response(kept) == (200, b"top")
    silent, stalled, dribbling = (host.dial() for _ in range(3))
    stalled.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nabc")
    dribbling.sendall(b"GET / HTTP/1.1\r\nHost: a")
    assert dribble_until_cut(dribbling, b"a").startswith(b"HTTP/1.1 408 Request Timeout\r\n")
    assert rest(stalled).startswith(b"HTTP/1.1 408")
    assert rest(silent) == b""

    kept.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 20\r\n\r\n")
    for _ in range(20):
        time.sleep(LIMIT / 15)
        kept.sendall(b"a")
    assert response(kept)[0] == 405
    assert dribble_until_cut(kept, b"\r\n") == b"", "empty lines may come before a request"
    assert_let_go(host, 4, instance)


@under("process", "kvm")
def test_a_kept_alive_client_is_parked_and_then_closed_cleanly(edge, secured, site):
    tls = stage("tls", "handshake", limit="3s")
    web = stage("http", "header", limit="3s", keepalive_timeout="5s")
    host = edge(tls, {**web, "group": "web"}, {**site, "group": "web"})
    sock = secured(host.dial())
    start = time.monotonic()
    sock.sendall(GET)
    assert response(sock) == (200, b"top")
    assert eventually(lambda: row(host)["parked"] and row(host))["woken"] == 0
    assert sock.recv(1) == b""  # or it would raise for want of close_notify
    assert time.monotonic() - start >= 5
    assert_let_go(host, 1)
    assert row(host)["woken"] <= 2, "once to close, and perhaps once more after lingering"


@under("process")
def test_each_request_renews_the_keep_alive_time(edge, site):
    host = edge(stage("http", "header", "keepalive"), site)
    sock = host.dial()
    for _ in range(20):
        sock.sendall(GET)
        assert response(sock) == (200, b"top")
        time.sleep(LIMIT / 10)
    assert timeouts(host) == 0


@under("process")
def test_a_crowd_in_a_shared_instance_gives_its_places_back(edge, chain, site):
    count = 300  # more than expire in one step
    tcp = {"use": "tcp", "with": {"max_connections": count}}
    keys = {"listen": "tcp/7000", "address": SERVICE[4], "instance": "shared"}
    host = edge(chain(tcp, stage("http", "header"), site, **keys))
    crowd = [host.dial() for _ in range(count)]
    assert {rest(sock) for sock in crowd} == {b""}

    def is_served():
        with suppress(ConnectionError), host.dial() as sock:
            sock.sendall(GET)
            return response(sock) == (200, b"top")

    eventually(is_served)
    assert timeouts(host) == count


@under("process")
@pytest.mark.parametrize("group", ["main", "own"])
def test_a_handler_may_take_its_time(edge, group):
    web = stage("http", "header", "body", "keepalive", "send")
    host = edge(web, {"source": "late.c", "group": group})
    late, streamed, paused = (host.dial() for _ in range(3))
    late.sendall(b"GET /late?4000 HTTP/1.1\r\nHost: a\r\n\r\n")
    streamed.sendall(b"GET /stream?1800 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
    paused.sendall(b"PUT /pause?2000 HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n")
    paused.sendall(bytes(1_000_000))
    assert response(paused) == (200, b"got 1000000")
    assert response(late) == (200, b"got 0")
    assert response(streamed) == (200, b"xxx")


@under("process")
@pytest.mark.parametrize("front", [[], ["tls"]])
def test_a_response_must_be_taken(edge, secured, large_site, front):
    host = edge(*front, stage("http", "send"), large_site)
    stalled, lingering, steady = ((secured if front else lambda it: it)(host.dial()) for _ in "abc")
    # A buffer that grew could hold more than `steady` reads in LIMIT, and its close would be late.
    steady.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    stalled.sendall(GET.replace(b"/", b"/large", 1))
    lingering.sendall(b"GET / HTTP/1.0\r\n\r\n")
    steady.sendall(b"GET /large HTTP/1.0\r\n\r\n")
    received = b""
    while part := read(steady, 1_000_000):
        received += part
        time.sleep(LIMIT / 8)
    assert received.endswith(LARGE)
    steady.close()
    assert_let_go(host, 2)
    with pytest.raises((ConnectionResetError, ssl.SSLEOFError)):
        read(stalled)
    assert read(lingering).endswith(b"top")


@under("process")
def test_closing_an_idle_connection_loses_none_of_its_last_response(edge, secured, site, tmp_path):
    (tmp_path / "site/index.html").write_bytes(LARGE[:200_000])
    host = edge("tls", stage("http", "keepalive", limit="100ms"), site)
    sock = secured(host.dial())
    sock.sendall(GET)
    time.sleep(2)
    assert read(sock).endswith(LARGE[:200_000])


@under("process")
def test_what_tls_sends_for_another_stage_must_be_taken(edge, secured):
    host = edge(stage("tls", "send"), "stream.c")
    stalled, steady = secured(host.dial()), secured(host.dial())
    for sock in (stalled, steady):
        sock.sendall(b"bulk %x" % len(LARGE))
    for _ in range(len(LARGE) // 1_000_000):
        assert len(read(steady, 1_000_000)) == 1_000_000
        time.sleep(LIMIT / 8)
    steady.close()
    assert_let_go(host, 1)


@under("process")
@INSTANCES
def test_proxy_waits_for_a_hello_only_so_long(edge, origin, instance):
    settings = stage("proxy", "handshake", sni={"a.example": "a"})
    host = edge(settings, backends=origin[1], instance=instance)
    silent, dribbling = host.dial(), host.dial()
    dribbling.sendall(HALF_A_HELLO)
    assert [dribble_until_cut(dribbling, b"\0"), rest(silent)] == [b"", b""]
    assert_let_go(host, 2, instance)


@under("process")
@pytest.mark.parametrize("front", [[], [stage("tls", "handshake")]])
def test_proxy_leaves_quiet_connections_alone(edge, secured, origin, front):
    accept, backends = origin
    host = edge(*front, stage("proxy", "handshake", "send", "linger"), backends=backends)
    dial = (lambda: secured(host.dial())) if front else host.dial
    client, server = dial(), accept()
    asking, answering = dial(), accept()
    with server, answering:
        socket.socket.shutdown(asking, socket.SHUT_WR)  # below TLS, which can then still read
        time.sleep(2 * LIMIT)
        server.sendall(b"220 ready")
        assert read(client, 9) == b"220 ready"
        answering.sendall(b"late")
        assert read(asking, 4) == b"late"
    assert timeouts(host) == 0


@under("process")
def test_proxy_frees_the_backend_of_a_client_that_does_not_read_or_close(edge, origin):
    accept, backends = origin
    host = edge(stage("proxy", "send", "linger"), backends=backends)
    stalled, lingering, uploading = ((host.dial(), accept()) for _ in range(3))
    with stalled[1], lingering[1], uploading[1]:
        for _, server in (lingering, uploading):
            server.shutdown(socket.SHUT_WR)
        for _ in range(20):
            uploading[0].sendall(b"a")
            assert uploading[1].recv(1) == b"a"
            time.sleep(LIMIT / 10)
        uploading[0].close()
        assert rest(lingering[1]) == b""
        with pytest.raises(ConnectionError):
            stalled[1].sendall(LARGE * 4)
        assert_let_go(host, 2)


def test_a_half_open_connection_ends(chain, replay):
    path = chain("tcp", "echo", listen="tcp/7000", address=SERVICE[4])
    syns = [frames.tcp("198.18.0.1", SERVICE[4], (port, 7000), frames.SYN) for port in (1, 2)]
    # The repeated SYN must not extend the time. The last one keeps the replay's clock going.
    sent = replay(
        [*map(frames.frame, (syns[0], syns[0], syns[1]))], path, times=[0, 8, 12], client=None
    )
    flags = [
        (it[47], at) for it, at in zip(sent, replay.times, strict=True) if it[36:38] == b"\0\1"
    ]
    assert flags[-1][0] & frames.RST
    assert 10 <= flags[-1][1] - flags[0][1] < 10.5
    assert replay.report["chains"][0]["drops"]["timeout"] >= 1


def test_the_defaults_and_mistakes(chain):
    def seconds(*stages, **keys):
        loaded = load(chain("tcp", *stages, listen="tcp/7000", **keys))
        return {
            f"{it.name} {name.removesuffix('_timeout')}": int(value) / 1e9
            for it in loaded.stages
            for name, value in it.settings.items()
            if name.endswith("_timeout")
        }

    assert seconds("tls", "http") == {
        **{"tcp handshake": 10, "tls handshake": 10, "tls send": 0},
        **{"http header": 60, "http body": 60, "http keepalive": 75, "http send": 60},
    }
    assert seconds("tls", "echo")["tls send"] == 60
    assert seconds("http", idle_timeout="1h")["http keepalive"] == 0
    assert seconds(stage("http", "header", limit="None"))["http header"] == 0
    for stages, said in (
        ([stage("http", "header", limit="5")], "has no unit"),
        ([stage("http", "header", limit="0s")], "For no limit, write `none`"),
        ([stage("tls", "send"), "http"], "`http` has this chain's `send_timeout`"),
    ):
        with pytest.raises(Mistake, match=said):
            seconds(*stages)
