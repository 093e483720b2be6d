"""Stages in C++: the standard library, exceptions, and all that a stage in C can use."""

import json
import select
import subprocess
import sys
import time
import urllib.request

import pytest
from hosts import cli
from support import TIMEOUT, console, eventually, line_of

from edgectl._internal.build import bundle, cxx_backtraces, members, toolchain
from edgectl._internal.build import chain as chains
from edgectl._internal.errors import Mistake

LIBRARY = {"source": "standard_library.cpp"}
ANSWERS = {
    "containers": "321",
    "streams": "ff 2.50",
    "unwinding": "unwound 2 are too many",
    "count": "1",
    "thread_local": "tt",
    "regex": "to example/ann",
    "format": "   a|3.142|0xff|1e+100",
    "date": "1971-01-01",
    "path": "/b.txt",
    "file": "absent",
    "from_chars": "1500",
    "rtti": "book",
    "lock": "once",
    "aligned": "0",
    "stoi": "thrown",
    "thread": "thrown",
    "bad_alloc": "thrown",
    "print": "printed",
}


def stage(body, before=""):
    """A stage that replies with the string that `body` returns. `body` is on line 4."""
    return (
        f"#include <fwp.h>\n#include <string>\n{before}\n"
        f"static std::string answer(std::string text) {{ {body} }}\n"
        "FWP_STAGE(.on_message = [](fwp_msg *msg) {\n"
        "    std::string reply = answer({msg->data, msg->data + msg->len});\n"
        "    fwp_reply(msg, reply.data(), reply.size());\n"
        "});\n"
    )


@pytest.fixture
def project(tmp_path):
    """Writes these files, and a chain.yaml with `udp` and then these stages."""

    def write(files, *stages, first="udp", **keys):
        keys = {"name": "app", "listen": f"{first}/7000", "isolation": "process", **keys}
        entries = [{"use": first}, *(stages or [{"source": "a.cpp"}])]
        chain = json.dumps({"pool": {"warm": 1}, **keys, "stages": entries})
        for name, text in {**files, "chain.yaml": chain}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path / "chain.yaml"

    return write


@pytest.mark.on_stand_in
def test_the_standard_library(start):
    host = start(LIBRARY, workers=1)
    first, second = host.client(), host.client()
    for client in (first, second):
        assert {word: client.request(word.encode()).decode() for word in ANSWERS} == ANSWERS
    assert first.request(b"count") == b"2"
    assert first.request(b"random") != second.request(b"random")
    assert abs(int(first.request(b"now").rstrip("µs".encode())) / 1e6 - time.time()) < TIMEOUT
    assert int(first.request(b"steady")) < int(first.request(b"steady"))
    host.wait_for_log("from cout 1.5")
    host.wait_for_log("from cerr")


def test_an_uncaught_exception_is_a_crash_with_its_type_and_where_it_was_thrown(serve, chain):
    host = serve(chain("udp", LIBRARY, isolation="process"), workers=1)
    client = host.client()
    assert client.request(b"count") == b"1"
    client.send(b"uncaught")
    host.wait_for_log("uncaught exception of type shop::SoldOut: 3 are too many")
    backtrace = host.wait_for_log("crashed")["backtrace"]
    assert backtrace[0].startswith("shop::Till::sell(int) at ")
    assert backtrace[0].endswith(line_of("standard_library.cpp", "sell"))
    assert backtrace[-1].endswith(line_of("standard_library.cpp", "on_message"))
    assert not [line for line in backtrace if " at " not in line or "_Z" in line]
    assert client.request(b"count") == b"1"

    client.send(b"throw int")
    host.wait_for_log("uncaught exception of type int")
    host.client().send(b"no such word")
    host.wait_for_log("uncaught exception of type std::out_of_range: map::at")


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "std::__1::vector<int>::at[abi:ne22](unsigned long)",
            "std::vector<int>::at(unsigned long)",
        ),
        (f"Map<Pair<{'a' * 200}> >::operator<(Key<int>)", "Map<...>::operator<(Key<...>)"),
        ("_ZNSt3__112__vformat_toB9nee220108INS_20back_insert", "std::__vformat_to<...>"),
        ("_ZL5twiceITkNSt3__18integralEiET_S1_", "twice<...>"),
        ("a" * 200, "a" * 200),
    ],
)
def test_a_long_name_leaves_room_for_its_line(name, short):
    assert cxx_backtraces.shortened(f"{name} at a.cpp:1") == f"{short} at a.cpp:1"


def test_an_exception_in_a_constructor_fails_the_build(project):
    path = project({"a.cpp": stage("return text;", 'static int n = std::stoi("x");')})
    said = cli("build", path, status=1)
    assert "uncaught exception of type std::invalid_argument: stoi" in said
    assert "a.cpp:3" in said


