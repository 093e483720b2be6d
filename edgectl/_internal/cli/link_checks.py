"""What `edgectl doctor` says of this machine's Ethernet links."""

from collections import defaultdict

import click

from edgectl._internal import daemon
from edgectl._internal.errors import Mistake

_MAX_NAMES = 8  # links that are named for one problem


def hazards() -> list[dict[str, str]]:
    """The settings that would lose traffic in packet mode, each with its link, problem and fix."""
    try:
        found: list[dict[str, str]] = daemon.ask("links")
    except Mistake as error:
        problem = f"they could not be listed: {error}"
        return [{"link": "all", "problem": problem, "fix": "Allow edgectl AF_NETLINK sockets."}]
    return found


def show(found: list[dict[str, str]]) -> None:
    """Prints each problem once, with the links that have it."""
    links = defaultdict(list)
    for hazard in found:
        links[hazard["problem"], hazard["fix"]].append(hazard["link"])
    if links:
        click.echo("\nBefore giving one of these links to --interface or --uplink:")
    for (problem, fix), names in links.items():
        others = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        click.echo(f"  {', '.join(names[:_MAX_NAMES])}{others}: {problem}.\n    {fix}")
