"""A quick part of CPython's own suite under the Linux layer. cpython_suite.py runs all of it."""

from pathlib import Path

import cpython_suite
import pytest
from program_hosts import PYTHON_LIBRARY, isolation  # noqa: F401
from support import need, under

from edgectl.testing import Host

# The fewest tests of each module that must pass, and how many may fail.
FLOORS = {
    "test_epoll": (10, 0),
    "test_thread": (20, 0),
    "test_socket.BasicTCPTest": (10, 0),
    "test_socket.GeneralModuleTests": (50, 0),
    "test_asyncio.test_sock_lowlevel": (36, 0),
    "test_asyncio.test_streams": (50, 0),
}


@pytest.fixture(scope="module")
def host(tmp_path_factory, isolation):  # noqa: F811
    need(Path(PYTHON_LIBRARY, "test/test_socket.py").exists(), "no libpython3.11-testsuite")
    bundle = cpython_suite.build(tmp_path_factory.mktemp("chain"))
    with Host(bundle, isolation=isolation, workers=1) as host:
        yield host


@under("process")
@pytest.mark.parametrize("module", FLOORS)
def test_what_passes_on_linux_passes(host, module):
    result, (fewest_passed, most_failed) = cpython_suite.compare(host, module), FLOORS[module]
    assert len(result.failed) <= most_failed, result.failed
    assert result.passed >= fewest_passed
