"""What the commands that start a rollout share: asking for it, and following it to its end."""

import time
from collections.abc import Callable
from typing import Any

import click

from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, printable

Row = dict[str, Any]

_BUSY, _UNAVAILABLE = 423, 503
_PATIENCE = 600  # seconds for another rollout to end
_OUTAGE = 20  # seconds without the pool's store, while following


def options(command: Callable[..., None]) -> Callable[..., None]:
    dry_run = click.option("--dry-run", is_flag=True, help="Only show what would change.")
    return dry_run(json_option(command))


def show_policy(policy: Row) -> dict[str, object]:
    return {
        "replicas": policy["replicas"] or "all",
        "labels": ",".join(map("=".join, sorted(policy["labels"].items()))) or "any",
        "batch": policy["batch"] or "a quarter",
        "drain": units.show_duration(policy["drain_ns"]),
        "watch": units.show_duration(policy["watch_ns"]),
    }


def print_hosts(chain: Row) -> None:
    rows = [["HOST", "REVISION", "STATE", ""]]
    for name, it in sorted(chain["hosts"].items()):
        note = printable(it["error"] or " ").splitlines()[0]
        rows.append([name, it["revision"] or "-", it["state"], note])
    print_table(rows)


def _ask(api: Api, method: str, route: str, body: object) -> Row:
    end, has_said = time.monotonic() + _PATIENCE, False
    while True:
        try:
            return dict(api.call(method, route, body))
        except Refused as refusal:
            if refusal.status != _BUSY or time.monotonic() > end:
                raise
            if not has_said:
                click.echo(f"waiting: {refusal.message.removeprefix('error: ')}", err=True)
            has_said = True
            time.sleep(0.5)


def _follow(api: Api, name: str, revision: int) -> Row:
    """Until that revision has ended one way or the other, and every host has come to rest."""
    tag, seen, answered = None, dict[str, object](), time.monotonic()
    while True:
        try:
            chain: Row = api.get(f"/v1/chains/{name}", after=tag)
        except Refused as refusal:
            if refusal.status != _UNAVAILABLE or time.monotonic() > answered + _OUTAGE:
                raise
            time.sleep(0.5)
            continue
        tag, answered = chain["tag"], time.monotonic()
        for host, it in sorted(chain["hosts"].items()):
            now = (it["revision"], it["state"])
            if seen.get(host, (None if now[0] == revision else now)) != now:
                click.echo(f"{host}: revision {now[0]} {now[1]}", err=True)
            seen[host] = now
        is_at_rest = all(it["state"] != "starting" for it in chain["hosts"].values())
        if chain["target"] != revision and (is_at_rest or chain["target"]):
            return chain


def _problem(name: str, revision: int, chain: Row) -> str | None:
    own = next((it for it in chain["history"] if it["revision"] == revision), None)
    if own and own["error"]:
        stays = f"Revision {chain['revision']} stays." if chain["revision"] else "Nothing serves."
        return f"revision {revision} of {name} failed {own['error']}\n{stays}"
    if chain["state"] != "degraded":
        return None
    ready = sorted(host for host, it in chain["hosts"].items() if it["state"] == "ready")
    missed = [
        f"Not reached: {host} ({it['error'] or it['state']})"
        for host, it in sorted(chain["hosts"].items())
        if it["state"] != "ready"
    ]
    start = f"revision {revision} of {name} reached {len(ready)} of {chain['wanted']} hosts"
    rest = "It goes to more as they come back, join or get room."
    return "\n".join([f"{start}: {', '.join(ready) or 'none'}", *missed, rest])


def carry_out(
    api: Api, method: str, route: str, body: object, dry_run: bool, as_json: bool
) -> None:
    """Exits with an error unless each chain that the request concerns is live on all its hosts."""
    plan, problems = _ask(api, method, route, body), []

    def say(text: str) -> None:
        click.echo(printable(text), err=as_json)

    for note in plan["notes"]:
        say(note)
    for it in plan["chains"]:
        name, revision = it["chain"], it["revision"]
        say(f"{name}: {'; '.join(it['changes']) or 'nothing changes'}")
        if dry_run:
            say(f"{name}: revision {revision} would be on {', '.join(it['hosts'])}")
            continue
        try:
            it["result"] = chain = _follow(api, name, revision)
        except KeyboardInterrupt:
            fix = f"`edgectl status {name}` shows it, and `edgectl rollback {name}` stops it."
            raise Mistake("interrupted, but the rollout goes on", fix=fix) from None
        it["error"] = _problem(name, revision, chain)
        if it["error"]:
            problems.append(it["error"])
        else:
            ready = sorted(host for host, own in chain["hosts"].items() if own["state"] == "ready")
            say(f"{name}: revision {revision} is live on {', '.join(ready)}")
    if as_json:
        print_json(plan)
    if problems:
        raise Mistake("\n".join(problems))
