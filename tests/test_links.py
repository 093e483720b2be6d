"""Links and their offloads: what a port mends, what it names, and what it counts as lost."""

import fcntl
import io
import json
import os
import select
import signal
import struct
import subprocess

import pytest
from frames import ACK, CLIENT_MAC, SYN, checksum, frame, tcp, udp
from support import SERVICE, TIMEOUT, eventually, exchange, need, row, tool

from edgectl.testing import HostError

KINDS = pytest.mark.parametrize("kind", ["packet:", "xdp:"])
STRANGER = "198.18.0.77"


@pytest.fixture
def on(serve, chain, link):
    """Serves an echo on one of the edge's links."""
    path = chain("tcp", "udp", "echo", address=SERVICE[4], listen=["udp/7000", "tcp/7000"])

    def on(name):
        options, prefix = ["--interface", name], link.prefix(link.edge)
        return serve(path, isolation="process", workers=1, options=options, prefix=prefix)

    return on


@pytest.fixture
def doctor(edgectl, link):
    """Gives the problems that `edgectl doctor` finds with one of the edge's links."""

    def ask(name):
        found = json.loads(edgectl("doctor", "--json", prefix=link.prefix(link.edge)))["links"]
        return "\n".join(it["problem"] for it in found if it["link"] == name)

    return ask


def notes(host):
    return (host.home / "stderr").read_text()


def add_link(link, words, namespace):
    added = subprocess.run(["ip", "-n", namespace, "link", "add", *words.split()])
    need(not added.returncode, f"this kernel cannot add `{words}`", obtainable=False)


def mac_of(link, name):
    (shown,) = json.loads(tool(*link.prefix(link.edge), "ip", "-j", "link", "show", name))
    return bytes.fromhex(shown["address"].replace(":", ""))


def test_a_bare_name_needs_no_xdp_and_a_plain_link_no_note(on, link):
    host = on("far")
    assert host.status()["ports"] == ["far (AF_PACKET)"]
    assert "xdp" not in tool(*link.prefix(link.edge), "ip", "link")
    assert notes(host) == ""


@pytest.fixture
def tap(link):
    """The far end of the edge's `tap0`. Each frame follows a `virtio_net_hdr`."""
    need(os.access("/dev/net/tun", os.W_OK), "a tap needs /dev/net/tun")
    with link.inside(link.edge):
        device = link.enter_context(io.FileIO("/dev/net/tun", "r+"))
    # TUNSETIFF, with IFF_TAP, IFF_NO_PI and IFF_VNET_HDR.
    fcntl.ioctl(device, 0x400454CA, struct.pack("16sH22x", b"tap0", 0x5002))
    link.ip("link set tap0 up", link.edge)
    return device


def test_a_service_takes_joined_segments_whose_checksum_is_stale(on, link, tap):
    """A tap can hand the kernel a frame as a card with LRO does."""
    host, mac = on("tap0"), mac_of(link, "tap0")

    def send(packet, segment_size=0):
        offloads = struct.pack("=BBHHHH", 0, bool(segment_size), 54, segment_size, 0, 0)
        tap.write(offloads + mac + frame(packet)[6:])

    def receive():
        """The sequence and acknowledgement numbers of the next reply."""
        while select.select([tap], [], [], TIMEOUT)[0]:
            if (data := tap.read(1 << 16)[10:])[:6] == CLIENT_MAC:
                return struct.unpack_from("!II", data, 38)
        raise TimeoutError

    send(tcp(STRANGER, SERVICE[4], (5000, 7000), SYN, (0, 0)))
    numbers = (1, receive()[0] + 1)
    good = tcp(STRANGER, SERVICE[4], (5000, 7000), ACK, numbers, bytes(1000))
    stale = good[:36] + bytes([good[36] ^ 1]) + good[37:]
    send(stale)
    eventually(lambda: host.status()["drops"]["checksum"] == 1)
    send(stale, segment_size=500)
    assert any(receive()[1] == 1001 for _ in range(5))
    assert host.status()["drops"]["checksum"] == 1


@KINDS
def test_every_frame_of_a_burst_is_served_or_counted(kind, on, link):
    host, raw, count = on(f"{kind}far"), link.raw(), 6000
    data = mac_of(link, "far") + frame(udp(STRANGER, SERVICE[4], (5000, 7000)))[6:]
    # No frame may follow the burst, since a later one would tell the port of the loss.
    tool(*link.prefix(), "sysctl", "net.ipv6.conf.near.disable_ipv6=1")
    pid = host.status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        for _ in range(count):
            raw.send(data)
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: row(host)["messages_in"] + host.status()["drops"]["port_full"] >= count)
    assert 0 < host.status()["drops"]["port_full"] < count


