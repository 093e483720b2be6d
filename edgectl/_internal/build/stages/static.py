"""The build's part of the `static` stage: packs a folder as the archive that static.c serves."""

import functools
import hashlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from edgectl._internal import inputs
from edgectl._internal.build import media_types, objects, private_keys
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import assembly
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.routes import Route
from edgectl._internal.build.stages import Stage, cache_control, route_rules
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import shown

MAX_FILES = 20_000
MAX_BYTES = 100 << 20
MAX_DEPTH = 32
_COUNT = struct.Struct("<I")  # the start of archive.h's `struct archive`
_FILE = struct.Struct("<3I")  # the start of its `struct file`, which has a body for each coding
_BODY = struct.Struct("<3I")  # its `struct body`
_CODINGS = 3  # identity, gzip and Brotli, in that order
_PAGES = ("fallback", "not_found")  # the settings that name a page for paths without a file
# A fixed value for any of these would misdescribe a body, or break conditions or redirects.
_OWN_HEADERS = ("content-encoding", "content-range", "etag", "last-modified", "location")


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


def _named_file(stage: Stage, setting: str, files: dict[bytes, Path]) -> str:
    """The path in a URL of the file that a setting names, which has to be among those served."""
    typed = stage.settings[setting]
    name = str(PurePosixPath("/", typed.replace("\\", "/")))
    if os.fsencode(name) not in files:
        cause = f"`root` has no file {shown(typed)}"
        raise stage.mistake(setting, cause, "Give its path from `root`.")
    return name


def _refuse_private_keys(stage: Stage, files: dict[bytes, Path]) -> None:
    allowed = set()
    for setting in [name for name in stage.settings if name.startswith("allow_private_keys")]:
        allowed.add(os.fsencode(_named_file(stage, setting, files)))
        del stage.settings[setting]
    for name, path in files.items():
        if name not in allowed and private_keys.holds_one(path.read_bytes()):
            cause = f"{path} holds a private key, which anyone could then download"
            fix = "Move it out of `root`; or, if it is meant to be public, add "
            fix += f"`allow_private_keys: [{path.relative_to(stage.packed)}]`."
            raise stage.mistake("root", cause, fix)


def _prefix(stage: Stage) -> str:
    """The `prefix` with a slash before each segment, so that of the whole site is empty."""
    typed = stage.settings["prefix"]
    segments = [segment for segment in typed.strip().split("/") if segment]
    if {".", ".."} & {*segments} or re.search(r"[*?#%\\\x00-\x1f\x7f]|://", typed.strip()):
        fix = "Write it like `/docs`, with no host, wildcard, query, `%` escape or `..`."
        raise stage.mistake("prefix", f"`prefix`: {shown(typed)} is not a plain path", fix)
    return "".join(f"/{segment}" for segment in segments)


def _check_reachable(stage: Stage, chain: Chain, requests: Route) -> None:
    """Refuses a stage whose requests an earlier `static` answers with a page for missing files, and
    warns of one whose requests earlier routes take."""
    before = chain.stages[: chain.position_of(stage)]
    statics = [other for other in before if other.is_built_in("static")]
    if earlier := route_rules.stage_that_hides(requests, statics):
        page = next(setting for setting in _PAGES if setting in earlier.settings)
        cause = f"the `{page}` of the `static` at {earlier.where} hides this stage's files"
        fix = f"Put this stage before that one, or move `{page}` here."
        if requests.hosts:
            fix = "Put this stage before that one, or give the two different hosts."
        raise stage.mistake("host" if requests.hosts else "prefix", cause, fix)
    if earlier := route_rules.stage_that_hides(requests, before):
        cause = f"the `{earlier.name}` at {earlier.where} answers every GET for this stage's files."
        stage.warn("host", f"{cause} Put this stage before that one.")


def _prepare_response_headers(stage: Stage) -> None:
    changes = route_rules.pop_headers(stage, "response")
    for name in changes.values:
        if name in _OWN_HEADERS:
            cause = f"`response_headers`: `static` writes {shown(name)} itself, for each response"
            raise stage.mistake(f"response_headers.{name}", cause, "Remove it.")
    route_rules.write_headers(stage, "response", changes)


def _warn_of_missing_index(stage: Stage, files: dict[bytes, Path]) -> None:
    index = stage.settings["index"]
    is_default = index == stage.declaration["settings"]["index"]["default"]
    if not is_default and not any(name.endswith(os.fsencode(f"/{index}")) for name in files):
        stage.warn("index", f"no folder has a file {shown(index)}. `index` is one file's name.")


def prepare(stage: Stage, chain: Chain) -> None:
    stage.packed = stage.pop_path("root", is_folder=True)
    if not (files := _files(stage)):
        raise stage.mistake(
            "root", "`root` holds no files", "Names that start with `.` are left out."
        )
    _refuse_private_keys(stage, files)
    cache_control.check(stage, files)
    _warn_of_missing_index(stage, files)
    for setting in _PAGES:
        if setting in stage.settings:
            stage.settings[setting] = _named_file(stage, setting, files)
    if "prefix" in stage.settings:
        stage.settings["prefix"] = _prefix(stage)
    if hosts := route_rules.pop_list(stage, "host", route_rules.host):
        stage.settings["hosts"] = " ".join(hosts)
    _prepare_response_headers(stage)
    requests = Route("", hosts, ["GET"], stage.settings.get("prefix", "").encode())
    _check_reachable(stage, chain, requests)
    if any(page in stage.settings for page in _PAGES):
        stage.answers = [requests]


def _compressed(stage: Stage, site: dict[bytes, bytes]) -> list[tuple[bytes, bytes]]:
    """Each file as gzip and as Brotli. A copy that is not to be stored is empty."""
    compress = stage.settings.get("compress", "false")
    if compress == "false":
        return [(b"", b"")] * len(site)
    from edgectl._internal.build.stages import compression  # slow to import

    copies = functools.partial(compression.copies, site, with_brotli=compress == "true")
    with objects.thread_pool() as pool:
        return list(pool.map(copies, site))


def archive(stage: Stage) -> bytes:
    """Packs the site as a count, a table of files sorted by path, and the data it points to."""
    files = _files(stage)
    site = {name: files[name].read_bytes() for name in sorted(files)}
    rules = cache_control.read(stage)
    table = bytearray(_COUNT.pack(len(files)))
    data = bytearray()
    data_start = _COUNT.size + len(files) * (_FILE.size + _CODINGS * _BODY.size)

    @functools.cache
    def store(content: bytes) -> int:
        """Adds bytes to the data once, with a zero after them. Returns their offset."""
        offset = data_start + len(data)
        data.extend(content + b"\0")
        return offset

    def body(content: bytes) -> bytes:
        etag = f'"{hashlib.sha256(content).hexdigest()[:20]}"'
        return _BODY.pack(store(etag.encode()), store(content), len(content))

    for name, copies in zip(site, _compressed(stage, site), strict=True):
        rule = cache_control.rule_for(rules, name)
        media_type = media_types.of(files[name])
        table += _FILE.pack(
            store(name), store(media_type.encode()), store(rule.value.encode()) if rule else 0
        )
        table += body(site[name])
        for copy in copies:
            table += body(copy) if copy else bytes(_BODY.size)
    return bytes(table + data)


def jobs(stage: Stage, target: Target) -> list[Job]:
    return [lambda: assembly.compile_data(target, "packed", archive(stage))]
