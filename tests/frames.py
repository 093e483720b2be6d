"""Frames made by hand, and capture files of them."""

import ipaddress
import struct

FIN, SYN, RST, ACK = 1, 2, 4, 16
CLIENT_MAC, REMOTE_MAC = bytes.fromhex("020000000001"), bytes.fromhex("020000000002")


def checksum(data):
    return (-int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)


def ip(source, destination, protocol, payload, checksum_at=None, options=False):
    """With `options`, IPv4 gets an option and IPv6 two extension headers."""
    ends = ipaddress.ip_address(source).packed + ipaddress.ip_address(destination).packed
    if checksum_at is not None:
        pseudo = b"" if protocol == 1 else ends + struct.pack("!HH", protocol, len(payload))
        payload = payload[:checksum_at] + checksum(pseudo + payload) + payload[checksum_at + 2 :]
    if len(ends) == 8:
        rest = ends + b"\1\1\1\1" * options
        start = struct.pack(
            "!BxHHHBB", 0x45 + options, 12 + len(rest) + len(payload), 0, 0, 64, protocol
        )
        return start + checksum(start + rest) + rest + payload
    if options:
        protocol, payload = (
            0,
            b"\x3c\0\1\4\0\0\0\0" + bytes([protocol]) + b"\0\1\4\0\0\0\0" + payload,
        )
    return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + ends + payload


def udp(source, destination, ports=(5000, 53), data=b"hi", **more):
    return ip(
        source, destination, 17, struct.pack("!4H", *ports, 8 + len(data), 0) + data, 6, **more
    )


def tcp(source, destination, ports, flags, numbers=(1, 1), data=b"", **more):
    header = struct.pack("!HHIIBBH4x", *ports, *numbers, 5 << 4, flags, 65535)
    return ip(source, destination, 6, header + data, 16, **more)


def icmp(source, destination, types, rest):
    """`types` are IPv4's and IPv6's."""
    v6 = ":" in source
    return ip(source, destination, 58 if v6 else 1, bytes([types[v6], 0, 0, 0]) + rest, 2)


def frame(packet, inbound=False, vlan=None, mac=CLIENT_MAC):
    addresses = mac + REMOTE_MAC if inbound else REMOTE_MAC + mac
    tag = b"" if vlan is None else struct.pack("!HH", 0x8100, vlan)
    return addresses + tag + (b"\x08\0" if packet[0] >> 4 == 4 else b"\x86\xdd") + packet


def write_pcap(path, frames, times=None, link_type=1):
    """Times are seconds after an arbitrary start; by default the frames are 1 ms apart."""
    with path.open("wb") as file:
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 1 << 18, link_type))
        for number, data in enumerate(frames):
            time = divmod(round((times[number] if times else number / 1000) * 10**6), 10**6)
            file.write(struct.pack("<4I", 10**9 + time[0], time[1], len(data), len(data)) + data)
    return path


def read_pcap(path):
    """Pairs of a time, as above, and a frame."""
    data, at, found = path.read_bytes(), 24, []
    while at < len(data):
        seconds, microseconds, size, _ = struct.unpack_from("=4I", data, at)
        found.append((seconds - 10**9 + microseconds / 10**6, data[at + 16 : at + 16 + size]))
        at += 16 + size
    return found
