"""`edgectl reload` as an operator meets it: the command, the agents and their supervisor."""

import http.client
import http.server
import itertools
import json
import os
import random
import secrets
import signal
import socket
import socketserver
import sqlite3
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from authority import HTTP_PORT, HTTPS_PORT, Authority
from devices import Relay, Sensor
from hosts import Traffic, certificate, cli, etcd, health, loopback, registry
from keyed_routes import ask, callee, caller
from reloading import API, Upgradable, descriptors
from support import TIMEOUT, children, eventually, is_alive, is_dropped, repeats, there_and_back
from tls_keys import client_context
from web import request

from edgectl._internal.agent.store.records import FORMAT
from edgectl._internal.client.api import Refused
from edgectl._internal.errors import Mistake

QUICK = ("--watch", "0")
UNCHANGED = "The reload has changed nothing."
PROTOCOL = "from edgectl._internal.agent.reload import protocol\n"
# Each is the code of a broken version, with what the command must then say.
BROKEN_VERSIONS = [
    ("import edgectl.missing", "crashed: ModuleNotFoundError: No module named 'edgectl.missing'"),
    ("def (", "crashed: SyntaxError"),
    ("sys.exit(0)", "ended with status 0"),
    ("sys.exit('no licence')", "ended with status 1: no licence"),
    ("os.kill(os.getpid(), signal.SIGKILL)", "ended by signal 9"),
    ("sys.argv.append('--gone')", "No such option"),
    (f"{PROTOCOL}protocol.VERSIONS = [7]", "reloads by protocol 7, and the running one knows 1"),
    (f"{PROTOCOL}protocol.FORMATS['host.sqlite'] = 1", f"host.sqlite has format {FORMAT}"),
    ("daemon_is('exit 3')", "the new daemon ended with status 3"),
    ("""daemon_is('''echo '{"error": "out of luck"}'; exit 1''')""", "out of luck"),
    ("before('take_over', lambda daemon: daemon.process.kill())", "daemon ended with SIGKILL"),
    ("before('take_over', lambda _: os._exit(9))", "ended with status 9"),
]


@pytest.fixture
def upgradable(tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Upgradable(tmp_path, **settings))


@pytest.fixture
def node(upgradable, version):
    """It serves version.c, and `node.counts()` checks that one client has kept its instance."""
    node = upgradable().start()
    node.cli("deploy", version("one", idle_timeout="1h"))
    client, count = node.client(), itertools.count(1)
    node.counts = lambda: client.request(b"") == f"one {next(count)}".encode()
    assert node.counts()
    return node


def reload(node, *options, status=0, **changes):
    """Reloads with these changes of host.yaml. They are kept only if the reload is to succeed."""
    settings = {key: it for key, it in (node.settings | changes).items() if it is not None}
    node.file.write_text(json.dumps(settings))
    said = node.cli("reload", *options, status=status)
    if status:
        assert UNCHANGED in said
        node.file.write_text(json.dumps(node.settings))
    else:
        node.settings = settings
    return said


@contextmanager
def following(node, *arguments):
    """Runs a command in the background, and gives it with the `lines` that it has printed."""
    with node.background(*arguments) as command:
        command.lines = []
        reader = threading.Thread(target=lambda: command.lines.extend(command.stdout))
        reader.start()
        try:
            yield command
        finally:
            command.kill()
            reader.join()


def is_counting(answers):
    return answers == list(range(1, len(answers) + 1))


