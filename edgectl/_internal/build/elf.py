"""Reads the ELF files that the build made, with pyelftools, and renames their symbols.

pyelftools is slow both to import and to parse with. So it is imported on first use, linking parses
only global symbols, and linked_file.py keeps a cached build from coming here at all.
"""

import io
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

_ST_NAME = struct.Struct("<I")  # the first field of a symbol table's entry, in 32 and 64 bits alike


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


def _read_symbols(table: Any, first: int) -> Iterator[Symbol]:
    # Names are cut from the string table here, since pyelftools replaces bytes that are not UTF-8.
    strings = table.stringtable.data()
    for index in range(first, table.num_symbols()):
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
    return [] if table is None else list(_read_symbols(table, first=0))


class Relocatable:
    """An object file, of which copies can be made with global symbols renamed."""

    def __init__(self, elf: bytes) -> None:
        file = _open(elf)
        table = _symbol_table(file)
        first_global = table["sh_info"]  # ELF puts all local symbols first
        self._elf = elf
        # By the offset of each symbol's entry in the file.
        self._globals = {
            table["sh_offset"] + index * table["sh_entsize"]: symbol
            for index, symbol in enumerate(_read_symbols(table, first_global), first_global)
        }
        self._strings: bytes = table.stringtable.data()
        self._strings_header = table.stringtable.header
        self._strings_header_offset = file["e_shoff"] + table["sh_link"] * file["e_shentsize"]
        self._header_format = file.structs.Elf_Shdr

    def defined_globals(self) -> set[bytes]:
        return {symbol.name for symbol in self._globals.values() if symbol.is_defined}

    def with_prefix(self, names: set[bytes], prefix: bytes) -> bytes:
        """Returns the file with `prefix` before each global in `names`, defined here or not.

        pyelftools cannot write a file. So a longer string table is appended, and the symbols and
        that table's section header are patched to point into it.
        """
        result = bytearray(self._elf)
        strings = bytearray(self._strings)
        for offset, symbol in self._globals.items():
            if symbol.name in names:
                _ST_NAME.pack_into(result, offset, len(strings))
                strings += prefix + symbol.name + b"\0"

        header = self._strings_header.copy()
        header["sh_offset"] = len(self._elf)
        header["sh_size"] = len(strings)
        packed = self._header_format.build(header)
        result[self._strings_header_offset : self._strings_header_offset + len(packed)] = packed
        return bytes(result + strings)
