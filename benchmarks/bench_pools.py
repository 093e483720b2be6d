"""Many hosts on one real etcd. Each is the real agent, with a daemon that only says yes."""

import asyncio
import json
import os
import resource
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from rig import Rig, output

from edgectl._internal.agent import host as agent
from edgectl._internal.agent import settings
from edgectl._internal.agent.api import views
from edgectl._internal.agent.api.changes import Change
from edgectl._internal.agent.api.tokens import LOCAL
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.records import Needs
from edgectl._internal.agent.store.vault import Vault, ensure_key_file
from edgectl._internal.bench.results import Results
from edgectl._internal.daemon_protocol import LoadReply, PeersReply, StartupInfo, VersionReply
from edgectl.testing import Measurement

ETCD = "http://127.200.0.4:2379"
_NEEDS = Needs(
    platforms=["x86_64-sandbox"],
    isolation="auto",
    memory={"process": 1 << 20},
    modes=["sockets"],
    listen=["udp/7000"],
    addresses=[],
    matches=[],
    backends=[],
    secrets=[],
)
# What the simulated daemon answers, by route. Any other route gets `_STATUS`.
_REPLIES = {
    "/load": LoadReply(slot=0, memory=1 << 20),
    "/peers": PeersReply(port=1),
    "/version": VersionReply(
        digest="",
        instances=0,
        started=0,
        crashed=0,
        reports_responses=False,
        abandoned_requests=0,
        responses=0,
        responses_5xx=0,
        recent_5xx=[],
    ),
}
_STATUS = {"memory_limit": 1 << 34, "memory": 0}


class _Simulated(DaemonClient):
    def __init__(self) -> None:
        self.startup_info = StartupInfo(auto="process", keeps_privileges=None, link_hazards=[])

    async def read(self, route: str, body: object = None) -> bytes:
        return json.dumps(_REPLIES.get(route, _STATUS)).encode()


async def _live(folder: Path, name: str, hosts: dict[str, agent.Host]) -> None:
    (own := folder / name).mkdir()
    pool = {"etcd": {"endpoints": ETCD}, "registry": {"url": f"{ETCD}/no-registry"}}
    file = settings.Host.model_validate(
        {"name": name, "secrets_key": str(folder / "key"), "pool": pool}
    )
    async with asyncio.TaskGroup() as tasks:
        host = agent.Host(file, own, Database(own), Vault(folder / "key"), _Simulated(), tasks)
        await host.start(["process"])
        hosts[name] = host
        try:
            await asyncio.Event().wait()
        finally:
            await host.close()


async def _measure(results: Results, folder: Path, count: int, etcd: int, rest: float) -> None:
    hosts: dict[str, agent.Host] = {}

    def etcd_seconds() -> float:
        fields = Path(f"/proc/{etcd}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    async def timed(what: str, is_done: Callable[[], bool]) -> None:
        start, own, other = time.monotonic(), time.process_time(), etcd_seconds()
        async with asyncio.timeout(600):
            while not is_done():
                for life in lives:
                    if life.done() and not life.cancelled():
                        life.result()  # raises whatever ended that host
                await asyncio.sleep(0.05)
        for name, unit, value in (
            ("time", "s", time.monotonic() - start),
            ("etcd's processor time", "s", etcd_seconds() - other),
            ("each host's", "ms", 1000 * (time.process_time() - own) / count),
        ):
            results.add(Measurement(name, unit, [value], what))

    def rows() -> list[dict[str, Any]]:
        pool = PoolView.of(hosts["host0"].store)
        return [views.summary(pool, name) for name in pool.chains]

    async def deploy(name: str, digest: str, replicas: int) -> None:
        change = Change(hosts["host0"].store, hosts["host0"].vault, LOCAL, "default")
        change.release(f"default/{name}", digest, _NEEDS, {"replicas": replicas, "watch_ns": 0})
        assert await change.commit(), "another change came between"

    def are_all_live() -> bool:
        return all(it["state"] == "live" for it in rows())

    lives = [asyncio.create_task(_live(folder, f"host{n}", hosts)) for n in range(count)]
    await timed(
        f"{count} hosts join at once",
        lambda: (
            len(hosts) == count
            and all(
                not it.store.problem and len(it.store.values["hosts"]) == count
                for it in hosts.values()
            )
        ),
    )
    end = time.monotonic() + rest
    await timed("at rest", lambda: time.monotonic() > end)
    for what, digest in (
        ("a new chain on all", "sha256:1"),
        ("its update, a quarter at a time", "sha256:2"),
    ):
        await deploy("everywhere", digest, 0)
        await timed(what, are_all_live)
    first = asyncio.gather(*(deploy(f"small{n}", "sha256:3", 3) for n in range(count // 2)))
    await timed(f"{count // 2} chains on 3 hosts each", lambda: first.done() and are_all_live())
    await first
    for life in lives[-count // 10 :]:
        life.cancel()
    await timed(
        "a tenth of the hosts leave",
        lambda: (
            len(hosts["host0"].store.values["hosts"]) <= count - count // 10
            and sum(it["state"] != "live" for it in rows()) == 1
        ),
    )
    for life in lives:
        life.cancel()
    await asyncio.wait(lives)


def bench_pool(rig: Rig, results: Results, capfd: pytest.CaptureFixture[str]) -> None:
    """200 real agents in one process, each with a simulated daemon, and one etcd."""
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    ensure_key_file(rig.folder / "key")
    peer = ETCD.replace("2379", "2380")
    command = (
        f"etcd --listen-client-urls {ETCD} --advertise-client-urls {ETCD} --listen-peer-urls {peer}"
    )
    with subprocess.Popen(command.split(), cwd=rig.folder, stderr=subprocess.DEVNULL) as etcd:
        try:
            output("etcdctl", "--endpoints", ETCD, "--command-timeout=30s", "endpoint", "health")
            asyncio.run(
                _measure(results, rig.folder, rig.count(200, 10), etcd.pid, rig.seconds(10))
            )
        finally:
            etcd.kill()
    results.target(
        "times that a host lost touch", capfd.readouterr().err.count("out of touch"), at_most=0
    )
