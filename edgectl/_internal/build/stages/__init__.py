"""`Stage`, which is a chain's stage during a build, and the build's part of each built-in stage.

A built-in stage is a folder in libs/stages, whose stage.toml declares it. If it needs more of the
build, it has a module of its name in this folder, which defines any of these hooks:
    prepare(stage, chain)   checks its settings further, and rewrites them as its C reads them
    encode(stage)           does the same for a subscriber's, if stage.toml has `per_client`
    flags(stage)            returns more flags for compiling its sources
    jobs(stage, target)     returns jobs that give more object files
"""

import functools
import importlib
import importlib.util
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from edgectl._internal import inputs
from edgectl._internal.build.routes import Route
from edgectl._internal.config import fields, model
from edgectl._internal.config.document import Document, Key
from edgectl._internal.errors import Mistake, printable, shown
from edgectl._internal.places import LIBS

if TYPE_CHECKING:
    from edgectl._internal.build.proto.c_code import Procedures
    from edgectl._internal.proto.service import Service


class Kinds(NamedTuple):
    """The kinds of message at one point of a chain, where TCP's may differ from the rest."""

    other: str  # on connections that are not TCP
    tcp: str


@dataclass
class Stage:
    """A built-in stage, a tenant's or a program. chain.py makes it, and the hooks fill it in."""

    document: Document
    key: Key  # of the stage's entry in `document`
    name: str
    group: str
    sources: list[str]  # a built-in's are absolute, and a tenant's relative to the chain's folder
    declaration: dict[str, Any] = field(default_factory=dict)  # a built-in's stage.toml, else empty
    include: list[str] = field(default_factory=list)
    define: dict[str, str] = field(default_factory=dict)  # C literals, by macro
    settings: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # secrets' names, by setting
    secret_files: dict[str, Path] = field(default_factory=dict)  # by secret; never in a bundle
    embedded_files: dict[str, Path] = field(default_factory=dict)  # by the setting that holds each
    services: list[str] = field(default_factory=list)  # the host's, which its group is granted
    has_tls_client: bool = False  # for `tls://` backends; set on one stage for its whole group
    service: "Service | None" = None
    procedures: "Procedures | None" = None  # those of `service` and `calls`
    packed: Path = Path()  # what is packed into the image: `static`'s folder or `infer`'s model
    answers: list[Route] = field(default_factory=list)  # requests that it never passes on
    program: model.Stage | None = None  # the entry of a stage that is a program
    takes: Kinds = field(default=Kinds("", ""))
    gives: Kinds = field(default=Kinds("", ""))
    memory: int = 0  # the bytes in its group's heap
    settings_key: Key = ("with",)  # of its settings, relative to `key`

    @property
    def where(self) -> str:
        return self.document.where(self.key)

    @property
    def socket(self) -> str | None:
        """`udp` or `tcp`, if a host's socket of that protocol can do this stage's work."""
        return self.declaration.get("socket")

    @property
    def needs_rust_library(self) -> bool:
        return bool(self.declaration.get("rust") or self.has_tls_client)

    def is_built_in(self, name: str) -> bool:
        """Whether this is the built-in stage of that name, and not a tenant's namesake."""
        return bool(self.declaration) and self.name == name

    def where_is(self, setting: str) -> str:
        """`file:line` of a setting, given by its dotted name."""
        parts = (int(part) if part.isdecimal() else part for part in setting.split("."))
        return self.document.where((*self.key, *self.settings_key, *parts))

    def mistake(self, setting: str, cause: str, fix: str = "") -> Mistake:
        """An error at the line of a setting, given by its dotted name."""
        return Mistake(cause, where=self.where_is(setting), fix=fix)

    def warn(self, setting: str, text: str) -> None:
        """Prints a warning at the line of a setting, given by its dotted name."""
        click.echo(printable(f"{self.where_is(setting)}: warning: {text}"), err=True)

    def pop_path(self, setting: str, *, is_folder: bool = False) -> Path:
        """Removes a setting that names a file or a folder, and returns the path, which exists."""
        typed = self.settings.pop(setting)
        path = self.document.path.parent / typed.replace("\\", "/")
        inputs.note(path)
        if not (path.is_dir() if is_folder else path.is_file()):
            cause = f"`{setting}`: no {'folder' if is_folder else 'file'} {shown(typed)}"
            raise self.mistake(setting, cause, f"Paths are relative to {self.document.path}.")
        return path

    def hook(self, name: str, *arguments: object) -> Any:
        """Calls a hook in a built-in stage's module. Returns None if there is no such hook."""
        module = f"{__name__}.{self.name}"
        if not self.declaration or not importlib.util.find_spec(module):
            return None
        function = getattr(importlib.import_module(module), name, None)
        return function(self, *arguments) if function else None


def valid_name(stem: str) -> str:
    """A stage's name, with only the characters that a host accepts."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", stem)[: fields.MAX_NAME]
    return name if name.strip(".") else "stage"  # a host refuses a name of dots alone


def names() -> list[str]:
    """The names of the built-in stages."""
    return sorted(path.parent.name for path in LIBS.glob("stages/*/stage.toml"))


@functools.cache
def declaration(name: str) -> dict[str, Any]:
    """A built-in stage's stage.toml."""
    return tomllib.loads((LIBS / "stages" / name / "stage.toml").read_text())
