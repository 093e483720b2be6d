"""Reads the ELF files that the build made, with pyelftools.

pyelftools is slow both to import and to parse with. So it is imported on first use, and
linked_file.py keeps a cached build from coming here at all.
"""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile


class Symbol(NamedTuple):
    name: bytes  # which need not be UTF-8
    value: int
    size: int
    is_defined: bool
    is_thread_local: bool


class Extent(NamedTuple):
    """Where a section is in its file."""

    offset: int
    size: int

    def of(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


def _open(elf: bytes) -> "ELFFile":
    from elftools.elf.elffile import ELFFile  # slow to import

    return ELFFile(io.BytesIO(elf))


def section_extents(elf: bytes) -> dict[str, Extent]:
    return {
        section.name: Extent(section["sh_offset"], section["sh_size"])
        for section in _open(elf).iter_sections()
    }


def sections(elf: bytes) -> dict[str, bytes]:
    """The content of each section, by name."""
    return {name: extent.of(elf) for name, extent in section_extents(elf).items()}


def footprint(elf: bytes) -> int:
    """The address at which a program's last segment ends, once it is loaded."""
    segments = _open(elf).iter_segments()
    return int(max(segment["p_paddr"] + segment["p_memsz"] for segment in segments))


def _symbol_table(file: "ELFFile") -> Any:
    """The symbol table's section, or None if the file is stripped."""
    # LLVM puts it near the end, after what may be thousands of sections.
    backwards = map(file.get_section, reversed(range(file.num_sections())))
    return next((section for section in backwards if section["sh_type"] == "SHT_SYMTAB"), None)


def _read_symbols(table: Any) -> Iterator[Symbol]:
    # Names are cut from the string table here, since pyelftools replaces bytes that are not UTF-8.
    strings = table.stringtable.data()
    for index in range(table.num_symbols()):
        entry = table.get_symbol(index)
        start = entry["st_name"]
        yield Symbol(
            name=strings[start : strings.index(0, start)],
            value=entry["st_value"],
            size=entry["st_size"],
            is_defined=entry["st_shndx"] != "SHN_UNDEF",
            is_thread_local=entry["st_info"]["type"] == "STT_TLS",
        )


def symbols(elf: bytes) -> list[Symbol]:
    """All of a file's symbols, both local and global."""
    table = _symbol_table(_open(elf))
    return [] if table is None else list(_read_symbols(table))
