"""Lays rows out in aligned columns, for the commands and for pytest's summary."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Returns a line for each row, with left-aligned columns two spaces apart."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
