"""Requests a rollout and follows it to its end, for `deploy`, `rollback` and `secret`."""

import time
from http import HTTPStatus
from typing import Any, NamedTuple

import click

from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import combined, json_option
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, printable

Row = dict[str, Any]

_MAX_BUSY_SECONDS = 600  # to wait for another rollout to end
_MAX_OUTAGE_SECONDS = 20  # to go on following while the host pool's store is unavailable
_RETRY_SECONDS = 0.5


options = combined(
    click.option("--dry-run", is_flag=True, help="Only show what would change."), json_option
)


class _HostProgress(NamedTuple):
    revision: int | None
    state: str


def show_policy(policy: Row) -> dict[str, object]:
    """A deployment's policy as text, by the names of `edgectl deploy`'s options."""
    return {
        "replicas": policy["replicas"] or "all",
        "labels": ",".join(map("=".join, sorted(policy["labels"].items()))) or "any",
        "batch": policy["batch"] or "a quarter",
        "drain": units.show_duration(policy["drain_ns"]),
        "watch": units.show_duration(policy["watch_ns"]),
    }


def print_hosts(chain: Row) -> None:
    rows = [["HOST", "REVISION", "STATE", ""]]
    for name, host in sorted(chain["hosts"].items()):
        note = printable(host["error"] or " ").splitlines()[0]
        rows.append([name, host["revision"] or "-", host["state"], note])
    print_table(rows)


def request_plan(api: Api, method: str, route: str, body: object) -> Row:
    """Sends the request, and returns the host's plan. Retries while another rollout is running."""
    deadline = time.monotonic() + _MAX_BUSY_SECONDS
    has_told_user = False
    while True:
        try:
            return dict(api.call(method, route, body))
        except Refused as refusal:
            if refusal.status != HTTPStatus.LOCKED or time.monotonic() > deadline:
                raise
            if not has_told_user:
                click.echo(f"waiting: {refusal.message.removeprefix('error: ')}", err=True)
                has_told_user = True
            time.sleep(_RETRY_SECONDS)


def _follow(api: Api, name: str, revision: int) -> Row:
    """Prints each host's progress until the rollout ends. Returns the chain's last state."""
    tag = None  # with the last answer's tag, the host holds the request until something changes
    seen: dict[str, _HostProgress] = {}
    answered_at = time.monotonic()
    while True:
        try:
            chain: Row = api.get(f"/v1/chains/{name}", after=tag)
        except Refused as refusal:
            has_waited_enough = time.monotonic() > answered_at + _MAX_OUTAGE_SECONDS
            if refusal.status != HTTPStatus.SERVICE_UNAVAILABLE or has_waited_enough:
                raise
            time.sleep(_RETRY_SECONDS)
            continue
        tag = chain["tag"]
        answered_at = time.monotonic()
        for host_name, host in sorted(chain["hosts"].items()):
            progress = _HostProgress(host["revision"], host["state"])
            if host_name in seen:
                is_news = progress != seen[host_name]
            else:  # a host that is first seen at another revision has not done anything yet
                is_news = progress.revision == revision
            if is_news:
                click.echo(f"{host_name}: revision {progress.revision} {progress.state}", err=True)
            seen[host_name] = progress
        # Once the revision is no longer the target, wait for the hosts to settle, unless another
        # rollout has begun.
        has_settled = all(host["state"] != "starting" for host in chain["hosts"].values())
        if chain["target"] != revision and (has_settled or chain["target"]):
            return chain


def _ready_hosts(chain: Row) -> list[str]:
    return sorted(name for name, host in chain["hosts"].items() if host["state"] == "ready")


def _problem(name: str, revision: int, chain: Row) -> str | None:
    """Why a finished rollout failed or missed some hosts. None if it succeeded."""
    record = next((entry for entry in chain["history"] if entry["revision"] == revision), None)
    if record and record["error"]:
        stays = f"Revision {chain['revision']} stays." if chain["revision"] else "Nothing serves."
        return f"revision {revision} of {name} failed {record['error']}\n{stays}"
    if chain["state"] != "degraded":
        return None
    ready = _ready_hosts(chain)
    missed = [
        f"Not reached: {host_name} ({host['error'] or host['state']})"
        for host_name, host in sorted(chain["hosts"].items())
        if host["state"] != "ready"
    ]
    summary = f"revision {revision} of {name} reached {len(ready)} of {chain['wanted']} hosts"
    outlook = "It goes to more as they come back, join or get room."
    return "\n".join([f"{summary}: {', '.join(ready) or 'none'}", *missed, outlook])


def request_and_follow(
    api: Api, method: str, route: str, body: object, *, dry_run: bool, as_json: bool
) -> None:
    """Sends a request that starts rollouts, and follows them."""
    follow_plan(api, request_plan(api, method, route, body), dry_run=dry_run, as_json=as_json)


def follow_plan(api: Api, plan: Row, *, dry_run: bool, as_json: bool) -> None:
    """Prints a host's plan, and follows each chain's rollout.

    Raises a Mistake unless each of those chains ends up live on all of its hosts.
    """
    problems = []

    def say(text: str) -> None:
        click.echo(printable(text), err=as_json)  # with --json, standard output has only JSON

    for note in plan["notes"]:
        say(note)
    for planned in plan["chains"]:
        name, revision = planned["chain"], planned["revision"]
        say(f"{name}: {'; '.join(planned['changes']) or 'nothing changes'}")
        if dry_run:
            say(f"{name}: revision {revision} would be on {', '.join(planned['hosts'])}")
            continue
        try:
            chain = _follow(api, name, revision)
        except KeyboardInterrupt:
            fix = f"`edgectl status {name}` shows it, and `edgectl rollback {name}` stops it."
            raise Mistake("interrupted, but the rollout goes on", fix=fix) from None
        problem = _problem(name, revision, chain)
        planned |= {"result": chain, "error": problem}
        if problem:
            problems.append(problem)
        else:
            say(f"{name}: revision {revision} is live on {', '.join(_ready_hosts(chain))}")
    if as_json:
        print_json(plan)
    if problems:
        raise Mistake("\n".join(problems))
