"""`run --watch`: swaps chains in a running daemon, by the routes that `serve`'s agent uses."""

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
from typing import Any

import click
import watchfiles

from edgectl._internal import daemon, places
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.cli.hosting import Built, Hosting
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake, printable
from edgectl._internal.inputs import Inputs

_TICK = 0.02  # seconds by which a file's time may lag the clock


def _print_log(lines: Iterable[bytes]) -> None:
    """Without chains of its own, the daemon writes its records as JSON."""
    for line in lines:
        with suppress(OSError):
            is_record = line.startswith(b"{")
            click.echo(json.loads(line)["text"] if is_record else line.rstrip(), err=True)


def _runtime_folder(stack: ExitStack) -> Path:
    try:
        Api(places.runtime()).status()
    except Mistake:
        return places.runtime()
    note = "note: `edgectl status` and `logs` show another host that is running"
    click.echo(f"{note}; give this one its own EDGECTL_HOME", err=True)
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgectl-")))


class _Host:
    """The daemon ends when its standard input closes, and so never outlives this process."""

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
        stack.callback(printer.join, 5)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        assert process.stdout
        if not process.stdout.readline():
            sys.exit(1)  # it has said why
        self._served: dict[int, tuple[Built, int]] = {}  # by number, with its slot

    def _call(self, route: str, body: object) -> Any:
        return self.api.call("POST", route, body)

    def swap(self, chains: list[Built], changes: Sequence[object] = ()) -> bool:
        """Whether any is new. If one cannot start, none takes an old one's place."""
        new: dict[int, tuple[Built, int]] = {}
        with ExitStack() as undo:
            for number, it in enumerate(chains):
                if number not in self._served or self._served[number][0] != it:
                    load = {"bundle": str(it.bundle), "secrets": it.secrets, "number": number}
                    slot, _ = self._call("/load", load | {"is_trial": False})
                    undo.callback(self._call, "/retire", [slot, 0])
                    new[number] = it, slot
            if changes:
                self.api.steer(changes)
            for _, slot in new.values():
                self._call("/switch", slot)
            undo.pop_all()
        if not self._served:
            self._call("/open", {})
        for number in new.keys() & self._served.keys():
            self._call("/retire", [self._served[number][1], 0])
        self._served |= new
        return bool(new)

    def say_ready(self) -> None:
        def place(it: dict[str, Any]) -> str:
            listens = f"on {', '.join(it['listen'])} at {', '.join(it['addresses'])}"
            return listens if it["listen"] else "as a middlebox"

        chains = self.api.status()["chains"]
        said = (f"{full_name(it)} {place(it)} (isolation: {it['isolation']})" for it in chains)
        with suppress(BrokenPipeError):
            click.echo(f"ready: {'; '.join(said)}")


def _await_save(since: float, is_over: Callable[[], bool]) -> None:
    """Editors save by renaming, so this watches folders, and not the files in them."""
    inputs = Inputs()
    folders = inputs.folders()

    def has_other_folders() -> bool:
        return Inputs().folders() != folders

    def counts(_: watchfiles.Change, name: str) -> bool:
        return (path := Path(name)) in inputs or (path.is_dir() and has_other_folders())

    def saved_meanwhile() -> bool:
        files = (it for folder in folders for it in folder.iterdir() if it in inputs)
        times = (it.lstat().st_ctime for it in files)
        return has_other_folders() or any(since - _TICK <= it <= time.time() for it in times)

    batches = watchfiles.watch(
        *folders,
        watch_filter=counts,
        recursive=False,
        rust_timeout=200,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    with suppress(FileNotFoundError):  # something went away just now, which is a change too
        for number, changes in enumerate(batches):
            # Only the first batch shows that the watch has begun.
            if changes or is_over() or (number == 0 and saved_meanwhile()):
                return


def serve(paths: Sequence[Path], sanitize: bool, hosting: Hosting, place: dict[str, Any]) -> None:
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    since = time.time()
    built = hosting.build(paths, sanitize, place["bind"])
    chains = [it.chain for it in built]
    changes, rules = hosting.changes(chains), hosting.rules(chains)
    # watchfiles turns what a signal's handler raises into KeyboardInterrupt.
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        host = _Host(stack, place | rules)
        host.swap(built, changes)
        host.say_ready()
        has_failed = False
        while True:
            _await_save(since, lambda: host.process.poll() is not None)
            if host.process.returncode is not None:
                sys.exit(bool(host.process.returncode))
            since = time.time()
            try:
                if host.swap(hosting.build(paths, sanitize, place["bind"])) or has_failed:
                    host.say_ready()
                has_failed = False
            except (click.ClickException, OSError) as error:
                said = str(error) if isinstance(error, Mistake) else printable(f"error: {error}")
                click.echo(f"{said}\nnote: the version before still serves", err=True)
                has_failed = True
