"""Pushes and pulls bundles by digest, as the OCI distribution specification describes.

registry_client.py handles the HTTP beneath: logins, redirects and rate limits.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import aiohttp
from yarl import URL

from edgectl._internal.agent import http_client, settings
from edgectl._internal.agent.problems import Unavailable
from edgectl._internal.agent.rollout.registry_client import (
    RegistryClient,
    Request,
    Sessions,
    TransientError,
)
from edgectl._internal.build import oci

Result = TypeVar("Result")

_MAX_MANIFEST = 4 << 20
_ACCEPT = {"Accept": oci.MANIFEST}
_RETRY_PAUSES = (0.25, 1)  # seconds before each retry of a step
_RETRIABLE = (
    TransientError,
    aiohttp.ServerDisconnectedError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientOSError,
)


def tag_of(digest: str) -> str:
    """The tag that keeps a bundle from the registry's garbage collection.

    `sha256-HEX` would not do: that is the referrers tag, which other tools overwrite when they
    attach something to the bundle.
    """
    return f"bundle-{digest.partition(':')[2]}"


class Registry:
    """The repository that holds a host pool's bundles. Its methods raise Unavailable."""

    def __init__(self, registry: settings.Registry) -> None:
        url = URL(registry.url)
        self._settings = registry
        self._base = url.origin() / "v2" / url.path[1:]
        anonymous = http_client.session(registry.ca)
        # A session loads the system's certificates, which is slow, so make a second only if needed.
        if registry.cert:
            identified = http_client.session(registry.ca, registry.cert, registry.key)
        else:
            identified = anonymous
        self._sessions = Sessions(identified, anonymous)

    async def close(self) -> None:
        await self._sessions.identified.close()
        await self._sessions.anonymous.close()

    async def push(self, digest: str, bundle: Path) -> None:
        client = RegistryClient(self._settings, self._sessions)
        blobs = await self._with_retries(partial(asyncio.to_thread, oci.unpack, bundle))
        for name in oci.blob_sizes(blobs[digest]):
            await self._with_retries(partial(self._push_blob, client, name, blobs[name]))
        await self._with_retries(partial(self._push_manifest, client, digest, blobs[digest]))

    async def pull(self, digest: str) -> bytes:
        """Returns the content of the bundle's file.

        The manifest can be trusted: it has the digest of one that a host verified at its deploy.
        """
        client = RegistryClient(self._settings, self._sessions)
        manifest = await self._with_retries(
            partial(self._get, client, "manifests", digest, _MAX_MANIFEST)
        )
        blobs = {digest: manifest}
        for name, size in oci.blob_sizes(manifest).items():
            blobs[name] = await self._with_retries(partial(self._get, client, "blobs", name, size))
        return await asyncio.to_thread(oci.pack, digest, blobs)

    async def tag(self, digest: str) -> bool:
        """Tags a bundle that was pushed without its tag. False if the registry lacks the bundle."""
        client = RegistryClient(self._settings, self._sessions)

        async def status_of(reference: str) -> int:
            request = Request("HEAD", self._base / "manifests" / reference, _ACCEPT)
            return (await client.send(request)).response.status

        async def step() -> bool:
            if await status_of(tag_of(digest)) == 200:
                return True
            if await status_of(digest) == 404:
                return False
            manifest = await self._get(client, "manifests", digest, _MAX_MANIFEST)
            await self._push_manifest(client, digest, manifest)
            return True

        return await self._with_retries(step)

    async def _with_retries(self, step: Callable[[], Awaitable[Result]]) -> Result:
        """Runs a step, and retries all of it if it breaks off: an upload cannot be resumed."""
        try:
            for pause in _RETRY_PAUSES:
                with suppress(*_RETRIABLE):
                    return await step()
                await asyncio.sleep(pause)
            return await step()
        except http_client.FAILURES as error:
            raise Unavailable(
                f"the registry at {self._base.origin()}: {http_client.cause(error)}"
            ) from None

    async def _push_blob(self, client: RegistryClient, digest: str, content: bytes) -> None:
        # Any refusal of the HEAD counts as "absent". It has no body, so the POST's explains more.
        if (await client.send(Request("HEAD", self._base / "blobs" / digest, {}))).is_ok:
            return
        opened = await client.send(Request("POST", self._base / "blobs/uploads/", {}))
        location = opened.checked().location.with_fragment(None)
        separator = "&" if location.raw_query_string else "?"
        url = URL(f"{location}{separator}digest={digest}", encoded=True)
        headers = {"Content-Type": "application/octet-stream"}
        (await client.send(Request("PUT", url, headers, content))).checked()

    async def _push_manifest(self, client: RegistryClient, digest: str, content: bytes) -> None:
        url = self._base / "manifests" / tag_of(digest)
        (await client.send(Request("PUT", url, {"Content-Type": oci.MANIFEST}, content))).checked()

    async def _get(self, client: RegistryClient, kind: str, digest: str, max_size: int) -> bytes:
        """Fetches from "manifests" or "blobs", and checks the content against its digest."""
        request = Request("GET", self._base / kind / digest, _ACCEPT, max_size=max_size)
        content = (await client.send(request)).checked().body
        if await asyncio.to_thread(oci.digest_of, content) != digest:
            raise ValueError(f"its copy of {digest} is corrupt")
        return content
