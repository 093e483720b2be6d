"""Loads a chain.yaml into a `Chain`: its files found, and its stages checked and put in groups.

config/model.py has checked each key by itself. This checks what involves several keys, the disk or
a built-in stage's declaration. It compiles no C, so it is also what `edgectl check` runs.
"""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgectl._internal import inputs
from edgectl._internal.build import (
    http_client,
    keyed,
    kinds,
    procedures,
    program_stage,
    stage_settings,
    stages,
    tls_backends,
)
from edgectl._internal.build.compilers import cxx, rust, table
from edgectl._internal.build.stages import Kinds, Stage
from edgectl._internal.config import fields, model, other_servers, units
from edgectl._internal.config.document import Document, Key
from edgectl._internal.errors import Mistake, shown, suggest
from edgectl._internal.places import LIBS

if TYPE_CHECKING:
    from edgectl._internal.proto.service import Service

MAX_SOURCES = 512  # in one stage
_SETTING_OVERHEAD = 3  # bytes in a packed setting: its stage's index, and a zero after each string
_MAX_SECRET_SUFFIX = 8  # characters, with the dot before it
_MAX_SUGGESTIONS = 8  # files to offer in place of a `source` that does not exist

_LIBRARY_HEAP = 8 << 20  # the least default heap of a group that has a Rust or C++ stage
# The least default heap of a group, in a chain that has streams.
_STREAM_HEAP = 8 << 20
_SHARED_STREAM_HEAP = 64 << 20  # with `instance: shared`, or with HTTP/2 and its 100 streams
_PROGRAM_MEMORY = 512 << 20  # what a program may touch by default


@dataclass(frozen=True)
class Chain:
    """A valid chain, ready to be compiled."""

    folder: Path  # of chain.yaml
    file: model.ChainFile
    groups: list[list[Stage]]
    for_deploy: bool  # as opposed to a local run or a bundle file; `tls` and `caplets` differ
    secret_files: Collection[Path] = ()  # from the command line; a program's `files` omit them
    backends_with_tls: Sequence[tls_backends.TlsBackend] = ()

    @property
    def program(self) -> Stage | None:
        """The last stage, if that is a program. It is alone in the last group."""
        last = self.groups[-1][-1]
        return last if last.program else None

    @property
    def is_booted(self) -> bool:
        """Whether it has a program under `unikraft`, which is booted for each instance."""
        return self.program is not None and self.file.isolation == "unikraft"

    @property
    def has_unikernel(self) -> bool:
        """Whether the last stage is the tenant's own Unikraft image, which counts as a program."""
        return self.file.stages[-1].unikernel is not None

    @property
    def linked_groups(self) -> list[list[Stage]]:
        """The groups that are compiled and linked, which are all but a program's."""
        return self.groups[:-1] if self.program else self.groups

    @property
    def stages(self) -> list[Stage]:
        return [stage for group in self.groups for stage in group]

    @property
    def service(self) -> "Service | None":
        return next((stage.service for stage in self.stages if stage.service), None)

    @property
    def has_http2(self) -> bool:
        http_stages = (stage for stage in self.stages if stage.is_built_in("http"))
        return any(stage.settings.get("h2") == "true" for stage in http_stages)

    def position_of(self, stage: Stage) -> int:
        return next(index for index, other in enumerate(self.stages) if other is stage)

    def secret_name(self, suffix: str) -> str:
        """The name for a secret that a stage makes from a file. `suffix` has up to 7 characters."""
        return f"{self.file.name[: fields.MAX_NAME - _MAX_SECRET_SUFFIX]}.{suffix}"


def load(path: Path, *, for_deploy: bool = False, secret_files: Collection[Path] = ()) -> Chain:
    """Loads a chain's file, or the chain.yaml in a folder. Raises Mistake at the first error."""
    looks_like_source = table.is_source(path.name) or path.suffix.lower() in (".h", ".rs")
    if looks_like_source and not path.is_dir():
        fix = "Give the chain.yaml that lists it under `source`. `edgectl init NAME` writes one."
        raise Mistake("this is a stage's source, not a chain", where=str(path), fix=fix)
    document = Document(path / "chain.yaml" if path.is_dir() else path)
    return _Loader(document).chain(for_deploy=for_deploy, secret_files=secret_files)


