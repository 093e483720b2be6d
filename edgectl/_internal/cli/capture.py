"""`edgectl capture`: copies a host's pcapng stream, from its links or from within a chain."""

import contextlib
import itertools
import signal
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from io import BufferedIOBase
from typing import IO, Any, Literal, NamedTuple

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake, shown, suggest

# pcapng
_BLOCK_HEADER = struct.Struct("=II")  # a block's type, and its whole length
_INTERFACE_STATISTICS = 5
_ENHANCED_PACKET = 6
_DROP_COUNT_OFFSET = 24  # in the host's statistics block, whose one option is isb_osdrop


class _Place(NamedTuple):
    """A place in a chain: just before a stage. The number of groups stands for the far end."""

    group: int
    stage: int  # within the group


def _place(chain: dict[str, Any], word: str, side: Literal["before", "after"]) -> _Place:
    """Finds the place that is before or after the group or stage `word`.

    Of several with that name, `before` means the first and `after` the last. The groups and stages
    that the operator adds are called `required/NAME`.
    """
    group_names = []
    stage_names = []  # of each group
    for group in chain["groups"]:
        prefix = "required/" if group["required"] else ""
        group_names.append(prefix + group["name"])
        stage_names.append([prefix + stage["name"] for stage in group["stages"]])
    choose = max if side == "after" else min
    offset = 1 if side == "after" else 0
    if word in group_names:
        group = choose(index for index, name in enumerate(group_names) if name == word)
        return _Place(group + offset, 0)

    positions = [
        _Place(group_index, stage_index)
        for group_index, names in enumerate(stage_names)
        for stage_index, name in enumerate(names)
        if name == word
    ]
    if not positions:
        known = dict.fromkeys(itertools.chain(group_names, *stage_names))
        cause = f"chain {chain['name']} has no group {shown(word)}, and no such stage"
        raise Mistake(cause, fix=suggest(word, known))
    group, stage = choose(positions)
    stage += offset
    return _Place(group + 1, 0) if stage == len(stage_names[group]) else _Place(group, stage)


def _capture_point(
    chain: dict[str, Any], before: str | None, after: str | None, with_backends: bool
) -> dict[str, Any]:
    """The fields of a capture request that say where in the chain to listen."""
    if before:
        place = _place(chain, before, "before")
    elif after:
        place = _place(chain, after, "after")
    else:
        place = _Place(0, 0)
    if place.group == len(chain["groups"]) and not chain["matches"] and not with_backends:
        click.echo(
            "note: a service's traffic ends in its last stage, so little passes after it; "
            "--backends shows what goes to backends",
            err=True,
        )
    # A host of release 0.1.0 refuses the other two fields, so they are sent only if they are used.
    newer = {"stage": place.stage, "backends": with_backends}
    used = {key: value for key, value in newer.items() if value}
    return {"chain": full_name(chain), "group": place.group, **used}


def _blocks(stream: BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    """Yields each whole pcapng block with its type, up to the empty one that ends the stream."""
    while len(header := stream.read(_BLOCK_HEADER.size)) == _BLOCK_HEADER.size:
        kind, length = _BLOCK_HEADER.unpack(header)
        if not length:
            return
        block = header + stream.read(length - len(header))
        if len(block) < length:
            return
        yield kind, block


@dataclass
class _Progress:
    packets: int = 0
    lost: int = 0
    has_begun: bool = False  # as the first statistics block shows


def _copy(stream: BufferedIOBase, output: IO[bytes], progress: _Progress) -> None:
    lost_before = progress.lost
    for kind, block in _blocks(stream):
        output.write(block)
        output.flush()
        if kind == _ENHANCED_PACKET:
            progress.packets += 1
        elif kind == _INTERFACE_STATISTICS:
            if not progress.has_begun:
                click.echo("capturing", err=True)
                progress.has_begun = True
            progress.lost = lost_before + struct.unpack_from("=Q", block, _DROP_COUNT_OFFSET)[0]


def _reloads(api: Api) -> int:
    """How often the host has reloaded; or 0 if it cannot reload, or has stopped."""
    try:
        return int(api.get("/v1/status", deployments=0).get("reloads", 0))
    except Mistake:
        return 0


def _capture_through_reloads(
    api: Api, request: dict[str, Any], output: IO[bytes], progress: _Progress
) -> None:
    """A reload ends a capture, so this starts another, as a new section of the same file."""
    count = request["count"]
    reloads = _reloads(api)
    while True:
        left = count and count - progress.packets
        with api.request("POST", "/v1/capture", request | {"count": left}) as stream:
            _copy(stream, output, progress)
            if progress.packets == count:
                return
            with contextlib.suppress(OSError, HTTPException):
                stream.read()  # it ends once any reload is over
        reloads, before = _reloads(api), reloads
        if reloads <= before:
            return
        click.echo("note: the host has reloaded, and its traffic meanwhile is missing", err=True)


@click.command("capture")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@click.option("--before", metavar="GROUP|STAGE", help="Just before this group or stage.")
@click.option("--after", metavar="GROUP|STAGE", help="Just after this group or stage.")
@click.option("--backends", is_flag=True, help="Also the chain's connections to its backends.")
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
    backends: bool,
    output: IO[bytes],
    count: int | None,
) -> None:
    """Write the running host's traffic as pcapng, until Ctrl-C.

    That is every frame on its links; or with CHAIN, what is before that chain's first group.

    Example: edgectl capture web --after tls --backends -o web.pcapng
    """
    if (before and after) or (name is None and (before or after)):
        raise click.UsageError("Give a CHAIN, and --before or --after but not both.")
    if backends and name is None:
        raise click.UsageError("--backends needs a CHAIN.")
    if output.name in ("-", "<stdout>") and sys.stdout.isatty():
        raise click.UsageError("pcapng is not text. Add -o FILE, or pipe it into `tcpdump -nr -`.")
    if name is None and not (status := api.status()).get("ports"):
        if len(status["chains"]) != 1:
            raise Mistake(
                "there is no link to capture here, as in socket mode", fix="Name a chain."
            )
        name = full_name(status["chains"][0])
    request: dict[str, Any] = {"count": count}
    if name is not None:
        api, chain = target.serving(api, name)
        request |= _capture_point(chain, before, after, backends)
    # SIGINT needs this too, because a shell starts a background job with that signal ignored.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    progress = _Progress()
    with contextlib.suppress(KeyboardInterrupt):
        _capture_through_reloads(api, request, output, progress)
    if request.get("stage") and not progress.packets:
        click.echo("note: a bundle from edgectl 0.1.0 shows nothing inside a group", err=True)
    click.echo(f"{progress.packets} packets captured, {progress.lost} missed", err=True)
