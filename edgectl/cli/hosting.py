"""What `run` and `replay` have in common: the chains, and how traffic is steered to them."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from edgectl import places, secrets
from edgectl.cli.inspect import bundle_for, describe
from edgectl.cli.shared import PATH, chain_index, pairs
from edgectl.errors import shown, suggest

Command = TypeVar("Command", bound=Callable[..., None])

map_option = click.option(
    "--map",
    "maps",
    metavar="NAME=FILE",
    multiple=True,
    help="The entries of one of the plugin's maps.",
)
_OPTIONS = [
    click.option(
        "--secret",
        "secret_files",
        metavar="NAME=FILE",
        multiple=True,
        help="A secret that a chain names.",
    ),
    click.option("--quotas", metavar="FILE", type=PATH, help="What each tenant may use."),
    click.option("--clients", metavar="CHAIN=FILE", multiple=True, help="A chain's subscribers."),
    click.option("--plugin", metavar="FILE|NAME", help="A lookup plugin."),
    map_option,
    click.option(
        "--before", metavar="CHAIN", type=PATH, help="A middlebox to put before every chain."
    ),
    click.option(
        "--after", metavar="CHAIN", type=PATH, help="A middlebox to put after every middlebox."
    ),
]


def options(command: Command) -> Command:
    """Adds the options that are the fields of `Hosting`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def plugin_changes(
    word: str, maps: Sequence[str], chains: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    from edgectl import plugin_maps, plugins  # slow to import, and seldom needed

    files = pairs("--map", "NAME=FILE", maps)
    plugin = plugins.build(word, chains)
    loads = (plugin_maps.Map(plugin.maps, name, chains).load(Path(file)) for name, file in files)
    return [plugin.change(), *loads]


def _descriptor(value: object) -> int:
    descriptor = os.memfd_create("edgectl", 0)
    os.pwrite(descriptor, json.dumps(value).encode(), 0)
    return descriptor


def _quotas(path: Path, chains: list[dict[str, Any]]) -> dict[str, Any]:
    from edgectl import quotas  # slow to import

    found, tenants = quotas.read(path), sorted({chain["tenant"] for chain in chains})
    if strangers := [name for name in found["tenants"] if name not in tenants]:
        note = f"note: {path} names tenant {shown(strangers[0])}, which has no chain here."
        click.echo(f"{note} {suggest(strangers[0], tenants)}", err=True)
    return found


@dataclass(frozen=True)
class Hosting:
    secret_files: tuple[str, ...]
    quotas: Path | None
    clients: tuple[str, ...]
    plugin: str | None
    maps: tuple[str, ...]
    before: Path | None
    after: Path | None

    def _changes(self, chains: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self.maps and self.plugin is None:
            raise click.UsageError("--map needs --plugin.")
        changes = [] if self.plugin is None else plugin_changes(self.plugin, self.maps, chains)
        for name, file in pairs("--clients", "CHAIN=FILE", self.clients):
            from edgectl import subscribers

            changes.append(
                subscribers.change(subscribers.read(Path(file)), chains, chain_index(name, chains))
            )
        return changes

    def arguments(self, paths: Sequence[Path], **more: Any) -> list[str]:
        """For `edged`, which must inherit our descriptors. `more` are further options."""
        built = [bundle_for(path) for path in paths]
        chains = [describe(bundle) for bundle, _ in built]
        wanted = [
            secrets.Wanted(it["tenant"], it["name"], it["secrets"], it["addresses"], files)
            for it, (_, files) in zip(chains, built, strict=True)
        ]
        bind = more.get("bind")
        more |= {
            "secrets": secrets.gather(
                wanted, self.secret_files, [str(bind)] if bind and not bind.is_unspecified else []
            ),
            "changes": _descriptor(self._changes(chains)),
            "quotas": self.quotas and _descriptor(_quotas(self.quotas, chains)),
            "before": self.before and bundle_for(self.before)[0],
            "after": self.after and bundle_for(self.after)[0],
            "cache": places.cache(),
        }
        given = [
            f"--{name.replace('_', '-')}={value}"
            for name, value in more.items()
            if value is not None
        ]
        return [*given, "--", *(str(bundle) for bundle, _ in built)]
