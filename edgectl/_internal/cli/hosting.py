"""What `run`, `replay` and `serve` have in common: turning their options into `edged`'s.

`place_options` say where and how a host serves. `options` give its chains' secrets and steering,
and include `rule_options`, the operator's rules for all chains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgectl._internal import chain_calls, daemon, places
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.cli import debugging
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.parameters import PATH, combined, pairs, parsed
from edgectl._internal.config import bind as binding
from edgectl._internal.config import isolations, stopping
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
    type=click.Choice(isolations.CHOICES, case_sensitive=False),
    help="For the chains whose own isolation is auto.",
)
stop_timeout_option = click.option(
    "--stop-timeout",
    metavar="TIME",
    callback=parsed(stopping.read_time),
    help="How long a stop waits for requests in flight.  [default: 30s]",
)
_CHAIN_OPTIONS = [
    secret_option,
    click.option("--clients", metavar="CHAIN=FILE", multiple=True, help="A chain's subscribers."),
    click.option("--plugin", metavar="FILE|NAME", help="A lookup plugin."),
    map_option,
]
_RULE_OPTIONS = [
    click.option("--quotas", metavar="FILE", type=PATH, help="What each tenant may use."),
    click.option(
        "--before", metavar="CHAIN", type=PATH, help="A middlebox to put before every chain."
    ),
    click.option(
        "--after", metavar="CHAIN", type=PATH, help="A middlebox to put after every middlebox."
    ),
]
_PLACE_OPTIONS = [
    isolation_option,
    click.option(
        "--workers", type=click.IntRange(1, daemon.MAX_WORKERS), help="[default: one for each CPU]"
    ),
    click.option(
        "--bind",
        metavar="ADDRESS",
        callback=parsed(binding.read),
        help="Listen with ordinary sockets here; put commas between several. `all` is every IPv4 "
        "and IPv6 address.  [default: 127.0.0.1]",
    ),
    click.option(
        "--interface",
        metavar="IF",
        help="Take raw packets from it instead. Also packet:IF, xdp:IF, netmap:IF or valeN:PORT.",
    ),
    click.option("--uplink", metavar="IF", help="Pass traffic between --interface and this one."),
]


options = combined(*_CHAIN_OPTIONS, *_RULE_OPTIONS)  # the fields of `Hosting`
rule_options = combined(*_RULE_OPTIONS)
place_options = combined(*_PLACE_OPTIONS)


def place(
    isolation: str | None,
    workers: int | None,
    bind: str | None,
    interface: str | None,
    uplink: str | None,
) -> dict[str, Any]:
    """Checks the values of `place_options`, and returns them as `edged`'s options."""
    if bind and interface is not None:
        raise click.UsageError("Give --bind or --interface, not both.")
    if uplink is not None and interface is None:
        raise click.UsageError("--uplink needs --interface, which is the clients' side.")
    xdp_filter = None
    if interface is not None:
        from edgectl._internal.plugins import compiler  # slow to import, and not needed for sockets

        xdp_filter = compiler.xdp_filter()
    return {
        "isolation": None if isolation == "auto" else isolation,
        "workers": workers,
        "bind": bind and ",".join(map(str, binding.addresses(bind))),
        "interface": interface,
        "uplink": uplink,
        "xdp_filter": xdp_filter,
    }


def paths_of_secrets(options: Sequence[str]) -> list[Path]:
    """The files of --secret, which a program's `files` must leave out."""
    return [Path(file) for _, file in pairs("--secret", "NAME=FILE", options)]


