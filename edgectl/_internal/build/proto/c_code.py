"""Generates the C for a stage's .proto files: its header, and tables for the code in libs/service.

The .proto compiler has checked that every name is an identifier, so names can go into C unescaped.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.build import cache, templates
from edgectl._internal.errors import shown
from edgectl._internal.places import LIBS
from edgectl._internal.proto.schema import (
    Enum,
    Field,
    Message,
    Place,
    Procedure,
    Schema,
    Unsupported,
)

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


class Procedures(NamedTuple):
    """What one stage serves and calls."""

    served: Schema | None = None
    on_stream: bool = False  # whether the calls that it serves come on streams, or in datagrams
    is_served_in_rust: bool = False
    called: tuple[tuple[str, Schema], ...] = ()  # each with the name of its backend

    @property
    def schemas(self) -> list[Schema]:
        called = [schema for _, schema in self.called]
        return [self.served, *called] if self.served else called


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


def c_name(name: str) -> str:
    identifier = name.replace(".", "_")
    return f"{identifier}_" if name in _RESERVED.split() else identifier


def _for_cxx(declarations: str) -> str:
    """Adds an underscore to each name that is a keyword of C++."""
    return re.sub(rf"\b({'|'.join(_RESERVED_IN_CXX.split())})\b", r"\1_", declarations)


class Namespace(set[str]):
    """The identifiers that are taken in one of a language's namespaces."""

    language = "C"
    spell = staticmethod(c_name)

    def claim(self, name: str, place: Place) -> str:
        """Returns the identifier for a name. Raises Unsupported if that is taken."""
        identifier = self.spell(name)
        if identifier in self:
            cause = f"two things would be named `{identifier}` in {self.language}"
            raise Unsupported(place, cause, "Rename one.")
        self.add(identifier)
        return identifier


def _field(field: Field, member_names: Namespace, members: list[str]) -> dict[str, Any]:
    """Appends a field's declarations to `members`, and returns its row of the codec's table."""
    member = member_names.claim(field.name, field.place)
    struct = c_name(field.message.name) if field.message else None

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
        declaration += f" /* enum {c_name(field.enum.name)} */"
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


def _struct(message: Message) -> dict[str, Any]:
    member_names = Namespace()
    members: list[str] = []
    rows = [_field(field, member_names, members) for field in message.fields]
    rows.sort(key=lambda row: row["number"], reverse=True)  # the codec encodes from the end
    return {"name": c_name(message.name), "members": members, "fields": rows}


def types(procedures: Procedures) -> list[Enum | Message]:
    """The types of all of a stage's files, each after the types that it holds.

    Files share a type if their definitions of it give the same C, and else Unsupported is raised.
    """

    def definition(declared: Enum | Message) -> object:
        return declared.values if isinstance(declared, Enum) else _struct(declared)

    found: dict[str, Enum | Message] = {}
    for schema in procedures.schemas:
        tags = Namespace()
        declarations: list[Enum | Message] = [*schema.enums.values(), *schema.messages.values()]
        for declared in declarations:
            first = found.setdefault(tags.claim(declared.name, declared.place), declared)
            if definition(first) != definition(declared):
                cause = f"{shown(declared.name)} in {declared.place.file} differs from the type"
                cause += f" of that name in the stage's earlier file {first.place.file}"
                fix = "Rename one, which changes nothing on the wire. Or make the two the same."
                raise Unsupported(declared.place, cause, fix)
    return list(found.values())


def stub_name(backend: str, procedure: Procedure) -> str:
    """The name of the C function that calls a backend's procedure."""
    return f"{re.sub('[.-]', '_', backend)}_{procedure.name.partition('.')[2]}"


def _procedure(procedure: Procedure, function: str) -> dict[str, Any]:
    return {
        "name": procedure.name,
        "function": function,
        "request": c_name(procedure.request.name),
        "reply": c_name(procedure.reply.name),
        "max_request": procedure.request.max_encoded,
        "max_reply": procedure.reply.max_encoded,
        "is_idempotent": procedure.is_idempotent,
    }


def _render(template: str, procedures: Procedures) -> str:
    served = procedures.served
    # The names of functions, and of enums' values.
    identifiers = Namespace({f"{served.name}_dispatch"} if served else ())
    declared = types(procedures)
    enums = {
        c_name(enum.name): {
            identifiers.claim(f"{enum.name}.{name}", enum.place): number
            for name, number in enum.values.items()
        }
        for enum in declared
        if isinstance(enum, Enum)
    }
    own = [
        _procedure(procedure, identifiers.claim(procedure.name, procedure.place))
        for procedure in (served.procedures.values() if served else ())
    ]
    stubs = [
        _procedure(procedure, identifiers.claim(stub_name(backend, procedure), procedure.place))
        | {"backend": backend}
        for backend, schema in procedures.called
        for procedure in schema.procedures.values()
    ]
    return templates.render(
        template,
        name=served.name if served else None,
        services=list(dict.fromkeys(schema.name for schema in procedures.schemas)),
        on_stream=procedures.on_stream,
        enums=enums,
        structs=[_struct(message) for message in declared if isinstance(message, Message)],
        procedures=own,
        stubs=stubs,
        for_cxx=_for_cxx,
    )


def header(procedures: Procedures) -> str:
    """The structs, enums and prototypes that the stage includes."""
    return _render("service.h.j2", procedures)


def tables(procedures: Procedures) -> str:
    """The C file that describes the messages to the codec. It starts with the header's text."""
    return _render("service.c.j2", procedures).replace("#pragma once\n", "")


def include_flags(procedures: Procedures) -> list[str]:
    """The flags with which a stage finds its one header as FILE.pb.h, for each FILE.proto."""
    names = (f"{Path(schema.place.file).stem}.pb.h" for schema in procedures.schemas)
    first, *others = dict.fromkeys(names)
    flags = cache.header_flags(first, header(procedures))
    for name in others:
        flags += cache.header_flags(name, f"#include <{first}>\n")
    return flags
