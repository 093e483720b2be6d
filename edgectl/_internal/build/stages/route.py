"""The build's part of the `route` stage: checks its routes, and writes them for table.c."""

import urllib.parse

from edgectl._internal.build import nghttp2
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.routes import Route, hidden_by
from edgectl._internal.build.stages import Stage, route_keys, route_rules, route_warnings
from edgectl._internal.build.targets import Target
from edgectl._internal.config import traffic
from edgectl._internal.errors import Mistake, shown, suggest

MAX_ROUTES = 256
MAX_TRUSTED_PROXIES = 256
_DEFAULT_REDIRECT_STATUS = "308"  # which is permanent, and keeps the method
_ONLY_FOR_BACKENDS = ("strip_prefix", "protocol", "timeout", "login_for", *route_keys.SETTINGS)


def _check_backend(stage: Stage, chain: Chain, route: Route) -> None:
    name, backends = route.others["backend"], list(chain.file.backends)
    if name not in backends:
        fix = "Name it under the chain's `backends`, like `backends: {app: tcp://127.0.0.1:8080}`."
        if backends and ":" not in name:
            fix = suggest(name, backends)
        raise stage.mistake(f"{route.setting}.backend", f"there is no backend {shown(name)}", fix)
    if "status" in route.others:
        raise stage.mistake(f"{route.setting}.status", "`status` is for a redirect", "Remove it.")
    if route.others.get("strip_prefix") == "true" and not route.path:
        cause = "`strip_prefix` has no `path` to strip"
        raise stage.mistake(f"{route.setting}.strip_prefix", cause, "Add one, or remove it.")
    if route.others.get("protocol") == "h2" and not chain.has_http2:
        fix = "Add `with: {h2: true}` to the `http` stage."
        raise stage.mistake(f"{route.setting}.protocol", "the chain has no HTTP/2", fix)
    if "host" in route.request.secrets or "host" in route.request.removed:
        cause = "a backend always gets a Host, and it cannot be a secret"
        raise stage.mistake(route.setting, cause, "Write `request_headers: {Host: NAME}`.")


def _check_redirect(stage: Stage, route: Route) -> None:
    misplaced = [key for key in _ONLY_FOR_BACKENDS if key in route.others]
    misplaced += ["request_headers"] * bool(route.request.values or route.request.secrets)
    misplaced += ["remove_request_headers"] * bool(route.request.removed)
    if misplaced:
        cause = f"`{misplaced[0].partition('.')[0]}` is for a route with `backend`"
        raise stage.mistake(f"{route.setting}.{misplaced[0]}", cause, "Remove it.")
    with route_rules.blaming(stage, f"{route.setting}.redirect"):
        route.others["redirect"] = route_rules.redirect(route.others["redirect"])
    route.others.setdefault("status", _DEFAULT_REDIRECT_STATUS)


def _check(stage: Stage, chain: Chain, route: Route, earlier: list[Route]) -> None:
    if ("backend" in route.others) == ("redirect" in route.others):
        cause = "a route needs exactly one of `backend` and `redirect`"
        raise stage.mistake(route.setting, cause, "Write it like `{path: /api, backend: api}`.")
    if "backend" in route.others:
        _check_backend(stage, chain, route)
    else:
        _check_redirect(stage, route)
    if hiding := hidden_by(route, earlier):
        where = stage.where_is(hiding.setting)
        cause = f"this route can never match, since the one at {where} takes its requests"
        fix = "The first route that fits is used, so put the narrower one first."
        raise stage.mistake(route.setting, cause, fix)


def _write(stage: Stage, number: int, route: Route, default_timeout: str) -> None:
    escaped = urllib.parse.quote(route.path, safe="/:@!$&'()+,;=")
    strips = route.others.pop("strip_prefix", "false") == "true"
    values = {
        "hosts": " ".join(route.hosts),
        "methods": " ".join(route.methods),
        "path": escaped,
        "strips_prefix": "true" if strips else "",
        "host": route.request.values.pop("host", ""),
        "timeout": default_timeout,
        **route.others,
    }
    stage.settings |= {f"{number}.{key}": value for key, value in values.items() if value}
    route_rules.write_headers(stage, f"{number}.request", route.request)
    route_rules.write_headers(stage, f"{number}.response", route.response)


def _write_trusted_proxies(stage: Stage) -> None:
    listed = route_rules.pop_list(
        stage, "trusted_proxies", lambda it: str(traffic.prefix(it.strip()))
    )
    if len(listed) > MAX_TRUSTED_PROXIES:
        cause = f"`trusted_proxies` has more than {MAX_TRUSTED_PROXIES} entries"
        raise stage.mistake("trusted_proxies", cause, "Use shorter prefixes.")
    for number, prefix in enumerate(listed):
        address, bits = prefix.split("/")
        stage.settings |= {f"trusted.{number}.address": address, f"trusted.{number}.bits": bits}


def _refuse_hidden_stages(stage: Stage, chain: Chain, routes: list[Route]) -> None:
    later = chain.stages[chain.position_of(stage) + 1 :]
    everything = next((route for route in routes if route.covers("", "", b"")), None)
    if later and everything:
        where = stage.where_is(everything.setting)
        cause = f"`{later[0].name}` would get no request, since the route at {where} takes all"
        fix = "Put this stage before `route`, or give that route a `host` or a `path`."
        raise Mistake(cause, where=later[0].where, fix=fix)


def prepare(stage: Stage, chain: Chain) -> None:
    if not 1 <= route_rules.count(stage) <= MAX_ROUTES:
        fix = "Write it like `with: {routes: [{path: /api, backend: api}]}`."
        raise stage.mistake("routes", f"`route` needs 1 to {MAX_ROUTES} `routes`", fix)
    routes = route_rules.pop_routes(stage)
    for number, route in enumerate(routes):
        _check(stage, chain, route, routes[:number])
    route_keys.check(stage, chain, routes)
    _refuse_hidden_stages(stage, chain, routes)
    route_warnings.show(stage, chain, routes)
    stage.answers = routes
    default_timeout = stage.settings.pop("timeout")
    for number, route in enumerate(routes):
        _write(stage, number, route, default_timeout)
    _write_trusted_proxies(stage)
    stage.settings["count"] = str(len(routes))
    stage.settings["h2"] = "true" if chain.has_http2 else "false"


def flags(stage: Stage) -> list[str]:
    return nghttp2.flags(stage)


def jobs(stage: Stage, target: Target) -> list[Job]:
    return nghttp2.jobs(stage, target)
