"""Where the thing to measure runs: on a host made for it, on the user's own, or anywhere else."""

import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv4Network, ip_address, ip_network
from pathlib import Path
from typing import Any

from edgectl._internal import daemon
from edgectl._internal.bench import link
from edgectl._internal.bench.generator import Generator, split_cpus
from edgectl._internal.bench.traffic import Traffic
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.client.api import Api
from edgectl._internal.client.temporary_host import Host
from edgectl._internal.errors import Mistake, shown

Row = dict[str, Any]

_CLIENTS, _REMOTE = IPv4Network("100.64.0.0/10"), "198.18.0.10"


@dataclass(frozen=True)
class Server:
    generator: Generator
    chain: Row | None = None  # as `daemon.describe` has it
    row: Callable[[], Row] | None = None  # gives the chain's part of its host's status
    restart: Callable[[], None] | None = None


def describe(path: Path) -> Row:
    """Of a chain or a bundle."""
    return daemon.describe(bundle_for(path)[0])


def _loopback() -> IPv4Network:
    """At random, so that a host that has been measured before does not know its clients."""
    return IPv4Network(f"127.{16 * (1 + secrets.randbelow(7))}.0.0/12")


def elsewhere(host: str, sources: IPv4Network | None) -> Generator:
    try:
        address = ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise Mistake(f"cannot find {shown(host)}: {error}") from None
    if address.version == 6 and sources:
        raise Mistake(f"the sources are IPv4, and {address} is not")
    own = _loopback() if address.is_loopback and address.version == 4 else None
    return Generator(str(address), split_cpus()[0], sources or own)


def running(chain: Row, api: Api, address: str | None, sources: IPv4Network | None) -> Server:
    def row() -> Row:
        rows: list[Row] = api.status()["chains"]
        for it in rows:
            if (it["tenant"], it["name"]) == (chain["tenant"], chain["name"]):
                return it
        fix = "Deploy it first, or leave out --host to have one started for it."
        raise Mistake(f"the host has no chain {chain['tenant']}/{chain['name']}", fix=fix)

    own = sorted(map(ip_address, row()["addresses"]), key=lambda it: it.version)
    if address is None:
        if not own or (
            api.servers and own[0].is_loopback and not elsewhere(api.servers[0][0], None).sources
        ):
            raise Mistake(
                "the chain has no address that can be reached from here", fix="Give --address."
            )
        anywhere = api.servers[0][0] if api.servers else "127.0.0.1"
        address = anywhere if own[0].is_unspecified else str(own[0])
    return Server(elsewhere(address, sources), chain, row)


def _first_ipv4(prefixes: list[str], what: str) -> IPv4Network | None:
    found = next((it for it in map(ip_network, prefixes) if isinstance(it, IPv4Network)), None)
    if prefixes and not found:
        raise Mistake(f"raw packets are measured over IPv4, and the chain has no such {what}")
    return found


def _on_link(stack: ExitStack, chain: Row, port: int) -> tuple[link.Link, str, IPv4Network]:
    """With the address to send to, and those to send from."""
    if chain["listen"]:
        own = _first_ipv4(chain["addresses"], "`address`")
        return link.make(stack, _CLIENTS, None), str(own[0]) if own else _REMOTE, _CLIENTS
    match = chain["matches"][0]
    sources = _first_ipv4(match["clients"], "`client`") or _CLIENTS
    remotes = _first_ipv4(match["remotes"], "`remote`")
    address = str(remotes[remotes.num_addresses // 2]) if remotes else _REMOTE
    return link.make(stack, sources, (address, port)), address, sources


def started(
    stack: ExitStack,
    path: Path,
    chain: Row,
    traffic: Traffic,
    isolation: str,
    options: Sequence[str],
) -> Server:
    """A host on all processors but the generator's, which lasts as long as `stack`."""
    own_cpu, prefix = split_cpus()
    hosts: list[Host] = []
    if chain["fits_sockets"]:
        generator = Generator("", own_cpu, _loopback())
    else:
        made, address, sources = _on_link(stack, chain, traffic.port)
        generator = Generator(address, [*made.clients, *own_cpu], sources)
        prefix, options = [*made.host, *prefix], [*made.options, *options]
    lifetime = stack.enter_context(ExitStack())

    def restart() -> None:
        lifetime.close()
        hosts[:] = [
            lifetime.enter_context(Host(path, isolation=isolation, options=options, prefix=prefix))
        ]
        generator.used = 0
        if chain["fits_sockets"]:
            generator.address = hosts[0].address

    restart()
    return Server(generator, chain, lambda: hosts[0].status()["chains"][0], restart)
