"""Building a Rust stage: the starter, reproducibility, `--watch`, and each kind of bad input."""

import itertools
import os
import random
import select
import shutil
import subprocess
import sys

import pytest
from rust_projects import cargo  # noqa: F401
from support import ON_ARM, TIMEOUT, console, eventually, need, tool

from edgectl._internal.build import bundle, chain
from edgectl._internal.build.rust import backtraces, fwp_crate

_numbers = itertools.count()


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def project(edgectl, tmp_path):
    """The starter. Cargo would confuse two packages of one name in the shared target folder."""
    worker = os.environ.get("PYTEST_XDIST_WORKER", "main")
    folder = tmp_path / "my projects" / f"{worker}-{next(_numbers)}"
    edgectl("init", folder, "--lang", "rust")
    replace(folder / "chain.yaml", "stages:", "isolation: process\nstages:")
    return folder


def add_to_handler(project, statement):
    replace(project / "src/lib.rs", "self.seen += 1;", f"self.seen += 1; {statement};")


def add_dependency(project, name, source):
    """Makes a crate beside the project, and has the project depend on it."""
    (project.parent / name / "src").mkdir(parents=True)
    (project.parent / name / "src/lib.rs").write_text(source)
    (project.parent / name / "Cargo.toml").write_text(
        f'package = {{name = "{name}", edition = "2024"}}'
    )
    replace(project / "Cargo.toml", "[dependencies]", f'[dependencies]\n{name}.path = "../{name}"')


def test_the_starter_passes_its_test_and_plain_cargo_works_on_it(project, monkeypatch):
    with (project / "src/lib.rs").open("a") as source:
        source.write('#[test]\n#[should_panic = "only in an instance"]\n')
        source.write("fn calls() { Greeter::init().ok(); }\n")
    monkeypatch.chdir(project)
    assert "1 passed" in tool("cargo", "test", "--lib")
    assert "1 passed" in tool(sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
    for name in ("Cargo.toml", "Cargo.lock", "chain.yaml"):
        assert str(project.parent) not in (project / name).read_text()
        assert "site-packages" not in (project / name).read_text()


@pytest.mark.parametrize("name", ["9.lives", "fwp", "type"])
def test_a_starter_has_a_package_name_that_cargo_takes(edgectl, tmp_path, name):
    edgectl("init", name, "--lang", "rust")
    tool("cargo", "check", "--manifest-path", tmp_path / name / "Cargo.toml")


def test_a_build_depends_on_no_path_and_no_environment(project, tmp_path, monkeypatch):
    """The second build is of a fresh checkout, with its own copy of a registry's crate."""
    replace(project / "Cargo.toml", "[dependencies]", '[dependencies]\nadler2 = "2"')
    (project / "build.rs").write_text(
        'fn main() { let folder = std::env::var("OUT_DIR").unwrap();'
        'std::fs::write(folder + "/name.rs", "file!()").unwrap() }'
    )
    add_to_handler(project, 'self.greeting += include!(concat!(env!("OUT_DIR"), "/name.rs"))')
    add_to_handler(project, "self.seen += adler2::adler32_slice(message.data()) as u64")
    first = bundle.seal(chain.load(project)).content

    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns(".edgectl"))
    fwp_crate.write(copy)
    (copy / ".cargo").mkdir()
    command = ["cargo", "vendor", "--respect-source-config", "--locked", tmp_path / "crates"]
    vendored = subprocess.run(command, cwd=copy, check=True, capture_output=True)
    (copy / ".cargo/config.toml").write_bytes(vendored.stdout)
    shutil.rmtree(copy / ".edgectl")
    monkeypatch.delenv("CARGO_TARGET_DIR")
    monkeypatch.setenv("RUSTFLAGS", "-Ctarget-cpu=native")
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
    assert bundle.seal(chain.load(copy)).content == first
    assert b"<crates>/adler2-" in first
    for path in (tmp_path, "/.cargo/", "/.rustup/", "site-packages", "target/stages"):
        assert os.fsencode(path) not in first


def test_a_second_build_compiles_nothing_and_a_stale_fwp_is_replaced(project, capfd):
    original = (project / fwp_crate.PATH / "src/lib.rs").read_text()
    (project / fwp_crate.PATH / "src/lib.rs").write_text("// of an older edgectl")
    first = bundle.seal(chain.load(project)).content
    assert (project / fwp_crate.PATH / "src/lib.rs").read_text() == original
    assert "Compiling fwp" in capfd.readouterr().err
    assert bundle.seal(chain.load(project)).content == first
    assert capfd.readouterr().err == ""


