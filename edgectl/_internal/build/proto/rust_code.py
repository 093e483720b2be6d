"""Generates the Rust module of `fwp::procedures!`, which wraps the C that c_code.py generates."""

import re
from pathlib import Path
from typing import Any

from edgectl._internal.build import templates
from edgectl._internal.build.proto import c_code
from edgectl._internal.build.rust import fwp_crate
from edgectl._internal.proto.schema import Enum, Field, Message, Place, Procedure

_FILE = ".edgectl/procedures.rs"  # from the package's folder
_PRIVATE = "generated_c"  # the module that holds the C side
_RESERVED = """_ abstract as async await become box break const continue crate do dyn else enum
extern false final fn for gen if impl in let loop macro match mod move mut override priv pub ref
return self Self static struct super trait true try type typeof unsafe unsized use virtual where
while yield
"""
# By the name of a type in a .proto.
_SCALARS = {
    "bool": "bool",
    "float": "f32",
    "double": "f64",
    **dict.fromkeys(("int32", "sint32", "sfixed32"), "i32"),
    **dict.fromkeys(("int64", "sint64", "sfixed64"), "i64"),
    **dict.fromkeys(("uint32", "fixed32"), "u32"),
    **dict.fromkeys(("uint64", "fixed64"), "u64"),
}


def _rust_name(name: str) -> str:
    identifier = re.sub("[.-]", "_", name)
    return f"{identifier}_" if identifier in _RESERVED.split() else identifier


class _Namespace(c_code.Namespace):
    language = "Rust"
    spell = staticmethod(_rust_name)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _types_of(field: Field) -> tuple[str, str]:
    """The type of one of a field's values: for the user, and in the layout of C."""
    if field.message:
        return _rust_name(field.message.name), _rust_name(field.message.name)
    if field.enum:
        return _rust_name(field.enum.name), f"super::{_rust_name(field.enum.name)}"
    if field.type == "string":
        return "::std::string::String", f"::fwp::generated::Text<{field.max_size + 1}>"
    if field.type == "bytes":
        return "::std::vec::Vec<u8>", f"::fwp::generated::Bytes<{field.max_size}>"
    return _SCALARS[field.type], _SCALARS[field.type]


def _field(field: Field, names: _Namespace) -> dict[str, str | None]:
    value, raw = _types_of(field)
    shape = None
    if field.max_count:
        shape, value, raw = "repeated", f"::std::vec::Vec<{value}>", f"[{raw}; {field.max_count}]"
    elif field.is_optional:
        shape, value = "optional", f"::std::option::Option<{value}>"
    name = names.claim(field.name, field.place)
    return {"name": name, "shape": shape, "type": value, "raw_type": raw}


def _struct(message: Message, items: _Namespace) -> dict[str, Any]:
    names = _Namespace()
    fields = [_field(field, names) for field in message.fields]
    return {"name": items.claim(message.name, message.place), "fields": fields}


def _enum(enum: Enum, items: _Namespace) -> dict[str, Any]:
    names = _Namespace()
    constants = {names.claim(name, enum.place): number for name, number in enum.values.items()}
    return {"name": items.claim(enum.name, enum.place), "constants": constants}


def _procedures(symbols: dict[str, Procedure]) -> list[dict[str, str]]:
    """Describes one service's procedures, which are given by the names of their C functions."""
    names = _Namespace()
    return [
        {
            "name": procedure.name,
            "symbol": symbol,
            "function": names.claim(_snake_case(procedure.name.partition(".")[2]), procedure.place),
            "request": _rust_name(procedure.request.name),
            "reply": _rust_name(procedure.reply.name),
        }
        for symbol, procedure in symbols.items()
    ]


def module(procedures: c_code.Procedures) -> str:
    """The module's text. Raises Unsupported if two things would have the same name."""
    if not procedures.is_served_in_rust:
        procedures = procedures._replace(served=None)
    served = procedures.served
    items = _Namespace({_PRIVATE})
    declared = c_code.types(procedures)
    own = served.procedures.values() if served else ()
    backends = [
        {
            "backend": backend,
            "name": items.claim(backend, Place()),
            "procedures": _procedures(
                {c_code.stub_name(backend, it): it for it in schema.procedures.values()}
            ),
        }
        for backend, schema in procedures.called
    ]
    return templates.render(
        "procedures.rs.j2",
        private=_PRIVATE,
        services=list(dict.fromkeys(schema.name for schema in procedures.schemas)),
        enums=[_enum(it, items) for it in declared if isinstance(it, Enum)],
        structs=[_struct(it, items) for it in declared if isinstance(it, Message)],
        backends=backends,
        service=items.claim(served.name, served.place) if served else None,
        dispatch=f"{served.name}_dispatch" if served else None,
        procedures=_procedures({c_code.c_name(it.name): it for it in own}),
    )


def provide(manifest: Path, procedures: c_code.Procedures) -> None:
    """Writes the module into a package. An unchanged file keeps its time, as Cargo needs."""
    path = manifest.parent / _FILE
    files = {path: module(procedures).encode(), path.with_name(".gitignore"): fwp_crate.GITIGNORE}
    fwp_crate.write_changed(files)
