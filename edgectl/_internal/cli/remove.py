"""`edgectl remove`: takes a deployed chain off every host, and keeps or deletes its keys' data."""

from typing import Any

import click

from edgectl._internal.cli import questions, target
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.output import print_json, show_stored
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client import instances
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.errors import Mistake


def _ask_about_data(api: Api, name: str) -> str:
    """Returns "keep" or "delete". If no key has data, it asks nothing."""
    try:
        summary = instances.OfAgent(api, name).summary()
    except Refused as refusal:
        cause = refusal.message.removeprefix("error: ").splitlines()[0]
        situation = f"{name} may have data ({cause})"
    else:
        if not summary["count"]:
            return "keep"  # in case a key gets data before the chain ends
        situation = f"{name} has the data of {show_stored(summary)}"
    fix = "Add --keep-data or --delete-data."
    return questions.choose(situation, "Keep or delete it?", ["keep", "delete"], fix=fix)


def _say_what_became_of(name: str, data: dict[str, Any]) -> None:
    what = f"the data of {show_stored(data)}" if data["count"] else "its data"
    if not data["deleted"]:
        click.echo(f"{name}: {what} is kept for its next deploy")
        click.echo(f"note: `edgectl remove {name} --delete-data` deletes it", err=True)
    elif data["count"] is None:
        click.echo(f"{name}: its data is deleted")
    elif data["count"]:
        click.echo(f"{name}: {what} is deleted")


@click.command("remove")
@click.argument("name", metavar="CHAIN", shell_complete=target.complete_chain)
@click.option("--keep-data", is_flag=True, help="Keep its keys' data for a later deploy.")
@click.option("--delete-data", is_flag=True, help="Delete that data, even if it was kept before.")
@json_option
@target.options
def command(api: Api, name: str, keep_data: bool, delete_data: bool, as_json: bool) -> None:
    """End a chain and its clients now. Its history and subscribers go too; secrets stay.

    If the chain's keys have data, this asks whether to keep it.

    Example: edgectl remove counter
    """
    if keep_data and delete_data:
        raise click.UsageError("Give --keep-data or --delete-data, not both.")
    deployed = api.get("/v1/chains")
    _, keyed = instances.keyed_chains(api)
    kept = [chain for chain in keyed if chain["state"] == "removed"]
    chain = find_chain(name, deployed + kept)
    name = full_name(chain)
    fate = "delete" if delete_data else "keep"
    if not (keep_data or delete_data) and name in map(full_name, keyed):
        fate = _ask_about_data(api, name)

    if chain in kept:
        data = api.call("DELETE", f"/v1/chains/{name}/storage", if_empty=int(fate == "keep"))
        answer = {"chain": name, "hosts": [], "missed": [], "data": data}
    else:
        answer = api.call("DELETE", f"/v1/chains/{name}", data=fate)
    error = answer.get("data", {}).get("error") if fate == "delete" else None
    if as_json:
        print_json(answer)
    else:
        if chain not in kept:
            click.echo(f"{name}: removed from {', '.join(answer['hosts']) or 'no host'}")
        if "data" in answer and not error:
            _say_what_became_of(name, answer["data"])
    for caller in answer.get("callers", []):
        click.echo(f"warning: {caller} calls it, so those calls now fail", err=True)
    if error:
        raise Mistake.of(f"the data of {name} is not deleted: {error}", "")
    if answer["missed"]:
        fix = "Each ends it when it is back in the pool."
        raise Mistake(f"{', '.join(answer['missed'])} may still serve {name}", fix=fix)
