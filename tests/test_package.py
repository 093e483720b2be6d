"""The package as pip installs it."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, tool

from edgectl._internal import places
from edgectl._internal.build import bundle, chain
from edgectl._internal.places import VENDOR

# With which a program under Apache-2.0 may be linked. MPL-2.0 covers only a crate's own files.
LICENCES = {"0BSD", "Apache-2.0", "BSD-3-Clause", "ISC", "MIT", "MPL-2.0", "Zlib"}
LICENCES |= {"BSD-2-Clause", "Unicode-3.0"}
LICENCES |= {"CDLA-Permissive-2.0"}  # for data: it asks only that its text goes with the data
SCRIPTS = Path(sysconfig.get_path("scripts"))
PROGRAMS = sorted(it.name for it in SCRIPTS.glob("edged*"))


def test_it_works_outside_the_checkout_without_a_system_compiler(tmp_path):
    """With nothing on PATH and an empty cache: starts a chain, builds it and runs its own test."""
    env = {"PATH": str(tmp_path / "nothing"), "EDGECTL_HOME": str(tmp_path / "home")}

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    edgectl = SCRIPTS / "edgectl"
    run(edgectl, "init", "hello")
    source = tmp_path / "hello/hello.c"
    telling = 'assert(msg->len); fwp_log("%s %s %s", __FILE__, __DATE__, __TIME__); fwp_reply('
    before, after = source.read_text().split("fwp_reply(")
    source.write_text(f"#include <assert.h>\n{before}{telling}{after}")
    run(edgectl, "build", "hello", "-o", "hello.bundle")
    assert "1 passed" in run(sys.executable, "-m", "pytest", "hello")

    # An empty cache takes long to fill, so this also shows that it makes no difference.
    content = (tmp_path / "hello.bundle").read_bytes()
    elsewhere = shutil.copytree(tmp_path / "hello", tmp_path / "some where/else")
    assert content == bundle.seal(chain.load(elsewhere)).content
    for folder in (tmp_path, sysconfig.get_path("purelib"), places.LIBS, places.cache()):
        assert os.fsencode(folder) not in content, "another install would give other bytes"


@pytest.mark.parametrize("part", [*PROGRAMS, "guest"])
def test_each_crate_that_is_linked_has_its_notice_and_a_fitting_licence(part):
    binaries = VENDOR.glob("libguest-*.a") if part == "guest" else [SCRIPTS / part]
    folder = VENDOR / "licenses" / part
    index = json.loads((folder / "index.json").read_text())
    # A binary names the source file of each place where it could panic.
    text = "".join(it.read_text("latin-1") for it in binaries)
    linked = {*re.findall(r"(?:registry/src/[^/]+|<crates>)/([\w.+-]+)/", text)}
    assert linked
    assert linked <= index.keys()
    for crate, about in index.items():
        for term in about["license"].split(" AND "):
            assert LICENCES & {*re.split(" OR |/", term.strip("()"))}, crate
    # NOTICE names those that take more than a copy of their text.
    notice = importlib.metadata.distribution("edgectl").read_text("licenses/NOTICE")
    for crate, about in index.items():
        if "MPL" in about["license"] or not (folder / crate).is_dir():
            assert crate.rsplit("-", 1)[0] in notice


def test_the_other_licences_are_installed():
    package = importlib.metadata.distribution("edgectl")
    assert package.metadata["License-Expression"] == "Apache-2.0"
    assert "Apache License" in package.read_text("licenses/LICENSE")
    for name in (
        "lwip/COPYING",
        "nghttp2/COPYING",
        "licenses/rust/COPYRIGHT-library.html",
        "licenses/rust/MIT.txt",
    ):
        assert "Copyright" in (VENDOR / name).read_text()


def test_the_wheel_is_for_any_python_and_the_glibc_that_its_programs_need():
    package = importlib.metadata.distribution("edgectl")
    assert not [it for it in package.files if it.suffix == ".so"]
    said = tool(
        "readelf", "--wide", "--dynamic", "--version-info", *(SCRIPTS / it for it in PROGRAMS)
    )
    # Every manylinux system has these.
    for library in re.findall(r"Shared library: \[(.+)\]", said):
        assert re.match(r"(lib(c|m|dl|rt|util|pthread|gcc_s)\.so|ld-linux)", library)
    minors = [*map(int, re.findall(r"Name: GLIBC_2\.(\d+)", said)), 36 * ("DT_RELR" in said)]
    tag = f"py3-none-manylinux_2_{max(minors)}_{platform.machine()}"
    assert re.findall(r"Tag: (.+)", package.read_text("WHEEL")) == [tag]


def test_only_what_makes_bundles_is_exact_and_the_constraints_pin_all_that_is_needed():
    def required_by(name, extras):
        environments = [{"extra": it} for it in ("", *extras)]
        found = map(Requirement, importlib.metadata.requires(name) or [])
        return [it for it in found if not it.marker or any(map(it.marker.evaluate, environments))]

    waiting = required_by("edgectl", ["dev", "infer", "test"])
    exact = {it.name for it in waiting if any(each.operator == "==" for each in it.specifier)}
    assert exact == {"ziglang", "emx-onnx-cgen", "brotli", "deflate"}

    needed = {"edgectl"}
    while waiting:
        requirement = waiting.pop()
        if (name := canonicalize_name(requirement.name)) not in needed:
            needed.add(name)
            waiting += required_by(name, requirement.extras)
    pinned = re.findall(r"(?m)^([\w.-]+)==", (ROOT / "ci/constraints.txt").read_text())
    assert needed - {*map(canonicalize_name, pinned)} == {"edgectl"}
