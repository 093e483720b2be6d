"""Very many clients: keeping them, taking new ones, and a flood of them."""

import dataclasses
import functools
import itertools
import sys
import time

from deadlines import LIGHT, send, servers
from rig import CROWD, Rig, Server, Tally, in_turns, output, percentile, used_kib


def parked(rig: Rig, isolations: list[str], scale: float) -> None:
    """100,000 and then 1,000,000 counters: their memory, and waking one beside starting one."""
    chain = rig.counter(idle_timeout="1h", max_clients=1_010_000)
    output(sys.executable, "-Pm", "edgectl", "build", chain)
    sample = int(2000 * scale)
    for name in isolations:
        before, first = used_kib(scale), 0
        with rig.host(chain, name) as host:
            for total in (int(100_000 * scale), int(1_000_000 * scale)):
                interval = 50 if name == "process" else 150
                rig.load(1, 1000, first=3_000_000)  # resolves the address
                lost = rig.load(total - first, interval, first).count(None)
                time.sleep(1)
                used, counted = used_kib(scale) - before, host.status()["memory"]
                woken = percentile(rig.load(sample, 1000, first, count=2), 0.5)
                new = percentile(rig.load(sample, 1000, total), 0.5)
                wrong = rig.load(total - first - sample, interval, first + sample, 2).count(None)
                print(
                    f"{name:8} {total:9,} clients in {used / 1024:5.0f} MiB "
                    f"(the host counts {counted >> 20})  lost {lost}  "
                    f"not told 2 next time {wrong}  wake {woken:.1f} us  start {new:.1f} us  "
                    f"{woken / new:.2f} times",
                    flush=True,
                )
                first = total + sample


def churn(rig: Rig, isolations: list[str], scale: float) -> None:
    """The most new clients a second of whom 99% get an answer within 20 ms."""

    def measure() -> Tally:
        too_short, enough, firsts = 2, 512, itertools.count(1, 300_000)
        rig.load(1, 1000)
        while enough - too_short > max(1, enough // 30):
            interval = int((enough * too_short) ** 0.5) + 1
            interval = min(interval, enough - 1)
            clients = min(int(2e6 * scale / interval), 300_000)
            if percentile(rig.load(clients, interval, next(firsts)), 0.99) < 20_000:
                enough = interval
            else:
                too_short = interval
        return {"rate": 1e6 / enough}

    # The peer's process ends with its reply. Our instances either end too, or are all kept.
    chains = {
        "leaving": rig.counter(name="leaving", idle_timeout="1ms"),
        "staying": rig.counter(name="staying", max_clients=2_000_000),
    }
    each: dict[str, Server] = {"fork": lambda: rig.peers([rig.folder / "udp_server", "fork"])}
    for name, (fate, chain) in itertools.product(isolations, chains.items()):
        each[f"{name}, {fate}"] = functools.partial(rig.host, chain, name)
    tallies = in_turns(each, measure, scale)
    for name, it in tallies.items():
        print(
            f"{name:18} {it['rate']:6.0f}/s  {it['rate'] / tallies['fork']['rate']:.1f} times fork"
        )


def flood(rig: Rig, isolations: list[str], scale: float) -> None:
    """200 established clients ask 2,000 times a second, while 100,000 new sources a second do."""
    kind = dataclasses.replace(LIGHT, clients=200, work=0, deadline=1)

    def measure() -> Tally:
        sources = kind.stream(rig, 100_000, clients=0, first=str(CROWD + 100_000))
        own, others = send(rig, 5 * scale, kind.stream(rig, 2000), sources)
        return own | {"flood": others["rate"], "served": others["rate"] * others["met"]}

    for name, it in in_turns(servers(rig, isolations, [kind]), measure, scale).items():
        print(
            f"{name:8} lost {1 - it['met']:6.2%}  median {it['median']:6.0f} us  "
            f"p99 {it['p99']:6.0f} us  flood {it['flood']:.0f}/s, "
            f"of which answered {it['served']:.0f}/s  generator at most {it['lag']:.0f} us late"
        )
