"""`run --watch`: builds chains again when their files change, and swaps them in a running daemon.

It starts `edged` with no chains, and loads them by the routes that `serve`'s agent uses.
"""

import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import watchfiles

from edgectl._internal import chain_calls, daemon, places
from edgectl._internal.cli import debugging
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.cli.hosting import BuiltChain, Hosting
from edgectl._internal.client.api import Api
from edgectl._internal.daemon_protocol import (
    DrainRequest,
    LoadReply,
    LoadRequest,
    RetireRequest,
    VersionRequest,
)
from edgectl._internal.errors import Mistake, printable
from edgectl._internal.inputs import Inputs

_FILE_TIME_LAG = 0.02  # seconds by which a file's time may lag the clock
_POLL_MS = 200  # between checks that the daemon still runs
_LOG_DRAIN_SECONDS = 5


def _print_log(lines: Iterable[bytes]) -> None:
    """Relays the daemon's log as text. Started with no chains, it writes records as JSON."""
    for line in lines:
        with suppress(OSError):
            is_record = line.startswith(b"{")
            click.echo(json.loads(line)["text"] if is_record else line.rstrip(), err=True)


def _runtime_folder(stack: ExitStack) -> Path:
    """The usual folder for the control socket, or a temporary one if a host has that."""
    try:
        Api(places.runtime()).status()
    except Mistake:
        return places.runtime()
    note = "note: `edgectl status` and `logs` show another host that is running"
    click.echo(f"{note}; give this one its own EDGECTL_HOME", err=True)
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgectl-")))


class _Version(NamedTuple):
    built: BuiltChain
    slot: int  # the daemon's handle for this version of the chain


class _Host:
    """A child `edged`, which ends when its standard input closes and so never outlives us."""

    def __init__(self, stack: ExitStack, options: dict[str, Any]) -> None:
        self.api = Api(_runtime_folder(stack))
        self.process = process = subprocess.Popen(
            [
                daemon.program(),
                "run",
                *daemon.options(options | {"runtime_folder": self.api.folder}),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            close_fds=False,
            start_new_session=True,
        )
        printer = threading.Thread(target=_print_log, args=[process.stderr], daemon=True)
        printer.start()
        stack.callback(printer.join, _LOG_DRAIN_SECONDS)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        assert process.stdout
        if not process.stdout.readline():
            sys.exit(1)  # the daemon did not start, and its log says why
        stack.callback(self._drain, options["stop_timeout_ns"])
        self._served: dict[int, _Version] = {}  # by the chain's number

    def _call(self, route: str, body: object) -> Any:
        return self.api.call("POST", route, body)

    def _drain(self, timeout_ns: int) -> None:
        """Lets the requests in flight finish. A further signal cuts that short, by raising."""
        if self.process.poll() is not None:
            return
        self.process.send_signal(signal.SIGCONT)  # a stopped process would finish nothing
        with suppress(Mistake):
            self._call("/drain", DrainRequest(timeout_ns=timeout_ns))

    def _load(self, built: BuiltChain, number: int) -> int:
        """Loads a version of the chain that has this number. Returns the version's slot."""
        request = LoadRequest(
            bundle=str(built.bundle), secrets=built.secrets, number=number, is_trial=False
        )
        reply: LoadReply = self._call("/load", request)
        return reply["slot"]

    def _retire(self, slot: int) -> None:
        self._call("/retire", RetireRequest(slot=slot, drain_ns=0))

    def swap(self, chains: list[BuiltChain], changes: Sequence[object] = ()) -> bool:
        """Serves each chain that has changed in place of its old version. Returns whether any had.

        If one cannot start, all the old versions stay. `changes` are steering changes.
        """
        new: dict[int, _Version] = {}
        with ExitStack() as undo:
            for number, built in enumerate(chains):
                if number in self._served and self._served[number].built == built:
                    continue
                slot = self._load(built, number)
                undo.callback(self._retire, slot)
                new[number] = _Version(built, slot)
            if changes:
                self.api.steer(changes)
            for version in new.values():
                self._call("/switch", VersionRequest(slot=version.slot))
            undo.pop_all()
        if not self._served:
            self._call("/open", {})
        for number in new.keys() & self._served.keys():
            self._retire(self._served[number].slot)
        self._served |= new
        return bool(new)

    def say_ready(self) -> None:
        def where(chain: dict[str, Any]) -> str:
            if chain_calls.is_internal(chain):
                return f"at chain://{chain['name']}"
            listens = f"on {', '.join(chain['listen'])} at {', '.join(chain['addresses'])}"
            return listens if chain["listen"] else "as a middlebox"

        chains = self.api.status()["chains"]
        descriptions = (
            f"{full_name(chain)} {where(chain)} (isolation: {chain['isolation']})"
            for chain in chains
        )
        with suppress(BrokenPipeError):
            click.echo(f"ready: {'; '.join(descriptions)}")


def _wait_for_save(since: float, is_over: Callable[[], bool]) -> None:
    """Returns when a build's input has changed since the time `since`, or when `is_over()`.

    Editors save by renaming, so this watches folders, and not the files in them.
    """
    inputs = Inputs()
    folders = inputs.folders()

    def have_folders_changed() -> bool:
        return Inputs().folders() != folders

    def is_relevant(_: watchfiles.Change, name: str) -> bool:
        path = Path(name)
        return path in inputs or (path.is_dir() and have_folders_changed())

    def was_saved_before_watch() -> bool:
        files = (path for folder in folders for path in folder.iterdir() if path in inputs)
        times = (file.lstat().st_ctime for file in files)
        earliest = since - _FILE_TIME_LAG
        return have_folders_changed() or any(earliest <= saved <= time.time() for saved in times)

    batches = watchfiles.watch(
        *folders,
        watch_filter=is_relevant,
        recursive=False,
        rust_timeout=_POLL_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    with suppress(FileNotFoundError):  # a file or folder has just gone, which is a change too
        for number, changes in enumerate(batches):
            # The watch is known to have begun only at the first batch, even an empty one. So that
            # is when to look for a save that it came too late for.
            if changes or is_over() or (number == 0 and was_saved_before_watch()):
                return


def serve(
    paths: Sequence[Path], hosting: Hosting, place: dict[str, Any], *, sanitize: bool, debug: bool
) -> None:
    """Serves the chains, and builds them again at each save. `place` is from `hosting.place`."""
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    since = time.time()
    built = hosting.build(paths, sanitize=sanitize, debug=debug, bind=place["bind"])
    chains = [each.chain for each in built]
    if debug:
        debugging.print_commands(paths, chains)
    changes = hosting.changes(chains)
    rules = hosting.rules(chains)
    # watchfiles turns what a signal's handler raises into KeyboardInterrupt.
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        host = _Host(stack, place | rules)
        host.swap(built, changes)
        host.say_ready()
        has_failed = False
        while True:
            _wait_for_save(since, lambda: host.process.poll() is not None)
            if host.process.returncode is not None:
                sys.exit(1 if host.process.returncode else 0)
            since = time.time()
            try:
                built = hosting.build(paths, sanitize=sanitize, debug=debug, bind=place["bind"])
                if host.swap(built) or has_failed:
                    host.say_ready()
                has_failed = False
            except (click.ClickException, OSError) as error:
                message = str(error) if isinstance(error, Mistake) else printable(f"error: {error}")
                click.echo(f"{message}\nnote: the version before still serves", err=True)
                has_failed = True
