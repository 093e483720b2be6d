"""Three hosts behind a router, each in a network namespace, with real etcd and a real registry."""

import base64
import http.server
import itertools
import json
import operator
import re
import secrets
import shutil
import socket
import ssl
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from hosts import ETCD_LOGIN_COMMANDS, Traffic, certificate, cli, etcd, loopback, poke, registry
from support import SERVICE, TIMEOUT, eventually, read, tool
from three_hosts import ROUTER, Network

from edgectl._internal.client.api import Api
from edgectl.testing import Client

LEASE = 5


class Site(Network):
    """The router also has etcd and the registry, and runs the commands."""

    def __init__(self, folder, nodes):
        super().__init__()
        self._sources = itertools.count(1)
        self.enter_context(self.inside(self.router))
        self.etcd = self.enter_context(etcd(folder, ROUTER)).start()
        self.registry = self.enter_context(registry(folder, ROUTER)).start()

        pair = certificate(folder, "pool", *(f"10.0.0.{n}" for n in (1, 2, 3)))
        (folder / "secrets.key").write_text(secrets.token_hex(32))
        pool = {
            "lease": f"{LEASE}s",
            "etcd": {"endpoints": self.etcd.url},
            "registry": {"url": self.registry.url},
        }
        self.nodes = {}
        for n in (1, 2, 3):
            node = self.nodes[f"edge{n}"] = nodes(
                f"edge{n}",
                self.prefix(self.namespaces[f"edge{n}"]),
                interface="data",
                workers=1,
                labels={"side": "east" if n > 1 else "west"},
                health=f"10.0.0.{n}:8080",
                api={"listen": f"10.0.0.{n}:7443", "ca": pair["cert"], **pair},
                secrets_key="secrets.key",
                pool=pool,
            )
            node.spawn()
        for node in self.nodes.values():
            node.await_ready()
        eventually(lambda: self.states() == ["live"] * 3)
        self.env = {
            "pool": ",".join(f"10.0.0.{n}" for n in (1, 2, 3)),
            "token": node.cli("token", "create", "--operator").strip(),
            "ca": pair["cert"],
        }

    def cli(self, *arguments, **more):
        return cli(*arguments, **self.env, **more)

    def states(self):
        return [it["state"] for it in self.nodes["edge3"].api.get("/v1/hosts")]

    def healthy(self, path="/health/default/test"):
        def is_healthy(n):
            try:
                with (
                    self.inside(self.router),
                    socket.create_connection((f"10.0.0.{n}", 8080), TIMEOUT) as sock,
                ):
                    sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                    return read(sock).split()[1] == b"200"
            except OSError:
                return False

        return [f"edge{n}" for n in (1, 2, 3) if is_healthy(n)]

    def route(self, hosts=None):
        """What a router's health checker does."""
        hosts = hosts or self.healthy()
        super().route(*hosts)
        return hosts

    def newcomer(self):
        sock, number = self.socket(socket.AF_INET, socket.SOCK_DGRAM), next(self._sources)
        sock.bind((f"198.19.{number >> 8}.{number & 255}", 0))
        sock.connect((SERVICE[4], 7000))
        return Client(sock)

    def word(self):
        client = self.newcomer()
        with client.socket:
            return client.request(b"").decode().removesuffix(" 1")

    def words(self):
        return {self.word() for _ in range(30)}


@pytest.fixture
def site(tmp_path, nodes):
    with Site(tmp_path, nodes) as site:
        yield site


@pytest.fixture
def version(version):
    return lambda *arguments, **keys: version(*arguments, address=SERVICE[4], **keys)


