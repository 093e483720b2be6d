"""A host that lasts for a test or a measurement, and its clients.

`edgectl.testing` exports these classes, so their names and signatures are public.
"""

import ipaddress
import itertools
import os
import secrets
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from edgectl._internal import places
from edgectl._internal.client.api import Api
from edgectl._internal.client.instances import OfDaemon

# Seconds to wait for a reply or a log record, unless a test says otherwise.
_TIMEOUT = float(os.environ.get("EDGECTL_TEST_TIMEOUT", "5"))
_STOP_SECONDS = 120
_HASTY_STOP_SECONDS = 0.1  # how long `close` waits for the requests that a test has left in flight
_MAX_DATAGRAM = 1 << 16
_FIRST_CLIENT = ipaddress.IPv4Address("127.1.0.1")  # each new client gets the next address


class HostError(Exception):
    """The host did not start, or did not stop cleanly. The message is what it printed."""


class Client:
    """A UDP socket with a source address of its own. `timeout` is in seconds."""

    def __init__(self, sock: socket.socket, timeout: float = _TIMEOUT) -> None:
        self.socket = sock
        self.address: str = sock.getsockname()[0]
        self.timeout = timeout

    def send(self, data: bytes) -> None:
        self.socket.send(data)

    def receive(self, timeout: float | None = None) -> bytes:
        """The next datagram. Raises TimeoutError if none comes."""
        self.socket.settimeout(self.timeout if timeout is None else timeout)
        return self.socket.recv(_MAX_DATAGRAM)

    def request(self, data: bytes, timeout: float | None = None) -> bytes:
        self.send(data)
        return self.receive(timeout)


class Host:
    """`edgectl run` on a loopback address of its own, so that tests never meet on a port.

    `options` go on its command line, and `prefix` before it, such as `ip netns exec NAME`.
    """

    def __init__(
        self,
        *chains: str | Path,
        isolation: str = "auto",
        workers: int | None = None,
        options: Sequence[str] = (),
        prefix: Sequence[str] = (),
        timeout: float = 24 * _TIMEOUT,
    ) -> None:
        self.address = f"127.{secrets.randbelow(127) + 128}.{secrets.randbelow(256)}.1"
        self._sources = itertools.count(int(_FIRST_CLIENT))
        self._stack = ExitStack()
        self.home = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="edgectl-")))
        # The host has a home of its own, but shares the user's build cache.
        places.cache().mkdir(parents=True, exist_ok=True)
        (self.home / "cache").symlink_to(places.cache())

        command = [*prefix, sys.executable, "-Pm", "edgectl", "run", "--isolation", isolation]
        if workers:
            command += ["--workers", str(workers)]
        if "--bind" not in options and "--interface" not in options:
            command += ["--bind", self.address]
        self._command = [*command, *options, "--", *map(str, chains)]
        self._start_timeout = timeout
        self._start()

    def _start(self) -> None:
        timeout = self._start_timeout
        with (self.home / "stderr").open("ab") as stderr:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, "EDGECTL_HOME": str(self.home)},
            )
        assert self.process.stdout
        self._stack.enter_context(self.process)
        self._stack.callback(self.process.kill)
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            answered = selector.select(timeout)
        if not (answered and self.process.stdout.readline().startswith(b"ready")):
            with self._stack:  # kills the process and removes its home, once the log is read
                raise HostError(self._stderr() or f"not ready after {timeout} seconds")

    def _stderr(self) -> str:
        return (self.home / "stderr").read_text(errors="replace")

    def client(self, port: int | None = None, *, address: str | None = None) -> Client:
        """A new client of `port`, by default the first that a chain listens on.

        With an earlier client's `address`, it is that same client on another port of its own.
        """
        return Client(self._socket("udp", port, address))

    def connect(self, port: int | None = None, *, address: str | None = None) -> socket.socket:
        """Does for TCP what `client` does: a connected socket, which times out like a `Client`."""
        return self._socket("tcp", port, address)

    def _socket(self, protocol: str, port: int | None, address: str | None) -> socket.socket:
        if port is None:
            words = (word for chain in self.status()["chains"] for word in chain["listen"])
            port = next(int(word.partition("/")[2]) for word in words if word.startswith(protocol))
        kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
        sock = self._stack.enter_context(socket.socket(type=kind))
        sock.settimeout(_TIMEOUT)
        sock.bind((address or str(ipaddress.ip_address(next(self._sources))), 0))
        sock.connect((self.address, port))
        return sock

    def restart(self, *, crash: bool = False) -> None:
        """Stops the host, or with `crash` kills it, and starts it again at the same address.

        Storage and sessions stay. Instances, connections, counters and `logs` do not.
        """
        if crash:
            self.process.kill()
            self.process.wait()
        else:
            self._stop()
        self._start()

    def _keys_of(self, chain: str) -> OfDaemon:
        names = (f"{row['tenant']}/{row['name']}" for row in self.status()["chains"])
        full_name = next((name for name in names if name.endswith(f"/{chain}")), chain)
        return OfDaemon(Api(self.home / "run"), full_name)

    def instances(self, chain: str) -> list[dict[str, Any]]:
        """What `edgectl instances CHAIN --json` prints."""
        return [dict(row) for row in self._keys_of(chain).rows()]

    def end_instance(self, chain: str, key: str) -> bool:
        """Does what `edgectl instances end` does. Returns whether the key had an instance."""
        return bool(self._keys_of(chain).end(key)["ended"])

    def status(self) -> dict[str, Any]:
        """What `edgectl status --json` prints."""
        return Api(self.home / "run").status()

    def logs(self) -> list[dict[str, Any]]:
        """What `edgectl logs --json` prints."""
        return list(Api(self.home / "run").get("/v1/logs", after=0))

    def wait_for_log(self, text: str, timeout: float = _TIMEOUT) -> dict[str, Any]:
        """The first record that holds `text`. Raises TimeoutError if none comes."""
        deadline = time.monotonic() + timeout
        while not (found := [record for record in self.logs() if text in record["text"]]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no log record holds {text!r}; the log:\n{self._stderr()}")
            time.sleep(0.01)
        return found[0]

    def _stop(self, *, is_hasty: bool = False) -> None:
        self.process.terminate()
        if is_hasty and not any(word.startswith("--board") for word in self._command):
            try:
                self.process.wait(_HASTY_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.terminate()  # a second signal ends the drain
        if status := self.process.wait(_STOP_SECONDS):
            raise HostError(f"the host ended with status {status}:\n{self._stderr()}")

    def close(self) -> None:
        """Stops the host at once, and prints its log, which pytest shows if the test has failed."""
        with self._stack:
            if self.process.returncode is None:
                self._stop(is_hasty=True)
                print(self._stderr(), end="", file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
