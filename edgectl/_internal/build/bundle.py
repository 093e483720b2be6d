"""Seals a chain and its images into a bundle: an OCI image layout in a tar file.

The bundle's config blob is edgectl's own manifest, which edged/src/bundle reads. Its layers are the
images, their line tables and a program's files. docs/bundles.md has the format.
"""

import functools
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgectl._internal import places
from edgectl._internal.abi import ABI
from edgectl._internal.build import images, oci, platforms, slices
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import NATIVE, X86_64, Target
from edgectl._internal.config import model, units
from edgectl._internal.errors import Mistake, printable

if TYPE_CHECKING:
    from edgectl._internal.build.programs.assembly import Program

FORMAT = 1
SLICED_FORMAT = 2  # only for a bundle with slices, so that any other still loads on an older host
PROGRAM_FORMAT = 3  # likewise only for a bundle with a program
_BOOTED_SPARES = 4  # the default `pool.warm` where each spare has all of its own memory
_NO_LINES = b'{"places":[],"ranges":[]}'
_KEPT_BUNDLES = 2  # in the cache, of each chain with a program, beside the newest
_IN_USE_SECONDS = 60
_TYPE = "application/vnd.edgectl"

# The timeouts of TCP connections, in a chain that has no `idle_timeout`.
_CONNECTION_TIMEOUT = 600 * units.SECOND
# Just over the two hours after which TCP sends keep-alives.
_MIDDLEBOX_CONNECTION_TIMEOUT = 7440 * units.SECOND

# The keys of chain.yaml that are not copied to the manifest as they are.
_REWRITTEN_KEYS = {"listen", "match", "instance", "isolation", "idle_timeout", "backends", "pool"}
_REWRITTEN_KEYS |= {"proxy_protocol"}
# Keys that are left out unless chain.yaml has them, so that older hosts take other bundles.
_OPTIONAL_KEYS = model.PER_KEY_KEYS | {"stop_grace"}
_GROUPS_KEYS = {"memory", "stages"}  # which are in the manifest's `groups`
_BOARD_KEYS = {"board", "sleep"}  # which a host has no use for


@dataclass(frozen=True)
class Bundle:
    digest: str  # of its OCI manifest
    blobs: dict[str, oci.Blob]  # by digest
    # Of each group's sandbox image for this machine's processor, if the bundle has those.
    line_tables: tuple[bytes, ...] = ()
    # For a bundle with a program, which is large: its chain's folder in the cache.
    cache_folder: str | None = None

    @property
    def content(self) -> bytes:
        """The tar file. Unlike `write`, this holds all of it in memory."""
        return b"".join(oci.archive(self.digest, self.blobs))

    def write(self, path: Path | None, check: Callable[[Path], object] | None = None) -> Path:
        """Writes the bundle atomically: to `path`, or else to the cache under its digest.

        `check` gets the temporary file, and can raise to leave `path` as it was.
        """
        if path is None:
            folder = places.cache() / "bundles" / (self.cache_folder or "")
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"{self.digest.replace(':', '-')}.bundle"
            if self.cache_folder:
                _delete_old_bundles(folder)
                if path.exists() and not check:
                    os.utime(path)
                    return path
        with places.writing(path, durably=True) as temporary:
            oci.write(temporary, self.digest, self.blobs)
            if check:
                check(temporary)
        return path


