"""The access log, the counters of HTTP responses, and a rollout's watch for 5xx."""

import datetime
import http.client
import itertools
import json
import os
import re
import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress

import pytest
from hosts import Traffic, certificate, cli
from support import TIMEOUT, eventually, exchange, need, row, tool, under

from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout import verdicts
from edgectl._internal.client.api import Api, Refused

LOGGING = {"use": "http", "with": {"access_log": True}}
FORGED = 299  # the status in the records that the tests make


def record(strings=b"", status=FORGED):
    """A `struct abi_response`, and the strings after it."""
    return struct.pack("<QQQ16sHBBI", 0, 0, 0, bytes(16), status, 11, 0, 0) + strings


# Its line has 6 KB, so a worker queues these much faster than they can be written.
BULKY = record(b"GET\0" + b"\x01" * 1000)


def fetch(sock, target, body=None, **headers):
    connection = http.client.HTTPConnection("site.example")
    connection.sock = sock
    sock.settimeout(12 * TIMEOUT)  # a flood waits for the writer
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", target, body, names)
    with closing(connection.getresponse()) as response:
        response.read()
        return response.status


def path_of(host, chain="default/test"):
    return host.home / f"logs/{chain}.log"


def parsed(data):
    """The lines of a log, each of which must be whole, printable and JSON."""
    assert re.fullmatch(rb"([ -~]+\n)*", data)
    return [json.loads(line) for line in data.splitlines()]


def written(host, count):
    """The lines in the file, once the host has written that many."""
    eventually(lambda: row(host)["access_lines"] >= count)
    return parsed(path_of(host).read_bytes())


def shown(host, *arguments):
    return parsed(cli("logs", "--access", "--json", *arguments, home=host.home).encode())


@pytest.fixture
def web(chain):
    """Writes a chain with an access log, whose handler answers with this status."""

    def write(status=200, **keys):
        handler = {"source": "records.c", "with": {"status": status}}
        return chain("tcp", LOGGING, handler, **{"listen": "tcp/7000", **keys})

    return write


@pytest.fixture
def host(serve, web):
    return serve(web(), isolation="process", workers=2)


# ---- Lines ----


@pytest.mark.on_stand_in
def test_a_line_has_the_request_and_the_client(edge):
    host = edge(LOGGING, "records.c")
    sock = host.dial(7000)
    address, port = sock.getsockname()[:2]
    assert fetch(sock, "/404?a=%20b", b"12", User_Agent="agent/1", Referer="http://a/") == 404
    assert fetch(sock, "/") == 200
    first, second = written(host, 2)
    assert abs(datetime.datetime.fromisoformat(first.pop("time")).timestamp() - time.time()) < 600
    assert re.fullmatch("[0-9a-f]{32}", first["request_id"])
    assert first.pop("request_id") != second["request_id"]
    assert 0 <= first.pop("duration_ns") < 600e9
    assert first == {
        **{"tenant": "default", "chain": "test", "revision": None},
        **{"client": address, "client_port": port, "protocol": "HTTP/1.1", "tls": False},
        **{"status": 404, "request_bytes": 2, "response_bytes": 5, "method": "POST"},
        **{"target": "/404?a=%20b", "http_host": "site.example"},
        **{"referer": "http://a/", "user_agent": "agent/1"},
    }
    assert row(host)["access_log"] == str(path_of(host))
    host.wait_for_log(f"the access log is {path_of(host)}")
    assert path_of(host).stat().st_mode & 0o007 == 0


@under("process")
@pytest.mark.parametrize("instance", ["shared", "per-client", "per-flow"])
def test_a_client_that_has_left_is_still_named(edge, instance):
    host = edge(LOGGING, "records.c", instance=instance)
    socks = [host.dial(7000) for _ in range(3)]
    clients = {sock.getsockname()[:2] for sock in socks}
    for sock in socks:
        sock.sendall(b"GET /hang HTTP/1.1\r\nHost: a\r\n\r\n")
    eventually(lambda: sum(it["message"] == "hanging" for it in host.logs()) == 3)
    for sock in socks:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()
    lines = written(host, 3)
    assert {(it["client"], it["client_port"]) for it in lines} == clients
    assert [it["status"] for it in lines] == [499] * 3


