"""A chain that makes sense: its files found, and its stages fitted together in groups."""

import glob
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edgectl._internal import inputs
from edgectl._internal.build import kinds, stages
from edgectl._internal.build.compilers import table
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import fields, model, units
from edgectl._internal.config.document import Document, Key
from edgectl._internal.errors import Mistake, shown, suggest
from edgectl._internal.places import LIBS

if TYPE_CHECKING:
    from edgectl._internal.proto.service import Service

MAX_SOURCES = 512  # in one stage
MAX_SETTINGS = 64 << 10  # bytes in one group


@dataclass(frozen=True)
class Chain:
    folder: Path
    file: model.ChainFile
    groups: list[list[Stage]]
    for_deploy: bool

    @property
    def stages(self) -> list[Stage]:
        return [stage for group in self.groups for stage in group]

    @property
    def service(self) -> "Service | None":
        return next((stage.service for stage in self.stages if stage.service), None)


def load(path: Path, *, for_deploy: bool = False) -> Chain:
    """`path` is a chain's file, or a folder with a chain.yaml."""
    if path.suffix.lower() in (".c", ".h") and not path.is_dir():
        fix = "Give the chain.yaml that lists it under `source`. `edgectl init NAME` writes one."
        raise Mistake("this is a stage's source, not a chain", where=str(path), fix=fix)
    document = Document(path / "chain.yaml" if path.is_dir() else path)
    return _Loader(document).chain(for_deploy)


