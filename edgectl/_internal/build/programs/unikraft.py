"""Checks that the operator's Unikraft kernel, which is an ELF loader, can run a program."""

import posixpath
from collections.abc import Mapping

from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.executables import Executable
from edgectl._internal.build.programs.root import Root

_GET_POSITION_INDEPENDENT = (
    "Link C with `-fPIE -pie`, and build Go with `-buildmode=pie`. For Python or Node, use a build "
    "that is position-independent, such as that of the image `python` or `node:alpine`. "
    "Or write `isolation: kvm`, which runs it as it is."
)


def command_for_loader(
    root: Root,
    command: list[str],
    executables: list[Executable],
    environment: Mapping[str, str],
    cwd: str,
) -> list[str]:
    """Checks that the loader can run a command, and gives the command its program's whole path."""
    word, program = command[0], executables[-1]
    folders = [""] if "/" in word else environment.get("PATH", "").split(":")
    path = next(filter(root.file, (posixpath.join(cwd, folder, word) for folder in folders)))
    if (found := root.find(path)) and found.path != program.path:
        cause = f"{quoted(word)} starts another program, which it cannot do under unikraft"
        fix = f"Put that program first, as in `program: [{program.path}, ...]`."
        raise ProgramError(cause, fix)
    if not program.elf.is_position_independent:
        cause = f"{quoted(program.path)} is not position-independent, so Unikraft cannot load it"
        raise ProgramError(cause, _GET_POSITION_INDEPENDENT)
    return [path, *command[1:]]
