"""The `edged` that carries a host's traffic, as the agent's child."""

import asyncio
import io
import json
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from edgectl._internal import daemon, syscalls
from edgectl._internal.agent.problems import Problem, Unavailable

_READ_SECONDS = 20  # under the 30 after which a command gives up


class DaemonEnded(Exception):
    """The daemon has ended. It has said why on standard error, if it could."""

    def __init__(self, returncode: int) -> None:
        super().__init__()
        self.facts: dict[str, object] = {"status": returncode}
        if returncode < 0:
            names = {it.value: it.name for it in signal.Signals}
            self.facts["signal"] = names.get(-returncode, str(-returncode))


class DaemonClient:
    """It ends when its standard input closes, and so never outlives the agent."""

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self.process = subprocess.Popen(
            [daemon.program(), "run", *daemon.options(options | {"runtime_folder": folder})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            close_fds=False,
            start_new_session=True,
        )
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise DaemonEnded(self.process.wait())
        self.startup_info: dict[str, Any] = json.loads(line)
        self._socket = f"/proc/self/fd/{os.open(folder, os.O_PATH)}/control.sock"

    async def watch(self) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor := syscalls.pidfd_open(self.process.pid), ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(descriptor)
        raise DaemonEnded(self.process.wait())

    def stop(self) -> int:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)  # a stopped process would not act on SIGTERM
        return self.process.wait()

    @asynccontextmanager
    async def request(
        self, route: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        connector = aiohttp.UnixConnector(self._socket, force_close=True)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        method, data = ("GET", None) if body is None else ("POST", io.BytesIO(content))
        # A change has no time limit, since giving up would leave its outcome unknown.
        timeout = aiohttp.ClientTimeout(_READ_SECONDS if body is None else None)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
                session.request(method, f"http://edged{route}", data=data) as response,
            ):
                if response.status == 400:
                    raise Problem(json.loads(await response.read())["error"])
                response.raise_for_status()
                yield response
        except MemoryError:
            raise Unavailable("this host is short of memory") from None
        except TimeoutError:
            raise Unavailable(f"this host's daemon did not answer in {_READ_SECONDS} s") from None
        except aiohttp.ClientError as error:
            await asyncio.sleep(1)  # if it has died, the agent ends now, and no rollout is blamed
            raise Unavailable(f"this host's daemon does not answer: {error}") from None

    async def read(self, route: str, body: object = None) -> bytes:
        async with self.request(route, body) as response:
            return await response.read()

    async def call(self, route: str, body: object = None) -> Any:
        return json.loads(await self.read(route, body))
