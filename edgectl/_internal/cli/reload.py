"""`edgectl reload`: has the local host hand itself over to the edgectl that is installed now."""

import math
from http import HTTPStatus

import click

from edgectl._internal import places
from edgectl._internal.cli.output import print_json
from edgectl._internal.cli.parameters import json_option, parsed
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, printable


def _seconds(text: str) -> int:
    return math.ceil(units.duration_ns(text) / units.SECOND)


def _explained(refusal: Refused) -> Mistake:
    """Explains the refusal of a host that has no route for a reload."""
    if refusal.status == HTTPStatus.NOT_FOUND:
        fix = "Restart it once. From then on it can."
        return Mistake("the running host is of release 0.1.0, which cannot reload", fix=fix)
    if refusal.message.startswith(("error: no such route", "error: this host was started by")):
        fix = "`edgectl serve` runs a host that can."
        return Mistake("this host was started by `edgectl run`, and cannot reload", fix=fix)
    return refusal


@click.command("reload")
@click.option(
    "--timeout",
    metavar="TIME",
    callback=parsed(_seconds),
    help="How long the new edgectl may take to get ready.  [default: 2m]",
)
@json_option
def command(timeout: int | None, as_json: bool) -> None:
    """Upgrade or reconfigure the local host, and drop no client.

    The edgectl that is installed now reads the settings again, and takes over. If it does not
    start, the old one goes on serving.

    Example: edgectl reload
    """
    try:
        outcome = Api(places.runtime()).call("POST", "/v1/reload", timeout=timeout)
    except Refused as refusal:
        raise _explained(refusal) from None
    except KeyboardInterrupt:
        fix = "`edgectl logs --audit` will show its outcome."
        raise Mistake("interrupted, but the reload goes on", fix=fix) from None
    for chain, count in outcome["ended"].items():
        click.echo(f"warning: {count} of {chain}'s instances could not be handed over", err=True)
    for warning in outcome["warnings"]:
        click.echo(printable(f"warning: {warning}"), err=True)
    if as_json:
        print_json(outcome)
        return
    click.echo(
        f"reloaded: edgectl {outcome['release']} has taken over; instances {outcome['instances']}, "
        f"connections {outcome['connections']}, pause {outcome['pause_ns'] / 1e6:.1f} ms"
    )
