"""The six figures that can be measured of a server, and how each one is taken.

`edgectl.testing` exports `Subject`, so its methods' names and signatures are public.
"""

import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from edgectl._internal.bench.generator import Outcome
from edgectl._internal.bench.measurement import Measurement, show
from edgectl._internal.bench.results import Results
from edgectl._internal.bench.servers import Json, Server
from edgectl._internal.bench.traffic import Traffic
from edgectl._internal.config import isolations
from edgectl._internal.errors import Mistake

CLIENTS = 64  # the default number of clients that stay
_MAX_NEW_CLIENTS = 1024  # that wait for their first replies at once
_MAX_CLOSED_LOOP_CLIENTS = 4 * CLIENTS
_DEFAULT_RATES = (1000, 500, 200, 100, 50, 20, 10)  # requests a second
_SLOWEST_RATE = 2  # for a server that is too slow for any of those
_SEARCH_STEPS = 5
_MIN_TIME_LIMIT_US = 20_000  # for a reply to be "in time", if the chain has no `deadline`


class Unmeasurable(Mistake):
    """One figure cannot be measured on this server, though the others may be."""


class _Trial(NamedTuple):
    """One run of the generator."""

    outcome: Outcome
    trouble: str  # the host's drops and crashes, or else why a request was lost; or empty


def _failures(status: Json) -> Counter[str]:
    """A chain's drops by reason, and its crashes."""
    return Counter(status["drops"] | {"crashed": status["crashed"]})


