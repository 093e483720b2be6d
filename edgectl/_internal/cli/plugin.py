from pathlib import Path
from typing import Any

import click

from edgectl._internal.cli import hosting, target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, json_option
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake
from edgectl._internal.plugins import compiler as plugins
from edgectl._internal.plugins import maps as plugin_maps

plugin_argument = click.argument("word", metavar="FILE|NAME")
map_argument = click.argument("name", metavar="MAP")


def _status(api: Api) -> dict[str, Any]:
    status = api.status()
    if not status.get("plugin"):
        raise Mistake("no plugin is loaded", fix="Load one with `edgectl plugin load`.")
    return status


def _map(api: Api, name: str) -> plugin_maps.Map:
    status = _status(api)
    return plugin_maps.Map(status["plugin"]["maps"], name, status["chains"])


def _read(map_: plugin_maps.Map, side: str, word: str) -> str:
    try:
        return map_.read(side, word)
    except ValueError as error:
        raise Mistake.of(error, "") from None


def _print_maps(maps: list[dict[str, Any]]) -> None:
    rows = [["MAP", "KIND", "KEY", "VALUE", "ENTRIES"]]
    for it in maps:
        entries = f"{it['entries']} of" if "entries" in it else "up to"
        rows.append(
            [
                it["name"],
                plugin_maps.KINDS[it["kind"]],
                it["key_type"],
                it["value_type"],
                f"{entries} {it['max_entries']}",
            ]
        )
    if maps:
        print_table(rows)


@click.group("plugin")
def command() -> None:
    """Steer the running host's traffic with a lookup plugin.

    A plugin is a C file, or one of by-mac, by-5-tuple and by-prefix.

    Example: edgectl plugin load by-prefix
    """


@command.command("check")
@plugin_argument
def check(word: str) -> None:
    """Compile and verify a plugin, with no host.

    Example: edgectl plugin check by-prefix
    """
    plugin = plugins.build(word, None)
    click.echo(f"verified: {plugin.instructions} instructions")
    _print_maps(plugin.maps)


@command.command("load")
@plugin_argument
@hosting.map_option
@target.host_options
def load(api: Api, word: str, maps: tuple[str, ...]) -> None:
    """Replace the plugin. Maps with the same name and shape keep their entries.

    Example: edgectl plugin load by-prefix --map prefixes=prefixes.yaml
    """
    chains = api.status()["chains"]
    answer = api.steer(hosting.plugin_changes(word, maps, chains))
    click.echo("loaded" + ", also as the VALE switch's lookup function" * answer["in_kernel"])


@command.command("unload")
@target.host_options
def unload(api: Api) -> None:
    """Go back to the chains' own rules, and forget the maps.

    Example: edgectl plugin unload
    """
    api.steer(["no_plugin"])


@command.command("show")
@click.argument("name", metavar="[MAP]", required=False)
@json_option
@target.host_options
def show(api: Api, name: str | None, as_json: bool) -> None:
    """Show the plugin, or one map's entries. The JSON of those is a file for `fill`.

    Example: edgectl plugin show prefixes
    """
    if name is None:
        plugin = _status(api)["plugin"]
        if as_json:
            print_json(plugin)
        else:
            click.echo(f"{plugin['name']}: {plugin['instructions']} instructions")
            _print_maps(plugin["maps"])
        return
    map_ = _map(api, name)
    listed = api.get("/v1/map", number=map_.shape["number"])
    entries = {map_.show("key", key): map_.show("value", value) for key, value in listed}
    if as_json:
        print_json(entries)
    else:
        print_table([("KEY", "VALUE"), *entries.items()])


@command.command("set")
@map_argument
@click.argument("key")
@click.argument("value")
@target.host_options
def set_one(api: Api, name: str, key: str, value: str) -> None:
    """Add or change one entry of a map.

    Example: edgectl plugin set prefixes 198.18.0.0/24 firewall
    """
    map_ = _map(api, name)
    api.steer([map_.change(set=[[_read(map_, "key", key), _read(map_, "value", value)]])])


@command.command("delete")
@map_argument
@click.argument("key")
@target.host_options
def delete(api: Api, name: str, key: str) -> None:
    """Remove one entry of a map. In an array, it becomes zero.

    Example: edgectl plugin delete prefixes 198.18.0.0/24
    """
    map_ = _map(api, name)
    api.steer([map_.change(remove=[_read(map_, "key", key)])])


@command.command("fill")
@map_argument
@click.argument("file", type=PATH)
@target.host_options
def fill(api: Api, name: str, file: Path) -> None:
    """Replace all of a map's entries with those of a YAML or JSON file.

    Example: edgectl plugin fill prefixes prefixes.yaml
    """
    api.steer([_map(api, name).load(file)])
