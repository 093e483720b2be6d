"""`edgectl replay`: runs chains on a capture file, by way of `edged replay`."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon, places
from edgectl._internal.cli import hosting
from edgectl._internal.cli.output import print_json, show_drops
from edgectl._internal.cli.parameters import PATH, json_option
from edgectl._internal.config import traffic
from edgectl._internal.errors import Mistake


def _check_output(output: Path, inputs: Sequence[Path]) -> None:
    if output.exists():
        is_input = any(path.exists() and output.samefile(path) for path in inputs)
        if is_input or not output.is_file():
            cause = "the output must be a plain file, and not one of the inputs"
            raise Mistake(cause, where=str(output))
    if not output.parent.is_dir():
        raise Mistake("its folder does not exist", where=str(output))


@click.command("replay")
@click.argument("paths", metavar="CHAIN|BUNDLE...", nargs=-1, required=True, type=PATH)
@click.argument("capture", metavar="IN.pcap", type=PATH)
@click.option(
    "-o",
    "--output",
    metavar="OUT.pcap",
    type=PATH,
    required=True,
    help="What leaves the chains, or passes them.",
)
@click.option(
    "--client", "sides", metavar="PREFIX", multiple=True, help="The addresses on the clients' side."
)
@hosting.options
@json_option
def command(
    paths: tuple[Path, ...],
    capture: Path,
    output: Path,
    sides: tuple[str, ...],
    as_json: bool,
    **hosting_options: Any,
) -> None:
    """Run chains on a pcap or pcapng file. They get its clock, and no network.

    Example: edgectl replay chains/firewall.yaml in.pcap -o out.pcap
    """
    try:
        client_options = [
            f"--client={prefix}" for side in sides for prefix in traffic.prefixes(side)
        ]
    except ValueError as error:
        raise Mistake.of(error, "--client") from None
    _check_output(output, [capture, *paths])
    with places.writing(output) as temporary, tempfile.TemporaryDirectory() as storage:
        arguments = hosting.Hosting(**hosting_options).arguments(
            paths, input=capture, output=temporary, storage=storage
        )
        report = json.loads(daemon.output("replay", *client_options, *arguments))
    if as_json:
        print_json(report)
        return
    for record in report["logs"]:
        click.echo(record["text"], err=True)
    for note in report["notes"]:
        click.echo(f"note: {note['text']}", err=True)
    if report["guessed_sides"]:
        click.echo(
            "note: whoever spoke first was taken for the client; --client PREFIX says who is",
            err=True,
        )
    counts = f"{report['read']} packets read, {report['written']} written"
    if report["skipped"]:
        counts += f", {report['skipped']} skipped"
    click.echo(f"{counts}; drops at the gateway: {show_drops(report['drops'])}")
    for chain in report["chains"]:
        counts = "{tenant}/{name}: {started} instances, {messages_in} in, {messages_out} out"
        click.echo(f"{counts.format_map(chain)}; drops: {show_drops(chain['drops'])}")
