"""Readers for the values of a backend in chain.yaml. fields.py says how a reader behaves."""

import ipaddress
import re
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from edgectl._internal.abi import ABI
from edgectl._internal.config import fields
from edgectl._internal.errors import shown

MAX_URLS = ABI["BACKEND_URLS"]
BALANCES = ("first", "round-robin")
_MAX_DNS_NAME = 253
_HOST = r"\[[0-9a-f:.]{2,45}\]|[a-z0-9_.-]{1,253}"
_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"


class Url(NamedTuple):
    host: str
    port: int
    is_tls: bool


class ChainUrl(NamedTuple):
    """`chain://NAME`: another chain of the same tenant."""

    name: str


def _fix_for_web_url(word: str) -> str | None:
    """What to write in place of an `http://` or `https://` URL."""
    match = re.fullmatch(rf"http(s?)://({_HOST})(?::([0-9]{{1,5}}))?(/.*)?", word)
    if not match:
        return None
    is_tls, host, port, path = match.groups()
    scheme, default_port = ("tls", 443) if is_tls else ("tcp", 80)
    fix = f"Write `{scheme}://{host}:{port or default_port}`."
    if path == "/":
        fix += " For what nginx does with that final slash, give the route `strip_prefix: true`."
    elif path:
        fix += " A backend has no path, and a route cannot add one."
    return fix


def url(value: object) -> Url:
    """Reads `tcp://HOST:PORT` or `tls://HOST:PORT`. Without a scheme it is `tcp://`."""
    word = fields.text(value).strip().lower()
    match = re.fullmatch(rf"(?:(tcp|tls)://)?({_HOST}):([0-9]{{1,5}})/?", word)
    if match and 1 <= int(match[3]) <= fields.MAX_PORT:
        return Url(match[2].strip("[]"), int(match[3]), match[1] == "tls")
    if re.search(r"[,\s]\s*(tcp|tls):", word):
        fix = "Put several in a list, like `[tcp://a.example:80, tcp://b.example:80]`."
    elif web_fix := _fix_for_web_url(word):
        fix = web_fix
    elif word.startswith(("unix:", "unix/", "http://unix:", "/")):
        fix = "A backend cannot be a Unix socket. Have the server listen on 127.0.0.1 and a port."
    elif word.startswith(("tls:", "ssl:", "https:", "wss:", "grpcs:")):
        fix = "For TLS, write it like `tls://origin.example:443`, with a port and no path."
    elif re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", word):
        fix = f"Write `tcp://{word}:PORT` for a server, or `chain://{word}` for another chain."
    else:
        fix = "Write it like `tcp://127.0.0.1:8080`, `tcp://[::1]:80` or `tcp://origin.example:80`."
    raise ValueError(f"{shown(value)} is not a TCP host and port\n{fix}")


def _is_chain_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r"\s*chains?:(?![0-9]+/?\s*$)", value, re.I))


def _chain_url(value: object) -> ChainUrl:
    word = fields.text(value).strip()
    if match := re.fullmatch(rf"(?i:chain)://({fields.NAME})/?", word):
        return ChainUrl(match[1])
    fix = "Write it like `chain://notes-app`, with the `name` of a chain of the same tenant."
    if re.search(r"://[^/]*:[0-9]", word):
        fix = "Remove the port: a chain is called by its name alone."
    elif re.search(r"://[^/]+/.", word):
        fix = "Give the name alone. The chain is of the same tenant, and a backend has no path."
    raise ValueError(f"{shown(value)} does not name a chain\n{fix}")


def _urls(value: object) -> list[Url] | ChainUrl:
    items = value if isinstance(value, list) else [value]
    if any(map(_is_chain_url, items)):
        if len(items) > 1:
            fix = "Give it a backend of its own: there is no failover to or from a chain."
            raise ValueError(f"a chain:// URL cannot be one of several\n{fix}")
        return _chain_url(items[0])
    if not 1 <= len(items) <= MAX_URLS:
        raise ValueError(f"it has {len(items)} entries\nGive it 1 to {MAX_URLS}.")
    urls = [url(item) for item in items]
    for index, each in enumerate(urls):
        if each.is_tls != urls[0].is_tls:
            fix = "Use one of the two, so that no failover ends in plain text."
            raise ValueError(f"it has both tcp:// and tls://\n{fix}")
        if each in urls[:index]:
            raise ValueError(f"{shown(items[index])} is given twice\nRemove one.")
    return urls


def server_name(value: object) -> str:
    """Reads a name that a certificate can have: a DNS name or an IP address."""
    word = fields.text(value).strip().lower().removesuffix(".")
    is_dns_name = len(word) <= _MAX_DNS_NAME and re.fullmatch(rf"(?:{_LABEL}\.)*{_LABEL}", word)
    if is_dns_name and not word.rpartition(".")[2].isdecimal():
        return word
    try:
        if "%" not in word:
            return str(ipaddress.ip_address(word))
    except ValueError:
        pass
    fix = "Write it like `origin.example` or `192.0.2.1`: in ASCII, with no port and no `*`."
    raise ValueError(f"{shown(value)} is neither a DNS name nor an IP address\n{fix}")


def _ca(value: object) -> str:
    """Reads a file's path, or `{secret: NAME}` as `fields.SECRET` and the name."""
    if isinstance(value, dict) and [key.strip().lower() for key in value] == ["secret"]:
        return fields.SECRET + fields.name(*value.values())
    if not isinstance(value, str) or not value.strip() or "-----BEGIN" in value:
        fix = "Write it like `ca: ca.pem` or `ca: {secret: NAME}`. One file may hold several."
        raise ValueError(f"it must name a file of certificates, or a secret\n{fix}")
    return fields.text(value)


_TEXT = {"type": "string"}
_SECRET = {
    "type": "object",
    "properties": {"secret": _TEXT},
    "required": ["secret"],
    "additionalProperties": False,
}

Urls = Annotated[
    list[Url] | ChainUrl,
    PlainValidator(_urls),
    WithJsonSchema(
        {"type": ["string", "array"], "items": _TEXT, "minItems": 1, "maxItems": MAX_URLS}
    ),
]
Ca = Annotated[str | None, BeforeValidator(_ca), WithJsonSchema({"anyOf": [_TEXT, _SECRET]})]
