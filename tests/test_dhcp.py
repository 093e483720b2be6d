"""Address configuration behind a firewall, with real peers and with answers that must not pass."""

import ipaddress
import secrets
import signal
import struct
import subprocess

import pytest
from frames import CLIENT_MAC, frame, icmp, udp
from support import ROOT, SERVICE, TIMEOUT, eventually, row, tool

SERVER, LEASED, EVERYONE = "198.18.0.200", "198.18.0.50", "255.255.255.255"
OTHER_MAC = bytes.fromhex("020000000007")
CLOSED = {"use": "firewall", "with": {"rules": []}}


@pytest.fixture
def network(wire, tmp_path):
    """The wire, with clients that have no address yet, and a way to run daemons on it."""

    def start(namespace, *command):
        process = subprocess.Popen([*wire.prefix(namespace), *map(str, command)])
        wire.callback(process.wait)
        wire.callback(process.kill)
        return process

    def dnsmasq(namespace, *options):
        own = tmp_path / f"dnsmasq-{namespace}"
        own.mkdir()
        for name in ("conf", "log"):
            (own / name).touch()
        files = [f"--conf-file={own}/conf", f"--pid-file={own}/pid", f"--log-facility={own}/log"]
        files.append(f"--dhcp-leasefile={own}/leases")
        start(namespace, "dnsmasq", "--no-daemon", "--port=0", "--no-ping", *files, *options)
        eventually(lambda: "DHCP" in (own / "log").read_text())

    def script(text):
        """A DHCP client's hook. Returns its path, and that of the file that it prints to."""
        path = tmp_path / f"hook-{secrets.token_hex(4)}"
        path.write_text(f"#!/bin/sh\nexec >>{path}.out\n{text}\nexit 0\n")
        path.chmod(0o755)
        path.with_suffix(".out").touch()
        return path, path.with_suffix(".out")

    def udhcpc(namespace):
        hook, events = script(
            '[ "$1" = bound ] && ip address add "$ip/$mask" dev "$interface"\necho "$1 $ip"'
        )
        command = ["busybox", "udhcpc", "-f", "-i", "near", "-T", "1", "-t", "99", "-s", hook]
        return start(namespace, *command), events

    def dhclient6(namespace):
        hook, events = script('echo "$reason $new_ip6_address"')
        hook.with_suffix(".conf").touch()
        files = ["-sf", hook, "-cf", f"{hook}.conf", "-lf", f"{hook}.leases", "-pf", f"{hook}.pid"]
        start(namespace, "dhclient", "-6", "-d", *files, "near")
        return events

    def settle(*namespaces):
        """Waits until their link-local addresses can be used."""
        for namespace in namespaces:
            show = [*wire.prefix(namespace), "ip", "-6", "address", "show", "dev", "near"]
            eventually(lambda show=show: "fe80" in tool(*show, "-tentative"))

    for program in (["dnsmasq", "--version"], ["dhclient", "--version"], ["busybox", "true"]):
        tool(*program)
    wire.ip("address flush dev near scope global")
    wire.dnsmasq, wire.udhcpc, wire.dhclient6, wire.settle = dnsmasq, udhcpc, dhclient6, settle
    return wire


KIOSK = ["--clients", f"firewall={ROOT / 'chains/subscribers/firewall.yaml'}"]


@pytest.mark.parametrize("firewall", ["default", "example"])
def test_real_clients_get_addresses_of_both_versions_and_renew(firewall, network, serve, middlebox):
    # In the example, this address is a subscriber that may open only a few ports.
    path, options = middlebox("firewall"), []
    if firewall == "example":
        path, options = ROOT / "chains/firewall.yaml", KIOSK
    host = serve(path, isolation="process", workers=2, **network.between(*options))
    network.settle(network.clients, network.remote)
    ranges = ["198.18.0.32,198.18.0.32", "2001:db8::50,2001:db8::50,slaac"]
    network.dnsmasq(network.remote, "--enable-ra", *(f"--dhcp-range={it}" for it in ranges))

    client, events = network.udhcpc(network.clients)
    events6 = network.dhclient6(network.clients)
    eventually(lambda: "bound 198.18.0.32" in events.read_text())
    before = row(host)["messages_out"]
    client.send_signal(signal.SIGUSR1)
    eventually(lambda: "renew 198.18.0.32" in events.read_text())
    # The renewal was a unicast exchange through the chain, and not a fallback to a broadcast.
    eventually(lambda: row(host)["messages_out"] >= before + 2)
    eventually(lambda: "BOUND6 2001:db8::50" in events6.read_text())
    show = [*network.prefix(), "ip", "-6", "address", "show", "dynamic", "-tentative"]
    eventually(lambda: "inet6 2001:db8::" in tool(*show))
    tool(*network.prefix(), "ping", "-c", "1", "-w", int(4 * TIMEOUT), SERVICE[6])
    assert host.status()["packet_path_allocations"] == 0


