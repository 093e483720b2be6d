"""Draws measurements, which are in their JSON form."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from edgectl._internal.bench import chart
from edgectl._internal.bench.chart import Chart, Point, Scale
from edgectl._internal.bench.measurement import show

Json = dict[str, Any]

# Each percentile is drawn at its rarity: one request in this many is slower.
_RARITIES = {"0%": 1, "50%": 2, "90%": 10, "99%": 100, "99.9%": 1000, "99.99%": 10_000}
# A scale is logarithmic if its values differ by more than this.
_WIDE = 20


def _scale(values: list[float], unit: str) -> Scale:
    def label(value: float) -> str:
        return show(value, unit)

    if values and min(values) > 0 and max(values) > _WIDE * min(values):
        return chart.logarithmic(values, label)
    binary = max(it for it in (1, 1 << 10, 1 << 20, 1 << 30) if it <= max([1, *values]))
    return chart.linear(values, label, binary if unit == "B" else 1)


def _steps(measurement: Json) -> list[Point]:
    """Its histogram as rarities and microseconds, with a corner at each end of each step."""
    total = sum(count for _, count in measurement["histogram"]) + measurement["lost"]
    points: list[Point] = []
    below = 0
    for ns, count in measurement["histogram"]:
        points.append((total / max(total - below, 1), ns / 1000))
        below += count
        points.append((total / max(total - below, 1), ns / 1000))
    return points


def _distribution(title: str, found: list[Json]) -> Chart:
    """Latency by percentile. A line that stops early has lost the rest."""
    lines = [(it["subject"], _steps(it)) for it in found]
    points = [point for _, line in lines for point in line]
    rarest = max([10, *(rarity for rarity, _ in points)])
    ticks = [(it, label) for label, it in _RARITIES.items() if it <= rarest]
    percentiles = Scale(1, rarest, ticks, is_logarithmic=True)
    drawn = Chart(title, percentiles, _scale([time for _, time in points], "us"), "percentile")
    for label, line in lines:
        drawn.line(label, line)
    return drawn


def _curve(title: str, found: list[Json]) -> Chart:
    lines: dict[str, list[Point]] = defaultdict(list)
    for it in sorted(found, key=lambda it: it["at"]):
        tail = {", p99": it["percentiles"]["99"]} if it["percentiles"] else {}
        for suffix, value in ({", median" * bool(tail): it["value"]} | tail).items():
            if value is not None:
                lines[it["subject"] + suffix].append((it["at"], value))
    across = chart.linear([it["at"] for it in found], show)
    up = _scale([value for line in lines.values() for _, value in line], found[0]["unit"])
    drawn = Chart(title, across, up, found[0]["axis"])
    for label, points in lines.items():
        drawn.dots(points, drawn.line(label, points, is_dotted=label.endswith("p99")))
    return drawn


def _bars(title: str, found: list[Json]) -> Chart:
    """A bar to each median, and a dot for each round."""
    medians = [it["value"] or 0 for it in found]
    rounds = [
        (value, row) for row, it in enumerate(found) for value in it["rounds"] if value is not None
    ]
    across = _scale(medians + [value for value, _ in rounds], found[0]["unit"])
    drawn = Chart(title, across, chart.rows([it["subject"] for it in found]))
    for row, median in enumerate(medians):
        drawn.bar(row, median)
    drawn.dots(rounds, "#000")
    return drawn


def of(measurements: list[Json]) -> Iterator[tuple[str, str]]:
    """The name and the SVG of each figure that a plot says more about than a table."""
    by_name = defaultdict(list)
    for it in measurements:
        by_name[it["name"]].append(it)
    for name, found in by_name.items():
        if found[0]["axis"]:
            yield name, _curve(name, found).svg()
        elif found[0]["percentiles"]:
            yield name, _distribution(name, found).svg()
        elif len(found) > 1 and found[0]["unit"] not in ("", "%"):
            yield name, _bars(name, found).svg()
