"""Gives the `memcached` stage and the real memcached the same commands, and compares the answers.

docs/memcached.md lists where the two differ on purpose. Those cases are in test_memcached.py.
"""

import base64
import getpass
import random
import re
import shutil
import socket
import struct
import subprocess

import pytest
from support import TIMEOUT, eventually, need, repeats

KEYS = [b"a", b"b", b"c", b"noreply", "é".encode(), b"k" * 250]
BINARY_KEYS = [base64.b64encode(key) for key in (b"\0", b" \r\n", b"\xff" * 185)]
# Far apart, so that rounding hides the seconds that a test takes.
TTLS = [0, 10_000, 20_000, 30_000]
COUNTERS = ["cmd_get", "cmd_set", "cmd_touch", "cmd_flush", "cas_badval"]
COUNTERS += [
    f"{command}_{result}"
    for command in ("get", "touch", "delete", "incr", "decr", "cas")
    for result in ("hits", "misses")
]


class Server:
    """Answers with what depends on the server or the clock made comparable."""

    def __init__(self, sock=None, udp=None):
        self.sock, self.udp, self.versions = sock, udp, {b"0": 0}

    def send(self, request):
        """`mn` marks the end of the answer, which may be empty."""
        if self.udp:
            return self.udp.request(struct.pack("!4H", 1, 0, 1, 0) + request + b"mn\r\n")[8:-4]
        self.sock.sendall(request + b"mn\r\n")
        answer = b""
        while not answer.endswith(b"MN\r\n"):
            part = self.sock.recv(1 << 16)
            assert part, f"closed after {request!r}"
            answer += part
        return answer[:-4]

    def ask(self, request, key=b""):
        """In a request, <cas> is the key's CAS value, and <older> and <newer> are beside it."""
        if re.search(rb"<(cas|older|newer)>", request):
            flags = b" b" if key in BINARY_KEYS else b""
            cas = self.cas(key, flags)
            for name, value in (
                (b"<cas>", cas),
                (b"<older>", max(cas - 1, 1)),
                (b"<newer>", cas + 1),
            ):
                request = request.replace(name, b"%d" % value)
        answer = self.send(request)
        answer = re.sub(rb"(VALUE \S+ \d+ \d+ | c| cas=)(\d+)", self.in_order_of_appearance, answer)
        answer = re.sub(rb" t(\d+)", lambda it: b" t%d" % round(int(it[1]), -4), answer)
        return re.sub(rb" l\d+| (exp|la|cls|size)=\S+", b" ?", answer)

    def cas(self, key, flags):
        found = re.search(rb" cas=(\d+)", self.send(b"me %s%s\r\n" % (key, flags)))
        return int(found[1]) if found else 2

    def in_order_of_appearance(self, match):
        return match[1] + b"%d" % self.versions.setdefault(match[2], len(self.versions))

    def stats(self, topic=b""):
        lines = self.send(b"stats %s\r\n" % topic).decode().splitlines()
        assert lines.pop() == "END"
        return dict(line.split(" ", 2)[1:] for line in lines)


@pytest.fixture
def real(tmp_path):
    need(shutil.which("memcached"), "memcached is not installed")
    path = tmp_path / "socket"
    command = ["memcached", "-u", getpass.getuser(), "-t", "1", "-s", path.name]
    # While one of these threads holds an item, `incr` makes a new one, which was never fetched.
    command += ["-o", "no_lru_maintainer,no_lru_crawler"]
    with subprocess.Popen(command, cwd=tmp_path) as process, socket.socket(socket.AF_UNIX) as sock:
        try:
            eventually(lambda: sock.connect_ex(str(path)) == 0)
            sock.settimeout(TIMEOUT)
            yield Server(sock)
        finally:
            process.kill()


@pytest.fixture(params=["tcp", "udp"])
def ours(request, serve, chain):
    keys = {"listen": ["tcp/7000", "udp/7000"], "instance": "shared"}
    host = serve(chain("udp", "tcp", "memcached", **keys), isolation="process")
    return Server(sock=host.connect()) if request.param == "tcp" else Server(udp=host.client())


def value(rng):
    """Counters keep their number of digits, since memcached pads one that gets shorter."""
    return rng.choice([b"", b"500000", b"500000", b"v\r\nflush_all\r\n", b"v" + rng.randbytes(9)])


def classic_command(rng):
    key, data, ttl = rng.choice(KEYS), value(rng), rng.choice([*TTLS, -1])
    noreply = rng.choice([b"", b"", b" noreply"])
    stored = b"%s %d %d %d" % (key, rng.choice([0, 7, 2**32 - 1]), ttl, len(data))
    name = rng.choice([b"set", b"add", b"replace", b"append", b"prepend"])
    keys = b" ".join(rng.choices(KEYS[:-1], k=2))
    return key, rng.choice(
        [
            b"%s %s%s\r\n%s\r\n" % (name, stored, noreply, data),
            b"set %s%s\r\n%s\r\n" % (stored, noreply, data),
            b"cas %s %s%s\r\n%s\r\n" % (stored, rng.choice([b"<cas>", b"<newer>"]), noreply, data),
            b"%s %s\r\n" % (rng.choice([b"get", b"gets"]), keys),
            b"%s %d %s\r\n" % (rng.choice([b"gat", b"gats"]), rng.choice(TTLS), keys),
            b"%s %s %d%s\r\n" % (rng.choice([b"incr", b"decr"]), key, rng.randrange(9), noreply),
            b"touch %s %d%s\r\n" % (key, ttl, noreply),
            b"delete %s%s%s\r\n" % (key, rng.choice([b"", b" 0"]), noreply),
            b"flush_all%s\r\n" % noreply if rng.random() < 0.1 else b"verbosity 0\r\n",
        ]
    )


