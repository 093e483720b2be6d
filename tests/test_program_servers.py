"""Real servers run unmodified, and each connection gets a fresh copy."""

import functools
import os
import random
import shutil
import struct
from http.client import HTTPConnection
from pathlib import Path

import pytest
from container_images import Layout, busybox_layer, entry, link, tar
from program_bundles import write_files
from program_hosts import PYTHON_LIBRARY, SERVERS, bundled, isolation  # noqa: F401
from rust_projects import TARGET_FOLDER
from support import need, read, tool

LARGE = random.Random(1).randbytes(3 << 20)
NGINX_CONF = """
daemon off; master_process off; pid /tmp/nginx.pid; events {}
http {
    access_log /dev/stdout;
    server { listen 8000; root /tmp; sendfile on; dav_methods PUT; client_max_body_size 9m; }
}
"""
ENTRYPOINT = """#!/bin/sh
set -e
: "${PORT:=8000}"
[ -x /bin/lines ] || exit 1
echo "starting $1 on port $PORT"
exec "$@" "$PORT"
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Builds each chain once. A chain is a function that writes a folder and gives its stage."""

    @functools.cache
    def build(chain, *arguments):
        folder = tmp_path_factory.mktemp(chain.__name__)
        return bundled(folder, **chain(folder, *arguments))

    return build


@pytest.fixture
def start(serve, built, isolation):  # noqa: F811
    def start(chain, *arguments):
        hosts.append(serve(built(chain, *arguments), isolation=isolation, workers=1))
        return hosts[-1]

    hosts = []
    yield start
    # A call that the layer lacks would be logged, even if the server got by without it.
    assert [it for host in hosts for it in host.logs() if "not supported" in it["text"]] == []


def installed(path):
    need(Path(path).exists(), f"{path} is not installed")
    return path


def request(sock, path, body=None, method=None):
    """The body of the response, or its status if that is an error."""
    connection = HTTPConnection("localhost")
    connection.sock = sock.dup()
    connection.request(method or ("POST" if body else "GET"), path, body)
    with connection.getresponse() as response:
        content = response.read()
    connection.close()
    return content if response.status < 400 else response.status


def count_by_http(sock):
    return int(request(sock, "/count"))


def count_by_line(sock, line=b"\n"):
    sock.sendall(line)
    with sock.makefile("rb") as answer:
        return int(answer.readline().strip(b":\r\n"))


def assert_fresh(host, count, first=1, connect=None):
    """Two connections that are open together count apart, and so does one that comes later."""
    connect = connect or host.connect
    with connect() as one, connect() as other:
        assert [count(it) - first for it in (one, one, other, one, other)] == [0, 1, 0, 2, 1]
    with connect() as later:
        assert count(later) == first


def python(_, script, *packages):
    paths = [installed(f"/usr/lib/python3/dist-packages/{name}") for name in packages]
    files = {it: it for it in (PYTHON_LIBRARY, *paths)} | {"/app.py": str(SERVERS / script)}
    unused = [f"{PYTHON_LIBRARY}/{name}" for name in ("test", "config-*")]
    stage = {"program": ["/usr/bin/python3", "/app.py"], "files": files, "exclude": unused}
    return stage | ({"warm_up": ["/count"]} if "flask" in packages else {})


def test_flask_with_sqlite(start):
    packages = ("flask", "werkzeug", "jinja2", "markupsafe", "itsdangerous", "click")
    host = start(python, "flask_app.py", *packages)
    # Flask's own server closes each connection. The first row is the warm-up's.
    assert [count_by_http(host.connect()) for _ in range(3)] == [2, 2, 2]
    for _ in range(2):  # the table would exist the second time, if the database were shared
        assert request(host.connect(), "/echo", LARGE) == LARGE


