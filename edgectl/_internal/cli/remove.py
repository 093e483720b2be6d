"""`edgectl remove`: takes a deployed chain off every host."""

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.output import print_json
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake


@click.command("remove")
@click.argument("name", metavar="CHAIN", shell_complete=target.complete_chain)
@json_option
@target.options
def command(api: Api, name: str, as_json: bool) -> None:
    """End a chain and its clients now. Its history and subscribers go too; secrets stay.

    Example: edgectl remove counter
    """
    name = full_name(find_chain(name, api.get("/v1/chains")))
    answer = api.call("DELETE", f"/v1/chains/{name}")
    if as_json:
        print_json(answer)
    else:
        click.echo(f"{name}: removed from {', '.join(answer['hosts']) or 'no host'}")
    if answer["missed"]:
        fix = "Each ends it when it is back in the pool."
        raise Mistake(f"{', '.join(answer['missed'])} may still serve {name}", fix=fix)
