"""Copies single files of this machine to the same paths in a root file system.

The symbolic links on the way are copied as links, so `/lib -> usr/lib` and `python3 -> python3.11`
mean inside what they mean here. What the root file system has already is never replaced.
"""

import os
import posixpath
import stat

from edgectl._internal.build.programs import files, root
from edgectl._internal.build.programs.contents import Stamp
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.root import File, Folder, Found, Layer, Link, Node, Root
from edgectl._internal.build.programs.scanning import Scanner


class Mirror:
    """Looks for files in a root file system, and then on this machine if `scanner` is given."""

    def __init__(self, root: Root, scanner: Scanner | None) -> None:
        self.root = root
        self._scanner = scanner

    @property
    def uses_this_machine(self) -> bool:
        return self._scanner is not None

    def peek(self, path: str) -> File | None:
        """The file that `add` would give for a path, without adding anything."""
        found = self._find(path)
        return found.node if found and isinstance(found.node, File) else None

    def _find(self, path: str) -> Found | None:
        supplied: list[str] = []

        def supply(missing: str) -> Node | None:
            supplied.append(missing)
            return self._node_at(missing)

        try:
            return self.root.find(path, supply=supply)
        finally:
            for added in reversed(supplied):
                self.root.remove(added)

    def add(self, path: str) -> str:
        """Adds what is missing on the way to a file that `peek` found. Returns its real path."""
        found = self.root.find(path, supply=self._node_at)
        if not found:
            raise ProgramError(f"{quoted(path)} changed during the build", "Build again.")
        return found.path

    def add_data_file(self, path: str) -> None:
        """Adds a file whose contents nobody checks, if it is this machine's own of that name.

        A link among a chain's files could otherwise lead the path to any private file.
        """
        found, real = self._find(path), os.path.realpath(path)
        is_named = posixpath.basename(real) == posixpath.basename(path)
        if found and isinstance(found.node, File) and found.path == real and is_named:
            self.add(path)

    def add_folders_and_links(self, path: str) -> None:
        """Adds only the way to a path, so that an entry of `files` lands where it is here."""

        def supply(missing: str) -> Node | None:
            return None if os.path.realpath(path) == missing else self._node_at(missing)

        self.root.find(path, supply=supply)

    def read(self, source: str) -> File | None:
        """A regular file of this machine, or None if `source` leads to none."""
        if not self._scanner or not os.path.isfile(source):  # noqa: PTH113
            return None
        try:
            status = os.stat(source)  # noqa: PTH116
            if status.st_size > root.MAX_BYTES:
                raise root.too_many_bytes()
            stamp = Stamp.of(status)
            content = self._scanner.scan(source, stamp).content(source, stamp=stamp)
        except OSError as error:
            raise ProgramError(f"cannot read {quoted(source)}: {error.strerror}") from None
        return files.file_node(content, status, Layer(root.LIBRARIES))

    def _node_at(self, path: str) -> Node | None:
        if not self._scanner or not os.path.lexists(path):
            return None
        # If `files` has made a folder of what is a link here, a link in it may mean something else
        # inside. Such a link is replaced with what it leads to.
        parent = os.path.dirname(path)  # noqa: PTH120
        if stat.S_ISLNK(os.lstat(path).st_mode) and os.path.realpath(parent) == parent:
            return Link(os.readlink(path))  # noqa: PTH115
        return Folder() if os.path.isdir(path) else self.read(path)  # noqa: PTH112
