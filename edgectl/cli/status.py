import click

from edgectl import daemon, places
from edgectl.cli.shared import json_option, print_json, print_table, show_drops

_COLUMNS = {
    "ISOLATION": "isolation",
    "INSTANCES": "instances",
    "PARKED": "parked",
    "WARM": "warm",
    "STARTED": "started",
    "CRASHED": "crashed",
    "IN": "messages_in",
    "OUT": "messages_out",
}


@click.command("status")
@json_option
def command(as_json: bool) -> None:
    """Show the running host's chains and counters.

    Example: edgectl status --json
    """
    status = daemon.get(places.runtime(), "/v1/status")
    if as_json:
        print_json(status)
        return
    rows: list[list[object]] = [["CHAIN", "LISTEN", *_COLUMNS, "DROPS"]]
    for chain in status["chains"]:
        name, listen = (
            f"{chain['tenant']}/{chain['name']}",
            ",".join(chain["listen"]) or "(middlebox)",
        )
        rows.append([name, listen, *map(chain.get, _COLUMNS.values()), show_drops(chain["drops"])])
    print_table(rows)
    click.echo(f"\npid {status['pid']}, workers {status['workers']}, ", nl=False)
    click.echo(f"drops at the gateway: {show_drops(status['drops'])}")
    if status["ports"]:
        click.echo(f"ports: {', '.join(status['ports'])}")
    if status["plugin"]:
        click.echo(f"plugin: {status['plugin']['name']}")
