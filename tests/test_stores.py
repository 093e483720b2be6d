"""The host's side of `storage`, for a stage that makes any call that it likes; and the routes with
which the daemon lists and changes what is stored."""

import contextlib
import os
import shutil
import sqlite3
import stat
import struct

import pytest
from hosts import Node, bundled
from support import eventually, need, read, tool

from edgectl._internal.abi import ABI
from edgectl._internal.client.api import Api
from edgectl._internal.daemon_protocol import HAS_DATA, NO_SUCH_KEY, STORE_IS_NOT_EMPTY
from edgectl._internal.errors import Mistake

OK, REFUSED, BUSY, FAILED, FULL = (
    ABI[f"ANSWER_{it}"] for it in ("OK", "REFUSED", "BUSY", "FAILED", "FULL")
)
READ, WRITE = ABI["CALL_READ"], ABI["CALL_WRITE"]
CLEAR = b"\0" + struct.pack("<HHI", ABI["WRITE_DELETE_PREFIX"], 0, 0)


def frame(kind, request, tag=0):
    return struct.pack("<BBI", kind, tag, len(request)) + request


def entry(name, value):
    return struct.pack("<HHI", 0, len(name), len(value)) + name + value


class Storer:
    """A connection through relay.c to a key's storer.c. Without a name, the key is a session's."""

    def __init__(self, host, name=None, cookie=""):
        self.sock, self.cookie = host.connect(7000), cookie
        key = f"{ABI['KEY_NAME']} {name}" if name else f"{ABI['KEY_SESSION']} {cookie}"
        self.sock.sendall(f"call app {key}\n".encode())

    def receive(self):
        head = read(self.sock, 6)
        if head == b"cookie":
            line = b"".join(iter(lambda: read(self.sock, 1), b"\n"))
            self.cookie, head = line.split()[1].decode(), read(self.sock, 6)
        status, self.tag, size = struct.unpack("<BBI", head)
        self.body = read(self.sock, size)
        return status

    def call(self, kind, request, tag=0):
        self.sock.sendall(frame(kind, request, tag))
        return self.receive()

    def put(self, value, name=b"a"):
        return self.call(WRITE, b"\0" + entry(name, value))

    def get(self, name=b"a"):
        assert self.call(READ, struct.pack("<HHI", ABI["READ_EXACT"], len(name), 0) + name) == OK
        return self.body[24 + 8 + len(name) :] if len(self.body) > 24 else None

    def has_ended(self):
        with contextlib.suppress(ConnectionError):
            return read(self.sock) == b""
        return True


@pytest.fixture
def chains(chain):
    def write(*before, isolation="process", **keys):
        backends = {"app": "chain://app"}
        front = {"name": "front", "listen": "tcp/7000", "instance": "per-flow"}
        keys = {"name": "app", "listen": None, "instance": "per-key", "storage": "64MiB", **keys}
        return (
            chain("tcp", "relay.c", backends=backends, isolation="process", **front),
            chain(*(before or ["storer.c"]), isolation=isolation, **keys),
        )

    return write


def post(host, action="", **body):
    return Api(host.home / "run").call("POST", f"/v1/chains/default/app/instances{action}", body)


def listed(host):
    return {it["key"]: it for it in post(host, after=None, limit=1000)["keys"]}


def counts(host):
    return next(it for it in host.status()["chains"] if it["name"] == "app")


