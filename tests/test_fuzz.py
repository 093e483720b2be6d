"""Runs the libFuzzer targets in fuzz/ under ASan and UBSan. Each says what its input means.

FUZZ_RUNS sets the number of inputs for each target, and FUZZ_SEED the random seed.
"""

import json
import os
import shutil
import struct
import subprocess
from types import SimpleNamespace

import pytest
from support import ROOT, STAGES, need, repeats
from websocket_frames import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, frame

from edgectl._internal.build.proto import c_code, compiler
from edgectl._internal.build.stages import static, tcp
from edgectl._internal.build.targets import NATIVE
from edgectl._internal.caplets import constraints
from edgectl._internal.caplets.channel import Request
from edgectl._internal.caplets.token import Kind, Part, Token
from edgectl._internal.places import VENDOR, rust_library

LIBS = ROOT / "libs"
FUZZ = ROOT / "tests/fuzz"
RUNS = int(os.environ.get("FUZZ_RUNS", repeats(10_000)))
SEED = int(os.environ.get("FUZZ_SEED", "1"))
FLAGS = [
    *["-std=gnu17", "-O1", "-g", "-Wall", "-Werror", f"-I{LIBS}/include"],
    *["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"],
]


def many(byte, count):
    """What the targets inflate to 1 + 256 * count of this byte."""
    return byte + bytes([0xFF, count])


def streams(*texts):
    """Each byte by byte to a fast client, and in larger pieces to a slow one."""
    return [cuts + text for text in texts for cuts in (bytes(8), b"\xff\1\2\x40\0\7\x80\3")]


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: a", *headers, "", ""]).encode()


def http_seeds():
    chunked = head("POST /?q", "Transfer-Encoding: chunked", "Expect: 100-continue")
    raw = struct.pack("<qII", 2, 200, 4) + b"a\0b\0hi"
    return streams(
        head("GET /a%20b?c") + head("HEAD http://a/b") + head("OPTIONS *", "Connection: a, close"),
        b"\r\nGET https://a?b HTTP/1.0\r\nConnection: keep-alive\r\n\r\n" + head("CONNECT a:1"),
        head("POST /", "Content-Length: 2") + b"hi" + head("GET /"),
        chunked + b"2;a=b\r\nhi\r\nA\r\n0123456789\r\n0\r\nA: b\r\n\r\n" + head("GET /"),
        chunked + b"c801\r\n" + many(b"a", 200) + b"\r\n0\r\n\r\n",
        b"GET /" + many(b"a", 63) + b" HTTP/1.0\r\n\r\n",
        head("GET http://[::1]:80/a/%2e%2e//./b?c#d", "If-Match: a", "if-match: b")
        + b"GET / HTTP/1.2\r\nHost: a.b:1\r\n\r\n",
        head("RAW /", f"Content-Length: {len(raw)}") + raw,
    )


def websocket_seeds():
    long_text = b"\x81\xfe\xc8\x05" + bytes(4) + many(b"a", 191) + b"a" * 254
    long_text += "😀".encode() + many(b"a", 8) + b"a"
    texts = [
        frame(TEXT, "é€😀".encode()) + frame(BINARY, bytes(126)) + frame(CLOSE, b"\x03\xe8bye"),
        frame(TEXT, b"\xc3", final=False) + frame(PING, b"a") + frame(CONTINUATION, b"\xa9"),
        b"\x82\xff" + bytes(8) + b"\1" + bytes(5) + frame(PONG) + frame(CLOSE),
        long_text,
    ]
    return streams(*texts)


