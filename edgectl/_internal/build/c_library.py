"""Adds the full C library to a link that needs more than the core.

The full library is hundreds of files, so it is compiled only when a stage first needs it. It is an
archive, from which the linker takes only what is still undefined.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from edgectl._internal.build import cache, musl, toolchain
from edgectl._internal.build.compilers.table import compile_own
from edgectl._internal.build.targets import Target
from edgectl._internal.places import LIBS

# The functions that libs/libc/host_wrappers.c wraps.
_WRAPPED = ("acosh", "acoshf", "log2", "log10", "powl", "remquol", "tgammal", "srand48", "srandom")
LINK_FLAGS = [f"--wrap={name}" for name in _WRAPPED]

_compiling = threading.Lock()  # several links may need the library at once


def link(target: Target, run: Callable[[list[str | Path]], object]) -> list[str | Path]:
    """Calls `run` with a link's extra arguments: first without the full library, and if need be
    again with it. Returns the arguments with which the link succeeded.
    """
    arguments: list[str | Path] = [*LINK_FLAGS]
    try:
        run(arguments)
    except toolchain.ToolError as error:
        if "undefined" not in str(error):
            raise
        arguments += archives(target)
        run(arguments)
    return arguments


def archives(target: Target) -> list[Path]:
    """The full library: edgectl's part, and then musl's."""
    with _compiling:
        own = cache.cached(cache.entry("libc/full", target), partial(_make_own, target))
        return [own, cache.cached(_musl_entry(target), partial(_make_musl, target))]


def _make_own(target: Target, out: Path) -> None:
    sources = sorted(LIBS.glob("libc/full/*.c"))
    _archive([compile_own(target, path, toolchain.RUNTIME_FLAGS) for path in sources], out)


def _musl_entry(target: Target) -> Path:
    headers = [path.read_bytes() for path in sorted(LIBS.glob("libc/musl_arch/*.h"))]
    return cache.lasting_entry(_musl_command(target), musl.full_sources(target), headers)


def _musl_command(target: Target) -> list[str]:
    return ["clang", *musl.flags(target), *toolchain.c_flags(target), "-c"]


def _make_musl(target: Target, out: Path) -> None:
    sources = musl.full_sources(target)
    label = "compiling the rest of the C library (first use only)"
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):

        def compile_file(source: Path) -> Path:
            path = Path(folder, f"{source.parent.name}-{source.stem}.o")
            toolchain.zig(*_musl_command(target), source, "-o", path)
            return path

        results = pool.map(compile_file, sources)
        with click.progressbar(results, len(sources), label, file=sys.stderr) as bar:
            _archive(list(bar), out)


def _archive(objects: list[Path], out: Path) -> None:
    toolchain.zig("ar", "rcsD", out, *objects)
