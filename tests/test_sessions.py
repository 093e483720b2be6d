"""Routes with `key: session`: the cookie, who may see and set it, and logging in."""

import json
import re
import time

import pytest
from keyed_routes import ACCOUNT, SESSION, ask, callee, caller, who_of
from support import eventually
from tls_keys import client_context, write_pair
from web import Http2, read_head
from websocket_frames import handshake

COOKIE = "edgectl-session-app"
ROUTES = [
    {"path": "/me", "key": "session"},
    {"path": "/h2", "key": "session", "protocol": "h2"},
    {"path": "/cached", "key": "session", "response_headers": {"Cache-Control": "public"}},
    {"path": "/second", "backend": "second", "key": "session"},
    {"path": "/rooms", "key": {"segment": 2}},
    {"path": "/plain", "backend": "plain"},
    {"path": "/login", "backend": "plain", "login_for": "app"},
]
NOT_LOGINS = ["/me", "/h2", "/second", "/rooms/a", "/plain", "/later"]


@pytest.fixture
def site(serve, chain):
    def start(*, isolation="process", before=(), later_group="main", **keys):
        backends = {it: f"chain://{it}" for it in ("second", "plain")}
        later = {"source": "keyed.c", "group": later_group}
        return serve(
            caller(chain, *ROUTES, before=before, after=[later], backends=backends),
            callee(chain, **keys),
            callee(chain, "second"),
            callee(chain, "plain", instance="shared"),
            isolation=isolation,
            workers=2,
        )

    return start


def pair_of(head):
    return head["Set-Cookie"].partition(";")[0]


def max_age_of(head):
    return int(re.search(r"; Max-Age=(\d+)", head["Set-Cookie"])[1])


class Browser:
    """Keeps one cookie, however old. Each request is on a new connection, unless given one."""

    def __init__(self, host, sock=None):
        self.host, self.sock, self.pair = host, sock, None

    def get(self, target="/me", *headers):
        cookie = [f"Cookie: {self.pair}"] * bool(self.pair)
        got = ask(self.sock or self.host.connect(), target, *cookie, *headers)
        self.pair = pair_of(got) if got["Set-Cookie"] else self.pair
        return got


def test_a_cookie_leads_back_to_its_own_instance(site, isolation):
    host = site(isolation=isolation)
    ada, bob = Browser(host), Browser(host)
    first = ada.get()
    attributes = "Path=/; Max-Age=900; HttpOnly; SameSite=Lax"
    assert re.fullmatch(rf"{COOKIE}=\w{{64,}}; {attributes}", first["Set-Cookie"])
    assert first.who.kind == SESSION
    assert re.fullmatch("[0-9a-f]{64}", first.who.key)
    assert bob.get().who.key != first.who.key

    second, third = ada.get(), ada.get("/h2")
    assert max_age_of(second) == 30 * 86_400
    assert not third["Set-Cookie"]
    assert (second.who, third.who) == ((2, SESSION, first.who.key), (3, SESSION, first.who.key))
    assert ask(host.connect(), f"/rooms/{first.who.key}").who.visits == 1

    sock = host.connect()
    sock.sendall(handshake("/me"))
    upgraded = read_head(sock)
    assert upgraded.status == 101
    assert pair_of(upgraded).startswith(COOKIE)


def test_a_kept_connection_joins_no_sessions_and_hides_no_renewal(site):
    host = site()
    sock = host.connect()
    assert len({ask(sock, path).who.key for path in ("/me", "/h2") * 3}) == 6
    ada, bob = Browser(host, sock), Browser(host, sock)
    keys = [it.get().who.key for it in (ada, bob)]
    assert [max_age_of(it.get()) for it in (ada, bob)] == [30 * 86_400] * 2
    assert [it.get().who.key for it in (ada, bob) * 3] == keys * 3

    client = Http2(host.connect())
    cookies = [ada.pair, bob.pair, "a=b"] * 5
    streams = [client.start("/me", ("cookie", "c=d"), ("cookie", it)) for it in cookies]
    met = [who_of(client.result(it).body).key for it in streams]
    assert (met[0::3], met[1::3], len(set(met))) == ([keys[0]] * 5, [keys[1]] * 5, 7)


