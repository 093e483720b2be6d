"""Turns JSON into a procedure's arguments, and its reply into JSON.

The hub and `edgectl cap` call devices through this. A ValueError has the cause on its first line
and the fix on its second.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from edgectl._internal.config import units
from edgectl._internal.errors import shown, suggest
from edgectl._internal.proto.schema import Message, Procedure, Schema

MAX_DESCRIPTOR = 64 << 10  # bytes

# The first byte of a reply says what follows it.
_RESULT = b"\0"  # the encoded reply message
_FAILURE = b"\1"  # text


class Failure(Exception):
    """A device answered with an error text, or with a reply that cannot be read."""


def _check(message: Message, value: Any, path: str = "") -> None:
    """Raises ValueError if a parsed message does not fit its C struct on the device."""
    for field in message.fields:
        name = path + field.name
        content = getattr(value, field.name)
        items = content if field.max_count else [content]
        if field.max_count and len(items) > field.max_count:
            raise ValueError(f"`{name}` has {len(items)} items, and the most is {field.max_count}")
        for item in items:
            if field.message:
                _check(field.message, item, f"{name}.")
            elif field.type == "string" and "\0" in item:
                raise ValueError(f"`{name}` holds a zero byte")
            elif field.max_size:
                size = len(item.encode() if field.type == "string" else item)
                if size > field.max_size:
                    raise ValueError(f"`{name}` has {size} bytes, and the most is {field.max_size}")


def outline(message: Message) -> dict[str, str]:
    """The type of each of a message's fields, as a .proto writes it."""
    types = {}
    for field in message.fields:
        declared = field.message or field.enum
        name = declared.name if declared else field.type
        types[field.name] = f"repeated {name}" if field.max_count else name
    return types


class Service:
    """The one service of a .proto, with its `procedures` by full name."""

    def __init__(self, descriptor: bytes, *, on_stream: bool = False) -> None:
        """Reads a FileDescriptorSet, as `protoc --include_imports` writes it."""
        if len(descriptor) > MAX_DESCRIPTOR:
            cause = f"the descriptor is larger than {units.show_size(MAX_DESCRIPTOR)}"
            raise ValueError(f"{cause}\nLeave out what the service does not use.")
        self.descriptor = descriptor
        self._pool = descriptor_pool.DescriptorPool()
        try:
            files = list(descriptor_pb2.FileDescriptorSet.FromString(descriptor).file)
            if not files or len({file.name for file in files}) != len(files):
                raise TypeError("it has no file, or one twice")
            for file in files:
                self._pool.Add(file)
        except (DecodeError, TypeError, ValueError) as error:
            fix = "Make it with `protoc --include_imports --descriptor_set_out`."
            raise ValueError(f"the descriptor is not valid: {str(error)[:200]}\n{fix}") from None
        self.schema = Schema(files, on_stream=on_stream)
        self.procedures = self.schema.procedures

    def find(self, name: str) -> Procedure:
        """Looks up a procedure, whose name may leave out the service's."""
        found = self.procedures.get(name) or self.procedures.get(f"{self.schema.name}.{name}")
        if not found:
            full = name if "." in name else f"{self.schema.name}.{name}"
            raise ValueError(
                f"there is no procedure {shown(name)}\n{suggest(full, self.procedures)}"
            )
        return found

    def _new(self, message: Message) -> Any:
        descriptor = self._pool.FindMessageTypeByName(message.full_name)
        return message_factory.GetMessageClass(descriptor)()

    def encode(self, procedure: Procedure, arguments: Any) -> bytes:
        """Encodes JSON arguments as the procedure's request."""
        message = procedure.request
        value = self._new(message)
        try:
            # In JSON, a well-known type such as Timestamp is a string.
            if not (isinstance(arguments, dict) or message.full_name.startswith("google.")):
                raise ValueError("they must be a JSON object")
            _check(message, json_format.ParseDict(arguments, value))
        except (json_format.Error, ValueError, TypeError, OverflowError) as error:
            cause = str(error).partition("\n")[0][:300].rstrip(".")
            described = [f"{name} ({kind})" for name, kind in outline(message).items()]
            fields = ", ".join(described) or "nothing"
            raise ValueError(
                f"wrong arguments for {procedure.name}: {cause}\nIt takes: {fields}."
            ) from None
        return bytes(value.SerializeToString())

    def as_json(self, message: Message, data: bytes) -> Any:
        """Decodes a message into JSON values, with the field names of the .proto."""
        value = self._new(message)
        value.ParseFromString(data)
        _check(message, value)
        return json_format.MessageToDict(
            value, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )

    def result(self, procedure: Procedure, reply: bytes) -> Any:
        """Returns a device's reply as JSON values. Raises Failure if it holds no result."""
        if reply[:1] == _FAILURE:
            raise Failure(reply[1:].decode(errors="replace"))
        try:
            if reply[:1] == _RESULT:
                return self.as_json(procedure.reply, reply[1:])
        except (DecodeError, json_format.Error, ValueError):
            pass
        raise Failure(f"it ran, but its reply is no {procedure.reply.name} of this .proto")
