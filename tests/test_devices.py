"""A hub, and the devices that it keeps requests for."""

import itertools
import json
import random
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from devices import Relay, Sensor
from hosts import certificate, cli
from support import ROOT, eventually, need, tool

from edgectl._internal.agent.api.handlers import devices
from edgectl._internal.agent.devices import delivery_queue as courier
from edgectl._internal.agent.devices import journal
from edgectl._internal.agent.devices.allow_list import Address, read_range
from edgectl._internal.agent.problems import Problem
from edgectl._internal.caplets.token import Kind, Token
from edgectl._internal.client.api import Refused

PROTO = ROOT / "chains/sensor.proto"
ROUTE = "/v1/devices/default/one"


@pytest.fixture
def hub(nodes, tmp_path):
    node = nodes(workers=1)
    pair, node.polled = certificate(tmp_path, "api", node.address), (node.address, 7100)
    node.settings |= {
        "hub": f"{node.address}:7100",
        "api": {"listen": f"{node.address}:7443", **pair},
    }
    node.remote = {"host": f"https://{node.address}:7443", "ca": pair["cert"]}
    return node.start()


@pytest.fixture
def sensor(tmp_path):
    with Sensor(tmp_path) as sensor:
        yield sensor


@pytest.fixture
def relay(hub, sensor):
    with Relay(hub.polled, sensor) as relay:
        yield relay


def ask(hub, procedure, arguments=None, **query):
    return hub.api.call("POST", f"{ROUTE}/call/{procedure}", arguments or {}, **query)["request"]


def answer(hub, number, poll=lambda: None):
    def has_come():
        poll()
        entry = hub.api.get(f"{ROUTE}/requests/{number}", wait=1)
        return entry if entry["kind"] == "answer" else None

    return eventually(has_come)


def log(hub, kind):
    lines = hub.cli("device", "log", "one", "--json").splitlines()
    return [it for it in map(json.loads, lines) if it["kind"] == kind]


def test_a_device_that_is_awake_is_called_at_once(hub, sensor):
    sensor.start()
    address = "{}:{}".format(*sensor.address)
    adding = ["device", "add", "one", sensor.chain, sensor.owner, "--address", address]
    assert "offers Sensor.Read Sensor.Configure" in hub.cli(
        *adding, "--read", "Read", "--every", "1s"
    )

    def call(*arguments, **more):
        return hub.cli("device", "call", "one", *arguments, **more)

    for _ in range(2):
        assert json.loads(call("Water", '{"ml": 5}', "--key", "a")) == {"watered_ml": 5}
    for arguments, cause in [
        (["Water", '{"ml": 6}', "--key", "a"], "the key was used for another request"),
        (["Water", '{"ml": 5000}'], "failed: a dose is 1 to 1000 ml"),
        (["Read", "--key", "\udcff"], "printable ASCII"),
        (["Watr"], "Did you mean `Sensor.Water`?"),
        (["Water", '{"l": 1}'], "It takes: ml (uint32)."),
        (["Water", "{ml: 1}"], "not JSON"),
    ]:
        assert cause in call(*arguments, status=1)
    assert len(log(hub, "request")) == len(log(hub, "answer")) == 2

    # The owner's own counter runs ahead, which does not hold up the hub.
    direct = ["cap", "call", sensor.owner, address, "--service", sensor.chain]
    assert json.loads(sensor.cli(*direct, "Configure", '{"label": "é"}'))["label"] == "é"
    assert "failed: a dose is" in sensor.cli(*direct, "Water", status=1)
    typo = ["cap", "mint", sensor.chain, "--allow", "Sensor.Raed"]
    assert "Did you mean `Sensor.Read`?" in sensor.cli(*typo, status=1)
    eventually(lambda: any(it["result"]["label"] == "é" for it in log(hub, "reading")))
    reading = log(hub, "reading")[-1]["result"]
    assert (reading["watered_ml"], reading["simulated"]) == (5, True)

    token = hub.cli("token", "create", "--operator").strip()
    said = tool(
        *("curl", "-sS", "--noproxy", "*", "--cacert", hub.remote["ca"], "--oauth2-bearer", token),
        *("-H", "Idempotency-Key: a", "-d", '{"ml": "5"}'),
        f"{hub.remote['host']}{ROUTE}/call/Sensor.Water?wait=5",
    )
    assert json.loads(said)["result"] == {"watered_ml": 5}
    shown = json.dumps(hub.api.get(ROUTE)) + hub.cli("logs", "--audit") + hub.log.read_text()
    assert f"POST {ROUTE}/call/Water" in shown
    stored = b"".join(it.read_bytes() for it in hub.home.glob("state/*.sqlite*"))
    assert b"cap1." not in stored + shown.encode()

    hub.cli("device", "remove", "one")
    assert "has no device `one`" in call("Read", status=1)
    hub.cli(*adding)
    assert json.loads(call("Read", "--wait", "5s"))["watered_ml"] == 5
    sensor.cli("cap", "revoke", sensor.owner, address, sensor.owner)
    assert "is revoked" in call("Water", '{"ml": 1}', status=1)


