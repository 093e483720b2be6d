"""The bytes of a regular file, which stay on the disk until a bundle is written."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from edgectl._internal.errors import Mistake

CHUNK = 1 << 20  # the bytes that are read at once


class Stamp(NamedTuple):
    """The facts about a file of this machine that change whenever its content does."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )


@dataclass(frozen=True, slots=True)
class Content:
    """The `size` bytes at `offset` in the file `source`, with `head` in place of the first ones."""

    digest: str  # in hex; equal digests mean equal bytes
    size: int
    source: str = ""  # empty if `head` is all of the content
    offset: int = 0
    head: bytes = b""
    stamp: Stamp | None = None  # which `source` must still have when it is read
    is_elf: bool = False
    is_node: bool = False  # an ELF file that reads NODE_OPTIONS

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).hexdigest(), len(data), head=data)

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """Returns all of the content, or a part. A part that passes the end is cut short."""
        end = self.size if length is None else min(self.size, start + length)
        from_head = self.head[start:end]
        start += len(from_head)
        if start >= end:
            return from_head
        with open(self.source, "rb") as file:  # noqa: PTH123
            file.seek(self.offset + start)
            data = file.read(end - start)
            has_changed = self.stamp and self.stamp != Stamp.of(os.fstat(file.fileno()))
        if has_changed or len(data) < end - start:
            raise Mistake("it changed during the build", where=self.source, fix="Build again.")
        return from_head + data

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK):
            yield self.read(start, CHUNK)
