"""`edgectl run`: builds chains, and then replaces this process with `edged`.

With --watch, watching.py runs `edged` as a child instead. With --board, boards.py runs QEMU.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon, places
from edgectl._internal.cli import boards, debugging, hosting
from edgectl._internal.cli.parameters import PATH, sanitize_option
from edgectl._internal.config import stopping


@click.command("run")
@click.argument("paths", metavar="CHAIN|BUNDLE...", nargs=-1, required=True, type=PATH)
@click.option("--watch", is_flag=True, help="Build again, and serve that, when a file is saved.")
@sanitize_option
@debugging.option
@hosting.place_options
@hosting.stop_timeout_option
@hosting.options
@boards.options
def command(
    paths: tuple[Path, ...],
    watch: bool,
    sanitize: bool,
    debug: bool,
    isolation: str | None,
    workers: int | None,
    bind: str | None,
    interface: str | None,
    uplink: str | None,
    stop_timeout: int | None,
    board: str | None,
    link: str | None,
    **hosting_options: Any,
) -> None:
    """Build if needed, and serve in the foreground until Ctrl-C.

    Example: edgectl run chains/counter.yaml
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    if board is not None:
        secret_options = hosting_options.pop("secret_files")
        host_only = {
            "isolation": isolation,
            "workers": workers,
            "uplink": uplink,
            "stop_timeout": stop_timeout,
            **hosting_options,
        }
        boards.refuse(
            "does not go with --board",
            host_only | {"watch": watch, "sanitize": sanitize, "debug": debug},
        )
        is_one_ipv4_address = bind is None or bind.replace(".", "").isdecimal()
        if len(paths) > 1 or (bind and interface) or not is_one_ipv4_address:
            raise click.UsageError("A board takes one chain, and an IPv4 --bind or --interface.")
        return boards.run(paths[0], board, link, secret_options, bind or "127.0.0.1", interface)
    boards.refuse("needs --board", {"link": link})
    place = hosting.place(isolation, workers, bind, interface, uplink)
    place["ledgers"] = places.state() / "ledgers"
    place["storage"] = places.state() / "storage"
    place["access_logs"] = places.access_logs()
    place["stop_timeout_ns"] = stopping.DEFAULT_TIMEOUT_NS if stop_timeout is None else stop_timeout
    if debug:
        if isolation not in (None, "auto", "process"):
            raise click.UsageError(f"--debug works under `process`, and not under `{isolation}`.")
        place["debug_folder"] = debugging.folder()
    if watch:
        from edgectl._internal.cli import watching  # slow to import

        return watching.serve(
            paths, hosting.Hosting(**hosting_options), place, sanitize=sanitize, debug=debug
        )
    arguments = hosting.Hosting(**hosting_options).arguments(
        paths, sanitize=sanitize, debug=debug, runtime_folder=places.runtime(), **place
    )
    # Blocked signals stay pending across exec, so the daemon gets one that comes while it starts.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    os.execv(daemon.program(), ["edged", "run", *arguments])
