"""Reads a large YAML or JSON file with libyaml, which is some 20 times as fast as `Document`.

`Document` stays the judge of what a file means. It gets any file that is not plainly valid, and so
it words every error.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from edgectl._internal.config.document import MAX_DEPTH, Document, Key, Limits, Quoted, Value

_LARGE = 32 << 10
_NULLS = {"", "~", "null", "Null", "NULL"}
# What libyaml, which reads YAML 1.1, may take otherwise than `Document` does.
_UNUSUAL = re.compile(
    rb"""%(?<![^\r\n]%)                      # a directive
    | \xc2\x85 | \xe2\x80[\xa8\xa9]          # line breaks other than CR and LF
    | \xef(?<=[\s\S]\xef)\xbb\xbf            # a byte order mark that is not the first
    | \t(?<=[^\t\n]\t) | \t[^\t"\]{}]        # a tab, unless it indents JSON
    | [&*][\w-]+[^\w\s,\]}-]                 # an anchor's name that goes on with punctuation
    """,
    re.VERBOSE,
)


class _Irregular(Exception):
    pass


class _Reader:
    """Keeps lines only under the top-level key `watched`, since keeping all would be slow."""

    def __init__(self, data: bytes, limits: Limits, watched: str | None = None) -> None:
        self._events: Iterator[Any] = yaml.parse(data, yaml.CBaseLoader)
        self._room, self._watched = limits.values, watched
        self._anchors: dict[str, tuple[Value, int, int]] = {}  # with its size and its height
        self._deepest = 0
        self.lines: dict[Key, int] = {}

    def read(self) -> Value:
        next(self._events)  # the stream starts
        if not isinstance(next(self._events), yaml.DocumentStartEvent):
            raise _Irregular
        self.lines[()] = (event := next(self._events)).start_mark.line + 1
        value = self._node(event, 0, None)
        next(self._events)  # the document ends
        if not isinstance(next(self._events), yaml.StreamEndEvent):
            raise _Irregular
        return value

    def _node(self, event: Any, depth: int, key: Key | None) -> Value:
        """`key` is None outside the watched value."""
        if event.anchor is None:
            return self._content(event, depth, key)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Irregular
            value, size, height = self._anchors[event.anchor]
            self._grow(size, depth + height)
            return value
        room, deepest, self._deepest = self._room, self._deepest, 0
        value = self._content(event, depth, key)
        self._anchors[event.anchor] = (value, room - self._room, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _grow(self, size: int, depth: int) -> None:
        self._room -= size
        if depth > self._deepest:
            self._deepest = depth
        if self._room < 0 or depth > MAX_DEPTH:
            raise _Irregular

    def _content(self, event: Any, depth: int, key: Key | None) -> Value:
        if event.tag:
            raise _Irregular
        if type(event) is yaml.ScalarEvent:
            self._grow(1 + len(event.value) // 64, depth)
            if event.style in ("|", ">") or (not event.style and event.value in _NULLS):
                raise _Irregular
            return Quoted(event.value) if event.style else event.value
        self._grow(1, depth)
        if type(event) is yaml.SequenceStartEvent:
            items: list[Value] = []
            while type(item := next(self._events)) is not yaml.SequenceEndEvent:
                items.append(self._node(item, depth + 1, key and self._note(key, len(items), item)))
            return items
        entries: dict[str, Value] = {}
        while type(name := next(self._events)) is not yaml.MappingEndEvent:
            if type(name) is not yaml.ScalarEvent or name.value in entries or name.value == "<<":
                raise _Irregular
            self._room -= len(name.value) // 64
            is_watched = key or (depth == 0 and name.value.lower() == self._watched)
            inner = self._note(key or (), name.value.lower(), name) if is_watched else None
            entries[name.value] = self._node(next(self._events), depth + 1, inner)
        return entries

    def _note(self, key: Key, part: str | int, event: Any) -> Key:
        self.lines[*key, part] = event.start_mark.line + 1
        return (*key, part)


class BulkDocument(Document):
    def __init__(self, path: Path, limits: Limits, data: bytes) -> None:
        self.path, self.limits, self._data = path, limits, data
        self.value = _Reader(data, limits).read()

    def where(self, key: Key) -> str:
        """Reads the file again."""
        folded = tuple(part.lower() if isinstance(part, str) else part for part in key)
        reader = _Reader(self._data, self.limits, str(folded[0]) if folded else None)
        reader.read()
        known = (folded[:length] for length in range(len(key), -1, -1))
        return f"{self.path}:{next(reader.lines[it] for it in known if it in reader.lines)}"


def read(path: Path, limits: Limits) -> Document:
    with suppress(OSError):  # `Document` says why
        if path.is_file() and _LARGE < path.stat().st_size <= limits.size:
            return read_regular(path, limits, path.read_bytes()) or Document(path, limits)
    return Document(path, limits)


def read_regular(path: Path, limits: Limits, data: bytes) -> Document | None:
    """None if the file is for `Document` to read."""
    if _UNUSUAL.search(data) or not yaml.__with_libyaml__:
        return None
    try:
        return BulkDocument(path, limits, data)
    except (_Irregular, yaml.YAMLError):
        return None
