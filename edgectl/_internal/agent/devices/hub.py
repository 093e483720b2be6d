"""A host's registry of devices, and the one UDP socket on which it talks to them."""

import asyncio
import socket
import time
from collections import defaultdict
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from edgectl._internal.agent.devices.allow_list import Address
from edgectl._internal.agent.devices.delivery_queue import IDLE, DeliveryQueue
from edgectl._internal.agent.devices.journal import Journal, Registration
from edgectl._internal.agent.problems import Busy, Problem
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.caplets.channel import VERSION, Type
from edgectl._internal.caplets.token import ID_SIZE, MAX_DATAGRAM, Kind, Part, Token

MAX_DEVICES, MAX_TENANT_DEVICES = 1024, 256
_POLL = bytes([VERSION, Type.POLL])


class Hub:
    def __init__(self, sock: socket.socket, folder: Path, vault: Vault) -> None:
        self.journal, self._socket, self._vault = Journal(folder), sock, vault
        self.queues: dict[str, DeliveryQueue] = {}
        self._by_id = defaultdict[bytes, set[DeliveryQueue]](set)
        self._listening = defaultdict[Address, set[DeliveryQueue]](set)
        self._claims: dict[bytes, tuple[bytes, float]] = {}  # by device: a token, and until when
        for it in self.journal.devices():
            self._start(it, Token.parse(vault.open(f"the token of device {it.name}", it.token)))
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
        self._claims = {device: it for device, it in self._claims.items() if it[1] > now}

    def own_token(self, tenant: str, given: Token) -> Token:
        """It has a counter of its own, and is the same each time. Raises ValueError."""
        given.derive()  # which checks that there is room
        nonce = bytes.fromhex(self._vault.fingerprint([self.journal.identity, tenant]))[:8]
        return given.extended(Part.GRANT, [(Kind.NONCE, nonce), *given.rights, *given.constraints])

    def can_reach(self, address: Address) -> bool:
        own = ip_address(self._socket.getsockname()[0])
        return own.version == address.ip.version or str(own) == "::"

    def register(
        self, name: str, settings: dict[str, Any], descriptor: bytes, token: Token
    ) -> DeliveryQueue:
        tenant, before = name.partition("/")[0], self.queues.get(name)
        others = [
            it for it in self.queues.values() if it.name.startswith(f"{tenant}/") and it != before
        ]
        if twin := next((it for it in others if it.token.device == token.device), None):
            fix = "Give each device a key of its own, or add this one under that name."
            raise Problem(f"the token is for the device that is registered as {twin.name}\n{fix}")
        if not before and (len(others) >= MAX_TENANT_DEVICES or len(self.queues) >= MAX_DEVICES):
            cause = f"a hub takes {MAX_DEVICES} devices, and {MAX_TENANT_DEVICES} of one tenant"
            raise Problem(f"{cause}\nRemove some.")
        if before:
            self._hand_over(before, descriptor, token)
        sealed = self._vault.seal(f"the token of device {name}", token.text())
        self.journal.register(registration := Registration(name, settings, descriptor, sealed))
        if before:
            self._stop(before)
        return self._start(registration, token)

    def _hand_over(self, before: DeliveryQueue, descriptor: bytes, token: Token) -> None:
        if (before.registration.descriptor, before.token.device) != (descriptor, token.device):
            if count := self.journal.queued(before.name)[0]:
                cause = f"{count} requests wait for {before.name}, so its .proto and key must stay"
                raise Busy(f"{cause}\nWait for their answers, or remove the device first.")
            before.drop_readings()
        if before.token != token:  # under which the device would run the same number again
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

    # ---- For couriers ----

    def send(self, datagram: bytes, to: Address) -> None:
        is_mapped = self._socket.family == socket.AF_INET6 and to.ip.version == 4
        with suppress(OSError):  # as if it was lost on the way
            self._socket.sendto(datagram, ("::ffff:" * is_mapped + str(to.ip), to.port))

    def listen(self, queue: DeliveryQueue, at: Address, is_on: bool) -> None:
        self._listening[at].add(queue) if is_on else _discard(self._listening, at, queue)

    def claim(self, token: Token) -> None:
        self._claims[token.device] = token.id, time.monotonic() + IDLE

    def is_claimed(self, token: Token) -> bool:
        holder, until = self._claims.get(token.device, (token.id, 0))
        return holder != token.id and time.monotonic() < until


def _discard(sets: dict[Any, set[DeliveryQueue]], key: object, queue: DeliveryQueue) -> None:
    sets[key].discard(queue)
    if not sets[key]:
        del sets[key]