def test_100_reloads_under_load_some_with_a_broken_version(upgradable, chain, version):
    node = upgradable().start()
    forever = {"idle_timeout": "1h"}
    for path in (
        version("one", **forever),
        chain("tcp", "tls", "http", "keyed.c", name="web", listen="tcp/8443", **forever),
        callee(chain, **forever),
        caller(chain, {"path": "/rooms", "key": {"segment": 2}}),
    ):
        node.cli("deploy", path)
    udp, operator = node.client(), node.remote("--operator")
    tls = node.enter_context(client_context().wrap_socket(node.socket(8443, socket.SOCK_STREAM)))
    secret_names = (f"name{number % 5}" for number in itertools.count())

    def visit_room():
        with socket.create_connection((node.address, 7000), TIMEOUT) as sock:
            return ask(sock, "/rooms/lobby").who.visits

    def change():
        body = {"set": {next(secret_names): secrets.token_hex(8)}}
        return operator.call("PATCH", "/v1/secrets/default", body)["chains"]

    def resources():
        node.settle()
        pids = node.process.pid, node.agent_pid(), node.api.status()["pid"]
        return [*map(descriptors, pids), len(node.processes())]

    count, failures = repeats(100), 0
    # Each broken version comes once, before a reload that the seed picks.
    broken = dict(zip(random.Random(1).sample(range(count), 12), BROKEN_VERSIONS, strict=True))
    with ExitStack() as stack:
        counters = [
            stack.enter_context(Traffic(visit, 0.02))
            for visit in (
                lambda: int(udp.request(b"").split()[1]),
                lambda: ask(tls).who.visits,
                visit_room,
            )
        ]
        checks = stack.enter_context(Traffic(node.health, 0.05))
        reads = stack.enter_context(Traffic(lambda: len(operator.status()["chains"]), 0.1))
        changes = stack.enter_context(Traffic(change, 0.2))
        before = resources()
        for number in range(count):
            if number in broken:
                code, cause = broken[number]
                node.install(code)
                daemon = node.api.status()["pid"]
                assert cause in reload(node, status=1)
                assert node.api.status()["pid"] == daemon
                node.install()
                failures += 1
            outcome = node.json("reload")
            assert (outcome["ended"], outcome["warnings"]) == ({}, [])
            assert outcome["instances"] >= 3
    for traffic in counters:
        assert is_counting(traffic.answers), [it for it in traffic.answers if type(it) is not int]
    assert (set(checks.answers), set(reads.answers)) == ({"ready"}, {4})
    assert [it for it in changes.answers if it != []] == []

    # A leak of one descriptor or process in each reload would show. Warm pools vary by a few.
    assert resources()[0] == before[0]
    eventually(lambda: all(now < then + 15 for now, then in zip(resources(), before, strict=True)))
    eventually(lambda: all(map(is_alive, node.processes())))
    assert node.api.status()["reloads"] == count
    audit = node.api.get("/v1/audit")
    outcomes = [it["outcome"].partition(":")[0] for it in audit if "/reload" in it["request"]]
    assert sorted(outcomes) == ["refused"] * failures + ["reloaded"] * count
    edits = [it for it in audit if "/secrets" in it["request"]]
    assert len(edits) == len(changes.answers)
    assert {it["source"] for it in edits} == {"127.0.0.1"}
    processes = node.processes()
    node.stop()
    eventually(lambda: not any(map(is_alive, processes)))


