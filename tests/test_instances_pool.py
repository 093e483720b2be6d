"""`edgectl instances`, logins, logouts, removal and the quota, with keys spread over a host pool.

Three hosts share etcd and SeaweedFS. They serve `app` and its front for the whole module.
"""

import asyncio
import itertools
import json
import os
import random
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from diaries import Visitor, app, files_in, front, tar_of
from hosts import Node, Traffic, certificate, etcd, loopback, registry
from object_store import BUCKET, Proxy
from support import eventually, tool

from edgectl._internal import typed_keys
from edgectl._internal.agent.api import tokens
from edgectl._internal.agent.api.pooled_keys.actions import merge_pages
from edgectl._internal.agent.api.pooled_keys.owners import partition_of
from edgectl._internal.agent.partitions import logouts
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.local_store import LocalStore
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.client.api import Api, Refused, Upload
from edgectl._internal.client.instances import OfAgent

QUOTA = 256 << 10
MAX_UPLOAD = 4 << 20
DAY = 86_400


def wait(condition):
    return eventually(lambda: condition() or time.sleep(0.1), timeout=20)


class Pool(ExitStack):
    def start(self, folder, store):
        address, self.folder, self.store = loopback(), folder, store
        self.etcd = self.enter_context(etcd(folder, address))
        bundles = self.enter_context(registry(folder, address))
        self.proxy, self.prefix = self.enter_context(Proxy(store)), secrets.token_hex(4)
        (folder / "secrets.key").write_text(secrets.token_hex(32))
        (folder / "s3.key").write_text(store.secret_key)
        (folder / "quotas.yaml").write_text(json.dumps({"tenants": {"small": {"storage": QUOTA}}}))
        pool = {
            "lease": "5s",
            "etcd": {"endpoints": self.etcd.start().url},
            "registry": {"url": bundles.start().url},
            "storage": {
                "url": f"{self.proxy.url}/{BUCKET}/{self.prefix}",
                "access_key": store.access_key,
                "secret_key_file": "s3.key",
            },
        }
        shared = {"workers": 1, "secrets_key": "secrets.key", "quotas": "quotas.yaml", "pool": pool}
        self.nodes = [self.enter_context(Node(folder, name, **shared)) for name in "abc"]
        files = certificate(folder, "pool", *(node.address for node in self.nodes))
        self.ca = files["cert"]
        for node in self.nodes:
            listen = f"{node.address}:7443"
            node.settings["api"] = {
                "listen": listen,
                "ca": self.ca,
                "max_upload": MAX_UPLOAD,
            } | files
            node.spawn()
        for node in self.nodes:
            node.await_ready()
        for node in self.nodes:
            wait(lambda: [it["state"] for it in node.api.get("/v1/hosts")] == ["live"] * 3)  # noqa: B023
        return self

    def owners(self, chain="default/app"):
        return self.nodes[0].deployment(chain)["owners"]

    def owner(self, key, chain="default/app"):
        return self.owners(chain)[partition_of(key)]

    def await_balance(self, chain="default/app"):
        wait(lambda: all(self.owners(chain).count(it.name) >= 21 for it in self.nodes))

    def deploy(self, bundle, per_key_chain=None):
        said = self.nodes[0].cli("deploy", bundle, "--watch", 0, "--batch", 3)
        if per_key_chain:
            self.await_balance(per_key_chain)
        return said

    def key_on(self, host, kind="", chain="default/app"):
        """A new key that this host owns."""
        owners = self.owners(chain)
        keys = (f"{kind}k{secrets.token_hex(4)}" for _ in itertools.count())
        return next(key for key in keys if owners[partition_of(key)] == host)

    def records(self, kind):
        """The names of etcd's records of this kind."""
        endpoint = f"--endpoints={self.etcd.url}"
        said = tool(
            "etcdctl", endpoint, "get", "--prefix", "--keys-only", f"/edgectl/default/{kind}/"
        )
        return said.split()

    def objects(self, chain):
        return self.store.names(f"{self.prefix}/{chain}/")

    def failing_writes(self, partition, chain="default/app", **faults):
        def only(_, method, target):
            return method == "PUT" and f"/{chain}/" in target and f"/{partition:02}/" in target

        return self.proxy.failing(only=only, **faults)

    def refusing_writes(self, partition, chain="default/app"):
        """The object store refuses to write this partition, in a way that nobody retries."""
        return self.failing_writes(partition, chain, status=403)

    def account_apart_from(self, session):
        """A new account whose owner is not the session's."""
        return self.key_on("b" if self.owner(session) != "b" else "c", "account:")

    def remote(self, node, token):
        return Api(node.home, [(node.address, 7443)], token, self.ca)


