"""Chooses the host or host pool that a command talks to, and asks all hosts of a host pool."""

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
from edgectl._internal.cli.parameters import PATH, combined
from edgectl._internal.client.api import DEFAULT_PORT, Api, Refused
from edgectl._internal.errors import Mistake, shown

Answer = TypeVar("Answer")

_MAX_PORT = 65535
_MAX_PARALLEL_HOSTS = 16
_URL = re.compile(
    r"(?:https://)?"
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}))"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)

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
    """Parses a host's URL into a socket address."""
    parts = _URL.fullmatch(url.strip().lower())
    if not parts or int(parts["port"] or 0) > _MAX_PORT:
        fix = f"Write it like https://edge1.example:{DEFAULT_PORT}. A token goes only over TLS."
        raise click.UsageError(f"{shown(url)} is not a host's address. {fix}")
    return parts["ipv6"] or parts["name"], int(parts["port"] or DEFAULT_PORT)


def make_api(host: str | None, pool: str | None, token: str | None, ca: Path | None) -> Api:
    """The client that --host, --pool, --token and --ca describe. It has not connected yet."""
    if host and pool:
        # The one on the command line overrides the one from the environment.
        source = click.get_current_context().get_parameter_source
        if source("host") == source("pool"):
            raise click.UsageError("Give --host or --pool, not both.")
        if source("pool") != ParameterSource.COMMANDLINE:
            pool = None
    urls = pool or host or "local"
    servers = [] if urls == "local" else [_server(url) for url in urls.split(",") if url.strip()]
    token = token and token.strip()
    if servers and not re.fullmatch(r"[!-~]+", token or ""):
        fix = "Set EDGECTL_TOKEN to one that the operator made with `edgectl token create`."
        raise Mistake("this is not a token" if token else "a remote host needs a token", fix=fix)
    return Api(places.runtime(), servers, token, ca, is_pool=bool(pool))


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --host, --pool, --token and --ca to a command, which gets `api` in their place."""

    @functools.wraps(command)
    def wrapped(
        host: str | None, pool: str | None, token: str | None, ca: Path | None, **rest: Any
    ) -> None:
        try:
            command(api=make_api(host, pool, token, ca), **rest)
        except Refused as refusal:
            # Under `run --watch` the daemon takes the CLI for its agent, so it gives this bare
            # answer where it would otherwise explain that the route needs `edgectl serve`.
            if refusal.message != "error: no such route":
                raise
            cause = "this host was started by `edgectl run --watch`, and serves only its chains"
            fix = "For this command, start one with `edgectl serve`."
            raise Mistake(cause, fix=fix) from None

    return combined(*_OPTIONS)(wrapped)


def host_options(command: Callable[..., None]) -> Callable[..., None]:
    """Like `options`, for a command that concerns one host alone, and so refuses --pool."""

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
    """Calls `ask` for each live host of the host pool, in parallel.

    Returns the answers, and the errors of the hosts that gave none, both by host.
    """
    names = [host["name"] for host in api.get("/v1/hosts") if host["state"] != "lost"]
    with ThreadPoolExecutor(_MAX_PARALLEL_HOSTS) as threads:
        futures = {name: threads.submit(ask, api.at(name)) for name in names}
    answers, errors = {}, {}
    for name, future in futures.items():
        try:
            answers[name] = future.result()
        except Mistake as error:
            errors[name] = error.message.removeprefix("error: ")
    return answers, errors


def merge_rows(answers: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Joins the hosts' lists into one, in which each row names its `host`."""
    return [row | {"host": host} for host, rows in answers.items() for row in rows]


def warn_of(errors: dict[str, str]) -> None:
    for name, error in errors.items():
        click.echo(f"warning: host {name} is left out: {error}", err=True)


def complete_chain(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Completes a chain's name for a shell, without waiting for a remote host or failing."""
    if (context.params.get("pool") or context.params.get("host") or "local") != "local":
        return []
    try:
        status = Api(places.runtime()).status()
    except Mistake:
        return []
    names = map(full_name, [*status["chains"], *status.get("deployments", [])])
    words = {name.removeprefix("default/") for name in names}
    return sorted(name for name in words if name.startswith(typed))


def serving(api: Api, name: str) -> tuple[Api, dict[str, Any]]:
    """Returns a client for a host that serves the chain, and the chain's row in its status."""
    if api.is_pool:
        hosts = find_chain(name, api.get("/v1/chains"))["hosts"]
        ready = [host_name for host_name, host in hosts.items() if host["state"] == "ready"]
        if ready:
            api = api.at(ready[0])
    return api, find_chain(name, api.status()["chains"])
