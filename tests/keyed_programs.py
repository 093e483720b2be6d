"""What the tests of programs in per-key chains share."""

import json
import textwrap

from program_bundles import write_chain
from program_hosts import PYTHON_LIBRARY, SERVERS
from support import STAGES, eventually

from edgectl._internal.build import bundle, chain
from edgectl._internal.places import LIBS

NAME, SESSION = 1, 2  # kinds of key
_UNUSED = ["test", "config-*", "idlelib", "lib2to3", "pydoc_data", "ensurepip", "distutils"]


def sealed(folder):
    return bundle.seal(chain.load(folder)).write(folder / ".bundle")


def keyed(folder, top=None, **stage):
    """Writes a per-key chain of this program, which has the folder's name."""
    keys = {"name": folder.name, "listen": None, "instance": "per-key", "pool": {"warm": 1}}
    return write_chain(folder, keys | (top or {}), before=(), **stage)


def evaluator(start_up="", **keys):
    """The stage of servers/evaluator.py."""
    return {
        "program": ["/usr/bin/python3", "-S", "/app.py", textwrap.dedent(start_up) or "pass"],
        "files": {PYTHON_LIBRARY: PYTHON_LIBRARY, "/app.py": str(SERVERS / "evaluator.py")},
        "exclude": [f"{PYTHON_LIBRARY}/{name}" for name in _UNUSED],
        **keys,
    }


def front(folder, *callees):
    """A chain on port 7000 that joins a client to the chain and key that its first line names."""
    top = {"name": "front", "backends": {name: f"chain://{name}" for name in callees}}
    include = [str(LIBS / "runtime"), str(LIBS / "stages")]
    return write_chain(folder, top, source=str(STAGES / "relay.c"), include=include)


def dial(host, name, key, kind=NAME):
    sock = host.connect(7000)
    sock.sendall(f"call {name} {kind} {key}\n".encode())
    return sock


def counter(host, name, which):
    return next(row[which] for row in host.status()["chains"] if row["name"] == name)


class Python:
    """A client of one key's evaluator. Calling it runs code there."""

    def __init__(self, host, name, key, kind=NAME):
        self.host, self.name, self.key = host, name, key
        self.sock = dial(host, name, key, kind)

    def send(self, source):
        self.sock.sendall(json.dumps(textwrap.dedent(source)).encode() + b"\n")

    def line(self):
        """The next line, or nothing if the connection has ended."""
        line = b""
        try:
            while not line.endswith(b"\n") and (byte := self.sock.recv(1)):
                line += byte
        except ConnectionError:
            pass
        return line

    def __call__(self, source):
        self.send(source)
        line = self.line()
        assert line, [record["text"] for record in self.host.logs()][-9:]
        return json.loads(line)

    def row(self):
        rows = (row for row in self.host.instances(self.name) if row["key"] == self.key)
        return next(rows, {"size": 0, "state": "stored"})

    def anew(self):
        """Ends the instance, and returns a client of the key's next one."""
        self.sock.close()
        self.host.end_instance(self.name, self.key)
        eventually(lambda: self.row()["state"] == "stored")
        return Python(self.host, self.name, self.key)
