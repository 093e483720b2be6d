"""Reads a service out of a descriptor set, and refuses what is outside the supported subset.

The set may be hostile, since a hub takes it from a tenant. Every message gets a bounded size, so
that a stage can hold it in a plain C struct and send it in one datagram or frame.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2 as pb
from google.protobuf.unknown_fields import UnknownFieldSet

from edgectl._internal.errors import shown

MAX_ENCODED = 1440  # bytes; with a reply's status byte, the most that `caplets` encrypts
MAX_ENCODED_ON_STREAM = 32 << 10  # bytes, in a call between chains
MAX_DEPTH = 8
MAX_FIELDS = 64  # in one message
MAX_MESSAGES = 128
MAX_PROCEDURES = 64
MAX_NAME = 63  # characters

# Field numbers in descriptor.proto, of which the path of a `Place` is made.
_FILE_MESSAGES = 4
_FILE_ENUMS = 5
_FILE_SERVICES = 6
_FILE_SYNTAX = 12
_MESSAGE_FIELDS = 2
_MESSAGE_NESTED = 3
_MESSAGE_ENUMS = 4
_SERVICE_METHODS = 2


class _LimitOption(NamedTuple):
    """A field option that libs/service/edgectl.proto declares."""

    name: str
    number: int
    default: int
    is_for: str  # the kind of field, as an error names it


_MAX_SIZE = _LimitOption("max_size", 57001, default=64, is_for="`string` or `bytes`")
_MAX_COUNT = _LimitOption("max_count", 57002, default=8, is_for="`repeated`")


class _Shape(NamedTuple):
    """What must match for a field to be that of a well-known type."""

    name: str
    number: int
    type: str
    max_count: int = 0


# The supported types of google.protobuf. JSON has special forms for them, which rely on their
# fields, so a descriptor may not redefine them.
_TIME = [_Shape("seconds", 1, "int64"), _Shape("nanos", 2, "int32")]
_WELL_KNOWN = {"Empty": [], "Timestamp": _TIME, "Duration": _TIME}

# The most bytes that a value of each scalar type takes when it is encoded.
_MAX_SCALAR_SIZE = {
    "bool": 1,
    **dict.fromkeys(("float", "fixed32", "sfixed32"), 4),
    **dict.fromkeys(("uint32", "sint32"), 5),
    **dict.fromkeys(("double", "fixed64", "sfixed64"), 8),
    **dict.fromkeys(("int32", "enum", "int64", "uint64", "sint64"), 10),
}


class Place(NamedTuple):
    """Identifies a declaration, so that the build can look up its line."""

    file: str = ""
    path: tuple[int, ...] = ()  # field numbers and indices, as in descriptor.proto's SourceCodeInfo

    def at(self, *more: int) -> "Place":
        return Place(self.file, (*self.path, *more))


class Unsupported(ValueError):
    """A declaration is outside the subset. The message is the cause, and then a line of fix."""

    def __init__(self, place: Place, cause: str, fix: str) -> None:
        super().__init__(f"{cause}\n{fix}")
        self.place = place


@dataclass(frozen=True, eq=False)
class Enum:
    name: str  # within its package
    place: Place
    values: dict[str, int]


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    place: Place
    number: int
    type: str  # as in a .proto, or `enum` or `message`
    is_optional: bool  # whether it can be absent, as opposed to zero
    max_size: int  # 0 unless a string or bytes
    max_count: int  # 0 unless repeated
    message: "Message | None"
    enum: Enum | None

    @property
    def max_encoded(self) -> int:
        """The most bytes that the field takes when it is encoded."""
        tag_size = _varint_size(self.number << 3)  # the low three bits are the wire type
        count = self.max_count or 1
        if self.type in _MAX_SCALAR_SIZE:
            # Repeated scalars are packed: one tag and one length, and then all the values.
            size = count * _MAX_SCALAR_SIZE[self.type]
            length_size = _varint_size(size) if self.max_count else 0
            return tag_size + length_size + size
        size = self.message.max_encoded if self.message else self.max_size
        return count * (tag_size + _varint_size(size) + size)


@dataclass(frozen=True, eq=False)
class Message:
    name: str  # within its package
    full_name: str
    place: Place
    fields: list[Field]
    depth: int  # 1 if it holds no other message
    max_encoded: int  # bytes


@dataclass(frozen=True, eq=False)
class Procedure:
    name: str  # `Service.Method`, which is also the capability that a token needs for it
    place: Place
    request: Message
    reply: Message
    is_idempotent: bool


class _Declaration(NamedTuple):
    """A message or an enum, as the descriptor set has it."""

    descriptor: Any
    file: pb.FileDescriptorProto
    place: Place
    short_name: str  # within its package


def _varint_size(value: int) -> int:
    return max(1, (value.bit_length() + 6) // 7)


def _checked_name(name: str, place: Place) -> str:
    if len(name) > MAX_NAME:
        raise Unsupported(place, f"{shown(name)} is over {MAX_NAME} characters", "Shorten it.")
    return name


def _limit(
    field: pb.FieldDescriptorProto, place: Place, option: _LimitOption, *, applies: bool
) -> int:
    """The option's value or default for this field, or 0 if it does not apply to such a field."""
    # The protobuf library has not loaded edgectl.proto, so it keeps those options as unknown.
    unknown: Any = UnknownFieldSet(field.options)
    given = {entry.field_number: entry.data for entry in unknown}
    if option.number not in given:
        return option.default if applies else 0
    value = given[option.number]
    if not applies or not isinstance(value, int) or value == 0:
        fix = f"It is for a {option.is_for} field, and must be at least 1."
        raise Unsupported(place, f"{shown(field.name)} cannot have this `{option.name}`", fix)
    return value


