"""Packs and unpacks an OCI image layout in a tar file, which is the container of a bundle.

Blobs are passed as a dict from digest to content. The agent's registry code uses this too.
"""

import hashlib
import io
import json
import tarfile
from pathlib import Path

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# The annotation of a bundle that was built with --sanitize. Hosts do not read it.
SANITIZED = {"edgectl.sanitize": "undefined"}


def encode(value: object) -> bytes:
    """Canonical JSON, so that equal values have equal digests."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def blob_sizes(manifest: bytes) -> dict[str, int]:
    """The size of each blob that an OCI manifest names, by digest."""
    parsed = json.loads(manifest)
    return {blob["digest"]: blob["size"] for blob in (parsed["config"], *parsed["layers"])}


def pack(manifest_digest: str, blobs: dict[str, bytes]) -> bytes:
    """Returns the tar file. `blobs` must include the manifest."""
    size = len(blobs[manifest_digest])
    descriptor = {"mediaType": MANIFEST, "digest": manifest_digest, "size": size}
    files = {
        "oci-layout": encode({"imageLayoutVersion": "1.0.0"}),
        "index.json": encode({"schemaVersion": 2, "manifests": [descriptor]}),
        **{f"blobs/{digest.replace(':', '/')}": blobs[digest] for digest in sorted(blobs)},
    }
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def unpack(path: Path) -> dict[str, bytes]:
    """Returns every file in the archive, by the digest of its content.

    A compressed archive is refused and sparse files are skipped, so the result is never larger than
    the archive.
    """
    with tarfile.open(path, "r:") as archive:
        plain = (member for member in archive if member.isreg() and not member.issparse())
        contents = [file.read() for member in plain if (file := archive.extractfile(member))]
    return {digest_of(content): content for content in contents}
