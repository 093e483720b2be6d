"""A start serves each chain as soon as it can, those with waiting clients first."""

import random
import select
import socket
from contextlib import suppress

import pytest
from support import SERVICE, TIMEOUT, eventually, read

from edgectl._internal.agent.rollout.restoring import MAX_LOADS, MAX_TENANT_LOADS, RestoreOrder


def needs(*callees, is_middlebox=False):
    return {"callees": dict.fromkeys(callees, False), "matches": [[]] if is_middlebox else []}


def test_a_waiting_chain_and_its_callees_pass_the_others():
    chains = {f"t/other{n}": needs() for n in range(5)}
    chains |= {"t/front": needs("app", "missing"), "t/app": needs("db"), "t/db": needs()}
    order = RestoreOrder(chains | {"t/box": needs(is_middlebox=True)})
    assert order.take_startable() == ["t/box", "t/other0", "t/other1"]
    order.hurry(["t/front"])
    for name in ("t/db", "t/app", "t/front"):
        assert order.take_startable() == [name]
        order.finish(name)
    assert order.take_startable() == []


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_of_calls_is_restored_within_the_limits(seed):
    rng = random.Random(seed)
    names = [f"c{n}" for n in range(8)]
    chains = {
        f"t{tenant}/{name}": needs(*rng.sample(names, rng.randrange(3)))
        for tenant in range(rng.randrange(1, 20))
        for name in names
    }
    order, loading, finished = RestoreOrder(chains), [], []
    while loading := loading + order.take_startable():
        assert len(loading) <= 2 * MAX_LOADS
        tenants = [name.partition("/")[0] for name in loading]
        assert max(map(tenants.count, tenants)) <= 2 * MAX_TENANT_LOADS
        finished.append(loading.pop(rng.randrange(len(loading))))
        order.finish(finished[-1])
        order.hurry(rng.sample(sorted(chains), rng.randrange(2)))
    assert sorted(finished) == sorted(chains)


# An agent whose loads of the chains `held*` wait until the test makes a file of that name.
HOLDING_AGENT = """
import asyncio, os, pathlib
from edgectl._internal import cli
from edgectl._internal.agent.rollout.versions import Versions
load = Versions._load
async def held_load(self, name, *arguments, **more):
    permit = pathlib.Path(os.environ["EDGECTL_HOME"], name.partition("/")[2])
    while permit.name.startswith("held") and not permit.exists():
        await asyncio.sleep(0.02)
    return await load(self, name, *arguments, **more)
Versions._load = held_load
cli.main()
"""


def test_clients_queue_and_are_served_before_ready(request, nodes, version, mode):
    link = request.getfixturevalue("link") if mode == "packets" else None
    place = {"prefix": link.prefix(link.edge), "interface": "far"} if link else {}
    node = nodes(workers=1, **place).start()
    # The first two take all of the tenant's ordinary loads.
    ports = {"held1": 7001, "held2": 7002, "wanted": 7003}
    for name, port in ports.items():
        keys = {"listen": f"tcp/{port}", "address": SERVICE[4], "pool": {"warm": 6}}
        node.cli("deploy", version("word", first="tcp", name=name, **keys))
    node.stop()
    at = node.command.index("-Pm")
    node.command[at : at + 2] = ["-Pc", HOLDING_AGENT]
    node.spawn()

    def dial(name):
        sock = link.socket() if link else node.enter_context(socket.socket())
        sock.settimeout(4 * TIMEOUT)
        with suppress(OSError):  # until the host has reserved its ports
            sock.connect((SERVICE[4] if link else node.address, ports[name]))
            sock.sendall(b"hi")
            return sock

    assert read(eventually(lambda: dial("wanted")), 6) == b"word 1"
    queued = None if link else dial("held1")
    assert not select.select([node.process.stdout], [], [], 0)[0]
    (node.home / "held1").touch()
    assert read(queued if not link else dial("held1"), 6) == b"word 1"
    assert not select.select([node.process.stdout], [], [], 0)[0]
    (node.home / "held2").touch()
    node.await_ready()
    eventually(lambda: node.row("held2")["created"] == 6)


def test_a_chain_that_cannot_be_restored_gives_its_port_up(nodes, version):
    node = nodes(workers=1).start()
    node.cli("deploy", version("word", first="tcp"))
    node.stop()
    (bundle,) = node.home.glob("state/bundles/*")
    bundle.write_bytes(b"damaged")
    node.start()
    with pytest.raises(ConnectionRefusedError):
        node.socket(kind=socket.SOCK_STREAM)
