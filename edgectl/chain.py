"""A chain that makes sense: its files found, and its stages fitted together in groups."""

import glob
import itertools
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from edgectl import model
from edgectl.document import Document, Key
from edgectl.errors import Mistake, shown, suggest
from edgectl.places import LIBS

MAX_SOURCES = 512  # in one stage
MAX_SETTINGS = 64 << 10  # bytes in one group
_LATER = "tcp tls http static proxy memcached infer firewall monitor ratelimit caplets"


@dataclass(frozen=True)
class Stage:
    name: str
    where: str
    takes: str
    gives: str
    group: str
    sources: list[str]  # a tenant's are relative to the chain's folder
    built_in: bool = False
    socket: str | None = None  # the kind of socket that can do its work
    include: list[str] = field(default_factory=list)
    define: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Chain:
    folder: Path
    file: model.ChainFile
    groups: list[list[Stage]]


def built_in_stages() -> list[str]:
    return sorted(path.parent.name for path in LIBS.glob("stages/*/stage.toml"))


def load(path: Path) -> Chain:
    """`path` is a chain's file, or a folder with a chain.yaml."""
    document = Document(path / "chain.yaml" if path.is_dir() else path)
    return _Loader(document).chain()


class _Loader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.folder = document.path.parent
        self.file = model.parse(document)

    def mistake(self, key: Key, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=self.document.where(key), fix=fix)

    def chain(self) -> Chain:
        pool = self.file.pool
        if "warm" in pool.model_fields_set and pool.warm > pool.max:
            cause = f"`warm` ({pool.warm}) is more than `max` ({pool.max})"
            raise self.mistake(("pool", "warm"), cause, "Lower the one or raise the other.")
        for name, values in (("listen", self.file.listen), ("address", self.file.address)):
            for index, value in enumerate(values):
                if value in values[:index]:
                    raise self.mistake((name, index), f"`{value}` is given twice", "Remove one.")

        stages: list[Stage] = []
        for index, entry in enumerate(self.file.stages):
            key, arriving = ("stages", index), stages[-1].gives if stages else "packet"
            if (entry.use is None) == (entry.source is None):
                fix = "Give each stage its own `- use: NAME` or `- source: FILE.c`."
                raise self.mistake(key, "a stage needs exactly one of `use` and `source`", fix)
            stages.append((self.built_in if entry.use else self.own)(key, entry, arriving))
        if stages[0].socket == "udp" and "icmp" in self.file.listen:
            fix = "Put `- use: ping` first, or remove `icmp`."
            raise self.mistake(("listen",), "the first stage would drop all `icmp` traffic", fix)

        groups = [list(group) for _, group in itertools.groupby(stages, lambda s: s.group)]
        for group in groups:
            pairs = (pair for stage in group for pair in stage.settings.items())
            if sum(len("".join(pair).encode()) + 3 for pair in pairs) > MAX_SETTINGS:
                cause = f"the settings of group `{group[0].group}` are larger than 64 KiB"
                raise Mistake(cause, where=group[0].where, fix="Move bulk data into a source file.")
        return Chain(self.folder, self.file, groups)

    def built_in(self, key: Key, entry: model.Stage, arriving: str) -> Stage:
        name = str(entry.use).lower()
        if name not in built_in_stages():
            problem = "is not supported yet" if name in _LATER.split() else "does not exist"
            word = "" if name in _LATER.split() else name
            cause = f"the built-in stage `{name}` {problem}"
            own = f"For a stage of your own, write `source: {entry.use}`."
            fix = own if name.endswith(".c") else suggest(word, built_in_stages())
            raise self.mistake((*key, "use"), cause, fix)
        for extra in sorted(entry.model_fields_set & {"include", "define", "gives"}):
            cause = f"`{extra}` is only for a `source` stage"
            raise self.mistake((*key, extra), cause, "Remove it.")
        folder = LIBS / "stages" / name
        declared = tomllib.loads((folder / "stage.toml").read_text())
        for setting in entry.settings:
            cause = f"`{name}` has no setting {shown(setting)}"
            raise self.mistake((*key, "with", setting), cause, "Remove it.")
        if arriving not in declared["takes"]:
            cause = f"`{name}` takes {' or '.join(declared['takes'])} messages, not {arriving}"
            fix = "Put `- use: udp` before it." if arriving == "packet" else "Check the order."
            raise self.mistake(key, cause, fix)
        sources = sorted(map(str, folder.glob("*.c")))
        gives, where = declared.get("gives", arriving), self.document.where(key)
        return Stage(
            name, where, arriving, gives, entry.group, sources, True, declared.get("socket")
        )

    def own(self, key: Key, entry: model.Stage, arriving: str) -> Stage:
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
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", Path(next(iter(sources))).stem)[:63]
        return Stage(
            name,
            self.document.where(key),
            arriving,
            entry.gives or arriving,
            entry.group,
            list(sources),
            include=include,
            define=entry.define,
            settings=entry.settings,
        )

    def relative(self, path: str) -> str:
        path = path.replace("\\", "/")
        return os.path.relpath(path, self.folder.resolve()) if path.startswith("/") else path

    def find(self, key: Key, pattern: str) -> list[str]:
        pattern = self.relative(pattern)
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
            if not (self.folder / path).is_file() or not path.lower().endswith(".c"):
                fix = "List only `.c` files; give the folders of headers under `include`."
                raise self.mistake(key, f"{shown(path)} is not a C file", fix)
        return [str(Path(path)) for path in found]
