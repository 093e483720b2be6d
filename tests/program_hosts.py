"""Hosts that serve a program for all the tests of a module."""

import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
from program_bundles import write_chain
from support import ON_ARM, REUSED, TIMEOUT, need

from edgectl._internal import daemon
from edgectl._internal.build import bundle, chain
from edgectl.testing import Host


@pytest.fixture(scope="module", params=REUSED)
def isolation(request):
    """Each isolation that has the Linux layer."""
    need(not ON_ARM, "programs need x86-64", obtainable=False)
    problem = daemon.ask("probe")[request.param]["problem"]
    obtainable = request.param == "process" or Path("/dev/kvm").exists()
    need(not problem, f"{request.param}: {problem}".splitlines()[0], obtainable)
    return request.param


def bundled(folder, top=None, **stage):
    """Builds a chain that ends in this program, without the start that `edgectl build` tries."""
    path = write_chain(folder, {"pool": {"warm": 2}, **(top or {})}, **stage)
    return bundle.seal(chain.load(path)).write(folder / ".bundle")


@contextmanager
def launcher_output(host: Host, *words, timeout=4 * TIMEOUT):
    """Has tests/like_linux/main.c run these words. Gives a file with what they print."""
    with host.connect() as client:
        client.settimeout(timeout)
        client.sendall(" ".join(map(str, words)).encode())
        client.shutdown(socket.SHUT_WR)
        with client.makefile(errors="replace") as output:
            yield output
