"""Checks a program's files against /data, which the Linux layer fills from the key's store."""

import posixpath

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.programs.errors import ProgramError, blaming, quoted
from edgectl._internal.build.programs.root import Folder, Root

DATA = "/data"
_STARTS_EMPTY = f"with `storage`, {DATA} is each key's own, and starts empty"
_NOTHING_LASTS = (
    "note: the chain has no `storage`, so all that the program writes is lost with its instance. "
    f"For a {DATA} that lasts, add a line such as `storage: 16MiB`."
)


def _real_path(root: Root, path: str) -> str:
    """A path without the links that lead to its folders, as far as those exist."""
    if found := root.find(path):
        return found.path
    folder, name = posixpath.split(posixpath.normpath(path))
    return posixpath.join(_real_path(root, folder) or "/", name) if name else ""


def check(chain: Chain, root: Root, cwd: str) -> list[str]:
    """Raises Mistake if chain.yaml needs what /data would hide. Returns warnings."""
    if chain.file.storage is None:
        # `unikraft` cannot have `storage`.
        return [_NOTHING_LASTS] if chain.file.instance == "per-key" and not chain.is_booted else []
    stage, entry = chain.stages[-1], chain.file.stages[-1]
    for inside in entry.files:
        if f"{inside}/".startswith(f"{DATA}/"):
            fix = "Put it elsewhere. The program can copy it there when it finds that missing."
            with blaming(stage, "files", inside):
                raise ProgramError(f"{quoted(inside)} would be hidden: {_STARTS_EMPTY}", fix)
    if _real_path(root, cwd).startswith(f"{DATA}/"):
        with blaming(stage, "workdir"):
            cause = f"the program cannot start in {quoted(cwd)}: {_STARTS_EMPTY}"
            raise ProgramError(cause, f"Set `workdir` to {DATA} itself, or to a folder outside it.")
    hidden = root.top.children.get(DATA[1:])
    if hidden is None or (isinstance(hidden, Folder) and not hidden.children):
        return []
    return [f"warning: the program will not see the {DATA} of its own files: {_STARTS_EMPTY}"]
