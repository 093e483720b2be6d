"""`Route`: the requests that a route or a `static` stage takes, by host, method and path."""

import itertools
from dataclasses import dataclass, field


@dataclass
class HeaderChanges:
    values: dict[str, str] = field(default_factory=dict)  # by the header's name in lower case
    secrets: dict[str, str] = field(default_factory=dict)  # the names of secrets, likewise
    removed: list[str] = field(default_factory=list)


@dataclass
class Route:
    setting: str  # its dotted name, such as `routes.0`
    hosts: list[str]  # empty for any, like `methods` and `path`
    methods: list[str]
    path: bytes  # decoded, with no final slash
    request: HeaderChanges = field(default_factory=HeaderChanges)
    response: HeaderChanges = field(default_factory=HeaderChanges)
    others: dict[str, str] = field(default_factory=dict)  # its remaining keys

    def covers(self, host: str, method: str, path: bytes) -> bool:
        """Whether it takes every such request. An empty host or method stands for any."""
        wildcard = host and "*." + host.partition(".")[2]
        return (
            (not self.hosts or host in self.hosts or wildcard in self.hosts)
            and (not self.methods or method in self.methods)
            and (path + b"/").startswith(self.path + b"/")
        )


def hidden_by(route: Route, earlier: list[Route]) -> Route | None:
    """If earlier routes take all of this route's requests, returns one of them."""
    above = [other for other in earlier if (route.path + b"/").startswith(other.path + b"/")]
    found = None
    for name, verb in itertools.product(route.hosts or [""], route.methods or [""]):
        found = next((other for other in above if other.covers(name, verb, route.path)), None)
        if not found:
            return None
    return found