def _not_well_known(name: str, used_at: Place) -> Unsupported:
    fix = f"Of google.protobuf, use only {', '.join(_WELL_KNOWN)}."
    return Unsupported(used_at, f"{shown(name[1:])} is not supported", fix)


class Schema:
    """The service in the last of `files`, and the messages and enums that its procedures use.

    A DescriptorPool must have accepted the files. Types are keyed as descriptors refer to them: by
    their full names, with a leading dot.
    """

    def __init__(self, files: list[pb.FileDescriptorProto], *, on_stream: bool = False) -> None:
        self._on_stream = on_stream
        self.messages: dict[str, Message] = {}  # each comes after the messages that it holds
        self.enums: dict[str, Enum] = {}
        self._declarations: dict[str, _Declaration] = {}
        for file in files:
            scope = f".{file.package}" if file.package else ""
            self._declare(file, scope, Place(file.name).at(_FILE_MESSAGES), file.message_type)
            self._declare(file, scope, Place(file.name).at(_FILE_ENUMS), file.enum_type)

        file = files[-1]
        if len(file.service) != 1:
            cause = f"it has {len(file.service)} services, and needs exactly one"
            fix = "Write it like `service Sensor { rpc Read(Query) returns (Reading); }`."
            raise Unsupported(Place(file.name).at(_FILE_SERVICES, 1), cause, fix)
        service = file.service[0]
        self.place = Place(file.name).at(_FILE_SERVICES, 0)
        self.name: str = service.name
        if not 1 <= len(service.method) <= MAX_PROCEDURES:
            cause = f"the service has {len(service.method)} procedures"
            raise Unsupported(self.place, cause, f"Give it 1 to {MAX_PROCEDURES}.")
        if self.name == "caplets":
            raise Unsupported(self.place, "`caplets` has procedures of its own", "Rename it.")

        self.procedures: dict[str, Procedure] = {}
        for index, method in enumerate(service.method):
            procedure = self._procedure(method, self.place.at(_SERVICE_METHODS, index))
            self.procedures[procedure.name] = procedure

    def _declare(
        self, file: pb.FileDescriptorProto, scope: str, place: Place, descriptors: Iterable[Any]
    ) -> None:
        """Indexes a list of messages or enums, and the types that are nested in them."""
        for index, descriptor in enumerate(descriptors):
            name = f"{scope}.{descriptor.name}"
            short_name = name[1:].removeprefix(f"{file.package}.")
            self._declarations[name] = _Declaration(descriptor, file, place.at(index), short_name)
            if isinstance(descriptor, pb.DescriptorProto):
                self._declare(file, name, place.at(index, _MESSAGE_NESTED), descriptor.nested_type)
                self._declare(file, name, place.at(index, _MESSAGE_ENUMS), descriptor.enum_type)

    def _find(self, name: str, kind: type, used_at: Place) -> _Declaration:
        found = self._declarations.get(name)
        if found is None or not isinstance(found.descriptor, kind):
            fix = "Have protoc make the set."
            raise Unsupported(used_at, f"{shown(name)} is not declared", fix)
        if found.file.syntax != "proto3":
            place = Place(found.file.name).at(_FILE_SYNTAX)
            fix = 'Start it with `syntax = "proto3";`.'
            raise Unsupported(place, f"{shown(found.file.name)} is not proto3", fix)
        _checked_name(found.short_name, found.place)
        return found

    def _procedure(self, method: pb.MethodDescriptorProto, place: Place) -> Procedure:
        if method.client_streaming or method.server_streaming:
            raise Unsupported(place, "`stream` is not supported", "Use a `repeated` field.")
        return Procedure(
            name=_checked_name(f"{self.name}.{method.name}", place),
            place=place,
            request=self._message(method.input_type, place, within=()),
            reply=self._message(method.output_type, place, within=()),
            is_idempotent=bool(method.options.idempotency_level),
        )

    def _message(self, name: str, used_at: Place, within: tuple[str, ...]) -> Message:
        """Reads a message, once. `within` names the messages that hold it, outermost first."""
        if name in within:
            raise Unsupported(used_at, f"{shown(name[1:])} holds itself", "Use a `repeated` field.")
        known = self.messages.get(name)
        if len(within) + (known.depth if known else 1) > MAX_DEPTH:
            raise Unsupported(used_at, f"messages nest over {MAX_DEPTH} deep", "Flatten them.")
        if known:
            return known

        descriptor, _, place, short_name = self._find(name, pb.DescriptorProto, used_at)
        if descriptor.options.map_entry:
            raise Unsupported(used_at, "`map` is not supported", "Use a `repeated` message.")
        if len(descriptor.field) > MAX_FIELDS or len(self.messages) + len(within) >= MAX_MESSAGES:
            cause = f"there are over {MAX_FIELDS} fields in a message, or {MAX_MESSAGES} messages"
            raise Unsupported(place, cause, "Use fewer.")
        is_googles = name.startswith(".google.protobuf.")
        if is_googles and short_name not in _WELL_KNOWN:
            raise _not_well_known(name, used_at)

        fields = [
            self._field(field, place.at(_MESSAGE_FIELDS, index), (*within, name))
            for index, field in enumerate(descriptor.field)
        ]
        shapes = [_Shape(field.name, field.number, field.type, field.max_count) for field in fields]
        if is_googles and shapes != _WELL_KNOWN[short_name]:
            raise _not_well_known(name, used_at)
        size = sum(field.max_encoded for field in fields)
        limit = MAX_ENCODED_ON_STREAM if self._on_stream else MAX_ENCODED
        if size > limit:
            cause = f"{shown(short_name)} can take {size:,} bytes"
            fix = 'Import "edgectl.proto", and lower `(edgectl.max_size)` or `(edgectl.max_count)`.'
            carrier = "a call" if self._on_stream else "a datagram"
            raise Unsupported(place, f"{cause}, and {carrier} has {limit:,}", fix)
        depth = 1 + max((field.message.depth for field in fields if field.message), default=0)
        self.messages[name] = Message(short_name, name[1:], place, fields, depth, size)
        return self.messages[name]

    def _enum(self, name: str, used_at: Place) -> Enum:
        if name not in self.enums:
            descriptor, _, place, short_name = self._find(name, pb.EnumDescriptorProto, used_at)
            values = {_checked_name(value.name, place): value.number for value in descriptor.value}
            self.enums[name] = Enum(short_name, place, values)
        return self.enums[name]

    def _field(
        self, field: pb.FieldDescriptorProto, place: Place, within: tuple[str, ...]
    ) -> Field:
        kind = field.Type.Name(field.type).removeprefix("TYPE_").lower()
        # A descriptor puts each `optional` field in a `oneof` of its own.
        is_in_oneof = field.HasField("oneof_index") and not field.proto3_optional
        if kind == "group" or is_in_oneof:
            keyword = "group" if kind == "group" else "oneof"
            raise Unsupported(place, f"`{keyword}` is not supported", "Use `optional` fields.")
        is_repeated = field.label == field.LABEL_REPEATED
        return Field(
            name=_checked_name(field.name, place),
            place=place,
            number=field.number,
            type=kind,
            is_optional=field.proto3_optional or (kind == "message" and not is_repeated),
            max_size=_limit(field, place, _MAX_SIZE, applies=kind in ("string", "bytes")),
            max_count=_limit(field, place, _MAX_COUNT, applies=is_repeated),
            message=self._message(field.type_name, place, within) if kind == "message" else None,
            enum=self._enum(field.type_name, place) if kind == "enum" else None,
        )
