import ipaddress
from typing import Any

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import find_chain
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api
from edgectl._internal.config import traffic
from edgectl._internal.errors import Mistake

_NAMES = {number: name for name, numbers in traffic.PROTOCOLS.items() for number in numbers}
_COUNTS = ["packets_up", "bytes_up", "packets_down", "bytes_down"]


def _end(flow: dict[str, Any], end: str) -> str:
    address, port = flow[end], flow[f"{end}_port"]
    if flow["protocol"] not in (6, 17):
        return str(address)
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@click.command("flows")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@click.option("--client", metavar="PREFIX", help="Only these clients' flows.")
@json_option
@target.options
def command(api: Api, name: str | None, client: str | None, as_json: bool) -> None:
    """Show the flows that `monitor` has counted, the largest first.

    Example: edgectl flows firewall --client 198.18.0.16/28
    """
    if api.is_pool:
        answers, errors = target.on_each(api, lambda host: host.get("/v1/flows"))
        flows = [it | {"host": host} for host, own in answers.items() for it in own]
        target.warn_of(errors)
    else:
        flows = api.get("/v1/flows")
    if name is not None:
        chain = find_chain(name, api.get("/v1/chains") if api.is_pool else api.status()["chains"])
        flows = [
            it for it in flows if (it["tenant"], it["chain"]) == (chain["tenant"], chain["name"])
        ]
    if client is not None:
        try:
            prefix = traffic.prefix(client)
        except ValueError as error:
            raise Mistake.of(error, "--client") from None
        flows = [it for it in flows if ipaddress.ip_address(it["client"]) in prefix]
    flows.sort(key=lambda it: -it["bytes_up"] - it["bytes_down"])
    if as_json:
        print_json(flows)
        return
    rows = [["CHAIN", "GROUP", "PROTO", "CLIENT", "REMOTE", *(it.upper() for it in _COUNTS)]]
    for it in flows:
        start = [
            f"{it['tenant']}/{it['chain']}",
            it["group"],
            _NAMES.get(it["protocol"], it["protocol"]),
        ]
        rows.append(
            [*start, _end(it, "client"), _end(it, "remote"), *(it[count] for count in _COUNTS)]
        )
    print_table(rows)
