"""The bundle of a program that has no image. Its files are tried on Linux, in bubblewrap."""

import json
import os
import py_compile
import random
import shutil
import stat
import sys
import time
from pathlib import Path

import pytest
from hosts import certificate, cli
from program_bundles import Built, refusal, write_chain, write_files
from support import ON_ARM, need, tool

from edgectl._internal import daemon
from edgectl._internal.build import bundle, chain
from edgectl._internal.build.programs import elf_files, packing, root
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.targets import AARCH64
from edgectl._internal.errors import Mistake
from edgectl.testing import Host, HostError

PYTHON = Path("/usr/bin/python3")  # Debian's
MAIN = '#include <stdio.h>\nint answer(void);\nint main(void) { printf("%d", answer()); }'


@pytest.fixture(autouse=True)
def _on_x86_64():
    need(not ON_ARM, "programs need x86-64", obtainable=False)


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app").mkdir()
    return tmp_path / "app"


@pytest.fixture
def run(tmp_path):
    return lambda folder: Built(folder).run_on_linux(tmp_path / "root")


def compile_c(output, source, *flags, compiler="gcc"):
    need(shutil.which(compiler), f"{compiler} is not installed")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_suffix(".c").write_text(source)
    tool(compiler, "-o", output, output.with_suffix(".c"), *flags)
    output.with_suffix(".c").unlink()
    return output


def library(path, source="int answer(void) { return 42; }", *flags, **more):
    return compile_c(path, source, "-shared", "-fPIC", f"-Wl,-soname,{path.name}", *flags, **more)


def packing_all(app, **more):
    return write_chain(app, **{"program": "/bin/true", "files": {"/app": "."}, **more})


# ---- The manifest ----


def test_the_settings_tell_the_layer_all_that_chain_yaml_says(app):
    backends = {
        "db": "tcp://db.example:5432",
        "db2": "tcp://db.example:5433",
        "near": "tcp://localhost:81",
        "odd": "tcp://198.18.0.1:82",
    }
    write_chain(
        app,
        {"backends": backends},
        program="true 'a b' $HOME",
        port=8000,
        env={"MODE": "no", "TOKEN": {"secret": "api-token"}},
        warm_up=["/", {"path": "/q?a=b", "times": "2k"}],
        start_timeout="1m",
    )
    built = Built(app)
    assert (built.manifest["format"], built.manifest["abi"]) == (3, 2)
    assert [list(it["images"]) for it in built.manifest["groups"]] == [["x86_64-sandbox"]] * 2
    assert built.group["memory"] == 512 << 20
    assert built.group["program"]["start_timeout_ns"] == 60 * 10**9
    assert (built.stage["name"], built.stage["takes"]) == ("true", "stream")
    assert built.stage["secrets"] == {"env.TOKEN": "api-token"}
    assert built.listed("arg") == ["true", "a b", "$HOME"]
    assert built.environment().keys() == {"HOME", "MODE", "PATH"}
    assert built.listed("warm_up") == ["1 /", "2000 /q?a=b"]
    words = [built.settings[key] for key in ("env.MODE", "cwd", "uid", "port", "protocols")]
    assert words == ["no", "/", "1000", "8000", "tcp"]

    lines = built.nodes["/etc/hosts"].data.decode().splitlines()
    addresses = {name: line.split()[0] for line in lines[::-1] for name in line.split()[1:]}
    routes = [entry.split() for entry in built.listed("backend")]

    def backend_at(host, port):
        address = addresses.get(host, host)
        return next(
            (it[2] for it in routes if it[0] == address and it[1] in (str(port), "0")), None
        )

    assert [backend_at("db.example", port) for port in (5432, 5433, 80)] == ["db", "db2", None]
    assert [backend_at(name, 1) for name in backends] == list(backends)
    assert [backend_at("localhost", port) for port in (81, 82)] == ["near", None]
    assert [backend_at("198.18.0.1", port) for port in (82, 5432)] == ["odd", None]


