"""The agent of a serving host, when its log, its daemon or its resources fail it."""

import fcntl
import json
import os
import resource
import signal
import socket
import ssl
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
from hosts import certificate, health
from support import TIMEOUT, eventually, is_alive, read

from edgectl._internal.agent.line_writer import LineWriter
from edgectl._internal.client.api import Api, Refused

API, HEALTH = 7443, 8080


@pytest.fixture
def node(nodes, tmp_path):
    node = nodes(workers=1)
    node.pair, node.health = certificate(tmp_path, "api", node.address), f"{node.address}:{HEALTH}"
    node.settings |= {"api": {"listen": f"{node.address}:{API}", **node.pair}}
    node.settings |= {"health": node.health}
    return node


def remote(node):
    token = node.cli("token", "create", "--operator").strip()
    return Api(node.home, [(node.address, API)], token, node.pair["cert"])


def test_a_log_that_nobody_reads_holds_up_nothing(node, version):
    node.file.write_text(json.dumps(node.settings))
    node.process = subprocess.Popen(
        node.command, env=node.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    node.await_ready()

    def log_a_long_line():
        name = quote("\N{GRINNING FACE}" * 63)  # each takes 12 bytes in JSON
        with pytest.raises(Refused):
            node.api.call("DELETE", f"/v1/chains/{name}/{name}")

    def lost():
        for _ in range(100):
            log_a_long_line()
        return node.api.status()["agent_log_lines_lost"]

    eventually(lost, 60)
    node.cli("deploy", version("one"))
    assert (node.word(), health(node.health)) == ("one", "ready")
    assert node.samples()[("edgectl_host_agent_log_lines_lost_total",)] > 0
    flags = Path(f"/proc/{node.process.pid}/fdinfo/2").read_text().split("flags:")[1].split()[0]
    assert not int(flags, 8) & os.O_NONBLOCK
    node.process.terminate()
    assert node.process.wait(3 * TIMEOUT) == 0
    assert all(json.loads(line)["message"] for line in node.process.stderr)


@pytest.mark.parametrize("is_blocking", [True, False])
def test_each_line_is_written_whole_or_counted(is_blocking):
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(writing, is_blocking)
    writer, lines = LineWriter(writing), [f"{n} {'x' * 10_000}" for n in range(300)]
    for line in lines:
        writer.write(line)
    assert 0 < writer.lost < len(lines)
    with os.fdopen(reading) as pipe:
        kept = len(lines) - writer.lost
        assert [pipe.readline().rstrip() for _ in range(kept)] == lines[:kept]
    writer.write("to a pipe that is closed")
    writer.flush(TIMEOUT)
    assert writer.lost == len(lines) - kept + 1
    os.close(writing)


def test_health_fails_while_the_daemon_is_stopped(node, version):
    node.start().cli("deploy", version("one"))
    daemon = node.api.status()["pid"]
    os.kill(daemon, signal.SIGSTOP)
    try:
        assert [health(node.health, it) for it in ("/health", "/health/test")] == ["not ready"] * 2
    finally:
        os.kill(daemon, signal.SIGCONT)
    eventually(lambda: health(node.health) == "ready")
    assert len(node.records("the daemon fails its health check")) == 1

    os.kill(daemon, signal.SIGSTOP)
    node.stop()
    assert not is_alive(daemon)
    assert "by force" not in node.log.read_text()


def test_the_daemon_s_end_is_one_line_of_the_log(node):
    os.kill(node.start().api.status()["pid"], signal.SIGKILL)
    assert node.process.wait(4 * TIMEOUT) == 1
    (record,) = node.records("the daemon has ended")
    assert (record["status"], record["signal"]) == (-9, "SIGKILL")


HANGING_AGENT = """
import time
from edgectl._internal import cli
from edgectl._internal.agent import host, shutdown
shutdown._SECONDS, host.Host.close = 1, lambda _: time.sleep(600)
cli.main()
"""


def test_a_stop_that_hangs_is_ended_by_force(node):
    node.command[1:3] = ["-Pc", HANGING_AGENT]
    daemon = node.start().api.status()["pid"]
    node.process.terminate()
    assert node.process.wait(4 * TIMEOUT) == 0
    assert "ended by force" in node.log.read_text()
    eventually(lambda: not is_alive(daemon))


def test_idle_strangers_cannot_take_the_agent_s_descriptors(node, version):
    def descriptors():
        return len(list(Path(f"/proc/{pid}/fd").iterdir()))

    node.command[:0] = ["prlimit", "--nofile=256"]
    pid = node.start().agent_pid()
    api, before = remote(node), descriptors()
    context = ssl.create_default_context(cafile=node.pair["cert"])
    patient = context.wrap_socket(node.socket(API, socket.SOCK_STREAM), server_hostname="api")
    node.enter_context(patient).sendall(b"GET /v1/self HTTP/1.1\r\nHost: a\r\n")
    for number in range(600):  # every other one has sent half a ClientHello, or half a request
        sock = node.socket((API, HEALTH)[number % 2], socket.SOCK_STREAM, "127.9.0.1")
        with suppress(ConnectionError):
            sock.sendall((b"\x16\x03\x01\x02\x00", b"GET /hea", b"", b"")[number % 4])
    assert api.get("/v1/self")["tenant"] is None
    assert health(node.health) == "ready"
    assert descriptors() <= before + 2 * 256 // 8 + 5
    patient.sendall(b"\r\n")  # from another address, so it was not the one to make room
    assert b" 401 " in patient.recv(100)
    node.cli("deploy", version("one"))
    assert node.word() == "one"

    sock.settimeout(10 + 2 * TIMEOUT)
    with suppress(ConnectionResetError):
        assert read(sock) == b""
    eventually(lambda: descriptors() <= before + 1)
    assert node.api.status()["api_connections_dropped"] > 500
    assert len(node.log.read_text().splitlines()) < 10


def test_without_descriptors_the_agent_rests_and_then_recovers(node):
    def ticks():
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))

    api, pid = remote(node.start()), node.agent_pid()
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    for port in (API, HEALTH) * 20:
        node.socket(port, socket.SOCK_STREAM)
    eventually(lambda: node.records("cannot accept a connection"))
    before = ticks()
    time.sleep(2)
    assert ticks() - before < os.sysconf("SC_CLK_TCK") / 5
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert (api.get("/v1/self")["tenant"], health(node.health)) == (None, "ready")
    assert len(node.log.read_text().splitlines()) < 10


def test_strangers_cannot_take_the_agent_s_last_memory(node, version):
    api, pid = remote(node.start()), node.agent_pid()
    node.cli("deploy", version("one"))
    used = int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
    limits = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (used + (16 << 20), limits[1]))
    for port in (API, HEALTH) * 300:
        node.socket(port, socket.SOCK_STREAM)
    eventually(lambda: node.records("refusing TLS connections for want of memory"))
    node.cli("deploy", version("two"), "--watch", "0")
    assert (node.word(), health(node.health)) == ("two", "ready")
    resource.prlimit(pid, resource.RLIMIT_DATA, limits)
    assert api.get("/v1/status")["api_connections_dropped"] > 300


def test_the_agent_starts_no_thread_after_it_is_ready(node, version):
    def threads():
        return set(Path(f"/proc/{pid}/task").iterdir())

    pid = node.start().agent_pid()
    before = threads()
    node.cli("deploy", version("one"))
    assert threads() == before
