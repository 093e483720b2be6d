"""What differs between the kinds of image that a group can be linked as."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from edgectl._internal.build.targets import X86_64, Target


def _as_is(elf: bytes) -> bytes:
    return elf


def _root_file_system(elf: bytes) -> bytes:
    """A cpio archive in the newc format, with the one file `program`."""

    def member(name: bytes, mode: int, data: bytes) -> bytes:
        numbers = (1, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = b"070701" + b"".join(b"%08x" % number for number in numbers) + name + b"\0"
        return header + bytes(-len(header) % 4) + data + bytes(-len(data) % 4)

    return member(b"program", 0o100755, elf) + member(b"TRAILER!!!", 0, b"")


@dataclass(frozen=True)
class Platform:
    name: str
    folders: tuple[str, ...]  # in libs/platform
    link_flags: tuple[str, ...]
    media_type: str = "image+elf"
    pack: Callable[[bytes], bytes] = _as_is


SANDBOX = Platform("sandbox", ("sandbox",), ("--nmagic",))
FIRECRACKER = Platform("firecracker", ("firecracker", "link"), ())
UNIKRAFT = Platform(
    "unikraft",
    ("unikraft", "link"),
    ("-pie", "--no-dynamic-linker"),
    "root+cpio",
    _root_file_system,
)


def for_isolation(isolation: str, target: Target) -> list[Platform]:
    """Every bundle has the sandbox's image, in which the build tries init."""
    micro_vms = (FIRECRACKER, UNIKRAFT) if target == X86_64 else ()
    return [SANDBOX, *(each for each in micro_vms if isolation in ("auto", each.name))]


def footprint(elf: bytes) -> int:
    """The end of the last segment, as loaded."""
    (start,) = struct.unpack_from("<Q", elf, 0x20)
    size, count = struct.unpack_from("<HH", elf, 0x36)
    segments = (struct.unpack_from("<24xQ8xQ", elf, start + n * size) for n in range(count))
    return int(max(address + length for address, length in segments))
