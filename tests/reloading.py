"""A host whose installed edgectl a test can replace, by versions that fail or wait at any step."""

import os
import select
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hosts import Node, certificate, health
from support import TIMEOUT, children, eventually, is_alive, read

from edgectl._internal.client.api import Api

API, HEALTH = 7443, 8080

# The command `edgectl`. A version's code runs first, and may wrap the steps of a reload.
SCRIPT = """#!{python}
import os, signal, sys, time
from pathlib import Path

def before(step, action):
    from edgectl._internal.agent.daemon_client import DaemonClient
    from edgectl._internal.agent.reload.successor import Successor
    owner = Successor if hasattr(Successor, step) else DaemonClient
    original = getattr(owner, step)
    setattr(owner, step, lambda self, *rest: (action(self), original(self, *rest))[1])

def daemon_is(script):
    from edgectl._internal import daemon
    (path := Path(__file__).resolve().with_name("edged")).write_text("#!/bin/sh\\n" + script)
    path.chmod(0o755)
    before("start_daemon", lambda _: setattr(daemon, "program", lambda: path))

def wait(_):
    (flag := Path(__file__).resolve().with_name("waiting")).touch()
    while flag.exists():
        time.sleep(0.02)

{code}
from edgectl._internal.cli import main
main()
"""


class Upgradable(Node):
    """Started through the link `installed`. It has `health`, and an `api` with `pair`."""

    def __init__(self, folder, options=(), **settings):
        super().__init__(folder, **{"workers": 1, **settings})
        self.folder, self.link, self._versions = folder, folder / "installed", 0
        self.pair = certificate(folder, "api", self.address)
        self.settings["health"] = f"{self.address}:{HEALTH}"
        self.settings["api"] = {"listen": f"{self.address}:{API}", **self.pair}
        self.command = [str(self.link / "edgectl"), "serve", str(self.file), *options]
        self.install()

    def install(self, code=""):
        self._versions += 1
        (version := self.folder / f"version{self._versions}").mkdir()
        (version / "edgectl").write_text(SCRIPT.format(python=sys.executable, code=code))
        (version / "edgectl").chmod(0o755)
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(version)

    def remote(self, *options, ca=None):
        """A client over TLS, with a new token that has these options."""
        token = self.cli("token", "create", *options).strip()
        return Api(self.home, [(self.address, API)], token, ca or self.pair["cert"])

    def health(self):
        return health(self.settings["health"])

    def start_reload(self):
        """Gives a future of the reload's outcome."""
        thread = ThreadPoolExecutor(1)
        reloading = thread.submit(self.api.call, "POST", "/v1/reload")
        thread.shutdown(wait=False)
        return reloading

    @contextmanager
    def waiting_before(self, step, start=None, then=""):
        """Starts a reload, whose new agent waits before this step until the block ends."""
        self.install(f"before({step!r}, wait)\n{then}")
        flag = self.link.resolve() / "waiting"
        reloading = (start or self.start_reload)()
        eventually(flag.exists)
        self.install()
        try:
            yield reloading
        finally:
            flag.unlink()

    def processes(self):
        """The supervisor's descendants, zombies included."""
        found = children(self.process.pid)
        for pid in found:
            found += children(pid)
        return found

    def settle(self):
        """Waits until the supervisor's only child is the agent."""
        eventually(lambda: children(self.process.pid) == [self.agent_pid()])


def descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def _relay_message(source, target):
    """Passes on a message of the daemons' channel, but not `ready`. Returns whether it did."""
    if not (head := read(source, 24)):
        return False
    json_size, size, count = struct.unpack("3Q", head)
    batches = [socket.recv_fds(source, 1, 250)[1] for _ in range(0, count, 250)]
    body = read(source, json_size + size) if json_size + size else b""
    if body == b'"ready"':
        return False
    target.sendall(head)
    for batch in batches:
        socket.send_fds(target, [b"\0"], batch)
        for descriptor in batch:
            os.close(descriptor)
    target.sendall(body)
    return True


def fail_at_the_commit(node):
    """Has a reload fail at its last step, when the new daemon has taken all that it needs."""
    folder = os.open(node.home / "run/engine", os.O_PATH)
    path, moved = (Path(f"/proc/self/fd/{folder}", it) for it in ("reload.sock", "moved.sock"))
    with ExitStack() as stack:
        stack.callback(os.close, folder)
        path.rename(moved)
        stack.callback(moved.rename, path)
        listener, old = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        listener.settimeout(12 * TIMEOUT)
        listener.bind(str(path))
        listener.listen()
        reloading = node.start_reload()
        new = stack.enter_context(listener.accept()[0])
        old.connect(str(moved))
        source = old
        while _relay_message(source, new if source is old else old):
            source = select.select([old, new], [], [], 12 * TIMEOUT)[0][0]
        assert source is new
    assert "the other daemon has gone" in str(reloading.exception())


def inherited(node):
    """The processes that earlier daemons have left running, once those daemons have exited."""

    def is_daemon(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] == [b"run"]

    eventually(lambda: not any(map(is_daemon, children(node.process.pid))))
    return {it for it in children(node.process.pid) if it != node.agent_pid() and is_alive(it)}
