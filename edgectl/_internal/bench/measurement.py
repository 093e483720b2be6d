"""One figure, with its rounds and its distribution, and what a test may assert of it."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from edgectl._internal.config import units

PERCENTILES = (50, 90, 99, 99.9)


def percentile(histogram: Mapping[int, int], lost: int, percent: float) -> float:
    """A latency in microseconds, from counts by nanoseconds. A lost request took forever."""
    if not 0 <= percent <= 100:
        raise ValueError(f"a percentile is from 0 to 100, not {percent}")
    total = sum(histogram.values()) + lost
    # The nearest rank. Rounding first keeps a floating-point error from raising it by one.
    rank = max(1, math.ceil(round(total * percent / 100, 6)))
    seen = 0
    for ns in sorted(histogram):
        seen += histogram[ns]
        if seen >= rank:
            return ns / 1000
    return math.inf


def show(value: float | None, unit: str = "") -> str:
    """Formats a value to three digits or more. None stands for infinity, which JSON lacks."""
    if value is None or not math.isfinite(value):
        return "lost" if unit == "us" else "none"
    if unit == "B":
        return units.show_size(round(value))
    if unit == "us":
        value, unit = (value / 1000, "ms") if value >= 1000 else (value, "µs")
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    has_space = unit and not unit.startswith(("/", "%"))
    return f"{number} {unit}" if has_space else f"{number}{unit}"


def divide(dividend: float, divisor: float) -> float:
    """Divides without raising: 0 / 0 is NaN, and any other number over 0 is infinity."""
    if divisor:
        return dividend / divisor
    return math.inf if dividend else math.nan


def finite(value: float) -> float | None:
    """The value for JSON, which has None in place of infinity and NaN."""
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Measurement:
    """One figure of one server. `unit` is `us` for a time, `/s` for a rate, `B` for memory."""

    name: str
    unit: str
    rounds: list[float]  # each round's value, which for a latency is its median
    subject: str = ""  # the server's name
    lost: int = 0  # requests
    generator_limited: bool = False  # the load generator was the limit, so the server may be better
    note: str = ""
    histogram: dict[int, int] = field(default_factory=dict, repr=False)  # counts by nanoseconds
    axis: str = ""  # for a point on a curve, what varies along the curve
    at: float = 0  # the point's place on that axis

    @property
    def value(self) -> float:
        """The median of the rounds."""
        return statistics.median(self.rounds)

    def percentile(self, percent: float) -> float:
        """A latency in microseconds, over all rounds. A lost request counts as infinitely slow."""
        if not self._is_latency():
            raise ValueError(f"{self.name} is one number, so it has no percentiles")
        return percentile(self.histogram, self.lost, percent)

    def assert_at_most(self, limit: str | float, *, percentile: float | None = None) -> None:
        """Fails if `value`, or the given `percentile`, is over `limit`.

        `limit` is text such as `2ms` or `200KiB`, or a number in this measurement's unit.
        """
        __tracebackhide__ = True
        if not self._at(percentile) <= (bound := self._read(limit)):
            raise self._failure(percentile, f"over {show(bound, self.unit)}")

    def assert_at_least(self, limit: str | float, *, percentile: float | None = None) -> None:
        """Fails if `value`, or the given `percentile`, is under `limit`."""
        __tracebackhide__ = True
        if not self._at(percentile) >= (bound := self._read(limit)):
            raise self._failure(percentile, f"under {show(bound, self.unit)}")

    def assert_ratio(
        self,
        baseline: Self,
        *,
        at_most: float | None = None,
        at_least: float | None = None,
        percentile: float | None = None,
    ) -> None:
        """Fails if this measurement divided by `baseline` is out of bounds.

        It also fails if the baseline is zero, or lost its requests at that percentile.
        """
        __tracebackhide__ = True
        if at_most is None and at_least is None:
            raise ValueError("give `at_most` or `at_least`")
        if baseline.unit != self.unit:
            raise ValueError(f"{self.name} and {baseline.name} have different units")
        if not 0 < (baseline_value := baseline._at(percentile)) < math.inf:
            raise baseline._failure(percentile, "no baseline to compare with")
        ratio = self._at(percentile) / baseline_value
        comparison = f"{ratio:.2f} times {baseline.subject}'s {show(baseline_value, self.unit)}"
        if at_most is not None and ratio > at_most:
            raise self._failure(percentile, f"{comparison}, and so over {at_most} times")
        if at_least is not None and ratio < at_least:
            raise self._failure(percentile, f"{comparison}, and so under {at_least} times")

    def _is_latency(self) -> bool:
        return self.unit == "us" and bool(self.histogram or self.lost)

    def _at(self, percent: float | None) -> float:
        return self.value if percent is None else self.percentile(percent)

    def _read(self, limit: str | float) -> float:
        """Parses a limit into this measurement's unit."""
        if not isinstance(limit, str):
            return limit
        if self.unit == "us":
            return units.duration_ns(limit) / 1000
        if self.unit == "B":
            return units.size_bytes(limit)
        return units.count(limit.removesuffix("/s"))

    def _failure(self, percent: float | None, verdict: str) -> AssertionError:
        what = self.name if percent is None else f"p{percent:g} of {self.name}"
        lines = [
            f"{self.subject}: {what} is {show(self._at(percent), self.unit)}, which is {verdict}"
        ]
        if self.lost:
            lines.append(f"{self.lost} requests were lost.")
        if self.generator_limited:
            lines.append("The load generator was the limit, so the server may be better.")
        if self.note:
            lines.append(self.note)
        return AssertionError("\n".join(lines))


def merged(earlier: Measurement, later: Measurement) -> Measurement:
    """Combines the rounds of two measurements of one figure. The later one's note is kept."""
    return replace(
        later,
        rounds=earlier.rounds + later.rounds,
        lost=earlier.lost + later.lost,
        generator_limited=earlier.generator_limited or later.generator_limited,
        histogram=dict(Counter(earlier.histogram) + Counter(later.histogram)),
    )


def as_json(measurement: Measurement) -> dict[str, Any]:
    percentiles = PERCENTILES if measurement._is_latency() else ()
    return vars(measurement) | {
        "value": finite(measurement.value),
        "rounds": list(map(finite, measurement.rounds)),
        "percentiles": {
            f"{percent:g}": finite(measurement.percentile(percent)) for percent in percentiles
        },
        "histogram": sorted(map(list, measurement.histogram.items())),
    }
