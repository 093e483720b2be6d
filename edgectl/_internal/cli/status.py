"""`edgectl status`: shows the chains of a host or a host pool, or one deployment in detail.

A status has `chains`, the counters of what is being served. From `edgectl serve` it also has
`deployments`, the chains in the store, with their revisions and hosts.
"""

import datetime
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import click

from edgectl._internal.cli import rollout, target
from edgectl._internal.cli.certificates import print_certificates
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.output import print_json, print_table, show_drops
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.daemon_protocol import PARTITIONS, RESPONSE_COUNTERS
from edgectl._internal.errors import printable

Row = dict[str, Any]

_SHORT_DIGEST = len("sha256:") + 12
# The heading of each counter's column, and the counter's key.
_COLUMNS = {
    "INSTANCES": "instances",
    "PARKED": "parked",
    "WARM": "warm",
    "STARTED": "started",
    "CRASHED": "crashed",
    "IN": "messages_in",
    "OUT": "messages_out",
}


def _listen(chain: Row) -> str:
    return ",".join(chain["listen"]) or ("(middlebox)" if chain["matches"] else "(internal)")


def _cells(rows: list[Row]) -> list[object]:
    """The cells for one chain, summed over `rows`: its status on each host that serves it."""
    listen = dict.fromkeys(map(_listen, rows))
    drops = Counter[str]()
    for row in rows:
        drops.update({reason: count for reason, count in row["drops"].items() if count})
    return [
        " ".join(listen) or "-",
        ",".join(sorted({row["isolation"] for row in rows})) or "-",
        *(sum(row[key] for row in rows) for key in _COLUMNS.values()),
        show_drops(drops),
    ]


def _print_chains(chains: list[Row], deployments: list[Row] | None) -> None:
    served = defaultdict(list)
    for chain in chains:
        served[full_name(chain)].append(chain)
    header: list[object] = ["LISTEN", "ISOLATION", *_COLUMNS, "DROPS"]
    if deployments is None:
        print_table([["CHAIN", *header], *([name, *_cells(served[name])] for name in served)])
        return
    rows = [["CHAIN", "REVISION", "STATE", "HOSTS", *header]]
    for deployment in deployments:
        name = full_name(deployment)
        ready = [host for host in deployment["hosts"].values() if host["state"] == "ready"]
        hosts = f"{len(ready)}/{deployment['wanted']}"
        counters = _cells(served.pop(name, []))
        rows.append([name, deployment["revision"] or "-", deployment["state"], hosts, *counters])
    # What is left is served, but is not in the store.
    rows += [[name, "-", "local", "-", *_cells(served[name])] for name in served]
    print_table(rows)


def _print_http(chains: list[Row]) -> None:
    """Prints a table of the chains that have given HTTP responses, or keep an access log."""
    keys = [*RESPONSE_COUNTERS.values(), "access_lines_lost"]
    served = defaultdict(list)
    for chain in chains:  # a host of release 0.1.0 has none of these keys
        if chain.get("access_log") or any(chain.get(key) for key in keys):
            served[full_name(chain)].append(chain)
    rows: list[list[object]] = [
        ["HTTP", *map(str.upper, RESPONSE_COUNTERS), "UNLOGGED", "ACCESS LOG"]
    ]
    for name, on_hosts in served.items():
        counts = [sum(chain[key] for chain in on_hosts) for key in keys]
        paths = sorted({printable(chain["access_log"] or "-") for chain in on_hosts})
        rows.append([name, *counts, " ".join(paths)])
    if served:
        click.echo()
        print_table(rows)


def _print_partitions(deployments: list[Row]) -> None:
    """Prints how many partitions of each per-key chain each host of a host pool owns."""
    rows = [["KEYS", "PARTITIONS BY OWNER"]]
    for deployment in deployments:
        if (counts := deployment.get("partitions")) is not None:
            shares = [f"{host}={count}" for host, count in counts.items()]
            if unowned := PARTITIONS - sum(counts.values()):
                shares.append(f"({unowned} without an owner)")
            rows.append([full_name(deployment), " ".join(shares)])
    if len(rows) > 1:
        click.echo()
        print_table(rows)


def _warn_of_held_keys(chains: list[Row]) -> None:
    """Names the chains that are not keyless. A host of 0.1.0 does not say."""
    for name in sorted({full_name(chain) for chain in chains if chain.get("keyless") is False}):
        warning = f"warning: {name} is not keyless: each of its instances holds a TLS private key"
        fix = "Build it again, without `keyless: false`, and give the key to no other stage."
        click.echo(printable(f"{warning}\n  {fix}"), err=True)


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
    for entry in chain["history"]:
        outcome = entry["outcome"]
        if entry["error"]:
            outcome = printable(f"failed {entry['error']}").splitlines()[0]
        digest = entry["digest"][:_SHORT_DIGEST]
        rows.append([entry["revision"], entry["time"], entry["by"], digest, outcome])
    print_table(rows)


def _warn_of_expiry(api: Api, deployments: list[Row]) -> None:
    """Warns of expiring certificates in these chains' secrets, where the caller may list them."""
    names = {full_name(deployment) for deployment in deployments}
    secrets = []
    for tenant in sorted({deployment["tenant"] for deployment in deployments}):
        with suppress(Refused):
            secrets += api.get(f"/v1/secrets/{tenant}")
    for secret in secrets:
        if secret.get("expires") and (users := sorted(names.intersection(secret["chains"]))):
            from edgectl._internal.credentials import expiry  # slow to import

            end = datetime.datetime.fromisoformat(secret["expires"])
            certificate = f"the certificate in secret `{secret['name']}`"
            expiry.warn_of_end(", ".join(users), certificate, end)


@click.command("status")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@json_option
@target.options
def command(api: Api, name: str | None, as_json: bool) -> None:
    """Show the chains and their counters. With CHAIN, a deployed one's hosts and history.

    Example: edgectl status --json
    """
    if name is not None:
        name = full_name(find_chain(name, api.get("/v1/chains")))
        deployment = api.get(f"/v1/chains/{name}")
        if as_json:
            print_json(deployment)
        else:
            _print_deployment(deployment)
            _print_partitions([deployment])
            print_certificates([deployment])
            _warn_of_expiry(api, [deployment])
        return
    errors: dict[str, str] = {}
    if api.is_pool:
        answers, errors = target.on_each(api, lambda host: host.get("/v1/status", deployments=0))
        chains = target.merge_rows({host: answer["chains"] for host, answer in answers.items()})
        status = {"deployments": api.get("/v1/chains"), "chains": chains, "unreachable": errors}
    else:
        status = api.status()
    if as_json:
        print_json(status)
    else:
        _print_chains(status["chains"], status.get("deployments"))
        _print_http(status["chains"])
        _print_partitions(status.get("deployments") or [])
        print_certificates(status.get("deployments") or [])
        _print_host(status)
        _warn_of_held_keys(status["chains"])
        _warn_of_expiry(api, status.get("deployments") or [])
    target.warn_of(errors)
    raise SystemExit(1 if errors else 0)
