"""`edgectl token`: manages the bearer tokens of the HTTP API. Capability tokens are in cap.py."""

from typing import Any
from urllib.parse import quote

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option, parsed
from edgectl._internal.client.api import Api
from edgectl._internal.config import isolations, units
from edgectl._internal.errors import printable


@click.group("token")
def command() -> None:
    """Make and revoke tokens for the API over TLS.

    Example: edgectl token create --tenant acme --listen tcp/8443 --expires 30d
    """


@command.command("create")
@click.option("--tenant", help="Whose chains it may change.")
@click.option("--operator", is_flag=True, help="It may do everything instead.")
@click.option(
    "--expires",
    metavar="TIME",
    default="30d",
    show_default=True,
    callback=parsed(units.duration_ns),
)
@click.option("--only-metrics", is_flag=True, help="It may do nothing but read the metrics.")
@click.option(
    "--only-bind", metavar="CHAIN", help="It may do nothing but bind this chain's sessions."
)
@click.option("--note", default="", help="What it is for.")
@click.option(
    "--listen",
    metavar="tcp/PORTS",
    multiple=True,
    help="Grants ports, such as udp/7000-7099, or icmp.",
)
@click.option(
    "--address", "addresses", metavar="PREFIX", multiple=True, help="Grants service addresses."
)
@click.option(
    "--match", "matches", metavar="PREFIX", multiple=True, help="Grants a middlebox these clients."
)
@click.option("--backend", "backends", metavar="HOST:PORT", multiple=True, help="Grants a backend.")
@click.option(
    "--device",
    "devices",
    metavar="PREFIX[:PORTS]",
    multiple=True,
    help="Grants devices at these UDP addresses.",
)
@click.option(
    "--isolation",
    type=click.Choice(isolations.GRANTS),
    help=f"The weakest that a chain may ask for.  [default: {isolations.AUTO_GRANT}, and auto]",
)
@click.option(
    "--chains", type=click.IntRange(0), help="How many the tenant may have.  [default: 100]"
)
@json_option
@target.options
def create(
    api: Api,
    tenant: str | None,
    operator: bool,
    only_metrics: bool,
    only_bind: str | None,
    expires: int,
    note: str,
    as_json: bool,
    **grants: Any,
) -> None:
    """Print a new token. It cannot be shown again.

    Example: edgectl token create --tenant acme --listen tcp/8443 --expires 30d
    """
    grants = {name: value for name, value in grants.items() if value not in (None, ())}
    if operator == (tenant is not None):
        raise click.UsageError("Give --tenant NAME or --operator.")
    if operator and grants:
        raise click.UsageError("Grants are for a tenant. The operator may claim anything.")
    body = {"tenant": tenant, "lifetime_ns": expires, "note": note, "grants": grants}
    if only_bind is not None:  # a host of release 0.1.0 refuses the key
        body["only_bind"] = only_bind.removeprefix(f"{tenant}/")
    created = api.call("POST", "/v1/tokens", body | {"only_metrics": only_metrics})
    if as_json:
        print_json(created)
        return
    click.echo(f"token {created['id']} expires at {created['expires']}", err=True)
    is_limited = only_metrics or only_bind
    if tenant and not is_limited and not {"listen", "matches", "devices"} & grants.keys():
        note = "note: without --listen or --match, it cannot deploy anything that clients reach"
        click.echo(note, err=True)
    click.echo(created["token"])


@command.command("list")
@json_option
@target.options
def list_all(api: Api, as_json: bool) -> None:
    """Show the tokens and what they grant.

    Example: edgectl token list --json
    """
    tokens = api.get("/v1/tokens")
    if as_json:
        print_json(tokens)
        return
    rows = [["ID", "TENANT", "EXPIRES", "GRANTS", "NOTE"]]
    for token in tokens:
        grants = "; ".join(
            f"{name} {' '.join(granted) if isinstance(granted, list) else granted}"
            for name, granted in token["grants"].items()
            if granted != []
        )
        grants = "only metrics" if token["only_metrics"] else grants or "all"
        if chain := token.get("only_bind"):
            grants = f"only bind for {chain}"
        owner = token["tenant"] or "(operator)"
        rows.append([token["id"], owner, token["expires"], grants, printable(token["note"])])
    print_table(rows)


@command.command("revoke")
@click.argument("name", metavar="ID")
@target.options
def revoke(api: Api, name: str) -> None:
    """End a token now. What it deployed stays.

    Example: edgectl token revoke 3f9c2a71
    """
    # The user may give the whole token, edgectl_ID_SECRET, in place of its id.
    name = name.strip().removeprefix("edgectl_").partition("_")[0]
    api.call("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    click.echo(f"token {name} is revoked")
