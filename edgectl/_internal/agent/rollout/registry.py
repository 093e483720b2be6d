"""Pushes and pulls bundles by digest, as the OCI distribution specification describes."""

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
_PAUSES = (0.25, 1)  # seconds before each new try of a step that broke off
_BROKEN_OFF = (
    TransientError,
    aiohttp.ServerDisconnectedError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientOSError,
)


def tag_of(digest: str) -> str:
    """A registry's clean-up may drop what has no tag. `sha256-HEX` would not do: that is the
    referrers tag, which other tools overwrite when they attach something to the bundle.
    """
    return f"bundle-{digest.partition(':')[2]}"


class Registry:
    def __init__(self, registry: settings.Registry) -> None:
        url = URL(registry.url)
        self._settings, self._base = registry, url.origin() / "v2" / url.path[1:]
        anonymous = http_client.session(registry.ca)
        # A session is slow to make, since it loads the system's certificates.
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
        blobs = await self._step(partial(asyncio.to_thread, oci.unpack, bundle))
        for name in oci.blob_sizes(blobs[digest]):
            await self._step(partial(self._push_blob, client, name, blobs[name]))
        await self._step(partial(self._push_manifest, client, digest, blobs[digest]))

    async def pull(self, digest: str) -> bytes:
        """The manifest is one that a host has verified, since it has the same digest."""
        client = RegistryClient(self._settings, self._sessions)
        manifest = await self._step(partial(self._get, client, "manifests", digest, _MAX_MANIFEST))
        blobs = {digest: manifest}
        for name, size in oci.blob_sizes(manifest).items():
            blobs[name] = await self._step(partial(self._get, client, "blobs", name, size))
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

        return await self._step(step)

    async def _step(self, step: Callable[[], Awaitable[Result]]) -> Result:
        """A step that breaks off starts over, since a half-made upload cannot be sent again."""
        try:
            for pause in _PAUSES:
                with suppress(*_BROKEN_OFF):
                    return await step()
                await asyncio.sleep(pause)
            return await step()
        except http_client.FAILURES as error:
            raise Unavailable(
                f"the registry at {self._base.origin()}: {http_client.cause(error)}"
            ) from None

    async def _push_blob(self, client: RegistryClient, digest: str, content: bytes) -> None:
        # A refused HEAD has no body, so the POST is left to say what is wrong.
        if (await client.send(Request("HEAD", self._base / "blobs" / digest, {}))).is_ok:
            return
        opened = await client.send(Request("POST", self._base / "blobs/uploads/", {}))
        place = opened.checked().location.with_fragment(None)
        url = URL(f"{place}{'&' if place.raw_query_string else '?'}digest={digest}", encoded=True)
        kind = {"Content-Type": "application/octet-stream"}
        (await client.send(Request("PUT", url, kind, content))).checked()

    async def _push_manifest(self, client: RegistryClient, digest: str, content: bytes) -> None:
        url = self._base / "manifests" / tag_of(digest)
        (await client.send(Request("PUT", url, {"Content-Type": oci.MANIFEST}, content))).checked()

    async def _get(self, client: RegistryClient, kind: str, digest: str, most: int) -> bytes:
        request = Request("GET", self._base / kind / digest, _ACCEPT, most=most)
        content = (await client.send(request)).checked().body
        if await asyncio.to_thread(oci.digest_of, content) != digest:
            raise ValueError(f"its copy of {digest} is corrupt")
        return content
