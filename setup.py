"""Adds edgectl/vendor to the package, so that building a chain needs neither Rust nor a network."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
CRATE = ["--locked", "--manifest-path", str(ROOT / "libs/rust/Cargo.toml")]


def can_cross_compile(arch: str) -> bool:
    """Whether Rust's target is installed, and the C compiler that ring's build looks for."""
    query = ["rustc", "--print=target-libdir", f"--target={arch}-unknown-linux-gnu"]
    has_target = Path(subprocess.check_output(query, text=True).strip()).is_dir()
    return has_target and shutil.which(f"{arch}-linux-gnu-gcc") is not None


def fill(vendor: Path) -> None:
    found = json.loads(subprocess.check_output(["cargo", "metadata", "--format-version=1", *CRATE]))
    manifest = next(each["manifest_path"] for each in found["packages"] if each["name"] == "lwip")
    lwip, target = Path(manifest).parent, ROOT / "target/guest"
    # No path of this machine goes into the library, and nothing that needs a thread's own storage.
    env = os.environ | {
        "CARGO_ENCODED_RUSTFLAGS": f"--remap-path-prefix={lwip.parent}=<crates>",
        "CFLAGS": "-fno-stack-protector -U_FORTIFY_SOURCE "
        f"-ffile-prefix-map={lwip.parent}=<crates>",
    }
    command = ["cargo", "build", "--release", "--target-dir", str(target), *CRATE]
    shutil.rmtree(vendor, ignore_errors=True)
    for part in ("core", "include"):
        shutil.copytree(lwip / "src" / part, vendor / "lwip" / part)
    shutil.copy(lwip / "COPYING", vendor / "lwip")
    for arch in ("x86_64", "aarch64"):
        if arch == platform.machine():
            subprocess.run(command, check=True, env=env)
            shutil.copy(target / "release/libguest.a", vendor / f"libguest-{arch}.a")
        elif can_cross_compile(arch):
            triple = f"{arch}-unknown-linux-gnu"
            subprocess.run([*command, f"--target={triple}"], check=True, env=env)
            shutil.copy(target / triple / "release/libguest.a", vendor / f"libguest-{arch}.a")


class BuildWithVendor(build_py):
    def run(self) -> None:
        super().run()
        fill(Path(ROOT if self.editable_mode else self.build_lib, "edgectl/vendor"))


if __name__ == "__main__":
    setup(cmdclass={"build_py": BuildWithVendor})
