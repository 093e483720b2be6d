"""Converts between the entries of a key's store and a tar of the files that a program has in /data.

The Linux layer reads and writes the same layout, in libs/linux/src/storage/layout.rs. Every name
starts with a zero byte, which no stage's name has. Numbers are big-endian.

    name               value
    \\0m                the layout's version (32 bits), which is 1
    \\0mi INODE         mode (32), size (64), time in ns (64), then a link's target or the extents
    \\0mn FOLDER NAME   the inode that this name in this folder leads to
    \\0s INODE INDEX    the file's bytes from INDEX times 4096 on, to the block's or extent's end

An inode's number has 32 bits and is below 2^31, and /data itself is 0. An extent is a start and an
end (64 bits each), and starts at a block's start. A file is zero outside its extents. An inode that
no folder has is a file that was removed while it was open.

A program wrote the entries, and a user the tar, so both are hostile.
"""

import os
import stat
import struct
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from edgectl._internal.abi import ABI
from edgectl._internal.errors import Mistake, shown

Entry = tuple[bytes, bytes]  # a name and its value

VERSION = 1
BLOCK = 4096
MAX_EXTENTS = 3072  # of one file
MAX_FILE_SIZE = 1 << 40
MAX_NAME = 255  # bytes
MAX_PATH = 4095  # bytes, in a path or a link's target

_FORMAT, _INODE, _NAME, _BLOCK = b"\0m", b"\0mi", b"\0mn", b"\0s"
_ROOT = 0
_NUMBER = struct.Struct(">I")
_ATTRIBUTES = struct.Struct(">IQq")
_EXTENT = struct.Struct(">QQ")
_SECOND = 1_000_000_000
# tarfile lets these out for some malformed headers.
_MALFORMED = (ValueError, OverflowError, IndexError, MemoryError, RecursionError)
_MAX_SECONDS = (1 << 63) // _SECOND - 1


class _Extent(NamedTuple):
    start: int
    end: int


@dataclass
class _Inode:
    mode: int
    size: int = 0
    mtime_ns: int = 0
    target: bytes = b""  # a link's
    extents: list[_Extent] = field(default_factory=list)
    children: dict[bytes, int] = field(default_factory=dict)

    def pack(self) -> bytes:
        extents = b"".join(_EXTENT.pack(*extent) for extent in self.extents)
        return _ATTRIBUTES.pack(self.mode, self.size, self.mtime_ns) + self.target + extents

    def blocks(self) -> Iterator[_Extent]:
        for start, end in self.extents:
            for offset in range(start, end, BLOCK):
                yield _Extent(offset, min(offset + BLOCK, end))


