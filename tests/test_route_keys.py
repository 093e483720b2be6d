"""Routes whose `key` is a name: which instance a request meets, and on which connection."""

import random
import urllib.parse

import pytest
from keyed_routes import NAME, NONE, ask, callee, caller, who_of
from routing import HTTP
from support import eventually
from web import Http2
from websocket_frames import TEXT, WebSocket, frame

ROUTES = [
    {"path": "/rooms", "key": {"segment": 2}},
    {"path": "/header", "key": {"header": "X-Room"}},
    {"path": "/cookie", "key": {"cookie": "room"}},
    {"path": "/h2", "key": {"segment": 2}, "protocol": "h2", "strip_prefix": True},
    {"path": "/none"},
]


@pytest.fixture
def rooms(serve, chain):
    def start(*, isolation="process", app=(), **keys):
        chains = caller(chain, *ROUTES, **keys), callee(chain, **dict(app))
        return serve(*chains, isolation=isolation, workers=2)

    return start


def test_each_source_of_a_name_leads_to_the_same_instance(rooms, isolation):
    host = rooms(isolation=isolation)
    sock = host.connect()
    assert ask(sock, "/rooms/lobby").who == (1, NAME, "lobby")
    assert ask(sock, "/rooms/other/lobby?x").who == (1, NAME, "other")
    assert ask(sock, "/header", "x-room: lobby").who == (2, NAME, "lobby")
    assert ask(sock, "/cookie", "Cookie: a=b; room=lobby;Room=x").who == (3, NAME, "lobby")
    assert ask(sock, "/h2/lobby").who == (4, NAME, "lobby")
    assert ask(host.connect(), "/rooms/lobby", method="PUT", body=bytes(200_000)).who.visits == 5

    websocket = WebSocket(sock, "/rooms/other")
    websocket.send(frame(TEXT, b"who"))
    assert who_of(websocket.text().encode()) == (2, NAME, "other")


def test_an_odd_key_stays_plain_text_or_is_refused(rooms):
    sock = rooms().connect()
    names = {
        ("//%72ooms//a//b",): "a",
        ("/rooms/A?b/c",): "A",
        ("/rooms/a/b%2Fc",): "a",
        ("/rooms/a%20b+%3F%23%252F",): "a b+?#%2F",
        ("/rooms/%C3%A9%F0%9F%98%80%C2%A0",): "é😀\xa0",
        ("/rooms/...",): "...",
        ("/rooms/a;b\\c",): "a;b\\c",
        ("/rooms/session:abc",): "session:abc",
        ("/rooms/" + "%61" * 256,): "a" * 256,
        ("http://a.example/rooms/far",): "far",
        ("/header", "X-Room: ../../etc/passwd"): "../../etc/passwd",
        ("/header", "X-Room: %41, b", "X-ROOM: %41, b"): "%41, b",
        ("/header", "X-Room: account:alice"): "account:alice",
        ("/cookie", 'Cookie: ;; room = "a=b" '): '"a=b"',
        ("/cookie", "Cookie: broom=x; x=room=y", "Cookie: room=z; room=z"): "z",
    }
    assert {it: ask(sock, *it).who[1:] for it in names} == {
        it: (NAME, name) for it, name in names.items()
    }
    refused = {
        ("/rooms",): (404, "ends before its key"),
        ("/rooms//?a",): (404, "ends before its key"),
        ("/rooms/a%2Fb",): (400, "escaped slash"),
        ("/rooms%2fa",): (400, "escaped slash"),
        ("/rooms/%2e%2e",): (400, "`..` segment"),
        ("/rooms/" + "a" * 257,): (400, "longer than 256"),
        ("/rooms/" + "a" * 7000,): (400, "longer than 256"),
        ("/rooms/%C3",): (400, "not UTF-8"),
        ("/rooms/%C0%AF",): (400, "not UTF-8"),
        ("/rooms/%ED%A0%80",): (400, "not UTF-8"),
        ("/rooms/a%0Ab",): (400, "control character"),
        ("/rooms/%7F",): (400, "control character"),
        ("/rooms/%C2%9B",): (400, "control character"),
        ("/header", "X_Room: a"): (400, "header is missing"),
        ("/header", "X-Room: "): (400, "is empty"),
        ("/header", "X-Room: a\tb"): (400, "control character"),
        ("/header", "X-Room: a", "X-Room: b"): (400, "given twice"),
        ("/cookie", "Cookie: Room=a"): (400, "cookie is missing"),
        ("/cookie", "Cookie: room="): (400, "is empty"),
        ("/cookie", "Cookie: room=a", "Cookie: room=b"): (400, "given twice"),
    }
    for arguments, (status, reason) in refused.items():
        got = ask(sock, *arguments)
        assert got.status == status, arguments
        assert reason in got.body.decode(), arguments


