"""The agent's entry point: `serve` starts a host, and runs it until a signal or a failure.

It opens the sockets and starts the daemon first, since those may need privileges. Then it drops its
capabilities, and runs the `Host` and the API in one event loop.
"""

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
from dataclasses import dataclass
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
from edgectl._internal.agent.reload.supervision import Supervision
from edgectl._internal.agent.shutdown import Shutdown
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import NOT_READ_YET
from edgectl._internal.agent.store.vault import Vault, ensure_key_file
from edgectl._internal.errors import Mistake

_THREADS = 8  # for `asyncio.to_thread`
_STDOUT = 1
_FIRST_READ_SECONDS = 2  # how long the `ready` line waits for the first read of the store
_PR_SET_NO_NEW_PRIVS = 38  # from <linux/prctl.h>
_LINUX_CAPABILITY_VERSION_3 = 0x20080522  # from <linux/capability.h>


@dataclass(frozen=True)
class _Resources:
    """What is opened before the agent drops its capabilities and starts its event loop."""

    supervisor: Supervision
    state_folder: Path
    database: Database
    vault: Vault
    daemon: DaemonClient
    sockets: application.Sockets
    hub_socket: socket.socket | None
    isolations: list[str]  # those that work on this machine


def _private_folder(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def _lock_and_bind_control_socket(folder: Path) -> socket.socket:
    """Locks the runtime folder, and binds the socket of the local API in it.

    `edgectl run` takes the same lock, and the kernel releases it however a host ends.
    """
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


def _listen(
    setting: str, endpoint: settings.AddressAndPort, kind: int = socket.SOCK_STREAM
) -> socket.socket:
    """Binds the socket for the key `setting` of the host's file. `::` takes IPv4 too."""
    family = socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET
    is_dual_stack = endpoint.address == "::"
    try:
        if kind == socket.SOCK_STREAM:
            return socket.create_server(endpoint, family=family, dualstack_ipv6=is_dual_stack)
        sock = socket.socket(family, kind)
        if is_dual_stack:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(endpoint)
        return sock
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Problem(
            f"`{setting}` cannot listen on {endpoint.address} port {endpoint.port}: {cause}"
        ) from None


def _open_api_sockets(host_settings: settings.Host, runtime: Path) -> application.Sockets:
    local = _lock_and_bind_control_socket(runtime)
    health = _listen("health", host_settings.health) if host_settings.health else None
    if not (api := host_settings.api):
        return application.Sockets(local=local, health=health, api=None, tls=None)
    return application.Sockets(
        local=local,
        health=health,
        api=_listen("api", api.listen),
        tls=http_client.tls(ssl.Purpose.CLIENT_AUTH, None, api.cert, api.key),
    )


def _drop_capabilities() -> None:
    """Drops all capabilities for good. Each thread has its own, so call this before any starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    prctl_arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    header = (ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0)  # pid 0 is the calling thread
    empty_sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, two words each
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, *prctl_arguments) or libc.capset(header, empty_sets):
        raise Problem(f"cannot give up capabilities: {os.strerror(ctypes.get_errno())}")


def _start_threads() -> ThreadPoolExecutor:
    """Starts every thread that `asyncio.to_thread` will use, so that none can fail to start later.

    An executor starts a thread only when the others are busy, so a barrier keeps them all busy.
    """
    threads = ThreadPoolExecutor(_THREADS)
    barrier = threading.Barrier(_THREADS)
    try:
        for started in [threads.submit(barrier.wait) for _ in range(_THREADS)]:
            started.result()
    except RuntimeError as error:
        raise Problem(f"{error}\nRaise the limit on processes.") from None
    finally:
        barrier.abort()
    return threads


def _announce_ready(host: Host, output: LineWriter, supervisor: Supervision) -> None:
    """Prints the `ready` line, and has the supervisor notify systemd."""
    count = len(host.versions.served)
    line = f"ready: host {host.name} serves {count} {'chain' if count == 1 else 'chains'}"
    if host.store.problem:
        line += f", but is out of touch with its pool: {host.store.problem}"
    output.write(line)
    supervisor.tell("ready")


async def _run(host_settings: settings.Host, resources: _Resources, shutdown: Shutdown) -> None:
    """Runs the host until it is cancelled, or one of its tasks fails."""
    output = LineWriter(_STDOUT)
    asyncio.get_running_loop().set_default_executor(_start_threads())
    shutdown.cancel_on_signals()
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        tasks.create_task(resources.daemon.watch()).add_done_callback(lambda _: shutdown.begin())
        folder = resources.state_folder
        host = Host(
            host_settings, folder, resources.database, resources.vault, resources.daemon, tasks
        )
        stack.push_async_callback(host.close)
        await host.start(resources.isolations)
        if resources.hub_socket:
            host.hub = Hub(resources.hub_socket, folder, host.vault)
        await stack.enter_async_context(application.serving(host, resources.sockets))
        shutdown.drain_first(host, resources.supervisor)
        await host.ready()
        # A command that follows `ready` should find the store read, if etcd can be reached.
        await host.store.until(lambda: host.store.problem != NOT_READ_YET, _FIRST_READ_SECONDS)
        _announce_ready(host, output, resources.supervisor)
        # Leaving the task group waits for the host's tasks, which run for ever.


def check(host_settings: settings.Host) -> None:
    """Raises Mistake if a key, certificate or password that the settings name is unusable."""
    try:
        if host_settings.secrets_key:
            Vault(host_settings.secrets_key)
        services = (
            [host_settings.pool.etcd, host_settings.pool.registry] if host_settings.pool else []
        )
        for section in (host_settings.api, *services):
            if section:
                http_client.tls(ssl.Purpose.SERVER_AUTH, section.ca, section.cert, section.key)
        for service in services:
            http_client.password(service)
        if storage := host_settings.pool and host_settings.pool.storage:
            http_client.tls(ssl.Purpose.SERVER_AUTH, storage.ca, None, None)
            storage.read_secret_key()
        if acme := host_settings.acme:
            http_client.tls(ssl.Purpose.SERVER_AUTH, acme.ca, None, None)
            if acme.external_account:
                acme.external_account.read_key()
    except Problem as problem:
        raise Mistake.of(str(problem), "") from None


def _serve(host_settings: settings.Host, options: dict[str, Any], supervisor: Supervision) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    runtime = _private_folder(places.runtime())
    state = _private_folder(places.state())
    sockets = _open_api_sockets(host_settings, runtime)
    hub_socket = _listen("hub", host_settings.hub, socket.SOCK_DGRAM) if host_settings.hub else None
    database = Database(state)
    vault = Vault(host_settings.secrets_key or ensure_key_file(state / "secrets.key"))
    isolations = [name for name, probe in daemon.ask("probe").items() if not probe["problem"]]
    folders = {name: state / name for name in ("ledgers", "storage")}
    folders["access_logs"] = places.access_logs()
    daemon_client = DaemonClient(runtime / "engine", options | folders)
    resources = _Resources(
        supervisor, state, database, vault, daemon_client, sockets, hub_socket, isolations
    )
    with Shutdown(daemon_client) as shutdown:
        _drop_capabilities()
        logs.capture_library_logs()
        if reason := daemon_client.startup_info["keeps_privileges"]:
            log("warning", "the daemon keeps its privileges", reason=reason)
        for hazard in daemon_client.startup_info["link_hazards"]:
            log("warning", "a link may lose traffic", **hazard)
        asyncio.run(_run(host_settings, resources, shutdown))


def serve(host_settings: settings.Host, options: dict[str, Any], supervisor: Supervision) -> None:
    """Runs a host until it is stopped. `options` become the daemon's command line."""
    try:
        _serve(host_settings, options, supervisor)
    except Problem as problem:
        raise Mistake.of(str(problem), "") from None
    except DaemonEnded as ended:
        log("error", "the daemon has ended", **ended.log_fields)
        raise SystemExit(1) from None
    except ExceptionGroup as errors:
        log("error", "the agent has failed", error="".join(traceback.format_exception(errors)))
        raise SystemExit(1) from None
    finally:
        logs.flush()
