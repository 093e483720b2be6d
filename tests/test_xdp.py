"""Services on an AF_XDP port."""

import signal
import socket

import pytest
from support import SERVICE, eventually, exchange, row, there_and_back, tool

from edgectl._internal.build import bundle
from edgectl._internal.build.chain import load
from edgectl.testing import HostError


@pytest.fixture
def on_xdp(serve, chain, link):
    path = chain(
        "tcp", "udp", "echo", address=list(SERVICE.values()), listen=["udp/7000", "tcp/7000"]
    )
    built = bundle.seal(load(path)).write(None)
    settings = {"options": ["--interface", "xdp:far"], "prefix": link.prefix(link.edge)}
    return lambda workers: serve(built, isolation="process", workers=workers, **settings)


def test_the_host_keeps_what_no_chain_claims_even_on_the_same_address(on_xdp, link):
    link.ip(f"address add {SERVICE[4]}/24 dev far", link.edge)
    own = link.socket(socket.AF_INET, socket.SOCK_DGRAM, namespace=link.edge)
    own.settimeout(5)
    own.bind(("", 22))
    host = on_xdp(3)
    there_and_back(link.client(port=22), own)
    # Had the host's stack seen these too, it would have reset the connections.
    for version in (4, 4, 6, 6):
        assert exchange(link.connect(version=version), bytes(10**6)) == bytes(10**6)
    assert link.client(6).request(bytes(9000)) == bytes(9000)
    assert row(host)["crashed"] == host.status()["packet_path_allocations"] == 0


def test_twenty_restarts_on_a_link_with_four_queues(on_xdp, link):
    link.ip("link delete near")
    queues = "numrxqueues 4 numtxqueues 4"
    link.ip(f"link add near {queues} type veth peer name far {queues} netns {link.edge}")
    link.ip("address add 198.18.0.1/24 dev near")
    link.ip("link set near up")
    link.ip("link set far up", link.edge)
    for round_ in range(20):
        host = on_xdp(1 + round_ % 3)
        assert all(link.client().request(b"hi") == b"hi" for _ in range(16))
        host.process.send_signal(signal.SIGKILL if round_ % 2 else signal.SIGTERM)
        host.process.wait()
    eventually(lambda: "xdp" not in tool(*link.prefix(link.edge), "ip", "link"))


def test_a_large_mtu_is_refused_by_name(on_xdp, link):
    link.ip("link set far mtu 9000", link.edge)
    with pytest.raises(HostError, match="XDP takes an MTU of up to 3498"):
        on_xdp(1)
