"""What `edgectl check` says of per-key chains, chain:// backends, and the keys of routes."""

import re

import pytest

from edgectl._internal.boards import config as board_config
from edgectl._internal.build.chain import load
from edgectl._internal.build.programs import hosts
from edgectl._internal.errors import Mistake

KEYED = "name: app\ninstance: per-key\n"
HANDLER = "stages:\n- use: http\n- source: a.c\n"
PROGRAM = "stages:\n- {program: /bin/true, port: 80}\n"
FRONT = "name: front\nlisten: tcp/80\n"
PROXY = "stages:\n- use: tcp\n- use: proxy\n"
BACKENDS = "backends: {app: chain://App, alias: chain://App, server: 'tcp://a:1'}\n"
ROUTE = "- use: route\n  with:\n    routes:\n"
ROUTES = f"{FRONT}{BACKENDS}stages:\n- use: tcp\n- use: http\n{ROUTE}"
SESSIONS = f"{ROUTES}    - {{path: /me, backend: app, key: session}}\n"


@pytest.fixture
def loaded(tmp_path):
    def write_and_load(text):
        (tmp_path / "a.c").touch()
        (tmp_path / "chain.yaml").write_text(text)
        return load(tmp_path / "chain.yaml")

    return write_and_load


def backend(text):
    return f"{FRONT}{PROXY}backends:\n  app: {text}"


def route(text, before=ROUTES):
    return f"{before}    - {{path: /a, {text}}}"


# Each mistake is on its text's last line.
MISTAKES = {
    f"{KEYED}{HANDLER}listen: tcp/80": "has no `listen`.*\n.*chain://app",
    f"{KEYED}{HANDLER}match: all": "has no `match`",
    f"{KEYED}{HANDLER}address: 192.0.2.1": "only for a chain with `listen`",
    f"{KEYED}{HANDLER}proxy_protocol: {{from: 10.0.0.1}}": "only for a chain with `listen`",
    f"{KEYED}stages:\n- use: tcp": "`tcp` needs packets, but a `per-key` chain gets streams",
    "name: a\ninstance: shared\nstages:\n- use: udp": "`listen` is missing",
    f"{KEYED}stages:\n- use: firewall": "takes packet .*\n.*gets streams from its callers",
    f"{KEYED}stages:\n- use: route": "takes request .*\n.*`- use: http` before it",
    f"{KEYED}{HANDLER}storage: 100": "out of range\n.*1 KiB to 1 GiB",
    f"{KEYED}{HANDLER}storage: true": "cannot be read",
    f"{KEYED}{HANDLER}expire_after: 1d": "no `storage` to delete",
    f"{KEYED}{HANDLER}storage: 1MiB\nexpire_after: 1 week": "cannot be read\n.*`7d`",
    f"{KEYED}{HANDLER}session_lifetime: 30": "has no unit",
    f"{KEYED}{HANDLER}session_lifetime: 1m\nnew_session_lifetime: 1h": "longer than",
    f"{KEYED}stages:\n- use: echo\nstorage: 1MiB": "no built-in stage uses `storage`",
    f"{KEYED}{PROGRAM}isolation: unikraft\nstorage: 1MiB": "`unikraft` cannot have `storage`",
    f"{KEYED}{HANDLER}  storage: 1MiB": "Move it to the top level",
    f"name: a\ninstance: shared\n{HANDLER}storage: 1MiB": "only for .* `instance: per-key`",
    f"name: a\n{HANDLER}storage: 1MiB": "only for .* `instance: per-key`",
    f"{FRONT}{PROXY}storage: 1MiB": "only for .* `instance: per-key`",
    f"{FRONT}{BACKENDS}{PROXY}session_lifetime: 1d": "Move it to the chain .* `App`",
    f"name: a\n{HANDLER}instance: per-session": "`instance: per-key`",
    backend("[chain://a, chain://b]"): "cannot be one of several",
    backend("[tcp://a:1, chain://b]"): "cannot be one of several",
    backend("chain://a:80"): "Remove the port",
    backend("chain://acme/a"): "same tenant, and a backend has no path",
    backend("chain://"): "does not name a chain",
    backend("chain:a"): "Write it like `chain://",
    backend("chain://../a"): "does not name a chain",
    backend("notes-app"): "`chain://notes-app`",
    backend("{url: chain://a, ca: ca.pem}"): "`ca` is not for a chain://",
    backend("{url: chain://a, balance: first}"): "`balance` is not for a chain://",
    route("backend: server, key: session"): "`server` is a server\n.*chain://NAME",
    route("redirect: /b, key: {segment: 2}"): "`key` is for a route with `backend`",
    route("backend: app, key: lobby"): "cannot be read\n.*segment: 2",
    route("backend: app, key: account"): "cannot choose an account\n.*`session`.*`login_for`",
    route("backend: app, key: [session]"): "one value, not a list",
    route("backend: app, key: {query: room}"): "`key` has no `query`\n.*segment, header, cookie",
    route("backend: app, key: {segmnt: 2}"): "Did you mean `segment`",
    route("backend: app, key: {segment: 0}"): "out of range",
    route("backend: app, key: {segment: 2, header: A}"): "only one place",
    route("backend: app, key: {header: a b}"): "not a header's name",
    route("backend: app, key: {header: Cookie}"): "a name is public",
    route("backend: app, key: {header: Authorization}"): "a name is public",
    route("backend: app, key: {cookie: a=b}"): "not a cookie's name",
    route("backend: app, key: {cookie: __Host-edgectl-session-app}"): "a name is public",
    route(
        "backend: app, key: session", f"instance: shared\n{ROUTES}"
    ): "needs `instance: per-flow`",
    route("backend: app, key: session", f"instance: per-client\n{ROUTES}"): "not `per-client`",
    route("backend: app, key: session", f"{SESSIONS}{ROUTE}"): "first `route` stage",
    route("backend: server, login_for: app"): "no route has `key: session`",
    route("backend: server, login_for: ap", SESSIONS): "Did you mean `app`",
    route("backend: alias, login_for: app", SESSIONS): "its own login service",
    route("backend: app, key: session, login_for: app"): "`key` cannot have `login_for`",
    route("backend: app, key: {segment: 2}, login_for: app", SESSIONS): "cannot have `login_for`",
    route("redirect: /b, login_for: app", SESSIONS): "for a route with `backend`",
    route("backend: server, request_headers: {Edgectl-Session: a}", SESSIONS): "itself",
}


