"""What `run`, `replay` and `serve` have in common: the host, and how it steers traffic."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon, places
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.parameters import PATH, adding, pairs
from edgectl._internal.credentials import chain_secrets
from edgectl._internal.errors import shown, suggest

map_option = click.option(
    "--map",
    "maps",
    metavar="NAME=FILE",
    multiple=True,
    help="The entries of one of the plugin's maps.",
)
secret_option = click.option(
    "--secret",
    "secret_files",
    metavar="NAME=FILE",
    multiple=True,
    help="A secret that a chain names.",
)
isolation_option = click.option(
    "--isolation",
    type=click.Choice(["auto", "process", "kvm", "firecracker", "unikraft"], case_sensitive=False),
    help="For the chains whose own isolation is auto.",
)
_OPTIONS = [
    secret_option,
    click.option("--clients", metavar="CHAIN=FILE", multiple=True, help="A chain's subscribers."),
    click.option("--plugin", metavar="FILE|NAME", help="A lookup plugin."),
    map_option,
]
_RULES = [
    click.option("--quotas", metavar="FILE", type=PATH, help="What each tenant may use."),
    click.option(
        "--before", metavar="CHAIN", type=PATH, help="A middlebox to put before every chain."
    ),
    click.option(
        "--after", metavar="CHAIN", type=PATH, help="A middlebox to put after every middlebox."
    ),
]
_PLACE = [
    isolation_option,
    click.option("--workers", type=click.IntRange(1, 256), help="[default: one for each CPU]"),
    click.option(
        "--bind",
        metavar="ADDRESS",
        type=ipaddress.ip_address,
        help="Listen with ordinary sockets here.  [default: 127.0.0.1]",
    ),
    click.option(
        "--interface",
        metavar="IF",
        help="Take raw packets from it instead. Also packet:IF, xdp:IF, netmap:IF or valeN:PORT.",
    ),
    click.option("--uplink", metavar="IF", help="Pass traffic between --interface and this one."),
]


options = adding(*_OPTIONS, *_RULES)  # the fields of `Hosting`
rule_options = adding(*_RULES)
place_options = adding(*_PLACE)


def place(
    isolation: str | None,
    workers: int | None,
    bind: object,
    interface: str | None,
    uplink: str | None,
) -> dict[str, Any]:
    """`edged`'s options for those of `place_options`."""
    if bind and interface is not None:
        raise click.UsageError("Give --bind or --interface, not both.")
    if uplink is not None and interface is None:
        raise click.UsageError("--uplink needs --interface, which is the clients' side.")
    xdp_filter = None
    if interface is not None:
        from edgectl._internal.plugins import (
            compiler as plugins,  # slow to import, and not needed for sockets
        )

        xdp_filter = plugins.xdp_filter()
    return {
        "isolation": None if isolation == "auto" else isolation,
        "workers": workers,
        "bind": bind,
        "interface": interface,
        "uplink": uplink,
        "xdp_filter": xdp_filter,
    }


def plugin_changes(
    word: str, maps: Sequence[str], chains: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    from edgectl._internal.plugins import compiler as plugins
    from edgectl._internal.plugins import maps as plugin_maps  # slow to import, and seldom needed

    files = pairs("--map", "NAME=FILE", maps)
    plugin = plugins.build(word, chains)
    loads = (plugin_maps.Map(plugin.maps, name, chains).load(Path(file)) for name, file in files)
    return [plugin.change(), *loads]


def _quotas(path: Path, chains: list[dict[str, Any]]) -> dict[str, Any]:
    from edgectl._internal.config import quotas  # slow to import

    found, tenants = quotas.read(path), sorted({chain["tenant"] for chain in chains})
    if strangers := [name for name in found["tenants"] if name not in tenants]:
        note = f"note: {path} names tenant {shown(strangers[0])}, which has no chain here."
        click.echo(f"{note} {suggest(strangers[0], tenants)}", err=True)
    return found


@dataclass(frozen=True)
class Built:
    bundle: Path
    chain: dict[str, Any]
    secrets: dict[str, str]


@dataclass(frozen=True)
class Hosting:
    secret_files: tuple[str, ...]
    quotas: Path | None
    clients: tuple[str, ...]
    plugin: str | None
    maps: tuple[str, ...]
    before: Path | None
    after: Path | None

    def changes(self, chains: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self.maps and self.plugin is None:
            raise click.UsageError("--map needs --plugin.")
        changes = [] if self.plugin is None else plugin_changes(self.plugin, self.maps, chains)
        for name, file in pairs("--clients", "CHAIN=FILE", self.clients):
            from edgectl._internal.build import subscribers

            chain = find_chain(name, chains)
            edit = subscribers.edit(subscribers.read(Path(file)), chain)
            changes.append({"clients": {"chain": full_name(chain), "edit": edit}})
        return changes

    def build(self, paths: Sequence[Path], sanitize: bool, bind: Any) -> list[Built]:
        made = [bundle_for(path, sanitize=sanitize) for path in paths]
        chains: list[dict[str, Any]] = [
            daemon.describe(it) | {"number": n} for n, (it, _) in enumerate(made)
        ]
        wanted = [
            chain_secrets.Wanted(
                it["tenant"], it["name"], it["secrets"], it["addresses"], files, it
            )
            for it, (_, files) in zip(chains, made, strict=True)
        ]
        more_addresses = [str(bind)] if bind and not bind.is_unspecified else []
        values = chain_secrets.gather(wanted, self.secret_files, more_addresses)
        return list(map(Built, (bundle for bundle, _ in made), chains, values))

    def rules(self, chains: list[dict[str, Any]]) -> dict[str, Any]:
        """`edged`'s options for what applies to all chains."""
        return {
            "quotas": self.quotas and daemon.descriptor(_quotas(self.quotas, chains)),
            "before": self.before and bundle_for(self.before)[0],
            "after": self.after and bundle_for(self.after)[0],
            "cache": places.cache(),
        }

    def arguments(self, paths: Sequence[Path], sanitize: bool = False, **more: Any) -> list[str]:
        """For `edged`, which must inherit our descriptors. `more` are further options."""
        built = self.build(paths, sanitize, more.get("bind"))
        chains = [it.chain for it in built]
        more["secrets"] = daemon.descriptor([it.secrets for it in built])
        more["changes"] = daemon.descriptor(self.changes(chains))
        return [*daemon.options(more | self.rules(chains)), "--", *(str(it.bundle) for it in built)]