def test_after_udp_a_program_gets_datagrams(app):
    built = Built(write_chain(app, {"listen": "udp/53"}, ["udp"], program="/bin/true"))
    assert (built.stage["takes"], built.settings["protocols"]) == ("datagram", "udp")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"before": ["tcp", "http"]}, "Remove `http`"),
        ({"before": []}, "Put `- use: tcp` before it"),
        ({"top": {"isolation": "firecracker"}}, "`isolation: firecracker` cannot run a program"),
        ({"top": {"stages": [{"program": "true"}, {"use": "echo"}]}}, "must be the last stage"),
        ({"top": {"stages": [{"use": "tcp", "port": 1}]}}, "`port` is only for a stage with"),
        ({"top": {"listen": "udp/53"}, "before": ["udp"], "warm_up": "/"}, "has no TCP port"),
        ({"use": "echo"}, "exactly one of"),
        ({"group": "main"}, "a group of its own"),
        ({"with": {"a": "b"}}, "or variables in `env`"),
        ({"program": []}, "names no program"),
        ({"program": "a && b"}, "`&&` needs a shell"),
        ({"program": "a 'b"}, "no closing quotation"),
        ({"program": "/no/such"}, "the program `/no/such` does not exist"),
        ({"program": "no-such"}, "`no-such` is in no folder of its PATH"),
        ({"program": ["/bin/echo hi"]}, "put commas between them"),
        ({"program": "PORT=80 /bin/true"}, "set variables in `env`"),
        ({"command": "/bin/true"}, "Did you mean `program`?"),
        ({"cpu_limit": "5s"}, "Move it to the top level"),
        ({"warm_up": [{"path": "/", "method": "POST"}]}, "A warm-up is a GET"),
        ({"program": "/etc/passwd"}, "`/etc/passwd` is not executable"),
        (
            {"program": str(PYTHON)},
            "without its standard library\nAdd it under `files`, as `/usr/lib/",
        ),
        ({"files": {"app": "."}}, "not an absolute path"),
        ({"files": {"/a/../b": "."}}, "has `..` in it"),
        ({"files": {"/a": ".", "/a/": "."}}, "given twice"),
        ({"files": ["."]}, "must be a map"),
        ({"files": {"/a": "missing"}}, "no file or folder `missing`"),
        ({"files": {"/a": "/dev/null"}}, "neither a file nor a folder"),
        ({"files": {"/": "chain.yaml"}}, "such as `/chain.yaml`"),
        ({"files": {"/a": "chain.yaml", "/a/b": "."}}, "is needed as a folder"),
        ({"files": {"/proc/a": "."}}, "a folder that edgectl supplies"),
        ({"files": {f"/{'a' * 256}": "."}}, "is too long"),
        ({"env": {"A=B": "c"}}, "not a variable's name"),
        ({"env": {"A": ["b"]}}, "neither text nor a secret"),
        ({"env": {"A": "x" * 70_000}}, "larger than 64 KiB"),
        ({"warm_up": ["/ HTTP/1.1\r\nX: y"]}, "not a path that can be requested"),
        ({"warm_up": [{"times": 2}]}, "`path` is missing\nWrite it like `warm_up:"),
        ({"user": "alice"}, "the user `alice` is not in"),
        ({"port": 0}, "out of range"),
    ],
    ids=lambda it: it[:30] if isinstance(it, str) else "",
)
def test_a_mistake_is_named(app, keys, said):
    message = refusal(write_chain(app, **{"program": "/bin/true", **keys}))
    assert said in message
    assert message.startswith(f"{app}/chain.yaml:")


def test_options_that_cannot_apply_to_a_program_are_refused(app):
    loaded = chain.load(packing_all(app))
    for options, said in (
        ({"targets": [AARCH64]}, "programs run only on x86-64"),
        ({"sanitize": True}, "--sanitize is for `source` stages"),
        ({"debug": True}, "--debug is for `source` stages"),
    ):
        with pytest.raises(Mistake, match=said):
            bundle.seal(loaded, **options)
    assert "a board cannot run a program" in cli("build", app, "--board", "mps2-an386", status=1)


def test_check_reads_the_files(app):
    assert cli("check", packing_all(app)).endswith("ok: default/test: tcp | true\n")
    assert "does not exist" in cli("check", packing_all(app, program="./gone"), status=1)


