"""Programs under `isolation: unikraft`: on the operator's kernel, and as a tenant's `unikernel`.

Each test runs on Unikraft if that works here, and otherwise on stand_in/linux_guest.py.
docs/development.md says which variables name the real things.
"""

import os
import random
import shutil
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import machine
from reloading import Upgradable, fail_at_the_commit, inherited
from support import (
    ON_ARM,
    ROOT,
    TIMEOUT,
    children,
    eventually,
    exchange,
    is_alive,
    need,
    read,
    tool,
)

from edgectl.testing import HostError

ON_UNIKRAFT = not machine()["unikraft"]["problem"]
HIDE_PVM = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/module && exec "$@"', "-"]
GATEWAY = "198.19.0.1"

both_kinds = pytest.mark.parametrize("kind", ["program", "unikernel"])


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """stand_in/server.c, as each kind of stage."""
    need(not ON_ARM, "unikraft needs x86-64", obtainable=False)
    folder, source = tmp_path_factory.mktemp("servers"), ROOT / "tests/stand_in/server.c"
    tool("gcc", "-fPIE", "-pie", "-o", folder / "server", source)
    unikernel = os.environ.get("EDGECTL_TEST_UNIKERNEL")
    if not ON_UNIKRAFT:
        tool("gcc", "-static", "-o", unikernel := folder / "unikernel", source)
    return {
        "program": {"program": ["/server"], "files": {"/server": str(folder / "server")}},
        "unikernel": unikernel and {"unikernel": str(unikernel)},
    }


@pytest.fixture
def kind():
    return "program"


@pytest.fixture
def prefix(request, tmp_path, monkeypatch):
    """What goes before a host's command. Sets up the stand-in if Unikraft does not work here."""
    if ON_UNIKRAFT:
        return []
    need(os.geteuid() == 0, "the stand-in for Unikraft needs root")
    need(shutil.which("busybox"), "the stand-in for Unikraft needs busybox")
    request.getfixturevalue("stand_in")
    if request.getfixturevalue("kind") == "program":
        (tmp_path / "loader").write_bytes(b"\x7fELF .uk_")
        monkeypatch.setenv("EDGECTL_UNIKRAFT_KERNEL", str(tmp_path / "loader"))
    return HIDE_PVM


@pytest.fixture
def write(chain, servers, kind):
    """Writes a chain of the test's server. `stage` has further keys for its stage."""
    need(servers[kind], "EDGECTL_TEST_UNIKERNEL is not set", obtainable=False)

    def write(stage=(), *, before=("tcp",), **keys):
        stage = {**servers[kind], "port": 8000, "start_timeout": f"{4 * TIMEOUT}s", **dict(stage)}
        defaults = {"listen": "tcp/7000", "pool": {"warm": 1}, "memory": "64MiB"}
        keys = {**defaults, "cpu_limit": f"{min(TIMEOUT, 20)}s", **keys}
        return chain(*before, stage, isolation="unikraft", **keys)

    return write


@pytest.fixture
def run(serve, write, prefix):
    def run(*stage, options=(), **keys):
        return serve(write(*stage, **keys), workers=1, options=options, prefix=prefix)

    return run


def ask(sock, target):
    sock.sendall(f"GET /{target} HTTP/1.0\r\n\r\n".encode())
    assert read(sock, 19) == b"HTTP/1.0 200 OK\r\n\r\n"
    return sock


def get(host, target, address=None):
    with ask(host.connect(address=address), target) as sock:
        return read(sock).decode()


def guests(host):
    """The state of each Firecracker, by its process id: `T` if it is paused."""
    found = {}
    for pid in children(host.process.pid):
        with suppress(OSError):
            if not Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"bridge\0"):
                found[pid] = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return found


@both_kinds
def test_each_client_has_a_warm_guest_with_its_own_random_bytes(run):
    host = run({"warm_up": ["/count", {"path": "/time", "times": 2}]})
    assert [get(host, "count") for _ in range(2)] == ["4", "4"]
    first, second = (bytes.fromhex(get(host, "random")) for _ in range(2))
    assert len(first) == len(second) == 16
    assert first != second


