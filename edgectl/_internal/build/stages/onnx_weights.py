"""Reads the weights that an ONNX model keeps in other files, as PyTorch exports it by default.

A model may come from anywhere, and its weights go into a bundle that others get. So it may name
only files in its own folder. A ValueError's second line is its fix.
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
    """Those of initializers, attributes, subgraphs and functions alike."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from _tensors(each)


def _file(folder: Path, location: str) -> Path:
    if "\0" in location:
        raise ValueError(f"names a file with a zero byte\n{_EXPORT_AGAIN}")
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(folder):
        cause = f"keeps weights in {shown(location)}, which is outside its folder"
        raise ValueError(f"{cause}\nSave it with its weights beside it, and not behind a link.")
    inputs.note(folder / location)
    if not os.path.isfile(path):  # noqa: PTH113 (a long name is no error)
        cause = f"keeps weights in {shown(location)}, and there is no such file"
        raise ValueError(f"{cause}\nCopy that file to the model's folder too.")
    return path


def _number(about: dict[str, str], key: str, default: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := about.get(key, str(default))):
        raise ValueError(f"has weights whose {key} is {shown(text)}\n{_EXPORT_AGAIN}")
    return int(text)


def embed(model: Any, path: Path, limit: int) -> None:
    """Moves the weights into the model from `path`. Both may take `limit` bytes together."""
    folder, total = path.parent.resolve(), path.stat().st_size
    for tensor in _tensors(model):
        if tensor.data_location == _EXTERNAL:
            # A text that is not UTF-8 comes as bytes.
            about = {os.fsdecode(it.key): os.fsdecode(it.value) for it in tensor.external_data}
            location = about.get("location", "")
            file = _file(folder, location)
            size = file.stat().st_size
            offset = _number(about, "offset", 0)
            length = _number(about, "length", max(size - offset, 0))
            if offset + length > size:
                cause = f"has weights past the end of {shown(location)}"
                raise ValueError(f"{cause}\n{_EXPORT_AGAIN}")
            if (total := total + length) > limit:
                raise ValueError(f"is larger than {limit >> 20} MiB with its weights")
            with file.open("rb") as weights:
                weights.seek(offset)
                tensor.raw_data = weights.read(length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
