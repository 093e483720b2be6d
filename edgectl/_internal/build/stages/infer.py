"""The build's part of the `infer` stage: compiles an ONNX model to C with emx-onnx-cgen.

The model is untrusted, and `onnx` is an optional dependency.
"""

import hashlib
import importlib.metadata
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.build import cache, toolchain
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import c
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.stages import Stage, onnx_weights
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake

MAX_MODEL = 32 << 20  # bytes, with its weights
MAX_INPUTS = 1 << 20  # floats
MAX_OUTPUTS = 3000  # floats, so that the answer fits one message
_COMPILER = "emx-onnx-cgen"
_TIMEOUT_SECONDS = 600
_FLOAT = 1  # TensorProto.FLOAT


class _Interface(NamedTuple):
    """What a model takes and gives."""

    inputs: int  # floats
    outputs: int
    compiler_options: list[str]  # which fix a variable batch size at 1


def _refusal(stage: Stage, cause: str, fix: str = "") -> Mistake:
    return stage.mistake("model", f"the model {stage.packed.name} {cause}", fix)


def _read(stage: Stage) -> Any:
    """Loads the model as a ModelProto, with its weights inside and its text made safe for C."""
    try:
        import onnx
        from google.protobuf.message import DecodeError

        importlib.metadata.version(_COMPILER)  # raises an ImportError if it is not installed
    except ImportError:
        fix = "Install edgectl with its `infer` extra: `pip install '.[infer]'` in its clone."
        raise Mistake("`infer` needs an ONNX compiler", where=stage.where, fix=fix) from None
    if stage.packed.stat().st_size > MAX_MODEL:
        raise _refusal(stage, f"is larger than {MAX_MODEL >> 20} MiB")
    try:
        model = onnx.load_model_from_string(stage.packed.read_bytes())
    except DecodeError:
        raise _refusal(stage, "is not an ONNX file") from None
    if not model.HasField("graph"):
        raise _refusal(stage, "is not an ONNX file")
    try:
        onnx_weights.embed(model, stage.packed, MAX_MODEL)
    except ValueError as error:
        cause, _, fix = str(error).partition("\n")
        raise _refusal(stage, cause, fix) from None
    _sanitise_text(model)
    return model


def _interface(stage: Stage, graph: Any) -> _Interface:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    tensors = [value.type.tensor_type for value in (*inputs, *graph.output)]
    if len(inputs) != 1 or [tensor.elem_type for tensor in tensors] != [_FLOAT, _FLOAT]:
        raise _refusal(stage, "must have one input and one output, both of 32-bit floats")

    # An axis of variable length has a `dim_value` of 0. The first axis is the batch.
    shapes = [[axis.dim_value for axis in tensor.shape.dim] for tensor in tensors]
    if not all(shape and min(shape[1:], default=1) > 0 for shape in shapes):
        raise _refusal(stage, "has a shape that is not fixed", "Only the first axis may vary.")
    input_size, output_size = (max(shape[0], 1) * math.prod(shape[1:]) for shape in shapes)
    if input_size > MAX_INPUTS or output_size > MAX_OUTPUTS:
        raise _refusal(stage, f"has over {MAX_INPUTS:,} inputs or {MAX_OUTPUTS:,} outputs")

    options = []
    batch_axis = tensors[0].shape.dim[0]
    if not batch_axis.dim_value:
        axis_name = batch_axis.dim_param or f"{inputs[0].name}:0"
        options.append(f"--input-dim={axis_name}=1")
    return _Interface(input_size, output_size, options)


def prepare(stage: Stage, chain: Chain) -> None:
    stage.packed = stage.pop_path("model")
    interface = _interface(stage, _read(stage).graph)
    stage.settings["inputs"] = str(interface.inputs)
    stage.settings["outputs"] = str(interface.outputs)


def _sanitise_text(message: Any) -> None:
    """Replaces any text in a model that could inject code, since the compiler copies it into C.

    The replacement is a hash of the text, so a name still matches wherever it is used.
    """

    def safe(text: str | bytes) -> bytes:
        data = text.encode() if isinstance(text, str) else text
        is_safe = re.fullmatch(rb"[\w.,> -]*", data)
        return data if is_safe else b"t" + hashlib.sha256(data).hexdigest()[:24].encode()

    for field, value in message.ListFields():
        if field.message_type:
            children = value if field.is_repeated else [value]
            for child in children:
                _sanitise_text(child)
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES) and field.name != "raw_data":
            if field.is_repeated:
                value[:] = list(map(safe, value))
            else:
                setattr(message, field.name, safe(value))


def _source(stage: Stage) -> str:
    """The model as C, which defines the function `model`."""
    model = _read(stage)
    content = model.SerializeToString()

    def make(out: Path) -> None:
        command = [sys.executable, "-Pm", "emx_onnx_cgen", "compile", "--color=never"]
        command += ["--large-weight-threshold=0", "--large-temp-threshold=32768"]
        command += _interface(stage, model.graph).compiler_options
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(content)
            try:
                process = subprocess.run(
                    [*command, "model.onnx"],
                    cwd=folder,
                    env=os.environ | {"PYTHONHASHSEED": "0"},  # for the same C every time
                    capture_output=True,
                    text=True,
                    timeout=_TIMEOUT_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise _refusal(stage, f"did not compile in {_TIMEOUT_SECONDS} seconds") from None
            if process.returncode:
                last_line = (process.stderr.strip() or process.stdout.strip()).splitlines()[-1:]
                raise _refusal(stage, f"cannot be compiled: {''.join(last_line)}")
            out.write_bytes(Path(folder, "model.c").read_bytes())

    key = importlib.metadata.version(_COMPILER), hashlib.sha256(content).digest()
    return cache.cached(cache.entry(*key), make).read_text()


def compiled(stage: Stage, target: Target) -> Path:
    """The model's object file."""
    # If malloc fails, the generated code returns as if it had its answer. `model_malloc`, in
    # infer.c, stops the stage instead.
    flags = ("-w", "-O3", "-fstack-clash-protection", "-Dmalloc=model_malloc")
    try:
        return c.compile_text(target, _source(stage), flags)
    except toolchain.ToolError as error:
        raise _refusal(stage, "gives C that does not compile", str(error)) from None


def jobs(stage: Stage, target: Target) -> list[Job]:
    return [lambda: compiled(stage, target)]