@KINDS
def test_replies_that_the_link_refuses_are_counted(kind, on, link):
    host, raw = on(f"{kind}far"), link.raw()
    link.ip("link set near mtu 600")
    whole = udp(STRANGER, SERVICE[4], (5000, 7000), bytes(1000))
    # The request comes in fragments, and the reply in one frame too long for the clients.
    for flags, part in [(0x2000, whole[20:532]), (512 // 8, whole[532:])]:
        header = whole[:2] + struct.pack("!3H", 20 + len(part), 1, flags) + whole[8:10]
        packet = header + checksum(header + whole[12:20]) + whole[12:20] + part
        raw.send(mac_of(link, "far") + frame(packet)[6:])
    eventually(lambda: host.status()["drops"]["send_failed"] == 1)


@KINDS
def test_a_service_on_a_stacked_link_takes_long_runs_of_segments(kind, on, link):
    add_link(link, "upper up link far type macvlan", link.edge)
    host = on(f"{kind}upper")
    assert exchange(link.connect(), bytes(300_000)) == bytes(300_000)
    assert host.status()["drops"]["port_full"] == 0


def test_a_middlebox_turns_joining_off_and_names_what_it_cannot(serve, middlebox, wire):
    for name in ("far", "up0"):
        tool(*wire.prefix(wire.edge), "ethtool", "-K", name, "gro", "on")
    add_link(wire, "upper up link far type macvlan", wire.edge)
    options = {"options": ["--interface", "upper", "--uplink", "up0"]}
    host = serve(middlebox("firewall"), isolation="process", **wire.between() | options)
    assert "generic-receive-offload: off" in tool(*wire.prefix(wire.edge), "ethtool", "-k", "up0")
    assert "note: upper: with --uplink, a macvlan may not be sent" in notes(host)
    assert "note: upper: far joins packets" in notes(host)
    assert "`ethtool -K far rx-gro off`" in notes(host)
    assert "up0" not in notes(host)


def test_the_doctor_and_the_start_name_the_same_hazards(on, link, doctor, edgectl):
    add_link(link, "br0 type bridge", link.edge)
    link.ip("link set far master br0", link.edge)
    tool(*link.prefix(link.edge), "ethtool", "-K", "far", "gro", "on", "rx-gro-list", "on")
    link.ip("link set far down", link.edge)
    said, found = notes(on("far")), doctor("far")
    for problem in ("it is down", "it is a member of br0", "far joins UDP datagrams"):
        assert f"note: far: {problem}" in said
        assert problem in found
    assert "far: it is a member of br0" in edgectl("doctor", prefix=link.prefix(link.edge))


def test_a_bond_s_vlan_filter_is_named_until_the_advice_is_followed(on, link, doctor):
    """A bond without members is the one virtual link that has the feature as a card does."""
    add_link(link, "card type bond", link.edge)
    link.ip("link set card up", link.edge)
    assert "rx-vlan-filter on card hides" in doctor("card")
    assert "`ip link set card promisc on`" in notes(on("card"))
    link.ip("link set card promisc on", link.edge)
    assert "rx-vlan-filter" not in doctor("card")


def test_a_bond_serves_by_af_packet_and_refuses_xdp(on, link, doctor):
    add_link(link, "bond0 type bond mode active-backup", link.edge)
    for command in ("far down", "far master bond0", "bond0 up"):
        link.ip(f"link set {command}", link.edge)
    assert "xdp: would lose its traffic" in doctor("bond0")
    with pytest.raises(HostError, match="xdp: would lose its traffic"):
        on("xdp:bond0")
    on("bond0")
    assert exchange(link.connect(), bytes(100_000)) == bytes(100_000)


def test_a_vlan_link_serves_its_own_clients(on, link):
    add_link(link, "upper up link far type vlan id 7", link.edge)
    add_link(link, "tagged up link near type vlan id 7", link.clients)
    link.ip("address del 198.18.0.1/24 dev near")
    link.ip("address replace 198.18.0.1/24 dev tagged")
    link.ip(f"route add {SERVICE[4]} dev tagged")
    on("upper")
    assert exchange(link.connect(), bytes(100_000)) == bytes(100_000)