def test_no_bytes_forge_or_break_a_line_or_drive_a_terminal(host):
    sock = host.connect()
    agent = b'a"\\ \xff\xc2\x9b\xe2\x80\xae\xc3\xa9","status":201'
    fetch(sock, "/", User_Agent=agent)
    nasty = b'"}\n{"time":"forged"}\r\x1b[2J\x7f'
    for strings in (b"", b"\0" * 4096, b"\x1b" * 4096, b"\0".join([nasty] * 7)):
        fetch(sock, "/forge?0", record(strings))
    lines = written(host, 9)
    assert len(lines) == 9
    assert (lines[0]["user_agent"], lines[0]["status"]) == (agent.decode(errors="replace"), 200)
    forged = [it for it in lines if it["status"] == FORGED]
    assert [it["method"] for it in forged] == ["", "", "\x1b" * 4096, nasty.decode()]
    assert shown(host) == lines
    assert re.fullmatch(r"([ -~]+\n){9}", cli("logs", "--access", home=host.home))


def test_a_record_names_no_other_instance_s_client(serve, web):
    host = serve(web(instance="per-client", idle_timeout="500ms"), isolation="process", workers=1)
    # This client's instance has the connections 1 to 3, and then ends.
    for sock in [host.connect(address="127.7.0.1") for _ in range(3)]:
        exchange(sock, b"")
    eventually(lambda: row(host)["started"] and not row(host)["instances"])
    exchange(
        host.connect(address="127.7.0.2"),
        b"".join(
            b"POST /forge?%d HTTP/1.1\r\nHost: a\r\nContent-Length: 48\r\n\r\n%s" % (conn, record())
            for conn in (2, 3, 1 << 31, 99)
        ),
    )
    forged = [it for it in written(host, 8) if it["status"] == FORGED]
    assert [(it["client"], it["client_port"]) for it in forged] == [("127.7.0.2", None)] * 4


def test_only_the_group_with_http_reports_requests(serve, chain):
    handler = {"source": "records.c", "group": "own"}
    host = serve(chain("tcp", LOGGING, handler, listen="tcp/7000"), isolation="process")
    fetch(host.connect(), "/forge?0", record(status=500))
    assert [it["status"] for it in written(host, 1)] == [200]
    assert (row(host)["drops"]["forged"], row(host)["responses_5xx"]) == (1, 0)


# ---- Load, and the disk ----


def test_no_line_is_lost_when_the_writer_lags_or_the_host_stops(host):
    clients, pipelined, flood = 4, 500, 3000
    request = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
    with ThreadPoolExecutor(clients) as threads:
        socks = [host.connect() for _ in range(clients)]
        for sock in socks:
            sock.settimeout(12 * TIMEOUT)
        answers = threads.map(lambda sock: exchange(sock, request * pipelined), socks)
        assert fetch(host.connect(), f"/flood?{flood}", BULKY) == 200
        assert [it.count(b"hello") for it in answers] == [pipelined] * clients
    total = clients * pipelined + flood + 1
    eventually(lambda: row(host)["responses_2xx"] == total)
    assert host.status()["packet_path_allocations"] == 0
    fetch(sock := host.connect(), "/201")
    fetch(sock, "/")  # the record of the request before has now surely reached the host
    host.process.terminate()
    assert host.process.wait() == 0
    lines = parsed(path_of(host).read_bytes())
    assert [it["response_bytes"] for it in lines if it["status"] == FORGED] == [*range(flood)]
    assert len({it["request_id"] for it in lines if it["http_host"] == "a"}) == clients * pipelined
    assert [it["status"] for it in lines].count(201) == 1


