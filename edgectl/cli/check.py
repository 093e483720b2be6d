from pathlib import Path

import click

from edgectl import chain
from edgectl.cli.shared import PATH, json_option, not_a_bundle, print_json
from edgectl.errors import printable


@click.command("check")
@click.argument("path", metavar="CHAIN", type=PATH)
@json_option
def command(path: Path, as_json: bool) -> None:
    """Validate a chain without compiling it.

    Example: edgectl check chains/counter.yaml
    """
    loaded = chain.load(not_a_bundle(path))
    groups = [[stage.name for stage in group] for group in loaded.groups]
    if as_json:
        print_json({"tenant": loaded.file.tenant, "name": loaded.file.name, "groups": groups})
    else:
        stages = " | ".join(" > ".join(group) for group in groups)
        click.echo(printable(f"{path}: ok: {loaded.file.tenant}/{loaded.file.name}: {stages}"))
