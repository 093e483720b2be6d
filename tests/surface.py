"""What is public, as lines of text. A later release must have every line of an earlier one."""

import inspect
import json
import re
from unittest import mock

import click

from edgectl import testing
from edgectl._internal.agent import settings
from edgectl._internal.agent.api import routes
from edgectl._internal.bench import plugin
from edgectl._internal.boards import board
from edgectl._internal.build import stages, toolchain
from edgectl._internal.build.targets import X86_64
from edgectl._internal.cli import main
from edgectl._internal.config import model, quotas
from edgectl._internal.places import LIBS


def _commands(words, command):
    yield words
    options = [it for it in command.params if isinstance(it, click.Option)]
    yield from (f"{words} argument {n + 1}" for n in range(len(command.params) - len(options)))
    for option in options:
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{words} {flag}"
            yield from (f"{words} {flag} = {it}" for it in getattr(option.type, "choices", ()))
        if option.envvar:
            yield f"{words} ${option.envvar}"
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from _commands(f"{words} {name}", command.get_command(None, name))


def _pytest_options():
    parser = mock.Mock()
    plugin.pytest_addoption(parser)
    return (f"pytest {call.args[0]}" for call in parser.getgroup().addoption.call_args_list)


def _keys(start, schema, definitions):
    """Those of a JSON Schema, and the words that each may be."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{start} = {word}" for word in schema.get("enum", []))
    for key, inner in schema.get("properties", {}).items():
        yield f"{start} {key}"
        yield from _keys(f"{start} {key}", inner, definitions)
    for inner in (
        *schema.get("anyOf", []),
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(inner, dict):
            yield from _keys(start, inner, definitions)


def _files():
    for name, kind in {
        "chain.yaml": model.ChainFile,
        "host.yaml": settings.Host,
        "quotas.yaml": quotas.Quotas,
        "board.toml": board.Facts,
    }.items():
        schema = kind.model_json_schema()
        yield from _keys(name, schema, schema["$defs"])
    for name in stages.names():
        yield f"stage {name}"
        for key, setting in stages.declaration(name).get("settings", {}).items():
            yield f"stage {name} {key}"
            yield from (f"stage {name} {key} = {word}" for word in setting.get("choices", []))


def _routes():
    described = routes.openapi()
    for path, operations in described["paths"].items():
        for method, operation in operations.items():
            yield (start := f"{method.upper()} {path}")
            asked = (it for it in operation["parameters"] if it["in"] == "query")
            yield from (f"{start} ?{it['name']}" for it in asked)
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from _keys(start, body["schema"], described["components"]["schemas"])


def _declarations(start, parent):
    for node in parent.get("inner", []):
        name, kind = node.get("name", ""), node["kind"]
        if kind in ("RecordDecl", "EnumDecl") and name.startswith("fwp_"):
            yield from _declarations(f"{start} {name}", node)
        elif kind in ("FunctionDecl", "FieldDecl", "EnumConstantDecl"):
            yield f"{start} {name}: {node['type']['qualType']}"


def _header(name):
    path = LIBS / "include" / name
    dump = ["-fsyntax-only", "-Xclang", "-ast-dump=json", "-x", "c", path]
    tree = json.loads(toolchain.zig("clang", *toolchain.c_flags(X86_64), *dump).stdout)
    yield from (it for it in _declarations(name, tree) if it.startswith(f"{name} fwp_"))
    macros = re.findall(r"#define (FWP_\w*[A-Z])[ (]", path.read_text())
    yield from (f"{name} {it}" for it in macros)


def _plugin_headers():
    """Their names alone. One that ends in `_` is private."""
    text = "".join(it.read_text() for it in LIBS.glob("lookup/*.h"))
    names = re.findall(r"\b(?:edge|EDGE)_\w*[^\W_]\b", text)
    return (f"edge_lookup.h {it}" for it in names if not it.endswith("_H"))


def _python(start, value):
    yield start
    if inspect.isfunction(value):
        for at, it in enumerate(inspect.signature(value).parameters.values()):
            if it.name not in ("self", "_"):
                yield f"{start} {it.name}" + f" at {at}" * (it.kind != it.KEYWORD_ONLY)
    elif inspect.isclass(value):
        own = {**dict.fromkeys(inspect.get_annotations(value)), **vars(value)}
        for name, member in own.items():
            is_for_users = name == "__init__" and value in (testing.Host, testing.Client)
            if is_for_users or name in ("__call__", "__enter__") or not name.startswith("_"):
                yield from _python(f"{start}.{name}", member)


def lines():
    found = {*_commands("edgectl", main), *_files(), *_routes(), *_pytest_options()}
    found |= {*_header("fwp.h"), *_header("fwp_calls.h"), *_plugin_headers()}
    for name in testing.__all__:
        found |= {*_python(f"edgectl.testing.{name}", getattr(testing, name))}
    return found