SHARED_NAMES = """#include <cstdlib>
#include <fwp.h>
#include <stdexcept>
#include <string>
inline int &counter() { static int count = FIRST; return count; }
template <typename T> struct Box { Box(); virtual T get() { return value; } T value; };
template <typename T> [[gnu::noinline]] Box<T>::Box() : value(FIRST) {}
template struct Box<int>;
static int allocations;
#if FIRST == 1
void *operator new(size_t size) { return allocations++, malloc(size); }
#endif
static void on_message(fwp_msg *msg)
{
    std::string text(msg->data, msg->data + msg->len);
    if (text.starts_with("throw") && FIRST == 5)
        throw std::runtime_error("from the second");
    try {
        throw std::runtime_error(std::to_string(counter()++) + std::to_string(Box<int>().get()));
    } catch (const std::exception &error) {
        text = text + " " + error.what() + (allocations ? " own" : " usual");
    }
    try {
        fwp_send(msg->conn, FWP_FORWARD, text.data(), text.size());
    } catch (...) {
        fwp_reply(msg, "caught", 6);
    }
}
FWP_STAGE(.on_message = on_message, .on_init = [] {});
"""


def test_two_stages_of_a_group_share_neither_symbols_nor_exceptions(project, serve):
    stages = [{"source": "a.cc", "define": {"FIRST": first}} for first in (1, 5)]
    path = project({"a.cc": SHARED_NAMES}, *stages, {"use": "echo"})
    host = serve(path, workers=1)
    assert "warning" not in console(host)
    client = host.client()
    assert client.request(b">") == b"> 11 own 55 usual"
    assert client.request(b">") == b"> 21 own 65 usual"
    client.send(b"throw")
    host.wait_for_log("uncaught exception of type std::runtime_error: from the second")


def test_constructors_run_in_the_order_of_source_and_have_a_large_heap(project, serve):
    files = {
        "a.cpp": stage("return order.substr(1 << 20);", "extern std::string order;"),
        "z.cpp": "#include <string>\nstd::string order(1 << 20, ' '); auto &z = order += 'z';",
        "b.cpp": "#include <string>\nextern std::string order; auto &b = order += 'b';",
    }
    path = project(files, {"source": ["a.cpp", "z.cpp", "b.cpp"]})
    assert serve(path, workers=1).client().request(b"") == b"zb"


def test_an_exception_passes_through_the_stages_own_c(project, serve):
    body = "try { call([] { throw 5; }); } catch (int n) { return WORD + std::to_string(n); }"
    files = {
        "a.cpp": "#include <call.hpp>\n" + stage(body + " return text;"),
        "call.c": "void call(void (*function)(void)) { function(); }",
        "headers/call.hpp": 'extern "C" void call(void (*function)());',
    }
    entry = {"source": ["a.cpp", "call.c"], "include": "headers", "define": {"WORD": "got "}}
    assert serve(project(files, entry), workers=1).client().request(b"") == b"got 5"


