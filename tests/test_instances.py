"""`edgectl instances` and `edgectl remove`, and their API, on real hosts."""

import asyncio
import http.client
import http.server
import itertools
import json
import os
import pty
import re
import socket
import socketserver
import ssl
import stat
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import RawTestServer
from diaries import Visitor, app, files_in, front, tar_of
from hosts import Node, Traffic, certificate, cli
from support import TIMEOUT, eventually, need, tool

from edgectl._internal.agent.api import transfers
from edgectl._internal.agent.api.tenant_limits import CHANGES_AT_ONCE
from edgectl._internal.client.api import Api, Refused, Upload, form

_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instances")
    (folder / "quotas.yaml").write_text("tenants: {small: {storage: 64KiB}}")
    with Node(folder, quotas="quotas.yaml") as node:
        pair = certificate(folder, "api", node.address)
        node.settings["api"] = {"listen": f"{node.address}:7443", "max_upload": "8MiB", **pair}
        node.ca = pair["cert"]
        yield node.start()


class Site:
    """A tenant of its own on the shared host, with a front and a per-key chain `app`."""

    def __init__(self, host, tenant=None, **keys):
        number = next(_numbers)
        self.host, self.tenant, self.port = host, tenant or f"t{number}", 7000 + number
        self.route = f"/v1/chains/{self.tenant}/app"
        self.own = self.token("--listen", f"tcp/{self.port}", "--isolation", "process")
        self.api, self.cli = self.own.api, self.own.cli
        self.app = app(tenant=self.tenant, **keys)
        self.cli("deploy", self.app)
        self.cli("deploy", front(port=self.port, tenant=self.tenant))

    def token(self, *options):
        host = self.host
        text = host.cli("token", "create", "--tenant", self.tenant, *options).strip()
        env = {"host": f"{host.address}:7443", "token": text, "ca": host.ca}
        return SimpleNamespace(
            text=text,
            api=Api(host.home, [(host.address, 7443)], text, host.ca),
            cli=lambda *words, **more: cli(*words, **env, **more),
        )

    def visitor(self, key=None):
        return Visitor(self.host, key, self.port)

    def listed(self):
        return {it["key"]: it for it in json.loads(self.cli("instances", "app", "--json"))}


@pytest.fixture
def site(host):
    return Site(host)


@pytest.fixture(scope="module")
def shared(host):
    """For the tests that keep to keys of their own."""
    return Site(host)


def refusal(call, *arguments, **query):
    with pytest.raises(Refused) as caught:
        call(*arguments, **query)
    return f"{caught.value.status} {caught.value.message}"


def on_terminal(host, answer, *words):
    """Runs a command on a terminal, and types the answer. Returns its status and what it said."""
    with ExitStack() as stack:
        keyboard, terminal = pty.openpty()
        for descriptor in (keyboard, terminal):
            stack.callback(os.close, descriptor)
        os.write(keyboard, f"{answer}\n".encode())
        done = subprocess.run(
            [sys.executable, "-Pm", "edgectl", *map(str, words)],
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=host.env,
            text=True,
            timeout=12 * TIMEOUT,
        )
    return done.returncode, done.stdout


def test_keys_are_listed_ended_and_deleted(site):
    assert site.listed() == {}
    before = int(time.time())
    lobby, browser = site.visitor("lobby"), site.visitor()
    lobby.put(b"x" * 2048)
    session = f"session:{browser.put(b'mine')[:16]}"
    keys = site.listed()
    assert keys.keys() == {"lobby", session}
    assert (keys["lobby"]["size"], keys["lobby"]["expires"]) == (32 + len("note") + 2048, None)
    assert before <= keys["lobby"]["last_used"] <= time.time() < keys[session]["expires"]
    assert re.search(
        r"^lobby +(running|parked) +2 KiB +20\S+Z +-$", site.cli("instances", "app"), re.M
    )
    assert re.search(
        rf"^{site.tenant}/app +deployed +edge +2 ", site.cli("instances", "list"), re.M
    )
    assert len(json.loads(site.cli("instances", "--json", "app", "--limit", 1))) == 1

    assert site.cli("instances", "end", "app", "lobby") == "lobby: ended\n"
    eventually(lambda: site.listed()["lobby"]["state"] == "stored")
    assert site.cli("instances", "app", "end", "lobby") == "lobby: has no instance\n"
    assert lobby.get() == b"x" * 2048

    assert "Add --yes" in site.cli("instances", "delete", "app", session, status=1)
    assert browser.get() == b"mine"
    assert site.cli("instances", "delete", "app", session, "--yes") == f"{session}: deleted\n"
    assert (browser.get(), lobby.get()) == (None, b"x" * 2048)


