"""Parses a .proto file into a `Service` with `edged-proto`, and gives each error its line."""

import re
import subprocess
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from edgectl._internal import daemon, inputs
from edgectl._internal.build.proto import c_code
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS
from edgectl._internal.proto.schema import Place, Unsupported
from edgectl._internal.proto.service import Service

MAX_FILE = 256 << 10  # bytes
_TIMEOUT_SECONDS = 30


def _syntax_mistake(message: str, where: str) -> Mistake:
    """Rewords one of the compiler's messages, and adds a fix."""
    if "edgectl." in message:
        fix = 'After `import "edgectl.proto";` there are `max_size` and `max_count`.'
    else:
        fix = "Mend the .proto. Its imports are relative to its folder, and cannot have `..`."
    if message == "invalid group name":  # which protox also says of an import's path
        message = "this import's path, or this group's name, is not valid"
    return Mistake(message[:300], where=where, fix=fix)


def _compile(path: Path) -> FileDescriptorSet:
    program = daemon.program().with_name("edged-proto")
    import_folders: list[str | Path] = [".", LIBS / "service"]
    try:
        process = subprocess.run(
            [program, path.name, *import_folders],
            cwd=path.parent,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Mistake(f"it did not compile in {_TIMEOUT_SECONDS} s", where=str(path)) from None
    if process.returncode == 0:
        return FileDescriptorSet.FromString(process.stdout)
    output = process.stderr.decode(errors="replace")
    if match := re.search(r"(?m)^(.+?):(\d+):\d+: (.+)", output):
        file, line, message = match.groups()
        raise _syntax_mistake(message, where=f"{path.parent / file}:{line}")
    raise Mistake("it does not compile", where=str(path), fix=output.strip()[:1000])


def read(path: Path, *, on_stream: bool = False) -> Service:
    """Reads a .proto and its imports. Raises Mistake unless C can be generated from it.

    With `on_stream` its calls travel between chains, where messages may be larger than a datagram.
    """
    if not path.is_file() or path.stat().st_size > MAX_FILE:
        cause = f"it must be a .proto file of up to {units.show_size(MAX_FILE)}"
        raise Mistake(cause, where=str(path), fix="Check the path.")
    files = _compile(path)
    lines: dict[Place, int] = {}
    for file in files.file:
        inputs.note(path.parent / file.name)
        for location in file.source_code_info.location:
            lines[Place(file.name, tuple(location.path))] = location.span[0] + 1
        file.ClearField("source_code_info")  # a descriptor's size is limited
    try:
        service = Service(files.SerializeToString(), on_stream=on_stream)
        c_code.header(c_code.Procedures(service.schema))  # only to find names that clash in C
    except Unsupported as error:
        where = f"{path.parent / error.place.file}:{lines.get(error.place, 1)}"
        raise Mistake.of(error, where) from None
    except ValueError as error:
        raise Mistake.of(error, str(path)) from None
    return service
