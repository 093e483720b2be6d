"""Packs and unpacks an OCI image layout in a tar file, which is the container of a bundle.

Blobs are passed as a dict from digest to content. The agent's registry code uses this too.
"""

import hashlib
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# The annotation of a bundle that was built with --sanitize. Hosts do not read it.
SANITIZED = {"edgectl.sanitize": "undefined"}
_LAYOUT = b'{"imageLayoutVersion":"1.0.0"}'


def encode(value: object) -> bytes:
    """Canonical JSON, so that equal values have equal digests."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@dataclass(frozen=True)
class Blob:
    """A blob that need not be in memory."""

    digest: str
    size: int
    chunks: Callable[[], Iterable[bytes]] = field(compare=False)

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(digest_of(content), len(content), lambda: [content])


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


def pack(manifest_digest: str, blobs: dict[str, bytes]) -> bytes:
    """Returns the tar file. `blobs` must include the manifest."""
    lazy = {digest: Blob.of(content) for digest, content in blobs.items()}
    return b"".join(archive(manifest_digest, lazy))


def was_packed_here(path: Path, size: int) -> bool:
    """Whether a file of this size starts as `archive` starts a bundle."""
    if not size or size % tarfile.RECORDSIZE:
        return False
    start = _header("oci-layout", len(_LAYOUT)) + _LAYOUT
    with path.open("rb") as file:
        return file.read(len(start)) == start


def unpack(path: Path) -> dict[str, bytes]:
    """Returns every file in the archive, by the digest of its content.

    A compressed archive is refused and sparse files are skipped, so the result is never larger than
    the archive.
    """
    with tarfile.open(path, "r:") as archive:
        plain = (member for member in archive if member.isreg() and not member.issparse())
        contents = [file.read() for member in plain if (file := archive.extractfile(member))]
    return {digest_of(content): content for content in contents}
