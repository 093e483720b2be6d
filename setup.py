"""The parts of the wheel's build that pyproject.toml cannot express.

This file fills edgectl/vendor with the sources of lwIP and nghttp2 and the compiled guest
libraries, so that building a chain needs neither Rust nor a network. The licence texts that NOTICE
speaks of go there too. It also gives the wheel its tag.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# Cargo's arguments for libs/rust and libs/linux, the Rust code that runs in a sandbox.
GUEST = ["--locked", "--manifest-path", str(ROOT / "libs/rust/Cargo.toml")]
LAYER = ["--locked", "--manifest-path", str(ROOT / "libs/linux/Cargo.toml")]
TRIPLES = {arch: f"{arch}-unknown-linux-gnu" for arch in ("x86_64", "aarch64")}
LICENCE_FILE = re.compile("licen[cs]e|copying|copyright|notice|mpl-", re.IGNORECASE)
# The licences that the notice of Rust's standard library names without giving their texts.
RUST_LICENCES = ("Apache-2.0", "MIT", "Unicode-3.0")


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def can_cross_compile(arch: str) -> bool:
    """Whether Rust's target is installed, and the C compiler that ring's build looks for."""
    libdir = output("rustc", "--print=target-libdir", f"--target={TRIPLES[arch]}")
    return Path(libdir).is_dir() and shutil.which(f"{arch}-linux-gnu-gcc") is not None


def add_lwip(vendor: Path, lwip: Path) -> None:
    for part in ("core", "include"):
        shutil.copytree(lwip / "src" / part, vendor / "lwip" / part)
    shutil.copy(lwip / "COPYING", vendor / "lwip")


def add_nghttp2(vendor: Path, crate: Path) -> None:
    """Copies the library's source, and fills in its version, which ends the crate's own."""
    source, folder = crate / "nghttp2", vendor / "nghttp2"
    headers = folder / "include/nghttp2"
    headers.mkdir(parents=True)
    for file in (source / "COPYING", *source.glob("lib/*.[ch]")):
        shutil.copy(file, folder)
    shutil.copy(source / "lib/includes/nghttp2/nghttp2.h", headers)
    version = crate.name.rpartition("+")[2]
    text = (source / "lib/includes/nghttp2/nghttp2ver.h.in").read_text("utf-8")
    text = text.replace("@PACKAGE_VERSION_NUM@", "0x" + bytes(map(int, version.split("."))).hex())
    (headers / "nghttp2ver.h").write_text(text.replace("@PACKAGE_VERSION@", version), "utf-8")


def add_guest_libraries(vendor: Path, crates: Path) -> None:
    """Builds libs/rust for this processor, and for the other if it can be cross-compiled.

    `crates` is the folder in which Cargo has unpacked the dependencies' sources.
    """
    target = ROOT / "target/guest"
    # Keep this machine's paths out of the library, and code that needs thread-local storage, as
    # the stack protector does.
    env = os.environ | {
        "CARGO_ENCODED_RUSTFLAGS": f"--remap-path-prefix={crates}=<crates>",
        "CFLAGS": f"-fno-stack-protector -U_FORTIFY_SOURCE -ffile-prefix-map={crates}=<crates>",
    }
    command = ["cargo", "build", "--release", "--target-dir", str(target), *GUEST]
    for arch, triple in TRIPLES.items():
        if arch == platform.machine():
            subprocess.run(command, check=True, env=env)
            shutil.copy(target / "release/libguest.a", vendor / f"libguest-{arch}.a")
        elif can_cross_compile(arch):
            subprocess.run([*command, f"--target={triple}"], check=True, env=env)
            shutil.copy(target / triple / "release/libguest.a", vendor / f"libguest-{arch}.a")


def add_linux_layer(vendor: Path, crates: Path) -> None:
    """Builds libs/linux, the image of a program's group, if this machine can link for x86-64."""
    triple = TRIPLES["x86_64"]
    flags = [
        "-Crelocation-model=static",
        "-Cstrip=symbols",
        f"--remap-path-prefix={crates}=<crates>",
    ]
    flags += [f"--remap-path-prefix={ROOT}/=", "--remap-path-prefix=src=libs/linux/src"]
    if platform.machine() != "x86_64":
        if not can_cross_compile("x86_64"):
            return
        flags.append("-Clinker=x86_64-linux-gnu-gcc")
    target = ROOT / "target/linux"
    # With a --target, the flags do not reach build scripts and macros.
    command = [
        "cargo",
        "build",
        "--release",
        f"--target-dir={target}",
        f"--target={triple}",
        *LAYER,
    ]
    env = os.environ | {"CARGO_ENCODED_RUSTFLAGS": "\x1f".join(flags)}
    subprocess.run(command, check=True, env=env)
    shutil.copyfile(target / triple / "release/layer", vendor / "linux-x86_64.elf")