class Subject:
    """A server to measure.

    A `rate` is in requests a second, and by default is well within what the server can do.
    """

    def __init__(self, name: str, server: Server, traffic: Traffic, results: Results) -> None:
        self._name = name
        self._server = server
        self._traffic = traffic
        self._results = results

    def first_reply(self, *, rate: float | None = None, seconds: float = 2) -> Measurement:
        """The time from when a new client is due until its reply, any handshakes included."""
        return self._latency_at_rate(
            "first reply", rate, seconds, clients=_MAX_NEW_CLIENTS, is_fresh=True
        )

    def latency(
        self, *, rate: float | None = None, seconds: float = 2, clients: int = CLIENTS
    ) -> Measurement:
        """The latency of requests from clients that have already had a reply, and take turns."""
        return self._latency_at_rate("latency", rate, seconds, clients=self._capped(clients))

    def throughput(self, *, seconds: float = 5, clients: int = CLIENTS) -> Measurement:
        """The most requests a second from established clients, with 99% answered in time."""
        return self._highest_rate("throughput", "requests", seconds, clients=self._capped(clients))

    def churn(self, *, seconds: float = 5) -> Measurement:
        """The most new clients a second, with 99% answered in time."""
        return self._highest_rate(
            "churn", "new clients", seconds, clients=_MAX_NEW_CLIENTS, is_fresh=True
        )

    def memory_per_client(self, *, clients: int = CLIENTS) -> Measurement:
        """The memory that the host counts for each active client."""
        self._require_unused_sources()
        if self._status()["instances"] and self._server.restart:
            self._server.restart()
        clients = self._capped(clients)
        before = self._status()
        # Each client sends one request.
        with self._server.generator.prepared(
            self._traffic, seconds=0.5, clients=clients, rate=2 * clients
        ) as load:
            load.run()
            after = self._status()
        # Clients took spares from the warm pool, which may not have been refilled yet.
        spares_gained = 0 if after["instance"] == "shared" else after["warm"] - before["warm"]
        size = (after["memory"] - before["memory"]) / max(clients + spares_gained, 1)
        return self._record(
            Measurement("memory per client", "B", [size], note=f"{clients} clients")
        )

    def cpu_per_request(
        self, *, rate: float | None = None, seconds: float = 1, clients: int = CLIENTS
    ) -> Measurement:
        """The CPU time for each request, as the host charges it to the chain's tenant."""
        isolation = self._status()["isolation"]
        if isolations.platform_of(isolation) != isolations.SANDBOX_PLATFORM:
            raise Unmeasurable(f"a host does not count the processor time of {isolation} guests")
        rate = rate or self._default_rate(is_fresh=False)
        # The start is not counted, since it also pays for replacing the spares that clients took.
        warm_up = max(0.3, 2 / rate)
        with self._server.generator.prepared(
            self._traffic, seconds=warm_up + seconds, clients=self._capped(clients), rate=rate
        ) as load:
            load.start()
            end = time.monotonic() + warm_up + seconds
            time.sleep(warm_up)
            cpu_ns_before = self._status()["cpu_ns"]
            requests = rate * (end - time.monotonic())
            load.finish()
            cpu_us = (self._status()["cpu_ns"] - cpu_ns_before) / 1000 / max(requests, 1)
        return self._record(
            Measurement("CPU per request", "us", [cpu_us], note=f"at {show(rate, '/s')}")
        )

    def _record(self, measurement: Measurement) -> Measurement:
        measurement = replace(measurement, subject=self._name)
        self._results.add(measurement)
        return measurement

    def _status(self) -> Json:
        if not self._server.status:
            raise Unmeasurable(f"{self._name} is only an address, so it has no counters to read")
        return self._server.status()

    def _capped(self, clients: int) -> int:
        """Limits a number of clients to the chain's `max_clients`, if each gets an instance."""
        chain = self._server.chain
        if chain and chain["instance"] != "shared":
            return min(clients, int(chain["max_clients"]))
        return clients

    def _require_unused_sources(self) -> None:
        """A chain that tells clients by address would take a reused address for an old client."""
        is_by_address = self._server.chain and self._server.chain["instance"] == "per-client"
        if is_by_address and self._server.generator.has_run_out:
            raise Unmeasurable(
                "each new client needs an address of its own, and there are too few sources"
            )

    def _trial(
        self, *, seconds: float, clients: int, is_fresh: bool, rate: float | None = None
    ) -> _Trial:
        """Runs the generator once. With no `rate`, each client sends as soon as it is answered."""
        server = self._server

        def run() -> Outcome:
            return server.generator.run(
                self._traffic, seconds=seconds, clients=clients, is_fresh=is_fresh, rate=rate
            )

        if not (server.chain and server.status):
            outcome = run()
            return _Trial(outcome, outcome.problem or "")

        # Restart the host if earlier trials' instances would leave too little room for this one's.
        leftovers = server.status()["instances"]
        new_clients = rate * seconds if is_fresh and rate else 0
        is_crowded = leftovers + new_clients + clients > server.chain["max_clients"]
        if server.restart and leftovers > 1 and is_crowded:
            server.restart()
        before = server.status()
        outcome = run()
        after = server.status()
        if after["messages_in"] == before["messages_in"]:
            raise Mistake(
                f"the replies did not come from chain {after['name']}, which saw no traffic"
            )
        if is_fresh:
            self._require_unused_sources()
        if failures := _failures(after) - _failures(before):
            counts = ", ".join(f"{reason} {count}" for reason, count in failures.items())
            return _Trial(outcome, f"the host counts {counts}")
        return _Trial(outcome, outcome.problem or "")

    def _default_rate(self, *, is_fresh: bool) -> float:
        """A round rate of at most a third of what one client gets by never pausing."""
        one_client = self._trial(seconds=0.1, clients=1, is_fresh=is_fresh).outcome.rate().value
        return next((rate for rate in _DEFAULT_RATES if rate <= one_client / 3), _SLOWEST_RATE)

    def _latency_at_rate(
        self, name: str, rate: float | None, seconds: float, *, clients: int, is_fresh: bool = False
    ) -> Measurement:
        chosen = self._default_rate(is_fresh=is_fresh) if rate is None else rate
        if chosen > 0:
            seconds = max(seconds, 1 / chosen)  # long enough for one request
        outcome, trouble = self._trial(
            seconds=seconds, rate=chosen, clients=clients, is_fresh=is_fresh
        )
        # A rate that the caller chose is part of the figure's name. A default one is only a note.
        pace = f"at {show(chosen, '/s')}"
        if rate is None:
            note = f"{pace}; {trouble}" if trouble else pace
            return self._record(outcome.latency(name, note=note))
        return self._record(outcome.latency(f"{name} {pace}", note=trouble))

    def _time_limit_us(self, closed_loop: Outcome) -> float:
        """What "in time" means: the chain's `deadline`, or else 5 times the fastest reply."""
        chain = self._server.chain
        if chain and chain["deadline_ns"]:
            return float(chain["deadline_ns"] / 1000)
        fastest_ns = min(closed_loop.histogram, default=0)
        return max(_MIN_TIME_LIMIT_US, 5 * fastest_ns / 1000)

    def _highest_rate(
        self, name: str, what: str, seconds: float, *, clients: int, is_fresh: bool = False
    ) -> Measurement:
        """Finds by binary search the highest rate at which 99% of replies are in time.

        The upper bound is a little over the rate of a closed loop, whose clients never pause.
        Each step is also recorded, as a point on a curve of latency by rate.
        """
        seconds /= _SEARCH_STEPS + 1
        closed_loop, trouble = self._trial(
            seconds=seconds, clients=min(clients, _MAX_CLOSED_LOOP_CLIENTS), is_fresh=is_fresh
        )
        time_limit = self._time_limit_us(closed_loop)
        low, high = 0.0, 1.1 * closed_loop.rate().value
        # This and `trouble` describe the trial that set `high`.
        generator_limited = closed_loop.is_saturated
        steps = _SEARCH_STEPS if closed_loop.answered else 0
        for _ in range(steps):
            rate = max((low + high) / 2, 1 / seconds)
            trial = self._trial(seconds=seconds, rate=rate, clients=clients, is_fresh=is_fresh)
            point = trial.outcome.latency(f"{name}: latency", axis=f"{what} a second", at=rate)
            self._record(point)
            if trial.outcome.percentile(99) <= time_limit:
                low = rate
            else:
                high = rate
                trouble = trial.trouble
                generator_limited = point.generator_limited
        note = f"99% within {show(time_limit, 'us')}"
        if trouble:
            note += f"; past it, {trouble}"
        return self._record(
            Measurement(name, "/s", [low], generator_limited=generator_limited, note=note)
        )