def plugin_changes(
    file_or_name: str, maps: Sequence[str], chains: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Builds a plugin. Returns the steering changes that load it, and fill the maps of --map."""
    from edgectl._internal.plugins import compiler  # slow to import, and seldom needed
    from edgectl._internal.plugins.maps import Map

    files = pairs("--map", "NAME=FILE", maps)
    plugin = compiler.build(file_or_name, chains)
    fills = [Map(plugin.maps, name, chains).load(Path(file)) for name, file in files]
    return [plugin.change(), *fills]


def _quotas(path: Path, chains: list[dict[str, Any]]) -> dict[str, Any]:
    """Reads the quotas' file, and prints a note if it names a tenant with no chain here."""
    from edgectl._internal.config import quotas  # slow to import

    limits = quotas.read(path)
    tenants = sorted({chain["tenant"] for chain in chains})
    if unknown := [name for name in limits["tenants"] if name not in tenants]:
        note = f"note: {path} names tenant {shown(unknown[0])}, which has no chain here."
        click.echo(f"{note} {suggest(unknown[0], tenants)}", err=True)
    return limits


@dataclass(frozen=True)
class BuiltChain:
    bundle: Path
    chain: dict[str, Any]  # from `daemon.describe`, with the chain's `number` on this host
    secrets: dict[str, str]  # the values, by name


@dataclass(frozen=True)
class Hosting:
    """The values of `options`."""

    secret_files: tuple[str, ...]
    quotas: Path | None
    clients: tuple[str, ...]
    plugin: str | None
    maps: tuple[str, ...]
    before: Path | None
    after: Path | None

    def changes(self, chains: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The steering changes for --plugin, --map and --clients."""
        if self.maps and self.plugin is None:
            raise click.UsageError("--map needs --plugin.")
        changes = [] if self.plugin is None else plugin_changes(self.plugin, self.maps, chains)
        for name, file in pairs("--clients", "CHAIN=FILE", self.clients):
            from edgectl._internal.build import subscribers  # slow to import

            chain = find_chain(name, chains)
            edit = subscribers.edit(subscribers.read(Path(file)), chain)
            changes.append({"clients": {"chain": full_name(chain), "edit": edit}})
        return changes

    def build(
        self, paths: Sequence[Path], *, sanitize: bool, debug: bool, bind: str | None
    ) -> list[BuiltChain]:
        """Builds each chain if need be, and gathers its secrets. `bind` is from `place`."""
        secret_files = paths_of_secrets(self.secret_files)
        bundles = [
            bundle_for(path, sanitize=sanitize, debug=debug, secret_files=secret_files)
            for path in paths
        ]
        chains = []
        needs = []
        for number, bundle in enumerate(bundles):
            chain: dict[str, Any] = daemon.describe(bundle.path) | {"number": number}
            chains.append(chain)
            needs.append(
                chain_secrets.Needs(
                    tenant=chain["tenant"],
                    chain=chain["name"],
                    names=chain["secrets"],
                    addresses=chain["addresses"],
                    files=bundle.chain_files,
                    manifest=chain,
                )
            )
        roles = {full_name(chain): chain_calls.role_of(chain) for chain in chains}
        for warning in chain_calls.warnings(roles, absent="is not among the chains given"):
            click.echo(f"warning: {warning}", err=True)
        addresses = binding.addresses(bind) if bind else []
        bound = [str(address) for address in addresses if not address.is_unspecified]
        all_secrets = chain_secrets.gather(needs, self.secret_files, bound)
        return [
            BuiltChain(bundle.path, chain, secrets)
            for bundle, chain, secrets in zip(bundles, chains, all_secrets, strict=True)
        ]

    def rules(self, chains: list[dict[str, Any]]) -> dict[str, Any]:
        """`edged`'s options for what applies to all chains."""
        return {
            "quotas": self.quotas and daemon.descriptor(_quotas(self.quotas, chains)),
            "before": self.before and bundle_for(self.before).path,
            "after": self.after and bundle_for(self.after).path,
            "cache": places.cache(),
        }

    def arguments(
        self, paths: Sequence[Path], *, sanitize: bool = False, debug: bool = False, **more: Any
    ) -> list[str]:
        """Builds the chains, and returns `edged`'s arguments. `more` are further options.

        Some arguments are descriptors of this process, so `edged` must inherit those.
        """
        built = self.build(paths, sanitize=sanitize, debug=debug, bind=more.get("bind"))
        chains = [each.chain for each in built]
        if debug:
            debugging.print_commands(paths, chains)
        more["secrets"] = daemon.descriptor([each.secrets for each in built])
        more["changes"] = daemon.descriptor(self.changes(chains))
        bundles = [str(each.bundle) for each in built]
        return [*daemon.options(more | self.rules(chains)), "--", *bundles]
