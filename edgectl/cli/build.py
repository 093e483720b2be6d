from pathlib import Path
from typing import Any

import click

from edgectl import bundle, chain, daemon
from edgectl.cli import boards, hosting
from edgectl.cli.shared import PATH, json_option, not_a_bundle, print_groups, print_json
from edgectl.errors import Mistake, printable


@click.command("build")
@click.argument("path", metavar="CHAIN", type=PATH)
@click.option("-o", "--output", metavar="BUNDLE", type=PATH, help="Write here, not to the cache.")
@boards.options
@hosting.secret_option
@json_option
def command(
    path: Path,
    output: Path | None,
    board: str | None,
    link: str | None,
    secret_files: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compile a chain, snapshot it, and seal it in a bundle. With --board, make firmware.

    Example: edgectl build chains/counter.yaml -o counter.bundle
    """
    if output and (problem := _unfit(output)):
        raise Mistake(problem, where=str(output), fix="Give -o a file such as NAME.bundle.")
    if board is not None:
        return boards.build(path, board, link, secret_files, output, as_json)
    boards.refuse("needs --board", {"link": link, "secret": secret_files})
    loaded = chain.load(not_a_bundle(path))
    report: dict[str, Any] = {}

    def snapshot(file: Path) -> None:
        report.update(daemon.describe(file))
        for group, size in zip(report["groups"], daemon.ask("snapshot", "--", file), strict=True):
            group["snapshot_size"] = size

    report["path"] = str(bundle.seal(loaded).write(output, snapshot))
    if as_json:
        print_json(report)
        return
    print_groups(report["groups"], "image_size", "snapshot_size")
    click.echo(printable(f"digest: {report['digest']}\nbundle: {report['path']}"))


def _unfit(output: Path) -> str | None:
    if not output.parent.is_dir():
        return "its folder does not exist"
    if output.exists() and not output.is_file():
        return "it is not a plain file"
    if output.suffix.lower() in (".yaml", ".yml", ".c", ".h"):
        return "the bundle would take the name of a source file"
    return None