class _Loader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.folder = document.path.parent
        self.file = model.parse(document)
        self.traffic = kinds.Traffic(self.file)
        self.signatures = [kinds.Signature.of_entry(entry) for entry in self.file.stages]

    def mistake(self, key: Key, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=self.document.where(key), fix=fix)

    def chain(self, *, for_deploy: bool, secret_files: Collection[Path]) -> Chain:
        self.check_top_level_keys()
        all_stages = self.load_stages()
        self.check_stages_against_keys(all_stages)
        keyed.grant_storage(self.document, self.file, all_stages)

        groups = [list(run) for _, run in itertools.groupby(all_stages, lambda stage: stage.group)]
        chain = Chain(self.folder, self.file, groups, for_deploy, secret_files)
        for group in groups:
            for stage in group:
                stage.memory = self.heap_size(group, has_http2=chain.has_http2)
                stage.hook("prepare", chain)
                http_client.prepare(self.file, stage)
            check_size_of_settings((stage.settings for stage in group), group[0])
        return replace(chain, backends_with_tls=tls_backends.load(self.document, self.file, groups))

    def check_top_level_keys(self) -> None:
        file = self.file
        fix = "A service needs `listen`, and a middlebox `match`."
        if file.listen and file.match:
            raise self.mistake(("match",), "a chain cannot have both `listen` and `match`", fix)
        keyed.check_keys(self.document, file)
        if file.is_internal and not file.instance:
            fix += " A chain that only other chains call needs `instance`."
            raise self.mistake(("match",), "`listen` is missing", fix)
        if file.match and file.address:
            fix = "Remove it. To match by address, write `match: {remote: ADDRESS}`."
            raise self.mistake(("address",), "a middlebox has no `address`", fix)
        if file.proxy_protocol and not file.listens_for("tcp"):
            cause = "`proxy_protocol` is only for TCP, and `listen` has no TCP port"
            raise self.mistake(("proxy_protocol",), cause, "Remove it, or change `listen`.")
        if "warm" in file.pool.model_fields_set and file.pool.warm > file.pool.max:
            cause = f"`warm` ({file.pool.warm}) is more than `max` ({file.pool.max})"
            raise self.mistake(("pool", "warm"), cause, "Lower the one or raise the other.")
        for name, values in (("listen", file.listen), ("address", file.address)):
            for index, value in enumerate(values):
                if value in values[:index]:
                    raise self.mistake((name, index), f"`{value}` is given twice", "Remove one.")

    def load_stages(self) -> list[Stage]:
        loaded: list[Stage] = []
        arriving = Kinds(other=self.traffic.first_kind, tcp=self.traffic.first_kind)
        for index, entry in enumerate(self.file.stages):
            key = ("stages", index)
            stage = self.stage(key, entry, loaded)
            _separate_secrets(stage)

            stage.takes = arriving
            stage.gives = self.kinds_after(stage, index)
            arriving = stage.gives
            procedures.load(stage, entry, self.file, self.relative)
            if self.file.match and (given := stage.gives.other) != "packet":
                cause = f"a middlebox passes on packets, but `{stage.name}` gives {given}s"
                raise self.mistake(key, cause, "For a service, use `listen` in place of `match`.")
            if stage.service and any(earlier.service for earlier in loaded):
                fix = "Put all the procedures in one .proto."
                raise self.mistake((*key, "service"), "a chain can have only one `service`", fix)
            loaded.append(stage)
        return loaded

    def stage(self, key: Key, entry: model.Stage, earlier: list[Stage]) -> Stage:
        if [entry.use is not None, entry.source is not None, entry.is_program].count(True) != 1:
            cause = "a stage needs exactly one of `use`, `source`, and `program` or `image`"
            fix = "Give each stage its own `- use: NAME`, `- source: FILE.c` or `- program: PATH`."
            raise self.mistake(key, cause, fix)
        if entry.unikernel is None and (misplaced := entry.model_fields_set & model.UNIKERNEL_KEYS):
            first = min(misplaced)
            cause = f"`{first}` is only for a stage with `unikernel`"
            raise self.mistake((*key, first), cause, "Remove it.")
        if entry.is_program:
            return program_stage.load(self.document, self.file, earlier)
        if misplaced := entry.model_fields_set & model.PROGRAM_KEYS:
            first = min(misplaced)
            cause = f"`{first}` is only for a stage with `program` or `image`"
            raise self.mistake((*key, first), cause, "Remove it.")
        return self.built_in_stage(key, entry) if entry.use else self.tenant_stage(key, entry)

    def check_stages_against_keys(self, all_stages: list[Stage]) -> None:
        if all_stages[0].socket and self.file.listens_for("icmp"):
            fix = "Put `- use: ping` first, or remove `icmp`."
            raise self.mistake(("listen",), "the first stage would drop all `icmp` traffic", fix)
        has_caplets = any(stage.is_built_in("caplets") for stage in all_stages)
        if self.file.sleep and not (has_caplets and self.file.listens_for("udp")):
            fix = "Add them: a hub reaches a device in no other way."
            raise self.mistake(("sleep",), "`sleep` needs `caplets` and a UDP port", fix)

    def heap_size(self, group: list[Stage], *, has_http2: bool) -> int:
        """The chain's `memory`, or else the most that a stage of the group or streams need."""
        if self.file.memory is not None:
            return self.file.memory
        if group[0].program:
            return _PROGRAM_MEMORY
        needs = [units.size_bytes(stage.declaration.get("memory", "64KiB")) for stage in group]
        sources = [source for stage in group for source in stage.sources]
        if rust.manifests(sources) or any(map(cxx.is_source, sources)):
            needs.append(_LIBRARY_HEAP)
        if self.file.has_streams:
            has_many = has_http2 or self.file.sharing == "shared"
            needs.append(_SHARED_STREAM_HEAP if has_many else _STREAM_HEAP)
        return max(needs)

    def kinds_after(self, stage: Stage, index: int) -> Kinds:
        """The kinds that the stage gives. Raises if it cannot take those in `stage.takes`."""
        traffic = self.traffic
        signature = self.signatures[index]
        if traffic.is_internal and signature.socket:
            cause = f"`{stage.name}` needs packets, but `listen` is missing"
            fix = "Add `listen`. Or, if only other chains call this one, remove the stage."
            if self.file.sharing == "per-key":
                cause = f"`{stage.name}` needs packets, but a `per-key` chain gets streams"
                fix = "Remove it. The first stage is `http`, a program or a stage of your own."
            raise self.mistake(stage.key, cause, fix)
        if traffic.starves(signature):
            cause = f"`{stage.name}` would get nothing, since `listen` has no {stage.socket} port"
            fix = f"Use `{traffic.other_protocol}`, or change `listen`."
            raise self.mistake(stage.key, cause, fix)

        def kind_after(protocol: str, arriving: str) -> str:
            if kind := traffic.kind_after(signature, protocol, arriving):
                return kind
            cause = f"`{stage.name}` takes {' or '.join(signature.takes)} messages, not {arriving}"
            raise self.mistake(stage.key, cause, traffic.advice(self.signatures, index))

        return Kinds(
            other=kind_after(traffic.other_protocol, stage.takes.other),
            tcp=kind_after(traffic.tcp_protocol, stage.takes.tcp),
        )

    def built_in_stage(self, key: Key, entry: model.Stage) -> Stage:
        name = str(entry.use).lower()
        if name not in stages.names():
            if table.is_source(name):
                fix = f"For a stage of your own, write `source: {entry.use}`."
            else:
                fix = other_servers.advice(name) or suggest(name, stages.names())
            raise self.mistake((*key, "use"), f"the built-in stage `{name}` does not exist", fix)
        if misplaced := entry.model_fields_set & {"include", "define", "gives", "service", "calls"}:
            first = min(misplaced)
            cause = f"`{first}` is only for a `source` stage"
            raise self.mistake((*key, first), cause, "Remove it.")
        stage = Stage(
            self.document,
            key,
            name,
            entry.group,
            sources=sorted(map(str, LIBS.glob(f"stages/{name}/*.c"))),
            declaration=stages.declaration(name),
            settings=entry.settings,
        )
        stage_settings.check(stage)
        return stage

    def tenant_stage(self, key: Key, entry: model.Stage) -> Stage:
        matched: list[str] = []
        for index, pattern in enumerate(entry.source or []):
            matched += self.find_sources((*key, "source", index), pattern)
        sources = list(dict.fromkeys(matched))  # two globs may match the same file
        if len(sources) > MAX_SOURCES:
            raise self.mistake(key, f"a stage has over {MAX_SOURCES} files", "Narrow its globs.")
        crates = rust.manifests(sources)
        if len(crates) > 1:
            fix = "List one, and make the others its dependencies, or stages of their own."
            raise self.mistake((*key, "source"), "a stage can have only one Cargo.toml", fix)

        include = [self.relative(path) for path in entry.include]
        for index, path in enumerate(include):
            # Unlike Path.is_dir, this does not raise if the name is too long.
            if not os.path.isdir(self.folder / path):  # noqa: PTH112
                fix = f"Paths are relative to {self.document.path}."
                raise self.mistake((*key, "include", index), f"no folder {shown(path)}", fix)

        return Stage(
            self.document,
            key,
            _stage_name(self.folder / sources[0]),
            entry.group,
            sources,
            include=include,
            define=entry.define,
            settings={
                name: value for name, value in entry.settings.items() if value != fields.EMPTY
            },
        )

    def relative(self, path: str) -> str:
        """A typed path, made relative to the chain's folder and given forward slashes."""
        path = path.replace("\\", "/")
        return os.path.relpath(path, self.folder.resolve()) if path.startswith("/") else path

    def find_sources(self, key: Key, pattern: str) -> list[str]:
        """The files that one entry of `source` names. It is a glob unless it exists as typed."""
        pattern = self.relative(pattern)
        inputs.note_all(self.folder, pattern)
        if os.path.lexists(self.folder / pattern):
            found = [pattern]
        else:
            matches = glob.iglob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
            found = sorted(itertools.islice(matches, MAX_SOURCES + 1))
        if len(found) > MAX_SOURCES:
            raise self.mistake(key, f"it matches over {MAX_SOURCES} files", "Narrow the glob.")
        if not found:
            raise self.no_such_source(key, pattern)
        for path in found:
            if not (self.folder / path).is_file() or not table.is_source(path):
                raise self.not_a_source(key, path)
        return [str(Path(path)) for path in found]

    def no_such_source(self, key: Key, pattern: str) -> Mistake:
        nearby = sorted(
            path.name
            for suffix in table.source_compilers()
            for path in self.folder.glob(f"*{suffix}")
        )
        fix = f"Paths are relative to {self.document.path}."
        if nearby:
            fix += f" {suggest(pattern, nearby[:_MAX_SUGGESTIONS])}"
        return self.mistake(key, f"no file matches {shown(pattern)}", fix)

    def not_a_source(self, key: Key, path: str) -> Mistake:
        suffixes = ", ".join(f"`{suffix}`" for suffix in table.source_compilers())
        if re.search(r"\.(so(\.\d+)*|dylib|dll)$", path):
            cause = f"{shown(path)} is a shared library, and a stage is linked statically"
            return self.mistake(key, cause, "List the static library (.a), or its source.")
        fix = f"List only {suffixes} files; give the folders of headers under `include`."
        if path.endswith(".rs") or (self.folder / path / rust.MANIFEST).is_file():
            fix = f"For a stage in Rust, list its package's `{rust.MANIFEST}`."
        return self.mistake(key, f"{shown(path)} is not a kind of file that `source` takes", fix)


def _stage_name(first_source: Path) -> str:
    """Names a tenant's stage after its first file."""
    if first_source.name == rust.MANIFEST:
        return stages.valid_name(rust.package_name(first_source))
    return stages.valid_name(first_source.name.rpartition(".")[0])


def _separate_secrets(stage: Stage) -> None:
    """Moves each setting that names a secret from `settings` to `secrets`."""
    for name, value in list(stage.settings.items()):
        if value.startswith(fields.SECRET):
            del stage.settings[name]
            stage.secrets[name] = value.removeprefix(fields.SECRET)


def check_size_of_settings(settings: Iterable[Mapping[str, str]], first: Stage) -> None:
    """Checks the settings of all the stages in a group, of which `first` is the first."""
    size = sum(
        len(name.encode()) + len(value.encode()) + _SETTING_OVERHEAD
        for of_stage in settings
        for name, value in of_stage.items()
    )
    if size > fields.MAX_SETTINGS:
        limit = units.show_size(fields.MAX_SETTINGS)
        cause = f"the settings of group `{first.group}` are larger than {limit}"
        fix = f"Move bulk data into {'`files`' if first.program else 'a source file'}."
        raise Mistake(cause, where=first.where, fix=fix)