def test_http(project, serve):
    source = """#include <fwp.h>
    #include <string>
    FWP_STAGE(.on_message = [](fwp_msg *msg) {
        std::string path = fwp_request(msg).path;
        fwp_respond(msg->conn, 200, FWP_PAIRS("X-Path", path.c_str()), "hi", 2);
    });"""
    path = project({"a.cpp": source}, {"use": "http"}, {"source": "a.cpp"}, first="tcp")
    host = serve(path, workers=1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{host.address}:7000/there", timeout=TIMEOUT) as response:
        assert (response.headers["X-Path"], response.read()) == ("/there", b"hi")


def test_a_service_whose_fields_are_keywords(project, serve):
    proto = """syntax = "proto3";
    service Counter { rpc Add(Pair) returns (Pair); }
    message Pair { uint32 class = 1; uint32 new = 2; }"""
    source = """#include "a.pb.h"
    const char *Counter_Add(const Pair *request, Pair *reply)
    {
        reply->new_ = request->class_ + request->new_;
        return nullptr;
    }
    FWP_STAGE(.on_message = Counter_dispatch);"""
    path = project({"a.cpp": source, "a.proto": proto}, {"source": "a.cpp", "service": "a.proto"})
    service = chains.load(path).stages[-1].service
    add = service.find("Counter.Add")
    request = b"Counter.Add\n" + service.encode(add, {"class": 2, "new": 3})
    reply = serve(path, workers=1).client().request(request)
    assert service.result(add, reply)["new"] == 5


def test_sanitize_covers_the_language_and_the_library(project, serve):
    before = "[[gnu::noinline]] static int sign(int n) { if (n > 6) return 1; }"
    body = 'return std::to_string(text == "return" ? sign(text.size()) : text[text.size() + 1]);'
    host = serve(project({"a.cpp": stage(body, before)}), workers=1, options=["--sanitize"])
    host.client().send(b"return")
    assert host.wait_for_log("end of a function")["backtrace"][1].endswith("a.cpp:3")
    host.client().send(b"index")
    host.wait_for_log("string index out of bounds")


def test_watch_sees_a_header_change(project, serve, tmp_path):
    source = '#include "word.hpp"\n' + stage("return word;")
    path = project({"a.cpp": source, "word.hpp": 'auto word = "one";'})
    host = serve(path, workers=1, options=["--watch"])
    assert host.client().request(b"") == b"one"
    (tmp_path / "word.hpp").write_text('auto word = "two";')
    assert select.select([host.process.stdout], [], [], 6 * TIMEOUT)[0], console(host)
    assert host.client().request(b"") == b"two"


def test_the_starter_passes_its_own_test(tmp_path):
    cli("init", tmp_path / "my-app", "--lang", "cpp")
    assert (tmp_path / "my-app/my-app.cpp").exists()
    command = [sys.executable, "-m", "pytest", "-q", "my-app"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "1 passed" in done.stdout
    assert "'c', 'cpp'" in cli("init", tmp_path / "other", "--lang", "cobol", status=2)


def test_the_starter_names_a_missing_setting(tmp_path):
    cli("init", tmp_path / "app", "--lang", "cpp")
    path = tmp_path / "app/chain.yaml"
    path.write_text(path.read_text().replace("greeting:", "greting:"))
    assert "`greeting` is not set" in cli("build", path, status=1)


def test_a_stage_gets_only_the_parts_of_the_library_that_it_needs(project, monkeypatch):
    asked = []
    choose = members._choose

    def noting(files, compile_library):
        return choose(files, lambda it: asked.append(it.name) or compile_library(it))

    monkeypatch.setattr(members, "_choose", noting)
    unique = f"int unique{time.time_ns()};\n"  # so that no choice is in the cache
    plain = '#include <fwp.h>\nFWP_STAGE(.on_message = [](fwp_msg *m) { fwp_reply(m, "a", 1); });'
    bundle.seal(chains.load(project({"a.cpp": unique + plain})))
    assert asked == []
    bundle.seal(chains.load(project({"a.cpp": unique + stage("return text + text;")})))
    assert asked == ["the unwinder", "the C++ library's core"]


def test_a_rebuild_only_preprocesses_and_no_path_is_in_the_bundle(project, monkeypatch, tmp_path):
    path = project({"a.cpp": stage("return text + text;")})
    first, calls, zig = bundle.seal(chains.load(path)), [], toolchain.zig
    monkeypatch.setattr(toolchain, "zig", lambda *a, **k: calls.append(a) or zig(*a, **k))
    assert bundle.seal(chains.load(path)) == first
    assert [call for call in calls if "-E" not in call] == []
    for folder in (tmp_path, sys.prefix):
        assert str(folder).encode() not in first.content


def test_a_c_function_that_is_declared_as_cxx(project):
    files = {
        "a.cpp": stage("return help();", "char *help();"),
        "b.c": "char *help(void) { return 0; }",
    }
    with pytest.raises(Mistake, match=r'(?s)symbol: help\(\).*a.cpp:4.*extern "C"'):
        bundle.seal(chains.load(project(files, {"source": ["a.cpp", "b.c"]})))


def test_it_builds_for_arm(project):
    path = project({"a.cpp": stage("try { throw 1; } catch (int) { return text + text; }")})
    assert json.loads(cli("build", path, "--arch", "aarch64", "--json"))["digest"]


def test_a_board_has_strings_and_containers(project, serve, on_board):
    before = 'static std::vector<std::string> words{"first"};'
    body = (
        'if (text == "throw") return words.at(9);'
        "words.push_back(*std::make_shared<std::string>(text));"
        "std::unique_ptr<char[]> large(new (std::nothrow) char[1 << 20]);"
        "static char *volatile seen; seen = large.get();"
        "return words[0] + words.back() + std::to_string(words.size() + bool(seen));"
    )
    path = project({"a.cpp": "#include <memory>\n#include <vector>\n" + stage(body, before)})
    host = serve(path, options=on_board)
    for _ in range(2):
        assert host.client(7000).request(b" and a long second ") == b"first and a long second 2"
    host.client(7000).send(b"throw")
    eventually(lambda: "out_of_range" in console(host))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("throw 1;", "On a board, C++ has no exceptions"),
        ("std::ostringstream out; out << 1; return out.str();", "but no streams"),
    ],
)
def test_what_a_board_lacks_is_refused_by_name(project, body, said):
    path = project({"a.cpp": "#include <sstream>\n" + stage(body)})
    assert said in cli("build", path, "--board", "mps2-an386", status=1)
