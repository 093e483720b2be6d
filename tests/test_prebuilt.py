"""Object files and archives in a stage's `source`, made by this machine's own compilers."""

import json
import random
import select
import shlex
import struct
import subprocess
from contextlib import suppress

import pytest
from hosts import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ON_ARM, TIMEOUT, console

from edgectl._internal.build import archive, bundle, toolchain
from edgectl._internal.build import chain as chains
from edgectl._internal.build.compilers import prebuilt
from edgectl._internal.build.relocatable import Damaged, Relocatable
from edgectl._internal.build.targets import NATIVE
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS

# What distributions' packages are built with.
HARDENED = "-O2 -g -fstack-protector-all -D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64"
MAIN = """#include <fwp.h>
#include <string.h>
const char *answer(const char *text);
static void on_message(struct fwp_msg *msg)
{
    char text[200] = "";
    memcpy(text, msg->data, msg->len);
    const char *reply = answer(text);
    fwp_send(msg->conn, FWP_FORWARD, reply, strlen(reply));
}
FWP_STAGE(.on_message = on_message);
"""
ANSWER = 'const char *answer(const char *text) { return "yes"; }'
LIBRARY = {
    "answer.c": """#include <ctype.h>
        #include <errno.h>
        #include <stdio.h>
        #include <string.h>
        extern __thread int calls;
        int twice(int);
        static int base;
        __attribute__((constructor)) static void prepare(void) { base = 100; }
        const char *answer(const char *text)
        {
            static char out[64];
            char copy[16];
            int number = 0;
            if (text[0] == '!') { /* which only the stack protector can catch */
                char *volatile at = copy;
                for (int n = 0; text[n]; n++)
                    at[n] = text[n];
                return "survived";
            }
            strcpy(copy, text);
            sscanf(copy + 1, "%d", &number);
            int is_absent = !fopen(copy, "r") && errno == ENOENT;
            sprintf(out, "%c %d %d %d", toupper(copy[0]), base + twice(number), ++calls, is_absent);
            return out;
        }""",
    "a_member_with_a_long_name.c": "__thread int calls = 6; int twice(int n) { return 2 * n; }",
    "unused.c": """#include <unistd.h>
        int main(void) { return fork(); }
        __attribute__((constructor)) static void never(void) { __builtin_trap(); }""",
}


@pytest.fixture
def make(tmp_path):
    """Writes files, and then runs commands beside them."""

    def make(files, *commands):
        for name, text in {"main.c": MAIN, **files}.items():
            (tmp_path / name).write_text(text)
        for command in commands:
            subprocess.run(shlex.split(command), cwd=tmp_path, check=True)

    return make


@pytest.fixture
def project(tmp_path):
    """Writes a chain.yaml with a stage for each list of files, and then `echo`."""

    def write(*sources, isolation="process"):
        stages = [{"use": "udp"}, *({"source": files} for files in sources), {"use": "echo"}]
        keys = {"name": "app", "listen": "udp/7000", "isolation": isolation, "pool": {"warm": 1}}
        (tmp_path / "chain.yaml").write_text(json.dumps({**keys, "stages": stages}))
        return tmp_path / "chain.yaml"

    return write


def make_library(make, compiler):
    objects = " ".join(name.replace(".c", ".o") for name in reversed(LIBRARY))
    make(LIBRARY, f"{compiler} {HARDENED} -c {' '.join(LIBRARY)}", f"ar rcs libx.a {objects}")


@pytest.mark.on_stand_in
def test_a_hardened_archive(make, project, serve, isolation):
    make_library(make, "gcc")
    host = serve(project(["main.c", "libx.a"], isolation=isolation), workers=1)
    first, second = host.client(), host.client()
    assert first.request(b"a21") == b"A 142 7 1"
    assert first.request(b"b1") == b"B 102 8 1"
    assert second.request(b"c0") == b"C 100 7 1"
    first.send(b"a" * 16)
    host.wait_for_log("a buffer overflowed")
    second.send(b"!" * 40)
    host.wait_for_log("a buffer on the stack overflowed")


@pytest.mark.parametrize(
    "compiler", ["clang", "gcc -fPIC", "gcc -fno-pie -fcommon", "gcc -flto -ffat-lto-objects"]
)
def test_other_ways_to_compile(make, project, serve, compiler):
    make_library(make, compiler)
    assert serve(project(["libx.a", "main.c"]), workers=1).client().request(b"a2") == b"A 104 7 1"


def test_each_of_glibcs_own_names_leads_to_a_function(make, project):
    objects = [Relocatable(job().read_bytes()) for job in prebuilt.GLIBC.jobs(NATIVE)]
    names = sorted(name.decode() for file in objects for name in file.defined_globals())
    assert {"__memcpy_chk", "__isoc23_strtol", "stat64"} <= {*names}
    source = "".join(f"extern char {name}[];" for name in names)
    source += f"void *all[] = {{{', '.join(names)}}}; void *answer(void) {{ return all; }}"
    make({"b.c": source}, "gcc -w -fno-builtin -c b.c")
    assert bundle.seal(chains.load(project(["main.c", "b.o"]))).content


