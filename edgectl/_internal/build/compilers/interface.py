"""What the build asks of the compiler for one kind of source file.

A compiler keeps its output in the build cache, and raises `toolchain.ToolError` if the source is
wrong. Several threads call it at once.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from edgectl._internal.build.targets import Target

if TYPE_CHECKING:
    from edgectl._internal.build.proto.c_code import Procedures

# A compilation that is ready to run on a thread pool. It returns its object file.
Job: TypeAlias = Callable[[], Path]


class TenantSource(NamedTuple):
    """A file that a user wrote, with the options of its stage."""

    folder: Path  # the chain's folder
    path: str  # relative to `folder`
    c_flags: Sequence[str] = ()  # for `include`, `define`, generated headers and --sanitize
    procedures: "Procedures | None" = None  # the stage's .proto files, parsed


class Library(NamedTuple):
    """Code that a language needs, of which each stage gets its own copy of the objects it uses."""

    name: str  # as the progress bar shows it
    symbols: re.Pattern[bytes]  # it is compiled only if a stage lacks a symbol that starts so
    jobs: Callable[[Target], list[Job]]


class Compiled(NamedTuple):
    """What a tenant's file compiles to."""

    # Relocatable ELF files. Each is in the cache under a name that changes with its content.
    objects: list[Path]
    warnings: str = ""  # in warnings and errors, a path relative to the chain starts with `./`
    # Static libraries, named likewise. The stage gets only the members that it needs.
    archives: Sequence[Path] = ()
    libraries: Sequence[Library] = ()  # searched after all of the stage's archives, in this order


class Compiler(NamedTuple):
    """One language's entry points. A function is None if nobody writes that kind of file in it."""

    language: str  # as error messages name it
    # Compiles a file that is installed with edgectl, given extra flags for the tool. Such a file
    # changes only with the installation, so its path is enough for a cache key.
    compile_own: Callable[[Target, Path, Sequence[str]], Path] | None = None
    # Compiles a user's file. The cache key must cover the content of every file that the tool
    # reads, and `inputs.note` must be told of each for `run --watch`.
    compile_tenant: Callable[[Target, TenantSource], Compiled] | None = None
    # The key of a stage in chain.yaml under which a user names such files.
    stage_key: Literal["source", "service"] | None = None
