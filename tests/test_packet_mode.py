"""Real clients, and hand-made frames, over veth."""

import os
import random
import re
import socket
import struct
import subprocess
import time

import pytest
from support import ROOT, SERVICE, assert_silent, eventually, row

from edgectl.testing import HostError

VERSIONS = pytest.mark.parametrize("version", [4, 6])
CLIENT_MAC = bytes.fromhex("020000000001")


@pytest.fixture
def attach(serve, chain, isolation, link):
    def attach(*stages, **keys):
        path = chain(*stages, address=list(SERVICE.values()), **keys)
        return serve(path, isolation=isolation, workers=2, **link.serving)

    return attach


def ping(link, *arguments):
    command = [*link.prefix(), "ping", "-c", "3", "-i", "0.05", "-w", "10", *arguments]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "icmp_seq=3 " in output
    assert not any(word in output for word in ("DUP", "wrong", "BAD"))


def udp_frame(payload, tags=b"", checksum=0):
    udp = struct.pack("!4H", 5000, 7000, 8 + len(payload), checksum) + payload
    addresses = socket.inet_aton("198.18.0.77") + socket.inet_aton(SERVICE[4])
    header = struct.pack("!BxHHHBBH", 0x45, 20 + len(udp), 0, 0, 64, 17, 0) + addresses
    check = -sum(struct.unpack("!10H", header)) % 0xFFFF
    ip = header[:10] + struct.pack("!H", check) + header[12:]
    return b"\xff" * 6 + CLIENT_MAC + tags + b"\x08\x00" + ip + udp


@pytest.mark.on_stand_in
def test_the_examples_share_an_address(serve, example, link, isolation):
    examples = map(example, ("ping.yaml", "counter.yaml"))
    host = serve(*examples, isolation=isolation, **link.serving)
    for version, address in SERVICE.items():
        first, second = link.client(version, 1), link.client(version, 2)
        replies = [client.request(b"hi") for client in (first, first, second)]
        assert replies == [b"1\n", b"2\n", b"1\n"]
        ping(link, address)
        ping(link, "-s", "5001", address)
    assert (row(host, 0)["started"], row(host, 1)["started"]) == (2, 4)
    assert host.status()["packet_path_allocations"] == 0


@VERSIONS
@pytest.mark.parametrize("mtu", [1280, 9000])
def test_datagrams_of_every_size_come_back_whole(attach, link, version, mtu):
    link.ip(f"link set near mtu {mtu}")
    link.ip(f"link set far mtu {mtu}", link.edge)
    attach("ping", "udp", {"use": "echo", "group": "own"}, listen=["icmp", "udp/7000"])
    client, rng = link.client(version), random.Random(1)
    for size in [0, 1, *range(mtu - 50, mtu - 25), 20_001, 65507]:
        data = rng.randbytes(size)
        assert client.request(data) == data
    ping(link, SERVICE[version])


@VERSIONS
def test_a_forged_reply_never_leaves(attach, link, version):
    host = attach("forge.c", "udp", "echo")
    client = link.client(version)
    assert client.request(b"\0") == b"\0"
    # The protocol, both addresses and both ports; for IPv4, a fragment's offset too.
    offsets = {4: [9, 15, 19, 21, 23, 7], 6: [6, 23, 39, 41, 43]}[version]
    for offset in offsets:
        client.send(bytes([offset]))
    eventually(lambda: row(host)["drops"]["forged"] == len(offsets))
    assert_silent(client)
    assert row(host)["messages_out"] == 1


def test_one_address_on_two_vlans_is_two_clients(attach, link):
    attach("udp", "api.c")
    raw = link.raw()
    raw.setsockopt(263, 8, 1)  # SOL_PACKET, PACKET_AUXDATA: the kernel moves the outer tag there
    raw.settimeout(10)

    def ask(tags):
        raw.send(udp_frame(b"hi", bytes.fromhex(tags)))
        while True:
            frame, control, _, _ = raw.recvmsg(2000, 64)
            if frame[:6] == CLIENT_MAC:
                tci, tpid = struct.unpack_from("=HH", control[0][2], 16)
                inner = frame[12:16] if frame[12:14] == b"\x81\x00" else b""
                assert (f"{tpid:04x}{tci:04x}" if tpid else "") + inner.hex() == tags
                return frame[-1:]

    tags = ["8100000a", "81000014", "8100600a", "", "88a8000a81000001", "81000014"]
    assert [ask(each) for each in tags] == [b"1", b"1", b"2", b"1", b"1", b"2"]


def test_chatter_and_bad_frames_start_no_instance(attach, link):
    host = attach("udp", "echo")
    raw = link.raw()
    for target in ("198.18.0.99", "2001:db8::99", "ff02::1%near", SERVICE[4]):
        command = [*link.prefix(), "ping", "-c", "1", "-W", "0.1", target]
        subprocess.run(command, capture_output=True)
    link.client(port=7001).send(b"hi")
    raw.send(udp_frame(b"hi", checksum=1))
    raw.send(udp_frame(b"hello")[:-2])
    segmented = link.client()
    segmented.socket.setsockopt(socket.SOL_UDP, 103, 100)  # UDP_SEGMENT
    segmented.send(bytes(300))
    reasons = ("checksum", "malformed", "too_large")
    # An earlier kernel does not give such a frame to a packet socket.
    is_seen = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 2)
    eventually(lambda: [host.status()["drops"][reason] for reason in reasons] == [1, 1, is_seen])
    assert host.status()["drops"]["unclaimed"] >= 4
    assert row(host)["started"] == 0


def test_the_gateway_defends_its_ipv6_address(attach, link):
    attach("udp", "echo")
    link.ip(f"address add {SERVICE[6]}/64 dev near")
    show = ["ip", "-n", link.clients, "address"]
    eventually(lambda: b"dadfailed" in subprocess.check_output(show))


def test_a_link_that_goes_down_and_comes_back(attach, link):
    attach("udp", "api.c")
    client = link.client()
    assert client.request(b"hi") == b"1"
    link.ip("link set far down", link.edge)
    time.sleep(0.1)
    link.ip("link set far up", link.edge)
    eventually(lambda: b"state UP" in subprocess.check_output(["ip", "-n", link.clients, "link"]))
    assert client.request(b"hi") == b"2"


def test_mistakes(serve, chain, link):
    with pytest.raises(HostError, match="has no address"):
        serve(chain("udp", "echo"), **link.serving)
    with pytest.raises(HostError, match=r'"nope": No such device.*\n`ip link`'):
        serve(ROOT / "chains/ping.yaml", options=["--interface", "nope"], prefix=link.prefix())
