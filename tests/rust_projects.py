"""What the tests of Rust stages share."""

import shutil

import pytest
from support import ROOT, need

# Kept between runs and shared by all the projects, so that each dependency is compiled once.
TARGET_FOLDER = ROOT / "target/stages"


@pytest.fixture(scope="module", autouse=True)
def cargo():
    need(shutil.which("cargo"), "Rust stages need cargo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARGO_TARGET_DIR", str(TARGET_FOLDER))
        yield
