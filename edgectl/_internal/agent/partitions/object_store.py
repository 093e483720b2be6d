"""Gives the daemon the host pool's object store, and refuses releases that could not use it."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import urlsplit

from edgectl._internal import daemon
from edgectl._internal.agent import settings
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.records import Member
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.daemon_protocol import ObjectStoreRequest
from edgectl._internal.errors import Mistake


def shared_url(chain: str, hosts: list[str], members: Mapping[str, Member]) -> str:
    """The object store of the hosts that are to serve a chain. Raises Problem unless all have one,
    and the same.
    """
    by_url = defaultdict(list)
    for host in hosts:
        by_url[members[host].get("object_store", "")].append(host)
    if lacking := by_url.get(""):
        cause = f"{chain} has `storage`, but `pool.storage` is not set on {', '.join(lacking[:10])}"
        fix = "In a host pool, keys' data is in an S3-compatible store. Set it, and reload."
        raise Problem(f"{cause}\n{fix}")
    if len(by_url) > 1:
        stores = "; ".join(f"{names[0]} has {url}" for url, names in by_url.items())
        cause = f"{chain} has `storage`, but its hosts name different stores: {stores}"
        raise Problem(f"{cause}\nGive them the same `pool.storage.url`.")
    return next(iter(by_url))


def _request(storage: settings.Storage, vault: Vault) -> ObjectStoreRequest:
    url = urlsplit(storage.url)
    bucket, _, prefix = url.path.removeprefix("/").partition("/")
    return ObjectStoreRequest(
        endpoint=f"{url.scheme}://{url.netloc}",
        region=storage.region,
        bucket=bucket,
        prefix=prefix,
        path_style=storage.path_style,
        access_key=storage.access_key,
        secret_key=storage.read_secret_key(),
        ca=storage.read_ca(),
        sealing_key=vault.derive("the object store"),
    )


def try_if_changed(storage: settings.Storage, vault: Vault, old_fingerprint: str | None) -> None:
    """Raises Problem if these are other settings than a running host has, and they do not work."""
    request = _request(storage, vault)
    if vault.fingerprint(request) != old_fingerprint:
        with os.fdopen(daemon.descriptor(request)) as file:
            try:
                daemon.output("try-object-store", f"/proc/self/fd/{file.fileno()}")
            except Mistake as mistake:
                cause = mistake.message.removeprefix("error: ")
                raise Problem(f"the new `pool.storage` does not work: {cause}") from None


class ObjectStore:
    def __init__(self, storage: settings.Storage, daemon: DaemonClient, vault: Vault) -> None:
        self.url = storage.url
        self._storage = storage
        self._daemon = daemon
        self._vault = vault
        self._has_passed = False
        self.fingerprint: str | None = None  # of the settings that the daemon has
        self._lock = asyncio.Lock()

    async def configure(self) -> None:
        """Sends the settings. The daemon makes no request yet, so the store may be unreachable."""
        request = _request(self._storage, self._vault)
        await self._daemon.call("/object-store", request)
        self.fingerprint = self._vault.fingerprint(request)

    async def check(self) -> None:
        """Raises Problem if the store is unreachable, denies access or ignores conditions."""
        await self._daemon.call("/object-store/check", {})
        self._has_passed = True

    async def check_once(self) -> None:
        """Like `check`, unless the store has passed since this agent started."""
        async with self._lock:
            if not self._has_passed:
                await self.check()