@both_kinds
def test_the_clock_starts_right_and_keeps_time_while_the_guest_is_paused(run):
    host = run(instance="shared", pool={"warm": 1, "max": 1})

    def lead():
        """The least and the most by which the guest's clock can be ahead."""
        before, told, after = time.time(), float(get(host, "time")), time.time()
        return told - after, told - before

    least, most = lead()
    # The clock stands still until the kernel starts, which takes long on an emulated machine.
    assert least < 1
    assert most > -1 - TIMEOUT / 5
    eventually(lambda: list(guests(host).values()) == ["T"])
    time.sleep(TIMEOUT / 5)
    later_least, later_most = lead()
    assert later_least < most + 0.01
    assert later_most > least - 0.01


@both_kinds
def test_arguments_and_variables_arrive_as_they_were_typed(run, kind, tmp_path):
    words = ["two words", "it's", '"', "a -- b", "--", "back\\slash", "[x]", "ünï"]
    (tmp_path / "token").write_text("line one\nline 'two'")
    stage = {"program": ["/server", *words]} if kind == "program" else {"args": words}
    stage["env"] = {"ODD": 'a " -- b]', "TOKEN": {"secret": "token"}, "BIND": "127.0.0.1"}
    host = run(stage, instance="shared", options=["--secret", f"token={tmp_path / 'token'}"])
    assert get(host, "arguments").splitlines() == words
    assert get(host, "env/ODD") == 'a " -- b]'
    assert get(host, "env/TOKEN") == "line one\nline 'two'"


@both_kinds
def test_streams_lose_nothing_under_backpressure(run):
    host = run(instance="shared")
    data = random.Random(1).randbytes(3 << 20)
    assert exchange(ask(host.connect(), "echo"), data) == data
    with ThreadPoolExecutor(8) as pool:
        assert sorted(map(int, pool.map(get, [host] * 24, ["count"] * 24))) == list(range(2, 26))


@both_kinds
def test_datagrams_of_any_size_go_back_to_their_own_client(run):
    host = run(before=["udp"], listen="udp/7000", instance="shared")
    first, second = host.client(), host.client()
    # Unikraft sends no fragments.
    for size in (1, 1472) if ON_UNIKRAFT else (1, 1472, 1473, 9000):
        for client in (first, second):
            data = os.urandom(size)
            assert client.request(data) == data