# ---- Programs and libraries ----


def test_python_runs_with_its_bytecode_and_its_plug_ins(app, run):
    real = PYTHON.resolve()
    stdlib = f"/usr/lib/{real.name}"
    script = """#!/usr/bin/env python3
import importlib.machinery, socket, sys
importlib.machinery.SourceFileLoader.source_to_code = lambda *_: sys.exit("it compiles again")
import getpass, json, sqlite3, ssl
print(sys.executable, getpass.getuser(), socket.gethostbyname("db"))
"""
    write_files(app, {"serve": script})
    (app / "serve").chmod(0o700)
    write_chain(
        app,
        {"backends": {"db": "tcp://192.0.2.1:1"}},
        program="./serve",
        files={"/app": ".", stdlib: stdlib},
        exclude=[f"{stdlib}/test", f"{stdlib}/config-*"],
    )
    assert run(app) == f"{PYTHON} app 198.18.0.1\n"
    nodes = Built(app).nodes
    assert nodes[str(PYTHON)].data == real.name.encode()
    assert nodes["/lib"].data == b"usr/lib"
    assert "/usr/lib/x86_64-linux-gnu/libgcc_s.so.1" in nodes
    assert not any("/config-3" in path for path in nodes)


def virtual_environment(folder):
    """Makes one with a package, and with a script as pip would write it. Returns Python's files."""
    tool(PYTHON, "-m", "venv", "--without-pip", folder)
    name = PYTHON.resolve().name
    write_files(folder, {f"lib/{name}/site-packages/package.py": "print('imported')"})
    write_files(folder, {"bin/serve": f"#!{folder}/bin/python3\nimport package"})
    (folder / "bin/serve").chmod(0o755)
    return {f"/usr/lib/{name}": f"/usr/lib/{name}"}


@pytest.mark.parametrize("program", ["venv/bin/serve", "{app}/venv/bin/python -m package"])
def test_a_virtual_environment_works_wherever_it_is_packed(app, run, program):
    files = {"/app": ".", **virtual_environment(app / "venv")}
    write_chain(app, program=program.format(app=app), files=files)
    assert run(app) == "imported\n"


def test_a_virtual_environment_that_is_not_packed_is_pointed_out(app, run, tmp_path):
    files = {"/app": ".", **virtual_environment(app / ".venv")}
    for program in (".venv/bin/serve", f"{app}/.venv/bin/python"):
        said = refusal(write_chain(app, program=program, files=files))
        assert "Add `/app/.venv: .venv` under `files`" in said
    virtual_environment(other := tmp_path / "other")
    said = refusal(write_chain(app, program=f"{other}/bin/serve", files=files))
    assert f"as `{other}: {other}`" in said
    write_chain(app, program=".venv/bin/serve", files=files | {"/app/.venv": ".venv"})
    assert run(app) == "imported\n"


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_libraries_beside_a_program_move_with_it(app, run, tmp_path, tags):
    build = tmp_path / "build"
    inner = library(build / "lib/deep/libinner.so", "int inner(void) { return 42; }")
    # An RPATH serves the libraries' needs too, and a RUNPATH does not.
    own_path = ["-Wl,-rpath,${ORIGIN}/deep"] if tags == "--enable-new-dtags" else []
    source = "int inner(void);\nint answer(void) { return inner(); }"
    outer = library(build / "lib/libouter.so.1.2", source, inner, *own_path)
    paths = "$ORIGIN/../lib" if own_path else "$ORIGIN/../lib:$ORIGIN/../lib/deep"
    compile_c(build / "bin/server", MAIN, outer, f"-Wl,{tags},-rpath,{paths}")
    files = {"/srv/bin/server": str(build / "bin/server")}
    assert run(write_chain(app, program="/srv/bin/server", files=files)) == "42"
    assert Built(app).under("/srv") == {"bin/server", "lib/libouter.so.1.2", "lib/deep/libinner.so"}


