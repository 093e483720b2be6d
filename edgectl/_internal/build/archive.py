"""Reads a static library: an `ar` archive in the GNU or the BSD format."""

import struct
from typing import NamedTuple

from edgectl._internal.build.relocatable import Damaged

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"

_HEADER = struct.Struct("16s32x10s2s")  # a member's name, its size, and _HEADER_END
_HEADER_END = b"`\n"
_GNU_LONG_NAMES = b"//"
_BSD_LONG_NAME = b"#1/"
# The members that index the symbols, with the size of each number in the index.
_GNU_INDEXES = {b"/": 4, b"/SYM64/": 8}
_BSD_INDEX = b"__.SYMDEF"


class Member(NamedTuple):
    name: str
    content: bytes


def members(archive: bytes) -> list[Member]:
    """The files in an archive, without its index. Raises Damaged if the archive is malformed."""
    found = []
    long_names = b""
    offset = len(MAGIC)
    while offset < len(archive):
        name, content = _read_member(archive, offset)
        offset += _HEADER.size + len(content) + len(content) % 2
        if name in _GNU_INDEXES:
            # An archive that was cut between two members shows it only in its index.
            if _last_offset(content, _GNU_INDEXES[name]) >= len(archive):
                raise Damaged
            continue
        if name == _GNU_LONG_NAMES:
            long_names = content
            continue
        if name.startswith(_BSD_LONG_NAME):
            length = _number(name.removeprefix(_BSD_LONG_NAME))
            name, content = content[:length].rstrip(b"\0"), content[length:]
        elif name.startswith(b"/"):
            name = long_names[_number(name[1:]) :].partition(b"\n")[0]
        if not name.startswith(_BSD_INDEX):
            found.append(Member(name.removesuffix(b"/").decode(errors="replace"), content))
    return found


def _read_member(archive: bytes, offset: int) -> tuple[bytes, bytes]:
    """The name field and the content of the member whose header is at `offset`."""
    start = offset + _HEADER.size
    if start > len(archive):
        raise Damaged
    name, size_field, end = _HEADER.unpack_from(archive, offset)
    size = _number(size_field)
    if end != _HEADER_END or start + size > len(archive):
        raise Damaged
    return name.rstrip(), archive[start : start + size]


def _last_offset(index: bytes, width: int) -> int:
    """Where the member with the last symbol starts. An index is a count, and then the offsets."""
    count = int.from_bytes(index[:width])
    return int.from_bytes(index[count * width : (count + 1) * width])


def _number(field: bytes) -> int:
    if not field.strip().isdigit():
        raise Damaged
    return int(field)
