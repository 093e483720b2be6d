"""A program's /data: an ordinary folder, private to its key, and on disk before any reply."""

import io
import itertools
import json
import os
import shutil
import socket
import tarfile
import tempfile
from urllib.parse import quote

import pytest
from container_images import Layout, busybox_layer, entry, tar
from keyed_programs import Python, counter, dial, evaluator, front, keyed, sealed
from program_bundles import Built, refusal
from program_hosts import isolation  # noqa: F401
from support import ROOT, TIMEOUT, eventually, exchange, need, read, tool
from test_program_like_linux import SEEDS, assert_same

from edgectl._internal import stored_files
from edgectl.testing import Host

SMALL = 256 << 10
KEYS = (f"key{number}" for number in itertools.count())
FULL = "OperationalError: database or disk is full"
SPIN = "\nwhile not Path('/tmp/stop').exists(): pass"
NODE_COUNTER = """
const fs = require("node:fs/promises");
require("node:net").createServer(async (client) => {
  const count = Number(await fs.readFile("/data/count").catch(() => 0)) + 1;
  await fs.writeFile("/data/new", String(count));
  await fs.rename("/data/new", "/data/count");
  client.end(String(count));
}).listen(8000);
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


@pytest.fixture(scope="module")
def backend():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT)
        yield listener


@pytest.fixture(scope="module")
def bundles(folder, backend):
    sources = [ROOT / f"tests/like_linux/{it}.c" for it in ("main", "random_calls", "stored_files")]
    tool("cc", "-static", *sources, "-o", folder / "cases")
    cases = {"program": ["/cases"], "files": {"/cases": "../cases"}, "workdir": "/data"}
    large = {"storage": "128MiB", "memory": "96MiB", "cpu_limit": "60s"}
    large["backends"] = {"other": f"tcp://127.0.0.1:{backend.getsockname()[1]}"}
    chains = [
        front(folder / "front", "app", "small", "calls", "server"),
        keyed(folder / "app", large, **evaluator()),
        keyed(folder / "small", {"storage": SMALL}, **evaluator()),
        keyed(folder / "calls", {"storage": "8MiB"}, **cases),
    ]
    return {path.name: sealed(path) for path in chains}


@pytest.fixture(scope="module")
def host(bundles, isolation):  # noqa: F811
    with Host(*bundles.values(), isolation=isolation, workers=2) as host:
        yield host


@pytest.fixture
def app(host):
    return Python(host, "app", next(KEYS))


@pytest.fixture
def small(host):
    return Python(host, "small", next(KEYS))


def test_random_calls_do_what_they_do_on_linux_from_one_instance_to_the_next(host, folder):
    rounds = ["random_file_calls", *["random_block_calls"] * 6, "list_files"] * 2
    for seed in SEEDS:
        key = next(KEYS)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as on_linux:
            for number, case in enumerate(rounds, 100 * seed):
                expected = tool("env", "-C", on_linux, folder / "cases", case, number)
                with dial(host, "calls", key) as sock:
                    got = exchange(sock, f"{case} {number}".encode()).decode()
                assert_same(got.splitlines(), expected.splitlines())
                assert got.endswith("the end\n")
    assert counter(host, "calls", "started") == len(SEEDS) * len(rounds)


def test_a_key_sees_only_its_own_files(host, app):
    app("Path('/data/secret').write_text('mine'); Path('/tmp/scratch').touch()")
    assert Python(host, "app", app.key + "/")("os.listdir('/data')") == []
    assert Python(host, "small", app.key)("os.listdir('/data')") == []
    assert app.anew()("os.listdir('/data'), os.listdir('/tmp')") == [["secret"], []]


def test_data_is_a_file_system_of_its_own(app):
    app("Path('/data/a').touch(0o755); Path('/tmp/b').touch()")
    for call in ("rename", "link"):
        assert app(f"os.{call}('/data/a', '/tmp/a')") == "EXDEV"
        assert app(f"os.{call}('/tmp/b', '/data/b')") == "EXDEV"
    assert [app("os.rename('/data', '/other')"), app("os.rmdir('/data')")] == ["EBUSY", "EBUSY"]
    assert app("os.path.ismount('/data')") is True
    assert app("os.execv('/data/a', ['a'])") == "EACCES"


@pytest.mark.parametrize("mode", ["delete", "truncate", "wal"])
def test_sqlite(app, mode):
    opening = "db = sqlite3.connect('/data/a.db', isolation_level=None)\n"
    opening += f"db.execute('PRAGMA journal_mode = {mode}').fetchone()"
    for number in range(3):
        assert app(opening) == [mode]
        app("db.execute('CREATE TABLE IF NOT EXISTS t (value)')")
        for _ in range(20):
            app("db.execute('INSERT INTO t VALUES (randomblob(20000))')")
        assert app("db.execute('SELECT count(*) FROM t').fetchone()") == [20 * number + 20]
        # The instance ends in the middle of a transaction that has spilled into the file.
        app("db.executescript('PRAGMA cache_size = 5; BEGIN; UPDATE t SET value = zeroblob(9000)')")
        app = app.anew()
    app(opening)
    assert app("db.execute('SELECT sum(length(value)) FROM t').fetchone()") == [60 * 20000]
    assert app("db.executescript('VACUUM').execute('PRAGMA integrity_check').fetchone()") == ["ok"]


def test_a_transaction_costs_one_commit_and_a_query_none(host, small):
    run = """
        db = sqlite3.connect('/data/a.db', isolation_level=None)
        db.execute({!r}).fetchall()
        db.close()
    """
    for mode in ("delete", "wal"):
        small(run.format(f"PRAGMA journal_mode = {mode}"))
        small(run.format(f"CREATE TABLE in_{mode} (value)"))
        before = counter(host, "small", "storage_commits")
        for statement in (f"INSERT INTO in_{mode} VALUES (1)", f"SELECT * FROM in_{mode}") * 5:
            assert small(run.format(statement)) is None
        assert counter(host, "small", "storage_commits") - before == 5


WRITES = {
    "write": "os.write(fd, b'x' * 50000)",
    "mapping": "mapped[:] = b'x' * 50000",
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("sign", ["reply", "close", "backend"])
def test_nothing_leaves_before_the_writes_that_it_follows(host, app, backend, way, sign):
    """The program stays busy and never calls fsync, so only its output has the layer commit."""
    app("fd = os.open('/data/a', os.O_RDWR | os.O_CREAT); os.ftruncate(fd, 50000)")
    if way == "mapping":
        app("mapped = mmap.mmap(fd, 0)")
    signs = {
        "reply": "client.send(b'x')",
        "close": "client.shutdown(socket.SHUT_WR)",
        "backend": "other = socket.socket(); other.setblocking(0); other.connect_ex(('other', 1))",
    }
    app.send(f"{WRITES[way]}; {signs[sign]}{SPIN}")
    if sign == "backend":
        backend.accept()[0].close()
    else:
        assert app.sock.recv(1) == (b"x" if sign == "reply" else b"")
    assert app.row()["size"] > 50000
    Python(host, "app", app.key)("Path('/tmp/stop').touch()")


@pytest.mark.parametrize("then", ["time.sleep(999)", "os._exit(0)", "os.abort()", SPIN])
def test_a_write_is_saved_even_if_nothing_is_sent(host, app, then):
    app.send(f"Path('/data/a').write_bytes(bytes(200000))\n{then}")
    eventually(lambda: app.row()["size"] > 200000)
    if then == SPIN:
        Python(host, "app", app.key)("Path('/tmp/stop').touch()")
    elif "abort" in then:
        host.wait_for_log("the program was killed by SIGABRT")


def test_a_file_is_read_on_demand_and_may_be_larger_than_the_memory(host, app):
    app("""
        with open('/data/large', 'wb') as file:
            for number in range(110):
                file.write(bytes([number]) * (1 << 20))
    """)
    reading = """
        file = open('/data/large', 'rb', buffering=0)
        [set(file.read(5 << 20)[::4096]) == set(range(at, at + 5)) for at in range(0, 110, 5)]
    """
    app = app.anew()
    before = counter(host, "app", "storage_reads")
    assert app("os.pread(os.open('/data/large', 0), 1, 77 << 20)[0]") == 77
    assert counter(host, "app", "storage_reads") - before == 2  # the folders, and then the block
    assert app(reading) == [True] * 22
    app("os.truncate('/data/large', 0)")
    assert app.row()["size"] < 300


def test_threads_read_their_writes_while_blocks_are_committed_and_freed(app):
    """Each thread keeps the first byte of each of its file's pages, which is all that it writes."""
    app("""
        import random
        def work(seed):
            rng, fd = random.Random(seed), os.open(f'/data/{seed}', os.O_RDWR | os.O_CREAT)
            os.posix_fallocate(fd, 0, 1500 * 4096)
            model = models[seed]
            for _ in range(400):
                page = rng.randrange(1480)
                if rng.random() < 0.5:
                    model[page] = rng.randrange(256)
                    os.pwrite(fd, model[page : page + 1], page * 4096)
                    time.sleep(0)
                elif os.pread(fd, 20 * 4096, page * 4096)[::4096] != model[page : page + 20]:
                    return
            finished.append(seed)
        models, finished = [bytearray(1500) for _ in range(4)], []
        threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
        [it.start() for it in threads], [it.join() for it in threads]
    """)
    assert app("sorted(finished)") == [0, 1, 2, 3]
    models = app("[it.hex() for it in models]")
    assert (
        app.anew()("[Path(f'/data/{it}').read_bytes()[::4096].hex() for it in range(4)]") == models
    )


