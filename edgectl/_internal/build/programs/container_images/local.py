"""Reads an OCI layout or the output of `docker save`, each as a folder or as a tar file."""

import io
import os
import posixpath
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

from edgectl._internal import inputs
from edgectl._internal.build.programs import root
from edgectl._internal.build.programs.container_images import documents, layer_archives
from edgectl._internal.build.programs.container_images.documents import (
    Config,
    Descriptor,
    Wanted,
    damaged,
)
from edgectl._internal.build.programs.container_images.layer_archives import Source
from edgectl._internal.build.programs.contents import CHUNK
from edgectl._internal.build.programs.errors import ProgramError, quoted

OCI_INDEX = "index.json"
DOCKER_INDEX = "manifest.json"
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MAX_MEMBERS = 20_000  # in the outer tar file
_MAX_HEADERS = 16 << 20  # bytes, in all of those members' headers
_MAX_HEADER = 32 << 10
_MAX_GLOBAL_HEADERS = 64
_MAX_LINKS = 8
_MAX_STORED = 2 * root.MAX_BYTES  # bytes, in a layer or in a decompressed outer tar file

Choice = TypeVar("Choice")


class _Saved(BaseModel):
    """An entry of `docker save`'s manifest.json."""

    config: str = Field(alias="Config")
    tags: Annotated[list[str], BeforeValidator(lambda it: it or [])] = Field([], alias="RepoTags")
    layers: list[str] = Field(alias="Layers")


class _HeaderReader(io.BufferedReader):
    """Bounds what tarfile reads, since it holds a header in memory whatever its size."""

    room: int | None = _MAX_HEADERS  # None once the headers have been read

    def read(self, size: int | None = -1) -> bytes:
        if self.room is not None:
            if size is None or not 0 <= size <= min(self.room, _MAX_HEADER):
                raise ValueError("its headers are too large")
            self.room -= size
        return super().read(size)


class _Archive:
    """The files in a tar file. `stack` keeps that open."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        file: Any = stack.enter_context(path.open("rb", buffering=0))
        self._members: dict[str, tarfile.TarInfo] = {}
        try:
            if layer_archives.is_compressed(os.pread(file.fileno(), 4, 0)):
                file = _decompress(file, stack)
            reader = stack.enter_context(_HeaderReader(file))
            self._tar = stack.enter_context(tarfile.TarFile(fileobj=reader, encoding="utf-8"))
            for count, member in enumerate(self._tar):
                if count >= _MAX_MEMBERS or len(self._tar.pax_headers) > _MAX_GLOBAL_HEADERS:
                    raise ValueError(f"it has over {_MAX_MEMBERS:,} files, or odd headers")
                self._members[posixpath.normpath(member.name)] = member
            reader.room = None
        except layer_archives.READ_ERRORS as error:
            cause = f"{quoted(path)} cannot be read as a tar file: {error}"
            raise ProgramError(cause, "Make it with `docker save -o FILE IMAGE`.") from None

    def open(self, name: str) -> IO[bytes] | None:
        # `docker save` stores a layer that repeats as a link to its first copy.
        for _ in range(_MAX_LINKS):
            member = self._members.get(posixpath.normpath(name))
            if member and member.issym():
                name = posixpath.join(posixpath.dirname(name), member.linkname)
            elif member and member.islnk():
                name = member.linkname
            elif member and member.isreg() and not member.issparse() and member.size >= 0:
                return self._tar.extractfile(member)
        return None


def _decompress(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Returns an unbuffered file with no name."""
    read = layer_archives.decompressed(file)
    folder = layer_archives.cache_folder()
    plain = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))  # noqa: SIM115
    while chunk := read(CHUNK):
        if plain.tell() > _MAX_STORED:
            raise root.too_many_bytes()
        if chunk.count(0) == len(chunk):  # so that a bomb of zeros takes no room on the disk
            plain.seek(len(chunk), os.SEEK_CUR)
        else:
            plain.write(chunk)
    plain.truncate()
    plain.seek(0)
    return plain


