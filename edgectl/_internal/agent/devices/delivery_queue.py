"""Delivers one device's requests over UDP, one at a time and in order, and logs the answers.

The request at the head of the queue is issued: it gets a sequence number, which is on the disk
before anything is sent. Each transmission is a new copy with that same number. The device runs a
number at most once, so copies may go anywhere, any number of times.

A device that sleeps is sent copies when it polls. One with a fixed address is also sent them on a
timer. A reading is a request that the hub queues by itself, for the device's `read` procedure.
"""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from edgectl._internal.agent.devices.allow_list import Address
from edgectl._internal.agent.devices.journal import Entry, Journal, QueuedRequest, Registration
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.problems import DiskError
from edgectl._internal.caplets import channel
from edgectl._internal.caplets.channel import Reply, Request, Status
from edgectl._internal.caplets.constraints import expiry
from edgectl._internal.caplets.token import Kind, Token
from edgectl._internal.config import units
from edgectl._internal.proto.service import Failure, Service

RETRY = 0.3  # seconds between two copies
TRIES = 4  # copies that go unanswered before sending pauses, until the next poll or tick
MAX_RUN_TIME = 2.0  # seconds in which a device that has taken a request may still be running it
MAX_ISSUES = 3  # of an idempotent request, which may itself be what crashes the device
UNVERIFIED_POLL_BURST = 4  # polls taken at once from unverified addresses; then one a second
IDLE = 35.0  # seconds after which a device, by default, unties an idle connection from its token
_LINGER = 10.0  # seconds for which replies to the last copy are awaited, for a slow link
_COPIES_KEPT = 16  # for each address, to match replies against
_FIRST_TICK_PAUSE = 1.0  # seconds; the pause doubles at each tick
_LONGEST_TICK_PAUSE = 15.0
_LONGEST_BACKOFF = 3600  # seconds of silence after the device says that it is unavailable
_POLL_GAP = 0.1  # the fewest seconds between two polls that are taken from the verified address
_READING_GAP_NS = units.SECOND // 2  # by default, so that forged polls cannot flush the log

# Parses a descriptor set. Many devices share one, so the results are cached.
service_of = functools.lru_cache(64)(Service)


class Transport(Protocol):
    """What a queue needs of the hub."""

    journal: Journal

    def send(self, datagram: bytes, to: Address) -> None: ...

    def listen(self, queue: "DeliveryQueue", at: Address) -> None:
        """Passes the datagrams that come from `at` to the queue's `on_datagram`."""

    def stop_listening(self, queue: "DeliveryQueue", at: Address) -> None: ...

    def claim(self, token: Token) -> None:
        """Notes that the device has just tied the hub's connection to this token."""

    def is_claimed_by_another(self, token: Token) -> bool:
        """Whether the device may still have the hub's connection tied to a different token."""


@dataclass
class _Destination:
    """An address at which the device may be listening."""

    address: Address
    timer: asyncio.TimerHandle | None = None  # sends the next copy, or drops this destination
    tries_left: int = 0
    # The copies that were sent here. A reply opens only with the key of the copy that it answers.
    copies: deque[Request] = field(default_factory=lambda: deque(maxlen=_COPIES_KEPT))


def _seal(token: Token, procedure: str, body: bytes, counter: int) -> Request:
    return Request.make(token, procedure, body, counter, constraints=[expiry(channel.LIFETIME)])


def check_sendable(token: Token, procedure: str, body: bytes) -> None:
    """Raises ValueError unless the token allows the procedure and the request fits a datagram."""
    token.check((Kind.CAPABILITY, procedure.encode()))
    _seal(token, procedure, body, 0)


