"""Has the daemon listen for the other hosts' daemons, and works out the address to give them."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from edgectl._internal.agent import settings
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.settings import AddressAndPort
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.daemon_protocol import PeersReply, PeersRequest

_LOOKUP_SECONDS = 2


def _text(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


async def _source_addresses(url: str) -> list[str]:
    """The addresses from which this host would reach the URL's server. This sends it nothing."""
    found = []
    with suppress(OSError, UnicodeError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            servers = await asyncio.get_running_loop().getaddrinfo(
                urlsplit(url).hostname, 443, type=socket.SOCK_DGRAM
            )
        for family, kind, _, _, server in servers:
            with suppress(OSError), socket.socket(family, kind) as sock:
                sock.connect(server)
                found.append(sock.getsockname()[0])
    return found


def best_address(addresses: list[str]) -> str | None:
    """The first of these addresses that other machines could reach, or else a loopback one."""

    def is_usable(text: str) -> bool:
        address = ip_address(text)
        return not address.is_unspecified and not (address.version == 6 and address.is_link_local)

    return min(
        filter(is_usable, addresses), key=lambda it: ip_address(it).is_loopback, default=None
    )


class PeerListener:
    def __init__(
        self, host: settings.Host, pool: settings.Pool, daemon: DaemonClient, vault: Vault
    ) -> None:
        self._host = host
        self._pool = pool
        self._daemon = daemon
        self._vault = vault
        self._own_address: str | None = None
        self._opened_with: tuple[str, AddressAndPort] | None = None  # the pool's id, and `listen`
        self._port = 0
        self.is_open = False

    async def _find_own_address(self, previous: str | None) -> str:
        """The default address. It is sought again while it is loopback: a link may have come up."""
        if not self._own_address or ip_address(self._own_address).is_loopback:
            addresses = [self._host.api.listen.address] if self._host.api else []
            best = best_address(addresses)
            if not best or ip_address(best).is_loopback:
                urls = [*self._pool.etcd.endpoints, self._pool.registry.url]
                for found in await asyncio.gather(*map(_source_addresses, urls)):
                    addresses += found
            self._own_address = best_address(addresses)
        fallback = settings.endpoint(previous).address if previous else "127.0.0.1"
        return self._own_address or fallback

    async def _listen(self, pool_id: str, listen: AddressAndPort) -> None:
        from edgectl._internal.agent.partitions import identity  # slow to import

        name = self._host.name
        ca, cert, key = identity.issue(self._vault, pool_id, name)
        request = PeersRequest(name=name, listen=_text(*listen), ca=ca, cert=cert, key=key)
        reply: PeersReply = await self._daemon.call("/peers", request)
        self._opened_with = (pool_id, listen)
        self._port = reply["port"]

    async def open(self, pool_id: str, previous: str | None) -> str:
        """Makes the daemon a member of the host pool. Returns its ADDRESS:PORT for other hosts.

        `previous` is where the daemon listens already, as after a reload. That stays in use if the
        new address cannot be.
        """
        peers = self._pool.peers
        listen = peers.listen or AddressAndPort(await self._find_own_address(previous), 0)
        try:
            if self._opened_with != (pool_id, listen):
                await self._listen(pool_id, listen)
        except Problem as problem:
            if not previous:
                raise type(problem)(f"`pool.peers`: {problem}") from None
            log("error", "`pool.peers` cannot change", error=str(problem), address=previous)
            self.is_open = True
            return previous
        self.is_open = True
        if peers.address:
            return _text(*peers.address)
        if ip_address(listen.address).is_unspecified:
            return _text(await self._find_own_address(previous), self._port)
        return _text(listen.address, self._port)
