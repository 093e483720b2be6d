import datetime
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import click

from edgectl._internal.cli import rollout, target
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.output import print_json, print_table, show_drops
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.errors import printable

Row = dict[str, Any]

_COLUMNS = {
    "INSTANCES": "instances",
    "PARKED": "parked",
    "WARM": "warm",
    "STARTED": "started",
    "CRASHED": "crashed",
    "IN": "messages_in",
    "OUT": "messages_out",
}


def _cells(rows: list[Row]) -> list[object]:
    """Of one chain on all these hosts."""
    listen = {",".join(it["listen"]) or "(middlebox)": None for it in rows}
    drops = Counter[str]()
    for it in rows:
        drops.update({reason: count for reason, count in it["drops"].items() if count})
    return [
        " ".join(listen) or "-",
        ",".join(sorted({it["isolation"] for it in rows})) or "-",
        *(sum(it[key] for it in rows) for key in _COLUMNS.values()),
        show_drops(drops),
    ]


def _print_chains(chains: list[Row], deployments: list[Row] | None) -> None:
    served = defaultdict(list)
    for chain in chains:
        served[full_name(chain)].append(chain)
    header: list[object] = ["LISTEN", "ISOLATION", *_COLUMNS, "DROPS"]
    if deployments is None:
        print_table([["CHAIN", *header], *([name, *_cells(it)] for name, it in served.items())])
        return
    rows = [["CHAIN", "REVISION", "STATE", "HOSTS", *header]]
    for it in deployments:
        ready = sum(host["state"] == "ready" for host in it["hosts"].values())
        start = [full_name(it), it["revision"] or "-", it["state"], f"{ready}/{it['wanted']}"]
        rows.append([*start, *_cells(served.pop(full_name(it), []))])
    rows += [[name, "-", "local", "-", *_cells(it)] for name, it in served.items()]
    print_table(rows)


def _print_host(status: Row) -> None:
    if "pid" in status:
        click.echo(f"\npid {status['pid']}, workers {status['workers']}, ", nl=False)
        click.echo(f"drops at the gateway: {show_drops(status['drops'])}")
    if status.get("ports"):
        click.echo(f"ports: {', '.join(status['ports'])}")
    if status.get("plugin"):
        click.echo(f"plugin: {status['plugin']['name']}")
    if status.get("problem"):
        click.echo(printable(f"warning: {status['problem']}"), err=True)


def _print_deployment(chain: Row) -> None:
    click.echo(f"{full_name(chain)}: {chain['state']}\n")
    if chain["policy"]:
        print_table([["SETTING", "VALUE"], *rollout.show_policy(chain["policy"]).items()])
        click.echo()
        rollout.print_hosts(chain)
        click.echo()
    rows = [["REVISION", "TIME", "BY", "DIGEST", "OUTCOME"]]
    for it in chain["history"]:
        outcome = (
            printable(f"failed {it['error']}").splitlines()[0] if it["error"] else it["outcome"]
        )
        rows.append([it["revision"], it["time"], it["by"], it["digest"][:19], outcome])
    print_table(rows)


def _warn_of_expiry(api: Api, deployments: list[Row]) -> None:
    """Of the certificates among these chains' secrets, as far as the caller may list those."""
    names, listed = {full_name(it) for it in deployments}, []
    for tenant in sorted({it["tenant"] for it in deployments}):
        with suppress(Refused):
            listed += api.get(f"/v1/secrets/{tenant}")
    for it in listed:
        if it.get("expires") and (users := sorted(names.intersection(it["chains"]))):
            from edgectl._internal.credentials import expiry  # slow to import

            end = datetime.datetime.fromisoformat(it["expires"])
            expiry.warn_of_end(", ".join(users), f"the certificate in secret `{it['name']}`", end)


@click.command("status")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@json_option
@target.options
def command(api: Api, name: str | None, as_json: bool) -> None:
    """Show the chains and their counters. With CHAIN, a deployed one's hosts and history.

    Example: edgectl status --json
    """
    if name is not None:
        chain = api.get(f"/v1/chains/{full_name(find_chain(name, api.get('/v1/chains')))}")
        (print_json if as_json else _print_deployment)(chain)
        _warn_of_expiry(api, [] if as_json else [chain])
        return
    errors: dict[str, str] = {}
    if api.is_pool:
        answers, errors = target.on_each(api, lambda it: it.get("/v1/status", deployments=0))
        chains = [it | {"host": host} for host, own in answers.items() for it in own["chains"]]
        status = {"deployments": api.get("/v1/chains"), "chains": chains, "unreachable": errors}
    else:
        status = api.status()
    if as_json:
        print_json(status)
    else:
        _print_chains(status["chains"], status.get("deployments"))
        _print_host(status)
        _warn_of_expiry(api, status.get("deployments") or [])
    target.warn_of(errors)
    raise SystemExit(bool(errors))