def static_seeds():
    def under_prefix(line, *headers):
        return head(line.replace(" ", " /p", 1), *headers)

    codings = ("gzip", "br;q=0.5 , x-gzip;Q=0.499", "*;a=b;q=1.000, identity;q=0")
    ranges = ("0-0", "5-", "-5", "9-99", "10-", "100-39999", "0-9999999999999999999")
    return [
        head("GET /p"),
        head("GET /px"),
        *(under_prefix(f"GET {path}", "Accept: a/b, text/html;q=0.9") for path in ("/a", "/a.b")),
        *(
            under_prefix(f"GET {path}", f"Accept-Encoding: {it}", *more)
            for it in codings
            for path, *more in (["/large"], ["/a.b"], ["/large", "Range: bytes=9-99"])
        ),
        *(
            under_prefix(f"GET {path}")
            for path in ("/", "/a%20%c3%a9?q", "/a%20%c3%a9/", "/%2e%2e/", "/0")
        ),
        *(
            under_prefix(f"GET {path}", f"Range: bytes={r}")
            for r in ranges
            for path in ("/", "/large")
        ),
        under_prefix("HEAD /large"),
        under_prefix("PUT /"),
        under_prefix("GET /", 'If-Match: W/"a", "b"', "If-Match: *"),
        under_prefix("GET /", "If-Unmodified-Since: Sunday, 06-Nov-94 08:49:37 GMT"),
        under_prefix("GET /", "If-Modified-Since: Sun Nov  6 08:49:37 2094"),
        under_prefix("GET /", "Range: bytes=1-2, 20-", "If-Range: Tue, 14 Nov 2023 22:13:20 GMT"),
        under_prefix("GET //a/.././large"),
        under_prefix("GET /", "If-None-Match: *"),
        under_prefix("GET /", "Range: bytes=1-2", 'If-Range: "a"'),
    ]


def memcached_seeds():
    binary = struct.pack("!BB6xI12x", 0x80, 1, 3)
    large = b" 0 0 61441\r\n" + many(b"v", 240) + b"\r\n"
    return [
        b"id\0\0\0\1\0\0version\r\n",
        *streams(
            b"set a 1 0 2\r\n41\r\nincr a 1\r\ndecr a 50\r\ngets a b\r\ncas a 0 0 1 3\r\nx\r\n",
            b"add a 0 9 1 noreply\r\nx\r\nappend a 0 0 1\r\ny\r\nprepend a 0 0 1\r\nz\r\nget a\n",
            b"set a 0 0 0\r\n\r\nreplace a 0 0 1\r\nx\r\ngats 5 a\r\ntouch a -1\r\ndelete a 0\r\n",
            b"flush_all 1\r\nverbosity 1\r\nstats\r\nset a 0 0 1048577\r\nquit\r\n",
            b"set a" + large + b"get a a a\r\nset b" + large + b"append b" + large + b"quit\r\n",
            b"".join(b"set %d 0 0 0\n\r\n" % n for n in range(66)),
            b"get " + many(b"k", 255) * 5,
            b"ms a 2 T9 F1 c k Oo s\r\n41\r\nmg a v f h l s t c k Oo T5 R9\r\nme a\r\nmn\r\n",
            b"mg AA== b k N9 E7 u q\r\nmd AA== b I T3 x C7\r\nms AA== 1 b I C1\r\nx\r\nmd a q\r\n",
            b"ma a N0 J9 v t c\r\nma a MD D3 C1 q T1\r\nms b 1 MA N1 E2\r\nx\r\nms b 1 z\r\nx\r\n",
            b"ms a 61441\r\n" + many(b"v", 240) + b"\r\nmg a v\r\nmg a v\r\nms a 1 MP s\r\nx\r\n",
            b"stats settings\r\nstats items\r\nstats slabs\r\nstats reset\r\nlru 1 2\r\nX a 1\r\n",
            binary + b"abc" + binary + b"abc\x80\7" + bytes(22),
        ),
        *(
            bytes([0, line, parity]).ljust(8, b"\0") + text
            for line in range(6)
            for parity, text in ((0, b"a 0"), (1, b"a 1 1 1"), (0, b""), (1, b"x"))
        ),
    ]


def proxy_seeds():
    def vector(size, data):
        return len(data).to_bytes(size) + data

    def hello(name, record_size=999):
        names = b"\0\0" + vector(2, vector(2, b"\0" + vector(2, name)))
        body = b"\3\3" + bytes(32) + vector(1, b"id") + vector(2, b"\x13\1") + vector(1, b"\0")
        whole = b"\1" + vector(3, body + vector(2, b"\0\x17\0\0" + names))
        parts = (whole[at : at + record_size] for at in range(0, len(whole), record_size))
        return b"".join(b"\x16\3\1" + vector(2, part) for part in parts)

    return streams(
        hello(b"A.test") + b"more",
        hello(b"x.b.test", 30),
        hello(b"a." + b"b" * 253, 100),
        hello(b"a" * 256),
        b"\x16\3\1\x60\0" + many(b"\1", 100),
    )


