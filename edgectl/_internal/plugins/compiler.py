"""Compiles lookup plugins, and has them verified."""

import collections
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon
from edgectl._internal.build import cache, toolchain
from edgectl._internal.errors import Mistake, printable, shown, suggest
from edgectl._internal.places import LIBS

FIRST_CHAIN = 16
MAX_SOURCE = 1 << 20
_FOLDER = LIBS / "lookup"
FLAGS = [
    *["--target=bpfel", "-mcpu=v3", "-std=gnu17", "-O2", "-g", "-ffreestanding", "-nostdinc"],
    "-fno-color-diagnostics",
    *[
        "-Wall",
        "-fno-strict-aliasing",
        "-fdebug-compilation-dir=.",
        "-mllvm",
        "-inline-threshold=100000",
    ],
    f"-I{_FOLDER}",
    f"-isystem{toolchain.ZIG.parent}/lib/include",
]


@dataclass(frozen=True)
class Plugin:
    name: str
    object: bytes
    instructions: int
    maps: list[dict[str, Any]]

    def change(self) -> dict[str, Any]:
        return {"plugin": {"name": self.name, "object": self.object.hex()}}


def shipped() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("by-*.c"))


def xdp_filter() -> Path:
    def make(out: Path) -> None:
        toolchain.zig("clang", *FLAGS, "-g0", "-c", _FOLDER / "xdp.c", "-o", out)

    return cache.cached(cache.entry("XDP filter"), make)


def _source(word: str) -> Path:
    path = _FOLDER / f"{word}.c" if word in shipped() else Path(word)
    if not path.is_file():
        fix = f"Give a C file, or a plugin that comes with edgectl. {suggest(word, shipped())}"
        raise Mistake(f"there is no plugin {shown(word)}", fix=fix)
    if path.stat().st_size > MAX_SOURCE:
        raise Mistake("the plugin is larger than 1 MiB", where=word, fix="Keep data in maps.")
    return path


def _chain_macros(chains: list[dict[str, Any]]) -> dict[str, int]:
    """Leaves out a name that could mean two chains."""
    meanings = collections.defaultdict(set)
    for chain in chains:
        number = FIRST_CHAIN + chain["number"]
        for name in (chain["name"], f"{chain['tenant']}_{chain['name']}"):
            meanings["CHAIN_" + re.sub(r"[-.]", "_", name)].add(number)
    return {macro: numbers.pop() for macro, numbers in meanings.items() if len(numbers) == 1}


def _compile(path: Path, macros: dict[str, int]) -> bytes:
    defines = [f"-D{macro}={number}" for macro, number in macros.items()]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "plugin.o")
        try:
            # With "./", no file's name can pass for an option.
            source = str(path) if path.is_absolute() else f"./{path}"
            done = toolchain.zig("clang", *FLAGS, *defines, "-x", "c", "-c", source, "-o", out)
        except toolchain.ToolError as error:
            known = f"\nThe chains are: {', '.join(list(macros)[:20])}." * ("'CHAIN_" in str(error))
            raise Mistake(
                "the plugin does not compile", where=str(path), fix=f"{error}{known}"
            ) from None
        if done.stderr:
            click.echo(printable(done.stderr.decode(errors="replace").strip()), err=True)
        return out.read_bytes()


def _advice(reason: str) -> str:
    if "loop" in reason.lower() or "pc[" in reason:
        return "Give each loop a constant bound, of up to 1024."
    if "null" in reason.lower():
        return "Check what edge_find returns before using it."
    return "Check each read against `data_end`, or against the size of its array." * (
        "bound" in reason
    )


def build(word: str, chains: list[dict[str, Any]] | None) -> Plugin:
    """`word` is a file or a shipped plugin. Without `chains`, it may name any."""
    path = _source(word)
    named = re.findall(r"\bCHAIN_\w+", path.read_text(errors="replace"), re.ASCII)
    compiled = _compile(
        path, dict.fromkeys(named, FIRST_CHAIN) if chains is None else _chain_macros(chains)
    )
    done = subprocess.run([daemon.program(), "verify"], input=compiled, capture_output=True)
    if done.returncode:
        cause = "the plugin is refused: the verifier failed, or needed over 20 s or 2 GiB"
        raise Mistake(cause, where=word, fix="Make it simpler.")
    verdict = json.loads(done.stdout)
    if refusal := verdict.get("Err"):
        file, line, text = refusal["line"] or (word, None, "")
        where = f"{Path(file)}:{line}" if line else word
        fix = "\n".join(
            filter(None, [text.strip() and f"    {text.strip()}", _advice(refusal["reason"])])
        )
        raise Mistake(f"the plugin is refused: {refusal['reason']}", where=where, fix=fix)
    maps = [shape for shape in verdict["Ok"]["maps"] if not shape["name"].startswith(".")]
    return Plugin(path.stem, compiled, len(verdict["Ok"]["code"]), maps)