def test_requests_wait_through_a_crash_and_run_once_over_a_bad_link(hub, sensor, relay):
    sensor.start()
    hub.cli("device", "add", "one", PROTO, sensor.owner, "--read", "Read")
    numbers = [ask(hub, "Water", {"ml": 1}, key=n) for n in range(12)]
    hub.kill()
    hub.start()
    assert ask(hub, "Water", {"ml": 1}, key=3) == numbers[3]
    assert (hub.json("device", "list")[0]["queued"], relay.requests) == (12, [])
    rng = random.Random(1)
    relay.copies = lambda _: rng.choice([0, 1, 1, 1, 2])
    answer(hub, numbers[-1], relay.poll)
    answers = [(it["request"], it["result"]["watered_ml"]) for it in log(hub, "answer")]
    assert answers == list(zip(numbers, range(1, 13), strict=True))
    assert len(relay.requests) > 14
    assert eventually(lambda: relay.poll() or log(hub, "reading"))[0]["result"]["watered_ml"] == 12


def test_a_crash_at_any_point_gives_one_answer_and_no_second_run(hub, sensor, relay):
    sensor.start()
    hub.cli("device", "add", "one", PROTO, sensor.owner, "--address", relay.address)
    cases = [(victim, has_run, "Water") for victim in (hub, sensor) for has_run in (False, True)]
    cases.append((sensor, True, "Configure"))
    random.Random(1).shuffle(cases)
    watered = 0
    for victim, has_run, procedure in cases:
        relay.copies = lambda is_reply, has_run=has_run: int(has_run and not is_reply)
        (seen := relay.replies if has_run else relay.requests).clear()
        number = ask(hub, procedure, {"ml": 1} if procedure == "Water" else {"label": "set"})
        eventually(seen.__len__)
        victim.kill()
        relay.copies = lambda _: 1
        victim.start()
        outcome = answer(hub, number, relay.poll)
        state = answer(hub, ask(hub, "Read"))["result"]
        watered *= victim is hub  # the sensor keeps that in memory
        if procedure == "Configure":
            assert (outcome["outcome"], state["label"]) == ("ok", "set")
        elif victim is sensor and has_run:
            assert (outcome["outcome"], outcome["error"][:15]) == ("interrupted", "it may have run")
        else:
            watered += 1
            assert outcome["result"] == {"watered_ml": watered}
        assert state["watered_ml"] == watered
    assert [it["request"] for it in log(hub, "answer")] == [
        it["request"] for it in log(hub, "request")
    ]


def test_a_board_that_sleeps_is_reached_through_crashes_of_both(hub, tmp_path):
    need(shutil.which("qemu-system-arm"), "a board needs qemu-system-arm")
    sleep = f"{{hub: '{hub.address}:7100', every: 500ms, awake: 100ms}}"
    with Sensor(tmp_path, "--board", "mps2-an386", sleep=sleep) as board:
        hub.cli("device", "add", "one", PROTO, board.owner, "--read", "Read")
        first = ask(hub, "Configure", {"label": "é", "offset_millicelsius": -5000})
        board.start()
        assert answer(hub, first)["result"] == {"label": "é", "offset_millicelsius": -5000}
        reading = eventually(lambda: log(hub, "reading"))[0]["result"]
        assert 13_000 <= reading["millicelsius"] <= 19_000
        rng, watered = random.Random(1), 0
        for victim in (hub, board):
            numbers = [ask(hub, "Water", {"ml": 1}) for _ in range(40)]
            hub.api.get(f"{ROUTE}/requests/{numbers[rng.randrange(10)]}", wait=5)
            victim.kill()
            victim.start()
            answer(hub, numbers[-1])
            answers = log(hub, "answer")[-40:]
            assert [it["request"] for it in answers] == numbers
            totals = [it["result"]["watered_ml"] for it in answers if it["outcome"] == "ok"]
            assert len(totals) >= 40 - (victim is board)
            # The total starts again with the board. A second run would make it skip.
            steps = itertools.pairwise([watered, *totals])
            assert [new for old, new in steps if new != old + 1] in ([], [1] * (victim is board))
            watered = totals[-1]


