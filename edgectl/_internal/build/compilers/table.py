"""The table from a file's suffix to its compiler, through which the build compiles every file."""

from collections.abc import Sequence
from pathlib import Path

from edgectl._internal.build.compilers import assembly, c, cxx, prebuilt, proto, rust, zig
from edgectl._internal.build.compilers.interface import Compiled, Compiler, TenantSource
from edgectl._internal.build.targets import Target

# A key is the end of a file's name, so it can be a whole name too. Its case is ignored.
COMPILERS = {
    ".c": c.COMPILER,
    **dict.fromkeys(cxx.SUFFIXES, cxx.COMPILER),
    ".o": prebuilt.COMPILER,
    ".a": prebuilt.COMPILER,
    ".s": assembly.COMPILER,
    ".zig": zig.COMPILER,
    ".proto": proto.COMPILER,
    rust.MANIFEST: rust.COMPILER,
}


def source_compilers() -> dict[str, Compiler]:
    """The rows for the files that a stage's `source` may list."""
    return {
        suffix: compiler for suffix, compiler in COMPILERS.items() if compiler.stage_key == "source"
    }


def _compiler_for(name: str) -> Compiler:
    return next(COMPILERS[suffix] for suffix in COMPILERS if name.lower().endswith(suffix.lower()))


def is_source(name: str) -> bool:
    """Whether a stage's `source` may list a file of this name."""
    return name.lower().endswith(tuple(map(str.lower, source_compilers())))


def compile_own(target: Target, source: Path, flags: Sequence[str] = ()) -> Path:
    """Compiles a file that is installed with edgectl, and returns the object file."""
    compiler = _compiler_for(source.name)
    assert compiler.compile_own, source
    return compiler.compile_own(target, source, flags)


def compile_tenant(target: Target, source: TenantSource, suffix: str | None = None) -> Compiled:
    """Compiles a user's file. `suffix` picks the compiler if the file's name need not show it."""
    compiler = _compiler_for(suffix or source.path)
    assert compiler.compile_tenant, source.path
    return compiler.compile_tenant(target, source)
