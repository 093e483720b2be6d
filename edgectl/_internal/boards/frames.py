"""Builds and parses what a board's links carry: UDP over IPv4, and SLIP (RFC 1055)."""

import socket
import struct
from typing import NamedTuple

from edgectl._internal.abi import ABI

Address = tuple[str, int]  # a socket address: IPv4 address, port

_IP_HEADER_SIZE = 20
_UDP_HEADER_SIZE = 8
MAX_PAYLOAD = ABI["BOARD_MTU"] - _IP_HEADER_SIZE - _UDP_HEADER_SIZE
_IP_DESTINATION = slice(16, 20)
_VERSION_AND_HEADER_LENGTH = 0x45
_TTL = 64
_LOCAL_MAC_PREFIX = b"\2\0"  # a locally administered address

SLIP_END = b"\xc0"
_SLIP_ESC = b"\xdb"
_SLIP_ESCAPED_END = b"\xdb\xdc"
_SLIP_ESCAPED_ESC = b"\xdb\xdd"


class Datagram(NamedTuple):
    source_port: int
    destination: Address
    payload: bytes


def _checksum(data: bytes) -> bytes:
    """The Internet checksum. A number modulo 0xFFFF is the one's complement sum of its words."""
    padded = data + bytes(len(data) % 2)
    folded = int.from_bytes(padded, "big") % 0xFFFF
    return (0xFFFF - folded).to_bytes(2, "big")


def udp(source: Address, destination: Address, payload: bytes) -> bytes:
    """An IPv4 packet with one UDP datagram in it."""
    source_ip, source_port = source
    destination_ip, destination_port = destination
    addresses = socket.inet_aton(source_ip) + socket.inet_aton(destination_ip)
    udp_size = _UDP_HEADER_SIZE + len(payload)
    # Each header's start is what comes before its checksum.
    ip_start = struct.pack(
        "!BxH4xBB", _VERSION_AND_HEADER_LENGTH, _IP_HEADER_SIZE + udp_size, _TTL, socket.IPPROTO_UDP
    )
    udp_start = struct.pack("!3H", source_port, destination_port, udp_size)
    pseudo_header = addresses + struct.pack("!2H", socket.IPPROTO_UDP, udp_size)
    ip_header = ip_start + _checksum(ip_start + addresses) + addresses
    udp_header = udp_start + _checksum(pseudo_header + udp_start + payload)
    return ip_header + udp_header + payload


def parse_udp(packet: bytes) -> Datagram:
    """Parses a packet that a board sent, whose IPv4 header has no options."""
    source_port, destination_port = struct.unpack_from("!2H", packet, _IP_HEADER_SIZE)
    destination = socket.inet_ntoa(packet[_IP_DESTINATION]), destination_port
    return Datagram(source_port, destination, packet[_IP_HEADER_SIZE + _UDP_HEADER_SIZE :])


def mac(address: str) -> bytes:
    """The MAC address of the board with this IPv4 address."""
    return _LOCAL_MAC_PREFIX + socket.inet_aton(address)


def slip_encode(packet: bytes) -> bytes:
    escaped = packet.replace(_SLIP_ESC, _SLIP_ESCAPED_ESC).replace(SLIP_END, _SLIP_ESCAPED_END)
    return SLIP_END + escaped + SLIP_END


def slip_decode(escaped: bytes) -> bytes:
    """The packet for the bytes between two SLIP_END."""
    return escaped.replace(_SLIP_ESCAPED_END, SLIP_END).replace(_SLIP_ESCAPED_ESC, _SLIP_ESC)