def test_the_stage_and_the_host_agree_on_what_a_name_is(rooms):
    sock, chance = rooms().connect(), random.Random(1)
    pieces = [b"a", b"%", b" ", b"\x1f", b"\x7f", b"\x80", b"\x9f", b"\xa0", b"\xbf", b"\xc2"]
    pieces += [b"\xe0", b"\xed", b"\xf0", b"\xf4", b"\x90", "é".encode(), "😀".encode()]
    for _ in range(500):
        name = b"".join(chance.choices(pieces, k=chance.randint(1, 3)))
        got = ask(sock, "/rooms/" + urllib.parse.quote(name))
        text = name.decode(errors="replace")
        is_valid = not any(it < " " or "\x7f" <= it <= "\x9f" or it == "\ufffd" for it in text)
        assert (got.status, got.who and got.who.key) == ((200, text) if is_valid else (400, None))


@pytest.mark.parametrize(
    ("instance", "group"), [("per-flow", "main"), ("shared", "main"), ("shared", "own")]
)
def test_no_request_takes_the_connection_of_another_key_or_client(rooms, instance, group):
    host, chance = rooms(instance=instance, group=group), random.Random(2)
    addresses = ["127.1.2.3", "127.1.2.3", "127.1.2.4"]
    clients = [Http2(host.connect(address=it)) for it in addresses]
    names = ["a", "aa", "A", "b", *map(str, range(8))]
    for _ in range(15):
        client = chance.choice(clients)
        wanted = chance.choices(names, k=20)
        streams = [client.start(f"/{chance.choice(['rooms', 'h2'])}/{it}") for it in wanted]
        for name, stream in zip(wanted, streams, strict=True):
            got = client.result(stream)
            assert who_of(got.body).key == name
            peer = got.headers["client-address"], int(got.headers["client-port"])
            assert peer == client.sock.getsockname()


def test_a_connection_is_kept_for_its_key_but_not_for_long(rooms):
    sock = rooms().connect()

    def opened():
        return int(ask(sock, "/rooms/a")["Opened"].split()[0])

    assert eventually(lambda: opened() == opened())
    first = opened()
    assert eventually(lambda: opened() > first)  # although it is never idle for long


def test_a_walk_through_many_keys_piles_up_no_connections(rooms):
    host = rooms(backends={"app": {"url": "chain://app", "max_connections": 24}})
    sock = host.connect()
    for number in range(600):
        assert ask(sock, f"/rooms/{number % 100}").who == (
            1 + number // 100,
            NAME,
            str(number % 100),
        )


def test_a_callee_that_is_not_keyed_ignores_the_key(rooms):
    host = rooms(instance="shared", app={"instance": "per-client"})
    one, other = host.connect(), host.connect()
    assert [ask(it, "/rooms/a").who for it in (one, other, one)] == [
        (1, NONE, ""),
        (1, NONE, ""),
        (2, NONE, ""),
    ]


def test_a_call_that_cannot_be_made_gets_a_502_and_a_log_line(serve, chain):
    routes = {"path": "/gone", "backend": "old", "key": {"segment": 2}}, {"path": "/none"}
    front = caller(chain, *routes, backends={"old": "chain://absent"})
    host = serve(front, callee(chain), isolation="process")
    sock = host.connect()
    assert ask(sock, "/gone/a").status == 502
    assert "absent" in host.wait_for_log("not deployed")["text"]
    assert ask(sock, "/none").status == 502
    host.wait_for_log("no key")
    assert "front calls chain://app without a key" in (host.home / "stderr").read_text()


def test_fetch_takes_a_key(serve, chain, origin):
    backends = {"app": "chain://app", "server": origin.url}
    front = chain("tcp", HTTP, "fetcher.c", name="front", listen="tcp/7000", backends=backends)
    host = serve(front, callee(chain), isolation="process")
    sock = host.connect()
    got = [ask(sock, "/", f"Fetch-Key: {it}").who for it in "aba"]
    assert got == [(1, NAME, "a"), (1, NAME, "b"), (2, NAME, "a")]
    assert ask(sock, "/").status == 502  # and not the answer of a kept connection's key
    assert ask(sock, "/", "Fetch-Key: a~b").status == 500
    host.wait_for_log("the key has a control character")
    assert ask(sock, "/", "Fetch-Key: a", "Fetch-Backend: server").status == 500
    host.wait_for_log("only for a chain:// backend")
