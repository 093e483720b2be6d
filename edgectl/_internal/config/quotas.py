"""Reads the operator's file of quotas, which limits what each tenant may use on a host."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from edgectl._internal.config import fields, units
from edgectl._internal.config.document import Document, Limits
from edgectl._internal.config.model import Section, validate

_FILE = Limits(
    1 << 20,
    100_000,
    "Quotas go under `every_tenant`, or under a name in `tenants`.",
    "Put what tenants have in common under `every_tenant`.",
)


class _BoundsOrNone(fields.Bounds):
    """Accepts `none` and `unlimited` too, as None."""

    def __call__(self, value: object) -> int | None:
        if isinstance(value, str) and value.strip().lower() in ("none", "unlimited"):
            return None
        return super().__call__(value)


def _limit(
    read: Callable[[object], int], low: int, high: int, show: Callable[[int], str] = str
) -> BeforeValidator:
    """As `fields.bounded`, for a quota that may be lifted."""
    return BeforeValidator(_BoundsOrNone(read, low, high, show))


def _per_second(value: object) -> int:
    """Reads a count that may end in `/s` or `per second`."""
    if isinstance(value, str):
        value = re.sub(r"(?i)(/ ?|per )s(ec(ond)?)?\s*$", "", value)
    return units.count(value)


Memory = Annotated[int | None, _limit(units.size_bytes, 1 << 20, 1 << 50, units.show_size)]
Rate = Annotated[int | None, _limit(_per_second, 1, 10**8)]
Time = Annotated[
    int | None, _limit(units.duration_ns, units.MILLISECOND, 60 * units.SECOND, units.show_duration)
]
StartTime = Annotated[
    int | None,
    _limit(units.duration_ns, units.MILLISECOND, 600 * units.SECOND, units.show_duration),
]


class Quota(Section):
    example = "acme: {memory: 256MiB, instances: 1000}"

    cpu_share: Annotated[int, fields.bounded(units.count, 1, 10_000)] = 1
    memory: Memory = None
    instances: Annotated[int | None, _limit(units.count, 1, 10**8)] = None
    connections: Annotated[int | None, _limit(units.count, 1, 10**8)] = None
    packets: Rate = None
    new_clients: Rate = None
    new_clients_per_source: Rate = None
    log_lines: Annotated[int | None, _limit(_per_second, 0, 10**6)] = None
    ledger_writes: Rate = None
    access_logs: Annotated[
        int | None, _limit(units.size_bytes, 8 << 20, 1 << 50, units.show_size)
    ] = 1 << 30
    storage: Annotated[int | None, _limit(units.size_bytes, 0, 1 << 50, units.show_size)] = None
    min_deadline: Time = None
    max_cpu_limit: Time = None
    max_start_timeout: StartTime = None


def _by_name(value: object) -> object:
    if not isinstance(value, dict):
        raise ValueError(f"it must be a map of tenants' names\nWrite each like `{Quota.example}`.")
    return {fields.name(name): each for name, each in value.items()}


class Quotas(Section):
    example = f"tenants: {{{Quota.example}}}"

    memory: Memory = None
    every_tenant: Quota = Quota.model_construct()
    tenants: Annotated[dict[str, Quota], BeforeValidator(_by_name)] = Field(default_factory=dict)


def read(path: Path) -> dict[str, Any]:
    """Returns the quotas as the JSON that `edged` takes, with each tenant's filled in."""
    file = validate(Quotas, Document(path, _FILE))
    default = file.every_tenant.model_dump()
    tenants = {
        name: default | quota.model_dump(exclude_unset=True) for name, quota in file.tenants.items()
    }
    return {"memory": file.memory, "default": default, "tenants": tenants}