@both_kinds
def test_a_guest_reaches_its_backends_and_nothing_else(run, kind):
    with (
        socket.create_server(("127.0.0.1", 0)) as backend,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        ports = [it.getsockname()[1] for it in (backend, other, closed)]

        def answer():
            with backend.accept()[0] as connection:
                connection.sendall(read(connection, 4).upper() * 100_000)

        backends = {"api": f"tcp://127.0.0.1:{ports[0]}", "down": f"tcp://127.0.0.1:{ports[2]}"}
        host = run(backends=backends, instance="shared")
        if kind == "program":
            assert [get(host, f"resolve/{name}") for name in ("api", "down", "nowhere.test")] == [
                *("198.18.0.1", "198.18.0.2", "")
            ]
        threading.Thread(target=answer, daemon=True).start()
        assert get(host, "call/198.18.0.1:80") == "PING" * 100_000
        assert get(host, "call/198.18.0.2:80") == "refused"

        for address in ("127.0.0.1", GATEWAY, "198.18.0.3"):
            assert get(host, f"call/{address}:{ports[1]}") == "refused"
        host.wait_for_log(f"refused a connection to {GATEWAY}:{ports[1]}")
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_program_has_its_files_and_its_working_folder(run, servers, tmp_path):
    (tmp_path / "app/deep").mkdir(parents=True)
    (tmp_path / "app/deep/odd").write_text("seven b")
    (tmp_path / "app/link").symlink_to("deep/odd")
    files = servers["program"]["files"] | {"/app": "app"}
    host = run({"files": files, "workdir": "/app"}, instance="shared")
    assert [get(host, f"file/{path}") for path in ("/app/deep/odd", "link")] == ["seven b"] * 2


@both_kinds
def test_a_guest_without_a_connection_is_paused_and_its_console_is_logged(run):
    host = run(instance="per-client", pool={"warm": 1, "max": 1})
    client = "127.1.1.1"
    eventually(lambda: list(guests(host).values()) == ["T"])
    get(host, "log/hello", client)
    assert host.wait_for_log("logged hello")["client"] == client
    eventually(lambda: list(guests(host).values()) == ["T"])
    assert get(host, "count", client) == "2"

    with host.connect(address=client):
        ticks = int(get(host, "ticks", client))
        time.sleep(1)
        assert "T" not in guests(host).values()
        assert int(get(host, "ticks", client)) > ticks + 5

    processes = children(host.process.pid)
    host.process.kill()
    host.process.wait()
    eventually(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize(
    ("target", "cause"), [("spin", "ran past its cpu_limit"), ("crash", "crashed: it ")]
)
def test_a_guest_that_fails_costs_only_its_own_client(run, target, cause):
    host = run(cpu_limit="3s" if ON_UNIKRAFT else "300ms")
    with suppress(ConnectionResetError), host.connect() as sock:
        sock.sendall(f"GET /{target} HTTP/1.0\r\n\r\n".encode())
        read(sock)
    host.wait_for_log(cause)
    assert get(host, "count") == "1"


@pytest.mark.parametrize(
    ("stage", "keys", "expected"),
    [
        ({"program": ["/server", "give-up"]}, {}, ["program server ", "    no database"]),
        ({"port": 8001}, {}, ["did not listen on port 8001 within its `start_timeout`"]),
        ({"warm_up": ["/echo"]}, {}, ["did not answer the warm-up /echo"]),
        ({"env": {"LONG": "x" * 2000}}, {}, ["bytes too long for Unikraft's command line"]),
        ({}, {"memory": "8MiB"}, ["does not fit in its `memory`", "Raise `memory` to "]),
    ],
)
def test_a_program_that_does_not_start_is_explained(run, stage, keys, expected):
    with pytest.raises(HostError) as error:
        run({"start_timeout": "15s" if ON_UNIKRAFT else "2s", **stage}, **keys)
    for text in expected:
        assert text in str(error.value)


def test_a_deploy_replaces_the_program_and_lets_a_connection_finish(nodes, write, prefix):
    node = nodes(prefix=prefix, workers=1).start()
    node.cli("deploy", write({"env": {"WORD": "old"}}))
    early = ask(node.socket(kind=socket.SOCK_STREAM), "echo")
    node.cli("deploy", write({"env": {"WORD": "new"}}))
    assert read(ask(node.socket(kind=socket.SOCK_STREAM), "env/WORD")) == b"new"
    assert exchange(early, b"still here") == b"still here"


def test_a_reload_hands_over_a_paused_guest_and_a_connected_one(tmp_path, write, prefix):
    def paused():
        states = (Path(f"/proc/{it}/stat").read_text() for it in node.processes() if is_alive(it))
        return sum(state.rpartition(")")[2].split()[0] == "T" for state in states)

    def dial(source):
        return node.socket(kind=socket.SOCK_STREAM, source=source)

    with Upgradable(tmp_path) as node:
        node.command[:0] = prefix
        node.start().cli("deploy", write(instance="per-client", idle_timeout="1h"))
        with ask(dial("127.1.1.1"), "random") as sock:
            identity = read(sock)
        echo = ask(dial("127.1.1.2"), "echo")
        eventually(lambda: paused() == 2)  # the first client's guest, and the spare

        fail_at_the_commit(node)
        for _ in range(2):
            report = node.api.call("POST", "/v1/reload")
            assert (report["instances"], report["ended"]) == (2, {})
            echo.sendall(b"hi")
            assert read(echo, 2) == b"hi"
            eventually(lambda: len(inherited(node)) >= 4 and paused() == 2)
        with ask(dial("127.1.1.1"), "random") as sock:
            assert read(sock) == identity
        assert node.row()["crashed"] == node.api.status()["packet_path_allocations"] == 0
        node.cli("remove", "test")
        eventually(lambda: not inherited(node))


def test_tls_ends_in_a_micro_vm_of_its_own_before_the_program(run):
    need(ON_UNIKRAFT, "the stand-in for Unikraft runs no stages", obtainable=False)
    host = run(before=["tcp", "tls"], instance="shared")
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    data = random.Random(1).randbytes(10_000)
    with ask(context.wrap_socket(host.connect()), "echo") as sock:
        for _ in range(20):
            sock.sendall(data)
            assert read(sock, len(data)) == data
