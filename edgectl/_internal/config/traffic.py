"""Reads ports, protocols, VLANs and IP prefixes, as in `match` and in a firewall's rules.

A reader with a plural name takes one value, several with commas between them, or a list. A
ValueError has the cause on its first line and the fix on its second.
"""

import ipaddress
import re
import socket
from typing import NamedTuple, TypeAlias

from edgectl._internal.config import fields
from edgectl._internal.errors import shown, suggest


class Range(NamedTuple):
    """A range of numbers that includes both ends."""

    low: int
    high: int


Prefix: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

PROTOCOLS = {"tcp": [6], "udp": [17], "icmp": [1, 58], "gre": [47], "esp": [50], "sctp": [132]}
MAX_PROTOCOL = 255
_MAX_VLAN = 4095
WITH_PORTS = [Range(6, 6), Range(17, 17)]  # TCP and UDP
_USUAL_PREFIX = re.compile(r"([0-9a-f.:]+)(?:/([0-9]{1,3}))?")


def _words(value: object, most: int = fields.MAX_LIST) -> list[str]:
    """Splits a value or a list at its commas, into 1 to `most` words in lower case."""
    items = value if isinstance(value, list) else [value]
    words = [word.strip().lower() for item in items for word in fields.text(item).split(",")]
    if not 1 <= len(words) <= most:
        raise ValueError(f"it has {len(words)} entries\nGive it 1 to {most}.")
    return words


def _ranges(value: object, what: str, highest: int) -> list[Range]:
    def read(word: str) -> Range:
        # U+2013 is the en dash, which a pasted range may have.
        if match := re.fullmatch(r"([0-9]{1,9})(?:\s*[-\u2013]\s*([0-9]{1,9}))?", word):
            low = int(match[1])
            high = int(match[2] or match[1])
            if low <= high <= highest:
                return Range(low, high)
        fix = f"Write a number up to {highest}, or a range like `100-200`."
        raise ValueError(f"{shown(word)} is not a {what}\n{fix}")

    return [read(word) for word in _words(value)]


def show_ranges(ranges: list[Range]) -> str:
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)


def ports(value: object) -> list[Range]:
    return _ranges(value, "port", fields.MAX_PORT)


def vlans(value: object) -> list[Range]:
    return _ranges(value, "VLAN", _MAX_VLAN)


def protocols(value: object) -> list[Range]:
    """Reads protocols' names or numbers, each as a range of one number."""
    numbers: list[int] = []
    for word in _words(value, len(PROTOCOLS) * 4):
        is_number = re.fullmatch("[0-9]{1,3}", word) and int(word) <= MAX_PROTOCOL
        if not is_number and word not in PROTOCOLS:
            raise ValueError(f"{shown(word)} is not a protocol\n{suggest(word, PROTOCOLS)}")
        numbers += PROTOCOLS.get(word) or [int(word)]
    return [Range(number, number) for number in dict.fromkeys(numbers)]


def with_ports(given: list[Range]) -> list[Range]:
    """The protocols of a rule that names a port: those given, or else both TCP and UDP."""
    if not set(given) <= set(WITH_PORTS):
        raise ValueError(
            "only `tcp` and `udp` have ports\nGive the other protocols a rule of their own."
        )
    return given or WITH_PORTS


def _usual_prefix(word: str) -> Prefix | None:
    """Reads a valid prefix in its usual spelling, and leaves anything else to `ipaddress`.

    This is several times as fast as that module, which matters in a file of 100,000 subscribers.
    """
    match = _USUAL_PREFIX.fullmatch(word)
    if not match:
        return None
    try:
        if ":" not in word:
            address = socket.inet_pton(socket.AF_INET, match[1])
            return ipaddress.IPv4Network((address, int(match[2] or 32)))
        address = socket.inet_pton(socket.AF_INET6, match[1])
        if any(address[:10]):  # an address that starts with ten zero bytes may be IPv4-mapped
            return ipaddress.IPv6Network((address, int(match[2] or 128)))
    except (OSError, ValueError):
        pass
    return None


def prefix(word: str) -> Prefix:
    """Reads an IP prefix. An address alone is a prefix of full length."""
    if usual := _usual_prefix(word):
        return usual
    try:
        interface = ipaddress.ip_interface(re.sub(r"\s*/\s*", "/", word.strip()))
    except ValueError:
        fix = "Write it like `198.18.0.0/24`, `198.18.0.7` or `2001:db8::/48`."
        raise ValueError(f"{shown(word)} is not an IP prefix\n{fix}") from None
    if "%" in word or (interface.version == 6 and interface.ipv4_mapped):
        raise ValueError(
            f"{shown(word)} is not a plain prefix\nWrite IPv4 as such, and leave out any zone."
        )
    if interface.ip != interface.network.network_address:
        fix = f"Write `{interface.network}` for the network, or `{interface.ip}` for one address."
        raise ValueError(f"{shown(word)} has bits set after its length\n{fix}")
    return interface.network


def prefixes(value: object, most: int = fields.MAX_LIST) -> list[Prefix]:
    return [prefix(word) for word in _words(value, most)]
