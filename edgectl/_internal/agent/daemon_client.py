"""Starts `edged` as the agent's child process, and sends requests to its control socket."""

import asyncio
import io
import json
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from edgectl._internal import daemon, syscalls
from edgectl._internal.agent.gate import Gate
from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.daemon_protocol import IS_RELOADING, StartupInfo, TakeOverReport

# The time limit of a GET. It is less than the 30 s after which an `edgectl` command gives up.
_READ_SECONDS = 20
_CLEAN_UP_SECONDS = 2  # for a daemon that has reported an error to exit
_RETRY_SECONDS = 0.01
_RETRIES = 500  # of a request that a reload gets in the way of


class DaemonEnded(Exception):
    """The daemon has ended. It has said why on standard error, if it could."""

    def __init__(self, returncode: int) -> None:
        super().__init__()
        self.log_fields: dict[str, object] = {"status": returncode}
        if returncode < 0:
            names = {known.value: known.name for known in signal.Signals}
            self.log_fields["signal"] = names.get(-returncode, str(-returncode))


class _Reloading(Unavailable):
    """A reload has got in the way of a request, which has changed nothing."""


class DaemonClient:
    """Owns the daemon's process, and speaks HTTP to it over a Unix socket in `folder`.

    The daemon ends when its standard input closes, so it never outlives the agent.
    """

    def __init__(
        self,
        folder: Path,
        options: dict[str, Any],
        *,
        takes_over: bool = False,
        log: int | None = None,
    ) -> None:
        """Starts the daemon. `log` is its standard error, if that is not this process's."""
        arguments = daemon.options(options | {"runtime_folder": folder})
        self.process = subprocess.Popen(
            [daemon.program(), "run", *arguments, *(["--take-over"] if takes_over else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            close_fds=False,
            start_new_session=True,
        )
        self._folder = folder
        self._replacement = Gate()  # closed while another daemon may be taking this one's place
        self._socket: str
        self.startup_info: StartupInfo

    def _read_line(self) -> Any:
        """The next line of JSON that the daemon prints. Raises Problem if that is an error."""
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise DaemonEnded(self.process.wait())
        if "error" in (value := json.loads(line)):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_CLEAN_UP_SECONDS)
            raise Problem(value["error"])
        return value

    def await_startup(self) -> None:
        """Blocks until the daemon has started. Call it before any request."""
        self.startup_info = self._read_line()
        # A socket's path may have only 108 bytes, so the folder is named by a descriptor.
        self._socket = f"/proc/self/fd/{os.open(self._folder, os.O_PATH)}/control.sock"

    def take_over(self) -> TakeOverReport:
        """Has a daemon that `takes_over` take the old one's clients, and blocks until it has."""
        assert self.process.stdin
        with suppress(BrokenPipeError):  # the daemon has ended, as its output will show
            os.write(self.process.stdin.fileno(), b"go\n")
        report: TakeOverReport = self._read_line()
        return report

    def being_replaced(self) -> AbstractContextManager[None]:
        """While the block runs, the daemon may end, and another may answer in its place."""
        return self._replacement.closed()

    async def watch(self) -> None:
        """Waits for the daemon to end, and then raises DaemonEnded."""
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        pidfd = syscalls.pidfd_open(self.process.pid)
        loop.add_reader(pidfd, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(pidfd)
        await self._replacement.until_open()
        raise DaemonEnded(self.process.wait())

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def stop(self) -> int:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)  # a stopped process would not act on SIGTERM
        return self.process.wait()

    @asynccontextmanager
    async def request(
        self, route: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a GET, or a POST if there is a `body`, and gives the response as a stream.

        A body that is not bytes is sent as JSON. Raises Problem if the daemon refuses the request,
        and Unavailable if it does not answer.
        """
        connector = aiohttp.UnixConnector(self._socket, force_close=True)
        if body is None:
            method = "GET"
            data = None
            timeout = aiohttp.ClientTimeout(_READ_SECONDS)
        else:
            method = "POST"
            data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
            # A change has no time limit, since giving up would leave its outcome unknown.
            timeout = aiohttp.ClientTimeout(None)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
                session.request(method, f"http://edged{route}", data=data) as response,
            ):
                if response.status == 400:
                    cause = json.loads(await response.read())["error"]
                    # The daemon may notice a little later than the agent that a reload has failed.
                    raise _Reloading(cause) if cause == IS_RELOADING else Problem(cause)
                response.raise_for_status()
                yield response
        except MemoryError:
            raise Unavailable("this host is short of memory") from None
        except TimeoutError:
            raise Unavailable(f"this host's daemon did not answer in {_READ_SECONDS} s") from None
        except aiohttp.ClientError as error:
            if body is None and self._replacement.is_closed:
                raise _Reloading("this host's daemon has been replaced\nTry again.") from None
            # If the daemon has died, `watch` ends the agent during this pause. Without the pause,
            # the caller could record the error as the failure of a rollout.
            await asyncio.sleep(1)
            raise Unavailable(f"this host's daemon does not answer: {error}") from None

    async def read(self, route: str, body: object = None) -> bytes:
        """Like `request`, but returns the whole body of the response."""
        for _ in range(_RETRIES):
            with suppress(_Reloading):
                async with self.request(route, body) as response:
                    return await response.read()
            await asyncio.sleep(_RETRY_SECONDS)
        raise Unavailable("this host's daemon is still busy with a reload")

    async def call(self, route: str, body: object = None) -> Any:
        """Like `request`, but returns the response's JSON, decoded."""
        return json.loads(await self.read(route, body))
