"""What streams through `route`: bodies, WebSockets and gRPC."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from routing import LARGE, SWITCHING, UPGRADE, Proxied
from support import read
from web import (
    OK,
    Http2,
    is_reset,
    read_chunk,
    read_head,
    read_message,
    request,
)


@pytest.mark.parametrize("group", ["main", "own"])
def test_bodies_stream_both_ways(front, origin, group):
    client = front(group=group).connect()
    client.sendall(request("/", "Transfer-Encoding: chunked", method="POST"))
    server = origin.accept()
    assert read_head(server)["Transfer-Encoding"] == "chunked"
    server.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    assert read_head(client).status == 200
    for word in (b"one", b"two", b""):
        client.sendall(b"%x;a=b\r\n%s\r\n" % (len(word), word))
        assert read_chunk(server) == word
        server.sendall(b"%X ;a\r\n%s\r\n" % (len(word), word))
        assert read_chunk(client) == word

    client = front(group=group).connect()
    client.sendall(request("/", "Content-Length: 6", method="PUT") + b"one")
    server = origin.accept()
    assert (read_head(server)["Content-Length"], read(server, 3)) == ("6", b"one")


@pytest.mark.parametrize("group", ["main", "own"])
def test_a_slow_reader_slows_its_sender_down(front, origin, group):
    """The bodies are several times the instance's memory."""
    path = Proxied(front(group=group, keys={"memory": "2MiB"}), origin)
    length = f"Content-Length: {3 * len(LARGE)}"
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(path.client.sendall, request("/", length, method="PUT") + 3 * LARGE)
        server = origin.accept()
        time.sleep(0.3)
        assert read_message(server)[1] == 3 * LARGE
        sending.result()
        sending = pool.submit(
            server.sendall, f"HTTP/1.1 200 OK\r\n{length}\r\n\r\n".encode() + 3 * LARGE
        )
        time.sleep(0.3)
        assert read_message(path.client)[1] == 3 * LARGE
        sending.result()


def test_an_early_answer_arrives_although_the_backend_then_resets(front, origin):
    """A server that closes with a part of the upload unread sends a reset."""
    host = front()
    upload = request("/", f"Content-Length: {len(LARGE)}", method="POST") + LARGE
    for _ in range(10):
        with host.connect() as client, ThreadPoolExecutor(1) as pool:
            pool.submit(client.sendall, upload)
            with origin.accept() as server:
                read_head(server)
                server.sendall(b"HTTP/1.1 413 a\r\nContent-Length: 2\r\n\r\nno")
            head, body = read_message(client)
            assert (head.status, body) == (413, b"no")


def test_an_early_answer_ends_an_upload(front, origin):
    client = front().connect()
    client.sendall(request("/", "Content-Length: 1000", method="POST") + b"a")
    server = origin.accept()
    read_head(server)
    server.sendall(b"HTTP/1.1 413 a\r\nContent-Length: 0\r\n\r\n")
    head = read_head(client)
    assert (head.status, head["Connection"]) == (413, "close")
    assert is_reset(server)


@pytest.mark.parametrize("group", ["main", "own"])
def test_a_websocket_passes_through(front, origin, group):
    host = front(before=["through.c"], group=group)
    path = Proxied(host, origin)
    head, _ = path.send(request("/", *UPGRADE, "Sec-WebSocket-Key: a") + b"early")
    assert (head["Connection"], head["Upgrade"]) == ("Upgrade", "websocket")
    path.server.sendall(SWITCHING + b"first")
    head = read_head(path.client)
    assert (head.status, head["Upgrade"], head["X-A"]) == (101, "websocket", "b")
    assert (read(path.client, 5), read(path.server, 5)) == (b"first", b"early")
    with ThreadPoolExecutor(3) as pool:
        for sock in (path.client, path.server):
            pool.submit(sock.sendall, LARGE)
        received = pool.submit(read, path.server, len(LARGE))
        assert read(path.client, len(LARGE)) == received.result() == LARGE
    path.client.shutdown(socket.SHUT_WR)
    assert read(path.server) == b""
    path.server.sendall(b"last")
    path.server.close()
    assert read(path.client) == b"last"


