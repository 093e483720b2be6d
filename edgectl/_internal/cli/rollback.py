"""`edgectl rollback`: rolls out an earlier revision of a chain again."""

import click

from edgectl._internal.cli import rollout, target
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.client.api import Api


@click.command("rollback")
@click.argument("name", metavar="CHAIN", shell_complete=target.complete_chain)
@click.option(
    "--to", metavar="REVISION", type=click.IntRange(1), help="`edgectl status CHAIN` lists them."
)
@rollout.options
@target.options
def command(api: Api, name: str, to: int | None, dry_run: bool, as_json: bool) -> None:
    """Go back to the bundle that was live before, or stop a rollout. Secrets stay as they are.

    Example: edgectl rollback counter
    """
    chain = find_chain(name, api.get("/v1/chains"))
    route = f"/v1/chains/{full_name(chain)}/rollback"
    body = {"to": to, "dry_run": dry_run}
    rollout.request_and_follow(api, "POST", route, body, dry_run=dry_run, as_json=as_json)
