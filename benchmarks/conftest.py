"""The benchmarks' options and fixtures.

`pytest benchmarks/` needs root, cargo, a C compiler and two quiet cores.
"""

import os
from collections.abc import Iterator

import pytest
from rig import ROOT, Rig

from edgectl._internal import daemon
from edgectl._internal.bench.plugin import results_of
from edgectl._internal.bench.results import Results


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--scale", type=float, default=1, help="Below 1, shrinks every benchmark.")
    parser.addoption("--isolation", action="append", help="By default process, and kvm if it works")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if os.geteuid():
        raise pytest.UsageError("the benchmarks make network namespaces, so they need root")
    if not 0 < config.option.scale <= 1:
        raise pytest.UsageError("--scale is above 0, and 1 at most")
    (ROOT / "target").mkdir(exist_ok=True)
    config.option.edgectl_report = config.option.edgectl_report or ROOT / "target/report.html"


@pytest.fixture(scope="session")
def rig(pytestconfig: pytest.Config) -> Iterator[Rig]:
    working = [name for name in ("process", "kvm") if not daemon.ask("probe")[name]["problem"]]
    with Rig(pytestconfig.option.isolation or working, pytestconfig.option.scale) as rig:
        rig.set_up()
        yield rig


@pytest.fixture
def results(request: pytest.FixtureRequest) -> Results:
    return results_of(request)
