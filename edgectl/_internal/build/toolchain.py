"""Finds and runs the `zig` program of the `ziglang` package, which holds clang and lld too.

The modules in compilers/ and the linking steps all run their tools through `zig`. The output
depends on nothing of this machine: no path, no date and no environment variable.
"""

import importlib.metadata
import subprocess
from pathlib import Path

from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS, MCU_PORT, VENDOR

ZIGLANG = importlib.metadata.distribution("ziglang")
ZIG = Path(str(ZIGLANG.locate_file("ziglang/zig")))
ZIG_LIB = ZIG.parent / "lib"  # clang's headers, and the source of the C library
_TIMEOUT_SECONDS = 300

# For C that includes the runtime's private headers.
RUNTIME_FLAGS = [f"-I{LIBS}/runtime", "-fno-builtin-malloc"]


class ToolError(Exception):
    """A compiler or the linker failed. The message is the tool's error output."""


def zig(*arguments: str | Path, cwd: Path | None = None) -> subprocess.CompletedProcess[bytes]:
    """Runs a subcommand of `zig`, such as `clang` or `ld.lld`. Raises ToolError if that fails."""
    try:
        process = subprocess.run(
            [ZIG, *arguments],
            cwd=cwd,
            env={"SOURCE_DATE_EPOCH": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Mistake(f"the compiler did not finish in {_TIMEOUT_SECONDS} seconds") from None
    if process.returncode:
        raise ToolError(process.stderr.decode(errors="replace").strip())
    return process


def c_flags(target: Target) -> list[str]:
    """The flags that clang gets for all guest code, whether a tenant's or edgectl's."""
    return [
        f"--target={target.triple}",
        *target.c_flags,
        "-std=gnu17",
        "-g",
        "-nostdinc",
        "-ffunction-sections",
        "-fdata-sections",
        "-fvisibility=hidden",
        "-fno-asynchronous-unwind-tables",
        "-fno-unwind-tables",
        "-fno-stack-protector",
        "-fno-delete-null-pointer-checks",  # a null dereference must fault, not be optimised away
        "-fdebug-compilation-dir=.",
        "-fno-color-diagnostics",
        # These keep this machine's paths out of `__FILE__` and the debugging information.
        f"-ffile-prefix-map={LIBS}=<edgectl>",
        f"-ffile-prefix-map={MCU_PORT}=<edgectl>",
        f"-ffile-prefix-map={LIBS}/stages=<built-in>",
        f"-ffile-prefix-map={ZIG_LIB}=<libc>",
        f"-ffile-prefix-map={VENDOR}=<vendor>",
        f"-I{LIBS}/include",
        f"-isystem{ZIG_LIB}/libc/include/{target.arch}-linux-musl",
        f"-isystem{ZIG_LIB}/libc/include/generic-musl",
        f"-isystem{ZIG_LIB}/include",
    ]
