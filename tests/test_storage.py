"""Storage as stages see it, in C and in Rust, on a real host."""

import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hosts import Traffic
from keyed import Caller, ask, front, keyed
from rust_projects import cargo  # noqa: F401
from support import eventually
from web import read_message, request
from websocket_frames import TEXT, WebSocket, frame

from edgectl._internal.abi import ABI
from edgectl.testing import HostError

C, RUST = {"source": "notebook.c"}, {"source": "rust_notebook/Cargo.toml"}
in_both_languages = pytest.mark.parametrize("stage", [C, RUST], ids=["c", "rust"])
MAX_NAME, MAX_VALUE = ABI["MAX_NAME"], ABI["MAX_VALUE"]
FULL, TOO_BIG, INVALID = b"-1", b"-2", b"-4"


def value(length, seed):
    """What the stages store for `put NAME LENGTH SEED`."""
    return (bytes(range(251)) * (length // 251 + 2))[seed % 251 :][:length]


def puts(count, length, prefix="n"):
    return "".join(f"put {prefix}{n} {length} {n}\n" for n in range(count))


def count_at_once(host, key, target, clients=16, each=10):
    """The numbers that many clients are given."""

    def count(_):
        with closing(Caller(host, key)) as caller:
            return [int(caller.ask(target).body) for _ in range(each)]

    with ThreadPoolExecutor(clients) as pool:
        return sorted(number for numbers in pool.map(count, range(clients)) for number in numbers)


def end(host, key, name="app"):
    """Ends the key's instance, so that the next request sees only what is in the store."""
    host.end_instance(name, key)


@pytest.fixture
def notebook(serve, chain):
    def start(*stages, storage="4MiB", **keys):
        return serve(front(chain, "app"), keyed(chain, *stages, storage=storage, **keys), workers=2)

    return start


def test_the_store_outlives_an_instance_and_the_host(notebook, isolation):
    host = notebook(C, isolation=isolation)
    assert [ask(host, key, "/count").body for key in "aab"] == [b"1", b"2", b"1"]
    assert ask(host, "a", "/loaded").body == b"0"
    assert ask(host, "a", "/exit", puts(5, MAX_VALUE)) == (200, b"0")
    assert ask(host, "a", "/loaded").body == b"2"

    # A handler that crashes has written nothing.
    assert ask(host, "a", "/crash", "delete n0\ndelete count").status == 502
    assert ask(host, "a", "/count").body == b"3"
    host.restart(crash=True)
    assert ask(host, "a", "/loaded").body == b"3"
    for n in range(5):
        assert ask(host, "a", f"/get?n{n}") == (200, value(MAX_VALUE, n))
    assert ask(host, "b", "/get?n0").status == 404


@in_both_languages
def test_the_store_is_a_sorted_map(notebook, stage):
    host, rng, model = notebook(stage), random.Random(1), {}
    names = [first + second for first in ("a", "ab", "b/") for second in ("", *"0123456789")]

    def listed(caller, writes, prefix, limit, has_values):
        lines, after = [], ""
        while True:
            target = f"/{'list' if has_values else 'names'}?{limit},{prefix},{after}"
            status, body = caller.ask(target, "" if after else writes)
            page = body.decode().splitlines()
            assert len(page) <= (limit or 1000)
            lines += page
            if status == 200:
                return lines
            assert status == 206
            after = page[-1].split()[0]

    with closing(Caller(host, "model")) as caller:
        for _ in range(300):
            writes = ""
            for name in rng.choices(names, k=rng.choice([0, 0, 1, 2, 12])):
                if rng.random() < 0.3:
                    writes += f"delete {name}\n"
                    model.pop(name, None)
                else:
                    length = rng.choice([0, 1, 15, 16, 100, 5000, 17000, MAX_VALUE])
                    writes += f"put {name} {length} {(seed := rng.randrange(251))}\n"
                    model[name] = value(length, seed)
            action = rng.choice(["get"] * 6 + ["list", "names", "sync", "put", "exit"])
            if action == "get":
                name = rng.choice(names)
                expected = (200, model[name]) if name in model else (404, b"")
                assert caller.ask(f"/get?{name}", writes) == expected
            elif action in ("list", "names"):
                prefix, limit = rng.choice(["", "a", "ab", "b/", "c"]), rng.choice([0, 1, 4])
                shown = {name: it if action == "list" else b"" for name, it in model.items()}
                assert listed(caller, writes, prefix, limit, action == "list") == [
                    f"{name} {len(it)} {sum(it)}"
                    for name, it in sorted(shown.items())
                    if name.startswith(prefix)
                ]
            else:
                assert caller.ask(f"/{action}", writes).status == 200
                if action == "exit":
                    caller.close()

    # More entries than a page has, in one transaction.
    with closing(Caller(host, "many")) as caller:
        lines = listed(caller, puts(2500, 40), "n", 0, False)
    assert lines == sorted(f"n{n} 0 0" for n in range(2500))


@in_both_languages
def test_requests_at_once_lose_no_increment(notebook, stage):
    host = notebook(stage)
    assert count_at_once(host, "a", "/count") == list(range(1, 161))
    end(host, "a")
    assert ask(host, "a", "/loaded").body == b"160"


def test_nothing_comes_between_a_handler_and_its_reads(serve, chain):
    backends = {"app": "chain://app"}
    pipe = chain("tcp", "relay.c", name="pipe", listen="tcp/7001", backends=backends)
    app = keyed(chain, C, storage="1MiB")
    host = serve(front(chain, "app"), pipe, app, isolation="process", workers=2)
    assert count_at_once(host, "a", "/count-slowly") == list(range(1, 161))

    # Nor when one message holds many requests, or many frames.
    call = f"call app {ABI['KEY_NAME']} b\n".encode()
    (sock := host.connect(7001)).sendall(call + request("/count-slowly") * 20)
    assert [int(read_message(sock)[1]) for _ in range(20)] == list(range(1, 21))
    websocket = WebSocket(sock)
    websocket.send(*[frame(TEXT, b"")] * 600)
    assert [int(websocket.text()) for _ in range(600)] == list(range(1, 601))


def test_steady_writes_share_commits_and_starve_nothing(notebook):
    host = notebook(C)
    ask(host, "a", "/put", f"put large {MAX_VALUE} 1")

    def writer():
        caller = Caller(host, "a")
        callers.append(caller)
        return Traffic(lambda: caller.ask("/sync", "put n 1 1"), pause=0)

    callers = []
    with writer() as first, writer(), writer(), writer(), writer(), writer():
        eventually(lambda: int(first.answers[-1].body) > 1)  # the most syncs that waited at once
        for _ in range(5):
            assert ask(host, "a", "/get?large").body == value(MAX_VALUE, 1)
        eventually(lambda: int(ask(host, "a", "/tick").body) > 2)
    assert {it.status for it in first.answers} == {200}
    for caller in callers:
        caller.close()


@in_both_languages
def test_a_stage_that_asks_is_told_of_a_full_store_and_loses_nothing(notebook, stage):
    host = notebook(stage, storage="200KiB")
    assert ask(host, "a", "/sync", puts(3, 60000)).status == 200
    assert ask(host, "a", "/count").body == b"1"
    for writes in ("put more 30000 0", "delete n0\nput n1 1 0\n" + puts(9, 60000, "more")):
        assert ask(host, "a", "/sync", writes).status == 507
        assert ask(host, "a", "/names?0,,").body == b"count 0 0\nn0 0 0\nn1 0 0\nn2 0 0\n"
        assert ask(host, "a", "/get?n1").body == value(60000, 1)

    # The writes that do not fit do no harm to the requests beside them.
    with Traffic(lambda: ask(host, "a", "/sync", "put more 30000 0"), pause=0) as too_much:
        assert count_at_once(host, "a", "/count", clients=4) == list(range(2, 42))
    assert {it.status for it in too_much.answers} == {507}
    assert ask(host, "a", "/sync", "delete n0\nput more 30000 0").status == 200
    assert ask(host, "a", "/loaded").body == b"0", "it is still the first instance"


def test_no_output_leaves_before_the_write_that_it_follows(notebook, origin):
    onward = {"use": "route", "group": "next", "with": {"routes": [{"backend": "origin"}]}}
    host = notebook(C, onward, storage="1KiB", backends={"origin": origin.url})
    too_much = "put small 1 0\nput large 2000 0"
    for target in ("/put", "/sync-and-reply", "/get?small", "/exit", "/fetch", "/pass"):
        assert ask(host, target, target, too_much).status == 502, target
        assert ask(host, target, "/names?0,,") == (200, b"")
    assert not origin.has_caller()
    host.wait_for_log("store, the quota or the disk is full. What was sent after the write is")
    assert ask(host, "a", "/silent", too_much).status == 502
    host.wait_for_log("is full. The stage has not asked for the result")

    # After a write that fits, the same output does leave.
    for target in ("/fetch", "/pass"):
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(ask, host, target, target, "put small 1 0")
            read_message(backend := origin.accept())
            backend.sendall(b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n")
            assert answer.result().status == 201


def test_bad_arguments_and_a_full_heap_are_errors(notebook):
    host = notebook(C, memory="256KiB")
    name = "n" * MAX_NAME
    assert ask(host, "a", f"/get?{name}", f"put {name} {MAX_VALUE} 3").body == value(MAX_VALUE, 3)
    assert ask(host, "a", "/put", f"put n {MAX_VALUE + 1} 0") == (400, TOO_BIG)
    assert ask(host, "a", "/put", f"put {name}n 1 0") == (400, TOO_BIG)
    assert ask(host, "a", f"/get?{name}n") == (400, TOO_BIG)
    assert ask(host, "a", "/get") == ask(host, "a", "/put", "delete ") == (400, INVALID)
    host.wait_for_log("storage: a name may not be empty")

    assert ask(host, "b", "/sync", puts(8, MAX_VALUE) + "put last 1 0").status == 507
    assert ask(host, "b", "/put", puts(8, MAX_VALUE)).status == 502
    host.wait_for_log("a write to storage failed: the heap is full")
    assert ask(host, "b", "/names?0,,") == (200, b"")


def test_storage_where_there_is_none_is_a_named_mistake(serve, chain, edgectl):
    later = {"source": "keyed.c", "group": "later"}
    chains = keyed(chain, C, name="none"), keyed(chain, C, later, name="early", storage="1MiB")
    host = serve(front(chain, "none", "early"), *chains)
    for name in ("none", "early"):
        assert ask(host, "a", "/count", name=name).status == 502
    eventually(lambda: sum("this stage has no storage" in it["text"] for it in host.logs()) >= 2)

    with pytest.raises(HostError, match="storage was used in on_init"):
        serve(keyed(chain, {**C, "with": {"too_soon": 1}}, storage="1MiB"))
    datagrams = keyed(chain, {**C, "gives": "datagram"}, "tag.c", storage="1MiB")
    assert "has datagrams, in a group that uses `storage`" in edgectl("build", datagrams, status=1)


def test_two_stages_of_a_group_share_the_store(notebook):
    host = notebook("tally.c", C)
    assert ask(host, "a", "/count").body == b"2"
    assert len(set(count_at_once(host, "a", "/count"))) == 160
    end(host, "a")
    assert ask(host, "a", "/get?count").body == b"323"


def test_raw_host_calls_reach_no_other_key(serve, chain):
    raw = {"source": "raw_storage.c"}
    chains = [
        keyed(chain, raw, C, storage="1MiB"),
        keyed(chain, raw, {**C, "group": "later"}, name="early", storage="1MiB"),
    ]
    host = serve(front(chain, "app", "early"), *chains, workers=2)
    READ, WRITE = ABI["CALL_READ"], ABI["CALL_WRITE"]
    secret = value(40, 100)
    # Keys and names that would be the same if a store merely joined them.
    victims = {"a": "bsecret", "ab/": "secret", "abs": "ecret", "../ab": "secret"}
    for key, name in victims.items():
        assert ask(host, key, "/put", f"put {name} 40 100").status == 200

    def read_call(prefix=b"", after=b"", flags=0):
        return struct.pack("<HHI", flags, len(prefix), 0) + prefix + after

    def write_call(operation, name, data=b""):
        return b"\0" + struct.pack("<HHI", operation, len(name), len(data)) + name + data

    everything, wipe = read_call(), write_call(ABI["WRITE_DELETE_PREFIX"], b"")
    rng = random.Random(2)
    names = [b"", b"secret", b"\0", b"\0secret", b"\xff" * 8, b"../a", b"' OR 1=1 --", b"%"]
    calls = [(WRITE, wipe)]
    calls += [(READ, read_call(a, b, flags)) for a in names for b in names[:3] for flags in (0, 1)]
    calls += [(WRITE, write_call(operation, name)) for operation in range(4) for name in names]
    for kind, body in rng.choices(calls, k=200):
        damaged = bytearray(body)
        damaged[rng.randrange(len(body))] = rng.choice([0, 1, 2, 0x80, 0xFF])
        calls.append((kind, bytes(damaged[: rng.randrange(len(body)) + 4])))
    with closing(Caller(host, "ab")) as thief:
        assert thief.ask(f"/raw?{WRITE}", write_call(0, b"own", b"text")).status == 200
        assert thief.ask(f"/raw?{READ}", everything).body.endswith(b"owntext")
        for kind, body in calls:
            status, answer = thief.ask(f"/raw?{kind}", body)
            assert status < 300
            assert secret not in answer
    for key, name in victims.items():
        end(host, key)
        assert ask(host, key, "/list?0,,").body == f"{name} 40 {sum(secret)}\n".encode()

    # A group that has not been granted the store cannot reach even its own key's.
    assert ask(host, "a", "/put", "put secret 40 100", name="early").status == 200
    for kind, body in ((READ, everything), (WRITE, wipe)):
        assert ask(host, "a", f"/raw?{kind}", body, name="early") == (210, b"")


def test_a_rollout_and_a_rollback_lose_no_increment(node, chain):
    def version(word):
        return keyed(chain, {**C, "with": {"word": word}}, storage="1MiB")

    def count():
        status, body = ask(node, "a", "/count")
        return int(body) if status == 200 else None

    node.cli("deploy", version("one"))
    node.cli("deploy", front(chain, "app"))
    with Traffic(count) as first, Traffic(count) as second, Traffic(count) as third:
        for command in (["deploy", version("two"), "--drain", "1s"], ["rollback", "app"]):
            node.cli(*command)
            answered = len(first.answers)
            eventually(lambda answered=answered: len(first.answers) > answered + 5)
    numbers = [*first.answers, *second.answers, *third.answers]
    assert [it for it in numbers if not isinstance(it, int)] == []
    assert sorted(numbers) == list(range(1, len(numbers) + 1))


def test_a_write_in_the_last_on_close_of_a_replaced_version_is_committed(node, chain):
    backends = {"app": "chain://app"}
    pipe = chain("tcp", "relay.c", name="pipe", listen="tcp/7001", backends=backends)

    def call(target):
        sock = node.socket(7001, socket.SOCK_STREAM)
        sock.sendall(f"call app {ABI['KEY_NAME']} a\n".encode() + request(target))
        return sock, read_message(sock)[1]

    node.cli("deploy", keyed(chain, C, storage="4MiB"))
    node.cli("deploy", pipe)
    sock, _ = call("/save-on-close")
    node.cli("deploy", keyed(chain, C, storage="5MiB"), "--drain", "10m", "--watch", "0")
    sock.close()
    eventually(lambda: not node.row("app")["older_versions"])
    assert call("/get?closed")[1] == b"yes"


def test_an_instance_that_is_parked_while_its_commit_waits_still_answers(serve, chain, origin):
    reporter = {"source": "farewell.c", "with": {"idle": "report"}}
    keys = {"storage": "1MiB", "stop_grace": "1m", "backends": {"origin": origin.url}}
    host = serve(front(chain, "app"), keyed(chain, "diary.c", reporter, **keys), workers=1)
    assert ask(host, "a", "/", "old") == (200, b"a")

    # The key's last instance keeps the store until its two reports are answered.
    end(host, "a")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, host, "a", "/", "newer")
        eventually(lambda: host.instances("app")[0]["state"] == "parked")
        size = host.instances("app")[0]["size"]
        assert not answer.done()
        for _ in range(2):
            read_message(backend := origin.accept())
            backend.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        assert answer.result() == (200, b"a")
    assert host.instances("app")[0]["size"] == size + 2 * (len("newer") - len("old"))


def test_a_rust_stage_knows_its_key_calls_another_and_saves_when_idle(notebook):
    stage = {**RUST, "with": {"saves_when_idle": 1}}
    host = notebook(stage, backends={"app": "chain://app"})
    assert ask(host, "a b", "/key").body == b'Some(Name("a b"))'
    assert ask(host, "a b", "/key-of?other").body.endswith(b'Some(Name("other"))')
    end(host, "a b")
    assert ask(host, "a b", "/get?requests").body == b"2"

    for query, key in (("x", b"x"), ("y", b"y"), ("", b"own"), ("x", b"x")):
        assert ask(host, "own", f"/fetch-key?{query}") == (200, b'Some(Name("%s"))' % key)

    # An error from a closure is logged, and resets the connection that it was for.
    assert ask(host, "c", "/count", "put count 1 0").status == 502
    host.wait_for_log("a get's closure failed: invalid digit")