def test_a_key_without_its_kind_is_pointed_out(shared, tmp_path):
    browser = shared.visitor()
    assert browser.get() is None  # which tells it the cookie's name
    browser.cookie = shared.cli("instances", "bind", "app", "account:erin").strip()
    browser.put(b"erin's")
    assert "account:erin" in shared.listed()
    for words, status in (
        (["end"], 0),
        (["delete", "--yes"], 0),
        (["export", "-o", tmp_path / "erin.tar"], 1),
    ):
        shared.cli("instances", *words, "app", "erin", status=status)
        assert "`erin` was taken as a name" in cli.said
    assert browser.get() == b"erin's"
    shared.cli("instances", "delete", "app", "account:erin", "--yes")
    assert cli.said == ""


def test_a_wrong_file_or_a_store_in_the_way_comes_with_a_fix(shared, tmp_path):
    assert "tar -cf" in shared.cli("instances", "import", "app", "frank", tmp_path, status=1)
    assert "leave out the chain" in shared.cli("instances", "restore", "app", tmp_path, status=1)
    browser, file = shared.visitor(), tmp_path / "file"
    browser.put(b"frank's")
    shared.cli("instances", "backup", "app", "-o", file)
    assert "remove app --delete-data" in shared.cli("instances", "restore", "app", file, status=1)
    for text, is_adopted in ((f"Cookie: a={browser.cookie}", False), (browser.cookie, True)):
        file.write_text(text)
        shared.cli("instances", "bind", "app", "frank", "--session", file)
        assert ("no data was adopted" not in cli.said) == is_adopted


def test_the_list_comes_in_pages_that_show_no_secret(site, host, tmp_path, monkeypatch):
    browsers = [site.visitor() for _ in range(7)]
    hashes = [browser.put(b"1") for browser in browsers]
    pages = [site.api.get(f"{site.route}/instances", limit=2)]
    while pages[-1]["next"]:
        pages.append(site.api.get(f"{site.route}/instances", limit=2, after=pages[-1]["next"]))
    listed = [row["key"] for page in pages for row in page["keys"]]
    assert sorted(listed) == sorted(f"session:{it[:16]}" for it in hashes)
    assert max(len(page["keys"]) for page in pages) == 2
    monkeypatch.setattr("edgectl._internal.cli.instances.MAX_PAGE", 2)
    table = site.cli("instances", "app").splitlines()[1:]
    assert [*site.listed()] == [line.split()[0] for line in table] == listed

    # A user may well give the whole hash, or a cookie in its place.
    whole, cookie = f"session:{hashes[0]}", browsers[1].cookie
    said = site.cli("instances", "end", "app", whole)
    site.cli("instances", "export", "app", whole, "-o", tmp_path / "a.tar")
    said += site.cli("instances", "delete", "app", whole, status=1)
    for key in (cookie, f"session:{cookie}", f"session:{hashes[2]}0"):
        for action in ("end", "delete", "export"):
            with pytest.raises(Refused) if ":" in key or action == "export" else ExitStack():
                site.api.call("POST", f"{site.route}/instances/{action}", {"key": key})
    bound = site.api.call(
        "POST", f"{site.route}/instances/bind", {"account": "a", "session": cookie}
    )
    audit = site.cli("logs", "--audit")
    assert f"instances/export: key 'session:{hashes[0][:16]}', exported" in audit
    seen = said + audit + json.dumps(pages) + site.cli("logs") + host.log.read_text()
    for secret in (*hashes, *(it.cookie for it in browsers), bound["cookie"]):
        assert secret[-32:] not in seen


