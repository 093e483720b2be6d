"""The folders in which a dynamic loader looks for a library, once a file's own have failed."""

import fnmatch
import glob
import posixpath
import re

from edgectl._internal.build.programs.mirroring import Mirror
from edgectl._internal.build.programs.root import Folder

# Each distribution compiles some of these into glibc's loader.
_GLIBC_DEFAULTS = [
    *("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu"),
    *("/lib64", "/usr/lib64", "/lib", "/usr/lib"),
]
_MUSL_DEFAULTS = ["/lib", "/usr/local/lib", "/usr/lib"]
_MAX_FILE = 16 << 10  # the bytes that are read of a file of settings
_MAX_FILES = 256
_MAX_FOLDERS = 256


def _text(mirror: Mirror, path: str) -> str | None:
    file = mirror.peek(path)
    return file.content.read(0, _MAX_FILE).decode("utf-8", "surrogateescape") if file else None


def of_musl(mirror: Mirror, loader: str) -> list[str]:
    """musl's loader reads a file in the `etc` beside its own folder, which this adds."""
    prefix = posixpath.dirname(posixpath.dirname(loader)).rstrip("/")
    path = f"{prefix}/etc/ld-musl-x86_64.path"
    mirror.add_data_file(path)
    if not mirror.root.find(path) or (text := _text(mirror, path)) is None:
        return _MUSL_DEFAULTS
    return re.findall(r"[^:\n\0]+", text)[:_MAX_FOLDERS]


def of_glibc(mirror: Mirror, real_loader: str) -> list[str]:
    """The folders of ld.so.conf and the files that it includes, and then the loader's own."""
    folders: list[str] = []
    _read_conf(mirror, "/etc/ld.so.conf", folders, seen=set())
    folders = [*folders[:_MAX_FOLDERS], *_GLIBC_DEFAULTS, posixpath.dirname(real_loader)]
    return list(dict.fromkeys(folders))


def _read_conf(mirror: Mirror, path: str, folders: list[str], seen: set[str]) -> None:
    if path in seen or len(seen) >= _MAX_FILES:
        return
    seen.add(path)
    for line in (_text(mirror, path) or "").replace("\0", "").splitlines():
        words = line.partition("#")[0].split()
        if words[:1] != ["include"]:
            folders += [word for word in words if word.startswith("/")]
            continue
        for pattern in words[1:]:
            if len(seen) < _MAX_FILES:
                for included in _matches(mirror, posixpath.join(posixpath.dirname(path), pattern)):
                    _read_conf(mirror, included, folders, seen)


def _matches(mirror: Mirror, pattern: str) -> list[str]:
    """The paths that match a pattern whose wildcards are all in its last name."""
    folder, name_pattern = posixpath.split(pattern)
    names = set()
    if (found := mirror.root.find(folder)) and isinstance(found.node, Folder):
        names.update(fnmatch.filter(found.node.children, name_pattern))
    if mirror.uses_this_machine:
        names.update(glob.glob(name_pattern, root_dir=folder))  # noqa: PTH207
    return [posixpath.join(folder, name) for name in sorted(names)]
