"""Stands in for an emulated board's network, by relaying between its link and UDP sockets here.

Each of the board's UDP ports is a socket on this machine. The board sees each client's own address.
"""

import contextlib
import functools
import selectors
import socket
import struct

from edgectl._internal.boards import frames
from edgectl._internal.errors import Mistake

_OWN_MAC = b"\2\1\0\0\0\1"
_ETHERTYPE_IP = b"\x08\x00"
_ETHERTYPE_ARP = b"\x08\x06"
_ETHERTYPE = slice(12, 14)  # in a frame
_LENGTH_SIZE = 4  # QEMU puts each Ethernet frame's length before it
_READ_SIZE = 1 << 16
_MAX_UNSENT = 64 << 10  # bytes queued for a busy board, beyond which packets are dropped


def _arp_reply(request: bytes) -> bytes:
    """Claims whichever address the request asks for."""
    types_and_sizes, sender_mac_and_ip, target_ip = request[:6], request[8:18], request[24:28]
    reply_operation = b"\0\2"
    return types_and_sizes + reply_operation + _OWN_MAC + target_ip + sender_mac_and_ip


class Bridge:
    """Relays for the board at `address`. What it registers with `selector` is a callback.

    `link` is a stream to QEMU. It carries SLIP if `is_serial`, and otherwise Ethernet frames.
    """

    def __init__(
        self,
        selector: selectors.BaseSelector,
        link: socket.socket,
        address: str,
        *,
        is_serial: bool,
    ) -> None:
        self._selector = selector
        self._link = link
        self._address = address
        self._is_serial = is_serial
        self._sockets: dict[int, socket.socket] = {}  # by port
        self._received = b""  # from the link: the start of a packet or frame
        self._unsent = b""  # for the link
        link.setblocking(False)
        selector.register(link, selectors.EVENT_READ, self._pump_link)

    def listen(self, bind: str, port: int) -> socket.socket:
        """Relays one of the board's ports. The caller closes the socket."""
        sock = self._sockets[port] = socket.socket(type=socket.SOCK_DGRAM)
        try:
            sock.bind((bind, port))
        except OSError as error:
            sock.close()
            raise Mistake(f"cannot listen on {bind}, UDP port {port}: {error.strerror}") from None
        callback = functools.partial(self._forward_to_board, port)
        self._selector.register(sock, selectors.EVENT_READ, callback)
        return sock

    def _forward_to_board(self, port: int) -> None:
        # With the extra byte, an oversized datagram is still too large when it gets to the board.
        payload, source = self._sockets[port].recvfrom(frames.MAX_PAYLOAD + 1)
        packet = frames.udp(source, (self._address, port), payload)
        if self._is_serial:
            self._send(frames.slip_encode(packet))
        else:
            self._send_frame(_ETHERTYPE_IP, packet)

    def _send_frame(self, ethertype: bytes, body: bytes) -> None:
        frame = frames.mac(self._address) + _OWN_MAC + ethertype + body
        self._send(len(frame).to_bytes(_LENGTH_SIZE, "big") + frame)

    def _send(self, data: bytes) -> None:
        if len(self._unsent) < _MAX_UNSENT:
            self._unsent += data
        self._pump_link()

    def _pump_link(self) -> None:
        """Writes to and reads from the link without blocking, and handles what has come whole."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            sent = self._link.send(self._unsent)
            self._unsent = self._unsent[sent:]
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._received += self._link.recv(_READ_SIZE)
        events = selectors.EVENT_READ
        if self._unsent:
            events |= selectors.EVENT_WRITE
        self._selector.modify(self._link, events, self._pump_link)
        if self._is_serial:
            self._handle_slip_packets()
        else:
            self._handle_ethernet_frames()

    def _handle_slip_packets(self) -> None:
        *packets, self._received = self._received.split(frames.SLIP_END)
        for packet in filter(None, packets):
            self._forward_to_client(frames.slip_decode(packet))

    def _handle_ethernet_frames(self) -> None:
        while True:
            end = _LENGTH_SIZE + int.from_bytes(self._received[:_LENGTH_SIZE], "big")
            if len(self._received) < end:
                return
            frame, self._received = self._received[_LENGTH_SIZE:end], self._received[end:]
            body = frame[_ETHERTYPE.stop :]
            if frame[_ETHERTYPE] == _ETHERTYPE_IP:
                self._forward_to_client(body)
            else:  # a board's only other frame is an ARP request for its hub or router
                self._send_frame(_ETHERTYPE_ARP, _arp_reply(body))

    def _forward_to_client(self, packet: bytes) -> None:
        # A packet that is malformed or cannot be sent is lost, as it would be on a network.
        with contextlib.suppress(OSError, KeyError, struct.error):
            datagram = frames.parse_udp(packet)
            self._sockets[datagram.source_port].sendto(datagram.payload, datagram.destination)
