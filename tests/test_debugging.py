"""`edgectl run --debug`, with the gdb and perf commands that it prints."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from rust_projects import TARGET_FOLDER
from support import STAGES, children, eventually, line_of, need, row, tool

from edgectl._internal.build import bundle
from edgectl._internal.build.chain import load
from edgectl._internal.places import LIBS

HASTY = {"idle_timeout": "100ms", "cpu_limit": "40ms"}


@pytest.fixture
def debugged(serve, chain, tmp_path):
    """Serves one of the tests' stages, from a folder with an awkward name, with --debug."""

    def start(source, settings=None, **keys):
        folder = tmp_path / "my 'stage'"
        shutil.copytree(STAGES, folder)
        path = chain("udp", {"use": "placeholder"}, **keys)
        stage = f'"source": "{source}", "with": {settings or {}}'.replace("'", '"')
        (folder / "chain.yaml").write_text(path.read_text().replace('"use": "placeholder"', stage))
        host = serve(folder, options=["--debug"])
        notes = (host.home / "stderr").read_text()
        host.gdb, host.perf = (
            re.findall(rf"(?m)^    ({it} .*)", notes)[0] for it in ("gdb", "perf")
        )
        return host

    return start


def attach_gdb(host, *commands):
    """Starts gdb as the note says, and waits until it is about to run the last of `commands`."""
    need(shutil.which("gdb"), "gdb is not installed")
    *first, last = commands
    script = [word for it in (*first, r"echo attached\n", *last) for word in ("-ex", it)]
    gdb = subprocess.Popen(
        ["sh", "-c", f"exec {host.gdb} --batch --nx {shlex.join(script)}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    for line in iter(gdb.stdout.readline, "attached\n"):
        assert line, "gdb ended"
        assert "outside of ELF segments" not in line
    return gdb


def test_gdb_stops_at_a_source_line_and_the_client_is_still_answered(debugged):
    # The stage writes to a shared snapshot, and is held for longer than it may be idle or busy.
    host = debugged("load.c", {"snapshot": 1 << 20}, memory="4M", isolation="kvm", **HASTY)
    # The heap's `top` is a global that is 0 in the executable, and set in the sandbox.
    prints = ["backtrace", "print msg->len", "print 'malloc.c'::top != 0"]
    after = ["continue", *prints, "shell sleep 1", "next", "delete", "detach"]
    with attach_gdb(host, "break on_message", after) as gdb:
        assert (client := host.client()).request(b"fill 9", 60) == b"1"
        said = gdb.stdout.read()
    assert re.search(r"#0 .*on_message \(msg=0x\w+\) at \S*load\.c:\d+", said), said
    assert re.search(
        r'(?m)^\d+\t +if \(is\(msg, "work"\)\)|^\d+\t +return msg->len >= len', said
    ), said
    assert "SIGSEGV" not in said
    assert "$1 = 6\n$2 = 1\n" in said
    assert (row(host)["isolation"], row(host)["crashed"]) == ("process", 0)
    assert client.request(b"hi")


def test_gdb_shows_the_sources_of_a_rust_package_in_a_subfolder_and_of_edgectl(
    debugged, edgectl, tmp_path, monkeypatch
):
    need(shutil.which("cargo"), "Rust stages need cargo")
    monkeypatch.setenv("CARGO_TARGET_DIR", str(TARGET_FOLDER))
    edgectl("init", tmp_path / "my crates/debugged", "--lang", "rust")
    host = debugged("../my crates/debugged/Cargo.toml", {"greeting": "hello"})
    places = ["debugged::{impl#0}::on_message", "fwp/src/message.rs:1", "udp.c:1", "dispatch.c:1"]
    with attach_gdb(host, [*(f"list {it}" for it in places), "detach"]) as gdb:
        said = gdb.stdout.read()
    assert "self.seen += 1;" in said
    for file in ("fwp/src/message.rs", "stages/udp/udp.c", "runtime/dispatch.c"):
        assert (LIBS / file).read_text().splitlines()[0] in said


def test_gdb_stops_at_a_crash(debugged):
    host = debugged("memory.c")
    with attach_gdb(host, ["continue", "backtrace", "detach"]) as gdb:
        host.client().send(b"write-code")
        said = gdb.stdout.read()
    assert "SIGSEGV" in said
    assert re.search(rf"#0 .*store .*{line_of('memory.c', 'the store')}", said), said
    host.wait_for_log("crashed")


def test_gdb_interrupts_an_endless_loop(debugged):
    host = debugged("spin.c", cpu_limit="60s")
    with attach_gdb(host, ["continue", "backtrace", "detach"]) as gdb:
        (client := host.client()).send(b"spin")
        assert client.receive(60) == b"spinning"
        time.sleep(0.2)
        gdb.send_signal(signal.SIGINT)
        said = gdb.stdout.read()
    assert line_of("spin.c", "the loop") in said


def test_perf_names_the_stage_s_functions(debugged, tmp_path):
    need(shutil.which("perf"), "perf is not installed")
    need(os.geteuid() == 0, "perf may need root")
    host = debugged("spin.c", cpu_limit="60s")
    (client := host.client()).send(b"spin")
    assert client.receive(60) == b"spinning"
    data = tmp_path / "perf.data"
    tool("sh", "-c", f"{host.perf} --no-buildid-cache -o {data} -- sleep 1")
    report = tool("perf", "report", "--stdio", "--no-children", "-i", data)
    assert re.search(r"\[\.\] \S*on_message", report), report
    assert "rt_run" in report, "the callers are missing"


@pytest.mark.parametrize("options", [[], ["--debug"]])
def test_only_the_option_lets_a_debugger_in(serve, chain, tmp_path, options):
    path = chain("udp", "echo", isolation="process")
    if not options:  # symbols in a tenant's bundle are not enough
        path = bundle.seal(load(path), debug=True).write(tmp_path / "symbols.bundle")
    # Once the kernel forbids attaching to a process, it gives its files in /proc to root's group.
    prefix = ["setpriv", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []
    host = serve(path, options=options, prefix=prefix)
    sandbox = eventually(lambda: children(host.process.pid))[0]
    assert (Path(f"/proc/{sandbox}/mem").stat().st_gid != 0) == bool(options)


def test_what_debug_does_not_go_with(edgectl, chain):
    path = chain("udp", "echo")
    edgectl("build", path, "-o", "echo.bundle")
    assert "has no symbols" in edgectl("run", "--debug", "echo.bundle", status=2)
    assert "under `process`" in edgectl("run", "--debug", "--isolation=kvm", path, status=2)
    assert "--debug" in edgectl("run", "--debug", "--board=mps2-an386", path, status=2)
    assert "No such option" in edgectl("deploy", "--debug", path, status=2)
