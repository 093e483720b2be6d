"""Applies a layer to a root file system, by the rules of the OCI image specification."""

import posixpath

from edgectl._internal.build.programs.container_images.documents import damaged
from edgectl._internal.build.programs.container_images.layer_archives import Changeset, Entry
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.root import File, Folder, Layer, Link, Metadata, Node, Root

_WHITEOUT = ".wh."  # before the name of what a layer deletes
_OPAQUE = ".wh..wh..opq"  # deletes all that the lower layers have in its folder


def apply(root: Root, changeset: Changeset, layer: Layer) -> None:
    # Whiteouts come first wherever they stand, since they apply only to the lower layers.
    for entry in changeset.entries:
        if f"/{_WHITEOUT}" in entry.path:
            _white_out(root, entry.path)
    applier = _Applier(root, str(changeset.contents), layer)
    for entry in changeset.entries:
        if f"/{_WHITEOUT}" not in entry.path:
            applier.add(entry)


def _white_out(root: Root, path: str) -> None:
    parent, _, name = path.rpartition("/")
    found = root.find(parent)
    # A link on the way is one that this layer replaces with a folder, and so is not followed.
    if not found or found.path != parent or not isinstance(found.node, Folder):
        return
    if name == _OPAQUE:
        found.node.children.clear()
    elif name.startswith(_WHITEOUT):
        found.node.children.pop(name.removeprefix(_WHITEOUT), None)


class _Applier:
    def __init__(self, root: Root, contents: str, layer: Layer) -> None:
        self._root = root
        self._contents = contents
        self._layer = layer
        self._own_links: set[str] = set()  # the real paths of the links that this layer has made

    def add(self, entry: Entry) -> None:
        metadata = Metadata(entry.permissions, entry.uid, entry.gid, entry.mtime)
        if not entry.path:
            if entry.kind != "folder":
                raise damaged("a layer replaces the top folder with a file")
            self._root.top.metadata = metadata
            return
        parent, folder = self._parent_of(entry.path)
        name = posixpath.basename(entry.path)
        existing = folder.children.get(name)
        if entry.kind == "folder" and isinstance(existing, Folder):
            existing.metadata = metadata
        elif entry.kind == "special":  # a device or a FIFO, which a guest cannot have
            folder.children.pop(name, None)
        else:
            node = self._node(entry, metadata)
            self._root.attach(folder, f"{parent}/{name}", node)
            if isinstance(node, Link):
                self._own_links.add(f"{parent}/{name}")

    def _node(self, entry: Entry, metadata: Metadata) -> Node:
        if entry.scan:
            return File(entry.scan.content(self._contents, entry.offset), self._layer, metadata)
        if entry.kind == "folder":
            return Folder(metadata=metadata)
        if entry.kind == "link":
            return Link(entry.target, metadata)
        found = self._root.find(entry.target, follow=False)
        if not found or isinstance(found.node, Folder):
            cause = f"{quoted(entry.path)} is a hard link to {quoted(entry.target)}"
            raise damaged(f"{cause}, which is not a file of the image")
        return found.node

    def _parent_of(self, path: str) -> tuple[str, Folder]:
        """The folder that an entry goes in, and its real path. Makes what is missing."""
        real, folder = "", self._root.top
        for name in path.split("/")[1:-1]:
            real = f"{real}/{name}"
            child = folder.children.get(name)
            if child is None:
                child = Folder()
                self._root.attach(folder, real, child)
            elif isinstance(child, Link):
                real, child = self._through(real, child, path)
            elif isinstance(child, File):
                raise damaged(f"{quoted(path)} is within {quoted(real)}, which is a file")
            folder = child
        return real, folder

    def _through(self, link_path: str, link: Link, path: str) -> tuple[str, Folder]:
        """Follows a link such as `/lib -> usr/lib`, and refuses one that aims outside the image.

        A tool that records changes never gives both a link and an entry beneath it. So a layer that
        does, with an absolute target, was made to write to the machine that unpacks it.
        """
        relative = posixpath.join(posixpath.dirname(link_path)[1:], link.target)
        climbs_out = posixpath.normpath(relative).split("/")[0] == ".."
        is_planted = link.target.startswith("/") and link_path in self._own_links
        found = self._root.find(link_path)
        if climbs_out or is_planted or not found or not isinstance(found.node, Folder):
            cause = (
                f"a layer of the image writes {quoted(path)} through the link {quoted(link_path)}, "
                f"whose target {quoted(link.target)} could be outside the image"
            )
            raise ProgramError(cause, "Nothing was written. Use another image.")
        return found.path, found.node
