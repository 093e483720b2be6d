"""`edgectl replay` on captures as tcpdump and Wireshark write them."""

import json
import random
import re
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from frames import ACK, SYN, checksum, frame, ip, read_pcap, tcp, udp, write_pcap
from hosts import bundled
from support import SERVICE, TIMEOUT, eventually, read, tool

CLIENT, REMOTE, CLIENT6, REMOTE6 = "198.18.0.65", "198.18.0.200", "2001:db8:1::1", "2001:db8:2::1"
DATA = random.Random(1).randbytes(100_000)


@pytest.fixture
def run(edgectl, middlebox, tmp_path):
    """Replays a file, by default through a firewall. Gives the report, with the notes by kind."""
    firewall = bundled(middlebox("firewall", "monitor"), "process")

    def run(capture, path=firewall):
        report = json.loads(edgectl("replay", path, capture, "-o", "out.pcap", "--json"))
        report["notes"] = {it["kind"]: it["packets"] for it in report["notes"]}
        report["frames"] = [data for _, data in read_pcap(tmp_path / "out.pcap")]
        every = [report["drops"], *(it["drops"] for it in report["chains"])]
        report["dropped"] = {name: n for drops in every for name, n in drops.items() if n}
        return report

    run.firewall = firewall
    return run


def patched(data, at, value):
    return data[:at] + value + data[at + len(value) :]


def tcp_data(frames):
    """What these Ethernet frames carry, if they are TCP with neither IP options nor gaps."""
    segments = {}
    for data in frames:
        segment = data[34:] if data[14] >> 4 == 4 else data[54:]
        if payload := segment[(segment[12] >> 4) * 4 :]:
            segments[segment[4:8]] = payload
    return b"".join(segments.values())


def has_right_checksums(path):
    shown = tool("tcpdump", "-vvnr", "-", input=path.read_bytes())
    # Whole words only: a checksum or a flow label such as 0xbad4 is no complaint.
    return "(correct)" in shown and not re.search(r"\b(incorrect|bad)\b", shown)


def test_the_checksum_check_tells_wrong_from_right(tmp_path):
    def is_right(*packets):
        return has_right_checksums(write_pcap(tmp_path / "a.pcap", packets, link_type=101))

    packet = tcp(CLIENT, REMOTE, (1, 2), ACK)
    labelled = patched(tcp(CLIENT6, REMOTE6, (1, 2), ACK), 2, b"\xba\xd4")
    assert is_right(packet, labelled)
    for checksum_at in (10, 36):  # IP's and TCP's
        assert not is_right(packet, patched(packet, checksum_at, b"\x12\x34"))


def has_both_fins(path):
    return tool("tcpdump", "-nr", "-", input=path.read_bytes(), status=None).count("[F") >= 2


def record(link, folder, commands, version=4, on_loopback=False):
    """Captures an upload of `DATA` with each of these commands, which write to standard output."""
    family = socket.AF_INET if version == 4 else socket.AF_INET6
    link.ip("link set lo up")
    link.ip(f"address add {SERVICE[4]}/24 dev far", link.edge)
    link.ip(f"address add {SERVICE[6]}/64 dev far nodad", link.edge)
    listener = link.socket(family, namespace=link.clients if on_loopback else link.edge)
    listener.bind(("127.0.0.1" if on_loopback else SERVICE[version], 7000))
    listener.listen()
    listener.settimeout(TIMEOUT)
    paths = [folder / f"capture{number}" for number in range(len(commands))]
    with ExitStack() as stack:
        for path, command in zip(paths, commands, strict=True):
            file = stack.enter_context(path.open("wb"))
            words = [*link.prefix(), *command.split(), "port 7000"]
            process = subprocess.Popen(words, stdout=file, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.terminate)
            assert any("listening on" in it or "File:" in it for it in process.stderr)
        client = link.socket(family)
        client.connect(listener.getsockname())
        with listener.accept()[0] as server, ThreadPoolExecutor(1) as pool:
            received = pool.submit(read, server)
            client.sendall(DATA)
            client.shutdown(socket.SHUT_WR)
            assert received.result() == DATA
        eventually(lambda: all(map(has_both_fins, paths)))
    return paths


TCPDUMP = "tcpdump -Z root -U --immediate-mode -B 32768 -w -"


