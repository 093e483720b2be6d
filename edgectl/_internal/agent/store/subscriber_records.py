"""A chain's subscribers as they are stored, so that an edit costs what it changes.

They are a log-structured merge tree. The chain's `subscribers` record, its head, lists segments,
the oldest first. A segment gives subscribers by name, or null for one that was removed, and a later
segment overrides an earlier. An edit is a new segment, which takes in the last ones unless they are
over twice its size. So there are at most some 20, and the first is rewritten only after changes of
half its size. A segment never changes, and is cut into parts that each fit a request to etcd.

In format 1 the head is itself the whole list, packed.
"""

import asyncio
import base64
import json
import os
import zlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from edgectl._internal.agent.json_stream import JsonStream
from edgectl._internal.agent.problems import Problem, TooLarge
from edgectl._internal.agent.store.records import Segment
from edgectl._internal.config import units

HEADS, PARTS = "subscribers", "subscriber-parts"
_PART_SIZE = 256 << 10  # of JSON, past which a part takes no more subscribers

# By name, each subscriber's JSON, or None for one that is removed.
Changes = dict[str, str | None]


def _pack(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


def _size(changes: Changes) -> int:
    """Of subscribers, that of a JSON list of them."""
    return sum(len(text or name) + 2 for name, text in changes.items())


def _check_size(size: int, most: int | None) -> None:
    if most is not None and size > most:
        raise TooLarge(f"the chain's subscribers would take over {units.show_size(most)}")


def _part_names(chain: str, segments: list[Segment]) -> list[str]:
    return [f"{chain}/{it['id']}-{number}" for it in segments for number in range(it["parts"])]


async def _packed_parts(changes: Changes) -> AsyncIterator[str]:
    members: list[str] = []
    size = 0
    for count, name in enumerate(sorted(changes), 1):
        members.append(f"{json.dumps(name)}:{changes[name] or 'null'}")
        size += len(members[-1])
        if size > _PART_SIZE or count == len(changes):
            yield _pack("{" + ",".join(members) + "}")
            members, size = [], 0
            await asyncio.sleep(0)


@dataclass(frozen=True)
class Subscribers:
    """One chain's, at one moment. The methods let the event loop turn while they work."""

    chain: str
    head: str | list[Segment] | None
    parts: dict[str, str]  # packed, by the names of their records

    @classmethod
    def read(cls, get: Callable[[str, str], Any], chain: str) -> "Subscribers":
        """`get` gives the record of a kind and a name."""
        head = get(HEADS, chain) or None
        names = _part_names(chain, head) if isinstance(head, list) else []
        parts = {name: get(PARTS, name) for name in names}
        if None in parts.values():
            fix = "Restore the store from a backup, or remove the chain and deploy it again."
            raise Problem(f"some of the stored subscribers of {chain} are missing\n{fix}")
        return cls(chain, head, parts)

    @classmethod
    def none(cls, chain: str) -> "Subscribers":
        return cls(chain, None, {})

    @property
    def _segments(self) -> list[Segment]:
        return self.head if isinstance(self.head, list) else []

    def _packed(self, start: int) -> list[str]:
        return [self.parts[name] for name in _part_names(self.chain, self._segments[start:])]

    async def entries(self, start: int = 0) -> AsyncIterator[tuple[str, Any]]:
        """Names, each with its subscriber or None, from this segment on. The last one counts."""
        if isinstance(self.head, str):
            async for entry in JsonStream(_unpack(self.head).decode()).array_items():
                yield entry["name"], entry
        for packed in self._packed(start):
            for pair in json.loads(_unpack(packed)).items():
                yield pair
            await asyncio.sleep(0)

    async def _merged(self, start: int, changes: Changes) -> Changes:
        merged = {name: it and json.dumps(it) async for name, it in self.entries(start)} | changes
        # With nothing older left, there is nothing to mark as removed.
        return merged if start else {name: text for name, text in merged.items() if text}

    async def edited(self, changes: Changes, most: int | None) -> "Subscribers":
        """With these changes. Refuses them if all subscribers would take more bytes than `most`."""
        kept, size = list(self._segments), _size(changes)
        while kept and kept[-1]["size"] <= 2 * size:
            size += kept.pop()["size"]
        if most is not None and size + sum(it["size"] for it in kept) > most:
            kept = []  # that sum also counts what is overridden, so only a whole merge can tell
        merged = await self._merged(len(kept), changes)
        _check_size(size := _size(merged), most)
        if not merged:
            return Subscribers(self.chain, kept or None, self._parts_of(kept))
        packed = [it async for it in _packed_parts(merged)]
        new = Segment(id=os.urandom(8).hex(), parts=len(packed), size=size)
        parts = dict(zip(_part_names(self.chain, [new]), packed, strict=True))
        return Subscribers(self.chain, [*kept, new], self._parts_of(kept) | parts)

    def _parts_of(self, segments: list[Segment]) -> dict[str, str]:
        return {name: self.parts[name] for name in _part_names(self.chain, segments)}

    async def edited_in_format_1(self, changes: Changes, most: int | None) -> "Subscribers":
        merged = await self._merged(0, changes)
        _check_size(_size(merged), most)
        text = "[" + ", ".join(merged[name] or "" for name in sorted(merged)) + "]"
        return Subscribers(self.chain, await asyncio.to_thread(_pack, text) if merged else None, {})

    async def _first_new_segment(self, old: "Subscribers") -> int:
        """The segment from which on these say all that differs from `old`."""
        same = sum(it in old._segments for it in self._segments)
        if same:
            # Not so if the store has gone back in time, as when it is restored from a backup.
            names = {name async for name, _ in self.entries(same)}
            if not {name async for name, _ in old.entries(same)} <= names:
                return 0
        return same

    async def daemon_edit(self, old: "Subscribers") -> bytes:
        """The request that takes a daemon from `old` to these."""
        start, parts = await self._first_new_segment(old), []
        for packed in self._packed(start):
            parts.append(_unpack(packed))
            await asyncio.sleep(0)
        whole = _unpack(self.head) if isinstance(self.head, str) else b"[]"
        replace = b"false" if start else b"true"
        request = b'{"replace":%s,"remove":[],"set":%s,"parts":[%s]}'
        return request % (replace, whole, b",".join(parts))
