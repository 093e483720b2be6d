"""A relay in front of a daemon's listener for other hosts. It has the host pool's certificates, so
a test can read, alter, hold, repeat and drop a move's messages, or play a source itself.
"""

import copy
import json
import select
import socket
import ssl
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from daemons import dns_name
from scripted_peer import HELLO, text
from support import TIMEOUT, read

FOR_A_MOVE = 1
SIZES = struct.Struct("<II")
FROM_SOURCE = {"format", "offer", "snapshot", "images", "prepare", "commit"}


class Cut(Exception):
    """Ends both of a move's connections, without the message at hand."""


@dataclass
class Message:
    kind: str
    body: object = None
    data: bytearray = field(default_factory=bytearray)

    def __bytes__(self):
        words = json.dumps(self.kind if self.body is None else {self.kind: self.body}).encode()
        return SIZES.pack(len(words), len(self.data)) + words + self.data

    @classmethod
    def read(cls, sock):
        """Returns None at the connection's end."""
        if len(sizes := read(sock, SIZES.size)) < SIZES.size:
            return None
        words, data = (read(sock, size) if size else b"" for size in SIZES.unpack(sizes))
        value = json.loads(words)
        kind, body = (value, None) if isinstance(value, str) else value.popitem()
        return cls(kind, body, bytearray(data))


def read_frame(sock):
    size = read(sock, 4)
    return size + read(sock, int.from_bytes(size, "little"))


def is_readable(sock):
    return sock.pending() or select.select([sock], [], [], 0)[0]


class Relay:
    """`on[kind]` gets each message of that kind, and may change it. A list that it returns is sent
    in the message's place. `seen` has the messages of the last move, as they came.
    """

    def __init__(self, host, authority):
        self.host, self.authority = host, authority
        self.on, self.seen, self.errors, self.sockets, self.contexts = {}, [], [], [], {}
        self.lock = threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def context(self, name, protocol):
        with self.lock:
            if (name, protocol) not in self.contexts:
                context, identity = ssl.SSLContext(protocol), self.authority.issue(name)
                (path := self.host.folder / "relay.pem").write_text(
                    identity["cert"] + identity["key"]
                )
                context.load_cert_chain(path)
                context.load_verify_locations(cadata=self.authority.pem)
                self.contexts[name, protocol] = context
            return self.contexts[name, protocol]

    def secure(self, plain, name, protocol, **options):
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.settimeout(4 * TIMEOUT)
        self.sockets.append(sock := self.context(name, protocol).wrap_socket(plain, **options))
        return sock

    def dial(self, name):
        plain = socket.create_connection((self.host.address, self.host.port))
        target = dns_name(self.host.name)
        return self.secure(plain, name, ssl.PROTOCOL_TLS_CLIENT, server_hostname=target)

    def accept(self):
        with suppress(OSError):
            while True:
                plain = self.listener.accept()[0]
                threading.Thread(target=self.serve, args=[plain], daemon=True).start()

    def serve(self, plain):
        try:
            with self.secure(
                plain, self.host.name, ssl.PROTOCOL_TLS_SERVER, server_side=True
            ) as near:
                hello = read_frame(near)
                if len(hello) <= 18:
                    return
                with self.dial(hello[18:].decode()) as far:
                    far.sendall(hello)
                    near.sendall(read_frame(far))
                    if is_move := hello[7] == FOR_A_MOVE:
                        self.seen = []
                    self.carry(near, far, self.pass_message if is_move else self.pass_bytes)
        except (OSError, Cut):
            pass
        except Exception as error:
            self.errors.append(error)

    def carry(self, near, far, step):
        while near.fileno() >= 0 and far.fileno() >= 0:
            if not (near.pending() or far.pending()):
                select.select([near, far], [], [], 1)
            for source, sink in (near, far), (far, near):
                if is_readable(source) and not step(source, sink):
                    return

    def pass_bytes(self, source, sink):
        sink.sendall(data := source.recv(1 << 16))
        return data

    def pass_message(self, source, sink):
        if not (message := Message.read(source)):
            return False
        self.seen.append(copy.deepcopy(message))
        instead = self.on.get(message.kind, lambda _: None)(message)
        sink.sendall(b"".join(map(bytes, instead if isinstance(instead, list) else [message])))
        return True

    def last(self, kind):
        return next(it for it in reversed(self.seen) if it.kind == kind)

    def recording(self):
        """What the source said in the last move."""
        return copy.deepcopy([it for it in self.seen if it.kind in FROM_SOURCE])

    def play(self, name, messages, learns_nonce=False):
        """Makes a move in the name of that host, and returns the target's last answer. Snapshots
        are sent only if the target wants them.
        """
        with self.dial(name) as sock:
            hello = struct.pack("<BHBQ", HELLO, 1, FOR_A_MOVE, 0) + text(name)
            sock.sendall(struct.pack("<I", len(hello)) + hello)
            read_frame(sock)
            answer = None
            for message in (it for it in messages if it.kind != "snapshot"):
                if message.kind == "commit" and learns_nonce:
                    message.body["nonce"] = answer.body["nonce"]
                sock.sendall(bytes(message))
                if message.kind in {"offer", "prepare", "commit"}:
                    answer = Message.read(sock)
                    if answer.kind == "wanted":
                        snapshots = (it for it in messages if it.kind == "snapshot")
                        sock.sendall(b"".join(map(bytes, snapshots if answer.body else ())))
                        answer = Message.read(sock)
                    if answer.kind == "refused":
                        break
            return answer

    def close(self):
        for each in self.listener, *self.sockets:
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        self.listener.close()