def test_serving_goes_on_while_the_disk_is_stuck(host):
    sock, path = host.connect(), path_of(host)
    eventually(path.exists)
    os.mkfifo(pipe := path.with_name("pipe"))
    pipe.replace(path)  # the writer waits for a reader, as it would for a disk
    assert fetch(sock, "/flood?2000", BULKY) == 200
    assert fetch(host.connect(), "/") == 200
    eventually(lambda: row(host)["responses_2xx"] == 2002)
    lost = row(host)["access_lines_lost"]
    assert lost > 0
    assert re.search(rf"\ndefault/test +0 +2002 +0 +0 +0 +{lost} ", cli("status", home=host.home))
    with path.open("rb") as reader:
        assert len(parsed(b"".join(reader.readline() for _ in range(2002 - lost)))) == 2002 - lost
        eventually(lambda: row(host)["access_lines"] == 2002 - lost)


def test_a_full_disk_loses_whole_lines_and_counts_them(host):
    need(os.geteuid() == 0, "mounting needs root")
    sock, path = host.connect(), path_of(host)
    eventually(path.exists)
    tool("mount", "-t", "tmpfs", "-o", "size=512k", "edgectl", path.parent)
    try:
        (filler := path.with_name("filler")).write_bytes(bytes(400 << 10))
        assert fetch(sock, "/flood?99", BULKY) == 200
        eventually(lambda: row(host)["access_lines"] + row(host)["access_lines_lost"] == 100)
        kept = row(host)["access_lines"]
        assert 0 < len(parsed(path.read_bytes())) == kept < 100
        host.wait_for_log("cannot write the access log, so its lines are lost: No space left")
        filler.unlink()
        fetch(sock, "/201")
        assert written(host, kept + 1)[-1]["status"] == 201
    finally:
        tool("umount", "--lazy", path.parent)


def test_a_follower_and_the_host_go_on_when_logrotate_moves_or_truncates_the_file(node, web):
    node.cli("deploy", web())
    assert "`edgectl logs default/test --access` shows its requests" in cli.said
    sock, path = node.socket(kind=socket.SOCK_STREAM), path_of(node)
    fetch(sock, "/201")
    with node.background("logs", "test", "--access", "--follow") as follower:

        def next_line():
            assert select.select([follower.stdout], [], [], 12 * TIMEOUT)[0]
            return follower.stdout.readline()

        try:
            assert re.search(r' default/test 127\S+ 201 "GET site.example/201" 5B ', next_line())
            path.rename(path.with_name("test.log.1"))
            fetch(sock, "/202")
            assert " 202 " in next_line()
            assert [it["status"] for it in shown(node)] == [201, 202]
            path.write_bytes(b"")
            assert "warning: lines of default/test may be missing" in next_line()
            fetch(sock, "/203")
            assert " 203 " in next_line()
        finally:
            follower.terminate()
    assert [it["status"] for it in parsed(path.read_bytes())] == [203]
    assert [it["status"] for it in shown(node, "-n", "1")] == [203]


def test_a_tenant_cannot_fill_the_disk_or_read_or_displace_another_s_lines(nodes, web, tmp_path):
    (tmp_path / "quotas.yaml").write_text("every_tenant: {access_logs: 8MiB}")
    node = nodes(quotas="quotas.yaml", workers=1)
    pair = certificate(tmp_path, "api", node.address)
    node.settings["api"] = {"listen": f"{node.address}:7443", **pair}
    node.start().cli("deploy", web(tenant="hog"))
    node.cli("deploy", web(tenant="acme", listen="tcp/7001"))
    sock = node.socket(7001, socket.SOCK_STREAM)
    with Traffic(lambda: fetch(sock, "/"), 0.001) as traffic:
        assert fetch(node.socket(kind=socket.SOCK_STREAM), "/flood?3000", BULKY) == 200
    assert set(traffic.answers) == {200}

    def token_of(tenant):
        return node.cli("token", "create", "--tenant", tenant).strip()

    def lines_for(token):
        remote = {"host": f"{node.address}:7443", "token": token, "ca": pair["cert"]}
        return parsed(cli("logs", "--access", "--json", **remote).encode())

    acme, hog = token_of("acme"), token_of("hog")
    assert [it["tenant"] for it in lines_for(acme)] == ["acme"] * len(traffic.answers)
    numbers = [it["response_bytes"] for it in lines_for(hog) if it["status"] == FORGED]
    assert numbers == [*range(numbers[0], 3000)]
    assert numbers[0] > 0
    assert 4 << 20 < sum(it.stat().st_size for it in node.home.glob("logs/hog/*")) <= 8 << 20

    api = Api(node.home, [(node.address, 7443)], hog, pair["cert"])
    for chain, query in (
        ("acme/test", {}),
        ("hog/..%2Facme%2Ftest", {}),
        ("hog/test", {"after": "../acme"}),
        ("hog/test", {"after": "1-2"}),
        ("hog/test", {"last": "-1"}),
    ):
        with pytest.raises(Refused):
            api.get(f"/v1/chains/{chain}/access-log", **query)


