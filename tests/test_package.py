"""The package as pip installs it."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def test_it_works_outside_the_checkout_without_a_system_compiler(tmp_path):
    """With nothing on PATH and an empty cache: starts a chain, builds it and runs its own test."""
    env = {"PATH": str(tmp_path / "nothing"), "EDGECTL_HOME": str(tmp_path / "home")}

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    edgectl = Path(sysconfig.get_path("scripts"), "edgectl")
    run(edgectl, "init", "hello")
    run(edgectl, "build", "hello", "-o", "hello.bundle")
    assert "1 passed" in run(sys.executable, "-m", "pytest", "hello")
    bundle = (tmp_path / "hello.bundle").read_bytes()
    for folder in (tmp_path, sysconfig.get_path("purelib")):
        assert os.fsencode(folder) not in bundle, "another install would give other bytes"
