"""`edgectl flows`: lists the flows that `monitor` stages have counted on a host or host pool."""

import ipaddress
import socket
from typing import Any

import click

from edgectl._internal.cli import target
from edgectl._internal.cli.chain_names import find_chain
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api
from edgectl._internal.config import traffic
from edgectl._internal.errors import Mistake

_PROTOCOL_NAMES = {
    number: name for name, numbers in traffic.PROTOCOLS.items() for number in numbers
}
_COUNTS = ["packets_up", "bytes_up", "packets_down", "bytes_down"]


def _endpoint(flow: dict[str, Any], end: str) -> str:
    """The address of a flow's `client` or `remote` end, with its port if it has one."""
    address, port = flow[end], flow[f"{end}_port"]
    if flow["protocol"] not in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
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
        flows = target.merge_rows(answers)
        target.warn_of(errors)
    else:
        flows = api.get("/v1/flows")
    if name is not None:
        chain = find_chain(name, api.get("/v1/chains") if api.is_pool else api.status()["chains"])
        flows = [
            flow
            for flow in flows
            if (flow["tenant"], flow["chain"]) == (chain["tenant"], chain["name"])
        ]
    if client is not None:
        try:
            prefix = traffic.prefix(client)
        except ValueError as error:
            raise Mistake.of(error, "--client") from None
        flows = [flow for flow in flows if ipaddress.ip_address(flow["client"]) in prefix]
    flows.sort(key=lambda flow: -flow["bytes_up"] - flow["bytes_down"])
    if as_json:
        print_json(flows)
        return
    rows = [["CHAIN", "GROUP", "PROTO", "CLIENT", "REMOTE", *(key.upper() for key in _COUNTS)]]
    for flow in flows:
        rows.append(
            [
                f"{flow['tenant']}/{flow['chain']}",
                flow["group"],
                _PROTOCOL_NAMES.get(flow["protocol"], flow["protocol"]),
                _endpoint(flow, "client"),
                _endpoint(flow, "remote"),
                *(flow[key] for key in _COUNTS),
            ]
        )
    print_table(rows)
