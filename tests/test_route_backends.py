"""`route`'s connections to backends: where a response ends, failures, reuse and retries."""

import socket
import time

import pytest
from routing import SWITCHING, Proxied
from support import TIMEOUT, eventually, row
from web import (
    OK,
    Http2,
    is_reset,
    read_chunk,
    read_head,
    read_message,
    request,
)


def test_each_way_that_a_response_can_end(front, origin):
    host = front()
    chunked = b"HTTP/1.1 200 a\r\nTransfer-Encoding: chunked\r\n\r\n"
    cases = [
        ("GET", b"HTTP/1.1 100 a\r\n\r\nHTTP/1.1 103 a\r\nLink: a\r\n\r\n" + OK, 200, b"ok", True),
        ("GET", b"HTTP/1.1 200\nContent-Length: 2\n\nok", 200, b"ok", True),
        ("GET", b"HTTP/1.1 204 a\r\n\r\n", 204, b"", True),
        ("GET", b"HTTP/1.1 304 a\r\nContent-Length: 5\r\n\r\n", 304, b"", True),
        ("HEAD", b"HTTP/1.1 200 a\r\nContent-Length: 5\r\n\r\n", 200, b"", True),
        ("GET", chunked + b"2\r\nok\r\n0\r\nA: b\r\n\r\n", 200, b"ok", True),
        ("GET", OK.replace(b"1.1", b"1.0"), 200, b"ok", False),
        ("GET", OK.replace(b"OK", b"OK\r\nConnection: close"), 200, b"ok", False),
        ("GET", b"HTTP/1.1 200 OK\r\n\r\nuntil the end", 200, b"until the end", False),
    ]  # fmt: skip
    for step in (1000, 1):
        for method, response, status, body, is_kept in cases:
            client = Http2(host.connect())
            stream = client.start(method=method)
            server = origin.accept()
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            read_head(server)
            for at in range(0, len(response), step):
                server.sendall(response[at : at + step])
                time.sleep(0.0002)
            if b"until" in response:
                server.close()
            got = client.result(stream)
            assert (got.status, got.body, got.has_ended) == (status, body, True), response
            client.start("/next")
            assert read_head(server if is_kept else origin.accept()).target == "/next"


MALFORMED = [
    b"",
    b"SSH-2.0-OpenSSH\r\n",
    b"HTTP/1.1 200 OK\r\nContent-",
    b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok",
    b"HTTP/1.1 200 OK\r\nContent-Length: +2\r\n\r\nok",
    b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nA : b\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nA: b\r\n c\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nA: b\rc\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nA: " + b"b" * 33_000 + b"\r\n\r\n",
    b"HTTP/1.1 099 a\r\n\r\n",
    b"HTTP/1.1 600 a\r\n\r\n",
    b"HTTP/1.1 100 a\r\n\r\n" * 17 + OK,
    SWITCHING,  # which was not asked for
]


def test_a_backend_that_fails_gives_a_502(front, origin):
    host = front()
    client = host.connect()
    for response in MALFORMED:
        client.sendall(request())
        with origin.accept() as server:
            sent = read_head(server)
            server.sendall(response)
        head, body = read_message(client)
        assert (head.status, body) == (502, b"502 Bad Gateway\n"), response
        assert head["X-Request-Id"] == sent["X-Request-Id"]
    origin.listener.close()
    client.sendall(request())
    head, _ = read_message(client)
    assert head.status == 502
    line = f"backend app failed request {head['X-Request-Id']}: it cannot be reached"
    host.wait_for_log(line)
    assert row(host)["crashed"] == 0


