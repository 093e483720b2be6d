import contextlib
import itertools
import signal
import struct
import sys
from collections.abc import Iterator
from io import BufferedIOBase
from typing import IO, Any

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake, shown, suggest

_STATISTICS, _PACKET = 5, 6


def _boundary(chain: dict[str, Any], word: str, is_after: bool) -> int:
    """The index of the group that follows the place before or after this group or stage."""
    groups = chain["groups"]
    prefixes = ["required/" * group["required"] for group in groups]
    group_names = [prefix + group["name"] for prefix, group in zip(prefixes, groups, strict=True)]
    choose = max if is_after else min
    if word in group_names:
        return choose(index for index, name in enumerate(group_names) if name == word) + is_after

    stages = [
        [prefix + stage["name"] for stage in group["stages"]]
        for prefix, group in zip(prefixes, groups, strict=True)
    ]
    places = [
        (index, position)
        for index, names in enumerate(stages)
        for position, name in enumerate(names)
        if name == word
    ]
    if not places:
        known = dict.fromkeys(itertools.chain(group_names, *stages))
        cause = f"chain {chain['name']} has no group {shown(word)}, and no such stage"
        raise Mistake(cause, fix=suggest(word, known))
    index, position = choose(places)
    own, split = stages[index], position + is_after
    if split in (0, len(own)):
        return index + is_after
    moved = ", ".join(map(shown, own[split:]))
    raise Mistake(
        f"{shown(own[split - 1])} and {shown(own[split])} are both in group "
        f"{shown(group_names[index])}, and the host sees traffic only between groups",
        fix=f"In the chain's file, add a line such as `group: inner` to {moved}, "
        "and serve the chain again.",
    )


def _edge(chain: dict[str, Any], before: str | None, after: str | None) -> dict[str, Any]:
    word = before or after
    group = _boundary(chain, word, bool(after)) if word else 0
    if group == len(chain["groups"]) and not chain["matches"]:
        click.echo(
            "note: a service's traffic ends in its last stage, so little passes after it",
            err=True,
        )
    return {"chain": full_name(chain), "group": group}


def _blocks(stream: BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    """Whole pcapng blocks, up to the empty one that ends the stream."""
    while len(start := stream.read(8)) == 8:
        kind, length = struct.unpack("=II", start)
        if not length or len(rest := stream.read(length - 8)) < length - 8:
            return
        yield kind, start + rest


@click.command("capture")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@click.option(
    "--before",
    metavar="GROUP|STAGE",
    help="Before this group, or the group that this stage starts.",
)
@click.option(
    "--after", metavar="GROUP|STAGE", help="After this group, or the group that this stage ends."
)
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
@target.options
def command(
    api: Api,
    name: str | None,
    before: str | None,
    after: str | None,
    output: IO[bytes],
    count: int | None,
) -> None:
    """Write the running host's traffic as pcapng, until Ctrl-C.

    That is every frame on its links; or with CHAIN, what is before that chain's first group.

    Example: edgectl capture firewall | tcpdump -nr -
    """
    if (before and after) or (name is None and (before or after)):
        raise click.UsageError("Give a CHAIN, and --before or --after but not both.")
    if output.name in ("-", "<stdout>") and sys.stdout.isatty():
        raise click.UsageError("pcapng is not text. Add -o FILE, or pipe it into `tcpdump -nr -`.")
    if name is None and not (status := api.status()).get("ports"):
        if len(status["chains"]) != 1:
            raise Mistake(
                "there is no link to capture here, as in socket mode", fix="Name a chain."
            )
        name = full_name(status["chains"][0])
    wish: dict[str, Any] = {"count": count}
    if name is not None:
        api, chain = target.serving(api, name)
        wish |= _edge(chain, before, after)
    for ending in (signal.SIGINT, signal.SIGTERM):  # a shell has a background job ignore the first
        signal.signal(ending, signal.default_int_handler)
    packets, lost = 0, None
    with (
        api.request("POST", "/v1/capture", wish) as stream,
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
