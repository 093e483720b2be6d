"""Compiles a Rust stage: a Cargo package, which becomes one archive with its own copy of std."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from edgectl._internal.build import cache, toolchain
from edgectl._internal.build.compilers import c, prebuilt
from edgectl._internal.build.compilers.interface import Compiled, Compiler, TenantSource
from edgectl._internal.build.rust import fwp_crate, manifest_file
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS

MANIFEST = "Cargo.toml"


def manifests(sources: Iterable[str]) -> list[str]:
    """Those of a stage's files that are Cargo packages."""
    return [source for source in sources if Path(source).name == MANIFEST]


def package_name(manifest: Path) -> str:
    """The name in a Cargo.toml, or "" if it has none. Cargo will report that."""
    return str(manifest_file.lookup(manifest, "package", "name") or "")


def compile_tenant(target: Target, source: TenantSource) -> Compiled:
    """Cargo runs in every build, and decides for itself what is out of date."""
    from edgectl._internal.build.rust import cargo, os_calls  # a C stage needs neither

    manifest = source.folder / source.path
    if target.is_board:
        fix = "Write the stage in C, or run the chain on a host."
        raise Mistake("a Rust stage cannot run on a board", where=str(manifest), fix=fix)
    fwp_crate.provide(manifest)
    if source.procedures:
        from edgectl._internal.build.proto import rust_code  # slow to import

        rust_code.provide(manifest, source.procedures)
    built = cargo.Project(manifest, target).build_library()
    content = built.file.read_bytes()

    def make(out: Path) -> None:
        out.write_bytes(content)
        os_calls.check(target, out, built.crates, manifest)

    archive = cache.cached(cache.entry(target, MANIFEST, hashlib.sha256(content).digest()), make)
    support = c.compile_own(target, LIBS / "cargo/std_support.c", toolchain.RUNTIME_FLAGS)
    return Compiled([support], built.warnings, archives=[archive], libraries=[prebuilt.GLIBC])


COMPILER = Compiler("Rust", compile_tenant=compile_tenant, stage_key="source")