@pytest.mark.parametrize("version", [4, 6])
def test_a_sender_s_own_captures_in_each_form(version, link, run, tmp_path):
    forms = ["-i near", "-i any -y LINUX_SLL", "-i any -y LINUX_SLL2 --nano"]
    commands = [*(f"{TCPDUMP} {it}" for it in forms), "dumpcap -q -w - -i near -f"]
    for path in record(link, tmp_path, commands, version):
        report = run(path)
        assert (report["dropped"], report["skipped"]) == ({}, 0)
        assert report["notes"].keys() == {"offloaded", "split"}
        assert tcp_data(report["frames"]) == DATA
        assert max(map(len, report["frames"])) == 1514
        assert has_right_checksums(tmp_path / "out.pcap")


def test_a_short_snap_length_keeps_the_sizes_and_invents_no_output(link, run, tmp_path, edgectl):
    commands = [f"{TCPDUMP} -i near -s {size}" for size in (0, 96)]
    (whole, short), useless = record(link, tmp_path, commands), tmp_path / "useless"
    tool("editcap", "-s", "40", whole, useless)
    expected, report = run(whole), run(short)
    assert (report["dropped"], report["written"]) == ({}, expected["written"])
    assert report["flows"][0]["bytes_up"] == expected["flows"][0]["bytes_up"] > len(DATA)
    assert "data_cut" in report["notes"]
    assert max(map(len, report["frames"])) == 96
    said = edgectl("replay", run.firewall, useless, "-o", "out.pcap", status=1)
    assert "no packet could be used" in said
    assert "the snap length cut the headers" in said


def test_a_loopback_capture_has_a_client_and_a_server(link, run, tmp_path):
    (path,) = record(link, tmp_path, [f"{TCPDUMP} -i lo"], on_loopback=True)
    report = run(path)
    assert (report["dropped"], len(report["flows"])) == ({}, 1)
    assert tcp_data(report["frames"]) == DATA


def test_fields_that_offloads_leave_unfinished(run, tmp_path):
    def without_length(packet):
        """TCP's checksum as a sender leaves it for segmentation: of the addresses and protocol."""
        return patched(packet, 36, bytes(~it & 255 for it in checksum(packet[12:20] + b"\0\6")))

    plain, plain6 = (
        tcp(*ends, (1, 2), ACK, data=DATA[:900]) for ends in [(CLIENT, REMOTE), (CLIENT6, REMOTE6)]
    )
    jumbo = tcp(CLIENT, REMOTE, (1, 2), ACK, data=DATA[:8000])
    cases = [
        (patched(plain, 10, bytes(2)), plain),
        (patched(patched(plain, 10, bytes(2)), 2, bytes(2)), plain),
        (patched(plain, 36, bytes(2)), plain),
        (without_length(plain), plain),
        (patched(plain6, 4, bytes(2)), plain6),
        (patched(jumbo, 36, b"\1\2"), jumbo),
        (jumbo, jumbo),
        (patched(plain, 36, b"\1\2"), patched(plain, 36, b"\1\2")),
        (patched(plain, 10, b"\1\2"), None),
    ]
    report = run(write_pcap(tmp_path / "in.pcap", [frame(given) for given, _ in cases]))
    assert report["frames"] == [frame(sent) for _, sent in cases if sent]
    assert report["notes"] == {"offloaded": 6, "wrong_checksum": 2}
    assert report["dropped"] == {"checksum": 1}


def test_packets_of_over_64_kib_are_split_as_the_handshake_says(run, tmp_path):
    accept = struct.pack("!HHIIBBH4xBBH", 2, 1, 0, 1, 6 << 4, SYN | ACK, 65535, 2, 4, 1000)
    handshake = [tcp(CLIENT, REMOTE, (1, 2), SYN), ip(REMOTE, CLIENT, 6, accept, 16)]
    big = patched(tcp(CLIENT, REMOTE, (1, 2), ACK), 2, bytes(2)) + DATA
    start6 = tcp(CLIENT6, REMOTE6, (1, 2), ACK)
    jumbo_option = struct.pack("!4BI", 6, 0, 0xC2, 4, 28 + len(DATA))
    big6 = patched(start6[:40], 4, bytes(3)) + jumbo_option + start6[40:] + DATA
    for packets, longest in [([*handshake, big], 1054), ([big6], 1514)]:
        report = run(write_pcap(tmp_path / "in.pcap", packets, link_type=101))
        assert (tcp_data(report["frames"]), report["dropped"]) == (DATA, {})
        assert max(map(len, report["frames"])) == longest
        assert has_right_checksums(tmp_path / "out.pcap")


