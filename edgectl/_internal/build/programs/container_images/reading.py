"""Finds the image that `image` names, and applies its layers to a root file system."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from edgectl._internal import inputs
from edgectl._internal.build.programs import root
from edgectl._internal.build.programs.container_images import (
    changesets,
    documents,
    layer_archives,
    local,
    references,
)
from edgectl._internal.build.programs.container_images.documents import Defaults
from edgectl._internal.build.programs.container_images.references import Reference
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.root import Layer, Root

_TRANSPORT = re.compile(r"(oci|oci-archive|docker-archive):(?=.)")  # as skopeo and podman write it
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst")


class LocalImage(NamedTuple):
    path: Path
    tag: str | None


def locate(typed: str, chain_folder: Path) -> LocalImage | Reference:
    """What exists on this machine wins over a name in a registry."""
    typed = typed.strip()
    if "://" in typed:
        return references.parse(typed)
    transport = _TRANSPORT.match(typed)
    text = typed[transport.end() :] if transport else typed
    without_tag, _, tag = text.partition(":")
    is_path = transport or without_tag.startswith((".", "/", "~"))
    is_path = is_path or without_tag.endswith(_ARCHIVE_SUFFIXES)
    for name, chosen in ((text, None), (without_tag, tag)):
        path = chain_folder / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
        inputs.note(path)
        indexes = (path / local.OCI_INDEX, path / local.DOCKER_INDEX)
        # A folder such as `redis` may hold the settings for the registry's image of that name.
        if any(map(os.path.isfile, (path, *indexes))) or (is_path and os.path.isdir(path)):  # noqa: PTH112
            return LocalImage(path, chosen)
    if is_path:
        raise ProgramError(f"no file or folder {quoted(text)}", "Paths are relative to chain.yaml.")
    return references.parse(typed)


def read(
    image: LocalImage | Reference, tree: Root, wanted: documents.Wanted = documents.LINUX
) -> Defaults:
    try:
        with ExitStack() as stack:
            if isinstance(image, LocalImage):
                config, sources = local.read(image.path, image.tag, stack, wanted)
            else:
                from edgectl._internal.build.programs.container_images import (  # slow to import
                    remote,
                )

                config, sources = remote.read(image, stack, wanted)
            if len(sources) > documents.MAX_LAYERS:
                raise ProgramError(f"the image has more than {documents.MAX_LAYERS} layers")
            budget = layer_archives.Budget()
            for number, source in enumerate(sources):
                changeset = layer_archives.read(source, budget)
                changesets.apply(tree, changeset, Layer(root.IMAGE, number))
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise ProgramError(f"cannot read or cache the image: {error.strerror}{place}") from None
    return config.defaults
