"""`edgectl schema`: prints the JSON Schema of chain.yaml."""

import click

from edgectl._internal.cli.output import print_json
from edgectl._internal.config import model


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of chain.yaml, for editors.

    Example: edgectl schema > chain.schema.json
    """
    print_json(model.json_schema())
