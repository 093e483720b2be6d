"""What several commands take or print."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from edgectl import units
from edgectl.errors import Mistake

PATH = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def print_groups(groups: list[dict[str, Any]], *sizes: str) -> None:
    rows = [["GROUP", "STAGES", *(size.removesuffix("_size").upper() for size in sizes)]]
    for group in groups:
        stages = " > ".join(stage["name"] for stage in group["stages"])
        rows.append([group["name"], stages, *(units.show_size(group[size]) for size in sizes)])
    print_table(rows)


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
