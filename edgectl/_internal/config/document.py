"""Reads a YAML file into text, lists and maps, and remembers the line of each.

No value is given a type here, so `no`, `010` and `1.10` stay what the user sees.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, shown

MAX_DEPTH = 16

Value: TypeAlias = "str | list[Value] | dict[str, Value]"
Key: TypeAlias = tuple[str | int, ...]


class Quoted(str):
    """Text that the user put in quotes."""


class Limits(NamedTuple):
    size: int
    values: int  # with every alias expanded
    content: str  # what such a file should hold
    too_much: str  # and what to do if it holds more


CHAIN = Limits(
    128 << 10,
    20_000,
    "A chain needs `name`, `stages`, and `listen` or `match`. `edgectl init NAME` writes one.",
    "Move bulk data out of chain.yaml, into a stage's source.",
)


class Document:
    """With `data`, `path` only says where that came from."""

    def __init__(self, path: Path, limits: Limits = CHAIN, data: bytes | None = None) -> None:
        self.path, self.limits, self._is_file = path, limits, data is None
        self._lines: dict[Key, int] = {}
        self._anchors: dict[str, tuple[Value, int, int]] = {}
        self._count = self._deepest = 0
        try:
            if data is None:
                with path.open("rb") as file:
                    data = file.read(limits.size + 1)
        except OSError as error:
            fix = f"Check the path. {limits.content}"
            raise Mistake(f"cannot read it: {error.strerror}", where=str(path), fix=fix) from None
        if len(data) > limits.size:
            raise self._at(
                1, f"the file is larger than {units.show_size(limits.size)}", limits.too_much
            )
        try:
            self.value = self._read(YAML(typ="safe", pure=True).parse(data))
        except MarkedYAMLError as error:
            raise self._syntax(error, data) from None
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            position = getattr(error, "position", 0)
            if getattr(error, "encoding", "") == "unicode":  # it counts characters, not bytes
                position = len(data.decode(errors="replace")[:position].encode())
            line = data.count(b"\n", 0, position) + 1
            cause = f"this is not YAML text: {str(error).splitlines()[0]}"
            raise self._at(line, cause, "Save the file as UTF-8.") from None

    def where(self, key: Key) -> str:
        """`file:line` of the value with this key, or else of the nearest that holds it."""
        known = (_folded(key[:length]) for length in range(len(key), -1, -1))
        return self._place(next((self._lines[k] for k in known if k in self._lines), 1))

    def _place(self, line: int) -> str:
        return f"{self.path}:{line}" if self._is_file else str(self.path)

    def _at(self, line: int, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=self._place(line), fix=fix)

    def _syntax(self, error: MarkedYAMLError, data: bytes) -> Mistake:
        if pasted := re.search(rb"(?m)^ *-?([\w-]+:)?\xc2\xa0", data):
            line = data.count(b"\n", 0, pasted.start()) + 1
            return self._at(line, "this line has a no-break space", "Type a plain space instead.")
        mark, context = error.problem_mark or error.context_mark, error.context or ""
        cause = f"{error.problem} ({context})" if error.problem and context else ""
        cause = cause or error.problem or context
        fix = "Indent with spaces, and put quotes around a value with `: `, `#` or `*` in it."
        if "character '\\t'" in cause:
            cause, fix = "YAML does not allow a tab here", "Use spaces."
        elif "character '`'" in cause:
            cause = "YAML does not allow a backtick here"
            fix = "Remove Markdown's ``` lines, or put quotes around the value."
        elif "double-quoted" in context:
            fix = "Inside double quotes `\\` starts an escape. Use single quotes."
        elif re.search("a quoted scalar|flow (sequence|mapping)", context):
            mark, fix = error.context_mark, "Close the quote or bracket that opens on this line."
        elif "simple key" in context:
            mark, fix = error.context_mark, "Write `key: value`, with a space after the colon."
        return self._at(mark.line + 1, cause, fix)

    def _text(self, event: events.ScalarEvent) -> str:
        self._count += len(event.value) // 64  # or aliases could repeat long text for free
        try:  # JSON escapes a character past U+FFFF in two halves
            return str(event.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._at(_line(event), "an escape gives half a character", "Remove it.") from None

    def _read(self, stream: Iterator[events.Event]) -> Value:
        value = None
        for event in stream:
            if isinstance(event, events.NodeEvent) and not _is_null(event):
                if value is not None:
                    fix = "Give each its own file."
                    raise self._at(_line(event), "a second document starts here", fix)
                self._lines[()] = _line(event)
                value = self._node(event, stream, ())
        if value is None:
            raise self._at(1, "the file is empty", self.limits.content)
        return value

    def _node(self, event: events.Event, stream: Iterator[events.Event], key: Key) -> Value:
        assert isinstance(event, events.NodeEvent)
        line, count_before, deepest_before = _line(event), self._count, self._deepest
        self._deepest = 0
        value: Value
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                cause = f"the alias {shown(event.anchor)} has no finished anchor before it"
                raise self._at(line, cause, "Put quotes around text that starts with `*`.")
            value, count, depth = self._anchors[event.anchor]
            self._grow(line, count, len(key) + depth)
        else:
            self._grow(line, 1, len(key))
            value = self._content(event, stream, key)
            if event.anchor:
                size = (self._count - count_before, self._deepest - len(key))
                self._anchors[event.anchor] = (value, *size)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _grow(self, line: int, count: int, depth: int) -> None:
        self._count += count
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._at(line, f"values are nested more than {MAX_DEPTH} deep", "Flatten them.")
        if self._count > self.limits.values:
            cause = f"there are more than {self.limits.values} values, counting what aliases repeat"
            raise self._at(line, cause, self.limits.too_much)

    def _content(self, event: events.Event, stream: Iterator[events.Event], key: Key) -> Value:
        tag = getattr(event, "tag", None)
        if tag and tag != "tag:yaml.org,2002:str":
            fix = "Put quotes around text that starts with `!`."
            raise self._at(_line(event), f"the tag {shown(tag)} is not supported", fix)
        if _is_null(event):
            name = next((part for part in reversed(key) if isinstance(part, str)), "this")
            where, fix = self.where(key), "Give it one, or remove the line."
            raise Mistake(f"{shown(name)} has an empty value", where=where, fix=fix)
        if isinstance(event, events.ScalarEvent):
            return Quoted(self._text(event)) if event.style or tag else self._text(event)
        if isinstance(event, events.SequenceStartEvent):
            items: list[Value] = []
            while not isinstance(item := next(stream), events.SequenceEndEvent):
                self._lines[_folded((*key, len(items)))] = _line(item)
                items.append(self._node(item, stream, (*key, len(items))))
            return items
        entries: dict[str, Value] = {}
        while not isinstance(name_event := next(stream), events.MappingEndEvent):
            line = _line(name_event)
            if not isinstance(name_event, events.ScalarEvent) or name_event.value == "<<":
                raise self._at(line, "a key must be a plain word", "Write the keys out.")
            name = self._text(name_event)
            if name in entries:
                raise self._at(line, f"{shown(name)} is given twice", "Remove one of the two.")
            self._lines[_folded((*key, name))] = line
            entries[name] = self._node(next(stream), stream, (*key, name))
        return entries


def _folded(key: Key) -> Key:
    return tuple(part.lower() if isinstance(part, str) else part for part in key)


def _line(event: events.Event) -> int:
    return int(event.start_mark.line) + 1


def _is_null(event: events.Event) -> bool:
    plain = isinstance(event, events.ScalarEvent) and not event.style and not event.tag
    return plain and getattr(event, "value", None) in ("", "~", "null", "Null", "NULL")
