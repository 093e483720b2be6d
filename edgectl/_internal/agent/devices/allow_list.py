"""A device's UDP address, and the allow-list of ranges to which the hub may send for it."""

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
        """From a socket's address. An IPv6 zone is dropped, and IPv4-mapped becomes IPv4."""
        ip = ip_address(host.partition("%")[0])
        if isinstance(ip, IPv6Address) and ip.ipv4_mapped:
            ip = ip.ipv4_mapped
        return cls(ip, port)

    @classmethod
    def parse(cls, text: str) -> Self:
        found = cls.of(*settings.endpoint(text))
        if found.ip.is_multicast or found.ip.is_unspecified or "%" in text:
            raise ValueError(f"{shown(text)} cannot be a device's\nUse a plain unicast address.")
        return found

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.ip.version == 6 else f"{self.ip}:{self.port}"

    def is_within(self, ranges: list[str]) -> bool:
        """Whether an allow-list has this address. Each range is a result of `read_range`."""
        for allowed in ranges:
            prefix, _, ports = allowed.rpartition(":")
            has_ip = self.ip in ip_network(prefix.strip("[]"))
            if has_ip and any(low <= self.port <= high for low, high in traffic.ports(ports)):
                return True
        return False


def read_range(text: str) -> str:
    """Reads PREFIX, PREFIX:PORTS or [PREFIX]:PORTS. Returns a canonical form, with ports."""
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([^:]+))?", text.strip())
    if found:
        prefix_text = found[1] or found[2]
        ports_text = found[3]
    else:  # an IPv6 prefix without brackets
        prefix_text = text
        ports_text = None
    prefix = traffic.prefix(prefix_text)
    ports = traffic.show_ranges(traffic.ports(ports_text or "1-65535"))
    return f"[{prefix}]:{ports}" if prefix.version == 6 else f"{prefix}:{ports}"
