"""Durations, sizes and counts, as people type them."""

import re
from decimal import Decimal

from edgectl._internal.errors import shown

MILLISECOND = 10**6
SECOND = 10**9
DAY = 86_400 * SECOND


def _table(*rows: tuple[int, str]) -> dict[str, int]:
    return {name: factor for factor, names in rows for name in names.split(",")}


_DURATIONS = _table(
    (1, "ns"),
    (1000, "us,µs,μs,usec,microsecond,microseconds"),
    (MILLISECOND, "ms,msec,msecs,millisecond,milliseconds"),
    (SECOND, "s,sec,secs,second,seconds"),
    (60 * SECOND, "m,min,mins,minute,minutes"),
    (3600 * SECOND, "h,hr,hrs,hour,hours"),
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

# A comma is only taken between thousands of a count or of bytes: `1,500s` could mean two things.
_NUMBER = r"([0-9][0-9_]{0,23}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})"
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([,\s][0-9]{3}){1,4}")


def _amount(value: object, units: dict[str, int], example: str) -> Decimal:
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
    """Also takes a sum, such as `1m30s`."""
    parts: list[object] = [value]
    if isinstance(value, str) and len(value) < 64:
        parts = list(re.split(r"(?<=[a-zA-Z])\s*(?=[0-9])", value))
    return int(sum(_amount(part, _DURATIONS, "`30s` or `10 ms`") for part in parts))


def size_bytes(value: object) -> int:
    return int(_amount(value, _SIZES, "`64KiB` or `2 MiB`"))


def rate_bits(value: str) -> int:
    """A second. `Bps` could mean bytes, so it is refused."""
    if "Bp" in value:
        raise ValueError(f"{shown(value)} could be bits or bytes\nWrite it like `10Mbit`.")
    rate = int(
        _amount(
            re.sub(r"(?i)(?<=bit)s?(/s(ec)?)?\s*$", "", value), _RATES, "`10Mbit` or `500 kbit/s`"
        )
    )
    if not 1000 <= rate <= 10**12:
        raise ValueError(
            f"{shown(value)} is out of range\nChoose from 1kbit to 1000Gbit, or `none`."
        )
    return rate


def count(value: object) -> int:
    amount = _amount(value, _COUNTS, "`4096`")
    if amount != int(amount):
        raise ValueError(f"{shown(value)} is not a whole number\nWrite it like `4096`.")
    return int(amount)


def show_size(size: int) -> str:
    for factor, unit in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= factor:
            return f"{size / factor:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def show_duration(ns: int) -> str:
    units = (
        (DAY, "d"),
        (3600 * SECOND, "h"),
        (SECOND, "s"),
        (MILLISECOND, "ms"),
        (1000, "us"),
        (1, "ns"),
    )
    return (
        next(f"{ns // factor}{unit}" for factor, unit in units if ns % factor == 0) if ns else "0s"
    )
