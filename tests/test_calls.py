"""Calls between chains, as the host carries them: who can reach which instance, and with what."""

import hashlib
import random
import select
import socket
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SERVICE, TIMEOUT, eventually, exchange, read

NONE, NAME, SESSION, ACCOUNT = range(4)
Who = namedtuple("Who", "visits address kind key")


class Line:
    """A client of relay.c."""

    def __init__(self, sock, *commands):
        self.sock = sock
        self.address, self.cookie, self.max_age = sock.getsockname()[0], None, None
        self.send(*commands)

    def send(self, *commands):
        self.sock.sendall(b"".join(it.encode(errors="surrogateescape") + b"\n" for it in commands))

    def readline(self):
        with self.sock.makefile("rb", buffering=0) as file:
            return file.readline().decode()

    def who(self):
        """The answer of the instance at the far end, or None if there is none."""
        try:
            self.send("who")
            line = self.readline()
        except ConnectionError:
            return None
        if line.startswith("cookie"):
            _, max_age, self.cookie = line.split()
            self.max_age, line = int(max_age), self.readline()
        if not line:
            return None
        visits, address, kind, key = line[:-1].split(" ", 3)
        return Who(int(visits), address, int(kind), key)

    def close(self):
        self.sock.close()


@pytest.fixture
def relay(chain):
    """Writes a chain of relay.c, whose backends have the names of their chains."""

    def write(name, *callees, instance="per-key", **keys):
        backends = {it: f"chain://{it}" for it in callees} or None
        stages = ("tcp", "relay.c") if keys.setdefault("listen", None) else ("relay.c",)
        keys = {"isolation": "process", "backends": backends, **keys}
        return chain(*stages, name=name, instance=instance, **keys)

    return write


@pytest.fixture
def front(relay):
    return lambda *callees, **keys: relay(
        "front", *callees, **{"listen": "tcp/7000", "instance": "per-flow", **keys}
    )


def dial(host, *commands, **where):
    return Line(host.connect(7000, **where), *commands)


def status(host, name):
    return next(it for it in host.status()["chains"] if it["name"] == name)


def test_a_key_has_one_instance_whichever_worker_its_callers_are_on(serve, front, relay, isolation):
    host = serve(front("app", isolation=isolation), relay("app", isolation=isolation), workers=2)
    keys = ["a", "A", "../a", "a b", "é" * 128, "session:a"]
    lines = [(key, dial(host, f"call app {NAME} {key}")) for _ in range(10) for key in keys]
    with ThreadPoolExecutor(len(lines)) as pool:
        answers = list(pool.map(lambda it: it[1].who(), lines))
    for (key, line), who in zip(lines, answers, strict=True):
        assert who[1:] == (line.address, NAME, key)
    assert sorted((it.key, it.visits) for it in answers) == sorted(
        (key, visits) for key in keys for visits in range(1, 11)
    )
    assert status(host, "app")["started"] == len(keys)
    assert host.status()["packet_path_allocations"] == 0


def test_a_call_loses_nothing_and_slows_its_sender(serve, front, relay):
    host = serve(front("app"), relay("app", "app"), workers=2)
    data = random.Random(1).randbytes(4 << 20)
    for key in "abcd":
        line = dial(host, f"call app {NAME} {key}", f"call app {NAME} {key}{key}", "echo")
        assert exchange(line.sock, data) == data

    deaf = dial(host, f"call app {NAME} a", "echo").sock
    deaf.setblocking(False)
    for _ in range(1000):
        if not select.select([], [deaf], [], 1)[1]:
            break
        deaf.send(data[: 1 << 16])
    else:
        pytest.fail("a client that reads nothing has sent 64 MB")
    assert dial(host, f"call app {NAME} a").who().visits == 1
    assert status(host, "app")["crashed"] == host.status()["packet_path_allocations"] == 0


def test_a_front_in_packet_mode_calls_too(serve, front, relay, link):
    address = [SERVICE[4]]
    listening = relay("listening", instance="shared", listen="tcp/7001", address=address)
    caller = front("app", "listening", address=address)
    host = serve(caller, relay("app"), listening, workers=2, **link.serving)
    for visits in (1, 2):
        line = Line(link.connect(7000), f"call app {NAME} a")
        assert line.who() == (visits, line.address, NAME, "a")
    assert Line(link.connect(7000), f"call listening {NONE}").who() is None
    host.wait_for_log("chain listening takes no calls, since it needs packets")


