"""Backends, and the `proxy` stage."""

import random
import select
import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from support import TIMEOUT, eventually, exchange, read, row, under

DATA = random.Random(1).randbytes(3_000_000)


@pytest.fixture
def backend(edge):
    listeners = []

    def listen(backlog=16):
        listeners.append(sock := edge.socket())
        sock.bind(("127.0.0.1", 0))
        sock.listen(backlog)
        sock.settimeout(TIMEOUT)
        return sock, f"tcp://127.0.0.1:{sock.getsockname()[1]}"

    yield listen
    for sock in listeners:
        sock.close()


def accept(listener):
    sock = listener.accept()[0]
    sock.settimeout(4 * TIMEOUT)
    return sock


def test_both_ways_at_once_with_half_closes(edge, backend):
    listener, url = backend()
    host = edge(
        {"use": "proxy", "group": "own"}, backends={"a": url.replace("127.0.0.1", "localhost")}
    )
    client = host.dial()
    with accept(listener) as server, ThreadPoolExecutor(1) as pool:
        received = pool.submit(exchange, server, DATA[:1_000_000])
        assert exchange(client, DATA) == DATA[:1_000_000]
        assert received.result() == DATA
    eventually(lambda: row(host)["exited"] == 1)
    assert host.status()["packet_path_allocations"] == 0


@under("process")
def test_a_slow_backend_gets_all_that_a_client_sent_before_it_left(edge, backend):
    listener, url = backend()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client = edge("proxy", backends={"a": url}, memory="1M").dial()
    with accept(listener) as server, ThreadPoolExecutor(1) as pool:
        server.shutdown(socket.SHUT_WR)
        sending = pool.submit(exchange, client, DATA * 4)
        time.sleep(0.5)
        assert read(server) == DATA * 4
        assert sending.result() == b""


@under("process")
def test_a_reset_is_passed_on_either_way(edge, backend):
    listener, url = backend()
    host = edge("proxy", backends={"a": url})
    for side in (0, 1):
        ends = [host.dial(), accept(listener)]
        ends[0].sendall(b"a")
        assert ends[1].recv(1) == b"a"
        ends[side].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        ends[side].close()
        with ends[1 - side] as other, pytest.raises(ConnectionResetError):
            other.recv(1)


@under("process")
def test_a_client_that_half_closes_and_then_goes_stops_its_backend(edge, backend):
    listener, url = backend()
    client = edge("proxy", backends={"a": url}).dial()
    with accept(listener) as server:
        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
        client.close()
        with pytest.raises(ConnectionError):
            eventually(lambda: server.sendall(b"news"), timeout=5)


@under("process")
def test_backends_do_not_count_as_clients(edge, chain, backend):
    listener, url = backend()
    keys = {"listen": "tcp/7000", "address": "198.18.0.10", "instance": "shared"}
    tcp = {"use": "tcp", "with": {"max_connections": 3}}
    host = edge(chain(tcp, "proxy", backends={"a": url}, **keys))
    with ExitStack() as servers:
        for _ in range(3):
            host.dial().sendall(b"a")
            assert servers.enter_context(accept(listener)).recv(1) == b"a"


@under("process")
def test_one_address_cannot_take_a_whole_backend_in_a_shared_instance(edge, backend, mode):
    listener, url = backend(32)
    host = edge("proxy", backends={"a": {"url": url, "max_connections": 16}}, instance="shared")
    first, second = (
        {"address": f"127.1.2.{n}"} if mode == "sockets" else {"number": n} for n in (1, 2)
    )
    with ExitStack() as servers:
        held = [(host.dial(**first), servers.enter_context(accept(listener))) for _ in range(14)]
        with pytest.raises(ConnectionResetError):
            host.dial(**first).recv(1)
        assert eventually(lambda: row(host)["drops"]["backend_full"]) == 1
        host.dial(**second).sendall(b"a")
        assert servers.enter_context(accept(listener)).recv(1) == b"a"
        for client, server in held[:2]:
            client.close()
            server.close()

        def gets_in():
            with suppress(ConnectionResetError), host.dial(**first) as client:
                return listener in select.select([listener, client], [], [], TIMEOUT)[0]

        eventually(gets_in)


@under("process")
def test_backends_that_cannot_be_had(edge, backend):
    (gone, refusing), (_, silent), (listener, single) = backend(), backend(0), backend()
    gone.close()
    with edge.socket() as filler:
        filler.connect(("127.0.0.1", int(silent.rpartition(":")[2])))
        backends = {
            "refusing": refusing,
            "silent": {"url": silent, "connect_timeout": "100ms"},
            "single": {"url": single, "max_connections": 1},
        }
        host = edge("stream.c", backends=backends)
        host.dial().sendall(b"dial single")
        with accept(listener) as server:
            assert server.recv(2) == b"hi"
            for name, said in (
                ("refusing", "backend refusing: Connection refused"),
                ("silent", "backend silent: Connection timed out"),
                ("single", "backend single: there are too many connections"),
                (single, "a backend that the chain does not declare"),
            ):
                sock = host.dial()
                sock.sendall(f"dial {name}".encode())
                host.wait_for_log(said)
                eventually(lambda: sock.sendall(b"hooks") or read(sock, 3) == b"1 1")  # noqa: B023


@under("process")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_proxy_protocol(edge, backend, version):
    listener, url = backend()
    client = edge({"use": "proxy", "with": {"proxy_protocol": version}}, backends={"a": url}).dial()
    client.sendall(b"hi")
    (source, port), (target, _) = client.getsockname(), client.getpeername()
    binary = socket.inet_aton(source) + socket.inet_aton(target) + struct.pack("!HH", port, 7000)
    expected = {
        "v1": f"PROXY TCP4 {source} {target} {port} 7000\r\nhi".encode(),
        "v2": bytes.fromhex("0d0a0d0a000d0a515549540a 21 11 000c") + binary + b"hi",
    }[version]
    with accept(listener) as server:
        assert read(server, len(expected)) == expected


@under("process")
@pytest.mark.parametrize("stages", [[], ["tls"]])
def test_the_server_name_chooses(edge, backend, stages):
    found = {name: backend() for name in ("exact", "wild", "rest")}
    settings = {"sni": {"A.example": "exact", "*.example.": "wild"}, "backend": "rest"}
    urls = {name: url for name, (_, url) in found.items()}
    host = edge(*stages, {"use": "proxy", "with": settings}, backends=urls)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for name, chosen in (
        ("a.EXAMPLE", "exact"),
        ("a.example.", "exact"),
        ("b.example", "wild"),
        ("b.example.", "wild"),
        ("c.b.example", "rest"),
        (None, "rest"),
    ):
        if stages:
            client, sent = context.wrap_socket(host.dial(), server_hostname=name), b"hi"
        else:
            outgoing = ssl.MemoryBIO()
            with suppress(ssl.SSLWantReadError):
                context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
            client, sent = host.dial(), outgoing.read()
        client.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        for byte in sent:
            client.sendall(bytes([byte]))
        with client, accept(found[chosen][0]) as server:
            assert read(server, len(sent)) == sent
