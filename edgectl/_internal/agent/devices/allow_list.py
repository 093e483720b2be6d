"""The UDP addresses to which a hub may send for a device."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple, Self

from edgectl._internal.agent import settings
from edgectl._internal.config import traffic
from edgectl._internal.errors import shown


class Address(NamedTuple):
    ip: IPv4Address | IPv6Address
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> Self:
        ip = ip_address(host.partition("%")[0])
        return cls(ip.ipv4_mapped or ip if isinstance(ip, IPv6Address) else ip, port)

    @classmethod
    def parse(cls, text: str) -> Self:
        found = cls.of(*settings.endpoint(text))
        if found.ip.is_multicast or found.ip.is_unspecified or "%" in text:
            raise ValueError(f"{shown(text)} cannot be a device's\nUse a plain unicast address.")
        return found

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.ip.version == 6 else f"{self.ip}:{self.port}"

    def is_within(self, ranges: list[str]) -> bool:
        """`ranges` are as `read_range` gives them."""
        parts = (it.rpartition(":") for it in ranges)
        return any(
            self.ip in ip_network(prefix.strip("[]")) and low <= self.port <= high
            for prefix, _, ports in parts
            for low, high in traffic.ports(ports)
        )


def read_range(text: str) -> str:
    """PREFIX, PREFIX:PORTS or [PREFIX]:PORTS."""
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([^:]+))?", text.strip())
    prefix = traffic.prefix(found[1] or found[2] if found else text)
    ports = traffic.show_ranges(traffic.ports((found and found[3]) or "1-65535"))
    return f"[{prefix}]:{ports}" if prefix.version == 6 else f"{prefix}:{ports}"
