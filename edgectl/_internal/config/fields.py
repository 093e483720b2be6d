"""Readers for the kinds of value that chain.yaml holds, and the pydantic types made from them.

A reader takes text, a list or a map from document.py. It raises ValueError with the cause on its
first line and the fix on its second.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, WithJsonSchema

from edgectl._internal.abi import ABI
from edgectl._internal.config import units
from edgectl._internal.config.document import Quoted
from edgectl._internal.errors import shown, suggest

MAX_LIST = 64  # entries
MAX_PORT = 65535
MAX_SETTINGS = ABI["MAX_SETTINGS"]  # bytes, in one stage and also in one group
_MAX_DEFINE = 4096  # characters in a macro's value
MAX_NAME = 63  # characters
NAME = rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{MAX_NAME - 1}}}"

# Marks in a setting's value. A user cannot type them, since `text` refuses a zero byte.
SECRET = "\0"  # followed by the name of a secret
EMPTY = SECRET  # with no name after it: an empty list or map

# A C integer or floating-point literal. Its groups are the sign and the rest.
_NUMBER = re.compile(
    r"""(-?)
    ( (?: [0-9]+ | 0x[0-9a-f]+ ) u?l{0,2}
    | (?: [0-9]*\.[0-9]+ (?: e[-+]?[0-9]+ )? | [0-9]+ e[-+]?[0-9]+ ) [fl]? )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LEADING_ZEROS = re.compile(r"^(-?)0+(?=[0-9])")  # with which C would read 010 as octal

# Fragments of JSON Schema.
_TEXT: dict[str, Any] = {"type": "string"}
_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean"]}


class Endpoint(NamedTuple):
    host: str
    port: int


def text(value: object) -> str:
    if not isinstance(value, str):
        kind = "list" if isinstance(value, list) else "map"
        raise ValueError(f"it must be a single value, not a {kind}\nCheck the indentation.")
    if "\0" in value:
        raise ValueError("it holds a zero byte\nRemove that.")
    return str(value)


def name(value: object) -> str:
    if not re.fullmatch(NAME, word := text(value).strip()):
        fix = f"Use up to {MAX_NAME} letters (A-Z), digits, `-`, `_` and `.`."
        fix += " Start with a letter or digit."
        raise ValueError(f"{shown(value)} is not a valid name\n{fix}")
    return word


def choice(value: object, choices: Sequence[str]) -> str:
    """Reads one of the choices, in any case, and with `_` or a space in place of `-`."""
    word = re.sub(r"[_\s]", "-", text(value).strip().lower())
    if word not in choices:
        # A number is no typing mistake for the nearest one: 403 for 303, or http2 for http1.
        has_digit = re.search("[0-9]", word)
        fix = f"Choose from: {', '.join(choices)}." if has_digit else suggest(word, choices)
        raise ValueError(f"{shown(value)} is not known\n{fix}")
    return word


def keyword(*choices: str) -> BeforeValidator:
    """A validator for a field that is one of these words, which the JSON Schema lists."""
    return BeforeValidator(
        lambda value: choice(value, choices), json_schema_input_type=Literal[choices]
    )


def within(value: object, number: int, low: int, high: int, show: Callable[[int], str]) -> int:
    """Returns `number`, which was read from `value`, if it is in range. `show` formats a bound."""
    if not low <= number <= high:
        raise ValueError(
            f"{shown(value)} is out of range\nChoose from {show(low)} to {show(high)}."
        )
    return number


@dataclass(frozen=True)
class Bounds:
    """Reads a number with `read`, and checks that it is from `low` to `high` inclusive.

    The tests find each key's `Bounds` in the model, and hold the daemon and the docs to them.
    """

    read: Callable[[object], int]
    low: int
    high: int
    show: Callable[[int], str]

    def __call__(self, value: object) -> int | None:
        return within(value, self.read(value), self.low, self.high, self.show)


def bounded(
    read: Callable[[object], int], low: int, high: int, show: Callable[[int], str] = str
) -> BeforeValidator:
    """A validator for a number that `read` parses, from `low` to `high` inclusive."""
    return BeforeValidator(Bounds(read, low, high, show))


def one_or_more(value: object) -> object:
    """Reads a list, or a single value as a list of one."""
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
    is_mapped_or_scoped = isinstance(address, ipaddress.IPv6Address) and (
        address.ipv4_mapped or address.scope_id
    )
    if address.is_multicast or address.is_unspecified or is_mapped_or_scoped:
        raise ValueError(f"{shown(value)} cannot be a service's address\nUse a plain unicast one.")
    return str(address)


def ipv4(value: object) -> str:
    if ":" in (address := _address(value)):
        raise ValueError(f"{shown(value)} is not an IPv4 address\nA board has no IPv6.")
    return address


def ipv4_and_port(value: object) -> Endpoint:
    match = re.fullmatch(r"(?:udp://)?([0-9.]+):([0-9]{1,5})/?", text(value).strip().lower())
    if not match or not 1 <= int(match[2]) <= MAX_PORT:
        fix = "Write it like `192.0.2.1:7100`."
        raise ValueError(f"{shown(value)} is not an IPv4 address and port\n{fix}")
    return Endpoint(ipv4(match[1]), int(match[2]))