PACKETS = [udp(CLIENT, REMOTE, data=bytes([number]) * 40) for number in range(6)]


def test_a_file_that_ends_in_a_packet_is_used_up_to_there(run, tmp_path):
    old, new = write_pcap(tmp_path / "in.pcap", list(map(frame, PACKETS))), tmp_path / "in.pcapng"
    tool("editcap", "-F", "pcapng", "-a", "2:a comment", old, new)
    for path, cut in [(old, 1), (old, 90), (new, 1), (new, 50)]:
        (tmp_path / "cut").write_bytes(path.read_bytes()[:-cut])
        report = run("cut")
        assert (report["frames"], report["notes"]) == (
            list(map(frame, PACKETS[:5])),
            {"cut_off": 1},
        )


def test_byte_orders_link_types_and_wrong_snap_lengths(run, tmp_path):
    for order, magic, link_type, header in [
        (">", 0xA1B23C4D, 0, b"\0\0\0\2"),
        (">", 0xA1B2C3D4, 108, b"\0\0\0\2"),
        ("<", 0xA1B23C4D, 12, b""),
        ("<", 0xA1B2C3D4, 0x2400_0001, frame(PACKETS[0])[:14]),
    ]:
        content = struct.pack(f"{order}IHH8xII", magic, 2, 4, 20, link_type)
        for packet in (header + it for it in PACKETS):
            content += struct.pack(f"{order}4I", 10**9, 5000, len(packet), len(packet)) + packet
        (tmp_path / "in.pcap").write_bytes(content)
        assert [it[14:] for it in run("in.pcap")["frames"]] == PACKETS
        seconds = 5e-6 if magic == 0xA1B23C4D else 5e-3
        assert read_pcap(tmp_path / "out.pcap")[0][0] == pytest.approx(seconds)


def test_a_big_endian_pcapng_with_each_kind_of_packet_block(run, tmp_path):
    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack(">II", kind, len(body) + 12) + body + struct.pack(">I", len(body) + 12)

    size = len(PACKETS[0])
    blocks = [
        block(0x0A0D0D0A, struct.pack(">IHHq", 0x1A2B3C4D, 1, 0, -1)),
        block(1, struct.pack(">HHI", 101, 0, 0)),
        block(6, struct.pack(">IQII", 0, 10**15, size, size) + PACKETS[0]),
        block(0x0A, b"TLSK" + bytes(4)),  # keys for Wireshark to decrypt with
        block(2, struct.pack(">HHQII", 0, 0, 10**15, size, size) + PACKETS[1]),
        block(3, struct.pack(">I", size) + PACKETS[2]),
    ]
    (tmp_path / "in.pcapng").write_bytes(b"".join(blocks))
    assert [it[14:] for it in run("in.pcapng")["frames"]] == PACKETS[:3]


def test_other_interfaces_of_a_merged_capture_are_explained(run, tmp_path, edgectl):
    parts = [
        write_pcap(tmp_path / "wired", list(map(frame, PACKETS))),
        write_pcap(tmp_path / "tunnel", PACKETS[:2], link_type=101),
        write_pcap(tmp_path / "radio", [bytes(60)] * 3, link_type=127),
    ]
    tool("mergecap", "-w", tmp_path / "all", *parts)
    report = run("all")
    assert (report["read"], report["skipped"], report["written"]) == (11, 3, 8)
    assert report["notes"] == {"link_type": 3, "repeated": 2}
    assert "11 packets read, 8 written, 3 skipped" in edgectl(
        "replay", run.firewall, "all", "-o", "out.pcap"
    )
    assert "RADIOTAP" in edgectl("replay", run.firewall, "radio", "-o", "out.pcap", status=1)


def test_a_service_gets_no_made_up_data(run, chain, tmp_path):
    asks = [frame(udp(CLIENT, SERVICE[4], (5000, 7000), data)) for data in (b"short", bytes(500))]
    write_pcap(tmp_path / "whole", asks)
    tool("editcap", "-s", "96", tmp_path / "whole", tmp_path / "cut")
    report = run("cut", chain("udp", "echo", address=SERVICE[4]))
    assert [it[42:] for it in report["frames"]] == [b"short"]
    assert report["notes"] == {"service_data_cut": 1}
