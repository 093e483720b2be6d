"""Lists and compiles what a group's stages are linked with.

That is edgectl's runtime, the C library, a platform's start-up code, and the Rust library.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from edgectl._internal import places
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.compilers.table import compile_own
from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import RUNTIME_FLAGS, ZIG_LIB
from edgectl._internal.places import LIBS

_MUSL = ZIG_LIB / "libc/musl"
# The files that are taken from musl, by folder. The rest of the C library is written in Zig:
# lib/c.zig and lib/compiler_rt.zig.
_MUSL_SOURCES = {
    "stdio": "vfprintf vsnprintf snprintf vsprintf sprintf printf vprintf fprintf puts fputs fwrite"
    " __towrite __overflow putc_unlocked vfscanf vsscanf sscanf __toread __uflow",
    "internal": "floatscan intscan shgetc",
    "stdlib": "strtod atof",
    "locale": "localeconv",
    "network": "htons htonl ntohs ntohl inet_ntop inet_pton",
    "math": "__fpclassifyl __signbitl scalbn scalbnl atan2 atan2f pow pow_data powf powf_data"
    " exp_data exp2f_data ldexp expm1 sinh __expo2 __math_divzero __math_divzerof __math_invalid"
    " __math_invalidf __math_oflow __math_oflowf __math_uflow __math_uflowf __math_xflow"
    " __math_xflowf",
}
_HOST_ONLY_SOURCES = ("ring.c",)  # a board has no rings: its kernel copies each message at once


def library_jobs(target: Target) -> list[Job]:
    """Jobs that compile the runtime and the C library. The linker keeps only what is used."""
    # If printf's 7 KiB buffer for floats were inlined, every call of printf would dirty one more
    # page of stack.
    no_large_inlining = "-finline-max-stacksize=1024"
    musl_flags = [*_musl_flags(target), *target.lto_flags, "-w", no_large_inlining]
    return [
        partial(compile_own, target, ZIG_LIB / "compiler_rt.zig", ["-fno-builtin"]),
        partial(compile_own, target, ZIG_LIB / "c.zig", ["-lc"]),
        *(partial(compile_own, target, path, own_flags(target, path)) for path in _runtime(target)),
        *(partial(compile_own, target, path, musl_flags) for path in _musl(target)),
    ]


def own_flags(target: Target, source: Path) -> list[str]:
    """The extra flags for one file of libs/runtime or libs/libc."""
    if target.arch == "aarch64" and source.name == "dispatch.c":
        return [*RUNTIME_FLAGS, f"-include{LIBS}/platform/sandbox/aarch64_jumps.h"]
    flags = [*RUNTIME_FLAGS, *target.lto_flags]
    if source.name == "streams.c":  # which includes musl's private headers
        flags += _musl_flags(target)
    return flags


def compile_platform(target: Target, folders: Sequence[str]) -> list[Path]:
    """Compiles the C and assembly in these folders of libs/platform."""
    sources = (path for name in folders for path in sorted(LIBS.glob(f"platform/{name}/*.[cS]")))
    return [compile_own(target, source, RUNTIME_FLAGS) for source in sources]


def rust_library(target: Target) -> list[Path]:
    """The library that setup.py built from libs/rust, and the C functions that it calls."""
    return [
        compile_own(target, LIBS / "rust/system.c", RUNTIME_FLAGS),
        places.rust_library(target.arch),
    ]


def _runtime(target: Target) -> list[Path]:
    sources = sorted([*LIBS.glob("runtime/*.c"), *LIBS.glob("libc/*.c")])
    if target.is_board:
        return [path for path in sources if path.name not in _HOST_ONLY_SOURCES]
    return sources


def _musl(target: Target) -> list[Path]:
    files = [
        f"{folder}/{name}.c" for folder, names in _MUSL_SOURCES.items() for name in names.split()
    ]
    if not target.is_board:
        files += [f"setjmp/{target.arch}/{name}.s" for name in ("setjmp", "longjmp")]
    return [_MUSL / "src" / file for file in files]


def _musl_flags(target: Target) -> list[str]:
    folders = (f"arch/{target.arch}", "arch/generic", "src/include", "src/internal")
    includes = (f"-isystem{_MUSL}/{folder}" for folder in folders)
    return ["-D_XOPEN_SOURCE=700", "-ffreestanding", *includes]
