"""Many subscribers: what an edit costs, and how hosts and pools store them."""

import asyncio
import base64
import itertools
import json
import random
import secrets
import sqlite3
import zlib
from contextlib import closing
from ipaddress import ip_address, ip_interface

import pytest
from hosts import etcd, loopback, registry
from support import eventually, tool

from edgectl._internal.agent.api.handlers import subscribers as subscribing
from edgectl._internal.agent.json_stream import JsonStream
from edgectl._internal.agent.problems import Problem, TooLarge, Unavailable
from edgectl._internal.agent.store import subscriber_writes
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.subscriber_records import PARTS, Subscribers
from edgectl._internal.config import traffic
from edgectl.testing import Client

CHAIN = "default/test"
QUICK = ("--watch", "0")


def entry(name, word="", prefix="10.0.0.1/32"):
    settings = {"version": {"word": word}}
    return {"name": name, "prefixes": [prefix], "settings": settings, "given": settings}


def as_changes(words):
    return {name: word and json.dumps(entry(name, word)) for name, word in words.items()}


class MemoryStore(Store):
    """Has etcd's limits. `interrupt` is awaited before each commit."""

    def __init__(self):
        super().__init__()
        self.problem, self.written, self.interrupt = None, 0, None
        self._revisions = itertools.count(1)
        self.announce(("pool", "pool"), {"format": 2})
        self.announce(("chains", CHAIN), {"seats": {}})

    async def commit(self, read, written):
        if self.interrupt:
            await self.interrupt()
        if any(self.revisions.get(key, 0) != revision for key, revision in read.items()):
            return False
        size = len(repr(written))
        assert len(written) <= 120
        assert size <= 1400 << 10
        self.written += size
        for pair in written.items():
            self.announce(*pair)
        return True

    def announce(self, key, value):
        self.apply(key, value, next(self._revisions))

    async def run(self):
        raise NotImplementedError

    def subscribers(self):
        return Subscribers.read(self.get, CHAIN)

    async def edit(self, words, most=None):
        before = self.subscribers()
        after = await before.edited(as_changes(words), most)
        return await subscriber_writes.write(self, before, after)

    async def words(self):
        entries = {name: it async for name, it in self.subscribers().entries()}
        return {name: it["given"]["version"]["word"] for name, it in entries.items() if it}


def test_a_daemon_gets_from_any_state_of_the_store_to_any_other():
    async def check(rng):
        store, model, history = MemoryStore(), {}, []
        for step in range(150):
            names = (f"s{rng.randrange(200)}" for _ in range(rng.choice([1, 1, 1, 5, 150])))
            words = {name: rng.choice([None, f"w{step}", f"w{step}"]) for name in names}
            assert await store.edit(words)
            model = {name: word for name, word in (model | words).items() if word}
            assert await store.words() == model
            history.append((now := store.subscribers(), model))
            assert now.parts == store.values[PARTS]
            assert len(now.head or []) < 12
            for (old, has), (new, wanted) in (rng.choices(history[-8:], k=2) for _ in range(3)):
                edit = json.loads(await new.daemon_edit(old))
                has = {} if edit["replace"] else dict(has)
                for part in edit["parts"]:
                    has |= {n: it and it["given"]["version"]["word"] for n, it in part.items()}
                assert {name: word for name, word in has.items() if word} == wanted

    for seed in range(3):
        asyncio.run(check(random.Random(seed)))


def test_an_edit_costs_the_same_among_many_as_among_few():
    async def cost(count):
        store, sent = MemoryStore(), 0
        await store.edit({f"s{n}": "first" for n in range(count)})
        store.written = 0
        for n in range(40):
            before = store.subscribers()
            await store.edit({f"s{n}": "second" if n % 2 else None})
            sent += len(await store.subscribers().daemon_edit(before))
        return store.written, sent

    for few, many in zip(asyncio.run(cost(100)), asyncio.run(cost(20_000)), strict=True):
        assert many < 1.1 * few