def test_a_relay_among_the_clients_is_answered_at_its_other_address(network, serve, middlebox):
    home = f"edgectl-{secrets.token_hex(4)}"
    subprocess.run(["ip", "netns", "add", home], check=True)
    network.callback(subprocess.run, ["ip", "netns", "delete", home], check=True)
    for command in (
        f"link add inner type veth peer name near netns {home}",
        "link set inner up",
        "address add 198.18.0.1/24 dev near",
        "address add 198.19.0.1/24 dev inner",
        "address add 2001:db8::1/64 dev near nodad",
        "address add 2001:db8:1::1/64 dev inner nodad",
    ):
        network.ip(command)
    network.ip("link set near up", home)
    network.ip("route add 198.19.0.0/24 via 198.18.0.1", network.remote)
    network.ip("route add 2001:db8:1::/64 via 2001:db8::1", network.remote)
    serve(middlebox("firewall"), isolation="process", workers=2, **network.between())
    network.settle(home, network.clients, network.remote)
    ranges = ["198.19.0.50,198.19.0.50,255.255.255.0", "2001:db8:1::50,2001:db8:1::50,64"]
    network.dnsmasq(network.remote, *(f"--dhcp-range={it}" for it in ranges))
    relays = [f"198.19.0.1,{SERVICE[4]}", "2001:db8:1::1,ff05::1:3,near"]
    network.dnsmasq(network.clients, *(f"--dhcp-relay={it}" for it in relays))
    (_, events), events6 = network.udhcpc(home), network.dhclient6(home)
    eventually(lambda: "bound 198.19.0.50" in events.read_text())
    eventually(lambda: "BOUND6 2001:db8:1::50" in events6.read_text())


def bootp(operation, xid=77, ciaddr=0, yiaddr=0, giaddr=0, chaddr=CLIENT_MAC):
    addresses = (ipaddress.IPv4Address(it).packed for it in (ciaddr, yiaddr, 0, giaddr))
    fixed = struct.pack("!4BI4x4s4s4s4s16s192x", operation, 1, 6, 0, xid, *addresses, chaddr)
    return fixed + bytes([99, 130, 83, 99, 53, 1, operation, 255])


def request(source="0.0.0.0", to=EVERYONE, port=68, **fields):
    return frame(udp(source, to, (port, 67), bootp(1, **fields)))


def answer(source=SERVER, to=LEASED, ports=(67, 68), link=None, **fields):
    data = bootp(**{"operation": 2, "yiaddr": LEASED, **fields})
    return frame(udp(source, to, ports, data), True, **link or {})


def check(replay, path, script, client="198.18.0.0/25,fe80::1,2001:db8:1::/48"):
    """Each step is a time, a frame, and whether the frame is to pass."""
    times, frames, _ = zip(*script, strict=True)
    passed = replay(frames, path, times=times, client=client)
    assert passed == [data for _, data, passes in script if passes]


def test_an_answer_passes_only_for_a_request_that_it_fits(middlebox, replay):
    script = [
        (0, answer(), False),
        (1, request(), True),
        (1, answer(xid=78), False),
        (1, answer(chaddr=OTHER_MAC), False),
        (1, answer(link={"mac": OTHER_MAC}), False),
        (1, answer(link={"vlan": 5}), False),
        (1, answer(to="198.18.0.51"), False),
        (1, answer(ports=(67, 22)), False),
        (1, answer(ports=(67, 67)), False),
        (1, answer(ports=(53, 68)), False),
        (1, answer(operation=1), False),
        (1, frame(udp(SERVER, LEASED, (67, 68), bootp(2, yiaddr=LEASED)[:200]), True), False),
        (1, answer(), True),
        (1, answer("198.18.0.201", "198.18.0.60", yiaddr="198.18.0.60"), True),
        # The answer has opened no flow, in either direction.
        (1, frame(udp(SERVER, LEASED, (67, 68), b"other data"), True), False),
        (1, frame(udp(LEASED, SERVER, (68, 67), b"other data")), False),
        *[(2, answer(), True)] * 6,
        (2, answer(), False),
        (10, request(xid=5), True),
        (24, answer(xid=5), True),
        (26, answer(xid=5), False),
        # A client that has an address is answered only there.
        (30, request(LEASED, xid=6, ciaddr=LEASED), True),
        (30, answer(to="198.18.0.51", xid=6, yiaddr="198.18.0.51"), False),
        (30, answer(xid=6), True),
        # A request that the firewall refuses opens nothing.
        (40, request(LEASED, SERVER, xid=7, ciaddr=LEASED), False),
        (40, answer("198.18.0.201", xid=7), False),
    ]
    check(replay, middlebox(CLOSED), script)
    assert replay.report["chains"][0]["drops"]["filtered"] == sum(not it[2] for it in script)


