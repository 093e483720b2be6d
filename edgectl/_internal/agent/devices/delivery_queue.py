"""Hands one device its requests, one at a time, and writes down the answers.

A request's sequence number is on the disk before its first copy leaves, and every copy has that
number. The device runs a number at most once, so copies may go anywhere, any number of times.
"""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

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

RETRY, TRIES = 0.3, 4  # seconds between copies, and how many go unanswered before a visit pauses
DOUBT = 2.0  # seconds in which a device that has taken a request may still be running it
MAX_ISSUES = 3  # of an idempotent request, which may itself be what crashes the device
UNVERIFIED_POLL_BURST = 4  # and then one a second
IDLE = 35.0  # seconds in which a device, by default, forgets whose a connection is
_LINGER = 10.0  # for replies on a slow link
_LONGEST_PAUSE = 15.0
_POLL_GAP = 0.1
_READING_GAP = units.SECOND // 2  # so that forged polls cannot flush the log

service_of = functools.lru_cache(64)(Service)


class Transport(Protocol):
    journal: Journal

    def send(self, datagram: bytes, to: Address) -> None: ...
    def listen(self, queue: "DeliveryQueue", at: Address, is_on: bool) -> None: ...
    def claim(self, token: Token) -> None: ...
    def is_claimed(self, token: Token) -> bool:
        """Whether the device may still have the hub's connection down for another token."""


@dataclass
class _Visit:
    """An address at which the device may be listening."""

    address: Address
    timer: asyncio.TimerHandle | None = None
    tries: int = 0
    copies: deque[Request] = field(default_factory=lambda: deque(maxlen=16))


def _seal(token: Token, procedure: str, body: bytes, counter: int) -> Request:
    return Request.make(token, procedure, body, counter, constraints=[expiry(channel.LIFETIME)])


def check_sendable(token: Token, procedure: str, body: bytes) -> None:
    """Raises ValueError."""
    token.check((Kind.CAPABILITY, procedure.encode()))
    _seal(token, procedure, body, 0)


