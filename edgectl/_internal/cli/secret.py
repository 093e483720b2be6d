"""`edgectl secret`: edits the secrets in a host's store, which rolls out the chains using them."""

from pathlib import Path
from urllib.parse import quote

import click

from edgectl._internal.cli import rollout, target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option, pairs
from edgectl._internal.client.api import Api
from edgectl._internal.credentials import secrets

tenant_option = click.option("--tenant", help="[default: the token's, or `default`]")


def _route(api: Api, tenant: str | None) -> str:
    tenant = tenant or api.get("/v1/self")["tenant"] or "default"
    return f"/v1/secrets/{quote(tenant, safe='')}"


@click.group("secret")
def command() -> None:
    """Store the secrets that chains name. Nothing shows their values again.

    Example: edgectl secret set web.key1=key.pem web.cert1=cert.pem
    """


@command.command("set")
@click.argument("files", metavar="NAME=FILE...", nargs=-1, required=True)
@tenant_option
@rollout.options
@target.options
def set_all(
    api: Api, files: tuple[str, ...], tenant: str | None, dry_run: bool, as_json: bool
) -> None:
    """Change all of them or none, and roll the chains that use them. FILE - is standard input.

    Example: edgectl secret set web.key1=key.pem web.cert1=cert.pem
    """
    given = pairs("each secret as", "NAME=FILE", files)
    if len(dict(given)) < len(given):
        raise click.UsageError("Give each NAME once.")
    from edgectl._internal.credentials import expiry  # slow to import

    paths = {name: Path("/dev/stdin" if file == "-" else file) for name, file in given}
    values = {name: secrets.read(name, path) for name, path in paths.items()}
    expiry.warn({str(paths[name]): value for name, value in values.items()})
    body = {"set": values, "dry_run": dry_run}
    with secrets.naming_files(paths):
        route = _route(api, tenant)
        rollout.request_and_follow(api, "PATCH", route, body, dry_run=dry_run, as_json=as_json)


@command.command("remove")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@tenant_option
@rollout.options
@target.options
def remove(
    api: Api, names: tuple[str, ...], tenant: str | None, dry_run: bool, as_json: bool
) -> None:
    """Forget secrets that no chain uses.

    Example: edgectl secret remove api-token
    """
    body = {"remove": names, "dry_run": dry_run}
    route = _route(api, tenant)
    rollout.request_and_follow(api, "PATCH", route, body, dry_run=dry_run, as_json=as_json)


@command.command("list")
@tenant_option
@json_option
@target.options
def list_all(api: Api, tenant: str | None, as_json: bool) -> None:
    """Show their names, their chains, and when certificates expire.

    Example: edgectl secret list --tenant acme
    """
    listed = api.get(_route(api, tenant))
    if as_json:
        print_json(listed)
        return
    rows = (
        [secret["name"], secret["time"], ", ".join(secret["chains"]), secret.get("expires") or ""]
        for secret in listed
    )
    print_table([["NAME", "CHANGED", "USED BY", "EXPIRES"], *rows])
