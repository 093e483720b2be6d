"""Reads a file once, for its digest and for all else that the build must know of its content.

What was learnt of this machine's files is cached, so a later build reads only those that changed.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from edgectl._internal import places
from edgectl._internal.build import cache, private_keys
from edgectl._internal.build.programs.contents import CHUNK, Content, Stamp

ELF_MAGIC = b"\x7fELF"
_NODE_VARIABLE = b"NODE_OPTIONS\0"
# A file's times are coarse, so a file that changed this recently could change again unnoticed.
_SETTLING_NS = 2 * 10**9


class Scan(NamedTuple):
    digest: str
    size: int
    is_elf: bool
    is_node: bool
    has_private_key: bool

    def content(self, source: str, offset: int = 0, stamp: Stamp | None = None) -> Content:
        return Content(
            self.digest, self.size, source, offset, b"", stamp, self.is_elf, self.is_node
        )


def scan(chunks: Iterable[bytes], *, for_keys: bool = False) -> Scan:
    """Private keys are looked for only with `for_keys`."""
    digest = hashlib.sha256()
    size = 0
    is_elf = is_node = has_private_key = False
    overlap = b""  # the end of the chunk before, since a match may span two
    for chunk in chunks:
        digest.update(chunk)
        is_elf = is_elf or (size == 0 and chunk.startswith(ELF_MAGIC))
        size += len(chunk)
        if is_elf or for_keys:
            window = overlap + chunk
            is_node = is_node or (is_elf and _NODE_VARIABLE in window)
            has_private_key = has_private_key or (for_keys and private_keys.holds_one(window))
            overlap = window[-private_keys.LONGEST_MATCH :]
    return Scan(digest.hexdigest(), size, is_elf, is_node, has_private_key)


class Scanner:
    """Scans files of this machine. `key` names a set of files, which share a file in the cache."""

    def __init__(self, key: str, *, for_keys: bool = False) -> None:
        self._for_keys = for_keys
        self._path = cache.entry("scans", key, for_keys)
        self._earlier = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self._current: dict[str, object] = {}  # scans, by their files' stamps

    def scan(self, path: str, stamp: Stamp) -> Scan:
        key = " ".join(map(str, stamp))
        if key in self._earlier:
            result = Scan(*self._earlier[key])
        elif not stamp.size:  # not read, since in /proc that may never end
            result = scan([])
        else:
            with open(path, "rb") as file:  # noqa: PTH123
                chunks = iter(partial(os.read, file.fileno(), CHUNK), b"")
                result = scan(chunks, for_keys=self._for_keys)
        if stamp.changed_ns < time.time_ns() - _SETTLING_NS:
            self._current[key] = list(result)
        return result

    def save(self) -> None:
        if self._current != self._earlier:
            with places.writing(self._path) as temporary:
                temporary.write_text(json.dumps(self._current))
