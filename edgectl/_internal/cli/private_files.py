"""Writes and reads the files that hold users' data: exports and backups."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from edgectl._internal import places
from edgectl._internal.errors import Mistake

STANDARD = Path("-")  # standard input or output


@contextmanager
def creating(path: Path, *, force: bool) -> Iterator[IO[bytes]]:
    """A file for its owner alone. It gets its name once the block has succeeded."""
    if path == STANDARD:
        if sys.stdout.isatty():
            raise click.UsageError("The output is not text. Give -o a file, or pipe it.")
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise Mistake("it is not a plain file", where=str(path), fix="Give `-o -` for a pipe.")

    def refuse_to_overwrite() -> None:
        if path.exists() and not force:
            raise Mistake("it exists already", where=str(path), fix="Add --force to replace it.")

    refuse_to_overwrite()
    with places.writing(path, durably=True) as temporary:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            yield file
        refuse_to_overwrite()


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """As `creating`, for a folder. It never replaces one that has files."""
    if path == STANDARD:
        raise click.UsageError("Give -o a folder.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Mistake("it exists already", where=str(path), fix="Name a new folder.")
    if not path.parent.is_dir():
        raise Mistake("its folder does not exist", where=str(path))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary:
        folder = Path(temporary, "new")
        folder.mkdir(0o700)
        yield folder
        places.sync(folder)
        folder.rename(path)
        places.sync(path.parent)


@contextmanager
def seekable(path: Path) -> Iterator[Path]:
    """The path itself if it is a plain file, or else a private copy of what the pipe gives."""
    if path != STANDARD and path.is_file():
        yield path
        return
    with click.open_file(str(path), "rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)
