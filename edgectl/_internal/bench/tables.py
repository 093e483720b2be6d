"""Turns results, in their JSON form, into rows of text for a terminal and for the report."""

import math
from typing import Any

from edgectl._internal.bench.measurement import PERCENTILES, show

Json = dict[str, Any]

_TAILS = [f"{percent:g}" for percent in PERCENTILES[1:]]  # all but the median


def without_curves(measurements: list[Json]) -> list[Json]:
    """Leaves out the measurements that are points on a curve."""
    return [measurement for measurement in measurements if not measurement["axis"]]


def _range_of_rounds(measurement: Json) -> str:
    rounds = [math.inf if value is None else value for value in measurement["rounds"]]
    if len(rounds) < 2:
        return ""
    unit = measurement["unit"]
    return f"{show(min(rounds), unit)} to {show(max(rounds), unit)}"


def _row(measurement: Json, *, name_subject: bool) -> list[str]:
    percentiles = measurement["percentiles"]
    notes = [measurement["note"]] if measurement["note"] else []
    if measurement["generator_limited"]:
        notes.append("the generator was the limit")
    return [
        measurement["name"],
        show(measurement["at"]) if measurement["axis"] else "",
        measurement["subject"] if name_subject else "",
        show(measurement["value"], measurement["unit"]),
        *(show(percentiles[tail], "us") if percentiles else "" for tail in _TAILS),
        _range_of_rounds(measurement),
        f"{measurement['lost']:,}" if measurement["lost"] or percentiles else "",
        "; ".join(notes),
    ]


def figures(measurements: list[Json]) -> list[list[str]]:
    """A heading and a row for each measurement, without the columns that would be empty.

    The rows of one figure's subjects are together, and figures are in the order first measured.
    """
    by_figure: dict[tuple[str, float], list[Json]] = {}
    for measurement in measurements:
        by_figure.setdefault((measurement["name"], measurement["at"]), []).append(measurement)
    has_several_subjects = len({measurement["subject"] for measurement in measurements}) > 1
    tail_headings = [f"p{tail}" for tail in _TAILS]
    rows = [["figure", "at", "of", "median", *tail_headings, "rounds", "lost", "notes"]]
    for same_figure in by_figure.values():
        rows += [
            _row(measurement, name_subject=has_several_subjects) for measurement in same_figure
        ]
    used_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*used_columns, strict=True)]


def _bounds(target: Json) -> str:
    return " and ".join(
        f"{key.replace('_', ' ')} {show(target[key])}"
        for key in ("at_least", "at_most")
        if target[key] is not None
    )


def targets(results: Json) -> list[list[str]]:
    """A row for each target, with no heading: its name, its value, its bounds and the verdict."""
    rows = []
    for target in results["targets"]:
        verdict = "met" if target["is_met"] else "MISSED"
        rows.append([target["what"], show(target["value"]), _bounds(target), verdict])
    return rows