def test_a_whole_stage_in_an_archive_without_an_index(make, project, serve):
    make({"b.c": ANSWER}, f"gcc -I{LIBS}/include -c main.c b.c", "ar rcS all.a b.o main.o")
    assert serve(project("all.a"), workers=1).client().request(b"") == b"yes"


def test_archives_may_need_each_other_and_the_stage_comes_first(make, project, serve):
    files = {
        "a.c": "const char *b(void); const char *answer(const char *text) { return b(); }",
        "b.c": "const char *c(void); const char *b(void) { return c(); }",
        "c.c": "extern const char word[]; const char *c(void) { return word; }",
        "theirs.c": 'const char word[] = "theirs";',
        "mine.c": 'const char word[] = "mine";',
    }
    make(files, "gcc -c a.c b.c c.c theirs.c", "ar rc 1.a a.o c.o theirs.o", "ar rc 2.a b.o")
    host = serve(project(["main.c", "2.a", "1.a", "mine.c"]), workers=1)
    assert host.client().request(b"") == b"mine"


SHAPES = """#include <exception>
#include <fwp.h>
#include <stdio.h>
inline int &counter() { static int count = FIRST; return count; }
template <typename T> struct Box { Box(); virtual ~Box() {} T value; };
template <typename T> Box<T>::Box() : value(counter()++) {}
template struct Box<int>;
struct Oops : std::exception { const char *what() const noexcept override { return "oops"; } };
static Box<int> early;
static thread_local Box<int> late;
static void on_message(fwp_msg *msg)
{
    char out[64];
    try {
        throw Oops();
    } catch (const std::exception &error) {
        Box<int> *box = new Box<int>;
        int len = snprintf(out, sizeof out, "%.*s %s %d %d", (int)msg->len, msg->data,
                           error.what(), early.value, box->value + late.value);
        delete box;
        fwp_send(msg->conn, FWP_FORWARD, out, len);
        fwp_open(0, FWP_PAIRS("name", "value"));
    }
}
FWP_STAGE(.on_message = on_message);
"""


@pytest.mark.parametrize("compiler", ["g++", "clang -std=c++17"])
def test_cxx_objects_in_two_stages_keep_their_own_comdat_groups(make, project, serve, compiler):
    command = f"{compiler} {HARDENED} -Wall -Wextra -Werror -I{LIBS}/include -c a.cc"
    make({"a.cc": SHAPES}, f"{command} -DFIRST=10 -o a.o", f"{command} -DFIRST=20 -o b.o")
    host = serve(project("a.o", "b.o"), workers=1)
    assert host.client().request(b">") == b"> oops 10 23 oops 20 43"


def test_watch_sees_a_new_archive(make, project, serve):
    make({"b.c": ANSWER}, "gcc -c b.c", "ar rcs libx.a b.o")
    host = serve(project(["main.c", "libx.a"]), workers=1, options=["--watch"])
    make({"b.c": ANSWER.replace("yes", "no")}, "gcc -c b.c", "ar rcs new.a b.o", "mv new.a libx.a")

    def is_served():
        assert select.select([host.process.stdout], [], [], 6 * TIMEOUT)[0], console(host)
        host.process.stdout.readline()
        return host.client().request(b"") == b"no"

    assert is_served() or is_served()  # `make` saves main.c too


def test_an_archive_on_a_board(make, project, serve, on_board):
    compiler = f"{toolchain.ZIG} clang --target=thumb-linux-musleabi -mcpu=cortex-m4 -O2"
    make({"b.c": ANSWER}, f"{compiler} -c b.c", "ar rcS libx.a b.o")
    assert (
        serve(project(["main.c", "libx.a"]), options=on_board).client(7000).request(b"") == b"yes"
    )