def test_the_limit_on_size_counts_only_what_is_in_force():
    async def check():
        store, words = MemoryStore(), {f"s{n}": "a" for n in range(100)}
        most = len(json.dumps([entry(*it) for it in words.items()]))
        await store.edit(words, most)
        await store.edit({"s1": "b"}, most)
        with pytest.raises(TooLarge):
            await store.edit({"s1": "bb"}, most)
        assert await store.words() == words | {"s1": "b"}

    asyncio.run(check())


def test_a_long_write_is_all_or_nothing_and_leaves_no_heap_of_parts():
    rng = random.Random(1)
    large = {f"s{n}": rng.randbytes(10_000).hex() for n in range(150)}

    async def check():
        store, counts = MemoryStore(), []

        def after_the_first_parts(action):
            parts = {*store.values[PARTS]}

            async def interrupt():
                if store.values[PARTS].keys() - parts:
                    store.interrupt = None
                    await action()

            store.interrupt = interrupt

        async def fail():
            raise Unavailable("gone")

        await store.edit({"a": "one"})
        for _ in range(2):
            after_the_first_parts(fail)
            with pytest.raises(Unavailable):
                await store.edit(large)
            counts.append(len(store.values[PARTS]))
        assert (await store.words(), counts[0]) == ({"a": "one"}, counts[1])
        after_the_first_parts(lambda: store.edit({"b": "two"}))
        assert not await store.edit(large)
        assert await store.words() == {"a": "one", "b": "two"}
        assert await store.edit(large)
        assert await store.words() == {"a": "one", "b": "two"} | large
        assert store.values[PARTS] == store.subscribers().parts

    asyncio.run(check())


def test_a_large_edit_lets_the_event_loop_turn():
    body = {"replace": False, "remove": [], "set": [entry(f"s{n}") for n in range(15_000)]}

    async def with_turns(work):
        task, turns = asyncio.create_task(work), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns > 4
        return task.result()

    async def check():
        edit = await with_turns(subscribing._read_edit(json.dumps(body).encode()))
        stored = await with_turns(Subscribers.none(CHAIN).edited(edit.set, None))
        await with_turns(stored.daemon_edit(Subscribers.none(CHAIN)))

    asyncio.run(check())


def test_the_stream_reads_json_as_the_library_does():
    async def walk(stream):
        if stream.peek() == "{":
            return {key: await walk(stream) async for key in stream.object_keys()}
        return [it async for it in stream.array_items()] if stream.peek() == "[" else stream.value()

    async def check(rng):
        valid = 0
        for _ in range(5000):
            text = ' {"a": [1, {"b": "]"}, []], "c" : {"d": null, "e": {}}, "f": [ ]}\n'
            for _ in range(rng.randrange(3)):
                at, piece = rng.randrange(len(text)), rng.choice(["", *'{}[],:" 1\t\f'])
                text = text[:at] + piece + text[at + rng.randrange(3) :]
            try:
                found = await walk(stream := JsonStream(text))
                stream.end()
            except ValueError:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(text)
            else:
                assert found == json.loads(text)
                valid += 1
        assert 1000 < valid < 4000

    asyncio.run(check(random.Random(1)))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"[]", "Invalid JSON: Expecting '{'"),
        (b"\xff", "Invalid JSON"),
        (b'{"set": [%s' % (b"[" * 100_000), "Nested too deeply"),
        (b'{"replace": false, "remove": [], "set": [{"name": "a"}]}', "prefixes: Field required"),
        (b'{"replace": false, "remove": [], "set": {}}', "set: Input should be a valid array"),
        (b'{"replace": false, "remove": [], "set": [], "parts": []}', "parts: Extra inputs"),
    ],
    ids=range(6),
)
def test_a_bad_edit_gets_a_named_error(body, said):
    with pytest.raises(Problem, match=said):
        asyncio.run(subscribing._read_edit(body))


