"""netmap's ports and the VALE module, on real netmap. docs/development.md says how to run these."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import SERVICE, eventually, exchange, read, row, there_and_back, tool

pytestmark = pytest.mark.skipif(
    not Path("/dev/netmap").exists(), reason="the netmap module is not loaded"
)
MODULE = os.environ.get("EDGECTL_TEST_VALE_MODULE")


@pytest.fixture(autouse=True)
def without_segmentation(wire):
    for namespace in (wire.clients, wire.remote):
        tool(*wire.prefix(namespace), "ethtool", "-K", "near", "tso", "off", "gso", "off")


def attach(wire, name):
    """Attaches one of the edge's interfaces to a switch, until the test ends."""

    def control(kind):
        body = ctypes.create_string_buffer(struct.pack("36xI24x", 1))
        request = struct.pack("HH4x64sQQ", 14, kind, name.encode(), 0, ctypes.addressof(body))
        with wire.inside(wire.edge), Path("/dev/netmap").open("rb") as device:
            fcntl.ioctl(device, 0xC0586997, request)

    wire.ip(f"link set {name.partition(':')[2]} promisc on", wire.edge)
    control(3)
    wire.callback(control, 4)


def on(wire, interface, uplink=None, *more):
    options = ["--interface", interface, *(["--uplink", uplink] if uplink else []), *more]
    return {
        "options": options,
        "prefix": wire.prefix(wire.edge),
        "isolation": "process",
        "workers": 2,
    }


def test_a_middlebox_between_two_cards(serve, middlebox, wire):
    host = serve(middlebox("firewall"), **on(wire, "netmap:far", "netmap:up0"))
    assert host.status()["ports"] == ["far (netmap)", "up0 (netmap)"]
    server, listener = wire.server(), wire.server(kind=socket.SOCK_STREAM)
    for version, number in [(4, 1), (4, 2), (6, 1), (6, 2)]:
        assert there_and_back(wire.client(version, number), server, bytes(4000)) == bytes(4000)
    wire.ip("link set up0 down", wire.edge)
    wire.ip("link set up0 up", wire.edge)
    eventually(lambda: "state UP" in tool(*wire.prefix(wire.remote), "ip", "link"))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(lambda: read(wire.enter_context(listener.accept()[0]), 10**6))
        wire.connect().sendall(bytes(10**6))
        assert received.result() == bytes(10**6)
    assert host.status()["packet_path_allocations"] == 0


def test_a_service_behind_a_pipe_and_a_switch(serve, chain, middlebox, wire):
    attach(wire, "vale0:far")
    first = serve(middlebox("monitor"), **on(wire, "vale0:edge", "netmap:p{1"))
    service = chain("tcp", "udp", "echo", address=SERVICE[4], listen=["udp/7000", "tcp/7000"])
    second = serve(service, **on(wire, "netmap:p}1"))
    assert wire.client().request(b"hi") == b"hi"
    assert exchange(wire.connect(), bytes(200_000)) == bytes(200_000)
    assert (row(first)["started"], row(second)["started"]) == (1, 1)


@pytest.mark.skipif(not MODULE, reason="EDGECTL_TEST_VALE_MODULE does not name edgectl_vale.ko")
def test_the_plugin_as_the_switch_s_lookup_function(serve, middlebox, wire, edgectl):
    # No host finishes the checksums of what passes in the kernel.
    for namespace, name in [(wire.clients, "far"), (wire.remote, "up0")]:
        tool(*wire.prefix(namespace), "ethtool", "-K", "near", "tx", "off")
        attach(wire, f"vale0:{name}")
    parameters = (
        "clients=vale0:far uplink=vale0:up0 interfaces=vale0:a,vale0:b uplinks=vale0:c,vale0:d"
    )
    subprocess.run(
        [*wire.prefix(wire.edge), "busybox", "insmod", MODULE, *parameters.split()], check=True
    )
    wire.callback(subprocess.run, ["busybox", "rmmod", "edgectl_vale"], check=True)
    path = middlebox("firewall", pool={"warm": 8})
    second = serve(path, **on(wire, "vale0:b", "vale0:d"))
    first = serve(path, **on(wire, "vale0:a", "vale0:c", "--plugin", "by-5-tuple"))
    server = wire.server()

    def arrived():
        return [row(host)["messages_in"] for host in (first, second)]

    # Each flow gets through a firewall only if both its directions meet the same host.
    for _ in range(16):
        there_and_back(wire.client(), server)
    assert sum(arrived()) == 32
    assert min(arrived()) > 0
    edgectl("plugin", "set", "ports", "7000", "pass", home=first.home)
    there_and_back(wire.client(), server)
    edgectl("plugin", "set", "ports", "7000", "drop", home=first.home)
    wire.client().send(b"hi")
    server.settimeout(2)
    with pytest.raises(TimeoutError):
        server.recv(99)
    assert sum(arrived()) == 32
    assert first.status()["drops"]["plugin"] == second.status()["drops"]["plugin"] == 0
    server.settimeout(60)
    for name in ("by-prefix", "by-mac"):
        assert "VALE" in edgectl("plugin", "load", name, home=first.home)
        there_and_back(wire.client(), server)
    assert sum(arrived()) == 34
