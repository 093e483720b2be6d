"""Compiles Zig: part of the C library, compiler-rt, and the cryptography of `caplets`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from edgectl._internal.build import cache, toolchain
from edgectl._internal.build.compilers.interface import Compiler
from edgectl._internal.build.targets import Target

_FLAGS = [
    "-fstrip",
    "-fsingle-threaded",
    "-ffunction-sections",
    "-fdata-sections",
    "-fno-unwind-tables",
]
_BOARD_FLAGS = ["-O", "ReleaseSmall"]
_HOST_FLAGS = ["-O", "ReleaseFast", "-fPIC", "-fno-omit-frame-pointer"]


def compile_own(target: Target, source: Path, flags: Sequence[str]) -> Path:
    def make(out: Path) -> None:
        options = ["-target", target.triple, "-mcpu", target.cpu, *_FLAGS]
        options += _BOARD_FLAGS if target.is_board else _HOST_FLAGS
        with tempfile.TemporaryDirectory() as folder:
            caches = ["--cache-dir", folder, "--global-cache-dir", folder]
            toolchain.zig("build-obj", source, *options, *flags, *caches, f"-femit-bin={out}")

    return cache.cached(cache.entry(target, source, flags), make)


COMPILER = Compiler("Zig", compile_own=compile_own)
