"""Parses the name of an image in a registry, as `docker pull` takes it."""

import ipaddress
import re
from typing import NamedTuple

from edgectl._internal.build.programs.errors import ProgramError, quoted

DOCKER_HUB = "registry-1.docker.io"
_NAMES_OF_DOCKER_HUB = ("docker.io", "index.docker.io", DOCKER_HUB)
_MAX_LENGTH = 512
_HOST = r"(?:[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IN_REGISTRY = re.compile(
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


class Reference(NamedTuple):
    host: str  # with any port
    repository: str
    version: str  # a digest, or else a tag
    schemes: tuple[str, ...]  # to try, in order

    @property
    def is_pinned(self) -> bool:
        return self.version.startswith("sha256:")


def canonical_host(host: str) -> str:
    return DOCKER_HUB if host.lower() in _NAMES_OF_DOCKER_HUB else host.lower()


def _is_loopback(host: str) -> bool:
    name = re.sub(r":[0-9]+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def parse(typed: str) -> Reference:
    scheme, _, text = typed.rpartition("://")
    host, slash, rest = text.partition("/")
    is_host = "." in host or ":" in host or host == "localhost" or scheme in ("http", "https")
    if not (slash and is_host):
        host, rest = DOCKER_HUB, text
    host = canonical_host(host)
    address = re.fullmatch(_HOST, host)
    match = _IN_REGISTRY.fullmatch(rest) if len(typed) <= _MAX_LENGTH else None
    is_port_valid = address and 0 < int(address["port"] or 443) <= 65535
    if not match or not is_port_valid or scheme not in ("", "docker", "http", "https"):
        fix = "Write it like `python:3.12-slim`, `ghcr.io/acme/app:v1` or `./app.tar`."
        raise ProgramError(f"{quoted(typed)} is neither an image's name nor a file", fix)

    repository = match["repository"]
    if host == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if scheme in ("http", "https"):
        schemes: tuple[str, ...] = (scheme,)
    else:
        schemes = ("https", "http") if _is_loopback(host) else ("https",)
    return Reference(host, repository, match["digest"] or match["tag"] or "latest", schemes)