@pytest.fixture(scope="module")
def pool(tmp_path_factory, object_store):
    with Pool() as pool:
        pool.start(tmp_path_factory.mktemp("pool"), object_store)
        pool.deploy(app(), "default/app")
        pool.deploy(front())
        yield pool


def keys_at(node, chain="default/app"):
    return OfAgent(node.api, chain)


def listed(node, chain="default/app"):
    return [row["key"] for row in keys_at(node, chain).rows()]


def browser_with(node, note, port=7000):
    """A browser that has stored a note, and its session's whole key."""
    browser = Visitor(node, port=port)
    return browser, f"session:{browser.put(note)}"


def visiting(node, browser, cookie=None, port=7000):
    """The same browser at another host, or with another cookie."""
    other = Visitor(node, port=port)
    other.cookie_name, other.cookie = browser.cookie_name, cookie or browser.cookie
    return other


def test_pages_merge_into_the_order_of_one_host():
    for seed in range(200):
        rng = random.Random(seed)
        keys = sorted({f"{rng.randrange(500):03}" for _ in range(rng.randrange(40))})
        hidden = {key for key in keys if rng.random() < 0.1}
        owners, limit, after, found = rng.randint(1, 4), rng.randint(1, 8), "", []
        while after is not None:
            owned = [[] for _ in range(owners)]  # each page meets other owners
            for key in keys:
                if key > after:
                    shown = f"session:~{key}" if key in hidden else key
                    rng.choice(owned).append({"key": shown, "next": key})
            pages = [
                {"keys": it[:limit], "next": it[limit:] or None, "count": 1, "size": 2}
                for it in owned
            ]
            page = merge_pages(pages, limit)
            assert len(page["keys"]) <= limit
            assert (page["count"], page["size"]) == (owners, 2 * owners)
            found, after = found + page["keys"], page["next"]
        assert found == [{"key": key} for key in keys if key not in hidden]


def test_records_of_logouts_stay_small_and_expire(monkeypatch):
    async def check():
        store = LocalStore(SimpleNamespace(read=lambda _: {}, write=lambda *_: None))
        rng, now = random.Random(1), int(time.time())
        old = {rng.getrandbits(64): now - 399 * DAY for _ in range(logouts.CAPACITY - 1)}
        await logouts.add(store, "acme/app", "id", old)
        await logouts.log_out(store, "acme/app", "id", "account:alice")
        assert max(len(json.dumps(it)) for it in store.values["logouts"].values()) < 20_000
        with pytest.raises(Problem, match="up to 100000 keys"):
            await logouts.log_out(store, "acme/app", "id", "account:bob")
        await logouts.log_out(store, "acme/app", "id", "account:alice")
        monkeypatch.setattr(time, "time", lambda: now + 2 * DAY)
        await logouts.delete_expired(store)
        assert len(store.values["logouts"]) == 1
        assert [*logouts.of_store(store, "acme/app", "id")] == [logouts.id_of("account:alice")]

    asyncio.run(check())


def test_any_host_lists_all_keys_in_order(pool):
    names = [pool.key_on(node.name) for node in pool.nodes for _ in range(3)] + ["a:b", "é"]
    for name in names:
        Visitor(pool.nodes[0], name).put(b"x")
    _, session = browser_with(pool.nodes[1], b"x")
    shown = {*(typed_keys.shown(f"name:{name}") for name in names), session[:24]}
    for node in pool.nodes:
        rows = list(keys_at(node).rows(page_size=3))
        keys = [row["key"] for row in rows]
        assert shown <= set(keys)
        assert keys == listed(node)
        assert len(keys) == len(set(keys))
        of_names = [it.removeprefix("name:") for it in keys if not it.startswith(("ses", "acc"))]
        assert of_names == sorted(of_names, key=str.encode)
        assert set(rows[0]) == {"key", "state", "size", "last_used", "expires"}
        sizes = [row["size"] for row in rows if row["size"]]
        assert keys_at(node).summary() == {"count": len(sizes), "size": sum(sizes)}
    (row,) = [it for it in pool.nodes[2].json("instances", "list") if it["name"] == "app"]
    assert (row["host"], row["count"]) == ("a,b,c", len(sizes))