@pytest.mark.parametrize("text", MISTAKES, ids=lambda text: text.splitlines()[-1].strip())
def test_a_mistake_has_its_line_cause_and_fix(loaded, text):
    with pytest.raises(Mistake) as caught:
        loaded(text)
    assert f"chain.yaml:{len(text.splitlines())}: " in caught.value.message
    assert re.search(MISTAKES[text], caught.value.message)


@pytest.mark.parametrize("typed", ["chain://App", "' CHAIN://App/ '", "[chain://App]"])
def test_a_called_chain_s_name_keeps_its_case(loaded, typed):
    backends = loaded(backend(typed)).file.backends
    assert backends["app"].chain == "App"
    assert [it.backend for it in hosts.of(backends).routes] == ["app"]


def test_a_server_may_be_named_chain(loaded):
    assert loaded(backend("chain:80")).file.backends["app"].servers == [("chain", 80, False)]


def test_storage_goes_to_the_last_group_with_a_stage_of_the_tenant_s(loaded):
    entries = ["source: a.c, group: a", "use: http", "source: a.c, group: b", "use: echo"]
    stages = "".join(f"- {{{it}}}\n" for it in entries).replace("echo", "static, with: {root: .}")
    chain = loaded(f"{KEYED}storage: 1MiB\nstages:\n{stages}")
    assert [stage.services for stage in chain.stages] == [[], [], ["storage"], []]


def test_a_segment_within_the_path_gets_a_warning(loaded, capsys):
    loaded(route("backend: app, key: {segment: 2}"))
    assert not capsys.readouterr().err
    loaded(route("backend: app, key: {segment: 1}"))
    assert "the first after `path` is 2" in capsys.readouterr().err


def test_a_board_takes_no_calls(loaded):
    with pytest.raises(Mistake, match="a board cannot be called by other chains"):
        board_config.check(loaded(KEYED + HANDLER))
