import json
import time
from collections import defaultdict
from typing import Any

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import full_name
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api
from edgectl._internal.errors import Mistake, printable, shown, suggest


def _check_name(api: Api, name: str) -> None:
    status = api.status()
    chains = [*status["chains"], *status.get("deployments", [])]
    known = {word: None for chain in chains for word in (chain["name"], full_name(chain))}
    if name not in known:
        raise Mistake(f"no chain {shown(name)} is running", fix=suggest(name, known) * bool(known))


@click.command("logs")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new records.")
@click.option("--audit", is_flag=True, help="Show who changed what instead.")
@json_option
@target.options
def command(api: Api, name: str | None, follow: bool, audit: bool, as_json: bool) -> None:
    """Show what stages logged, and their crashes. CHAIN is NAME or TENANT/NAME.

    Example: edgectl logs counter --follow
    """
    if name is not None and not audit:
        _check_name(api, name)
    if audit and api.is_pool:
        lost = (it["name"] for it in api.get("/v1/hosts") if it["state"] == "lost")
        target.warn_of(dict.fromkeys(lost, "it is lost, and only it has what it was asked"))
    after: dict[str | None, int] = defaultdict(int)
    silent: dict[str, str] = {}

    def fetch(host: Api) -> list[dict[str, Any]]:
        records = list(host.get("/v1/audit" if audit else "/v1/logs", after=after[host.host]))
        after[host.host] = max((it["sequence"] for it in records), default=after[host.host])
        return records

    while True:
        if api.is_pool:
            answers, errors = target.on_each(api, fetch)
            target.warn_of({host: it for host, it in errors.items() if host not in silent})
            found = (it | {"host": host} for host, own in answers.items() for it in own)
            records, silent = sorted(found, key=lambda it: it["time"]), errors
        else:
            records = fetch(api)
        for it in records:
            if name in (None, it["chain"], f"{it['tenant']}/{it['chain']}"):
                text = f"{it['host']} {it['text']}" if api.is_pool else it["text"]
                click.echo(json.dumps(it) if as_json else printable(text))
        if not follow:
            raise SystemExit(bool(silent))
        time.sleep(1 if api.is_pool else 0.2)
