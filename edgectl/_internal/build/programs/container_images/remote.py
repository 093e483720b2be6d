"""Fetches an image from a registry. Whatever has a digest is fetched once, and then cached."""

import asyncio
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import aiohttp
import click
from yarl import URL

from edgectl._internal import http_failures, places, registry_client
from edgectl._internal.build import oci
from edgectl._internal.build.programs import root
from edgectl._internal.build.programs.container_images import documents, layer_archives, logins
from edgectl._internal.build.programs.container_images.documents import Config, Descriptor
from edgectl._internal.build.programs.container_images.layer_archives import Source
from edgectl._internal.build.programs.container_images.references import Reference
from edgectl._internal.build.programs.errors import ProgramError
from edgectl._internal.config import units
from edgectl._internal.errors import printable
from edgectl._internal.registry_client import Answer, RegistryClient, Request, Sessions

_MANIFEST_TYPES = (
    oci.MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_MANIFEST_TYPES), "Accept-Encoding": "identity"}
_DOCKER_CERTIFICATES = Path("/etc/docker/certs.d")

# The digest that each tag had when this process first asked, so that `run --watch` asks only once.
_resolved: dict[Reference, str] = {}


def read(
    reference: Reference, stack: ExitStack, wanted: documents.Wanted
) -> tuple[Config, list[Source]]:
    """The layers can be read until `stack` closes."""
    repository = _Repository(reference, stack)
    if reference.is_pinned:
        digest = reference.version
    elif not (digest := _resolved.get(reference, "")):
        digest = _resolved[reference] = repository.resolve_tag()
    manifest_with = partial(repository.document, "manifests")
    descriptor, layers = documents.choose(manifest_with(digest), manifest_with, wanted)
    config = documents.parse_config(repository.document("blobs", descriptor.digest), wanted)
    if sum(layer.size for layer in layers) > root.MAX_BYTES:
        raise root.too_many_bytes()
    return config, [Source(it.digest, False, partial(repository.layer, it)) for it in layers]


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _warn(text: str) -> None:
    _say(f"warning: the registry says: {text}")


def _cached_document(digest: str) -> Path:
    return layer_archives.cache_folder() / digest.replace(":", "-")


def _store(data: bytes) -> None:
    with places.writing(_cached_document(oci.digest_of(data)), durably=True) as temporary:
        temporary.write_bytes(data)


class _Repository:
    def __init__(self, reference: Reference, stack: ExitStack) -> None:
        self._reference = reference
        self._name = f"{reference.host}/{reference.repository}"
        self._stack = stack
        self._runner = stack.enter_context(asyncio.Runner())
        self._connection: tuple[RegistryClient, URL] | None = None  # made at the first request

    def resolve_tag(self) -> str:
        data = self._get("manifests", self._reference.version, documents.MAX_SIZE).body
        documents.parse(documents.Manifest, "manifest", data)
        digest = oci.digest_of(data)
        if not _cached_document(digest).exists():
            _say(f"{self._name}:{self._reference.version} is {digest}")
            _store(data)
        return digest

    def document(self, kind: str, digest: str) -> bytes:
        """Fetches from "manifests" or "blobs"."""
        if (path := _cached_document(digest)).exists():
            return path.read_bytes()
        data = documents.verified(digest, self._get(kind, digest, documents.MAX_SIZE).body)
        if len(data) <= documents.MAX_SIZE:
            _store(data)
        return data

    @contextmanager
    def layer(self, descriptor: Descriptor) -> Iterator[IO[bytes]]:
        """Gives a file with no name, which the caller verifies."""
        _say(f"fetching layer {descriptor.digest[:19]} ({units.show_size(descriptor.size)})")
        with tempfile.TemporaryFile(dir=layer_archives.cache_folder()) as file:
            self._get("blobs", descriptor.digest, descriptor.size, to=file)
            file.seek(0)
            yield file

    def _get(self, kind: str, name: str, max_size: int, to: IO[bytes] | None = None) -> Answer:
        async def step() -> Answer:
            client, origin = self._connection = self._connection or await self._connect()
            url = origin / "v2" / self._reference.repository / kind / name
            request = Request("GET", url, _ACCEPT, max_size=max_size)
            if to:
                to.seek(0)
                to.truncate()
                request = replace(request, sink=to.write)
            return await client.send(request)

        try:
            answer = self._runner.run(registry_client.with_retries(step))
        except http_failures.FAILURES as error:
            fix = "Check the name and the network. An image from `docker save` needs no registry."
            raise ProgramError(
                f"cannot fetch {self._name}: {http_failures.cause(error)}", fix
            ) from None
        if answer.is_ok:
            return answer
        fix = "Check the image's name and tag."
        if answer.response.status in (401, 403):
            fix += f" For a private image, run `docker login {self._reference.host}`."
        raise ProgramError(f"cannot fetch {self._name}: {answer}", fix)

    async def _connect(self) -> tuple[RegistryClient, URL]:
        host = self._reference.host
        context = ssl.create_default_context()
        for authority in sorted((_DOCKER_CERTIFICATES / host).glob("*.crt")):
            context.load_verify_locations(authority)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=context),
            timeout=aiohttp.ClientTimeout(total=600, connect=15, sock_read=30),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._stack.callback(lambda: self._runner.run(session.close()))

        scheme, *fallbacks = self._reference.schemes
        if fallbacks and not await _speaks_tls(session, URL(f"{scheme}://{host}/v2/")):
            scheme = fallbacks[0]
        origin = URL(f"{scheme}://{host}")
        sessions = Sessions(session, session, uses_proxy=not fallbacks)
        return RegistryClient(origin, sessions, partial(logins.find, host), _warn), origin


async def _speaks_tls(session: aiohttp.ClientSession, url: URL) -> bool:
    """Asks a registry on this machine. A certificate that is not trusted raises."""
    try:
        async with session.head(url, allow_redirects=False):
            return True
    except aiohttp.ClientConnectorCertificateError:
        raise
    except aiohttp.ClientConnectionError:
        return False