def test_a_manifest_may_start_with_a_byte_order_mark(project):
    manifest = project / "Cargo.toml"
    manifest.write_text(manifest.read_text(), "utf-8-sig")
    shutil.rmtree(project / ".edgectl")  # as in a fresh clone
    assert chain.load(project).stages[-1].name == project.name.replace("-", "_")
    fwp_crate.provide(manifest)
    assert (project / fwp_crate.PATH / "Cargo.toml").is_file()


def test_a_manifest_in_toml_1_1_gets_the_fwp_crate(project):
    replace(project / "Cargo.toml", '/fwp" }', '/fwp",\n}')
    shutil.rmtree(project / ".edgectl")
    fwp_crate.provide(project / "Cargo.toml")
    assert (project / fwp_crate.PATH / "Cargo.toml").is_file()


def test_a_member_of_a_workspace_may_call_c(project, serve):
    (project.parent / "Cargo.toml").write_text(
        f'[workspace]\nresolver = "3"\nmembers = ["{project.name}"]\n'
        f"[workspace.dependencies]\n{fwp_crate.DEPENDENCY}\n"
    )
    shutil.rmtree(project / ".edgectl")
    replace(project / "Cargo.toml", fwp_crate.DEPENDENCY, "fwp.workspace = true")
    replace(project / "Cargo.toml", "[workspace]", "")
    replace(project / "chain.yaml", "Cargo.toml", "[Cargo.toml, step.c]")
    (project / "step.c").write_text("long step(void) { return 41; }")
    add_to_handler(project, 'unsafe extern "C" { safe fn step() -> u64; } self.seen += step()')
    assert serve(project).client().request(b"") == b"hello #42\n"


def test_watch_follows_modules_dependencies_and_included_files(project, serve):
    add_dependency(project, "words", 'pub const WORD: &str = "one";')
    (project / "end.txt").write_text("!")
    add_to_handler(project, 'self.greeting = [words::WORD, include_str!("../end.txt")].concat()')
    host = serve(project, options=["--watch"])

    def await_reply(text):
        def is_served():
            if select.select([host.process.stdout], [], [], 0.2)[0]:
                host.process.stdout.readline()
            return host.client().request(b"") == f"{text} #1\n".encode()

        eventually(is_served, timeout=12 * TIMEOUT)

    await_reply("one!")
    (project / "end.txt").write_text("?")
    await_reply("one?")
    (project.parent / "words/src/lib.rs").write_text("mod new; pub use new::WORD;")
    eventually(lambda: "the version before still serves" in console(host))
    await_reply("one?")
    (project.parent / "words/src/new.rs").write_text('pub const WORD: &str = "two";')
    await_reply("two?")


def test_a_compile_error_has_rustc_s_message_and_the_path_as_typed(project, edgectl):
    add_to_handler(project, 'self.seen = "many"')
    said = edgectl("build", project.name, status=1, cwd=project.parent)
    assert f"chain.yaml:7: error: stage `{project.name.replace('-', '_')}` does not compile" in said
    assert "mismatched types" in said
    assert f" --> {project.name}/src/lib.rs:15:" in said


@pytest.mark.parametrize(
    ("call", "cause", "fix"),
    [
        ("std::thread::spawn(|| ())", "starts a thread", "on_timer"),
        ('std::net::TcpStream::connect("localhost:9")', "opens a socket", "`backends`"),
        ('std::process::Command::new("true").status()', "starts a process", "Use a crate"),
    ],
)
def test_a_crate_that_needs_an_operating_system_is_named(project, edgectl, call, cause, fix):
    name = f"{project.name.replace('-', '_')}_helper"
    add_dependency(project, name, f"#[inline(never)] pub fn work() {{ let _ = {call}; }}")
    add_to_handler(project, f"{name}::work()")
    said = edgectl("build", project, status=1)
    assert f"error: the stage needs an operating system: `{name}::work` {cause}\n" in said
    assert fix in said


def test_such_code_is_harmless_if_no_handler_reaches_it(project):
    with (project / "src/lib.rs").open("a") as source:
        source.write('pub fn unused() { std::thread::spawn(|| std::net::UdpSocket::bind("")); }')
    assert bundle.seal(chain.load(project)).content