def test_the_quick_reading_of_prefixes_agrees_with_the_library():
    rng, quick = random.Random(1), 0
    words = ["10.0.0.0/8", "198.18.0.7", "2001:db8::/48", "1::1.2.3.4", "::ffff:1.2.3.4", "::/0"]
    for _ in range(5000):
        at = rng.randrange(len(word := rng.choice(words)) + 1)
        word = word[:at] + rng.choice(["", *"0129f.:/"]) + word[at + rng.randrange(2) :]
        if found := traffic._usual_prefix(word):
            interface, quick = ip_interface(word), quick + 1
            assert (found, found.network_address) == (interface.network, interface.ip)
            assert found.version == 4 or not interface.ipv4_mapped
    assert quick > 500


def address(number):
    return str(ip_address("127.9.0.0") + number + 1)


def word_for(node, number):
    return Client(node.socket(source=address(number))).request(b"").decode().split()[0]


def subscriber_file(path, count, padding=lambda: "none"):
    subscribers = {
        f"s{n}": {"prefixes": address(n), "with": {"version": {"word": f"w{n}", "x": padding()}}}
        for n in range(count)
    }
    path.write_text(json.dumps(subscribers))
    return path


def test_edits_among_many_are_in_force_at_once_and_after_a_restart(node, version, tmp_path):
    def stored():
        with closing(sqlite3.connect(node.home / "state/host.sqlite")) as database:
            query = "SELECT * FROM {} WHERE kind LIKE 'subscriber%'"
            return [{*database.execute(query.format(table))} for table in ("desired", "own")]

    node.cli("deploy", version("one"), *QUICK)
    node.cli("client", "load", "test", subscriber_file(tmp_path / "many.json", 2000))
    node.stop()
    before, _ = stored()
    node.start().cli("client", "set", "test", "s1", "--with", "version.word=new")
    node.cli("client", "remove", "test", "s2")
    assert "both have" in node.cli("client", "set", "test", "s3", address(4), status=1)
    node.cli("client", "set", "test", "s3", address(2))
    swap = [entry("s5", "five", f"{address(6)}/32"), entry("s6", "six", f"{address(5)}/32")]
    edit = {"replace": False, "remove": [], "set": swap}
    node.api.call("PATCH", f"/v1/chains/{CHAIN}/clients", edit)
    words = ["w0", "new", "w3", "one", "w4", "six", "five"]
    assert [word_for(node, n) for n in range(7)] == words
    assert node.api.status()["packet_path_allocations"] == 0
    node.kill()
    desired, own = stored()
    assert desired == own
    assert len(repr(desired - before)) < 2000

    node.start()
    assert [word_for(node, n) for n in range(7)] == words
    listed = node.json("client", "list", "test")
    assert list(listed) == sorted(f"s{n}" for n in range(2000) if n != 2)
    assert listed["s1"]["with"] == {"version": {"word": "new", "x": "none"}}
    assert node.api.get(f"/v1/chains/{CHAIN}/clients", name="s2") == []
    node.cli("remove", "test")
    node.stop()
    assert stored() == [set(), set()]


def test_an_edit_is_in_force_while_a_rollout_is_watched(node, version):
    node.cli("deploy", version("one"), *QUICK)
    with node.background("deploy", version("two"), "--watch", "10m") as deploy:
        try:
            eventually(lambda: node.word() == "two")
            node.cli("client", "set", "test", "s0", address(0), "--with", "version.word=own")
            assert word_for(node, 0) == "own"
        finally:
            deploy.kill()


def test_a_mistake_in_a_large_file_has_its_line(node, version, tmp_path):
    node.cli("deploy", version("one"), *QUICK)
    lines = [f"s{n}:\n  prefixes: {address(n)}\n" for n in range(2000)]
    for line, said in [
        ("S:\n  prefixes: 10.0.0.1/8\n", ":3002: error: `10.0.0.1/8` has bits set"),
        ("s7:\n  prefixes: 10.0.0.1\n", ":3001: error: `s7` is given twice"),
    ]:
        (tmp_path / "many.yaml").write_text("".join([*lines[:1500], line, *lines[1500:]]))
        assert said in node.cli("client", "load", "test", tmp_path / "many.yaml", status=1)