def test_a_cookie_that_the_host_did_not_mint_for_this_backend_is_replaced(site):
    host = site()
    sock = host.connect()
    own, foreign = ask(sock, "/me"), ask(sock, "/second")
    value = pair_of(own).partition("=")[2]
    assert pair_of(foreign).startswith("edgectl-session-second=")
    changed = value[:-1] + ("1" if value[-1] == "0" else "0")
    forged = ["", "a", changed, value[:-2], f'"{value}"', "0" * 5000, "\xe9 <", own.who.key]
    pairs = [f"{COOKIE}={it}" for it in [*forged, pair_of(foreign).partition("=")[2]]]
    for pair in [*pairs, f"{COOKIE.upper()}={value}", f"x{COOKIE}={value}"]:
        got = ask(sock, "/me", f"Cookie: {pair}")
        assert (got.who.visits, max_age_of(got)) == (1, 900)
        assert pair_of(got) != pair
    assert ask(sock, "/me", f"Cookie: {pair_of(own)}; {pairs[1]}").status == 400
    assert ask(sock, "/me", f"Cookie: {pair_of(own)}; {pair_of(own)}").who.visits == 2


def test_after_tls_the_cookie_is_secure_and_for_this_host_only(site, tmp_path):
    host = site(before=[{"use": "tls", "with": write_pair(tmp_path, "p256")}])
    with client_context().wrap_socket(host.connect()) as sock:
        first = ask(sock, "/me")
        assert pair_of(first).startswith(f"__Host-{COOKIE}=")
        assert first["Set-Cookie"].endswith("; Path=/; Max-Age=900; HttpOnly; SameSite=Lax; Secure")
        assert ask(sock, "/me", f"Cookie: {pair_of(first)}").who.visits == 2
        # Another host of the same domain, or plain HTTP, could have planted this one.
        planted = pair_of(first).removeprefix("__Host-")
        assert ask(sock, "/me", f"Cookie: {planted}").who.visits == 1


def test_no_shared_cache_may_keep_a_cookie_or_mix_sessions_up(site):
    ada = Browser(site())
    public = ["Reply: Cache-Control=public, max-age=60", "Reply: Surrogate-Control=max-age=60"]
    public += ["Reply: CDN-Cache-Control=max-age=60"]
    for path in ("/me", "/cached"):  # the cookie is minted, and then renewed
        got = ada.get(path, *public)
        assert got["Set-Cookie"]
        assert got["Cache-Control"] == "private, no-store"
        assert not got["Surrogate-Control"]
        assert not got["CDN-Cache-Control"]
    got = ada.get("/me", "Reply: Vary=Accept")
    assert (got["Cache-Control"], got.all("Vary")) == ("private", ["Accept", "Cookie"])
    assert ada.get("/me", "Reply: Cache-Control=max-age=5")["Cache-Control"] == "max-age=5"
    assert not ada.get("/plain")["Vary"]


def test_another_site_s_form_cannot_replace_a_session(site):
    sock = site().connect()
    elsewhere = ["Sec-Fetch-Site: cross-site", "Origin: http://b.example", "Origin: null"]
    for header in elsewhere:
        got = ask(sock, "/me", header, method="POST")
        assert (got.status, got["Set-Cookie"]) == (403, None)
    for header in ("Sec-Fetch-Site: same-origin", "Origin: http://a.example", "A: b"):
        assert ask(sock, "/me", header, method="POST")["Set-Cookie"]
    assert ask(sock, "/me", elsewhere[0])["Set-Cookie"]  # a link, with which cookies are sent


@pytest.mark.parametrize("later_group", ["main", "own"])
def test_no_backend_or_later_stage_sees_or_sets_a_cookie(site, later_group):
    sock = site(later_group=later_group).connect()
    own = pair_of(ask(sock, "/me"))
    value = own.partition("=")[2]
    forged = ["Edgectl-Session: a", "edgectl_session: a", "EDGECTL.SESSION: a"]
    sent = [f"Cookie: a=1; {own};b=2", f"cookie: __Host-{own}", f"Cookie: {own}; c=3", *forged]
    names = [COOKIE, f"__Host-{COOKIE}", f"__HOST-{COOKIE.upper()}", f"{COOKIE} ", f"={COOKIE}"]
    replies = [f"Reply: Set-Cookie={name}=planted; Path=/me" for name in names]
    replies += [f"Reply: set-cookie2={COOKIE}=planted", "Reply: Edgectl-Session=planted"]
    for path in NOT_LOGINS:
        got = ask(sock, path, *sent, *replies, "Reply: Set-Cookie=theme=dark")
        assert "; ".join(got.all("Seen-Cookie")) == "a=1;b=2; c=3", path
        assert not got.all("Seen-Login"), path
        assert "theme=dark" in got.all("Set-Cookie"), path
        assert "planted" not in str(got.headers), path
        long = ask(sock, path, *sent, method="PUT", body=bytes(200_000))
        assert long.status == 200, path
        assert value not in str(long.all("Seen-Cookie")), path

    got = ask(sock, "/login", *sent, *replies[:-1])
    assert got.all("Seen-Cookie") == ["a=1;b=2", "c=3"]
    assert got.all("Seen-Login") == [value]
    assert not got.all("Set-Cookie")
    assert not ask(sock, "/login", *forged).all("Seen-Login")


