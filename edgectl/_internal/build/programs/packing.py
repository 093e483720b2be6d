"""Turns a root file system into a bundle's tree and layers. docs/bundles.md has their formats."""

import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from edgectl._internal.build import cache, oci
from edgectl._internal.build.programs import root
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.root import File, Folder, Node, Root

MAX_LAYERS = 200
_MAGIC = b"edgetree"
_VERSION = 1
_HEADER = struct.Struct("<8sII")
_NODE = struct.Struct("<6IQQq")
# A large file has its pages to itself, so that a guest can map it and find zeros after its end.
_PAGE = 4096
_LARGE_FILE = 64 << 10


class Packed(NamedTuple):
    tree: bytes
    layers: list[oci.Blob]


class _Place(NamedTuple):
    layer: int
    offset: int


@dataclass
class _Layer:
    contents: dict[int, Content] = field(default_factory=dict)  # by offset
    size: int = 0
    ends_in_large_file: bool = False

    def append(self, content: Content) -> int:
        """Returns the content's offset."""
        is_large = content.size >= _LARGE_FILE
        offset = self.size + (-self.size % _PAGE if is_large or self.ends_in_large_file else 0)
        self.ends_in_large_file = is_large
        self.contents[offset] = content
        self.size = offset + content.size
        return offset

    def chunks(self) -> Iterator[bytes]:
        end = 0
        for offset, content in self.contents.items():
            yield bytes(offset - end)
            yield from content.chunks()
            end = offset + content.size

    def blob(self) -> oci.Blob:
        entry = cache.entry("layer", [content.digest for content in self.contents.values()])
        path = cache.cached(entry, lambda to: to.write_text(oci.digest_of_chunks(self.chunks())))
        return oci.Blob(path.read_text(), self.size, self.chunks)


def pack(tree: Root) -> Packed:
    files = [node for _, node in tree.walk() if isinstance(node, File) and node.content.size]
    numbers = {layer: number for number, layer in enumerate(sorted({it.layer for it in files}))}
    layers: dict[int, _Layer] = {}  # without those whose files are all in earlier ones
    places: dict[str, _Place] = {}  # by the content's digest
    for file in sorted(files, key=lambda file: file.layer):
        if file.content.digest not in places:
            layer = layers.setdefault(min(numbers[file.layer], MAX_LAYERS - 1), _Layer())
            places[file.content.digest] = _Place(len(layers) - 1, layer.append(file.content))
    if sum(layer.size for layer in layers.values()) > root.MAX_BYTES:
        raise root.too_many_bytes()
    return Packed(_encode_tree(tree, places), [layer.blob() for layer in layers.values()])


def _encode_tree(tree: Root, places: dict[str, _Place]) -> bytes:
    """Numbers the nodes breadth first, which puts each folder's children side by side."""
    table = bytearray()
    strings = bytearray()
    string_offsets: dict[bytes, int] = {}

    def store(text: str) -> tuple[int, int]:
        """Returns the offset and the length of a string."""
        data = root.encode(text)
        if data not in string_offsets:
            string_offsets[data] = len(strings)
            strings.extend(data)
        return string_offsets[data], len(data)

    # Each node with its name and its parent's index. The loop appends to the list that it reads.
    nodes: list[tuple[str, Node, int]] = [("", tree.top, 0)]
    for index, (name, node, parent) in enumerate(nodes):
        if isinstance(node, Folder):
            kind, link, offset, size = stat.S_IFDIR, parent, len(nodes), len(node.children)
            nodes += [(*child, index) for child in root.sorted_children(node)]
        elif isinstance(node, File):
            kind, size = stat.S_IFREG, node.content.size
            link, offset = places[node.content.digest] if size else (0, 0)
        else:
            kind, link = stat.S_IFLNK, 0
            offset, size = store(node.target)
        about = node.metadata
        mode = kind | about.permissions
        table += _NODE.pack(
            mode, about.uid, about.gid, *store(name), link, offset, size, about.mtime
        )
    return _HEADER.pack(_MAGIC, _VERSION, len(nodes)) + table + strings