def test_settings_and_certificates_are_read_again(upgradable, version, tmp_path):
    node = upgradable(options=["--label", "rack=7"], labels={"rack": "1", "site": "paris"}).start()
    node.cli("deploy", version("one", idle_timeout="1h"))
    node.cli("client", "set", "test", "friend", "127.9.0.1", "--with", "version.word=own")
    client, operator = node.client(), node.remote("--operator")
    assert client.request(b"") == b"one 1"

    (tmp_path / "quotas.yaml").write_text("memory: 123MiB")
    trusted = tmp_path / "old.crt"
    trusted.write_bytes((tmp_path / "api.crt").read_bytes())
    certificate(tmp_path, "api", node.address)
    first, second, old_health = node.address, loopback(), node.settings["health"]
    said = reload(
        node,
        workers=2,
        bind=f"{first},{second}",
        quotas="quotas.yaml",
        labels={"rack": "2", "site": "rome"},
        health=f"{second}:8081",
    )
    assert said.startswith("reloaded: edgectl ")
    status = operator.status()  # it reads the new certificate's file
    assert (status["workers"], status["memory_limit"]) == (2, 123 << 20)
    with pytest.raises(Mistake, match="Give --ca"):
        node.remote("--operator", ca=trusted).status()
    assert node.json("hosts")[0]["labels"] == {"rack": "7", "site": "rome"}
    assert (client.request(b""), node.health()) == (b"one 2", "ready")
    with pytest.raises(ConnectionRefusedError):
        health(old_health)
    node.address = second
    assert node.word() == "one"

    # The new agent manages the versions and subscribers that the old one made.
    node.cli("client", "set", "test", "other", "127.9.0.2", "--with", "version.word=too")
    for source, word in (("127.9.0.1", b"own 1"), ("127.9.0.2", b"too 1")):
        friend = node.socket(source=source)
        friend.send(b"")
        assert friend.recv(99) == word
    node.cli("deploy", version("two", idle_timeout="1h"), *QUICK)
    assert (node.word(), client.request(b"")) == ("two", b"one 3")

    # A draining version stays too, and a port may move to an address that overlaps its own.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    reload(node, health=f"127.0.0.1:{port}", workers=1, api=None)
    reload(node, health=f"0.0.0.0:{port}")
    assert (health(f"{second}:{port}"), client.request(b"")) == ("ready", b"one 4")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((first, API), TIMEOUT)
    node.cli("remove", "test")
    assert node.row() is None


def test_settings_that_are_wrong_or_cannot_change(node, tmp_path):
    (tmp_path / "junk.pem").write_text("junk")
    (tmp_path / "other.key").write_text(secrets.token_hex(32))
    pool = {"etcd": {"endpoints": "http://127.0.0.1:1"}, "registry": {"url": "http://127.0.0.1/a"}}
    same_key = str(node.home / "state/secrets.key")
    taken = node.enter_context(socket.create_server((node.address, 0))).getsockname()[1]
    daemon = node.api.status()["pid"]
    for changes, cause in [
        ({"workers": "many"}, "edge.yaml:1"),
        ({"api": node.settings["api"] | {"cert": "junk.pem"}}, "junk.pem"),
        ({"health": f"{node.address}:{taken}"}, "`health` cannot listen"),
        ({"name": "other"}, "cannot change `name`, from `edge` to `other`"),
        ({"secrets_key": "other.key"}, "cannot change the key in `secrets_key`"),
        ({"pool": pool, "secrets_key": same_key}, "cannot change `pool.name`, from none"),
        ({"bind": None, "interface": "absent0"}, "cannot change `interface`"),
        ({"bind": "192.0.2.1"}, "192.0.2.1"),  # this machine has no such address
    ]:
        assert cause in reload(node, status=1, **changes)
        assert (node.counts(), node.health(), node.api.status()["pid"]) == (True, "ready", daemon)
    assert "from 1 to 400 seconds" in node.cli("reload", "--timeout", "1h", status=1)
    with pytest.raises(Refused, match="only on its local socket"):
        node.remote("--operator").call("POST", "/v1/reload")
    (node.link / "edgectl").unlink()
    assert "No such file or directory" in reload(node, status=1)
    assert node.counts()


def test_a_version_that_hangs_is_killed_with_its_daemon(upgradable, version):
    node = upgradable()
    node.install("import edgectl._internal.agent.reload.predecessor as it; it._SWITCH_LIMIT = 1")
    node.start().cli("deploy", version("one"))
    client = node.client()
    assert client.request(b"") == b"one 1"
    node.install("time.sleep(600)")
    said = reload(node, "--timeout", "1s", status=1)
    assert "after 1s, the reload was still waiting for the new edgectl to start" in said
    node.install("before('take_over', lambda daemon: daemon.process.send_signal(signal.SIGSTOP))")
    assert "still waiting for the new daemon to take the clients" in reload(node, status=1)
    node.settle()
    assert client.request(b"") == b"one 2"
    node.cli("deploy", version("two"), *QUICK)
    assert node.word() == "two"


