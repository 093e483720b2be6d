"""What `edgectl check` says of a `route` stage's settings."""

import itertools
import random
import re

import pytest

from edgectl._internal.build.chain import load
from edgectl._internal.errors import Mistake

START = """\
name: test
listen: tcp/7000
backends: {app: tcp://127.0.0.1:1}
stages:
  - use: tcp
  - use: http
  - use: route
    with:
      routes:
"""
FIRST_LINE = START.count("\n") + 1


def loaded(folder, *routes, end=""):
    path = folder / "chain.yaml"
    path.write_text(START + "".join(f"        - {route}\n" for route in routes) + end)
    return load(path)


@pytest.mark.parametrize(
    ("route", "said"),
    [
        ("{backend: ap}", "no backend `ap`.*\n.*app"),
        ("{backend: 'tcp://a:1'}", "under the chain's `backends`"),
        ("{backnd: app}", "no key `backnd`.*\n.*backend"),
        ("{path: /b}", "exactly one of"),
        ("{}", "list of maps"),
        ("app", "list of maps"),
        ("{backend: app, redirect: /b}", "exactly one of"),
        ("{backend: app, path: b}", "is not a path"),
        ("{backend: app, path: '/b?c'}", "is not a path"),
        ("{backend: app, path: [/b, /c]}", "one value, not a list"),
        ("{backend: app, path: '/b/*'}", "wildcard"),
        ("{backend: app, path: /b/%2e%2e/c}", "can never match"),
        ("{backend: app, method: connect}", "can never match"),
        ("{backend: app, method: 'GET POST'}", "is not a method"),
        ("{backend: app, host: []}", "empty"),
        ("{backend: app, host: 'a.example:80'}", "no scheme, port or path"),
        ("{backend: app, host: 'https://a.example'}", "no scheme, port or path"),
        ("{backend: app, host: 'a.*.example'}", "is not a host's name"),
        ("{backend: app, host: '*'}", "leave `host` out"),
        ("{backend: app, path: /a/b}", f"never match, since the one at .*:{FIRST_LINE} "),
        ("{backend: app, path: //%61/, host: b, method: GET}", "never match"),
        ("{backend: app, strip_prefix: true}", "no `path` to strip"),
        ("{backend: app, status: 301}", "for a redirect"),
        ("{backend: app, protocol: h2}", "h2: true"),
        ("{backend: app, timeout: 5}", "timeout"),
        ("{backend: app, request_headers: {'A B': c}}", "not a header's name"),
        ("{backend: app, request_headers: [a]}", "it is a list"),
        ('{backend: app, request_headers: {A: "b\\r\\nC: d"}}', "line break"),
        ('{backend: app, response_headers: {A: "b\\nC: d"}}', "line break"),
        ("{backend: app, response_headers: {A: {secret: b}}}", "cannot be a secret"),
        ("{backend: app, request_headers: {Content-Length: 1}}", "writes this header itself"),
        ("{backend: app, request_headers: {Upgrade: a}}", "WebSockets pass through"),
        ("{backend: app, remove_request_headers: Host}", "always gets a Host"),
        ("{redirect: new.example}", "neither a URL nor a path"),
        ("{redirect: //new.example}", "neither a URL nor a path"),
        ('{redirect: "/b\\r\\nC: d"}', "neither a URL nor a path"),
        ("{redirect: 'https://b/{uri}'}", "has a variable"),
        ("{redirect: /b, status: 200}", "301, 302"),
        ("{redirect: /b, timeout: 1s}", "for a route with `backend`"),
    ],
)
def test_a_bad_route_is_refused_with_its_line(tmp_path, route, said):
    with pytest.raises(Mistake) as raised:
        loaded(tmp_path, "{backend: app, path: /a}", route)
    assert f"chain.yaml:{FIRST_LINE + 1}: error: " in raised.value.message
    assert re.search(said, raised.value.message), raised.value.message


@pytest.mark.parametrize(
    ("routes", "end", "said"),
    [
        ([], "        []\n", "needs 1 to 256"),
        ([f"{{backend: app, path: /{n}}}" for n in range(257)], "", "needs 1 to 256"),
        (["{backend: app}"], "      trusted_proxies: [10.0.0.1/8]\n", "bits set after"),
        (["{backend: app}"], "  - {use: static, with: {root: .}}\n", "would get no request"),
    ],
)
def test_other_mistakes(tmp_path, routes, end, said):
    with pytest.raises(Mistake, match=said):
        loaded(tmp_path, *routes, end=end)


def test_a_route_is_refused_only_if_no_request_reaches_it(tmp_path):
    """Compares with trying every request of a small world on every route."""
    hosts = [None, ["a.x"], ["b.x"], ["*.x"], ["a.x", "b.x"], ["a.y"]]
    methods = [None, ["GET"], ["PUT"], ["GET", "PUT"]]
    paths = ["", "/a", "/a/b", "/ab"]
    requests = [*itertools.product(["a.x", "b.x", "c.x", "a.y", "z"], ["GET", "PUT", "A"], paths)]

    def fits(route, host, method, path):
        return (
            (not route[0] or {host, "*" + host[1:]} & {*route[0]})
            and (not route[1] or method in route[1])
            and f"{path}/".startswith(f"{route[2]}/")
        )

    def text(route):
        keys = zip(("host", "method", "path", "backend"), (*route, "app"), strict=True)
        return {key: value for key, value in keys if value}

    rng, refused = random.Random(1), 0
    for _ in range(200):
        routes = [[rng.choice(it) for it in (hosts, methods, paths)] for _ in range(4)]
        reached = {next((n for n in range(4) if fits(routes[n], *it)), 0) for it in requests}
        if len(reached) == 4:
            loaded(tmp_path, *map(text, routes))
            continue
        refused += 1
        line = FIRST_LINE + min({0, 1, 2, 3} - reached)
        with pytest.raises(Mistake, match="never match") as raised:
            loaded(tmp_path, *map(text, routes))
        assert f"chain.yaml:{line}: " in raised.value.message
    assert 20 < refused < 180