class DeliveryQueue:
    """All but `wait` return at once, so nothing changes under them."""

    def __init__(self, post: Transport, registration: Registration, token: Token) -> None:
        self.registration, self.name, self.token = registration, registration.name, token
        self.settings = settings = registration.settings
        self.problem: str | None = None
        self.last_heard: str | None = None
        self._post, self._journal = post, post.journal
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._address = Address.parse(settings["address"]) if settings["address"] else None
        self._visits: dict[Address, _Visit] = {}
        self._known: Address | None = None  # from which the last genuine reply came
        self._first_copy: Request | None = None
        self._doubted_at: float | None = None
        self._next_reading = self._next_poll = self._strangers_paid = self._rest_until = 0.0
        self._pause, self._rest = 1.0, IDLE
        self._timer = self._later(0, self._tick) if self._address else None

    @property
    def service(self) -> Service:
        return service_of(self.registration.descriptor)

    def close(self) -> None:
        for visit in list(self._visits.values()):
            self._leave(visit)
        if self._timer:
            self._timer.cancel()
        self._tell()

    async def wait(self) -> None:
        """Until the log has grown, or this is closed."""
        await self._changed.wait()

    def _tell(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _try(self, step: Callable[..., None], *arguments: object) -> None:
        """What could not be stored is done again at the next poll or tick."""
        try:
            step(*arguments)
        except DiskError as error:
            self.problem = str(error).partition("\n")[0]

    def _later(self, delay: float, step: Callable[..., None], *rest: object) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, self._try, step, *rest)

    # ---- When to send ----

    def submit(self, about: Entry, body: bytes) -> Entry:
        entry = self._journal.enqueue(self.name, about, body)
        self._tell()
        if self._timer:
            self._timer.cancel()
            self._timer, self._pause = self._later(0, self._tick), 1.0
        return entry

    def _tick(self) -> None:
        """For a device with an address."""
        assert self._address
        self._try(self._queue_reading)
        left = self._next_reading - self._loop.time()
        self._timer = self._later(left if 0 < left < self._pause else self._pause, self._tick)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        visit = self._visits.get(self._address)
        if not (visit and visit.tries):
            self._knock(self._address, TRIES)

    def on_poll(self, source: Address) -> None:
        """Anyone can forge one, so an address that has not answered gets one copy, and seldom."""
        now, granted = self._loop.time(), self.settings["granted"]
        if source == self._known:
            if now < self._next_poll:
                return
            self._next_poll = now + _POLL_GAP
        else:
            is_spent = self._strangers_paid > now + UNVERIFIED_POLL_BURST - 1
            if is_spent or not (granted is None or source.is_within(granted)):
                return
            self._strangers_paid = max(self._strangers_paid, now) + 1
        self._try(self._queue_reading)
        self._try(self._knock, source, TRIES if source == self._known else 1)

    def _queue_reading(self) -> None:
        now, name = self._loop.time(), self.settings["read"]
        if name and now >= self._next_reading and not self._journal.queued(self.name)[1]:
            self._journal.enqueue(self.name, {"procedure": name}, b"", is_reading=True)
            self._next_reading = now + (self.settings["every_ns"] or _READING_GAP) / units.SECOND

    def _knock(self, address: Address, tries: int) -> None:
        if self._loop.time() < self._rest_until or not self._journal.first(self.name):
            return
        if self._post.is_claimed(self.token):
            self.problem = f"the token is new, so the hub is silent for {IDLE:.0f} s"
            return
        visit = self._visits.setdefault(address, _Visit(address))
        self._post.listen(self, address, True)
        visit.tries = tries
        self._send(visit)

    def _leave(self, visit: _Visit) -> None:
        if visit.timer:
            visit.timer.cancel()
        del self._visits[visit.address]
        self._post.listen(self, visit.address, False)

    def _send(self, visit: _Visit) -> None:
        if visit.timer:
            visit.timer.cancel()
        visit.timer = self._later(_LINGER, self._leave, visit)
        tries, visit.tries = visit.tries, 0
        if visit.copies and not tries:
            self.problem = self.problem or "it does not answer: it is off, or has another key"
        if not (tries and (copy := self._next_copy())):
            return
        visit.copies.append(copy)
        self._post.send(copy.datagram, visit.address)
        visit.timer.cancel()
        visit.timer, visit.tries = self._later(RETRY, self._send, visit), tries - 1

    def _next_copy(self) -> Request | None:
        while first := self._journal.first(self.name):
            if is_new := first.counter is None:
                first = self._journal.issue(first, self.token.id, channel.sequence_now())
            assert first.counter
            try:
                copy = _seal(self.token, first.about["procedure"], first.body, first.counter)
            except ValueError as error:  # the token has been replaced by a longer one
                self._refuse(first, str(error).partition("\n")[0], first.issues == 1)
                continue
            self._first_copy = copy if is_new and first.issues == 1 else self._first_copy
            return copy
        return None

    # ---- What came of it ----

    def on_datagram(self, source: Address, datagram: bytes) -> None:
        visit = self._visits[source]
        for copy in reversed(visit.copies):
            if reply := copy.open(datagram):
                visit.copies.remove(copy)  # so that a recording of it counts for nothing
                self._known, self.last_heard, self.problem = source, timestamp(), None
                self._post.claim(self.token)
                return self._try(self._on_reply, visit, reply, copy is self._first_copy)

    def _on_reply(self, visit: _Visit, reply: Reply, is_to_first_copy: bool) -> None:
        first, now = self._journal.first(self.name), self._loop.time()
        assert first
        status, visit.tries = reply.status, TRIES
        if reply.is_answer:
            self._rest = IDLE
            self._answer(first, self._outcome(first, reply.body))
        elif status == Status.REPLAYED:
            self._doubted_at = self._doubted_at or now
            if now < self._doubted_at + DOUBT:
                assert visit.timer
                visit.timer.cancel()
                visit.timer = self._later(RETRY, self._send, visit)
                return
            self.give_up_first("the device took the request, but its reply is lost")
        elif status in (Status.EARLY, Status.UNAVAILABLE) or self._is_skew(status):
            self.problem = f"held up as {status.name.lower()}: {channel.WHY[status]}"
            visit.tries = 0
            if status == Status.UNAVAILABLE:  # a connection that is another token's has to idle out
                self._rest_until, self._rest = now + self._rest, min(2 * self._rest, 3600)
        else:
            self._refuse(first, channel.WHY[status], is_to_first_copy)
        self._send(visit)

    def _is_skew(self, status: Status) -> bool:
        """Whether it has expired only by the device's clock."""
        ends = (value for kind, value in self.token.constraints if kind == Kind.EXPIRES)
        is_live = all(int.from_bytes(it, "little") > time.time() for it in ends)
        return status == Status.EXPIRED and is_live

    def _outcome(self, it: QueuedRequest, reply: bytes) -> Entry:
        try:
            result = self.service.result(self.service.find(it.about["procedure"]), reply)
        except Failure as failure:
            return {"outcome": "failed", "error": str(failure)}
        return {"outcome": "ok", "result": result}

    def _refuse(self, it: QueuedRequest, why: str, is_certain: bool) -> None:
        if is_certain:
            return self._answer(it, {"outcome": "refused", "error": why})
        error = f"an earlier copy may have run, and a later one was refused: {why}"
        self._answer(it, {"outcome": "interrupted", "error": error})

    def give_up_first(self, why: str) -> None:
        """No answer will come to the sequence number that is out, if one is."""
        first = self._journal.first(self.name)
        if not (first and first.counter):
            return
        if self.service.find(first.about["procedure"]).is_idempotent and first.issues < MAX_ISSUES:
            self._journal.withdraw(first)
            self._forget_copies()
        else:
            self._answer(first, {"outcome": "interrupted", "error": f"it may have run: {why}"})

    def drop_readings(self) -> None:
        self._journal.drop_readings(self.name)
        self._forget_copies()

    def _answer(self, it: QueuedRequest, outcome: Entry) -> None:
        self._journal.answer(self.name, it, outcome)
        self._forget_copies()
        self._tell()

    def _forget_copies(self) -> None:
        """So every copy that is remembered is of the first request, under its present number."""
        self._first_copy = self._doubted_at = None
        for visit in self._visits.values():
            visit.copies.clear()