@pytest.mark.parametrize(
    "key",
    ["../../etc/passwd", "a:b", "session:0123", "%2F?x#y", "-rf", "é \u202egpj.exe", "x" * 256],
)
def test_an_odd_key_stays_text(shared, tmp_path, key):
    typed = f"name:{key}" if ":" in key else key
    assert shared.visitor(key).put(key.encode()) == key
    assert typed in shared.listed()
    assert shared.cli("instances", "app").replace("\n", "").isprintable()
    shared.cli("instances", "export", "-o", tmp_path / "a.tar", "--", "app", typed)
    assert files_in(tmp_path / "a.tar") == {"note": key.encode()}
    assert shared.cli("instances", "delete", "-y", "--", "app", typed).strip().isprintable()
    assert shared.visitor(key).get() is None
    assert shared.cli("logs", "--audit").replace("\n", "").isprintable()


def test_an_export_is_private_and_comes_back_by_import(shared, host, tmp_path):
    ann, bob, file = shared.visitor("ann"), shared.visitor("bob"), tmp_path / "ann.tar"
    ann.put(b"hello")
    ann.put(b"\0\xff", "a/b")
    bob.put(b"old", "other")
    shared.cli("instances", "export", "app", "ann", "-o", file)
    assert files_in(file) == {"note": b"hello", "a%2Fb": b"\0\xff"}
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "--force" in shared.cli("instances", "export", "app", "bob", "-o", file, status=1)
    shared.cli("instances", "export", "app", "nobody", "-o", file, "--force", status=1)
    assert [*tmp_path.iterdir()] == [file]

    assert "Add --yes" in shared.cli("instances", "import", "app", "bob", file, status=1)
    assert bob.get("other") == b"old"
    shared.cli("instances", "import", "app", "bob", file, "--yes")
    assert (bob.get(), bob.get("a/b"), bob.get("other")) == (b"hello", b"\0\xff", None)
    shared.cli("instances", "import", "app", "new", tar_of(tmp_path / "b.tar", {"x/y": b"1"}))
    assert shared.visitor("new").get("x/y") == b"1"
    eventually(lambda: not [*(host.home / "state/scratch").iterdir()])


def test_a_terminal_is_asked_before_data_is_lost(site, host, tmp_path):
    name, room = f"{site.tenant}/app", site.visitor("room")
    room.put(b"old")
    replace = ("instances", "import", name, "room", tar_of(tmp_path / "a.tar", {"note": b"new"}))
    for words in (replace, ("instances", "delete", name, "room"), ("remove", name)):
        assert on_terminal(host, "", *words)[0] == 1
        assert room.get() == b"old"
    assert on_terminal(host, "y", *replace)[0] == 0
    assert room.get() == b"new"
    status, said = on_terminal(host, "delete", "remove", name)
    assert status == 0
    assert "has the data of 1 key (39 B). Keep or delete it?" in said
    site.cli("deploy", site.app)
    assert room.get() is None


def test_remove_keeps_data_unless_told_and_a_deploy_finds_it(site):
    said = site.cli("remove", "app")  # with no data there is nothing to ask
    assert said == f"{site.tenant}/app: removed from edge\n"
    assert f"warning: {site.tenant}/front calls it" in cli.said
    assert site.api.get("/v1/storage") == []
    browser = site.visitor()
    assert browser.ask("GET", "note")[0] == 502

    site.cli("deploy", site.app)
    browser.put(b"mine")
    assert "--keep-data or --delete-data" in site.cli("remove", "app", status=1)
    assert "is deployed" in refusal(site.api.call, "DELETE", f"{site.route}/storage")
    assert browser.get() == b"mine"
    backup = Upload.of(b"x", "application/octet-stream")
    assert "has 1 key." in refusal(site.api.call, "POST", f"{site.route}/storage/restore", backup)
    assert site.api.call("DELETE", site.route)["data"] == {"deleted": False, "count": 1, "size": 40}
    assert re.search(r"/app +removed +edge +1 +40 B", site.cli("instances", "list"))
    limited = site.token("--chains", 2, "--isolation", "process")
    assert "data is kept" in limited.cli("deploy", app("other", tenant=site.tenant), status=1)
    limited.cli("deploy", site.app)
    assert browser.get() == b"mine"

    assert "1 key (40 B) is kept" in site.cli("remove", "app", "--keep-data")
    assert "1 key (40 B) is deleted" in site.cli("remove", "app", "--delete-data")
    assert "deleted the data of 1 key, 40 B" in site.cli("logs", "--audit")
    assert "there is no chain" in site.cli("remove", "app", "--delete-data", status=1)
    site.cli("deploy", site.app)
    old_cookie = browser.cookie
    assert browser.get() is None
    assert browser.cookie[36:68] != old_cookie[36:68]  # the session's id


