"""An agent's side of the supervisor. supervisor.py describes what the two say to each other."""

import json
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from edgectl._internal.agent.reload import supervisor
from edgectl._internal.errors import Mistake


@dataclass(frozen=True)
class Inheritance:
    """What a successor is started with. Its standard error goes to its predecessor at first."""

    channel: socket.socket  # to the predecessor
    log: int  # the host's real standard error


@dataclass(frozen=True)
class Supervision:
    link: socket.socket
    inheritance: Inheritance | None = None  # None in the first agent

    def tell(self, message: str, descriptors: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # the supervisor has died, so this process is about to
            socket.send_fds(self.link, [message.encode()], descriptors)

    def receive(self) -> str:
        return self.link.recv(supervisor.MAX_MESSAGE).decode()


def _command_line() -> list[str]:
    """What runs this command again, with whichever edgectl is installed by then.

    A script is run by its own path, since a symbolic link may then lead to another environment.
    """
    script = sys.argv[0]
    is_script = sys.modules["__main__"].__spec__ is None and script != "-c"
    if is_script and os.access(script, os.X_OK):
        return sys.argv
    return [sys.executable, *sys.orig_argv[1:]]


def _inherited(text: str) -> Supervision:
    given = json.loads(text)
    if (version := given["version"]) > supervisor.VERSION:
        cause = f"the supervisor has version {version}, and this edgectl knows {supervisor.VERSION}"
        raise Mistake(cause, fix="Restart the host instead.")
    for name in ("link", "channel", "log"):
        os.set_inheritable(given[name], False)
    inheritance = Inheritance(socket.socket(fileno=given["channel"]), given["log"])
    return Supervision(socket.socket(fileno=given["link"]), inheritance)


def begin() -> Supervision:
    """Makes the caller an agent. Call this before any thread starts.

    Unless a supervisor has started this process, it forks: the parent becomes the supervisor, and
    only the child returns.
    """
    if text := os.environ.pop(supervisor.VARIABLE, None):
        return _inherited(text)
    own_pid = os.getpid()
    supervisor_end, agent_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, no child could be awaited
    signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.SIGNALS)
    if agent_pid := os.fork():
        # A new interpreter frees the memory of all that this one has imported.
        supervisor_end.set_inheritable(True)
        arguments = [str(agent_pid), str(supervisor_end.fileno()), *_command_line()]
        os.execv(sys.executable, [sys.executable, "-SP", supervisor.__file__, *arguments])
    supervisor_end.close()
    supervisor.become_agent(own_pid)
    return Supervision(agent_end)
