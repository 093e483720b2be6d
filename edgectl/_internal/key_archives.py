"""Converts between a key's store, as the daemon's *entries file*, and the tar file of an export.

An entries file is `_MAGIC`, and then the entries in order, as libs/runtime/abi.h lays them out.

An export starts with a global pax header, which unpacks to nothing. Its `comment` is
`edgectl export VERSION CONTENTS`:

| CONTENTS | Members |
| --- | --- |
| `files` | What a program has in /data |
| `entries` | A file for each entry, whose name is the entry's, percent-encoded |

A tar without that comment is read as whichever of the two suits the chain.
"""

import os
import re
import struct
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes

from edgectl._internal import stored_files
from edgectl._internal.abi import ABI
from edgectl._internal.errors import Mistake, shown
from edgectl._internal.stored_files import Entry

VERSION = 1
MAX_ARCHIVE = 4 << 30  # bytes
_MAGIC = b"edgectl-store-1\n"
_ENTRY_HEADER = struct.Struct("<HHI")  # struct abi_entry
_END_BLOCK = bytes(tarfile.BLOCKSIZE)
_MAKE_ONE = "Give an export, or make a tar with `tar -cf FILE -C FOLDER .`"


class Layout(NamedTuple):
    """What a chain keeps for each key."""

    limit: int  # bytes
    has_program: bool

    @classmethod
    def of(cls, chain: dict[str, Any]) -> Self:
        """`chain` is a row of a host's status."""
        if not chain["storage"]:
            cause = f"chain {chain['name']} has no `storage`, so its keys have no data"
            raise Mistake(cause, fix="Add it to the chain's file, such as `storage: 64MiB`.")
        return cls(chain["storage"], chain["has_program"])

    @property
    def max_archive(self) -> int:
        """The largest tar that could fit. The smallest entry takes 31 times its size in a tar."""
        return min(32 * self.limit + (1 << 20), MAX_ARCHIVE)


def _read_entries(path: Path) -> Iterator[Entry]:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise Mistake("the daemon wrote a key's data in an unknown format")
        while header := file.read(_ENTRY_HEADER.size):
            _, name_size, value_size = _ENTRY_HEADER.unpack(header)
            yield file.read(name_size), file.read(value_size)


def _write_entries(entries: Iterable[Entry], path: Path) -> None:
    with path.open("wb") as file:
        file.write(_MAGIC)
        for name, value in entries:
            file.write(_ENTRY_HEADER.pack(0, len(name), len(value)) + name + value)


def _entries_to_tar(entries: Iterable[Entry], output: IO[bytes]) -> None:
    """Writes the members one by one, since a `TarFile` would keep them all in memory."""
    top = tarfile.TarInfo(".")
    top.type, top.mode = tarfile.DIRTYPE, 0o700
    output.write(top.tobuf())
    for name, value in entries:
        member = tarfile.TarInfo(re.sub(r"^\.", "%2E", quote(name, safe="")))
        member.size, member.mode = len(value), 0o600
        output.write(member.tobuf() + value + bytes(-len(value) % tarfile.BLOCKSIZE))
    output.write(2 * _END_BLOCK)


def write(entries: Path, archive: Path) -> None:
    """Makes an export of an entries file. Raises Mistake."""
    has_files = stored_files.holds_files(_read_entries(entries))
    comment = f"edgectl export {VERSION} {'files' if has_files else 'entries'}"
    with archive.open("wb") as output:
        output.write(tarfile.TarInfo.create_pax_global_header({"comment": comment}))
        (stored_files.to_tar if has_files else _entries_to_tar)(_read_entries(entries), output)


def _contents(tar: tarfile.TarFile) -> str | None:
    """What an export says that it holds, or None for any other tar."""
    words = tar.pax_headers.get("comment", "").split()
    if words[:2] != ["edgectl", "export"]:
        return None
    if words[2:] not in ([str(VERSION), "files"], [str(VERSION), "entries"]):
        found = shown(" ".join(words[2:]))
        cause = f"the export has format {found}, and this edgectl reads {VERSION}"
        raise Mistake(cause, fix="Use a newer edgectl.")
    return words[3]


def _check_is_whole(tar: tarfile.TarFile, source: IO[bytes]) -> None:
    """`tarfile` takes a missing or damaged header for the end, which would lose the files after."""
    tar.getmembers()
    source.seek(tar.offset)
    if source.read(len(_END_BLOCK)) != _END_BLOCK:
        raise Mistake("the tar is cut short or damaged")


def _entry_name(member: tarfile.TarInfo) -> bytes:
    path = os.fsencode(member.name).removeprefix(b"./")
    name = unquote_to_bytes(path)
    if not member.isreg():
        problem = "is not a plain file"
    elif path.startswith(b"/") or b".." in path.split(b"/"):
        problem = "has a path that starts with `/` or has `..` in it"
    elif not 0 < len(name) <= ABI["MAX_NAME"]:
        problem = f"needs a name of 1 to {ABI['MAX_NAME']:,} bytes"
    elif not 0 <= member.size <= ABI["MAX_VALUE"]:
        problem = f"is larger than an entry's {ABI['MAX_VALUE']:,} bytes"
    else:
        return name
    raise Mistake(f"{shown(member.name)} in the tar {problem}")


def _entries_from_tar(tar: tarfile.TarFile, layout: Layout) -> Iterator[Entry]:
    members: dict[bytes, tarfile.TarInfo] = {}
    for member in tar:
        if not member.isdir() and members.setdefault(_entry_name(member), member) is not member:
            raise Mistake(f"{shown(member.name)} in the tar comes twice")
    size = sum(ABI["ENTRY_COST"] + len(name) + member.size for name, member in members.items())
    if size > layout.limit:
        raise Mistake(f"the tar's files take more than the store's {layout.limit:,} bytes")
    # The names of a program's entries start with a zero byte.
    if layout.has_program and members and not min(members).startswith(b"\0"):
        raise Mistake("this is an export of a stage's entries, and the chain has a program")
    for name, member in sorted(members.items()):
        contents = tar.extractfile(member)
        assert contents
        yield name, contents.read()


def read(archive: Path, entries: Path, layout: Layout) -> None:
    """Makes an entries file of an export, or of any other tar. Raises Mistake."""
    with archive.open("rb") as source:
        try:
            with tarfile.open(fileobj=source, mode="r:") as tar:
                contents = _contents(tar) or ("files" if layout.has_program else "entries")
                _check_is_whole(tar, source)
                if contents == "entries":
                    return _write_entries(_entries_from_tar(tar, layout), entries)
        # tarfile lets these others out for some malformed headers.
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            cause = f"this is not a whole, uncompressed tar: {error}"
            raise Mistake(cause, fix=_MAKE_ONE) from None
        if not layout.has_program:
            raise Mistake("this is an export of a program's files, and the chain has no program")
        source.seek(0)
        return _write_entries(stored_files.from_tar(source, layout.limit), entries)