@pytest.mark.parametrize(("words", "stored"), [(["end"], b"goodbye"), (["delete", "-y"], None)])
def test_only_end_lets_an_instance_store_its_last_words(shared, words, stored):
    assert shared.visitor(words[0]).ask("PATCH")[0] == 200
    shared.cli("instances", *words, "app", words[0])
    assert shared.visitor(words[0]).get() == stored


def test_unused_keys_expire(host):
    site = Site(host, expire_after="2s", new_session_lifetime="2s", idle_timeout="100ms")
    gone, kept, passer_by, regular = (site.visitor(it) for it in ("gone", "kept", None, None))
    for visitor in (gone, kept, passer_by):
        visitor.put(b"1")
    session = f"session:{regular.put(b'1')[:16]}"
    assert regular.get() == b"1"
    with Traffic(kept.get, pause=0.2) as traffic:
        eventually(lambda: time.sleep(0.2) or site.listed().keys() == {"kept", session}, 90)
    assert set(traffic.answers) == {b"1"}
    assert (gone.get(), passer_by.get(), regular.get()) == (None, None, b"1")


def test_a_login_service_binds_a_session_with_a_token_for_nothing_else(site, host, tmp_path):
    login = site.token("--only-bind", "app")
    assert f"only bind for {site.tenant}/app" in host.cli("token", "list")
    laptop, phone = site.visitor(), site.visitor()
    laptop.put(b"from before the login")
    phone.put(b"the phone's own")
    before_login = laptop.cookie
    answer = json.loads(
        tool(
            *("curl", "-sS", "--cacert", host.ca, "--oauth2-bearer", login.text, "-d"),
            json.dumps({"account": "alice", "session": laptop.cookie}),
            f"https://{host.address}:7443{site.route}/instances/bind",
        )
    )
    assert answer["adopted"]
    laptop.cookie = answer["cookie"]
    (tmp_path / "cookie").write_text(f"{phone.cookie}\n")
    phone.cookie = login.cli(
        "instances", "bind", "app", "alice", "--session", tmp_path / "cookie"
    ).strip()
    assert laptop.get() == phone.get() == b"from before the login"
    assert "account:alice" in site.listed()
    assert site.visitor("alice").get() is site.visitor("account:alice").get() is None
    laptop.cookie = before_login
    assert laptop.get() is None
    assert login.cli("instances", "logout", "app", "account:alice") == "account:alice: logged out\n"
    assert phone.get() is None
    phone.cookie = login.cli("instances", "bind", "app", "alice").strip()
    assert phone.get() == b"from before the login"

    for method, route in [
        ("POST", f"{site.route}/instances/export"),
        ("POST", f"{site.route}/storage/backup"),
        ("POST", f"/v1/chains/{site.tenant}/front/instances/bind"),
        ("GET", f"{site.route}/instances"),
        ("GET", "/v1/metrics"),
        ("DELETE", site.route),
    ]:
        assert "403 error: this token is only for binding" in refusal(login.api.call, method, route)
    for options in (["--operator"], ["--tenant", "a", "--listen", "tcp/1"]):
        assert "nothing else" in host.cli("token", "create", "--only-bind", "a", *options, status=1)


def test_logins_go_on_while_the_tenant_has_its_most_changes_under_way(site, host):
    context = ssl.create_default_context(cafile=host.ca)
    token = {"Authorization": f"Bearer {site.own.text}"}

    def post(route, body, headers=()):
        link = http.client.HTTPSConnection(host.address, 7443, timeout=TIMEOUT, context=context)
        stack.callback(link.close)
        link.request("POST", f"{site.route}/{route}", json.dumps(body), token | dict(headers))
        return link

    def status(action, **body):
        with post(f"instances/{action}", body).getresponse() as response:
            return response.status

    with ExitStack() as stack:
        for _ in range(2 * CHANGES_AT_ONCE):  # whose bodies never end
            post("storage/restore", "", {"Content-Length": "9999"})
        eventually(lambda: status("end", key="a") == 429)
        assert status("bind", account="alice") == status("logout", key="account:alice") == 200