def test_after_a_deploy_a_key_moves_once_its_connections_have_closed(node, front, relay):
    def call(key):
        return Line(node.socket(kind=socket.SOCK_STREAM), f"call app {NAME} {key}")

    node.cli("deploy", front("app"))
    assert call("busy").who() is None
    node.cli("deploy", relay("app", idle_timeout="10m"))
    busy, quiet = call("busy"), call("quiet")
    assert busy.who().visits == quiet.who().visits == 1
    quiet.close()

    node.cli("deploy", relay("app", idle_timeout="11m"), "--drain", "10m")
    eventually(lambda: node.row("app")["instances"] == 1)
    joiner = call("busy")
    assert (call("quiet").who().visits, joiner.who().visits) == (1, 2)
    busy.close()
    joiner.close()
    eventually(lambda: not node.row("app")["older_versions"])
    last = call("busy")
    assert last.who().visits == 1

    node.cli("remove", "app")
    assert read(last.sock) == b""
    assert call("busy").who() is None


def test_a_call_that_waits_through_a_deploy_starts_no_instance_of_the_old_version(
    node, front, relay
):
    def call(key):
        return Line(node.socket(kind=socket.SOCK_STREAM), f"call app {NAME} {key}")

    keys = {"pool": {"warm": 1, "max": 1}, "cpu_limit": "1m"}
    node.cli("deploy", front("app"))
    node.cli("deploy", relay("app", idle_timeout="10m", **keys))
    assert exchange(call("parked").sock, b"who\n").startswith(b"1 ")
    hog = call("hog")
    assert hog.who()
    hog.send("spin")
    eventually(lambda: node.row("app")["preemptions"] > 10)

    waiting = call("parked")
    node.cli("deploy", relay("app", idle_timeout="11m", **keys), "--drain", "10m")
    assert waiting.who().visits == 1
    node.cli("remove", "app")


def test_an_instance_that_always_has_a_call_to_serve_still_ends(node, front, relay):
    node.cli("deploy", front("app"))
    node.cli("deploy", relay("app", "app"))
    line = Line(node.socket(kind=socket.SOCK_STREAM), f"call app {NAME} a", "bounce app")
    eventually(lambda: node.row("app")["messages_in"] > 100)
    node.cli("instances", "end", "app", "a")
    assert read(line.sock) == b""
    assert node.row("app")["crashed"] == 0


def test_a_parked_callee_wakes_with_its_state(serve, front, relay):
    host = serve(front("app"), relay("app", pool={"warm": 1, "max": 2}), workers=2)
    lines = [dial(host, f"call app {NAME} {number}") for number in range(20)]
    for visits in (1, 2, 3):
        assert [line.who().visits for line in lines] == [visits] * len(lines)
    assert status(host, "app")["woken"] >= len(lines)


def test_the_close_of_an_idle_call_wakes_no_instance_and_comes_with_the_next_call(
    serve, front, relay
):
    host = serve(front("app"), relay("app", idle_timeout="10m"), workers=2)
    line = dial(host, "quiet", f"call app {NAME} a")
    assert line.who()
    eventually(lambda: status(host, "app")["parked"] == 1)
    line.close()
    eventually(lambda: host.status()["tenants"][0]["connections"] == 0)
    assert status(host, "app")["woken"] == 0
    line = dial(host, f"call app {NAME} a")
    assert line.who().visits == 2
    line.send("closes")
    assert line.readline() == "1\n"


def test_a_callee_that_is_not_keyed_ignores_the_key(serve, front, relay):
    kinds = {"shared": [1, 2, 3], "per-client": [1, 2, 1], "per-flow": [1, 1, 1]}
    callees = [relay(kind, instance=kind) for kind in kinds]
    listening = relay("listening", instance="shared", listen="tcp/7001")
    host = serve(front(*kinds, "listening"), *callees, listening, workers=2)
    for callee, visits in {**kinds, "listening": [1, 2, 3]}.items():
        calls = zip("abc", ["127.1.2.3", "127.1.2.3", "127.1.2.4"], strict=True)
        answers = [dial(host, f"call {callee} {NAME} {key}", address=at).who() for key, at in calls]
        assert [it.visits for it in answers] == visits
        assert answers[2][1:3] == ("127.1.2.4", NONE)


