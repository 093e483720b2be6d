"""`run --debug`: where its sandboxes' executables are, and the commands that look into them."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from edgectl._internal import places

option = click.option(
    "--debug", is_flag=True, help="Keep symbols, and let gdb and perf into the sandboxes."
)


def folder() -> Path:
    """Where the daemon writes each group's executable, as `TENANT/CHAIN/GROUP`."""
    return places.cache() / "debug"


def print_commands(paths: Sequence[Path], chains: Sequence[dict[str, Any]]) -> None:
    """Prints a gdb and a perf command for each group. `paths` are the chains' files or folders."""
    for path, chain in zip(paths, chains, strict=True):
        sources = (path if path.is_dir() else path.parent).absolute()
        gdb = shlex.join(["gdb", "-x", str(places.LIBS / "debug/sandbox.gdb"), f"--cd={sources}"])
        for group in chain["groups"]:
            executable = folder() / chain["tenant"] / chain["name"] / group["name"]
            pid = f"$(pidof {shlex.quote(str(executable))})"
            click.echo(
                f"note: to look into group {group['name']} of {chain['name']}:\n"
                f"    {gdb} -p {pid}\n"
                f"    perf record -g -p {pid}",
                err=True,
            )
