"""Reads a .proto with `edged-proto`."""

import re
import subprocess
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from edgectl._internal import daemon, inputs
from edgectl._internal.build.proto import c_code
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS
from edgectl._internal.proto.schema import Unsupported
from edgectl._internal.proto.service import Service

MAX_FILE = 256 << 10
_TIMEOUT = 30


def _explained(said: str) -> tuple[str, str]:
    """The cause and the fix."""
    if "edgectl." in said:
        return said, 'After `import "edgectl.proto";` there are `max_size` and `max_count`.'
    if said == "invalid group name":  # which protox also says of an import's path
        said = "this import's path, or this group's name, is not valid"
    return said, "Mend the .proto. Its imports are relative to its folder, and cannot have `..`."


def _compile(path: Path) -> FileDescriptorSet:
    program = daemon.program().with_name("edged-proto")
    command: list[str | Path] = [program, path.name, ".", LIBS / "service"]
    try:
        done = subprocess.run(command, cwd=path.parent, capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise Mistake(f"it did not compile in {_TIMEOUT} s", where=str(path)) from None
    if not done.returncode:
        return FileDescriptorSet.FromString(done.stdout)
    said = done.stderr.decode(errors="replace")
    if found := re.search(r"(?m)^(.+?):(\d+):\d+: (.+)", said):
        cause, fix = _explained(found[3])
        raise Mistake(cause[:300], where=f"{path.parent / found[1]}:{found[2]}", fix=fix)
    raise Mistake("it does not compile", where=str(path), fix=said.strip()[:1000])


def read(path: Path) -> Service:
    if not path.is_file() or path.stat().st_size > MAX_FILE:
        cause = f"it must be a .proto file of up to {units.show_size(MAX_FILE)}"
        raise Mistake(cause, where=str(path), fix="Check the path.")
    files, lines = _compile(path), {}
    for file in files.file:
        inputs.note(path.parent / file.name)
        for it in file.source_code_info.location:
            lines[file.name, tuple(it.path)] = it.span[0] + 1
        file.ClearField("source_code_info")
    try:
        service = Service(files.SerializeToString())
        c_code.header(service.schema)  # for names that clash in C
    except Unsupported as error:
        where = f"{path.parent / error.place.file}:{lines.get(error.place, 1)}"
        raise Mistake.of(error, where) from None
    except ValueError as error:
        raise Mistake.of(error, str(path)) from None
    return service
