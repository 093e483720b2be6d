"""Compiles a chain's stages, and the libraries that they are linked with."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from edgectl._internal import inputs
from edgectl._internal.build import sanitizer, toolchain
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.errors import Mistake, printable


@dataclass(frozen=True)
class Objects:
    """What goes into one group's image."""

    target: Target
    stages: list[list[Path]]
    libraries: list[Path]


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def of_groups(
    pool: ThreadPoolExecutor, chain: Chain, target: Target, sanitize: bool = False
) -> list[Objects]:
    groups = [
        [_compile(pool, chain, it, target, sanitize) for it in group] for group in chain.groups
    ]
    libraries = _libraries(pool, target) + ([sanitizer.handlers(target)] if sanitize else [])
    return [Objects(target, stages, libraries) for stages in groups]


def _libraries(pool: ThreadPoolExecutor, target: Target) -> list[Path]:
    jobs = toolchain.library_jobs(target)
    built_before = toolchain.entry("libraries", target)
    results = pool.map(lambda job: job(), jobs)
    if built_before.exists():
        return list(results)
    label = "compiling the runtime and C library (first build only)"
    with click.progressbar(results, len(jobs), label, file=sys.stderr) as bar:
        paths = list(bar)
    built_before.touch()
    return paths


def _from_here(chain: Chain, output: str) -> str:
    """The compiler's output, with paths that are right from where the user is."""
    folder = "" if chain.folder == Path() else f"{chain.folder}/"
    return re.sub(r"(?m)(^|^In file included from )\./", lambda found: found[1] + folder, output)


def _compile(
    pool: ThreadPoolExecutor, chain: Chain, stage: Stage, target: Target, sanitize: bool
) -> list[Path]:
    if stage.declared:
        own = stage.hook("flags") or []
        jobs = [functools.partial(toolchain.compile_own, target, it, own) for it in stage.sources]
        return list(pool.map(lambda job: job(), jobs + (stage.hook("jobs", target) or [])))
    flags = [f"-I./{folder}" for folder in stage.include]
    flags += [f"-D{name}={literal}" for name, literal in stage.define.items()]
    flags += sanitizer.FLAGS * sanitize
    for folder in {*stage.include, *(str(Path(it).parent) for it in stage.sources)}:
        inputs.note_all(chain.folder / folder, "*.h")  # one that is missing may be written next
    generated = []
    try:
        if stage.service:
            from edgectl._internal.build.proto import c_code  # slow to import

            flags += c_code.include_flags(stage.service.schema)
            generated = c_code.objects(stage.service.schema, target)
        compiled = list(
            pool.map(
                lambda file: toolchain.compile_tenant(target, chain.folder, file, flags),
                stage.sources,
            )
        )
    except ToolError as error:
        for file in re.findall(r"(?m)^(?:In file included from )?(\./.+?):\d+:", str(error)):
            inputs.note(chain.folder / file)
        cause = f"stage `{stage.name}` does not compile"
        raise Mistake(cause, where=stage.where, fix=_from_here(chain, str(error))) from None
    for _, warnings in compiled:
        if warnings:
            click.echo(printable(_from_here(chain, warnings)), err=True)
    return [path for path, _ in compiled] + generated
