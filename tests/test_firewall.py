"""The built-in middlebox stages, on generated traffic."""

import contextlib
import ipaddress
import random
import socket
import subprocess

import pytest
from frames import ACK, FIN, RST, SYN, frame, icmp, tcp, udp
from support import tool

CLIENTS = ["198.18.0.65", "198.18.0.66", "198.18.0.99", "2001:db8:1::1", "2001:db8:1:8000::1"]
REMOTES = ["198.18.0.129", "198.18.0.200", "198.19.7.7", "2001:db8:2::1", "2001:db8:3::1"]
SIDES = {"ip": "198.18.0.0/25", "ip6": "2001:db8:1::/48"}
PORTS = [22, 53, 80, 81, 443, 8000]


def random_rule(rng):
    def prefix():
        address = rng.choice(CLIENTS + REMOTES)
        length = rng.choice([47, 48, 49, 128] if ":" in address else [15, 25, 26, 27, 31, 32])
        return str(ipaddress.ip_network(f"{address}/{length}", strict=False))

    rule = {"action": rng.choice(["accept", "drop"])}
    for key, value in {
        "direction": rng.choice(["in", "out"]),
        "proto": rng.choice(["tcp", "udp", "icmp"]),
        rng.choice(["source", "destination"]): [prefix(), prefix()],
        rng.choice(["port", "port", "source_port"]): [
            rng.choice(PORTS),
            rng.choice(["80-443", "0-53", "20000-20100"]),
        ],
    }.items():
        if rng.random() < 0.7 and not ("port" in key and rule.get("proto") == "icmp"):
            rule[key] = value
    return rule


def as_nftables(rules, default):
    lines = ["ct state established,related accept", "ct state invalid drop"]
    for rule in rules:
        for family, side in SIDES.items():
            words = [f"meta nfproto {'ipv4' if family == 'ip' else 'ipv6'}"]
            if "direction" in rule:
                words.append(f"{family} saddr {'!=' * (rule['direction'] == 'in')} {side}")
            if "proto" in rule:
                words.append(f"meta l4proto {rule['proto'].replace('icmp', '{ 1, 58 }')}")
            for key, field in {"port": "dport", "source_port": "sport"}.items():
                if key in rule:
                    words.append(
                        f"meta l4proto {{6,17}} th {field} {{{','.join(map(str, rule[key]))}}}"
                    )
            key, field = ("source", "saddr") if "source" in rule else ("destination", "daddr")
            for prefix in rule.get(key, [""]):
                if not prefix or (":" in prefix) == (family == "ip6"):
                    lines.append(
                        " ".join([*words, prefix and f"{family} {field} {prefix}", rule["action"]])
                    )
    start = f"table inet t {{\nchain f {{\ntype filter hook forward priority 0; policy {default};"
    return "\n".join([start, *lines, "}\n}\n"])


def conversation(rng, number):
    """Pairs of whether it comes from the uplink, and a packet."""
    client = rng.choice(CLIENTS)
    remote = rng.choice([it for it in REMOTES if (":" in it) == (":" in client)])
    inbound = rng.random() < 0.5
    a, b = (remote, client) if inbound else (client, remote)
    ports, options = (
        (20_000 + number, rng.choice(PORTS)),
        {"options": ":" in a and rng.random() < 0.3},
    )
    back, datagram, echo = ports[::-1], udp(a, b, ports, **options), number.to_bytes(2) + b"\0\1"
    script = rng.choice(
        [
            [(0, datagram), (1, udp(b, a, back)), (0, udp(a, b, ports, b"more"))],
            [(0, datagram), (1, icmp(b, a, (3, 1), bytes(4) + datagram))],
            [(1, icmp(b, a, (3, 1), bytes(4) + datagram))],
            [(0, icmp(a, b, (8, 128), echo)), (1, icmp(b, a, (0, 129), echo))],
            [(0, icmp(a, b, (0, 129), echo))],
            [(0, tcp(a, b, ports, rng.choice([SYN | ACK, RST, FIN | ACK, SYN | FIN, 0])))],
            [(0, tcp(a, b, ports, SYN, (0, 0))), (1, tcp(b, a, back, RST | ACK, (0, 1)))],
            *[
                [
                    (0, tcp(a, b, ports, SYN, (0, 0), **options)),
                    (1, tcp(b, a, back, SYN | ACK, (0, 1))),
                    (0, tcp(a, b, ports, ACK, (1, 1), b"a")),
                    (1, tcp(b, a, back, ACK, (1, 2), b"b")),
                    (0, tcp(a, b, ports, FIN | ACK, (2, 2))),
                    (1, tcp(b, a, back, FIN | ACK, (2, 3))),
                ]
            ]
            * 2,
        ]
    )
    return [(inbound != bool(reverse), packet) for reverse, packet in script]


