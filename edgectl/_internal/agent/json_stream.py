"""Reads a large JSON text a piece at a time, so that the event loop goes on turning meanwhile."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

_PIECE = 64 << 10  # characters between two turns of the event loop
_SPACE = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder()


class JsonStream:
    """Walks the outer objects and arrays, and leaves the values in them to `json`. Each method
    raises ValueError if the text is not what it expects.
    """

    def __init__(self, text: str) -> None:
        self._text, self._at, self._paused_at = text, 0, 0

    def peek(self) -> str:
        """The next character other than white space, or none at the end."""
        space = _SPACE.match(self._text, self._at)
        assert space
        self._at = space.end()
        return self._text[self._at : self._at + 1]

    def _error(self, message: str) -> ValueError:
        return json.JSONDecodeError(message, self._text, self._at)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._error(f"Expecting {character!r}")
        self._at += 1

    def value(self) -> Any:
        """Reads the next value whole."""
        self.peek()
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except RecursionError:
            raise self._error("Nested too deeply") from None
        return value

    async def _members(self, opening: str, closing: str) -> AsyncIterator[None]:
        """Stops before each member, which the caller then reads."""
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._take(",")
                if self._at - self._paused_at > _PIECE:
                    self._paused_at = self._at
                    await asyncio.sleep(0)
                yield
        self._take(closing)

    async def array_items(self) -> AsyncIterator[Any]:
        """Reads an array."""
        async for _ in self._members("[", "]"):
            yield self.value()

    async def object_keys(self) -> AsyncIterator[str]:
        """Reads an object. After each key, the caller reads its value."""
        async for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._error("Expecting a key in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def end(self) -> None:
        if self.peek():
            raise self._error("Extra data")