def test_a_deploy_outlasts_a_successor_that_the_daemon_has_not_given_up_yet(node, version):
    folder = os.open(node.home / "run/engine", os.O_PATH)
    node.callback(os.close, folder)
    with socket.socket(socket.AF_UNIX) as successor:
        successor.connect(f"/proc/self/fd/{folder}/reload.sock")
        deploying = node.enter_context(node.background("deploy", version("two"), *QUICK))
        eventually(lambda: node.deployment()["target"])
        time.sleep(0.5)
        assert node.word() == "one"
    assert deploying.wait(8 * TIMEOUT) == 0, deploying.stdout.read()
    assert node.word() == "two"


def test_a_database_is_migrated_only_after_the_commit(node):
    def stored_format():
        node.stop()
        with closing(sqlite3.connect(node.home / "state/host.sqlite")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    newer = "from edgectl._internal.agent.store import records; records.FORMAT += 1\n"
    node.install(f"{newer}before('take_over', lambda _: sys.exit(5))")
    assert "status 5" in reload(node, status=1)
    assert stored_format() == FORMAT
    node.install()
    node.start().install(newer)
    reload(node)
    assert node.word() == "one"
    assert stored_format() == FORMAT + 1


def test_requests_during_a_reload_are_answered_as_their_callers_deserve(node, version, tmp_path):
    tenant = node.remote("--tenant", "acme")
    cli("build", version("two", name="other", listen="udp/7001"), "-o", tmp_path / "two.bundle")
    tag = node.deployment()["tag"]
    with ThreadPoolExecutor(5) as threads:
        with node.waiting_before("commit") as reloading:
            deploying = node.enter_context(node.background("deploy", tmp_path / "two.bundle"))
            held = [
                threads.submit(tenant.call, "PATCH", "/v1/secrets/acme", {"set": {"a": "b"}}),
                threads.submit(tenant.call, "POST", "/v1/tokens", {"tenant": None}),
                threads.submit(node.api.call, "POST", "/v1/reload"),
            ]
            long_poll = threads.submit(node.api.get, "/v1/chains/default/test", after=tag)
            # This connection is the old agent's, and its request comes after the commit.
            context = ssl.create_default_context(cafile=node.pair["cert"])
            late = context.wrap_socket(node.socket(API, socket.SOCK_STREAM), server_hostname="api")
            node.enter_context(late)
            time.sleep(0.5)
            assert (node.counts(), node.health(), node.row("other")) == (True, "ready", None)
            assert not any(it.done() for it in held)
        assert reloading.result()["instances"] == 1
        late.sendall(request("/v1/self", f"Authorization: Bearer {tenant.token}"))
        with closing(http.client.HTTPResponse(late)) as response:
            response.begin()
            assert json.load(response)["tenant"] == "acme"
        held[0].result()
        assert held[1].exception().status == 403
        assert held[2].result()["ended"] == {}
        assert deploying.wait(8 * TIMEOUT) == 0, deploying.stdout.read()
        node.cli("deploy", version("three"), *QUICK)
        assert long_poll.result()["name"] == "test"
    assert [it["name"] for it in tenant.get("/v1/secrets/acme")] == ["a"]
    assert (node.word(7001), node.counts(), node.api.status()["reloads"]) == ("two", True, 2)
    (record,) = [it for it in node.api.get("/v1/audit") if "/secrets/acme" in it["request"]]
    assert (record["tenant"], record["source"]) == ("acme", "127.0.0.1")


def test_a_tenant_s_slow_request_cannot_put_a_reload_off(upgradable):
    node = upgradable()
    node.install("import edgectl._internal.agent.reload.pausing as it; it._TENANT_WAIT = 0.2")
    token = node.start().remote("--tenant", "acme").token
    context = ssl.create_default_context(cafile=node.pair["cert"])
    with context.wrap_socket(node.socket(API, socket.SOCK_STREAM), server_hostname="api") as slow:
        head = f"Host: a\r\nAuthorization: Bearer {token}\r\nContent-Length: 1000000\r\n\r\n"
        slow.sendall(f"PATCH /v1/secrets/acme HTTP/1.1\r\n{head}".encode() + b" " * 900_000)
        eventually(lambda: "/secrets/acme" in node.cli("logs", "--audit"))
        reload(node)
    assert "/secrets/acme: refused: the request was cut short" in node.cli("logs", "--audit")


def test_a_reload_waits_for_a_rollout_s_watch_or_says_that_it_is_too_long(node, version):
    with node.background("deploy", version("two"), "--watch", "1h") as deploying:
        eventually(lambda: time.sleep(0.1) or node.word() == "two")
        said = reload(node, status=1)
        assert "default/test is watched for" in said
        assert "edgectl rollback default/test" in said
        node.cli("rollback", "test")
        assert deploying.wait(8 * TIMEOUT) == 1
    with node.background("deploy", version("three"), "--watch", "2s") as deploying:
        eventually(lambda: time.sleep(0.1) or node.word() == "three")
        reload(node)
        assert deploying.wait(8 * TIMEOUT) == 0, deploying.stdout.read()
    assert (node.word(), node.counts(), node.deployment()["state"]) == ("three", True, "live")


def test_an_interrupted_command_leaves_the_reload_to_finish(node):
    with node.waiting_before("commit", lambda: node.background("reload")) as command, command:
        command.send_signal(signal.SIGINT)
        assert "interrupted, but the reload goes on" in command.stdout.read()
    eventually(lambda: node.api.status()["reloads"] == 1)
    assert "POST /v1/reload: reloaded" in node.cli("logs", "--audit")
    assert node.counts()


@pytest.mark.parametrize(
    ("step", "ending"),
    [("commit", signal.SIGTERM), ("take_over", signal.SIGTERM), ("commit", signal.SIGKILL)],
)
def test_a_signal_during_a_reload_ends_every_process(node, step, ending):
    with node.waiting_before(step) as reloading:
        processes = node.processes()
        node.process.send_signal(ending)
        if step == "commit":
            assert isinstance(reloading.exception(4 * TIMEOUT), Mistake)
        else:  # after `go`, the stop waits for the outcome, and the new host then drains
            time.sleep(0.3)
            assert node.counts()
    assert node.process.wait(8 * TIMEOUT) == (0 if ending == signal.SIGTERM else -ending)
    eventually(lambda: not any(map(is_alive, processes)))
    assert len(node.records("stopping")) == (ending == signal.SIGTERM)
    assert len(node.records("reloaded")) == (step == "take_over")
    if (step, ending) == ("commit", signal.SIGTERM):
        assert "the host is stopping" in node.records("the reload has failed")[0]["error"]
    node.kill()
    assert node.start().word() == "one"


def test_a_new_agent_that_fails_after_the_commit_ends_the_host(node):
    processes = node.processes()
    node.install("before('restore', lambda _: os._exit(7))")
    assert "It had taken over already, so the host ends" in node.cli("reload", status=1)
    assert node.process.wait(4 * TIMEOUT) == 1
    eventually(lambda: not any(map(is_alive, processes)))


def test_the_supervisor_notifies_systemd_reaps_orphans_and_ends_with_its_agent(upgradable):
    node = upgradable()
    name = f"edgectl-{secrets.token_hex(8)}"
    systemd = node.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(f"\0{name}")
    systemd.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    systemd.settimeout(TIMEOUT)
    node.env["NOTIFY_SOCKET"] = f"@{name}"
    node.start()
    message, [(_, _, credentials)], _, _ = systemd.recvmsg(99, 99)
    assert (message, memoryview(credentials).cast("i")[0]) == (b"READY=1", node.process.pid)

    node.install("if not os.fork(): os.setsid(); time.sleep(600)\ntime.sleep(0.2); sys.exit(1)")
    reload(node, status=1)
    (orphan,) = set(children(node.process.pid)) - {node.agent_pid()}
    os.kill(orphan, signal.SIGKILL)
    node.settle()

    processes = node.processes()
    os.kill(node.agent_pid(), signal.SIGKILL)
    assert node.process.wait(4 * TIMEOUT) == 1
    assert node.records("the agent has ended")[0]["status"] == -signal.SIGKILL
    eventually(lambda: not any(map(is_alive, processes)))


def test_followers_and_the_agent_s_counters_go_on(node, tmp_path):
    def said():
        return sum("said by one" in line for line in logs.lines)

    strangers = [node.socket(API, socket.SOCK_STREAM) for _ in range(260)]
    eventually(lambda: node.api.status()["api_connections_dropped"] >= 4)
    for stranger in strangers:
        stranger.close()
    dropped = node.api.status()["api_connections_dropped"]
    client, file = node.client(), tmp_path / "all.pcapng"
    with (
        following(node, "logs", "-f") as logs,
        following(node, "top", "--json", "--interval", "0.1", "-n", "9999") as top,
        following(node, "capture", "test", "-o", file, "-c", "4") as capture,
    ):
        eventually(lambda: capture.lines and top.lines)
        client.request(b"log")
        eventually(lambda: said() == 1 and b"one 1" in file.read_bytes())
        before = file.stat().st_size
        reload(node)
        samples = len(top.lines)
        eventually(lambda: len(top.lines) > samples + 1)
        section_header = file.read_bytes()[:12]
        eventually(lambda: section_header in file.read_bytes()[before:])
        client.request(b"log")
        eventually(lambda: said() == 2)
        assert capture.wait(4 * TIMEOUT) == 0
    assert (said(), capture.lines[-1]) == (2, "4 packets captured, 0 missed\n")
    assert b"one 2" in file.read_bytes()
    assert node.api.status()["api_connections_dropped"] >= dropped
    assert "unknown" not in {it["outcome"] for it in node.api.get("/v1/audit")[:-1]}


def test_a_hub_keeps_its_queue_and_what_it_has_heard(upgradable, tmp_path):
    node, route = upgradable(), "/v1/devices/default/one"
    node.settings["hub"] = f"{node.address}:7100"
    node.start()
    with Sensor(tmp_path) as sensor, Relay((node.address, 7100), sensor.start()) as relay:
        node.cli("device", "add", "one", sensor.chain, sensor.owner, "--address", relay.address)
        node.cli("device", "call", "one", "Water", '{"ml": 1}')
        heard = node.api.get(route)["last_heard"]
        relay.copies = lambda is_reply: 0 if is_reply else 1
        with ThreadPoolExecutor(1) as thread:
            calling = thread.submit(
                node.api.call, "POST", f"{route}/call/Water", {"ml": 5}, wait=25
            )
            eventually(lambda: len(relay.replies) > 1)
            reload(node)
            number = calling.result()["request"]
        assert heard
        assert node.api.get(route)["last_heard"] == heard
        relay.copies = lambda _: 1
        answer = node.api.get(f"{route}/requests/{number}", wait=25)
    assert answer["result"] == {"watered_ml": 6}


def test_an_order_of_a_certificate_finishes_before_the_reload(upgradable, chain, tmp_path):
    name = "a.example.com"
    tls = {"http_port": HTTP_PORT, "acme": {"domains": [name], "email": "me@example.com"}}
    listen = [f"tcp/{HTTPS_PORT}", f"tcp/{HTTP_PORT}"]
    site = chain("tcp", {"use": "tls", "with": tls}, "http", "keyed.c", listen=listen)
    with Authority(tmp_path) as authority:
        node = upgradable(acme=authority.start().settings).start()
        authority.point(name, node)
        with ExitStack() as pause:
            pause.enter_context(authority.paused())
            node.cli("deploy", site)
            eventually(lambda: node.records("ordering a certificate"))
            with node.waiting_before("start_daemon") as reloading:
                pass
            time.sleep(0.5)
        reloading.result()
        eventually(lambda: time.sleep(0.1) or authority.serial(node, name))
        assert (authority.orders, len(node.records("ordering a certificate"))) == (1, 1)


def test_new_required_stages_apply_to_new_clients(nodes, middlebox, wire):
    node = nodes(prefix=wire.prefix(wire.edge), interface="far", uplink="up0", workers=1).start()
    node.status = node.api.status
    server, old = wire.server(), wire.client()
    node.cli("deploy", middlebox("monitor"))
    there_and_back(old, server)
    assert "cannot change `uplink`" in reload(node, status=1, uplink=None)
    wall = middlebox({"use": "firewall", "with": {"rules": [{"action": "drop"}]}}, name="wall")
    reload(node, before=str(wall))
    there_and_back(old, server)
    assert is_dropped(node, wire.client(number=2))
    assert (len(node.row()["older_versions"]), node.deployment()["revision"]) == (1, 1)
    node.cli("remove", "test")
    eventually(lambda: not node.api.status()["memory"])


def test_a_pool_s_host_stays_live_and_refuses_settings_that_lose_the_pool(
    upgradable, version, tmp_path
):
    (tmp_path / "secrets.key").write_text(secrets.token_hex(32))
    address = loopback()
    with etcd(tmp_path, address) as store, registry(tmp_path, address) as bundles:
        pool = {"etcd": {"endpoints": store.start().url}, "registry": {"url": bundles.start().url}}
        node = upgradable(secrets_key="secrets.key", pool=pool).start()
        node.cli("deploy", version("one"))
        client = node.client()
        assert client.request(b"") == b"one 1"
        elsewhere = pool | {"etcd": {"endpoints": f"http://{address}:1"}}
        assert "do not reach the host pool" in reload(node, status=1, pool=elsewhere)

        def states():
            return node.api.get("/v1/hosts")[0]["state"], node.deployment()["state"], node.health()

        with Traffic(states, 0.02) as traffic:
            reload(node, labels={"site": "rome"})
        assert set(traffic.answers) == {("live", "live", "ready")}
        assert (node.json("hosts")[0]["labels"], client.request(b"")) == (
            {"site": "rome"},
            b"one 2",
        )

        # Out of touch, the host still reloads, and serves what it had.
        store.kill()
        eventually(lambda: node.api.status()["problem"])
        reload(node)
        assert (client.request(b""), node.health()) == (b"one 3", "ready")


class FirstRelease(http.server.BaseHTTPRequestHandler):
    """Answers as the agent of release 0.1.0 does to a route that it lacks."""

    def do_POST(self):
        self.send_response(404)
        self.end_headers()
        self.wfile.write(b'{"error": "there is no route POST `/v1/reload`"}')

    def log_message(self, *_):
        pass


def test_a_host_that_cannot_reload_says_so(serve, chain, tmp_path, monkeypatch):
    assert "no host is running" in cli("reload", home=tmp_path, status=1)
    for options in ((), ("--watch",)):
        host = serve(chain("udp", "echo"), isolation="process", workers=1, options=options)
        assert "started by `edgectl run`" in cli("reload", home=host.home, status=1)
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)  # a socket's whole path could be too long
    with socketserver.UnixStreamServer("run/control.sock", FirstRelease) as old:
        threading.Thread(target=old.handle_request, daemon=True).start()
        assert "0.1.0, which cannot reload" in cli("reload", home=tmp_path, status=1)
