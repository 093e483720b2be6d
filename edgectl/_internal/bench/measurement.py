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
    """In microseconds, of counts by nanoseconds. A lost request counts as endless."""
    if not 0 <= percent <= 100:
        raise ValueError(f"a percentile is from 0 to 100, not {percent}")
    left = max(1, math.ceil(round((sum(histogram.values()) + lost) * percent / 100, 6)))
    for ns in sorted(histogram):
        if (left := left - histogram[ns]) <= 0:
            return ns / 1000
    return math.inf


def show(value: float | None, unit: str = "") -> str:
    """To three digits or more. None is how JSON has an endless time."""
    if value is None or not math.isfinite(value):
        return "lost" if unit == "us" else "none"
    if unit == "B":
        return units.show_size(round(value))
    if unit == "us":
        value, unit = (value / 1000, "ms") if value >= 1000 else (value, "µs")
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}{'' if unit[:1] in '/%' else ' '}{unit}"


def divide(one: float, other: float) -> float:
    return one / other if other else math.inf if one else math.nan


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Measurement:
    """Its `unit` is `us` for a time, `/s` for a rate and `B` for memory."""

    name: str
    unit: str
    rounds: list[float]  # each round's value, which for a latency is its median
    subject: str = ""
    lost: int = 0
    generator_limited: bool = False  # so the server may be better than this
    note: str = ""
    histogram: dict[int, int] = field(default_factory=dict, repr=False)  # counts by nanoseconds
    axis: str = ""  # for a point on a curve: what varies, and its value here
    at: float = 0

    @property
    def value(self) -> float:
        """The median of the rounds."""
        return statistics.median(self.rounds)

    def percentile(self, percent: float) -> float:
        """In microseconds, over all rounds. A lost request counts as endless."""
        if not self._is_latency():
            raise ValueError(f"{self.name} is one number, so it has no percentiles")
        return percentile(self.histogram, self.lost, percent)

    def assert_at_most(self, limit: str | float, *, percentile: float | None = None) -> None:
        """`limit` is text such as `2ms` or `200KiB`, or a number in this one's unit."""
        __tracebackhide__ = True
        if not self._at(percentile) <= (bound := self._read(limit)):
            raise self._failure(percentile, f"over {show(bound, self.unit)}")

    def assert_at_least(self, limit: str | float, *, percentile: float | None = None) -> None:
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
        """Of this one to the baseline, which must not itself have lost that percentile."""
        __tracebackhide__ = True
        if at_most is None and at_least is None:
            raise ValueError("give `at_most` or `at_least`")
        if baseline.unit != self.unit:
            raise ValueError(f"{self.name} and {baseline.name} have different units")
        if not 0 < (theirs := baseline._at(percentile)) < math.inf:
            raise baseline._failure(percentile, "no baseline to compare with")
        ratio = self._at(percentile) / theirs
        found = f"{ratio:.2f} times {baseline.subject}'s {show(theirs, self.unit)}"
        if at_most is not None and ratio > at_most:
            raise self._failure(percentile, f"{found}, and so over {at_most} times")
        if at_least is not None and ratio < at_least:
            raise self._failure(percentile, f"{found}, and so under {at_least} times")

    def _is_latency(self) -> bool:
        return self.unit == "us" and bool(self.histogram or self.lost)

    def _at(self, percent: float | None) -> float:
        return self.value if percent is None else self.percentile(percent)

    def _read(self, limit: str | float) -> float:
        if not isinstance(limit, str):
            return limit
        if self.unit == "us":
            return units.duration_ns(limit) / 1000
        return (
            units.size_bytes(limit) if self.unit == "B" else units.count(limit.removesuffix("/s"))
        )

    def _failure(self, percent: float | None, verdict: str) -> AssertionError:
        what = self.name if percent is None else f"p{percent:g} of {self.name}"
        lines = [
            f"{self.subject}: {what} is {show(self._at(percent), self.unit)}, which is {verdict}"
        ]
        lines += [f"{self.lost} requests were lost."] * bool(self.lost)
        lines += [
            "The load generator was the limit, so the server may be better."
        ] * self.generator_limited
        return AssertionError("\n".join(filter(None, [*lines, self.note])))


def merged(one: Measurement, other: Measurement) -> Measurement:
    """Two rounds of the same."""
    return replace(
        other,
        rounds=one.rounds + other.rounds,
        lost=one.lost + other.lost,
        generator_limited=one.generator_limited or other.generator_limited,
        histogram=dict(Counter(one.histogram) + Counter(other.histogram)),
    )


def as_json(it: Measurement) -> dict[str, Any]:
    percentiles = PERCENTILES if it._is_latency() else ()
    return vars(it) | {
        "value": finite(it.value),
        "rounds": list(map(finite, it.rounds)),
        "percentiles": {f"{percent:g}": finite(it.percentile(percent)) for percent in percentiles},
        "histogram": sorted(map(list, it.histogram.items())),
    }
