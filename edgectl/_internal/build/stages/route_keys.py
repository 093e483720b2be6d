"""Checks the `key` and `login_for` of the `route` stage's routes."""

import re

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.routes import Route
from edgectl._internal.build.stages import Stage, route_rules
from edgectl._internal.errors import shown, suggest

SETTINGS = ("key", "key.segment", "key.header", "key.cookie")  # of a route, which may have one
# As in libs/stages/route/sessions.c.
_COOKIE_PREFIX = "edgectl-session-"
_LOGIN_HEADER = "edgectl-session"
_FORMS = "Write `session`, `{segment: 2}`, `{header: NAME}` or `{cookie: NAME}`."
_USE_SESSION = "For an instance for each session, write `key: session`."


def _key_header(typed: str) -> str:
    name = route_rules.header_name(typed)
    if name in ("cookie", _LOGIN_HEADER):
        raise ValueError(f"a name is public, but this header may hold a secret\n{_USE_SESSION}")
    if name == "authorization":
        fix = "Key by something that may be shown in lists and logs, or write `key: session`."
        raise ValueError(f"a name is public, but this header holds a secret\n{fix}")
    return name


def _key_cookie(typed: str) -> str:
    name = typed.strip()
    if not re.fullmatch(route_rules.TOKEN, name):
        raise ValueError(f"{shown(typed)} is not a cookie's name\nWrite it like `room`.")
    if _COOKIE_PREFIX in name.lower():
        raise ValueError(f"a name is public, but a session's cookie is secret\n{_USE_SESSION}")
    return name


def _key_word(typed: str) -> str:
    if typed.strip().lower() in ("account", "user"):
        fix = "Write `session`. A login service, on a route with `login_for`, binds that to one."
        raise ValueError(f"a route cannot choose an account\n{fix}")
    if typed.strip().lower() != "session":
        raise ValueError(f"{shown(typed)} cannot be read\n{_FORMS}")
    return "session"


def _check_segment(stage: Stage, route: Route) -> None:
    fixed = route.path.count(b"/")
    if int(route.others["key.segment"]) <= fixed:
        text = "this segment is part of `path`, so all of the route's requests have the same key."
        fix = f"Segments count from 1, and the first after `path` is {fixed + 1}."
        stage.warn(f"{route.setting}.key.segment", f"{text} {fix}")


def _check_session(stage: Stage, chain: Chain, route: Route) -> None:
    setting = f"{route.setting}.key"
    if chain.file.sharing != "per-flow":
        cause = f"`key: session` needs `instance: per-flow`, not `{chain.file.sharing}`"
        fix = "Write that. An instance that meets several users could collect their cookies."
        raise stage.mistake(setting, cause, fix)
    if any(other.is_built_in("route") for other in chain.stages[: chain.position_of(stage)]):
        cause = "`key: session` must be in the chain's first `route` stage"
        fix = "Move the route there: that stage keeps the cookie from all other backends."
        raise stage.mistake(setting, cause, fix)


def _check_key(stage: Stage, chain: Chain, route: Route) -> None:
    given = [name for name in SETTINGS if name in route.others]
    if not given:
        return
    setting = f"{route.setting}.key"
    if len(given) > 1:
        raise stage.mistake(setting, "a route's `key` can come from only one place", _FORMS)
    backend = route.others["backend"]
    if not chain.file.backends[backend].chain:
        cause = f"`key` chooses an instance of a chain, but the backend `{backend}` is a server"
        fix = f"Remove it, or write `{backend}: chain://NAME` under `backends`."
        raise stage.mistake(setting, cause, fix)
    readers = {"key": _key_word, "key.header": _key_header, "key.cookie": _key_cookie}
    if read := readers.get(given[0]):
        with route_rules.blaming(stage, f"{route.setting}.{given[0]}"):
            route.others[given[0]] = read(route.others[given[0]])
    if "key.segment" in given:
        _check_segment(stage, route)
    if "key" in given:
        _check_session(stage, chain, route)


def _check_login(stage: Stage, chain: Chain, route: Route, with_sessions: list[str]) -> None:
    setting, app = f"{route.setting}.login_for", route.others["login_for"]
    if any(name in route.others for name in SETTINGS):
        cause = "a route with `key` cannot have `login_for`"
        fix = "A user's own instance must not choose its account. Give logins a backend of their "
        raise stage.mistake(setting, cause, fix + "own, without a key.")
    if app not in with_sessions:
        cause = f"no route has `key: session` and the backend {shown(app)}"
        fix = suggest(app, with_sessions) if with_sessions else "Add one, or remove `login_for`."
        raise stage.mistake(setting, cause, fix)
    backends = chain.file.backends
    if backends[route.others["backend"]].chain == backends[app].chain:
        cause = f"`{app}` cannot be its own login service"
        fix = "Give this route another `backend`, which checks who the user is."
        raise stage.mistake(setting, cause, fix)


def check(stage: Stage, chain: Chain, routes: list[Route]) -> None:
    """Checks routes whose backends are known to exist, and puts their keys in the usual form."""
    for route in routes:
        _check_key(stage, chain, route)
    with_sessions = sorted({route.others["backend"] for route in routes if "key" in route.others})
    for route in routes:
        if "login_for" in route.others:
            _check_login(stage, chain, route, with_sessions)
        if with_sessions and _LOGIN_HEADER in {*route.request.values, *route.request.secrets}:
            cause = "edgectl writes the header Edgectl-Session itself, for a login service"
            raise stage.mistake(f"{route.setting}.request_headers", cause, "Remove it.")
