"""Pushes and pulls bundles by digest, as the OCI distribution specification describes.

registry_client.py handles the HTTP beneath: logins, redirects and rate limits.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from yarl import URL

from edgectl._internal import http_failures, registry_client
from edgectl._internal.agent import http_client, settings
from edgectl._internal.agent.logs import log_sparingly
from edgectl._internal.agent.problems import Problem, Unavailable, storing
from edgectl._internal.build import oci
from edgectl._internal.registry_client import Content, Login, RegistryClient, Request, Sessions

Result = TypeVar("Result")

_MAX_MANIFEST = 4 << 20
_ACCEPT = {"Accept": oci.MANIFEST}


def tag_of(digest: str) -> str:
    """The tag that keeps a bundle from the registry's garbage collection.

    `sha256-HEX` would not do: that is the referrers tag, which other tools overwrite when they
    attach something to the bundle.
    """
    return f"bundle-{digest.partition(':')[2]}"


def _parts(digest: str, bundle: Path) -> tuple[bytes, list[oci.Blob]]:
    """A verified bundle's OCI manifest, and the blobs that it names."""
    blobs = oci.stored(bundle)
    if digest in blobs and blobs[digest].size <= _MAX_MANIFEST and blobs[digest].is_intact():
        manifest = blobs[digest].read()
        if blobs.keys() >= (names := oci.blob_sizes(manifest)).keys():
            return manifest, [blobs[name] for name in names]
    raise Problem("the bundle's tar file has unusual headers\nMake it again with `edgectl build`.")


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

    def _client(self) -> RegistryClient:
        def login() -> Login | None:
            user = self._settings.user
            return Login(user, http_client.password(self._settings)) if user else None

        def warn(warning: str) -> None:
            log_sparingly("warning", "the registry warns", warning=warning)

        return RegistryClient(URL(self._settings.url), self._sessions, login, warn)

    async def push(self, digest: str, bundle: Path) -> None:
        """Sends those of a verified bundle's blobs that the registry lacks."""
        client = self._client()
        manifest, blobs = await self._with_retries(
            partial(asyncio.to_thread, _parts, digest, bundle)
        )
        for blob in blobs:
            await self._with_retries(partial(self._push_blob, client, blob))
        await self._with_retries(partial(self._push_manifest, client, digest, manifest))

    async def pull_manifest(self, digest: str) -> bytes:
        """The manifest can be trusted: a host verified one with its digest, at the deploy."""
        return await self._with_retries(partial(self._get_manifest, self._client(), digest))

    async def pull_blobs(self, sizes: Mapping[str, int], to: Path) -> dict[str, oci.Blob]:
        """Writes the blobs with these digests and sizes to one file, and returns them."""
        client = self._client()
        blobs = {}
        start = 0
        with storing(), to.open("wb") as file:
            for digest, size in sizes.items():
                await self._with_retries(partial(self._get_blob, client, digest, size, file, start))
                blobs[digest] = oci.Blob.in_file(digest, to, start, size)
                start += size
        return blobs

    async def tag(self, digest: str) -> bool:
        """Tags a bundle that was pushed without its tag. False if the registry lacks the bundle."""
        client = self._client()

        async def status_of(reference: str) -> int:
            request = Request("HEAD", self._base / "manifests" / reference, _ACCEPT)
            return (await client.send(request)).response.status

        async def step() -> bool:
            if await status_of(tag_of(digest)) == 200:
                return True
            if await status_of(digest) == 404:
                return False
            manifest = await self._get_manifest(client, digest)
            await self._push_manifest(client, digest, manifest)
            return True

        return await self._with_retries(step)

    async def _with_retries(self, step: Callable[[], Awaitable[Result]]) -> Result:
        try:
            return await registry_client.with_retries(step)
        except http_failures.FAILURES as error:
            raise Unavailable(
                f"the registry at {self._base.origin()}: {http_failures.cause(error)}"
            ) from None

    async def _push_blob(self, client: RegistryClient, blob: oci.Blob) -> None:
        digest = blob.digest
        # Any refusal of the HEAD counts as "absent". It has no body, so the POST's explains more.
        if (await client.send(Request("HEAD", self._base / "blobs" / digest, {}))).is_ok:
            return
        opened = await client.send(Request("POST", self._base / "blobs/uploads/", {}))
        location = opened.checked().location.with_fragment(None)
        separator = "&" if location.raw_query_string else "?"
        url = URL(f"{location}{separator}digest={digest}", encoded=True)
        headers = {"Content-Type": "application/octet-stream"}
        (await client.send(Request("PUT", url, headers, Content(blob.size, blob.chunks)))).checked()

    async def _push_manifest(self, client: RegistryClient, digest: str, content: bytes) -> None:
        url = self._base / "manifests" / tag_of(digest)
        body = Content(len(content), lambda: [content])
        (await client.send(Request("PUT", url, {"Content-Type": oci.MANIFEST}, body))).checked()

    async def _get_manifest(self, client: RegistryClient, digest: str) -> bytes:
        url = self._base / "manifests" / digest
        answer = await client.send(Request("GET", url, _ACCEPT, max_size=_MAX_MANIFEST))
        if oci.digest_of(answer.checked().body) != digest:
            raise ValueError(f"its copy of {digest} is corrupt")
        return answer.body

    async def _get_blob(
        self, client: RegistryClient, digest: str, size: int, file: BinaryIO, start: int
    ) -> None:
        """Writes a blob at `start` in the file."""
        hashed = hashlib.sha256()

        def keep(chunk: bytes) -> None:
            hashed.update(chunk)
            with storing():
                file.write(chunk)

        file.seek(start)
        url = self._base / "blobs" / digest
        (await client.send(Request("GET", url, _ACCEPT, max_size=size, sink=keep))).checked()
        if f"sha256:{hashed.hexdigest()}" != digest:
            raise ValueError(f"its copy of {digest} is corrupt")
