"""Reads the ELF files that our own compiler made, of 32 or 64 bits, and renames their symbols."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SYMBOL_TABLE = 2
_THREAD_LOCAL = 6  # STT_TLS


class _Section(NamedTuple):
    at: int  # of this header
    name: int
    kind: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    at: int
    name: bytes
    value: int
    size: int
    is_global: bool
    is_defined: bool
    is_thread_local: bool


def _word(elf: bytes) -> str:
    return "Q" if elf[4] == 2 else "I"


def _headers(elf: bytes) -> tuple[list[_Section], int]:
    """And which of them has their names."""
    word = _word(elf)
    *_, start, size, count, names = struct.unpack_from(f"<24x3{word}10x3H", elf)
    shape = f"<II{2 * struct.calcsize(word)}x2{word}I"
    places = range(start, start + count * size, size)
    return [_Section(at, *struct.unpack_from(shape, elf, at)) for at in places], names


def _string(elf: bytes, table: _Section, offset: int) -> bytes:
    return elf[table.offset + offset : elf.index(0, table.offset + offset)]


def sections(elf: bytes) -> dict[str, bytes]:
    headers, names = _headers(elf)
    return {
        _string(elf, headers[names], it.name).decode(): elf[it.offset : it.offset + it.size]
        for it in headers
    }


def _symbol_tables(elf: bytes) -> tuple[_Section, _Section]:
    headers, _ = _headers(elf)
    table = next(it for it in headers if it.kind == _SYMBOL_TABLE)
    return table, headers[table.link]


def symbols(elf: bytes) -> Iterator[Symbol]:
    (table, strings), is_wide = _symbol_tables(elf), _word(elf) == "Q"
    for at in range(table.offset, table.offset + table.size, 24 if is_wide else 16):
        if is_wide:
            name, info, section, value, size = struct.unpack_from("<IBxHQQ", elf, at)
        else:
            name, value, size, info, section = struct.unpack_from("<IIIBxH", elf, at)
        traits = info >= 0x10, section != 0, info & 0xF == _THREAD_LOCAL
        yield Symbol(at, _string(elf, strings, name), value, size, *traits)


def defined(elf: bytes) -> set[bytes]:
    return {it.name for it in symbols(elf) if it.is_global and it.is_defined}


def with_prefix(elf: bytes, names: set[bytes], prefix: bytes) -> bytes:
    """The object file with these globals renamed, by way of a new string table at its end."""
    (_, table), word = _symbol_tables(elf), _word(elf)
    result, strings = bytearray(elf), bytearray(elf[table.offset : table.offset + table.size])
    for symbol in symbols(elf):
        if symbol.is_global and symbol.name in names:
            struct.pack_into("<I", result, symbol.at, len(strings))
            strings += prefix + symbol.name + b"\0"
    place = table.at + 8 + 2 * struct.calcsize(word)
    struct.pack_into(f"<2{word}", result, place, len(elf), len(strings))
    return bytes(result + strings)
