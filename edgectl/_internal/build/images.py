"""Compiles and links a chain for a host: an image of each group for each platform.

objects.py compiles the parts, and bundle.py packs the images.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from edgectl._internal import daemon, places
from edgectl._internal.build import (
    c_library,
    cache,
    cxx_backtraces,
    libraries,
    link_errors,
    linked_file,
    linking,
    objects,
    platforms,
    sanitizer,
    templates,
    tls_backends,
    toolchain,
)
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import c
from edgectl._internal.build.objects import Objects
from edgectl._internal.build.platforms import Platform
from edgectl._internal.build.rust import backtraces
from edgectl._internal.build.targets import AARCH64, NATIVE, X86_64, Target
from edgectl._internal.config import isolations
from edgectl._internal.errors import Mistake

_ARM_LINK_FLAGS = [
    "--fix-cortex-a53-843419",
    # This section's relocations are too narrow for the 64-bit value in `linking.LINKER`.
    *("-z", "dead-reloc-in-nonalloc=.debug_macro=0"),
]


@dataclass(frozen=True)
class Image:
    """One group, linked for one platform."""

    platform: Platform
    elf: bytes  # stripped, unless it is for debugging
    lines: bytes  # JSON that maps addresses to functions and source lines, for backtraces
    footprint: int  # the address at which its last segment ends
    may_want_notice: bool  # of its end, for an `on_idle` hook


def check(chain: Chain, target: Target) -> None:
    """Refuses a chain that cannot be built for this processor."""
    arch = target.arch
    if chain.program and target != X86_64:
        raise Mistake(
            f"programs run only on x86-64, so the chain cannot be built for {arch}",
            where=chain.program.where,
            fix="Build with --arch x86_64 alone.",
        )
    isolation = chain.file.isolation
    allowed = ["auto", *isolations.working_on(arch)]
    if isolation not in allowed:
        choices = "` or `".join(allowed)
        raise Mistake(
            f"`isolation: {isolation}` needs x86-64, so the chain cannot be built for {arch}",
            fix=f"Write `isolation: {choices}`, or build with --arch x86_64 alone.",
        )
    for stage in chain.stages:
        if stage.needs_rust_library and not places.rust_library(arch).exists():
            raise Mistake(
                f"stage `{stage.name}` needs a library that this edgectl lacks for {arch}",
                where=stage.where,
                fix=f"Run `rustup target add {arch}-unknown-linux-gnu`, install "
                f"{arch}-linux-gnu-gcc, and then install edgectl again.",
            )


def images(
    chain: Chain, target: Target = NATIVE, *, sanitize: bool = False, debug: bool = False
) -> list[list[Image]]:
    """Returns a list for each linked group, with its image for each platform that it may run on."""
    is_sandbox_only = debug or (chain.program and chain.file.isolation == "auto")
    wanted = platforms.for_isolation("process" if is_sandbox_only else chain.file.isolation, target)
    with objects.thread_pool() as pool:
        compiled = objects.compile_groups(pool, chain, target, sanitize=sanitize)
        links = [
            [
                pool.submit(_link, chain, index, group_objects, platform, debug)
                for platform in wanted
            ]
            for index, group_objects in enumerate(compiled)
        ]
        return [[link.result() for link in group] for group in links]


def _line_table(elf: Path) -> bytes:
    table = daemon.ask("lines", elf)
    table["places"] = [sanitizer.explained(place) for place in table["places"]]
    backtraces.tidy(table)
    cxx_backtraces.tidy(table)
    return json.dumps(table, separators=(",", ":")).encode()


def _link(
    chain: Chain, index: int, compiled: Objects, platform: Platform, keeps_symbols: bool
) -> Image:
    """Links the group with this index twice: for its line table, and then for its image."""
    group = chain.groups[index]
    target = compiled.target
    glue = linking.glue(chain, index, compiled)
    tls_client = tls_backends.compile_client(target, group, chain.backends_with_tls)
    # An object file's name in the cache is a hash that stands for its content.
    object_names = [[file.path.name for file in files] for files in compiled.stages]
    object_names.append([path.name for path in tls_client])
    image_path = cache.entry(target, platform.name, glue, object_names, keeps_symbols)
    lines_path = image_path.with_suffix(".json")

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            unwinds = linking.has_unwind_tables(compiled)
            script = templates.render(
                "image.ld.j2",
                platform=platform.name,
                arch=target.arch,
                stages=len(group),
                unwinds=unwinds,
            )
            (folder / "image.ld").write_text(script)
            command: list[str | Path] = [*linking.LINKER, *platform.link_flags]
            command += linking.inputs(group, compiled, folder)
            if unwinds:
                command.append("--eh-frame-hdr")
            if target == AARCH64:
                command += _ARM_LINK_FLAGS
            command += libraries.compile_platform(target, platform.folders)
            command += tls_client
            if linking.may_fetch(compiled) or any(stage.needs_rust_library for stage in group):
                command += libraries.rust_library(target)
            command.append(c.compile_text(target, glue))

            command += c_library.link(
                target, lambda more: toolchain.zig(*command, *more, "-o", "debug.elf", cwd=folder)
            )
            cache.cached(lines_path, lambda to: to.write_bytes(_line_table(folder / "debug.elf")))
            strip = [] if keeps_symbols else ["--strip-all"]
            toolchain.zig(*command, *strip, "-o", out, cwd=folder)

    with link_errors.blaming(group, compiled):
        linked = linked_file.read(cache.cached(image_path, make))
    may_want_notice = linking.may_want_notice(compiled)
    return Image(
        platform, linked.content, lines_path.read_bytes(), linked.footprint, may_want_notice
    )
