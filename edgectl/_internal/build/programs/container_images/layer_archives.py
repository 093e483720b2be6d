"""Reads a layer's tar file into two files of the cache: a list of its entries, and their contents.

No name in the layer is ever used as a path of this machine.
"""

import gzip
import hashlib
import json
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Literal, NamedTuple

import zstandard

from edgectl._internal import places
from edgectl._internal.build import oci
from edgectl._internal.build.programs import root, scanning
from edgectl._internal.build.programs.accounts import MAX_ID
from edgectl._internal.build.programs.container_images.documents import damaged
from edgectl._internal.build.programs.contents import CHUNK
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.scanning import Scan

# Part of the cache's path. The cache outlasts an upgrade, since an image is slow to fetch again.
_CACHE_VERSION = 1
_MAX_HEADERS = 32 << 10  # bytes before one entry, which tarfile holds in memory
_MAX_GLOBAL_HEADERS = 64
_MAX_PADDING = 16 << 20  # bytes after the last entry
_USUAL_HEADERS = 2 << 10
# Bytes in one layer's paths and targets, and in its headers beyond each entry's usual size.
_MAX_NAMES = 128 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

# What tarfile and the decompressors raise for bad input.
READ_ERRORS = (
    tarfile.TarError,
    zlib.error,
    gzip.BadGzipFile,
    zstandard.ZstdError,
    EOFError,
    ValueError,
    IndexError,
    OverflowError,
    RecursionError,
)


class Source(NamedTuple):
    """Where one layer of an image comes from."""

    digest: str
    is_of_decompressed: bool  # whether `digest` is of the tar file, and not of the stored bytes
    open: Callable[[], AbstractContextManager[IO[bytes]]]  # called only if the cache lacks it


class Entry(NamedTuple):
    path: str  # absolute, with no `.` or `..`; empty for the top folder
    kind: Literal["file", "folder", "link", "hard link", "special"]
    permissions: int
    uid: int
    gid: int
    mtime: int
    target: str = ""  # of a link or a hard link
    offset: int = 0  # of a file's content
    scan: Scan | None = None


class Changeset(NamedTuple):
    entries: list[Entry]
    contents: Path


class Budget:
    """What is left of the limits, for all the layers of one image."""

    def __init__(self) -> None:
        self._entries = root.MAX_NODES
        self._bytes = root.MAX_BYTES

    def spend(self, size: int) -> None:
        """Counts one entry."""
        self._entries -= 1
        self._bytes -= size
        if self._entries < 0:
            raise root.too_many_files()
        if self._bytes < 0:
            raise root.too_many_bytes()


def is_compressed(start: bytes) -> bool:
    return start.startswith((_GZIP_MAGIC, _ZSTD_MAGIC))


def decompressed(file: IO[bytes]) -> Callable[[int], bytes]:
    """A `read` function. The first bytes say how it is compressed, since media types often lie."""
    start = file.read(len(_ZSTD_MAGIC))
    file.seek(0)
    if start.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file, mode="rb").read
    if start == _ZSTD_MAGIC:
        decompressor = zstandard.ZstdDecompressor()
        return decompressor.stream_reader(file, read_across_frames=True, closefd=False).read
    return file.read


class _Stream:
    """The file that tarfile reads headers from. It only goes forward, and bounds each header."""

    def __init__(self, read: Callable[[int], bytes], *, is_hashed: bool) -> None:
        self._read = read
        self._position = 0
        self.hashed = hashlib.sha256() if is_hashed else None
        self.room = _MAX_HEADERS
        self.last = b""  # what tarfile read last

    def take(self, size: int) -> bytes:
        data = self._read(size)
        while len(data) < size and (more := self._read(size - len(data))):
            data += more
        self._position += len(data)
        if self.hashed:
            self.hashed.update(data)
        return data

    def chunks(self, size: int) -> Iterator[bytes]:
        for done in range(0, size, CHUNK):
            wanted = min(CHUNK, size - done)
            if len(chunk := self.take(wanted)) < wanted:
                raise EOFError("it is cut short")
            yield chunk

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.room:
            raise ValueError(f"an entry's headers are larger than {_MAX_HEADERS >> 10} KiB")
        self.room -= size
        self.last = self.take(size)
        return self.last

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self.read(position - self._position)


def _members(stream: _Stream) -> Iterator[tarfile.TarInfo]:
    """The caller reads each regular file's content from the stream."""
    try:
        archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
    except tarfile.ReadError:
        if stream.tell():
            raise
        return  # some tools write an empty layer as no bytes at all
    while member := _next_member(archive, stream):
        if len(archive.pax_headers) > _MAX_GLOBAL_HEADERS:
            raise ValueError("it has too many global headers")
        yield member
        archive.members.clear()  # type: ignore[attr-defined]
        stream.room = _MAX_HEADERS
    # tarfile takes a damaged header for the end.
    rest = stream.last + stream.take(_MAX_PADDING)
    if rest.strip(b"\0") or stream.take(1):
        raise ValueError("it has a bad header, or bytes after its end")


