"""The new agent's part in a reload. protocol.py has the order of the steps.

Up to the commit, it checks all that it can and writes nothing that the host keeps. A Problem ends
this process, whose standard error the old agent reads and reports.
"""

import asyncio
import importlib.metadata
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgectl._internal import syscalls
from edgectl._internal.agent import logs, settings
from edgectl._internal.agent.api.listener import Listener
from edgectl._internal.agent.daemon_client import DaemonClient, DaemonEnded
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.partitions import object_store
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.reload import protocol
from edgectl._internal.agent.reload.supervision import Inheritance
from edgectl._internal.agent.sockets import HostSockets
from edgectl._internal.agent.store import etcd_store
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.daemon_protocol import TakeOverReport
from edgectl._internal.errors import shown

_STDERR = 2


def _check_fixed_settings(host_settings: settings.Host, offer: protocol.Offer) -> None:
    def describe(value: str | None) -> str:
        return "none" if value is None else shown(value)

    fixed = protocol.fixed_settings(host_settings)
    for key, old in offer["fixed"].items():
        if (new := fixed.get(key)) != old:
            cause = f"a reload cannot change `{key}`, from {describe(old)} to {describe(new)}"
            raise Problem(f"{cause}\nChange it back, or restart the host.")


def _check_formats(offer: protocol.Offer) -> None:
    for file, known in protocol.FORMATS.items():
        if (found := offer["formats"].get(file, 0)) > known:
            cause = f"{file} has format {found}, and the new edgectl knows {known}"
            raise Problem(f"{cause}\nInstall a newer one.")


def _open_same_vault(key_file: Path, offer: protocol.Offer) -> Vault:
    if key_file.exists() and (vault := Vault(key_file)).fingerprint("key") == offer["key"]:
        return vault
    fix = "The stored secrets open only with the key that the host has now."
    raise Problem(f"a reload cannot change the key in `secrets_key`\n{fix}")


class Successor:
    """Its methods are the steps of a reload, in their order."""

    def __init__(self, inheritance: Inheritance) -> None:
        self._channel = inheritance.channel
        self._log = inheritance.log
        self._warnings: list[str] = []
        self._offer: protocol.Offer
        self._paused: protocol.Paused
        self._report: TakeOverReport
        self._released: protocol.Released

    def _ask(self, name: str, body: object, answer: str) -> protocol.Message:
        try:
            protocol.send(self._channel, name, body)
            return protocol.receive(self._channel, answer)
        except ConnectionError:
            raise Problem("the old agent has ended during the reload") from None

    def greet(self, host_settings: settings.Host, key_file: Path) -> tuple[HostSockets, Vault]:
        """Checks the new settings against the running host's, and gets its sockets."""
        release = importlib.metadata.version("edgectl")
        hello = protocol.Hello(versions=protocol.VERSIONS, release=release)
        self._offer, descriptors = self._ask("hello", hello, "offer")
        _check_fixed_settings(host_settings, self._offer)
        _check_formats(self._offer)
        vault = _open_same_vault(key_file, self._offer)
        if host_settings.pool and (storage := host_settings.pool.storage):
            object_store.try_if_changed(storage, vault, self._offer["object_store"])
        return HostSockets.inherit(host_settings, descriptors), vault

    def start_daemon(self, folder: Path, options: dict[str, Any]) -> DaemonClient:
        """Starts the new daemon, once the old agent has paused."""
        self._paused = self._ask("prepared", None, "paused").body
        daemon = DaemonClient(folder, options, takes_over=True, log=self._log)
        pidfd = syscalls.pidfd_open(daemon.process.pid)
        protocol.send(self._channel, "daemon", None, [pidfd])
        os.close(pidfd)
        return daemon

    def check_pool(self, pool: settings.Pool | None) -> None:
        """Checks that the new settings reach the host's pool, if the old ones do."""
        if not pool or not self._offer["pool_id"]:
            return
        try:
            record = asyncio.run(etcd_store.read_pool_record(pool))
        except Problem as problem:
            raise Problem(f"the new settings do not reach the host pool: {problem}") from None
        if not record or record["id"] != self._offer["pool_id"]:
            fix = "Check `pool.etcd.endpoints`."
            raise Problem(f"the new settings lead to another host pool, or to none\n{fix}")

    def commit(self, daemon: DaemonClient) -> None:
        """Has the new daemon take the clients. On return, the databases are free to open."""
        try:
            daemon.await_startup()
            self._ask("loaded", None, "go")
            self._report = daemon.take_over()
        except DaemonEnded as ended:
            how = ended.log_fields.get("signal") or f"status {ended.log_fields['status']}"
            raise Problem(f"the new daemon ended with {how}\nThe host's log may say why.") from None
        os.dup2(self._log, _STDERR)
        os.close(self._log)
        self._released = self._ask("committed", self._report, "released").body

    async def restore(self, host: Host, sockets: HostSockets, state_folder: Path) -> None:
        """Gives a host that has not started yet what the old agent knew."""
        released = self._released
        host.reloads = released["reloads"]
        logs.writer().lost += released["log_lines_lost"]
        Listener.dropped += released["connections_dropped"]
        host.store.take_over(released["store"])
        # The clients are this host's by now, so no failure here may end it.
        for problem in await host.versions.take_over(
            self._paused["slots"], self._report["replaced"]
        ):
            self._warn(problem)
        try:
            await host.partitions.configure_object_store()
        except Problem as problem:  # its files have changed since `greet` tried them
            self._warn(f"`pool.storage` stays as it was: {problem}")
        if sockets.hub:
            try:
                host.hub = Hub(sockets.hub, state_folder, host.vault)
                host.hub.take_over(released["hub"])
            except Problem as problem:
                self._warn(f"the hub is off: {problem}")

    def _warn(self, warning: str) -> None:
        log("error", "the reload has fallen short", error=warning)
        self._warnings.append(warning)

    def finish(self) -> None:
        """Tells the old agent that this one answers requests."""
        with self._channel, suppress(ConnectionError):  # if the old agent has died, all end
            protocol.send(self._channel, "serving", protocol.Serving(warnings=self._warnings))
