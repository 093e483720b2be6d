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
        for group in chain["groups"]:
            if group.get("program"):
                continue
            gdb = shlex.join(["gdb", *_gdb_options(path, group["name"])])
            executable = folder() / chain["tenant"] / chain["name"] / group["name"]
            pid = f"$(pidof {shlex.quote(str(executable))})"
            click.echo(
                f"note: to look into group {group['name']} of {chain['name']}:\n"
                f"    {gdb} -p {pid}\n"
                f"    perf record -g -p {pid}",
                err=True,
            )


def _gdb_options(path: Path, group: str) -> list[str]:
    """The options with which gdb finds a group's sources. It searches the last directory first."""
    from edgectl._internal.build.chain import load  # a run of bundles needs no toolchain
    from edgectl._internal.build.compilers import rust
    from edgectl._internal.build.rust.manifest_file import workspace

    chain = load(path)
    sources = chain.folder.resolve()
    files = [file for stage in chain.stages if stage.group == group for file in stage.sources]
    # rustc names a file by its path in the Cargo workspace.
    workspaces = {workspace(sources / it).parent for it in rust.manifests(files)} - {sources}
    directories = [f"--directory={it}" for it in (places.LIBS, ".", *sorted(workspaces))]
    return ["-x", str(places.LIBS / "debug/sandbox.gdb"), f"--cd={sources}", *directories]
