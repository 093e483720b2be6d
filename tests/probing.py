"""Serves linux/probe.c as a chain's program, and talks to it."""

import functools
import socket

from support import ON_ARM, ROOT, eventually, need, row, tool

from edgectl._internal import places

PAGE = 4096
ONE_SANDBOX = {"warm": 1, "max": 1}
# x86-64's numbers.
CALLS = {"read": 0, "write": 1, "open": 2, "mmap": 9, "mprotect": 10, "munmap": 11, "madvise": 28}
CALLS |= {"pause": 34, "getpid": 39, "socket": 41, "listen": 50, "kill": 62, "ptrace": 101}
CALLS |= {"getppid": 110, "exit_group": 231, "getrandom": 318, "rt_sigprocmask": 14}
CALLS |= {"rt_sigreturn": 15}
READ, WRITE, EXECUTE = 1, 2, 4
PRIVATE_ANONYMOUS, FIXED = 0x22, 0x10


@functools.cache
def compiled():
    need(not ON_ARM, "programs need x86-64", obtainable=False)
    path = places.cache() / "probe"
    path.parent.mkdir(parents=True, exist_ok=True)
    tool("cc", "-O1", "-w", ROOT / "tests/linux/probe.c", "-o", path)
    return path


def stage(*first, **keys):
    """An entry of `stages`. The program runs the commands `first` before it listens."""
    return {"program": ["/probe", *first], "files": {"/probe": str(compiled())}, **keys}


class Probe:
    """One connection to the program."""

    def __init__(self, sock):
        self.socket = sock

    def send(self, *words):
        words = (f"{word:x}" if isinstance(word, int) else word for word in words)
        self.socket.sendall(" ".join(words).encode() + b"\n")

    def line(self):
        """The next line, or "" if the connection has ended."""
        data = b""
        try:
            while not data.endswith(b"\n") and (part := self.socket.recv(4096)):
                data += part
        except ConnectionResetError:
            return ""
        return data.decode().strip()

    def ask(self, *words):
        self.send(*words)
        return self.line()

    def number(self, *words):
        return int(self.ask(*words), 16)

    def call(self, name, *arguments):
        """A system call's result, or its error's name. A string is passed by its address."""
        arguments = [self.number("text", it) if isinstance(it, str) else it for it in arguments]
        result = self.ask("call", CALLS[name], *arguments)
        return result if result.startswith("E") or not result else int(result, 16)

    def map(self, size, rights=READ | WRITE, address=0):
        flags = PRIVATE_ANONYMOUS | (FIXED if address else 0)
        return self.call("mmap", address, size, rights, flags, 0, 0)

    def leave(self, host):
        """Closes the connection, and waits until its instance has ended."""
        before = row(host)["instances"]
        self.socket.shutdown(socket.SHUT_RDWR)
        eventually(lambda: row(host)["instances"] < before)
