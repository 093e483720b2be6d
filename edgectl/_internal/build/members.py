"""Picks the members of a stage's archives and libraries that the stage needs.

A linker would do this by itself, but a stage's symbols have to get their prefix before the link.
The rule is a linker's: a member is taken if it is the first to define a symbol that something
already taken requires. Unlike in GNU ld, an archive also serves the files that come after it.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from edgectl._internal.build import archive, cache, relocatable
from edgectl._internal.build.compilers.interface import Compiled, Library
from edgectl._internal.build.relocatable import Relocatable

STAGE_SYMBOL = b"fwp_stage_on_message"  # which every stage defines


class Member(NamedTuple):
    path: Path  # an object file in the build cache
    source: str | None  # such as "libz.a(inflate.o)"; None for a member of a Library


class _Candidate(NamedTuple):
    content: bytes
    parsed: Relocatable
    source: str | None


def needed(
    files: Mapping[str, Compiled], compile_library: Callable[[Library], list[Path]]
) -> list[Member]:
    """The members that a stage needs, given what each file of its `source` compiled to."""
    if not any(compiled.archives or compiled.libraries for compiled in files.values()):
        return []

    def make(out: Path) -> None:
        chosen = [(_store(it.content).name, it.source) for it in _choose(files, compile_library)]
        out.write_text(json.dumps(chosen))

    key = [
        (source, it.objects, it.archives, [library.name for library in it.libraries])
        for source, it in files.items()
    ]
    path = cache.cached(cache.entry("members", key), make)
    return [Member(path.with_name(name), source) for name, source in json.loads(path.read_bytes())]


def _store(content: bytes) -> Path:
    path = cache.entry("member", hashlib.sha256(content).digest())
    return cache.cached(path, lambda out: out.write_bytes(content))


def _choose(
    files: Mapping[str, Compiled], compile_library: Callable[[Library], list[Path]]
) -> list[_Candidate]:
    resolver = _Resolver()
    for source, compiled in files.items():
        for path in compiled.objects:
            resolver.add(Relocatable(path.read_bytes()))
        for path in compiled.archives:
            resolver.offer(
                _Candidate(content, Relocatable(content), f"{source}({name})")
                for name, content in archive.members(path.read_bytes())
                if content.startswith(relocatable.MAGIC)
            )

    unused = list(dict.fromkeys(library for it in files.values() for library in it.libraries))
    while missing := resolver.resolve():
        library = next((it for it in unused if any(map(it.symbols.match, missing))), None)
        if not library:
            break  # the C library and the runtime have the rest, or else the link fails
        unused.remove(library)
        contents = (path.read_bytes() for path in compile_library(library))
        resolver.offer(_Candidate(content, Relocatable(content), None) for content in contents)
    return resolver.taken()


class _Resolver:
    """Symbol resolution, between objects that are in the stage and candidates that may be."""

    def __init__(self) -> None:
        self._defined: set[bytes] = set()
        self._required = deque([STAGE_SYMBOL])
        self._candidates: list[_Candidate] = []
        self._providers: dict[bytes, int] = {}  # by symbol, the first candidate that defines it
        self._taken: set[int] = set()

    def add(self, file: Relocatable) -> None:
        self._defined |= file.defined_globals()
        self._required += file.required_globals()

    def offer(self, candidates: Iterable[_Candidate]) -> None:
        for candidate in candidates:
            for name in candidate.parsed.defined_globals():
                self._providers.setdefault(name, len(self._candidates))
            self._candidates.append(candidate)

    def resolve(self) -> list[bytes]:
        """Takes each candidate that is needed, and returns the symbols that are still missing."""
        missing = {}  # as a set that keeps its order
        while self._required:
            name = self._required.popleft()
            if name in self._defined:
                continue
            if name in self._providers:
                self._taken.add(self._providers[name])
                self.add(self._candidates[self._providers[name]].parsed)
            else:
                missing[name] = True
        self._required += missing
        return list(missing)

    def taken(self) -> list[_Candidate]:
        return [self._candidates[index] for index in sorted(self._taken)]
