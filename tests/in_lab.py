"""For tests that change the whole machine, and so run only in the lab VM: see ci/lab-tests."""

from pathlib import Path

import pytest

IN_LAB = Path("/run/lab/job").exists()
only_in_lab = pytest.mark.skipif(not IN_LAB, reason="it runs only in the lab VM, from ci/lab-tests")