def test_holes_take_no_room_however_many_there_are(app):
    app("""
        fd = os.open('/data/sparse', os.O_RDWR | os.O_CREAT)
        os.pwrite(fd, b'end', 1 << 39)
        for number in range(4000):
            os.pwrite(fd, b'%4d' % number, (number * 7 % 4000) * 8192)
    """)
    assert app.row()["size"] < 16 << 20
    reading = """
        fd = os.open('/data/sparse', os.O_RDONLY)
        at = lambda number: os.pread(fd, 8192, (number * 7 % 4000) * 8192).rstrip(b'\\0')
        all(at(it) == b'%4d' % it for it in range(4000)), os.pread(fd, 9, (1 << 39) - 1).hex()
    """
    assert app.anew()(reading) == [True, b"\0end".hex()]


def test_many_files(app):
    app("for number in range(3000): Path(f'/data/{number}').write_text(str(number))")
    reading = "[it.read_text() == it.name for it in Path('/data').iterdir()].count(True)"
    assert app.anew()(reading) == 3000


def test_a_removed_file_lasts_while_it_is_open_and_no_longer(app):
    app("Path('/data/a').write_bytes(b'x' * 200000)")
    app = app.anew()
    app("file = open('/data/a', 'rb'); os.remove('/data/a')")
    assert app("file.read() == b'x' * 200000") is True
    app = app.anew()
    assert app("os.listdir('/data')") == []
    assert app.row()["size"] < 200


