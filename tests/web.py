"""For tests of `http` and `route`: a backend that a test scripts, and an end of HTTP/2."""

import socket
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
from support import TIMEOUT, read

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def request(target="/", *headers, method="GET", host="a.example", version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", *[f"Host: {host}"] * bool(host), *headers]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


@dataclass
class Head:
    """The head of a request or a response in HTTP/1.1."""

    line: str
    headers: list

    @property
    def status(self):
        return int(self.line.split()[1])

    @property
    def target(self):
        return self.line.split(" ")[1]

    def all(self, name):
        return [value for other, value in self.headers if other.lower() == name.lower()]

    def __getitem__(self, name):
        (value,) = self.all(name) or [None]
        return value


def read_line(sock):
    line = b""
    while not line.endswith(b"\r\n"):
        byte = sock.recv(1)
        assert byte, f"it ended after {line!r}"
        line += byte
    return line[:-2].decode("latin-1")


def read_head(sock):
    first, *lines = iter(lambda: read_line(sock), "")
    return Head(first, [tuple(line.split(": ", 1)) for line in lines])


def read_chunk(sock):
    return read(sock, int(read_line(sock), 16) + 2)[:-2]


def read_body(sock, head):
    if head["Transfer-Encoding"]:
        return b"".join(iter(lambda: read_chunk(sock), b""))
    length = int(head["Content-Length"] or 0)
    return read(sock, length) if length else b""


def read_message(sock):
    head = read_head(sock)
    return head, read_body(sock, head)


def is_reset(sock):
    """Reads to the end, and says whether that was a reset."""
    try:
        read(sock)
    except ConnectionResetError:
        return True
    return False


class Origin:
    """A backend's listening socket, whose connections the test itself serves."""

    def __init__(self, sock=None):
        self.listener = sock or socket.socket()
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen(256)
        self.listener.settimeout(TIMEOUT)
        self.url = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.accepted = []

    def accept(self):
        self.accepted.append(sock := self.listener.accept()[0])
        sock.settimeout(TIMEOUT)
        return sock

    def has_caller(self):
        self.listener.setblocking(False)
        try:
            self.accept()
        except BlockingIOError:
            return False
        finally:
            self.listener.settimeout(TIMEOUT)
        return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in (self.listener, *self.accepted):
            sock.close()


@dataclass
class Stream:
    """What has come on one stream of HTTP/2."""

    headers: dict = field(default_factory=dict)
    trailers: dict = field(default_factory=dict)
    body: bytes = b""
    has_ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers[":status"])

    @property
    def is_over(self):
        return self.has_ended or self.reset is not None


class Http2:
    """One end of an HTTP/2 connection, which sends whatever it is told to."""

    def __init__(self, sock, is_client=True, extra_window=1 << 30):
        config = h2.config.H2Configuration(
            client_side=is_client,
            header_encoding="latin-1",
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
        )
        self.sock, self.frames = sock, h2.connection.H2Connection(config)
        self.streams = {}
        self.goaway = None
        self.reads = True  # whether it reopens the streams' windows
        self.frames.initiate_connection()
        self.frames.increment_flow_control_window(extra_window)
        self.flush()

    def flush(self):
        self.sock.sendall(self.frames.data_to_send())

    def start(self, path="/", *headers, method="GET", end=True, flush=True):
        """Sends a request's head, and returns the stream's id."""
        number = self.frames.get_next_available_stream_id()
        own = [(":method", method), (":scheme", "http"), (":path", path)]
        self.frames.send_headers(
            number, [*own, (":authority", "a.example"), *headers], end_stream=end
        )
        self.streams[number] = Stream()
        if flush:
            self.flush()
        return number

    def send(self, number, data, end=True):
        while data:
            self.wait(lambda: self.frames.local_flow_control_window(number))
            size = min(self.frames.local_flow_control_window(number), 16384)
            self.frames.send_data(number, data[:size])
            self.flush()
            data = data[size:]
        if end:
            self.frames.end_stream(number)
            self.flush()

    def wait(self, condition):
        while not condition():
            data = self.sock.recv(1 << 20)
            assert data, "the connection has ended"
            for event in self.frames.receive_data(data):
                self._note(event)
            if self.goaway is None:
                self.flush()

    def _note(self, event):
        if isinstance(event, h2.events.ConnectionTerminated):
            self.goaway = event.error_code
        if not (number := getattr(event, "stream_id", 0)):
            return
        stream = self.streams.setdefault(number, Stream())
        match event:
            case h2.events.ResponseReceived() | h2.events.RequestReceived():
                stream.headers = dict(event.headers)
            case h2.events.TrailersReceived():
                stream.trailers = dict(event.headers)
            case h2.events.DataReceived():
                stream.body += event.data
                if self.reads:
                    self.frames.acknowledge_received_data(event.flow_controlled_length, number)
            case h2.events.StreamEnded():
                stream.has_ended = True
            case h2.events.StreamReset():
                stream.reset = event.error_code

    def result(self, number):
        self.wait(lambda: self.streams[number].is_over)
        return self.streams[number]

    def get(self, path="/", *headers, **options):
        return self.result(self.start(path, *headers, **options))

    def post(self, path, body, *headers):
        number = self.start(path, *headers, method="POST", end=False)
        self.send(number, body)
        return self.result(number)
