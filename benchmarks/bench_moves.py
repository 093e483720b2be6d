"""A host pool of three: live moves, requests through another host, and hosts that are killed.

The hosts are those of tests/three_hosts.py, so they have etcd and a router to themselves.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import histories
import list_clients
import process_moves
import pytest
from bench_web import make_certificate
from object_store import ObjectStore
from process_moves import CRIU, GVISOR
from rig import HERE, ROOT, SERVICE, Rig, output
from three_hosts import NAMES, SOURCES, ThreeHosts

from edgectl._internal.bench.generator import Generator, Outcome
from edgectl._internal.bench.results import Results
from edgectl._internal.bench.traffic import Traffic
from edgectl.testing import Measurement

PORT = 7000
SOURCE, TARGET = NAMES[:2]
KEYED = "keyed"  # the per-key chain's name
FIRST_CPU, *_, LAST_CPU = map(str, sorted(os.sched_getaffinity(0)))
BOTH_CPUS = f"{FIRST_CPU},{LAST_CPU}"


@contextmanager
def _three_hosts(
    rig: Rig, mode: str, *chains: Path, target_cpu: str = FIRST_CPU
) -> Iterator[ThreeHosts]:
    """Serves the chains on all three hosts. `TARGET` is on its CPU, and the rest on the last."""
    folder = Path(tempfile.mkdtemp(dir=rig.folder))
    with ThreeHosts(folder, mode, isolation=rig.isolations[0]) as pool:
        for name, node in pool.nodes.items():
            node.command[:0] = ["taskset", "-c", target_cpu if name == TARGET else LAST_CPU]
        pool.start()
        for chain in chains:
            pool.deploy(chain)
        yield pool


def _keyed_chains(rig: Rig) -> list[Path]:
    """A counter for each key, and a front that takes /ANYTHING/KEY to it."""
    counter = {"source": str(HERE / "stages/keyed_counter.c")}
    route = {"use": "route", "with": {"routes": [{"backend": "app", "key": {"segment": 2}}]}}
    backends = {"app": f"chain://{KEYED}"}
    return [
        rig.chain("http", counter, name=KEYED, address=None, instance="per-key", idle_timeout="1h"),
        rig.chain("tcp", "http", route, name="front", backends=backends, listen=f"tcp/{PORT}"),
    ]


def _tls_counter(rig: Rig) -> Path:
    make_certificate(rig)
    tls = {"use": "tls", "with": {"cert": "cert.pem", "key": "key.pem"}}
    counter = {"source": str(ROOT / "chains/counter.c")}
    return rig.chain("tcp", tls, counter, name="secure", listen=f"tcp/{PORT}")


def _drain(pool: ThreeHosts) -> float:
    """Moves all that `SOURCE` has to `TARGET`. Returns the seconds that the command took."""
    start = time.monotonic()
    pool.cli("hosts", "drain", SOURCE, "--to", TARGET)
    return time.monotonic() - start


def _resume(pool: ThreeHosts, *, has_keys: bool) -> None:
    """Waits until `SOURCE` serves every chain again, and has its share of the partitions."""
    pool.cli("hosts", "resume", SOURCE)
    api = pool.nodes[SOURCE].api
    names = [it["name"] for it in pool.nodes[TARGET].api.status()["chains"]]

    def is_serving(name: str) -> bool:
        hosts = api.get(f"/v1/chains/default/{name}")["hosts"]
        return bool(hosts.get(SOURCE, {}).get("state") == "ready")

    pool.wait(lambda: all(map(is_serving, names)))
    if has_keys:
        list_clients.await_balance(pool, [KEYED])


@contextmanager
def _steady_client(pool: ThreeHosts, *arguments: object) -> Iterator[Callable[[], float]]:
    """Runs steady_client.py. Gives a function for its longest wait since the function's last call.

    The client has a real-time priority, so that it need not wait for a worker that is polling.
    """
    script = [sys.executable, HERE / "steady_client.py", *arguments]
    command = [*pool.prefix(), "chrt", "--fifo", "1", *map(str, script)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as client:

        def longest_wait() -> float:
            assert client.stdin
            assert client.stdout
            client.stdin.write("\n")
            return float(client.stdout.readline())

        assert client.stdout
        assert client.stdout.readline(), "the client got no reply"
        yield longest_wait


def bench_move_pause(rig: Rig, results: Results) -> None:
    """The longest that a client waits for a reply during `hosts drain --to`, in packet mode. The
    client asks again half a millisecond after each reply, and checks each count. The source and the
    target have a core each. A key's client asks the target, so its requests are forwarded at first.
    The peer is CRIU's dump and restore of `sleep`, or where CRIU cannot run, gVisor's start of
    `echo`. "Left alone" is the same client's longest wait over as long a time without a move.
    """
    peers: dict[str, Callable[[], float]] = {GVISOR: partial(process_moves.gvisor_us, rig)}
    if process_moves.can_run_criu():
        peers[CRIU] = process_moves.criu_us
    else:
        results.notes.append("CRIU cannot run on this machine, so the peer is gVisor.")
    subjects = {
        "a counter": ("udp", [rig.counter(name="counter")]),
        "a TLS connection": ("tls", [_tls_counter(rig)]),
        "a key": ("http", _keyed_chains(rig)),
    }
    for subject, (kind, chains) in subjects.items():
        has_keys = kind == "http"
        with _three_hosts(rig, "packets", *chains) as pool:
            for number in range(1, 1 + rig.rounds(7)):
                _resume(pool, has_keys=has_keys)
                source = SOURCES[TARGET if has_keys else SOURCE][number]
                key = list_clients.new_keys(pool, SOURCE, KEYED)[0] if has_keys else ""
                with _steady_client(pool, kind, source, SERVICE, PORT, f"/{key}") as longest_wait:
                    time.sleep(rig.seconds(3))
                    longest_wait()
                    seconds = _drain(pool)
                    results.add(Measurement("pause", "us", [longest_wait()], subject))
                    time.sleep(seconds)
                    results.add(Measurement("left alone", "us", [longest_wait()], subject))
                    moved = pool.nodes[TARGET].row(chains[0].stem)
                    assert moved["moved_in"] >= number, "the instance did not move"
                for peer, time_us in peers.items():
                    results.add(Measurement("pause", "us", [time_us()], peer))
    *_, peer = peers
    for subject in subjects:
        results.target(f"{subject} / {peer}", results.ratio(subject, peer, "pause"), at_most=0.05)


def _move_rate(pool: ThreeHosts, chain: str) -> float:
    """Drains `SOURCE`, and times that until `TARGET` has all of this chain's instances."""
    leaving, staying = (pool.nodes[name].row(chain)["instances"] for name in (SOURCE, TARGET))
    start = time.monotonic()
    pool.cli("hosts", "drain", SOURCE, "--to", TARGET, "--wait", "0")
    while pool.nodes[TARGET].row(chain)["instances"] < leaving + staying:
        assert time.monotonic() < start + 300, "some instances did not move"
        time.sleep(0.02)
    return float(leaving / (time.monotonic() - start))


