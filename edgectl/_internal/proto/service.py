"""Turns JSON into a procedure's arguments, and its reply into JSON.

A ValueError's second line is its fix.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from edgectl._internal.config import units
from edgectl._internal.errors import shown, suggest
from edgectl._internal.proto.schema import Message, Procedure, Schema

MAX_DESCRIPTOR = 64 << 10


class Failure(Exception):
    """What a device said in place of a result."""


def _check(message: Message, value: Any, path: str = "") -> None:
    """Holds it to what its struct has room for."""
    for field in message.fields:
        name, held = path + field.name, getattr(value, field.name)
        if field.max_count and len(held) > field.max_count:
            raise ValueError(f"`{name}` has {len(held)} items, and the most is {field.max_count}")
        for each in held if field.max_count else [held]:
            if field.message:
                _check(field.message, each, f"{name}.")
            elif field.type == "string" and "\0" in each:
                raise ValueError(f"`{name}` holds a zero byte")
            elif field.max_size:
                size = len(each.encode() if field.type == "string" else each)
                if size > field.max_size:
                    raise ValueError(f"`{name}` has {size} bytes, and the most is {field.max_size}")


def outline(message: Message) -> dict[str, str]:
    """Its fields' types, as in a .proto."""
    return {
        it.name: "repeated " * bool(it.max_count)
        + (named.name if (named := it.message or it.enum) else it.type)
        for it in message.fields
    }


class Service:
    def __init__(self, descriptor: bytes) -> None:
        """From a FileDescriptorSet, as `protoc --include_imports` writes it."""
        if len(descriptor) > MAX_DESCRIPTOR:
            cause = f"the descriptor is larger than {units.show_size(MAX_DESCRIPTOR)}"
            raise ValueError(f"{cause}\nLeave out what the service does not use.")
        self.descriptor, self._pool = descriptor, descriptor_pool.DescriptorPool()
        try:
            files = list(descriptor_pb2.FileDescriptorSet.FromString(descriptor).file)
            if len({it.name for it in files}) != max(len(files), 1):
                raise TypeError("it has no file, or one twice")
            for file in files:
                self._pool.Add(file)
        except (DecodeError, TypeError, ValueError) as error:
            fix = "Make it with `protoc --include_imports --descriptor_set_out`."
            raise ValueError(f"the descriptor is not valid: {str(error)[:200]}\n{fix}") from None
        self.schema = Schema(files)
        self.procedures = self.schema.procedures

    def find(self, name: str) -> Procedure:
        """With or without the service's name."""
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
        value = self._new(message := procedure.request)
        try:
            if not (isinstance(arguments, dict) or message.full_name.startswith("google.")):
                raise ValueError("they must be a JSON object")
            _check(message, json_format.ParseDict(arguments, value))
        except (json_format.Error, ValueError, TypeError, OverflowError) as error:
            cause = str(error).partition("\n")[0][:300].rstrip(".")
            fields = (
                ", ".join(f"{name} ({it})" for name, it in outline(message).items()) or "nothing"
            )
            raise ValueError(
                f"wrong arguments for {procedure.name}: {cause}\nIt takes: {fields}."
            ) from None
        return bytes(value.SerializeToString())

    def as_json(self, message: Message, data: bytes) -> Any:
        value = self._new(message)
        value.ParseFromString(data)
        _check(message, value)
        return json_format.MessageToDict(
            value, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )

    def result(self, procedure: Procedure, reply: bytes) -> Any:
        """Raises Failure."""
        if reply[:1] == b"\1":
            raise Failure(reply[1:].decode(errors="replace"))
        try:
            if reply[:1] == b"\0":
                return self.as_json(procedure.reply, reply[1:])
        except (DecodeError, json_format.Error, ValueError):
            pass
        raise Failure(f"it ran, but its reply is no {procedure.reply.name} of this .proto")
