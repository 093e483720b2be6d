"""The `tls` stage, its secrets, and the examples that use it."""

import functools
import hashlib
import http.server
import json
import os
import random
import socket
import ssl
import threading
from pathlib import Path

import pytest
from browser import chromium
from support import MICRO_VMS, ROOT, eventually, read, row, tool, under

from edgectl._internal import places
from edgectl.testing import HostError

KINDS = {"ecdsa": ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"], "rsa": ["rsa:2048"]}


@pytest.fixture
def pair(tmp_path):
    def make(name, kind="ecdsa", *more):
        cert, key = tmp_path / f"{name}.crt", tmp_path / f"{name}.key"
        command = [
            "openssl",
            "req",
            "-x509",
            "-nodes",
            "-subj",
            f"/CN={name}",
            "-newkey",
            *KINDS[kind],
        ]
        tool(*command, "-addext", f"subjectAltName=DNS:{name}", "-out", cert, "-keyout", key, *more)
        return {"cert": cert.name, "key": key.name}

    return make


@pytest.fixture
def secure(serve, chain):
    def secure(settings, last="stream.c", isolation="process", **options):
        last = {"source" if "." in last else "use": last, "group": "app"}
        path = chain("tcp", {"use": "tls", "with": settings}, last, listen="tcp/7000")
        return serve(path, isolation=isolation, **options)

    return secure


def shake(host, name=None, trust=None, alpn=(), own=None):
    context = ssl.create_default_context(cafile=trust)
    if not trust:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(alpn)
    if own:
        context.load_cert_chain(*own)
    return context.wrap_socket(host.connect(), server_hostname=name, suppress_ragged_eofs=False)


def facts(sock):
    with sock:
        sock.sendall(b"facts")
        return read(sock).decode().split()


def local_certificate(host):
    (path,) = host.home.glob("certificates/*/*/cert.pem")
    return path


def curl(host, port, path="/", *options):
    trust = ["--cacert", local_certificate(host), "--connect-to", f"::{host.target}:"]
    return tool(*host.prefix, "curl", "-sS", *trust, *options, f"https://localhost:{port}{path}")


@pytest.mark.on_stand_in
def test_the_https_example(edge, example, capsys):
    host = edge(example("https.yaml"))
    assert [curl(host, 8443) for _ in range(2)] == [
        (ROOT / "chains/site/index.html").read_text()
    ] * 2
    eventually(lambda: row(host)["exited"] == row(host)["started"] == 2)
    assert local_certificate(host).with_name("key.pem").stat().st_mode & 0o077 == 0
    host.close()
    assert "uses a self-signed one" in capsys.readouterr().err


@under("process")
def test_the_handler_example(edge, example):
    host = edge(example("hello.yaml"))
    assert curl(host, 8445, "/you", "-w", "%{http_version}") == "Hello, you\n2"
    assert curl(host, 8445, "/you", "--http1.1") == "Hello, you\n"


def test_the_proxy_example(serve, example, isolation):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=ROOT / "chains")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as origin:
        path = example("tls-proxy.yaml")
        path.write_text(path.read_text().replace("8080", str(origin.server_port)))
        host = serve(path, isolation=isolation)
        host.target, host.prefix = host.address, []
        threading.Thread(target=origin.handle_request, daemon=True).start()
        assert curl(host, 8444, "/hello.c") == (ROOT / "chains/hello.c").read_text()


def test_the_front_example(serve, example):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=ROOT / "chains")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as origin:
        path = example("front.yaml")
        path.write_text(path.read_text().replace("8080", str(origin.server_port)))
        host = serve(path, isolation="process")
        host.target, host.prefix = host.address, []
        threading.Thread(target=origin.handle_request, daemon=True).start()
        assert curl(host, 8446, "/old/hello.c", "-L") == (ROOT / "chains/hello.c").read_text()
    assert curl(host, 8446) == (ROOT / "chains/site/index.html").read_text()


def test_a_browser_gets_the_page(serve, example, tmp_path):
    host = serve(example("https.yaml"))
    url = f"https://{host.address}:8443/"
    assert "yours alone</h1>" in tool(*chromium(tmp_path, host.address), "--dump-dom", url)


