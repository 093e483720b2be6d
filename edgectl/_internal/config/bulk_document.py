"""Reads a large YAML or JSON file with libyaml, which is some 20 times as fast as `Document`.

`Document` defines what a file means. Any file that is invalid, or that the two parsers might read
differently, falls back to `Document`, which therefore words every error.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from edgectl._internal.config.document import (
    CHARACTERS_PER_VALUE,
    MAX_DEPTH,
    NULLS,
    Anchor,
    Document,
    Key,
    Limits,
    Quoted,
    Value,
    nearest_line,
)

_LARGE = 32 << 10  # bytes; a smaller file goes to `Document`
# Text that libyaml, which reads YAML 1.1, may read differently from `Document`.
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
    """The file has something that only `Document` may judge."""


class _Reader:
    """Builds values from libyaml's events, within the same limits as `Document`.

    Recording every line would be slow, so `lines` covers only the top-level key `watched`. In the
    methods, `key` is None for a value that is outside that one.
    """

    def __init__(self, data: bytes, limits: Limits, watched: str | None = None) -> None:
        self._events: Iterator[Any] = yaml.parse(data, yaml.CBaseLoader)
        self._watched = watched
        self._values_left = limits.values
        self._anchors: dict[str, Anchor] = {}
        self._deepest = 0  # the greatest depth so far within the innermost anchored node
        self.lines: dict[Key, int] = {}

    def read(self) -> Value:
        next(self._events)  # the stream starts
        if not isinstance(next(self._events), yaml.DocumentStartEvent):
            raise _Irregular
        root = next(self._events)
        self.lines[()] = root.start_mark.line + 1
        value = self._node(root, 0, None)
        next(self._events)  # the document ends
        if not isinstance(next(self._events), yaml.StreamEndEvent):
            raise _Irregular
        return value

    def _node(self, event: Any, depth: int, key: Key | None) -> Value:
        """Reads the value that starts with `event`, and handles its anchor or alias."""
        if event.anchor is None:
            return self._content(event, depth, key)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Irregular
            anchor = self._anchors[event.anchor]
            self._grow(anchor.size, depth + anchor.height)
            return anchor.value
        left_before = self._values_left
        deepest_before = self._deepest
        self._deepest = 0
        value = self._content(event, depth, key)
        self._anchors[event.anchor] = Anchor(
            value, size=left_before - self._values_left, height=self._deepest - depth
        )
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _grow(self, size: int, depth: int) -> None:
        """Counts values that reach this depth against the limits."""
        self._values_left -= size
        if depth > self._deepest:
            self._deepest = depth
        if self._values_left < 0 or depth > MAX_DEPTH:
            raise _Irregular

    def _content(self, event: Any, depth: int, key: Key | None) -> Value:
        if event.tag:
            raise _Irregular

        if type(event) is yaml.ScalarEvent:
            self._grow(1 + len(event.value) // CHARACTERS_PER_VALUE, depth)
            if event.style in ("|", ">") or (not event.style and event.value in NULLS):
                raise _Irregular
            return Quoted(event.value) if event.style else event.value

        self._grow(1, depth)
        if type(event) is yaml.SequenceStartEvent:
            items: list[Value] = []
            while type(item := next(self._events)) is not yaml.SequenceEndEvent:
                item_key = self._record_line(key, len(items), item) if key else None
                items.append(self._node(item, depth + 1, item_key))
            return items

        entries: dict[str, Value] = {}
        while type(name := next(self._events)) is not yaml.MappingEndEvent:
            if type(name) is not yaml.ScalarEvent or name.value in entries or name.value == "<<":
                raise _Irregular
            self._values_left -= len(name.value) // CHARACTERS_PER_VALUE
            entry_key = None
            if key or (depth == 0 and name.value.lower() == self._watched):
                entry_key = self._record_line(key or (), name.value.lower(), name)
            entries[name.value] = self._node(next(self._events), depth + 1, entry_key)
        return entries

    def _record_line(self, parent: Key, part: str | int, event: Any) -> Key:
        """Records the line of a child of `parent`, and returns the child's key."""
        key = (*parent, part)
        self.lines[key] = event.start_mark.line + 1
        return key


class BulkDocument(Document):
    """A `Document` that libyaml read, and that keeps no line numbers."""

    def __init__(self, path: Path, limits: Limits, data: bytes) -> None:
        self.path = path
        self.limits = limits
        self._data = data
        self.value = _Reader(data, limits).read()

    def where(self, key: Key) -> str:
        """Finds the line by parsing the file again, so it is only for errors and warnings."""
        reader = _Reader(self._data, self.limits, watched=str(key[0]).lower() if key else None)
        reader.read()
        return f"{self.path}:{nearest_line(reader.lines, key)}"


def read(path: Path, limits: Limits) -> Document:
    """Reads a file with the fast parser if that is worthwhile and safe."""
    with suppress(OSError):  # `Document` meets the same error, and reports it
        if path.is_file() and _LARGE < path.stat().st_size <= limits.size:
            return read_regular(path, limits, path.read_bytes()) or Document(path, limits)
    return Document(path, limits)


def read_regular(path: Path, limits: Limits, data: bytes) -> Document | None:
    """Parses `data` with libyaml. Returns None if it has to fall back to `Document`."""
    if _UNUSUAL.search(data) or not yaml.__with_libyaml__:
        return None
    try:
        return BulkDocument(path, limits, data)
    except (_Irregular, yaml.YAMLError):
        return None