class DeliveryQueue:
    """One device's delivery. Only `wait` awaits, so the other methods never interleave."""

    def __init__(self, transport: Transport, registration: Registration, token: Token) -> None:
        self.registration = registration
        self.name = registration.name
        self.settings = registration.settings
        self.token = token
        self.problem: str | None = None  # what holds delivery up, for `edgectl device list`
        self.last_heard: str | None = None
        self._transport = transport
        self._journal = transport.journal
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

        address = self.settings["address"]
        self._fixed_address = Address.parse(address) if address else None
        self._verified_address: Address | None = None  # from which the last authentic reply came
        self._destinations: dict[Address, _Destination] = {}

        # About the request at the head of the queue.
        self._first_copy: Request | None = None  # a refusal of this one proves that it never ran
        self._replayed_since: float | None = None  # when the device first answered REPLAYED

        # Times on the loop's clock.
        self._next_reading = 0.0
        self._next_poll = 0.0  # from the verified address
        self._unverified_paid_until = 0.0  # a leaky bucket: each poll that is taken adds 1 s
        self._silent_until = 0.0

        self._backoff = IDLE  # seconds of silence after the next UNAVAILABLE
        self._tick_pause = _FIRST_TICK_PAUSE
        self._tick_timer = self._later(0, self._tick) if self._fixed_address else None

    @property
    def service(self) -> Service:
        return service_of(self.registration.descriptor)

    def close(self) -> None:
        for destination in list(self._destinations.values()):
            self._drop_destination(destination)
        if self._tick_timer:
            self._tick_timer.cancel()
        self._wake_waiters()

    def hand_over(self) -> dict[str, Any]:
        """What this queue knows of its device, as JSON. All processes share the loop's clock."""
        return {
            "last_heard": self.last_heard,
            "verified_address": self._verified_address and str(self._verified_address),
            "next_reading": self._next_reading,
            "silent_until": self._silent_until,
        }

    def take_over(self, state: dict[str, Any]) -> None:
        self.last_heard = state["last_heard"]
        self._next_reading = state["next_reading"]
        self._silent_until = state["silent_until"]
        if address := state["verified_address"]:
            with suppress(ValueError):  # such as one with a zone; its next reply verifies it again
                self._verified_address = Address.parse(address)

    async def wait(self) -> None:
        """Waits until the device's log has grown, or this queue is closed."""
        await self._changed.wait()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _try(self, step: Callable[..., None], *arguments: object) -> None:
        """Runs a step. If that cannot write the journal, the next poll or tick does it again."""
        try:
            step(*arguments)
        except DiskError as error:
            self.problem = str(error).partition("\n")[0]

    def _later(self, delay: float, step: Callable[..., None], *rest: object) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, self._try, step, *rest)

    def _set_timer(
        self, destination: _Destination, delay: float, step: Callable[[_Destination], None]
    ) -> None:
        if destination.timer:
            destination.timer.cancel()
        destination.timer = self._later(delay, step, destination)

    # ---- Sending ----

    def submit(self, about: Entry, body: bytes) -> Entry:
        """Queues a request, and returns its entry in the log."""
        entry = self._journal.enqueue(self.name, about, body)
        self._wake_waiters()
        if self._tick_timer:
            self._tick_timer.cancel()
            self._tick_timer = self._later(0, self._tick)
            self._tick_pause = _FIRST_TICK_PAUSE
        return entry

    def _tick(self) -> None:
        """Does for a device with a fixed address what a poll does for one that sleeps."""
        assert self._fixed_address
        self._try(self._queue_reading)
        until_reading = self._next_reading - self._loop.time()
        delay = until_reading if 0 < until_reading < self._tick_pause else self._tick_pause
        self._tick_timer = self._later(delay, self._tick)
        self._tick_pause = min(2 * self._tick_pause, _LONGEST_TICK_PAUSE)
        destination = self._destinations.get(self._fixed_address)
        is_sending = destination and destination.tries_left
        if not is_sending:
            self._start_sending(self._fixed_address, TRIES)

    def on_poll(self, source: Address) -> None:
        """Sends the device its next request.

        Anyone can forge a poll. So an address that has not given an authentic reply gets only one
        copy, at a limited rate, and only if the allow-list has it.
        """
        now = self._loop.time()
        if source == self._verified_address:
            if now < self._next_poll:
                return
            self._next_poll = now + _POLL_GAP
            tries = TRIES
        else:
            if self._unverified_paid_until > now + UNVERIFIED_POLL_BURST - 1:
                return
            allow_list = self.settings["granted"]
            if allow_list is not None and not source.is_within(allow_list):
                return
            self._unverified_paid_until = max(self._unverified_paid_until, now) + 1
            tries = 1
        self._try(self._queue_reading)
        self._try(self._start_sending, source, tries)

    def _queue_reading(self) -> None:
        """Queues a reading if one is due, and none is queued."""
        now = self._loop.time()
        procedure = self.settings["read"]
        if procedure and now >= self._next_reading and not self._journal.queued(self.name).readings:
            self._journal.enqueue(self.name, {"procedure": procedure}, b"", is_reading=True)
            gap_ns = self.settings["every_ns"] or _READING_GAP_NS
            self._next_reading = now + gap_ns / units.SECOND

    def _start_sending(self, address: Address, tries: int) -> None:
        if self._loop.time() < self._silent_until or not self._journal.first(self.name):
            return
        if self._transport.is_claimed_by_another(self.token):
            self.problem = f"the token is new, so the hub is silent for {IDLE:.0f} s"
            return
        destination = self._destinations.setdefault(address, _Destination(address))
        self._transport.listen(self, address)
        destination.tries_left = tries
        self._send(destination)

    def _drop_destination(self, destination: _Destination) -> None:
        if destination.timer:
            destination.timer.cancel()
        del self._destinations[destination.address]
        self._transport.stop_listening(self, destination.address)

    def _send(self, destination: _Destination) -> None:
        """Sends a copy of the first request and schedules the next, while tries are left."""
        # Start from the state of having stopped, which then also holds if `_next_copy` raises.
        self._set_timer(destination, _LINGER, self._drop_destination)
        tries = destination.tries_left
        destination.tries_left = 0
        if not tries:
            if destination.copies and not self.problem:
                self.problem = "it does not answer: it is off, or has another key"
            return
        copy = self._next_copy()
        if not copy:
            return
        destination.copies.append(copy)
        self._transport.send(copy.datagram, destination.address)
        destination.tries_left = tries - 1
        self._set_timer(destination, RETRY, self._send)

    def _next_copy(self) -> Request | None:
        """Seals a copy of the first request, which it issues if needed. None if none is queued."""
        while first := self._journal.first(self.name):
            is_new_issue = first.counter is None
            if is_new_issue:
                first = self._journal.issue(first, self.token.id, channel.sequence_now())
            assert first.counter
            try:
                copy = _seal(self.token, first.about["procedure"], first.body, first.counter)
            except ValueError as error:  # a longer token has replaced the one that it fitted with
                self._refuse(first, str(error).partition("\n")[0], never_ran=first.issues == 1)
                continue
            if is_new_issue and first.issues == 1:
                self._first_copy = copy
            return copy
        return None

    # ---- Replies ----

    def on_datagram(self, source: Address, datagram: bytes) -> None:
        """Handles the datagram if it is an authentic reply to a copy that was sent to `source`."""
        destination = self._destinations[source]
        for copy in reversed(destination.copies):
            if reply := copy.open(datagram):
                destination.copies.remove(copy)  # so that a replay of this reply is ignored
                self._verified_address = source
                self.last_heard = timestamp()
                self.problem = None
                self._transport.claim(self.token)
                self._try(self._on_reply, destination, copy, reply)
                return

    def _on_reply(self, destination: _Destination, copy: Request, reply: Reply) -> None:
        first = self._journal.first(self.name)
        assert first
        now = self._loop.time()
        status = reply.status
        destination.tries_left = TRIES
        if reply.is_answer:
            self._backoff = IDLE
            self._finish(first, self._outcome(first, reply.body))
        elif status == Status.REPLAYED:
            # The device has had this number but has no reply: it is still running, or has lost it.
            self._replayed_since = self._replayed_since or now
            if now < self._replayed_since + MAX_RUN_TIME:
                self._set_timer(destination, RETRY, self._send)
                return
            self.give_up_first("the device took the request, but its reply is lost")
        elif status in (Status.EARLY, Status.UNAVAILABLE) or self._is_clock_skew(status):
            self.problem = f"held up as {status.name.lower()}: {channel.WHY[status]}"
            destination.tries_left = 0
            if status == Status.UNAVAILABLE:
                # The connection may be tied to another token, and only silence frees it.
                self._silent_until = now + self._backoff
                self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        else:
            self._refuse(first, channel.WHY[status], never_ran=copy is self._first_copy)
        self._send(destination)

    def _is_clock_skew(self, status: Status) -> bool:
        """Whether the device says EXPIRED of a token that is still valid by this host's clock."""
        ends = (value for kind, value in self.token.constraints if kind == Kind.EXPIRES)
        is_valid = all(int.from_bytes(end, "little") > time.time() for end in ends)
        return status == Status.EXPIRED and is_valid

    def _outcome(self, request: QueuedRequest, reply: bytes) -> Entry:
        try:
            result = self.service.result(self.service.find(request.about["procedure"]), reply)
        except Failure as failure:
            return {"outcome": "failed", "error": str(failure)}
        return {"outcome": "ok", "result": result}

    def _refuse(self, request: QueuedRequest, why: str, *, never_ran: bool) -> None:
        if never_ran:
            self._finish(request, {"outcome": "refused", "error": why})
        else:
            error = f"an earlier copy may have run, and a later one was refused: {why}"
            self._finish(request, {"outcome": "interrupted", "error": error})

    def give_up_first(self, why: str) -> None:
        """Stops awaiting an answer to the first request, if that has been issued.

        An idempotent request is issued again, with a new number. Any other is `interrupted`.
        """
        first = self._journal.first(self.name)
        if not (first and first.counter):
            return
        if self.service.find(first.about["procedure"]).is_idempotent and first.issues < MAX_ISSUES:
            self._journal.withdraw(first)
            self._forget_copies()
        else:
            self._finish(first, {"outcome": "interrupted", "error": f"it may have run: {why}"})

    def drop_readings(self) -> None:
        self._journal.drop_readings(self.name)
        self._forget_copies()

    def _finish(self, request: QueuedRequest, outcome: Entry) -> None:
        self._journal.answer(self.name, request, outcome)
        self._forget_copies()
        self._wake_waiters()

    def _forget_copies(self) -> None:
        """Keeps the invariant: every copy that is kept is of the first request's latest issue."""
        self._first_copy = None
        self._replayed_since = None
        for destination in self._destinations.values():
            destination.copies.clear()
