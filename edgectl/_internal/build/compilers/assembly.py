"""Assembles the .s and .S files of the platforms and the C library, and wraps data as an object."""

from pathlib import Path

from edgectl._internal.build.compilers import c
from edgectl._internal.build.compilers.interface import Compiler
from edgectl._internal.build.targets import Target


def compile_data(target: Target, symbol: str, data: bytes) -> Path:
    """Returns an object file in which `symbol` is a constant that holds these bytes."""
    directives = [
        ".section .rodata.data",
        ".balign 8",
        f".globl {symbol}",
        f".hidden {symbol}",
        f"{symbol}:",
        r".incbin \"data\"",
    ]
    c_string = r"\n".join(directives)
    return c.compile_text(target, f'__asm__("{c_string}");', data=data)


# clang tells assembly by its suffix, and takes the same command line as for C.
COMPILER = Compiler("assembly", compile_own=c.compile_own)
