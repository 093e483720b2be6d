"""Gives the daemon the host pool's object store, and refuses releases that could not use it."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import urlsplit

from edgectl._internal.agent import settings
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.records import Member
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.daemon_protocol import ObjectStoreRequest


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


class ObjectStore:
    def __init__(self, storage: settings.Storage, daemon: DaemonClient, vault: Vault) -> None:
        self.url = storage.url
        self._storage = storage
        self._daemon = daemon
        self._vault = vault
        self._has_passed = False
        # Of the settings that the daemon has; None if they are in doubt. A reload compares it.
        self.fingerprint: str | None = None
        self._lock = asyncio.Lock()

    async def configure(self) -> None:
        """Sends the settings. The daemon makes no request yet, so the store may be unreachable."""
        storage = self._storage
        url = urlsplit(storage.url)
        bucket, _, prefix = url.path.removeprefix("/").partition("/")
        request = ObjectStoreRequest(
            endpoint=f"{url.scheme}://{url.netloc}",
            region=storage.region,
            bucket=bucket,
            prefix=prefix,
            path_style=storage.path_style,
            access_key=storage.access_key,
            secret_key=storage.read_secret_key(),
            ca=storage.read_ca(),
            sealing_key=self._vault.derive("the object store"),
        )
        await self._daemon.call("/object-store", request)
        self.fingerprint = self._vault.fingerprint(request)

    async def check(self) -> None:
        """Raises Problem if the store is unreachable, denies access or ignores conditions."""
        await self._daemon.call("/object-store/check", {})
        self._has_passed = True

    async def check_if_changed(self, old_fingerprint: str | None) -> None:
        """Like `check`, unless the previous agent had the same settings and did not doubt them."""
        if self.fingerprint and self.fingerprint != old_fingerprint:
            try:
                await self.check()
            except Problem:
                self.fingerprint = None
                raise

    async def check_once(self) -> None:
        """Like `check`, unless the store has passed since this agent started."""
        async with self._lock:
            if not self._has_passed:
                await self.check()
