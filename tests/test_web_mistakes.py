"""What `edgectl check` says of the habits that people bring from nginx and Caddy."""

import pytest

from edgectl._internal.build.chain import load
from edgectl._internal.errors import Mistake

BACKEND = "tcp://127.0.0.1:8000"
TLS = "http_port: 80"
HTTP = "h2: true"
ROUTE = "path: /api, backend: app"
STATIC = "root: site"
CHAIN = f"""\
name: shop
listen: [tcp/443, tcp/80]
backends: {{app: {BACKEND}}}
stages:
  - use: tcp
  - {{use: tls, with: {{{TLS}}}}}
  - {{use: http, with: {{{HTTP}}}}}
  - {{use: route, with: {{routes: [{{{ROUTE}}}]}}}}
  - {{use: static, with: {{{STATIC}}}}}
"""
SINGLE_PAGE_APP = "- {use: static, with: {root: site, fallback: index.html, prefix: /api}}\n  "


@pytest.fixture
def check(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("a page")

    def check_with(old, new):
        """Loads the chain with one change."""
        assert CHAIN.count(old) == 1
        (tmp_path / "chain.yaml").write_text(CHAIN.replace(old, new))
        return load(tmp_path / "chain.yaml")

    return check_with


def line_of(text):
    return CHAIN[: CHAIN.index(text)].count("\n") + 1


def with_header(value):
    return f"{ROUTE}, request_headers: {{A: '{value}'}}"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (BACKEND, "http://app", "Write `tcp://app:80`"),
        (BACKEND, "'https://[::1]:8443/'", "Write `tls://[::1]:8443`. For what nginx does"),
        (BACKEND, "http://app:3000/v1", "has no path"),
        (BACKEND, "unix:/run/app.sock", "cannot be a Unix socket"),
        (BACKEND, "{servers: [a:1]}", "Give `url` a list"),
        ("backends", "upstreams", "under the chain's `backends`"),
        ("tcp/443", "0.0.0.0:443", "`--bind` chooses the address"),
        ("use: static", "use: file_server", "The `static` stage serves files"),
        (f"with: {{{HTTP}}}", HTTP, "go under `with:`"),
        ("use: route", "use: proxy", "The `route` stage has `routes`."),
        (TLS, "acme: true", "`acme` must be a map\nIts keys are: domains, email."),
        (TLS, "acme: {domain: a.example}", "Did you mean `domains`?"),
        (TLS, "domains: [a.example]", "The `tls` stage has `domains`, under `acme`."),
        (HTTP, "client_max_body_size: 1m", "`max_body`"),
        (HTTP, "response_headers: {A: b}", "has `response_headers`, under `routes`"),
        (STATIC, "try_files: a", "`fallback: index.html`"),
        (ROUTE, "location: /api", "chooses requests by `path`"),
        (ROUTE, "backend: [a, b]", "`backend` takes one value"),
        (ROUTE, "path: /admin, status: 403", "Choose from: 301"),
        (ROUTE, f"{ROUTE}, protocol: http2", "Choose from: auto, http1, h2"),
        (ROUTE, "host: _, backend: app", "leave `host` out"),
        (ROUTE, "host: a.example b.example, backend: app", "in a list"),
        ("/api", "'= /api'", "an exact match"),
        ("/api", "/users/:id/posts", "has the parameter `:id`"),
        ("/api", "'/users/{id}'", "write `%7Bid%7D`"),
        (ROUTE, "redirect: https://b.example$request_uri", "are added anyway"),
        (ROUTE, "redirect: https://$host$request_uri", "`http_port`"),
        (ROUTE, "redirect: /new/$1", "has a variable"),
        (ROUTE, with_header("$remote_addr"), "`$remote_addr` is a variable"),
        (ROUTE, with_header("{remote_host}"), "`{remote_host}` is a variable"),
        (ROUTE, with_header("Bearer ${TOKEN}"), "{secret: NAME}"),
        (ROUTE, f"{ROUTE}, request_headers: {{Upgrade: $http_upgrade}}", "WebSockets pass"),
    ],
)
def test_a_habit_is_refused_with_its_line_and_what_to_write(check, old, new, said):
    with pytest.raises(Mistake) as raised:
        check(old, new)
    assert f"chain.yaml:{line_of(old)}: error: " in raised.value.message
    assert said in raised.value.message


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (TLS, "min_version: 1.2", "port 80 expects TLS"),
        (HTTP, "max_body: 0", "refuses every request that has a body"),
        (STATIC, f"{STATIC}, index: index.html index.htm", "no folder has a file"),
        (ROUTE, "path: /docs, redirect: /docs/", "would loop"),
        (ROUTE, "host: a.example, redirect: https://a.example", "would loop"),
        (ROUTE, "host: a.example, redirect: /app", "would loop"),
    ],
)
def test_a_chain_that_is_hardly_meant_gets_a_warning(check, capsys, old, new, said):
    check(old, new)
    warning = capsys.readouterr().err
    assert f"chain.yaml:{line_of(old)}: warning: " in warning
    assert said in warning


def test_a_fallback_page_before_a_route_gets_a_warning(check, capsys):
    check("- {use: route", SINGLE_PAGE_APP + "- {use: route")
    assert "chain.yaml:9: warning: the `static` at " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ROUTE, with_header('</odata/$metadata>, $5, {"max_age": 1}, $hostile')),
        ("/api", "/v1/things:batch/%3Aid"),
        (ROUTE, "path: /docs, redirect: /docs2"),
        (ROUTE, "path: /docs, redirect: https://docs.example"),
        (ROUTE, "path: /form, method: POST, redirect: /form, status: 303"),
        (ROUTE, "host: www.a.example, redirect: https://a.example"),
        (ROUTE, "path: /a/new, backend: app}, {path: /a, redirect: /a/new"),
        ("- {use: route", SINGLE_PAGE_APP.replace("/api", "/ap") + "- {use: route"),
    ],
)
def test_what_only_looks_like_a_mistake_passes_in_silence(check, capsys, old, new):
    check(old, new)
    assert capsys.readouterr().err == ""
