"""Writes container images for tests, including those that no honest tool would."""

import gzip
import json
import tarfile
from pathlib import Path

from program_bundles import write_files

from edgectl._internal.build import oci

MTIME = 1_700_000_000
INDEX = "application/vnd.oci.image.index.v1+json"


def entry(name, content=b"", kind=tarfile.REGTYPE, target="", **more):
    member = tarfile.TarInfo(name)
    member.type, member.linkname, member.mtime, member.size = kind, target, MTIME, len(content)
    member.mode = 0o755
    for key, value in more.items():
        setattr(member, key, value)
    return member, content


def folder(name, **more):
    return entry(name, kind=tarfile.DIRTYPE, **more)


def link(name, target):
    return entry(name, kind=tarfile.SYMTYPE, target=target)


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, target=target)


def tar(*entries):
    """An entry's `size` need not be that of its content."""
    parts = [it.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512) for it, data in entries]
    return b"".join(parts) + bytes(1024)


def busybox_layer():
    return tar(entry("bin/busybox", Path("/bin/busybox").read_bytes()), link("bin/sh", "busybox"))


def config_of(layers, architecture="amd64", **defaults):
    rootfs = {"type": "layers", "diff_ids": [oci.digest_of(layer) for layer in layers]}
    return oci.encode(
        {"architecture": architecture, "os": "linux", "config": defaults, "rootfs": rootfs}
    )


class Layout:
    """An OCI image layout in a folder."""

    def __init__(self, path):
        self.path, self.manifests = path, []
        write_files(path, {"oci-layout": '{"imageLayoutVersion":"1.0.0"}'})

    def blob(self, media_type, content):
        digest = oci.digest_of(content)
        write_files(self.path, {f"blobs/sha256/{digest[7:]}": content})
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    def image(self, layers, compress=lambda it: gzip.compress(it, 1, mtime=0), **config):
        kind = "application/vnd.oci.image"
        manifest = {
            "schemaVersion": 2,
            "mediaType": oci.MANIFEST,
            "config": self.blob(f"{kind}.config.v1+json", config_of(layers, **config)),
            "layers": [self.blob(f"{kind}.layer.v1.tar+gzip", compress(it)) for it in layers],
        }
        return self.blob(oci.MANIFEST, oci.encode(manifest))

    def index(self, by_architecture):
        manifests = [
            descriptor | {"platform": {"os": "linux", "architecture": architecture}}
            for architecture, descriptor in by_architecture.items()
        ]
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}
        return self.blob(INDEX, oci.encode(index))

    def tag(self, name, descriptor):
        self.manifests.append(
            descriptor | {"annotations": {"org.opencontainers.image.ref.name": name}}
        )
        index = {"schemaVersion": 2, "manifests": self.manifests}
        write_files(self.path, {"index.json": json.dumps(index)})
        return self.path

    def as_tar(self, **more_files):
        files = {
            str(path.relative_to(self.path)): path.read_bytes()
            for path in sorted(self.path.rglob("*"))
            if path.is_file()
        }
        return tar(*(entry(name, content) for name, content in (files | more_files).items()))


def old_docker_save(layers, **config):
    """As Docker before version 25 wrote it, with a link for a layer that repeats."""
    names = [f"{number:064x}/layer.tar" for number in range(len(layers))]
    listing = [{"Config": "c.json", "RepoTags": ["app:v1"], "Layers": names}]
    entries = [entry("c.json", config_of(layers, **config))]
    for name, layer in zip(names, layers, strict=True):
        first = names[layers.index(layer)]
        entries.append(entry(name, layer) if first == name else link(name, f"../{first}"))
    return tar(*entries, entry("manifest.json", json.dumps(listing).encode()))