def test_the_loader_finds_libraries_in_the_folders_of_ld_so_conf(app, run):
    names = ["libanswer.so.10", "libanswer.so.9", "libanswer2.so", "libanswer-b.so", "libz9.so"]
    paths = [library(app / "libs" / names[0])]
    paths += [library(app / "libs" / name, "") for name in names[1:]]
    compile_c(app / "server", MAIN, "-Wl,--no-as-needed", *paths)
    files = {"/server": "server", "/usr/local/lib": "libs"}
    assert run(write_chain(app, program="/server", files=files)) == "42"


def test_a_folder_in_place_of_this_machine_s_link_still_gets_the_libraries(app, run):
    write_files(app, {"note": ""})
    assert run(write_chain(app, program="/bin/echo ok", files={"/lib/note": "note"})) == "ok\n"
    assert stat.S_ISDIR(Built(app).nodes["/lib"].mode)


def test_an_entry_at_its_own_path_keeps_the_links_to_it(app, run):
    write_files(app, {"start": "#!/bin/sh\nexec /bin/echo ok\n"})
    (app / "start").chmod(0o755)
    files = {"/start": "start", "/bin/echo": "/bin/echo", "/bin/sh": "/bin/sh"}
    assert run(write_chain(app, program="/start", files=files)) == "ok\n"
    assert Built(app).nodes["/usr/bin/sh"].data == b"dash"


def test_a_musl_program_runs(app, run, tmp_path):
    needed = library(tmp_path / "libs/libanswer.so", compiler="musl-gcc")
    compile_c(app / "server", MAIN, needed, compiler="musl-gcc")
    environment = {"LD_LIBRARY_PATH": str(needed.parent)}
    assert run(packing_all(app, program="./server", env=environment)) == "42"
    assert not any("libc.so.6" in path for path in Built(app).nodes)


def test_a_missing_library_stops_a_program_but_not_a_plug_in(app, tmp_path, capsys):
    gone = library(tmp_path / "libgone.so.1")
    compile_c(app / "server", MAIN, gone)
    said = refusal(packing_all(app, program="./server"))
    assert "`/app/server` needs the library `libgone.so.1`, which this machine lacks" in said

    (app / "server").unlink()
    library(app / "plug.so", "", "-Wl,--no-as-needed", gone, "-lm")
    assert "/usr/lib/x86_64-linux-gnu/libm.so.6" in Built(packing_all(app)).nodes
    assert "warning: `/app/plug.so` needs `libgone.so.1`" in capsys.readouterr().err


def test_a_program_cannot_name_a_private_file_as_its_library_or_loader(app, tmp_path):
    private = tmp_path / "private"
    linked = library(tmp_path / "libother.so", "int answer(void);", f"-Wl,-soname,{private}")
    private.write_text("a password")
    library(app / "plug.so", "", "-Wl,--no-as-needed", linked)
    compile_c(app / "other", "int main(void) {}", f"-Wl,--dynamic-linker,{private}")
    assert b"a password" not in Built(packing_all(app)).bundle.content
    assert "needs the loader" in refusal(packing_all(app, program="./other"))


def test_a_link_cannot_pass_a_private_file_off_as_musl_s_list_of_folders(app, tmp_path):
    (private := tmp_path / "private").write_text("a password")
    library(app / "lib/ld-musl-x86_64.so.1")
    loader = "-Wl,--dynamic-linker,/app/lib/ld-musl-x86_64.so.1"
    compile_c(app / "other", "int main(void) {}", loader)
    (app / "etc").mkdir()
    (app / "etc/ld-musl-x86_64.path").symlink_to(private)
    assert b"a password" not in Built(packing_all(app)).bundle.content


def test_a_link_cannot_pass_a_private_file_off_as_one_of_node_s_modules(app, tmp_path):
    write_files(tmp_path, {"private/settings.js": "a password"})
    names = 'char *names[] = {"NODE_OPTIONS", "/usr/share/nodejs/made-up/settings.js"};'
    library(app / "node", names)
    (app / "made-up").symlink_to(tmp_path / "private")
    built = Built(packing_all(app, files={"/usr/share/nodejs": "."}))
    assert "/.edgectl/node.cjs" in built.nodes
    assert b"a password" not in built.bundle.content