def test_asyncio_with_websockets(start):
    host = start(python, "websocket_server.py", "websockets")

    def connect():
        sock = host.connect()
        sock.sendall(
            b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += sock.recv(1) or pytest.fail(f"the response ended after {head}")
        assert head.startswith(b"HTTP/1.1 101 ")
        return sock

    no_mask = bytes(4)

    def count(sock):
        sock.sendall(b"\x81\x85" + no_mask + b"count")
        return int(read(sock, 3).removeprefix(b"\x81\x01"))

    assert_fresh(host, count, connect=connect)
    sock, length = connect(), struct.pack(">Q", len(LARGE))
    sock.sendall(b"\x82\xff" + length + no_mask + LARGE)
    assert read(sock, 10 + len(LARGE)) == b"\x82\x7f" + length + LARGE


def node(_):
    need(shutil.which("node"), "node is not installed")
    program = [tool("node", "-p", "process.execPath").strip(), "/app.js"]
    files = {"/app.js": str(SERVERS / "node_http.js")}
    return {"program": program, "files": files, "warm_up": ["/count"]}


def test_node(start):
    host = start(node)
    assert_fresh(host, count_by_http, first=2)
    sock = host.connect()
    assert request(sock, "/echo", LARGE) == LARGE
    assert request(sock, "/fetch") == b"2"
    assert request(sock, "/worker") == b"42"
    assert request(sock, "/interfaces") == b"127.0.0.1/8"


def go(folder):
    need(shutil.which("go"), "go is not installed")
    command = ["go", "build", "-o", folder / "server", SERVERS / "go_http.go"]
    tool("env", "CGO_ENABLED=0", *command)
    return {"program": ["/server"], "files": {"/server": "server"}, "warm_up": ["/count"]}


def test_go(start):
    host = start(go)
    assert_fresh(host, count_by_http, first=2)
    sock = host.connect()
    assert request(sock, "/echo", LARGE) == LARGE
    assert request(sock, "/collect") == b"collected"


def tokio(_):
    need(shutil.which("cargo"), "cargo is not installed")
    manifest = SERVERS / "tokio/Cargo.toml"
    tool("cargo", "build", "--locked", "--manifest-path", manifest, "--target-dir", TARGET_FOLDER)
    return {"program": ["/server"], "files": {"/server": str(TARGET_FOLDER / "debug/tokio-server")}}


def test_tokio(start):
    assert_fresh(start(tokio), count_by_line)


def redis(_):
    return {"program": [installed("/usr/bin/redis-server"), "--protected-mode", "no", "--save", ""]}


def test_redis(start):
    host = start(redis)
    assert_fresh(host, lambda sock: count_by_line(sock, b"INCR visits\r\n"))
    sock, value = host.connect(), b"$%d\r\n%s\r\n" % (len(LARGE), LARGE)
    sock.sendall(b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n" + value + b"SAVE\r\nBLPOP b 0.01\r\nGET a\r\n")
    expected = b"+OK\r\n+OK\r\n*-1\r\n" + value
    assert read(sock, len(expected)) == expected

    sock.sendall(b"BGSAVE\r\nSTRLEN b\r\n")
    with sock.makefile("rb") as answer:
        assert (answer.readline()[:4], answer.readline()) == (b"-ERR", b":0\r\n")
    assert "Run it as one process" in host.wait_for_log("there is no `fork` here")["text"]


def nginx(folder):
    write_files(folder, {"nginx.conf": NGINX_CONF, "empty/.keep": ""})
    program = [installed("/usr/sbin/nginx"), "-c", "/nginx.conf", "-e", "stderr"]
    return {"program": program, "files": {"/nginx.conf": "nginx.conf", "/var/lib/nginx": "empty"}}


def test_nginx(start):
    host = start(nginx)
    one, other = host.connect(), host.connect()
    assert request(one, "/file", LARGE, "PUT") == b""
    assert request(one, "/file") == LARGE
    assert request(other, "/file") == 404
    host.wait_for_log(f"{other.getsockname()[0]} - - [")


def musl_image(folder, linking):
    """An image laid out as Alpine's are, whose entrypoint is a script."""
    tool("musl-gcc", linking, "-o", folder / "lines", SERVERS / "lines.c")
    loader = Path(installed("/lib/ld-musl-x86_64.so.1")).read_bytes()
    library = [entry("lib/ld-musl-x86_64.so.1", loader), link("lib/libc.so", "ld-musl-x86_64.so.1")]
    own = [entry("bin/lines", (folder / "lines").read_bytes()), entry("start", ENTRYPOINT.encode())]
    layers = [busybox_layer(), tar(*([] if linking == "-static" else library), *own)]
    layout = Layout(folder / "image")
    layout.tag("latest", layout.image(layers, Entrypoint=["/start"], Cmd=["lines"]))
    return {"image": "./image"}


@pytest.mark.parametrize("linking", ["-pie", "-static"])
def test_a_musl_image_with_an_entrypoint_script(start, linking):
    host = start(musl_image, linking)
    assert_fresh(host, count_by_line)
    host.wait_for_log("starting lines on port 8000")


def dnsmasq(_):
    options = ["--keep-in-foreground", "--log-facility=-", "--address=/a.test/192.0.2.7"]
    program = [installed("/usr/sbin/dnsmasq"), *options]
    return {"program": program, "top": {"listen": "udp/7000"}, "before": ["udp"]}


def test_dnsmasq_over_udp(start):
    host = start(dnsmasq)
    for _ in range(2):
        query = os.urandom(2) + b"\1\0\0\1\0\0\0\0\0\0" + b"\1a\4test\0" + b"\0\1\0\1"
        answer = host.client().request(query)
        assert (answer[:2], list(answer[-4:])) == (query[:2], [192, 0, 2, 7])
