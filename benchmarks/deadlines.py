"""Deadlines under load, beside a Linux process for each client."""

import functools
import json
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rig import CROWD, HERE, ROOT, Rig, Server, Tally, in_turns, output

ENDLESS = 2**32 - 1


@dataclass(frozen=True)
class Kind:
    """One tenant's clients. Times are in seconds."""

    name: str
    port: int
    clients: int
    work: float
    deadline: float

    @property
    def first(self) -> str:
        return str(CROWD + 1 + 1000 * (self.port - 7000))

    def chain(self, rig: Rig, **keys: object) -> Path:
        stage = {"source": str(HERE / "stages/work.c")}
        keys |= {"tenant": self.name, "deadline": f"{self.deadline}s", "cpu_limit": "60s"}
        return rig.chain("udp", stage, name=self.name, listen=f"udp/{self.port}", **keys)

    def stream(self, rig: Rig, rate: float, **changes: object) -> dict[str, object]:
        steps = int(self.work * steps_in_second(rig))
        return {**vars(self), "first": self.first, "rate": rate, "steps": steps} | changes


LIGHT = Kind("light", 7000, 50, 40e-6, 0.01)
HEAVY = Kind("heavy", 7001, 10, 5e-3, 0.5)
LOOPS = [Kind(f"loop{n}", 7002 + n, 1, 0, 0.01) for n in range(4)]


@functools.cache
def steps_in_second(rig: Rig) -> float:
    return statistics.median(
        float(output(*rig.server, rig.folder / "work_server")) for _ in range(5)
    )


def send(rig: Rig, seconds: float, *streams: dict[str, object]) -> list[Tally]:
    outcomes = json.loads(output(*rig.generator("work_load", seconds, json.dumps(streams))))
    return [
        {key: float("inf" if it is None else it) for key, it in each.items()} for each in outcomes
    ]


def servers(rig: Rig, isolations: list[str], kinds: list[Kind], *options: str) -> dict[str, Server]:
    """Each has met all of its clients already."""

    @contextmanager
    def warmed(name: str) -> Iterator[object]:
        server: AbstractContextManager[object]
        if name == "Linux":
            program = str(rig.folder / "work_server")
            server = rig.peers(
                *([program, str(it.port), it.first, str(it.clients)] for it in kinds)
            )
        else:
            server = rig.host([kind.chain(rig) for kind in kinds], name, "packets", *options)
        with server as host:
            send(
                rig, 0.5, *(it.stream(rig, 40 * it.clients, steps=0, deadline=0.05) for it in kinds)
            )
            yield host

    return {name: functools.partial(warmed, name) for name in ("Linux", *isolations)}


def _contenders(rig: Rig, isolations: list[str], kinds: list[Kind]) -> dict[str, Server]:
    """Linux gives each process a share. The last of these gives the tenants shares to match."""
    share = LIGHT.clients // HEAVY.clients
    (quotas := rig.folder / "quotas.yaml").write_text(f"tenants: {{light: {{cpu_share: {share}}}}}")
    weighted = servers(rig, isolations, kinds, "--quotas", str(quotas))[isolations[0]]
    return servers(rig, isolations, kinds) | {f"{isolations[0]}, {share}:1": weighted}


def _mix(rig: Rig, load: float, scale: float) -> Tally:
    parts = ((LIGHT, 0.8), (HEAVY, 0.2))
    light, heavy = send(
        rig, 5 * scale, *(it.stream(rig, load * part / it.work) for it, part in parts)
    )
    return light | {"heavy": heavy["met"]}


def _show(tallies: dict[str, Tally], load: float) -> None:
    for name, it in tallies.items():
        print(
            f"load {load:4.0%}  {name:12} light met {it['met']:7.2%}  "
            f"median {it['median']:6.0f} us  p99 {it['p99']:6.0f} us  "
            f"heavy met {it['heavy']:7.2%}  generator at most {it['lag']:.0f} us late",
            flush=True,
        )


def mixed(rig: Rig, isolations: list[str], scale: float) -> None:
    """Light and heavy requests, whose own work takes 50% to 100% of the core."""
    from matplotlib.figure import Figure

    loads, results = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0), []
    each = _contenders(rig, isolations, [LIGHT, HEAVY])
    for load in loads:
        results.append(in_turns(each, functools.partial(_mix, rig, load, scale), scale))
        _show(results[-1], load)
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    titles = {"met": "Light: 40 µs of work, due in 10 ms", "heavy": "Heavy: 5 ms, due in 500 ms"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name in results[0]:
            met = [100 * it[name][key] for it in results]
            axes.plot([100 * load for load in loads], met, marker="o", label=name)
        axes.set(title=title, xlabel="The stages' own work, % of the core", ylim=(0, 104))
        axes.set_ylabel("Deadlines met, %")
        axes.legend()
    figure.savefig(plot := ROOT / "target/deadlines.png")
    print(f"plotted in {plot}")


def loops(rig: Rig, isolations: list[str], scale: float) -> None:
    """The same mix at 70%, while four other tenants each have an endless loop."""

    def measure() -> Tally:
        started = send(rig, 0.05, *(it.stream(rig, 1e-3, steps=ENDLESS) for it in LOOPS))
        assert not any(it["met"] for it in started), "a loop ended"
        mix = _mix(rig, 0.7, scale)
        after = send(rig, 0.05, *(it.stream(rig, 1e-3, deadline=0.2) for it in LOOPS))
        assert not any(it["met"] for it in after), "a loop did not last"
        return mix

    _show(in_turns(_contenders(rig, isolations, [LIGHT, HEAVY, *LOOPS]), measure, scale), 0.7)


def decisions(rig: Rig, isolations: list[str], scale: float) -> None:
    """The scheduler's own time for a turn, with 10 and with 5,000 instances runnable."""
    program = [*rig.server, str(ROOT / "target/release/decide")]
    rounds = [[float(output(*program, jobs)) for jobs in (10, 5000)] for _ in range(5)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"10: {few:.1f} ns  5,000: {many:.1f} ns  {many / few:.2f} times")