def _next_member(archive: tarfile.TarFile, stream: _Stream) -> tarfile.TarInfo | None:
    try:
        return archive.next()
    except tarfile.ReadError:
        if stream.last or stream.room < _MAX_HEADERS - tarfile.BLOCKSIZE:
            raise
        return None  # old releases of umoci end a layer right after the last file's content


def _path(name: str) -> str:
    names = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in names:
        cause = f"a layer of the image has the path {quoted(name)}, and `..` could leave its root"
        raise ProgramError(cause, "No honest tool writes that. Use another image.")
    if "\0" in name or len(root.encode(name)) > root.MAX_PATH:
        raise damaged(f"the path {quoted(name)} is too long, or has a zero byte")
    return "".join(f"/{part}" for part in names)


def _entry(member: tarfile.TarInfo) -> Entry:
    """All of an entry but its content."""
    mtime = int(member.mtime)
    are_ids_valid = 0 <= member.uid <= MAX_ID + 1 and 0 <= member.gid <= MAX_ID + 1
    if not are_ids_valid or abs(mtime) >= 2**63 or member.size < 0:
        raise damaged(f"the owner, time or size of {quoted(member.name)} is out of range")
    entry = Entry(
        _path(member.name), "special", member.mode & 0o7777, member.uid, member.gid, mtime
    )
    if member.issparse():
        cause = f"a layer of the image stores {quoted(member.name)} as a sparse file"
        raise ProgramError(cause, "Make the layer again without tar's --sparse.")
    if member.issym():
        if not 0 < len(root.encode(member.linkname)) <= root.MAX_PATH or "\0" in member.linkname:
            raise damaged(f"the link {quoted(member.name)} has no valid target")
        return entry._replace(kind="link", target=member.linkname)
    if member.islnk():
        return entry._replace(kind="hard link", target=_path(member.linkname))
    if member.isdir():
        return entry._replace(kind="folder")
    return entry._replace(kind="file") if member.isreg() else entry


def _entries(stream: _Stream, contents: IO[bytes], budget: Budget) -> Iterator[Entry]:
    """Writes each file's content to `contents`, unless an equal file is there already."""

    def copied(size: int) -> Iterator[bytes]:
        for chunk in stream.chunks(size):
            contents.write(chunk)
            yield chunk

    offsets: dict[str, int] = {}  # by digest
    names_size = 0
    for member in _members(stream):
        entry = _entry(member)
        budget.spend(member.size if entry.kind == "file" else 0)
        names_size += len(entry.path) + len(entry.target)
        names_size += max(0, _MAX_HEADERS - stream.room - _USUAL_HEADERS)
        if names_size > _MAX_NAMES:
            raise ProgramError(f"the paths and headers in a layer take over {_MAX_NAMES >> 20} MiB")
        if entry.kind == "file":
            start = contents.tell()
            scan = scanning.scan(copied(member.size))
            if scan.digest in offsets:
                contents.seek(start)
            entry = entry._replace(offset=offsets.setdefault(scan.digest, start), scan=scan)
        yield entry
    contents.truncate()


@contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        cause = f"the layer {source.digest} is not a valid tar file, plain or with gzip or zstd"
        raise damaged(f"{cause} ({error})") from None


def _convert(source: Source, contents: IO[bytes], budget: Budget) -> list[Entry]:
    mismatch = damaged(f"the layer {source.digest} does not match its digest")
    with source.open() as file:
        if not source.is_of_decompressed:
            with _blaming(source):
                digest = oci.digest_of_chunks(iter(partial(file.read, CHUNK), b""))
            if digest != source.digest:
                raise mismatch
            file.seek(0)
        with _blaming(source):
            stream = _Stream(decompressed(file), is_hashed=source.is_of_decompressed)
            entries = list(_entries(stream, contents, budget))
    if stream.hashed and f"sha256:{stream.hashed.hexdigest()}" != source.digest:
        raise mismatch
    return entries


def cache_folder() -> Path:
    folder = places.cache() / "images" / str(_CACHE_VERSION)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read(source: Source, budget: Budget) -> Changeset:
    name = source.digest.replace(":", "-")
    listing, contents = (cache_folder() / f"{name}.{suffix}" for suffix in ("json", "contents"))
    if listing.exists() and contents.exists():
        rows = json.loads(listing.read_bytes())
        entries = [Entry._make([*row[:-1], row[-1] and Scan(*row[-1])]) for row in rows]
        for entry in entries:
            budget.spend(entry.scan.size if entry.scan else 0)
        return Changeset(entries, contents)

    with places.writing(contents, durably=True) as temporary, temporary.open("wb") as file:
        entries = _convert(source, file, budget)
    with places.writing(listing, durably=True) as temporary:
        temporary.write_text(json.dumps(entries))
    return Changeset(entries, contents)
