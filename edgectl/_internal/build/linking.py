"""Joins the object files of one group."""

from pathlib import Path

from edgectl._internal.build import elf, templates
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.objects import ObjectFile, Objects
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import model
from edgectl._internal.errors import Mistake

LINKER = [
    *("ld.lld", "-static", "--gc-sections", "-T", "image.ld", "-z", "norelro"),
    # Or the lines of functions that were left out would claim the lowest addresses.
    *("-z", "dead-reloc-in-nonalloc=.debug_*=0xffffff0000000000"),
]


def glue(chain: Chain, index: int) -> str:
    group = chain.groups[index]
    kinds = [stage.takes for stage in group] + [group[-1].gives]
    return templates.render(
        "glue.c.j2",
        stages=len(group),
        kinds=[[model.KINDS.index(kind) + 1 for kind in pair] for pair in kinds],
        streams=chain.file.has_streams,
        shared=chain.file.sharing == "shared" or bool(chain.file.match),
        # The host itself tells each of a middlebox's groups of a connection.
        last=index == len(chain.groups) - 1 or bool(chain.file.match),
    )


def inputs(group: list[Stage], objects: Objects, folder: Path) -> list[str | Path]:
    """For a linker that runs in `folder`, where the stages' files are put."""
    files: list[str | Path] = []
    for number, (stage, paths) in enumerate(zip(group, objects.stages, strict=True)):
        files += _private_objects(number, stage, paths, folder)
    return [*files, *objects.libraries]


def _private_objects(
    index: int, stage: Stage, objects: list[ObjectFile], folder: Path
) -> list[str]:
    contents = [file.path.read_bytes() for file in objects]
    names = set().union(*map(elf.defined, contents))
    if b"fwp_stage_on_message" not in names:
        fix = "End one of its files with `FWP_STAGE(.on_message = on_message);`."
        raise Mistake(f"stage `{stage.name}` has no FWP_STAGE", where=stage.where, fix=fix)
    files = [f"stage{index}-{number}.o" for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        (folder / file).write_bytes(elf.with_prefix(content, names, b"stage%d." % index))
    return files
