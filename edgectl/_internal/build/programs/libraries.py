"""Finds the loader and the shared libraries that ELF files need, as glibc's and musl's loaders do.

`ldd` would run the loader that a file names, which is the tenant's code, so this reads the files.
A library that only this machine has is added to the root file system.
"""

import os
import posixpath
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from edgectl._internal.build.programs import elf_files, loader_cache, root, search_paths
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.elf_files import Elf
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.executables import Executable
from edgectl._internal.build.programs.mirroring import Mirror
from edgectl._internal.build.programs.root import File, Layer

# glibc opens these by itself: the first to end or cancel a thread, and the second, before version
# 2.34, to read /etc/hosts and /etc/passwd.
_OPENED_BY_GLIBC = ("libgcc_s.so.1", "libnss_files.so.2")
# musl's loader is also its C library, under all of these names.
_PART_OF_MUSL = re.compile(r"lib(c|pthread|rt|m|dl|util|xnet)\.")
_MUSL_NAMES = ("libc.so", "libc.musl-x86_64.so.1")
_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")
_MAX_LOOKUPS = 500_000


class Missing(NamedTuple):
    name: str  # of a library or a loader
    needed_by: str


class _SearchFolder(NamedTuple):
    inside: str
    # For a folder with $ORIGIN: where that is on this machine, from the file's own place here.
    here: str | None = None


@dataclass
class _Process:
    """What a loader knows while it loads one program."""

    is_musl: bool
    system_folders: list[str]
    rpath: list[_SearchFolder]  # the program's, which applies to its plug-ins too
    loaded: set[str] = field(default_factory=set)  # the names of its libraries

    def has(self, name: str) -> bool:
        return name in self.loaded or (self.is_musl and bool(_PART_OF_MUSL.match(name)))


