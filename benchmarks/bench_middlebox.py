"""Middlebox chains between two links, beside Open vSwitch and the Linux bridge."""

import functools
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from rig import Rig, Server, build_bundle, output

from edgectl._internal.bench.generator import Outcome
from edgectl._internal.bench.measurement import divide
from edgectl._internal.bench.results import Results
from edgectl.testing import Host, Measurement

BLOCKED = [23, 25, 135, 137, 139, 445, 1900, 5353]  # the UDP ports that every firewall drops
RULES = [
    *({"action": "drop", "proto": "udp", "port": port} for port in BLOCKED),
    {"action": "accept", "direction": "out"},
]
FIREWALL = {"use": "firewall", "with": {"rules": RULES}}


def middlebox(rig: Rig, *stages: object, warm: int = 1) -> Path:
    """Builds a chain that takes all traffic between two links, and returns its bundle."""
    return build_bundle(
        rig.chain(*stages, match="all", address=None, pool={"warm": warm, "max": 8192})
    )


class FirewallChain(NamedTuple):
    grouping: str  # "one group" or "a group each"
    length: int
    bundle: Path


def chains_of_each_length(rig: Rig) -> Iterator[FirewallChain]:
    """Builds chains of 1 to 6 firewalls, in one sandbox and in a sandbox each."""
    for grouping in ("one group", "a group each"):
        for length in rig.points(1, 2, 4, 6):
            groups = [0] * length if grouping == "one group" else range(length)
            stages = ({**FIREWALL, "group": f"g{group}"} for group in groups)
            yield FirewallChain(grouping, length, middlebox(rig, *stages))


@contextmanager
def _edgectl(rig: Rig, path: Path, isolation: str, port_kind: str) -> Iterator[None]:
    options = ["--interface", f"{port_kind}:far", "--uplink", f"{port_kind}:up0"]
    with Host(path, isolation=isolation, options=options, prefix=rig.server_prefix, timeout=600):
        yield


@contextmanager
def _open_vswitch(rig: Rig) -> Iterator[None]:
    """Runs Open vSwitch's user-space datapath, with the same rules as `FIREWALL`."""
    folder = rig.folder / "ovs"
    folder.mkdir(exist_ok=True)
    (folder / "conf.db").unlink(missing_ok=True)
    prefix = [*rig.server_prefix, "env", *(f"OVS_{it}DIR={folder}" for it in ("RUN", "LOG", "DB"))]
    output(*prefix, "ovsdb-tool", "create")
    with ExitStack() as stack:
        for command in (["ovsdb-server", f"--remote=punix:{folder}/db.sock"], ["ovs-vswitchd"]):
            daemon = stack.enter_context(subprocess.Popen([*prefix, *command, "-vconsole:off"]))
            stack.callback(daemon.terminate)
        port = "-- add-port br0 {0} -- set interface {0} ofport_request={1}"
        ports = f"{port.format('far', 1)} {port.format('up0', 2)}"
        bridge = "add-br br0 -- set bridge br0 datapath_type=netdev fail_mode=secure"
        output(*prefix, "ovs-vsctl", "--retry", "--timeout=30", *bridge.split(), *ports.split())
        stack.callback(output, *prefix, "ovs-vsctl", "del-br", "br0")
        for flow in (
            "table=0,ip,actions=ct(table=1)",
            "table=1,priority=9,in_port=1,ct_state=+trk+est,actions=2",
            "table=1,priority=9,in_port=2,ct_state=+trk+est,actions=1",
            *(f"table=1,priority=5,udp,tp_dst={port},actions=drop" for port in BLOCKED),
            # Conntrack calls a flow new until it is answered. The mark shows that the flow's first
            # packet has been committed, so that later packets skip the commit.
            "table=1,priority=3,in_port=1,ip,ct_state=+trk+new,ct_mark=1,actions=2",
            "table=1,priority=2,in_port=1,ip,ct_state=+trk+new,actions=ct(commit,exec(set_field:1->ct_mark)),2",
        ):
            output(*prefix, "ovs-ofctl", "add-flow", "br0", flow)
        yield