def test_a_full_store_fails_the_write_and_is_full_to_the_byte(host, small):
    small("os.mkdir('/data/a'); os.symlink('a', '/data/b')")
    small("fd = os.open('/data/a/c', os.O_RDWR | os.O_CREAT); os.pwrite(fd, b'x', 99999)")
    small("os.link('/data/a/c', '/data/d'); os.ftruncate(fd, 99000); os.lseek(fd, 0, 2)")
    assert small(f"os.write(fd, bytes({SMALL}))") == "ENOSPC"
    assert small(f"os.posix_fallocate(fd, 0, {2 * SMALL})") == "ENOSPC"
    assert small("os.fstat(fd).st_size") == 99000
    for size in (5000, 1):
        assert small(f"while True: os.write(fd, b'y' * {size})") == "ENOSPC"
    assert small.row()["size"] == SMALL
    for call in (
        "mkdir('/data/e')",
        "open('/data/e', os.O_CREAT)",
        "rename('/data/d', '/data/dd')",
    ):
        assert small(f"os.{call}") == "ENOSPC"
    assert small("os.statvfs('/data')[2:5]") == [SMALL // 4096, 0, 0]

    assert small("os.pwrite(fd, b'z' * 9000, 100000)") == 9000  # in place
    size = small("os.fstat(fd).st_size")
    small = small.anew()
    assert small("Path('/data/d').read_bytes().count(b'y')") == size - 99000 - 9000
    assert small("os.truncate('/data/d', 0); Path('/data/e').write_bytes(bytes(200000))") == 200000


@pytest.mark.parametrize("mode", ["delete", "truncate"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_full_database_says_so_and_can_delete_rows(small, mode, restarts):
    opening = "db = sqlite3.connect('/data/a.db', isolation_level=None)\n"
    opening += f"db.executescript('PRAGMA secure_delete = ON; PRAGMA journal_mode = {mode}')"
    small(opening)
    small("db.execute('CREATE TABLE t (value)')")
    insert = "db.execute('INSERT INTO t VALUES (randomblob(3000))').rowcount"
    answers = [small(insert) for _ in range(80)]
    count = answers.index(FULL)
    assert (count > 50, answers) == (True, [1] * count + [FULL] * (80 - count))
    if restarts:
        small = small.anew()
        small(opening)
    assert small("db.execute('DELETE FROM t WHERE rowid > 10').rowcount") == count - 10
    assert small(insert) == 1
    checking = "sqlite3.connect('/data/a.db').execute('SELECT count(*) FROM t').fetchone()"
    assert small.anew()(checking) == [11]


def test_a_full_quota_loses_nothing(serve, bundles, tmp_path):
    (tmp_path / "quotas.yaml").write_text(json.dumps({"every_tenant": {"storage": "1MiB"}}))
    options = ["--quotas", str(tmp_path / "quotas.yaml")]
    host = serve(bundles["front"], bundles["app"], options=options, workers=1)
    first, second = Python(host, "app", "first"), Python(host, "app", "second")
    assert first("Path('/data/kept').write_text('kept')") == 4
    assert first("Path('/data/a').write_bytes(bytes(2 << 20))") == "ENOSPC"

    # The first never waits, so it does not hear that the second has taken the room.
    first.send("""
        os.statvfs('/data'); client.send(b'busy\\n')
        while not select.select([client], [], [], 0)[0]:
            pass
        Path('/data/lost').write_bytes(bytes(600000))
    """)
    assert first.line() == b"busy\n"
    assert second("Path('/data/a').write_bytes(bytes(600000))") == 600000
    first.sock.sendall(b"\n")
    assert first.line() == b""
    host.wait_for_log("the tenant's quota `storage` or the host's disk is full")
    first = Python(host, "app", "first")
    assert first("sorted(os.listdir('/data'))") == ["a", "kept"]
    assert first("Path('/data/lost').write_bytes(bytes(600000))") == "ENOSPC"


def test_a_full_disk_is_the_usual_error(bundles, tmp_path):
    need(os.geteuid() == 0, "mounting needs root")
    # The host's home is a temporary folder, which this puts on a small disk.
    tool("mount", "-t", "tmpfs", "-o", "size=16m", "edgectl", tmp_path)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(tmp_path))
            host = Host(bundles["front"], bundles["app"], workers=1)
        with host:
            app = Python(host, "app", "a")
            app("db = sqlite3.connect('/data/a.db', isolation_level=None)")
            app("db.execute('CREATE TABLE t (value)')")
            insert = "db.execute('INSERT INTO t VALUES (randomblob(200000))').rowcount"
            answers = [app(insert) for _ in range(90)]
            assert (answers.count(1) > 20, set(answers)) == (True, {1, FULL})
            counting = "sqlite3.connect('/data/a.db').execute('SELECT count(*) FROM t').fetchone()"
            assert app.anew()(counting) == [answers.count(1)]
    finally:
        tool("umount", "--lazy", tmp_path)


def test_files_are_exported_and_imported(host, app, edgectl, tmp_path):
    app("""
        os.makedirs('/data/a/b'); Path('/data/a/c').write_bytes(bytes(range(256)) * 99)
        os.link('/data/a/c', '/data/d'); os.symlink('a/c', '/data/e'); os.chmod('/data/d', 0o640)
        os.pwrite(os.open('/data/f', os.O_WRONLY | os.O_CREAT), b'x', 1 << 20)
        os.utime('/data/d', (5, 5))
    """)
    edgectl("instances", "export", "app", app.key, "-o", "a.tar", home=host.home)
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert archive.extractfile("a/c").read() == bytes(range(256)) * 99
    edgectl("instances", "import", "app", other := next(KEYS), "a.tar", home=host.home)
    listing = """sorted(
        (str(it), it.lstat().st_mode, it.lstat().st_nlink, int(it.lstat().st_mtime))
        + (it.is_file() and hash(it.read_bytes()),) for it in Path('/data').rglob('*')
    )"""
    copy = Python(host, "app", other)
    assert (len(copy(listing)), copy(listing)) == (6, app(listing))
    assert copy.row()["size"] == app.row()["size"]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (b"\0m", b"\0\0\0\2", "the store's files have format 2, and this bundle reads 1"),
        (b"\0mi\0\0\0\1", b"short", "the store's folders are damaged"),
        (b"\0s\0\0\0\1\0\0\0\0", b"short", "the store lacks a block of a file"),
    ],
    ids=["newer", "inode", "block"],
)
def test_a_newer_or_damaged_store_is_named_and_left_alone(
    host, edgectl, tmp_path, name, value, cause
):
    entries = dict(stored_files.from_tar(io.BytesIO(tar(entry("a", b"contents"))))) | {name: value}
    headers = {"comment": "edgectl export 1 entries"}
    with tarfile.open(tmp_path / "a.tar", "w", pax_headers=headers) as archive:
        for each, data in entries.items():
            (member := tarfile.TarInfo(quote(each))).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    edgectl("instances", "import", "small", key := next(KEYS), "a.tar", home=host.home)
    small = Python(host, "small", key)
    size = small.row()["size"]
    small.send("Path('/data/b').write_bytes(Path('/data/a').read_bytes())")
    assert small.line() == b""
    host.wait_for_log(cause)
    assert small.row()["size"] == size


