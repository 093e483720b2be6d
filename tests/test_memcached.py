import random
import re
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


# Each line is followed by a value of 9 bytes.
REFUSED_WITH_A_KNOWN_LENGTH = [
    *(
        f"{name} {words}{' 1' * (name == 'cas')}{noreply}"
        for name in ("set", "add", "replace", "append", "prepend", "cas")
        for words in ("a x 0 9", f"a {2**32} 0 9", "a -1 0 9", "a 0 1.5 9", "k" * 251 + " 0 0 9")
        for noreply in ("", " noreply")
    ),
    "cas a 0 0 9 x",
    *(f"ms a 9 {flags}" for flags in ("z", "q q", "Tx", "Fx", "MX", "b", "O" + "o" * 40, "q Cx")),
    f"ms {'k' * 251} 9",
]
REFUSED_WITH_THE_LENGTH_IN_DOUBT = [
    *["set", "set a", "set a 0 9", "set  0 0 9 noreply", "cas a 0 0 9", "set a b c 0 0 9"],
    *(f"set a 0 0 {length}" for length in ("x", "-9", "9.0", "0x9", 2**31, 2**64 + 9, "x noreply")),
    *["ms", "ms a", "ms a S9", "ms a -9", "ms a T0 9", "ms my key 9", f"ms a {2**32 + 9} q"],
    *["SET a 0 0 9", "MS a 9", "mx a 9", "lease-set a 1 0 0 9", "set\ta\t0\t0\t9"],
    "POST / HTTP/1.1",
]
# Whole requests, in which a wrong length leaves `flush_all` at the start of a line.
MISCOUNTED = [
    *(f"{line}\r\nabcflush_all" for line in ("set a 0 0 1", "ms a 1 q", "set a x 0 1", "ms a 1 z")),
    *(f"{line}\r\nabcd\r\nflush_all" for line in ("set a 0 0 1 noreply", "add a x 0 1")),
    *(f"{line}\r\n\r\nflush_all" for line in ("set a 1 0 0 11", "ms a 0 11", "ms a 0 T1 11")),
]


@pytest.fixture(params=["tcp", "udp"])
def ask(request, host):
    """Sends text on a new connection or in one datagram, and returns the whole answer."""
    if request.param == "tcp":
        return lambda text: exchange(host.connect(), text)
    udp = host.client()
    return lambda text: udp.request(frame() + text)[8:]


def test_the_value_of_a_refused_command_is_skipped(ask):
    assert ask(b"set kept 0 0 1\r\nv\r\n") == b"STORED\r\n"
    for line in REFUSED_WITH_A_KNOWN_LENGTH:
        answer = ask(f"{line}\r\nflush_all\r\nmg kept\r\n".encode())
        error = b"" if line.endswith("noreply") else rb"CLIENT_ERROR [ a-zM]+\r\n"
        assert re.fullmatch(error + rb"HD\r\n", answer), line


def test_nothing_is_run_after_a_value_whose_end_is_in_doubt(ask):
    assert ask(b"set kept 0 0 1\r\nv\r\n") == b"STORED\r\n"
    for text in [*(f"{it}\r\nflush_all" for it in REFUSED_WITH_THE_LENGTH_IN_DOUBT), *MISCOUNTED]:
        assert re.fullmatch(rb"(CLIENT_)?ERROR[ a-z]*\r\n", ask(f"{text}\r\nmn\r\n".encode())), text
        assert ask(b"mg kept\r\n") == b"HD\r\n", text


def test_a_value_that_is_too_large_is_skipped_and_the_old_one_goes(host):
    value = b"\r\nflush_all\r\n" * 100_000
    for line in (b"set a 0 0 %d", b"ms a %d q"):
        request = b"ms kept 0 q\r\n\r\nms a 0 q\r\n\r\n%s\r\n%s\r\n" % (line % len(value), value)
        answer = exchange(host.connect(), request + b"mg a\r\nmg kept\r\n")
        assert answer == b"SERVER_ERROR object too large for cache\r\nEN\r\nHD\r\n"