@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_key_is_managed_from_its_owner_or_another_host(pool, tmp_path, owner):
    node, key = pool.nodes[0], pool.key_on(owner)
    keys, room = keys_at(node), Visitor(pool.nodes[2], key)
    room.put(b"old")
    archive = tar_of(tmp_path / "in.tar", files := {"a": secrets.token_bytes(60_000), "b": b""})
    assert "--yes" in node.cli("instances", "import", "app", key, archive, status=1)
    node.cli("instances", "import", "app", key, archive, "--yes")
    assert (room.get(), room.get("a")) == (None, files["a"])
    node.cli("instances", "export", "app", key, "-o", tmp_path / "out.tar")
    assert files_in(tmp_path / "out.tar") == files

    assert room.ask("PATCH")[0] == 200
    assert keys.end(key) == {"key": key, "ended": True}
    assert room.get() == b"goodbye"
    assert keys.delete(key) == {"key": key, "deleted": True}
    assert not keys.delete(key)["deleted"]
    assert key not in listed(node)
    assert "there is no key" in node.cli("instances", "export", "app", key, "-o", "-", status=1)


def test_a_session_is_found_by_the_start_of_its_hash(pool, tmp_path):
    archive, start = tar_of(tmp_path / "in.tar", {"a": b"1"}), secrets.token_hex(4)
    twins = {pool.owner(key := f"session:{start}{n:02x}{'0' * 54}"): key for n in range(12)}
    first, second, *_ = twins.values()
    for key in (first, second):
        keys_at(pool.nodes[0]).import_(key, archive, replace=False)
    for node in pool.nodes:
        assert "several sessions" in node.cli("instances", "end", "app", first[:16], status=1)
    keys = keys_at(pool.nodes[1])
    assert keys.delete(first[:18]) == {"key": first[:24], "deleted": True}
    assert keys.delete(first[:16]) == {"key": second[:24], "deleted": True}
    for key, cause in [
        (first[:16], "there is no key session:"),
        ("session:12", "the first 8 or more"),
        ("other:a", "a key with a colon starts with"),
        ("account:", "a key is 1 to"),
        ("lobby", "is a name, which has no cookies"),
    ]:
        with pytest.raises(Refused, match=cause):
            keys.log_out(key)


def test_an_account_adopts_a_session_from_another_owner_once(pool):
    a, b, c = pool.nodes
    count = keys_at(a).summary()["count"]
    browser, session = browser_with(a, b"mine")
    elsewhere = [it.name for it in pool.nodes if it.name != pool.owner(session)]
    accounts = [pool.key_on(host, "account:").removeprefix("account:") for host in elsewhere]
    # Each account gets the same login twice, through different hosts.
    logins = list(zip([a, b, c, a], accounts * 2, strict=True))
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda it: keys_at(it[0]).bind(it[1], browser.cookie), logins))
    notes = [visiting(c, browser, answer["cookie"]).get() for answer in answers]
    assert notes in ([b"mine", None] * 2, [None, b"mine"] * 2)
    assert {note for note, it in zip(notes, answers, strict=True) if it["adopted"]} == {b"mine"}
    assert browser.get() is None
    wait(lambda: not pool.records("adoptions"))
    assert keys_at(a).summary()["count"] == count + 1

    second, _ = browser_with(b, b"other")
    answer = keys_at(c).bind(accounts[notes.index(b"mine")], second.cookie)
    assert not answer["adopted"]
    assert second.get() == b"other"
    assert visiting(a, second, answer["cookie"]).get() == b"mine"


@pytest.mark.parametrize("meanwhile", ["nothing", "a second login"])
def test_an_adoption_that_fails_half_way_is_finished(pool, meanwhile):
    a, b, _ = pool.nodes
    browser, session = browser_with(a, b"mine")
    account = pool.account_apart_from(session)
    name, count = account.removeprefix("account:"), keys_at(a).summary()["count"]
    with pool.refusing_writes(partition_of(account)):
        with pytest.raises(Refused):
            keys_at(a).bind(name, browser.cookie)
        assert pool.records("adoptions")
        assert browser.get() is None
        browser.put(b"newer")
    if meanwhile == "nothing":
        wait(lambda: not pool.records("adoptions"))
    cookie = keys_at(b).bind(name, None)["cookie"]
    assert (visiting(b, browser, cookie).get(), browser.get()) == (b"mine", b"newer")
    wait(lambda: not pool.records("adoptions"))
    assert keys_at(a).summary()["count"] == count + 1


