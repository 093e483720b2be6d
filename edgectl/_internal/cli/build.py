"""`edgectl build`: makes a chain's bundle, and checks it as a host would before keeping it."""

from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon
from edgectl._internal.build import bundle, chain, init_warnings
from edgectl._internal.build.on_demand import not_a_bundle
from edgectl._internal.build.targets import NATIVE, Target
from edgectl._internal.cli import boards, hosting
from edgectl._internal.cli.inspect import describe
from edgectl._internal.cli.output import print_groups, print_json
from edgectl._internal.cli.parameters import PATH, arch_option, json_option, sanitize_option
from edgectl._internal.daemon_protocol import SnapshotReport
from edgectl._internal.errors import Mistake, printable


@click.command("build")
@click.argument("path", metavar="CHAIN", type=PATH)
@click.option("-o", "--output", metavar="BUNDLE", type=PATH, help="Write here, not to the cache.")
@arch_option
@sanitize_option
@boards.options
@hosting.secret_option
@json_option
def command(
    path: Path,
    output: Path | None,
    targets: list[Target],
    sanitize: bool,
    board: str | None,
    link: str | None,
    secret_files: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compile a chain, snapshot it, and seal it in a bundle. With --board, make firmware.

    Example: edgectl build chains/counter.yaml -o counter.bundle
    """
    if output and (problem := _output_problem(output)):
        raise Mistake(problem, where=str(output), fix="Give -o a file such as NAME.bundle.")
    if board is not None:
        boards.refuse("does not go with --board", {"arch": targets, "sanitize": sanitize})
        return boards.build(path, board, link, secret_files, output, as_json=as_json)
    boards.refuse("needs --board", {"link": link})
    loaded = chain.load(not_a_bundle(path), secret_files=hosting.paths_of_secrets(secret_files))
    if not loaded.program:  # whose `files` would otherwise pack the secrets' files
        boards.refuse("needs --board", {"secret": secret_files})
    sealed = bundle.seal(loaded, targets, sanitize=sanitize)
    report: dict[str, Any] = {}

    def verify_and_snapshot(file: Path) -> None:
        """Fills `report`. If this raises, the bundle is not written."""
        try:
            report.update(describe(file))
        except Mistake as error:
            raise _blame_source(error, file, path) from None
        if not _why_not_tried(loaded, report):
            snapshots: SnapshotReport = daemon.ask("snapshot", "--", file)
            for group, size in zip(report["groups"], snapshots["snapshot_sizes"], strict=True):
                group["snapshot_size"] = size
            for warning in init_warnings.warnings(loaded, snapshots["log"], sealed.line_tables):
                click.echo(printable(warning), err=True)
            for note in init_warnings.snapshot_notes(snapshots["log"]):
                click.echo(printable(note), err=as_json)
        else:
            for group in report["groups"]:
                group["snapshot_size"] = None

    report["path"] = str(sealed.write(output, verify_and_snapshot))
    if as_json:
        print_json(report)
        return
    if reason := _why_not_tried(loaded, report):
        print_groups(report["groups"], "image_size")
        click.echo(reason)
    else:
        print_groups(report["groups"], "image_size", "snapshot_size")
    click.echo(printable(f"digest: {report['digest']}\nbundle: {report['path']}"))


def _why_not_tried(loaded: chain.Chain, report: dict[str, Any]) -> str | None:
    """Says why the build cannot run the chain's init, if it cannot."""
    if NATIVE.arch not in report["arches"]:
        return f"init was not tried, since this machine is {NATIVE.arch}"
    if loaded.is_booted:
        return "the program was not started, since only a host boots Unikraft"
    if loaded.program and (secrets := sorted(set(loaded.program.secrets.values()))):
        return f"the program was not started, since a build has no secrets ({', '.join(secrets)})"
    return None


def _blame_source(error: Mistake, temporary: Path, source: Path) -> Mistake:
    """Rewords the daemon's refusal of the new bundle as an error in the chain's file.

    The daemon's advice to run `edgectl build` is dropped, since that is what has just failed.
    """
    cause, _, fix = error.message.removeprefix(f"error: {temporary}: ").partition("\n")
    cause = cause.replace("this bundle cannot be used", "a host would refuse its bundle")
    return Mistake(cause, where=str(source), fix="" if "`edgectl build`" in fix else fix)


def _output_problem(output: Path) -> str | None:
    if not output.parent.is_dir():
        return "its folder does not exist"
    if output.exists() and not output.is_file():
        return "it is not a plain file"
    if output.suffix.lower() in (".yaml", ".yml", ".c", ".h"):
        return "the bundle would take the name of a source file"
    return None