def ip(version, protocol, payload, options=False):
    """Without addresses or checksums, which are the gateway's to check."""
    if version == 4:
        size = 20 + 4 * options
        header = struct.pack("!BxH5xB", 0x40 + size // 4, size + len(payload), protocol)
        return header.ljust(size, b"\0") + payload
    if options:
        protocol, payload = 60, bytes([protocol]) + bytes(7) + payload
    return struct.pack("!B3xHB33x", 0x60, len(payload), protocol) + payload


def packets(version, protocol, payload):
    return [bytes([version]) + ip(version, protocol, payload, options) for options in (False, True)]


def udp_seeds():
    datagram = struct.pack("!4H", 1, 2, 13, 0) + b"hello"
    longest = b"\6" + struct.pack("!B3xHB33x4H", 0x60, 65534, 17, 1, 2, 65534, 0)
    longest += many(b"a", 255) + bytes(245)
    return [*packets(4, 17, datagram), *packets(6, 17, datagram), b"\4" + longest[1:], longest]


def ping_seeds():
    rest = bytes(7) + b"hello"
    return [*packets(4, 1, b"\x08" + rest), *packets(6, 58, b"\x80" + rest)]


def tcp_seeds():
    fin, syn, rst, ack = 1, 2, 4, 16

    def talks(version):
        def segment(flags, number, acknowledged, data=b"", options=b"", window=9000):
            size = 5 + len(options) // 4
            header = struct.pack("!4xIIBBH4x", number, acknowledged, size << 4, flags, window)
            return ip(version, 6, header + options + data)

        error = struct.pack("!BB4xH", *((3, 4) if version == 4 else (2, 0)), 600)
        too_big = ip(version, 1 if version == 4 else 58, error + segment(ack, 1, 0))
        start = [segment(syn, 0, 0, options=b"\2\4\5\xb4\1\3\3\2"), segment(ack, 1, 1)]
        unsent, more = segment(ack, 1, 1, bytes(180)), segment(ack, 181, 1, b"a")
        for ticks, rest in (
            # Whatever would make segments smaller, while a large one waits to be sent.
            (0, [segment(ack, 1, 1, bytes(180), window=1), too_big, more]),
            (0, [unsent, segment(ack, 181, 1, b"a", b"\2\4\0\x64")]),
            (0, [segment(ack | fin, 1, 1, b"hi"), segment(ack, 4, 130)]),
            (1, [segment(ack, 3, 1, b"cd"), segment(ack, 1, 1, b"ab"), segment(rst, 5, 0)]),
            (9, [segment(ack, 1, 1, bytes(40)), too_big, segment(ack, 41, 500, window=0)]),
            (0, [segment(ack, 1 + 190 * n, 1, bytes(190)) for n in range(4)]),
        ):
            yield bytes([version]) + b"".join(bytes([ticks, len(p)]) + p for p in start + rest)
        shut = [segment(syn, 0, 0, window=0), segment(ack, 1, 1, b"ab", window=0)]
        shut.append(segment(ack, 3, 1, b"c", window=100))
        yield bytes([version]) + b"".join(bytes([0, len(p)]) + p for p in shut)

    return [*talks(4), *talks(6)]


def firewall_seeds():
    def talk(version, index, protocol, *payloads):
        each = (ip(version, protocol, payload, version == 6) for payload in payloads)
        return bytes([version | index << 6]) + b"".join(bytes([len(p)]) + p for p in each)

    segments = [bytes(12) + bytes([0x50, flags]) + bytes(6) for flags in (2, 18, 17, 4, 2)]
    return [
        *(talk(version, 0, 6, *segments) for version in (4, 6)),
        *(talk(version, 1, 17, bytes(8), bytes(9)) for version in (4, 6)),
        talk(4, 2, 1, *(bytes([kind]) + bytes(7) for kind in (8, 0, 3))),
        talk(6, 3, 58, *(bytes([kind]) + bytes(7) for kind in (128, 129, 1))),
    ]


def caplets_seeds():
    vectors = json.loads((ROOT / "docs/caplets-vectors.json").read_text())
    # Keeps a byte of the body on the stack, and passes if it is not 7.
    code = bytes.fromhex("7110600000000000 730affff00000000 1700000007000000 9500000000000000")
    limits = [constraints.source("127.0.0.0/9"), constraints.identity("a"), (Kind.PROGRAM, code)]
    token = Token.parse(vectors["token"]).extended(Part.GRANT, [(2, b"Door.Open"), *limits])
    requests = [bytes.fromhex(it["datagram"]) for it in vectors["requests"]]
    root = Token(b"", b"", b"").extended(Part.GRANT, [(2, b"*"), (3, b"a"), *limits])
    own = [(Kind.SEQUENCE, bytes(8)), (2, b"a"), (3, b"a"), *limits]
    chains = [[token.extended(Part.REQUEST, own)], [root.extended(Part.REQUEST, own)] * 2]
    return [
        code,
        *requests,
        *(Request.sealing(it, body).datagram for it in chains for body in (b"a", b"ab")),
    ]


def service_seeds():
    service = compiler.read(STAGES / "mirror.proto")
    inner = {"number": -1, "words": ["é", ""]}
    arguments = [
        {"i32": -1, "u64": 2**64 - 1, "s32": -(2**31), "sf64": -2, "real": 0.5, "flag": True},
        {
            "text": "a€😀",
            "blob": "AAEC",
            "maybe": 0,
            "colour": "BLUE",
            "when": "2030-01-01T00:00:00Z",
        },
        {
            "inner": inner,
            "inners": [inner, {}],
            "counts": [1, -1, 300],
            "reals": [1],
            "blobs": [""],
        },
    ]
    echoes = [b"Mirror.Echo\n" + service.encode(service.find("Echo"), it) for it in arguments]
    return [*echoes, b"Mirror.Spoil\n\x08\1", b"Mirror.Print\n"]


SEEDS = {
    "service": service_seeds,
    "caplets": caplets_seeds,
    "firewall": firewall_seeds,
    "http": http_seeds,
    "websocket": websocket_seeds,
    "static": static_seeds,
    "memcached": memcached_seeds,
    "proxy": proxy_seeds,
    "udp": udp_seeds,
    "ping": ping_seeds,
    "tcp": tcp_seeds,
}


def packed_site(folder):
    root = folder / "site"
    (root / "a é").mkdir(parents=True)
    for name, size in {"index.html": 10, "a é/index.html": 3, "0": 0, "large": 40_000}.items():
        (root / name).write_bytes(bytes(n % 251 for n in range(size)))
    stage = SimpleNamespace(packed=root, settings={"compress": "true", "cache_control": "no-cache"})
    numbers = ",".join(map(str, static.archive(stage)))
    source = folder / "packed.c"
    source.write_text(f"_Alignas(8) const unsigned char packed[] = {{{numbers}}};")
    return source


def sources(target, folder):
    own = sorted((LIBS / "stages" / target).glob("*.c"))
    requests = [LIBS / "runtime/request.c", rust_library(NATIVE.arch)]
    match target:
        case "caplets":
            return [it for it in own if it.stem in ("token", "program")]
        case "http" | "websocket":
            return [*sorted((LIBS / "stages/http").glob("*.c")), *requests]
        case "static":
            http = sorted((LIBS / "stages/http").glob("*.c"))
            parsers = (it for it in http if it.stem in ("access", "head", "request", "target"))
            return [*own, packed_site(folder), *parsers, *requests]
        case "memcached":
            return [it for it in own if it.stem != "cache"]
        case "service":
            served = c_code.Procedures(compiler.read(STAGES / "mirror.proto").schema)
            (tables := folder / "tables.c").write_text(c_code.tables(served))
            flags = [*c_code.include_flags(served), *c_code.FLAGS]
            return [STAGES / "mirror.c", tables, LIBS / "service/service.c", *flags]
        case "tcp":
            lwip = (VENDOR / f"lwip/core/{name}.c" for name in tcp._SOURCES)
            return [*own, *lwip, *tcp.options(16 << 10, 32 << 10)]
    return own


@pytest.mark.parametrize("target", SEEDS)
def test_no_input_breaks_the_stage(target, tmp_path):
    need(shutil.which("clang"), "fuzzing needs clang, with its libFuzzer and sanitizers")
    program, corpus = tmp_path / target, tmp_path / "corpus"
    runtime = f"-I{LIBS}/runtime" if target == "caplets" else FUZZ / "fake.c"
    files = [FUZZ / f"{target}.c", runtime, *sources(target, tmp_path)]
    subprocess.run(["clang", *FLAGS, *files, "-o", program], check=True)
    corpus.mkdir()
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / str(number)).write_bytes(seed)
    # The inputs of these two are large, and each is run several times.
    runs = RUNS // 10 if target in ("memcached", "websocket") else RUNS
    options = [f"-seed={SEED}", f"-runs={runs}", "-max_len=2048", "-timeout=20", "-reload=0"]
    # On a failure it prints the report, and saves the input for `PROGRAM FILE` to run again.
    subprocess.run([program, *options, f"-artifact_prefix={tmp_path}/", corpus], check=True)
