"""A host's bundle files, each named by its digest. In a host pool they cache the registry."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgectl._internal import daemon, places
from edgectl._internal.agent.problems import DiskError, Problem, Unavailable
from edgectl._internal.agent.rollout.registry import Registry
from edgectl._internal.agent.store.records import Needs
from edgectl._internal.errors import Mistake


def _modes_of(bundle: dict[str, Any]) -> list[str]:
    modes = []
    if bundle["fits_sockets"]:
        modes.append("sockets")
    if bundle["matches"]:
        modes.append("middlebox")
    elif bundle["addresses"]:
        modes += ["endpoint", "middlebox"]
    return modes


def needs_of(bundle: dict[str, Any]) -> Needs:
    """Works out what a bundle needs, from the result of `describe`."""
    max_instances = 1 if bundle["instance"] == "shared" else bundle["max_clients"]
    warm_instances = min(bundle["pool"]["warm"], max_instances)
    platforms = set.intersection(*(set(group["images"]) for group in bundle["groups"]))
    backends = bundle["backends"].values()
    return {
        "platforms": sorted(platforms),
        "isolation": bundle["isolation"],
        "memory": {name: size * warm_instances for name, size in bundle["overheads"].items()},
        "modes": _modes_of(bundle),
        "listen": bundle["listen"],
        "addresses": bundle["addresses"],
        "matches": [match["clients"] for match in bundle["matches"]],
        "backends": [f"{backend['host']}:{backend['port']}" for backend in backends],
        "secrets": bundle["secrets"],
    }


@contextmanager
def storing() -> Iterator[None]:
    """Turns the block's failure to write a bundle into a DiskError."""
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"cannot store the bundle: {error.strerror}\nNothing was changed."
        ) from None


async def describe(path: Path) -> dict[str, Any]:
    """Has `edged` verify and describe a bundle. Raises Problem if the bundle is invalid."""
    try:
        return await asyncio.to_thread(daemon.describe, path)
    except Mistake as error:
        raise Problem(error.message.removeprefix("error: ").replace(f"{path}: ", "")) from None
    except OSError as error:
        raise Unavailable(f"cannot check the bundle: {error.strerror}") from None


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
            self._held -= Counter([path])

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
        content = await self.registry.pull(digest)
        with self.scratch() as scratch:
            with storing():
                await asyncio.to_thread(scratch.write_bytes, content)
            await self.install(digest, scratch)
        return True

    def delete_all_but(self, digests: set[str]) -> None:
        """Deletes every file but those of these digests, and those that are held."""
        kept = {*map(self.path, digests), *self._held}
        for path in {*self._folder.iterdir()} - kept:
            path.unlink(missing_ok=True)
