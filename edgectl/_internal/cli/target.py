"""Which host or pool a command talks to."""

import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from edgectl._internal import places
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.parameters import PATH
from edgectl._internal.client.api import DEFAULT_PORT, Api, Refused
from edgectl._internal.errors import Mistake, shown

Answer = TypeVar("Answer")

_OPTIONS = [
    click.option(
        "--host", metavar="URL", envvar="EDGECTL_HOST", help="Another host than the local one."
    ),
    click.option(
        "--pool",
        metavar="URL,...|local",
        envvar="EDGECTL_POOL",
        help="The pool, through any of these hosts. Not for `top` and `plugin`.",
    ),
    click.option("--token", envvar="EDGECTL_TOKEN", help="For a URL. Better set EDGECTL_TOKEN."),
    click.option(
        "--ca",
        metavar="FILE",
        type=PATH,
        envvar="EDGECTL_CA",
        help="Who signed the host's certificate.",
    ),
]


def _server(url: str) -> tuple[str, int]:
    pattern = r"(?:https://)?(?:\[([0-9a-f:.]+)\]|((?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}))(?::([0-9]{1,5}))?/?"
    found = re.fullmatch(pattern, url.strip().lower())
    if not found or int(found[3] or 0) > 65535:
        fix = f"Write it like https://edge1.example:{DEFAULT_PORT}. A token goes only over TLS."
        raise click.UsageError(f"{shown(url)} is not a host's address. {fix}")
    return found[1] or found[2], int(found[3] or DEFAULT_PORT)


def reach(host: str | None, pool: str | None, token: str | None, ca: Path | None) -> Api:
    if host and pool:
        source = click.get_current_context().get_parameter_source
        if source("host") == source("pool"):
            raise click.UsageError("Give --host or --pool, not both.")
        pool = pool if source("pool") == ParameterSource.COMMANDLINE else None
    urls = pool or host or "local"
    servers = [] if urls == "local" else [_server(url) for url in urls.split(",") if url.strip()]
    token = token and token.strip()
    if servers and not re.fullmatch(r"[!-~]+", token or ""):
        fix = "Set EDGECTL_TOKEN to one that the operator made with `edgectl token create`."
        raise Mistake("this is not a token" if token else "a remote host needs a token", fix=fix)
    return Api(places.runtime(), servers, token, ca, bool(pool))


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds those that say where the host is, and gives the command `api` in their place."""

    @functools.wraps(command)
    def wrapped(
        host: str | None, pool: str | None, token: str | None, ca: Path | None, **rest: Any
    ) -> None:
        try:
            command(api=reach(host, pool, token, ca), **rest)
        except Refused as refusal:
            if refusal.message != "error: no such route":  # `run --watch` stands in for the agent
                raise
            cause = "this host was started by `edgectl run --watch`, and serves only its chains"
            fix = "For this command, start one with `edgectl serve`."
            raise Mistake(cause, fix=fix) from None

    made: Callable[..., None] = wrapped
    for option in reversed(_OPTIONS):
        made = option(made)
    return made


def host_options(command: Callable[..., None]) -> Callable[..., None]:
    """The same, for a command that concerns one host alone."""

    @functools.wraps(command)
    def wrapped(api: Api, **rest: Any) -> None:
        if api.is_pool:
            raise click.UsageError(
                "This is about one host, so give --host URL or --host local, "
                "which overrides EDGECTL_POOL."
            )
        command(api=api, **rest)

    return options(wrapped)


def on_each(api: Api, ask: Callable[[Api], Answer]) -> tuple[dict[str, Answer], dict[str, str]]:
    """By host, the answers of a pool's live hosts, and the errors of those that gave none."""
    names = [it["name"] for it in api.get("/v1/hosts") if it["state"] != "lost"]
    with ThreadPoolExecutor(16) as threads:
        asked = {name: threads.submit(ask, api.at(name)) for name in names}
    answers, errors = {}, {}
    for name, future in asked.items():
        try:
            answers[name] = future.result()
        except Mistake as error:
            errors[name] = error.message.removeprefix("error: ")
    return answers, errors


def warn_of(errors: dict[str, str]) -> None:
    for name, error in errors.items():
        click.echo(f"warning: host {name} is left out: {error}", err=True)


def complete_chain(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """For a shell's Tab, which must not wait for a remote host or print an error."""
    if (context.params.get("pool") or context.params.get("host") or "local") != "local":
        return []
    try:
        status = Api(places.runtime()).status()
    except Mistake:
        return []
    names = map(full_name, [*status["chains"], *status.get("deployments", [])])
    words = {it.removeprefix("default/") for it in names}
    return sorted(it for it in words if it.startswith(typed))


def serving(api: Api, name: str) -> tuple[Api, dict[str, Any]]:
    """A host that serves the chain, and the chain's row in its status."""
    if api.is_pool:
        hosts = find_chain(name, api.get("/v1/chains"))["hosts"]
        api = next((api.at(host) for host, it in hosts.items() if it["state"] == "ready"), api)
    return api, find_chain(name, api.status()["chains"])