def bench_move_rate(rig: Rig, results: Results) -> None:
    """`hosts drain --to` with 10,000 parked counters, of clients and of keys, in packet mode. The
    time is from the command's start until the target has them all, which is asked every 20 ms. Each
    instance then has to answer 2. The source and the target have a core each.
    """
    count = rig.count(10_000)
    keyed_counts = rig.compile("keyed_counts", HERE / "loads/keyed_counts.c")

    def ask_clients(pool: ThreeHosts, expected_count: int) -> None:
        generator = Generator(SERVICE, pool.prefix(), SOURCES[None])
        traffic = Traffic("udp", PORT, b"hi", b"%d\n" % expected_count)
        plan: dict[str, Any] = {"rate": 2000, "clients": 4096, "is_fresh": True, "timeout": 30}
        outcome = generator.run(traffic, seconds=count / plan["rate"], **plan)
        assert not outcome.lost, outcome.problem

    def ask_keys(pool: ThreeHosts, _: int) -> None:
        """The program knows each key's count, and a third of the keys are the source's."""
        addresses = (SOURCES[TARGET][0], SERVICE, PORT)
        plan = (10, 0, 3 * count, "each", 3 * count, 0)
        report = output(*pool.prefix(), keyed_counts, *addresses, pool.folder / "counts", *plan)
        assert Outcome.of(json.loads(report)).answered == 3 * count

    subjects = {
        "clients": (ask_clients, [rig.counter(idle_timeout="1h")]),
        "keys": (ask_keys, _keyed_chains(rig)),
    }
    for subject, (ask, chains) in [*subjects.items()] * rig.rounds():
        name = chains[0].stem
        with _three_hosts(rig, "packets", *chains) as pool:
            _resume(pool, has_keys=name == KEYED)
            ask(pool, 1)
            time.sleep(rig.seconds(5))
            results.add(Measurement("instances moved", "/s", [_move_rate(pool, name)], subject))
            _drain(pool)  # which waits until etcd has the new owners
            pool.route(TARGET)
            pool.kill(SOURCE)
            ask(pool, 2)


