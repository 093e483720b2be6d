"""Checks a stage's `files`, `exclude` and `allow_private_keys`, and packs each entry."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from edgectl._internal import inputs, places
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.programs import files
from edgectl._internal.build.programs.errors import MAX_NAMED, ProgramError, blaming, quoted
from edgectl._internal.build.programs.mirroring import Mirror

_SUPPLIED_FOLDERS = ("/dev", "/proc", "/sys")  # by the Linux layer


class Entries:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._stage = chain.stages[-1]
        self._keys = chain.file.stages[-1]
        self._folder = chain.folder.resolve()
        named_by_stages = [path for stage in chain.stages for path in stage.secret_files.values()]
        self._secrets = files.identities([*named_by_stages, *chain.secret_files])

    def place_of_chain_folder(self) -> str | None:
        """The path inside at which an entry puts the chain's own folder."""
        for inside, typed in sorted(self._keys.files.items()):
            if os.path.realpath(self._path_here(typed)) == str(self._folder):
                return inside
        return None

    def place_of(self, source: Path) -> str | None:
        """The path inside of a file or folder here, if an entry names it or a folder around it."""
        source = source.resolve()
        # In reverse, since an entry with a longer path goes on top.
        for inside, typed in sorted(self._keys.files.items(), reverse=True):
            if source.is_relative_to(folder := self._path_here(typed).resolve()):
                return str(PurePosixPath(inside, source.relative_to(folder)))
        return None

    def advice_on_dot_name(self, path: str) -> str | None:
        """How to pack a path inside, if an entry has it here under a name with a leading dot."""
        for inside, typed in sorted(self._keys.files.items(), reverse=True):
            if not PurePosixPath(path).is_relative_to(inside):
                continue
            rest = PurePosixPath(path).relative_to(inside)
            starts = [*reversed(rest.parents), rest]
            hidden = next((start for start in starts if start.name.startswith(".")), None)
            if not hidden or not os.path.lexists(self._path_here(typed) / rest):
                return None
            entry = f"{inside / hidden}: {typed / hidden}"
            return f"Names that start with a dot are left out. Add `{entry}` under `files`."
        return None

    def add(self, mirror: Mirror, left_out: Iterable[Path]) -> list[str]:
        """Adds every entry to the mirror's root file system, and returns warnings."""
        unwanted = self._secrets | files.identities([*places.all_of_user(), *left_out])
        packer = files.Packer(mirror.root, self._folder, unwanted, self._keys.exclude)
        # Sorted, so that an entry within another's folder goes on top of it.
        for number, (inside, typed) in enumerate(sorted(self._keys.files.items())):
            with blaming(self._stage, "files", inside):
                source = self._checked_source(inside, typed)
                if posixpath.normpath(typed) == inside and mirror.uses_this_machine:
                    inside = _keep_links_to(inside, mirror)
                packer.add(inside, source, number)
        self._refuse_private_keys(packer.private_keys)
        return list(self._warnings(packer))

    def _path_here(self, typed: str) -> Path:
        return self._folder / os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111

    def _existing(self, typed: str) -> Path:
        """The real path of what the user typed."""
        inputs.note(path := self._path_here(typed))
        if not os.path.exists(path):  # noqa: PTH110
            fix = f"Paths on this machine are relative to {self._stage.document.path}."
            raise ProgramError(f"no file or folder {quoted(typed)}", fix)
        return path.resolve()

    def _checked_source(self, inside: str, typed: str) -> Path:
        source = self._existing(typed)
        if files.identities([source]) & self._secrets:
            fix = "Anyone with the bundle could read it. Use `env: {NAME: {secret: SECRET}}`."
            raise ProgramError(f"{quoted(typed)} is one of the chain's secret files", fix)
        if any(f"{inside}/".startswith(f"{folder}/") for folder in _SUPPLIED_FOLDERS):
            cause = f"{quoted(inside)} is in a folder that edgectl supplies"
            raise ProgramError(cause, "Choose a path outside /dev, /proc and /sys.")
        return source

    def _refuse_private_keys(self, found: list[Path]) -> None:
        for index, typed in enumerate(self._keys.allow_private_keys):
            with blaming(self._stage, "allow_private_keys", index):
                allowed = self._existing(typed)
            found = [path for path in found if not path.is_relative_to(allowed)]
        if not found:
            return
        names = [os.path.relpath(path, self._folder) for path in found]
        cause = f"{quoted(names[0])} holds a private key, which would go into the bundle"
        if len(names) > 1:
            cause += f" (one of {len(names)} such files)"
        fix = (
            "Move it out of the folder. If every instance and whoever has the bundle may read it, "
            f"add `allow_private_keys: [{', '.join(names[:MAX_NAMED])}]`."
        )
        with blaming(self._stage, "files"):
            raise ProgramError(cause, fix)

    def _warnings(self, packer: files.Packer) -> Iterator[str]:
        for path in self._chain.secret_files:
            if files.identities([path]) & packer.skipped:
                yield (
                    f"warning: {quoted(path)} is left out, but a build without this --secret would "
                    "pack it. Move it out of the folder, or start its name with a dot."
                )
        for inside in packer.environment_files[:MAX_NAMED]:
            if not packer.root.find(inside) and (advice := self.advice_on_dot_name(inside)):
                yield (
                    f"warning: the program will not find {quoted(inside)}. {advice} If it needs "
                    "none of that file, list it in `exclude`."
                )
        dangling = (path for path in packer.links_to_dot_files if not packer.root.find(path))
        if link := next(dangling, None):
            yield (
                f"warning: the link {quoted(link)} leads to a dot-file, and those are left out. "
                "To pack one, such as pnpm's `node_modules/.pnpm`, give it an entry in `files`."
            )


def _keep_links_to(path: str, mirror: Mirror) -> str:
    """Adds this machine's links on the way to a path. Returns where its file or folder must go."""
    mirror.add_folders_and_links(path)
    is_dangling_link = mirror.root.find(path, follow=False) and not mirror.root.find(path)
    return os.path.realpath(path) if is_dangling_link and Path(path).is_file() else path
