"""Collects what one test or one command has measured, and the targets for those figures."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from edgectl._internal.bench.measurement import Measurement, as_json, divide, finite, merged

Server = TypeVar("Server")


class Figure(NamedTuple):
    """The fields of a `Measurement` that say what was measured. Rounds of one figure merge."""

    subject: str
    name: str
    at: float


@dataclass
class Results:
    name: str
    about: str = ""
    measurements: dict[Figure, Measurement] = field(default_factory=dict)
    targets: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, measurement: Measurement) -> Measurement:
        """Records a measurement. Returns it merged with any earlier rounds of its figure."""
        figure = Figure(measurement.subject, measurement.name, measurement.at)
        if figure in self.measurements:
            measurement = merged(self.measurements[figure], measurement)
        self.measurements[figure] = measurement
        return measurement

    def in_turns(
        self,
        servers: Mapping[str, Callable[[], AbstractContextManager[Server]]],
        measure: Callable[[Server], Iterable[Measurement]],
        rounds: int,
    ) -> None:
        """Starts and measures every server in each round, so that a slow minute slows them all."""
        for _ in range(rounds):
            for name, start in servers.items():
                with start() as server:
                    for measurement in measure(server):
                        self.add(replace(measurement, subject=name))

    def get(self, subject: str, name: str, at: float = 0) -> Measurement:
        return self.measurements[Figure(subject, name, at)]

    def ratio(self, subject: str, peer: str, name: str, at: float = 0) -> float:
        return divide(self.get(subject, name, at).value, self.get(peer, name, at).value)

    def target(
        self,
        what: str,
        value: float,
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Records for the report whether `value` is within bounds. A miss fails no test."""
        is_met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
        bounds = {"at_most": at_most, "at_least": at_least}
        self.targets.append({"what": what, "value": finite(value), "is_met": is_met, **bounds})

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"measurements": list(map(as_json, self.measurements.values()))}