def test_a_crash_ends_only_its_own_key_s_calls(serve, front, relay):
    host = serve(front("app"), relay("app"), workers=2)
    first, second, other = (dial(host, f"call app {NAME} {key}") for key in "aab")
    assert [it.who().visits for it in (first, second, other)] == [1, 2, 1]
    first.send("crash")
    assert read(second.sock) == b""
    assert other.who().visits == 2
    assert dial(host, f"call app {NAME} a").who().visits == 1


def test_a_front_that_is_taken_over_reaches_no_other_session(serve, front, relay):
    host = serve(front("app", "other"), relay("app"), relay("other"), workers=2)
    victim = dial(host, f"call app {SESSION}")
    own = victim.who()
    assert (own.kind, victim.max_age) == (SESSION, 900)
    assert own.key == hashlib.sha256(bytes.fromhex(victim.cookie)[18:34]).hexdigest()

    # The attacker knows the hash, as a callee or an operator might, but not the cookie.
    named = dial(host, f"call app {NAME} {own.key}").who()
    assert (named.visits, named.kind) == (1, NAME)
    with_other_tag = victim.cookie[:-32] + "0" * 32
    for guess in (own.key, with_other_tag, victim.cookie[:-2], victim.cookie + "00" * 400):
        line = dial(host, f"call app {SESSION} {guess}")
        who = line.who()
        assert who.key != own.key
        assert line.cookie
    assert dial(host, f"call other {SESSION} {victim.cookie}").who().key != own.key
    for kind in (NONE, ACCOUNT, 4, 255):
        assert dial(host, f"call app {kind} {own.key}").who() is None

    again = dial(host, f"call app {SESSION} {victim.cookie}")
    assert again.who()._replace(address=own.address) == own._replace(visits=2)
    assert again.max_age == 30 * 24 * 3600
    assert own.key not in str(host.logs())
    assert victim.cookie not in str(host.logs())


def test_an_app_that_is_taken_over_passes_on_only_its_own_key(serve, front, relay):
    host = serve(front("app"), relay("app", "app", "second"), relay("second"), workers=2)
    victim = dial(host, f"call app {SESSION}", f"call second {NONE}")
    own = victim.who()
    assert (own.kind, own.address) == (SESSION, victim.address)
    assert dial(host, f"call app {SESSION} {victim.cookie}").who().key == own.key

    attacker = f"call app {SESSION}"
    assert dial(host, attacker, f"call second {NONE} {own.key}").who().key != own.key
    assert dial(host, attacker, f"call app {SESSION} {victim.cookie}").who() is None
    host.wait_for_log("cannot connect to backend app: only a per-flow chain may use sessions")


def test_a_session_that_is_passed_on_gets_the_callee_s_whole_lifetime(serve, front, relay):
    host = serve(front("app"), relay("app", "second"), relay("second", session_lifetime="2h"))
    assert dial(host, f"call app {SESSION}", f"call second {NONE}").who()
    (first,), (second,) = host.instances("app"), host.instances("second")
    assert second["expires"] - first["expires"] in (7200 - 900, 7200 - 899)


def test_a_chain_is_called_only_by_those_of_its_tenant_that_name_it(serve, front, relay):
    host = serve(front("app"), relay("app", tenant="neighbour"), relay("unnamed"))
    assert dial(host, f"call app {NAME} a").who() is None
    host.wait_for_log("cannot connect to backend app: chain app is not deployed on this host")
    for backend in ("unnamed", "neighbour/app"):
        assert dial(host, f"call {backend} {NAME} a").who() is None
    host.wait_for_log("a backend that the chain does not declare")
    assert status(host, "app")["started"] == status(host, "unnamed")["started"] == 0


