"""Compiles C with clang: edgectl's own files, a tenant's files, and generated code."""

import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from edgectl._internal import inputs
from edgectl._internal.build import cache, toolchain
from edgectl._internal.build.compilers.interface import Compiled, Compiler, TenantSource
from edgectl._internal.build.targets import Target


def compile_own(target: Target, source: Path, flags: Sequence[str]) -> Path:
    def make(out: Path) -> None:
        toolchain.zig("clang", *flags, *toolchain.c_flags(target), "-c", source, "-o", out)

    return cache.cached(cache.entry(target, source, flags), make)


def compile_text(target: Target, text: str, flags: Sequence[str] = (), data: bytes = b"") -> Path:
    """Compiles generated C. While it compiles, a file named `data` beside it holds those bytes."""

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "generated.c").write_text(text)
            (folder / "data").write_bytes(data)
            options = [*toolchain.c_flags(target), *toolchain.RUNTIME_FLAGS, "-g0", *flags]
            toolchain.zig("clang", *options, "-c", "generated.c", "-o", out, cwd=folder)

    return cache.cached(cache.entry(target, text, flags, hashlib.sha256(data).digest()), make)


def compile_tenant(target: Target, source: TenantSource) -> Compiled:
    return compile_as(
        target, source, "c", [*toolchain.c_flags(target), "-Wall", "-Wno-pointer-sign"]
    )


def compile_as(
    target: Target, source: TenantSource, language: str, flags: Sequence[str]
) -> Compiled:
    """Compiles a tenant's file in one of clang's languages, with that language's flags.

    The cache key is the preprocessed text, so the preprocessor runs in every build.
    """
    arguments = list(flags)
    if not target.is_board:
        # Stack probes make a large frame touch the stack's guard rather than step over it. A board
        # needs none, because its guard has no end.
        arguments.append("-fstack-clash-protection")
    arguments += [*source.c_flags, "-x", language, f"./{source.path}"]

    preprocessed = _preprocess(arguments, source.folder)
    path = cache.entry(target, source.path, source.c_flags, hashlib.sha256(preprocessed).digest())
    warnings = path.with_suffix(".txt")  # kept, so that a cached build prints them too

    def make(out: Path) -> None:
        process = toolchain.zig("clang", *arguments, "-c", "-o", out, cwd=source.folder)
        warnings.write_bytes(process.stderr)

    cache.cached(path, make)
    return Compiled([path], warnings.read_text(errors="replace").strip())


def _preprocess(arguments: list[str], folder: Path) -> bytes:
    """Returns the preprocessed source, and notes each file that it includes as an input."""
    with tempfile.TemporaryDirectory() as name:
        rule = Path(name, "rule")
        process = toolchain.zig("clang", *arguments, "-E", "-MD", "-MF", rule, cwd=folder)
        for file in _prerequisites(os.fsdecode(rule.read_bytes())):
            inputs.note(folder / file)
    return process.stdout


def _prerequisites(rule: str) -> list[str]:
    """The files after the colon of a Makefile rule, with Make's escapes undone."""
    words = re.findall(r"(?:\\ |\S)+", rule)
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words[1:]]


COMPILER = Compiler("C", compile_own, compile_tenant, stage_key="source")
