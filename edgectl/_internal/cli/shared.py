"""What several commands take or print."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from edgectl._internal.build.targets import HOSTS, Target
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, printable, shown, suggest

Command = Callable[..., None]

PATH = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
sanitize_option = click.option(
    "--sanitize", is_flag=True, help="Make undefined behaviour in your own stages a crash."
)


def adding(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]


def print_table(rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table(rows)))


def print_groups(groups: list[dict[str, Any]], *sizes: str) -> None:
    rows = [["GROUP", "STAGES", *(size.removesuffix("_size").upper() for size in sizes)]]
    for group in groups:
        stages = " > ".join(stage["name"] for stage in group["stages"])
        rows.append([group["name"], stages, *(units.show_size(group[size]) for size in sizes)])
    print_table(rows)


def show_drops(drops: Mapping[str, float]) -> str:
    return ", ".join(f"{reason} {count}" for reason, count in drops.items() if count) or "none"


def pairs(
    option: str, shape: str, words: Sequence[str], *, may_be_empty: bool = False
) -> list[tuple[str, str]]:
    parts = [word.partition("=") for word in words]
    if not all(name and sign and (value or may_be_empty) for name, sign, value in parts):
        raise click.UsageError(f"Write {option} {shape}.")
    return [(name, value) for name, _, value in parts]


def full_name(chain: dict[str, Any]) -> str:
    return f"{chain['tenant']}/{chain['name']}"


def find_chain(name: str, chains: list[dict[str, Any]]) -> dict[str, Any]:
    """`name` is NAME or TENANT/NAME."""
    full = list(map(full_name, chains))
    found = [it for it in full if name in (it, it.partition("/")[2])]
    if len(found) > 1:
        raise Mistake(f"several tenants have a chain {shown(name)}", fix=suggest("", found))
    if not found:
        raise Mistake(
            f"there is no chain {shown(name)}",
            fix=suggest(name, [it.removeprefix("default/") for it in full]) if full else "",
        )
    return chains[full.index(found[0])]


def parsed(read: Callable[[Any], object]) -> Callable[..., object]:
    """An option's callback, which reads its value, or each of them, as chain.yaml would."""

    def callback(_: click.Context, __: click.Parameter, value: object) -> object:
        try:
            if isinstance(value, tuple):
                return list(map(read, value))
            return None if value is None else read(value)
        except ValueError as error:
            raise click.BadParameter(printable(str(error).replace("\n", ". "))) from None

    return callback


def _target(word: str) -> Target:
    name = word.strip().lower()
    name = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}.get(name, name)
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


def is_bundle(path: Path) -> bool:
    """Whether a file is meant as a bundle, even a damaged one."""
    if path.suffix.lower() in (".yaml", ".yml") or not path.is_file():
        return path.suffix == ".bundle"
    with path.open("rb") as file:
        start = file.read(512)
    return path.suffix in (".bundle", ".tar") or b"\0\0\0\0" in start or not start


def not_a_bundle(path: Path) -> Path:
    if is_bundle(path):
        fix = "Give a chain.yaml here. A bundle is for `edgectl inspect` and `edgectl run`."
        raise Mistake("this is not a chain's file", where=str(path), fix=fix)
    return path