def _open_in_folder(folder: Path, name: str) -> IO[bytes] | None:
    if "\0" in name:
        return None
    path = Path(os.path.realpath(folder / name))
    is_usable = path.is_relative_to(folder.resolve()) and os.path.isfile(path)  # noqa: PTH113
    if is_usable and path.stat().st_size > _MAX_STORED:
        raise root.too_many_bytes()
    return path.open("rb") if is_usable else None


class _Files:
    def __init__(self, find: Callable[[str], IO[bytes] | None]) -> None:
        self._find = find

    def has(self, name: str) -> bool:
        if file := self._find(name):
            file.close()
        return file is not None

    def open(self, name: str) -> IO[bytes]:
        if file := self._find(name):
            return file
        raise damaged(f"it lacks {quoted(name)}")

    def document(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read(documents.MAX_SIZE + 1)

    def blob(self, digest: str) -> bytes:
        return documents.verified(digest, self.document(_blob_name(digest)))


def _blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def read(
    path: Path, tag: str | None, stack: ExitStack, wanted: Wanted
) -> tuple[Config, list[Source]]:
    """`tag` picks one of several images. The layers can be read until `stack` closes."""
    if path.is_dir():
        inputs.note_all(path, "*.json")
        files = _Files(partial(_open_in_folder, path))
    else:
        files = _Files(_Archive(path, stack).open)

    if files.has(OCI_INDEX):
        index = documents.parse(documents.Manifest, OCI_INDEX, files.document(OCI_INDEX))
        if index.manifests:
            return _read_layout(files, index.manifests, tag, wanted)
    if files.has(DOCKER_INDEX):
        return _read_saved(files, tag, wanted)
    cause = f"{quoted(path)} has no image: it lacks both {OCI_INDEX} and {DOCKER_INDEX}"
    raise ProgramError(cause, "Give an OCI layout, or a file from `docker save` (not `export`).")


def _names_of(descriptor: Descriptor) -> list[str]:
    return [name for key in _NAME_ANNOTATIONS if (name := descriptor.annotations.get(key))]


def _with_tag(named: list[tuple[list[str], Choice]], tag: str | None) -> list[Choice]:
    """The choices that have a name which is `tag`, or ends with it. Without a tag, all of them."""
    found = [
        choice
        for names, choice in named
        if not tag or any(name == tag or name.endswith((f":{tag}", f"/{tag}")) for name in names)
    ]
    if not found:
        raise _choose_one(f"it has no image {quoted(tag)}" if tag else "it has no image", named)
    return found


def _choose_one(cause: str, named: list[tuple[list[str], Choice]]) -> ProgramError:
    tags = ", ".join(dict.fromkeys(names[0] for names, _ in named if names))
    return ProgramError(
        cause, f"Write `image: PATH:TAG`, with one of {quoted(tags)}." if tags else ""
    )


def _read_layout(
    files: _Files, entries: list[Descriptor], tag: str | None, wanted: Wanted
) -> tuple[Config, list[Source]]:
    named = [(_names_of(entry), entry) for entry in entries]
    candidates = documents.fitting(_with_tag(named, tag), wanted)
    if len({entry.digest for entry in candidates if _names_of(entry)}) > 1:
        raise _choose_one("it has several images", named)
    config, layers = documents.choose(files.blob(candidates[0].digest), files.blob, wanted)
    sources = [
        Source(it.digest, False, partial(files.open, _blob_name(it.digest))) for it in layers
    ]
    return documents.parse_config(files.blob(config.digest), wanted), sources


def _read_saved(files: _Files, tag: str | None, wanted: Wanted) -> tuple[Config, list[Source]]:
    listed = documents.parse(list[_Saved], DOCKER_INDEX, files.document(DOCKER_INDEX))
    named = [(saved.tags, saved) for saved in listed]
    saved, *others = _with_tag(named, tag)
    if others:
        raise _choose_one("it has several images", named)
    config = documents.parse_config(files.document(saved.config), wanted)
    if len(config.rootfs.diff_ids) != len(saved.layers):
        raise damaged(f"its {DOCKER_INDEX} and its configuration have different numbers of layers")
    layers = zip(config.rootfs.diff_ids, saved.layers, strict=True)
    return config, [Source(digest, True, partial(files.open, name)) for digest, name in layers]
