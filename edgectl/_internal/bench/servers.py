"""Sets up the server to measure: a temporary host, a host that is running, or any address."""

import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv4Network, ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal import chain_calls, daemon
from edgectl._internal.bench import link
from edgectl._internal.bench.generator import Generator, split_cpus
from edgectl._internal.bench.traffic import Traffic
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.client.api import Api
from edgectl._internal.client.temporary_host import Host
from edgectl._internal.errors import Mistake, shown

Json = dict[str, Any]

# For a chain that takes raw packets, unless it names addresses of its own.
_DEFAULT_SOURCES = IPv4Network("100.64.0.0/10")
_DEFAULT_DESTINATION = "198.18.0.10"


@dataclass(frozen=True)
class Server:
    """A server that is not a chain has only a `generator`. Only a temporary host can `restart`."""

    generator: Generator
    chain: Json | None = None  # as `daemon.describe` returns it
    status: Callable[[], Json] | None = None  # fetches the chain's part of its host's status
    restart: Callable[[], None] | None = None


def describe(path: Path, secret_files: Sequence[Path] = ()) -> Json:
    """The manifest of a bundle, or of a chain, which this builds."""
    return daemon.describe(bundle_for(path, secret_files=secret_files).path)


def _loopback_sources() -> IPv4Network:
    """A random block of loopback addresses, so that clients are new to a host measured before."""
    return IPv4Network(f"127.{16 * (1 + secrets.randbelow(7))}.0.0/12")


def generator_for(host: str, sources: IPv4Network | None) -> Generator:
    """A generator for a server that is running. Over IPv4 loopback it needs no `sources`."""
    try:
        *_, socket_address = socket.getaddrinfo(host, None)[0]
        address = ip_address(socket_address[0])
    except (OSError, UnicodeError) as error:
        raise Mistake(f"cannot find {shown(host)}: {error}") from None
    if address.version == 6 and sources:
        raise Mistake(f"the sources are IPv4, and {address} is not")
    if not sources and address.is_loopback and address.version == 4:
        sources = _loopback_sources()
    return Generator(str(address), split_cpus().generator, sources)


def _reachable_address(listens_at: list[str], api: Api) -> str:
    """Which of a running chain's addresses to send to, with IPv4 preferred."""
    api_host = "127.0.0.1"
    if api.servers:
        api_host, _ = api.servers[0]
    if listens_at:
        address = min(map(ip_address, listens_at), key=lambda address: address.version)
        if address.is_unspecified:
            return api_host
        # A loopback address will do only if the API is on this machine's IPv4 loopback too, which
        # is when a generator for it gets sources of its own.
        if not address.is_loopback or generator_for(api_host, sources=None).sources:
            return str(address)
    raise Mistake("the chain has no address that can be reached from here", fix="Give --address.")


def running(chain: Json, api: Api, address: str | None, sources: IPv4Network | None) -> Server:
    """The chain on a host that already serves it. `address` is by default the chain's own."""

    def status() -> Json:
        rows: list[Json] = api.status()["chains"]
        for row in rows:
            if (row["tenant"], row["name"]) == (chain["tenant"], chain["name"]):
                return row
        fix = "Deploy it first, or leave out --host to have one started for it."
        raise Mistake(f"the host has no chain {chain['tenant']}/{chain['name']}", fix=fix)

    listens_at = status()["addresses"]
    if address is None:
        address = _reachable_address(listens_at, api)
    return Server(generator_for(address, sources), chain, status)


def _first_ipv4(prefixes: list[str], what: str) -> IPv4Network | None:
    found = next(
        (prefix for prefix in map(ip_network, prefixes) if isinstance(prefix, IPv4Network)), None
    )
    if prefixes and not found:
        raise Mistake(f"raw packets are measured over IPv4, and the chain has no such {what}")
    return found


class _Route(NamedTuple):
    """How raw packets get to a chain."""

    link: link.Link
    destination: str
    sources: IPv4Network


def _make_route(stack: ExitStack, chain: Json, port: int) -> _Route:
    """Makes a link to a service, or one through a middlebox to an echo server."""
    if chain["listen"]:
        address = _first_ipv4(chain["addresses"], "`address`")
        destination = str(address.network_address) if address else _DEFAULT_DESTINATION
        return _Route(link.make(stack, _DEFAULT_SOURCES, echo=None), destination, _DEFAULT_SOURCES)
    match = chain["matches"][0]
    sources = _first_ipv4(match["clients"], "`client`") or _DEFAULT_SOURCES
    remotes = _first_ipv4(match["remotes"], "`remote`")
    destination = str(remotes[remotes.num_addresses // 2]) if remotes else _DEFAULT_DESTINATION
    return _Route(link.make(stack, sources, echo=(destination, port)), destination, sources)


def start(
    stack: ExitStack,
    path: Path,
    chain: Json,
    traffic: Traffic,
    isolation: str,
    options: Sequence[str],
    callees: Sequence[Path] = (),
) -> Server:
    """Starts a temporary host on all CPUs but the generator's. It lasts as long as `stack`.

    The host also serves `callees`, the chains that the measured one calls.
    """
    if not callees and (missing := chain_calls.callees_of(chain).keys() - {chain["name"]}):
        cause = f"chain {chain['name']} calls chain://{min(missing)}, which would not be served"
        raise Mistake(cause, fix="Give that chain's file with --callee, or in a test as `callees`.")
    pinning = split_cpus()
    host_prefix = pinning.server
    if chain["fits_sockets"]:
        # The address is the host's, and so is not known until the host has started.
        generator = Generator("", pinning.generator, _loopback_sources())
    else:
        route = _make_route(stack, chain, traffic.port)
        generator_prefix = [*route.link.clients_prefix, *pinning.generator]
        generator = Generator(route.destination, generator_prefix, route.sources)
        host_prefix = [*route.link.host_prefix, *host_prefix]
        options = [*route.link.host_options, *options]
    lifetime = stack.enter_context(ExitStack())

    def start_host() -> Host:
        new_host = Host(path, *callees, isolation=isolation, options=options, prefix=host_prefix)
        lifetime.enter_context(new_host)
        generator.used = 0
        if chain["fits_sockets"]:
            generator.address = new_host.address
        return new_host

    host = start_host()

    def restart() -> None:
        nonlocal host
        lifetime.close()
        host = start_host()

    return Server(generator, chain, lambda: host.status()["chains"][0], restart)
