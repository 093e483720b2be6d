"""`static`'s `host` and `response_headers`, which it shares with a route."""

import pytest
from test_http_like_nginx import ask
from test_static import FILES, load_yaml, site, write
from web import Http2

from edgectl._internal.build.chain import load
from edgectl._internal.errors import Mistake

POLICY = "default-src 'self'; img-src * data:; report-uri /r?a=%s"
HEADERS = {"Content-Security-Policy": POLICY, "Strict-Transport-Security": "max-age=63072000"}


@pytest.fixture(autouse=True)
def roots(tmp_path):
    write(tmp_path / "site", FILES)
    write(tmp_path / "blog", {"index.html": b"blog"})


@pytest.fixture
def web(chain):
    http = {"use": "http", "with": {"h2": True}}
    return lambda *stages: chain("tcp", http, *stages, listen="tcp/7000")


def route(**keys):
    return {"use": "route", "with": {"routes": [{"redirect": "https://new.example", **keys}]}}


def test_each_host_gets_its_own_site_and_headers(serve, web):
    blog = site(
        root="blog",
        host=["Blog.example", "*.blog.example", "::1", "bücher.example"],
        response_headers={"X-Site": "blog"},
    )
    main = site(host="a.example", fallback="index.html", response_headers=HEADERS)
    connect = serve(web(main, blog), isolation="process").connect
    for host in ("blog.example", "BLOG.example.:80", "x.blog.example", "[::1]:7000"):
        response = ask(connect, "/", host=host)
        assert (response.body, response.headers["X-Site"]) == (b"blog", "blog")
        assert "Content-Security-Policy" not in response.headers
    assert ask(connect, "/", host="xn--bcher-kva.example").body == b"blog"
    assert ask(connect, "http://blog.example/", host="a.example").body == b"blog"
    assert ask(connect, "/tiny.css", host="blog.example").status == 404
    for host in ("example", "x.a.example", "x.y.blog.example", "xblog.example", None):
        response = ask(connect, "/", host=host, version="1.0")
        assert (response.status, response.headers["X-Site"]) == (404, None)
    with connect() as sock:
        stream = Http2(sock).get("/a/page")  # of a.example
    assert (stream.body, stream.headers["content-security-policy"]) == (FILES["index.html"], POLICY)


def test_every_response_has_the_headers(serve, web):
    own = {"cache-control": "no-store", "Vary": "Origin", "X-Empty": ""}
    stage = site(
        not_found="404.html", compress=True, cache_control="public", response_headers=HEADERS | own
    )
    connect = serve(web(stage), isolation="process").connect
    answers = [
        (200, ask(connect, "/tiny.css")),
        (200, ask(connect, "/tiny.css", method="HEAD")),
        (200, long := ask(connect, "/assets/app.js")),
        (206, ask(connect, "/tiny.css", "Range: bytes=1-2")),
        (301, redirect := ask(connect, "/guide")),
        (304, ask(connect, "/tiny.css", "If-None-Match: *")),
        (404, ask(connect, "/missing")),
        (405, ask(connect, "/tiny.css", method="DELETE")),
        (412, ask(connect, "/tiny.css", 'If-Match: "other"')),
        (416, ask(connect, "/tiny.css", "Range: bytes=999-")),
    ]
    for status, response in answers:
        assert response.status == status
        for name, value in {**HEADERS, "Cache-Control": "no-store", "X-Empty": ""}.items():
            assert response.headers.get_all(name) == [value], status
    assert long.body == FILES["assets/app.js"]
    assert long.headers.get_all("Vary") == ["Origin", "Accept-Encoding"]
    assert redirect.headers["Location"] == "/guide/"


def test_the_longest_headers_fit_beside_the_longest_part(serve, web, tmp_path):
    write(tmp_path / "site", {"part": bytes(32 << 10)})
    headers = {f"x{number:03}": "1234" for number in range(1000)}
    with serve(web(site(response_headers=headers)), isolation="process").connect() as sock:
        stream = Http2(sock).get("/part")
    assert stream.body == bytes(32 << 10)
    assert headers.items() <= stream.headers.items()


@pytest.mark.parametrize(
    ("header", "said"),
    [
        (r'A: "b\r\nSet-Cookie: c"', "a line break"),
        (r'A: "b\nSet-Cookie: c"', "a line break"),
        (r'"A: b\r\nC": d', "has no setting"),
        ('"A: b": c', "not a header's name"),
        ("Content-Length: 1", "writes this header itself"),
        ("Transfer-Encoding: chunked", "writes this header itself"),
        ("Content-Range: bytes 0-1/2", "writes `content-range` itself"),
        ("Content-Encoding: gzip", "writes `content-encoding` itself"),
    ],
)
def test_static_s_headers_cannot_split_or_reframe_a_response(tmp_path, header, said):
    with pytest.raises(Mistake, match=f"chain.yaml:11: error: .*{said}"):
        load_yaml(tmp_path, "response_headers:", "  X-Good: a", f"  {header}")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("host: https://a.example", "is not a host's name"),
        ("host: [a.example, _]", "leave `host` out"),
        ("response_headers: [A: b]", "Write a map"),
        ("response_headers: {A: $host}", "is a variable"),
        ("response_headers: {A: {secret: b}}", "cannot be a secret"),
        (f"response_headers: {{A: {'b' * 8192}}}", "more than 8 KiB"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_host_or_header_is_refused_with_its_line(tmp_path, line, said):
    with pytest.raises(Mistake, match=f"(?s)chain.yaml:9: error: .*{said}"):
        load_yaml(tmp_path, line)


def test_a_page_hides_only_the_stages_of_its_own_hosts(web):
    def app(**settings):
        return site(fallback="index.html", **settings)

    for *earlier, host in (
        (app(), "a.example"),
        (app(host="*.example"), "A.example"),
        (app(host="a.example"), app(host="b.example"), ["a.example", "b.example"]),
    ):
        with pytest.raises(Mistake, match="hides this stage's files"):
            load(web(*earlier, site(host=host)))
    load(web(app(host="a.example"), app(host=["a.example", "b.example"]), app()))


def test_a_route_and_a_site_are_warned_of_only_if_one_hides_the_other(web, capsys):
    def warnings(*stages):
        load(web(*stages))
        return capsys.readouterr().err

    app = site(host="a.example", fallback="index.html")
    assert "every GET for this route" in warnings(app, route(host="a.example", path="/api"))
    assert "every GET for this stage's files" in warnings(route(host="*.example"), app)
    assert not warnings(app, route(host="b.example"))
    assert not warnings(app, route())
    assert not warnings(route(host="b.example"), app)
    assert not warnings(route(host="a.example", path="/api"), app)
