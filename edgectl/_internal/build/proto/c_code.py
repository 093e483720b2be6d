"""Generates a service's C: a header for its stage, and tables for the codec in libs/service.

The .proto compiler has checked that every name is an identifier, so names can go into C unescaped.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.build import cache, templates
from edgectl._internal.places import LIBS
from edgectl._internal.proto.schema import Field, Message, Place, Schema, Unsupported

FLAGS = [f"-I{LIBS}/service"]  # for compiling the tables

# C's keywords, and the usual macros, which a name from a .proto must avoid.
_RESERVED = """asm auto bool break case char const continue default do double else enum errno extern
false float for goto if inline int linux long NULL register restrict return short signed sizeof
static stderr stdin stdout struct switch true typedef typeof union unix unsigned void volatile while
"""
# The further keywords of C++, which C code has always been able to use as they are.
_RESERVED_IN_CXX = """alignas alignof and and_eq bitand bitor catch char8_t char16_t char32_t class
co_await co_return co_yield compl concept const_cast consteval constexpr constinit decltype delete
dynamic_cast explicit export friend mutable namespace new noexcept not not_eq nullptr operator or
or_eq private protected public reinterpret_cast requires static_assert static_cast template this
thread_local throw try typeid typename using virtual wchar_t xor xor_eq
"""


class _Type(NamedTuple):
    c_type: str  # a template for `str.format`
    encoding: str  # the end of a `SERVICE_` constant in libs/service/service.h


# By the name of a type in a .proto.
_TYPES = {
    "bool": _Type("bool", "BOOL"),
    "int32": _Type("int32_t", "INT32"),
    "enum": _Type("int32_t", "INT32"),  # not C's enum: a newer .proto may add values
    "int64": _Type("int64_t", "UNSIGNED"),
    "uint32": _Type("uint32_t", "UNSIGNED"),
    "uint64": _Type("uint64_t", "UNSIGNED"),
    "sint32": _Type("int32_t", "ZIGZAG"),
    "sint64": _Type("int64_t", "ZIGZAG"),
    "fixed32": _Type("uint32_t", "FIXED"),
    "fixed64": _Type("uint64_t", "FIXED"),
    "sfixed32": _Type("int32_t", "FIXED"),
    "sfixed64": _Type("int64_t", "FIXED"),
    "float": _Type("float", "FIXED"),
    "double": _Type("double", "FIXED"),
    "string": _Type("char", "STRING"),
    "bytes": _Type("struct {{ uint16_t len; uint8_t data[{size}]; }}", "BYTES"),
    "message": _Type("struct {struct}", "MESSAGE"),
}


def _c_name(name: str) -> str:
    identifier = name.replace(".", "_")
    return f"{identifier}_" if name in _RESERVED.split() else identifier


def _for_cxx(declarations: str) -> str:
    """Adds an underscore to each name that is a keyword of C++."""
    return re.sub(rf"\b({'|'.join(_RESERVED_IN_CXX.split())})\b", r"\1_", declarations)


class _Namespace(set[str]):
    """The identifiers that are taken in one of C's namespaces."""

    def claim(self, name: str, place: Place) -> str:
        """Returns the C identifier for a name. Raises Unsupported if that is taken."""
        identifier = _c_name(name)
        if identifier in self:
            cause = f"two things would be named `{identifier}` in C"
            raise Unsupported(place, cause, "Rename one.")
        self.add(identifier)
        return identifier


def _field(field: Field, member_names: _Namespace, members: list[str]) -> dict[str, Any]:
    """Appends a field's declarations to `members`, and returns its row of the codec's table."""
    member = member_names.claim(field.name, field.place)
    struct = _c_name(field.message.name) if field.message else None

    # `mark` is an extra member that holds a repeated field's count, or an optional one's presence.
    if field.max_count:
        shape = "REPEATED"
        mark = member_names.claim(f"{field.name}_count", field.place)
        members.append(f"uint16_t {mark};")
    elif field.is_optional:
        shape = "OPTIONAL"
        mark = member_names.claim(f"has_{field.name}", field.place)
        members.append(f"bool {mark};")
    else:
        shape = "PLAIN"
        mark = None

    c_type = _TYPES[field.type].c_type.format(size=field.max_size, struct=struct)
    declaration = f"{c_type} {member}"
    if field.max_count:
        declaration += f"[{field.max_count}]"
    if field.type == "string":
        declaration += f"[{field.max_size + 1}]"  # with room for the terminating zero
    declaration += ";"
    if field.enum:
        declaration += f" /* enum {_c_name(field.enum.name)} */"
    members.append(declaration)

    return {
        "number": field.number,
        "type": _TYPES[field.type].encoding,
        "shape": shape,
        "member": member,
        "mark": mark,
        "struct": struct,
        "max_size": field.max_size,
        "max_count": field.max_count or 1,
    }


def _struct(message: Message, tags: _Namespace) -> dict[str, Any]:
    member_names = _Namespace()
    members: list[str] = []
    rows = [_field(field, member_names, members) for field in message.fields]
    rows.sort(key=lambda row: row["number"], reverse=True)  # the codec encodes from the end
    return {"name": tags.claim(message.name, message.place), "members": members, "fields": rows}


def _render(template: str, schema: Schema) -> str:
    tags = _Namespace()  # of structs and enums
    identifiers = _Namespace({f"{schema.name}_dispatch"})  # of functions and enums' values
    enums = {
        tags.claim(enum.name, enum.place): {
            identifiers.claim(f"{enum.name}.{name}", enum.place): number
            for name, number in enum.values.items()
        }
        for enum in schema.enums.values()
    }
    structs = [_struct(message, tags) for message in schema.messages.values()]
    procedures = [
        {
            "name": procedure.name,
            "function": identifiers.claim(procedure.name, procedure.place),
            "request": _c_name(procedure.request.name),
            "reply": _c_name(procedure.reply.name),
            "max_encoded": procedure.reply.max_encoded,
        }
        for procedure in schema.procedures.values()
    ]
    return templates.render(
        template,
        name=schema.name,
        enums=enums,
        structs=structs,
        procedures=procedures,
        for_cxx=_for_cxx,
    )


def header(schema: Schema) -> str:
    """The structs, enums and prototypes that the stage includes."""
    return _render("service.h.j2", schema)


def tables(schema: Schema) -> str:
    """The C file that describes the messages to the codec. It starts with the header's text."""
    return _render("service.c.j2", schema).replace("#pragma once\n", "")


def include_flags(schema: Schema) -> list[str]:
    """The compiler flags with which a stage finds the header of FILE.proto as FILE.pb.h."""
    return cache.header_flags(f"{Path(schema.place.file).stem}.pb.h", header(schema))