# ---- Counters and rollouts ----


def test_responses_are_counted_by_class_without_an_access_log(node, chain):
    node.cli("deploy", chain("tcp", "http", "records.c", listen="tcp/7000"))
    sock = node.socket(kind=socket.SOCK_STREAM)
    for status in (200, 302, 302, 404, 404, 404, 503):
        assert fetch(sock, f"/{status}") == status
    for status in (101, 0, 999):
        fetch(sock, "/forge?0", record(status=status))
    expected = {"1xx": 1, "2xx": 4, "3xx": 2, "4xx": 3, "5xx": 3}
    eventually(lambda: {it: node.row()[f"responses_{it}"] for it in expected} == expected)
    samples = node.samples()
    name = "edgectl_http_responses_total"
    assert {it: samples[name, "test", it, "default"] for it in expected} == expected
    assert re.search(r"\ndefault/test +1 +4 +2 +3 +3 +0 +-\n", node.cli("status"))
    assert "REQ/S  4XX/S  5XX/S" in node.cli("top", "--interval", "0.1")
    assert "`test` keeps no access log" in node.cli("logs", "test", "--access", status=1)
    assert not (node.home / "logs").exists()


def test_a_rollout_stops_when_only_the_new_version_answers_5xx(node, web):
    def ask(target="/"):
        with node.socket(kind=socket.SOCK_STREAM) as sock:
            return fetch(sock, target)

    node.cli("deploy", web())
    with Traffic(ask):
        said = node.cli("deploy", web(500), "--watch", "10m", status=1)
    assert re.search(
        r"revision 2 of default/test failed on edge: it answered \d+ of its first \d+ requests "
        r"with 5xx, and the old version 0 of its last \d+\n.*--watch 0.*\nRevision 1 stays",
        said,
    )
    assert ask() == 200
    assert {(it["revision"], it["status"]) for it in shown(node)} == {(1, 200), (2, 500)}

    # As if a backend had gone down, after the old version had served well for long.
    for _ in range(5):
        ask("/502")
    with Traffic(lambda: ask("/502")):
        node.cli("deploy", web(201), "--watch", "1500ms")
    node.cli("deploy", web(201), "--drain", "1s")  # a new revision of the same version
    assert ask() == 201
    eventually(lambda: shown(node)[-1]["status"] == 201)
    assert shown(node)[-1]["revision"] == 4


def abandon(node):
    """Begins a request, and leaves once `http` has read its head."""
    with node.socket(kind=socket.SOCK_STREAM) as sock:
        sock.sendall(
            b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n"
        )
        assert sock.recv(100).startswith(b"HTTP/1.1 100 ")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def test_clients_that_leave_neither_stop_a_rollout_nor_hide_its_5xx(node, web):
    statuses = itertools.count(201)

    def deploy_is_warned_of():
        node.cli("deploy", web(next(statuses)), "--watch", "1100ms")
        return node.records("most clients leave before it answers: it may hang")

    def most_leave():
        for _ in range(3):
            abandon(node)
        with node.socket(kind=socket.SOCK_STREAM) as sock:
            return fetch(sock, "/")

    node.cli("deploy", web())
    with Traffic(lambda: abandon(node)):
        eventually(deploy_is_warned_of)
    assert node.samples()["edgectl_abandoned_requests_total", "test", "default"] >= 10
    with Traffic(most_leave):
        said = node.cli("deploy", web(500), "--watch", "20s", status=1)
    assert re.search(r"it answered \d+ of its first \d+ requests with 5xx", said)


