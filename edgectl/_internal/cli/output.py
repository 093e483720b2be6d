"""Prints tables and JSON, as several commands do."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

from edgectl._internal.config import units
from edgectl._internal.text_table import table


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table(rows)))


def print_groups(groups: list[dict[str, Any]], *sizes: str) -> None:
    """Prints a row for each group of a chain. `sizes` are the keys of the size columns."""
    rows = [["GROUP", "STAGES", *(size.removesuffix("_size").upper() for size in sizes)]]
    for group in groups:
        stages = " > ".join(stage["name"] for stage in group["stages"])
        rows.append([group["name"], stages, *(units.show_size(group[size]) for size in sizes)])
    print_table(rows)


def show_stored(summary: Mapping[str, Any]) -> str:
    """For example, "3 keys (12 KiB)"."""
    return f"{units.show_count(summary['count'], 'key')} ({units.show_size(summary['size'])})"


def show_drops(drops: Mapping[str, float]) -> str:
    """The reasons whose count is not zero, each with its count; or "none"."""
    return ", ".join(f"{reason} {count}" for reason, count in drops.items() if count) or "none"
