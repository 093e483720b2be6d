"""The agent's entry point: `serve` starts a host, and runs it until a signal or a failure.

It opens the sockets and starts the daemon first, since those may need privileges. Then it drops its
capabilities, and runs the `Host` and the API in one event loop. In a reload, it gets the sockets
and the clients from the running host.
"""

import asyncio
import ctypes
import functools
import os
import resource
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
from edgectl._internal.agent.api.pooled_keys.chores import Chores
from edgectl._internal.agent.daemon_client import DaemonClient, DaemonEnded
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.line_writer import LineWriter
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.reload.predecessor import Predecessor
from edgectl._internal.agent.reload.successor import Successor
from edgectl._internal.agent.reload.supervision import Supervision
from edgectl._internal.agent.shutdown import Shutdown
from edgectl._internal.agent.sockets import HostSockets
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import NOT_READ_YET
from edgectl._internal.agent.store.vault import Vault, ensure_key_file
from edgectl._internal.agent.tasks import first_of
from edgectl._internal.errors import Mistake

_THREADS = 8  # for `asyncio.to_thread`
_STDOUT = 1
_FIRST_READ_SECONDS = 2  # how long the `ready` line waits for the first read of the store
_RESTORE_SECONDS = 2  # how long requests wait, after a reload, for a chain that was not served
_PR_SET_NO_NEW_PRIVS = 38  # from <linux/prctl.h>
_LINUX_CAPABILITY_VERSION_3 = 0x20080522  # from <linux/capability.h>


class _Replaced(Exception):
    """Cancels the tasks of a host that a reload has handed over."""


@dataclass(frozen=True)
class _Resources:
    """What is opened before the agent starts its event loop."""

    supervisor: Supervision
    successor: Successor | None  # if this agent takes another's place
    state_folder: Path
    database: Database
    vault: Vault
    daemon: DaemonClient
    sockets: HostSockets
    tls: ssl.SSLContext | None  # for the API
    isolations: list[str]  # those that work on this machine


def _private_folder(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def _drop_capabilities() -> None:
    """Drops all capabilities for good. Each thread has its own, so call this before any starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    prctl_arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    header = (ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0)  # pid 0 is the calling thread
    empty_sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, two words each
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, *prctl_arguments) or libc.capset(header, empty_sets):
        raise Problem(f"cannot give up capabilities: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _threads() -> ThreadPoolExecutor:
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


async def _until_store_is_read(host: Host) -> None:
    """A command that follows a start should find the store read, if etcd can be reached."""
    await host.store.until(lambda: host.store.problem != NOT_READ_YET, _FIRST_READ_SECONDS)


async def _start_host(host: Host, resources: _Resources) -> None:
    """Starts the host's tasks, and returns once the host can answer requests."""
    sockets = resources.sockets
    if successor := resources.successor:
        await successor.restore(host, sockets, resources.state_folder)
    await host.start(resources.isolations)
    if successor:
        # The old agent answers health checks meanwhile, and other requests wait.
        await first_of(host.restored(), asyncio.sleep(_RESTORE_SECONDS))
        await _until_store_is_read(host)
    elif sockets.hub:
        host.hub = Hub(sockets.hub, resources.state_folder, host.vault)


async def _run_host(
    host: Host, resources: _Resources, shutdown: Shutdown, stack: AsyncExitStack
) -> Predecessor:
    """Starts the host, and its servers in `stack`. Returns once a reload has committed."""
    supervisor = resources.supervisor
    output = LineWriter(_STDOUT)
    await _start_host(host, resources)
    predecessor = Predecessor(host, supervisor, resources.sockets)
    host.reload = predecessor.reload
    serving = application.serving(host, resources.sockets, resources.tls)
    predecessor.servers = await stack.enter_async_context(serving)
    shutdown.drain_first(host, supervisor)
    if resources.successor:
        resources.successor.finish()
        await host.restored()
    else:
        await host.ready()
        await _until_store_is_read(host)
        _announce_ready(host, output, supervisor)
    predecessor.has_started.set()
    await predecessor.has_committed.wait()
    return predecessor


async def _watch_daemon(daemon_client: DaemonClient, shutdown: Shutdown) -> None:
    try:
        await daemon_client.watch()
    except DaemonEnded:
        shutdown.begin()
        raise


async def _run(host_settings: settings.Host, resources: _Resources, shutdown: Shutdown) -> None:
    """Runs the host until it is cancelled, one of its tasks fails, or a reload replaces it."""
    asyncio.get_running_loop().set_default_executor(_threads())
    shutdown.cancel_on_signals()
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_watch_daemon(resources.daemon, shutdown))
                host = Host(
                    host_settings,
                    resources.state_folder,
                    resources.database,
                    resources.vault,
                    resources.daemon,
                    tasks,
                )
                stack.push_async_callback(host.close)
                if host_settings.pool:
                    tasks.create_task(Chores(host).run())
                predecessor = await _run_host(host, resources, shutdown, stack)
                raise _Replaced
        except ExceptionGroup as errors:
            if not errors.subgroup(_Replaced):
                raise
        await predecessor.retire()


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


def _open(
    host_settings: settings.Host, options: dict[str, Any], supervisor: Supervision
) -> _Resources:
    """Takes the steps that may need privileges, and then drops this process's capabilities.

    In a reload, this returns after the commit.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    runtime = _private_folder(places.runtime())
    state = _private_folder(places.state())
    api = host_settings.api
    tls = http_client.tls(ssl.Purpose.CLIENT_AUTH, None, api.cert, api.key) if api else None
    isolations = [name for name, probe in daemon.ask("probe").items() if not probe["problem"]]
    folders = {name: state / name for name in ("ledgers", "storage")}
    options = options | folders | {"access_logs": places.access_logs()}
    key_file = host_settings.secrets_key or state / "secrets.key"
    successor = Successor(supervisor.inheritance) if supervisor.inheritance else None
    if successor:
        sockets, vault = successor.greet(host_settings, key_file)
        daemon_client = successor.start_daemon(runtime / "engine", options)
        _drop_capabilities()
        _threads()  # a shortage must show while the old host can still go on
        logs.writer()
        successor.check_pool(host_settings.pool)
        successor.commit(daemon_client)
        database = Database(state)
    else:
        sockets = HostSockets.open(host_settings, runtime)
        database = Database(state)
        vault = Vault(host_settings.secrets_key or ensure_key_file(key_file))
        daemon_client = DaemonClient(runtime / "engine", options)
        _drop_capabilities()
        daemon_client.await_startup()
    return _Resources(
        supervisor, successor, state, database, vault, daemon_client, sockets, tls, isolations
    )


def _serve(host_settings: settings.Host, options: dict[str, Any], supervisor: Supervision) -> None:
    resources = _open(host_settings, options, supervisor)
    startup_info = resources.daemon.startup_info
    with Shutdown(resources.daemon) as shutdown:
        logs.capture_library_logs()
        if reason := startup_info["keeps_privileges"]:
            log("warning", "the daemon keeps its privileges", reason=reason)
        for hazard in startup_info["link_hazards"]:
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
