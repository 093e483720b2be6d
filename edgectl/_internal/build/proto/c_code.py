"""Writes a service's header, and its tables for libs/service. protoc has checked every name."""

from pathlib import Path
from typing import Any

from edgectl._internal.build import cache, templates
from edgectl._internal.places import LIBS
from edgectl._internal.proto.schema import Field, Message, Place, Schema, Unsupported

FLAGS = [f"-I{LIBS}/service"]

_RESERVED = """asm auto bool break case char const continue default do double else enum errno extern
false float for goto if inline int linux long NULL register restrict return short signed sizeof
static stderr stdin stdout struct switch true typedef typeof union unix unsigned void volatile while
"""
# A value's type in C, and how it is sent.
_TYPES = {
    "bool": ("bool", "BOOL"),
    "int32": ("int32_t", "INT32"),
    "enum": ("int32_t", "INT32"),  # it may hold a value from a later .proto
    "int64": ("int64_t", "UNSIGNED"),
    "uint32": ("uint32_t", "UNSIGNED"),
    "uint64": ("uint64_t", "UNSIGNED"),
    "sint32": ("int32_t", "ZIGZAG"),
    "sint64": ("int64_t", "ZIGZAG"),
    "fixed32": ("uint32_t", "FIXED"),
    "fixed64": ("uint64_t", "FIXED"),
    "sfixed32": ("int32_t", "FIXED"),
    "sfixed64": ("int64_t", "FIXED"),
    "float": ("float", "FIXED"),
    "double": ("double", "FIXED"),
    "string": ("char", "STRING"),
    "bytes": ("struct {{ uint16_t len; uint8_t data[{size}]; }}", "BYTES"),
    "message": ("struct {struct}", "MESSAGE"),
}


def _c(name: str) -> str:
    return name.replace(".", "_") + "_" * (name in _RESERVED.split())


class _Scope(set[str]):
    def claim(self, name: str, place: Place) -> str:
        if (word := _c(name)) in self:
            raise Unsupported(place, f"two things would be named `{word}` in C", "Rename one.")
        self.add(word)
        return word


def _field(field: Field, scope: _Scope, members: list[str]) -> dict[str, Any]:
    member, (kind, sent_as) = scope.claim(field.name, field.place), _TYPES[field.type]
    struct, shape, mark = field.message and _c(field.message.name), "PLAIN", None
    if field.max_count:
        shape, mark = "REPEATED", scope.claim(f"{field.name}_count", field.place)
        members.append(f"uint16_t {mark};")
    elif field.is_optional:
        shape, mark = "OPTIONAL", scope.claim(f"has_{field.name}", field.place)
        members.append(f"bool {mark};")
    sizes = [field.max_count, (field.max_size + 1) * (field.type == "string")]
    members.append(
        f"{kind.format(size=field.max_size, struct=struct)} {member}"
        + "".join(f"[{it}]" for it in sizes if it)
        + (f"; /* enum {_c(field.enum.name)} */" if field.enum else ";")
    )
    return {
        "number": field.number,
        "type": sent_as,
        "shape": shape,
        "member": member,
        "mark": mark,
        "struct": struct,
        "max_size": field.max_size,
        "max_count": field.max_count or 1,
    }


def _struct(message: Message, tags: _Scope) -> dict[str, Any]:
    scope, members = _Scope(), list[str]()
    fields = [_field(it, scope, members) for it in message.fields]
    fields.sort(key=lambda it: -it["number"])
    return {"name": tags.claim(message.name, message.place), "members": members, "fields": fields}


def _render(template: str, schema: Schema) -> str:
    tags, names = _Scope(), _Scope({f"{schema.name}_dispatch"})
    enums = {
        tags.claim(it.name, it.place): {
            names.claim(f"{it.name}.{name}", it.place): number for name, number in it.values.items()
        }
        for it in schema.enums.values()
    }
    structs = [_struct(it, tags) for it in schema.messages.values()]
    procedures = [
        {
            "name": it.name,
            "function": names.claim(it.name, it.place),
            "request": _c(it.request.name),
            "reply": _c(it.reply.name),
            "max_encoded": it.reply.max_encoded,
        }
        for it in schema.procedures.values()
    ]
    return templates.render(
        template, name=schema.name, enums=enums, structs=structs, procedures=procedures
    )


def header(schema: Schema) -> str:
    return _render("service.h.j2", schema)


def tables(schema: Schema) -> str:
    return _render("service.c.j2", schema).replace("#pragma once\n", "")


def include_flags(schema: Schema) -> list[str]:
    """With which a stage finds FILE.pb.h."""
    return cache.header_flags(f"{Path(schema.place.file).stem}.pb.h", header(schema))
