"""`http` and `static` get the same requests as a real nginx, and must answer as it does.

Where nginx departs from RFC 9110 or 9112, or those leave a choice, the answer is given here.
"""

import email.utils
import http.client
import itertools
import os
import random
import re
import time
from pathlib import Path, PurePath

import nginx
import pytest
from support import need

from edgectl._internal.build import media_types

PAGE = b"0123456789"


def ask(connect, target, *headers, method="GET", version="1.1", host="a"):
    lines = [f"{method} {target} HTTP/{version}", *[f"Host: {host}"] * (host is not None), *headers]
    with connect() as sock:
        sock.sendall("\r\n".join([*lines, "", ""]).encode())
        response = http.client.HTTPResponse(sock, method=method)
        response.begin()
        response.body = response.read()
        return response


def outcome(response):
    """Error pages differ, so only what a client would use is compared."""
    body = response.body if response.status < 300 else None
    return response.status, body, response.headers["Content-Range"]


@pytest.fixture
def describers(serve, chain, tmp_path):
    web = {"use": "http", "with": {"merge_slashes": "true"}}
    host = serve(chain("tcp", web, "describe.c", listen="tcp/7000"), isolation="process")
    with nginx.serving(tmp_path, r'return 200 "$uri\n$args\n$host";') as theirs:
        yield lambda: host.connect(7000), theirs


def test_targets(describers):
    rng = random.Random(1)
    pieces = ["/", "/", "/", ".", "..", "a", "b.", "%2e", "%2E%2e", "%2f", "%25", "%3f", "%23"]
    pieces += ["%5c", "\\", "+", ";", "é", "%c3%a9", "?", "#", "%00", "%g"]
    targets = ["/" + "".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(700)]
    targets += ["/a/%2e%2e%2fb", "/%2e%2e%2f", "//js//app.js", "/a/..", "/a/...", "/%252e%252e/"]
    targets += ["http://b/c/../d?e", "HTTPS://b", "http://b?c", "http://u@b/", "http:///a", "a/b"]
    statuses = set()
    for target in targets:
        if re.search(r"%(?![0-9a-fA-F]{2})", re.split("[?#]", target)[0]) or "?#" in target:
            assert "?#" in target or ask(describers[0], target).status == 400, target
            continue  # nginx lets some bad escapes through, and takes `#` there for the query
        ours, theirs = (outcome(ask(it, target)) for it in describers)
        assert ours == theirs, target
        statuses.add(ours[0])
    assert statuses == {200, 400}


def test_hosts_and_versions(describers):
    ours = describers[0]
    for request in (
        *({"host": it} for it in ("a.example", "a_b-c", "192.0.2.1", "[::1]", None)),
        *({"host": it} for it in ("", "a b", "a/b", "a..b", ".", ":80", "a\tb")),
        *({"version": it} for it in ("1.0", "1.2", "2.0", "3.0", "1", "1.1x")),
        {"version": "1.0", "host": None},
    ):
        mine, theirs = (outcome(ask(it, "/", **request)) for it in describers)
        assert mine == theirs, request
    for host in ("a:80", "a.", "a:", "[2001:db8::1]:443"):  # nginx's $host leaves parts out
        assert ask(ours, "/", host=host).body == b"/\n\n" + host.encode()
    for host in ("a:b", "a:1:2", "u@a", "a?b", "a#b", "a\\b", '"a"', "<a>", "[::1", "[::1]x", "é"):
        assert ask(ours, "/", host=host).status == 400, host
        assert ask(ours, "http://b/", host=host).status == 400, host
    assert ask(ours, "http://b:81/c", version="1.0", host=None).body == b"/c\n\nb:81"


@pytest.fixture
def sites(serve, chain, tmp_path):
    """Both servers have the same files, with the same date."""
    files = {"index.html": PAGE, "js/app.js": b"script", "js/index.html": b"js", "empty": b""}
    for name, content in files.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_bytes(content)
    static = {"use": "static", "with": {"root": "site"}}
    start = int(time.time())
    host = serve(chain("tcp", "http", static, listen="tcp/7000"), isolation="process")

    def ours():
        return host.connect(7000)

    modified = email.utils.parsedate_to_datetime(ask(ours, "/").headers["Last-Modified"])
    assert start <= modified.timestamp() <= time.time()
    os.utime(tmp_path / "site/index.html", (modified.timestamp(),) * 2)
    with nginx.serving(tmp_path, "root site; if_modified_since before;") as theirs:
        yield ours, theirs, int(modified.timestamp())


def test_files(sites):
    paths = ["/", "//", "//js/app.js", "/js//app.js", "/js/./app.js", "/x/../js/app.js", "/js"]
    paths += ["/js%2fapp.js", "/js/.", "/js/..", "/js/app.js/", "/JS/app.js", "/../site/", "/empty"]
    for path, method in itertools.product(paths, ("GET", "HEAD")):
        ours, theirs = (outcome(ask(it, path, method=method)) for it in sites[:2])
        assert ours == theirs, (method, path)
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert [ask(it, "/js/app.js", method=method).status for it in sites[:2]] == [405, 405]


def date(seconds):
    return email.utils.formatdate(seconds, usegmt=True)


