"""`edgectl hosts`: lists the hosts of a host pool, and drains, resumes or forgets one."""

import time
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import duration_or_zero, json_option, parsed
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, printable

Row = dict[str, Any]

_POLL_SECONDS = 0.2


def _await_drain(api: Api, name: str, drain_id: str, seconds: float) -> Row:
    """Waits until the host has tried to move everything. Returns its report."""
    deadline = time.monotonic() + seconds
    has_seen_drain = False
    while True:
        try:
            host = next((row for row in api.get("/v1/hosts") if row["name"] == name), None)
        except Refused as refusal:
            if refusal.status != HTTPStatus.SERVICE_UNAVAILABLE or time.monotonic() > deadline:
                raise
        else:
            if not host or host["state"] == "lost":
                fix = "Other hosts take over the keys that it still had, without their instances."
                raise Mistake(f"host {name} was lost during its drain", fix=fix)
            drain: Row | None = host.get("drain")
            if drain and drain["id"] == drain_id:
                has_seen_drain = True
                if drain["is_settled"]:
                    return drain
            elif has_seen_drain:  # the host that is asked may be a moment behind at first
                raise Mistake(f"another command has resumed {name}, or drained it anew")
        if time.monotonic() > deadline:
            fix = "It goes on. `edgectl status` shows a rollout that it may be waiting for."
            raise Mistake(f"the drain of {name} has not finished yet", fix=fix)
        time.sleep(_POLL_SECONDS)


def _print_report(name: str, drain: Row, *, as_json: bool) -> None:
    count = units.show_count
    moved = f"{count(drain['partitions'], 'partition')} with {count(drain['keys'], 'instance')}"
    if drain["to"]:
        moved += f", and {count(drain['clients'], 'client')}"
    if drain["longest_pause_ns"]:
        moved += f"; the longest pause was {drain['longest_pause_ns'] / units.MILLISECOND:.1f} ms"
    click.echo(f"{name}: moved {moved}", err=as_json)
    warnings = []
    if drain["uncertain"]:
        warnings.append(f"{count(drain['uncertain'], 'partition')} may have lost their instances")
    if drain["uncertain_clients"]:
        clients = count(drain["uncertain_clients"], "client")
        warnings.append(f"the instances of {clients} may have ended on the way")
    for stayed in drain["stayed"]:
        what = count(stayed["clients"], "instance")
        if stayed["partitions"]:
            what = count(stayed["partitions"], "partition")
        warnings.append(f"{what} of {stayed['chain']} stayed on {name}: {stayed['reason']}")
    if drain["stayed_omitted"]:
        warnings.append(f"more has stayed, for {count(drain['stayed_omitted'], 'more reason')}")
    for warning in warnings:
        click.echo(printable(f"warning: {warning}"), err=True)


def _print_hosts(hosts: list[Row]) -> None:
    rows = [["HOST", "STATE", "CHAINS", "PARTITIONS", "FREE", "ARCH", "ISOLATIONS", "LABELS"]]
    for host in hosts:
        free = "-" if host["free_memory"] is None else units.show_size(host["free_memory"])
        labels = ",".join(map("=".join, sorted(host["labels"].items())))
        isolations = ",".join(host["isolations"])
        counts = host["chains"], host.get("partitions", 0)  # release 0.1.0 has no partitions
        rows.append([host["name"], host["state"], *counts, free, host["arch"], isolations, labels])
    print_table(rows)


@click.command("hosts")
@click.argument("action", type=click.Choice(["list", "drain", "resume", "forget"]), default="list")
@click.argument("name", metavar="[HOST]", required=False)
@click.option("--to", metavar="HOST", help="With drain: move keys and per-client instances there.")
@click.option(
    "--wait",
    metavar="DURATION",
    default="10m",
    show_default=True,
    callback=parsed(duration_or_zero),
    help="With drain: how long to wait for the moves. 0 does not wait.",
)
@json_option
@target.options
def command(
    api: Api, action: str, name: str | None, to: str | None, wait: int, as_json: bool
) -> None:
    """List the hosts, or drain, resume or forget one. Forget only one that is gone for good.

    A draining host fails its health check. Its chains move to others where they can, and so do its
    keys, with their running instances.

    Example: edgectl hosts drain edge2 --to edge3
    """
    if name is None and (action == "forget" or (action != "list" and api.is_pool)):
        raise click.UsageError(f"Name the host to {action}.")
    if to is not None and action != "drain":
        raise click.UsageError("--to is only for `edgectl hosts drain`.")
    if action != "list":
        name = name or api.get("/v1/self")["host"]
        route = f"/v1/hosts/{quote(name, safe='')}"
        if action == "forget":
            api.call("DELETE", route)
        else:
            body = {"draining": action == "drain"} | ({} if to is None else {"to": to})
            if (drain_id := api.call("PATCH", route, body).get("drain")) and wait:
                report = _await_drain(api, name, drain_id, wait / units.SECOND)
                _print_report(name, report, as_json=as_json)
    hosts = api.get("/v1/hosts")
    if as_json:
        print_json(hosts)
    else:
        _print_hosts(hosts)
