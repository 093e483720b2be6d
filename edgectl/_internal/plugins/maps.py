"""Converts the keys and values of a plugin's maps between an operator's text and bytes.

The `edge_` types are those of libs/lookup/edge_lookup.h. The host takes and gives bytes as hex.
"""

import ipaddress
import re
import struct
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from edgectl._internal.config import fields, traffic
from edgectl._internal.config.document import Limits
from edgectl._internal.daemon_protocol import HexKey, HexValue, MapEdit, MapEntry
from edgectl._internal.errors import Mistake, shown, suggest
from edgectl._internal.plugins.compiler import FIRST_CHAIN

Side = Literal["key", "value"]

KINDS = {1: "hash", 2: "array", 11: "prefixes"}  # by the kernel's BPF_MAP_TYPE_ number
_ACTIONS = ["rules", "pass", "drop", "broadcast"]  # the verdicts from 0 that are not chains
_INTEGER_TYPE = re.compile(
    r"(u?)int(8|16|32|64)_t|(unsigned)?\s*\b(char|short|int|long|long long)|unsigned"
)
_LIMITS = Limits(
    32 << 20,
    2_000_000,
    "Write a line like `KEY: VALUE` for each entry.",
    "Split it, and load each part.",
)
# A map holds an IPv4 address as ::ffff:a.b.c.d, which makes an IPv4 prefix 96 bits longer.
_IPV4_MAPPED = 0xFFFF << 32
_IPV4_MAPPED_BITS = 96


class Map:
    """One of a plugin's maps: reads and shows its entries, and makes the changes that edit it."""

    def __init__(self, maps: list[dict[str, Any]], name: str, chains: list[dict[str, Any]]) -> None:
        """Picks the map `name` from the plugin's `maps`. A verdict may name the host's `chains`."""
        names = [shape["name"] for shape in maps]
        if name not in names:
            raise Mistake(
                f"the plugin has no map {shown(name)}", fix=suggest(name, names) if names else ""
            )
        self.shape = maps[names.index(name)]

        by_verdict = {FIRST_CHAIN + chain["number"]: chain for chain in chains}
        self._verdict_names = dict(enumerate(_ACTIONS))
        for verdict, chain in by_verdict.items():
            self._verdict_names[verdict] = f"{chain['tenant']}/{chain['name']}"

        # A chain's name will do without its tenant, unless another chain or an action has it too.
        name_counts = Counter(chain["name"] for chain in chains)
        self._verdicts = {
            chain["name"]: verdict
            for verdict, chain in by_verdict.items()
            if name_counts[chain["name"]] == 1
        }
        self._verdicts |= {word: verdict for verdict, word in self._verdict_names.items()}
        for ambiguous in name_counts.keys() & _ACTIONS:
            del self._verdicts[ambiguous]

    def _verdict(self, word: str) -> bytes:
        number = self._verdicts.get(word, self._verdicts.get(word.lower()))
        if number is None:
            raise ValueError(
                f"{shown(word)} is not one verdict or chain\n{suggest(word, self._verdicts)}"
            )
        return struct.pack("<I", number)

    def read(self, side: Side, word: str) -> str:
        """Parses a key or a value into its bytes, in hexadecimal. Raises ValueError."""
        c_type, size = self.shape[f"{side}_type"], self.shape[f"{side}_size"]
        word = word.strip()
        if c_type == "edge_verdict":
            return self._verdict(word).hex()
        if c_type == "edge_target":  # VERDICT or VERDICT:NUMBER
            verdict, _, number = word.partition(":")
            packed = self._verdict(verdict.strip())
            return (packed + _integer(number.strip() or "0", 4, signed=False)).hex()
        if c_type in ("edge_prefix", "edge_address"):
            prefix = traffic.prefix(word)
            if c_type == "edge_address" and prefix.num_addresses > 1:
                raise ValueError(f"{shown(word)} is not one address\nLeave out the length.")
            address, length = int(prefix.network_address), prefix.prefixlen
            if prefix.version == 4:
                address |= _IPV4_MAPPED
                length += _IPV4_MAPPED_BITS
            # An edge_prefix is a length and an address. An edge_address is the end of that.
            return (struct.pack("<I", length) + address.to_bytes(16))[-size:].hex()
        if _INTEGER_TYPE.fullmatch(c_type):
            return _integer(word, size, signed=not c_type.startswith("u")).hex()
        digits = re.sub(r"[-:.\s]", "", word.lower())
        if len(digits) != 2 * size or not re.fullmatch("[0-9a-f]*", digits):
            if c_type == "edge_mac":
                fix = "Write it like `02:00:00:00:00:01`."
            else:
                fix = f"Write its {size} bytes in hexadecimal."
            raise ValueError(f"{shown(word)} does not fit `{c_type}`\n{fix}")
        return digits

    def show(self, side: Side, digits: str) -> str:
        """The inverse of `read`: a key's or a value's bytes as an operator would write them."""
        c_type = self.shape[f"{side}_type"]
        data = bytes.fromhex(digits)
        if c_type in ("edge_verdict", "edge_target"):
            verdict = int.from_bytes(data[:4], "little")
            number = int.from_bytes(data[4:8], "little")
            name = self._verdict_names.get(verdict, str(verdict))
            return f"{name}:{number}" if number else name
        if c_type in ("edge_prefix", "edge_address"):
            address = ipaddress.IPv6Address(data[-16:])
            text = str(address.ipv4_mapped or address)
            if c_type == "edge_address":
                return text
            length = int.from_bytes(data[:4], "little")
            if address.ipv4_mapped:
                length -= _IPV4_MAPPED_BITS
            return f"{text}/{length}"
        if _INTEGER_TYPE.fullmatch(c_type):
            return str(int.from_bytes(data, "little", signed=not c_type.startswith("u")))
        return data.hex(":") if c_type == "edge_mac" else digits

    def _change(
        self, *, replace: bool, remove: list[HexKey], entries: list[MapEntry]
    ) -> dict[str, Any]:
        """A steering change, for `Api.steer`."""
        edit = MapEdit(name=self.shape["name"], replace=replace, remove=remove, set=entries)
        return {"map": edit}

    def set_entry(self, key: HexKey, value: HexValue) -> dict[str, Any]:
        """The change that adds or replaces one entry."""
        return self._change(replace=False, remove=[], entries=[(key, value)])

    def remove_entry(self, key: HexKey) -> dict[str, Any]:
        """The change that removes one entry."""
        return self._change(replace=False, remove=[key], entries=[])

    def load(self, path: Path) -> dict[str, Any]:
        """The change that replaces all of the map's entries with those in a file."""
        from edgectl._internal.config import bulk_document  # not needed to edit one entry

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
        return self._change(replace=True, remove=[], entries=list(entries.items()))


def _integer(word: str, size: int, *, signed: bool) -> bytes:
    """Parses a decimal or hexadecimal number into `size` little-endian bytes."""
    try:
        return int(word, 16 if "x" in word.lower() else 10).to_bytes(size, "little", signed=signed)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{shown(word)} is not a whole number of {8 * size} bits\nWrite it like `80`."
        ) from None