@pytest.mark.parametrize("instance", ["shared", "per-flow"])
def test_a_rollout_stops_when_every_request_crashes_even_among_tcp_checks(node, web, instance):
    def check_and_crash():
        for _ in range(3):
            node.socket(kind=socket.SOCK_STREAM).close()
        with node.socket(kind=socket.SOCK_STREAM) as sock, suppress(OSError):
            fetch(sock, "/crash")

    node.cli("deploy", web(instance=instance))
    with Traffic(check_and_crash, 0.05):
        said = node.cli("deploy", web(201, instance=instance), "--watch", "20s", status=1)
    assert re.search(r"failed on edge: it crashed .*\n`edgectl logs` shows where", said)


@under("process")
def test_the_connections_that_a_crash_cuts_are_counted(edge):
    host = edge(LOGGING, "records.c", instance="shared")
    socks = [host.dial(7000) for _ in range(3)]
    for sock in socks[1:]:
        sock.sendall(b"GET /hang HTTP/1.1\r\nHost: a\r\n\r\n")
    eventually(lambda: sum(it["message"] == "hanging" for it in host.logs()) == 2)
    with pytest.raises(ConnectionError):
        fetch(socks[0], "/crash")
    eventually(lambda: (row(host)["crashed"], row(host)["crashed_connections"]) == (1, 3))


@pytest.mark.parametrize(
    ("crashed", "responses", "reports_responses", "elapsed", "fails"),
    [
        (5, 4, True, 1, True),
        (5, 5, True, 1, False),  # not most
        (4, 0, True, 1, False),  # too few to judge
        (5, 0, True, 0.5, False),  # its first responses may be under way
        (5, 0, False, 1, False),  # it serves no HTTP, or release 0.1.0 built it
    ],
)
def test_the_verdict_on_crashes_among_many_clients(
    crashed, responses, reports_responses, elapsed, fails
):
    new = {
        "started": 100,
        "crashed": crashed,
        "responses": responses,
        "reports_responses": reports_responses,
    }
    with pytest.raises(Problem) if fails else nullcontext():
        verdicts.check_crashes(new, elapsed, is_over=False)


@pytest.mark.parametrize(
    ("errors", "responses", "elapsed", "is_over", "old", "fails"),
    [
        (9, 9, 3, True, "." * 32, False),  # too few to judge
        (10, 10, 3, True, "." * 32, True),
        (50, 100, 3, True, "." * 32, False),  # not most
        (51, 100, 3, True, "." * 32, True),
        (19, 19, 2, False, "." * 32, False),  # too few to stop early
        (900, 900, 0.5, False, "." * 32, False),  # it may only have started badly
        (20, 20, 1, False, "." * 32, True),
        (100, 100, 3, True, "x" * 32, False),  # the old version fails just as much
        (60, 100, 3, True, ".x" * 16, False),
        (100, 100, 3, True, ".x" * 16, True),
        (100, 100, 3, True, "x" * 5 + "." * 27, False),  # an outage has just begun
        (100, 100, 3, True, "x" * 4 + "." * 28, True),
        (100, 100, 3, True, "", True),  # the old version has no responses
        (100, 100, 3, True, None, True),  # the host has no old version
    ],
)
def test_the_verdict_on_5xx(errors, responses, elapsed, is_over, old, fails):
    new = {"responses_5xx": errors, "responses": responses}
    before = None if old is None else {"recent_5xx": [it == "x" for it in old]}
    try:
        if verdicts.answers_mostly_5xx(new, elapsed, is_over=is_over):
            verdicts.check_5xx(new, before)
    except Problem:
        assert fails
    else:
        assert not fails