def meta_command(rng):
    """With the flags of memcached 1.6.18, which is Debian 12's."""
    key, data = rng.choice(KEYS + BINARY_KEYS), value(rng)
    is_binary = key in BINARY_KEYS
    name = rng.choice(["mg", "mg", "mg", "ms", "ms", "md", "ma", "me"])
    ttl, created_ttl = (rng.choice(TTLS) for _ in range(2))
    compare = "C" + rng.choice(["<cas>", "<cas>", "<older>", "<newer>", "0"])
    common = ["k", "q", f"O{rng.randrange(10**9)}", "Pa", "La", f"T{ttl}"]
    own = {
        "mg": [*"cfhlstuvv", f"N{created_ttl}", f"R{rng.choice(TTLS) + 5000}"],
        "ms": ["c", compare, f"F{rng.randrange(2**32)}", "I", "M" + rng.choice("EAPRS")],
        "md": [compare, "I"],
        "ma": [*"ctv", compare, f"N{created_ttl}", "D3", "M" + rng.choice("I+D-")],
        "me": [],
    }[name]
    flags = list(dict.fromkeys(it for it in common + own if rng.random() < 0.35))
    if name == "ma":
        # Releases differ in whether `q` hides the answer for a counter that `N` made.
        flags = [it for it in flags if it != "q" or f"N{created_ttl}" not in flags] + ["J500000"]
    if is_binary:
        # memcached forgets that a key is binary when it makes an item itself.
        flags = [it for it in flags if it != "k" or name != "mg"] + ["b"]
    rng.shuffle(flags)
    if name == "me":
        return key, b"me %s\r\n" % rng.choice(KEYS)
    words = " ".join(flags).encode()
    if name == "ms":
        return key, b"ms %s %d %s\r\n%s\r\n" % (key, len(data), words, data)
    return key, b"%s %s %s\r\n" % (name.encode(), key, words)


@pytest.mark.parametrize("seed", [1, 2])
def test_random_commands_get_the_same_answers_and_counts(ours, real, seed):
    rng, codes = random.Random(seed), set()
    for _ in range(repeats(5000)):
        key, request = rng.choice([classic_command, meta_command, meta_command])(rng)
        answer = real.ask(request, key)
        assert ours.ask(request, key) == answer, request
        codes.update(answer.split(b"\r\n")[0].split())
    assert codes >= {b"HD", b"VA", b"EN", b"NS", b"EX", b"NF", b"W", b"X", b"Z", b"EXISTS"}
    counted, expected = ours.stats(), real.stats()
    assert {it: counted[it] for it in COUNTERS} == {it: expected[it] for it in COUNTERS}


LONG_KEY = "k" * 251
ODD_FLAGS = ["v v", "z", "T", "Tx", "N", "R1x", "Cx", "Fx", "Jx", "D-1", "M", "MSS", "b", "q z"]
ODD_FLAGS += ["O" + "o" * length for length in (0, 31, 32)]
ODD_REQUESTS = [
    *["", " ", "nonsense", "config get cluster", "GET a", "mx a", "m", "get", "gat", "gat x a"],
    *["  get   a  ", f"get {LONG_KEY}", "set a 0 0 1 other\r\nb", "set a 0 0 0\r\n"],
    *["delete", "delete a 5", "delete a 0 b", "delete a b c d", f"delete {LONG_KEY}"],
    *["incr a", "incr a x", "incr a -1", "incr a x noreply", f"incr a {2**64}", "incr a 1 2 3"],
    *["touch a", "touch a x", "touch a noreply", f"touch {LONG_KEY} 1", f"decr {LONG_KEY} 1"],
    *["flush_all x", "flush_all 0 noreply", "flush_all -1", "flush_all 1 2 3"],
    *["verbosity", "verbosity x", "verbosity noreply", "verbosity 0 1 2"],
    *["stats nonsense", "stats sizes", "stats reset", "mg", "md", "ma", "me", "me a"],
    *(f"{name} {LONG_KEY}" for name in ("mg", "md", "ma", "me")),
    *(
        request
        for flags in [
            "v v",
            "z",
            "T",
            "Tx",
            "N",
            "R1x",
            "Cx",
            "Fx",
            "Jx",
            "D-1",
            "M",
            "MSS",
            "b",
            "O" + "o" * 31,
            "O" + "o" * 32,
            "O",
            "q z",
        ]
        for request in (f"mg x {flags}", f"md x {flags}", f"ma x {flags}", f"ms y 2 {flags}\r\nmn")
    ),
    *["ma x MX", "ms x 2 MX\r\nmn", "me x b", "ms YQ== 1 b k\r\nb", "get a", "mg YQ== b k v"],
    *[f"set n 0 0 20\r\n{2**64 - 1}", "incr n 11", "decr n 3", "ma n v MD D9", "ma n v"],
    *["set n 0 0 4\r\n 12 ", "incr n 1", "set n 0 0 2\r\n-1", "incr n 1", "ma n q"],
]


def test_mistakes_and_edges_get_the_same_answers(ours, real):
    requests = [f"{request}\r\n".encode() for request in ODD_REQUESTS]
    assert [(it, ours.ask(it)) for it in requests] == [(it, real.ask(it)) for it in requests]


def test_every_statistic_is_one_that_memcached_has(ours, real):
    for server in (ours, real):
        server.send(b"set a 0 0 1\r\nb\r\n")
    for topic in (b"", b"settings", b"items", b"slabs"):
        names = ours.stats(topic).keys()
        assert names
        assert names <= real.stats(topic).keys()