def with_bytes(content, offset, new):
    return content[:offset] + new + content[offset + len(new) :]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda elf: with_bytes(elf, 18, b"\xb7\0"), "is a program for 64-bit Arm"),
        (lambda elf: with_bytes(elf, 16, b"\1\0"), "an ELF file, but not a program"),
        (lambda elf: elf[:5000], "a damaged ELF file"),
        (lambda _: b"MZ\x90\0", "a program for Windows"),
        (lambda _: b"#!/bin/sh\r\n", "ends with a carriage return"),
        (lambda _: b"#!/no/such\n", "is a script, and the program `/no/such` does not exist"),
        (lambda _: b"#!/app/server\n", "leads only to other scripts"),
        (lambda _: b"print(1)\n", "neither a program nor a script"),
        (lambda _: b"#!\n", "names no interpreter"),
    ],
    ids=lambda it: it[:20] if isinstance(it, str) else "",
)
def test_a_file_that_cannot_run_is_named(app, make, said):
    write_files(app, {"server": make(Path("/bin/true").read_bytes())})
    (app / "server").chmod(0o755)
    assert said in refusal(packing_all(app, program="./server"))


def test_the_elf_reader_agrees_with_readelf():
    for path in ("/bin/ls", PYTHON, "/usr/lib/x86_64-linux-gnu/libssl.so.3"):
        elf = elf_files.parse(Content.of(Path(path).read_bytes()))
        lines = tool("readelf", "-dW", path).splitlines()
        needed = [line.partition("[")[2].rstrip("]") for line in lines if "(NEEDED)" in line]
        assert needed
        assert list(elf.needed) == needed


