"""What `build` and `run` do with --board."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgectl._internal import places
from edgectl._internal.build.on_demand import is_bundle
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import adding
from edgectl._internal.config import units
from edgectl._internal.credentials import chain_secrets
from edgectl._internal.errors import Mistake, printable

if TYPE_CHECKING:
    from edgectl._internal.boards.board import Board
    from edgectl._internal.boards.firmware import Firmware
    from edgectl._internal.build.chain import Chain

options = adding(
    click.option("--board", metavar="NAME|FOLDER", help="For a microcontroller: mps2-an386."),
    click.option(
        "--link",
        type=click.Choice(["ethernet", "serial"], case_sensitive=False),
        help="The board's link.  [default: its first]",
    ),
)


def refuse(why: str, given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if value and value != "auto":
            raise click.UsageError(f"--{name} {why}.")


def _firmware(path: Path, board: "Board", given: Sequence[str]) -> tuple["Chain", "Firmware"]:
    from edgectl._internal.boards import config, firmware
    from edgectl._internal.build import chain  # slow to import

    if is_bundle(path):
        raise Mistake("a bundle has no firmware", where=str(path), fix="Give its chain.yaml.")
    loaded = chain.load(path)
    config.check(loaded)
    names = sorted({name for stage in loaded.stages for name in stage.secrets.values()})
    files = {name: file for stage in loaded.stages for name, file in stage.secret_files.items()}
    wanted = chain_secrets.Wanted(loaded.file.tenant, loaded.file.name, names, [], files)
    return loaded, firmware.build(loaded, board, chain_secrets.gather([wanted], given, [])[0])


def build(
    path: Path,
    name: str,
    link: str | None,
    given: Sequence[str],
    output: Path | None,
    as_json: bool,
) -> None:
    from edgectl._internal.boards import board, config

    found = board.load(name, link)
    loaded, made = _firmware(path, found, given)
    has_secrets = any(stage.secrets for stage in loaded.stages)
    if output is None and has_secrets:
        raise click.UsageError("Give -o FILE. This firmware holds a secret, so it is not cached.")
    if output is None:
        output = places.cache() / "firmware" / loaded.file.tenant / f"{loaded.file.name}.bin"
        output.parent.mkdir(parents=True, exist_ok=True)
    with places.writing(output, durably=True) as temporary:
        temporary.touch(0o600 if has_secrets else 0o666)
        temporary.write_bytes(made.content)
    parts = [{"name": it.name, "flash": it.flash, "ram": it.ram} for it in made.parts]
    about = {"board": found.name, "link": found.link, "address": config.address(loaded)}
    if as_json:
        used = {"flash": len(made.content), "ram": made.ram, "parts": parts}
        print_json({**about, **used, "path": str(output)})
        return
    rows = [(it.name, it.flash, it.ram) for it in made.parts]
    rows += [("in all", len(made.content), made.ram)]
    rows += [(f"{found.name} has", found.facts.flash.size, found.facts.ram.size)]
    print_table(
        [["PART", "FLASH", "RAM"], *([it[0], *map(units.show_size, it[1:])] for it in rows)]
    )
    click.echo(printable(f"address: {about['address']}, by {found.link}\nfirmware: {output}"))


def run(
    path: Path, name: str, link: str | None, given: Sequence[str], bind: str, tap: str | None
) -> None:
    from edgectl._internal.boards import board, emulator

    found = board.load(name, link)
    emulator.check(found, tap)
    loaded, made = _firmware(path, found, given)
    emulator.serve(loaded, found, made, bind, tap)
