"""The chains of stages/typed, the frames of calls, and a client for each of the two."""

import json
import struct
from typing import NamedTuple

import yaml
from hosts import bundled
from support import STAGES, read

TYPED = STAGES / "typed"
CALL, RESULT, FAILURE, NO_SUCH, MALFORMED, BUSY, UNREADABLE = range(1, 8)  # kinds of frame
OK, FAILED, UNAVAILABLE, TIMED_OUT, BAD_REPLY, BAD_REQUEST, NO_PROCEDURE = range(7)
FULL, INVALID = -1, -4
HEADER = struct.Struct("<BBHI")


def frame(kind, id, body=b"", version=1):
    return HEADER.pack(version, kind, len(body), id) + body


def read_frame(sock):
    """The next frame's kind, id and body."""
    version, kind, size, id = HEADER.unpack(read(sock, HEADER.size))
    assert version == 1
    return kind, id, read(sock, size) if size else b""


def write_chain(folder, original, stage=(), **keys):
    """Copies a chain's file, with other keys for the chain and for its last stage."""
    chain = yaml.safe_load(original.read_text()) | {"pool": {"warm": 1}} | keys
    last = chain["stages"][-1] | dict(stage)
    for key in {"source", "service"} & {*last}:
        last[key] = str(original.parent / last[key])
    if "calls" in last:
        last["calls"] = {name: str(original.parent / it) for name, it in last["calls"].items()}
    chain["stages"] = [*chain["stages"][:-1], last]
    path = folder / f"chain{len(list(folder.glob('chain*.yaml')))}.yaml"
    path.write_text(json.dumps({key: it for key, it in chain.items() if it is not None}))
    return path


def tally(folder, name, instance="shared", stage=(), **keys):
    """tally.c, which relays calls to its own chain."""
    keys = {"name": name, "instance": instance, "backends": {"next": f"chain://{name}"}, **keys}
    return write_chain(folder, TYPED / "tally.yaml", stage, **keys)


def driver(folder, port, callee, counter="visits-counter", **keys):
    backends = {"tally": f"chain://{callee}", "counter": f"chain://{counter}"}
    keys = {"name": f"driver-{port}", "listen": f"tcp/{port}", "backends": backends, **keys}
    return write_chain(folder, TYPED / "driver.yaml", **keys)


def bundles(paths, isolation="process"):
    return [bundled(path, isolation) for path in paths]


class Result(NamedTuple):
    status: int
    may_have_run: bool = True
    number: int = 0
    text: str = ""
    padding: int = 0


class Driver:
    """A client of driver.c. It checks that no call gets two results."""

    def __init__(self, sock):
        self.socket, self.lines, self.order = sock, sock.makefile("rb"), []

    def start(self, procedure, number=0, text="", key="k", count=1, timeout_ms=60_000, padding=0):
        """The driver takes one command in each message, so await some effect before the next."""
        command = f"{procedure} {count} {timeout_ms} {number} {padding}\n{key}\n{text}"
        self.socket.sendall(command.encode())

    def result(self):
        *words, text = self.lines.readline().decode().removesuffix("\n").split(" ", 5)
        index, status, may_have_run, number, padding = map(int, words)
        if text != "on_timer":
            assert index not in self.order, text
            self.order.append(index)
        return Result(status, bool(may_have_run), number, text, padding)

    def results(self, count):
        return [self.result() for _ in range(count)]

    def call(self, *arguments, **more):
        self.start(*arguments, **more)
        return self.result()

    def close(self):
        self.lines.close()
        self.socket.close()
