"""The kinds of value that chain.yaml holds. A ValueError's second line is its fix."""

import ipaddress
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from edgectl._internal.config.document import Quoted
from edgectl._internal.errors import shown, suggest

MAX_LIST = 64
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
SECRET = "\0"  # starts a setting's value that is the name of a secret
EMPTY = SECRET  # and alone, it stands for an empty list or map
_NUMBER = re.compile(
    r"""(-?)
    ( (?: [0-9]+ | 0x[0-9a-f]+ ) u?l{0,2}
    | (?: [0-9]*\.[0-9]+ (?: e[-+]?[0-9]+ )? | [0-9]+ e[-+]?[0-9]+ ) [fl]? )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LEADING_ZEROS = re.compile(r"^(-?)0+(?=[0-9])")  # with which C would read 010 as octal
_TEXT: dict[str, Any] = {"type": "string"}
_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean"]}


def text(value: object) -> str:
    if not isinstance(value, str):
        kind = "list" if isinstance(value, list) else "map"
        raise ValueError(f"it must be a single value, not a {kind}\nCheck the indentation.")
    if "\0" in value:
        raise ValueError("it holds a zero byte\nRemove that.")
    return str(value)


def name(value: object) -> str:
    if not re.fullmatch(NAME, word := text(value).strip()):
        fix = "Use up to 63 letters (A-Z), digits, `-`, `_` and `.`. Start with a letter or digit."
        raise ValueError(f"{shown(value)} is not a valid name\n{fix}")
    return word


def choice(value: object, choices: Sequence[str]) -> str:
    word = re.sub(r"[_\s]", "-", text(value).strip().lower())
    if word not in choices:
        raise ValueError(f"{shown(value)} is not known\n{suggest(word, choices)}")
    return word


def keyword(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choice(value, choices))


def within(value: object, number: int, low: int, high: int, show: Callable[[int], str]) -> int:
    if not low <= number <= high:
        raise ValueError(
            f"{shown(value)} is out of range\nChoose from {show(low)} to {show(high)}."
        )
    return number


def bounded(
    read: Callable[[object], int], low: int, high: int, show: Callable[[int], str] = str
) -> BeforeValidator:
    return BeforeValidator(lambda value: within(value, read(value), low, high, show))


def one_or_more(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    if not 1 <= len(items) <= MAX_LIST:
        raise ValueError(f"it has {len(items)} entries\nGive it 1 to {MAX_LIST}.")
    return items


def _address(value: object) -> str:
    try:
        address = ipaddress.ip_address(text(value).strip())
    except ValueError:
        fix = "Write it like `198.18.0.10` or `2001:db8::10`, without a prefix length or a port."
        raise ValueError(f"{shown(value)} is not an IP address\n{fix}") from None
    odd = isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address.scope_id)
    if address.is_multicast or address.is_unspecified or odd:
        raise ValueError(f"{shown(value)} cannot be a service's address\nUse a plain unicast one.")
    return str(address)


def ipv4(value: object) -> str:
    if ":" in (address := _address(value)):
        raise ValueError(f"{shown(value)} is not an IPv4 address\nA board has no IPv6.")
    return address


def ipv4_and_port(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:udp://)?([0-9.]+):([0-9]{1,5})/?", text(value).strip().lower())
    if not match or not 1 <= int(match[2]) <= 65535:
        fix = "Write it like `192.0.2.1:7100`."
        raise ValueError(f"{shown(value)} is not an IPv4 address and port\n{fix}")
    return ipv4(match[1]), int(match[2])


def _listen(value: object) -> str:
    word = re.sub(r"\s*/\s*", "/", text(value).strip().lower())
    match = re.fullmatch(r"(udp|tcp)/([0-9]{1,9})", word)
    if word == "icmp":
        return word
    if not match:
        raise ValueError(f"{shown(value)} cannot be read\nWrite `tcp/443`, `udp/7000` or `icmp`.")
    if not 1 <= int(match[2]) <= 65535:
        raise ValueError(f"{match[2]} is not a port\nChoose from 1 to 65535.")
    return f"{match[1]}/{int(match[2])}"


def url(value: object) -> tuple[str, int]:
    pattern = r"(?:tcp://)?(?:\[([0-9a-f:.]{2,45})\]|([a-z0-9_.-]{1,253})):([0-9]{1,5})/?"
    match = re.fullmatch(pattern, text(value).strip().lower())
    if not match or not 1 <= int(match[3]) <= 65535:
        fix = "Write it like `tcp://127.0.0.1:8080`, `tcp://[::1]:80` or `tcp://origin.example:80`."
        raise ValueError(f"{shown(value)} is not a TCP host and port\n{fix}")
    return match[1] or match[2], int(match[3])


def c_literal(value: str) -> str:
    """A number or a string in C, and never anything else."""
    if not isinstance(value, Quoted):
        if match := _NUMBER.fullmatch(_LEADING_ZEROS.sub(r"\1", value)):
            return f"(-{match[2]})" if match[1] else match[2]
        if value.lower() in ("true", "false"):
            return str(int(value.lower() == "true"))
    inner = text(value)
    if re.fullmatch(r'"[^"]*"', inner):  # quoted as for C already
        inner = inner[1:-1]
    return '"' + "".join(f"\\{byte:03o}" for byte in inner.encode()) + '"'


def _defines(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        words = map(text, value if isinstance(value, list) else [value])
        pairs = [(*word.split("=", 1), "1")[:2] for word in words]
    defines: dict[str, str] = {}
    for macro, body in pairs:
        if macro in defines:
            raise ValueError(f"{shown(macro)} is given twice\nRemove one of the two.")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", macro):
            raise ValueError(f"{shown(macro)} is not a C identifier\nUse letters, digits and `_`.")
        if len(text(body)) > 4096:
            raise ValueError(f"{shown(macro)} is longer than 4096 characters\nMove it to `with:`.")
        defines[macro] = c_literal(body)
    return defines


def _flatten(prefix: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and prefix and [key.lower() for key in value] == ["secret"]:
        yield prefix[:-1], SECRET + name(*value.values())
    elif prefix and value in ([], {}):
        yield prefix[:-1], EMPTY
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{prefix}{text(str(key))}.", inner)
    else:
        yield prefix[:-1], text(value)


def settings(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("it must be a map\nWrite it like `with: {limit: 10}`.")
    flat: dict[str, str] = {}
    size = 0
    for key, inner in _flatten("", value):
        if key in flat:
            raise ValueError(f"{shown(key)} is given twice\nRemove one of the two.")
        flat[key] = inner
        size += len(key) + len(inner)
        if size > 64 << 10:
            raise ValueError("it is larger than 64 KiB\nMove bulk data into the stage's source.")
    return flat


def _list_of(item: dict[str, Any]) -> WithJsonSchema:
    items = {"type": "array", "items": item, "minItems": 1, "maxItems": MAX_LIST}
    return WithJsonSchema({"anyOf": [item, items]})


_MANY = BeforeValidator(one_or_more)
AS_TEXT = WithJsonSchema(_TEXT)
AS_AMOUNT = WithJsonSchema({"type": ["string", "integer"]})

Name = Annotated[
    str, BeforeValidator(name), WithJsonSchema({"type": "string", "pattern": f"^{NAME}$"})
]
Paths = Annotated[list[Annotated[str, BeforeValidator(text)]], _MANY, _list_of(_TEXT)]
Addresses = Annotated[list[Annotated[str, BeforeValidator(_address)]], _MANY, _list_of(_TEXT)]
Listens = Annotated[list[Annotated[str, BeforeValidator(_listen)]], _MANY, _list_of(_TEXT)]
Url = Annotated[tuple[str, int], BeforeValidator(url), AS_TEXT]
Defines = Annotated[
    dict[str, str],
    BeforeValidator(_defines),
    WithJsonSchema(
        {"type": ["object", "array", "string"], "additionalProperties": _SCALAR, "items": _TEXT}
    ),
]
Settings = Annotated[dict[str, str], BeforeValidator(settings), WithJsonSchema({"type": "object"})]
