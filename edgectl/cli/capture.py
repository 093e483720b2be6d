import contextlib
import signal
import struct
import sys
from collections.abc import Iterator
from io import BufferedIOBase
from typing import IO, Any

import click

from edgectl import daemon, places
from edgectl.cli.shared import chain_index
from edgectl.errors import Mistake, shown, suggest

_STATISTICS, _PACKET = 5, 6


def _edge(status: dict[str, Any], name: str, before: str | None, after: str | None) -> list[int]:
    index = chain_index(name, status["chains"])
    groups = status["chains"][index]["groups"]
    names = ["required/" * group["required"] + group["name"] for group in groups]
    word = before or after
    if word is not None and word not in names:
        raise Mistake(
            f"chain {name} has no group {shown(word)}", fix=suggest(word, dict.fromkeys(names))
        )
    return [
        index,
        len(names) - names[::-1].index(after) if after else names.index(before) if before else 0,
    ]


def _blocks(stream: BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    """Whole pcapng blocks, up to the empty one that ends the stream."""
    while len(start := stream.read(8)) == 8:
        kind, length = struct.unpack("=II", start)
        if not length or len(rest := stream.read(length - 8)) < length - 8:
            return
        yield kind, start + rest


@click.command("capture")
@click.argument("name", metavar="[CHAIN]", required=False)
@click.option("--before", metavar="GROUP", help="Between this group and the one before it.")
@click.option("--after", metavar="GROUP", help="Between this group and the next.")
@click.option(
    "-o",
    "-w",
    "--output",
    metavar="FILE",
    type=click.File("wb", lazy=True),
    default="-",
    help="[default: standard output]",
)
@click.option("-c", "--count", type=click.IntRange(1, 10**18), help="Stop after this many packets.")
def command(
    name: str | None, before: str | None, after: str | None, output: IO[bytes], count: int | None
) -> None:
    """Write the running host's traffic as pcapng, until Ctrl-C.

    That is every frame on its links; or with CHAIN, what is before that chain's first group.

    Example: edgectl capture firewall | tcpdump -nr -
    """
    if (before and after) or (name is None and (before or after)):
        raise click.UsageError("Give a CHAIN, and --before or --after but not both.")
    if output.name in ("-", "<stdout>") and sys.stdout.isatty():
        raise click.UsageError("pcapng is not text. Add -o FILE, or pipe it into `tcpdump -nr -`.")
    status = daemon.get(places.runtime(), "/v1/status")
    if name is None and not status["ports"]:
        if len(status["chains"]) > 1:
            raise Mistake("a host in socket mode has no link to capture", fix="Name a chain.")
        name = status["chains"][0]["name"]
    wish = {"edge": None if name is None else _edge(status, name, before, after), "count": count}
    for ending in (signal.SIGINT, signal.SIGTERM):  # a shell has a background job ignore the first
        signal.signal(ending, signal.default_int_handler)
    packets, lost = 0, None
    with (
        daemon.request(places.runtime(), "/v1/capture", wish) as stream,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for kind, block in _blocks(stream):
            output.write(block)
            output.flush()
            packets += kind == _PACKET
            if kind == _STATISTICS:
                if lost is None:
                    click.echo("capturing", err=True)
                (lost,) = struct.unpack_from("=Q", block, 24)
    click.echo(f"{packets} packets captured, {lost or 0} missed", err=True)