def _block_name(number: int, block: _Extent) -> bytes:
    return _BLOCK + _NUMBER.pack(number) + _NUMBER.pack(block.start // BLOCK)


def _is_name(name: bytes) -> bool:
    is_special = name in (b"", b".", b"..")
    return not is_special and len(name) <= MAX_NAME and b"/" not in name and b"\0" not in name


def _is_target(target: bytes) -> bool:
    return 0 < len(target) <= MAX_PATH and b"\0" not in target


def holds_files(entries: Iterable[Entry]) -> bool:
    """Whether a store has a program's files, and nothing else. `entries` are in order."""
    names = (name for name, _ in entries)
    return next(names, None) == _FORMAT and all(name.startswith(b"\0") for name in names)


def to_tar(entries: Iterable[Entry], output: IO[bytes]) -> None:
    """Writes the files of a store's entries, which are in order, as a tar. Raises Mistake.

    A link's target is the program's own text, so it may lead anywhere. Sockets are left out.
    """
    inodes, blocks = _read_metadata(iter(entries))
    paths = _paths(inodes)
    with tarfile.open(fileobj=output, mode="w|", format=tarfile.PAX_FORMAT) as tar:
        # Folders come first and links last, so that nothing is unpacked through a link.
        for number, [path, *_] in paths.items():
            if stat.S_ISDIR(inodes[number].mode):
                tar.addfile(_member(path, inodes[number], tarfile.DIRTYPE))
        for number, [path, *others] in sorted(paths.items()):
            if stat.S_ISREG((inode := inodes[number]).mode):
                _add_file(tar, path, inode, _contents(number, inode, blocks))
                for other in others:
                    tar.addfile(_member(other, inode, tarfile.LNKTYPE, path))
        for number, names in paths.items():
            if stat.S_ISLNK((inode := inodes[number]).mode):
                for path in names:
                    tar.addfile(_member(path, inode, tarfile.SYMTYPE, inode.target))


def _damaged(cause: str) -> Mistake:
    return Mistake(f"the store's files are damaged: {cause}")


def _read_metadata(entries: Iterator[Entry]) -> tuple[dict[int, _Inode], Iterator[Entry]]:
    """Returns the inodes by their numbers, and the entries that come after the metadata."""
    name, value = next(entries, (b"", b""))
    if name != _FORMAT or len(value) != _NUMBER.size:
        raise Mistake("the store holds no program's files")
    if (version := _NUMBER.unpack(value)[0]) != VERSION:
        cause = f"the store's files have format {version}, and this edgectl reads {VERSION}"
        raise Mistake(cause, fix="Use a newer edgectl.")

    inodes: dict[int, _Inode] = {}
    following: list[Entry] = []
    for name, value in entries:
        if not name.startswith(_FORMAT):
            following.append((name, value))
            break
        kind, digits, child = name[:3], name[3:7], name[7:]
        number = int.from_bytes(digits, "big")
        if kind == _INODE and len(digits) == _NUMBER.size and not child:
            inodes[number] = _unpack_inode(value)
        elif kind == _NAME and number in inodes and _is_name(child) and len(value) == _NUMBER.size:
            inodes[number].children[child] = _NUMBER.unpack(value)[0]
        else:
            raise _damaged("an entry is malformed")
    return inodes, (entry for part in (following, entries) for entry in part)


def _unpack_inode(value: bytes) -> _Inode:
    if len(value) < _ATTRIBUTES.size:
        raise _damaged("an inode is cut short")
    mode, size, mtime_ns = _ATTRIBUTES.unpack_from(value)
    inode, rest = _Inode(mode & 0xFFFF, size, mtime_ns), value[_ATTRIBUTES.size :]
    if stat.S_ISLNK(inode.mode):
        inode.target = rest
        is_valid = _is_target(rest)
    else:
        whole = rest[: len(rest) - len(rest) % _EXTENT.size]
        inode.extents = [_Extent(*pair) for pair in _EXTENT.iter_unpack(whole)]
        is_aligned = all(start % BLOCK == 0 and start < end for start, end in inode.extents)
        edges = [*(edge for extent in inode.extents for edge in extent), size, MAX_FILE_SIZE]
        is_valid = whole == rest and is_aligned and edges == sorted(edges)
    if not is_valid:
        raise _damaged("an inode is malformed")
    return inode


def _paths(inodes: dict[int, _Inode]) -> dict[int, list[bytes]]:
    """The paths of each inode that has any, with a folder before what it holds."""
    if _ROOT not in inodes or not stat.S_ISDIR(inodes[_ROOT].mode):
        raise _damaged("the top folder is missing")
    paths = {_ROOT: [b"."]}
    pending = [(_ROOT, b"")]
    while pending:
        folder, prefix = pending.pop()
        for name, number in inodes[folder].children.items():
            path = prefix + name
            if len(path) > MAX_PATH:
                cause = f"the path {shown(os.fsdecode(path))} has over {MAX_PATH} bytes"
                raise Mistake(cause)
            if number not in inodes:
                raise _damaged(f"{shown(os.fsdecode(path))} leads to no inode")
            if stat.S_ISDIR(inodes[number].mode):
                if number in paths:
                    raise _damaged(f"the folder {shown(os.fsdecode(path))} has another name too")
                pending.append((number, path + b"/"))
            paths.setdefault(number, []).append(path)
    return paths


def _contents(number: int, inode: _Inode, blocks: Iterator[Entry]) -> Iterator[bytes]:
    """A file's blocks. Earlier entries of `blocks` are skipped."""
    for block in inode.blocks():
        wanted = _block_name(number, block)
        name, value = next((entry for entry in blocks if entry[0] >= wanted), (b"", b""))
        if name != wanted or len(value) != block.end - block.start:
            raise _damaged("a file lacks a block")
        yield value


def _member(path: bytes, inode: _Inode, kind: bytes, link: bytes = b"") -> tarfile.TarInfo:
    member = tarfile.TarInfo(os.fsdecode(path))
    member.type, member.linkname = kind, os.fsdecode(link)
    # A program's set-user-id file must not become the exporter's.
    member.mode, member.mtime = inode.mode & 0o777, inode.mtime_ns // _SECOND
    return member


class _Reader:
    """Reads byte strings as one file."""

    def __init__(self, first: bytes, rest: Iterator[bytes]) -> None:
        self._buffer, self._rest = first, rest

    def read(self, size: int = BLOCK, /) -> bytes:
        while len(self._buffer) < size and (more := next(self._rest, None)):
            self._buffer += more
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data


def _add_file(tar: tarfile.TarFile, path: bytes, inode: _Inode, blocks: Iterator[bytes]) -> None:
    member = _member(path, inode, tarfile.REGTYPE)
    member.size = sum(end - start for start, end in inode.extents)
    sparse_map = b""
    if member.size < inode.size:
        # Version 1.0 of GNU's sparse format, in which only the last region may be of any length.
        regions = [(start, _padded(end, inode.size) - start) for start, end in inode.extents]
        numbers = [len(regions) + 1, *(it for region in regions for it in region), inode.size, 0]
        sparse_map = b"".join(b"%d\n" % number for number in numbers)
        sparse_map += bytes(-len(sparse_map) % tarfile.BLOCKSIZE)
        blocks = (
            data.ljust(_padded(end, inode.size) - start, b"\0")
            for (start, end), data in zip(inode.blocks(), blocks, strict=True)
        )
        member.size = len(sparse_map) + sum(length for _, length in regions)
        member.pax_headers = {
            "GNU.sparse.major": "1",
            "GNU.sparse.minor": "0",
            "GNU.sparse.name": member.name,
            "GNU.sparse.realsize": str(inode.size),
        }
    tar.addfile(member, _Reader(sparse_map, blocks))


def _padded(end: int, size: int) -> int:
    """The end of the block in which an extent ends, or of the file if that comes first."""
    return min(end + -end % BLOCK, size)


def from_tar(source: IO[bytes], limit: int = 1 << 30) -> Iterator[Entry]:
    """The entries, in order, of a store that has the files of a tar. Raises Mistake.

    `source` is seekable and not compressed. The entries may take up to `limit` bytes of a store.
    """
    try:
        with tarfile.open(fileobj=source, mode="r:") as tar:
            tree = _Tree(limit)
            for member in tar:
                tree.add(member)
            yield from tree.entries(tar)
    except (tarfile.TarError, *_MALFORMED) as error:
        cause = f"this is not a whole, uncompressed tar: {error or type(error).__name__}"
        raise Mistake(cause, fix="Make one with `tar -cf FILE -C FOLDER .`") from error


def _refusal(member: tarfile.TarInfo, cause: str) -> Mistake:
    return Mistake(f"{shown(member.name)} in the tar {cause}")


class _Tree:
    """The files of a tar, without their contents."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._inodes = [_Inode(stat.S_IFDIR | 0o755)]
        self._members: dict[int, tarfile.TarInfo] = {}  # of the regular files, by their numbers
        self._size = 0
        self._count(_FORMAT, _NUMBER.size)
        self._count(_INODE + bytes(_NUMBER.size), _ATTRIBUTES.size)

    def _count(self, name: bytes, value_size: int, entries: int = 1) -> None:
        self._size += entries * (ABI["ENTRY_COST"] + len(name)) + value_size
        if self._size > self._limit:
            raise Mistake(f"the tar's files take more than the store's {self._limit:,} bytes")

    def add(self, member: tarfile.TarInfo) -> None:
        *folders, name = self._names(member, member.name) or [b""]
        folder = self._inodes[_ROOT]
        for each in folders:
            if each not in folder.children:
                self._link(folder, each, self._new(_Inode(stat.S_IFDIR | 0o755)))
            folder = self._inodes[folder.children[each]]
            if not stat.S_ISDIR(folder.mode):
                raise _refusal(member, "is inside something that is not a folder")

        existing = folder.children.get(name) if name else _ROOT
        if existing is not None:
            old = self._inodes[existing]
            if not (member.isdir() and stat.S_ISDIR(old.mode)):
                raise _refusal(member, "comes twice")
            new = _inode_of(member)
            old.mode, old.mtime_ns = new.mode, new.mtime_ns
        elif member.islnk():
            self._link(folder, name, self._linked(member))
        else:
            number = self._new(_inode_of(member))
            self._link(folder, name, number)
            if member.isreg():
                self._members[number] = member

    @staticmethod
    def _names(member: tarfile.TarInfo, text: str) -> list[bytes]:
        path = os.fsencode(text)
        names = [name for name in path.split(b"/") if name not in (b"", b".")]
        if path.startswith(b"/") or b".." in names:
            raise _refusal(member, "has a path that starts with `/` or has `..` in it")
        if len(path) > MAX_PATH or not all(map(_is_name, names)):
            raise _refusal(member, "has a name that is too long, or has a zero byte in it")
        return names

    def _linked(self, member: tarfile.TarInfo) -> int:
        """The inode of which a hard link is another name."""
        number: int | None = _ROOT
        for name in self._names(member, member.linkname):
            number = None if number is None else self._inodes[number].children.get(name)
        if number is None or stat.S_ISDIR(self._inodes[number].mode):
            raise _refusal(member, "is a hard link to what is no earlier file")
        return number

    def _new(self, inode: _Inode) -> int:
        self._count(_INODE + bytes(_NUMBER.size), len(inode.pack()))
        for start, end in inode.extents:
            self._count(_BLOCK + bytes(2 * _NUMBER.size), end - start, -((start - end) // BLOCK))
        self._inodes.append(inode)
        return len(self._inodes) - 1

    def _link(self, folder: _Inode, name: bytes, number: int) -> None:
        self._count(_NAME + bytes(_NUMBER.size) + name, _NUMBER.size)
        folder.children[name] = number

    def entries(self, tar: tarfile.TarFile) -> Iterator[Entry]:
        yield _FORMAT, _NUMBER.pack(VERSION)
        for number, inode in enumerate(self._inodes):
            yield _INODE + _NUMBER.pack(number), inode.pack()
        for number, inode in enumerate(self._inodes):
            for name, child in sorted(inode.children.items()):
                yield _NAME + _NUMBER.pack(number) + name, _NUMBER.pack(child)
        for number, member in self._members.items():
            contents = tar.extractfile(member)
            assert contents
            for block in self._inodes[number].blocks():
                contents.seek(block.start)
                data = contents.read(block.end - block.start)
                if len(data) != block.end - block.start:
                    raise _refusal(member, "is cut short")
                yield _block_name(number, block), data


def _inode_of(member: tarfile.TarInfo) -> _Inode:
    permissions = member.mode & 0o777
    mtime_ns = int(max(-_MAX_SECONDS, min(member.mtime, _MAX_SECONDS))) * _SECOND
    if member.isdir():
        return _Inode(stat.S_IFDIR | permissions, 0, mtime_ns)
    if member.issym():
        if not _is_target(target := os.fsencode(member.linkname)):
            raise _refusal(member, "is a link whose target is empty or too long")
        return _Inode(stat.S_IFLNK | 0o777, len(target), mtime_ns, target)
    if not member.isreg():
        raise _refusal(member, "is not a file, a folder or a link")
    if not 0 <= member.size <= MAX_FILE_SIZE:
        raise _refusal(member, "is larger than 1 TiB")
    return _Inode(stat.S_IFREG | permissions, member.size, mtime_ns, extents=_extents_of(member))


def _extents_of(member: tarfile.TarInfo) -> list[_Extent]:
    regions: list[tuple[int, int]] | None = member.sparse  # type: ignore[assignment]
    extents: list[_Extent] = []
    covered = 0
    for offset, length in [(0, member.size)] if regions is None else regions:
        if length == 0:
            continue
        if not covered <= offset < offset + length <= member.size:
            raise _refusal(member, "has a malformed map of its holes")
        start, covered = offset - offset % BLOCK, offset + length
        if extents and (start <= extents[-1].end or len(extents) == MAX_EXTENTS):
            start = extents.pop().start
        extents.append(_Extent(start, covered))
    return extents
