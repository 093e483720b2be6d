"""`edgectl deploy`: uploads a chain's bundle and secrets to a host, and follows the rollout."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.build.targets import Target
from edgectl._internal.cli import rollout, target
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.cli.parameters import PATH, arch_option, duration_or_zero, pairs, parsed
from edgectl._internal.client import uploads
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.config import units
from edgectl._internal.credentials import secrets


def _replicas(word: str) -> int:
    """Parses --replicas. The API has 0 for `all`."""
    if word.strip().lower() == "all":
        return 0
    if not (count := units.count(word)):
        raise ValueError("it must be 1 or more, or `all`\n`edgectl remove` takes a chain away")
    return count


def _warn_of_expiry(
    manifest: dict[str, Any], values: dict[str, str], files: dict[str, Path]
) -> None:
    from edgectl._internal.credentials import expiry  # slow to import
    from edgectl._internal.credentials.tls_secrets import TlsSecrets

    expiry.warn(TlsSecrets.of(manifest, values, files).certificates())


def _keeps_access_log(manifest: dict[str, Any]) -> bool:
    stages = (stage for group in manifest["groups"] for stage in group["stages"])
    return any(it["built_in"] and it["settings"].get("access_log") == "true" for it in stages)


def _send(api: Api, route: str, request: dict[str, Any], bundle: Path, digest: str) -> rollout.Row:
    """Uploads what the host lacks of the bundle, and returns the host's plan."""
    if partial := uploads.partial(api, route, request, bundle, digest):
        sent, total = map(units.show_size, (partial.sent, bundle.stat().st_size))
        click.echo(f"sending {sent} of {total}; the host has the rest", err=True)
        try:
            return rollout.request_plan(api, "PUT", route, partial.body)
        except Refused as refusal:
            # A blob may have gone since the host listed it, or another host may have answered. A
            # host of release 0.1.0 refuses the key `partial`.
            is_old = refusal.message.startswith("error: partial: ")
            if refusal.status != HTTPStatus.CONFLICT and not is_old:
                raise
        click.echo(f"sending all {total}, since the host lacks some after all", err=True)
    return rollout.request_plan(api, "PUT", route, uploads.whole(request, bundle, digest))


@click.command("deploy")
@click.argument("path", metavar="CHAIN|BUNDLE", type=PATH)
@click.option(
    "--replicas",
    metavar="N|all",
    callback=parsed(_replicas),
    help="On how many hosts.  [at first: all]",
)
@click.option(
    "--label", "labels", metavar="KEY=VALUE", multiple=True, help="Only on hosts with all of these."
)
@click.option("--any-host", is_flag=True, help="Forget the labels of earlier deploys.")
@click.option(
    "--batch", type=click.IntRange(1), help="Hosts that update at once.  [at first: a quarter]"
)
@click.option(
    "--drain",
    "drain_ns",
    metavar="TIME",
    callback=parsed(duration_or_zero),
    help="How long clients may stay on the old version.  [at first: 5m]",
)
@click.option(
    "--watch",
    "watch_ns",
    metavar="TIME",
    callback=parsed(duration_or_zero),
    help="How long a host watches for crashes and 5xx answers.  [at first: 3s]",
)
@click.option(
    "--secret", "files", metavar="NAME=FILE", multiple=True, help="Store this secret with it."
)
@arch_option
@rollout.options
@target.options
def command(
    api: Api,
    path: Path,
    labels: tuple[str, ...],
    any_host: bool,
    files: tuple[str, ...],
    targets: list[Target],
    dry_run: bool,
    as_json: bool,
    **policy: Any,
) -> None:
    """Build if needed, and roll a chain out. Options stay as the last deploy set them.

    Example: edgectl deploy chains/counter.yaml
    """
    if labels and any_host:
        raise click.UsageError("Give --label or --any-host, not both.")
    label_values = dict(pairs("--label", "KEY=VALUE", labels))
    if len(label_values) < len(set(labels)):
        raise click.UsageError("A host has one value for a label, so give each KEY once.")
    policy["labels"] = label_values if labels or any_host else None
    option_files = {name: Path(file) for name, file in pairs("--secret", "NAME=FILE", files)}
    bundle = bundle_for(path, targets, for_deploy=True, secret_files=option_files.values())
    manifest = daemon.describe(bundle.path)

    # What the request leaves out of the policy stays as the last deploy set it.
    request = {name: value for name, value in policy.items() if value is not None}
    request["secrets"] = {name: secrets.read(name, file) for name, file in option_files.items()}
    request["file_secrets"] = {
        name: secrets.read(name, file)
        for name, file in bundle.chain_files.items()
        if name in manifest["secrets"] and name not in option_files
    }
    request["dry_run"] = dry_run
    all_files = bundle.chain_files | option_files
    if manifest["secrets"]:
        _warn_of_expiry(manifest, request["secrets"] | request["file_secrets"], all_files)
    route = f"/v1/chains/{full_name(manifest)}"
    with secrets.naming_files(all_files):
        plan = _send(api, route, request, bundle.path, manifest["digest"])
        rollout.follow_plan(api, plan, dry_run=dry_run, as_json=as_json)
    if not dry_run and _keeps_access_log(manifest):
        name = full_name(manifest)
        click.echo(f"{name}: `edgectl logs {name} --access` shows its requests", err=True)
