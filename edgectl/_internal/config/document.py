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
NULLS = frozenset(("", "~", "null", "Null", "NULL"))  # the plain scalars that YAML reads as null
# Text counts as one more value for each so many characters. Otherwise aliases could repeat a long
# text without limit.
CHARACTERS_PER_VALUE = 64

Value: TypeAlias = "str | list[Value] | dict[str, Value]"
Key: TypeAlias = tuple[str | int, ...]  # the map keys and list indices that lead to a value


class Quoted(str):
    """Text that the user put in quotes."""


class Anchor(NamedTuple):
    """A value with a YAML anchor, and what each alias of it adds to the document."""

    value: Value
    size: int  # in values
    height: int  # in levels of nesting


class Limits(NamedTuple):
    """The bounds on one kind of file, and the advice that goes with its errors."""

    size: int  # in bytes
    values: int  # with every alias expanded
    content: str  # says what such a file should hold
    too_much: str  # says what to do about a file that is over a bound


CHAIN = Limits(
    128 << 10,
    20_000,
    "A chain needs `name`, `stages`, and `listen`, `match` or `instance`. "
    "`edgectl init NAME` writes one.",
    "Move bulk data out of chain.yaml, into a stage's source.",
)


class Document:
    """A parsed YAML file, whose content is `value`. Anything wrong with it raises Mistake.

    If `data` is given, it is parsed in place of the file, and `path` only labels errors.
    """

    def __init__(self, path: Path, limits: Limits = CHAIN, data: bytes | None = None) -> None:
        self.path = path
        self.limits = limits
        self._is_file = data is None
        self._lines: dict[Key, int] = {}  # by key in lower case
        self._anchors: dict[str, Anchor] = {}
        self._count = 0  # of the values so far, with aliases expanded
        self._deepest = 0  # the greatest depth so far within the node that is being read
        try:
            if data is None:
                with path.open("rb") as file:
                    data = file.read(limits.size + 1)
        except OSError as error:
            fix = f"Check the path. {limits.content}"
            raise Mistake(f"cannot read it: {error.strerror}", where=str(path), fix=fix) from None
        if len(data) > limits.size:
            raise self._mistake(
                1, f"the file is larger than {units.show_size(limits.size)}", limits.too_much
            )
        try:
            self.value = self._read(YAML(typ="safe", pure=True).parse(data))
        except MarkedYAMLError as error:
            raise self._syntax_mistake(error, data) from None
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            position = getattr(error, "position", 0)
            if getattr(error, "encoding", "") == "unicode":  # then `position` is in characters
                position = len(data.decode(errors="replace")[:position].encode())
            line = data.count(b"\n", 0, position) + 1
            cause = f"this is not YAML text: {str(error).splitlines()[0]}"
            raise self._mistake(line, cause, "Save the file as UTF-8.") from None

    def where(self, key: Key) -> str:
        """`file:line` of the value with this key, or else of its nearest ancestor that exists."""
        return self._place(nearest_line(self._lines, key))

    def _place(self, line: int) -> str:
        return f"{self.path}:{line}" if self._is_file else str(self.path)

    def _mistake(self, line: int, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=self._place(line), fix=fix)

    def _syntax_mistake(self, error: MarkedYAMLError, data: bytes) -> Mistake:
        """Rewords the parser's error for the usual typing mistakes."""
        if no_break_space := re.search(rb"(?m)^ *-?([\w-]+:)?\xc2\xa0", data):
            line = data.count(b"\n", 0, no_break_space.start()) + 1
            return self._mistake(
                line, "this line has a no-break space", "Type a plain space instead."
            )
        mark = error.problem_mark or error.context_mark
        context = error.context or ""
        if error.problem and context:
            cause = f"{error.problem} ({context})"
        else:
            cause = error.problem or context
        fix = "Indent with spaces, and put quotes around a value with `: `, `#` or `*` in it."
        if "character '\\t'" in cause:
            cause = "YAML does not allow a tab here"
            fix = "Use spaces."
        elif "character '`'" in cause:
            cause = "YAML does not allow a backtick here"
            fix = "Remove Markdown's ``` lines, or put quotes around the value."
        elif "double-quoted" in context:
            fix = "Inside double quotes `\\` starts an escape. Use single quotes."
        elif re.search("a quoted scalar|flow (sequence|mapping)", context):
            mark = error.context_mark
            fix = "Close the quote or bracket that opens on this line."
        elif "simple key" in context:
            mark = error.context_mark
            fix = "Write `key: value`, with a space after the colon."
        return self._mistake(mark.line + 1, cause, fix)

    def _text(self, event: events.ScalarEvent) -> str:
        self._count += len(event.value) // CHARACTERS_PER_VALUE
        try:
            # JSON escapes a character past U+FFFF as a surrogate pair, which this joins.
            return str(event.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._mistake(
                _line(event), "an escape gives half a character", "Remove it."
            ) from None

    def _read(self, stream: Iterator[events.Event]) -> Value:
        value = None
        for event in stream:
            if isinstance(event, events.NodeEvent) and not _is_null(event):
                if value is not None:
                    fix = "Give each its own file."
                    raise self._mistake(_line(event), "a second document starts here", fix)
                self._lines[()] = _line(event)
                value = self._node(event, stream, ())
        if value is None:
            raise self._mistake(1, "the file is empty", self.limits.content)
        return value

    def _node(self, event: events.Event, stream: Iterator[events.Event], key: Key) -> Value:
        """Reads the value that starts with `event`, and handles its anchor or alias."""
        assert isinstance(event, events.NodeEvent)
        line = _line(event)
        count_before = self._count
        deepest_before = self._deepest
        self._deepest = 0
        value: Value
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                cause = f"the alias {shown(event.anchor)} has no finished anchor before it"
                raise self._mistake(line, cause, "Put quotes around text that starts with `*`.")
            anchor = self._anchors[event.anchor]
            self._grow(line, anchor.size, len(key) + anchor.height)
            value = anchor.value
        else:
            self._grow(line, 1, len(key))
            value = self._content(event, stream, key)
            if event.anchor:
                self._anchors[event.anchor] = Anchor(
                    value, size=self._count - count_before, height=self._deepest - len(key)
                )
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _grow(self, line: int, count: int, depth: int) -> None:
        """Counts values that reach this depth against the limits."""
        self._count += count
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._mistake(
                line, f"values are nested more than {MAX_DEPTH} deep", "Flatten them."
            )
        if self._count > self.limits.values:
            cause = f"there are more than {self.limits.values} values, counting what aliases repeat"
            raise self._mistake(line, cause, self.limits.too_much)

    def _content(self, event: events.Event, stream: Iterator[events.Event], key: Key) -> Value:
        tag = getattr(event, "tag", None)
        if tag and tag != "tag:yaml.org,2002:str":
            fix = "Put quotes around text that starts with `!`."
            raise self._mistake(_line(event), f"the tag {shown(tag)} is not supported", fix)
        if _is_null(event):
            name = next((part for part in reversed(key) if isinstance(part, str)), "this")
            fix = "Give it one, or remove the line."
            raise Mistake(f"{shown(name)} has an empty value", where=self.where(key), fix=fix)
        if isinstance(event, events.ScalarEvent):
            return Quoted(self._text(event)) if event.style or tag else self._text(event)
        if isinstance(event, events.SequenceStartEvent):
            return self._list(stream, key)
        return self._map(stream, key)

    def _list(self, stream: Iterator[events.Event], key: Key) -> list[Value]:
        items: list[Value] = []
        while not isinstance(item := next(stream), events.SequenceEndEvent):
            item_key = (*key, len(items))
            self._lines[lower_case(item_key)] = _line(item)
            items.append(self._node(item, stream, item_key))
        return items

    def _map(self, stream: Iterator[events.Event], key: Key) -> dict[str, Value]:
        entries: dict[str, Value] = {}
        while not isinstance(name_event := next(stream), events.MappingEndEvent):
            line = _line(name_event)
            if not isinstance(name_event, events.ScalarEvent) or name_event.value == "<<":
                raise self._mistake(line, "a key must be a plain word", "Write the keys out.")
            name = self._text(name_event)
            if name in entries:
                raise self._mistake(line, f"{shown(name)} is given twice", "Remove one of the two.")
            self._lines[lower_case((*key, name))] = line
            entries[name] = self._node(next(stream), stream, (*key, name))
        return entries


def nearest_line(lines: dict[Key, int], key: Key) -> int:
    """Looks up the line of `key`, or else of its nearest ancestor that has one."""
    for length in range(len(key), -1, -1):
        if line := lines.get(lower_case(key[:length])):
            return line
    return 1


def lower_case(key: Key) -> Key:
    return tuple(part.lower() if isinstance(part, str) else part for part in key)


def _line(event: events.Event) -> int:
    return int(event.start_mark.line) + 1


def _is_null(event: events.Event) -> bool:
    plain = isinstance(event, events.ScalarEvent) and not event.style and not event.tag
    return plain and getattr(event, "value", None) in NULLS