def test_rollouts_behind_a_multipath_route(site, version, tmp_path):
    assert site.cli("deploy", version("one"), "--watch", "300ms").endswith(
        "live on edge1, edge2, edge3\n"
    )
    assert len(site.route()) == 3
    regulars = [site.newcomer() for _ in range(30)]
    assert {it.request(b"log") for it in regulars} == {b"one 1"}
    assert all(it["started"] for it in json.loads(site.cli("status", "--json"))["chains"])
    assert re.search(r"\ndefault/test +1 +live +3/3 +udp/7000 +process +30 ", site.cli("status"))
    eventually(lambda: len(site.cli("logs", "test").splitlines()) == 30)

    with Traffic(site.word) as traffic:
        site.cli("deploy", version("two"), "--batch", "1")
        progress = [line for line in cli.said.splitlines() if "revision 2" in line]
    assert set(traffic.answers) == {"one", "two"}
    states = ({line.split(":")[0]: line.split()[-1]} for line in progress)
    moments = [Counter(it.values()) for it in itertools.accumulate(states, operator.or_)]
    assert max(it["starting"] for it in moments) <= 1
    assert moments[-1] == {"ready": 3}
    assert ({it.request(b"") for it in regulars}, site.words()) == ({b"one 2"}, {"two"})

    with Traffic(lambda: poke(site.newcomer()), 0.01):
        said = site.cli("deploy", version("three", "message"), "--watch", "1m", status=1)
    assert "revision 3 of default/test failed on edge1: it crashed" in said
    assert [node.row()["crashed"] > 0 for node in site.nodes.values()] == [True, False, False]
    assert site.words() == {"two"}
    site.cli("rollback", "test")
    assert site.words() == {"one"}

    site.cli("client", "set", "test", "all", "198.19.200.0/24", "--with", "version.word=own")
    (tmp_path / "word").write_text("hidden")
    site.cli(
        "deploy", version({"secret": "word"}), "--secret", f"word={tmp_path}/word", "--batch", "3"
    )
    assert site.words() == {"hidden"}
    dump = tool(
        "etcdctl",
        "--endpoints",
        site.etcd.url,
        "get",
        "--prefix",
        "/edgectl/",
    )
    assert "secrets/default" in dump
    assert "hidden" not in dump
    site._sources = itertools.count(200 << 8)
    assert {site.word().split()[0] for _ in range(30)} == {"own"}
    assert "revision 5: bundle" in site.cli("logs", "--audit")
    assert site.cli("remove", "test") == "default/test: removed from edge1, edge2, edge3\n"
    assert (site.healthy(), len(site.healthy("/health"))) == ([], 3)


def test_a_version_that_answers_5xx_stops_at_the_first_host(site, chain):
    def web(status):
        logging = {"use": "http", "with": {"access_log": True}}
        handler = {"source": "records.c", "with": {"status": status}}
        return chain("tcp", logging, handler, listen="tcp/7000", address=SERVICE[4])

    def ask():
        with site.socket(socket.AF_INET, socket.SOCK_STREAM) as sock:
            sock.bind((f"198.19.0.{next(site._sources) % 250 + 1}", 0))
            sock.connect((SERVICE[4], 7000))
            sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return int(read(sock).split()[1])

    site.cli("deploy", web(200))
    site.route()
    assert {ask() for _ in range(30)} == {200}
    with Traffic(ask):
        said = site.cli("deploy", web(500), "--watch", "10m", status=1)
    assert "revision 2 of default/test failed on edge1: it answered" in said
    lines = map(json.loads, site.cli("logs", "--access", "--json").splitlines())
    served = {(it["host"], it["revision"], it["status"]) for it in lines}
    assert served == {("edge1", 2, 500), *((name, 1, 200) for name in site.nodes)}


def test_a_chain_moves_when_its_host_drains_or_dies(site, version):
    assert "live on edge2, edge3" in site.cli("deploy", version("one"), "--label", "side=east")
    site.route(["edge1"])
    with (
        Traffic(lambda: poke(site.newcomer()), 0.02),
        Traffic(lambda: len(site.healthy("/health"))) as checks,
    ):
        moving = ("deploy", version("bad", "message"), "--label", "side=west", "--watch", "1m")
        assert "failed on edge1: it crashed" in site.cli(*moving, status=1)
    assert set(checks.answers) == {3}
    eventually(lambda: site.healthy() == ["edge2", "edge3"])
    site.cli("deploy", version("one"), "--replicas", "2", "--any-host", "--watch", "0")
    assert site.route() == ["edge2", "edge3"]
    site.route(["edge2"])
    (regular := site.newcomer()).request(b"")
    site.cli("hosts", "drain", "edge2")
    eventually(lambda: site.healthy() == ["edge1", "edge3"])
    assert (site.healthy("/health"), regular.request(b"")) == (["edge1", "edge3"], b"one 2")
    eventually(lambda: "edge2" not in site.nodes["edge3"].deployment()["hosts"])
    site.cli("hosts", "resume", "edge2")
    eventually(lambda: site.healthy() == ["edge1", "edge3"])

    site.nodes["edge1"].kill()  # which also leads
    assert site.route() == ["edge3"]
    with Traffic(site.word) as traffic:
        eventually(lambda: site.route() == ["edge2", "edge3"])
    assert (set(traffic.answers), site.states()) == ({"one"}, ["lost", "live", "live"])

    said = site.cli("deploy", version("two"), "--replicas", "all", status=1)
    assert "reached 2 of 3 hosts: edge2, edge3\nNot reached: edge1 (lost)" in said
    site.nodes["edge1"].start()
    eventually(lambda: site.nodes["edge3"].deployment()["state"] == "live")
    site.route(["edge1"])
    assert site.word() == "two"
    assert "is live" in site.cli("hosts", "forget", "edge1", status=1)
    assert "Name the host" in site.cli("hosts", "drain", status=2)
    site.cli("hosts", "drain", "edge1")
    site.nodes["edge1"].stop()
    assert site.cli("deploy", version("three")).endswith("live on edge2, edge3\n")
    assert "edge1" not in site.cli("hosts", "forget", "edge1")


