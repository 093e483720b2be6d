"""Packs a file or a folder of this machine, which an entry of `files` names.

Nothing of this machine but names and contents goes in: every file belongs to root, is executable by
all or by none, and has a time that is derived from its content.
"""

import os
import re
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from edgectl._internal import inputs
from edgectl._internal.build import oci
from edgectl._internal.build.programs import bytecode, root
from edgectl._internal.build.programs.contents import Content, Stamp
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.root import File, Folder, Layer, Link, Metadata, Root
from edgectl._internal.build.programs.scanning import Scanner

# Folders that change less often than the app around them, and so get a layer of their own.
_DEPENDENCY_FOLDERS = ("node_modules", "site-packages", "vendor")
_RELATIVE_WITH_DOT_FILE = re.compile(r"([^/].*/)?\.[^./]")


def file_node(content: Content, status: os.stat_result, layer: Layer) -> File:
    permissions = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    return File(content, layer, Metadata(permissions, mtime=root.mtime_of(content)))


def identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """The device and inode of each path that exists, which are the same under any other name."""
    statuses = (path.stat() for path in paths if os.path.exists(path))  # noqa: PTH110
    return {(status.st_dev, status.st_ino) for status in statuses}


@dataclass
class Packer:
    """Packs the entries of one stage."""

    root: Root
    chain_folder: Path  # with no link in it
    left_out: Collection[tuple[int, int]]  # the `identities` of secret files and the like
    excluded: list[str]  # patterns for paths inside
    private_keys: list[Path] = field(default_factory=list)  # those found among the chain's own
    skipped: set[tuple[int, int]] = field(default_factory=set)  # those of `left_out` that were met
    links_to_dot_files: list[str] = field(default_factory=list)  # their paths inside
    environment_files: list[str] = field(default_factory=list)  # each `.env` that was left out
    size: int = 0  # of the files so far

    def add(self, inside: str, source: Path, number: int) -> None:
        """Adds the entry with this number. `source` exists, and has no link in it."""
        is_own = source.is_relative_to(self.chain_folder)
        is_own = is_own or self.chain_folder.is_relative_to(source)
        scanner = Scanner(str(source), for_keys=is_own)
        entry = _Entry(self, scanner, is_own)
        layer = Layer(root.OWN_FILES if is_own else root.OUTSIDE_FILES, number)
        try:
            status = source.stat()
            if stat.S_ISDIR(status.st_mode):
                entry.typed_place = inside.rstrip("/")
                entry.real_place, folder = self.root.make_folder(inside)
                entry.add_folder(entry.real_place, folder, str(source), layer)
            elif stat.S_ISREG(status.st_mode):
                self._check_place_of_file(inside, source)
                content, _ = entry.read(str(source), status)
                self.root.put(inside, file_node(content, status, layer))
            else:
                raise ProgramError(f"{quoted(source)} is neither a file nor a folder")
        except OSError as error:
            raise ProgramError(f"cannot read {quoted(error.filename)}: {error.strerror}") from None
        scanner.save()

    def _check_place_of_file(self, inside: str, source: Path) -> None:
        found = self.root.find(inside)
        if found and isinstance(found.node, Folder):
            fix = f"Give the file's whole path, such as `{inside.rstrip('/')}/{source.name}`."
            raise ProgramError(f"{quoted(inside)} is a folder, and cannot become a file", fix)


@dataclass
class _Entry:
    packer: Packer
    scanner: Scanner
    is_own: bool  # whether it is under the chain's folder, or around it
    # Its folder inside as the user typed it, and with the links in that resolved.
    typed_place: str = ""
    real_place: str = ""

    def read(self, source: str, status: os.stat_result) -> tuple[Content, bool]:
        """Returns a file's content, and whether that has a private key."""
        self.packer.size += status.st_size
        if self.packer.size > root.MAX_BYTES:
            raise root.too_many_bytes()
        stamp = Stamp.of(status)
        scan = self.scanner.scan(source, stamp)
        return scan.content(source, stamp=stamp), scan.has_private_key

    def add_folder(
        self, path: str, folder: Folder, source: str, layer: Layer, parent: Folder | None = None
    ) -> None:
        """Adds what `source` holds to `folder`, whose real path is `path`."""
        inputs.note_all(Path(source), "[!.]*" if self.is_own else "*")
        with os.scandir(source) as listing:
            # Folders come last, since bytecode needs its sources.
            items = sorted(listing, key=lambda it: (it.is_dir(follow_symlinks=False), it.name))
        for item in items:
            item_path = f"{path}/{item.name}"
            status = item.stat(follow_symlinks=False)
            if self._is_excluded(item_path):
                continue
            if self._is_left_out(item, status):
                if item.name == ".env" and item.is_file() and layer.rank == root.OWN_FILES:
                    self.packer.environment_files.append(item_path)
                continue
            if item.is_symlink():
                link = Link(os.readlink(item))  # noqa: PTH115
                self.packer.root.attach(folder, item_path, link)
                if self.is_own and _RELATIVE_WITH_DOT_FILE.match(link.target):
                    self.packer.links_to_dot_files.append(item_path)
            elif item.is_dir():
                self._add_subfolder(item, item_path, folder, layer)
            elif item.is_file() and (content := self._content(item, status, parent)):
                self.packer.root.attach(folder, item_path, file_node(content, status, layer))

    def _add_subfolder(
        self, item: os.DirEntry[str], path: str, parent: Folder, layer: Layer
    ) -> None:
        # A folder merges with one that is there already, also if a link leads to that.
        found = self.packer.root.find(path) if item.name in parent.children else None
        if found and isinstance(found.node, Folder):
            path, folder = found.path, found.node
        else:
            folder = Folder()
            self.packer.root.attach(parent, path, folder)
        if self.is_own and item.name in _DEPENDENCY_FOLDERS:
            layer = Layer(root.DEPENDENCIES, layer.number)
        self.add_folder(path, folder, item.path, layer, parent)

    def _is_excluded(self, real_path: str) -> bool:
        typed_path = self.typed_place + real_path.removeprefix(self.real_place)
        return any(fnmatchcase(typed_path, pattern) for pattern in self.packer.excluded)

    def _is_left_out(self, item: os.DirEntry[str], status: os.stat_result) -> bool:
        if self.is_own and (item.name.startswith(".") or item.name == bytecode.CACHE_FOLDER):
            return True
        if (identity := (status.st_dev, status.st_ino)) in self.packer.left_out:
            self.packer.skipped.add(identity)
            return True
        is_own_file = self.is_own and stat.S_ISREG(status.st_mode)
        return is_own_file and oci.was_packed_here(Path(item), status.st_size)

    def _content(
        self, item: os.DirEntry[str], status: os.stat_result, parent: Folder | None
    ) -> Content | None:
        """A file's content, or None for stale bytecode. `parent` is the folder above its own."""
        content, has_private_key = self.read(item.path, status)
        if has_private_key:
            self.packer.private_keys.append(Path(item))
        is_cached = item.path.endswith(f"/{bytecode.CACHE_FOLDER}/{item.name}")
        if parent and is_cached and item.name.endswith(".pyc"):
            return bytecode.for_source(content, bytecode.source_of(item.name, parent))
        return content
