import random
import signal
import struct
import time

import pytest
from pymemcache.client.base import Client
from pymemcache.exceptions import MemcacheServerError
from support import assert_silent, eventually, exchange, read, row, tool


@pytest.fixture
def host(serve, chain):
    keys = {"listen": ["tcp/7000", "udp/7000"], "instance": "shared", "memory": "8M"}
    return serve(chain("udp", "tcp", "memcached", **keys), isolation="process")


def client(sock):
    made = Client("unused", default_noreply=False)
    made.sock = sock
    return made


def frame(request=1, number=0, count=1):
    return struct.pack("!4H", request, number, count, 0)


def test_the_example_passes_memccapable_and_shares_its_items_with_udp(edge, example, mode, request):
    host = edge(example("memcached.yaml"))
    assert "All tests passed" in tool(
        *host.prefix, "memccapable", "-a", "-t", "60", "-h", host.target, "-p", "11211"
    )
    assert client(host.dial(11211)).set("a", "b")
    udp = request.getfixturevalue("link").client(port=11211) if mode == "packets" else host.client()
    assert udp.request(frame(7) + b"get a\r\n") == frame(7) + b"VALUE a 0 1\r\nb\r\nEND\r\n"


def test_it_agrees_with_a_dictionary(host):
    cache, model, rng = client(host.connect()), {}, random.Random(1)
    for _ in range(3000):
        key, value = f"k{rng.randrange(200)}", rng.randbytes(rng.choice([0, 5, 500, 5000]))
        old, command = (
            model.get(key),
            rng.choice(["set", "add", "replace", "append", "prepend", "delete", "cas"]),
        )
        if command == "delete":
            assert cache.delete(key) == (model.pop(key, None) is not None)
        elif command == "cas":
            found, token = cache.gets(key)
            assert (found, cache.cas(key, value, token or 1), cache.cas(key, b"", token or 1)) == (
                (old, True, False) if token else (old, None, None)
            )
            model |= {key: value} if token else {}
        elif getattr(cache, command)(key, value):
            assert command == "set" or (old is None) == (command == "add")
            model[key] = {"append": (old or b"") + value, "prepend": value + (old or b"")}.get(
                command, value
            )
        else:
            assert (old is None) != (command == "add")
    assert cache.get_many([f"k{n}" for n in range(20_000)]) == model
    assert cache.stats()[b"curr_items"] == len(model)


def test_counters_expiry_and_flush(host):
    cache = client(host.connect())
    cache.set("n", 2**64 - 1)
    assert [
        cache.incr("n", 11),
        cache.decr("n", 3),
        cache.decr("n", 9),
        cache.incr("absent", 1),
    ] == [10, 7, 0, None]
    for key, expire in (
        ("past", -1),
        ("soon", 2),
        ("dated", int(time.time()) + 2),
        ("touched", 2),
        ("got", 2),
    ):
        cache.set(key, "a", expire)
    assert cache.touch("touched", 100)
    assert exchange(host.connect(), b"gat 100 got past\r\n") == b"VALUE got 0 1\r\na\r\nEND\r\n"
    cache.flush_all(4)
    time.sleep(2.1)
    assert list(cache.get_many(["soon", "dated", "touched", "got"])) == ["touched", "got"]
    time.sleep(2)
    assert cache.get("n") is None
    assert cache.version().startswith(b"1.6")


def test_the_least_recently_used_are_evicted_inside_memory(host):
    cache, rng = client(host.connect()), random.Random(1)
    cache.set("hot", "a")
    for n in range(3000):
        assert cache.set(f"k{n}", bytes(rng.choice([100, 3000, 50_000])))
        assert cache.get("hot") == b"a"
    assert cache.get("k0") is None
    assert cache.get("k2990") is not None
    stats = cache.stats()
    assert stats[b"evictions"] > 2000
    assert stats[b"limit_maxbytes"] / 2 < stats[b"bytes"] <= stats[b"limit_maxbytes"] < 8 << 20
    assert host.logs() == []


def test_large_values_and_a_slow_reader(host):
    cache, value = client(host.connect()), random.Random(1).randbytes(1 << 20)
    assert cache.set("a", value)
    slow = host.connect()
    slow.sendall(b"get" + b" a" * 20 + b"\r\nget a\r\nquit\r\n")
    time.sleep(0.2)
    assert cache.get("a") == value
    assert read(slow).count(value) == 21
    with pytest.raises(MemcacheServerError, match="too large"):
        cache.set("a", value + b"a")


def test_mistakes_get_the_protocol_s_errors(host):
    for request, answer in (
        (b"nonsense\r\n\r\nget\r\n", b"ERROR\r\n" * 3),
        (b"get " + b"a" * 251 + b"\r\n", b"CLIENT_ERROR bad command line format\r\n"),
        (b"set a 0 0 -1\r\n", b"CLIENT_ERROR bad command line format\r\n"),
        (b"set a 0 0 1\r\nabc", b"CLIENT_ERROR bad data chunk\r\n"),
        (
            b"set a 0 0 1 noreply\r\na\r\nincr a 1\n",
            b"CLIENT_ERROR cannot increment or decrement non-numeric value\r\n",
        ),
        (b"a" * 300_000, b"CLIENT_ERROR line too long\r\n"),
    ):
        assert exchange(host.connect(), request) == answer
    assert row(host)["crashed"] == 0


def test_datagrams(host):
    udp, cache = host.client(), client(host.connect())
    for bad in (
        b"",
        frame()[:7],
        frame(count=2) + b"version\r\n",
        frame(number=1) + b"version\r\n",
    ):
        udp.send(bad)
    assert_silent(udp)
    for size in (1368, 1369, 1370, 1371, 50_000):
        cache.set("a", value := random.Random(size).randbytes(size))
        expected = b"VALUE a 0 %d\r\n%s\r\nEND\r\n" % (size, value)
        count = -(-len(expected) // 1392)
        udp.send(frame(9) + b"get a\r\n")
        for n in range(count):
            assert udp.receive() == frame(9, n, count) + expected[n * 1392 :][:1392]
    assert udp.request(frame() + b"get a a a a\r\n")[8:].startswith(b"SERVER_ERROR")
    assert udp.request(frame() + b"set b 0 0 1\r\nc\r\n")[8:] == b"STORED\r\n"


def test_the_largest_answers_are_whole_however_many_come_in_a_batch(host):
    udp, cache = host.client(), client(host.connect())
    cache.set("a", bytes(110_000))
    cache.set("b", bytes(170_000))
    host.process.send_signal(signal.SIGSTOP)
    for key in (b"a", b"b", b"a"):
        udp.send(frame() + b"get %s\r\n" % key)
    host.process.send_signal(signal.SIGCONT)
    eventually(lambda: row(host)["bytes_out"] > 220_000)
    assert udp.receive()[:8] == frame(1, 0, 80)
    eventually(lambda: row(host)["messages_out"] == 2 + 80 + 1 + 80, timeout=2)


def test_an_idle_connection_does_not_keep_new_flows_out(serve, chain):
    keys = {"listen": ["tcp/7000", "udp/7000"], "instance": "per-client"}
    host = serve(chain("udp", "tcp", "memcached", **keys), isolation="process")
    sock = host.connect()
    assert client(sock).set("a", "b")
    for _ in range(300):
        udp = host.client(7000, address=sock.getsockname()[0])
        assert b"VALUE" in udp.request(frame() + b"get a\r\n")
    assert client(sock).get("a") == b"b"
