"""Starts a serving host, and ends it."""

import asyncio
import ctypes
import fcntl
import os
import resource
import socket
import ssl
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from edgectl._internal import daemon, places
from edgectl._internal.agent import http_client, logs, settings
from edgectl._internal.agent.api import application
from edgectl._internal.agent.daemon_client import DaemonClient, DaemonEnded
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.line_writer import LineWriter
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.shutdown import Shutdown
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import NOT_READ_YET
from edgectl._internal.agent.store.vault import Vault, ensure_key_file
from edgectl._internal.errors import Mistake

_THREADS = 8


def _private(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def _take_seat(folder: Path) -> socket.socket:
    """The same lock as that of `edgectl run`, which the kernel gives up however a host ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fix = "Stop it, or give this one its own EDGECTL_HOME."
        raise Problem(f"another host is running at {folder}\n{fix}") from None
    (folder / "control.sock").unlink(missing_ok=True)
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(f"/proc/self/fd/{descriptor}/control.sock")
    return sock


def _listen(what: str, address: tuple[str, int], kind: int = socket.SOCK_STREAM) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        if kind == socket.SOCK_STREAM:
            return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
        sock = socket.socket(family, kind)
        if address[0] == "::":
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(address)
        return sock
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Problem(
            f"`{what}` cannot listen on {address[0]} port {address[1]}: {cause}"
        ) from None


def _give_up_capabilities() -> None:
    """They are each thread's own, so this comes before any other starts."""
    libc, no_new_privileges = ctypes.CDLL(None, use_errno=True), 38
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) or libc.capset(
        header, none
    ):
        raise Problem(f"cannot give up capabilities: {os.strerror(ctypes.get_errno())}")


def _start_threads() -> ThreadPoolExecutor:
    """Starts all that `asyncio.to_thread` will use, so that running out of threads ends nothing."""
    threads, all_there = ThreadPoolExecutor(_THREADS), threading.Barrier(_THREADS)
    try:
        for started in [threads.submit(all_there.wait) for _ in range(_THREADS)]:
            started.result()
    except RuntimeError as error:
        raise Problem(f"{error}\nRaise the limit on processes.") from None
    finally:
        all_there.abort()
    return threads


def _tell_ready(host: Host, output: LineWriter) -> None:
    count = len(host.versions.served)
    line = f"ready: host {host.name} serves {count} chain{'s' * (count != 1)}"
    if host.store.problem:
        line += f", but is out of touch with its pool: {host.store.problem}"
    output.write(line)
    if address := os.environ.get("NOTIFY_SOCKET"):  # systemd's
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", address.replace("@", "\0", address[0] == "@"))


async def _run(
    own: settings.Host,
    parts: tuple[Path, Database, Vault, DaemonClient],
    sockets: application.Sockets,
    isolations: list[str],
    shutdown: Shutdown,
) -> None:
    daemon_client, output = parts[3], LineWriter(1)
    asyncio.get_running_loop().set_default_executor(_start_threads())
    shutdown.cancel_on_signals()
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        tasks.create_task(daemon_client.watch()).add_done_callback(lambda _: shutdown.begin())
        host = Host(own, *parts, tasks)
        stack.push_async_callback(host.close)
        await host.start(isolations)
        host.hub = Hub(sockets.hub, parts[0], host.vault) if sockets.hub else None
        await stack.enter_async_context(application.serving(host, sockets))
        await host.ready()
        # So that a command which follows `ready` finds the pool, if that can be had.
        await host.store.until(lambda: host.store.problem != NOT_READ_YET, 2)
        _tell_ready(host, output)


def check(own: settings.Host) -> None:
    """Reads the keys, certificates and passwords."""
    try:
        if own.secrets_key:
            Vault(own.secrets_key)
        services = [own.pool.etcd, own.pool.registry] if own.pool else []
        for it in filter(None, [own.api, *services]):
            http_client.tls(ssl.Purpose.SERVER_AUTH, it.ca, it.cert, it.key)
        for service in services:
            http_client.password(service)
    except Problem as problem:
        raise Mistake.of(str(problem), "") from None


def _serve(own: settings.Host, options: dict[str, Any]) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    runtime, folder = _private(places.runtime()), _private(places.state())
    sockets = application.Sockets(
        _take_seat(runtime),
        own.health and _listen("health", own.health),
        _listen("api", own.api.listen) if own.api else None,
        http_client.tls(ssl.Purpose.CLIENT_AUTH, None, own.api.cert, own.api.key)
        if own.api
        else None,
        own.hub and _listen("hub", own.hub, socket.SOCK_DGRAM),
    )
    database = Database(folder)
    vault = Vault(own.secrets_key or ensure_key_file(folder / "secrets.key"))
    isolations = [name for name, it in daemon.ask("probe").items() if not it["problem"]]
    daemon_client = DaemonClient(runtime / "engine", options | {"ledgers": folder / "ledgers"})
    with Shutdown(daemon_client) as shutdown:
        _give_up_capabilities()
        logs.take_over()
        if reason := daemon_client.startup_info["keeps_privileges"]:
            log("warning", "the daemon keeps its privileges", reason=reason)
        for hazard in daemon_client.startup_info["link_hazards"]:
            log("warning", "a link may lose traffic", **hazard)
        asyncio.run(
            _run(own, (folder, database, vault, daemon_client), sockets, isolations, shutdown)
        )


def serve(own: settings.Host, options: dict[str, Any]) -> None:
    """`options` are the engine's."""
    try:
        _serve(own, options)
    except Problem as problem:
        raise Mistake.of(str(problem), "") from None
    except DaemonEnded as ended:
        log("error", "the daemon has ended", **ended.facts)
        raise SystemExit(1) from None
    except ExceptionGroup as errors:
        log("error", "the agent has failed", error="".join(traceback.format_exception(errors)))
        raise SystemExit(1) from None
    finally:
        logs.flush()
