"""What `build` and `run` do with --board."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgectl._internal import places
from edgectl._internal.build.on_demand import is_bundle
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import combined
from edgectl._internal.config import units
from edgectl._internal.credentials import chain_secrets
from edgectl._internal.errors import Mistake, printable

if TYPE_CHECKING:
    from edgectl._internal.boards.board import Board
    from edgectl._internal.boards.firmware import Firmware
    from edgectl._internal.build.chain import Chain

options = combined(
    click.option("--board", metavar="NAME|FOLDER", help="For a microcontroller: mps2-an386."),
    click.option(
        "--link",
        type=click.Choice(["ethernet", "serial"], case_sensitive=False),
        help="The board's link.  [default: its first]",
    ),
)


def refuse(why: str, values: Mapping[str, object]) -> None:
    """Raises a usage error, "--NAME `why`.", if any of these options is not at its default."""
    for name, value in values.items():
        if value and value != "auto":
            raise click.UsageError(f"--{name} {why}.")


def _build_firmware(
    path: Path, board: "Board", secret_options: Sequence[str]
) -> tuple["Chain", "Firmware"]:
    """Loads a chain, gathers its secrets, and builds it. Returns the chain and its firmware."""
    from edgectl._internal.boards import config, firmware
    from edgectl._internal.build import chain  # slow to import

    if is_bundle(path):
        raise Mistake("a bundle has no firmware", where=str(path), fix="Give its chain.yaml.")
    loaded = chain.load(path)
    config.check(loaded)
    names = sorted({name for stage in loaded.stages for name in stage.secrets.values()})
    files = {name: file for stage in loaded.stages for name, file in stage.secret_files.items()}
    needs = chain_secrets.Needs(
        loaded.file.tenant, loaded.file.name, names, addresses=[], files=files
    )
    (secrets,) = chain_secrets.gather([needs], secret_options, bind=[])
    return loaded, firmware.build(loaded, board, secrets)


def build(
    path: Path,
    board_name: str,
    link: str | None,
    secret_options: Sequence[str],
    output: Path | None,
    *,
    as_json: bool,
) -> None:
    """Writes a chain's firmware to `output` or the cache, and prints what memory it takes."""
    from edgectl._internal.boards import config  # slow to import
    from edgectl._internal.boards.board import load as load_board

    board = load_board(board_name, link)
    chain, firmware = _build_firmware(path, board, secret_options)
    has_secrets = any(stage.secrets for stage in chain.stages)
    if output is None and has_secrets:
        raise click.UsageError("Give -o FILE. This firmware holds a secret, so it is not cached.")
    if output is None:
        output = places.cache() / "firmware" / chain.file.tenant / f"{chain.file.name}.bin"
        output.parent.mkdir(parents=True, exist_ok=True)
    with places.writing(output, durably=True) as temporary:
        temporary.touch(0o600 if has_secrets else 0o666)
        temporary.write_bytes(firmware.content)
    address = config.address(chain)
    if as_json:
        parts = [
            {"name": part.name, "flash": part.flash, "ram": part.ram} for part in firmware.parts
        ]
        print_json(
            {
                "board": board.name,
                "link": board.link,
                "address": address,
                "flash": len(firmware.content),
                "ram": firmware.ram,
                "parts": parts,
                "path": str(output),
            }
        )
        return

    def row(name: str, flash: int, ram: int) -> list[str]:
        return [name, units.show_size(flash), units.show_size(ram)]

    print_table(
        [
            ["PART", "FLASH", "RAM"],
            *(row(part.name, part.flash, part.ram) for part in firmware.parts),
            row("in all", len(firmware.content), firmware.ram),
            row(f"{board.name} has", board.facts.flash.size, board.facts.ram.size),
        ]
    )
    click.echo(printable(f"address: {address}, by {board.link}\nfirmware: {output}"))


def run(
    path: Path,
    board_name: str,
    link: str | None,
    secret_options: Sequence[str],
    bind: str,
    tap: str | None,
) -> None:
    """Builds a chain's firmware, and serves it in QEMU."""
    from edgectl._internal.boards import emulator  # slow to import
    from edgectl._internal.boards.board import load as load_board

    board = load_board(board_name, link)
    emulator.check(board, tap)
    chain, firmware = _build_firmware(path, board, secret_options)
    emulator.serve(chain, board, firmware, bind, tap)