def _delete_old_bundles(folder: Path) -> None:
    """Keeps the newest few, and any that another command may be about to open."""
    with suppress(FileNotFoundError):  # another build is doing the same
        by_age = sorted((time.time() - it.stat().st_mtime, it) for it in folder.glob("*.bundle"))
        for age, path in by_age[_KEPT_BUNDLES:]:
            if age > _IN_USE_SECONDS:
                path.unlink()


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
    """A backend's entry. A key that release 0.1.0 lacks is left out while it has its default."""
    if backend.chain:
        return {
            "chain": backend.chain,
            "max_connections": backend.connection_limit,
            "connect_timeout_ns": backend.connect_timeout,
        }
    first, *others = [{"host": url.host, "port": url.port} for url in backend.servers]
    newer = {"others": others, "tls": backend.is_tls}
    return {
        **first,
        **backend.model_dump(by_alias=True, include={"max_connections", "connect_timeout"}),
        **backend.model_dump(
            by_alias=True, include={"balance", "retry_after"}, exclude_defaults=True
        ),
        **{key: value for key, value in newer.items() if value},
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


def _proxy_protocol(settings: model.ProxyProtocol | None) -> dict[str, object]:
    """The manifest's key, which is left out if unused so that older hosts take the bundle."""
    if settings is None:
        return {}
    sources = list(map(str, settings.sources))
    return {"proxy_protocol": {"from": sources, "timeout_ns": settings.timeout}}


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


def _group(stages: list[Stage], by_platform: dict[str, Any]) -> dict[str, object]:
    """A group's entry in the manifest. `by_platform` has its images, by processor and platform."""
    services = [service for stage in stages for service in stage.services]
    return {
        "name": stages[0].group,
        "memory": stages[0].memory,
        "stages": [_stage(stage) for stage in stages],
        "images": by_platform,
        **({"services": services} if services else {}),  # a host of 0.1.0 knows no such key
    }


def _abi(chain: Chain, may_want_notice: bool) -> int:
    """The oldest version of the interface that has all that the chain needs."""
    if chain.program:
        return ABI["LINUX_VERSION"]
    # `http` reports each response, with an event for which an older host would end the instance.
    is_newer = any(stage.services or stage.is_built_in("http") for stage in chain.stages)
    file = chain.file
    has_calls = file.is_internal or any(backend.chain for backend in file.backends.values())
    return ABI["CALLS_VERSION" if is_newer or has_calls or may_want_notice else "VERSION"]


def _manifest(
    chain: Chain, groups: list[dict[str, object]], version: int, may_want_notice: bool = False
) -> dict[str, object]:
    """The bundle's config."""
    file = chain.file
    if chain.is_booted and "warm" not in file.pool.model_fields_set:
        pool = file.pool.model_copy(update={"warm": min(_BOOTED_SPARES, file.pool.max)})
        file = file.model_copy(update={"pool": pool})
    left_out = _REWRITTEN_KEYS | _GROUPS_KEYS | _BOARD_KEYS
    left_out |= _OPTIONAL_KEYS - file.model_fields_set
    return {
        **file.model_dump(by_alias=True, exclude=left_out),
        "format": version,
        "abi": _abi(chain, may_want_notice),
        "listen": [_listen(word) for word in file.listen],
        "matches": [_match(match) for match in file.match],
        **_proxy_protocol(file.proxy_protocol),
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
        self._blobs: dict[str, oci.Blob] = {}
        self._layers: list[dict[str, Any]] = []
        self._index = slices.Index()
        self.format = FORMAT

    def _blob(self, media_type: str, content: bytes | oci.Blob) -> dict[str, Any]:
        """Stores a blob, and returns its OCI descriptor."""
        blob = content if isinstance(content, oci.Blob) else oci.Blob.of(content)
        self._blobs[blob.digest] = blob
        return {"mediaType": media_type, "digest": blob.digest, "size": blob.size}

    def layer(self, kind: str, content: bytes | oci.Blob) -> str:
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
        return Bundle(digest, dict(self._blobs))


def _add_image(layout: Layout, image: images.Image) -> dict[str, object]:
    """Adds an image's layers, and returns its entry in the manifest."""
    is_micro_vm = image.platform != platforms.SANDBOX
    return {
        "image": layout.file(image.platform.media_type, image.platform.pack(image.elf)),
        "lines": layout.file("lines+json", image.lines),
        "footprint": image.footprint if is_micro_vm else 0,  # a host sizes the VM's memory by it
    }


def _assemble_program(chain: Chain) -> "Program":
    from edgectl._internal.build.programs import assembly, unikernels  # slow to import

    program = unikernels.assemble(chain) if chain.has_unikernel else assembly.assemble(chain)
    for warning in program.warnings:
        click.echo(printable(warning), err=True)
    if not chain.is_booted:
        _warn_of_generators()
    return program


@functools.cache  # so that `run --watch` says it only once
def _warn_of_generators() -> None:
    click.echo(
        "note: a random generator that the program seeds as it starts gives every instance the "
        "same numbers. Seed it again on SIGCONT.",
        err=True,
    )


def _check_options(chain: Chain, *, sanitize: bool, debug: bool) -> None:
    """Refuses an option that would do nothing for a chain with a program."""
    has_own_stage = any(stage.sources and not stage.declaration for stage in chain.stages)
    if chain.program and not has_own_stage and (sanitize or debug):
        cause = f"--{'sanitize' if sanitize else 'debug'} is for `source` stages, not for a program"
        fix = "Run the program by itself under its language's own tools."
        raise Mistake(cause, where=chain.program.where, fix=fix)


def _add_program(
    layout: Layout, stage: Stage, program: "Program", *, is_booted: bool
) -> dict[str, object]:
    """Adds the Linux layer and a program's files, and returns their group's entry."""
    from edgectl._internal.build.programs import errors, packing

    assert stage.program
    with errors.blaming(stage):
        packed = packing.pack(program.root)
    image = {
        "image": layout.layer(platforms.SANDBOX.media_type, places.linux_layer().read_bytes()),
        "lines": layout.layer("lines+json", _NO_LINES),
        "footprint": 0,
    }
    by_platform = {f"{X86_64.arch}-{platforms.SANDBOX.name}": image}
    if is_booted:  # no image runs under unikraft, and this entry only says that the group can
        by_platform[f"{X86_64.arch}-unikraft"] = image
    layout.format = PROGRAM_FORMAT
    return {
        **_group([replace(stage, settings=program.settings)], by_platform),
        "program": {
            "tree": layout.layer("tree", packed.tree),
            "layers": [layout.layer("files", blob) for blob in packed.layers],
            "start_timeout_ns": stage.program.start_timeout,
        },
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

    _check_options(chain, sanitize=sanitize, debug=debug)
    # Before any compiling, so that a missing file is reported at once.
    program = _assemble_program(chain) if chain.program else None

    layout = Layout()
    group_images: list[dict[str, Any]] = [{} for _ in chain.linked_groups]
    line_tables: tuple[bytes, ...] = ()
    may_want_notice = False
    for target in targets:
        built = images.images(chain, target, sanitize=sanitize, debug=debug)
        if target == NATIVE:
            line_tables = tuple(sandbox_image.lines for sandbox_image, *_ in built)
        for by_platform, group in zip(group_images, built, strict=True):
            for image in group:
                by_platform[f"{target.arch}-{image.platform.name}"] = _add_image(layout, image)
                may_want_notice |= image.may_want_notice
    groups = list(map(_group, chain.linked_groups, group_images))
    if chain.program and program:
        groups.append(_add_program(layout, chain.program, program, is_booted=chain.is_booted))
    more = {"annotations": oci.SANITIZED} if sanitize else {}
    sealed = layout.close(_manifest(chain, groups, layout.format, may_want_notice), **more)
    cache_folder = f"{chain.file.tenant}/{chain.file.name}" if program else None
    return replace(sealed, line_tables=line_tables, cache_folder=cache_folder)
