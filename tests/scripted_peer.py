"""A host of a pool that a test plays, frame by frame, as docs/forwarding.md describes them."""

import socket
import ssl
import struct
from collections import namedtuple

from daemons import dns_name
from support import TIMEOUT, read

HELLO, SYNC, PING, OPEN, REFUSE, LABEL, DATA, ACK, CLOSE, GONE, RESUME, UNKNOWN = range(12)
MOVED, PACKET = 12, 13
ENDED, CLOSED, RESET = 1, 2, 3
NEVER = 2**63 - 1
FLOW = "16s16sHH4xH"
OPENING = struct.Struct(f"<QQ?Bqq{FLOW}?QB")
TO_INSTANCE, TO_CLIENT = 0, 1
DATAGRAM = struct.Struct(f"<B{FLOW}H44xBBI")  # of its route, only the listener is not 0
Open = namedtuple(
    "Open",
    "id epoch wants_answer depth asked due client service port service_port protocol"
    " is_new expires kind key chain",
)


def text(value):
    return struct.pack("<H", len(value)) + value.encode()


def mapped(address):
    return socket.inet_pton(socket.AF_INET6, f"::ffff:{address}")


def context_of(folder, identity, authority):
    """A client's, which trusts `authority`. Without an identity it has no certificate."""
    context = ssl.create_default_context(cadata=authority.pem)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if identity:
        (folder / "peer.pem").write_text(identity["cert"] + identity["key"])
        context.load_cert_chain(folder / "peer.pem")
    return context


class Peer:
    def __init__(self, host, context):
        plain = socket.create_connection((host.address, host.port), TIMEOUT)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = context.wrap_socket(plain, server_hostname=dns_name(host.name))

    def close(self):
        self.sock.close()

    def send(self, kind, layout="", *fields, rest=b""):
        body = struct.pack(f"<B{layout}", kind, *fields) + rest
        self.sock.sendall(struct.pack("<I", len(body)) + body)

    def hello(self, name, incarnation=1, version=1):
        self.send(HELLO, "HBQ", version, 0, incarnation, rest=text(name))

    def link(self, name, opens=0, incarnation=1):
        """Returns how many calls the daemon says that it has had from this host."""
        self.hello(name, incarnation)
        self.expect(HELLO)
        self.send(SYNC, "Q", opens)
        return self.expect(SYNC, "Q")[0]

    def receive(self):
        """The next frame's kind and body, or None at the connection's end."""
        try:
            size = read(self.sock, 4)
        except ConnectionError:
            return None
        body = size and read(self.sock, int.from_bytes(size, "little"))
        return (body[0], body[1:]) if body else None

    def expect(self, kind, layout=""):
        """The fields of the next frame that says anything new, and then its other bytes."""
        while (frame := self.receive()) and frame[0] in {PING, ACK} - {kind}:
            pass
        assert frame, "the connection has ended"
        assert frame[0] == kind, frame
        size = struct.calcsize(f"<{layout}")
        return *struct.unpack(f"<{layout}", frame[1][:size]), frame[1][size:]

    def expect_open(self):
        *fields, rest = self.expect(OPEN, OPENING.format[1:])
        end = 2 + int.from_bytes(rest[:2], "little")
        return Open(*fields, rest[2:end].decode(), rest[end + 2 :].decode())

    def open(self, id, chain, key, epoch=1, depth=1, due=NEVER):
        flow = mapped("192.0.2.7"), mapped("192.0.2.1"), 1234, 80, socket.IPPROTO_TCP
        fields = OPENING.pack(id, epoch, False, depth, 0, due, *flow, False, 0, 1)
        self.send(OPEN, rest=fields + text(key) + text(f"default/{chain}"))

    def send_datagram(self, kind, client, service, data, chain="", listener=0):
        flow = mapped(client[0]), mapped(service[0]), client[1], service[1], socket.IPPROTO_UDP
        fields = DATAGRAM.pack(kind, *flow, listener, 0, kind, 0)
        self.send(PACKET, rest=fields + text(chain) + text("") + data)

    def expect_datagram(self):
        """Its kind, its client's port, its listener and its data."""
        kind, _, _, port, _, _, listener, *_, rest = self.expect(PACKET, DATAGRAM.format[1:])
        return kind, port, listener, rest.removeprefix(2 * text(""))

    def is_closed(self):
        """Reads until the daemon closes the connection."""
        while self.receive():
            pass
        return True
