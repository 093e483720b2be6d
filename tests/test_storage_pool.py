"""A host pool's storage, with real daemons and SeaweedFS.

The tests give the daemons their partitions by hand, and never end a lease. So a daemon that has
lost a partition goes on believing that it owns it, and only the object store can stop it.
"""

import http.client
import json
import random
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from daemons import Authority, Daemon, Refused
from hosts import bundled, certificate, loopback
from list_clients import partition_of
from object_store import Answer, Proxy
from support import STAGES, TIMEOUT, eventually, tool

PORT, CHAIN = 7000, "default/stored"
_numbers = count()


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    stage = {"source": str(STAGES / "lists.c"), "define": ["STORED"]}
    stored = {"instance": "per-key", "storage": "8MiB", "stages": [{"use": "http"}, stage]}
    route = {"path": "/stored", "backend": "stored", "key": {"segment": 2}}
    stages = [{"use": "tcp"}, {"use": "http"}, {"use": "route", "with": {"routes": [route]}}]
    front = {"listen": f"tcp/{PORT}", "backends": {"stored": "chain://stored"}, "stages": stages}
    folder = tmp_path_factory.mktemp("chains")
    for number, (name, keys) in enumerate({"stored": stored, "front": front}.items()):
        text = json.dumps({"name": name, "pool": {"warm": 1}, **keys})
        (folder / f"chain{number}.yaml").write_text(text)
    return [bundled(path, "process") for path in sorted(folder.iterdir())]


class Host(Daemon):
    def use(self, settings):
        self.post("/object-store", **{"ca": None, "sealing_key": "07" * 32, **settings})
        return self

    def take(self, epoch):
        self.epoch = epoch
        self.define("stored", self.name, epoch)
        return self

    def ask(self, key, value=""):
        """Appends any value. Returns the key's list, or None if the request fails."""
        with closing(http.client.HTTPConnection(self.address, PORT, 6 * TIMEOUT)) as connection:
            connection.request("POST", f"/stored/{key}", value.encode())
            response = connection.getresponse()
            return response.read().decode().split() if response.status == 200 else None

    def reload(self):
        old, self.process = self.process, self.spawn("--take-over")
        with old:
            self.process.stdin.write(b"go\n")
            self.process.stdin.flush()
            assert "error" not in (report := json.loads(self.process.stdout.readline())), report

    def keys(self, action, key, **more):
        epochs = [[partition_of(f"stored/{key}"), self.epoch]]
        share = {"chain": CHAIN, "store_id": "first", "epochs": epochs}
        return self.post(f"/keys/{action}", key=key, **share, **more)


class Pool(ExitStack):
    """Each host has a proxy of its own. The prefix has characters that a URL must escape."""

    def __init__(self, folder, store, bundles):
        super().__init__()
        self.folder, self.store, self.bundles = folder, store, bundles
        self.prefix, self.authority = f"storage {next(_numbers)}/é+%20", Authority()

    def bare_host(self):
        name = f"host{next(_numbers)}"
        storage = self.folder / f"{name}-storage"
        host = Host(self.folder, name, loopback(), self.authority, storage=storage)
        return self.enter_context(closing(host))

    def owner(self, epoch):
        host = self.bare_host()
        host.proxy = self.enter_context(Proxy(self.store))
        host.use(host.proxy.settings(prefix=self.prefix)).take(epoch)
        for bundle in self.bundles:
            host.serve(bundle)
        return host

    def folder_of(self, key):
        return f"{self.prefix}/{CHAIN}/first/{partition_of(f'stored/{key}'):02}/"

    def runs(self, key):
        return [it for it in self.store.names(self.folder_of(key)) if not it.endswith("/head")]


@pytest.fixture
def pool(tmp_path, object_store, bundles):
    with Pool(tmp_path, object_store, bundles) as pool:
        yield pool


def writes_a_head(_source, method, target):
    return method == "PUT" and urlsplit(target).path.endswith("/head")


def entries_file(path, seed, values):
    chance = random.Random(seed)
    entries = (
        struct.pack("<HHIB", 0, 1, 60_000, n) + chance.randbytes(60_000) for n in range(values)
    )
    path.write_bytes(b"edgectl-store-1\n" + b"".join(entries))
    return str(path)


