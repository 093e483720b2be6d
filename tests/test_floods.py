"""Forged and endless new sources, and a soak of everything at once."""

import ipaddress
import random
import re
import socket
import struct
import time
from pathlib import Path

import frames
import pytest
from support import REUSED, SERVICE, children, eventually, exchange, read, row, under

FORGED = {4: ipaddress.ip_address("198.19.0.1"), 6: ipaddress.ip_address("2001:db8:1::1")}


@pytest.fixture
def flooded(serve, chain, link, isolation):
    """Serves these stages on a link. `forge` sends a packet from each of those sources."""
    link.ip(f"link set far address {frames.REMOTE_MAC.hex(':')}", link.edge)

    def start(*stages, **keys):
        keys = {"listen": ["tcp/7000", "udp/7000"], "address": list(SERVICE.values())} | keys
        host = serve(
            chain("tcp", "udp", *stages, **keys), isolation=isolation, workers=1, **link.serving
        )
        raw = link.raw()

        def forge(sources, make, *rest, version=4):
            for first in range(0, len(sources), 200):
                due = row(host)["messages_in"] + len(part := sources[first : first + 200])
                for number in part:
                    ends = str(FORGED[version] + number), SERVICE[version]
                    raw.send(frames.frame(make(*ends, (5000, 7000), *rest)))
                eventually(lambda due=due: row(host)["messages_in"] >= due)

        host.forge = forge
        return host

    return start


@under(*REUSED)
@pytest.mark.parametrize("version", [4, 6])
def test_forged_syns_hold_few_instances_and_real_clients_get_through(flooded, link, version):
    host, start = flooded("echo", instance="per-flow"), time.monotonic()
    known = link.connect(version=version)
    host.forge(range(5000), frames.tcp, frames.SYN, version=version)
    assert (started := row(host)["started"]) <= 1 + 64 + 2 * (time.monotonic() - start)
    for number in (0, 1, 0x7FFFFFFF):
        host.forge(range(4000, 4400), frames.tcp, frames.ACK, (2, number), version=version)
    assert row(host)["started"] == started
    # Any that got an instance after the first 64 may be among these.
    assert 1200 - 3 * max(0, started - 65) <= row(host)["drops"]["no_flow"] <= 1200
    data = random.Random(1).randbytes(2_000_000)
    assert exchange(known, data) == data

    for _ in range(20):
        host.forge(range(6000, 6100), frames.tcp, frames.SYN, version=version)
        cookies, sock = row(host)["syn_cookies"], link.connect(version=version)
        if row(host)["syn_cookies"] > cookies:
            break
    else:
        pytest.fail("no real client was challenged")
    info = sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 8)
    assert struct.unpack("5xB2x", info)[0] & 6 == 6, "no selective acknowledgements, or no scaling"
    assert exchange(sock, data) == data
    assert host.status()["packet_path_allocations"] == 0


def test_forged_syns_leave_half_of_a_small_limit(flooded, link):
    host = flooded("stream.c", instance="per-flow", max_clients=4)
    host.forge(range(100), frames.tcp, frames.SYN)
    for _ in range(2):
        (sock := link.connect()).sendall(b"hi")
        assert read(sock, 1) == b"1"
    assert row(host)["instances"] == 4


@under("process")
def test_honest_handshakes_are_never_challenged(flooded, link):
    host = flooded("echo", instance="per-flow")
    for _ in range(300):
        with link.connect() as sock:
            assert exchange(sock, b"hi") == b"hi"
    assert row(host)["syn_cookies"] == 0


@under(*REUSED)
def test_new_sources_displace_no_one(flooded, link):
    host = flooded("load.c", max_clients=3000, pool={"warm": 2, "max": 4})
    known = link.client()
    for count in range(1, 31):
        assert known.request(b"hi") == b"%d" % count
        host.forge(range(200 * count, 200 * count + 200), frames.udp)
    eventually(lambda: row(host)["started"] == 3000)
    assert (row(host)["drops"]["max_clients"], row(host)["evicted"]) == (3001, 0)
    assert row(host)["memory"] < 16 << 20


@under(*REUSED)
def test_a_soak_ends_where_it_began(flooded, link):
    host = flooded(
        "load.c", instance="per-flow", idle_timeout="1500ms", deadline="50ms", cpu_limit="30ms"
    )
    rng, process = random.Random(1), Path(f"/proc/{host.process.pid}")

    def resident_kib():
        return sum(
            map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", (process / "status").read_text()))
        )

    def holdings():
        folders = [len(list((process / name).iterdir())) for name in ("fd", "task")]
        return (
            *folders,
            len(children(host.process.pid)),
            row(host)["instances"],
            row(host)["sandboxes"],
        )

    def storm(first):
        for step in range(first, first + 12):
            sources = range(400 * step, 400 * step + 400)
            host.forge(sources[:200], frames.udp, rng.choice([b"hi", b"fill 10"]))
            host.forge(sources[200:], frames.tcp, frames.SYN)
            host.forge(sources[:10], frames.udp, rng.choice([b"crash", b"fill 500", b"hi"]))
            host.forge(sources[10:11], frames.udp, b"work 1000")
            with link.connect() as sock:
                sock.sendall(rng.choice([b"crash", b"hi"]))
        eventually(lambda: holdings() == before, timeout=60)
        # A spare keeps its last clients' pages, which vary. Crashes replace the spares.
        crashed = row(host)["crashed"]
        host.forge(sources[:4], frames.udp, b"crash")
        eventually(lambda: row(host)["crashed"] >= crashed + 4 and holdings() == before, timeout=60)

    time.sleep(0.2)
    before = holdings()
    # The first use of each table takes its pages for good. The verdict cache has 65,536 entries.
    host.forge(range(30_000, 100_000), frames.tcp, frames.SYN)
    storm(0)
    storm(12)
    resident, counted = resident_kib(), host.status()["memory"]
    storm(24)
    storm(36)
    assert resident_kib() < resident + 3072
    assert host.status()["memory"] < counted + (2 << 20)
    assert min(row(host)[key] for key in ("crashed", "woken", "syn_cookies", "expired")) > 0
    assert host.status()["packet_path_allocations"] == 0
    assert link.client().request(b"hi") == b"1"
