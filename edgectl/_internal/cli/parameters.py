"""The options that several commands take, and helpers to declare and parse options."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from edgectl._internal.build.targets import HOSTS, Target
from edgectl._internal.config import units
from edgectl._internal.errors import printable, shown

Command = Callable[..., None]

_ARCH_ALIASES = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}

PATH = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
sanitize_option = click.option(
    "--sanitize", is_flag=True, help="Make undefined behaviour in your own stages a crash."
)


def combined(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator that adds all of these options or arguments, in this order."""

    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def pairs(
    option: str, shape: str, words: Sequence[str], *, may_be_empty: bool = False
) -> list[tuple[str, str]]:
    """Splits each NAME=VALUE word. `option` and `shape` are for the usage error."""
    split = []
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals and (value or may_be_empty)):
            raise click.UsageError(f"Write {option} {shape}.")
        split.append((name, value))
    return split


def parsed(read: Callable[[Any], object]) -> Callable[..., object]:
    """Makes an option's callback, which parses its value, or each of its values, with `read`.

    A ValueError from `read` becomes a usage error. An option that was not given stays None.
    """

    def callback(_: click.Context, __: click.Parameter, value: object) -> object:
        try:
            if isinstance(value, tuple):
                return list(map(read, value))
            return None if value is None else read(value)
        except ValueError as error:
            raise click.BadParameter(printable(str(error).replace("\n", ". "))) from None

    return callback


def duration_or_zero(word: str) -> int:
    """Reads a duration in nanoseconds, where 0 needs no unit."""
    return 0 if word.strip() == "0" else units.duration_ns(word)


def _target(word: str) -> Target:
    name = word.strip().lower()
    name = _ARCH_ALIASES.get(name, name)
    if name not in HOSTS:
        raise ValueError(f"{shown(word)} is not x86_64 (amd64) or aarch64 (arm64)")
    return HOSTS[name]


arch_option = click.option(
    "--arch",
    "targets",
    metavar="NAME",
    multiple=True,
    callback=parsed(_target),
    help="Build for x86_64 or aarch64; repeat it for both.  [default: this machine's]",
)
