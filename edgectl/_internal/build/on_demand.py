"""Turns a path that may be a bundle or a chain into a bundle, by building it if need be."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgectl._internal import inputs
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake

if TYPE_CHECKING:
    from edgectl._internal.build.chain import Chain


def is_bundle(path: Path) -> bool:
    """Whether a file is meant as a bundle, even a damaged one."""
    if path.suffix.lower() in (".yaml", ".yml") or not path.is_file():
        return path.suffix == ".bundle"
    with path.open("rb") as file:
        start = file.read(512)
    return path.suffix in (".bundle", ".tar") or b"\0\0\0\0" in start or not start


def not_a_bundle(path: Path) -> Path:
    if is_bundle(path):
        fix = "Give a chain.yaml here. A bundle is for `edgectl inspect` and `edgectl run`."
        raise Mistake("this is not a chain's file", where=str(path), fix=fix)
    return path


def files_of(loaded: "Chain") -> dict[str, Path]:
    named = (stage.embedded_files | stage.secret_files for stage in loaded.stages)
    return {name: file for files in named for name, file in files.items()}


def bundle_for(
    path: Path,
    targets: Collection[Target] = (),
    *,
    for_deploy: bool = False,
    sanitize: bool = False,
) -> tuple[Path, dict[str, Path]]:
    """The bundle itself; or else the one that the chain builds, with the files that it names.

    Those are by secret, and for the certificates in the bundle by setting.
    """
    inputs.note(path / "chain.yaml" if path.is_dir() else path)
    if is_bundle(path):
        if targets or sanitize:
            option = "--arch" if targets else "--sanitize"
            raise click.UsageError(f"A bundle is built already. Give {option} to `edgectl build`.")
        return path, {}
    from edgectl._internal.build import bundle, chain  # slow to import, and not needed for a bundle

    loaded = chain.load(path, for_deploy=for_deploy)
    return bundle.seal(loaded, targets, sanitize=sanitize).write(None), files_of(loaded)
