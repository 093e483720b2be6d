"""A whole run as JSON: every result, with the date and the machine.

`edgectl bench --json` prints a run. pytest can save one, and compare a later run with it.
"""

import datetime
import importlib.metadata
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from edgectl._internal.bench.measurement import divide, show
from edgectl._internal.bench.results import Figure
from edgectl._internal.errors import Mistake

Json = dict[str, Any]

_MAX_SIZE = 64 << 20
# Figures in other units are not compared.
_LESS_IS_BETTER = {"ns", "us", "ms", "s", "B"}
_MORE_IS_BETTER = {"/s", "Gb/s"}


def _machine() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo").read_text()
    models = re.findall(r"model name\s*: (.*)", cpu_info)
    memory_kib = int(re.findall(r"MemTotal:\s*(\d+)", Path("/proc/meminfo").read_text())[0])
    mitigations = []
    for path in sorted(Path("/sys/devices/system/cpu/vulnerabilities").glob("*")):
        mitigations += re.findall(r"^Mitigation: ([^;\n]*)", path.read_text())
    return {
        "processor": models[0] if models else platform.machine(),
        "processors": str(len(os.sched_getaffinity(0))),
        "virtual": "yes" if " hypervisor" in cpu_info else "no",
        "memory": show(memory_kib << 10, "B"),
        "kernel": f"Linux {platform.release()}",
        "mitigations": "; ".join(dict.fromkeys(mitigations)),
        "edgectl": importlib.metadata.version("edgectl"),
    }


def of(results: list[Json]) -> Json:
    """Makes a run of these results, dated now."""
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"format": 1, "date": date, "machine": _machine(), "results": results}


class _Measurement(BaseModel):
    subject: str
    name: str
    at: float
    value: float | None


class _Results(BaseModel):
    name: str
    measurements: list[_Measurement]


class _Run(BaseModel):
    format: Literal[1]
    results: list[_Results]


class Comparison(NamedTuple):
    text: str  # a figure's value, and its value in the saved run
    times_as_bad: float | None  # None if the saved run lacks the figure


class Saved:
    """An earlier run, read from the file that --edgectl-save wrote."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                run = _Run.model_validate_json(file.read(_MAX_SIZE).decode("utf-8-sig"))
        except OSError as error:
            raise Mistake(f"cannot read it: {error.strerror}", where=str(path)) from None
        except ValueError as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            if first and first["loc"] == ("format",) and first["type"] == "literal_error":
                cause = f"it is a run of format {first['input']!r}"
                raise Mistake(cause, where=str(path), fix="Upgrade edgectl.") from None
            fix = f"Make one with --edgectl-save. It is UTF-8, of {_MAX_SIZE >> 20} MiB at most."
            raise Mistake("it is not a saved run", where=str(path), fix=fix) from None
        self._values = {
            (results.name, Figure(saved.subject, saved.name, saved.at)): saved.value
            for results in run.results
            for saved in results.measurements
        }

    def compare(self, results: Json) -> Iterator[Comparison]:
        """Compares one test's figures with the saved ones, except for points on curves."""
        for measurement in results["measurements"]:
            unit = measurement["unit"]
            if measurement["axis"] or unit not in _LESS_IS_BETTER | _MORE_IS_BETTER:
                continue
            figure = Figure(measurement["subject"], measurement["name"], measurement["at"])
            now = math.inf if measurement["value"] is None else measurement["value"]
            then = self._values.get((results["name"], figure))
            text = f"{figure.subject}: {figure.name} is {show(now, unit)}"
            if then is None:
                yield Comparison(f"{text}, and the saved run has no such figure", None)
            else:
                times_as_bad = divide(now, then) if unit in _LESS_IS_BETTER else divide(then, now)
                yield Comparison(f"{text}, and was {show(then, unit)}", times_as_bad)