def test_data_and_sessions_outlast_a_crash(serve, chains, isolation):
    host = serve(*chains(isolation=isolation), workers=2)
    names = ["a", "../../a", "'; DROP TABLE keys; --", "é" * 128]
    longest = os.urandom(ABI["MAX_VALUE"])
    session = Storer(host)
    assert session.put(longest) == OK
    for name in names:
        client = Storer(host, name)
        assert (client.get(), client.put(name.encode())) == (None, OK)
    assert session.get() == longest
    found = counts(host)
    assert [found[f"storage_{it}"] for it in ("reads", "writes", "commits")] == [5, 5, 5]
    assert host.status()["packet_path_allocations"] == 0

    host.restart(crash=True)
    assert [Storer(host, name).get().decode() for name in names] == names
    assert Storer(host, cookie=session.cookie).get() == longest
    assert Storer(host).get() is None
    folder = host.home / "state/storage/default"
    assert {it.name: stat.S_IMODE(it.stat().st_mode) for it in [folder, *folder.iterdir()]} == {
        "default": 0o700,
        **{f"app.{it}": 0o600 for it in ("db", "db-wal", "db-shm", "lock")},
    }


def test_a_transaction_cannot_commit_without_a_part_that_was_busy(serve, chains):
    host = serve(*chains(), workers=1)
    client, most = Storer(host, "a"), ABI["PENDING_CALLS"]
    parts = [bytes([tag <= most]) + entry(b"%d" % tag, b"x") for tag in range(most + 2)]
    frames = b"".join(frame(WRITE, part, tag) for tag, part in enumerate(parts[:-1]))
    client.sock.sendall(frame(0, frames))
    answers = [(client.receive(), client.tag) for _ in parts[:-1]]
    assert answers == [(BUSY, most), *((OK, tag) for tag in range(most))]
    assert client.call(WRITE, parts[-1], most + 1) == BUSY
    assert listed(host)["a"]["size"] == 0
    assert [client.call(WRITE, parts[tag], tag) for tag in (most, most + 1)] == [OK, OK]
    assert [client.get(b"%d" % tag) for tag in range(most + 2)] == [b"x"] * (most + 2)


def test_only_the_group_that_has_the_service_may_call_it(serve, chains):
    stages = [{"source": "storer.c", "group": "first"}, {"source": "relay.c", "group": "last"}]
    for written in (chains(*stages), chains(storage=None)):
        assert Storer(serve(*written, workers=1), "a").put(b"x") == REFUSED


def test_a_full_store_and_a_full_quota_fail_that_write_and_are_logged(serve, chains, tmp_path):
    (quotas := tmp_path / "quotas.yaml").write_text("every_tenant: {storage: 6KiB}")
    host = serve(*chains(storage="4KiB"), workers=1, options=["--quotas", str(quotas)])
    first, second = Storer(host, "a"), Storer(host, "b")
    assert [first.put(bytes(size)) for size in (4063, 4064)] == [OK, FULL]
    host.wait_for_log("key a: the key's store would pass the chain's `storage` of 4096 bytes")
    assert [second.put(bytes(size)) for size in (2000, 1000)] == [FULL, OK]
    host.wait_for_log("key b: the tenant would pass its quota `storage` of 6144 bytes")
    assert (first.get(), counts(host)["storage_failures"]) == (bytes(4063), 2)
    host.restart()
    assert Storer(host, "b").put(bytes(2000)) == FULL


def test_a_full_disk_loses_nothing_and_data_can_still_be_deleted(serve, chains):
    need(os.geteuid() == 0, "mounting a small disk needs root")
    host = serve(*chains(), workers=1)
    disk = host.home / "state/storage"
    tool("mount", "-t", "tmpfs", "-o", "size=20m", "edgectl", disk)
    try:
        host.restart()
        small, large, value = Storer(host, "small"), Storer(host, "large"), os.urandom(60_000)
        assert small.put(b"kept") == OK
        count = next(it for it in range(400) if large.put(value, b"%d" % it) != OK)
        assert count > 100
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        assert large.put(value, b"more") == FULL
        host.wait_for_log("key large: the disk is full")

        host.restart()
        large = Storer(host, "large")
        assert [large.get(b"%d" % it) for it in (0, count - 1, count)] == [value, value, None]
        assert large.call(WRITE, CLEAR) == OK
        assert (large.put(value), Storer(host, "small").get()) == (OK, b"kept")
    finally:
        tool("umount", "--lazy", disk)


