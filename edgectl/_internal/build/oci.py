"""An OCI image layout in a tar file. Blobs are by digest."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
SANITIZED = {"edgectl.sanitize": "undefined"}  # an annotation, which hosts do not read


def encode(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def blob_sizes(manifest: bytes) -> dict[str, int]:
    """The blobs' sizes."""
    read = json.loads(manifest)
    return {it["digest"]: it["size"] for it in (read["config"], *read["layers"])}


def pack(manifest_digest: str, blobs: dict[str, bytes]) -> bytes:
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
    """Only what is stored as it is, so never more than the file's own size."""
    with tarfile.open(path, "r:") as archive:
        plain = (it for it in archive if it.isreg() and not it.issparse())
        contents = [file.read() for it in plain if (file := archive.extractfile(it))]
    return {digest_of(content): content for content in contents}
