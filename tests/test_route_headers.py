"""The headers that `route` drops, adds and changes."""

import pytest
from routing import HTTP, Proxied
from web import (
    OK,
    read_head,
    request,
)


def test_headers_for_one_hop_are_dropped(front, origin):
    path = Proxied(front(), origin)
    dropped = [
        *("Connection: X-Hop, X-Forwarded-For, Host", "X-Hop: a", "Keep-Alive: a", "TE: gzip"),
        *("Upgrade: h2c", "HTTP2-Settings: a", "Proxy-Authorization: a", "Proxy-Connection: a"),
        *("Trailer: a", "Proxy: a", "Transfer_Encoding: chunked", "Content_Length: 5"),
    ]
    head, _ = path.send(request("/", "X-A: 1", *dropped, "x-a: 2", "X_B:"))
    assert head.headers[:4] == [("Host", "a.example"), ("X-A", "1"), ("x-a", "2"), ("X_B", "")]
    added = ["X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host", "X-Request-Id"]
    assert [name for name, _ in head.headers[4:]] == added
    path.server.sendall(
        b"HTTP/1.1 200 OK\r\nSet-Cookie: a\r\nConnection: X-Hop\r\nX-Hop: a\r\nKeep-Alive: a\r\n"
        b"Upgrade: h2c\r\nSet-Cookie: b\r\nDate: then\r\nContent-Length: 0\r\n\r\n"
    )
    assert read_head(path.client).headers == [
        *(("Content-Length", "0"), ("Set-Cookie", "a"), ("Set-Cookie", "b"), ("Date", "then"))
    ]


CLAIMS = [
    *("X-Forwarded-For: 192.0.2.1", "x-forwarded-for: 192.0.2.2", "X-Forwarded-Proto: https"),
    *("X-Forwarded-Client-Cert: a", "Forwarded: for=a", "X-Real-IP: a", "X-Request-Id: a"),
    *("X_Forwarded_For: b", "X_Forwarded-Host: b", "X.Forwarded.For: b", "X-Real~IP: b"),
]


@pytest.mark.parametrize("trusted", [[], ["10.0.0.0/8", "128.0.0.0/1", "::/0"]])
def test_a_client_cannot_say_who_it_is(front, origin, trusted):
    path = Proxied(front(trusted_proxies=trusted), origin)
    head = path.passes(request("/", *CLAIMS))
    assert head.headers[:-1] == [
        ("Host", "a.example"),
        ("X-Forwarded-For", path.client.getsockname()[0]),
        ("X-Forwarded-Proto", "http"),
        ("X-Forwarded-Host", "a.example"),
    ]
    assert len(bytes.fromhex(head["X-Request-Id"])) == 16
    assert path.passes(request())["X-Request-Id"] != head["X-Request-Id"]


def test_a_trusted_proxy_can_say_who_its_client_is(front, origin):
    path = Proxied(front(trusted_proxies="10.0.0.1, 126.0.0.0/7"), origin)
    head = path.passes(request("/", *CLAIMS))
    assert head["X-Forwarded-For"] == f"192.0.2.1, 192.0.2.2, {path.client.getsockname()[0]}"
    assert (head["X-Forwarded-Proto"], head["X-Request-Id"]) == ("https", "a")
    assert head["X-Forwarded-Host"] == "a.example"
    assert not any(value == "b" for _, value in head.headers)


def test_a_route_changes_headers(serve, chain, origin, tmp_path):
    (tmp_path / "token").write_text("Bearer abc\n")
    route = {
        "backend": "app",
        "request_headers": {"Host": "b.example", "X-User": "x", "Authorization": {"secret": "t"}},
        "remove_request_headers": ["Cookie", "X-Forwarded-Host"],
        "response_headers": {"X-Frame-Options": "DENY"},
        "remove_response_headers": "Server",
    }
    stages = ["tcp", HTTP, {"use": "route", "with": {"routes": [route]}}]
    file = chain(*stages, listen="tcp/7000", backends={"app": origin.url})
    host = serve(file, isolation="process", options=["--secret", f"t={tmp_path / 'token'}"])
    path = Proxied(host, origin)
    head, _ = path.send(request("/", "cookie: a", "x-user: b", "X_User: c", "Authorization: d"))
    assert (head["Host"], head["X-User"], head["Authorization"]) == ("b.example", "x", "Bearer abc")
    assert not head["Cookie"]
    assert not head["X_User"]
    assert not head["X-Forwarded-Host"]
    path.server.sendall(OK.replace(b"OK", b"OK\r\nServer: a\r\nx-frame-options: b"))
    head = read_head(path.client)
    assert (head["Server"], head["X-Frame-Options"]) == (None, "DENY")


def test_a_request_without_a_host_gets_the_backends(front, origin):
    head, _ = Proxied(front(), origin).send(request(host="", version="1.0"))
    assert (head.line, head["Host"]) == ("GET / HTTP/1.1", origin.url.removeprefix("tcp://"))
