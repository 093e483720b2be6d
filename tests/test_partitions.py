"""Keys across a host pool of real hosts on loopback: owners, drains, and what a deploy refuses."""

import http.client
import json
import secrets
import shutil
import socket
import ssl
import subprocess
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from daemons import Cable
from hosts import Node, certificate, etcd, loopback, registry
from list_clients import PORT, partition_of, write_chain
from object_store import BUCKET, DOMAIN, Proxy
from support import STAGES, TIMEOUT, eventually, need, tool

from edgectl._internal.agent import settings
from edgectl._internal.agent.partitions import identity
from edgectl._internal.agent.partitions.peer_listener import best_address
from edgectl._internal.agent.store.vault import Vault, ensure_key_file
from edgectl._internal.errors import Mistake

KEYS = [f"room{n}" for n in range(12)]
LISTS = {"source": str(STAGES / "lists.c")}


class Pool(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, address = folder, loopback()
        self.etcd = self.enter_context(etcd(folder, address)).start()
        self.registry = self.enter_context(registry(folder, address)).start()
        ensure_key_file(folder / "secrets.key")

    def host(self, name, labels=(), prefix=(), **pool):
        pool |= {"etcd": {"endpoints": self.etcd.url}, "registry": {"url": self.registry.url}}
        more = {"labels": dict(labels), "secrets_key": "secrets.key", "pool": pool}
        node = self.enter_context(Node(self.folder, name, prefix, workers=1, **more))
        node.spawn()
        return node

    def chains(self, **keys):
        """The files of a per-key chain `app`, and of a front that takes /app/KEY to it."""
        stage = LISTS | ({"define": ["STORED"]} if "storage" in keys else {})
        keys |= {"instance": "per-key", "idle_timeout": "1h"}
        routes = [{"path": "/app", "backend": "app", "key": {"segment": 2}}]
        route = {"use": "route", "with": {"routes": routes}}
        calls = {
            "listen": f"tcp/{PORT}",
            "instance": "per-flow",
            "backends": {"app": "chain://app"},
        }
        return (
            write_chain(self.folder, "app", "http", stage, **keys),
            write_chain(self.folder, "front", "tcp", "http", route, **calls),
        )


@pytest.fixture
def pool(tmp_path):
    with Pool(tmp_path) as pool:
        yield pool


def await_live(*nodes):
    for node in nodes:
        node.await_ready()
    for node in nodes:
        eventually(
            lambda node=node: [it["state"] for it in node.json("hosts")] == ["live"] * len(nodes)
        )


def ask(node, key, value=b""):
    """Appends any value to the key's list. Returns the name of the key's instance, and the list."""
    with closing(http.client.HTTPConnection(node.address, PORT, timeout=4 * TIMEOUT)) as connection:
        connection.request("POST", f"/app/{key}", value)
        response = connection.getresponse()
        assert response.status == 200
        return response.headers["Instance"], response.read().decode().split()


def shares(node):
    return node.deployment("default/app")["partitions"]


def test_keys_keep_their_instances_through_drains_a_stop_and_a_start(pool):
    a, b = (pool.host(name, {"role": "app"}) for name in "ab")
    c = pool.host("c")
    await_live(a, b, c)
    app, front = pool.chains()
    a.cli("deploy", app, "--label", "role=app")
    assert "warning" not in a.cli("deploy", front)

    # Every host reaches a key's one instance, even the host that does not serve its chain.
    lists = {key: ask(a, key, key.encode()) for key in KEYS}

    def assert_unchanged(*nodes):
        for node in nodes:
            assert {key: ask(node, key) for key in KEYS} == lists

    assert_unchanged(b, c)
    owners = c.deployment("default/app")["owners"]
    by_owner = Counter(owners[partition_of(f"app/{key}")] for key in KEYS)
    assert by_owner == {it.name: it.row("app")["instances"] for it in (a, b)}
    assert c.row("app") is None
    assert [it["partitions"] for it in c.json("hosts")] == [32, 32, 0]
    assert "default/app  a=32 b=32\n" in c.cli("status")

    for to, cause in {
        "d": "there is no host `d`",
        "a": "cannot drain to itself",
        "c": "c cannot take the chains of a\ndefault/app: it has no label role=app",
    }.items():
        assert cause in c.cli("hosts", "drain", "a", "--to", to, status=1)
    assert "only for" in c.cli("hosts", "resume", "a", "--to", "b", status=2)
    assert [it["state"] for it in c.json("hosts")] == ["live"] * 3

    said = c.cli("hosts", "drain", "a", "--wait", f"{4 * TIMEOUT}s")
    assert f"a: moved 32 partitions with {by_owner['a']} instances" in said
    assert (shares(c), a.row("app")["instances"]) == ({"b": 64}, 0)
    assert_unchanged(a, c)
    assert "a is draining" in c.cli("hosts", "drain", "b", "--to", "a", status=1)
    drain = c.json("hosts", "drain", "b", "--wait", f"{4 * TIMEOUT}s")[1]["drain"]
    why = "no other host serves the chain"
    assert drain["stayed"][0] == {
        "chain": "default/app",
        "partitions": 64,
        "clients": 0,
        "reason": why,
    }
    assert_unchanged(b)

    for name in "ba":
        c.cli("hosts", "resume", name)
    eventually(lambda: shares(c) == {"a": 32, "b": 32})
    b.stop()
    eventually(lambda: c.json("hosts")[1]["state"] == "lost")
    assert "b is lost" in c.cli("hosts", "drain", "a", "--to", "b", status=1)
    assert shares(c) == {"a": 64}
    assert_unchanged(c)
    b.start()
    eventually(lambda: shares(c) == {"a": 32, "b": 32})
    assert_unchanged(a, b, c)


def test_a_deploy_checks_the_store_and_a_start_does_not(pool, object_store):
    proxy = pool.enter_context(Proxy(object_store))
    (pool.folder / "s3.key").write_text(object_store.secret_key)
    url = f"{proxy.url}/{BUCKET}/{secrets.token_hex(4)}"
    storage = {"url": url, "access_key": object_store.access_key, "secret_key_file": "s3.key"}
    # The lease outlasts the test, so a restarted host's keys cannot be waiting for it to end.
    a = pool.host("a", {"role": "app"}, storage=storage, lease="10m")
    b = pool.host("b")
    await_live(a, b)
    app, front = pool.chains(storage="1MiB")
    assert "`pool.storage` is not set on b" in a.cli("deploy", app, status=1)
    with proxy.failing(strips_conditions=True):
        for node in (a, b):  # b has no store, so it leaves the check to the rollout
            assert "conditional writes" in node.cli("deploy", app, "--replicas", 1, status=1)
    b.cli("deploy", app, "--replicas", 1)
    b.cli("deploy", front)
    instance, _ = ask(b, "room", b"one")

    # A reload tries the store only with a login that is new.
    with proxy.failing(down=True):
        assert a.json("reload")["warnings"] == []
    (pool.folder / "s3.key").write_text("mistyped")
    said = a.cli("reload", status=1)
    assert "`pool.storage`" in said
    assert "denies access" in said
    (pool.folder / "s3.key").write_text(f"\ufeff{object_store.secret_key}\r\n", "utf-8")
    assert a.json("reload")["warnings"] == []

    a.kill()
    with proxy.failing(down=True):
        eventually(lambda: not _is_listening(a))
        a.start()
        assert a.row("app")
    new_instance, values = ask(b, "room", b"two")
    assert (new_instance != instance, values) == (True, ["one", "two"])

    # Without etcd a host starts, and serves its keys once etcd is back.
    pool.etcd.kill()
    a.kill()
    eventually(lambda: not _is_listening(a))
    assert a.start().row("app")
    pool.etcd.start()
    assert ask(a, "room")[1] == ["one", "two"]


def tls_server(folder, name):
    """The file of a new authority, and the context of a server that it vouches for."""
    authority, own = (certificate(folder, it) for it in ("authority", "server"))
    tool(
        *("openssl", "req", "-x509", "-key", own["key"], "-subj", "/CN=server"),
        *("-CA", authority["cert"], "-CAkey", authority["key"], "-out", own["cert"]),
        *("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=DNS:{name}"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own["cert"], own["key"])
    return Path(authority["cert"]), context


def test_a_host_uses_a_virtual_host_its_own_authority_and_a_forwarded_port(pool, object_store):
    name = f"{BUCKET}.{DOMAIN}"
    ca, context = tls_server(pool.folder, name)
    proxy = pool.enter_context(Proxy(object_store, tls=context))
    (names := pool.folder / "hosts").write_text(f"{proxy.address[0]} {name}\n")
    with_names = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names]
    need(shutil.which("unshare") and shutil.which("mount"), "unshare or mount is not installed")
    need(subprocess.run([*with_names, "true"]).returncode == 0, "cannot make a mount namespace")
    (pool.folder / "s3.key").write_text(object_store.secret_key)
    prefix = secrets.token_hex(4)
    storage = {
        "url": f"https://{DOMAIN}:{proxy.address[1]}/{BUCKET}/{prefix}",
        "path_style": False,
        "ca": str(ca),
        "access_key": object_store.access_key,
        "secret_key_file": "s3.key",
    }
    cables = []

    def forwarded():  # either host may dial first, so each has a forwarded port
        inside = SimpleNamespace(address=loopback(), port=7444)
        cables.append(pool.enter_context(closing(Cable(inside))))
        return {"listen": f"{inside.address}:{inside.port}", "address": cables[-1].address}

    a = pool.host("a", {"role": "app"}, with_names, storage=storage, peers=forwarded())
    b = pool.host("b", peers=forwarded())
    await_live(a, b)
    app, front = pool.chains(storage="1MiB")
    a.cli("deploy", app, "--label", "role=app")
    a.cli("deploy", front)
    assert ask(b, "room", b"one")[1] == ["one"]
    assert any(cable.sockets for cable in cables)
    assert object_store.names(f"{prefix}/default/app/")
    assert {it.target.split("/")[1] for it in proxy.exchanges if it.method == "PUT"} == {prefix}

    # OpenSSL reads this form, so it passes the agent's check, and only the daemon refuses it.
    ca.write_text(ca.read_text().replace("CERTIFICATE", "TRUSTED CERTIFICATE"))
    assert "the new `pool.storage` does not work" in a.cli("reload", status=1)
    assert ask(b, "room", b"two")[1] == ["one", "two"]


def _is_listening(node):
    with socket.socket() as sock:
        return sock.connect_ex((node.address, PORT)) == 0


def test_hosts_with_the_same_key_and_pool_trust_each_other_and_no_others(tmp_path):
    vault, other_vault = (Vault(ensure_key_file(tmp_path / name)) for name in ("one", "other"))

    def load(pem):
        return x509.load_pem_x509_certificate(pem.encode())

    cert = load(identity.issue(vault, "pool", "edge_1").cert)
    cert.verify_directly_issued_by(load(identity.issue(vault, "pool", "edge2").ca))
    with pytest.raises(InvalidSignature):
        cert.verify_directly_issued_by(load(identity.issue(other_vault, "pool", "edge2").ca))
    other_pool = load(identity.issue(vault, "other", "edge2").ca)
    with pytest.raises(InvalidSignature):
        other_pool.public_key().verify(cert.signature, cert.tbs_certificate_bytes)


def test_the_default_address_is_one_that_other_machines_can_reach():
    assert best_address(["0.0.0.0", "127.0.0.1", "fe80::1", "10.0.0.1", "10.0.0.2"]) == "10.0.0.1"
    assert best_address(["::", "127.0.0.2", "::1"]) == "127.0.0.2"
    assert best_address([]) is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"storage": {"url": "https://s3.example"}}, "https://s3.example/BUCKET/PREFIX"),
        ({"storage": {"url": "s3://bucket/prefix"}}, "cannot be used"),
        ({"storage": {"url": "https://s3.example/bucket/../other"}}, "cannot be used"),
        ({"storage": {"url": "https://user:word@s3.example/bucket"}}, "cannot be used"),
        ({"storage": {"url": "http://10.0.0.256/bucket"}}, "10.0.0.256.* IPv4"),
        ({"storage": {"url": "http://[:::]/bucket"}}, ":::"),
        ({"storage": {"url": "http://10.0.0.1/bucket", "path_style": False}}, "a host name"),
        ({"storage": {"url": "http://[::1]/bucket", "path_style": False}}, "a host name"),
        ({"peers": {"address": "10.0.0.1:7444"}}, "`address` without `listen`"),
        ({"peers": {"listen": "0.0.0.0:7444", "address": "0.0.0.0:7444"}}, "cannot connect"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, keys, cause):
    ensure_key_file(tmp_path / "key")
    pool = {"etcd": {"endpoints": "http://etcd"}, "registry": {"url": "http://registry/a"}, **keys}
    if "storage" in keys:
        pool["storage"] = keys["storage"] | {"access_key": "id", "secret_key_file": "key"}
    (path := tmp_path / "host.yaml").write_text(json.dumps({"secrets_key": "key", "pool": pool}))
    with pytest.raises(Mistake, match=cause):
        settings.read(path)
