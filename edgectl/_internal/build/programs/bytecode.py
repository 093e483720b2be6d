"""Keeps Python's cached bytecode valid, although its sources get new times in a bundle.

A .pyc file starts with four 32-bit words (PEP 552): a magic number, flags, and its source's time
and size. Python compiles the source again if those differ. If the lowest flag is set, the last two
words are a hash of the source instead.
"""

import hashlib
import struct
from dataclasses import replace

from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.root import File, Folder

CACHE_FOLDER = "__pycache__"
_HEADER = struct.Struct("<4sIII")
_IS_HASH_BASED = 1
_WORD = 0xFFFF_FFFF


def source_of(name: str, package: Folder) -> File | None:
    """The source of a file such as `os.cpython-311.pyc`, in the folder above its own."""
    source = package.children.get(f"{name.partition('.')[0]}.py")
    return source if isinstance(source, File) else None


def for_source(content: Content, source: File | None) -> Content | None:
    """Returns bytecode whose header has the source's time in the bundle, or None if it is stale."""
    header = content.read(0, _HEADER.size)
    if not source or not source.content.stamp or len(header) < _HEADER.size:
        return None
    magic, flags, mtime, size = _HEADER.unpack(header)
    if flags & _IS_HASH_BASED:
        return content
    stamp = source.content.stamp
    if (mtime, size) != (stamp.modified_ns // 10**9 & _WORD, stamp.size & _WORD):
        return None
    return _with_head(content, _HEADER.pack(magic, flags, source.metadata.mtime, size))


def _with_head(content: Content, head: bytes) -> Content:
    patched = replace(content, head=head)
    return replace(patched, digest=hashlib.sha256(patched.read()).hexdigest())
