"""Makes the body of a deploy, without the blobs that the host has from earlier deploys."""

from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.build import oci
from edgectl._internal.client.api import BUNDLE_KIND, Api, Refused, Upload, deploy_form

_SMALL_BUNDLE = 1 << 20  # bytes; sending all of such a bundle is as quick as asking first


class Partial(NamedTuple):
    body: Upload
    sent: int  # bytes of the bundle


def whole(request: dict[str, Any], bundle: Path, digest: str) -> Upload:
    file = oci.Blob.in_file(digest, bundle, 0, bundle.stat().st_size)
    return deploy_form(request, Upload(file.size, file.chunks, BUNDLE_KIND))


def partial(
    api: Api, route: str, request: dict[str, Any], bundle: Path, digest: str
) -> Partial | None:
    """Asks the host what it has of a verified bundle. None if nothing can be left out."""
    if bundle.stat().st_size <= _SMALL_BUNDLE:
        return None
    try:
        on_host = set(api.get(f"{route}/blobs"))
    except Refused as refusal:
        if refusal.status == HTTPStatus.NOT_FOUND:  # from a host of release 0.1.0
            return None
        raise
    blobs = oci.stored(bundle)
    left_out = sorted(blobs.keys() & on_host - {digest})
    if not left_out or digest not in blobs:
        return None
    rest = {name: blob for name, blob in blobs.items() if name not in left_out}
    size = sum(map(len, oci.archive(digest, rest)))
    upload = Upload(size, lambda: oci.archive(digest, rest), BUNDLE_KIND)
    request = request | {"partial": {"digest": digest, "left_out": left_out}}
    return Partial(deploy_form(request, upload), size)
