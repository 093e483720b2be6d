"""Readers for the keys of a stage that is a program. They report errors as fields.py's do."""

import posixpath
import re
import shlex
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from edgectl._internal.config import fields
from edgectl._internal.errors import shown

MAX_ARGUMENTS = 1024
MAX_VARIABLES = 1024
_SHELL_OPERATORS = ("&&", "||", "|", ";", "&", ">", ">>", "<")


def _command(value: object) -> list[str]:
    """Reads a list of arguments, or one text that is split into words as a shell would."""
    if isinstance(value, list):
        words = [fields.text(word) for word in value]
    else:
        try:
            words = shlex.split(fields.text(value))
        except ValueError as error:
            cause = str(error).partition("\n")[0].lower()
            raise ValueError(f"{cause}\nWrite a list, like `[python3, app.py]`.") from None
        if operator := next((word for word in words if word in _SHELL_OPERATORS), None):
            raise ValueError(
                f"{shown(operator)} needs a shell\nGive one command and its arguments."
            )
    if not words or not words[0]:
        raise ValueError("it names no program\nWrite it like `[python3, app.py]`.")
    if len(words) > MAX_ARGUMENTS:
        raise ValueError(f"it has more than {MAX_ARGUMENTS} words\nMove them to a file.")
    return words


def _arguments(value: object) -> list[str]:
    return [] if value in ([], "") else _command(value)


def path_inside(value: object) -> str:
    """Reads an absolute path in the program's root file system, and returns its shortest form."""
    path = fields.text(value).strip()
    if not path.startswith("/"):
        raise ValueError(f"{shown(value)} is not an absolute path\nStart a path inside with `/`.")
    if ".." in path.split("/"):
        raise ValueError(f"{shown(value)} has `..` in it\nWrite the path without.")
    return "/" + posixpath.normpath(path).lstrip("/")


def _files(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or len(value) > fields.MAX_LIST:
        fix = "Write it like `files: {/app: .}`: the path inside, and then the path here."
        raise ValueError(f"it must be a map of up to {fields.MAX_LIST} paths\n{fix}")
    files: dict[str, str] = {}
    for typed, source in value.items():
        if (inside := path_inside(typed)) in files:
            raise ValueError(f"{shown(inside)} is given twice\nRemove one of the two.")
        if not fields.text(source):
            raise ValueError(
                f"{shown(inside)} has an empty path\nWrite `.` for the chain's folder."
            )
        files[inside] = fields.text(source)
    return files


def _variable(name: str, value: object) -> str:
    if not re.fullmatch(r"[^=\s\0]{1,255}", name):
        raise ValueError(f"{shown(name)} is not a variable's name\nWrite `NAME: VALUE`.")
    if isinstance(value, dict) and [key.lower() for key in value] == ["secret"]:
        return fields.SECRET + fields.name(*value.values())
    if not isinstance(value, str):
        fix = "Write `NAME: VALUE` or `NAME: {secret: SECRET}`, with quotes around JSON."
        raise ValueError(f"{shown(name)} is neither text nor a secret\n{fix}")
    return fields.text(value)


def _environment(value: object) -> dict[str, str]:
    """Reads a map, or a list of `NAME=VALUE`. A secret's value is marked with `fields.SECRET`."""
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        words = [fields.text(word) for word in (value if isinstance(value, list) else [value])]
        if bare := next((word for word in words if "=" not in word), None):
            raise ValueError(f"{shown(bare)} has no value\nWrite it like `env: {{MODE: edge}}`.")
        pairs = [word.partition("=")[::2] for word in words]
    if len(pairs) > MAX_VARIABLES:
        raise ValueError(f"it has more than {MAX_VARIABLES} variables\nMove them to a file.")
    environment: dict[str, str] = {}
    for name, inner in pairs:
        if name in environment:
            raise ValueError(f"{shown(name)} is given twice\nRemove one of the two.")
        environment[name] = _variable(name, inner)
    return environment


def request_target(value: object) -> str:
    """Reads a path with any query, which goes into an HTTP request's first line as it is."""
    target = fields.text(value).strip()
    if not re.fullmatch(r"/[!-~]{0,2047}", target):
        fix = "Give a path to GET, like `/search?q=a%20b`: up to 2,048 characters of visible ASCII."
        raise ValueError(f"{shown(value)} is not a path that can be requested\n{fix}")
    return target


def image(value: object) -> str:
    if not (word := fields.text(value).strip()):
        raise ValueError("it is empty\nWrite it like `python:3.12-slim` or `./app.tar`.")
    return word


def user(value: object) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}(:[\w.-]{1,64})?", word := fields.text(value).strip()):
        raise ValueError(f"{shown(value)} cannot be read\nWrite `USER` or `USER:GROUP`.")
    return word


_SCALAR = {"type": ["string", "number", "boolean"]}
_SECRET = {
    "type": "object",
    "properties": {"secret": {"type": "string"}},
    "required": ["secret"],
    "additionalProperties": False,
}

Command = Annotated[
    list[str],
    BeforeValidator(_command),
    WithJsonSchema({"type": ["array", "string"], "items": _SCALAR, "minItems": 1}),
]
Arguments = Annotated[
    list[str],
    BeforeValidator(_arguments),
    WithJsonSchema({"type": ["array", "string"], "items": _SCALAR}),
]
Files = Annotated[
    dict[str, str],
    BeforeValidator(_files),
    WithJsonSchema(
        {
            "type": "object",
            "propertyNames": {"pattern": "^/"},
            "additionalProperties": {"type": "string"},
        }
    ),
]
Patterns = Annotated[
    list[Annotated[str, BeforeValidator(path_inside)]],
    BeforeValidator(fields.one_or_more),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}}),
]
Environment = Annotated[
    dict[str, str],
    BeforeValidator(_environment),
    WithJsonSchema(
        {
            "type": ["object", "array", "string"],
            "additionalProperties": {"anyOf": [_SCALAR, _SECRET]},
            "items": {"type": "string"},
        }
    ),
]
