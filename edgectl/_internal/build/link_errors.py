"""Turns the linker's refusal into a mistake that names the stage, and the symbol or file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from edgectl._internal.build import elf
from edgectl._internal.build.objects import Objects
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, shown


class _Object(NamedTuple):
    """One of a tenant's files, compiled."""

    stage: Stage
    source: str
    content: bytes


@contextmanager
def blaming(group: list[Stage], objects: Objects) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        own = [
            _Object(stage, file.source, file.path.read_bytes())
            for stage, files in zip(group, objects.stages, strict=True)
            for file in files
            if file.source
        ]
        stage, fix = _from_objects(own, str(error)) or _from_output(group, str(error))
        raise Mistake(f"stage `{stage.name}` does not link", where=stage.where, fix=fix) from None


def _name(symbol: elf.Symbol) -> str:
    return shown(symbol.name.decode(errors="replace"))


def _from_objects(objects: list[_Object], output: str) -> tuple[Stage, str] | None:
    """The linker script's assertions name no culprit, so this looks for one."""
    symbols = [(file, it) for file in objects for it in elf.symbols(file.content)]
    # On a board, reading a thread-local variable calls this function.
    if re.search("no threads|__aeabi_read_tp", output):
        for file, symbol in symbols:
            if symbol.is_thread_local and not symbol.name.startswith(b"$"):  # Arm's markers
                cause = f"{_name(symbol)} in {file.source} is thread-local"
                return file.stage, f"{cause}, and a stage has no threads. Make it a plain global."
        for file in objects:
            if any(name.startswith(".init_array") for name in elf.sections(file.content)):
                cause = f"{file.source} has a constructor, which would never run"
                return file.stage, f"{cause}. Call that function from on_init."
    if (too_large := re.search(r"error: (.* larger than .*)", output)) and symbols:
        file, symbol = max(symbols, key=lambda pair: pair[1].size)
        if symbol.size >= 1 << 20:
            largest = f"{_name(symbol)} in {file.source} takes {units.show_size(symbol.size)}."
            return file.stage, f"{too_large[1]}\n{largest}"
    return None


def _from_output(group: list[Stage], output: str) -> tuple[Stage, str]:
    blamed = re.search(r"stage(\d+)-\d+\.o", output)
    likely = next((it for it in reversed(group) if not it.declaration), group[-1])
    details = [line for line in output.splitlines() if line and not line.startswith(">>>  ")]
    fix = re.sub(r"ld\.lld: error: |stage\d+\.", "", "\n".join(details))
    if "undefined" in output:
        fix += (
            "\nAdd the file that defines it to `source`. A stage cannot call another stage, and has"
            "\nno files, sockets or threads: only fwp.h and part of the C library."
        )
    return group[int(blamed[1])] if blamed else likely, fix