def test_a_store_that_is_newer_damaged_or_in_use_is_refused_and_left_alone(serve, chains, edgectl):
    written = chains()
    host = serve(*written, workers=1)
    assert Storer(host, "a").put(b"x") == OK
    said = edgectl("run", "--bind", host.address, written[1], home=host.home, status=1)
    assert "app.db: another host is using it" in said
    host.process.terminate()
    assert host.process.wait() == 0

    file = host.home / "state/storage/default/app.db"
    whole = file.read_bytes()
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 2")
    cases = [(file.read_bytes(), "its format is version 2"), (b"", "it is damaged")]
    cases += [
        (whole[:4096], "it is damaged"),
        (whole[:100] + bytes(len(whole) - 100), "it is damaged"),
    ]
    for content, cause in cases:
        file.write_bytes(content)
        said = edgectl("run", "--bind", host.address, written[1], home=host.home, status=1)
        assert f"cannot use its store, {file}: {cause}" in said
        assert file.read_bytes() == content


def test_a_trial_load_makes_no_store_but_checks_one(chains, tmp_path):
    bundle = str(bundled(chains()[1], "process"))
    load = {"bundle": bundle, "secrets": {}, "number": 9, "is_trial": True}
    with Node(tmp_path, workers=1) as node:
        daemon, folder = Api(node.start().home / "run/engine"), node.home / "state/storage/default"
        assert daemon.call("POST", "/load", load) is None
        assert not folder.exists()
        folder.mkdir(parents=True)
        (folder / "app.db").write_text("no database")
        with pytest.raises(Mistake, match="it is damaged"):
            daemon.call("POST", "/load", load)


def test_a_list_pages_through_stored_and_live_keys_and_shows_no_whole_session(serve, chains):
    host = serve(*chains(expire_after="1d"), workers=2)
    for client in [Storer(host, "a"), Storer(host, "c:d"), Storer(host), Storer(host)]:
        assert client.put(b"12345") == OK
    host.restart()
    assert [Storer(host, name).get() for name in ("a", "b", None)] == [b"12345", None, None]
    rows, pages = listed(host), [post(host, after=None, limit=1)]
    while pages[-1]["next"]:
        assert len(bytes.fromhex(pages[-1]["next"])) <= 18
        pages.append(post(host, after=pages[-1]["next"], limit=1))
    assert [page["keys"][0]["key"] for page in pages] == list(rows)
    assert (len(rows), pages[0]["count"], pages[0]["size"]) == (6, 4, 4 * 38)
    assert [(key, it["size"], it["state"] == "stored") for key, it in rows.items()][:3] == [
        ("a", 38, False),
        ("b", 0, False),
        ("name:c:d", 38, True),
    ]
    assert rows["a"]["expires"] == rows["a"]["last_used"] + 86400

    for shown in list(rows)[3:]:
        assert len(shown) == len("session:") + 16
        assert post(host, "/delete", key=shown[:16]) == {"key": shown, "deleted": True}
    assert list(listed(host)) == list(rows)[:3]
    for key, cause in {
        "": "1 to 256 bytes",
        "a" * 257: "1 to 256 bytes",
        "c:d": "Put `name:` before",
        "session:1234567": "8 or more",
        "session:12345678": NO_SUCH_KEY,
    }.items():
        with pytest.raises(Mistake, match=cause):
            post(host, "/delete", key=key)
    with pytest.raises(Mistake, match="cursor is not valid"):
        post(host, after="zz", limit=1)
    with pytest.raises(Mistake, match="is deployed"):
        post(host, "/purge")