@contextmanager
def _bridge(rig: Rig) -> Iterator[None]:
    """Sets up a Linux bridge, with the rules of `FIREWALL` in nftables."""
    rules = "".join(f"udp dport {port} drop; " for port in BLOCKED)
    table = (
        "add table inet t { chain f { type filter hook forward priority 0; policy drop; "
        f"ct state established,related accept; {rules}ip saddr 198.19.0.0/16 accept; }}; }}"
    )
    with ExitStack() as stack:
        output(*rig.server_prefix, "ip", "link", "add", "br0", "up", "type", "bridge")
        stack.callback(output, *rig.server_prefix, "ip", "link", "delete", "br0")
        for name in ("far", "up0"):
            output(*rig.server_prefix, "ip", "link", "set", name, "master", "br0")
        output(*rig.server_prefix, "sysctl", "-q", "net.bridge.bridge-nf-call-iptables=1")
        output(*rig.server_prefix, "nft", table)
        stack.callback(output, *rig.server_prefix, "nft", "flush ruleset")
        # The kernel would bridge on the generator's core. RPS moves that work to the server's.
        steer = [
            *rig.server_prefix,
            "sh",
            "-c",
            'echo "$0" > /sys/class/net/far/queues/rx-0/rps_cpus',
        ]
        output(*steer, f"{1 << max(os.sched_getaffinity(0)):x}")
        stack.callback(output, *steer, "0")
        yield


def _load(rig: Rig, size: int, clients: int, seconds: float, *more: object) -> Outcome:
    """Measures frames of `size` bytes, after a warm-up that gives every client its instance or its
    flow entry.
    """
    frames = ["frame-load", "near", "back", size, clients]
    rig.run_generator(*frames, max(clients / 2000, rig.seconds(0.3)), "--rate", 20_000)
    time.sleep(0.1)
    return rig.load(*frames, seconds, *more)


def bench_forwarding(rig: Rig, results: Results) -> None:
    """From one veth through a firewall of nine rules to another. Open vSwitch has its user-space
    datapath. Each server's figure is the better of two runs: one with 1,024 frames in flight, and a
    flood at 1.5 times the rate of that run.
    """
    path = middlebox(rig, FIREWALL, warm=100)
    seconds = rig.seconds(1)
    loads = {
        f"{size:,} bytes, clients: {count}": (size, count)
        for size, count in rig.points((64, 1), (1500, 1), (64, 100))
    }
    servers: dict[str, Server] = {
        "Open vSwitch": functools.partial(_open_vswitch, rig),
        "bridge, nftables": functools.partial(_bridge, rig),
    } | {
        f"{isolation}, {kind}": functools.partial(_edgectl, rig, path, isolation, kind)
        for isolation in rig.isolations
        for kind in ("packet", "xdp")
    }

    # Losses narrow the generator's window, so a server with small buffers does better flooded.
    def measure(_: object) -> Iterator[Measurement]:
        for name, load in loads.items():
            windowed = _load(rig, *load, seconds).rate(name)
            flooded = _load(rig, *load, seconds, "--rate", 1.5 * windowed.value).rate(name)
            yield max(windowed, flooded, key=lambda it: it.value)

    results.in_turns(servers, measure, rig.rounds())
    for name in (it for it in servers if it.startswith("process")):
        least = min(results.ratio(name, "Open vSwitch", load) for load in loads)
        results.target(f"{name} / Open vSwitch, at worst", least, at_least=1)


def bench_lengths(rig: Rig, results: Results) -> None:
    """64-byte frames between veths through 1 to 6 firewalls, as one group and a group each."""
    chains = list(chains_of_each_length(rig))
    isolation = rig.isolations[0]
    for grouping, count, path in chains * rig.rounds():
        with _edgectl(rig, path, isolation, "packet"):
            outcome = _load(rig, 64, 1, rig.seconds(1))
        results.add(outcome.rate("frames", subject=grouping, axis="stages", at=count))
    six, one = (results.get("one group", "frames", count).value for count in (6, 1))
    results.target(f"{isolation}: six stages / one", six / one, at_least=0.7)


def bench_firewalls(rig: Rig, results: Results) -> None:
    """The latency through 10 and through 2,000 personal firewalls, at 10,000 frames a second."""
    counts = (10, rig.count(2000, 20))
    pace = (rig.seconds(1), "--rate", 10_000)
    path = middlebox(rig, FIREWALL, warm=counts[1])
    bare = rig.load("frame-load", "loop0", "loop1", 64, 10, *pace).latency(subject="a bare veth")
    results.add(bare)
    for isolation in rig.isolations:
        names = {count: f"{isolation}, {count:,} firewalls" for count in counts}
        with _edgectl(rig, path, isolation, "packet"):
            for count in counts * rig.rounds():
                results.add(_load(rig, 64, count, *pace).latency(subject=names[count]))
        few, many = (results.get(it, "latency").value - bare.value for it in names.values())
        results.target(f"{isolation}: added by 2,000 / by 10", divide(many, few), at_most=2)