@pytest.mark.parametrize("session_writes", [False, True])
def test_an_account_that_gets_data_during_an_adoption_keeps_it(pool, tmp_path, session_writes):
    a = pool.nodes[0]
    browser, session = browser_with(a, b"mine")
    account = pool.account_apart_from(session)
    name = account.removeprefix("account:")
    other_browser = visiting(a, browser, keys_at(a).bind(name, None)["cookie"])
    before = set(listed(a))
    with (
        ThreadPoolExecutor(1) as threads,
        pool.failing_writes(partition_of(session), delay=60) as held_up,
    ):
        login = threads.submit(keys_at(a).bind, name, browser.cookie)
        wait(lambda: held_up.count and pool.records("adoptions"))
        other_browser.put(b"its own")
        with pool.failing_writes(partition_of(account), delay=60) as receipt:
            held_up.ended.set()
            wait(lambda: receipt.count and browser.get() is None)
            if session_writes:
                browser.put(b"newer")
    assert not login.result()["adopted"]
    assert other_browser.get() == b"its own"
    assert browser.get() == (b"newer" if session_writes else b"mine")
    spares = set(listed(a)) - before - {account}
    assert len(spares) == session_writes
    for spare in spares:
        a.cli("instances", "export", "app", spare, "-o", tmp_path / "spare.tar")
        assert files_in(tmp_path / "spare.tar") == {"note": b"mine"}


def test_a_logout_waits_for_a_host_that_is_behind(pool):
    a, _, c = pool.nodes
    account = pool.key_on("a", "account:")
    browser = browser_with(a, b"")[0]
    cookie = keys_at(a).bind(account.removeprefix("account:"), None)["cookie"]
    visiting(a, browser, cookie).put(b"mine")
    with ThreadPoolExecutor(1) as threads:
        os.kill(agent := c.agent_pid(), signal.SIGSTOP)
        try:
            logout = threads.submit(keys_at(a).log_out, account)
            wait(lambda: visiting(a, browser, cookie).get() is None)
            assert visiting(c, browser, cookie).get() == b"mine"
            assert not logout.done()
        finally:
            os.kill(agent, signal.SIGCONT)
    assert logout.result() == {"key": account}
    assert visiting(c, browser, cookie).get() is None


def test_a_logout_holds_on_every_host_when_it_is_answered(pool):
    a, b, c = pool.nodes
    browser, session = browser_with(a, b"mine")
    assert keys_at(c).log_out(session[:20]) == {"key": session[:24]}
    assert [visiting(node, browser).get() for node in pool.nodes] == [None] * 3
    assert session[:24] in listed(a)

    cookie = keys_at(a).bind("carol", None)["cookie"]
    visiting(a, browser, cookie).put(b"carol's")
    for node in pool.nodes:
        keys_at(node).log_out("account:carol")
        assert [visiting(it, browser, cookie).get() for it in pool.nodes] == [None] * 3
        cookie = keys_at(b).bind("carol", None)["cookie"]
        assert visiting(c, browser, cookie).get() == b"carol's"