def test_a_bad_key_is_refused(serve, front, relay):
    host = serve(front("app"), relay("app"))
    for key in ("", "a" * 257, "a\tb", "\udcff", "\x85"):
        assert dial(host, f"call app {NAME} {key}").who() is None
    assert status(host, "app")["started"] == 0


def test_a_caller_can_give_only_the_address_of_its_own_clients(serve, front, relay):
    host = serve(front("app", instance="per-client"), relay("app", instance="shared"))
    victim = dial(host, "who")
    assert victim.who()
    for conn in (0, 1, 2, 1 << 30):
        line = dial(host, f"as {conn} app")
        assert line.who().address == line.address != victim.address


def test_a_shared_caller_gives_each_client_s_own_address(serve, front, relay):
    host = serve(front("app", instance="shared"), relay("app"))
    lines = [dial(host) for _ in range(3)]
    assert all(line.who() for line in lines)
    for line in lines:
        line.send(f"call app {NAME} a")
        assert line.who().address == line.address


def test_a_call_for_no_client_reaches_no_client_s_instance(serve, front, relay):
    host = serve(front("app", instance="shared"), relay("app", instance="per-client"))
    line = dial(host, "as 999 app")
    assert line.who().address == "0.0.0.0" != line.address


@pytest.mark.parametrize("instance", ["per-key", "shared", "per-flow"])
def test_a_loop_of_calls_is_stopped(serve, front, relay, instance):
    host = serve(front("app"), relay("app", "app", instance=instance), workers=2)
    for _ in range(2):
        assert read(dial(host, "loop app").sock) == b"." * 9
    host.wait_for_log("calls are nested over 8 deep")
    assert dial(host, f"call app {NAME} a", f"call app {NAME} b").who()


def test_a_callee_gets_its_caller_s_deadline(serve, front, relay):
    def deadlines(name):
        row = status(host, name)
        return row["deadlines_met"], row["deadlines_missed"]

    callers = [
        front("app", deadline="50s"),
        relay("hurried", "app", listen="tcp/7001", instance="per-flow", deadline="1us"),
        relay("easy", "app", listen="tcp/7002", instance="per-flow"),
    ]
    host = serve(*callers, relay("app", "last"), relay("last"))
    path = (f"call app {NAME} a", f"call last {NONE}")
    assert Line(host.connect(7002), *path).who()
    assert deadlines("app") == deadlines("last") == (0, 0)
    assert dial(host, *path).who()
    eventually(lambda: deadlines("last")[0] > 0)
    assert deadlines("last")[1] == 0
    assert Line(host.connect(7001), *path).who()
    eventually(lambda: deadlines("last")[1] > 0)


def test_new_sessions_leave_room_for_clients_that_have_cookies(serve, front, relay):
    app = relay("app", max_clients=8, idle_timeout="1s")
    host = serve(front("app"), app, workers=2)
    known = dial(host, f"call app {SESSION}")
    key = known.who().key
    known.close()
    eventually(lambda: status(host, "app")["expired"] == 1)

    flood = [dial(host, f"call app {SESSION}") for _ in range(12)]
    with ThreadPoolExecutor(len(flood)) as pool:
        assert sum(bool(it) for it in pool.map(Line.who, flood)) == 6
    assert status(host, "app")["drops"]["max_clients"] == 6
    assert dial(host, f"call app {SESSION} {known.cookie}").who().key == key


def test_calls_give_back_all_that_they_hold(serve, chain, relay):
    backends = {"app": {"url": "chain://app", "max_connections": 16}}
    caller = relay("front", listen="tcp/7000", instance="per-flow", backends=backends)
    host = serve(caller, relay("app", idle_timeout="1s"), workers=2)
    seeded = random.Random(2)
    for number in range(120):
        line = dial(host, f"call app {NAME} {number % 5}")
        assert line.who()
        line.send(seeded.choice(["echo", "who", "echo\n" + "x" * 100_000]))
        if seeded.random() < 0.5:
            line.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
        line.close()
    eventually(
        lambda: status(host, "app")["instances"] == status(host, "front")["instances"] == 0,
        6 * TIMEOUT,
    )
    assert host.status()["packet_path_allocations"] == 0