def test_a_token_reaches_only_its_own_tenant_s_keys(site, shared, tmp_path):
    site.visitor("same").put(b"mine")
    shared.visitor("same").put(b"theirs")
    site.cli("instances", "export", "app", "same", "-o", tmp_path / "a.tar")
    assert files_in(tmp_path / "a.tar") == {"note": b"mine"}
    site.cli("instances", "backup", "-o", tmp_path / "all")
    assert [*tmp_path.glob("all/*/*")] == [tmp_path / f"all/{site.tenant}/app.backup"]
    assert b"theirs" not in (tmp_path / f"all/{site.tenant}/app.backup").read_bytes()

    reader = shared.token("--only-metrics")
    for api in (site.api, reader.api):
        for route in ("instances/export", "instances/delete", "storage/backup"):
            said = refusal(api.call, "POST", f"{shared.route}/{route}", {"key": "same"})
            assert said.startswith("403")
    assert "no chain" in site.cli("instances", f"{shared.tenant}/app", status=1)
    assert shared.visitor("same").get() == b"theirs"


def test_bad_input_is_named_and_loses_nothing(shared, host, tmp_path):
    victim = shared.visitor("victim")
    victim.put(b"safe")

    def post(route, body):
        return refusal(shared.api.call, "POST", f"{shared.route}/{route}", body)

    for key in (
        "",
        "x" * 257,
        "x" * 5000,
        "a\x1b[2J",
        "a\nb",
        "session:",
        "session:xyz",
        "no:such",
    ):
        assert re.match(r"400 .*(key|session)", post("instances/delete", {"key": key})), key
    chosen = str(tmp_path / "chosen")
    assert "path: Extra inputs" in post("instances/export", {"key": "victim", "path": chosen})
    with (file := tmp_path / "backup").open("wb") as output:
        shared.api.download(f"{shared.route}/storage/backup", {"path": chosen}, output)
    assert [*tmp_path.iterdir()] == [file]
    assert post("instances/bind", {"account": "a\n"}).startswith("400")
    assert "cursor" in refusal(shared.api.get, f"{shared.route}/instances", after="zz")
    assert "from 1 to 1000" in refusal(shared.api.get, f"{shared.route}/instances", limit=0)
    assert "`keep` or `delete`" in refusal(shared.api.call, "DELETE", shared.route, data="yes")

    def imported(content):
        part = Upload.of(content, "application/x-tar")
        return post("instances/import", form({"key": "victim", "replace": True}, "archive", part))

    whole = tar_of(tmp_path / "a.tar", {"a": b"1", "b": b"2"}).read_bytes()
    assert "not a whole, uncompressed tar" in imported(b"junk" * 1000)
    assert "cut short" in imported(whole[:1024])
    assert "413 error: the request is larger than 8 MiB" in imported(bytes(9 << 20))
    assert "multipart/form-data" in post("instances/import", {"key": "victim"})
    assert "empty store" in shared.cli("instances", "restore", "app", file, status=1)
    assert "has no keys" in shared.cli("instances", "front", status=1)
    assert "Did you mean" in host.cli("instances", f"{shared.tenant}/ap", status=1)
    assert "not UTF-8" in shared.cli("instances", "end", "app", "\udcff", status=2)
    assert "No such file" in shared.cli(
        "instances", "import", "app", "a", tmp_path / "no", status=1
    )
    assert victim.get() == b"safe"


def test_a_tenant_s_quota_bounds_writes_and_imports(host, tmp_path):
    site = Site(host, "small")
    site.visitor("a").put(bytes(40_000))
    assert site.visitor("b").ask("PUT", "note", bytes(40_000))[0] == 507
    archive = tar_of(tmp_path / "a.tar", {"note": bytes(40_000)})
    assert "quota" in site.cli("instances", "import", "app", "b", archive, status=1)
    assert 40_000 < host.samples()["edgectl_tenant_stored_bytes", "small"] <= 64 << 10
    site.cli("instances", "delete", "app", "a", "--yes")
    site.cli("instances", "import", "app", "b", archive)
    assert site.visitor("b").get() == bytes(40_000)


