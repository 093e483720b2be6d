"""A host's bundle files, each named by its digest. In a host pool they cache the registry."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from edgectl._internal import chain_calls, daemon, places
from edgectl._internal.agent.problems import Incomplete, Problem, TooLarge, Unavailable, storing
from edgectl._internal.agent.rollout.registry import Registry
from edgectl._internal.agent.store.records import Needs
from edgectl._internal.build import oci
from edgectl._internal.config import units
from edgectl._internal.config.model import ChainFile
from edgectl._internal.credentials import acme_settings
from edgectl._internal.errors import Mistake


def _modes_of(bundle: dict[str, Any]) -> list[str]:
    modes = []
    if bundle["fits_sockets"]:
        modes.append("sockets")
    if bundle["matches"]:
        modes.append("middlebox")
    elif chain_calls.is_internal(bundle) or (
        bundle["addresses"] and "proxy_protocol" not in bundle
    ):
        modes += ["endpoint", "middlebox"]
    return modes


def needs_of(bundle: dict[str, Any]) -> Needs:
    """Works out what a bundle needs, from the result of `describe`."""
    max_instances = 1 if bundle["instance"] == "shared" else bundle["max_clients"]
    warm_instances = min(bundle["pool"]["warm"], max_instances)
    platforms = set.intersection(*(set(group["images"]) for group in bundle["groups"]))
    # A call to the tenant's own chain needs no grant.
    backends = [backend for backend in bundle["backends"].values() if "chain" not in backend]
    servers = [it for backend in backends for it in (backend, *backend["others"])]
    needs: Needs = {
        "platforms": sorted(platforms),
        "isolation": bundle["isolation"],
        "memory": {name: size * warm_instances for name, size in bundle["overheads"].items()},
        "modes": _modes_of(bundle),
        "listen": bundle["listen"],
        "addresses": bundle["addresses"],
        "matches": [match["clients"] for match in bundle["matches"]],
        "backends": [f"{server['host']}:{server['port']}" for server in servers],
        "secrets": bundle["secrets"],
    }
    if callees := chain_calls.callees_of(bundle):
        needs["callees"] = callees
        needs["keyless_callees"] = chain_calls.keyless_callees_of(bundle)
    if bundle["instance"] == "per-key":
        needs["per_key"] = True
        if "storage" in bundle:
            needs["storage"] = bundle["storage"]
        session, new_session = (
            bundle.get(f"{key}_ns", ChainFile.model_fields[key].default)
            for key in ("session_lifetime", "new_session_lifetime")
        )
        needs["session_lifetime_ns"] = session
        needs["new_session_lifetime_ns"] = min(new_session, session)
    try:
        request = acme_settings.of_manifest(bundle)
    except ValueError as error:
        raise Problem(f"the bundle's `acme` is invalid: {error}") from None
    if request:
        needs["acme"] = request
        needs["secrets"] = [name for name in needs["secrets"] if name not in acme_settings.SECRETS]
    return needs


async def describe(path: Path) -> dict[str, Any]:
    """Has `edged` verify and describe a bundle. Raises Problem if the bundle is invalid."""
    try:
        return await asyncio.to_thread(daemon.describe, path)
    except Mistake as error:
        raise Problem(error.message.removeprefix("error: ").replace(f"{path}: ", "")) from None
    except OSError as error:
        raise Unavailable(f"cannot check the bundle: {error.strerror}") from None


def _blobs(paths: Iterable[Path]) -> Iterator[oci.Blob]:
    """The blobs in those of these files that can be read."""
    for path in paths:
        with suppress(OSError):
            yield from oci.stored(path).values()


def _intact_blobs(paths: Iterable[Path], sizes: Mapping[str, int]) -> dict[str, oci.Blob]:
    """Finds in these files an undamaged copy of each blob that `sizes` names, if there is one."""
    found: dict[str, oci.Blob] = {}
    for blob in _blobs(paths):
        with suppress(OSError):
            if (
                blob.digest not in found
                and sizes.get(blob.digest) == blob.size
                and blob.is_intact()
            ):
                found[blob.digest] = blob
    return found


class BundleFiles:
    def __init__(self, folder: Path, registry: Registry | None) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self.registry = registry
        self._held = Counter[Path]()  # how many `holding` blocks each file is in

    def path(self, digest: str) -> Path:
        return self._folder / f"{digest.replace(':', '-')}.bundle"

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Protects a file from `delete_all_but` while the block runs."""
        self._held[path] += 1
        try:
            yield
        finally:
            self._held[path] -= 1
            if not self._held[path]:
                del self._held[path]

    @contextmanager
    def _holding_all(self, paths: Iterable[Path]) -> Iterator[None]:
        with ExitStack() as stack:
            for path in paths:
                stack.enter_context(self.holding(path))
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Gives the path for a temporary file, which is deleted after the block."""
        path = self._folder / f"{os.urandom(8).hex()}.part"
        with self.holding(path):
            try:
                yield path
            finally:
                path.unlink(missing_ok=True)

    async def install(self, digest: str, scratch: Path) -> None:
        """Moves a scratch file into place durably. It replaces any copy, which may be damaged."""
        with storing():
            await asyncio.to_thread(places.sync, scratch)
            scratch.replace(self.path(digest))
            await asyncio.to_thread(places.sync, self._folder)

    async def is_intact(self, digest: str) -> bool:
        path = self.path(digest)
        try:
            return path.exists() and (await describe(path))["digest"] == digest
        except Unavailable:
            raise
        except Problem:
            return False

    async def repair(self, digest: str) -> bool:
        """Pulls the bundle if its file is missing or damaged. Returns whether it had to."""
        if await self.is_intact(digest):
            return False
        if self.registry is None:
            problem = "is damaged" if self.path(digest).exists() else "is missing"
            raise Problem(f"this host's copy of bundle {digest} {problem}\nDeploy it again.")
        await self._pull(self.registry, digest)
        return True

    async def _pull(self, registry: Registry, digest: str) -> None:
        """Fetches only the blobs that no bundle on this host has."""
        manifest = await registry.pull_manifest(digest)
        sizes = oci.blob_sizes(manifest)
        paths = list(self._folder.glob("*.bundle"))
        with self._holding_all(paths), self.scratch() as downloads, self.scratch() as scratch:
            blobs = await asyncio.to_thread(_intact_blobs, paths, sizes)
            lacking = {name: size for name, size in sizes.items() if name not in blobs}
            blobs |= await registry.pull_blobs(lacking, downloads)
            blobs[digest] = oci.Blob.of(manifest)
            with storing():
                await asyncio.to_thread(oci.write, scratch, digest, blobs)
            await self.install(digest, scratch)

    async def blobs_in(self, digests: Iterable[str]) -> list[str]:
        """The digests of the blobs in those of these bundles that this host has."""
        blobs = await asyncio.to_thread(list, _blobs(list(map(self.path, digests))))
        return sorted({blob.digest for blob in blobs})

    async def complete(
        self, upload: Path, digest: str, left_out: list[str], sources: Iterable[str], max_size: int
    ) -> None:
        """Adds the blobs that an upload leaves out, from the bundles whose digests are `sources`.

        `digest` is that of the upload's manifest. The result has yet to be verified.
        """
        paths = list(map(self.path, sources))
        with self._holding_all(paths), self.scratch() as scratch, storing():
            blobs = await asyncio.to_thread(oci.stored, upload)
            if digest not in blobs:
                raise Problem("the part `bundle` lacks the manifest that `partial` names")
            known = await asyncio.to_thread(list, _blobs(paths))
            sizes = {blob.digest: blob.size for blob in known if blob.digest in left_out}
            if upload.stat().st_size + sum(sizes.values()) > max_size:
                raise TooLarge(f"the bundle is larger than {units.show_size(max_size)}")
            blobs |= await asyncio.to_thread(_intact_blobs, paths, sizes)
            if lacking := set(left_out) - blobs.keys():
                raise Incomplete(f"this host lacks the blob {min(lacking)}\nSend the whole bundle.")
            await asyncio.to_thread(oci.write, scratch, digest, blobs)
            scratch.replace(upload)

    def delete_all_but(self, digests: set[str]) -> None:
        """Deletes every file but those of these digests, and those that are held."""
        kept = {*map(self.path, digests), *self._held}
        for path in {*self._folder.iterdir()} - kept:
            path.unlink(missing_ok=True)
