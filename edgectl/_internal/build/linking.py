"""The steps of linking a group that are the same for a host's image and a board's.

Stages in a group share an image but must not share symbols, so each stage's globals get a prefix:
`stage0.`, `stage1.` and so on. Generated C, the glue, calls the stages' handlers by those names.
"""

from pathlib import Path

from edgectl._internal.build import members, templates
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import rust
from edgectl._internal.build.objects import ObjectFile, Objects
from edgectl._internal.build.rust import fwp_crate
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import model
from edgectl._internal.errors import Mistake, shown

# The arguments of `toolchain.zig` that start a link. The caller writes image.ld.
LINKER = [
    *("ld.lld", "-static", "--gc-sections", "-T", "image.ld", "-z", "norelro"),
    # Without this, the line tables of discarded functions would claim the lowest addresses.
    *("-z", "dead-reloc-in-nonalloc=.debug_*=0xffffff0000000000"),
]


def _may_mention(files: list[ObjectFile], name: bytes) -> bool:
    """Looks for the name anywhere in the files, since a cached build has no time to parse them.

    A false match costs an image only a few bytes.
    """
    return any(name in file.path.read_bytes() for file in files)


def has_unwind_tables(objects: Objects) -> bool:
    """Whether an image must keep .eh_frame, which only a stage that throws exceptions reads."""
    files = (file.parsed for stage in objects.stages for file in stage)
    return any(b"__eh_frame_hdr_start" in file.required_globals() for file in files)


def may_fetch(objects: Objects) -> bool:
    """Whether a stage may call fwp_fetch, whose parser is in the Rust library."""
    return any(_may_mention(files, b"fwp_fetch") for files in objects.stages)


def may_want_notice(objects: Objects) -> bool:
    """Whether a stage may have an `on_idle` hook."""
    return any(_may_mention(files, b"fwp_set_on_idle_") for files in objects.stages)


def _storage_stages(group: list[Stage], objects: Objects) -> int:
    """A bit for each stage that may use storage, if the group has been granted that."""
    if not any("storage" in stage.services for stage in group):
        return 0
    users = [n for n, files in enumerate(objects.stages) if _may_mention(files, b"fwp_storage_")]
    for stage in group if users else []:
        # The runtime holds events back in the queues that only streams and requests have.
        if others := {stage.takes.tcp, stage.gives.tcp} - {"stream", "request"}:
            cause = f"stage `{stage.name}` has {min(others)}s, in a group that uses `storage`"
            fix = "Such a group has only streams and requests. Change `takes` or `gives`."
            raise Mistake(cause, where=stage.where, fix=fix)
    return sum(1 << number for number in users)


def glue(chain: Chain, index: int, objects: Objects) -> str:
    """The C that joins the stages of the group with this index."""
    group = chain.groups[index]
    is_middlebox = bool(chain.file.match)
    # The kinds of message before each stage, and after the last. C numbers the kinds from 1.
    boundaries = [stage.takes for stage in group] + [group[-1].gives]
    return templates.render_cached(
        "glue.c.j2",
        stages=len(group),
        kinds=[[model.KINDS.index(kind) + 1 for kind in kinds] for kinds in boundaries],
        with_constructors=[
            number
            for number, files in enumerate(objects.stages)
            if not group[number].declaration and _may_mention(files, b".init_array")
        ],
        streams=chain.file.has_streams,
        per_flow=chain.file.sharing == "per-flow",
        calls_chains=any(backend.chain for backend in chain.file.backends.values()),
        storage_stages=_storage_stages(group, objects),
        children=chain.has_http2,
        shared=chain.file.sharing == "shared" or is_middlebox,
        # A group that is not the last tells the next group when a connection opens. A middlebox's
        # groups must not, since the host tells each of them directly.
        last=index == len(chain.groups) - 1 or is_middlebox,
    )


def inputs(group: list[Stage], objects: Objects, folder: Path) -> list[str | Path]:
    """Writes the stages' object files to `folder`, and lists the inputs of a link run there."""
    files: list[str | Path] = []
    for index, (stage, stage_objects) in enumerate(zip(group, objects.stages, strict=True)):
        files += _write_with_prefix(index, stage, stage_objects, folder)
    return [*files, *objects.libraries]


def _write_with_prefix(
    index: int, stage: Stage, objects: list[ObjectFile], folder: Path
) -> list[str]:
    """Writes one stage's object files with its prefix on its globals, and returns their names."""
    parsed = [file.parsed for file in objects]
    defined = {name for file in parsed for name in file.defined_globals()}
    if members.STAGE_SYMBOL not in defined:
        if rust.manifests(stage.sources):
            fix = "Implement `fwp::Stage` for a type, and write `fwp::stage!(TYPE);` in src/lib.rs."
            fix += f"\nCargo.toml needs `{fwp_crate.DEPENDENCY}` under [dependencies]."
            raise Mistake(f"stage `{stage.name}` has no `fwp::stage!`", where=stage.where, fix=fix)
        fix = "End one of its files with `FWP_STAGE(.on_message = on_message);`."
        raise Mistake(f"stage `{stage.name}` has no FWP_STAGE", where=stage.where, fix=fix)
    for object_file in objects:
        _refuse_what_needs_a_loader(stage, object_file)
    names = []
    for number, file in enumerate(parsed):
        name = f"stage{index}-{number}.o"  # as link_errors.py and the linker scripts expect
        (folder / name).write_bytes(file.with_prefix(defined, b"stage%d." % index))
        names.append(name)
    return names


def _refuse_what_needs_a_loader(stage: Stage, file: ObjectFile) -> None:
    """Refuses what would link, but would then not work, since no dynamic loader sets it up."""
    cause = f"stage `{stage.name}` does not link"
    for name in file.parsed.indirect_functions:
        fix = (
            f"{shown(name.decode(errors='replace'))} in {file.source} is an ifunc, which needs a "
            "dynamic loader.\nCompile it again without `ifunc` and `target_clones`."
        )
        raise Mistake(cause, where=stage.where, fix=fix)
    if any(name.startswith((b".ctors", b".preinit_array")) for name in file.parsed.section_names):
        fix = (
            f"{file.source} has constructors in .ctors or .preinit_array, which would never run."
            "\nCompile it again with -fuse-init-array, or with a newer compiler."
        )
        raise Mistake(cause, where=stage.where, fix=fix)
