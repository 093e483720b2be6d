"""`edgectl device`: registers devices with a host's hub, and queues requests for them there."""

import base64
import json
import math
import os
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from edgectl._internal.cli import procedures, target
from edgectl._internal.cli.cap import read_token
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, combined, json_option, parsed
from edgectl._internal.cli.secret import tenant_option
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.config import fields, units
from edgectl._internal.errors import Mistake, printable

_POLL_SECONDS = 20  # for which the host may hold one long poll

_device_parameters = combined(click.argument("name", callback=parsed(fields.name)), tenant_option)


def _route(api: Api, tenant: str | None, name: str) -> str:
    tenant = tenant or api.get("/v1/self")["tenant"] or "default"
    return f"/v1/devices/{quote(tenant, safe='', errors='replace')}/{name}"


@click.group("device")
def command() -> None:
    """Reach devices through a hub. It keeps their requests while they sleep.

    Example: edgectl device call greenhouse Water '{"ml": 50}'
    """


@command.command("add")
@_device_parameters
@click.argument("service", metavar="CHAIN|FILE.proto", type=PATH)
@click.argument("capability", metavar="TOKEN")
@click.option("--address", metavar="ADDRESS:PORT", help="Where it listens, if it does not sleep.")
@click.option("--read", metavar="PROCEDURE", help="Call this for readings.")
@click.option(
    "--every",
    metavar="TIME",
    callback=parsed(units.duration_ns),
    help="Between readings.  [default: each poll, or 1m with --address]",
)
@json_option
@target.host_options
def add(
    api: Api,
    name: str,
    tenant: str | None,
    service: Path,
    capability: str,
    every: int | None,
    as_json: bool,
    **settings: str | None,
) -> None:
    """Register a device, or change one. TOKEN is from `edgectl cap mint`.

    Example: edgectl device add greenhouse chains/sensor.yaml sensor.cap
    """
    body = {
        "descriptor": base64.b64encode(procedures.read_service(service).descriptor).decode(),
        "token": read_token(capability).text(),
        "every_ns": every,
    }
    added = api.call("PUT", _route(api, tenant, name), body | settings)
    if as_json:
        print_json(added)
    else:
        click.echo(f"device {added['tenant']}/{name} offers {' '.join(added['procedures'])}")


@command.command("list")
@json_option
@target.host_options
def list_all(api: Api, as_json: bool) -> None:
    """Show the devices, and how many requests wait for each.

    Example: edgectl device list --json
    """
    devices = api.get("/v1/devices")
    if as_json:
        print_json(devices)
        return
    rows = [["DEVICE", "ID", "ADDRESS", "QUEUED", "LAST HEARD", "PROBLEM"]]
    for device in devices:
        rows.append(
            [
                f"{device['tenant']}/{device['name']}",
                device["id"],
                device["address"] or "(polls)",
                device["queued"],
                device["last_heard"] or "-",
                device["problem"] or "",
            ]
        )
    print_table(rows)


@command.command("remove")
@_device_parameters
@target.host_options
def remove(api: Api, name: str, tenant: str | None) -> None:
    """Forget a device, its log and the requests that wait for it.

    Example: edgectl device remove greenhouse
    """
    dropped = api.call("DELETE", _route(api, tenant, name))["dropped"]
    message = f"device {name} is removed"
    if dropped:
        message += f"; requests dropped: {dropped}"
    click.echo(message)


@command.command("call")
@_device_parameters
@click.argument("procedure")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--key", help="With the same key again, it is the same request.")
@click.option(
    "--wait",
    metavar="TIME",
    default="1m",
    show_default=True,
    callback=parsed(units.duration_ns),
    help="For the answer. 0s only queues it.",
)
@json_option
@target.host_options
def call(
    api: Api,
    name: str,
    tenant: str | None,
    procedure: str,
    arguments: str,
    key: str | None,
    wait: int,
    as_json: bool,
) -> None:
    """Queue a request, and print its result. JSON - is standard input.

    Example: edgectl device call greenhouse Water '{"ml": 50}'
    """
    route = _route(api, tenant, name)
    deadline = time.monotonic() + wait / units.SECOND
    path = f"{route}/call/{quote(procedure, safe='', errors='replace')}"
    entry = api.call("POST", path, procedures.read_json(arguments), key=key and os.fsencode(key))
    number = entry["request"]
    still_queued = (
        f"Request {number} stays queued. `edgectl device log {name}` will show its answer."
    )
    try:
        while "outcome" not in entry and (left := deadline - time.monotonic()) > 0:
            seconds = min(math.ceil(left), _POLL_SECONDS)
            entry = api.get(f"{route}/requests/{number}", wait=seconds)
    except (Mistake, KeyboardInterrupt) as error:
        is_gone = isinstance(error, Refused) and error.status == HTTPStatus.NOT_FOUND
        if not is_gone:
            click.echo(still_queued, err=True)
        raise
    if as_json:
        print_json(entry)
    elif "result" in entry:
        print_json(entry["result"])
    elif not (wait or "outcome" in entry):
        click.echo(f"request {number} is queued")
    if "error" in entry:
        raise Mistake(f"{entry['outcome']}: {entry['error']}")
    if wait and "outcome" not in entry:
        raise Mistake(f"no answer in {units.show_duration(wait)}", fix=still_queued)


def _log_line(entry: dict[str, Any]) -> str:
    kind = f"answer to {entry['request']}" if entry["kind"] == "answer" else entry["kind"]
    if "error" in entry:
        content = f"{entry['outcome']}: {entry['error']}"
    else:
        content = json.dumps(entry.get("result", entry.get("arguments")), ensure_ascii=False)
    line = f"{entry['sequence']} {entry['time']} {kind} {entry['procedure']} {content}"
    return printable(line.replace("\n", "\\n"))


@command.command("log")
@_device_parameters
@click.option("--after", type=click.IntRange(0), default=0, help="Only entries after this one.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new entries.")
@json_option
@target.host_options
def log(api: Api, name: str, tenant: str | None, after: int, follow: bool, as_json: bool) -> None:
    """Show a device's requests, answers and readings.

    Example: edgectl device log greenhouse --follow
    """
    route = f"{_route(api, tenant, name)}/log"
    wait = _POLL_SECONDS if follow else 0
    while (entries := api.get(route, after=after, wait=wait)) or follow:
        for entry in entries:
            click.echo(json.dumps(entry) if as_json else _log_line(entry))
            after = entry["sequence"]
