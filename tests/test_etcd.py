"""A pool's store on real etcd: three members, each way to log in, and a database that fills."""

import asyncio
import http.server
import json
import secrets
import signal
import threading
import time
from contextlib import suppress

import pytest
from hosts import ETCD_LOGIN_COMMANDS, certificate, etcd, loopback
from support import TIMEOUT, eventually, tool

from edgectl._internal.agent import settings
from edgectl._internal.agent.problems import Unavailable
from edgectl._internal.agent.store.etcd_store import EtcdStore

LEASE = 8


@pytest.fixture
def node(nodes, tmp_path):
    (tmp_path / "secrets.key").write_text(secrets.token_hex(32))
    (tmp_path / "password").write_text("sesame")
    return nodes(workers=1, secrets_key="secrets.key")


def join(node, **own):
    registry = {"url": f"http://{node.address}:5000/unused"}
    node.settings["pool"] = {"lease": f"{LEASE}s", "etcd": own, "registry": registry}
    return node.start()


def problem(node):
    return node.api.status()["problem"] or ""


def pool_of(**own):
    return settings.Pool.model_validate({"etcd": own, "registry": {"url": "http://unused/a"}})


def store_of(pool, join=lambda: asyncio.sleep(0)):
    store = EtcdStore(pool, "edge", lambda _: None, join)
    store.announce(("hosts", "edge"), {"memory_used": 0})
    return store


def test_three_members_with_client_certificates_and_jwt(node, tmp_path):
    addresses = [loopback() for _ in range(3)]
    pair = certificate(tmp_path, "etcd", *addresses, "127.0.0.1")
    nameless = {"cert": str(tmp_path / "nameless.crt"), "key": pair["key"]}
    tool(
        *("openssl", "req", "-x509", "-subj", "/O=edge", "-key", pair["key"]),
        *("-CA", pair["cert"], "-CAkey", pair["key"], "-out", nameless["cert"]),
    )
    tool("openssl", "genrsa", "-traditional", "-out", signing := tmp_path / "jwt.key", 2048)
    options = ["--client-cert-auth", "--trusted-ca-file", pair["cert"], "--bcrypt-cost", 4]
    options += ["--auth-token", f"jwt,priv-key={signing},sign-method=RS256"]
    members = {}
    for address in addresses:
        (folder := tmp_path / address).mkdir()
        member = node.enter_context(etcd(folder, address, (), pair, options, addresses))
        members[member.url] = member
        member.spawn()

    def etcdctl(command, url=member.url):
        tls = ("--cacert", pair["cert"], "--cert", pair["cert"], "--key", pair["key"])
        waits = (f"--dial-timeout={4 * TIMEOUT}s", f"--command-timeout={4 * TIMEOUT}s")
        return tool("etcdctl", "--endpoints", url, *tls, *waits, *root, *command.split())

    def presence(url):
        return json.loads(etcdctl("get /edgectl/default/hosts/edge -w json", url))["kvs"][0]

    # A Common Name does no harm until etcd's authentication is on.
    root, own = [], {"endpoints": list(members), "ca": pair["cert"]}
    for member in members.values():
        member.await_ready()
    join(node, **own, **pair)
    eventually(lambda: not problem(node))
    for command in ETCD_LOGIN_COMMANDS:
        etcdctl(command)
    root = ["--user", "root:other"]
    eventually(lambda: "takes no client certificate that has a Common Name" in problem(node))
    node.stop()

    join(node, **own, **nameless, user="edge", password_file="password")
    eventually(lambda: not problem(node))
    etcdctl("role add unrelated")  # which outdates every JWT
    node.cli("token", "create", "--operator")
    (tmp_path / "password").write_text("newer")
    etcdctl("user del edge")
    for command in ("user add edge:newer", "user grant-role edge edge"):
        etcdctl(command)
    eventually(lambda: not problem(node))
    node.cli("token", "create", "--operator")

    # The host's member freezes. It must not lead, so that no election's length decides the test.
    frozen = node.records("in touch with the pool")[-1]["etcd"]
    other = next(url for url in members if url != frozen)
    header = json.loads(etcdctl("get unknown -w json", other))["header"]
    etcdctl(f"move-leader {header['member_id']:x}", ",".join(members))
    eventually(lambda: not problem(node))
    before, failures = presence(other), node.records("out of touch with the pool")
    members[frozen].process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    assert node.json("token", "create", "--operator")["id"] in node.cli("token", "list")
    time.sleep(LEASE + 1)
    assert (presence(other), node.records("out of touch with the pool")) == (before, failures)

    etcdctl("del /edgectl/default/hosts/edge", other)  # as a thawed member's late write might
    eventually(lambda: etcdctl("get /edgectl/default/hosts/edge", other))
    node.stop()
    assert not etcdctl("get /edgectl/default/hosts/edge", other)


def test_members_that_hang_do_not_hold_up_joining(node, tmp_path):
    store = node.enter_context(etcd(tmp_path, loopback())).start()
    silent = [node.enter_context(http.server.HTTPServer((loopback(), 2379), None)) for _ in "abcd"]
    urls = [f"http://{it.server_address[0]}:2379" for it in silent]
    join(node, endpoints=[*urls, store.url])
    eventually(lambda: not problem(node))
    assert node.records("out of touch with the pool") == []


@pytest.mark.parametrize("compact", [True, False])
def test_old_revisions_are_compacted(tmp_path, compact):
    async def write(url):
        store = store_of(pool_of(endpoints=url, compact=str(compact)))
        running = asyncio.create_task(store.run())
        try:
            assert await store.until(lambda: not store.problem, 4 * TIMEOUT)
            for _ in range(70):  # more than the database holds
                assert await store.commit({}, {("secrets", "a"): secrets.token_hex(150_000)})
                await asyncio.sleep(0.02)  # etcd frees pages only as it commits, in batches
        finally:
            running.cancel()
            await asyncio.wait([running])

    with etcd(tmp_path, loopback(), options=["--quota-backend-bytes", 16 << 20]) as server:
        server.start()
        if compact:
            asyncio.run(write(server.url))
        else:
            with pytest.raises(Unavailable, match=r"space exceeded.*etcdctl alarm disarm"):
                asyncio.run(write(server.url))


@pytest.mark.parametrize("turns", range(5))
def test_a_stop_is_not_lost_when_etcd_fails_in_the_same_instant(tmp_path, turns):
    """The stop comes so many turns of the loop after the failure."""

    async def run(url):
        async def fail():
            failed.set()
            raise Unavailable("etcd has gone")

        failed = asyncio.Event()
        running = asyncio.create_task(store_of(pool_of(endpoints=url), fail).run())
        await failed.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=TIMEOUT)
        assert running.cancelled()

    with etcd(tmp_path, loopback()) as server:
        asyncio.run(run(server.start().url))


def test_the_password_follows_no_redirect_and_a_stranger_s_answer_is_shown(node):
    class Redirecting(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            is_login = self.path == "/v3/auth/authenticate"
            self.send_response_only(307 if is_login else 400)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(b"moved" if is_login else b'{"error": "user name is empty"}')

    requests = []
    server = node.enter_context(http.server.HTTPServer((node.address, 2379), Redirecting))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    node.callback(server.shutdown)
    join(node, endpoints=f"http://{node.address}:2379", user="edge", password_file="password")
    eventually(lambda: "it answered 307 Temporary Redirect: moved" in problem(node))
    assert {path for path, body in requests if b"sesame" in body} == {"/v3/auth/authenticate"}