def test_a_host_that_is_cut_off_serves_on_and_catches_up(site, version):
    site.cli("deploy", version("one"), "--watch", "0")
    site.cli("deploy", version("gone", name="gone", listen="udp/7001"))
    cut_off, rule = (
        site.nodes["edge1"],
        "add table ip cut; add chain ip cut in {type filter hook input priority 0;}",
    )
    site.route(["edge1"])
    with Traffic(site.word, 0.02) as traffic:
        tool("nft", f"{rule}; add rule ip cut in ip saddr 10.0.0.1 tcp dport 2379 drop")
        eventually(lambda: site.states()[0] == "lost" and cut_off.api.status()["problem"])
        assert "cannot check a token" in site.cli("hosts", status=1)
        remote = Api(cut_off.home, [("10.0.0.1", 7443)], site.env["token"], site.env["ca"])
        with remote.request("GET", "/v1/metrics") as metrics:
            assert b"\nedgectl_host_in_touch 0.0\n" in metrics.read()
        assert "out of touch with its pool" in cut_off.cli("deploy", version("two"), status=1)
        assert "Not reached: edge1 (lost)" in site.nodes["edge2"].cli(
            "deploy", version("two"), status=1
        )
        assert "edge1 may still serve default/gone" in site.nodes["edge2"].cli(
            "remove", "gone", status=1
        )
    assert (set(traffic.answers), len(site.healthy())) == ({"one"}, 3)
    with Traffic(site.word, 0.02) as traffic:
        tool("nft", "delete table ip cut")
        eventually(lambda: traffic.answers[-1] == "two" and not cut_off.row("gone"))
    assert set(traffic.answers) == {"one", "two"}


def test_without_etcd_and_the_registry_hosts_serve_and_restart(site, version, tmp_path):
    (tmp_path / "word").write_text("one")
    site.cli(
        "deploy", version({"secret": "word"}), "--secret", f"word={tmp_path}/word", "--watch", "0"
    )
    site.registry.kill()
    assert "the registry at" in site.cli("deploy", version("two"), status=1)
    site.etcd.kill()
    site.route(["edge2", "edge3"])
    with Traffic(site.word, 0.02) as traffic:
        site.nodes["edge1"].kill()
        site.nodes["edge1"].start()
        assert len(site.route()) == 3
        assert "out of touch" in site.nodes["edge1"].api.status()["problem"]

        shutil.move(tmp_path / "etcd", tmp_path / "saved")
        site.etcd.start()  # with no data, which must not pass for an order to end everything
        for node in site.nodes.values():
            eventually(lambda node=node: "came from another pool" in node.api.status()["problem"])
        site.etcd.kill()
        shutil.rmtree(tmp_path / "etcd")
        shutil.move(tmp_path / "saved", tmp_path / "etcd")
        site.etcd.start()
        site.registry.start()
        eventually(lambda: not any(it.api.status()["problem"] for it in site.nodes.values()))
        site.cli("deploy", version("two"))
    assert set(traffic.answers) == {"one", "two"}
    assert site.words() == {"two"}
    tool("etcdctl", "--endpoints", site.etcd.url, "del", "--prefix", "/edgectl/")
    eventually(
        lambda: all("another pool" in str(it.api.status()["problem"]) for it in site.nodes.values())
    )
    assert site.words() == {"two"}


def test_two_deploys_at_once_and_a_corrupt_blob(site, version, tmp_path):
    site.cli("deploy", version("one"), "--watch", "300ms")
    site.route()
    first, second, third = site.nodes.values()
    with Traffic(site.word) as traffic:
        both = [
            it.background("deploy", version(word))
            for it, word in ((first, "two"), (second, "three"))
        ]
        said = [it.communicate()[0] for it in both]
    assert [it.returncode for it in both] == [0, 0], said
    assert set(traffic.answers) == {"one", "two", "three"}
    assert [it["revision"] for it in first.deployment()["history"]] == [1, 2, 3]
    assert site.words() == {last := "two" if "revision 3 is live" in said[0] else "three"}

    third.stop()
    for path in third.home.glob("state/bundles/*"):
        path.write_bytes(path.read_bytes().replace(b"ELF", b"FLE"))
    site.route([third.start().name])
    assert site.word() == last  # pulled again

    blobs = set(tmp_path.glob("registry/**/blobs/**/data"))
    first.cli("deploy", version("four"), "--label", "side=west", "--drain", "0")
    for path in set(tmp_path.glob("registry/**/blobs/**/data")) - blobs:
        path.write_bytes(path.read_bytes().replace(b"four", b"evil"))
    eventually(lambda: site.healthy() == ["edge1"] and not second.row())
    said = first.cli("deploy", version("four"), "--any-host", status=1)
    assert re.search(
        r"failed on edge2: the registry at \S+: its copy of sha256:\w+ is corrupt", said
    )
    assert site.route() == ["edge1"]
    assert site.words() == {"four"}


