"""Reads a large JSON text a piece at a time, so that other tasks can run between the pieces."""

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
        self._text = text
        self._position = 0  # the index of the next character to read
        self._paused_at = 0  # the position when other tasks last had a chance to run

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the text."""
        space = _SPACE.match(self._text, self._position)
        assert space
        self._position = space.end()
        return self._text[self._position : self._position + 1]

    def _error(self, message: str) -> ValueError:
        return json.JSONDecodeError(message, self._text, self._position)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._error(f"Expecting {character!r}")
        self._position += 1

    def value(self) -> Any:
        """Reads the next value whole."""
        self.peek()
        try:
            value, self._position = _DECODER.raw_decode(self._text, self._position)
        except RecursionError:
            raise self._error("Nested too deeply") from None
        return value

    async def _members(self, opening: str, closing: str) -> AsyncIterator[None]:
        """Walks an array or object. It yields before each member, which the caller must read."""
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._expect(",")
                if self._position - self._paused_at > _PIECE:
                    self._paused_at = self._position
                    await asyncio.sleep(0)
                yield
        self._expect(closing)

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
            self._expect(":")
            yield key

    def end(self) -> None:
        """Checks that only white space is left."""
        if self.peek():
            raise self._error("Extra data")
