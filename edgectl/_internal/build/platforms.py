"""The platforms that a group can be linked for, and what differs between their images.

`process` and `kvm` isolation share the sandbox platform. Each kind of microVM has its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from edgectl._internal.build.targets import Target
from edgectl._internal.config import isolations

_CPIO_MAGIC = b"070701"  # of the "newc" format
_EXECUTABLE_FILE = 0o100755


def _unchanged(elf: bytes) -> bytes:
    return elf


def _cpio_member(name: bytes, mode: int, data: bytes) -> bytes:
    fields = {
        "ino": 1,
        "mode": mode,
        "uid": 0,
        "gid": 0,
        "nlink": 1,
        "mtime": 0,
        "filesize": len(data),
        "devmajor": 0,
        "devminor": 0,
        "rdevmajor": 0,
        "rdevminor": 0,
        "namesize": len(name) + 1,
        "check": 0,
    }
    header = _CPIO_MAGIC + b"".join(b"%08x" % value for value in fields.values()) + name + b"\0"
    return _padded(header) + _padded(data)


def _padded(data: bytes) -> bytes:
    """With zeros up to a multiple of four bytes."""
    return data + bytes(-len(data) % 4)


def _root_file_system(elf: bytes) -> bytes:
    """A cpio archive whose one file, `program`, is the image."""
    return _cpio_member(b"program", _EXECUTABLE_FILE, elf) + _cpio_member(b"TRAILER!!!", 0, b"")


@dataclass(frozen=True)
class Platform:
    name: str
    folders: tuple[str, ...]  # those in libs/platform whose code is linked in
    link_flags: tuple[str, ...] = ()
    media_type: str = "image+elf"  # the end of the media type of the bundle's layer
    pack: Callable[[bytes], bytes] = _unchanged  # makes that layer from the ELF file


SANDBOX = Platform(isolations.SANDBOX_PLATFORM, folders=("sandbox",), link_flags=("--nmagic",))
# Each is named after its isolation.
MICRO_VMS = (
    Platform("firecracker", folders=("firecracker", "link")),
    Platform(
        "unikraft",
        folders=("unikraft", "link"),
        link_flags=("-pie", "--no-dynamic-linker"),
        media_type="root+cpio",
        pack=_root_file_system,
    ),
)


def for_isolation(isolation: str, target: Target) -> list[Platform]:
    """The platforms that a chain with this `isolation` is built for.

    The sandbox is always among them, since the build runs the stages' init in that image.
    """
    micro_vms = [vm for vm in MICRO_VMS if vm.name in isolations.working_on(target.arch)]
    return [SANDBOX, *(vm for vm in micro_vms if isolation in ("auto", vm.name))]