@pytest.mark.parametrize(
    "start", [b"Content-Length: 5\r\n\r\nok", b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"]
)
def test_a_response_that_is_cut_short_does_not_look_whole(front, origin, start):
    host = front()
    path = Proxied(host, origin)
    path.send(request())
    path.server.sendall(b"HTTP/1.1 200 OK\r\n" + start)
    assert read_head(path.client).status == 200
    path.server.close()
    assert is_reset(path.client)

    client = Http2(host.connect())
    stream, other = client.start(), client.start("/other")
    first, second = origin.accept(), origin.accept()
    read_head(first), read_head(second)
    first.sendall(b"HTTP/1.1 200 OK\r\n" + start)
    client.wait(lambda: client.streams[stream].body)
    first.close()
    assert client.result(stream).reset == 2
    second.sendall(OK)
    assert client.result(other).body == b"ok"


def test_a_reset_during_an_upload_does_not_end_a_response_that_has_no_length(front, origin):
    client = Http2(front().connect())
    for _ in range(10):
        stream = client.start(method="POST", end=False)
        client.send(stream, b"unread", end=False)
        with origin.accept() as server:
            read_head(server)
            server.recv(1, socket.MSG_PEEK)
            server.sendall(b"HTTP/1.1 200 OK\r\n\r\nhalf")
            client.send(stream, bytes(50_000), end=False)
        assert not client.result(stream).has_ended


def test_a_silent_backend_gives_a_504(front, origin):
    host = front({"path": "/patient", "timeout": "none"}, {}, timeout="300ms")
    patient, events, stalled = (Proxied(host, origin) for _ in range(3))
    patient.send(request("/patient"))
    events.send(request("/events"))
    events.server.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    stalled.send(request())
    stalled.server.sendall(OK[:-1])
    path = Proxied(host, origin)
    path.send(request())
    assert read_message(path.client)[0].status == 504
    assert is_reset(path.server)
    assert is_reset(stalled.client)
    patient.server.sendall(OK)
    assert read_message(patient.client)[1] == b"ok"
    events.server.sendall(b"data: a\n\n")
    assert read_head(events.client).status == 200
    assert read_chunk(events.client) == b"data: a\n\n"


def test_an_instance_reuses_only_its_own_connections(front, origin):
    host = front(keepalive_timeout="1h")
    first, second = Proxied(host, origin), Proxied(host, origin)
    for path in (first, second, first, second):
        path.passes(request())
    assert len(origin.accepted) == 2
    assert not origin.has_caller()
    first.client.close()
    eventually(lambda: row(host)["exited"] == 1)
    is_reset(first.server)  # it ends with its instance

    path = Proxied(front(keepalive_timeout="50ms"), origin)
    path.passes(request())
    assert not is_reset(path.server)


def test_bytes_after_a_response_answer_no_other_request(front, origin):
    path = Proxied(front(), origin)
    path.send(request())
    path.server.sendall(OK + OK.replace(b"ok", b"no"))
    assert read_message(path.client)[1] == b"ok"
    path.server = None
    path.passes(request())


def test_only_a_request_that_is_safe_to_repeat_is_sent_again(front, origin):
    path = Proxied(front(), origin)
    path.passes(request())
    path.send(request("/again"))
    path.server.close()
    path.server = origin.accept()
    assert read_head(path.server).target == "/again"
    path.server.sendall(OK)
    assert read_message(path.client)[1] == b"ok"

    path.send(request("/", "Content-Length: 1", method="POST") + b"a")
    path.server.close()
    assert read_message(path.client)[0].status == 502
    assert not origin.has_caller()


def test_a_client_that_leaves_frees_the_backend(front, origin):
    host = front(keys={"instance": "shared"})
    path = Proxied(host, origin)
    path.send(request("/events"))
    path.client.close()
    path.server.settimeout(2 + TIMEOUT)
    assert is_reset(path.server)

    client = Http2(host.connect())
    stream = client.start("/", method="POST", end=False)
    server = origin.accept()
    client.frames.reset_stream(stream)
    client.flush()
    assert is_reset(server)

    path = Proxied(host, origin)
    path.send(request())
    path.client.shutdown(socket.SHUT_WR)  # this client is still there
    path.server.sendall(OK)
    assert read_message(path.client)[1] == b"ok"


def test_a_burst_that_fills_the_outbox_gets_its_connections(front, origin):
    """The requests come in one read, and the first few fill the guest's ring to the host."""
    client = Http2(front().connect())
    padding = ("x-a", "a" * 3000)  # which HPACK sends once
    counts = [5] * 17 + [1] * 4 + [0] * 79
    streams = [client.start("/", *[padding] * count, flush=False) for count in counts]
    client.flush()
    for _ in streams:
        server = origin.accept()
        with server.makefile("rb") as lines:
            assert list(iter(lines.readline, b"\r\n"))
        server.sendall(OK)
    assert [client.result(it).status for it in streams] == [200] * 100
