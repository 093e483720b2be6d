"""The check that holds tests to ci/programs.txt, tried on a small suite with a list of its own."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

LIST = """
dash: sh  # a comment
coreutils: env true
tools: absent with-helper*
"""
CONFTEST = """
import programs

def pytest_configure(config):
    config.pluginmanager.register(programs.Watch(config))
"""
TESTS = """
import shutil
import sys
from subprocess import run

import pytest
from support import need

WAYS = {
    "directly": lambda name: [name],
    "by_env": lambda name: ["env", "A=1", name],
    "by_a_shell": lambda name: ["sh", "-c", f"true; {name} || true"],
    "by_a_child": lambda name: [sys.executable, "-c", f"import os; os.execlp('{name}', 'a')"],
    "by_path": lambda name: [f"/bin/{name}"],
}

@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["true", "absent", "cat"])
def test_run(name, way):
    run(WAYS[way](name), input=b"", check=True)

def test_helper():
    run(["with-helper"], input=b"", check=True)

def test_which():
    need(shutil.which("absent"), "it is absent")
    assert False

def test_broken():
    assert False

@pytest.fixture(scope="module")
def shared():
    run(["env", "absent"], check=True)

@pytest.mark.parametrize("turn", [1, 2])
def test_shared(shared, turn):
    pass
"""
WAYS = ["directly", "by_env", "by_a_shell", "by_a_child", "by_path"]


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_missing_program_skips_and_an_unlisted_one_fails(tmp_path, is_strict):
    files = {
        "ci/programs.txt": LIST,
        "tests/conftest.py": CONFTEST,
        "tests/test_it.py": TESTS,
        "bin/with-helper": "#!/bin/sh\ncat\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/with-helper").chmod(0o755)
    for name in ("programs.py", "support.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path / "tests")
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['EDGECTL_TEST_PATH']}",
        "EDGECTL_TEST_STRICT": "1" * is_strict,
        "CI": "true",
    }
    command = [sys.executable, "-m", "pytest", "-v", "--disable-plugin-autoload", "tests"]
    said = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    missing = "FAILED" if is_strict else "SKIPPED"
    assert dict(re.findall(r"(?m)^tests/test_it.py::test_(\S+) ([A-Z]+)", said)) == {
        **{f"run[true-{way}]": "PASSED" for way in WAYS},
        **{f"run[absent-{way}]": missing for way in WAYS},
        **{f"run[cat-{way}]": "FAILED" for way in WAYS},
        **{f"shared[{turn}]": "ERROR" if is_strict else "SKIPPED" for turn in (1, 2)},
        "helper": "PASSED",
        "which": missing,
        "broken": "FAILED",
    }, said
    assert "add to ci/programs.txt: cat" in said
