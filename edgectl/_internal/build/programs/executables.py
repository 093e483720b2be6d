"""Finds the ELF file that a command runs, as `execvp` would: by PATH, and through `#!` lines."""

import os
import posixpath
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from edgectl._internal.build.programs import elf_files, virtual_environments
from edgectl._internal.build.programs.elf_files import Elf
from edgectl._internal.build.programs.entries import Entries
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.mirroring import Mirror
from edgectl._internal.build.programs.root import File

_MAX_SCRIPTS = 4  # that may each be the interpreter of the one before, as on Linux
_MAX_FIRST_LINE = 256  # bytes, likewise
_FOREIGN_FORMATS = {b"MZ": "Windows", b"\xcf\xfa\xed\xfe": "macOS", b"\xca\xfe\xba\xbe": "macOS"}
_BUILD_FOR_LINUX = "Build it for Linux on x86-64. For Go, set GOOS=linux and GOARCH=amd64."


class Executable(NamedTuple):
    path: str  # the real path inside
    file: File
    elf: Elf


class Finder:
    """Finds executables, and adds to the root file system those that only this machine has."""

    def __init__(
        self, mirror: Mirror, entries: Entries, environment: Mapping[str, str], cwd: str
    ) -> None:
        self._mirror = mirror
        self._entries = entries
        self._search_path = environment.get("PATH", "").split(":")
        self._cwd = cwd

    def executables(self, command: list[str], depth: int = 0) -> list[Executable]:
        """The ELF files that run as a command starts: one, or `env` and what that runs."""
        path, file = self._locate(command[0])
        start = file.content.read(0, _MAX_FIRST_LINE)
        if start.startswith(b"#!"):
            return self._interpreters(path, start, depth)
        found = [Executable(path, file, _checked(path, file, start))]
        if posixpath.basename(command[0]) == "env" and (rest := _command_of_env(command[1:])):
            found += self.executables(rest, depth)
        return found

    def _interpreters(self, script: str, start: bytes, depth: int) -> list[Executable]:
        line = start[2:].partition(b"\n")[0].partition(b"\0")[0].decode("utf-8", "surrogateescape")
        if line.endswith("\r"):
            cause = f"the `#!` line of {quoted(script)} ends with a carriage return"
            raise ProgramError(cause, "Save the file with Unix line ends.")
        if not (words := line.split()):
            raise ProgramError(f"the `#!` line of {quoted(script)} names no interpreter")
        if depth >= _MAX_SCRIPTS:
            raise ProgramError(f"the `#!` line of {quoted(script)} leads only to other scripts")
        try:
            return self.executables([posixpath.join(self._cwd, words[0]), *words[1:]], depth + 1)
        except ProgramError as error:
            if depth:
                raise
            raise ProgramError(
                f"{quoted(script)} is a script, and {error.cause}", error.fix
            ) from None

    def _locate(self, word: str) -> tuple[str, File]:
        for folder in [""] if "/" in word else self._search_path:
            path = posixpath.join(self._cwd, folder, word)
            file = self._mirror.peek(path)
            if file and self._mirror.uses_this_machine:
                virtual_environments.link_or_refuse(path, self._mirror.root, self._entries)
                file = self._mirror.peek(path)
            if file and file.metadata.permissions & 0o111:
                return self._mirror.add(path), file
            if file and "/" in word:
                fix = "Run `chmod +x` on it, or put its interpreter first: `[python3, app.py]`."
                raise ProgramError(f"{quoted(path)} is not executable", fix)
        raise self._missing(word)

    def _missing(self, word: str) -> ProgramError:
        path = posixpath.join(self._cwd, word)
        if "/" in word:
            cause = f"the program {quoted(path)} does not exist"
        else:
            cause = f"the program {quoted(word)} is in no folder of its PATH"
        if "=" in word:
            return ProgramError(cause, "No shell reads the command, so set variables in `env`.")
        if " " in word:
            fix = "If that is several words, put commas between them: `[python3, app.py]`."
            return ProgramError(cause, fix)
        if fix_for_dot := self._entries.advice_on_dot_name(path):
            return ProgramError(cause, fix_for_dot)
        if not self._mirror.uses_this_machine:
            return ProgramError(cause, "Give its path in the image, or add it under `files`.")
        if "/" not in word and (here := shutil.which(word)):
            return ProgramError(
                cause, f"Give its whole path, which here is {os.path.realpath(here)}."
            )
        fix = "Give its path on this machine. Or build it, and put it at that path with `files`."
        return ProgramError(cause, fix)


def _command_of_env(arguments: list[str]) -> list[str]:
    """The command among the arguments of `env`. Empty if an option or PATH could change it."""
    for index, word in enumerate(arguments):
        if word.startswith("PATH=") or (word.startswith("-") and word not in ("-S", "--")):
            break
        if not word.startswith("-") and "=" not in word:
            return arguments[index:]
    return []


def _checked(path: str, file: File, start: bytes) -> Elf:
    """Reads a file that has to be a program for Linux on x86-64."""
    for magic, system in _FOREIGN_FORMATS.items():
        if start.startswith(magic):
            raise ProgramError(f"{quoted(path)} is a program for {system}", _BUILD_FOR_LINUX)
    if not file.content.is_elf:
        fix = "Put its interpreter first, as in `program: [python3, app.py]`."
        raise ProgramError(f"{quoted(path)} is neither a program nor a script with `#!`", fix)
    elf = elf_files.read(file.content)
    if not elf:
        raise ProgramError(f"{quoted(path)} is a damaged ELF file", "Build or install it again.")
    if elf.processor != elf_files.X86_64:
        cause = f"{quoted(path)} is a program for {elf.processor}, and programs run only on x86-64"
        raise ProgramError(cause, _BUILD_FOR_LINUX)
    if not elf.is_loadable:
        raise ProgramError(f"{quoted(path)} is an ELF file, but not a program", "Link it.")
    return elf
