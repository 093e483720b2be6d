"""Reads the weights that an ONNX model keeps in other files, as PyTorch exports it by default.

A model may come from anywhere, and its weights go into a bundle that others get. So it may name
only files in its own folder. infer.py shows a ValueError's first line after the model's name, and
its second line as the fix.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgectl._internal import inputs
from edgectl._internal.errors import shown

_EXTERNAL = 1  # TensorProto.EXTERNAL
_EXPORT_AGAIN = "Export it again, and keep all of its files together."


def _tensors(message: Any) -> Iterator[Any]:
    """Every tensor in a model: in initializers, attributes, subgraphs and functions alike."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            children = value if field.is_repeated else [value]
            for child in children:
                yield from _tensors(child)


def _file(folder: Path, location: str) -> Path:
    """The real path of a file of weights, which must be inside `folder`."""
    if "\0" in location:
        raise ValueError(f"names a file with a zero byte\n{_EXPORT_AGAIN}")
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(folder):
        cause = f"keeps weights in {shown(location)}, which is outside its folder"
        raise ValueError(f"{cause}\nSave it with its weights beside it, and not behind a link.")
    inputs.note(folder / location)
    # Unlike Path.is_file, this does not raise if the name is too long.
    if not os.path.isfile(path):  # noqa: PTH113
        cause = f"keeps weights in {shown(location)}, and there is no such file"
        raise ValueError(f"{cause}\nCopy that file to the model's folder too.")
    return path


def _number(external_data: dict[str, str], key: str, default: int) -> int:
    text = external_data.get(key, str(default))
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"has weights whose {key} is {shown(text)}\n{_EXPORT_AGAIN}")
    return int(text)


def embed(model: Any, path: Path, limit: int) -> None:
    """Copies external weights into `model`, which was loaded from `path`.

    The model's file and those weights may take `limit` bytes together.
    """
    folder = path.parent.resolve()
    total = path.stat().st_size
    for tensor in _tensors(model):
        if tensor.data_location != _EXTERNAL:
            continue
        # protobuf gives bytes in place of a string that is not UTF-8, and fsdecode takes either.
        external_data = {
            os.fsdecode(entry.key): os.fsdecode(entry.value) for entry in tensor.external_data
        }
        location = external_data.get("location", "")
        file = _file(folder, location)
        size = file.stat().st_size
        offset = _number(external_data, "offset", default=0)
        length = _number(external_data, "length", default=max(size - offset, 0))
        if offset + length > size:
            raise ValueError(f"has weights past the end of {shown(location)}\n{_EXPORT_AGAIN}")
        total += length
        if total > limit:
            raise ValueError(f"is larger than {limit >> 20} MiB with its weights")
        with file.open("rb") as weights:
            weights.seek(offset)
            tensor.raw_data = weights.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