def test_a_tenant_reaches_only_its_own_devices_where_it_was_granted(hub, sensor, relay):
    def tenant(name, *grants):
        token = hub.cli("token", "create", "--tenant", name, *grants).strip()
        return lambda *words, **more: cli("device", *words, token=token, **hub.remote, **more)

    ip, port = relay.front.getsockname()
    acme, rival = tenant("acme", "--device", relay.address), tenant("rival")
    adding = ["add", "one", PROTO, sensor.owner]
    assert "token with --device PREFIX" in rival(*adding, status=1)
    for address in (f"{ip}:{port ^ 1}", f"{hub.address}:{port}", f"[::ffff:{hub.address}]:{port}"):
        assert "was not granted" in acme(*adding, "--address", address, status=1)
    acme(*adding)
    acme("call", "one", "Read", "--wait", "0s")
    assert json.loads(rival("list", "--json")) == []
    for words in (["call", "one", "Read"], ["log", "one"], ["remove", "one"], adding):
        assert "is for tenant rival" in rival(*words, "--tenant", "acme", status=1)

    with Relay(hub.polled, sensor) as elsewhere:
        elsewhere.poll()
        relay.poll()
        eventually(lambda: relay.requests)
        start = time.monotonic()
        for _ in range(200):
            relay.poll()
            time.sleep(0.002)
        eventually(lambda: "it does not answer" in acme("list"))
        assert len(relay.requests) <= courier.UNVERIFIED_POLL_BURST + time.monotonic() - start + 1
        assert elsewhere.requests == []


def test_a_change_of_a_device_loses_nothing_and_the_queue_is_bounded(hub, sensor, relay, tmp_path):
    def add(name, token, *options, proto=PROTO, **more):
        return hub.cli("device", "add", name, proto, token, *options, **more)

    owner = Token.parse(sensor.owner.read_text())
    reader, other = (owner.derive([(Kind.CAPABILITY, it)]).text() for it in (b"Sensor.Read", b"A"))
    assert "allows none" in add("one", other, status=1)
    assert "does not have `Sensor.Water`" in add("one", reader, "--read", "Water", status=1)
    add("one", reader)
    assert "registered as default/one" in add("two", reader, status=1)
    assert "does not have" in hub.cli("device", "call", "one", "Water", status=1)

    add("one", sensor.owner)
    sent, unsent = (ask(hub, "Water", {"ml": 1}) for _ in range(2))
    relay.poll()
    eventually(lambda: relay.requests)
    (changed := tmp_path / "sensor.proto").write_text(PROTO.read_text().replace("ml =", "l ="))
    assert "2 requests wait" in add("one", sensor.owner, proto=changed, status=1)
    add("one", sensor.owner, "--read", "Read")
    assert log(hub, "answer") == []
    add("one", owner.derive().text())
    assert [(it["request"], it["outcome"]) for it in log(hub, "answer")] == [(sent, "interrupted")]
    assert hub.api.get(f"{ROUTE}/requests/{unsent}")["kind"] == "request"

    for _ in range(devices.MAX_QUEUE - 1):
        ask(hub, "Read")
    with pytest.raises(Refused, match="256 requests wait"):
        ask(hub, "Read")
    assert "requests dropped: 256" in hub.cli("device", "remove", "one")


def test_the_log_drops_its_oldest_but_no_request_that_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_LOG", 2000)
    kept, counters = journal.Journal(tmp_path), []
    with closing(kept._sql):
        for n in range(40):
            kept.enqueue("a", {"key": f"k{n}"}, b"")
        assert len(kept.page("a", 0)) == 40
        for n in range(40):
            assert kept.latest("a", f"k{n}")["kind"] == "request"
            first = kept.issue(kept.first("a"), b"token", now=1000 - n)  # the clock steps back
            counters.append(first.counter)
            kept.answer("a", first, {"outcome": "ok"})
            assert kept.latest("a", f"k{n}") == kept.latest("a", n + 1) != None  # noqa: E711
        assert counters == list(range(1000, 1040))
        assert 1800 < sum(map(len, kept.page("a", 0))) < 2200
        assert kept.latest("a", "k0") is None
    with closing(sqlite3.connect(kept.path)) as sql:
        sql.execute("PRAGMA user_version = 2")
    with pytest.raises(Problem, match="has format 2"):
        journal.Journal(tmp_path)


@pytest.mark.parametrize(
    ("granted", "inside", "outside"),
    [
        ("198.18.0.0/24", "[::ffff:198.18.0.9]:1", "198.18.1.0:1"),
        (" 198.18.0.7:7000-7001", "198.18.0.7:7001", "198.18.0.7:7002"),
        ("2001:db8::/32", "[2001:db8::1]:9", "198.18.0.7:9"),
        ("[::/0]:7,9", "[::1]:9", "[::ffff:127.0.0.1]:9"),
    ],
)
def test_a_grant_covers_what_it_says(granted, inside, outside):
    ranges = [read_range(read_range(granted))]
    assert Address.parse(inside).is_within(ranges)
    assert not Address.parse(outside).is_within(ranges)
