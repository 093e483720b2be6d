"""A stop drains: no new clients, then the requests in flight, then notice."""

import random
import re
import signal
import socket
import threading
from contextlib import suppress

import program_hosts
import pytest
from hosts import health
from keyed import ask, front, keyed
from keyed_programs import evaluator
from support import ON_ARM, ROOT, SERVICE, TIMEOUT, assert_silent, eventually, need, read, row
from web import read_message
from websocket_frames import WebSocket

from edgectl._internal.agent import draining, settings, shutdown
from edgectl._internal.agent.reload import supervisor
from edgectl._internal.config import stopping

# A stop that waited for this long would fail the test, so none of them needs a clock.
ENDLESS = ["--stop-timeout", "1h"]
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
DATA = random.Random(1).randbytes(3_000_000)
H2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000 04 00 00000000")
H2_SETTINGS_ACK = bytes.fromhex("000000 04 01 00000000")


def answer(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def is_refused(dial):
    try:
        dial().close()
    except (ConnectionRefusedError, ConnectionResetError):
        return True
    return False


def is_closed(sock):
    with suppress(ConnectionResetError):
        return sock.recv(1) == b""
    return True


def ends(process):
    return process.wait(4 * TIMEOUT) == 0


@pytest.fixture
def serving(request, serve, chain, mode):
    """Serves `tcp` and then these stages, in each mode. The host gets `dial`."""
    link = request.getfixturevalue("link") if mode == "packets" else None

    def start(*stages, **keys):
        path = chain("tcp", *stages, listen="tcp/7000", address=[SERVICE[4]], **keys)
        place = link.serving if link else {"options": []}
        place = {**place, "options": [*place["options"], *ENDLESS]}
        host = serve(path, isolation="process", workers=1, **place)
        host.dial = lambda: link.connect() if link else host.connect(7000)
        return host

    def backend():
        sock = link.socket(namespace=link.edge) if link else socket.socket()
        request.addfinalizer(sock.close)
        sock.settimeout(TIMEOUT)
        sock.bind(("127.0.0.1", 0))
        sock.listen()
        return sock, {"app": f"tcp://127.0.0.1:{sock.getsockname()[1]}"}

    start.backend = backend
    return start


def accept(listener):
    sock = listener.accept()[0]
    sock.settimeout(4 * TIMEOUT)
    return sock


def test_requests_and_downloads_finish_and_idle_connections_are_closed(serving):
    listener, backends = serving.backend()
    route = {"use": "route", "with": {"routes": [{"backend": "app"}]}}
    http = {"use": "http", "with": {"h2": True}}
    host = serving(http, route, backends=backends, instance="per-flow")
    idle, idle_h2, slow, download = (host.dial() for _ in range(4))
    idle_h2.sendall(H2_PREFACE)
    assert idle_h2.recv(1000)
    links = []
    for client in (idle, slow, download):
        client.sendall(GET)
        links.append(accept(listener))
        read_message(links[-1])
    with links[0], links[1], links[2]:
        links[0].sendall(answer(b"first"))
        assert read_message(idle)[1] == b"first"
        sender = threading.Thread(target=links[2].sendall, args=[answer(DATA)])
        sender.start()
        idle_h2.sendall(H2_SETTINGS_ACK)  # so the client has spoken last

        host.process.terminate()
        assert is_closed(idle)
        eventually(lambda: is_refused(host.dial))
        with suppress(ConnectionResetError):
            read(idle_h2)  # by now, the other two have been quiet for longer
        links[1].sendall(answer(b"late"))
        assert read_message(slow)[1] == b"late"
        assert is_closed(slow)
        assert host.process.poll() is None
        assert read_message(download)[1] == DATA
        sender.join()
        assert ends(host.process)


def test_another_protocol_is_in_flight_until_it_is_answered_and_quiet(serving):
    listener, backends = serving.backend()
    proxy = {"use": "proxy", "with": {"backend": "app"}}
    host = serving(proxy, backends=backends, instance="per-flow")
    (client := host.dial()).sendall(b"question")
    with accept(listener) as link:
        assert read(link, 8) == b"question"
        silent = host.dial()
        with accept(listener):
            host.process.terminate()
            assert is_closed(silent)  # by now, the other has been quiet for as long
            for part in (b"one", b"two"):
                link.sendall(part)
                assert read(client, 3) == part
            assert ends(host.process)


def test_a_program_finishes_its_answer_and_then_gets_sigterm(serve, tmp_path):
    need(not ON_ARM, "programs need x86-64", obtainable=False)
    stage = evaluator("signal.signal(15, lambda *_: (print('farewell', flush=True), os._exit(0)))")
    top = {"instance": "per-client", "stop_grace": "1m", "pool": {"warm": 1}}
    path = program_hosts.bundled(tmp_path / "app", top, **stage)
    host = serve(path, isolation="process", workers=1, options=ENDLESS)
    # The sleep outlasts the time for which any connection is given the benefit of the doubt.
    (client := host.connect()).sendall(b'"print(7, flush=True); time.sleep(2.5); 42"\n')
    host.wait_for_log(": 7")
    host.process.terminate()
    assert read(client) == b"42\n"
    assert ends(host.process)
    assert "farewell" in (host.home / "stderr").read_text()


def test_a_shared_instance_with_an_open_websocket_is_idle(serve, chain):
    path = chain("tcp", "http", "websocket.c", listen="tcp/7000", instance="shared")
    host = serve(path, isolation="process", workers=1, options=ENDLESS)
    WebSocket(sock := host.connect())
    host.process.terminate()
    assert is_closed(sock)
    assert ends(host.process)


@pytest.mark.parametrize("ending", ["timeout", "second signal"])
def test_work_without_end_holds_a_stop_only_so_long(serve, chain, ending):
    options = ["--stop-timeout", "200ms"] if ending == "timeout" else ENDLESS
    path = chain("udp", "spin.c", cpu_limit="30s")
    host = serve(path, isolation="process", workers=1, options=options)
    known, spinner, stranger = (host.client() for _ in range(3))
    assert known.request(b"hi") == b"1"
    assert spinner.request(b"spin") == b"spinning"
    host.process.terminate()
    if ending == "second signal":
        eventually(lambda: "a second signal" in (host.home / "stderr").read_text())
        stranger.send(b"hi")
        eventually(lambda: row(host)["drops"]["no_chain"] == 1)
        assert known.request(b"hi") == b"2"
        assert_silent(stranger, 0.01)
        host.process.send_signal(signal.SIGINT)
    assert ends(host.process)
    was_cut = "still in flight" in (host.home / "stderr").read_text()
    assert was_cut == (ending == "timeout")


def test_keys_get_their_notice_whether_parked_or_not(serve, chain):
    stage = {"source": "farewell.c", "with": {"idle": "save"}}
    app = keyed(chain, stage, storage="1MiB", idle_timeout="1h", stop_grace="1m")
    host = serve(front(chain, "app"), app, workers=1, options=ENDLESS)
    assert ask(host, "parked", "/").body == b"1"
    eventually(lambda: [it["state"] for it in host.instances("app")] == ["parked"])
    assert ask(host, "running", "/").body == b"1"
    host.restart()
    assert (host.home / "stderr").read_text().count("idle after 1") == 2
    assert ask(host, "parked", "/").body == ask(host, "running", "/").body == b"2"


def test_watch_drains_too(serve, chain, origin):
    route = {"use": "route", "with": {"routes": [{"backend": "app"}]}}
    path = chain("tcp", "http", route, listen="tcp/7000", backends={"app": origin.url})
    host = serve(path, isolation="process", workers=1, options=["--watch", *ENDLESS])
    (client := host.connect()).sendall(GET)
    read_message(link := origin.accept())
    host.process.terminate()
    eventually(lambda: is_refused(lambda: host.connect(7000)))
    link.sendall(answer(b"late"))
    assert read_message(client)[1] == b"late"
    assert ends(host.process)


def test_serve_fails_its_health_check_first_and_tells_systemd(nodes, chain, origin, tmp_path):
    node = nodes(workers=1, stop_delay="30m", stop_timeout="1h")
    address = node.settings["health"] = f"{node.address}:8080"
    systemd = node.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(f"\0{tmp_path.name}{node.address}")
    systemd.settimeout(TIMEOUT)
    node.env["NOTIFY_SOCKET"] = f"@{tmp_path.name}{node.address}"
    route = {"use": "route", "with": {"routes": [{"backend": "app"}]}}
    path = chain("tcp", "http", route, listen="tcp/7000", backends={"app": origin.url})
    node.start().cli("deploy", path)

    def dial():
        return node.socket(kind=socket.SOCK_STREAM)

    assert (health(address), systemd.recv(100)) == ("ready", b"READY=1")
    node.process.terminate()
    eventually(lambda: health(address) == health(address, "/health/test") == "draining")
    extension = re.fullmatch(rb"STOPPING=1\nEXTEND_TIMEOUT_USEC=(\d+)", systemd.recv(100))
    assert int(extension[1]) > 90 * 60 * 10**6
    dial().sendall(GET)  # the balancer has yet to notice
    read_message(origin.accept())
    node.stop()  # the second signal

    node.settings["stop_delay"] = "100ms"
    node.start()
    (client := dial()).sendall(GET)
    read_message(link := origin.accept())
    node.process.terminate()
    eventually(lambda: is_refused(dial))
    assert health(address) == "draining"
    link.sendall(answer(b"late"))
    assert read_message(client)[1] == b"late"
    assert ends(node.process)
    assert not re.search("in flight|by force", node.log.read_text())


def test_the_unit_waits_as_long_as_a_stop_can_take():
    unit = (ROOT / "systemd/edgectl.service").read_text()
    longest = draining.longest(settings.Host.model_validate({"health": "127.0.0.1:1"}))
    waited = int(re.search(r"(?m)^TimeoutStopSec=(\d+)$", unit)[1])
    assert waited == longest + shutdown._SECONDS + supervisor._SLACK
    daemon = (ROOT / "edged/src/control/draining.rs").read_text()
    assert f"NOTICE_TIMEOUT: Duration = Duration::from_secs({stopping.NOTICE_SECONDS})" in daemon


@pytest.mark.parametrize(("value", "cause"), [("30", "has no unit"), ("2h", "out of range")])
def test_a_bad_time_is_refused(edgectl, value, cause):
    assert cause in edgectl("serve", "--check", "--stop-timeout", value, status=2)
