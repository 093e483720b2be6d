"""`edgectl init`: writes a new chain's folder from templates/init.

Each language has a folder there, with a template for each file. In a template's path, NAME stands
for the chain's name, and MODULE for that name as an identifier. The text gets `name` and `module`,
and what starters.py finds out.
"""

import json
import re
import shlex
from pathlib import Path

import click

from edgectl._internal import places
from edgectl._internal.build import templates
from edgectl._internal.build.rust import fwp_crate
from edgectl._internal.cli import starters
from edgectl._internal.cli.parameters import PATH
from edgectl._internal.config import fields, model
from edgectl._internal.errors import Mistake, printable

_STARTERS = places.TEMPLATES / "init"


def _starter(language: str, name: str) -> dict[str, str]:
    """The text of each file, by its path in the chain's folder."""
    values = {"name": name, "module": re.sub(r"[.-]", "_", name)}
    everything = values | starters.values(language)
    files = {}
    for template in sorted((_STARTERS / language).rglob("*.j2")):
        path = str(template.relative_to(_STARTERS / language).with_suffix(""))
        path = re.sub("NAME|MODULE", lambda word: values[word[0].lower()], path)
        files[path] = templates.render(str(template.relative_to(places.TEMPLATES)), **everything)
    return files


@click.command("init")
@click.argument("folder", metavar="NAME", type=PATH)
@click.option(
    "--lang",
    "language",
    type=click.Choice(sorted(path.name for path in _STARTERS.iterdir())),
    default="c",
    show_default=True,
    help="The language: of a stage, or for python, node and go of an ordinary server.",
)
def command(folder: Path, language: str) -> None:
    """Start a chain: a folder with a chain.yaml, a stage and a test.

    Example: edgectl init hello
    """
    try:
        name = fields.name(folder.resolve().name)
    except ValueError as error:
        raise Mistake(str(error)) from None
    files = _starter(language, name)
    files["chain.schema.json"] = json.dumps(model.json_schema(), indent=2) + "\n"
    for path in (folder, *(folder / file for file in files)):
        is_usable_folder = path == folder and path.is_dir()
        if path.exists() and not is_usable_folder:
            raise Mistake("it already exists", where=str(path), fix="Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        with places.writing(folder / file) as temporary:
            temporary.write_text(text)
    if language == "rust":
        fwp_crate.write(folder)  # so that Cargo works there before the first build
    quoted = shlex.quote(str(folder))
    click.echo(printable(f"wrote {', '.join(files)} in {folder}"))
    serve = f"edgectl run {quoted}"
    if language == "go":
        starters.compile_go(folder)
        serve = f"(cd {quoted} && {starters.GO_BUILD}) && {serve}"
    click.echo(printable(f"serve it:  {serve}"))
    if language in starters.LANGUAGES:
        click.echo("ask it:    curl http://127.0.0.1:8000/count")
    else:
        click.echo("ask it:    bash -c 'exec 3<>/dev/udp/127.0.0.1/7000; echo hi >&3; head -1 <&3'")
    click.echo(printable(f"test it:   pip install pytest && pytest {quoted}"))
