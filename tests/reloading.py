"""A host whose installed edgectl a test can replace, by versions that fail or wait at any step."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from hosts import Node, certificate, health
from support import children, eventually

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
