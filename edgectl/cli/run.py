import ipaddress
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from edgectl import daemon, places
from edgectl.cli import hosting
from edgectl.cli.shared import PATH


@click.command("run")
@click.argument("paths", metavar="CHAIN|BUNDLE...", nargs=-1, required=True, type=PATH)
@hosting.place_options
@hosting.options
def command(
    paths: tuple[Path, ...],
    isolation: str | None,
    workers: int | None,
    bind: ipaddress.IPv4Address | ipaddress.IPv6Address | None,
    interface: str | None,
    uplink: str | None,
    **steering: Any,
) -> None:
    """Build if needed, and serve in the foreground until Ctrl-C.

    Example: edgectl run chains/counter.yaml
    """
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit(0))
    place = hosting.place(isolation, workers, bind, interface, uplink)
    arguments = hosting.Hosting(**steering).arguments(
        paths, runtime_folder=places.runtime(), **place
    )
    # The daemon takes this process over, and finds a signal that came meanwhile still pending.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    os.execv(daemon.program(), ["edged", "run", *arguments])