def test_a_backup_under_load_restores_on_a_new_host_with_the_old_cookies(site, node, tmp_path):
    browser, busy, counts = site.visitor(), site.visitor("busy"), itertools.count()
    browser.put(b"mine")
    assert browser.get() == b"mine"

    def write():
        count = next(counts)
        assert busy.ask("POST", body=b"%d" % count)[0] == 200
        return count

    with Traffic(write, pause=0) as traffic:
        acknowledged = traffic.answers[-1]
        site.cli("instances", "backup", "-o", tmp_path / "all")
    assert traffic.answers == list(range(len(traffic.answers)))
    assert "session secret" in cli.said
    file = tmp_path / f"all/{site.tenant}/app.backup"
    assert [stat.S_IMODE(it.stat().st_mode) for it in (file, file.parents[1])] == [0o600, 0o700]
    assert "exists already" in site.cli("instances", "backup", "-o", tmp_path / "all", status=1)

    assert "there is no chain" in node.cli("instances", "restore", tmp_path / "all", status=1)
    node.cli("deploy", site.app)
    whole = file.read_bytes()
    for content in (b"", b"junk" * 2000, whole[: len(whole) // 2]):
        (tmp_path / "bad").write_bytes(content)
        said = node.cli("instances", "restore", "app", tmp_path / "bad", status=1)
        assert re.search("is empty|not a backup|cut short", said)
    assert "restored 2 keys" in node.cli("instances", "restore", tmp_path / "all")
    node.cli("deploy", front(port=site.port, tenant=site.tenant))
    browser.address = busy.address = node.address
    assert browser.get() == b"mine"
    assert int(busy.get("a")) == int(busy.get("z")) >= acknowledged

    node.kill()
    node.start()
    assert browser.get() == b"mine"


def test_data_outlasts_a_deploy_and_a_rollback(site):
    browser = site.visitor()
    browser.put(b"1")
    site.cli("deploy", app(tenant=site.tenant, storage="2MiB"), "--watch", "0")
    browser.put(browser.get() + b"2")
    site.cli("rollback", "app")
    assert browser.get() == b"12"
    assert re.search(r"/app .* live .* \(internal\) ", site.cli("status"))
    assert f"{site.tenant}/app" in site.cli("top", "--interval", "0.1")


def test_deploy_warns_of_calls_that_cannot_work(shared):
    tenant = shared.tenant
    said = shared.cli("deploy", front("later", shared.port, tenant=tenant), "--dry-run")
    assert f"warning: {tenant}/front calls chain://later, which is not deployed" in said
    unkeyed = app(tenant=tenant, instance="shared", storage=None)
    assert "app lacks `instance: per-key`" in shared.cli("deploy", unkeyed, "--dry-run")
    assert "warning" not in shared.cli("deploy", app(tenant=tenant, storage="2MiB"), "--dry-run")


def test_deploy_warns_of_a_call_without_a_key_unless_the_caller_has_one(shared, chain):
    def deploy(*stages, **keys):
        keys |= {"name": "caller", "tenant": shared.tenant, "isolation": "process"}
        path = chain(*stages, listen=None, backends={"back": "chain://app"}, **keys)
        return shared.cli("deploy", path, "--dry-run")

    keyed = {"path": "/a", "backend": "back", "key": {"segment": 2}}
    route = {"use": "route", "with": {"routes": [keyed, {"backend": "back"}]}}
    warning = f"warning: {shared.tenant}/caller calls chain://app without a key"
    assert warning in deploy("http", route, instance="shared")
    assert warning in deploy("proxy", instance="shared")
    assert "warning" not in deploy("http", route, instance="per-key")


def test_a_full_disk_refuses_an_export_and_allows_a_deletion(nodes, tmp_path):
    need(os.geteuid() == 0, "mounting needs root")
    node = nodes(workers=1)
    (state := node.home / "state").mkdir()
    tool("mount", "-t", "tmpfs", "-o", "size=24m", "edgectl", state)
    node.callback(tool, "umount", "--lazy", state)
    node.start().cli("deploy", app())
    for key, count in (("large", 10), ("small", 1)):
        archive = tar_of(tmp_path / "in.tar", {str(n): bytes(50_000) for n in range(count)})
        node.cli("instances", "import", "app", key, archive)

    def fill(*, but=0):
        with suppress(OSError), (state / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        os.truncate(state / "filler", (state / "filler").stat().st_size - but)

    def post(action, key):
        return node.api.call("POST", f"/v1/chains/default/app/instances/{action}", {"key": key})

    fill(but=700_000)
    said = node.cli("instances", "export", "app", "large", "-o", tmp_path / "a.tar", status=1)
    assert "the host's disk lacks the 977" in said
    node.cli("instances", "export", "app", "small", "-o", tmp_path / "a.tar")

    def assert_full():
        """An audit record may still fit in the file that the database has."""
        fill()
        for _ in range(5000):
            if refusal(post, "end", "").startswith("507"):
                return
        pytest.fail("the disk is not full")

    assert_full()
    assert post("delete", "large")["deleted"]
    assert "instances/delete: key 'large', deleted" in node.cli("logs", "--audit")

    # The other half of the reserve is kept for `remove`.
    while (state / "reserve").stat().st_size > 1 << 20:
        os.truncate(state / "reserve", 1 << 20)
        assert_full()
    assert refusal(post, "delete", "small").startswith("507")
    assert "1 key (48.9 KiB) is deleted" in node.cli("remove", "app", "--delete-data")


def test_a_download_that_is_not_read_is_cut_off(tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "MIN_BODY_RATE", 10 << 20)
    (path := tmp_path / "file").touch()
    os.truncate(path, 1 << 30)

    async def download():
        ended = asyncio.Future()

        async def handle(request):
            call = SimpleNamespace(request=request, outcome=[])
            response = await transfers.send_file(call, path, "application/x-tar")
            ended.set_result(call.outcome)
            return response

        async with RawTestServer(handle) as server:
            with socket.create_connection((server.host, server.port)) as sock:
                sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
                return await asyncio.wait_for(ended, TIMEOUT)

    assert asyncio.run(download()) == ["cut short"]


@pytest.mark.parametrize("options", [[], ["--watch"]])
def test_the_commands_and_the_fixture_work_under_run(serve, tmp_path, options):
    host = serve(front(), app(), front("absent", 7001, name="lost"), options=options)
    warnings = re.findall("warning: .*", (host.home / "stderr").read_text())
    assert [it.partition(", which")[0] for it in warnings] == [
        "warning: default/lost calls chain://absent"
    ]

    def instances(*words, **more):
        return cli("instances", *words, home=host.home, **more)

    browser, room = Visitor(host), Visitor(host, "room")
    assert host.instances("app") == []
    browser.put(b"mine")
    room.put(b"ours")
    assert host.end_instance("app", "room")
    host.restart(crash=not options)
    assert (browser.get(), room.get()) == (b"mine", b"ours")
    assert len(host.instances("app")) == 2

    instances("export", "app", "room", "-o", tmp_path / "a.tar")
    instances("import", "app", "copy", tmp_path / "a.tar")
    assert "Add --yes" in instances("import", "app", "copy", tmp_path / "a.tar", status=1)
    assert Visitor(host, "copy").get() == b"ours"
    instances("backup", "app", "-o", tmp_path / "backup")
    for row in host.instances("app"):
        instances("delete", "app", row["key"], "--yes")
    assert "room" not in instances("app")
    assert "restored 3 keys" in instances("restore", "app", tmp_path / "backup")
    assert browser.get() == b"mine"
    assert "has no keys" in instances("front", status=1)


def test_a_download_that_is_cut_short_leaves_no_file(tmp_path):
    class CutShort(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            row = {"tenant": "default", "name": "app", "state": "deployed"}
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps([row]).encode())

        def do_POST(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\npart")

    (tmp_path / "run").mkdir()
    with socketserver.UnixStreamServer(str(tmp_path / "run/control.sock"), CutShort) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            said = cli("instances", "backup", "app", "-o", tmp_path / "b", home=tmp_path, status=1)
        finally:
            server.shutdown()
    assert "cut short" in said
    assert [it.name for it in tmp_path.iterdir()] == ["run"]


def test_the_other_commands_know_internal_chains():
    assert re.search(r"^storage +1 MiB for each key$", cli("inspect", app()), re.M)
    assert "app (chain://app)" in cli("inspect", front())
    assert "no client reaches it" in cli("bench", app(), status=1)
    assert "--callee" in cli("bench", front(), status=1)


def test_a_front_is_measured_with_its_callee(bench):
    subject = bench(front(), callees=[app()], path="/me", payload=b"1", isolation="process")
    assert subject.latency(rate=20, seconds=0.2, clients=2).histogram
