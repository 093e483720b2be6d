"""A chain's subscribers as they are stored, so that an edit's cost follows its own size.

They are a log-structured merge tree. The chain's `subscribers` record, its head, lists segments,
the oldest first. A segment maps names to subscribers, or to null (a tombstone) for a removal, and a
later segment overrides an earlier one. A segment never changes, and is cut into parts that each fit
a request to etcd.

An edit makes a new segment, and merges the last segments into it until the next is over twice its
size. So there are at most about 20, and the first is rewritten only after changes of half its size.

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

HEADS = "subscribers"  # the kind of record that lists a chain's segments
PARTS = "subscriber-parts"  # the kind that holds a part of a segment
_PART_SIZE = 256 << 10  # bytes of JSON, past which a part takes no more subscribers

# By name, each subscriber's JSON, or None for one that is removed.
Changes = dict[str, str | None]


def _pack(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


def _size(changes: Changes) -> int:
    """The bytes of a JSON list of the subscribers. A tombstone counts as its name."""
    return sum(len(text or name) + 2 for name, text in changes.items())


def _check_size(size: int, max_size: int | None) -> None:
    if max_size is not None and size > max_size:
        raise TooLarge(f"the chain's subscribers would take over {units.show_size(max_size)}")


def _part_names(chain: str, segments: list[Segment]) -> list[str]:
    return [
        f"{chain}/{segment['id']}-{number}"
        for segment in segments
        for number in range(segment["parts"])
    ]


async def _pack_into_parts(changes: Changes) -> AsyncIterator[str]:
    """Cuts a segment's changes into parts, in the order of their names, and packs each."""
    members: list[str] = []
    size = 0
    for count, name in enumerate(sorted(changes), 1):
        members.append(f"{json.dumps(name)}:{changes[name] or 'null'}")
        size += len(members[-1])
        if size > _PART_SIZE or count == len(changes):
            yield _pack("{" + ",".join(members) + "}")
            members = []
            size = 0
            await asyncio.sleep(0)


@dataclass(frozen=True)
class Subscribers:
    """An immutable snapshot of one chain's subscribers. Its long methods yield to other tasks."""

    chain: str
    head: str | list[Segment] | None  # a str in format 1, and None without subscribers
    parts: dict[str, str]  # packed, by the names of their records

    @classmethod
    def read(cls, get: Callable[[str, str], Any], chain: str) -> "Subscribers":
        """Reads a chain's subscribers through `get`, which gives the record of a kind and name."""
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

    def _packed_parts_from(self, start: int) -> list[str]:
        return [self.parts[name] for name in _part_names(self.chain, self._segments[start:])]

    async def entries(self, start: int = 0) -> AsyncIterator[tuple[str, Any]]:
        """Yields (name, subscriber or None) for each entry, from the segment at index `start` on.

        A name may come more than once, and then its last entry counts.
        """
        if isinstance(self.head, str):
            async for entry in JsonStream(_unpack(self.head).decode()).array_items():
                yield entry["name"], entry
        for packed in self._packed_parts_from(start):
            for pair in json.loads(_unpack(packed)).items():
                yield pair
            await asyncio.sleep(0)

    async def _merged(self, start: int, changes: Changes) -> Changes:
        """Merges the segments from index `start` on, and then `changes`, into one."""
        merged = {
            name: subscriber and json.dumps(subscriber)
            async for name, subscriber in self.entries(start)
        }
        merged |= changes
        if start > 0:
            return merged
        # No older segment is left, so the tombstones have nothing to override.
        return {name: text for name, text in merged.items() if text}

    async def edited(self, changes: Changes, max_size: int | None) -> "Subscribers":
        """A snapshot with these changes. Raises TooLarge if it takes over `max_size` bytes."""
        kept = list(self._segments)  # those that are not merged into the new segment
        size = _size(changes)
        while kept and kept[-1]["size"] <= 2 * size:
            size += kept.pop()["size"]
        if max_size is not None and size + sum(segment["size"] for segment in kept) > max_size:
            kept = []  # that sum includes overridden entries, so only a full merge gives the size
        merged = await self._merged(len(kept), changes)
        size = _size(merged)
        _check_size(size, max_size)
        if not merged:
            return Subscribers(self.chain, kept or None, self._parts_of(kept))
        packed = [part async for part in _pack_into_parts(merged)]
        new = Segment(id=os.urandom(8).hex(), parts=len(packed), size=size)
        parts = dict(zip(_part_names(self.chain, [new]), packed, strict=True))
        return Subscribers(self.chain, [*kept, new], self._parts_of(kept) | parts)

    def _parts_of(self, segments: list[Segment]) -> dict[str, str]:
        return {name: self.parts[name] for name in _part_names(self.chain, segments)}

    async def edited_in_format_1(self, changes: Changes, max_size: int | None) -> "Subscribers":
        """Like `edited`, for a host pool with a member that cannot read segments."""
        merged = await self._merged(0, changes)
        _check_size(_size(merged), max_size)
        text = "[" + ", ".join(merged[name] or "" for name in sorted(merged)) + "]"
        return Subscribers(self.chain, await asyncio.to_thread(_pack, text) if merged else None, {})

    async def _first_new_segment(self, old: "Subscribers") -> int:
        """The index from which the segments hold every difference from `old`."""
        shared = sum(segment in old._segments for segment in self._segments)
        if shared == 0:
            return 0
        # The later segments normally cover every name in the later segments of `old`. They may not
        # if the store has gone back in time, as when it is restored from a backup.
        names = {name async for name, _ in self.entries(shared)}
        old_names = {name async for name, _ in old.entries(shared)}
        return shared if old_names <= names else 0

    async def daemon_edit(self, old: "Subscribers") -> bytes:
        """The body of the request that changes a daemon's subscribers from `old` to these."""
        start = await self._first_new_segment(old)
        parts = []
        for packed in self._packed_parts_from(start):
            parts.append(_unpack(packed))
            await asyncio.sleep(0)
        whole = _unpack(self.head) if isinstance(self.head, str) else b"[]"
        replace = b"false" if start else b"true"
        request = b'{"replace":%s,"remove":[],"set":%s,"parts":[%s]}'
        return request % (replace, whole, b",".join(parts))