def test_a_renewal_stays_in_the_chain_and_another_address_may_answer_it(middlebox, replay):
    renewal = request(LEASED, SERVER, ciaddr=LEASED)
    relayed = request("198.18.0.1", SERVER, 67, xid=9, giaddr="198.18.0.2")
    script = [
        (0, request(), True),
        (0, renewal, True),
        (0, answer(), True),
        (0, answer("198.18.0.201"), True),
        (1, relayed, True),
        (1, answer(to="198.18.0.3", ports=(67, 67), xid=9, giaddr="198.18.0.3"), False),
        (1, answer(to="198.18.0.2", ports=(67, 67), xid=9, giaddr="198.18.0.2"), True),
    ]
    check(replay, middlebox("monitor", "firewall"), script)
    flows = replay.report["flows"]
    assert sorted((it["packets_up"], it["packets_down"]) for it in flows) == [(1, 0), (1, 1)]


def test_the_same_for_version_6(middlebox, replay):
    def reply(data, to="fe80::1", port=546):
        return frame(udp("fe80::2", to, (547, port), data), True)

    relayed = bytes(1) + bytes(range(32))
    script = [
        (0, reply(b"\2abc"), False),
        (0, frame(udp("fe80::1", "ff02::1:2", (546, 547), b"\1abc")), True),
        (0, reply(b"\2abd"), False),
        (0, reply(b"\2abc", to="2001:db8:1::1"), False),
        (0, reply(b"\2abc", port=547), False),
        (0, reply(b"\x0aabc"), False),
        (0, reply(b"\2abc"), True),
        (0, reply(b"\7abc"), True),
        (1, reply(b"\x0d" + relayed, port=547), False),
        (1, frame(udp("fe80::1", "ff02::1:2", (547, 547), b"\x0c" + relayed)), True),
        (1, reply(b"\x0d" + relayed[::-1], port=547), False),
        (1, reply(b"\x0d" + relayed, port=547), True),
    ]
    check(replay, middlebox(CLOSED), script)


def test_discovery_passes_only_from_the_link_itself(middlebox, replay):
    def message(source, to, kind, hop_limit):
        packet = icmp(source, to, (0, kind), bytes(20))
        return frame(packet[:7] + bytes([hop_limit]) + packet[8:], source != "fe80::1")

    script = [
        (0, message("fe80::2", "fe80::1", 134, 255), True),
        (0, message("fe80::2", "2001:db8:1::1", 134, 255), True),
        (0, message("fe80::2", "fe80::1", 134, 254), False),
        (0, message("fe80::1", "ff05::1:3", 131, 1), True),
        (0, message("fe80::2", "ff05::1:3", 130, 1), True),
        (0, message("fe80::2", "fe80::1", 130, 1), True),
        (0, message("fe80::2", "ff05::1:3", 130, 2), False),
        (0, message("2001:db8:2::1", "ff05::1:3", 130, 1), False),
        (0, message("fe80::2", "2001:db8:1::1", 130, 1), False),
        (0, message("fe80::2", "ff05::1:3", 128, 1), False),
    ]
    check(replay, middlebox(CLOSED), script)


@pytest.mark.parametrize("kind", ["packet:", "xdp:"])
def test_an_answer_may_reach_another_worker_than_its_request(kind, serve, middlebox, wire):
    serve(middlebox("firewall"), isolation="process", workers=3, **wire.between(kind=kind))
    home, world = wire.raw(), wire.raw(wire.remote)
    for number in range(50, 70):
        offered = f"198.18.0.{number}"
        offer = answer(to=offered, xid=number, yiaddr=offered)
        for sender, receiver, data in [(home, world, request(xid=number)), (world, home, offer)]:
            receiver.settimeout(TIMEOUT)
            sender.send(data)
            while receiver.recv(2000) != data:
                pass
