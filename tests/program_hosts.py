"""What the tests that run programs on the Linux layer share."""

from pathlib import Path

import pytest
from program_bundles import write_chain
from support import ON_ARM, REUSED, ROOT, need

from edgectl._internal import daemon
from edgectl._internal.build import bundle, chain

SERVERS = ROOT / "tests/servers"
PYTHON_LIBRARY = "/usr/lib/python3.11"  # Debian's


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
