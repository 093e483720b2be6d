"""Runs `edged-load`, which sends the requests and times them."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from edgectl._internal import daemon
from edgectl._internal.bench.measurement import Measurement, percentile
from edgectl._internal.bench.traffic import Traffic
from edgectl._internal.errors import Mistake

_LEAST_IDLE = 0.1


def program() -> Path:
    return daemon.program().with_name("edged-load")


def split_cpus() -> tuple[list[str], list[str]]:
    """Prefixes for the generator's command and a server's, which both poll."""
    first, *rest = map(str, sorted(os.sched_getaffinity(0)))
    return ["taskset", "-c", first], ["taskset", "-c", ",".join(rest) or first]


@dataclass(frozen=True)
class Outcome:
    """Of one stretch of load, as load/src/statistics.rs reports it."""

    seconds: float
    histogram: dict[int, int]
    lost: int
    problem: str | None
    idle_seconds: float
    lag_p99_ns: int

    @classmethod
    def of(cls, report: dict[str, Any]) -> "Outcome":
        fields = {name: report[name] for name in cls.__dataclass_fields__}
        fields["histogram"] = dict(report["histogram"])
        return cls(**fields)

    @property
    def answered(self) -> int:
        return sum(self.histogram.values())

    @property
    def is_saturated(self) -> bool:
        """The generator, that is."""
        return self.idle_seconds < _LEAST_IDLE * self.seconds

    def percentile(self, percent: float) -> float:
        return percentile(self.histogram, self.lost, percent)

    def latency(self, name: str = "latency", **more: Any) -> Measurement:
        is_limit = self.is_saturated or self.lag_p99_ns / 1000 > self.percentile(99) / 2
        more |= {"lost": self.lost, "histogram": self.histogram, "generator_limited": is_limit}
        return Measurement(name, "us", [self.percentile(50)], **more)

    def rate(self, name: str = "rate", **more: Any) -> Measurement:
        more = {"lost": self.lost, "generator_limited": self.is_saturated} | more
        return Measurement(name, "/s", [self.answered / self.seconds], **more)


@dataclass
class Generator:
    """A client comes from the next of `sources`, which the machine must own, or from a new port."""

    address: str
    prefix: Sequence[str]
    sources: IPv4Network | None
    used: int = 0  # of the sources

    @property
    def has_run_out(self) -> bool:
        return self.sources is None or self.used > self.sources.num_addresses - 2

    @contextmanager
    def prepared(
        self,
        traffic: Traffic,
        *,
        seconds: float,
        clients: int,
        rate: float | None = None,
        is_fresh: bool = False,
        timeout: float = 1,
    ) -> Iterator["Load"]:
        """The arguments are those of load/src/plan.rs. The clients stay until the block ends."""
        plan = vars(traffic) | {"payload": traffic.payload.hex(), "expect": traffic.expect.hex()}
        host = f"[{self.address}]" if ":" in self.address else self.address
        plan |= {"target": f"{host}:{plan.pop('port')}", "seconds": seconds, "clients": clients}
        plan |= {"rate": rate, "is_fresh": is_fresh, "timeout": timeout}
        if self.sources:
            # A subnet's first and last addresses are not for hosts.
            ends = min(1, self.sources.num_addresses // 4)
            first, count = str(self.sources[ends]), self.sources.num_addresses - 2 * ends
            plan["sources"] = {"first": first, "count": count, "used": self.used}
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([*self.prefix, program()], **pipes) as process:
            try:
                load = Load(self, process, f"{traffic.protocol}/{traffic.port} at {self.address}")
                load.tell(json.dumps(plan))
                load.hear()
                yield load
            finally:
                process.kill()

    def run(self, traffic: Traffic, **plan: Any) -> Outcome:
        with self.prepared(traffic, **plan) as load:
            return load.run()


@dataclass
class Load:
    """Clients that have each had a reply, and wait for the clock to start."""

    generator: Generator
    process: "subprocess.Popen[bytes]"
    where: str

    def tell(self, line: str) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `hear` says why
            self.process.stdin.write(f"{line}\n".encode())
            self.process.stdin.flush()

    def hear(self) -> bytes:
        assert self.process.stdout
        assert self.process.stderr
        if line := self.process.stdout.readline():
            return line
        cause = self.process.stderr.read().decode(errors="replace").strip()
        fix = "Check that the server answers this payload, or this path."
        raise Mistake(f"cannot measure {self.where}: {cause}", fix=fix * ("reply" in cause))

    def start(self) -> None:
        self.tell("go")

    def finish(self) -> Outcome:
        report = json.loads(self.hear())
        self.generator.used += report["clients"]
        return Outcome.of(report)

    def run(self) -> Outcome:
        self.start()
        return self.finish()
