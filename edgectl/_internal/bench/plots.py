"""Chooses and draws a plot for each figure of the HTML report, from measurements as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from edgectl._internal.bench import chart
from edgectl._internal.bench.chart import Chart, Point, Scale, Tick
from edgectl._internal.bench.measurement import show

Json = dict[str, Any]

# Each percentile is drawn at its rarity: one request in this many is slower.
_RARITIES = {"0%": 1, "50%": 2, "90%": 10, "99%": 100, "99.9%": 1000, "99.99%": 10_000}
# A scale is logarithmic if its largest value is more than this many times its smallest.
_LOGARITHMIC_RATIO = 20
_BYTE_UNITS = (1, 1 << 10, 1 << 20, 1 << 30)


def _scale(values: list[float], unit: str) -> Scale:
    def label(value: float) -> str:
        return show(value, unit)

    if values and min(values) > 0 and max(values) > _LOGARITHMIC_RATIO * min(values):
        return chart.logarithmic(values, label)
    if unit == "B":  # ticks at round numbers of KiB, MiB or GiB
        largest = max([1, *values])
        return chart.linear(values, label, max(size for size in _BYTE_UNITS if size <= largest))
    return chart.linear(values, label)


def _steps(measurement: Json) -> list[Point]:
    """A histogram as a staircase of microseconds by rarity, with two corners for each bucket."""
    total = sum(count for _, count in measurement["histogram"]) + measurement["lost"]
    points = []
    faster = 0
    for ns, count in measurement["histogram"]:
        points.append(Point(total / max(total - faster, 1), ns / 1000))
        faster += count
        points.append(Point(total / max(total - faster, 1), ns / 1000))
    return points


def _distribution(title: str, measurements: list[Json]) -> Chart:
    """Latency by percentile. Where a line stops early, the remaining requests were lost."""
    lines = [_steps(measurement) for measurement in measurements]
    points = [point for line in lines for point in line]
    rarest = max([_RARITIES["90%"], *(point.x for point in points)])
    ticks = [Tick(rarity, label) for label, rarity in _RARITIES.items() if rarity <= rarest]
    x_scale = Scale(1, rarest, ticks, is_logarithmic=True)
    plot = Chart(title, x_scale, _scale([point.y for point in points], "us"), "percentile")
    for measurement, line in zip(measurements, lines, strict=True):
        plot.line(measurement["subject"], line)
    return plot


def _curve(title: str, measurements: list[Json]) -> Chart:
    """A figure against its `axis`: a line for each subject, or for a latency, median and p99."""
    lines: dict[str, list[Point]] = defaultdict(list)
    for measurement in sorted(measurements, key=lambda measurement: measurement["at"]):
        subject = measurement["subject"]
        if measurement["percentiles"]:
            values = {
                f"{subject}, median": measurement["value"],
                f"{subject}, p99": measurement["percentiles"]["99"],
            }
        else:
            values = {subject: measurement["value"]}
        for label, value in values.items():
            if value is not None:
                lines[label].append(Point(measurement["at"], value))
    first = measurements[0]
    x_scale = chart.linear([measurement["at"] for measurement in measurements], show)
    y_scale = _scale([point.y for line in lines.values() for point in line], first["unit"])
    plot = Chart(title, x_scale, y_scale, first["axis"])
    for label, points in lines.items():
        colour = plot.line(label, points, is_dotted=label.endswith("p99"))
        plot.dots(points, colour)
    return plot


def _bars(title: str, measurements: list[Json]) -> Chart:
    """A bar to each subject's median, and a dot for each round."""
    medians = [measurement["value"] or 0 for measurement in measurements]
    rounds = [
        Point(value, row)
        for row, measurement in enumerate(measurements)
        for value in measurement["rounds"]
        if value is not None
    ]
    x_scale = _scale(medians + [point.x for point in rounds], measurements[0]["unit"])
    y_scale = chart.rows([measurement["subject"] for measurement in measurements])
    plot = Chart(title, x_scale, y_scale)
    for row, median in enumerate(medians):
        plot.bar(row, median)
    plot.dots(rounds, "#000")
    return plot


def of(measurements: list[Json]) -> Iterator[tuple[str, str]]:
    """The name and the SVG of each figure that a plot says more about than a table."""
    by_name = defaultdict(list)
    for measurement in measurements:
        by_name[measurement["name"]].append(measurement)
    for name, same_name in by_name.items():
        if same_name[0]["axis"]:
            yield name, _curve(name, same_name).svg()
        elif same_name[0]["percentiles"]:
            yield name, _distribution(name, same_name).svg()
        elif len(same_name) > 1 and same_name[0]["unit"] not in ("", "%"):
            yield name, _bars(name, same_name).svg()