class Resolver:
    def __init__(self, mirror: Mirror, environment: Mapping[str, str], cwd: str) -> None:
        self._mirror = mirror
        self._cwd = cwd
        folders = re.findall("[^:;]+", environment.get("LD_LIBRARY_PATH", ""))
        self._library_path = [_SearchFolder(folder) for folder in folders]
        self._preloaded = re.findall("[^: ]+", environment.get("LD_PRELOAD", ""))
        self._main: _Process | None = None  # of the last program that the command runs
        self._in_system_folders: dict[str, str] = {}  # glibc's libraries' paths, by name
        self._lookups = 0
        self.visited: set[str] = set()  # the real paths of the files whose needs were looked for

    def add_for_command(self, program: Executable) -> None:
        """Adds what a program of the command needs. Raises ProgramError if any is missing."""
        self._main, missing = self._load_program(program)
        if not missing:
            return
        name, needed_by = missing[0]
        kind = "loader" if name == program.elf.interpreter else "library"
        if self._mirror.uses_this_machine:
            cause = f"{quoted(needed_by)} needs the {kind} {quoted(name)}, which this machine lacks"
            fix = "Install it, or add it under `files`."
        else:
            cause = f"{quoted(needed_by)} needs the {kind} {quoted(name)}, which the image lacks"
            fix = "Use an image that has it, or add it under `files`."
        if kind == "library":
            fix += " If it is in an unusual folder, name that in `env: {LD_LIBRARY_PATH: FOLDER}`."
        raise ProgramError(cause, fix)

    def add_for_other(self, other: Executable) -> list[Missing]:
        """Adds what a plug-in or another program needs, and returns what is missing."""
        if other.elf.interpreter:
            return self._load_program(other)[1]
        main = self._main
        if not main or not other.elf.needed:
            return []
        # A package may have a plug-in for each C library, and picks one as it runs.
        other_c_library = ("libc.so.6",) if main.is_musl else _MUSL_NAMES
        if any(name in other_c_library for name in other.elf.needed):
            return []
        process = _Process(main.is_musl, main.system_folders, main.rpath, set(main.loaded))
        return self._load_needed(process, other, main.rpath)

    def write_loader_cache(self) -> None:
        tree = self._mirror.root
        if self._mirror.uses_this_machine and self._in_system_folders:
            content = Content.of(loader_cache.pack(self._in_system_folders))
            if not tree.find(loader_cache.PATH):
                tree.put(loader_cache.PATH, File(content, Layer(root.GENERATED)))

    def _load_program(self, program: Executable) -> tuple[_Process | None, list[Missing]]:
        self.visited.add(program.path)
        if not (interpreter := program.elf.interpreter):
            return None, []
        loader = self._try(posixpath.join(self._cwd, interpreter))
        if not loader:
            return None, [Missing(interpreter, program.path)]
        is_musl = "ld-musl" in interpreter
        if is_musl:
            folders = search_paths.of_musl(self._mirror, interpreter)
        else:
            folders = search_paths.of_glibc(self._mirror, loader.path)
        process = _Process(is_musl, folders, _inherited_folders(program, is_musl))
        process.loaded.add(loader.elf.soname or "")
        missing = self._load_needed(process, program, [])

        optional = [*self._preloaded, *(() if is_musl else _OPENED_BY_GLIBC)]
        opener = program._replace(elf=program.elf._replace(needed=tuple(optional)))
        self._load_needed(process, opener, [])
        return process, missing

    def _load_needed(
        self, process: _Process, first: Executable, rpath: list[_SearchFolder]
    ) -> list[Missing]:
        """Loads a file's libraries breadth first. `rpath` is what the file inherits."""
        missing = []
        queue = deque([(first, rpath)])
        while queue:
            user, inherited = queue.popleft()
            self.visited.add(user.path)
            inherited = list(
                dict.fromkeys([*_inherited_folders(user, process.is_musl), *inherited])
            )
            for name in user.elf.needed:
                if process.has(name):
                    continue
                if library := self._search(process, name, user, inherited):
                    process.loaded.update((name, library.elf.soname or name))
                    queue.append((library, inherited))
                elif not self._is_in_image_s_cache(name):
                    missing.append(Missing(name, user.path))
        return missing

    def _search(
        self, process: _Process, name: str, user: Executable, rpath: list[_SearchFolder]
    ) -> Executable | None:
        if "/" in name:
            folder, name = posixpath.split(name)
            return self._try_in(next(_expand((folder or "/",), user)), name)
        if process.is_musl:
            folders = [*self._library_path, *rpath]
        elif user.elf.runpath:
            folders = [*self._library_path, *_expand(user.elf.runpath, user)]
        else:
            folders = [*rpath, *self._library_path]
        for search_folder in folders:
            if library := self._try_in(search_folder, name):
                return library
        for folder in process.system_folders:
            if library := self._try_in(_SearchFolder(folder), name):
                if not process.is_musl:
                    self._in_system_folders[name] = posixpath.join(folder, name)
                return library
        return None

    def _try_in(self, folder: _SearchFolder, name: str) -> Executable | None:
        path = posixpath.join(self._cwd, folder.inside, name)
        if folder.here and not self._mirror.root.find(path):
            source = posixpath.join(folder.here, name)
            is_moved = os.path.realpath(source) != os.path.realpath(path)
            if is_moved and (file := self._mirror.read(source)) and _library(file):
                self._mirror.root.put(path, file)
        return self._try(path)

    def _try(self, path: str) -> Executable | None:
        """Adds the file at a path if it is a library for x86-64. A loader passes over any other."""
        self._lookups += 1
        if self._lookups > _MAX_LOOKUPS:
            cause = f"finding the program's libraries takes over {_MAX_LOOKUPS:,} tries"
            raise ProgramError(cause, "Leave out the ELF files that it does not need.")
        file = self._mirror.peek(path)
        if not file or not (elf := _library(file)):
            return None
        return Executable(self._mirror.add(path), file, elf)

    def _is_in_image_s_cache(self, name: str) -> bool:
        """Whether `ldconfig` was given a folder with the library when the image was made."""
        file = self._mirror.root.file(loader_cache.PATH)
        if self._mirror.uses_this_machine or not file:
            return False
        return b"/%b\0" % root.encode(name) in file.content.read(0, 1 << 20)


def _library(file: File) -> Elf | None:
    elf = elf_files.read(file.content)
    return elf if elf and elf.is_position_independent else None


def _inherited_folders(user: Executable, is_musl: bool) -> list[_SearchFolder]:
    """A file's folders that serve its libraries' needs too. With glibc, a RUNPATH does not."""
    if user.elf.runpath:
        return list(_expand(user.elf.runpath, user)) if is_musl else []
    return list(_expand(user.elf.rpath, user))


def _expand(folders: tuple[str, ...], user: Executable) -> Iterator[_SearchFolder]:
    origin = posixpath.dirname(user.path)
    content = user.file.content
    for folder in folders:
        parts = _ORIGIN.split(folder)
        if len(parts) > 1 and content.stamp:  # only a file of this machine has a stamp
            yield _SearchFolder(origin.join(parts), posixpath.dirname(content.source).join(parts))
        else:
            yield _SearchFolder(origin.join(parts))
