"""Warns of routes that are valid, but hardly what their author meant."""

import dataclasses
import re
import urllib.parse

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.routes import Route
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.stages.route_rules import stage_that_hides


def _redirects_to_itself(route: Route, earlier: list[Route], has_https: bool) -> bool:
    """Whether a browser that follows the route's redirect gets the same route again."""
    url = re.match(r"(?:(https?)://([^/?#]*))?([^?#]*)", route.others.get("redirect", ""), re.I)
    if not url or not url[0]:
        return False
    scheme, host, escaped = url.groups()
    if scheme and not (has_https and scheme.lower() == "https" and host.lower() in route.hosts):
        return False  # the URL may be another server's
    path = urllib.parse.unquote_to_bytes(escaped) or route.path
    hosts = [host.lower()] if scheme else route.hosts or [""]
    return any(
        route.covers(name, "GET", path) and not any(it.covers(name, "GET", path) for it in earlier)
        for name in hosts
    )


def _static_that_hides(route: Route, before: list[Stage]) -> Stage | None:
    """The earlier `static`, if any, whose page for missing files answers the route's GETs."""
    if route.methods and "GET" not in route.methods:
        return None
    statics = [other for other in before if other.is_built_in("static")]
    return stage_that_hides(dataclasses.replace(route, methods=["GET"]), statics)


def show(stage: Stage, chain: Chain, routes: list[Route]) -> None:
    before = chain.stages[: chain.position_of(stage)]
    has_https = "tcp/443" in chain.file.listen and any(it.is_built_in("tls") for it in before)
    gets_every_request = before[-1].is_built_in("http")
    for number, route in enumerate(routes):
        if gets_every_request and _redirects_to_itself(route, routes[:number], has_https):
            cause = "this redirect leads back to its own route, so browsers would loop."
            fix = "A `path` fits all that is under it, so put a route for the destination first."
            stage.warn(f"{route.setting}.redirect", f"{cause} {fix}")
        if static := _static_that_hides(route, before):
            cause = f"the `static` at {static.where} answers every GET for this route with a page."
            stage.warn(route.setting, f"{cause} Put `route` before that stage.")