def test_an_import_is_whole_or_nothing_and_ends_the_instance(serve, chains, tmp_path):
    host, path = serve(*chains(storage="4KiB"), workers=2), tmp_path / "entries"
    source, target = Storer(host, "a"), Storer(host, "b")
    assert (source.put(b"new"), target.put(b"old", b"other")) == (OK, OK)
    assert [post(host, "/size", key=key)["size"] for key in ("a", "ab", "b")] == [36, 0, 40]
    with pytest.raises(Mistake, match=NO_SUCH_KEY):
        post(host, "/export", key="ab", path=str(path))
    post(host, "/export", key="a", path=str(path))
    whole = path.read_bytes()
    assert whole == b"edgectl-store-1\n" + entry(b"a", b"new")
    for content, replace, cause in [
        (whole, False, HAS_DATA),
        (whole + whole[16:-1], True, "cut short"),
        (whole + entry(b"", b"x"), True, "damaged"),
        (whole + entry(b"b", bytes(4096)), True, "pass the chain's `storage`"),
        (whole.replace(b"-1\n", b"-2\n"), True, "format is version 2"),
        (b"", True, "not an export"),
    ]:
        path.write_bytes(content)
        with pytest.raises(Mistake, match=cause):
            post(host, "/import", key="b", path=str(path), replace=replace)
        assert (target.get(), target.get(b"other")) == (None, b"old")
    path.write_bytes(whole)
    assert post(host, "/import", key="b", path=str(path), replace=True) == {"key": "b", "size": 36}
    assert target.has_ended()
    target = Storer(host, "b")
    assert (target.get(), target.get(b"other")) == (b"new", None)


def test_binding_logging_out_and_restoring_a_backup(serve, chains, tmp_path):
    host, path = serve(*chains(), workers=2), str(tmp_path / "backup")
    first, second = Storer(host), Storer(host)
    assert (first.put(b"first"), second.put(b"second")) == (OK, OK)
    bound = [post(host, "/bind", account="alice", session=it.cookie) for it in (first, second)]
    assert [it["adopted"] for it in bound] == [True, False]
    assert first.has_ended()
    assert not post(host, "/bind", account="eve", session=bound[0]["cookie"])["adopted"]
    cookies = [first.cookie, second.cookie, *(it["cookie"] for it in bound)]
    assert [Storer(host, cookie=it).get() for it in cookies] == [
        None,
        b"second",
        b"first",
        b"first",
    ]

    # Each logout and login is likely to fall in the same second as the one before.
    for _ in range(2):
        post(host, "/logout", key="account:alice")
        assert Storer(host, cookie=cookies[-1]).get() is None
        cookies.append(post(host, "/bind", account="alice", session=None)["cookie"])
    with pytest.raises(Mistake, match="has no cookies"):
        post(host, "/logout", key="alice")
    expected = [None, b"second", None, None, None, b"first"]
    host.restart()
    assert [Storer(host, cookie=it).get() for it in cookies] == expected

    assert post(host, "/backup", path=path) == {"keys": 2, "size": 2 * 33 + 11}
    with pytest.raises(Mistake, match=f"has 2 keys.\n.*{STORE_IS_NOT_EMPTY}"):
        post(host, "/restore", path=path)
    shutil.rmtree(host.home / "state/storage")
    host.restart()
    assert Storer(host, cookie=cookies[-1]).get() is None
    assert post(host, "/restore", path=path) == {"keys": 2}
    assert [Storer(host, cookie=it).get() for it in cookies] == expected


def test_unused_keys_expire_but_not_a_session_that_came_back(serve, chains):
    host = serve(*chains(new_session_lifetime="4s", expire_after="1s"), workers=1)
    back = Storer(host)
    assert back.put(b"x") == OK
    back.sock.close()
    # The cookie comes back in a call that never reaches the storage.
    back = Storer(host, cookie=back.cookie)
    assert back.call(ABI["CALL_SIGN_1_3"], b"") == REFUSED
    gone, idle, running = Storer(host), Storer(host, "idle"), Storer(host, "running")
    assert [it.put(b"x") for it in (gone, idle, running)] == [OK] * 3
    assert all(post(host, "/end", key=key)["ended"] for key in listed(host) if key != "running")
    eventually(lambda: post(host, "/summary")["count"] == 2)
    assert [it.get() for it in (running, Storer(host, cookie=back.cookie))] == [b"x"] * 2