class _Loader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.folder = document.path.parent
        self.file = model.parse(document)
        self.traffic = kinds.Traffic(self.file)
        self.signatures = [kinds.Signature.of_entry(entry) for entry in self.file.stages]

    def mistake(self, key: Key, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=self.document.where(key), fix=fix)

    def chain(self, for_deploy: bool) -> Chain:
        if bool(self.file.listen) == bool(self.file.match):
            cause = (
                "a chain cannot have both `listen` and `match`"
                if self.file.match
                else "`listen` is missing"
            )
            raise self.mistake(
                ("match",), cause, "A service needs `listen`, and a middlebox `match`."
            )
        if self.file.match and self.file.address:
            fix = "Remove it. To match by address, write `match: {remote: ADDRESS}`."
            raise self.mistake(("address",), "a middlebox has no `address`", fix)
        pool = self.file.pool
        if "warm" in pool.model_fields_set and pool.warm > pool.max:
            cause = f"`warm` ({pool.warm}) is more than `max` ({pool.max})"
            raise self.mistake(("pool", "warm"), cause, "Lower the one or raise the other.")
        for name, values in (("listen", self.file.listen), ("address", self.file.address)):
            for index, value in enumerate(values):
                if value in values[:index]:
                    raise self.mistake((name, index), f"`{value}` is given twice", "Remove one.")

        found: list[Stage] = []
        for index, entry in enumerate(self.file.stages):
            key = ("stages", index)
            if (entry.use is None) == (entry.source is None):
                fix = "Give each stage its own `- use: NAME` or `- source: FILE.c`."
                raise self.mistake(key, "a stage needs exactly one of `use` and `source`", fix)
            stage = (self.built_in if entry.use else self.own)(key, entry)
            for name, value in list(stage.settings.items()):
                if value.startswith(fields.SECRET):
                    stage.secrets[name] = stage.settings.pop(name)[1:]
            self.fit(stage, index, found[-1].gives if found else ("packet", "packet"))
            if self.file.match and stage.gives[0] != "packet":
                cause = f"a middlebox passes on packets, but `{stage.name}` gives {stage.gives[0]}s"
                raise self.mistake(key, cause, "For a service, use `listen` in place of `match`.")
            if stage.service and any(it.service for it in found):
                fix = "Put all the procedures in one .proto."
                raise self.mistake((*key, "service"), "a chain can have only one `service`", fix)
            found.append(stage)
        if found[0].socket and self.file.listens_for("icmp"):
            fix = "Put `- use: ping` first, or remove `icmp`."
            raise self.mistake(("listen",), "the first stage would drop all `icmp` traffic", fix)

        is_guarded = any(stage.is_built_in("caplets") for stage in found)
        if self.file.sleep and not (is_guarded and self.file.listens_for("udp")):
            fix = "Add them: a hub reaches a device in no other way."
            raise self.mistake(("sleep",), "`sleep` needs `caplets` and a UDP port", fix)

        groups = [list(group) for _, group in itertools.groupby(found, lambda s: s.group)]
        chain = Chain(self.folder, self.file, groups, for_deploy)
        for group in groups:
            for stage in group:
                stage.memory = self.memory(group)
                stage.hook("prepare", chain)
            pairs = (pair for stage in group for pair in stage.settings.items())
            if sum(len("".join(pair).encode()) + 3 for pair in pairs) > MAX_SETTINGS:
                cause = f"the settings of group `{group[0].group}` are larger than 64 KiB"
                raise Mistake(cause, where=group[0].where, fix="Move bulk data into a source file.")
        return chain

    def memory(self, group: list[Stage]) -> int:
        if self.file.memory is not None:
            return self.file.memory
        for_streams = (64 if self.file.sharing == "shared" else 8) << 20
        own = (units.size_bytes(stage.declaration.get("memory", "64KiB")) for stage in group)
        return max(for_streams * self.file.has_streams, *own)

    def fit(self, stage: Stage, index: int, arriving: tuple[str, str]) -> None:
        traffic, signature = self.traffic, self.signatures[index]
        if traffic.starves(signature):
            cause = f"`{stage.name}` would get nothing, since `listen` has no {stage.socket} port"
            raise self.mistake(stage.key, cause, f"Use `{traffic.tracks[0]}`, or change `listen`.")

        def after(track: int) -> str:
            if kind := traffic.after(signature, traffic.tracks[track], arriving[track]):
                return kind
            takes = " or ".join(signature.takes)
            cause = f"`{stage.name}` takes {takes} messages, not {arriving[track]}"
            raise self.mistake(stage.key, cause, traffic.advice(self.signatures, index))

        stage.takes = arriving
        stage.gives = (after(0), after(1))

    def built_in(self, key: Key, entry: model.Stage) -> Stage:
        name = str(entry.use).lower()
        if name not in stages.names():
            cause = f"the built-in stage `{name}` does not exist"
            own = f"For a stage of your own, write `source: {entry.use}`."
            fix = own if name.endswith(".c") else suggest(name, stages.names())
            raise self.mistake((*key, "use"), cause, fix)
        for extra in sorted(entry.model_fields_set & {"include", "define", "gives", "service"}):
            cause = f"`{extra}` is only for a `source` stage"
            raise self.mistake((*key, extra), cause, "Remove it.")
        sources = sorted(map(str, LIBS.glob(f"stages/{name}/*.c")))
        stage = Stage(
            self.document,
            key,
            name,
            entry.group,
            sources,
            stages.declaration(name),
            settings=entry.settings,
        )
        stages.check_settings(stage)
        return stage

    def own(self, key: Key, entry: model.Stage) -> Stage:
        sources: dict[str, None] = {}
        for index, pattern in enumerate(entry.source or []):
            sources |= dict.fromkeys(self.find((*key, "source", index), pattern))
        if len(sources) > MAX_SOURCES:
            raise self.mistake(key, f"a stage has over {MAX_SOURCES} files", "Narrow its globs.")
        include = [self.relative(path) for path in entry.include]
        for index, path in enumerate(include):
            if not os.path.isdir(self.folder / path):  # noqa: PTH112 (a long name is no error)
                fix = f"Paths are relative to {self.document.path}."
                raise self.mistake((*key, "include", index), f"no folder {shown(path)}", fix)
        stem = Path(next(iter(sources))).name.rpartition(".")[0]
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", stem)[:63]
        name = name if name.strip(".") else "stage"  # a host refuses a name of dots alone
        return Stage(
            self.document,
            key,
            name,
            entry.group,
            list(sources),
            include=include,
            define=entry.define,
            service=None if entry.service is None else self.service(key, entry.service),
            service_file=self.relative(entry.service or ""),
            settings={name: it for name, it in entry.settings.items() if it != fields.EMPTY},
        )

    def service(self, key: Key, typed: str) -> "Service":
        from edgectl._internal.build.proto import compiler  # slow to import

        if not os.path.isfile(path := self.folder / self.relative(typed)):  # noqa: PTH113
            fix = f"Paths are relative to {self.document.path}."
            raise self.mistake((*key, "service"), f"no file {shown(typed)}", fix)
        return compiler.read(path)

    def relative(self, path: str) -> str:
        path = path.replace("\\", "/")
        return os.path.relpath(path, self.folder.resolve()) if path.startswith("/") else path

    def find(self, key: Key, pattern: str) -> list[str]:
        pattern = self.relative(pattern)
        inputs.note_all(self.folder, pattern)
        found = [pattern]
        if not os.path.lexists(self.folder / pattern):
            matches = glob.iglob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
            found = sorted(itertools.islice(matches, MAX_SOURCES + 1))
        if len(found) > MAX_SOURCES:
            raise self.mistake(key, f"it matches over {MAX_SOURCES} files", "Narrow the glob.")
        if not found:
            nearby = sorted(path.name for path in self.folder.glob("*.c"))[:8]
            fix = f"Paths are relative to {self.document.path}. "
            fix += suggest(pattern, nearby) if nearby else ""
            raise self.mistake(key, f"no file matches {shown(pattern)}", fix.strip())
        for path in found:
            if not (self.folder / path).is_file() or not table.is_source(path):
                compilers = table.SOURCE_COMPILERS
                languages = " or ".join(dict.fromkeys(it.language for it in compilers.values()))
                suffixes = ", ".join(f"`{suffix}`" for suffix in compilers)
                fix = f"List only {suffixes} files; give the folders of headers under `include`."
                raise self.mistake(key, f"{shown(path)} is not a {languages} file", fix)
        return [str(Path(path)) for path in found]
