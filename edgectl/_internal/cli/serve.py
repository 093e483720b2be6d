"""`edgectl serve`: merges host.yaml with the options, and runs the agent, which starts `edged`."""

import signal
import sys
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon, places
from edgectl._internal.agent import main, settings
from edgectl._internal.agent.reload import supervision
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.cli import hosting
from edgectl._internal.cli.parameters import PATH, pairs, parsed
from edgectl._internal.config import quotas, stopping


@click.command("serve")
@click.argument("path", metavar="[HOST.YAML]", type=PATH, required=False)
@hosting.place_options
@hosting.rule_options
@click.option("--name", callback=parsed(settings.name), help="[default: the machine's]")
@click.option(
    "--label", "labels", metavar="KEY=VALUE", multiple=True, help="For deploys to choose by."
)
@click.option(
    "--health",
    metavar="ADDRESS:PORT",
    callback=parsed(settings.endpoint),
    help="Answer health checks here.",
)
@click.option(
    "--stop-delay",
    metavar="TIME",
    callback=parsed(stopping.read_time),
    help="How long health checks fail before a stop goes on.  [default: 5s]",
)
@hosting.stop_timeout_option
@click.option(
    "--hub",
    metavar="ADDRESS:PORT",
    callback=parsed(settings.endpoint),
    help="Talk to devices on this UDP port.",
)
@click.option("--check", is_flag=True, help="Only check the file, and show what it says.")
def command(path: Path | None, labels: tuple[str, ...], check: bool, **flags: Any) -> None:
    """Serve what is deployed, also after a restart. Options override the file.

    Example: edgectl serve --bind all
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    supervisor = None if check else supervision.begin()
    host = settings.read(path)
    try:
        flags["labels"] = host.labels | settings.read_labels(
            dict(pairs("--label", "KEY=VALUE", labels))
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    overrides = {name: value for name, value in flags.items() if value is not None}
    host = host.model_copy(update=overrides)
    options = hosting.place(host.isolation, host.workers, host.bind, host.interface, host.uplink)
    limits = host.quotas and quotas.read(host.quotas)
    main.check(host)
    if not supervisor:
        click.echo(host.model_dump_json(indent=2))
        return
    options |= {
        "quotas": limits and daemon.descriptor(limits),
        "before": host.before and bundle_for(host.before).path,
        "after": host.after and bundle_for(host.after).path,
        "cache": places.cache(),
    }
    main.serve(host, options, supervisor)
