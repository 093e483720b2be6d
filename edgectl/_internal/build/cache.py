"""The build cache: a folder of object files, images and generated code, each named by a hash.

The hash covers the caller's key and all of edgectl's own sources. So a key has to name only what
can differ between two builds by one installation, and an entry never goes stale.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from edgectl._internal import places
from edgectl._internal.build import toolchain
from edgectl._internal.places import LIBS, MCU_PORT, VENDOR

_INTERNAL = Path(__file__).parent.parent  # edgectl/_internal
_PACKAGES_THAT_BUILD_NOTHING = ("agent", "bench", "cli")


@functools.cache
def _installation_digest() -> bytes:
    """A hash of everything in edgectl and its compiler that can affect an image."""
    python_files = (
        path
        for path in _INTERNAL.rglob("*.py")
        if path.relative_to(_INTERNAL).parts[0] not in _PACKAGES_THAT_BUILD_NOTHING
    )
    sources = [
        *LIBS.rglob("*.[chS]"),
        *LIBS.rglob("*.zig"),
        *LIBS.glob("cxx/*.cpp"),
        *MCU_PORT.rglob("*.[chS]"),
        *places.TEMPLATES.glob("*.j2"),
        *python_files,
    ]
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(sources)]
    # The Rust libraries are large, so their sizes and dates stand in for their contents.
    rust_libraries = [path.stat() for path in sorted(VENDOR.glob("libguest-*.a"))]
    stamps = [(status.st_size, status.st_mtime_ns) for status in rust_libraries]
    return hashlib.sha256(repr([toolchain.ZIGLANG.version, digests, stamps]).encode()).digest()


def entry(*key: object) -> Path:
    """The path of the entry for a key, which may not exist yet. The key's `repr` is hashed."""
    return _path(_installation_digest() + repr(key).encode())


def lasting_entry(*key: object) -> Path:
    """Like `entry`, for what takes long to make from the `ziglang` package's sources alone.

    The hash leaves out edgectl's own sources, so the entry outlasts a change to those. The key must
    name every flag and file of edgectl's that affects the content.
    """
    return _path(repr([toolchain.ZIGLANG.version, key]).encode())


def _path(key: bytes) -> Path:
    # Resolved, so that it has one spelling: an entry's path can be part of another entry's key.
    folder = (places.cache() / "objects").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(key).hexdigest()


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Returns `path`. If it is missing, `make` first writes a temporary file that becomes it."""
    if not path.exists():
        with places.writing(path) as temporary:
            make(temporary)
    return path


def header_flags(name: str, text: str) -> list[str]:
    """Stores a generated C header, and returns the flags with which `#include` finds it."""
    folder = entry(name, text)
    folder.mkdir(exist_ok=True)
    cached(folder / name, lambda path: path.write_text(text))
    return [f"-I{folder}", f"-ffile-prefix-map={folder}=<generated>"]
