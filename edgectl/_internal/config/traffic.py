"""The words for kinds of traffic, in `match` and in a firewall's rules.

Each reader takes one value, several with commas between them, or a list. A ValueError's second line
is its fix.
"""

import ipaddress
import re
import socket
from typing import TypeAlias

from edgectl._internal.config import fields
from edgectl._internal.errors import shown, suggest

Range: TypeAlias = tuple[int, int]
Prefix: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

PROTOCOLS = {"tcp": [6], "udp": [17], "icmp": [1, 58], "gre": [47], "esp": [50], "sctp": [132]}
WITH_PORTS = [(6, 6), (17, 17)]
_USUAL_PREFIX = re.compile(r"([0-9a-f.:]+)(?:/([0-9]{1,3}))?")


def _words(value: object, most: int = fields.MAX_LIST) -> list[str]:
    items = value if isinstance(value, list) else [value]
    words = [word.strip().lower() for item in items for word in fields.text(item).split(",")]
    if not 1 <= len(words) <= most:
        raise ValueError(f"it has {len(words)} entries\nGive it 1 to {most}.")
    return words


def _ranges(value: object, what: str, high: int) -> list[Range]:
    def read(word: str) -> Range:
        found = re.fullmatch(r"([0-9]{1,9})(?:\s*[-\u2013]\s*([0-9]{1,9}))?", word)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= high:
            fix = f"Write a number up to {high}, or a range like `100-200`."
            raise ValueError(f"{shown(word)} is not a {what}\n{fix}")
        return int(found[1]), int(found[2] or found[1])

    return [read(word) for word in _words(value)]


def show_ranges(ranges: list[Range]) -> str:
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)


def ports(value: object) -> list[Range]:
    return _ranges(value, "port", 65535)


def vlans(value: object) -> list[Range]:
    return _ranges(value, "VLAN", 4095)


def protocols(value: object) -> list[Range]:
    numbers: list[int] = []
    for word in _words(value, len(PROTOCOLS) * 4):
        is_number = re.fullmatch("[0-9]{1,3}", word) and int(word) < 256
        if not is_number and word not in PROTOCOLS:
            raise ValueError(f"{shown(word)} is not a protocol\n{suggest(word, PROTOCOLS)}")
        numbers += PROTOCOLS.get(word) or [int(word)]
    return [(number, number) for number in dict.fromkeys(numbers)]


def with_ports(given: list[Range]) -> list[Range]:
    """The protocols of a rule that names a port."""
    if not set(given) <= set(WITH_PORTS):
        raise ValueError(
            "only `tcp` and `udp` have ports\nGive the other protocols a rule of their own."
        )
    return given or WITH_PORTS


def _usual_prefix(word: str) -> Prefix | None:
    """Several times as fast as `ipaddress` reads text, which counts in a file of 100,000."""
    found = _USUAL_PREFIX.fullmatch(word)
    try:
        if found and ":" not in word:
            address = socket.inet_pton(socket.AF_INET, found[1])
            return ipaddress.IPv4Network((address, int(found[2] or 32)))
        if found and any((address := socket.inet_pton(socket.AF_INET6, found[1]))[:10]):
            return ipaddress.IPv6Network((address, int(found[2] or 128)))
    except (OSError, ValueError):
        pass
    return None


def prefix(word: str) -> Prefix:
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
