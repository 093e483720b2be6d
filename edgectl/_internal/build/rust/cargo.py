"""Runs the user's own Cargo on a stage's crate.

The target is Rust's usual one for Linux, which every installation has. Its standard library expects
glibc, for which the guest's C library and libs/cargo/std_support.c stand in.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from edgectl._internal import inputs
from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.errors import Mistake, printable
from edgectl._internal.places import LIBS

_RUSTFLAGS = [
    "--cfg=edgectl",
    "-Cforce-frame-pointers=yes",  # the host follows them for a backtrace
    "-Csymbol-mangling-version=v0",  # which the linker can demangle
]
# These override the project's release profile. The rest of the profile is the user's choice.
_PROFILE = ['panic="abort"', 'debug="limited"', 'split-debuginfo="off"', "strip=false"]
_LIBRARY_KINDS = {"lib", "rlib", "staticlib", "cdylib", "dylib"}
# Cargo's status lines, which have a verb that ends in column 12.
_STATUS = re.compile(r"(?=.{12} ) *([A-Z][a-z]+) ")
_SLOW_STEPS = ("Blocking", "Compiling", "Downloading", "Updating")


class Built(NamedTuple):
    file: Path  # in Cargo's target folder
    crates: set[str]  # the names of all the crates that it was built from
    warnings: str


class Project:
    """The package of one Cargo.toml, as it is built for a target."""

    def __init__(self, manifest: Path, target: Target) -> None:
        self.manifest = manifest
        self._folder = manifest.parent.resolve()
        self._triple = f"{target.arch}-unknown-linux-gnu"
        for program in ("cargo", "rustc"):
            if not shutil.which(program):
                fix = "Install Rust, as https://rustup.rs describes, and put ~/.cargo/bin on PATH."
                raise self._mistake(f"a Rust stage needs `{program}`, which is not on PATH", fix)
        self._sysroot = self._find_sysroot(target)

        # Any of these files may mend a mistake that Cargo is about to report.
        _note_package(self._folder)
        metadata = json.loads(self._ask("cargo", "metadata", "--no-deps", "--format-version=1"))
        self._workspace = Path(metadata["workspace_root"])
        for name in ("Cargo.toml", "Cargo.lock"):
            inputs.note(self._workspace / name)
        self._package = self._find_package(metadata["packages"])
        for package in metadata["packages"]:
            for dependency in package["dependencies"]:
                if "path" in dependency:
                    _note_package(Path(dependency["path"]))

    def build_library(self) -> Built:
        """Builds the package's library, with all that it depends on, as one archive."""
        if not any(_LIBRARY_KINDS.intersection(it["kind"]) for it in self._package["targets"]):
            fix = "Move the code to src/lib.rs, and put `fwp::stage!(TYPE);` in place of `main`."
            raise self._mistake("a stage is a library, and this package has none", fix)
        return self.build(["--lib", "--crate-type=staticlib"])

    def build(self, selection: Sequence[str]) -> Built:
        """Builds the Cargo target that these options select."""
        command = ["cargo", "rustc", *selection, "--release", f"--target={self._triple}"]
        command += ["--message-format=json-render-diagnostics", "--color=never"]
        command += [f"--config=profile.release.{setting}" for setting in _PROFILE]
        command += ["--", "-Cdebuginfo=full"]  # for this crate alone, so that gdb shows variables
        messages, diagnostics = self._run_showing_progress(command)
        artifacts = [it for it in messages if it["reason"] == "compiler-artifact"]
        own = [it for it in artifacts if it["package_id"] == self._package["id"]]
        file = Path(own[-1]["filenames"][0])
        # Cargo lists every local file that went in, such as those of `include_bytes!`.
        rule = os.fsdecode(file.with_suffix(".d").read_bytes())
        for word in re.findall(r"(?:\\ |\S)+", rule)[1:]:
            inputs.note(self._workspace / word.replace("\\ ", " "))
        return Built(file, {it["target"]["name"] for it in artifacts}, diagnostics)

    def _mistake(self, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=str(self.manifest), fix=fix)

    def _ask(self, *command: str) -> str:
        """Runs a quick command in the package's folder, where rustup finds its chosen toolchain."""
        process = subprocess.run(
            command, cwd=self._folder, stdin=subprocess.DEVNULL, capture_output=True
        )
        if process.returncode:
            raise ToolError(self._with_users_paths(os.fsdecode(process.stderr), self._folder))
        return os.fsdecode(process.stdout)

    def _find_sysroot(self, target: Target) -> Path:
        """Returns the toolchain's folder, having checked that it has the target's libraries."""
        questions = ["--print=sysroot", "--print=target-libdir", f"--target={self._triple}"]
        sysroot, libraries = self._ask("rustc", *questions).splitlines()
        if not Path(libraries).is_dir():
            cause = f"Rust's standard library for {target.arch} is not installed"
            raise self._mistake(cause, f"Run `rustup target add {self._triple}`.")
        return Path(sysroot)

    def _find_package(self, packages: list[dict[str, Any]]) -> dict[str, Any]:
        for package in packages:
            if Path(package["manifest_path"]).parent == self._folder:
                return package
        fix = "Give the Cargo.toml of the member that is the stage."
        raise self._mistake("this is a workspace, and not a package", fix)

    def _environment(self) -> dict[str, str]:
        """The user's environment, less what would make the output depend on it."""
        flags = list(_RUSTFLAGS)
        # If the standard library's source is installed, rustc names files by their paths in that.
        if (source := self._sysroot / "lib/rustlib/src/rust").is_dir():
            version = dict(re.findall(r"(?m)^(\S+): (.*)", self._ask("rustc", "-vV")))
            flags.append(f"--remap-path-prefix={source}=/rustc/{version['commit-hash']}")
        # The `cc` crate compiles the C that some crates hold.
        cargo_home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
        c_flags = ["-fno-omit-frame-pointer", f"-ffile-prefix-map={cargo_home}=<cargo>"]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CARGO_PROFILE_", "CFLAGS"))
        }
        return inherited | {
            "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(flags),
            "CARGO_INCREMENTAL": "0",
            "CARGO_TERM_PROGRESS_WHEN": "never",
            "CC_SHELL_ESCAPED_FLAGS": "1",
            f"CFLAGS_{self._triple.replace('-', '_')}": shlex.join(c_flags),
            "EDGECTL_WORKSPACE": str(self._workspace),
            "RUSTC_WRAPPER": str(LIBS / "cargo/rustc-wrapper"),
            "SOURCE_DATE_EPOCH": "0",
        }

    def _run_showing_progress(self, command: list[str]) -> tuple[list[Any], str]:
        """Returns Cargo's JSON messages, and the warnings that it printed."""
        diagnostics = []
        with tempfile.TemporaryFile() as output:
            with subprocess.Popen(
                command,
                cwd=self._folder,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
            ) as process:
                assert process.stderr
                for line in map(os.fsdecode, process.stderr):
                    if not (status := _STATUS.match(line)):
                        diagnostics.append(line)
                    elif status[1] in _SLOW_STEPS:
                        click.echo(printable(line), err=True, nl=False)
            text = self._with_users_paths("".join(diagnostics), self._workspace)
            if process.returncode:
                raise ToolError(text)
            output.seek(0)
            # A procedural macro may print lines of its own.
            return [json.loads(line) for line in output if line.startswith(b'{"reason":')], text

    def _with_users_paths(self, diagnostics: str, base: Path) -> str:
        """Rewrites the places in diagnostics, which start at `base`, as the user types them."""

        def rewrite(match: re.Match[str]) -> str:
            path = self.manifest.parent / os.path.relpath(base / match[2], self._folder)
            inputs.note(path)
            return match[1] + os.path.normpath(path)

        return re.sub(r"(?m)^( *--> )([^/<].*?)(?=:\d+:\d+$)", rewrite, diagnostics).strip()


def _note_package(folder: Path) -> None:
    for pattern in ("Cargo.toml", "*.rs", "src/**/*.rs"):
        inputs.note_all(folder, pattern)