def test_testssl_finds_only_modern_protocols_and_no_weakness(serve, example, tmp_path):
    host = serve(example("front.yaml"), isolation="process")
    checks = ["--protocols", "--std", "--heartbleed", "--ccs", "--crime", "--poodle"]
    checks += ["--renegotiation"]  # which HTTP/2 forbids
    tool(
        "testssl",
        "--nodns",
        "none",
        "--warnings",
        "off",
        "--jsonfile",
        tmp_path / "found",
        *checks,
        f"{host.address}:8446",
        status=None,
    )
    found = {each["id"]: each for each in json.loads((tmp_path / "found").read_text())}
    offered = [
        name
        for name in found
        if name[:3] in ("SSL", "TLS") and found[name]["finding"].startswith("offered")
    ]
    assert offered == ["TLS1_2", "TLS1_3"]
    assert found["ALPN_HTTP2"]["finding"] == "h2"
    assert found["ALPN"]["finding"] == "http/1.1"
    assert found["heartbleed"]["severity"] == found["secure_client_renego"]["severity"] == "OK"
    assert not [
        each for each in found.values() if each["severity"] in ("LOW", "MEDIUM", "HIGH", "CRITICAL")
    ]
    assert row(host)["crashed"] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_both_versions_with_each_kind_of_key(secure, pair, tmp_path, kind):
    host = secure(pair("a.example", kind))
    client = [
        "openssl",
        "s_client",
        "-connect",
        f"{host.address}:7000",
        "-ign_eof",
        "-CAfile",
        tmp_path / "a.example.crt",
    ]
    for option, version in (("-tls1_2", "TLSv1.2"), ("-tls1_3", "TLSv1.3")):
        said = tool(*client, option, "-servername", "a.example", input=b"facts")
        # OpenSSL may print a session ticket between the reply and the word for a clean close.
        for text in (f"New, {version}", "Verification: OK", "a.example - - ", "closed\n"):
            assert text in said
    assert "alert" in tool(*client, "-tls1_1", "-cipher", "ALL:@SECLEVEL=0", status=1)


def test_the_name_chooses_a_certificate_and_alpn_a_protocol(secure, pair, tmp_path):
    host = secure(
        {"certificates": [pair("a.example"), pair("*.b.example", "rsa")], "alpn": ["h2", "b"]}
    )
    assert facts(shake(host, "x.b.example", tmp_path / "*.b.example.crt", ["c", "b"])) == [
        "x.b.example",
        "b",
        "-",
    ]
    assert facts(shake(host, "a.example", tmp_path / "a.example.crt")) == ["a.example", "-", "-"]
    assert facts(shake(host)) == ["-"] * 3
    with pytest.raises(ssl.SSLError, match=r"(?i)no.application.protocol|\[SSL\] unknown"):
        shake(host, alpn=["c"])


def test_http_port_passes_bytes_through_and_facts_tell_the_ports_apart(serve, chain):
    def fact(sock, name):
        sock.sendall(f"fact {name}".encode())
        return sock.recv(100).decode()

    tls = {"use": "tls", "with": {"http_port": 7001}}
    path = chain("tcp", tls, "stream.c", "http", listen=["tcp/7001", "tcp/7000", "tcp/7002"])
    host = serve(path, isolation="process")
    plain = host.connect(7001)
    assert [fact(plain, "tls"), fact(plain, "https_port")] == ["-", "7000"]
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for name, version in (("1.3", ssl.TLSVersion.TLSv1_3), ("1.2", ssl.TLSVersion.TLSv1_2)):
        context.maximum_version = version
        with context.wrap_socket(host.connect(7002)) as sock:
            assert [fact(sock, "tls"), fact(sock, "https_port")] == [name, "-"]


@pytest.mark.parametrize(
    ("listen", "last", "said"),
    [
        (["tcp/443", "tcp/8080"], "http", "`listen` has no `tcp/80`"),
        (["tcp/80"], "http", "leaves none for TLS"),
        (["tcp/443", "tcp/80"], "echo", "needs a later `http` stage"),
    ],
)
def test_an_http_port_that_cannot_work_is_refused(chain, edgectl, listen, last, said):
    path = chain("tcp", {"use": "tls", "with": {"http_port": 80}}, last, listen=listen)
    assert said in edgectl("check", path, status=1)


@pytest.mark.parametrize("rule", ["required", "optional"])
def test_client_certificates(secure, pair, tmp_path, rule):
    authority = pair("authority")
    signed = [
        "-CA",
        tmp_path / "authority.crt",
        "-CAkey",
        tmp_path / "authority.key",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    good, stranger = (
        [tmp_path / name for name in each.values()]
        for each in (pair("good", "ecdsa", *signed), pair("stranger"))
    )
    host = secure({**pair("a.example"), "client_ca": authority["cert"], "client_cert": rule})
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(good[0].read_text())).hexdigest()
    assert facts(shake(host, own=good))[2] == digest
    for own in [stranger, None][: 2 if rule == "required" else 1]:
        with pytest.raises(ssl.SSLError, match="ALERT"):
            facts(shake(host, own=own))
    assert rule == "required" or facts(shake(host))[2] == "-"


