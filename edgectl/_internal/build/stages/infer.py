"""Compiles an ONNX model to C with emx-onnx-cgen."""

import hashlib
import importlib.metadata
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgectl._internal.build import cache, toolchain
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import c
from edgectl._internal.build.stages import Stage, onnx_weights
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake

MAX_MODEL = 32 << 20
MAX_INPUTS = 1 << 20
MAX_OUTPUTS = 3000  # so that the answer fits one message
_COMPILER = "emx-onnx-cgen"
_TIMEOUT = 600
_FLOAT = 1  # TensorProto.FLOAT


def _refusal(stage: Stage, cause: str, fix: str = "") -> Mistake:
    return stage.mistake("model", f"the model {stage.packed.name} {cause}", fix)


def _read(stage: Stage) -> Any:
    try:
        import onnx
        from google.protobuf.message import DecodeError

        importlib.metadata.version(_COMPILER)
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
    return _made_plain(model)


def _shapes(stage: Stage, graph: Any) -> tuple[list[int], list[str]]:
    """The sizes of its input and output, and the options that make its batch size 1."""
    weights = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    tensors = [each.type.tensor_type for each in (*inputs, *graph.output)]
    if len(inputs) != 1 or [each.elem_type for each in tensors] != [_FLOAT] * 2:
        raise _refusal(stage, "must have one input and one output, both of 32-bit floats")
    shapes = [[axis.dim_value for axis in each.shape.dim] for each in tensors]
    if not all(shape and min(shape[1:], default=1) > 0 for shape in shapes):
        raise _refusal(stage, "has a shape that is not fixed", "Only the first axis may vary.")
    sizes = [max(shape[0], 1) * math.prod(shape[1:]) for shape in shapes]
    if sizes[0] > MAX_INPUTS or sizes[1] > MAX_OUTPUTS:
        raise _refusal(stage, f"has over {MAX_INPUTS:,} inputs or {MAX_OUTPUTS:,} outputs")
    batch = tensors[0].shape.dim[0].dim_param or f"{inputs[0].name}:0"
    return sizes, [] if shapes[0][0] else [f"--input-dim={batch}=1"]


def prepare(stage: Stage, chain: Chain) -> None:
    stage.packed = stage.path("model")
    stage.settings["inputs"], stage.settings["outputs"] = map(
        str, _shapes(stage, _read(stage).graph)[0]
    )


def _made_plain(message: Any) -> Any:
    """The compiler copies a model's names and notes into C as they are. Any that is more than a
    word becomes a digest, which is the same wherever it stands."""

    def plain(text: str | bytes) -> bytes:
        data = text.encode() if isinstance(text, str) else text
        is_plain = re.fullmatch(rb"[\w.,> -]*", data)
        return data if is_plain else b"t" + hashlib.sha256(data).hexdigest()[:24].encode()

    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                _made_plain(each)
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES) and field.name != "raw_data":
            if field.is_repeated:
                value[:] = list(map(plain, value))
            else:
                setattr(message, field.name, plain(value))
    return message


def _source(stage: Stage) -> str:
    """The model as C, with the function `model`."""
    model = _read(stage)
    content = model.SerializeToString()

    def make(out: Path) -> None:
        command = [sys.executable, "-Pm", "emx_onnx_cgen", "compile", "--color=never"]
        command += [
            "--large-weight-threshold=0",
            "--large-temp-threshold=32768",
            *_shapes(stage, model.graph)[1],
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(content)
            try:
                done = subprocess.run(
                    [*command, "model.onnx"],
                    cwd=folder,
                    env=os.environ | {"PYTHONHASHSEED": "0"},  # for the same C every time
                    capture_output=True,
                    text=True,
                    timeout=_TIMEOUT,
                )
            except subprocess.TimeoutExpired:
                raise _refusal(stage, f"did not compile in {_TIMEOUT} seconds") from None
            if done.returncode:
                said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-1:]
                raise _refusal(stage, f"cannot be compiled: {''.join(said)}")
            out.write_bytes(Path(folder, "model.c").read_bytes())

    key = importlib.metadata.version(_COMPILER), hashlib.sha256(content).digest()
    return cache.cached(cache.entry(*key), make).read_text()


def compiled(stage: Stage, target: Target) -> Path:
    # When malloc fails, the generated code returns as if it had its answer.
    flags = ("-w", "-O3", "-fstack-clash-protection", "-Dmalloc=model_malloc")
    try:
        return c.compile_text(target, _source(stage), flags)
    except toolchain.ToolError as error:
        raise _refusal(stage, "gives C that does not compile", str(error)) from None


def jobs(stage: Stage, target: Target) -> list[Callable[[], Path]]:
    return [lambda: compiled(stage, target)]