class Pool:
    """Two hosts that serve the chain."""

    def __init__(self, nodes, version, folder):
        self.hosts, place = [nodes(name, workers=1) for name in ("a", "b")], loopback()
        self.etcd = self.hosts[0].enter_context(etcd(folder, place)).start()
        bundles = self.hosts[0].enter_context(registry(folder, place)).start()
        (folder / "secrets.key").write_text(secrets.token_hex(32))
        pool = {"etcd": {"endpoints": self.etcd.url}, "registry": {"url": bundles.url}}
        for node in self.hosts:
            node.settings |= {"secrets_key": "secrets.key", "pool": pool}
            node.start()
            eventually(lambda: not node.api.status()["problem"])  # noqa: B023
        self.hosts[0].cli("deploy", version("one"), *QUICK)

    def etcdctl(self, command, key, *more):
        return tool(
            "etcdctl", "--endpoints", self.etcd.url, command, f"/edgectl/default/{key}", *more
        )

    def get(self, key):
        return json.loads(self.etcdctl("get", key, "--print-value-only"))

    def expect(self, words):
        for node in self.hosts:
            eventually(lambda: {n: word_for(node, n) for n in words} == words)  # noqa: B023


@pytest.fixture
def pool(nodes, version, tmp_path):
    return Pool(nodes, version, tmp_path)


def test_a_pool_takes_more_than_fits_one_request_to_etcd(pool, tmp_path):
    first, second = pool.hosts
    rng = random.Random(1)
    path = subscriber_file(tmp_path / "many.json", 1000, lambda: rng.randbytes(2000).hex())
    first.cli("client", "load", "test", path)
    assert len(pool.etcdctl("get", PARTS, "--prefix")) > 2 << 20
    pool.expect({0: "w0", 999: "w999"})
    second.cli("client", "set", "test", "s0", "--with", "version.word=new")
    first.cli("client", "remove", "test", "s999")
    pool.expect({0: "new", 1: "w1", 999: "one"})

    pool.etcd.kill()
    second.kill()
    second.start()
    pool.expect({0: "new", 1: "w1", 999: "one"})
    pool.etcd.start()
    eventually(lambda: not first.api.status()["problem"])
    first.cli("remove", "test")
    assert pool.etcdctl("get", "subscriber", "--prefix") == ""


def test_a_pool_keeps_format_1_until_all_its_members_know_format_2(pool):
    first, second = pool.hosts
    old = {key: it for key, it in pool.get("members/a").items() if key != "format"}
    pool.etcdctl("put", "members/old", json.dumps(old | {"identity": "old"}))
    for node in pool.hosts:
        node.stop()
    pool.etcdctl("put", "pool/pool", json.dumps(pool.get("pool/pool") | {"format": 1}))
    for node in pool.hosts:
        node.start()
    for node in pool.hosts:
        eventually(lambda: not node.api.status()["problem"])  # noqa: B023

    for n, node in enumerate(pool.hosts):
        node.cli("client", "set", "test", f"s{n}", address(n), "--with", f"version.word=w{n}")
    packed = pool.get(f"subscribers/{CHAIN}")
    whole = [entry(f"s{n}", f"w{n}", f"{address(n)}/32") for n in (0, 1)]
    assert json.loads(zlib.decompress(base64.b64decode(packed))) == whole
    assert pool.get("pool/pool")["format"] == 1
    pool.expect({0: "w0", 1: "w1"})

    first.cli("hosts", "forget", "old")
    first.cli("client", "remove", "test", "s0")
    assert pool.get("pool/pool")["format"] == 2
    pool.expect({0: "one", 1: "w1"})
    assert list(second.json("client", "list", "test")) == ["s1"]
    assert "out of touch" not in second.log.read_text()
