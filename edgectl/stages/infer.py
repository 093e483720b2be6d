"""Compiles an ONNX model to C with emx-onnx-cgen."""

import hashlib
import importlib.metadata
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from edgectl import toolchain
from edgectl.chain import Chain
from edgectl.errors import Mistake
from edgectl.stages import Stage

MAX_MODEL = 32 << 20
MAX_INPUTS = 1 << 20
MAX_OUTPUTS = 3000  # so that the answer fits one message
_COMPILER = "emx-onnx-cgen"
_TIMEOUT = 600


def _refusal(stage: Stage, cause: str, fix: str = "") -> Mistake:
    return stage.mistake("model", f"the model {stage.packed.name} {cause}", fix)


def _graph(stage: Stage) -> tuple[list[int], list[str]]:
    """The sizes of its input and output, and the options that make its batch size 1."""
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
        graph = onnx.load_model_from_string(stage.packed.read_bytes()).graph
    except DecodeError:
        raise _refusal(stage, "is not an ONNX file") from None
    if any(each.external_data for each in graph.initializer):
        raise _refusal(stage, "keeps its weights in another file", "Save it as one file.")
    weights = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    tensors = [each.type.tensor_type for each in (*inputs, *graph.output)]
    if len(inputs) != 1 or [each.elem_type for each in tensors] != [onnx.TensorProto.FLOAT] * 2:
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
    stage.settings["inputs"], stage.settings["outputs"] = map(str, _graph(stage)[0])


def source(stage: Stage) -> Path:
    """The model as C, with the function `model`."""
    content = stage.packed.read_bytes()

    def make(out: Path) -> None:
        command = [sys.executable, "-Pm", "emx_onnx_cgen", "compile", "--color=never"]
        command += ["--large-weight-threshold=0", "--large-temp-threshold=32768", *_graph(stage)[1]]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(content)
            try:
                done = subprocess.run([*command, "model.onnx"], cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT)
            except subprocess.TimeoutExpired:
                raise _refusal(stage, f"did not compile in {_TIMEOUT} seconds") from None
            if done.returncode:
                said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-1:]
                raise _refusal(stage, f"cannot be compiled: {''.join(said)}")
            out.write_bytes(Path(folder, "model.c").read_bytes())

    version = importlib.metadata.version(_COMPILER)
    return toolchain.cached(toolchain.entry(version, hashlib.sha256(content).digest()), make)


def jobs(stage: Stage) -> list[Callable[[], Path]]:
    return [lambda: toolchain.compile_text(source(stage).read_text(), ("-w", "-O3"))]
