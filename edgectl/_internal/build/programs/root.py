"""A program's root file system, as a tree in memory.

Paths are absolute text, with bytes that are not UTF-8 as surrogates. A symbolic link is only ever
resolved within the tree, as under chroot, so no path leads to a file of the building machine.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.errors import ProgramError, quoted

MAX_NODES = 500_000  # files, folders and links
MAX_BYTES = 4 << 30  # of the files, counting equal ones once
MAX_NAME = 255  # bytes
MAX_PATH = 4095  # bytes, in a path or a link's target
MAX_DEPTH = 128
_MAX_LINKS_FOLLOWED = 40  # as on Linux

# The time of whatever has none from an image or from its content: the start of the year 2000.
DEFAULT_MTIME = 946_684_800


class Layer(NamedTuple):
    """Names the files that are stored together. A bundle has its layers in this class's order."""

    rank: int  # one of the constants below
    number: int = 0


# The ranks, from what changes least to what changes most. Equal files are stored in the first layer
# that has one of them, so an edit never changes an earlier layer.
IMAGE, OUTSIDE_FILES, LIBRARIES, DEPENDENCIES, GENERATED, OWN_FILES = range(6)


@dataclass(frozen=True, slots=True)
class Metadata:
    permissions: int  # the low 12 bits of a mode
    uid: int = 0
    gid: int = 0
    mtime: int = DEFAULT_MTIME


@dataclass(frozen=True, slots=True)
class File:
    content: Content
    layer: Layer
    metadata: Metadata = Metadata(0o644)


@dataclass(frozen=True, slots=True)
class Link:
    target: str
    metadata: Metadata = Metadata(0o777)


@dataclass(slots=True)
class Folder:
    children: dict[str, "Node"] = field(default_factory=dict)
    metadata: Metadata = Metadata(0o755)


Node: TypeAlias = File | Link | Folder
# Gives a node for a path that the tree lacks, or None.
Supplier: TypeAlias = Callable[[str], Node | None]


class Found(NamedTuple):
    path: str  # with no link, `.` or `..` in it
    node: Node


def encode(text: str) -> bytes:
    """The bytes of a name, a path or a link's target."""
    return text.encode("utf-8", "surrogateescape")


def mtime_of(content: Content) -> int:
    """A time from 2000 to 2017 that depends only on the content, and so changes when that does."""
    return DEFAULT_MTIME + int(content.digest[:8], 16) % (1 << 29)


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


class Root:
    def __init__(self) -> None:
        self.top = Folder()
        self._count = 0  # of the nodes, including those within a folder that was removed

    def find(
        self, path: str, *, follow: bool = True, supply: Supplier | None = None
    ) -> Found | None:
        """Looks a path up. With `follow` false, a link at the path's end is itself the result.

        Each missing node on the way is asked of `supply`, and added.
        """
        trail = [Found("", self.top)]
        pending = _names(path)[::-1]
        links = 0
        while pending:
            name = pending.pop()
            folder_path, folder = trail[-1]
            if not isinstance(folder, Folder):
                return None
            if name == "..":
                del trail[max(1, len(trail) - 1) :]
                continue
            child_path = f"{folder_path}/{name}"
            child = folder.children.get(name)
            if child is None and supply and (child := supply(child_path)):
                self.attach(folder, child_path, child)
            if child is None:
                return None
            if isinstance(child, Link) and (pending or follow):
                links += 1
                if links > _MAX_LINKS_FOLLOWED:
                    return None
                if child.target.startswith("/"):
                    del trail[1:]
                pending += _names(child.target)[::-1]
            else:
                trail.append(Found(child_path, child))
        return trail[-1]

    def file(self, path: str) -> File | None:
        """The regular file that a path leads to, if it leads to one."""
        found = self.find(path)
        return found.node if found and isinstance(found.node, File) else None

    def make_folder(self, path: str) -> tuple[str, Folder]:
        """Returns the folder that a path leads to, and its real path. Makes what is missing."""
        found = self.find(path, supply=lambda _: Folder())
        if not found or not isinstance(found.node, Folder):
            raise ProgramError(f"{quoted(path)} is needed as a folder, but is a file or a loop")
        return found.path, found.node

    def put(self, path: str, node: Node) -> str:
        """Adds a node, in place of any that has its path. Returns the real path."""
        parent, _, name = path.rpartition("/")
        parent, folder = self.make_folder(parent)
        self.attach(folder, f"{parent}/{name}", node)
        return f"{parent}/{name}"

    def attach(self, folder: Folder, path: str, node: Node) -> None:
        """Like `put`, for a caller that has the parent folder, and a real path."""
        name = path.rpartition("/")[2]
        if len(encode(name)) > MAX_NAME or len(encode(path)) > MAX_PATH:
            cause = f"the path {quoted(path)} is too long"
            raise ProgramError(cause, f"A name may have {MAX_NAME} bytes, and a path {MAX_PATH}.")
        if path.count("/") > MAX_DEPTH:
            raise ProgramError(f"the path {quoted(path)} is over {MAX_DEPTH} folders deep")
        if name not in folder.children:
            self._count += 1
        if self._count > MAX_NODES:
            raise too_many_files()
        folder.children[name] = node

    def remove(self, path: str) -> None:
        """Removes the node at a path, if there is one. A link at the path's end is not followed."""
        parent, _, name = path.rpartition("/")
        found = self.find(parent)
        if found and isinstance(found.node, Folder) and found.node.children.pop(name, None):
            self._count -= 1

    def walk(self) -> Iterator[Found]:
        """Every node but the top folder, sorted by name, with each folder before its children."""
        return _walk("", self.top)


def sorted_children(folder: Folder) -> list[tuple[str, Node]]:
    return sorted(folder.children.items(), key=lambda child: encode(child[0]))


def _walk(path: str, folder: Folder) -> Iterator[Found]:
    for name, child in sorted_children(folder):
        yield Found(f"{path}/{name}", child)
        if isinstance(child, Folder):
            yield from _walk(f"{path}/{name}", child)


def too_many_files() -> ProgramError:
    cause = f"the program has more than {MAX_NODES:,} files, folders and links"
    return ProgramError(cause, "Leave out what it does not need to run.")


def too_many_bytes() -> ProgramError:
    cause = f"the program's files are larger than {MAX_BYTES >> 30} GiB"
    return ProgramError(cause, "Leave out what it does not need to run.")
