"""The `route` stage: which route a request takes, and with what target.

The other test_route_ files have its headers, streams, backends and settings.
"""

import time

import pytest
from routing import HTTP, LARGE, Proxied, answer_to
from web import (
    Http2,
    Origin,
    read_message,
    request,
)


@pytest.mark.on_stand_in
def test_a_request_and_its_response_pass(edge):
    with Origin(edge.socket()) as origin:
        route = {"use": "route", "group": "own", "with": {"routes": [{"backend": "app"}]}}
        host = edge(HTTP, route, backends={"app": origin.url})
        client = Http2(host.dial())
        stream = client.start("/a?b", ("x-a", "1"), ("cookie", "a=1"), ("cookie", "b=2"))
        server = origin.accept()
        head, _ = read_message(server)
        assert (head.line, head["Host"], head["X-A"]) == ("GET /a?b HTTP/1.1", "a.example", "1")
        assert head["Cookie"] == "a=1; b=2"
        assert head["X-Forwarded-For"] == client.sock.getsockname()[0]
        server.sendall(
            b"HTTP/1.1 201 x\r\nX-B: 2\r\nContent-Length: 300000\r\n\r\n" + LARGE[:300_000]
        )
        got = client.result(stream)
        assert (got.status, got.headers["x-b"], got.body) == (201, "2", LARGE[:300_000])


def test_the_first_route_that_fits_is_used(front):
    def to(name, **keys):
        return {"redirect": f"/{name}?", **keys}

    host = front(
        to("host", host=["old.example", "*.wild.example", "::1", "bücher.example"]),
        to("method", path="/api", method="post, DELETE"),
        to("deep", path="/api/v2/"),
        to("api", path="/api"),
        to("escaped", path="/a b/é"),
    )
    cases = {
        request("/api", host="OLD.example.:8443"): "host",
        request(host="a.wild.example"): "host",
        request(host="[::1]:80"): "host",
        request(host="xn--bcher-kva.example"): "host",
        request("http://old.example/"): "host",
        request(host="wild.example"): None,
        request(host="a.b.wild.example"): None,
        request(host="old.example.org"): None,
        request("/api/x", method="POST"): "method",
        request("/api/x", method="delete"): "method",
        request("/api/v2"): "deep",
        request("/api//v2/x"): "deep",
        request("/api/v22"): "api",
        request("/api?x"): "api",
        request("//%61pi%2Fx"): "api",
        request("/a%20b/%C3%a9"): "escaped",
        request("/apis"): None,
        request("/API"): None,
        request("/api%3Fx"): None,
        request("/x?/api"): None,
        request("*", method="OPTIONS"): None,
    }
    for text, name in cases.items():
        head = answer_to(host, text)
        assert (head.status, head["Location"]) == ((308, f"/{name}?") if name else (404, None)), (
            text
        )


def test_where_a_redirect_leads(front):
    host = front(
        {"host": "old.example", "redirect": "https://new.example"},
        {"host": "docs.example", "redirect": "https://new.example/docs"},
        {"path": "/old", "redirect": "/new", "status": 302, "response_headers": {"X-A": "b"}},
        {"path": "/root", "redirect": "/"},
    )
    cases = {
        request("/a%2Fb//c?d=%20", host="old.example"): "https://new.example/a%2Fb//c?d=%20",
        request("/%0d%0aX:%20y", host="old.example"): "https://new.example/%0d%0aX:%20y",
        request("/", host="docs.example"): "https://new.example/docs",
        request("/a?b", host="docs.example"): "https://new.example/docs/a?b",
        request("/old"): "/new",
        request("/old/"): "/new/",
        request("/old?a"): "/new?a",
        request("/old/a/b?c"): "/new/a/b?c",
        request("/root//evil.example"): "/evil.example",
        request("/root/\\evil.example"): "/evil.example",
    }
    for text, location in cases.items():
        assert answer_to(host, text)["Location"] == location
    head = answer_to(host, request("/old"))
    assert (head.status, head["X-A"]) == (302, "b")


def test_the_target_passes_as_it_came(front, origin):
    path = Proxied(front({"path": "/app", "strip_prefix": True}, {}), origin)
    for target in (
        "/a%2Fb%41//c?d=%zz&e=/../",
        "/a?",
        "/...",
        "/a..b/.c",
        "/%252e%252e/",
        "/\xc3\xa9",
    ):
        assert path.passes(request(target)).target == target
    assert path.passes(request("http://b.example?a")).line == "GET /?a HTTP/1.1"
    stripped = {"/app": "/", "/app?a": "/?a", "/app/": "/", "/%61pp/a%2Fb//c": "/a%2Fb//c"}
    for target, left in stripped.items():
        head = path.passes(request(target))
        assert (head.target, head["X-Forwarded-Prefix"]) == (left, "/app")


def test_dot_segments_are_refused_before_matching(front, origin):
    host = front({"path": "/api"}, after=["handler.c"])
    dots = ["..", ".", "%2e%2E", ".%2e", "%2e"]
    targets = [f"/api/x/{it}{end}" for it in dots for end in ("", "/y", "?y", "%2fy", "\\y", ";y")]
    for target in [*targets, "/api/x%2f..", "/api/x%5c..%5cy", "/x/../api", "/x/../y"]:
        assert answer_to(host, request(target)).status == 400, target
    assert Http2(host.connect()).get("/api/x/%2e%2e/y").status == 400
    assert not origin.has_caller()


@pytest.mark.parametrize("group", ["main", "own"])
def test_handlers_get_whole_requests_around_a_route(front, group):
    pieces = [request("/parts-seen", "Content-Length: 4", method="PUT"), b"ab", b"cd"]
    handler = {"source": "handler.c", "group": group}
    for place in ({"before": [handler], "group": group}, {"after": [handler]}):
        client = front({"path": "/api"}, **place).connect()
        for piece in pieces:
            client.sendall(piece)
            time.sleep(0.02)
        assert read_message(client)[1] == b"1 part"
        client.sendall(request("/", f"Content-Length: {len(LARGE)}", method="PUT") + LARGE)
        assert read_message(client)[1] == b"PUT /  - %d %d" % (len(LARGE), sum(LARGE))
