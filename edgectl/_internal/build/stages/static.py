"""The build's part of the `static` stage: packs a folder as the archive that static.c serves."""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from edgectl._internal import inputs
from edgectl._internal.build import media_types, private_keys
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import assembly
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import shown

MAX_FILES = 20_000
MAX_BYTES = 100 << 20
MAX_DEPTH = 32
_COUNT = struct.Struct("<I")  # the start of static.c's `struct archive`
_FILE = struct.Struct("<5I")  # its `struct file`


def _walk(stage: Stage, folder: Path, depth: int) -> Iterator[Path]:
    """The files to serve, in order. Hidden ones are left out, except for `.well-known`."""
    inputs.note_all(folder, "[!.]*")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and path.name != ".well-known":
            continue
        if not Path(os.path.realpath(path)).is_relative_to(stage.packed.resolve()):
            raise stage.mistake("root", f"{shown(str(path))} leads outside `root`", "Copy it in.")
        if depth > MAX_DEPTH:
            raise stage.mistake("root", f"`root` is over {MAX_DEPTH} deep", "Do its links loop?")
        if path.is_dir():
            yield from _walk(stage, path, depth + 1)
        elif path.is_file():
            yield path


def _files(stage: Stage) -> dict[bytes, Path]:
    """The files to serve, by their paths in a URL."""
    files = {}
    size = 0
    for path in _walk(stage, stage.packed, 1):
        files[b"/" + os.fsencode(path.relative_to(stage.packed))] = path
        size += path.stat().st_size
        if len(files) > MAX_FILES or size > MAX_BYTES:
            cause = f"`root` holds more than {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB"
            raise stage.mistake("root", cause, "Serve the large ones from a backend.")
    return files


def _refuse_private_keys(stage: Stage, files: dict[bytes, Path]) -> None:
    allowed = set()
    for setting in [name for name in stage.settings if name.startswith("allow_private_keys")]:
        typed = stage.settings.pop(setting)
        name = os.fsencode(PurePosixPath("/", typed.replace("\\", "/")))
        if name not in files:
            cause = f"`root` has no file {shown(typed)}"
            raise stage.mistake(setting, cause, "Give its path from `root`.")
        allowed.add(name)
    for name, path in files.items():
        if name not in allowed and private_keys.holds_one(path.read_bytes()):
            cause = f"{path} holds a private key, which anyone could then download"
            fix = "Move it out of `root`; or, if it is meant to be public, add "
            fix += f"`allow_private_keys: [{path.relative_to(stage.packed)}]`."
            raise stage.mistake("root", cause, fix)


def prepare(stage: Stage, chain: Chain) -> None:
    stage.packed = stage.pop_path("root", is_folder=True)
    if not (files := _files(stage)):
        raise stage.mistake(
            "root", "`root` holds no files", "Names that start with `.` are left out."
        )
    _refuse_private_keys(stage, files)


def archive(stage: Stage) -> bytes:
    """Packs the site as a count, a table of files sorted by path, and the data it points to."""
    files = _files(stage)
    table = bytearray(_COUNT.pack(len(files)))
    data = bytearray()
    data_start = _COUNT.size + len(files) * _FILE.size

    def append(content: bytes) -> int:
        """Adds bytes to the data, with a zero after them. Returns their offset in the archive."""
        offset = data_start + len(data)
        data.extend(content + b"\0")
        return offset

    for name, path in sorted(files.items()):
        content = path.read_bytes()
        etag = f'"{hashlib.sha256(content).hexdigest()[:20]}"'
        table += _FILE.pack(
            append(name),
            append(media_types.of(path).encode()),
            append(etag.encode()),
            append(content),
            len(content),
        )
    return bytes(table + data)


def jobs(stage: Stage, target: Target) -> list[Job]:
    return [lambda: assembly.compile_data(target, "packed", archive(stage))]
