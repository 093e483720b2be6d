"""Turns a path that may be a bundle or a chain into a bundle, by building it if need be."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgectl._internal import inputs
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake

if TYPE_CHECKING:
    from edgectl._internal.build.chain import Chain


_TAR_BLOCK = 512  # bytes


@dataclass(frozen=True)
class BundleFile:
    path: Path
    chain_files: dict[str, Path]  # as `files_of` has them; empty if the user gave a bundle


def is_bundle(path: Path) -> bool:
    """Whether a file is meant as a bundle, even a damaged or empty one."""
    if path.suffix.lower() in (".yaml", ".yml") or not path.is_file():
        return path.suffix == ".bundle"
    with path.open("rb") as file:
        start = file.read(_TAR_BLOCK)
    # A tar header is padded with zeros, which no text has.
    return path.suffix in (".bundle", ".tar") or b"\0\0\0\0" in start or not start


def not_a_bundle(path: Path) -> Path:
    """Returns `path`, or refuses a bundle where a command needs the chain's source."""
    if is_bundle(path):
        fix = "Give a chain.yaml here. A bundle is for `edgectl inspect` and `edgectl run`."
        raise Mistake("this is not a chain's file", where=str(path), fix=fix)
    return path


def files_of(loaded: "Chain") -> dict[str, Path]:
    """The files that a chain names: secrets by name, and embedded certificates by setting."""
    files: dict[str, Path] = {}
    for stage in loaded.stages:
        files |= stage.embedded_files | stage.secret_files
    return files


def bundle_for(
    path: Path,
    targets: Collection[Target] = (),
    *,
    for_deploy: bool = False,
    sanitize: bool = False,
    debug: bool = False,
    secret_files: Collection[Path] = (),
) -> BundleFile:
    """Returns `path` if that is a bundle. Otherwise builds its chain into the cache."""
    inputs.note(path / "chain.yaml" if path.is_dir() else path)
    if is_bundle(path):
        if targets or sanitize:
            option = "--arch" if targets else "--sanitize"
            raise click.UsageError(f"A bundle is built already. Give {option} to `edgectl build`.")
        if debug:
            raise click.UsageError("A bundle has no symbols. Give --debug the chain.yaml instead.")
        return BundleFile(path, {})
    from edgectl._internal.build import bundle, chain  # slow to import, and not needed for a bundle

    loaded = chain.load(path, for_deploy=for_deploy, secret_files=secret_files)
    cached = bundle.seal(loaded, targets, sanitize=sanitize, debug=debug).write(None)
    return BundleFile(cached, files_of(loaded))
