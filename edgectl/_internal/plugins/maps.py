"""The keys and values of a plugin's maps, between an operator's text and the plugin's bytes."""

import ipaddress
import re
import struct
from pathlib import Path
from typing import Any

from edgectl._internal.config import fields, traffic
from edgectl._internal.config.document import Limits
from edgectl._internal.errors import Mistake, shown, suggest
from edgectl._internal.plugins.compiler import FIRST_CHAIN

KINDS = {1: "hash", 2: "array", 11: "prefixes"}
_VERDICTS = ["rules", "pass", "drop", "broadcast"]
_NUMBER = re.compile(
    r"(u?)int(8|16|32|64)_t|(unsigned)?\s*\b(char|short|int|long|long long)|unsigned"
)
_LIMITS = Limits(
    32 << 20,
    2_000_000,
    "Write a line like `KEY: VALUE` for each entry.",
    "Split it, and load each part.",
)
_MAPPED = 0xFFFF << 32


class Map:
    """`chains` are the host's."""

    def __init__(self, maps: list[dict[str, Any]], name: str, chains: list[dict[str, Any]]) -> None:
        names = [shape["name"] for shape in maps]
        if name not in names:
            raise Mistake(
                f"the plugin has no map {shown(name)}", fix=suggest(name, names) if names else ""
            )
        self.shape = maps[names.index(name)]
        self._names = dict(enumerate(_VERDICTS))
        numbered = {FIRST_CHAIN + it["number"]: it for it in chains}
        self._names |= {n: f"{it['tenant']}/{it['name']}" for n, it in numbered.items()}
        short = [it["name"] for it in chains]
        self._numbers = {
            it["name"]: n for n, it in numbered.items() if short.count(it["name"]) == 1
        }
        self._numbers |= {word: number for number, word in self._names.items()}
        self._numbers = {
            word: n for word, n in self._numbers.items() if word not in {*short} & {*_VERDICTS}
        }

    def _verdict(self, word: str) -> bytes:
        number = self._numbers.get(word, self._numbers.get(word.lower()))
        if number is None:
            raise ValueError(
                f"{shown(word)} is not one verdict or chain\n{suggest(word, self._numbers)}"
            )
        return struct.pack("<I", number)

    def read(self, side: str, word: str) -> str:
        """The bytes of a `key` or a `value`, in hexadecimal."""
        kind, size, word = self.shape[f"{side}_type"], self.shape[f"{side}_size"], word.strip()
        if kind == "edge_verdict":
            return self._verdict(word).hex()
        if kind == "edge_target":
            verdict, _, number = word.partition(":")
            return (
                self._verdict(verdict.strip()) + _whole(number.strip() or "0", 4, signed=False)
            ).hex()
        if kind in ("edge_prefix", "edge_address"):
            prefix = traffic.prefix(word)
            if kind == "edge_address" and prefix.num_addresses > 1:
                raise ValueError(f"{shown(word)} is not one address\nLeave out the length.")
            address = int(prefix.network_address) | _MAPPED * (prefix.version == 4)
            length = struct.pack("<I", prefix.prefixlen + 128 - prefix.max_prefixlen)
            return (length + address.to_bytes(16))[-size:].hex()
        if _NUMBER.fullmatch(kind):
            return _whole(word, size, signed=not kind.startswith("u")).hex()
        digits = re.sub(r"[-:.\s]", "", word.lower())
        if not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", digits):
            fix = (
                "Write it like `02:00:00:00:00:01`."
                if kind == "edge_mac"
                else f"Write its {size} bytes in hexadecimal."
            )
            raise ValueError(f"{shown(word)} does not fit `{kind}`\n{fix}")
        return digits

    def show(self, side: str, digits: str) -> str:
        kind, data = self.shape[f"{side}_type"], bytes.fromhex(digits)
        first, second = (int.from_bytes(part, "little") for part in (data[:4], data[4:8]))
        if kind in ("edge_verdict", "edge_target"):
            return self._names.get(first, str(first)) + (f":{second}" if second else "")
        if kind in ("edge_prefix", "edge_address"):
            address = ipaddress.IPv6Address(data[-16:])
            length = f"/{first - 96 * bool(address.ipv4_mapped)}" * (kind == "edge_prefix")
            return f"{address.ipv4_mapped or address}{length}"
        if _NUMBER.fullmatch(kind):
            return str(int.from_bytes(data, "little", signed=not kind.startswith("u")))
        return data.hex(":") if kind == "edge_mac" else digits

    def change(self, *, replace: bool = False, **edits: list[Any]) -> dict[str, Any]:
        return {
            "map": {"name": self.shape["name"], "replace": replace, "remove": [], "set": []} | edits
        }

    def load(self, path: Path) -> dict[str, Any]:
        """The change that makes the map what a file says."""
        from edgectl._internal.config import (
            bulk_document,  # the edit of one entry has no need of it
        )

        document = bulk_document.read(path, _LIMITS)
        if not isinstance(document.value, dict):
            raise Mistake("it must be a map", where=document.where(()), fix=_LIMITS.content)
        entries = {}
        for key, value in document.value.items():
            try:
                if (digits := self.read("key", key)) in entries:
                    raise ValueError(f"{shown(key)} is given twice\nRemove one of the two.")
                entries[digits] = self.read("value", fields.text(value))
            except ValueError as error:
                raise Mistake.of(error, document.where((key,))) from None
        return self.change(replace=True, set=list(entries.items()))


def _whole(word: str, size: int, *, signed: bool) -> bytes:
    try:
        return int(word, 16 if "x" in word.lower() else 10).to_bytes(size, "little", signed=signed)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{shown(word)} is not a whole number of {8 * size} bits\nWrite it like `80`."
        ) from None
