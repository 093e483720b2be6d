"""Keeps a copy of the `fwp` crate in a user's project, so that Cargo finds it by a relative path.

Plain `cargo` and rust-analyzer then work there too. The copy is ignored by git, and each build
makes it match the installed edgectl.
"""

from pathlib import Path

from edgectl._internal import places
from edgectl._internal.build.rust.manifest_file import lookup, workspace
from edgectl._internal.errors import Mistake

PATH = ".edgectl/fwp"  # of the copy, from the folder of a package or of its workspace
DEPENDENCY = f'fwp = {{ path = "{PATH}" }}'
GITIGNORE = b"# edgectl writes this folder.\n*\n"
_ORIGINAL = places.LIBS / "fwp"


def write(folder: Path) -> None:
    """Makes the copy in a project's folder. Unchanged files keep their times, as Cargo needs."""
    originals = [_ORIGINAL / "Cargo.toml", *_ORIGINAL.glob("src/*.rs")]
    files = {folder / PATH / path.relative_to(_ORIGINAL): path.read_bytes() for path in originals}
    files[(folder / PATH).with_name(".gitignore")] = GITIGNORE
    write_changed(files)


def write_changed(files: dict[Path, bytes]) -> None:
    """Writes those of the files whose content differs."""
    for path, content in files.items():
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with places.writing(path) as temporary:
                temporary.write_bytes(content)


def provide(manifest: Path) -> None:
    """Writes the copy that a package depends on, directly or through its workspace."""
    if lookup(manifest, "dependencies", "fwp", "workspace"):
        keys = ["workspace", "dependencies", "fwp"]
        manifest = workspace(manifest)
    else:
        keys = ["dependencies", "fwp"]

    if lookup(manifest) is None:  # Cargo reads a later version of TOML than Python does
        write(manifest.parent)
    elif typed := lookup(manifest, *keys, "path"):
        path = Path(str(typed))
        if path.parts[-2:] == Path(PATH).parts:  # any other path is to the user's own copy
            write(manifest.parent / path.parent.parent)
    elif lookup(manifest, *keys) and not lookup(manifest, *keys, "git"):
        raise Mistake(
            "`fwp` comes with edgectl, and not from a registry",
            where=str(manifest),
            fix=f"Write `{DEPENDENCY}`. The build puts the crate there.",
        )
