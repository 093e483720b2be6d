"""Describes a file as slices of a bundle's earlier layers, so that what they share is stored once.

A group has an image for each platform, and all of them hold the same site, model or tables. The
search is rsync's: index blocks of the earlier layers, and grow each hit in both directions.
"""

from collections.abc import Iterator
from typing import NamedTuple

from edgectl._internal.build import oci

MIN_SAVING = 256 << 10  # below this, a file is stored whole
_MIN_RUN = 16 << 10  # which bounds the number of slices
_PROBE = 64
# These have no common factor, so their positions meet once in every 16 KiB of a shared run.
_INDEX_STEP, _SEARCH_STEP = 128, 127


class Slice(NamedTuple):
    layer: str  # its digest
    offset: int
    length: int


class Sliced(NamedTuple):
    slices: list[Slice]
    remainder: bytes  # what no earlier layer has: one more layer, which the slices name too


def _equal_length(ours: bytes, at: int, theirs: bytes, there: int, most: int, back: bool) -> int:
    """For how many bytes, up to `most`, the two agree from these positions on, or before them."""
    view, length, step = memoryview(ours), 0, _PROBE
    while step := min(step, most - length):
        shift = -length - step if back else length
        if theirs.startswith(view[at + shift : at + shift + step], there + shift):
            length += step
            step *= 2
        else:
            most = length + step - 1
            step = (step + 1) // 2
    return length


class Index:
    """The layers that a later file may share."""

    def __init__(self) -> None:
        self._layers: dict[str, tuple[bytes, dict[bytes, int]]] = {}

    def add(self, digest: str, content: bytes) -> None:
        if len(content) >= MIN_SAVING:
            # In reverse, so that a block that repeats keeps its first offset.
            offsets = reversed(range(0, len(content) - _PROBE, _INDEX_STEP))
            self._layers[digest] = content, {content[at : at + _PROBE]: at for at in offsets}

    def _run_around(self, content: bytes, at: int, floor: int) -> tuple[int, Slice] | None:
        """A long shared run that holds this position and starts at `floor` or later."""
        probe = content[at : at + _PROBE]
        for digest, (layer, offsets) in self._layers.items():
            if (there := offsets.get(probe)) is None:
                continue
            room = min(len(content) - at, len(layer) - there)
            after = _equal_length(content, at, layer, there, room, back=False)
            before = _equal_length(content, at, layer, there, min(at - floor, there), back=True)
            if before + after >= _MIN_RUN:
                return at - before, Slice(digest, there - before, before + after)
        return None

    def _runs(self, content: bytes) -> Iterator[tuple[int, Slice]]:
        """Each shared run, in order, with its position in `content`."""
        at = floor = 0
        while self._layers and at < len(content):
            if found := self._run_around(content, at, floor):
                yield found
                at = floor = found[0] + found[1].length
            else:
                at += _SEARCH_STEP

    def split(self, content: bytes) -> Sliced | None:
        """None if that would save little."""
        runs = list(self._runs(content)) if len(content) >= MIN_SAVING else []
        if sum(run.length for _, run in runs) < MIN_SAVING:
            return None
        gap_starts = [0, *(at + run.length for at, run in runs)]
        gap_ends = [*(at for at, _ in runs), len(content)]
        gaps = [content[start:end] for start, end in zip(gap_starts, gap_ends, strict=True)]
        remainder = b"".join(gaps)
        digest, offset, slices = oci.digest_of(remainder), 0, []
        for index, gap in enumerate(gaps):
            slices.append(Slice(digest, offset, len(gap)))
            slices += [run for _, run in runs[index : index + 1]]
            offset += len(gap)
        return Sliced([it for it in slices if it.length], remainder)
