"""Seals a chain and its images into a bundle: an OCI image layout in a tar file."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgectl._internal import places
from edgectl._internal.build import abi, oci, platforms, slices
from edgectl._internal.build import images as build
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import NATIVE, Target
from edgectl._internal.config import model, units

FORMAT = 1
SLICED_FORMAT = 2  # only for a bundle with slices, so that any other still loads on an older host
_TYPE = "application/vnd.edgectl"
_IDLE_TIMEOUT = 30 * units.SECOND
_CONNECTION_TIMEOUT = 600 * units.SECOND
_PASSING_TIMEOUT = 7440 * units.SECOND  # just over the two hours after which TCP sends keep-alives


@dataclass(frozen=True)
class Bundle:
    digest: str
    content: bytes

    def write(self, path: Path | None, check: Callable[[Path], object] | None = None) -> Path:
        """Writes all of it or nothing: to `path`, or else to the cache under its digest."""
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
    track = stage.socket != "udp"
    return {
        "name": stage.name,
        "built_in": bool(stage.declaration),
        "takes": stage.takes[track],
        "gives": stage.gives[track],
        "socket": stage.socket,
        "settings": stage.settings,
        "secrets": stage.secrets,
    }


def _backend(backend: model.Backend) -> dict[str, object]:
    return {
        "host": backend.url[0],
        "port": backend.url[1],
        "max_connections": backend.max_connections,
        "connect_timeout_ns": backend.connect_timeout,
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


def _manifest(chain: Chain, images: list[dict[str, Any]], version: int) -> dict[str, object]:
    file = chain.file
    limits = [each.settings.get("max_connections") for each in chain.stages if each.socket == "tcp"]
    groups = [
        {
            "name": group[0].group,
            "memory": group[0].memory,
            "stages": [_stage(stage) for stage in group],
            "images": platforms,
        }
        for group, platforms in zip(chain.groups, images, strict=True)
    ]
    return {
        "format": version,
        "abi": abi.ABI["VERSION"],
        "name": file.name,
        "tenant": file.tenant,
        "addresses": file.address,
        "listen": [_listen(word) for word in file.listen],
        "matches": [_match(each) for each in file.match],
        "instance": file.sharing,
        "isolation": None if file.isolation == "auto" else file.isolation,
        "deadline_ns": file.deadline,
        "cpu_limit_ns": file.cpu_limit,
        "idle_timeout_ns": file.idle_timeout
        or (None if file.sharing == "shared" else _IDLE_TIMEOUT),
        "connection_timeout_ns": file.idle_timeout
        or (_PASSING_TIMEOUT if file.match else _CONNECTION_TIMEOUT),
        "max_connections": min(map(int, filter(None, limits)), default=abi.ABI["SHARED_CONNS"]),
        "backends": {name: _backend(each) for name, each in file.backends.items()},
        "pool": {"warm": min(file.pool.warm, file.pool.max), "max": file.pool.max},
        "max_clients": file.max_clients,
        "groups": groups,
    }


class Layout:
    """Collects blobs, then closes over them with a manifest."""

    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}
        self._layers: list[dict[str, Any]] = []
        self._index = slices.Index()
        self.format = FORMAT

    def _blob(self, media_type: str, content: bytes) -> dict[str, Any]:
        self._blobs[digest := oci.digest_of(content)] = content
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    def layer(self, kind: str, content: bytes) -> str:
        self._layers.append(self._blob(f"{_TYPE}.{kind}", content))
        return str(self._layers[-1]["digest"])

    def file(self, kind: str, content: bytes) -> str:
        """Adds it as a layer, or as slices if it shares much with earlier files."""
        sliced = self._index.split(content)
        if not sliced:
            self._index.add(digest := self.layer(kind, content), content)
            return digest
        if sliced.remainder:
            self._index.add(self.layer("remainder", sliced.remainder), sliced.remainder)
        self.format = SLICED_FORMAT
        return self.layer("slices+json", oci.encode(sliced.slices))

    def close(self, manifest: dict[str, object], **more: object) -> Bundle:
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


def seal(chain: Chain, targets: Collection[Target] = (), *, sanitize: bool = False) -> Bundle:
    """For these processors, in whatever order they come; or else for this machine's."""
    targets = sorted({*targets} or {NATIVE}, key=lambda target: target.arch)
    for target in targets:
        build.check(chain, target)
    layout = Layout()

    def add(image: build.Image) -> dict[str, object]:
        return {
            "image": layout.file(image.platform.media_type, image.platform.pack(image.elf)),
            "lines": layout.file("lines+json", image.lines),
            "footprint": 0 if image.platform == platforms.SANDBOX else image.footprint,
        }

    images: list[dict[str, Any]] = [{} for _ in chain.groups]
    for target in targets:
        for named, group in zip(images, build.images(chain, target, sanitize), strict=True):
            named |= {f"{target.arch}-{image.platform.name}": add(image) for image in group}
    more = {"annotations": oci.SANITIZED} if sanitize else {}
    return layout.close(_manifest(chain, images, layout.format), **more)
