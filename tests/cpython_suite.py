"""Runs parts of CPython's own suite on Linux and under the Linux layer, and compares them.

    .venv/bin/python tests/cpython_suite.py [--isolation kvm] [MODULE ...]

It needs Debian's libpython3.11-testsuite, and takes some minutes. Only the tests that pass on Linux
count, and those that start a process there are counted apart. A skipped test has not passed.
"""

import argparse
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from program_hosts import PYTHON_LIBRARY, SERVERS, bundled

from edgectl.testing import Host

MODULES = [
    "test_socket",
    "test_select",
    "test_selectors",
    "test_poll",
    "test_epoll",
    "test_thread",
    "test_threading",
    "test_threading_local",
    "test_asyncio",
]
RUNNER = SERVERS / "cpython_runner.py"
PASSED = "passed"
HANG_SECONDS = 45


class Outcome(NamedTuple):
    position: str
    cause: str  # PASSED, or the last line of the error
    starts_a_process: bool = False


class Comparison(NamedTuple):
    """The tests that pass on Linux."""

    passed: int
    failed: dict[str, str]
    with_a_process: int


def build(folder):
    files = {"/app/runner.py": str(RUNNER), PYTHON_LIBRARY: PYTHON_LIBRARY}
    files |= {it: it for it in ("/etc/services", "/etc/protocols") if Path(it).exists()}
    stage = {"program": ["/usr/bin/python3", "/app/runner.py"], "files": files, "workdir": "/tmp"}
    return bundled(folder, {"cpu_limit": "60s"}, **stage)


@contextmanager
def on_linux(module, left_out):
    """As in the layer, the user is not root, and no other machine can be reached."""
    command = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    command += ["--tmpfs", "/tmp", "--ro-bind", RUNNER, "/tmp/runner.py", "--chdir", "/tmp"]
    command += ["--unshare-all", "--uid", "1000", "--hostname", "localhost", "--die-with-parent"]
    command += ["--clearenv", "/usr/bin/python3", "/tmp/runner.py", module, *left_out]
    ours, theirs = socket.socketpair()
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ours, subprocess.Popen(command, stdout=theirs, **quiet) as process:
        theirs.close()
        try:
            yield ours
        finally:
            process.kill()


@contextmanager
def on_layer(host, module, left_out):
    with host.connect() as client:
        client.sendall(" ".join([module, *left_out, "\n"]).encode())
        yield client


def outcomes(start, module, left_out=()):
    """Each test's outcome. After a test that crashes or hangs, the rest start afresh."""
    found, left_out = {}, list(left_out)
    while True:
        before = len(left_out)
        with start(module, left_out) as sock, sock.makefile() as lines, suppress(OSError):
            sock.settimeout(HANG_SECONDS)
            for line in lines:
                match line.rstrip("\n").split("\t"):
                    case ["start", position, name]:
                        found[name] = Outcome(position, "crashed or hung")
                        left_out.append(position)
                    case ["end", cause, starts_a_process]:
                        found[name] = Outcome(position, cause, starts_a_process == "1")
                    case ["done"]:
                        return found
        if len(left_out) == before:
            return found


def compare(host, module):
    native = outcomes(on_linux, module)
    passing = {name: it for name, it in native.items() if it.cause == PASSED}
    counted = {name for name, it in passing.items() if not it.starts_a_process}
    left_out = [it.position for name, it in native.items() if name not in counted]
    layer = outcomes(partial(on_layer, host), module, left_out)
    causes = {name: layer[name].cause if name in layer else "did not run" for name in counted}
    failed = {name: cause for name, cause in sorted(causes.items()) if cause != PASSED}
    return Comparison(len(counted) - len(failed), failed, len(passing) - len(counted))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--isolation", default="process")
    parser.add_argument("modules", nargs="*", default=MODULES)
    arguments = parser.parse_args()
    passed = counted = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        Host(build(Path(folder)), isolation=arguments.isolation, workers=1) as host,
    ):
        for module in arguments.modules:
            result = compare(host, module)
            total = result.passed + len(result.failed)
            print(f"{module}: {result.passed} of {total}; {result.with_a_process} start a process")
            for name, cause in result.failed.items():
                print(f"    {name}: {cause}", flush=True)
            passed, counted = passed + result.passed, counted + total
        print(f"in all: {passed} of {counted}, or {passed / counted:.1%}")


if __name__ == "__main__":
    main()
