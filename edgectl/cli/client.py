import json
from pathlib import Path
from typing import Any

import click

from edgectl import daemon, places, subscribers
from edgectl.cli.shared import PATH, chain_index, json_option, pairs, print_json, print_table
from edgectl.document import Document, Value
from edgectl.errors import Mistake, shown

_COVERS = {("ratelimit", "rate"): ("up", "down")}

chain_argument = click.argument("chain", metavar="CHAIN")


def _find(name: str) -> tuple[list[dict[str, Any]], int]:
    chains = daemon.get(places.runtime(), "/v1/status")["chains"]
    return chains, chain_index(name, chains)


def _listed(index: int) -> dict[str, Any]:
    return {it.pop("name"): it for it in daemon.get(places.runtime(), f"/v1/clients?chain={index}")}


@click.group("client")
def command() -> None:
    """Give a running chain's subscribers their own settings.

    Example: edgectl client set firewall shop 198.18.0.16/28 --with ratelimit.rate=50Mbit
    """


@command.command("set")
@chain_argument
@click.argument("name")
@click.argument("prefixes", metavar="[PREFIX]...", nargs=-1)
@click.option(
    "--with",
    "settings",
    metavar="STAGE.NAME=VALUE",
    multiple=True,
    help="A list or a map is written as in YAML. An empty value goes back to the chain's.",
)
def set_one(chain: str, name: str, prefixes: tuple[str, ...], settings: tuple[str, ...]) -> None:
    """Add a subscriber, or change one. Prefixes replace those it had. What is not given stays."""
    chains, index = _find(chain)
    entry = _listed(index).get(name, {"with": {}}) | ({"prefixes": prefixes} if prefixes else {})
    stages = [stage["name"] for group in chains[index]["groups"] for stage in group["stages"]]
    for key, text in pairs("--with", "STAGE.NAME=VALUE", settings, may_be_empty=True):
        named = (it for it in stages if key.lower().startswith(f"{it.lower()}."))
        stage = max(named, key=len, default=key.partition(".")[0])
        setting = key[len(stage) + 1 :]
        if not setting or "." in setting:
            raise click.UsageError(
                "Write --with STAGE.NAME=VALUE, with a whole list or map as the value."
            )
        value: Value = text
        if text.lstrip().startswith(("[", "{")):
            value = Document(
                Path("--with"), subscribers.LIMITS, text.encode(errors="replace")
            ).value
        own = entry["with"].get(stage, {})
        replaced = {setting.lower(), *_COVERS.get((stage, setting.lower()), ())}
        kept = {it: own[it] for it in own if it.strip().lower() not in replaced}
        if not text and kept == own:
            fix = "`edgectl client list` shows those that it has."
            raise Mistake(f"{shown(name)} has no setting {shown(key)} of its own", fix=fix)
        entry["with"][stage] = kept | ({setting: value} if text else {})
    entry["with"] = {stage: own for stage, own in entry["with"].items() if own}
    document = Document(
        Path("edgectl client set"), subscribers.LIMITS, json.dumps({name: entry}).encode()
    )
    daemon.steer([subscribers.change(document, chains, index)])


@command.command("load")
@chain_argument
@click.argument("file", type=PATH)
@click.option("--replace", is_flag=True, help="Also remove the subscribers that are not in it.")
def load(chain: str, file: Path, replace: bool) -> None:
    """Add or change all the subscribers in a YAML or JSON file, or none of them."""
    change = subscribers.change(subscribers.read(file), *_find(chain), replace=replace)
    daemon.steer([change])
    click.echo(f"subscribers loaded: {len(change['clients']['set'])}")


@command.command("remove")
@chain_argument
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove(chain: str, names: tuple[str, ...]) -> None:
    """Give their addresses the chain's own settings again."""
    daemon.steer(
        [
            {
                "clients": {
                    "chain": _find(chain)[1],
                    "replace": False,
                    "remove": list(set(names)),
                    "set": [],
                }
            }
        ]
    )


@command.command("list")
@chain_argument
@json_option
def list_all(chain: str, as_json: bool) -> None:
    """Show the subscribers. The JSON is a file for `load`."""
    listed = _listed(_find(chain)[1])
    if as_json:
        print_json(listed)
        return
    rows = [["NAME", "PREFIXES", "OWN SETTINGS"]]
    for name, it in listed.items():
        own = ", ".join(
            f"{stage}.{key}" for stage, settings in it["with"].items() for key in settings
        )
        rows.append([name, ", ".join(it["prefixes"]), own])
    print_table(rows)
