"""Turns a linker's error into a Mistake that names the stage, and the symbol or file at fault."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from edgectl._internal.build import elf, undefined_symbols
from edgectl._internal.build.objects import Objects
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, shown

_LARGE_SYMBOL = 1 << 20  # bytes, from which a symbol is blamed for an image that is too large
_MAX_ERRORS = 5  # of the linker's that are shown
_OBJECT_NAME = re.compile(r"stage(\d+)-(\d+)\.o")  # as linking.py names a stage's files


class _TenantObject(NamedTuple):
    """One of a tenant's files, compiled."""

    stage: Stage
    source: str
    content: bytes


class _Diagnosis(NamedTuple):
    stage: Stage
    fix: str


@contextmanager
def blaming(group: list[Stage], objects: Objects) -> Iterator[None]:
    """Turns a ToolError from linking this group into a Mistake at the likeliest stage."""
    try:
        yield
    except ToolError as error:
        output = str(error)
        tenant_objects = [
            _TenantObject(stage, file.source, file.path.read_bytes())
            for stage, files in zip(group, objects.stages, strict=True)
            for file in files
            if file.source
        ]
        stage, fix = _from_objects(tenant_objects, output) or _from_output(group, objects, output)
        raise Mistake(f"stage `{stage.name}` does not link", where=stage.where, fix=fix) from None


def _from_objects(objects: list[_TenantObject], output: str) -> _Diagnosis | None:
    """Searches the object files for what failed an assertion of the linker script.

    The script's messages name neither a file nor a symbol.
    """
    # On a board, a thread-local variable shows as a call of the undefined `__aeabi_read_tp`.
    if re.search("no threads|__aeabi_read_tp", output):
        diagnosis = _find_thread_local(objects)
        if diagnosis:
            return diagnosis
    if too_large := re.search(r"error: (.* larger than .*)", output):
        return _find_largest_symbol(objects, too_large[1])
    return None


def _find_thread_local(objects: list[_TenantObject]) -> _Diagnosis | None:
    for file in objects:
        for symbol in elf.symbols(file.content):
            is_arm_mapping_symbol = symbol.name.startswith(b"$")
            if symbol.is_thread_local and not is_arm_mapping_symbol:
                cause = f"{_name(symbol)} in {file.source} is thread-local"
                fix = f"{cause}, which a board does not support. Make it a plain global."
                return _Diagnosis(file.stage, fix)
    return None


def _find_largest_symbol(objects: list[_TenantObject], linker_message: str) -> _Diagnosis | None:
    large = [
        (file, symbol)
        for file in objects
        for symbol in elf.symbols(file.content)
        if symbol.size >= _LARGE_SYMBOL
    ]
    if not large:
        return None
    file, symbol = max(large, key=lambda file_and_symbol: file_and_symbol[1].size)
    largest = f"{_name(symbol)} in {file.source} takes {units.show_size(symbol.size)}."
    return _Diagnosis(file.stage, f"{linker_message}\n{largest}")


def _name(symbol: elf.Symbol) -> str:
    return shown(symbol.name.decode(errors="replace"))


def _from_output(group: list[Stage], objects: Objects, output: str) -> _Diagnosis:
    """Tidies the linker's own message, and blames the stage whose object file that names first."""

    def source_of(name: re.Match[str]) -> str | None:
        return objects.stages[int(name[1])][int(name[2])].source

    first_file = _OBJECT_NAME.search(output)
    if first_file:
        stage = group[int(first_file[1])]
    else:
        tenant_stages = [stage for stage in group if not stage.declaration]
        stage = (tenant_stages or group)[-1]

    errors = output.split("ld.lld: error: ")
    lines = "".join(errors[: _MAX_ERRORS + 1]).splitlines()
    details = "\n".join(line for line in lines if line and not line.startswith(">>>  "))
    details = re.sub(r"stage\d+\.", "", details)
    fix = [_OBJECT_NAME.sub(lambda name: source_of(name) or "the C++ library", details)]
    for error in errors:
        if undefined := re.match(r"undefined (?:\w+ )?symbol: (.*)", error):
            user = next(filter(None, map(source_of, _OBJECT_NAME.finditer(error))), None)
            on_board = objects.target.is_board
            fix.append(
                undefined_symbols.advice(undefined[1], user, stage.sources, on_board=on_board)
            )
    if "-fPIC" in output:
        fix.append(
            "Code for `unikraft` must be position-independent. Compile the prebuilt file again with"
            "\n-fPIE, or set `isolation` to something other than `auto` or `unikraft`."
        )
    return _Diagnosis(stage, "\n".join(list(dict.fromkeys(fix))[: _MAX_ERRORS + 1]))
