"""The programs in like_linux/ print what system calls return, on Linux and under the Linux layer.

docs/programs.md lists the deliberate differences. EDGECTL_TEST_SEEDS=200 tries more random calls.
"""

import functools
import os
import random
import re
import socket
from contextlib import suppress

import pytest
from program_hosts import bundled, isolation  # noqa: F401
from support import ROOT, TIMEOUT, tool

from edgectl.testing import Host

FOLDER = ROOT / "tests/like_linux"


def cases_in(*stems):
    texts = ((FOLDER / f"{stem}.c").read_text() for stem in stems)
    return [name for text in texts for name in re.findall(r"^CASE\((\w+)\)", text, re.M)]


CASES = cases_in(
    "call_sites", "events", "files", "memory", "process", "signals", "sockets", "threads"
)
SEEDS = range(1, 1 + int(os.environ.get("EDGECTL_TEST_SEEDS", "5")))
# The compiler of each kind of program, and how it links. The first is the chain's own program.
KINDS = {
    "pie": ["cc", "-pie"],
    "fixed": ["cc", "-no-pie"],
    "static": ["cc", "-static"],
    "static-pie": ["cc", "-static-pie"],
    "musl": ["musl-gcc"],
    "musl-static": ["musl-gcc", "-static"],
}
FOR_EACH_KIND = [
    "clocks",
    "execve",
    "faults",
    "many_threads",
    "mapping",
    "posix_timers",
    "stack_overflow",
    "tcp_streams",
    "thread_attributes_and_cancelling",
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for compiler in ("cc", "musl-gcc"):
        left_out = [] if compiler == "cc" else ["differences", "random_calls", "wild_calls"]
        sources = [it for it in sorted(FOLDER.glob("*.c")) if it.stem not in left_out]
        flags = ["-fPIE", "-Wall", "-Werror", "-Wno-stringop-overflow", "-nostdlib", "-r"]
        tool(compiler, *flags, *sources, "-o", folder / f"{compiler}.o")
    for kind, (compiler, *flags) in KINDS.items():
        tool(compiler, *flags, folder / f"{compiler}.o", "-o", folder / kind)
    (folder / "large").write_bytes(random.Random(1).randbytes((1 << 20) + 100))
    (folder / "large's neighbour").write_text("comes next in the layer")
    return folder


@pytest.fixture(scope="module")
def bundle(programs, tmp_path_factory):
    # glibc loads libgcc_s only when a thread is cancelled.
    libgcc = tool("cc", "-print-file-name=libgcc_s.so.1").strip()
    files = {"/app": str(programs), "/usr/lib/libgcc_s.so.1": os.path.realpath(libgcc)}
    folder = tmp_path_factory.mktemp("chain")
    stage = {"program": ["/app/pie"], "files": files, "workdir": "/tmp/empty"}
    return bundled(folder, {"memory": "64MiB", "cpu_limit": "60s"}, **stage)


@pytest.fixture(scope="module")
def host(bundle, isolation):  # noqa: F811
    with Host(bundle, isolation=isolation, workers=1) as host:
        yield host


@functools.cache
def on_linux(program, *words):
    # The layer's file system follows tmpfs, where file systems differ.
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/dev/shm", "--chdir", "/dev/shm"]
    output = tool(*sandbox, "--unshare-net", "--die-with-parent", program, *words)
    assert output.endswith("\nthe end\n")
    return output.splitlines()


def on_layer(host, *words):
    lines = []
    # After a crash or a hang, the lines so far say more than the error does.
    with host.connect() as client, client.makefile(errors="replace") as output, suppress(OSError):
        client.settimeout(4 * TIMEOUT)
        client.sendall(" ".join(map(str, words)).encode())
        client.shutdown(socket.SHUT_WR)
        lines.extend(line.rstrip("\n") for line in output)
    return lines


def assert_same(got, expected):
    """Shows only the first differences, since pytest is slow to compare thousands of lines."""
    pairs = zip([*got, "(no more)"], [*expected, "(no more)"], strict=False)
    differences = [f"layer: {ours}\nLinux: {theirs}" for ours, theirs in pairs if ours != theirs]
    assert not differences, "\n".join(differences[:12])


@pytest.mark.parametrize("case", CASES)
def test_a_case_prints_the_same(host, programs, case):
    assert_same(on_layer(host, case), on_linux(programs / "pie", case))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_program_prints_the_same(host, programs, kind):
    for case in FOR_EACH_KIND:
        assert_same(on_layer(host, f"/app/{kind}", case), on_linux(programs / kind, case))


@pytest.mark.parametrize("case", cases_in("random_calls"))
def test_a_random_sequence_of_calls_prints_the_same(host, programs, case):
    for seed in SEEDS:
        assert_same(on_layer(host, case, seed), on_linux(programs / "pie", case, seed))


@pytest.mark.parametrize("case", cases_in("differences"))
def test_a_deliberate_difference(host, case):
    *shown, end = on_layer(host, case)
    assert ({line[-4:] for line in shown}, end) == ({" = 1"}, "the end"), shown


def test_a_missing_call_is_logged_once_by_name(serve, bundle, isolation):  # noqa: F811
    host = serve(bundle, isolation=isolation, workers=1)
    on_layer(host, "missing_calls")
    host.wait_for_log("the system call ustat is not supported")
    assert sum("the system call sysfs" in record["text"] for record in host.logs()) == 1


def test_wild_arguments_do_not_crash_the_layer(host):
    for seed in SEEDS:
        [successes, end] = on_layer(host, "wild_calls", seed) or ["", f"seed {seed} crashed"]
        assert (successes[-3:], end) == ("= 1", "the end")
