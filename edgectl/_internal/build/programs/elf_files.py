"""Reads what the kernel and the dynamic loader read of an ELF file: its segments, not its sections.

The file is untrusted. pyelftools parses each structure, and this module bounds how many there are.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from edgectl._internal.build import cache
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.root import MAX_PATH

X86_64 = "x86-64"

_MAX_SEGMENTS = 1024
_MAX_DYNAMIC_ENTRIES = 4096
_MAX_STRINGS = 256 << 10  # bytes, in all the names and search paths of one file
_MAX_SEARCH_FOLDERS = 256
_PROCESSORS = {
    "EM_X86_64": X86_64,
    "EM_AARCH64": "64-bit Arm",
    "EM_ARM": "32-bit Arm",
    "EM_386": "32-bit x86",
    "EM_RISCV": "RISC-V",
    "EM_PPC64": "POWER",
}


class Damaged(Exception):
    """The file starts as an ELF file does, but cannot be loaded."""


class Elf(NamedTuple):
    processor: str  # the rest is read only for X86_64
    is_loadable: bool = False  # a program or a shared library, and not an object file or a core
    is_position_independent: bool = False
    interpreter: str | None = None
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()


def read(content: Content) -> Elf | None:
    """Like `parse`, but cached, and None for a file that is not ELF or is damaged."""
    if not content.is_elf:
        return None

    def parsed() -> Elf | None:
        try:
            return parse(content)
        except Damaged:
            return None

    path = cache.cached(
        cache.entry("elf", content.digest), lambda to: to.write_text(json.dumps(parsed()))
    )
    if (values := json.loads(path.read_bytes())) is None:
        return None
    return Elf._make(tuple(value) if isinstance(value, list) else value for value in values)


@functools.cache
def _structs() -> Any:
    from elftools.elf.structs import ELFStructs  # slow to import

    structs = ELFStructs(little_endian=True, elfclass=64)
    structs.create_basic_structs()
    structs.create_advanced_structs(e_machine="EM_X86_64")
    return structs


def _table(content: Content, structure: Any, offset: int, count: int) -> Iterator[Any]:
    from elftools.construct import ConstructError

    size = structure.sizeof()
    data = content.read(offset, count * size)
    for index in range(count):
        try:
            yield structure.parse(data[index * size : (index + 1) * size])
        except ConstructError:
            raise Damaged from None


def _string(content: Content, offset: int, max_size: int) -> str:
    text, zero, _ = content.read(offset, max_size + 1).partition(b"\0")
    if not zero:
        raise Damaged
    return text.decode("utf-8", "surrogateescape")


def parse(content: Content) -> Elf:
    [header] = _table(content, _structs().Elf_Ehdr, 0, 1)
    processor = _PROCESSORS.get(header.e_machine, "another processor")
    if processor != X86_64:
        return Elf(processor)
    if header.e_ident.EI_CLASS != "ELFCLASS64":
        return Elf("the x32 interface")
    if header.e_type not in ("ET_EXEC", "ET_DYN"):
        return Elf(X86_64)
    if header.e_phentsize != _structs().Elf_Phdr.sizeof() or header.e_phnum > _MAX_SEGMENTS:
        raise Damaged

    segments = list(_table(content, _structs().Elf_Phdr, header.e_phoff, header.e_phnum))
    loads = [segment for segment in segments if segment.p_type == "PT_LOAD"]
    if not loads or any(it.p_filesz and it.p_offset + it.p_filesz > content.size for it in loads):
        raise Damaged
    first_of_type = {segment.p_type: segment for segment in reversed(segments)}
    elf = Elf(X86_64, is_loadable=True, is_position_independent=header.e_type == "ET_DYN")
    if interpreter := first_of_type.get("PT_INTERP"):
        elf = elf._replace(interpreter=_string(content, interpreter.p_offset, MAX_PATH))
    if dynamic := first_of_type.get("PT_DYNAMIC"):
        strings = _dynamic_strings(content, dynamic, loads)
        elf = elf._replace(
            soname=next(iter(strings["DT_SONAME"]), None),
            needed=tuple(strings["DT_NEEDED"]),
            rpath=_folders(strings["DT_RPATH"]),
            runpath=_folders(strings["DT_RUNPATH"]),
        )
    return elf


def _folders(search_paths: list[str]) -> tuple[str, ...]:
    folders = [folder for path in search_paths for folder in path.split(":") if folder]
    if len(folders) > _MAX_SEARCH_FOLDERS:
        raise Damaged
    return tuple(folders)


def _dynamic_strings(content: Content, dynamic: Any, loads: list[Any]) -> dict[str, list[str]]:
    """The values of the dynamic entries that name libraries and folders, by tag."""
    offsets: dict[str, list[int]] = {
        tag: [] for tag in ("DT_NEEDED", "DT_SONAME", "DT_RPATH", "DT_RUNPATH")
    }
    table_offset = None
    count = min(dynamic.p_filesz // _structs().Elf_Dyn.sizeof(), _MAX_DYNAMIC_ENTRIES)
    for entry in _table(content, _structs().Elf_Dyn, dynamic.p_offset, count):
        if entry.d_tag == "DT_NULL":
            break
        if entry.d_tag == "DT_STRTAB":
            table_offset = _offset_of(entry.d_val, loads)
        elif entry.d_tag in offsets:
            offsets[entry.d_tag].append(entry.d_val)

    strings: dict[str, list[str]] = {tag: [] for tag in offsets}
    room = _MAX_STRINGS
    for tag, tag_offsets in offsets.items():
        for offset in tag_offsets:
            if table_offset is None:
                raise Damaged
            strings[tag].append(_string(content, table_offset + offset, room))
            room -= len(strings[tag][-1])
    return strings


def _offset_of(address: int, loads: list[Any]) -> int | None:
    for load in loads:
        if load.p_vaddr <= address < load.p_vaddr + load.p_filesz:
            return int(load.p_offset + address - load.p_vaddr)
    return None
