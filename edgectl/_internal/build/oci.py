"""Packs and unpacks an OCI image layout in a tar file, which is the container of a bundle.

A blob may be larger than memory, so it is read a chunk at a time. The agent uses this too.
"""

import hashlib
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# The annotation of a bundle that was built with --sanitize. Hosts do not read it.
SANITIZED = {"edgectl.sanitize": "undefined"}
_LAYOUT = b'{"imageLayoutVersion":"1.0.0"}'
_BLOB_NAME = re.compile(r"(?:\./)?blobs/sha256/([0-9a-f]{64})")
_MAX_HEADERS = 1024  # over two for each file that the daemon allows
_CHUNK = 1 << 20


def encode(value: object) -> bytes:
    """Canonical JSON, so that equal values have equal digests."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return digest_of_chunks([content])


def digest_of_chunks(chunks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return f"sha256:{hashed.hexdigest()}"


@dataclass(frozen=True)
class Blob:
    """A blob that need not be in memory."""

    digest: str
    size: int
    chunks: Callable[[], Iterable[bytes]] = field(compare=False)

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(digest_of(content), len(content), lambda: [content])

    @classmethod
    def in_file(cls, digest: str, path: Path, start: int, size: int) -> Self:
        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                file.seek(start)
                for done in range(0, size, _CHUNK):
                    yield file.read(min(_CHUNK, size - done))

        return cls(digest, size, chunks)

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def is_intact(self) -> bool:
        return digest_of_chunks(self.chunks()) == self.digest


def blob_sizes(manifest: bytes) -> dict[str, int]:
    """The size of each blob that an OCI manifest names, by digest."""
    parsed = json.loads(manifest)
    return {blob["digest"]: blob["size"] for blob in (parsed["config"], *parsed["layers"])}


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.USTAR_FORMAT)


def archive(manifest_digest: str, blobs: Mapping[str, Blob]) -> Iterator[bytes]:
    """Yields the tar file, a part at a time. `blobs` must include the manifest."""
    size = blobs[manifest_digest].size
    descriptor = {"mediaType": MANIFEST, "digest": manifest_digest, "size": size}
    files = {
        "oci-layout": Blob.of(_LAYOUT),
        "index.json": Blob.of(encode({"schemaVersion": 2, "manifests": [descriptor]})),
        **{f"blobs/{digest.replace(':', '/')}": blobs[digest] for digest in sorted(blobs)},
    }
    length = 0
    for name, blob in files.items():
        padding = -blob.size % tarfile.BLOCKSIZE
        yield _header(name, blob.size)
        yield from blob.chunks()
        yield bytes(padding)
        length += tarfile.BLOCKSIZE + blob.size + padding
    end_mark = 2 * tarfile.BLOCKSIZE
    yield bytes(end_mark + -(length + end_mark) % tarfile.RECORDSIZE)


def was_packed_here(path: Path, size: int) -> bool:
    """Whether a file of this size starts as `archive` starts a bundle."""
    if not size or size % tarfile.RECORDSIZE:
        return False
    start = _header("oci-layout", len(_LAYOUT)) + _LAYOUT
    with path.open("rb") as file:
        return file.read(len(start)) == start


def stored(path: Path) -> dict[str, Blob]:
    """The blobs in a bundle's file, by the digests in their names, which this does not verify.

    Only the headers are read, and of a damaged or hostile file only so many. Raises OSError.
    """
    blobs = {}
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        for _ in range(_MAX_HEADERS):
            try:
                member = tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "replace")
            except tarfile.HeaderError:  # as at the end
                break
            start = file.tell()
            if not 0 <= member.size <= file_size - start:
                break
            if name := _BLOB_NAME.fullmatch(member.name):
                digest = f"sha256:{name[1]}"
                blobs[digest] = Blob.in_file(digest, path, start, member.size)
            file.seek(start + member.size + -member.size % tarfile.BLOCKSIZE)
    return blobs


def write(path: Path, manifest_digest: str, blobs: Mapping[str, Blob]) -> None:
    with path.open("wb") as file:
        file.writelines(archive(manifest_digest, blobs))