class Issuer(http.server.BaseHTTPRequestHandler):
    """Trades the password for a registry's bearer token."""

    def do_GET(self):
        def encode(value):
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"edge:sesame").decode():
            return self.send_error(401)
        pair, now = self.server.pair, int(time.time())
        key = serialization.load_pem_private_key(Path(pair["key"]).read_bytes(), None)
        cert = x509.load_pem_x509_certificate(Path(pair["cert"]).read_bytes())
        chain = [base64.b64encode(cert.public_bytes(serialization.Encoding.DER)).decode()]
        access = [{"type": "repository", "name": "edge/bundles", "actions": ["pull", "push"]}]
        claims = {
            "iss": "issuer",
            "aud": "registry",
            "nbf": now - 9,
            "exp": now + 99,
            "access": access,
        }
        text = encode({"alg": "ES256", "x5c": chain}) + b"." + encode(claims)
        signature = utils.decode_dss_signature(key.sign(text, ec.ECDSA(hashes.SHA256())))
        token = text + b"." + encode(b"".join(it.to_bytes(32) for it in signature))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": token.decode()}).encode())


@pytest.mark.parametrize("scheme", ["basic", "bearer"])
def test_etcd_and_the_registry_with_tls_and_passwords(nodes, version, tmp_path, scheme):
    address, first, second = loopback(), nodes("first"), nodes("second")
    pair = certificate(tmp_path, "services", address)
    (tmp_path / "password").write_text("sesame\r\n")
    (tmp_path / "secrets.key").write_text(secrets.token_hex(32))
    if scheme == "basic":
        (tmp_path / "users").write_text(tool("htpasswd", "-Bbn", "edge", "sesame"))
        auth = {"htpasswd": {"realm": "registry", "path": str(tmp_path / "users")}}
    else:
        issuer = first.enter_context(http.server.HTTPServer((address, 5001), Issuer))
        context, issuer.pair = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), pair
        context.load_cert_chain(pair["cert"], pair["key"])
        issuer.socket = context.wrap_socket(issuer.socket, server_side=True)
        threading.Thread(target=issuer.serve_forever).start()
        first.callback(issuer.shutdown)
        realm = f"https://{address}:5001"
        auth = {
            "token": {
                "realm": realm,
                "service": "registry",
                "issuer": "issuer",
                "rootcertbundle": pair["cert"],
            }
        }
    store = first.enter_context(etcd(tmp_path, address, pair=pair)).start()
    bundles = first.enter_context(registry(tmp_path, address, pair=pair, auth=auth)).start()
    for command in ETCD_LOGIN_COMMANDS:
        tool("etcdctl", "--endpoints", store.url, "--cacert", pair["cert"], *command.split())

    login = {"ca": pair["cert"], "user": "edge", "password_file": "password"}
    pool = {
        "etcd": {"endpoints": [f"https://{address}:2378", store.url], **login},
        "registry": {"url": bundles.url, **login},
    }
    for node in (first, second):
        node.settings |= {"secrets_key": "secrets.key", "pool": pool}
        node.start()
        eventually(lambda node=node: not node.api.status()["problem"])
    first.cli("deploy", version("one"), "--pool", "local")
    assert second.word() == "one"
    assert "host second is left out: it has no `api`" in first.cli(
        "status", "--pool", "local", status=1
    )

    (tmp_path / "other.key").write_text(secrets.token_hex(32))
    wrong = {**pool, "etcd": {**pool["etcd"], "password_file": "other.key"}}
    for name, own, said in [
        ("third", {"secrets_key": "other.key"}, "sealed with another key"),
        ("fourth", {"pool": wrong}, "authentication failed"),
        ("twin", {"name": "first"}, "another host there is named first"),
    ][: 3 * (scheme == "basic")]:
        node = nodes(name, secrets_key="secrets.key", pool=pool)
        node.settings |= own
        node.start()
        eventually(lambda node=node, said=said: said in node.api.status()["problem"])
    assert [it["name"] for it in first.json("hosts")] == ["first", "second"]
