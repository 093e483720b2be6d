"""Reads and shows durations, sizes, rates and counts, in the forms that people type.

A duration is held in nanoseconds. A reader raises ValueError with the cause on its first line and
the fix on its second.
"""

import re
from decimal import Decimal

from edgectl._internal.errors import shown

MILLISECOND = 10**6
SECOND = 10**9
_HOUR = 3600 * SECOND
DAY = 86_400 * SECOND


def _table(*rows: tuple[int, str]) -> dict[str, int]:
    """Maps each spelling of a unit to its factor. The empty spelling stands for no unit."""
    return {name: factor for factor, names in rows for name in names.split(",")}


_DURATIONS = _table(
    (1, "ns"),
    (1000, "us,µs,μs,usec,microsecond,microseconds"),
    (MILLISECOND, "ms,msec,msecs,millisecond,milliseconds"),
    (SECOND, "s,sec,secs,second,seconds"),
    (60 * SECOND, "m,min,mins,minute,minutes"),
    (_HOUR, "h,hr,hrs,hour,hours"),
    (DAY, "d,day,days"),
)
_SIZES = _table(
    (1, ",b,byte,bytes"),
    (1 << 10, "k,kb,ki,kib"),
    (1 << 20, "m,mb,mi,mib"),
    (1 << 30, "g,gb,gi,gib"),
)
_RATES = _table((1, "bit,bps"), (1000, "kbit,kbps"), (10**6, "mbit,mbps"), (10**9, "gbit,gbps"))
_COUNTS = _table((1, ""), (1000, "k"), (10**6, "m"))

_MIN_RATE = 1000
_MAX_RATE = 10**12
_MAX_SUM_LENGTH = 63  # characters in a duration that has several parts

_NUMBER = r"([0-9][0-9_]{0,23}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})"
# Thousands separators are accepted only in a number with no unit, which is a count or bytes:
# `1,500s` could mean a second and a half.
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([,\s][0-9]{3}){1,4}")


def _amount(value: object, units: dict[str, int], example: str) -> Decimal:
    """Reads a number with one of these units, and multiplies it by the unit's factor."""
    if not isinstance(value, str):
        raise ValueError(f"it must be a single value\nWrite it like {example}.")
    text = value.strip().lower()
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    match = re.fullmatch(rf"{_NUMBER}\s*([^\W\d]*)", text)
    if not match or match[2] not in units:
        problem = "has no unit" if match and not match[2] else "cannot be read"
        raise ValueError(f"{shown(value)} {problem}\nWrite it like {example}.")
    if "." in match[1] and not match[2]:  # `65.536` may mean thousands
        raise ValueError(f"{shown(value)} is not a whole number\nWrite it like {example}.")
    return Decimal(match[1].replace("_", "")) * units[match[2]]


def duration_ns(value: object) -> int:
    """Reads a duration, which may be a sum such as `1m30s`."""
    parts: list[object] = [value]
    if isinstance(value, str) and len(value) <= _MAX_SUM_LENGTH:
        parts = list(re.split(r"(?<=[a-zA-Z])\s*(?=[0-9])", value))
    return int(sum(_amount(part, _DURATIONS, "`30s`, `10 ms` or `7d`") for part in parts))


def size_bytes(value: object) -> int:
    return int(_amount(value, _SIZES, "`64KiB` or `2 MiB`"))


def rate_bits(value: str) -> int:
    """Reads a rate as bits a second. `Bps` could mean bytes, so it is refused."""
    if "Bp" in value:
        raise ValueError(f"{shown(value)} could be bits or bytes\nWrite it like `10Mbit`.")
    without_per_second = re.sub(r"(?i)(?<=bit)s?(/s(ec)?)?\s*$", "", value)
    rate = int(_amount(without_per_second, _RATES, "`10Mbit` or `500 kbit/s`"))
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise ValueError(
            f"{shown(value)} is out of range\nChoose from 1kbit to 1000Gbit, or `none`."
        )
    return rate


def count(value: object) -> int:
    amount = _amount(value, _COUNTS, "`4096`")
    if amount != int(amount):
        raise ValueError(f"{shown(value)} is not a whole number\nWrite it like `4096`.")
    return int(amount)


def show_count(number: int, noun: str) -> str:
    """For example, "1 key" or "1,200 keys"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def show_size(size: int) -> str:
    for factor, unit in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= factor:
            return f"{size / factor:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def show_duration(ns: int) -> str:
    """Shows a duration exactly, in the largest of these units that divides it."""
    if ns == 0:
        return "0s"
    units = {"d": DAY, "h": _HOUR, "s": SECOND, "ms": MILLISECOND, "us": 1000, "ns": 1}
    return next(f"{ns // factor}{unit}" for unit, factor in units.items() if ns % factor == 0)
