"""Remembers the files that builds have read or looked for, so that `run --watch` can watch them.

The record is global to the process. It only grows, since a build that fails reads only some of its
inputs.
"""

import glob
import itertools
import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

_MAX_FOLDERS = 4096  # that one pattern may expand to


class _Glob(NamedTuple):
    folder: Path
    pattern: str  # relative to `folder`


_noted: set[_Glob] = set()


def note(path: Path) -> None:
    """Records a file, which need not exist. For a symbolic link, records its target too."""
    for file in (path, Path(os.path.realpath(path))):
        note_all(file.parent, glob.escape(file.name))


def note_all(folder: Path, pattern: str) -> None:
    """Records every file that the glob matches from this folder, now or later."""
    _noted.add(_Glob(folder, pattern))


class Inputs:
    """A snapshot of the record, with the folder part of each glob expanded."""

    def __init__(self) -> None:
        self._patterns: dict[Path, list[str]] = {}  # for file names, by real folder
        for root, pattern in _noted:
            folder_pattern, _, name_pattern = pattern.rpartition("/")
            found = glob.iglob(f"./{folder_pattern}/", root_dir=root, recursive=True)  # noqa: PTH207
            # A folder that does not exist yet may be made later.
            folders = list(itertools.islice(found, _MAX_FOLDERS)) or [folder_pattern]
            for folder in folders:
                real_folder = Path(os.path.realpath(root / folder))
                self._patterns.setdefault(real_folder, []).append(name_pattern)

    def __contains__(self, path: Path) -> bool:
        patterns = self._patterns.get(path.parent, [])
        return any(fnmatchcase(path.name, pattern) for pattern in patterns)

    def folders(self) -> set[Path]:
        """The folders to watch. For one that does not exist, its nearest ancestor that does."""
        return {next(filter(os.path.isdir, [folder, *folder.parents])) for folder in self._patterns}
