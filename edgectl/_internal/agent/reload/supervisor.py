"""The supervisor: what the process of `edgectl serve` becomes once it has forked the first agent.

It keeps the pid, the terminal and the privileges that the host was started with. It forwards stop
signals, starts each later agent, reaps orphans, and exits when the serving agent does. An agent
dies with its supervisor, and a daemon with its agent.

This file runs as a script without site-packages, so it imports only the standard library. It also
outlives every upgrade, so agents of later releases must go on speaking `VERSION` 1.

Each agent has a SOCK_SEQPACKET *link* to the supervisor, which carries these words:

| From | Message | Meaning |
| --- | --- | --- |
| The serving agent | ready | The host has started. Notify systemd. |
| | extend SECONDS | The host is stopping, and will have ended by then. Notify systemd. |
| | start | Start a successor. Attached are its channel to this agent, and its standard error. |
| | abort | Kill the successor. |
| | promote | The successor is the serving agent from now on. |
| The supervisor | stopping | A stop signal waits until the successor has ended or been promoted. |
| | ended STATUS | The successor has ended. A negative status is a signal. |
"""

import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, NoReturn

VERSION = 1
# Tells a successor its descriptors: JSON with `version`, `link`, `channel` and `log`.
VARIABLE = "EDGECTL_SUPERVISOR"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SIGNALS = (*STOP_SIGNALS, signal.SIGCHLD)  # blocked until a process is ready for them
MAX_MESSAGE = 64  # bytes

_LONGEST_HOLD = 60  # seconds for which a reload may hold a stop signal up
_SLACK = 5  # seconds that systemd waits beyond the time by which a host ends itself
_CANNOT_START = 127  # an exit status, as in a shell
_STDERR = 2
# From <linux/prctl.h>.
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int | bytes) -> None:
    argument = ctypes.c_ulong(value) if isinstance(value, int) else value
    ctypes.CDLL(None).prctl(option, argument, *map(ctypes.c_ulong, (0, 0, 0)))


def become_agent(supervisor_pid: int) -> None:
    """Ties a new child's life to its supervisor's.

    The child leaves the terminal's session, or it would get Ctrl-C both from there and forwarded.
    """
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor_pid:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _notify_systemd(state: str) -> None:
    """Does as sd_notify(3). By default, systemd listens only to the process that it started."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # in the abstract namespace
            address = "\0" + address[1:]
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), address)


def _exit_with(status: int) -> NoReturn:
    """Exits as the serving agent did. An agent that was killed could not log why."""
    if status < 0 and select.select([], [_STDERR], [], 1)[1]:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        record = {"time": now, "level": "error", "message": "the agent has ended", "status": status}
        with suppress(OSError):
            os.write(_STDERR, f"{json.dumps(record)}\n".encode())
    os._exit(1 if status < 0 else status)


class _Agent(NamedTuple):
    pid: int
    link: socket.socket


class _Supervisor:
    def __init__(self, first: _Agent, command: list[str]) -> None:
        self._command = command
        self._serving = first
        self._successor: _Agent | None = None
        self._is_stopping = False
        self._held_signal: int | None = None
        self._held_until = 0.0  # a monotonic time

    def _tell(self, message: str) -> None:
        with suppress(OSError):
            self._serving.link.send(message.encode(), socket.MSG_DONTWAIT)

    def _execute_successor(self, link: int, channel: int, errors: int) -> None:
        """Runs the host's command line again, in a new child. Returns only by raising."""
        inherited = {"link": link, "channel": channel, "log": os.dup(_STDERR)}
        for descriptor in inherited.values():
            os.set_inheritable(descriptor, True)
        os.dup2(errors, _STDERR)
        os.environ[VARIABLE] = json.dumps({"version": VERSION, **inherited})
        os.execv(self._command[0], self._command)

    def _start_successor(self, channel: int, errors: int) -> None:
        own_pid = os.getpid()
        pid = None
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                if pid := os.fork():
                    self._successor = _Agent(pid, ours)
                    return
                signal.set_wakeup_fd(-1)
                become_agent(own_pid)
                self._execute_successor(theirs.fileno(), channel, errors)
        except OSError as error:
            with suppress(OSError):
                os.write(errors, f"cannot run {self._command[0]}: {error.strerror}\n".encode())
        finally:
            if pid == 0:
                os._exit(_CANNOT_START)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self._tell(f"ended {_CANNOT_START}")

    def _kill_successor(self) -> None:
        if self._successor:
            os.kill(self._successor.pid, signal.SIGKILL)

    def _receive(self) -> bool:
        """Acts on one message of the serving agent's. Returns False if there is none."""
        link = self._serving.link
        if link.fileno() < 0 or not select.select([link], [], [], 0)[0]:
            return False
        try:
            message, descriptors, _, _ = socket.recv_fds(link, MAX_MESSAGE, 2)
        except ConnectionResetError:  # the agent has left a message unread; its own may follow
            return True
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if not message:
            link.close()
        elif message == b"ready":
            _notify_systemd("READY=1")
        elif (seconds := message.removeprefix(b"extend ")).isdigit():
            _notify_systemd(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={(int(seconds) + _SLACK) * 10**6}")
        elif message == b"start" and not self._successor:
            if self._is_stopping:
                self._tell("stopping")
            if self._is_stopping or len(descriptors) != 2:
                self._tell(f"ended {_CANNOT_START}")
            else:
                self._start_successor(*descriptors)
        elif message == b"abort":
            self._kill_successor()
        elif message == b"promote":
            if not self._successor:  # it has ended just now
                _exit_with(1)
            link.close()
            self._serving, self._successor = self._successor, None
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _reap(self) -> None:
        """Reaps every child that has ended: agents, and processes that have lost their parent."""
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            while self._receive():  # an agent's last word may be `promote`
                pass
            pid = ended.si_pid
            successor = self._successor if self._successor and self._successor.pid == pid else None
            if successor:  # its number is not free yet, so this group is still its own
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)  # such as a compiler that it ran
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if pid == self._serving.pid:
                _exit_with(status)
            if successor:
                successor.link.close()
                self._successor = None
                self._tell(f"ended {status}")

    def _on_stop_signal(self, number: int) -> None:
        self._is_stopping = True
        if self._held_signal is None:
            self._held_until = time.monotonic() + _LONGEST_HOLD
            if self._successor:
                self._tell("stopping")
        self._held_signal = number

    def _forward_held_signal(self) -> None:
        """Forwards a stop signal once it is certain which agent has the clients."""
        if self._held_signal and (not self._successor or time.monotonic() >= self._held_until):
            self._kill_successor()
            os.kill(self._serving.pid, self._held_signal)
            self._held_signal = None

    def run(self) -> NoReturn:
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        while True:
            self._reap()
            self._forward_held_signal()
            sources = [each for each in (signals, self._serving.link.fileno()) if each >= 0]
            timeout = max(self._held_until - time.monotonic(), 0) if self._held_signal else None
            if signals in select.select(sources, [], [], timeout)[0]:
                for received in os.read(signals, 4096):
                    if received in STOP_SIGNALS:
                        self._on_stop_signal(received)
            self._receive()


def _main(agent_pid: str, link: str, *command: str) -> NoReturn:
    _prctl(_PR_SET_NAME, b"edgectl")
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    first = _Agent(int(agent_pid), socket.socket(fileno=int(link)))
    first.link.set_inheritable(False)
    _Supervisor(first, list(command)).run()


if __name__ == "__main__":
    _main(*sys.argv[1:])
