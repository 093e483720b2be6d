"""Works out what to send to a server and what counts as its answer, from a chain or a URL."""

import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, urlsplit

from edgectl._internal import chain_calls
from edgectl._internal.errors import Mistake, shown, suggest

MAX_PAYLOAD = 16 << 20
# IPv4's 65,535 bytes, less its own header, UDP's or ICMP's, and 8 for a header that is added here.
_MAX_DATAGRAM = 65_499
_DEFAULT_PAYLOAD = b"hi"
_DEFAULT_PORT = 7000  # for a middlebox that matches every port
_ECHO_REQUEST = b"\x08" + bytes(7)  # ICMP's header
_MEMCACHED_FRAME = b"\0\0\0\0\0\1\0\0"  # memcached's UDP header: request 0, datagram 0 of 1
_PROTOCOLS = {17: "udp", 6: "tcp", 1: "icmp"}  # by IP's number, in order of preference
_SCHEMES = {"udp": None, "tcp": None, "tls": None, "http": 80, "https": 443}  # with default ports


@dataclass(frozen=True)
class Choices:
    """What the user has chosen about the requests. The rest follows from the chain or URL."""

    payload: bytes | None = None
    expect: bytes = b""
    path: str | None = None
    domain: str = "localhost"
    listen: str | None = None


@dataclass(frozen=True)
class Traffic:
    """The request that the generator repeats."""

    protocol: str
    port: int
    payload: bytes  # the whole request, with any HTTP head or ICMP header
    expect: bytes = b""  # what a right reply holds
    is_http: bool = False
    tls: str | None = None  # the server name to ask for, or None for no TLS
    resumes: bool = False  # whether a new client resumes the TLS session of an earlier one

    def __str__(self) -> str:
        if self.is_http:
            kind = "HTTPS" if self.tls else "HTTP"
        else:
            kind = "TLS" if self.tls else self.protocol.upper()
        return f"{kind} requests of {len(self.payload):,} bytes"

    def __post_init__(self) -> None:
        most = MAX_PAYLOAD if self.protocol == "tcp" else _MAX_DATAGRAM
        if len(self.payload) > most:
            raise Mistake(f"a request over {self.protocol} can have {most:,} bytes at most")
        if self.protocol == "tcp" and not self.payload:
            raise Mistake("an empty payload sends nothing over tcp")


def _http_request(path: str, domain: str, body: bytes | None) -> bytes:
    """A POST of `body`, or a GET if there is none."""
    path = quote(path.removeprefix("/"), safe="/?&=%+:@,;")
    method = "GET" if body is None else "POST"
    head = f"{method} /{path} HTTP/1.1\r\nHost: {domain}\r\n"
    if body is not None:
        head += f"Content-Length: {len(body)}\r\n"
    return f"{head}\r\n".encode() + (body or b"")


def _traffic(choices: Choices, protocol: str, port: int, *, has_tls: bool) -> Traffic:
    if not re.fullmatch(r"[\w.:-]{1,253}", choices.domain, re.ASCII):
        raise Mistake(f"{shown(choices.domain)} is not a domain", fix="Write it like a.example.")
    payload = _DEFAULT_PAYLOAD if choices.payload is None else choices.payload
    if choices.path is not None:
        if protocol != "tcp":
            raise Mistake(f"a path is for HTTP, and this traffic is {protocol}")
        payload = _http_request(choices.path, choices.domain, choices.payload)
    if protocol == "icmp":
        payload = _ECHO_REQUEST + payload
    tls = choices.domain if has_tls and protocol == "tcp" else None
    return Traffic(
        protocol, port, payload, choices.expect, is_http=choices.path is not None, tls=tls
    )


def for_url(url: str, choices: Choices) -> tuple[str, Traffic]:
    """Returns the URL's host, and the traffic for its scheme, port and path."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or _SCHEMES[parts.scheme]
    except (ValueError, KeyError):
        host = port = None
    if not host or not port:
        fix = f"Write it like udp://127.0.0.1:7000. It can start with {', '.join(_SCHEMES)}."
        raise Mistake(f"{shown(url)} is not a server's address", fix=fix)
    if parts.scheme.startswith("http") and choices.path is None:
        path = f"{parts.path}?{parts.query}" if parts.query else parts.path
        choices = replace(choices, path=path)
    protocol = "udp" if parts.scheme == "udp" else "tcp"
    return host, _traffic(choices, protocol, port, has_tls=parts.scheme in ("tls", "https"))


def _matched_ports(match: dict[str, Any]) -> list[str]:
    """A port of each protocol that a middlebox's `match` takes, in the words of `listen`."""
    protocol_ranges = match["protocols"] or [(0, 255)]
    port = _DEFAULT_PORT
    if match["ports"]:
        lowest, _ = match["ports"][0]
        port = max(lowest, 1)
    return [
        name if name == "icmp" else f"{name}/{port}"
        for number, name in _PROTOCOLS.items()
        if any(first <= number <= last for first, last in protocol_ranges)
    ]


def _choose_port(chain: dict[str, Any], chosen: str | None) -> tuple[str, int]:
    """The protocol and port to send to: the user's choice, or else the chain's first."""
    if chain_calls.is_internal(chain):
        fix = "Measure a chain that calls it, and name this one as that chain's callee."
        raise Mistake(f"chain {chain['name']} has no `listen`, so no client reaches it", fix=fix)
    offered = chain["listen"] or _matched_ports(chain["matches"][0])
    word = chosen.strip().lower() if chosen else next(iter(offered), "")
    is_well_formed = re.fullmatch(r"(udp|tcp)/[1-9][0-9]{0,4}|icmp", word)
    # For a middlebox, `offered` has only examples, and the user may choose any port.
    if not is_well_formed or (chain["listen"] and word not in offered):
        cause = f"chain {chain['name']} takes no {shown(word) if chosen else 'UDP, TCP or ping'}"
        raise Mistake(cause, fix=suggest(word, offered) if offered else "")
    protocol, _, port = word.partition("/")
    return protocol, int(port or 0)


def for_chain(chain: dict[str, Any], choices: Choices) -> Traffic:
    """Traffic that the chain's built-in stages will answer. `chain` is from `daemon.describe`."""
    protocol, port = _choose_port(chain, choices.listen)
    stages = (stage for group in chain["groups"] for stage in group["stages"])
    built_in = {stage["name"]: stage["settings"] for stage in stages if stage["built_in"]}
    payload, expect, path = choices.payload, choices.expect, choices.path
    echoes = "echo" in built_in or not chain["listen"]  # a middlebox gets an echo server behind it
    may_be_http = "proxy" in built_in or "program" in chain["groups"][-1]
    if "infer" in built_in and path is None:
        path = built_in["infer"]["path"]
        if payload is None:
            payload = bytes(int(built_in["infer"]["inputs"]))
    elif protocol == "tcp" and ("http" in built_in or (may_be_http and payload is None)):
        path = path or "/"
    elif "memcached" in built_in:
        if payload is None:
            payload, expect = b"get key\r\n", b"END\r\n"
        if protocol == "udp":
            payload = _MEMCACHED_FRAME + payload
    elif echoes and protocol == "tcp" and path is None:
        # On a stream that is not HTTP, the generator needs `expect` to see where a reply ends.
        expect = expect or (_DEFAULT_PAYLOAD if payload is None else payload)
    choices = replace(choices, payload=payload, expect=expect, path=path)
    return _traffic(choices, protocol, port, has_tls="tls" in built_in)