OTHER = "x86_64" if ON_ARM else "aarch64"
BAD_FILES = [
    ("x.o", [f"clang --target={OTHER}-linux-gnu -c b.c -o x.o"], f"compiled for {OTHER}, and"),
    (
        "x.a",
        ["clang --target=i686-linux-gnu -c b.c", "ar rcS x.a b.o"],
        "x.a(b.o): error: this was compiled for 32-bit x86",
    ),
    ("x.o", ["clang --target=arm64-apple-macos -c b.c -o x.o"], "compiled for macOS"),
    ("x.o", ["clang --target=x86_64-windows -c b.c -o x.o"], "compiled for Windows"),
    ("x.so", ["gcc -shared b.c -o x.so"], "is a shared library"),
    ("x.a", ["gcc -shared b.c -o x.a"], "is a shared library"),
    ("x.a", ["gcc -c b.c", "ar rcT x.a b.o"], "thin archive"),
    ("x.o", ["clang -flto -c b.c -o x.o"], "LTO bitcode, not machine code\nCompile it again"),
    ("x.a", ["gcc -flto -c b.c", "ar rcS x.a b.o"], "x.a(b.o): error: this is GCC's LTO"),
    ("x.o", ["gcc -c b.c", "dd if=b.o of=x.o bs=700 count=1"], "object file is truncated"),
    ("x.o", ["gcc -c b.c", "dd if=b.o of=x.o bs=9 count=1"], "object file is truncated"),
    (
        "x.a",
        ["gcc -c b.c", "ar rcs y.a b.o", "dd if=y.a of=x.a bs=700 count=1"],
        "archive is truncated",
    ),
    ("x.o", ["cp b.c x.o"], "not an object file or an archive"),
    ("x.a", ["touch x.a"], "the file is empty"),
]


@pytest.mark.parametrize(("name", "commands", "said"), BAD_FILES, ids=[it[2] for it in BAD_FILES])
def test_a_file_that_cannot_be_linked(make, project, name, commands, said):
    make({"b.c": ANSWER}, *commands)
    message = cli("build", project(["main.c", name]), status=1)
    assert said in message
    assert name in message
    assert len(message.splitlines()) == 2  # the cause, and the fix


BAD_CODE = [
    (
        "g++ -x c++",
        "#include <string>\n#include <iostream>\n"
        'extern "C" const char *answer(const char *text) { std::cout << text; return text; }',
        "x.a(b.o) needs libstdc++",
    ),
    (
        "gcc",
        "#include <unistd.h>\nconst char *answer(const char *text) { return text + fork(); }",
        "x.a(b.o) calls `fork`, which needs an operating system",
    ),
    ("gcc -fsanitize=address", "char answer(char *text) { return *text; }", "without -fsanitize"),
    (
        "gcc",
        'static void *pick(void) { return 0; } void answer(void) __attribute__((ifunc("pick")));',
        "`answer` in x.a(b.o) is an ifunc",
    ),
    (
        "clang -fno-use-init-array",
        "__attribute__((constructor)) void answer(void) {}",
        "which would never run",
    ),
    pytest.param(
        "gcc -fno-pie",
        ANSWER,
        "Compile the prebuilt file again with\n-fPIE",
        marks=pytest.mark.skipif(ON_ARM, reason="unikraft needs x86-64"),
    ),
]


@pytest.mark.parametrize(("compiler", "source", "said"), BAD_CODE, ids=lambda it: it[-24:])
def test_code_that_cannot_work(make, project, compiler, source, said):
    make({"b.c": source}, f"{compiler} -c b.c", "ar rcs x.a b.o")
    with pytest.raises(Mistake) as caught:
        bundle.seal(chains.load(project(["main.c", "x.a"], isolation="auto")))
    assert "error: stage `main` does not link\n" in caught.value.message
    assert said in caught.value.message
    assert "stage1" not in caught.value.message


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    files=st.dictionaries(st.from_regex(r"[a-z][a-z0-9_.]{0,30}", fullmatch=True), st.binary()),
    kind=st.sampled_from(["gnu", "bsd"]),
)
def test_an_archive_gives_back_the_files_that_went_in(tmp_path_factory, files, kind):
    folder = tmp_path_factory.mktemp("archive")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    toolchain.zig("ar", f"--format={kind}", "qcs", "X.a", *files, cwd=folder)
    assert archive.members((folder / "X.a").read_bytes()) == list(files.items())


def test_the_parsers_refuse_damage_or_survive_it(make, tmp_path):
    make({"a.cc": SHAPES}, f"g++ -DFIRST=1 -I{LIBS}/include -c a.cc", "ar rcs x.a a.o")
    whole, elf = (tmp_path / "x.a").read_bytes(), (tmp_path / "a.o").read_bytes()
    rng = random.Random(1)
    for length in rng.sample(range(len(archive.MAGIC) + 1, len(whole) - 1), 300):
        with pytest.raises(Damaged):
            archive.members(whole[:length])
    for length in rng.sample(range(len(elf)), 300):
        with pytest.raises(Damaged):
            Relocatable(elf[:length])

    (section_headers,) = struct.unpack_from("<40xQ", elf)
    start = whole.index(elf)
    places = [range(start + 64), range(start + section_headers, len(whole)), range(len(whole))]
    survivors = 0
    for _ in range(3000):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 4)):
            damaged[rng.choice(rng.choice(places))] = rng.choice([0, 1, 2, 17, 47, 255])
        with suppress(Damaged):
            for member in archive.members(bytes(damaged)):
                parsed = Relocatable(member.content)
                parsed.with_prefix(parsed.defined_globals(), b"stage0.")
                survivors += 1
    assert 0 < survivors < 3000