@pytest.mark.parametrize(
    ("file", "old", "new", "cause", "fix"),
    [
        ("src/lib.rs", "fwp::stage!(Greeter);", "", "has no `fwp::stage!`", "`fwp::stage!(TYPE);`"),
        ("Cargo.toml", fwp_crate.DEPENDENCY, 'fwp = "0.1"', "not from a registry", ".edgectl/fwp"),
        ("Cargo.toml", "[package]", "[package", "does not compile", "Cargo.toml:1:"),
        ("chain.yaml", "Cargo.toml", "src/lib.rs", "not a kind of file", "package's `Cargo.toml`"),
        ("chain.yaml", "Cargo.toml", ".", "not a kind of file", "package's `Cargo.toml`"),
        ("chain.yaml", "Cargo.toml", "[Cargo.toml, .edgectl/fwp/Cargo.toml]", "only one", "List"),
        ("chain.yaml", "Cargo.toml", "Cargo.toml\n    service: a.proto", "generates C", "prost"),
    ],
    ids=["no stage", "registry", "syntax", "file", "folder", "two", "service"],
)
def test_a_mistake_has_its_cause_and_fix(project, edgectl, file, old, new, cause, fix):
    replace(project / file, old, new)
    _, _, said = edgectl("build", project, status=1).rpartition(": error: ")
    first, _, rest = said.partition("\n")
    assert cause in first
    assert fix in rest


def test_a_program_or_a_workspace_is_not_a_stage(project, edgectl):
    (project / "src/lib.rs").rename(project / "src/main.rs")
    assert "Move the code to src/lib.rs" in edgectl("build", project, status=1)
    (project / "Cargo.toml").write_text("[workspace]")
    assert "a workspace, and not a package" in edgectl("build", project, status=1)


def test_cargo_is_missing(project, edgectl, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    said = edgectl("build", project, status=1)
    assert "Cargo.toml: error: a Rust stage needs `cargo`, which is not on PATH\nInstall" in said


def test_the_other_processor_s_target_is_missing(project, edgectl):
    arch = "x86_64" if ON_ARM else "aarch64"
    triple = f"{arch}-unknown-linux-gnu"
    libraries = tool("rustc", "--print=target-libdir", f"--target={triple}").strip()
    need(not os.path.isdir(libraries), f"{triple} is installed", obtainable=False)  # noqa: PTH112
    said = edgectl("build", project, "--arch", arch, status=1)
    assert f"library for {arch} is not installed\nRun `rustup target add {triple}`." in said


def test_a_board_is_refused(project, edgectl):
    replace(project / "chain.yaml", "isolation: process\n", "")
    said = edgectl("build", project, "--board", "mps2-an386", status=1)
    assert "a Rust stage cannot run on a board" in said


def test_a_name_in_a_backtrace_loses_only_its_type_arguments():
    """Builds random names, each with and without them."""
    chance = random.Random(1)

    def make_type(depth):
        name = chance.choice(["u8", "a::B", "a::b::{closure#0}"])
        if not depth or "{" in name:
            return name, name
        inner, _ = make_type(depth - 1)
        return f"{name}<{chance.choice(['', 'fn() -> ', '&u8, '])}{inner}>", name

    for _ in range(200):
        (own, bare), (trait, bare_trait) = (make_type(chance.randrange(4)) for _ in range(2))
        name = f"<{own} as {trait}>::call::<{make_type(3)[0]}>::{{closure#1}}"
        expected = f"<{bare} as {bare_trait}>::call::{{closure#1}}"
        assert backtraces.without_type_arguments(name) == expected


def test_a_huge_line_table_keeps_the_lines_of_the_user_s_own_code(monkeypatch):
    monkeypatch.setattr(backtraces, "_MAX_RANGES", 2)
    places = [
        "core::min::<u8> at /rustc/0a/library/core/src/cmp.rs:1",
        "png::read at <crates>/png-1.0.0/src/lib.rs:2",
        "png::read at <crates>/png-1.0.0/src/lib.rs:3",
        "mine::run at src/lib.rs:4",
    ]
    table = {"places": places, "ranges": [[10, [0, 1]], [20, [2]], [30, [0, 2, 3]], [40, []]]}
    backtraces.tidy(table)
    assert table == {
        "places": ["png::read at <crates>/png-1.0.0/src/lib.rs", "mine::run at src/lib.rs:4"],
        "ranges": [(10, [0]), (30, [1]), (40, [])],
    }
