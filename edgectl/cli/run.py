import ipaddress
import os
import signal
import sys
from pathlib import Path

import click

from edgectl import daemon, places, secrets
from edgectl.cli.inspect import bundle_for, describe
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
@click.option("--interface", metavar="IF", help="Take raw packets from this interface instead.")
@click.option(
    "--secret",
    "secret_files",
    metavar="NAME=FILE",
    multiple=True,
    help="A secret that a chain names.",
)
def command(
    paths: tuple[Path, ...],
    isolation: str,
    workers: int | None,
    bind: ipaddress.IPv4Address | ipaddress.IPv6Address | None,
    interface: str | None,
    secret_files: tuple[str, ...],
) -> None:
    """Build if needed, and serve in the foreground until Ctrl-C.

    Example: edgectl run chains/counter.yaml
    """
    if bind and interface is not None:
        raise click.UsageError("Give --bind or --interface, not both.")
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit(0))
    bundles, wanted = [], []
    for path in paths:
        bundle, files = bundle_for(path)
        it = describe(bundle)
        bundles.append(str(bundle))
        wanted.append(
            secrets.Wanted(it["tenant"], it["name"], it["secrets"], it["addresses"], files)
        )
    options = {
        "secrets": secrets.gather(
            wanted, secret_files, [str(bind)] if bind and not bind.is_unspecified else []
        ),
        "runtime-folder": places.runtime(),
        "cache": places.cache(),
        "isolation": None if isolation == "auto" else isolation,
        "workers": workers,
        "bind": bind,
        "interface": interface,
    }
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # The daemon takes this process over, and finds a signal that came meanwhile still pending.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    os.execv(daemon.program(), ["edged", "run", *arguments, "--", *bundles])