def test_any_damage_to_an_elf_file_is_survived(tmp_path):
    flags = ("-Wl,--no-as-needed,-rpath,$ORIGIN,-z,noseparate-code,-z,norelro", "-lm", "-s")
    whole = compile_c(tmp_path / "a", "int main(void) {}", *flags).read_bytes()
    words = [b"\0" * 8, b"\xff" * 8, b"\xff" * 7 + b"\x7f", b"\1", b"\2", b"\3", b"\x1d"]
    chance, outcomes = random.Random(int(os.environ.get("FUZZ_SEED", 1))), set()
    for _ in range(int(os.environ.get("FUZZ_RUNS", 800))):
        content = whole[: chance.choice([len(whole)] * 9 + [chance.randrange(len(whole))])]
        for _ in range(chance.randrange(1, 30)):
            word = chance.choice([*words, chance.randbytes(2)])
            content = with_bytes(content, chance.randrange(0, len(whole) // 2, 4), word)
        try:
            outcomes.add(elf_files.parse(Content.of(content)))
        except elf_files.Damaged:
            outcomes.add(None)
    assert None in outcomes
    assert len(outcomes) > 10


# ---- Files ----


def test_what_is_private_or_derived_is_left_out(app, tmp_path):
    pair = certificate(app, "site")
    left_out = [
        ".env",
        ".git/config",
        "sub/.hidden",
        "__pycache__/a.cpython-311.pyc",
        "token",
        "a.log",
    ]
    write_files(app, dict.fromkeys([*left_out, "a.py", "sub/b", ".well-known/c"], "text"))
    write_files(tmp_path / "outside", {".kept": ""})
    os.link(app / "site.key", app / "sub/same-key")
    os.mkfifo(app / "pipe")
    (app / "link").symlink_to("/etc/shadow")
    files = {"/app": ".", "/app/.well-known": ".well-known", "/out": str(tmp_path / "outside")}
    program = {"program": "/bin/true", "files": files, "exclude": "/app/*.log"}
    write_chain(app, {"stages": [{"use": "tcp"}, {"use": "tls", "with": pair}, program]})

    first = Built(app, secret_files=[app / "token"])
    kept = {"a.py", "sub/b", ".well-known/c", "link", "chain.yaml", "site.crt"}
    assert (first.under("/app"), first.under("/out")) == (kept, {".kept"})
    assert first.nodes["/app/link"].data == b"/etc/shadow"
    assert first.settings["cwd"] == "/app"
    first.bundle.write(app / "any name")
    assert Built(app, secret_files=[app / "token"]).bundle.digest == first.bundle.digest

    packing_all(app, files={"/token": "token"})
    assert "one of the chain's secret files" in refusal(app, secret_files=[app / "token"])


def test_a_link_into_a_dot_folder_is_pointed_out(app, capsys):
    write_files(app, {".store/a": ""})
    (app / "a").symlink_to("./.store/a")
    Built(packing_all(app))
    assert "the link `/app/a` leads to a dot-file" in capsys.readouterr().err
    Built(packing_all(app, files={"/app": ".", "/app/.store": ".store"}))
    assert "warning" not in capsys.readouterr().err


def test_a_file_of_variables_that_is_left_out_is_pointed_out(app, capsys):
    write_files(app, {".env": "A=1", "node_modules/a/.env": "B=1"})
    Built(packing_all(app))
    assert capsys.readouterr().err.count("will not find") == 1
    Built(packing_all(app, exclude=["/app/.env"]))
    Built(packing_all(app, files={"/app": ".", "/app/.env": ".env"}))
    assert "will not find" not in capsys.readouterr().err


def test_a_private_key_is_packed_only_by_name(app):
    (app / "keys").mkdir()
    key = Path(certificate(app / "keys", "a")["key"])
    key.write_bytes(b"\n" * ((1 << 20) - 10) + key.read_bytes())  # across two reads
    assert "`keys/a.key` holds a private key" in refusal(packing_all(app))
    assert "no file or folder `b`" in refusal(packing_all(app, allow_private_keys="b"))
    for allowed in ("keys/a.key", "keys"):
        assert "keys/a.key" in Built(packing_all(app, allow_private_keys=allowed)).under("/app")
    assert "/key" in Built(packing_all(app, files={"/key": "keys/a.key"})).nodes


def test_a_bundle_depends_on_no_path_date_or_umask(app, tmp_path):
    def build(folder, when, mode):
        write_files(
            folder, {"app/a": "one", "app/b/c": "two", "lib/m.py": "x = 1", "lib/old.py": ""}
        )
        for path in folder.rglob("*"):
            path.chmod(mode | 0o700 if path.is_dir() else mode)
            os.utime(path, (when, when))
        for name in ("m.py", "old.py"):
            by_time = py_compile.PycInvalidationMode.TIMESTAMP
            py_compile.compile(folder / "lib" / name, dfile=name, invalidation_mode=by_time)
        os.utime(folder / "lib/old.py", (when + 5, when + 5))
        return Built(packing_all(folder / "app", files={"/app": ".", "/opt": "../lib"}))

    first = build(tmp_path / "first", 10**9, 0o644)
    assert build(tmp_path / "second", time.time(), 0o600).bundle.content == first.bundle.content
    cached = f"__pycache__/m.{sys.implementation.cache_tag}.pyc"
    assert first.under("/opt") == {"m.py", "old.py", cached}
    in_header = int.from_bytes(first.nodes[f"/opt/{cached}"].data[8:12], "little")
    assert in_header == first.nodes["/opt/m.py"].mtime
    assert first.nodes["/app/a"].mtime != first.nodes["/app/b/c"].mtime < time.time()


def test_an_edit_changes_one_small_layer_and_equal_files_are_stored_once(app, tmp_path):
    large, package = (random.Random(seed).randbytes(100_000) for seed in (1, 2))
    write_files(tmp_path / "data", {"small": "x", "large": large, "copy": large})
    write_files(app, {"a": "one", "node_modules/p/index.js": package})
    before = Built(packing_all(app, files={"/app": ".", "/data": "../data"}))
    write_files(app, {"a": "two", "again": large})  # of the same size, and at once
    after = Built(app)
    [changed] = set(after.layers) - set(before.layers)
    assert len(after.blob(changed)) < 1000
    assert after.nodes["/app/a"].data == b"two"
    assert after.nodes["/app/again"].data == large
    assert after.bundle.content.count(large) == 1


def test_a_file_that_changes_during_the_build_is_noticed(app, tmp_path):
    sealed = Built(packing_all(write_files(app, {"a": "one"}))).bundle
    time.sleep(0.02)
    write_files(app, {"a": "two"})
    with pytest.raises(Mistake, match="a: error: it changed during the build"):
        sealed.write(tmp_path / "a.bundle")


def test_the_limits_hold(app, monkeypatch):
    with (app / "huge").open("wb") as file:
        file.truncate(root.MAX_BYTES + 1)
    assert "larger than 4 GiB" in refusal(packing_all(app))
    (app / "huge").unlink()
    (app / ("d/" * root.MAX_DEPTH)).mkdir(parents=True)
    assert "over 128 folders deep" in refusal(app)
    monkeypatch.setattr(root, "MAX_NODES", 20)
    assert "more than 20 files" in refusal(app)


def test_the_cache_keeps_only_a_chain_s_newest_bundles(app):
    name, paths = os.urandom(8).hex(), []
    for number in range(5):
        write_files(app, {"a": str(number)})
        paths.append(Built(packing_all(app, top={"name": name})).bundle.write(None))
        os.utime(paths[-1], (number, number))
    assert [path.exists() for path in paths] == [False, False, True, True, True]


# ---- The host's side ----


def test_only_a_bundle_with_a_program_may_be_large(app, tmp_path):
    sealed = Built(packing_all(app)).bundle
    plain = bundle.seal(chain.load(write_chain(tmp_path / "plain", use="echo")))
    for each in (sealed, plain):
        with each.write(tmp_path / each.digest).open("ab") as file:
            file.truncate(513 << 20)  # a tar file may end with any number of zeros
    assert daemon.describe(tmp_path / sealed.digest)["digest"] == sealed.digest
    with pytest.raises(Mistake, match="larger than 512 MiB, and has no program"):
        daemon.describe(tmp_path / plain.digest)


def test_a_program_s_files_cannot_be_multiplied(app, tmp_path):
    built = Built(packing_all(write_files(app, {"a": bytes(30 << 20)})))
    layer = built.layers[-1]

    def refusal_of(layers):
        layout = bundle.Layout()
        for blob in built.bundle.blobs.values():
            layout.layer("any", blob)
        sliced = layout.layer("slices+json", json.dumps([[layer, 0, 1 << 20]] * 2).encode())
        built.group["program"]["layers"] = [it or sliced for it in layers]
        with pytest.raises(Mistake) as refused:
            daemon.describe(layout.close(built.manifest).write(tmp_path / "a.bundle"))
        return refused.value.message

    assert "files take over 5 GiB" in refusal_of([layer] * packing.MAX_LAYERS)
    assert "more than 200 layers" in refusal_of([layer] * (packing.MAX_LAYERS + 1))
    assert "may not have slices" in refusal_of([None])

    write_files(tmp_path, {"quotas.yaml": "every_tenant: {memory: 16MiB}"})
    with pytest.raises(HostError, match=r"its program's files take \d+ MiB, more than its tenant"):
        Host(app, options=["--quotas", str(tmp_path / "quotas.yaml")])


def test_inspect_shows_a_program_but_no_variable_s_value(app, tmp_path):
    environment = {"MODE": "private", "TOKEN": {"secret": "api-token"}}
    packing_all(app, program=["/bin/true", "a b\x1b"], env=environment, warm_up=["/"])
    write_files(app, {"token": "sesame"})
    said = cli("build", app, "-o", tmp_path / "a.bundle", "--secret", f"api-token={app}/token")
    assert "the program was not started, since a build has no secrets (api-token)" in said
    assert "a build without this --secret would pack it" in cli.said
    assert b"sesame" not in (tmp_path / "a.bundle").read_bytes()
    rows = [" ".join(line.split()) for line in cli("inspect", tmp_path / "a.bundle").splitlines()]
    expected = ["program /bin/true 'a b\\x1b'", "env HOME, MODE, PATH, TOKEN", "warm_up 1 x /"]
    assert {*expected, "secrets api-token", "workdir /app"} <= set(rows)
