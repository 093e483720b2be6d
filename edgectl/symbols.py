"""Makes a stage's symbols private, by renaming those that its object files define."""

import struct
from collections.abc import Iterator

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE = 2


def _tables(elf: bytes) -> tuple[range, int]:
    """Where the global symbols are, and where the header of their string table is."""
    (start,) = struct.unpack_from("<Q", elf, 0x28)
    (count,) = struct.unpack_from("<H", elf, 0x3C)
    for index in range(count):
        header = _SECTION.unpack_from(elf, start + index * _SECTION.size)
        _, kind, _, _, offset, size, strings, first_global, _, _ = header
        if kind == _SYMBOL_TABLE:
            symbols = range(offset + first_global * _SYMBOL.size, offset + size, _SYMBOL.size)
            return symbols, start + strings * _SECTION.size
    return range(0), start


def _globals(elf: bytes) -> Iterator[tuple[int, bytes, bool]]:
    """Each global symbol's offset and name, and whether this file defines it."""
    symbols, strings_header = _tables(elf)
    strings = _SECTION.unpack_from(elf, strings_header)[4]
    for offset in symbols:
        name, _, _, section, _, _ = _SYMBOL.unpack_from(elf, offset)
        yield offset, elf[strings + name : elf.index(0, strings + name)], section != 0


def defined(elf: bytes) -> set[bytes]:
    return {name for _, name, is_defined in _globals(elf) if is_defined}


def with_prefix(elf: bytes, names: set[bytes], prefix: bytes) -> bytes:
    """The object file with these names changed, by way of a new string table at its end."""
    _, strings_header = _tables(elf)
    header = list(_SECTION.unpack_from(elf, strings_header))
    result, strings = bytearray(elf), bytearray(elf[header[4] : header[4] + header[5]])
    for offset, name, _ in _globals(elf):
        if name in names:
            struct.pack_into("<I", result, offset, len(strings))
            strings += prefix + name + b"\0"
    header[4:6] = len(elf), len(strings)
    _SECTION.pack_into(result, strings_header, *header)
    return bytes(result + strings)
