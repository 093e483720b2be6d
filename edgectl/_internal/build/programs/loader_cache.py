"""Writes /etc/ld.so.cache, without which glibc's loader misses the folders of ld.so.conf."""

import re
import struct
from collections.abc import Mapping

from edgectl._internal.build.programs.root import encode

PATH = "/etc/ld.so.cache"

_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER = struct.Struct("<20sIIB19x")  # the magic, the entries, the strings' size, the byte order
_ENTRY = struct.Struct("<III12x")  # flags, and the offsets in the file of a name and of its path
_LITTLE_ENDIAN = 2
_X86_64_LIBRARY = 0x0303


def _order(name: str) -> list[tuple[bool, int]]:
    """The loader's order of names: digits compare as numbers, and come after other characters."""
    parts = re.findall(rb"[0-9]{1,9}|[^0-9]", encode(name))
    return [(True, int(part)) if part.isdigit() else (False, part[0]) for part in parts]


def pack(paths: Mapping[str, str]) -> bytes:
    """`paths` has each library's path, by its name. The loader bisects them in descending order."""
    entries = bytearray()
    strings = bytearray()
    strings_start = _HEADER.size + len(paths) * _ENTRY.size
    for name in sorted(paths, key=_order, reverse=True):
        name_offset = strings_start + len(strings)
        strings += encode(name) + b"\0"
        entries += _ENTRY.pack(_X86_64_LIBRARY, name_offset, strings_start + len(strings))
        strings += encode(paths[name]) + b"\0"
    return _HEADER.pack(_MAGIC, len(paths), len(strings), _LITTLE_ENDIAN) + entries + strings
