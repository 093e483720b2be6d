"""Marks for the tests that need the lab VM, which ci/lab-tests runs."""

import os
from pathlib import Path

import pytest

IN_LAB = Path("/run/lab/job").exists()
# For a test that changes the whole machine.
only_in_lab = pytest.mark.skipif(not IN_LAB, reason="it runs only in the lab VM, from ci/lab-tests")
# For a test that runs outside the lab VM, and boots one itself.
boots_lab = pytest.mark.skipif(
    IN_LAB or not os.environ.get("EDGECTL_TEST_BOOTS_LAB"),
    reason="it boots the lab VM, and runs only from ci/lab-tests",
)
