"""A host's bundles, each a file named by its digest."""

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


def needs_of(bundle: dict[str, Any]) -> Needs:
    """From `daemon.describe`."""
    instances = min(
        bundle["pool"]["warm"], 1 if bundle["instance"] == "shared" else bundle["max_clients"]
    )
    modes = ["sockets"] * bundle["fits_sockets"]
    modes += (
        ["middlebox"]
        if bundle["matches"]
        else ["endpoint", "middlebox"] * bool(bundle["addresses"])
    )
    return {
        "platforms": sorted(set.intersection(*({*group["images"]} for group in bundle["groups"]))),
        "isolation": bundle["isolation"],
        "memory": {name: size * instances for name, size in bundle["overheads"].items()},
        "modes": modes,
        "listen": bundle["listen"],
        "addresses": bundle["addresses"],
        "matches": [each["clients"] for each in bundle["matches"]],
        "backends": [f"{it['host']}:{it['port']}" for it in bundle["backends"].values()],
        "secrets": bundle["secrets"],
    }


@contextmanager
def storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"cannot store the bundle: {error.strerror}\nNothing was changed."
        ) from None


async def describe(path: Path) -> dict[str, Any]:
    try:
        return await asyncio.to_thread(daemon.describe, path)
    except Mistake as error:
        raise Problem(error.message.removeprefix("error: ").replace(f"{path}: ", "")) from None
    except OSError as error:
        raise Unavailable(f"cannot check the bundle: {error.strerror}") from None


class BundleFiles:
    def __init__(self, folder: Path, registry: Registry | None) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self.registry, self._held = folder, registry, Counter[Path]()

    def path(self, digest: str) -> Path:
        return self._folder / f"{digest.replace(':', '-')}.bundle"

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Keeps it from `sweep`."""
        self._held[path] += 1
        try:
            yield
        finally:
            self._held -= Counter([path])

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with self.holding(path := self._folder / f"{os.urandom(8).hex()}.part"):
            try:
                yield path
            finally:
                path.unlink(missing_ok=True)

    async def keep(self, digest: str, scratch: Path) -> None:
        """It replaces any that was there, which mends a damaged one."""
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

    async def mend(self, digest: str) -> bool:
        """Pulls it if it is missing or damaged. Returns whether it was."""
        if await self.is_intact(digest):
            return False
        if self.registry is None:
            problem = "is damaged" if self.path(digest).exists() else "is missing"
            raise Problem(f"this host's copy of bundle {digest} {problem}\nDeploy it again.")
        content = await self.registry.pull(digest)
        with self.scratch() as scratch:
            with storing():
                await asyncio.to_thread(scratch.write_bytes, content)
            await self.keep(digest, scratch)
        return True

    def sweep(self, wanted: set[str]) -> None:
        """Deletes all but these digests' files."""
        kept = {*map(self.path, wanted), *self._held}
        for path in {*self._folder.iterdir()} - kept:
            path.unlink(missing_ok=True)
