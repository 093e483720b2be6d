"""Covers ranges of memory with regions of ARMv7-M's memory protection unit (MPU).

A region's size is a power of two, and its base is aligned to that. It has eight equal subregions,
each of which can be disabled. A few regions can therefore cover a range with little waste.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

REGIONS = 4  # for a group's flash, and as many for its RAM: the MPU has eight
_SUBREGIONS = 8
_POWERS = range(8, 33)  # regions below 256 bytes have no subregions
_MIN_ALIGNMENT = 64

# Fields of RASR, the region attribute and size register.
_EXECUTE_NEVER = 1 << 28
_READ_ONLY = 0b110 << 24
_FULL_ACCESS = 0b011 << 24
_CACHEABLE = 1 << 17
_DISABLED_SUBREGIONS_SHIFT = 8
_SIZE_SHIFT = 1
_ENABLE = 1
# In RBAR, the region base address register: the bits below this one select the region.
_VALID = 1 << 4

READ_AND_EXECUTE = _READ_ONLY | _CACHEABLE
READ_AND_WRITE = _EXECUTE_NEVER | _FULL_ACCESS | _CACHEABLE


class Registers(NamedTuple):
    rbar: int
    rasr: int


@dataclass(frozen=True)
class Region:
    """A region of 2**power bytes, with only the subregions from `start` to `end` enabled."""

    power: int
    start: int
    end: int

    def registers(self, access: int) -> Registers:
        size = 1 << self.power
        base = _align_down(self.start, size)
        disabled = 0
        for index in range(_SUBREGIONS):
            if not self.start <= base + index * (size // _SUBREGIONS) < self.end:
                disabled |= 1 << index
        size_field = (self.power - 1) << _SIZE_SHIFT
        rasr = access | (disabled << _DISABLED_SUBREGIONS_SHIFT) | size_field | _ENABLE
        return Registers(base, rasr)


def _align_down(address: int, to: int) -> int:
    return address - address % to


def align(address: int, to: int) -> int:
    """Rounds up to a multiple of `to`."""
    return _align_down(address + to - 1, to)


def _longest_region(start: int, end: int) -> Region:
    """The region that begins at `start` and reaches furthest without passing `end`."""
    candidates = []
    for power in _POWERS:
        size = 1 << power
        subregion = size // _SUBREGIONS
        if start % subregion == 0:
            region_end = _align_down(start, size) + size
            candidates.append(Region(power, start, min(_align_down(end, subregion), region_end)))
    return max(candidates, key=lambda region: region.end)


def _cover(start: int, end: int) -> Iterator[Region]:
    while start < end:
        region = _longest_region(start, end)
        yield region
        start = region.end


def place(lowest: int, size: int) -> list[Region]:
    """Finds a range of at least `size` bytes, at or above `lowest`, and its regions in order.

    Both ends are aligned ever more coarsely, until at most REGIONS cover the range exactly.
    """
    alignment = _MIN_ALIGNMENT
    while True:
        start = align(lowest, alignment)
        regions = list(_cover(start, align(start + size, alignment)))
        if len(regions) <= REGIONS:
            return regions
        alignment *= 2


def table(flash: list[Region], ram: list[Region]) -> list[int]:
    """The words that the kernel writes to RBAR and RASR, for each of the eight regions in turn."""
    regions = [region.registers(READ_AND_EXECUTE) for region in flash]
    regions += [region.registers(READ_AND_WRITE) for region in ram]
    regions += [Registers(0, 0)] * (2 * REGIONS - len(regions))  # disabled
    words = []
    for number, registers in enumerate(regions):
        words += [registers.rbar | _VALID | number, registers.rasr]
    return words