def through_nftables(wire, ruleset, traffic):
    for command in (
        "link add br0 type bridge",
        "link set far master br0",
        "link set up0 master br0",
        "link set br0 up",
    ):
        wire.ip(command, wire.edge)
    tool(*wire.prefix(wire.edge), "nft", "-f", "-", input=ruleset.encode())
    hooks = [f"net.bridge.bridge-nf-call-{name}=1" for name in ("iptables", "ip6tables")]
    subprocess.run([*wire.prefix(wire.edge), "sysctl", "-q", *hooks], check=True)
    ends, passed = [wire.raw(), wire.raw(wire.remote)], []
    for inbound, data in traffic:
        # A veth delivers a frame before `send` returns.
        ends[inbound].send(data)
        with contextlib.suppress(BlockingIOError):
            while ends[not inbound].recv(2000, socket.MSG_DONTWAIT) != data:
                pass
            passed.append(data)
    return passed


@pytest.mark.parametrize("seed", range(4))
def test_the_verdicts_are_those_of_nftables(seed, wire, middlebox, replay):
    rng = random.Random(seed)
    rules, default = [random_rule(rng) for _ in range(8)], ["drop", "accept"][seed % 2]
    waiting, traffic = [conversation(rng, number) for number in range(400)], []
    while waiting := [script for script in waiting if script]:
        inbound, packet = rng.choice(waiting[:20]).pop(0)
        traffic.append((inbound, frame(packet, inbound)))
    expected = through_nftables(wire, as_nftables(rules, default), traffic)
    assert len(traffic) / 10 < len(expected) < len(traffic) * 0.9
    path = middlebox({"use": "firewall", "with": {"rules": rules, "default": default}})
    assert replay([data for _, data in traffic], path) == expected


def test_state_lasts_as_long_as_its_flow(middlebox, replay):
    a, b = CLIENTS[0], REMOTES[0]
    script = [
        (0, frame(udp(a, b)), True),
        (0, frame(tcp(a, b, (1, 2), SYN)), True),
        (0, frame(tcp(b, a, (2, 1), SYN | ACK), True), True),
        (0, frame(tcp(a, b, (1, 2), ACK)), True),
        (29, frame(udp(b, a, (53, 5000)), True), True),
        (60, frame(udp(b, a, (53, 5000), b"late"), True), False),
        # A scan fills the instance's table, and must not push the connection out.
        *((61, frame(udp(b, a, (9, port)), True), False) for port in range(5000)),
        (7000, frame(tcp(b, a, (2, 1), ACK), True), True),
        (7000, frame(tcp(b, a, (2, 1), RST), True), True),
        (7001, frame(tcp(b, a, (2, 1), SYN), True), False),
    ]
    times, frames, _ = zip(*script, strict=True)
    assert replay(frames, middlebox("firewall"), times=times) == [
        it for _, it, passes in script if passes
    ]


