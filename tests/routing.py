"""What the tests of `route` share, besides conftest.py's `origin` and `front`."""

import random

from web import OK, read_message

LARGE = random.Random(1).randbytes(5_000_000)
HTTP = {"use": "http", "with": {"h2": True}}
UPGRADE = ("Connection: keep-alive, Upgrade", "Upgrade: websocket")
SWITCHING = b"HTTP/1.1 101 x\r\nUpgrade: WebSocket\r\nConnection: upgrade\r\nX-A: b\r\n\r\n"


class Proxied:
    """A client's connection, and the backend's connection that its requests take."""

    def __init__(self, host, origin):
        self.client, self.origin, self.server = host.connect(), origin, None

    def send(self, text):
        """Returns the head and the body that the backend gets."""
        self.client.sendall(text)
        self.server = self.server or self.origin.accept()
        return read_message(self.server)

    def passes(self, text):
        """Has a request answered, and returns the head that the backend got."""
        head, _ = self.send(text)
        self.server.sendall(OK)
        assert read_message(self.client)[1] == b"ok"
        return head


def answer_to(host, text):
    with host.connect() as sock:
        sock.sendall(text)
        return read_message(sock)[0]