def test_a_new_owner_has_what_was_acknowledged_and_the_old_one_acknowledges_no_more(pool, tmp_path):
    old, keys = pool.owner(1), [f"key{n}" for n in range(8)]
    values = [f"plain-text-{n}" for n in range(5)]
    with ThreadPoolExecutor(len(keys)) as threads:
        for n, value in enumerate(values):
            lists = threads.map(lambda key, value=value: old.ask(key, value), keys)
            assert list(lists) == [values[: n + 1]] * len(keys)
    old.keys("import", keys[0] + "-large", path=entries_file(tmp_path / "in", 1, 40))
    assert not any(b"plain-text" in pool.store.get(it) for it in pool.store.names(pool.prefix))

    new = pool.owner(2)
    assert [new.ask(key, "new") for key in keys] == [[*values, "new"]] * len(keys)
    new.keys("export", keys[0] + "-large", path=str(tmp_path / "out"))
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert old.ask(keys[1], "stale") is None
    eventually(lambda: "has had an owner with epoch 2" in old.log())
    assert old.take(3).ask(keys[1]) == [*values, "new"]


def test_compaction_frees_deleted_data_and_a_purge_frees_all(pool, tmp_path):
    host = pool.owner(1)
    for seed in range(3):
        host.keys("import", "a", path=entries_file(tmp_path / "in", seed, 20), replace=True)
    eventually(lambda: len(pool.runs("a")) == 2)
    next_host = pool.owner(2)
    next_host.keys("export", "a", path=str(tmp_path / "out"))
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()

    next_host.keys("delete", "a")
    eventually(lambda: len(pool.runs("a")) == 1)
    assert len(pool.store.get(pool.runs("a")[0])) < 100
    next_host.define("stored", None, 0)
    host.keys("purge", "a")
    assert pool.store.names(pool.prefix) == []
    assert host.ask("a", "stale") is None
    assert pool.store.names(pool.prefix) == []


def test_a_write_costs_one_request_and_outlasts_passing_faults(pool):
    host = pool.owner(1)
    assert host.ask("a", "0") == ["0"]
    before = len(host.proxy.exchanges)
    assert host.ask("a", "1") == host.ask("a") == ["0", "1"]
    # The other partitions' heads are read in the background.
    folder = f"/{partition_of('stored/a'):02}/"
    own = [it for it in host.proxy.exchanges[before:] if it.method != "GET" or folder in it.target]
    assert [(it.method, it.status) for it in own if it.status != 500] == [("PUT", 200)]

    faults = [{"status": it} for it in (409, 412, 429, 500, 503)]
    faults += [{"down": True}, {"loses_answers": True}]
    for number, fault in enumerate(faults, 2):
        with host.proxy.failing(only=writes_a_head, times=2, **fault) as met:
            assert host.ask("a", str(number)) == [str(n) for n in range(number + 1)], fault
            assert met.count == 2
    assert pool.owner(2).ask("a") == [str(n) for n in range(len(faults) + 2)]


def test_a_write_that_hangs_fails_and_cannot_land_once_its_key_is_served_again(pool):
    host, partition = pool.owner(1), f"/{partition_of('stored/a'):02}/"
    assert (host.ask("a", "first"), host.ask("b", "first")) == (["first"], ["first"])

    def is_for_a(source, method, target):
        return writes_a_head(source, method, target) and partition in target

    # Both attempts of the write hang, and the requests that open the partition again do not.
    with host.proxy.failing(only=is_for_a, times=2, delay=600) as met:
        with ThreadPoolExecutor(1) as threads:
            hanging = threads.submit(host.ask, "a", "late")
            eventually(lambda: met.count)
            assert host.ask("b", "second") == ["first", "second"]
            assert not hanging.done()
            assert hanging.result() is None
        assert "may or may not have been stored" in host.log()
        assert host.ask("a") == ["first"]
        before = len(host.proxy.exchanges)
    eventually(lambda: [it.status for it in host.proxy.exchanges[before:]].count(412) == 2)
    assert pool.owner(2).ask("a") == ["first"]


def test_a_reload_goes_on_with_the_working_copy_and_loses_no_write(pool, tmp_path):
    host, values = pool.owner(1), [str(n) for n in range(150)]
    with ThreadPoolExecutor(1) as threads:
        lists = threads.submit(lambda: [host.ask("a", it) for it in values])
        eventually(lambda: host.proxy.exchanges)
        for _ in range(3):
            host.reload()
        assert lists.result() == [values[: n + 1] for n in range(len(values))]

    host.keys("import", "b", path=entries_file(tmp_path / "in", 1, 2))
    with host.proxy.failing(down=True):
        host.reload()
        host.keys("export", "b", path=str(tmp_path / "out"))
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert pool.owner(2).ask("a") == values


def test_a_damaged_object_is_named_and_fails_only_its_partition(pool):
    first = pool.owner(1)
    assert (first.ask("a", "1"), first.ask("b", "2")) == (["1"], ["2"])
    first.close()
    name = pool.folder_of("a") + "head"
    head = pool.store.get(name)
    pool.store.put(name, pool.store.get(pool.folder_of("b") + "head"))
    host = pool.owner(2)
    assert (host.ask("a"), host.ask("b")) == (None, ["2"])
    assert name.removeprefix(pool.prefix) + ": it is damaged" in host.log()
    pool.store.put(name, head)
    eventually(lambda: host.ask("a") == ["1"])