def test_a_backup_moves_between_a_single_host_and_a_host_pool(pool, nodes, tmp_path):
    a, b, c = pool.nodes
    single = nodes(workers=1).start()
    chain, caller = app("moved"), front("moved", 7001, name="mover")
    for bundle in (chain, caller):
        single.cli("deploy", bundle, "--watch", 0)
    names = [f"room{n}" for n in range(12)]
    for name in names:
        Visitor(single, name, 7001).put(name.encode())
    stays, _ = browser_with(single, b"stays", 7001)
    leaves, left = browser_with(single, b"leaves", 7001)
    single.cli("instances", "logout", "moved", left)
    single.cli("instances", "backup", "moved", "-o", first := tmp_path / "first")
    keys = listed(single, "default/moved")

    pool.deploy(chain, "default/moved")
    (damaged := tmp_path / "damaged").write_bytes(first.read_bytes().replace(b"stays", b"stayz"))
    assert "checksum is wrong" in a.cli("instances", "restore", "moved", damaged, status=1)
    assert not listed(a, "default/moved")
    with pool.refusing_writes(max(map(partition_of, names)), "default/moved"):
        assert "same file again" in a.cli("instances", "restore", "moved", first, status=1)
    for command in (["list", "moved"], ["backup", "moved", "-o", tmp_path / "partial"]):
        assert "has not finished" in b.cli("instances", *command, status=1)
    assert b.json("instances", "restore", "moved", first)[0]["keys"] == 14
    assert "only into an empty store" in c.cli("instances", "restore", "moved", first, status=1)
    assert listed(c, "default/moved") == keys
    pool.deploy(caller)
    for node in pool.nodes:
        assert visiting(node, stays, port=7001).get() == b"stays"
        assert visiting(node, leaves, port=7001).get() is None
    Visitor(a, "room0", 7001).put(b"changed")

    c.cli("instances", "backup", "moved", "-o", second := tmp_path / "second")
    single.cli("remove", "moved", "--delete-data")
    single.cli("deploy", chain, "--watch", 0)
    single.cli("instances", "restore", "moved", second)
    assert listed(single, "default/moved") == keys
    notes = [Visitor(single, name, 7001).get() for name in names]
    assert notes == [b"changed", *(name.encode() for name in names[1:])]
    assert (stays.get(), leaves.get()) == (b"stays", None)

    assert "14 keys" in a.cli("remove", "moved", status=1)
    assert "14 keys" in b.cli("remove", "moved", "--keep-data")
    pool.deploy(chain, "default/moved")
    assert visiting(c, stays, port=7001).get() == b"stays"
    assert pool.objects("default/moved")
    assert "14 keys" in c.cli("remove", "moved", "--delete-data")
    assert not pool.objects("default/moved")
    assert pool.objects("default/app")
    wait(lambda: not [it for it in pool.records("logouts") if "/moved/" in it])
    a.cli("remove", "mover")


def test_a_backup_during_logins_has_each_session_s_data_once(pool, tmp_path):
    a, b, c = pool.nodes
    notes = [secrets.token_hex(8).encode() for _ in range(6)]
    browsers = [browser_with(a, note)[0] for note in notes]

    def log_in():
        return [keys_at(b).bind(secrets.token_hex(4), it.cookie)["adopted"] for it in browsers]

    with ThreadPoolExecutor(1) as threads:
        logins = threads.submit(log_in)
        while not logins.done():
            with (path := tmp_path / "backup").open("wb") as file:
                keys_at(c).backup(file)
            backup = path.read_bytes()
            assert [backup.count(note) for note in notes] == [1] * len(notes)
            assert b"receipt" not in backup
    assert all(logins.result())


def test_a_tenant_s_quota_and_limits_hold_across_hosts(pool, tmp_path):
    a, b, c = pool.nodes
    chain = "small/diary"
    pool.deploy(app("diary", tenant="small"), chain)
    token = a.cli("token", "create", "--tenant", "small").strip()
    keys = OfAgent(pool.remote(a, token), chain)
    archive = tar_of(tmp_path / "in.tar", {name: bytes(50_000) for name in "ab"})

    def stored(node):
        return next(
            it["stored_bytes"] for it in node.api.status()["tenants"] if it["name"] == "small"
        )

    sizes = [
        keys.import_(pool.key_on(it, chain=chain), archive, replace=False)["size"] for it in "ab"
    ]
    wait(lambda: [stored(node) for node in pool.nodes] == [sum(sizes) + 2 * 256] * 3)
    with pytest.raises(Refused, match="quota"):
        keys.import_(pool.key_on("c", chain=chain), archive, replace=False)

    # Only a host may send a step, and the tenant on whose behalf it does keeps its limits.
    step = {"store_id": "", "epochs": []}
    vault = Vault(pool.folder / "secrets.key")
    forwarded = tokens.forwarding_token(vault, tokens.Caller("test", "small", {}), "b")
    too_large = Upload.of(bytes(MAX_UPLOAD + 1), "multipart/form-data; boundary=b")
    for bearer, route, body, cause in [
        (token, f"{chain}/steps/totals", step, "only another host"),
        (forwarded, "default/app/steps/totals", step, "for tenant small"),
        (forwarded, f"{chain}/steps/restore", too_large, "larger than 4"),
        (forwarded, f"{chain}/steps/totals", step | {"version": 2}, "Upgrade edgectl"),
    ]:
        with pytest.raises(Refused, match=cause):
            pool.remote(b, bearer).call("POST", f"/v1/chains/{route}", body)

    pool.deploy(app("other", tenant="small", storage=None))  # which keeps the tenant in the status
    b.cli("remove", "diary", "--keep-data")
    wait(lambda: not [it for it in pool.records("usage") if "/small/" in it])
    wait(lambda: stored(a) == sum(sizes) + 2 * 256)
    with pool.proxy.failing(status=403, only=lambda _, method, __: method == "DELETE"):
        assert "go on trying" in b.cli("remove", "diary", "--delete-data", status=1)
    assert pool.objects(chain)
    assert [it["name"] for it in keys.api.get("/v1/storage")] == ["other"]
    wait(lambda: stored(c) == 0)
    wait(lambda: not pool.objects(chain))
    b.cli("remove", "other")


