"""A host's registered devices, and the one UDP socket on which it talks to them.

The hub passes each poll and reply to the device's `DeliveryQueue`, which decides what to send.
"""

import asyncio
import socket
import time
from collections import defaultdict
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.agent.devices.allow_list import Address
from edgectl._internal.agent.devices.delivery_queue import IDLE, DeliveryQueue
from edgectl._internal.agent.devices.journal import DeviceSettings, Journal, Registration
from edgectl._internal.agent.problems import Busy, Problem
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.caplets.channel import VERSION, Type
from edgectl._internal.caplets.token import ID_SIZE, MAX_DATAGRAM, Kind, Part, Token

MAX_DEVICES = 1024
MAX_TENANT_DEVICES = 256
_POLL = bytes([VERSION, Type.POLL])  # a poll is these bytes, and then the device's id


class _Claim(NamedTuple):
    """A device ties a connection to one token, until the connection has been idle for a while."""

    token_id: bytes
    until: float  # a monotonic time


class Hub:
    def __init__(self, sock: socket.socket, folder: Path, vault: Vault) -> None:
        self.journal = Journal(folder)
        self._socket = sock
        self._vault = vault
        self.queues: dict[str, DeliveryQueue] = {}  # by TENANT/NAME
        # Several tenants may register one device, so an id or an address can have several queues.
        self._by_id = defaultdict[bytes, set[DeliveryQueue]](set)
        self._listening = defaultdict[Address, set[DeliveryQueue]](set)
        self._claims: dict[bytes, _Claim] = {}  # by the device's id
        for registration in self.journal.devices():
            text = vault.open(f"the token of device {registration.name}", registration.token)
            self._start(registration, Token.parse(text))
        sock.setblocking(False)
        asyncio.get_running_loop().add_reader(sock, self._receive)

    def _start(self, registration: Registration, token: Token) -> DeliveryQueue:
        queue = self.queues[registration.name] = DeliveryQueue(self, registration, token)
        self._by_id[token.device].add(queue)
        return queue

    def _stop(self, queue: DeliveryQueue) -> None:
        queue.close()
        del self.queues[queue.name]
        _discard(self._by_id, queue.token.device, queue)
        now = time.monotonic()
        self._claims = {
            device: claim for device, claim in self._claims.items() if claim.until > now
        }

    def hand_over(self) -> dict[str, Any]:
        """Stops the hub. Returns what the next agent's hub cannot read in the journal, as JSON.

        Datagrams wait in the socket meanwhile. A request that has been issued is sent again.
        """
        asyncio.get_running_loop().remove_reader(self._socket)
        queues = {name: queue.hand_over() for name, queue in self.queues.items()}
        for queue in self.queues.values():
            queue.close()
        self.journal.close()
        claims = [[key.hex(), it.token_id.hex(), it.until] for key, it in self._claims.items()]
        return {"queues": queues, "claims": claims}

    def take_over(self, state: dict[str, Any]) -> None:
        """Continues from `hand_over`. The state is empty if the previous agent had no hub."""
        for name, queue_state in state.get("queues", {}).items():
            self.queues[name].take_over(queue_state)
        for device, token_id, until in state.get("claims", []):
            self._claims[bytes.fromhex(device)] = _Claim(bytes.fromhex(token_id), until)

    def derive_token(self, tenant: str, given: Token) -> Token:
        """Derives the token that this hub uses for a tenant. Raises ValueError if it cannot.

        The device counts sequence numbers by token, so the hub needs a token of its own. The same
        arguments always give the same token.
        """
        given.derive()  # only to check that the token has room for another frame
        nonce = bytes.fromhex(self._vault.fingerprint([self.journal.identity, tenant]))[:8]
        return given.extended(Part.GRANT, [(Kind.NONCE, nonce), *given.rights, *given.constraints])

    def can_reach(self, address: Address) -> bool:
        """Whether the hub's socket can send to this address's version of IP."""
        bound = ip_address(self._socket.getsockname()[0])
        return bound.version == address.ip.version or str(bound) == "::"

    def register(
        self, name: str, settings: DeviceSettings, descriptor: bytes, token: Token
    ) -> DeliveryQueue:
        """Registers the device TENANT/NAME, or replaces its registration."""
        tenant = name.partition("/")[0]
        before = self.queues.get(name)
        others = [
            queue
            for queue in self.queues.values()
            if queue.name.startswith(f"{tenant}/") and queue != before
        ]
        for other in others:
            if other.token.device == token.device:
                cause = f"the token is for the device that is registered as {other.name}"
                fix = "Give each device a key of its own, or add this one under that name."
                raise Problem(f"{cause}\n{fix}")
        if not before and (len(others) >= MAX_TENANT_DEVICES or len(self.queues) >= MAX_DEVICES):
            cause = f"a hub takes {MAX_DEVICES} devices, and {MAX_TENANT_DEVICES} of one tenant"
            raise Problem(f"{cause}\nRemove some.")
        if before:
            self._prepare_replacement(before, descriptor, token)
        sealed = self._vault.seal(f"the token of device {name}", token.text())
        registration = Registration(name, settings, descriptor, sealed)
        self.journal.register(registration)
        if before:
            self._stop(before)
        return self._start(registration, token)

    def _prepare_replacement(self, before: DeliveryQueue, descriptor: bytes, token: Token) -> None:
        """Settles what is queued for a device whose descriptor or token is about to change."""
        if (before.registration.descriptor, before.token.device) != (descriptor, token.device):
            if count := self.journal.queued(before.name).requests:
                cause = f"{count} requests wait for {before.name}, so its .proto and key must stay"
                raise Busy(f"{cause}\nWait for their answers, or remove the device first.")
            before.drop_readings()
        if before.token != token:
            # Under a new token, the device would run the same sequence number a second time.
            before.give_up_first("the token was replaced before its reply came")

    def remove(self, queue: DeliveryQueue) -> None:
        self.journal.remove(queue.name)
        self._stop(queue)

    def _receive(self) -> None:
        try:
            datagram, sender = self._socket.recvfrom(MAX_DATAGRAM)
        except OSError:
            return
        source = Address.of(*sender[:2])
        if datagram.startswith(_POLL) and len(datagram) == len(_POLL) + ID_SIZE:
            for queue in list(self._by_id.get(datagram[len(_POLL) :], ())):
                queue.on_poll(source)
        else:
            for queue in list(self._listening.get(source, ())):
                queue.on_datagram(source, datagram)

    # ---- The queues' `Transport` ----

    def send(self, datagram: bytes, to: Address) -> None:
        host = str(to.ip)
        if self._socket.family == socket.AF_INET6 and to.ip.version == 4:
            host = f"::ffff:{host}"
        with suppress(OSError):  # the queue retries, as for a datagram that was lost on the way
            self._socket.sendto(datagram, (host, to.port))

    def listen(self, queue: DeliveryQueue, at: Address) -> None:
        self._listening[at].add(queue)

    def stop_listening(self, queue: DeliveryQueue, at: Address) -> None:
        _discard(self._listening, at, queue)

    def claim(self, token: Token) -> None:
        self._claims[token.device] = _Claim(token.id, time.monotonic() + IDLE)

    def is_claimed_by_another(self, token: Token) -> bool:
        claim = self._claims.get(token.device)
        return claim is not None and claim.token_id != token.id and time.monotonic() < claim.until


def _discard(sets: dict[Any, set[DeliveryQueue]], key: object, queue: DeliveryQueue) -> None:
    """Removes the queue from the set at `key`, and then that set if it is empty."""
    sets[key].discard(queue)
    if not sets[key]:
        del sets[key]