def test_bulk_data_and_garbage(secure):
    host, rng = secure({}, "echo"), random.Random(1)
    with shake(host) as sock:
        for size in (1, 16_384, 16_385, 200_000):
            sock.sendall(data := rng.randbytes(size))
            assert read(sock, size) == data
        with socket.socket(fileno=os.dup(sock.fileno())) as below:
            below.sendall(b"\x17\3\3\0\x20" + bytes(32))
        with pytest.raises(ssl.SSLError, match="BAD_RECORD_MAC"):
            sock.recv(1)
    plain = host.connect()
    plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert read(plain)[:1] == b"\x15"
    assert row(host)["crashed"] == 0


def test_plain_http_on_the_port_of_a_web_server_is_told_to_use_https(secure):
    host = secure({}, "http")
    plain = host.connect()
    plain.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    answer = read(plain)
    assert answer.startswith(b"HTTP/1.1 400")
    assert answer.endswith(b"use https://\n")
    with shake(host) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert read(sock, 12) == b"HTTP/1.1 404"


def test_handshakes_in_one_reused_sandbox_share_no_random(serve, chain):
    path = chain("tcp", "tls", "echo", listen="tcp/7000", pool={"warm": 1, "max": 1})
    host, randoms = serve(path, isolation="process", workers=1), set()
    for _ in range(5):
        said = tool("openssl", "s_client", "-connect", f"{host.address}:7000", "-trace")
        # A HelloRetryRequest may come first. It is a ServerHello too, whose random is fixed.
        randoms.add(said.split("ServerHello")[-1].split("random_bytes")[1].split()[1])
        eventually(lambda: row(host)["instances"] == 0)
    assert (len(randoms), row(host)["created"]) == (5, 1)


def test_keys_that_cannot_serve_are_refused_first(secure, pair, tmp_path):
    good, other = pair("a"), pair("b")
    tool(
        "openssl",
        "pkey",
        "-in",
        tmp_path / "a.key",
        "-aes128",
        "-passout",
        "pass:1234",
        "-out",
        tmp_path / "locked",
    )
    for change, said in (
        ({"key": other["key"]}, "the key does not match the certificate"),
        ({"key": "locked"}, "without a passphrase"),
        ({"cert": "a.key"}, "not a file of PEM certificates"),
        ({"client_cert": "required"}, "needs `client_ca`"),
        ({"key": "absent"}, "no file `absent`"),
        ({"key": {"secret": "mine"}}, "Add --secret default/mine=FILE"),
    ):
        with pytest.raises(HostError, match=said):
            secure(good | change)


def test_a_key_is_in_no_bundle_log_or_sandbox(serve, chain, pair, edgectl, tmp_path):
    pair("a.example")
    key, cert = ((tmp_path / f"a.example.{part}").read_text() for part in ("key", "crt"))
    (tmp_path / "both.pem").write_text("\ufeff" + key + cert, newline="\r\n")
    tls = {"use": "tls", "with": {"cert": "both.pem", "key": "both.pem"}}
    path = chain("tcp", tls, {"use": "echo", "group": "app"}, listen="tcp/7000", pool={"warm": 1})
    edgectl("build", path, "-o", "a.bundle")
    assert "test.key1" in edgectl("inspect", "a.bundle")
    assert "needs the secret `test.key1`" in edgectl("run", "a.bundle", status=1)
    host = serve(
        tmp_path / "a.bundle",
        isolation="process",
        workers=1,
        options=["--secret", f"test.key1={tmp_path}/both.pem"],
    )
    shake(host, "a.example", tmp_path / "a.example.crt").close()
    mark = key.splitlines()[2].encode()
    shown = edgectl("inspect", "a.bundle", "--json") + json.dumps([host.logs(), host.status()])
    assert mark not in shown.encode() + (tmp_path / "a.bundle").read_bytes()
    assert mark not in Path(f"/proc/{host.process.pid}/cmdline").read_bytes()
    memories = [
        fd
        for fd in Path(f"/proc/{host.process.pid}/fd").iterdir()
        if "edgectl-memory" in str(fd.readlink())
    ]
    assert any(cert.splitlines()[2].encode() in fd.read_bytes() for fd in memories)
    assert not any(mark in fd.read_bytes() for fd in memories)


@under(*MICRO_VMS)
def test_a_snapshot_with_a_secret_never_touches_the_disk(serve, chain, isolation, tmp_path):
    secret = os.urandom(16).hex()
    (tmp_path / "secret").write_text(secret)
    path = chain("udp", {"source": "api.c", "with": {"a": {"secret": "s"}}})
    host = serve(path, isolation=isolation, options=["--secret", f"s={tmp_path}/secret"])
    assert [host.client().request(b"setting a").decode() for _ in range(2)] == [secret] * 2
    tool("grep", "-r", secret, places.cache() / "snapshots", status=1)
