"""Built-in stages. Each is a folder in libs/stages, whose stage.toml declares it.

One that needs more of the build has a module of its name here, with any of:
    prepare(stage, chain)   checks its settings further, and changes them to what it reads
    encode(stage)           the same for a subscriber's, if its declaration has `per_client`
    flags(stage)            more flags for compiling its sources
    jobs(stage, target)     jobs that give more object files
"""

import functools
import importlib
import importlib.util
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgectl._internal import inputs
from edgectl._internal.config import fields, units
from edgectl._internal.config.document import Document, Key
from edgectl._internal.errors import Mistake, shown, suggest
from edgectl._internal.places import LIBS

if TYPE_CHECKING:
    from edgectl._internal.proto.service import Service


@dataclass
class Stage:
    document: Document
    key: Key
    name: str
    group: str
    sources: list[str]  # a tenant's are relative to the chain's folder
    declaration: dict[str, Any] = field(default_factory=dict)  # a built-in's stage.toml
    include: list[str] = field(default_factory=list)
    define: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # more settings, and their secrets' names
    secret_files: dict[str, Path] = field(default_factory=dict)  # by name; never in a bundle
    embedded_files: dict[str, Path] = field(default_factory=dict)  # that settings were read from
    service: "Service | None" = None
    service_file: str = ""  # relative to the chain's folder
    packed: Path = Path()  # a file or folder that goes into its image
    takes: tuple[str, str] = ("", "")  # on other connections, and on TCP ones
    gives: tuple[str, str] = ("", "")
    memory: int = 0  # its group's
    settings_key: Key = ("with",)  # within `key`

    @property
    def where(self) -> str:
        return self.document.where(self.key)

    @property
    def socket(self) -> str | None:
        """The kind of socket that can do its work."""
        return self.declaration.get("socket")

    def is_built_in(self, name: str) -> bool:
        return bool(self.declaration) and self.name == name

    def mistake(self, setting: str, cause: str, fix: str = "") -> Mistake:
        parts = (int(part) if part.isdecimal() else part for part in setting.split("."))
        return Mistake(
            cause, where=self.document.where((*self.key, *self.settings_key, *parts)), fix=fix
        )

    def path(self, setting: str, folder: bool = False) -> Path:
        """Takes out a setting that names a file or a folder."""
        typed = self.settings.pop(setting)
        path = self.document.path.parent / typed.replace("\\", "/")
        inputs.note(path)
        if not (path.is_dir() if folder else path.is_file()):
            cause = f"`{setting}`: no {'folder' if folder else 'file'} {shown(typed)}"
            raise self.mistake(setting, cause, f"Paths are relative to {self.document.path}.")
        return path

    def hook(self, name: str, *arguments: object) -> Any:
        module = f"{__name__}.{self.name}"
        if self.declaration and importlib.util.find_spec(module):
            function = getattr(importlib.import_module(module), name, None)
            return function(self, *arguments) if function else None
        return None


def names() -> list[str]:
    return sorted(path.parent.name for path in LIBS.glob("stages/*/stage.toml"))


@functools.cache
def declaration(name: str) -> dict[str, Any]:
    return tomllib.loads((LIBS / "stages" / name / "stage.toml").read_text())


def _timeout_ns(rule: dict[str, Any], value: str) -> int:
    """`none` turns a timeout off and becomes 0, unless the rule has an upper limit of its own."""
    may_be_off = "high" not in rule
    if may_be_off and value.strip().lower() == "none":
        return 0
    low, high = units.MILLISECOND, units.duration_ns(rule.get("high", "7d"))
    try:
        return fields.within(value, units.duration_ns(value), low, high, units.show_duration)
    except ValueError as error:
        raise ValueError(f"{error} For no limit, write `none`." if may_be_off else error) from None


def _read(rule: dict[str, Any], value: str) -> str:
    if rule["kind"] == "text":
        return value
    if rule["kind"] == "word":
        return fields.choice(value, rule["choices"])
    if rule["kind"] == "rate":
        return "0" if value.strip().lower() == "none" else str(units.rate_bits(value))
    if rule["kind"] == "timeout":
        return str(_timeout_ns(rule, value))
    is_size = rule["kind"] == "size"
    read, show = (units.size_bytes, units.show_size) if is_size else (units.count, str)
    return str(fields.within(value, read(value), read(rule["low"]), read(rule["high"]), show))


def check_settings(stage: Stage) -> None:
    """Holds them to the declaration, where `*` is a list's index and `**` is any name."""
    rules = stage.declaration.get("settings", {})
    checked: dict[str, str] = {}
    patterns = {re.escape(n).replace(r"\*\*", ".+").replace(r"\*", r"\d+"): n for n in rules}
    for typed, value in stage.settings.items():
        name = typed.strip().lower()
        if value == fields.EMPTY and any(it.startswith(f"{name}.*") for it in rules):
            checked |= {name: ""} if stage.declaration.get("per_client") else {}
            continue
        rule = next((rules[patterns[it]] for it in patterns if re.fullmatch(it, name)), None)
        if not rule:
            known = list(dict.fromkeys(each.split(".")[0] for each in rules))
            fix = suggest(name, known) if known else "Remove it."
            if (start := name.split(".")[0]) in known:
                shapes = " or ".join(f"`{it}`" for it in rules if it.split(".")[0] == start)
                fix = f"Its shape is {shapes}, with `*` for a list and `**` for the keys of a map."
            raise stage.mistake(typed, f"`{stage.name}` has no setting {shown(typed)}", fix)
        try:
            if name in checked:
                raise ValueError("it is given twice\nRemove one of the two.")
            if value == fields.EMPTY:
                raise ValueError("it is empty\nGive it a value, or remove it.")
            if value.startswith(fields.SECRET) and not rule.get("secret"):
                raise ValueError("it cannot be a secret\nGive the value itself.")
            checked[name] = _read(rule, value)
        except ValueError as error:
            cause, _, fix = str(error).partition("\n")
            raise stage.mistake(typed, f"`{name}`: {cause}", fix) from None
    for name, rule in rules.items():
        if rule.get("required") and name not in checked:
            raise stage.mistake(name, f"`{stage.name}` needs `{name}`", "Add it under `with:`.")
        if "default" in rule:
            checked.setdefault(name, _read(rule, rule["default"]))
    stage.settings = checked
