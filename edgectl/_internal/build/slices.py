"""Describes a file as slices of a bundle's earlier layers, so that what they share is stored once.

A group has an image for each platform, and all of them hold the same site, model or tables. The
search is rsync's: index blocks of the earlier layers, and grow each hit in both directions.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from edgectl._internal.build import oci

MIN_SAVING = 256 << 10  # a file that shares fewer bytes than this is stored whole
_MIN_RUN = 16 << 10  # the shortest run that becomes a slice, which bounds the number of slices
_BLOCK = 64  # the bytes that are looked up to find a run
# Earlier layers are indexed at one step, and a file is searched at the other. The two have no
# common factor, so their positions coincide once in every 16 KiB of a shared run.
_INDEX_STEP = 128
_SEARCH_STEP = 127


class Slice(NamedTuple):
    layer: str  # its digest
    offset: int
    length: int


class Sliced(NamedTuple):
    slices: list[Slice]  # which, joined in order, are the file
    remainder: bytes  # what no earlier layer has: one more layer, which the slices name too


class _Run(NamedTuple):
    """Bytes of a file that an earlier layer has too."""

    start: int  # in the file
    shared: Slice

    @property
    def end(self) -> int:
        return self.start + self.shared.length


class _Layer(NamedTuple):
    content: bytes
    offsets: dict[bytes, int]  # of the blocks that are indexed, by their content


def _common_length(
    file: bytes, file_at: int, layer: bytes, layer_at: int, limit: int, *, backwards: bool
) -> int:
    """How many bytes, up to `limit`, are equal from the two positions on, or just before them.

    This is a galloping search: the step doubles while the bytes agree, and halves when they do not.
    """
    view = memoryview(file)
    length = 0
    step = _BLOCK
    while length < limit:
        step = min(step, limit - length)
        shift = -length - step if backwards else length
        if layer.startswith(view[file_at + shift : file_at + shift + step], layer_at + shift):
            length += step
            step *= 2
        else:
            limit = length + step - 1  # the first difference is within this step
            step = (step + 1) // 2
    return length


class Index:
    """The layers whose bytes a later file may share."""

    def __init__(self) -> None:
        self._layers: dict[str, _Layer] = {}  # by digest

    def add(self, digest: str, content: bytes) -> None:
        if len(content) < MIN_SAVING:
            return
        # In reverse, so that a block that repeats keeps its first offset.
        offsets = reversed(range(0, len(content) - _BLOCK, _INDEX_STEP))
        self._layers[digest] = _Layer(content, {content[at : at + _BLOCK]: at for at in offsets})

    def _run_around(self, file: bytes, at: int, earliest: int) -> _Run | None:
        """Finds a long run that includes position `at`, and starts at `earliest` or later."""
        block = file[at : at + _BLOCK]
        for digest, (layer, offsets) in self._layers.items():
            layer_at = offsets.get(block)
            if layer_at is None:
                continue
            room_after = min(len(file) - at, len(layer) - layer_at)
            room_before = min(at - earliest, layer_at)
            after = _common_length(file, at, layer, layer_at, room_after, backwards=False)
            before = _common_length(file, at, layer, layer_at, room_before, backwards=True)
            if before + after >= _MIN_RUN:
                return _Run(at - before, Slice(digest, layer_at - before, before + after))
        return None

    def _runs(self, file: bytes) -> Iterator[_Run]:
        """The file's runs, in order and without overlaps."""
        at = 0
        last_end = 0
        while at < len(file):
            if run := self._run_around(file, at, earliest=last_end):
                yield run
                at = last_end = run.end
            else:
                at += _SEARCH_STEP

    def split(self, content: bytes) -> Sliced | None:
        """Describes a file as slices. Returns None if that would save under MIN_SAVING bytes."""
        if not self._layers or len(content) < MIN_SAVING:
            return None
        runs = list(self._runs(content))
        if sum(run.shared.length for run in runs) < MIN_SAVING:
            return None

        # There is a gap before each run and one after the last. Any of them may be empty.
        gap_starts = [0, *(run.end for run in runs)]
        gap_ends = [*(run.start for run in runs), len(content)]
        gaps = [content[start:end] for start, end in zip(gap_starts, gap_ends, strict=True)]
        remainder = b"".join(gaps)
        remainder_digest = oci.digest_of(remainder)

        slices = []
        offset = 0
        for gap, run in itertools.zip_longest(gaps, runs):
            if gap:
                slices.append(Slice(remainder_digest, offset, len(gap)))
                offset += len(gap)
            if run:
                slices.append(run.shared)
        return Sliced(slices, remainder)
