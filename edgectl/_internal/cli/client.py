"""`edgectl client`: edits a running chain's subscribers, the clients with their own settings."""

import json
from pathlib import Path
from typing import Any

import click

from edgectl._internal.build import subscribers
from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, json_option, pairs
from edgectl._internal.client.api import Api
from edgectl._internal.config.document import Document, Value
from edgectl._internal.daemon_protocol import SubscribersEdit
from edgectl._internal.errors import Mistake, shown

# By stage and setting: the other settings that it is a shorthand for, and so replaces.
_SHORTHANDS = {("ratelimit", "rate"): ("up", "down")}

chain_argument = click.argument("chain", metavar="CHAIN", shell_complete=target.complete_chain)


class _Clients:
    """The API's routes for one chain's subscribers."""

    def __init__(self, api: Api, name: str) -> None:
        self._api, self.chain = target.serving(api, name)
        self._route = f"/v1/chains/{full_name(self.chain)}/clients"

    def listed(self, only: str | None = None) -> dict[str, Any]:
        """The subscribers by name. A host of release 0.1.0 ignores `only`, and lists them all."""
        return {entry.pop("name"): entry for entry in self._api.get(self._route, name=only)}

    def edit(self, edit: SubscribersEdit) -> None:
        self._api.call("PATCH", self._route, edit)


def _split_key(key: str, stages: list[str]) -> tuple[str, str]:
    """Splits STAGE.NAME. A stage's name may hold dots, so the longest one that fits is taken."""
    fitting = (stage for stage in stages if key.lower().startswith(f"{stage.lower()}."))
    stage = max(fitting, key=len, default=key.partition(".")[0])
    setting = key[len(stage) + 1 :]
    if not setting or "." in setting:
        raise click.UsageError(
            "Write --with STAGE.NAME=VALUE, with a whole list or map as the value."
        )
    return stage, setting


def _parse_value(text: str) -> Value:
    """Reads a list or a map as YAML. Anything else stays text."""
    if text.lstrip().startswith(("[", "{")):
        return Document(Path("--with"), subscribers.LIMITS, text.encode(errors="replace")).value
    return text


@click.group("client")
def command() -> None:
    """Give a running chain's subscribers their own settings.

    Example: edgectl client set firewall shop 198.18.0.16/28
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
@target.options
def set_one(
    api: Api, chain: str, name: str, prefixes: tuple[str, ...], settings: tuple[str, ...]
) -> None:
    """Add a subscriber, or change one. Prefixes replace those it had. What is not given stays.

    Example: edgectl client set firewall shop 198.18.0.16/28
    """
    clients = _Clients(api, chain)
    entry = clients.listed(name).get(name, {"with": {}})
    if prefixes:
        entry["prefixes"] = prefixes
    stages = [stage["name"] for group in clients.chain["groups"] for stage in group["stages"]]
    for key, text in pairs("--with", "STAGE.NAME=VALUE", settings, may_be_empty=True):
        stage, setting = _split_key(key, stages)
        old = entry["with"].get(stage, {})
        replaced = {setting.lower(), *_SHORTHANDS.get((stage, setting.lower()), ())}
        new = {other: old[other] for other in old if other.strip().lower() not in replaced}
        if text:
            new[setting] = _parse_value(text)
        elif new == old:
            fix = "`edgectl client list` shows those that it has."
            raise Mistake(f"{shown(name)} has no setting {shown(key)} of its own", fix=fix)
        entry["with"][stage] = new
    entry["with"] = {stage: values for stage, values in entry["with"].items() if values}
    # The entry is checked just as one in a file for `load` would be.
    document = Document(
        Path("edgectl client set"), subscribers.LIMITS, json.dumps({name: entry}).encode()
    )
    clients.edit(subscribers.edit(document, clients.chain))


@command.command("load")
@chain_argument
@click.argument("file", type=PATH)
@click.option("--replace", is_flag=True, help="Also remove the subscribers that are not in it.")
@target.options
def load(api: Api, chain: str, file: Path, replace: bool) -> None:
    """Add or change the subscribers in a YAML or JSON file: all or none.

    Example: edgectl client load firewall chains/subscribers/firewall.yaml
    """
    document = subscribers.read(file)
    clients = _Clients(api, chain)
    edit = subscribers.edit(document, clients.chain, replace=replace)
    clients.edit(edit)
    click.echo(f"subscribers loaded: {len(edit['set'])}")


@command.command("remove")
@chain_argument
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@target.options
def remove(api: Api, chain: str, names: tuple[str, ...]) -> None:
    """Give their addresses the chain's own settings again.

    Example: edgectl client remove firewall shop
    """
    _Clients(api, chain).edit({"replace": False, "remove": list(set(names)), "set": []})


@command.command("list")
@chain_argument
@json_option
@target.options
def list_all(api: Api, chain: str, as_json: bool) -> None:
    """Show the subscribers. The JSON is a file for `load`.

    Example: edgectl client list firewall
    """
    listed = _Clients(api, chain).listed()
    if as_json:
        print_json(listed)
        return
    rows = [["NAME", "PREFIXES", "OWN SETTINGS"]]
    for name, entry in listed.items():
        own_settings = ", ".join(
            f"{stage}.{key}" for stage, settings in entry["with"].items() for key in settings
        )
        rows.append([name, ", ".join(entry["prefixes"]), own_settings])
    print_table(rows)
