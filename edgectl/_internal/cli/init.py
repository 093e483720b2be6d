"""`edgectl init`: writes a new chain's folder from templates/init."""

import json
import re
import shlex
from pathlib import Path

import click

from edgectl._internal import places
from edgectl._internal.build import templates
from edgectl._internal.cli.parameters import PATH
from edgectl._internal.config import fields, model
from edgectl._internal.errors import Mistake, printable


@click.command("init")
@click.argument("folder", metavar="NAME", type=PATH)
def command(folder: Path) -> None:
    """Start a chain: a folder with a chain.yaml, a stage and a test.

    Example: edgectl init hello
    """
    try:
        name = fields.name(folder.resolve().name)
    except ValueError as error:
        raise Mistake(str(error)) from None
    files = {
        "chain.yaml": templates.render("init/chain.yaml.j2", name=name),
        f"{name}.c": templates.render("init/stage.c.j2"),
        f"test_{re.sub(r'[.-]', '_', name)}.py": templates.render("init/test.py.j2"),
        "chain.schema.json": json.dumps(model.json_schema(), indent=2) + "\n",
    }
    for path in (folder, *(folder / file for file in files)):
        is_usable_folder = path == folder and path.is_dir()
        if path.exists() and not is_usable_folder:
            raise Mistake("it already exists", where=str(path), fix="Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        with places.writing(folder / file) as temporary:
            temporary.write_text(text)
    quoted = shlex.quote(str(folder))
    click.echo(printable(f"wrote {', '.join(files)} in {folder}"))
    click.echo(printable(f"serve it:  edgectl run {quoted}"))
    click.echo("ask it:    bash -c 'exec 3<>/dev/udp/127.0.0.1/7000; echo hi >&3; head -1 <&3'")
    click.echo(printable(f"test it:   pip install pytest && pytest {quoted}"))
