"""Reads the global symbols of an object file, and makes copies in which they are renamed.

This does not use pyelftools, which cannot write a file, and would take seconds over the sections
and symbols of a C++ or Rust library. An object file may be a user's, and so may be damaged.
"""

import struct
from typing import NamedTuple

MAGIC = b"\x7fELF"
_CLASS_AND_BYTE_ORDER = slice(4, 6)

_SHT_SYMTAB = 2
_SHT_NOBITS = 8
_SHT_GROUP = 17
_SHN_UNDEF = 0
_SHN_XINDEX = 0xFFFF
_STB_WEAK = 2
_STT_SECTION = 3
_STT_GNU_IFUNC = 10
_ST_NAME = struct.Struct("<I")  # the first field of a symbol, in 32 and 64 bits alike


class _Layout(NamedTuple):
    """The fields of ELF's structures that are read here."""

    header: struct.Struct  # e_shoff, e_shnum, e_shstrndx
    section: struct.Struct  # all of a _Section
    symbol: struct.Struct  # st_name, st_info, st_shndx


_LAYOUTS = {
    b"\1\1": _Layout(*map(struct.Struct, ("<32xI12xHH", "<10I", "<I8xBxH"))),
    b"\2\1": _Layout(*map(struct.Struct, ("<40xQ12xHH", "<IIQQQQIIQQ", "<IBxH16x"))),
}


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Global(NamedTuple):
    name: bytes  # which need not be UTF-8
    is_defined: bool
    is_weak: bool


class Damaged(ValueError):
    """The file is truncated, or is not what its first bytes say."""


class Relocatable:
    """A little-endian ELF object file. The constructor raises Damaged if it is malformed."""

    def __init__(self, elf: bytes) -> None:
        self._elf = elf
        self._globals: dict[int, Global] = {}  # by the offset of each symbol in the file
        self._group_names: dict[int, bytes] = {}  # likewise
        self.indirect_functions: list[bytes] = []  # ifuncs, which a dynamic loader would resolve
        try:
            self._layout = _LAYOUTS[elf[_CLASS_AND_BYTE_ORDER]]
            self._read_sections()
            self._read_symbols()
        except (struct.error, LookupError, OverflowError, ValueError):
            raise Damaged from None

    def _read_sections(self) -> None:
        entry = self._layout.section
        self._sections_offset, count, names_index = self._layout.header.unpack_from(self._elf)
        # A number that is too large for the file's header is in the first section's.
        first = _Section(*entry.unpack_from(self._elf, self._sections_offset))
        count = count or first.size
        names_index = first.link if names_index == _SHN_XINDEX else names_index
        table = self._bytes(self._sections_offset, count * entry.size)
        self._sections = [_Section(*fields) for fields in entry.iter_unpack(table)]
        for section in self._sections[1:]:
            if section.type != _SHT_NOBITS and section.offset + section.size > len(self._elf):
                raise Damaged
        names = self._content(self._sections[names_index])
        self.section_names = [_string_at(names, section.name) for section in self._sections]

    def _read_symbols(self) -> None:
        table = next((section for section in self._sections if section.type == _SHT_SYMTAB), None)
        self._strings_index = table.link if table else 0
        if not table:
            return
        entry = self._layout.symbol
        strings = self._content(self._sections[table.link])
        symbols = list(entry.iter_unpack(self._content(table)))
        for index in range(table.info, len(symbols)):  # ELF puts all local symbols first
            name, info, section_index = symbols[index]
            self._globals[table.offset + index * entry.size] = Global(
                name=_string_at(strings, name),
                is_defined=section_index != _SHN_UNDEF,
                is_weak=info >> 4 == _STB_WEAK,
            )
        self.indirect_functions = [
            _string_at(strings, name) for name, info, _ in symbols if info & 0xF == _STT_GNU_IFUNC
        ]
        for section in self._sections:
            if section.type == _SHT_GROUP:
                name, info, section_index = symbols[section.info]
                is_section = info & 0xF == _STT_SECTION
                self._group_names[table.offset + section.info * entry.size] = (
                    self.section_names[section_index] if is_section else _string_at(strings, name)
                )

    def _bytes(self, offset: int, size: int) -> bytes:
        if offset + size > len(self._elf):
            raise Damaged
        return self._elf[offset : offset + size]

    def _content(self, section: _Section) -> bytes:
        return self._bytes(section.offset, section.size)

    @property
    def globals(self) -> list[Global]:
        return list(self._globals.values())

    def defined_globals(self) -> set[bytes]:
        return {symbol.name for symbol in self.globals if symbol.is_defined}

    def required_globals(self) -> list[bytes]:
        """The symbols that another file has to define."""
        return [symbol.name for symbol in self.globals if not (symbol.is_defined or symbol.is_weak)]

    def with_prefix(self, names: set[bytes], prefix: bytes) -> bytes:
        """Returns the file with `prefix` before each global in `names`, defined here or not.

        The name of each COMDAT group gets the prefix too, since a linker keeps only one group of
        each name. A longer string table is appended, and the symbols and that table's section
        header are patched to point into it.
        """
        renamed = {at: symbol.name for at, symbol in self._globals.items() if symbol.name in names}
        renamed |= {at: name for at, name in self._group_names.items() if at not in self._globals}
        if not renamed:
            return self._elf
        result = bytearray(self._elf)
        old_table = self._sections[self._strings_index]
        strings = bytearray(self._content(old_table))
        for offset, name in renamed.items():
            _ST_NAME.pack_into(result, offset, len(strings))
            strings += prefix + name + b"\0"

        entry = self._layout.section
        new_table = old_table._replace(offset=len(self._elf), size=len(strings))
        header_offset = self._sections_offset + self._strings_index * entry.size
        entry.pack_into(result, header_offset, *new_table)
        return bytes(result + strings)


def _string_at(table: bytes, offset: int) -> bytes:
    return table[offset : table.index(0, offset)]
