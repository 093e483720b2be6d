"""Turns a chain into images."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from edgectl._internal import daemon, places
from edgectl._internal.build import (
    cache,
    libraries,
    link_errors,
    linking,
    objects,
    platforms,
    sanitizer,
    templates,
    toolchain,
)
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import c
from edgectl._internal.build.objects import Objects
from edgectl._internal.build.platforms import Platform
from edgectl._internal.build.targets import AARCH64, NATIVE, X86_64, Target
from edgectl._internal.errors import Mistake

_ARM_FLAGS = [
    "--fix-cortex-a53-843419",
    *("-z", "dead-reloc-in-nonalloc=.debug_macro=0"),  # too narrow for the linker's usual mark
]


@dataclass(frozen=True)
class Image:
    platform: Platform
    elf: bytes
    lines: bytes  # for backtraces


def check(chain: Chain, target: Target) -> None:
    """Refuses a chain that cannot be had for this processor."""
    arch, isolation = target.arch, chain.file.isolation
    if target != X86_64 and isolation not in ("auto", "process"):
        raise Mistake(
            f"`isolation: {isolation}` needs x86-64, so the chain cannot be built for {arch}",
            fix="Write `isolation: auto` or `process`, or build with --arch x86_64 alone.",
        )
    for stage in chain.stages:
        if stage.declaration.get("rust") and not places.rust_library(arch).exists():
            raise Mistake(
                f"stage `{stage.name}` needs a library that this edgectl lacks for {arch}",
                where=stage.where,
                fix=f"Run `rustup target add {arch}-unknown-linux-gnu`, install "
                f"{arch}-linux-gnu-gcc, and then install edgectl again.",
            )


def images(chain: Chain, target: Target = NATIVE, sanitize: bool = False) -> list[list[Image]]:
    """For each group, its image for each platform."""
    wanted = platforms.for_isolation(chain.file.isolation, target)
    with objects.thread_pool() as pool:
        links = [
            [pool.submit(_link, chain, index, group, each) for each in wanted]
            for index, group in enumerate(
                objects.compile_groups(pool, chain, target, sanitize=sanitize)
            )
        ]
        return [[link.result() for link in group] for group in links]


def _lines(elf: Path) -> bytes:
    table = daemon.ask("lines", elf)
    table["places"] = list(map(sanitizer.explained, table["places"]))
    return json.dumps(table, separators=(",", ":")).encode()


def _link(chain: Chain, index: int, parts: Objects, platform: Platform) -> Image:
    group, target, glue = chain.groups[index], parts.target, linking.glue(chain, index)
    names = [[file.path.name for file in files] for files in parts.stages]
    path = cache.entry(target, platform.name, glue, names)
    lines = path.with_suffix(".json")

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "image.ld").write_text(
                templates.render("image.ld.j2", platform=platform.name)
            )
            command = [*linking.LINKER, *platform.link_flags, *linking.inputs(group, parts, folder)]
            command += _ARM_FLAGS if target == AARCH64 else []
            command += libraries.compile_platform(target, platform.folders)
            if any(stage.declaration.get("rust") for stage in group):
                command += libraries.rust_library(target)
            command.append(c.compile_text(target, glue))
            toolchain.zig(*command, "-o", "debug.elf", cwd=folder)
            cache.cached(lines, lambda to: to.write_bytes(_lines(folder / "debug.elf")))
            toolchain.zig(*command, "--strip-all", "-o", out, cwd=folder)

    with link_errors.blaming(group, parts):
        return Image(platform, cache.cached(path, make).read_bytes(), lines.read_bytes())