@pytest.mark.parametrize("upset", ["reload", "drain"])
def test_no_action_fails_while_an_owner_reloads_or_drains(pool, tmp_path, upset):
    a, b, c = pool.nodes
    logged_out, session = browser_with(a, b"mine")
    keys_at(a).log_out(session)
    names = [pool.key_on("c") for _ in range(4)]
    turns = itertools.cycle(itertools.product(names, [a, c]))

    def act():
        name, node = next(turns)
        keys, note = keys_at(node), secrets.token_bytes(8)
        keys.import_(name, tar_of(tmp_path / "in.tar", {"note": note}), replace=True)
        assert Visitor(b, name).get() == note
        browser, _ = browser_with(b, note)
        cookie = keys.bind(account := secrets.token_hex(4), browser.cookie)["cookie"]
        assert visiting(b, browser, cookie).get() == note
        assert keys.delete(f"account:{account}")["deleted"]
        assert {row["key"] for row in keys.rows() if row["size"]} == stored

    for name in names:
        Visitor(b, name).put(b"")
    stored = {row["key"] for row in keys_at(a).rows() if row["size"]}
    with Traffic(act) as traffic:
        if upset == "reload":
            c.api.call("POST", "/v1/reload")
        else:
            a.cli("hosts", "drain", "c")
            assert "c" not in pool.owners()
            a.cli("hosts", "resume", "c")
            pool.await_balance()
    assert [error for error in traffic.answers if error] == []
    assert visiting(c, logged_out).get() is None
    keys_at(a).log_out("account:anyone")


def test_a_lost_owner_is_waited_for_and_one_without_an_api_is_named(pool):
    a, b, c = pool.nodes
    Visitor(a, key := pool.key_on("c")).put(b"kept")
    browser, session = browser_with(a, b"mine")
    keys_at(a).log_out(session)
    # The account's owner is lost after it has stored the session's data, and before it says so.
    user, _ = next(
        it for it in iter(lambda: browser_with(a, b"user's"), None) if pool.owner(it[1]) != "c"
    )
    account = pool.key_on("c", "account:")
    before = keys_at(a).summary()
    with ThreadPoolExecutor(1) as threads:
        with pool.failing_writes(partition_of(account), answer_delay=60) as unanswered:
            count = len(pool.proxy.exchanges)
            login = threads.submit(keys_at(a).bind, account.removeprefix("account:"), user.cookie)
            head = f"/{partition_of(account):02}/head"
            wait(lambda: any(head in it.target for it in pool.proxy.exchanges[count:]))
            assert unanswered.count
            c.kill()
        assert key in listed(b)
    assert login.result()["adopted"]
    assert (visiting(b, user, login.result()["cookie"]).get(), user.get()) == (b"user's", None)
    wait(lambda: not pool.records("adoptions"))
    assert keys_at(a).summary() == before

    del c.settings["api"]
    c.settings["pool"] = c.settings["pool"] | {"peers": {"listen": f"{c.address}:7444"}}
    c.start()
    assert Visitor(c, key).get() == b"kept"
    assert visiting(c, browser).get() is None
    assert "host c has no `api`" in pool.deploy(app("late", storage=None), "default/late")
    assert "host c has keys of default/late, and no `api`" in a.cli("instances", "late", status=1)
    assert not keys_at(a, "default/late").end(pool.key_on("b", chain="default/late"))["ended"]
