"""Adds edgectl/vendor to the package, so that building a chain needs neither Rust nor a network."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
CRATE = ["--locked", "--manifest-path", str(ROOT / "libs/rust/Cargo.toml")]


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
    subprocess.run(command, check=True, env=env)
    shutil.rmtree(vendor, ignore_errors=True)
    for part in ("core", "include"):
        shutil.copytree(lwip / "src" / part, vendor / "lwip" / part)
    shutil.copy(lwip / "COPYING", vendor / "lwip")
    shutil.copy(target / "release/libguest.a", vendor)


class BuildWithVendor(build_py):
    def run(self) -> None:
        super().run()
        fill(Path(ROOT if self.editable_mode else self.build_lib, "edgectl/vendor"))


if __name__ == "__main__":
    setup(cmdclass={"build_py": BuildWithVendor})
