"""Gives a chain's backends the names and addresses by which a program connects to them.

A program has no DNS. Each name gets a made-up address in /etc/hosts, and the Linux layer turns a
connection to that address into one to the backend.
"""

import ipaddress
from collections.abc import Mapping
from typing import NamedTuple

from edgectl._internal.config import model

_MADE_UP = ipaddress.IPv4Network("198.18.0.0/16")  # reserved for benchmarks, so never a real server
_LOOPBACK = ["127.0.0.1", "::1"]
_OWN_NAMES = "127.0.0.1 localhost edgectl\n::1 localhost\n"
ANY_PORT = 0


class Route(NamedTuple):
    address: str
    port: int
    backend: str


class Hosts(NamedTuple):
    text: str  # of /etc/hosts
    routes: list[Route]  # those for one port come before those for any


def _literal(host: str) -> str | None:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return None


def of(backends: Mapping[str, model.Backend]) -> Hosts:
    literals = {_literal(url.host) for backend in backends.values() for url in backend.servers}
    unused = (str(address) for address in _MADE_UP.hosts() if str(address) not in literals)
    made_up: dict[str, str] = {}  # addresses, by name

    def addresses_of(host: str) -> list[str]:
        name = host.lower().removesuffix(".")
        if name in ("localhost", "edgectl"):
            return _LOOPBACK
        if literal := _literal(name):
            return [literal]
        if name not in made_up:
            made_up[name] = next(unused)
        return [made_up[name]]

    ordered = sorted(backends.items())
    wanted = [(url.host, url.port, name) for name, backend in ordered for url in backend.servers]
    wanted += [(name, ANY_PORT, name) for name, _ in ordered]
    routes: dict[tuple[str, int], Route] = {}
    for host, port, name in wanted:
        for address in addresses_of(host):
            routes.setdefault((address, port), Route(address, port, name))
    lines = "".join(f"{address} {name}\n" for name, address in made_up.items())
    return Hosts(_OWN_NAMES + lines, list(routes.values()))
