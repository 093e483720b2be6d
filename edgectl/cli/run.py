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
@click.option(
    "--isolation",
    type=click.Choice(["auto", "process", "kvm", "firecracker", "unikraft"], case_sensitive=False),
    default="auto",
    help="For the chains whose own isolation is auto.",
)
@click.option("--workers", type=click.IntRange(1, 256), help="[default: one for each CPU]")
@click.option(
    "--bind",
    metavar="ADDRESS",
    type=ipaddress.ip_address,
    help="Listen with ordinary sockets here.  [default: 127.0.0.1]",
)
@click.option(
    "--interface",
    metavar="IF",
    help="Take raw packets from it instead. Also packet:IF, xdp:IF, netmap:IF or valeN:PORT.",
)
@click.option("--uplink", metavar="IF", help="Pass traffic between --interface and this one.")
@hosting.options
def command(
    paths: tuple[Path, ...],
    isolation: str,
    workers: int | None,
    bind: ipaddress.IPv4Address | ipaddress.IPv6Address | None,
    interface: str | None,
    uplink: str | None,
    **steering: Any,
) -> None:
    """Build if needed, and serve in the foreground until Ctrl-C.

    Example: edgectl run chains/counter.yaml
    """
    if bind and interface is not None:
        raise click.UsageError("Give --bind or --interface, not both.")
    if uplink is not None and interface is None:
        raise click.UsageError("--uplink needs --interface, which is the clients' side.")
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit(0))
    xdp_filter = None
    if interface is not None:
        from edgectl import plugins  # slow to import, and not needed for sockets

        xdp_filter = plugins.xdp_filter()
    arguments = hosting.Hosting(**steering).arguments(
        paths,
        runtime_folder=places.runtime(),
        isolation=None if isolation == "auto" else isolation,
        workers=workers,
        bind=bind,
        interface=interface,
        uplink=uplink,
        xdp_filter=xdp_filter,
    )
    # The daemon takes this process over, and finds a signal that came meanwhile still pending.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    os.execv(daemon.program(), ["edged", "run", *arguments])