def test_nothing_slips_past_a_firewall_without_rules(middlebox, replay):
    a, b, a6, b6 = CLIENTS[0], REMOTES[0], CLIENTS[3], REMOTES[3]
    match = {"client": [a, a6], "vlan": 7}
    path = middlebox({"use": "firewall", "with": {"rules": []}}, match=match)
    plain = frame(udp(a, b), vlan=7)
    solicitation, stuffed = (icmp(a6, b6, (0, 135), bytes(size)) for size in (28, 500))
    frames = [
        frame(solicitation[:7] + b"\xff" + solicitation[8:], vlan=7),
        frame(stuffed[:7] + b"\xff" + stuffed[8:], vlan=7),
        plain,
        plain[:12] + b"\x81\0\0\0" + plain[12:],  # a tag with only a priority
        frame(icmp(a, b, (3, 1), bytes(4) + udp(b, CLIENTS[1])), vlan=7),
    ]
    assert replay(frames, path) == frames[:1]


def test_a_sweep_from_the_uplink_leaves_room_for_clients(middlebox, replay):
    sweep = [frame(udp(REMOTES[0], f"198.18.0.{n}"), True) for n in range(1, 30)]
    own = frame(udp(CLIENTS[0], REMOTES[0]))
    assert replay([*sweep, own], middlebox("firewall", max_clients=8)) == [own]


def test_rates_by_direction_and_by_subscriber(middlebox, replay, tmp_path):
    (tmp_path / "clients.yaml").write_text(
        f"slow:\n  prefixes: {CLIENTS[1]}\n  with: {{ratelimit: {{rate: none, packets: 50}}}}"
    )
    path = middlebox(
        {"use": "ratelimit", "with": {"rate": "1 Mbit/s", "down": "2Mbit", "burst": "10kB"}}
    )
    data = bytes(1000 - 28)
    kinds = [
        frame(udp(CLIENTS[0], REMOTES[0], data=data)),
        frame(udp(REMOTES[0], CLIENTS[0], data=data), True),
        frame(udp(CLIENTS[1], REMOTES[0], data=data)),
    ]
    passed = replay(
        kinds * 1000,
        path,
        "--clients",
        "test=clients.yaml",
        times=[n // 3 / 500 for n in range(3000)],
    )
    # Two seconds' worth, and a burst.
    assert [passed.count(kind) for kind in kinds] == pytest.approx([260, 510, 105], abs=1)
    assert replay.report["chains"][0]["drops"]["filtered"] == 3000 - len(passed)


def test_the_monitor_misses_nothing_when_flows_end_or_are_displaced(middlebox, replay):
    frames = [frame(udp(CLIENTS[0], REMOTES[0], (n % 5000, 53), bytes(n % 7))) for n in range(6000)]
    replay(frames, middlebox("monitor", idle_timeout="1s"), times=[n / 10**5 for n in range(6000)])
    flows = replay.report["flows"]
    assert (len(flows), sum(it["packets_up"] for it in flows)) == (5000, 6000)
    assert sum(it["bytes_up"] for it in flows) == sum(len(it) - 14 for it in frames)


def test_the_closest_match_wins(middlebox, replay):
    matches = {
        "a": "all",
        "b": {"proto": "udp"},
        "c": {"port": "1-100"},
        "d": {"port": 53},
        "e": {"remote": "198.19.0.0/16"},
        "f": {"vlan": 7},
        "g": {"client": "198.18.0.96/27"},
        "h": {"client": "198.18.0.96/27"},
    }
    paths = [middlebox("through.c", name=name, match=match) for name, match in matches.items()]
    a, b = CLIENTS[0], REMOTES[0]
    winners = [
        frame(tcp(a, b, (1, 443), SYN)),
        frame(udp(a, b, (1, 443))),
        frame(udp(b, a, (80, 1)), True),
        frame(udp(a, b)),
        frame(udp(a, REMOTES[2])),
        frame(udp(a, REMOTES[2]), vlan=7),
        frame(udp(CLIENTS[2], REMOTES[2]), vlan=7),
    ]
    frames = [it for count, it in enumerate(winners, 1) for _ in range(count)]
    assert replay(frames, *reversed(paths)) == frames
    assert [it["messages_in"] for it in reversed(replay.report["chains"])] == [
        1,
        2,
        3,
        4,
        5,
        6,
        7,
        0,
    ]