def test_a_value_does_not_reach_past_its_datagram(host):
    udp = host.client()
    assert udp.request(frame() + b"ms a 9\r\nflu")[8:] == b"CLIENT_ERROR bad data chunk\r\n"
    assert udp.request(frame() + b"ms kept 0\r\n\r\n")[8:] == b"HD\r\n"
    udp.send(frame(2, 0, 2) + b"set a 0 0 9\r\n")
    udp.send(frame(2, 1, 2) + b"flush_all\r\n")
    assert udp.request(frame(3) + b"mg kept\r\n") == frame(3) + b"HD\r\n"


def test_each_binary_request_is_refused_in_binary(ask):
    def request(opcode, opaque, body=b""):
        return struct.pack("!BB6xI4s8x", 0x80, opcode, len(body), opaque) + body

    assert ask(b"ms kept 0\r\n\r\n") == b"HD\r\n"
    store, version, leave = 0x01, 0x0B, 0x07
    answer = ask(
        request(store, b"abcd", b"\r\nflush_all\r\n")
        + request(version, b"efgh")
        + request(leave, b"ijkl")
        + request(version, b"mnop")
    )
    headers = []
    while answer:
        *header, length, opaque = struct.unpack_from("!BB4xHI4s", answer)
        headers.append((*header, opaque))
        answer = answer[24 + length :]
    not_supported = 0x83
    assert headers == [
        (0x81, store, not_supported, b"abcd"),
        (0x81, version, not_supported, b"efgh"),
        (0x81, leave, 0, b"ijkl"),
    ]
    ask(request(store, b"abcd") + b"\r\nflush_all\r\n" * 2)
    assert ask(b"mg kept\r\n") == b"HD\r\n"


def test_the_meta_flags_that_came_after_debian_12_s_memcached(ask):
    for request, answer in (
        ("ms a 2 E70 c s\r\nhi", "HD c70 s2"),
        ("mg a C70 v c", "HD c70"),
        ("mg a C69 v", "VA 2\r\nhi"),
        ("ms a 1 MA s E5 c\r\n!", "HD s3 c5"),
        ("md a x", "HD"),
        ("mg a s c", "HD s0 c5"),
        ("md a I E6", "HD"),
        ("mg a c", "HD c6 X W"),
        ("ms b 1 MP N0 T-1\r\n7", "HD"),
        ("ma b E8 c v", "VA 1 c8\r\n8"),
        ("ma c N0 q\r\nmn", "MN"),
        (f"mg d N0 E{2**64 - 1} c", f"HD c{2**64 - 1} W"),
        ("flush_all\r\nmg d", "OK\r\nEN"),
        ("ms d 0 E1 q\r\n\r\nmg d c", "HD c1"),
    ):
        assert ask(f"{request}\r\n".encode()) == f"{answer}\r\n".encode(), request


def test_meta_gets_of_large_values_wait_for_a_slow_reader(host):
    value = random.Random(1).randbytes(1 << 20)
    stored = b"ms a %d q\r\n%s\r\n" % (len(value), value)
    answer = exchange(host.connect(), stored + b"mg a v O1\r\n" * 10 + b"mn\r\n")
    assert answer == b"VA %d O1\r\n%s\r\n" % (len(value), value) * 10 + b"MN\r\n"


def test_a_meta_get_tells_of_the_last_access_unless_it_is_a_peek(host):
    sock = host.connect()
    assert exchange(host.connect(), b"ms a 0\r\n\r\n") == b"HD\r\n"

    def idle_seconds(flags):
        sock.sendall(b"mg a l %s\r\n" % flags)
        return int(sock.recv(100).removeprefix(b"HD l"))

    eventually(lambda: idle_seconds(b"u") >= 1)
    started = time.monotonic()
    assert idle_seconds(b"") >= 1
    answer = exchange(host.connect(), b"me a\r\n")
    found = re.fullmatch(rb"ME a exp=-1 la=(\d+) cas=1 fetch=yes cls=1 size=\d+\r\n", answer)
    assert int(found[1]) <= time.monotonic() - started + 1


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
