"""Lets a program be run from one of Python's virtual environments on this machine.

Python finds its packages by the `pyvenv.cfg` above its own folder. The environment's scripts name
that Python by its whole path on this machine, wherever `files` puts them.
"""

import posixpath
from pathlib import Path

from edgectl._internal.build.programs.entries import Entries
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.root import Link, Root

_LANDMARK = "pyvenv.cfg"


def link_or_refuse(path: str, tree: Root, entries: Entries) -> None:
    """If `path` is in a virtual environment here, makes it lead to that environment inside."""
    folder = posixpath.dirname(posixpath.normpath(path))
    environment = posixpath.dirname(folder)
    is_in_one = posixpath.basename(folder) == "bin" and Path(environment, _LANDMARK).is_file()
    if not is_in_one or tree.find(environment):
        return
    place = entries.place_of(Path(environment))
    if not place or not tree.file(f"{place}/{_LANDMARK}"):
        cause = f"the virtual environment {quoted(environment)} is not among the program's files"
        fix = f"Add it under `files`, as `{environment}: {environment}`."
        raise ProgramError(cause, (place and entries.advice_on_dot_name(place)) or fix)
    tree.put(environment, Link(place))
