"""Seals a chain and its images into a bundle: an OCI image layout in a tar file.

The bundle's config blob is edgectl's own manifest, which edged/src/bundle reads. Its layers are the
images and their line tables. docs/architecture.md has the format.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgectl._internal import places
from edgectl._internal.abi import ABI
from edgectl._internal.build import images, oci, platforms, slices
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import NATIVE, Target
from edgectl._internal.config import model, units

FORMAT = 1
SLICED_FORMAT = 2  # only for a bundle with slices, so that any other still loads on an older host
_TYPE = "application/vnd.edgectl"

# The timeouts of TCP connections, in a chain that has no `idle_timeout`.
_CONNECTION_TIMEOUT = 600 * units.SECOND
# Just over the two hours after which TCP sends keep-alives.
_MIDDLEBOX_CONNECTION_TIMEOUT = 7440 * units.SECOND

# The keys of chain.yaml that are not copied to the manifest as they are.
_REWRITTEN_KEYS = {"listen", "match", "instance", "isolation", "idle_timeout", "backends", "pool"}
_GROUPS_KEYS = {"memory", "stages"}  # which are in the manifest's `groups`
_BOARD_KEYS = {"board", "sleep"}  # which a host has no use for


@dataclass(frozen=True)
class Bundle:
    digest: str  # of its OCI manifest
    content: bytes  # the tar file
    # Of each group's sandbox image for this machine's processor, if the bundle has those.
    line_tables: tuple[bytes, ...] = ()

    def write(self, path: Path | None, check: Callable[[Path], object] | None = None) -> Path:
        """Writes the bundle atomically: to `path`, or else to the cache under its digest.

        `check` gets the temporary file, and can raise to leave `path` as it was.
        """
        if path is None:
            path = places.cache() / "bundles" / f"{self.digest.replace(':', '-')}.bundle"
            path.parent.mkdir(parents=True, exist_ok=True)
        with places.writing(path, durably=True) as temporary:
            temporary.write_bytes(self.content)
            if check:
                check(temporary)
        return path


def _listen(word: str) -> dict[str, object]:
    protocol, _, port = word.partition("/")
    return {"protocol": protocol, "port": int(port)} if port else {"protocol": protocol}


def _stage(stage: Stage) -> dict[str, object]:
    # The manifest has one kind for each side of a stage. It is TCP's, except for the `udp` stage.
    is_udp = stage.socket == "udp"
    return {
        "name": stage.name,
        "built_in": bool(stage.declaration),
        "takes": stage.takes.other if is_udp else stage.takes.tcp,
        "gives": stage.gives.other if is_udp else stage.gives.tcp,
        "socket": stage.socket,
        "settings": stage.settings,
        "secrets": stage.secrets,
    }


def _backend(backend: model.Backend) -> dict[str, object]:
    return {
        **backend.model_dump(by_alias=True, exclude={"url"}),
        "host": backend.url.host,
        "port": backend.url.port,
    }


def _match(match: model.Match) -> dict[str, object]:
    return {
        "protocols": match.protocols,
        "clients": list(map(str, match.client)),
        "remotes": list(map(str, match.remote)),
        "ports": match.port,
        "client_ports": match.client_port,
        "vlans": match.vlan,
    }


def _idle_timeout(file: model.ChainFile) -> int | None:
    """How long an instance outlasts its traffic. By default, a shared one never ends."""
    if file.idle_timeout:
        return file.idle_timeout
    return None if file.sharing == "shared" else model.DEFAULT_IDLE_TIMEOUT


def _connection_timeout(file: model.ChainFile) -> int:
    if file.idle_timeout:
        return file.idle_timeout
    return _MIDDLEBOX_CONNECTION_TIMEOUT if file.match else _CONNECTION_TIMEOUT


def _max_connections(chain: Chain) -> int:
    """The `tcp` stage's setting, which the host needs when its sockets do that stage's work."""
    limits = (
        int(stage.settings["max_connections"])
        for stage in chain.stages
        if stage.socket == "tcp" and "max_connections" in stage.settings
    )
    return min(limits, default=ABI["SHARED_CONNS"])


def _manifest(chain: Chain, group_images: list[dict[str, Any]], version: int) -> dict[str, object]:
    """The bundle's config. `group_images` has each group's layers, by architecture and platform."""
    file = chain.file
    groups = [
        {
            "name": group[0].group,
            "memory": group[0].memory,
            "stages": [_stage(stage) for stage in group],
            "images": by_platform,
        }
        for group, by_platform in zip(chain.groups, group_images, strict=True)
    ]
    return {
        **file.model_dump(by_alias=True, exclude=_REWRITTEN_KEYS | _GROUPS_KEYS | _BOARD_KEYS),
        "format": version,
        "abi": ABI["VERSION"],
        "listen": [_listen(word) for word in file.listen],
        "matches": [_match(match) for match in file.match],
        "instance": file.sharing,
        "isolation": None if file.isolation == "auto" else file.isolation,
        "idle_timeout_ns": _idle_timeout(file),
        "connection_timeout_ns": _connection_timeout(file),
        "max_connections": _max_connections(chain),
        "backends": {name: _backend(backend) for name, backend in file.backends.items()},
        "pool": file.pool.model_dump(by_alias=True) | {"warm": min(file.pool.warm, file.pool.max)},
        "groups": groups,
    }


class Layout:
    """An OCI image layout that is being made: add its layers, and then `close` it."""

    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}
        self._layers: list[dict[str, Any]] = []
        self._index = slices.Index()
        self.format = FORMAT

    def _blob(self, media_type: str, content: bytes) -> dict[str, Any]:
        """Stores a blob, and returns its OCI descriptor."""
        digest = oci.digest_of(content)
        self._blobs[digest] = content
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    def layer(self, kind: str, content: bytes) -> str:
        """Adds a layer whose media type ends in `kind`, and returns its digest."""
        descriptor = self._blob(f"{_TYPE}.{kind}", content)
        self._layers.append(descriptor)
        return str(descriptor["digest"])

    def file(self, kind: str, content: bytes) -> str:
        """Adds a file as a layer, or as slices if it shares much with earlier files.

        Returns the digest of that layer, or of the list of slices.
        """
        sliced = self._index.split(content)
        if not sliced:
            digest = self.layer(kind, content)
            self._index.add(digest, content)
            return digest
        if sliced.remainder:
            self._index.add(self.layer("remainder", sliced.remainder), sliced.remainder)
        self.format = SLICED_FORMAT
        return self.layer("slices+json", oci.encode(sliced.slices))

    def close(self, manifest: dict[str, object], **more: object) -> Bundle:
        """Makes the bundle, with `manifest` as its config and `more` in its OCI manifest."""
        artifact = {
            "schemaVersion": 2,
            "mediaType": oci.MANIFEST,
            "artifactType": f"{_TYPE}.bundle",
            "config": self._blob(f"{_TYPE}.manifest+json", oci.encode(manifest)),
            "layers": self._layers,
            **more,
        }
        digest = self._blob(oci.MANIFEST, oci.encode(artifact))["digest"]
        return Bundle(digest, oci.pack(digest, self._blobs))


def _add_image(layout: Layout, image: images.Image) -> dict[str, object]:
    """Adds an image's layers, and returns its entry in the manifest."""
    is_micro_vm = image.platform != platforms.SANDBOX
    return {
        "image": layout.file(image.platform.media_type, image.platform.pack(image.elf)),
        "lines": layout.file("lines+json", image.lines),
        "footprint": image.footprint if is_micro_vm else 0,  # a host sizes the VM's memory by it
    }


def seal(
    chain: Chain, targets: Collection[Target] = (), *, sanitize: bool = False, debug: bool = False
) -> Bundle:
    """Builds a chain's bundle for these processors, or by default for this machine's.

    With `debug`, its images keep their symbols, and are only those for `process`.
    """
    # Sorted, so that the order in which they were given does not change the digest.
    targets = sorted(set(targets) or {NATIVE}, key=lambda target: target.arch)
    for target in targets:
        images.check(chain, target)

    layout = Layout()
    group_images: list[dict[str, Any]] = [{} for _ in chain.groups]
    line_tables: tuple[bytes, ...] = ()
    for target in targets:
        built = images.images(chain, target, sanitize=sanitize, debug=debug)
        if target == NATIVE:
            line_tables = tuple(sandbox_image.lines for sandbox_image, *_ in built)
        for by_platform, group in zip(group_images, built, strict=True):
            for image in group:
                by_platform[f"{target.arch}-{image.platform.name}"] = _add_image(layout, image)
    more = {"annotations": oci.SANITIZED} if sanitize else {}
    sealed = layout.close(_manifest(chain, group_images, layout.format), **more)
    return replace(sealed, line_tables=line_tables)
