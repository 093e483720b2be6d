"""`edgectl plugin`: checks and loads a host's lookup plugin, and edits the plugin's maps."""

from pathlib import Path
from typing import Any

import click

from edgectl._internal.cli import hosting, target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, json_option
from edgectl._internal.client.api import Api
from edgectl._internal.daemon_protocol import MapEntry
from edgectl._internal.errors import Mistake
from edgectl._internal.plugins import compiler as plugins
from edgectl._internal.plugins import maps as plugin_maps

plugin_argument = click.argument("word", metavar="FILE|NAME")
map_argument = click.argument("name", metavar="MAP")


def _status_with_plugin(api: Api) -> dict[str, Any]:
    """The host's status. Raises a Mistake if it has no plugin."""
    status = api.status()
    if not status.get("plugin"):
        raise Mistake("no plugin is loaded", fix="Load one with `edgectl plugin load`.")
    return status


def _find_map(api: Api, name: str) -> plugin_maps.Map:
    status = _status_with_plugin(api)
    return plugin_maps.Map(status["plugin"]["maps"], name, status["chains"])


def _read(plugin_map: plugin_maps.Map, side: plugin_maps.Side, word: str) -> str:
    try:
        return plugin_map.read(side, word)
    except ValueError as error:
        raise Mistake.of(error, "") from None


def _print_maps(maps: list[dict[str, Any]]) -> None:
    rows = [["MAP", "KIND", "KEY", "VALUE", "ENTRIES"]]
    for shape in maps:
        entries = f"{shape['entries']} of" if "entries" in shape else "up to"
        rows.append(
            [
                shape["name"],
                plugin_maps.KINDS[shape["kind"]],
                shape["key_type"],
                shape["value_type"],
                f"{entries} {shape['max_entries']}",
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
    plugin = plugins.build(word, chains=None)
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
    if answer["in_kernel"]:
        click.echo("loaded, also as the VALE switch's lookup function")
    else:
        click.echo("loaded")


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
        plugin = _status_with_plugin(api)["plugin"]
        if as_json:
            print_json(plugin)
        else:
            click.echo(f"{plugin['name']}: {plugin['instructions']} instructions")
            _print_maps(plugin["maps"])
        return
    plugin_map = _find_map(api, name)
    listed: list[MapEntry] = api.get("/v1/map", number=plugin_map.shape["number"])
    entries = {
        plugin_map.show("key", key): plugin_map.show("value", value) for key, value in listed
    }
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
    plugin_map = _find_map(api, name)
    change = plugin_map.set_entry(_read(plugin_map, "key", key), _read(plugin_map, "value", value))
    api.steer([change])


@command.command("delete")
@map_argument
@click.argument("key")
@target.host_options
def delete(api: Api, name: str, key: str) -> None:
    """Remove one entry of a map. In an array, it becomes zero.

    Example: edgectl plugin delete prefixes 198.18.0.0/24
    """
    plugin_map = _find_map(api, name)
    api.steer([plugin_map.remove_entry(_read(plugin_map, "key", key))])


@command.command("fill")
@map_argument
@click.argument("file", type=PATH)
@target.host_options
def fill(api: Api, name: str, file: Path) -> None:
    """Replace all of a map's entries with those of a YAML or JSON file.

    Example: edgectl plugin fill prefixes prefixes.yaml
    """
    api.steer([_find_map(api, name).load(file)])