def _wrk(rig: Rig, pool: ThreeHosts, cpus: str, keys: list[str], seconds: float) -> Measurement:
    options = ["--threads", 1, "--connections", rig.count(100, 4), "--timeout", 60]
    options += ["--duration", max(round(seconds), 1), "--script", HERE / "loads/each_key.lua"]
    command = [*pool.prefix(), "taskset", "-c", cpus, "wrk", *options, f"http://{SERVICE}:{PORT}"]
    report = json.loads(output(*command, "--", *(f"/{it}" for it in keys)).splitlines()[-1])
    assert report["answered"]
    assert not report["failed"]
    return Measurement("requests", "/s", [1e6 * report["answered"] / report["microseconds"]])


@pytest.mark.parametrize("cores", ["two cores", "one core"])
def bench_forwarding(rig: Rig, results: Results, cores: str) -> None:
    """wrk keeps 100 connections to one host in socket mode, and asks for the counters of 100 keys
    in turn. Either that host owns all of those keys, or one other host does. With two cores, each
    of the two hosts has one, and wrk may use both. With one core, the hosts share it, and wrk has
    the other.
    """
    target_cpu, load_cpus = (
        (FIRST_CPU, BOTH_CPUS) if cores == "two cores" else (LAST_CPU, FIRST_CPU)
    )
    owners = {"local": SOURCE, "through another host": TARGET}
    with _three_hosts(rig, "sockets", *_keyed_chains(rig), target_cpu=target_cpu) as pool:
        list_clients.await_balance(pool, [KEYED])
        keys = {
            subject: list_clients.new_keys(pool, owner, KEYED, rig.count(100, 4))
            for subject, owner in owners.items()
        }
        for subject in [*owners] * rig.rounds(5):
            if rig.scale == 1:
                _wrk(rig, pool, load_cpus, keys[subject], 3)  # which grows the warm pools
            rate = _wrk(rig, pool, load_cpus, keys[subject], rig.seconds(4))
            results.add(replace(rate, subject=subject))
        for subject, owner in owners.items():
            assert pool.nodes[owner].row(KEYED)["instances"] == len(keys[subject])
    local, forwarded = owners
    results.target(
        f"{forwarded} / {local}", results.ratio(forwarded, local, "requests"), at_least=0.5
    )


def bench_kills(rig: Rig, results: Results) -> None:
    """A random host is killed and started again, 100 times, while six clients read and append to
    stored lists through all three. The lease is 3 s, and the store is SeaweedFS. After each kill,
    tests/histories.py checks the clients' history, and any anomaly fails the benchmark. At the end
    all hosts are killed and lose their local copies, and every list is read from the store.
    """
    chance, stored, acknowledged = random.Random(1), list_clients.STORED, []
    with (
        ObjectStore(Path(tempfile.mkdtemp(dir=rig.folder))) as store,
        ThreeHosts(Path(tempfile.mkdtemp(dir=rig.folder)), store=store, lease=3) as pool,
    ):
        store.start()
        list_clients.deploy_lists(pool.start(), [stored])
        for _ in range(rig.count(100)):
            list_clients.await_balance(pool, [stored])
            keys = [key for name in NAMES for key in list_clients.new_keys(pool, name, stored, 2)]
            victim, survivor = chance.sample(NAMES, 2)
            with list_clients.Clients(pool, keys, patience=1, pause=0.005) as clients:
                time.sleep(chance.uniform(0.2, 1))
                start = time.monotonic()
                pool.kill(victim)
                clients.write_each_key(via=survivor)
                outage_us = 1e6 * (time.monotonic() - start)
                results.add(Measurement("until every key takes writes again", "us", [outage_us]))
                pool.restart(victim)
                pool.await_live()
                list_clients.await_balance(pool, [stored])
            writes = histories.acknowledged(clients.history.operations)
            acknowledged += [(it.key, it.value) for it in writes]
        list_clients.restart_from_the_object_store(pool)
        reads = list_clients.Clients(pool, list(dict(acknowledged))).read_each_key()
    kept = {(key, value) for key, read in reads.items() for value in read.answer.values}
    results.add(Measurement("acknowledged writes", "", [len(acknowledged)]))
    results.target("acknowledged writes lost", len(set(acknowledged) - kept), at_most=0)
