"""Holds the tests to ci/programs.txt, the list of the outside programs that they may run.

A test that runs a listed program that is not installed is skipped. A test that runs an unlisted
program fails, so CI cannot pass on a program that a new machine would lack.

Programs are also started by shells, by `ip netns exec` and by edgectl itself. So the check is a
folder at the front of PATH, with a script in place of each missing or unlisted program, which
records the program's name. An audit hook covers what a test starts by its full path.
"""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

LIST = Path(__file__).parent.parent / "ci/programs.txt"
NOT_IN_DEBIAN = "-"
# Debian leaves these out of an ordinary user's PATH.
ADMIN_FOLDERS = ["/usr/sbin", "/sbin"]
SYSTEM_FOLDERS = {"/usr/bin", "/bin", "/usr/local/bin", *ADMIN_FOLDERS}
PLACEHOLDER = "placeholder"


def lack(reason, obtainable=True):
    """Skips the test. In a strict run, lacking what .ci/run could have installed is a failure."""
    is_strict = obtainable and os.environ.get("EDGECTL_TEST_STRICT")
    (pytest.fail if is_strict else pytest.skip)(reason)


def is_placeholder(found):
    """Whether `shutil.which` found only the script that stands for a missing program."""
    return isinstance(found, str) and os.path.realpath(found).endswith(f"/{PLACEHOLDER}")


def read_list():
    """Each program's package, and the programs that run helpers of their own."""
    packages, with_helpers = {}, set()
    for line in LIST.read_text().splitlines():
        package, _, words = line.partition("#")[0].partition(":")
        for word in words.split():
            packages[word.removesuffix("*")] = package
            if word.endswith("*"):
                with_helpers.add(word.removesuffix("*"))
    return packages, with_helpers


def installed(search_path):
    """Each program that has its name on this PATH, with the folder in which it comes first."""
    found = {}
    for folder in map(Path, search_path.split(os.pathsep)):
        if os.access(folder, os.R_OK | os.X_OK) and folder.is_dir():
            found = {it.name: folder for it in folder.iterdir()} | found
    return found


class Watch:
    """The pytest plugin."""

    def __init__(self, config):
        self.packages, self.with_helpers = read_list()
        self.folder = Path(tempfile.mkdtemp(prefix="edgectl-programs-"))
        config.add_cleanup(lambda: shutil.rmtree(self.folder))
        self.record = self.folder / "record"
        self.record.touch()
        # A test may run a program as another user.
        self.folder.chmod(0o755)
        self.record.chmod(0o622)
        self.is_testing = False

        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        # A worker of xdist inherits the PATH that its parent's plugin made.
        search_path = os.environ.get("EDGECTL_TEST_PATH") or os.pathsep.join(
            [*os.get_exec_path(), *ADMIN_FOLDERS]
        )
        patch.setenv("EDGECTL_TEST_PATH", search_path)
        patch.setenv("PATH", f"{self.write_scripts(search_path)}{os.pathsep}{search_path}")
        sys.addaudithook(self.audit)

    def write_scripts(self, search_path):
        def script(name, *lines):
            (path := self.folder / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
            path.chmod(0o755)
            return path

        record = f'echo "${{0##*/}}" >> {shlex.quote(str(self.record))}'
        run = f'export PATH={shlex.quote(search_path)}; exec "${{0##*/}}" "$@"'
        placeholder = script(PLACEHOLDER, record, 'echo "${0##*/}: not found" >&2', "exit 127")
        unlisted, unwatched = script("unlisted", record, run), script("unwatched", run)

        found, own_folder = installed(search_path), Path(sys.executable).parent
        in_debian = {name for name, it in self.packages.items() if it != NOT_IN_DEBIAN}
        self.missing = in_debian - found.keys()
        outside = {name for name, folder in found.items() if folder != own_folder}
        (scripts := self.folder / "bin").mkdir()
        for names, target in (
            (self.missing, placeholder),
            (outside - self.packages.keys(), unlisted),
            (outside & self.with_helpers, unwatched),
        ):
            for name in names:
                (scripts / name).symlink_to(target)
        return scripts

    def audit(self, event, arguments):
        if event != "subprocess.Popen" or not self.is_testing:
            return
        program = os.fsdecode(arguments[0])
        folder, _, name = program.rpartition("/")
        if program == sys.executable or (folder and folder not in SYSTEM_FOLDERS):
            return
        if name in self.missing or name not in self.packages:
            is_own = not folder and Path(sys.executable).with_name(name).exists()
            if not is_own:
                with self.record.open("a") as record:
                    print(name, file=record)
        if name in self.missing:
            self.skip_for({name})  # at once, since the test might wait long for a server

    def skip_for(self, names):
        listed = ", ".join(f"{it} (Debian's {self.packages[it]})" for it in sorted(names))
        lack(f"not installed: {listed}")

    def take_record(self):
        names = set(self.record.read_text().split())
        self.record.write_text("")
        return names

    def watched(self):
        """Wraps one phase of a test."""
        self.is_testing = True
        try:
            result = yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            # pytest raises a shared fixture's error again for each later test that uses it.
            error.programs = getattr(error, "programs", set()) | self.take_record()
            if missing := error.programs & self.missing:
                self.skip_for(missing)
            raise
        finally:
            self.is_testing = False
        names = self.take_record()
        if unlisted := names - self.missing:
            pytest.fail(f"add to ci/programs.txt: {', '.join(sorted(unlisted))}", pytrace=False)
        if names:
            self.skip_for(names)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self):
        return (yield from self.watched())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        return (yield from self.watched())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        return (yield from self.watched())
