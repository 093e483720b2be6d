"""Takes a tenant's .o and .a files, which need no compiling, once they have passed a check.

They are expected to come from a Linux system's own compiler, and so to have been compiled against
glibc's headers. libs/glibc has what those headers call beyond the standard functions.
"""

import hashlib
import re
import struct
from functools import partial
from pathlib import Path

from edgectl._internal import inputs
from edgectl._internal.build import archive, cache, relocatable
from edgectl._internal.build.compilers import c, cxx_library
from edgectl._internal.build.compilers.interface import (
    Compiled,
    Compiler,
    Job,
    Library,
    TenantSource,
)
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS

_ELF_START = struct.Struct("<4xBB10xHH")  # the class, the byte order, e_type and e_machine
_ET_REL = 1
_LITTLE_ENDIAN = 1
# By e_machine and class, which is 1 for 32 bits and 2 for 64. A Target's `arch` has the same names.
_PROCESSORS = {
    (3, 1): "32-bit x86",
    (40, 1): "arm",
    (62, 1): "x32",
    (62, 2): "x86_64",
    (183, 2): "aarch64",
    (243, 1): "32-bit RISC-V",
    (243, 2): "RISC-V",
}
_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_OTHER_SYSTEMS = {
    "macOS": (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe"),
    "Windows": (b"\x64\x86", b"\x64\xaa", b"\x4c\x01", b"MZ"),
    "WebAssembly": (b"\0asm",),
}
_WITHOUT_LTO = "Compile it again without -flto, or with -ffat-lto-objects."
_AGAIN = "Build it or copy it again."


def _glibc_jobs(target: Target) -> list[Job]:
    return [partial(c.compile_own, target, path, ()) for path in sorted(LIBS.glob("glibc/*.c"))]


GLIBC = Library("glibc's own names", re.compile(rb"__|\w+64$"), _glibc_jobs)


def compile_tenant(target: Target, source: TenantSource) -> Compiled:
    """Copies the file to the cache. Its content, not its name, says whether it is an archive."""
    file = source.folder / source.path
    inputs.note(file)
    content = file.read_bytes()

    def make(out: Path) -> None:
        _check(target, str(file), content)
        out.write_bytes(content)

    path = cache.cached(cache.entry(target, hashlib.sha256(content).digest()), make)
    libraries = cxx_library.libraries(target)
    if not target.is_board:
        libraries.append(GLIBC)
    if content.startswith(archive.MAGIC):
        return Compiled([], archives=[path], libraries=libraries)
    return Compiled([path], libraries=libraries)


def _check(target: Target, where: str, content: bytes) -> None:
    if content.startswith(archive.THIN_MAGIC):
        cause = "this is a thin archive, which holds only the paths of its members"
        raise Mistake(cause, where=where, fix="Make it again with `ar rcs`, without T or --thin.")
    if not content.startswith(archive.MAGIC):
        if not _check_object(target, where, content):
            cause = "this is not an object file or an archive" if content else "the file is empty"
            fix = "Make it with `cc -c` or `ar rcs`. If it is in Git LFS, run `git lfs pull`."
            raise Mistake(cause, where=where, fix=fix)
        return
    try:
        members = archive.members(content)
    except relocatable.Damaged:
        raise Mistake("the archive is truncated or damaged", where=where, fix=_AGAIN) from None
    for member in members:
        _check_object(target, f"{where}({member.name})", member.content)


def _check_object(target: Target, where: str, content: bytes) -> bool:
    """Refuses an object file that cannot be linked. Returns False if this is no object file."""
    if content.startswith(_BITCODE):
        raise Mistake("this is LTO bitcode, not machine code", where=where, fix=_WITHOUT_LTO)
    for system, magics in _OTHER_SYSTEMS.items():
        if content.startswith(magics):
            raise Mistake(f"this was compiled for {system}", where=where, fix=_compile_for(target))
    if not content.startswith(relocatable.MAGIC):
        return False
    try:
        _check_elf_header(target, where, content)
        parsed = relocatable.Relocatable(content)
    except (struct.error, relocatable.Damaged):
        raise Mistake("the object file is truncated or damaged", where=where, fix=_AGAIN) from None
    if b"__gnu_lto_slim" in parsed.defined_globals():
        raise Mistake("this is GCC's LTO bytecode, not machine code", where=where, fix=_WITHOUT_LTO)
    return True


def _check_elf_header(target: Target, where: str, content: bytes) -> None:
    elf_class, byte_order, elf_type, machine = _ELF_START.unpack_from(content)
    processor = _PROCESSORS.get((machine, elf_class), "another processor")
    if byte_order != _LITTLE_ENDIAN:
        processor = "a big-endian processor"
    if processor != target.arch:
        cause = f"this was compiled for {processor}, and the chain is being built for {target.arch}"
        raise Mistake(cause, where=where, fix=_compile_for(target))
    if elf_type != _ET_REL:
        cause = "this is a shared library or a program, and a stage is linked statically"
        fix = "List the static library (.a), or the object files that `cc -c` makes."
        raise Mistake(cause, where=where, fix=fix)


def _compile_for(target: Target) -> str:
    option = f"--target={target.triple}" + (f" {target.c_flags[0]}" if target.is_board else "")
    return f"Compile it again for {target.arch}, as with `clang {option}`, or list its source."


COMPILER = Compiler("prebuilt", compile_tenant=compile_tenant, stage_key="source")
