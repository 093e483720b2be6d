import json
import time

import click

from edgectl import daemon, places
from edgectl.cli.shared import json_option
from edgectl.errors import Mistake, shown, suggest


@click.command("logs")
@click.argument("name", metavar="[CHAIN]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new records.")
@json_option
def command(name: str | None, follow: bool, as_json: bool) -> None:
    """Show what stages logged, and their crashes. CHAIN is NAME or TENANT/NAME.

    Example: edgectl logs counter --follow
    """
    folder = places.runtime()
    chains = daemon.get(folder, "/v1/status")["chains"]
    known = [n for chain in chains for n in (chain["name"], f"{chain['tenant']}/{chain['name']}")]
    if name is not None and name not in known:
        raise Mistake(f"no chain {shown(name)} is running", fix=suggest(name, known))
    after = 0
    while True:
        for record in daemon.get(folder, f"/v1/logs?after={after}"):
            after = record["sequence"]
            if name in (None, record["chain"], f"{record['tenant']}/{record['chain']}"):
                click.echo(json.dumps(record) if as_json else record["text"])
        if not follow:
            return
        time.sleep(0.2)