def test_redis_keeps_its_log_there(serve, bundles, tmp_path):
    need(shutil.which("redis-server"), "redis-server is not installed")
    options = ["--protected-mode", "no", "--save", "", "--appendonly", "yes", "--dir", "/data"]
    options += ["--aof-use-rdb-preamble", "no"]
    server = keyed(tmp_path / "server", {"storage": "1MiB"}, program=["redis-server", *options])
    host = serve(bundles["front"], sealed(server), workers=1)

    def visit(key):
        with dial(host, "server", key) as sock:
            sock.sendall(b"INCR visits\r\n")
            return read(sock, 4)

    assert [visit(key) for key in "aab"] == [b":1\r\n", b":2\r\n", b":1\r\n"]
    host.end_instance("server", "a")
    host.wait_for_log("Redis is now ready to exit")
    assert visit("a") == b":3\r\n"
    host.restart(crash=True)
    assert [visit(key) for key in "ab"] == [b":4\r\n", b":2\r\n"]


def test_node_replaces_a_file_from_its_threads(serve, bundles, tmp_path):
    need(shutil.which("node"), "node is not installed")
    program = [tool("node", "-p", "process.execPath").strip(), "-e", NODE_COUNTER]
    server = keyed(tmp_path / "server", {"storage": "1KiB"}, program=program)
    host = serve(bundles["front"], sealed(server), workers=1)
    assert [read(dial(host, "server", key)) for key in "aab"] == [b"1", b"2", b"1"]
    host.end_instance("server", "a")
    eventually(lambda: counter(host, "server", "exited") + counter(host, "server", "expired"))
    assert (read(dial(host, "server", "a")), counter(host, "server", "crashed")) == (b"3", 0)


