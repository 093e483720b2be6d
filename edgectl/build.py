"""Turns a chain into images."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click

from edgectl import daemon, model, platforms, symbols, toolchain
from edgectl.chain import Chain
from edgectl.errors import Mistake, printable
from edgectl.platforms import Platform
from edgectl.stages import Stage
from edgectl.toolchain import ToolError

_LINK_FLAGS = [
    *("-static", "--gc-sections", "-T", "image.ld", "-z", "norelro"),
    # Or the lines of functions that were left out would claim the lowest addresses.
    *("-z", "dead-reloc-in-nonalloc=.debug_*=0xffffff0000000000"),
]


@dataclass(frozen=True)
class Image:
    platform: Platform
    elf: bytes
    lines: bytes  # for backtraces


def images(chain: Chain) -> list[list[Image]]:
    """For each group, its image for each platform."""
    wanted = platforms.for_isolation(chain.file.isolation)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            objects = [[_compile(pool, chain, stage) for stage in group] for group in chain.groups]
            libraries = _libraries(pool)
            links = [
                [pool.submit(_link, chain, index, stages, libraries, each) for each in wanted]
                for index, stages in enumerate(objects)
            ]
            return [[link.result() for link in group] for group in links]
        finally:
            pool.shutdown(cancel_futures=True)


def _libraries(pool: ThreadPoolExecutor) -> list[Path]:
    jobs: list[Callable[[], Path]] = toolchain.library_jobs()
    built_before = toolchain.entry("libraries")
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


def _compile(pool: ThreadPoolExecutor, chain: Chain, stage: Stage) -> list[Path]:
    if stage.declared:
        own = stage.hook("flags") or []
        jobs = [functools.partial(toolchain.compile_own, each, own) for each in stage.sources]
        return list(pool.map(lambda job: job(), jobs + (stage.hook("jobs") or [])))
    flags = [f"-I./{folder}" for folder in stage.include]
    flags += [f"-D{name}={literal}" for name, literal in stage.define.items()]
    try:
        compiled = list(
            pool.map(
                lambda file: toolchain.compile_tenant(chain.folder, file, flags), stage.sources
            )
        )
    except ToolError as error:
        cause = f"stage `{stage.name}` does not compile"
        raise Mistake(cause, where=stage.where, fix=_from_here(chain, str(error))) from None
    for _, warnings in compiled:
        if warnings:
            click.echo(printable(_from_here(chain, warnings)), err=True)
    return [path for path, _ in compiled]


def _private_objects(index: int, stage: Stage, objects: list[Path], folder: Path) -> list[str]:
    contents = [path.read_bytes() for path in objects]
    names = set().union(*map(symbols.defined, contents))
    if b"fwp_stage_on_message" not in names:
        fix = "End one of its files with `FWP_STAGE(.on_message = on_message);`."
        raise Mistake(f"stage `{stage.name}` has no FWP_STAGE", where=stage.where, fix=fix)
    files = [f"stage{index}-{number}.o" for number in range(len(contents))]
    for file, elf in zip(files, contents, strict=True):
        (folder / file).write_bytes(symbols.with_prefix(elf, names, b"stage%d." % index))
    return files


def _link(
    chain: Chain, index: int, objects: list[list[Path]], libraries: list[Path], platform: Platform
) -> Image:
    group = chain.groups[index]
    kinds = [stage.takes for stage in group] + [group[-1].gives]
    glue = toolchain.render(
        "glue.c.j2",
        stages=len(group),
        kinds=[[model.KINDS.index(kind) + 1 for kind in pair] for pair in kinds],
        streams=chain.file.has_streams,
        shared=chain.file.sharing == "shared" or bool(chain.file.match),
        # The host itself tells each of a middlebox's groups of a connection.
        last=index == len(chain.groups) - 1 or bool(chain.file.match),
    )
    path = toolchain.entry(
        platform.name, glue, [[path.name for path in paths] for paths in objects]
    )
    lines = path.with_suffix(".json")

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "image.ld").write_text(
                toolchain.render("image.ld.j2", platform=platform.name)
            )
            command: list[str | Path] = ["ld.lld", *_LINK_FLAGS, *platform.link_flags]
            for number, (stage, paths) in enumerate(zip(group, objects, strict=True)):
                command += _private_objects(number, stage, paths, folder)
            command += [*libraries, *toolchain.compile_platform(platform.folders)]
            if any(stage.declared.get("rust") for stage in group):
                command += toolchain.rust_library()
            command.append(toolchain.compile_text(glue))
            toolchain.zig(*command, "-o", "debug.elf", cwd=folder)
            toolchain.cached(
                lines, lambda to: to.write_bytes(daemon.output("lines", folder / "debug.elf"))
            )
            toolchain.zig(*command, "--strip-all", "-o", out, cwd=folder)

    try:
        return Image(platform, toolchain.cached(path, make).read_bytes(), lines.read_bytes())
    except ToolError as error:
        raise _link_mistake(group, str(error)) from None


def _link_mistake(group: list[Stage], output: str) -> Mistake:
    blamed = re.search(r"stage(\d+)-\d+\.o", output)
    stage = group[int(blamed[1])] if blamed else group[-1]
    details = [line for line in output.splitlines() if line and not line.startswith(">>>  ")]
    fix = re.sub(r"ld\.lld: error: |stage\d+\.", "", "\n".join(details))
    if "undefined" in output:
        fix += (
            "\nAdd the file that defines it to `source`. A stage cannot call another stage, and has"
            "\nno files, sockets or threads: only fwp.h and part of the C library."
        )
    return Mistake(f"stage `{stage.name}` does not link", where=stage.where, fix=fix)