def test_a_store_that_ignores_conditions_gets_no_data(pool):
    host = pool.owner(1)
    with host.proxy.failing(strips_conditions=True):
        assert host.ask("a", "1") is None
        assert "ignores If-None-Match" in host.log()
        with pytest.raises(Refused, match="ignores If-None-Match"):
            host.post("/object-store/check")
    assert pool.store.names(pool.prefix) == []
    host.post("/object-store/check")
    eventually(lambda: host.ask("a", "2") == ["2"])


def test_a_former_owner_overwrites_nothing_if_its_condition_is_lost_on_the_way(pool):
    old = pool.owner(1)
    assert old.ask("a", "old") == ["old"]
    assert pool.owner(2).ask("a", "new") == ["old", "new"]
    with old.proxy.failing(drops_conditions=True):
        assert old.ask("a", "stale") is None
    assert pool.owner(3).ask("a") == ["old", "new"]


def test_wrong_settings_are_refused_by_name(pool):
    settings = pool.store.settings(prefix=pool.prefix)
    host = pool.bare_host()
    for wrong, message in [
        ({"endpoint": "ftp://store"}, "not an http or https URL"),
        ({"prefix": "a/../b"}, "is `.` or `..`"),
        ({"sealing_key": "07"}, "sealing key"),
        ({"endpoint": pool.store.url.replace("http", "https"), "ca": "none"}, "no CA certificate"),
    ]:
        with pytest.raises(Refused, match=message):
            host.use(settings | wrong)
    host.use(settings | {"secret_key": "wrong"})
    with pytest.raises(Refused, match=r"denies access \(403 SignatureDoesNotMatch\)"):
        host.post("/object-store/check")
    with pytest.raises(Refused, match="cannot change"):
        host.use(settings | {"prefix": "other"})


def test_a_refusal_names_its_cause_and_a_redirect_is_not_followed(pool):
    proxy, elsewhere = (pool.enter_context(Proxy(pool.store)) for _ in range(2))
    host = pool.bare_host().use(proxy.settings(prefix=pool.prefix))

    def refusal(status, headers=(), **elements):
        text = "".join(f"<{name}>{it}</{name}>" for name, it in elements.items())
        answer = Answer(status, dict(headers), f"<Error>{text}</Error>".encode())
        with proxy.failing(answer=answer), pytest.raises(Refused) as refused:
            host.post("/object-store/check")
        assert "X-Amz" not in str(refused.value)
        return str(refused.value)

    with elsewhere.failing(down=True) as met:
        for status in 301, 302, 307, 308:
            moved = {"Location": f"{elsewhere.url}/edge/x", "x-amz-bucket-region": "eu-west-1"}
            said = refusal(status, moved)
            assert f"a redirect ({status})" in said
            assert "region is eu-west-1" in said
        assert met.count == 0
    said = refusal(400, Code="AuthorizationQueryParametersError", Region="eu-west-1")
    assert "region is eu-west-1" in said
    assert "clock" in refusal(403, Code="RequestTimeTooSkewed")
    for message in "Request has expired", "Request is not valid yet":
        assert "clock" in refusal(403, Code="AccessDenied", Message=message)
    said = refusal(403, Code="AccessDenied", Message="User: operator is not authorized")
    assert said.endswith("denies access (403 AccessDenied)")


def test_a_store_behind_tls_is_trusted_by_the_system_s_authorities_or_by_its_ca(
    pool, tmp_path, monkeypatch
):
    right, wrong = (certificate(tmp_path, it, pool.store.address[0]) for it in ("right", "wrong"))
    # An authority's own certificate cannot be a server's.
    leaf = tmp_path / "leaf.crt"
    tool(
        *("openssl", "req", "-x509", "-key", wrong["key"], "-subj", "/CN=leaf", "-out", leaf),
        *("-CA", right["cert"], "-CAkey", right["key"], "-addext", "basicConstraints=CA:FALSE"),
        *("-addext", f"subjectAltName=IP:{pool.store.address[0]}"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(leaf, wrong["key"])
    monkeypatch.setenv("SSL_CERT_FILE", right["cert"])
    host, share = pool.bare_host(), {"chain": CHAIN, "store_id": "first", "epochs": []}
    with Proxy(pool.store, tls=context) as proxy:
        settings = proxy.settings(prefix=pool.prefix)
        for ca in None, Path(right["cert"]).read_text():
            host.use(settings | {"ca": ca}).post("/keys/purge", **share)
        with pytest.raises(Refused, match="over TLS: invalid peer certificate"):
            host.use(settings | {"ca": Path(wrong["cert"]).read_text()}).post(
                "/keys/purge", **share
            )