def add_crates_licences(
    folder: Path, crates: Path, *cargo_arguments: str, package: Path | None = None
) -> None:
    """Copies the licence files of the third-party crates that a package links, with an index.

    Macros and build scripts are left out, since they are not linked. So are the project's own
    crates: `cargo tree` prints a path after their versions, so the pattern does not match them.
    `package` is the folder of one of several packages that are built together.
    """
    options = ("--edges=normal,no-proc-macro", "--prefix=none", "--no-dedupe")
    tree = output("cargo", "tree", *options, *cargo_arguments)
    if package:
        [tree] = [it for it in tree.split("\n\n") if f"({package})" in it.partition("\n")[0]]
    index = {}
    for name, version in sorted(set(re.findall(r"^(\S+) v(\S+)$", tree, re.MULTILINE))):
        source = crates / f"{name}-{version}"
        about = tomllib.loads((source / "Cargo.toml").read_text("utf-8"))["package"]
        index[source.name] = {key: about.get(key) for key in ("license", "authors", "repository")}
        for file in source.rglob("*"):
            if file.is_file() and LICENCE_FILE.match(file.name):
                copy = folder / file.relative_to(crates)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)
    (folder / "index.json").write_text(json.dumps(index, indent=1))


def add_rust_licences(folder: Path) -> None:
    """Copies the licence texts of Rust's standard library, which rustup's toolchains have.

    Another toolchain may lack them. The package then works, but is not fit to redistribute.
    """
    docs = Path(output("rustc", "--print=sysroot"), "share/doc/rust")
    files = [
        docs / "COPYRIGHT-library.html",
        *(docs / f"licenses/{it}.txt" for it in RUST_LICENCES),
    ]
    folder.mkdir()
    for file in filter(Path.exists, files):
        shutil.copy(file, folder)


def fill_vendor(vendor: Path) -> None:
    packages = json.loads(output("cargo", "metadata", "--format-version=1", *GUEST))["packages"]
    folders = {it["name"]: Path(it["manifest_path"]).parent for it in packages}
    crates = folders["lwip"].parent
    licences = vendor / "licenses"
    shutil.rmtree(vendor, ignore_errors=True)
    add_lwip(vendor, folders["lwip"])
    add_nghttp2(vendor, folders["libnghttp2-sys"])
    add_guest_libraries(vendor, crates)
    add_linux_layer(vendor, crates)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    for program in project["tool"]["setuptools-rust"]["bins"]:
        # Packages that are built together get each other's features, and with those more crates.
        manifest = ROOT / program["path"]
        arguments = (*program["args"], f"--manifest-path={manifest}")
        folder = licences / program["target"]
        add_crates_licences(folder, crates, *arguments, package=manifest.parent)
    targets = (f"--target={it}" for it in TRIPLES.values())
    add_crates_licences(licences / "guest", crates, *GUEST, *targets)
    add_crates_licences(licences / "linux", crates, *LAYER, f"--target={TRIPLES['x86_64']}")
    add_rust_licences(licences / "rust")


class BuildWithVendor(build_py):
    def run(self) -> None:
        super().run()
        fill_vendor(Path(ROOT if self.editable_mode else self.build_lib, "edgectl/vendor"))


def glibc_needed(program: Path) -> int | None:
    """The minor version of the oldest glibc 2 that can load `program`. None for another libc."""
    content = program.read_bytes()
    minors = [int(it) for it in re.findall(rb"\0GLIBC_2\.([0-9]+)", content)]
    if b"\0GLIBC_ABI_DT_RELR\0" in content:
        minors.append(36)  # packed relocations came in glibc 2.36
    return max(minors, default=None)


class WheelForAnyPython(bdist_wheel):
    """The wheel has programs but no extension module, so only the processor and glibc matter."""

    def get_tag(self) -> tuple[str, str, str]:
        *_, system = super().get_tag()
        programs = Path(self.bdist_dir).glob("*.data/scripts/edged*")
        if minor := max(filter(None, map(glibc_needed, programs)), default=None):
            system = re.sub("^linux_", f"manylinux_2_{minor}_", system)
        return "py3", "none", system


if __name__ == "__main__":
    setup(cmdclass={"build_py": BuildWithVendor, "bdist_wheel": WheelForAnyPython})
