"""Compiles a chain's stages, and the libraries that they are linked with, on a thread pool.

The result is the input of images.py, or for a board of boards/firmware.py.
"""

import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import click

from edgectl._internal import inputs
from edgectl._internal.build import cache, compiler_warnings, libraries, members, sanitizer
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import table
from edgectl._internal.build.compilers.interface import Compiled, Job, Library, TenantSource
from edgectl._internal.build.relocatable import Relocatable
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.errors import Mistake, printable

_HEADERS = ("*.h", "*.hh", "*.hpp", "*.hxx")


@dataclass(frozen=True)
class ObjectFile:
    path: Path  # in the build cache
    source: str | None = None  # the file in a stage's `source` that it was compiled from, if any

    @cached_property
    def parsed(self) -> Relocatable:
        """Parsed once, although a group is linked for each platform."""
        return Relocatable(self.path.read_bytes())


@dataclass(frozen=True)
class Objects:
    """The object files that go into one group's image."""

    target: Target
    stages: list[list[ObjectFile]]  # a list for each of the group's stages
    libraries: list[Path]


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """A thread for each usable CPU. After an error, the jobs that have not started are dropped."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def compile_groups(
    pool: ThreadPoolExecutor, chain: Chain, target: Target, *, sanitize: bool = False
) -> list[Objects]:
    """Returns the object files of each of the chain's groups that is linked."""

    def compile_stage(stage: Stage) -> list[ObjectFile]:
        if stage.declaration:
            return _compile_built_in(pool, stage, target)
        return _compile_tenant(pool, chain, stage, target, sanitize=sanitize)

    groups = [[compile_stage(stage) for stage in group] for group in chain.linked_groups]
    library_objects = _compile_libraries(pool, target)
    if sanitize:
        library_objects.append(sanitizer.handlers(target))
    return [Objects(target, stages, library_objects) for stages in groups]


def _run(job: Job) -> Path:
    return job()


def _compile_libraries(pool: ThreadPoolExecutor, target: Target) -> list[Path]:
    jobs = libraries.library_jobs(target)
    return _run_with_progress(pool, target, "the runtime and C library", jobs)


def _run_with_progress(
    pool: ThreadPoolExecutor, target: Target, name: str, jobs: list[Job]
) -> list[Path]:
    """Shows a progress bar unless a marker in the cache says that the jobs have run before."""
    marker = cache.entry(name, target)
    results = pool.map(_run, jobs)
    if marker.exists():
        return list(results)
    label = f"compiling {name} (first build only)"
    with click.progressbar(results, len(jobs), label, file=sys.stderr) as bar:
        paths = list(bar)
    marker.touch()
    return paths


def _compile_built_in(pool: ThreadPoolExecutor, stage: Stage, target: Target) -> list[ObjectFile]:
    flags = stage.hook("flags") or []
    jobs: list[Job] = [
        partial(table.compile_own, target, Path(source), flags) for source in stage.sources
    ]
    jobs += stage.hook("jobs", target) or []
    return [ObjectFile(path) for path in pool.map(_run, jobs)]


def _compile_tenant(
    pool: ThreadPoolExecutor, chain: Chain, stage: Stage, target: Target, *, sanitize: bool
) -> list[ObjectFile]:
    # The compiler cannot report a header that is still missing, so any new header is an input.
    for folder in {*stage.include, *(str(Path(source).parent) for source in stage.sources)}:
        for pattern in _HEADERS:
            inputs.note_all(chain.folder / folder, pattern)
    flags = _c_flags(stage, sanitize=sanitize)
    if not target.is_board and not all(path.lower().endswith(".c") for path in stage.sources):
        flags.append("-funwind-tables")  # so that an exception can pass through the stage's C
    sources = [TenantSource(chain.folder, path, flags, stage.procedures) for path in stage.sources]
    try:
        generated = _compile_procedures(chain, stage, target)
        results = list(pool.map(partial(table.compile_tenant, target), sources))
    except ToolError as error:
        # A failed compiler lists no dependencies, but its messages name the files to watch.
        for file in re.findall(r"(?m)^(?:In file included from )?(\./.+?):\d+:", str(error)):
            inputs.note(chain.folder / file)
        cause = f"stage `{stage.name}` does not compile"
        raise Mistake(cause, where=stage.where, fix=_with_full_paths(chain, str(error))) from None

    objects: list[ObjectFile] = []
    for source, compiled in zip(sources, results, strict=True):
        if warnings := compiler_warnings.worth_printing(compiled.warnings, chain.folder):
            click.echo(printable(_with_full_paths(chain, warnings)), err=True)
        objects += [ObjectFile(path, source.path) for path in compiled.objects]
    files = dict(zip(stage.sources, results, strict=True))
    files[".proto"] = generated  # which needs the procedures, and an archive may hold those
    needed = members.needed(files, partial(_compile_library, pool, target))
    objects += map(ObjectFile, generated.objects)
    return objects + [ObjectFile(*member) for member in needed]


def _compile_library(pool: ThreadPoolExecutor, target: Target, library: Library) -> list[Path]:
    return _run_with_progress(pool, target, library.name, library.jobs(target))


def _c_flags(stage: Stage, *, sanitize: bool) -> list[str]:
    flags = [f"-I./{folder}" for folder in stage.include]
    flags += [f"-D{name}={literal}" for name, literal in stage.define.items()]
    if sanitize:
        flags += sanitizer.FLAGS
    if stage.procedures:
        from edgectl._internal.build.proto import c_code  # slow to import

        flags += c_code.include_flags(stage.procedures)
    return flags


def _compile_procedures(chain: Chain, stage: Stage, target: Target) -> Compiled:
    if not stage.procedures:
        return Compiled([])
    source = TenantSource(chain.folder, "", procedures=stage.procedures)
    return table.compile_tenant(target, source, suffix=".proto")


def _with_full_paths(chain: Chain, output: str) -> str:
    """Rewrites a compiler's paths, which start at the chain's folder, to start at the user's."""
    folder = "" if chain.folder == Path() else f"{chain.folder}/"
    return re.sub(r"(?m)(^|^In file included from )\./", lambda match: match[1] + folder, output)