def test_conditions(sites):
    *servers, modified = sites
    tags = [ask(it, "/").headers["ETag"] for it in servers]
    lists = ["TAG", "W/TAG", "*", '"other"', '"a,b" , TAG', 'W/"a",W/TAG']
    dates = [date(modified + it) for it in (-86400 * 400, -1, 0, 1, 86400 * 400)]
    for seconds in (modified - 1, modified):
        dates.append(time.asctime(time.gmtime(seconds)))
        dates.append(time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(seconds)))
    before = [f"If-Match: {it}" for it in lists] + [f"If-Unmodified-Since: {it}" for it in dates]
    after = [f"If-None-Match: {it}" for it in lists] + [f"If-Modified-Since: {it}" for it in dates]
    ranges = [
        f"Range: bytes=2-3\r\nIf-Range: {it}" for it in ("TAG", "W/TAG", '"a"', "*", "a", *dates)
    ]
    ranges += ["Range: bytes=2-3", "Range: bytes=20-"]
    requests = [[it] for it in before + after + ranges]
    rng = random.Random(1)
    requests += [[rng.choice(it) for it in (before, after, ranges)] for _ in range(150)]
    statuses = set()
    for headers in requests:
        ours, theirs = (
            outcome(ask(server, "/", *(it.replace("TAG", tag) for it in headers)))
            for server, tag in zip(servers, tags, strict=True)
        )
        assert ours == theirs, headers
        statuses.add(ours[0])
    assert statuses == {200, 206, 304, 412, 416}

    # Unlike the RFC, nginx heeds both of a pair, and refuses repeats and dates that it cannot read.
    for status, *headers in (
        (200, f"If-Match: {tags[0]}", f"If-Unmodified-Since: {date(0)}"),
        (304, f"If-None-Match: {tags[0]}", f"If-Modified-Since: {date(0)}"),
        (200, 'If-None-Match: "a"', f"If-Modified-Since: {date(modified)}"),
        (304, 'If-None-Match: "a"', f"if-none-match: {tags[0]}"),
        (200, 'If-Match: "a"', f"If-Match: {tags[0]}"),
        (200, *[f"If-Modified-Since: {date(modified)}"] * 2),
        (200, "If-Unmodified-Since: yesterday"),
        (200, "If-Unmodified-Since: Mon, 30 Feb 1998 00:00:00 GMT"),
        (412, "If-Unmodified-Since: Sun Nov  6 08:49:37 1960"),
    ):
        for method in ("GET", "HEAD"):
            assert ask(servers[0], "/", *headers, method=method).status == status, headers
    assert ask(servers[0], "/absent", "If-Match: *").status == 404
    unchanged = ask(servers[0], "/", "If-None-Match: *").headers
    assert (unchanged["ETag"], unchanged["Content-Type"]) == (tags[0], None)


def test_ranges(sites):
    numbers = ["", "0", "1", "9", "10", "11", "007", "9" * 18]
    wanted = [
        f"bytes={low}-{high}"
        for low, high in itertools.product(numbers, repeat=2)
        if (low or high) and not (low and high and int(high) < int(low))
    ]
    wanted += ["BYTES=1-2", "bytes=1-2 , 20-", "bytes=20-,30-", "bytes=0-,0-", "lines=1-2"]
    for value in wanted:
        ours, theirs = (outcome(ask(it, "/", f"Range: {value}")) for it in sites[:2])
        assert ours == theirs, value
    for path, value, expected in (
        ("/", "bytes=8-" + "9" * 30, (206, b"89", "bytes 8-9/10")),
        ("/", f"bytes={'9' * 30}-", (416, None, "bytes */10")),
        *(
            ("/", it, (200, PAGE, None))
            for it in ("bytes=0-0,2-2", "bytes=2-1", "bytes=-", "bytes=")
        ),
        ("/empty", "bytes=0-", (200, b"", None)),
    ):
        assert outcome(ask(sites[0], path, f"Range: {value}")) == expected, value


def test_without_a_date_conditions_on_one_are_ignored(serve, chain, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_bytes(PAGE)
    static = {"use": "static", "with": {"root": "site", "last_modified": "false"}}
    host = serve(chain("tcp", "http", static, listen="tcp/7000"), isolation="process")
    conditions = [f"If-Unmodified-Since: {date(0)}", f"If-Modified-Since: {date(4e9)}"]
    response = ask(host.connect, "/", *conditions, "Range: bytes=1-", f"If-Range: {date(0)}")
    assert (outcome(response), response.headers["Last-Modified"]) == ((200, PAGE, None), None)


def test_common_files_have_nginx_s_types():
    table = Path("/etc/nginx/mime.types")
    need(table.exists(), "nginx is not installed")
    rows = (row.split() for row in re.findall(r"[^{;]+(?=;)", table.read_text()))
    theirs = {name: kind for kind, *names in rows for name in names}
    common = "html css xml txt xhtml rss atom json wasm pdf zip docx xlsx odt jar m3u8 kml "
    common += "png jpg gif svg webp avif woff woff2 eot mp3 ogg mp4 webm mov ts mid"
    for name in common.split():
        assert media_types.of(PurePath(f"a.{name}")).partition(";")[0] == theirs[name], name