def _listen(value: object) -> str:
    """Reads an entry of `listen`, and returns it as `tcp/PORT`, `udp/PORT` or `icmp`."""
    word = re.sub(r"\s*/\s*", "/", text(value).strip().lower())
    if word == "icmp":
        return word
    match = re.fullmatch(r"(udp|tcp)/([0-9]{1,9})", word)
    if not match:
        fix = "Write `tcp/443`, `udp/7000` or `icmp`."
        if ":" in word:
            fix += " The host's `--bind` chooses the address."
        raise ValueError(f"{shown(value)} cannot be read\n{fix}")
    if not 1 <= int(match[2]) <= MAX_PORT:
        raise ValueError(f"{match[2]} is not a port\nChoose from 1 to {MAX_PORT}.")
    return f"{match[1]}/{int(match[2])}"


def c_literal(value: str) -> str:
    """Turns a `define` value into a C number or string literal, so that it cannot inject code."""
    if not isinstance(value, Quoted):
        if match := _NUMBER.fullmatch(_LEADING_ZEROS.sub(r"\1", value)):
            return f"(-{match[2]})" if match[1] else match[2]
        if value.lower() in ("true", "false"):
            return "1" if value.lower() == "true" else "0"
    inner = text(value)
    if re.fullmatch(r'"[^"]*"', inner):  # the user wrote C's quotes too
        inner = inner[1:-1]
    return '"' + "".join(f"\\{byte:03o}" for byte in inner.encode()) + '"'


def _split_define(word: str) -> tuple[str, str]:
    macro, equals_sign, body = word.partition("=")
    return macro, body if equals_sign else "1"


def _defines(value: object) -> dict[str, str]:
    """Reads a map of macros, or words like `NAME=VALUE` and `NAME`, into C literals by name."""
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        words = map(text, value if isinstance(value, list) else [value])
        pairs = [_split_define(word) for word in words]
    defines: dict[str, str] = {}
    for macro, body in pairs:
        if macro in defines:
            raise ValueError(f"{shown(macro)} is given twice\nRemove one of the two.")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", macro):
            raise ValueError(f"{shown(macro)} is not a C identifier\nUse letters, digits and `_`.")
        if len(text(body)) > _MAX_DEFINE:
            cause = f"{shown(macro)} is longer than {_MAX_DEFINE} characters"
            raise ValueError(f"{cause}\nMove it to `with:`.")
        defines[macro] = c_literal(body)
    return defines


def _calls(value: object) -> dict[str, str]:
    """Reads a map from a backend's name to the path of a .proto file."""
    if not isinstance(value, dict) or len(value) > MAX_LIST:
        fix = "Write it like `calls: {counter: counter.proto}`, with the name of a backend."
        raise ValueError(f"it must be a map of up to {MAX_LIST} names\n{fix}")
    return {name(backend): text(path) for backend, path in value.items()}


def _flatten(prefix: str, value: object) -> Iterator[tuple[str, str]]:
    """Yields the name and value of each setting. `prefix` is empty, or ends with a dot."""
    if isinstance(value, dict) and prefix and [key.lower() for key in value] == ["secret"]:
        yield prefix[:-1], SECRET + name(*value.values())
    elif prefix and value in ([], {}):
        yield prefix[:-1], EMPTY
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, inner in children:
            yield from _flatten(f"{prefix}{text(str(key))}.", inner)
    else:
        yield prefix[:-1], text(value)


def settings(value: object) -> dict[str, str]:
    """Flattens a stage's `with` into dotted names: `{a: [x]}` becomes `{"a.0": "x"}`."""
    if not isinstance(value, dict):
        raise ValueError("it must be a map\nWrite it like `with: {limit: 10}`.")
    flat: dict[str, str] = {}
    size = 0
    for key, inner in _flatten("", value):
        if key in flat:
            raise ValueError(f"{shown(key)} is given twice\nRemove one of the two.")
        flat[key] = inner
        size += len(key) + len(inner)
        if size > MAX_SETTINGS:
            cause = f"it is larger than {units.show_size(MAX_SETTINGS)}"
            raise ValueError(f"{cause}\nMove bulk data into the stage's source.")
    return flat


def _list_of(item: dict[str, Any]) -> WithJsonSchema:
    """The schema of what `one_or_more` accepts."""
    items = {"type": "array", "items": item, "minItems": 1, "maxItems": MAX_LIST}
    return WithJsonSchema({"anyOf": [item, items]})


_MANY = BeforeValidator(one_or_more)
# What the JSON Schema says of a field that is typed as text, or as text or a plain number.
AS_TEXT = WithJsonSchema(_TEXT)
AS_AMOUNT = WithJsonSchema({"type": ["string", "integer"]})

Name = Annotated[
    str, BeforeValidator(name), WithJsonSchema({"type": "string", "pattern": f"^{NAME}$"})
]
Paths = Annotated[list[Annotated[str, BeforeValidator(text)]], _MANY, _list_of(_TEXT)]
Addresses = Annotated[list[Annotated[str, BeforeValidator(_address)]], _MANY, _list_of(_TEXT)]
Listens = Annotated[list[Annotated[str, BeforeValidator(_listen)]], _MANY, _list_of(_TEXT)]
Calls = Annotated[dict[str, str], BeforeValidator(_calls)]
Defines = Annotated[
    dict[str, str],
    BeforeValidator(_defines),
    WithJsonSchema(
        {"type": ["object", "array", "string"], "additionalProperties": _SCALAR, "items": _TEXT}
    ),
]
Settings = Annotated[dict[str, str], BeforeValidator(settings), WithJsonSchema({"type": "object"})]
