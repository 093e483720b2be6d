"""`edgectl hosts`: lists the hosts of a host pool, and drains, resumes or forgets one."""

from urllib.parse import quote

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api
from edgectl._internal.config import units


@click.command("hosts")
@click.argument("action", type=click.Choice(["list", "drain", "resume", "forget"]), default="list")
@click.argument("name", metavar="[HOST]", required=False)
@json_option
@target.options
def command(api: Api, action: str, name: str | None, as_json: bool) -> None:
    """List the hosts, or drain, resume or forget one. Forget only one that is gone for good.

    A draining host fails its health check, and its chains move to others where they can.

    Example: edgectl hosts drain edge2
    """
    if name is None and (action == "forget" or (action != "list" and api.is_pool)):
        raise click.UsageError(f"Name the host to {action}.")
    if action != "list":
        route = f"/v1/hosts/{quote(name or api.get('/v1/self')['host'], safe='')}"
        if action == "forget":
            api.call("DELETE", route)
        else:
            answer = api.call("PATCH", route, {"draining": action == "drain"})
            for chain in answer.get("staying", []):
                click.echo(f"warning: {chain} stays there, with the data of its keys", err=True)
    hosts = api.get("/v1/hosts")
    if as_json:
        print_json(hosts)
        return
    rows = [["HOST", "STATE", "CHAINS", "FREE", "ARCH", "ISOLATIONS", "LABELS"]]
    for host in hosts:
        free = "-" if host["free_memory"] is None else units.show_size(host["free_memory"])
        labels = ",".join(map("=".join, sorted(host["labels"].items())))
        isolations = ",".join(host["isolations"])
        rows.append(
            [host["name"], host["state"], host["chains"], free, host["arch"], isolations, labels]
        )
    print_table(rows)