def test_a_session_ends_after_its_lifetime_unless_it_is_used(site):
    host = site(session_lifetime="4s", new_session_lifetime="2s")
    regular, once, absent = Browser(host, host.connect()), Browser(host), Browser(host)
    first = [it.get() for it in (once, absent, regular)]
    assert max_age_of(first[0]) == 2
    assert max_age_of(absent.get()) == 4
    until = time.time() + 5
    while time.time() < until:
        assert regular.get().who.key == first[2].who.key
        time.sleep(0.1)
    regular.sock = None  # so the host checks the cookie, which the kept connection has had renewed
    assert regular.get().who.key == first[2].who.key
    assert once.get().who.key != first[0].who.key
    assert absent.get().who.key != first[1].who.key


def test_a_refused_call_sets_no_cookie(site):
    host = site(max_clients=2, pool={"warm": 1})
    sock = host.connect()
    refused = eventually(lambda: (got := ask(sock, "/me")).status != 200 and got)
    assert (refused.status, refused["Set-Cookie"]) == (502, None)


@pytest.mark.parametrize("crash", [False, True])
def test_a_session_outlives_a_restart(site, crash):
    host = site()
    ada = Browser(host)
    key = ada.get().who.key
    host.restart(crash=crash)
    assert ada.get().who == (1, SESSION, key)


def test_a_login_service_binds_browsers_to_an_account(site, edgectl, tmp_path):
    host = site()

    def log_in(browser):
        (tmp_path / "cookie").write_text(browser.get("/login")["Seen-Login"])
        arguments = ["instances", "bind", "app", "ada", "--session", "cookie", "--json"]
        cookie = json.loads(edgectl(*arguments, home=host.home))["cookie"]
        got = browser.get("/login", f"Reply: Edgectl-Session={cookie}")
        assert browser.pair == f"{COOKIE}={cookie}"
        assert not got["Edgectl-Session"]
        assert got["Cache-Control"] == "private, no-store"

    laptop, phone = Browser(host, host.connect()), Browser(host)
    for visits, browser in enumerate((laptop, phone), 1):
        assert browser.get().who.kind == SESSION
        log_in(browser)
        assert browser.get().who == (visits, ACCOUNT, "ada")
    assert ask(host.connect(), "/rooms/ada").who.visits == 1

    for values in (["a; Domain=example"], ["a" * 700], ["a", "b"]):
        got = phone.get("/login", *(f"Reply: Edgectl-Session={it}" for it in values))
        assert (got.status, got["Set-Cookie"]) == (502, None)
    host.wait_for_log("is not just a cookie from `bind`")

    logged_out = laptop.get("/login", "Reply: Edgectl-Session=")
    assert (pair_of(logged_out), max_age_of(logged_out)) == (f"{COOKIE}=", 0)
    assert (laptop.get().who.kind, phone.get().who.kind) == (SESSION, ACCOUNT)


def test_trailers_cannot_set_a_cookie(serve, chain, origin):
    routes = {"path": "/me", "key": "session"}, {"backend": "server", "protocol": "h2"}
    front = caller(chain, *routes, backends={"server": origin.url})
    client = Http2(serve(front, callee(chain), isolation="process").connect())
    stream = client.start("/")
    server = Http2(origin.accept(), is_client=False)
    server.wait(lambda: 1 in server.streams)
    server.frames.send_headers(1, [(":status", "200")])
    server.frames.send_headers(1, [("set-cookie", f"{COOKIE}=a"), ("a", "b")], end_stream=True)
    server.flush()
    assert client.result(stream).trailers == {"a": "b"}