def test_the_build_refuses_what_data_would_hide(tmp_path, capsys):
    storage, busybox = {"storage": "1MiB"}, {"program": ["/bin/busybox"]}
    (tmp_path / "seed").write_text("seed")
    hidden = keyed(tmp_path / "a", storage, **busybox, files={"/data/seed": "../seed"})
    assert "`/data/seed` would be hidden" in refusal(hidden)
    inside = keyed(tmp_path / "b", storage, **busybox, workdir="/data/app")
    assert "cannot start in `/data/app`" in refusal(inside)
    booted = keyed(tmp_path / "c", storage | {"isolation": "unikraft"}, **busybox, port=80)
    assert "under `unikraft` cannot have `storage`" in refusal(booted)

    layout = Layout(tmp_path / "image")
    layout.tag("latest", layout.image([busybox_layer(), tar(entry("data/seed", b"seed"))]))
    Built(keyed(tmp_path / "d", storage, **busybox, image="../image"))
    assert "will not see the /data of its own files" in capsys.readouterr().err


def test_the_build_says_that_nothing_lasts_without_storage(tmp_path, capsys):
    for name, top, is_noted in (
        ("forgetful", {}, True),
        ("stored", {"storage": "1MiB"}, False),
        ("unkeyed", {"instance": "shared"}, False),
    ):
        Built(keyed(tmp_path / name, top, program=["/bin/busybox"]))
        assert ("has no `storage`" in capsys.readouterr().err) == is_noted