def test_a_refused_upgrade_opens_no_tunnel(front, origin):
    path = Proxied(front({"path": "/socket"}), origin)
    path.send(request("/socket", *UPGRADE) + request("/private"))
    path.server.sendall(OK)
    assert [read_message(path.client)[0].status for _ in range(2)] == [200, 404]


def test_only_a_websocket_opens_a_tunnel(front, origin):
    host = front()
    h2c = SWITCHING.replace(b"WebSocket", b"h2c")
    for headers, answer in (
        (["Connection: Upgrade", "Upgrade: h2c"], h2c),
        (["Connection: Upgrade", "Upgrade: h2c"], SWITCHING),
        (["Connection: Upgrade", "Upgrade: h2c, websocket"], h2c),
    ):
        path = Proxied(host, origin)
        head, _ = path.send(request("/", *headers))
        assert head.all("Upgrade") == ["websocket"] * ("websocket" in headers[1])
        path.server.sendall(answer)
        assert read_head(path.client).status == 502


def test_a_body_that_a_backend_refuses_is_no_part_of_the_next_request(front, origin):
    host = front({"protocol": "h2"}, keepalive_timeout="1h")
    client = host.connect()
    body = bytes(70_000)  # a little more than the stream's window
    client.sendall(request("/", f"Content-Length: {len(body)}", method="POST") + body)
    server = Http2(origin.accept(), is_client=False)
    server.reads = False
    server.wait(lambda: 1 in server.streams and len(server.streams[1].body) == 65_535)
    time.sleep(0.2)  # for `route` to have the rest
    server.frames.send_headers(1, [(":status", "413")], end_stream=True)
    server.frames.reset_stream(1)
    server.flush()
    assert read_message(client)[0].status == 413
    with suppress(ConnectionResetError):
        read(server.sock)  # which ends, since the connection is not kept


def test_http2_passes_to_a_grpc_backend_with_its_trailers(front, origin):
    client = Http2(front().connect())
    server = None
    for number in (1, 3):  # both on one connection to the backend
        call = client.start(
            "/a.B/C", ("content-type", "application/grpc"), method="POST", end=False
        )
        server = server or Http2(origin.accept(), is_client=False)
        server.wait(lambda n=number, streams=server.streams: n in streams)
        got = server.streams[number]
        assert (got.headers[":path"], got.headers["te"]) == ("/a.B/C", "trailers")
        server.frames.send_headers(number, [(":status", "200")])
        client.send(call, b"ping", end=False)
        server.wait(lambda got=got: got.body == b"ping")
        server.send(number, b"pong", end=False)
        client.wait(lambda call=call: client.streams[call].body == b"pong")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.send, call, LARGE)
            assert server.result(number).body == b"ping" + LARGE
        server.frames.send_headers(number, [("grpc-status", "0")], end_stream=True)
        server.flush()
        assert client.result(call).trailers == {"grpc-status": "0"}


def test_the_next_request_does_not_complete_an_upload_that_a_handler_refused(front, origin):
    client = front(before=["inspector.c"]).connect()
    client.sendall(request("/", "Transfer-Encoding: chunked", method="POST") + b"1\r\na\r\n")
    server = origin.accept()
    read_head(server)
    assert read_chunk(server) == b"a"
    client.sendall(b"1\r\n!\r\n0\r\n\r\n")
    assert read_message(client)[0].status == 403
    client.sendall(request("/next"))
    with pytest.raises(ConnectionResetError):
        server.recv(100)
    server = origin.accept()
    assert read_head(server).target == "/next"
    server.sendall(OK)
    assert read_message(client)[1] == b"ok"
