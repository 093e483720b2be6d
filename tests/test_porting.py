"""What a library that was written for an operating system can count on.

Real libraries are built as they come: from the crates in ported/Cargo.lock, and from Debian.
"""

import functools
import json
import random
import shutil
import struct
import subprocess
import time
import zlib
from pathlib import Path

import pytest
from support import ROOT, built, need

PORTED = ROOT / "tests/ported"
STB = Path("/usr/include/stb")

LIBRARY = """#include <arpa/inet.h>
#include <locale.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
static jmp_buf failed;
FILE *never_called(void) { return fopen("a", "r"); }
static unsigned parse(const char *text)
{
    unsigned address;
    if (inet_pton(AF_INET, text, &address) != 1)
        longjmp(failed, 1);
    return ntohl(address);
}
const char *following(const char *text)
{
    static char out[16];
    if (setjmp(failed))
        return localeconv()->decimal_point;
    unsigned next = htonl(parse(text) + (unsigned)atoi(getenv("STEP")));
    return inet_ntop(AF_INET, &next, out, sizeof out);
}
"""
STAGE = """#include <fwp.h>
#include <string.h>
const char *following(const char *text);
char *getenv(const char *name) { return (char *)fwp_setting(name); }
static void on_message(struct fwp_msg *msg)
{
    const char *answer = following(strndup((char *)msg->data, msg->len));
    fwp_reply(msg, answer, strlen(answer));
}
FWP_STAGE(.on_message = on_message);
"""


def test_it_may_jump_keep_unused_code_and_get_what_it_lacks_from_the_stage(serve, tmp_path):
    (tmp_path / "library.c").write_text(LIBRARY)
    (tmp_path / "stage.c").write_text(STAGE)
    (tmp_path / "chain.yaml").write_text(
        "{name: a, listen: udp/7000, stages: [{use: udp}, {source: '*.c', with: {STEP: 2}}]}"
    )
    client = serve(tmp_path, workers=1).client()
    assert client.request(b"nonsense") == b"."
    assert client.request(b"198.18.0.255") == b"198.18.1.1"


@functools.cache
def crate(name):
    """The folder of a crate, which Cargo fetches if need be."""
    need(shutil.which("cargo"), "cargo fetches the libraries' sources")
    command = ["cargo", "metadata", "--locked", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=PORTED))["packages"]
    return next(Path(it["manifest_path"]).parent for it in packages if it["name"] == name)


@pytest.fixture
def port(tmp_path):
    """Writes a chain whose stage is a file of ported/ with these files of a library."""

    def write(name, library, *files, **keys):
        shutil.copy(PORTED / f"{name}.c", tmp_path / "stage.c")
        shutil.copytree(library, tmp_path / name)
        sources = ["stage.c", *(f"{name}/{file}" for file in files)]
        stages = [{"use": "udp"}, {"source": sources, "include": name, **keys}]
        chain = {"name": "ported", "listen": "udp/7000", "memory": "16MiB", "pool": {"warm": 2}}
        chain |= {"isolation": "process", "cpu_limit": "10s", "stages": stages}
        (tmp_path / "chain.yaml").write_text(json.dumps(chain))
        return tmp_path

    return write


def asker(host):
    client = host.client()
    return lambda text: client.request(text.encode()).decode()


def test_lua(serve, port):
    bundle, said = built(port("lua", crate("lua-src") / "lua-5.4.9", "*.c", define="LUA_USE_LINUX"))
    host = serve(bundle, workers=1)
    ask, other = asker(host), asker(host)
    assert ask("x = 2^0.5 return ('%.4f %s'):format(x, 7 // 2)") == "1.4142 3"
    assert other("return x") == "nil"
    assert ask("error('thrown')") == "message:1: thrown"
    assert ask("return coroutine.wrap(function() coroutine.yield(5) end)()") == "5"
    assert ask("return os.date('%F %T', os.time{year=2024, month=2, day=30})") == (
        "2024-03-01 12:00:00"
    )
    assert abs(int(ask("return os.time()")) - time.time()) < 60
    assert ask("return os.getenv('PATH')") == "nil"
    assert ask("return select(2, io.open('a'))") == "a: No such file or directory"
    assert ask("return select(2, io.popen('ls'))") == "ls: Function not implemented"
    assert "cannot load shared libraries" in ask("return select(2, package.loadlib('a', 'b'))")
    assert ask("return #('x'):rep(1 << 25)") == "not enough memory"
    ask("print('from', 'Lua')")
    host.wait_for_log("from\\tLua")

    assert ask("return math.random(1 << 40)") == other("return math.random(1 << 40)")
    assert "seeds a random generator from the clock" in said
    assert "luai_makeseed at lua/lstate.c:" in said


def test_quickjs(serve, port):
    files = ["quickjs.c", "dtoa.c", "libregexp.c", "libunicode.c"]
    bundle, said = built(port("quickjs", crate("rquickjs-sys") / "quickjs", *files))
    host = serve(bundle, workers=1)
    ask, other = asker(host), asker(host)
    assert ask("var x = [3, 1, 2].sort().map(Math.cbrt); x[0] + x.length") == "4"
    assert other("typeof x") == "undefined"
    assert ask("'Straße'.toUpperCase().replace(/S+/gu, 2n ** 70n)") == f"{2**70}TRA{2**70}E"
    assert ask("new Date(2024, 1, 30).toISOString()") == "2024-03-01T00:00:00.000Z"
    assert abs(int(ask("Date.now()")) / 1000 - time.time()) < 60
    assert ask("(function f() { f() })()").startswith("RangeError")
    assert "takes random bytes, so every client starts with the same ones" in said
    assert "JS_NewRuntime at quickjs/quickjs.c:" in said


def test_sqlite(serve, port):
    bundle, _ = built(port("sqlite", crate("libsqlite3-sys") / "sqlite3", "sqlite3.c"))
    host = serve(bundle, workers=1)
    ask, other = asker(host), asker(host)
    assert ask("select n from squares where square = 1234 * 1234") == "1234"
    assert ask("delete from squares where n > 3; select count(*), avg(n) from squares") == "3|2.0"
    assert other("select count(*) from squares") == "20000"
    assert other("pragma integrity_check") == "ok"
    assert ask("select datetime(86400 * 365, 'unixepoch', 'localtime')") == "1971-01-01 00:00:00"
    assert abs(int(ask("select unixepoch()")) - time.time()) < 60
    assert ask("select hex(randomblob(16))") != other("select hex(randomblob(16))")
    assert ask("attach 'a.db' as a").startswith("unable to open database")


def png(width, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, len(rows), 8, 2))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def test_stb_image(serve, port):
    need(STB.is_dir(), "stb_image comes from Debian's libstb-dev")
    bundle, _ = built(port("stb_image", STB))
    client = serve(bundle, workers=1).client()
    chance = random.Random(1)
    rows = [chance.randbytes(3 * 20) for _ in range(15)]
    assert client.request(png(20, rows)) == b"".join(rows)
    assert client.request(png(21, rows)) == b"not enough pixels"
    assert client.request(b"") == b"can't fopen"
