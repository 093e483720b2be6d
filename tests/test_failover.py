"""Backends with several addresses, and the keys of a backend in chain.yaml."""

import json
import random
import socket
import struct
from contextlib import ExitStack

import pytest
from backends import Server, dial
from support import eventually, exchange, read, row, under

from edgectl._internal.build import chain as chain_file
from edgectl._internal.build.programs import hosts
from edgectl._internal.errors import Mistake

DATA = random.Random(1).randbytes(1_000_000)
in_socket_mode = pytest.mark.parametrize("mode", ["sockets"])


@pytest.fixture
def server(edge):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Server(edge.socket))


def saying(word):
    return lambda sock: sock.sendall(word if read(sock, 2) == b"hi" else b"?")


def logged(host, text):
    return sum(text in record["text"] for record in host.logs())


@under("process")
def test_no_byte_is_lost_or_repeated_and_later_clients_avoid_what_failed(edge, server):
    refusing, silent = server(), server().go_silent()
    working = server().serve(lambda sock: sock.sendall(read(sock)))
    urls = [refusing.url, silent.url, working.url]
    backend = {"url": urls, "connect_timeout": "300ms", "retry_after": "1h"}
    host = edge("proxy", backends={"api": backend})
    for _ in range(4):
        assert exchange(host.dial(), DATA) == DATA
    host.wait_for_log(f"backend api: 127.0.0.1:{refusing.port} is down: Connection refused")
    host.wait_for_log(f"backend api: 127.0.0.1:{silent.port} is down: Connection timed out")
    assert (row(host)["connect_failures"], row(host)["drops"]["backend_failed"]) == (2, 0)
    assert host.status()["packet_path_allocations"] == 0


@under("process")
@in_socket_mode
def test_the_order_of_addresses_as_they_fail_and_recover(edge, server):
    first, second, late, spread = server(), server().serve(saying(b"b")), server(), server()
    spread.serve(saying(b"c"))
    backends = {
        "retried": {"url": [first.url, second.url], "retry_after": "50ms"},
        "all-down": {"url": [server().url, late.url], "retry_after": "1h"},
        "spread": {"url": [second.url, server().url, spread.url], "balance": "round-robin"},
        "last-silent": {"url": [server().url, server().go_silent().url], "connect_timeout": "0.2s"},
    }
    host = edge("dialer.c", backends=backends)

    eventually(lambda: dial(host, "dial retried")[0] == "b" and row(host)["connect_failures"] > 1)
    first.serve(saying(b"a"))
    eventually(lambda: dial(host, "dial retried")[0] == "a")
    host.wait_for_log(f"backend retried: 127.0.0.1:{first.port} is up again")
    assert logged(host, "is down") == 1
    assert [dial(host, "dial retried")[0] for _ in range(3)] == ["a"] * 3

    assert dial(host, "dial all-down") == ["close"]
    host.wait_for_log("cannot connect to backend all-down: Connection refused")
    late.serve(saying(b"late"))
    assert dial(host, "dial all-down") == ["late", "end", "close"]

    answers = [dial(host, "dial spread")[0] for _ in range(10)]
    assert min(answers.count("b"), answers.count("c")) >= 4

    assert dial(host, "dial last-silent") == ["timeout"]


@under("process")
@in_socket_mode
def test_clients_that_give_up_before_the_timeout_still_cause_a_failover(edge, server):
    urls = [server().go_silent().url, server().serve(saying(b"b")).url]
    host = edge("proxy", backends={"api": {"url": urls, "connect_timeout": "60s"}})

    def is_answered():
        with host.dial() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.settimeout(1.3)
            client.sendall(b"hi")
            try:
                return client.recv(1) == b"b"
            except TimeoutError:
                return False

    assert any(is_answered() for _ in range(10))


def load(tmp_path, backend, stage="use: proxy"):
    text = f"name: a\nlisten: tcp/80\nstages:\n- use: tcp\n- {stage}\nbackends:\n  api: {backend}\n"
    (tmp_path / "chain.yaml").write_text(text)
    return chain_file.load(tmp_path)


@pytest.mark.parametrize(
    "typed",
    [
        "[tcp://a:80, tcp://b:81]",
        "{url: [a:80, 'TCP://B:81/']}",
        "\n  - tcp://a:80\n  - tcp://b:81",
        "\n    URL:\n    - tcp://a:80\n    - tcp://b:81\n    balance: Round_Robin",
    ],
)
def test_a_program_reaches_a_backend_by_each_of_its_urls(tmp_path, typed):
    names = hosts.of(load(tmp_path, typed).file.backends)
    addresses = {line.split()[1]: line.split()[0] for line in names.text.splitlines()}
    assert {(addresses["a"], 80, "api"), (addresses["b"], 81, "api")} <= set(names.routes)


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        ("[]", "it has 0 entries"),
        (json.dumps([f"a:{port}" for port in range(1, 18)]), "Give it 1 to 16"),
        ("[tcp://a:80, A:80]", "is given twice"),
        ("[tls://a:443, tcp://b:80]", "both tcp:// and tls://"),
        ("tcp://a:80, tcp://b:80", "Put several in a list"),
        ("https://a", "Write `tls://a:443`"),
        ("tls://a", "with a port"),
        ("tls://a..b:443", "neither a DNS name nor an IP address"),
        ("{url: a:80, balance: random}", "round-robin"),
        ("{url: a:80, ca: ca.pem}", "`ca` is only for TLS"),
        ("{url: 'tls://a:1', server_name: '*.a'}", "neither a DNS name nor an IP address"),
        ("{url: 'tls://a:1', verify: false}", "cannot be turned off"),
        ("{url: 'tls://a:1', ca: missing.pem}", "no file"),
        ("{url: 'tls://a:1', ca: chain.yaml}", "not a file of PEM certificates"),
        ("{url: 'tls://a:1', ca: ''}", "must name a file"),
        ("{url: 'tls://a:1', ca: [a, b]}", "One file may hold several"),
    ],
)
def test_a_mistake_in_a_backend_is_named_with_its_line(tmp_path, backend, said):
    with pytest.raises(Mistake) as caught:
        load(tmp_path, backend)
    assert said in caught.value.message
    assert "chain.yaml:7" in caught.value.message


@pytest.mark.parametrize(
    ("stage", "said"),
    [
        ("program: /bin/true", "a program does its own TLS"),
        ("{use: proxy, with: {proxy_protocol: v1}}", "expects that header before TLS"),
    ],
)
def test_what_would_not_work_with_tls_is_refused(tmp_path, stage, said):
    with pytest.raises(Mistake, match=said):
        load(tmp_path, "{url: 'tls://a:1', server_name: b}", stage)
