"""Compiles a lookup plugin from C to eBPF, and has the daemon's verifier check it."""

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
from edgectl._internal.daemon_protocol import Refusal
from edgectl._internal.errors import Mistake, printable, shown, suggest
from edgectl._internal.places import LIBS

FIRST_CHAIN = 16  # the verdict that picks chain 0. Lower verdicts are actions, such as `drop`.
MAX_SOURCE = 1 << 20  # bytes
_MAX_LISTED_CHAINS = 20  # in a compile error
_FOLDER = LIBS / "lookup"
FLAGS = [
    "--target=bpfel",
    "-mcpu=v3",
    "-std=gnu17",
    "-O2",
    "-g",
    "-ffreestanding",
    "-nostdinc",
    "-fno-color-diagnostics",
    "-Wall",
    "-fno-strict-aliasing",
    "-fdebug-compilation-dir=.",
    "-mllvm",
    "-inline-threshold=100000",
    f"-I{_FOLDER}",
    f"-isystem{toolchain.ZIG.parent}/lib/include",
]


@dataclass(frozen=True)
class Plugin:
    """A compiled plugin that the verifier has accepted."""

    name: str
    object: bytes  # an ELF object file
    instructions: int
    maps: list[dict[str, Any]]  # the shape of each map, as the verifier reports it

    def change(self) -> dict[str, Any]:
        """The steering change that loads this plugin, for `Api.steer`."""
        return {"plugin": {"name": self.name, "object": self.object.hex()}}


def shipped() -> list[str]:
    """The names of the plugins that come with edgectl."""
    return sorted(path.stem for path in _FOLDER.glob("by-*.c"))


def xdp_filter() -> Path:
    """Compiles the XDP program that the daemon attaches to an interface, or finds it cached."""

    def make(out: Path) -> None:
        toolchain.zig("clang", *FLAGS, "-g0", "-c", _FOLDER / "xdp.c", "-o", out)

    return cache.cached(cache.entry("XDP filter"), make)


def _source(file_or_name: str) -> Path:
    path = _FOLDER / f"{file_or_name}.c" if file_or_name in shipped() else Path(file_or_name)
    if not path.is_file():
        nearest = suggest(file_or_name, shipped())
        fix = f"Give a C file, or a plugin that comes with edgectl. {nearest}"
        raise Mistake(f"there is no plugin {shown(file_or_name)}", fix=fix)
    if path.stat().st_size > MAX_SOURCE:
        raise Mistake(
            "the plugin is larger than 1 MiB", where=file_or_name, fix="Keep data in maps."
        )
    return path


def _chain_macros(chains: list[dict[str, Any]]) -> dict[str, int]:
    """The verdicts for CHAIN_name and CHAIN_tenant_name, less any that fits two chains."""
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
            fix = str(error)
            if "'CHAIN_" in fix:
                fix += f"\nThe chains are: {', '.join(list(macros)[:_MAX_LISTED_CHAINS])}."
            raise Mistake("the plugin does not compile", where=str(path), fix=fix) from None
        if done.stderr:
            click.echo(printable(done.stderr.decode(errors="replace").strip()), err=True)
        return out.read_bytes()


def _advice(reason: str) -> str:
    """What to do about the verifier's reason for a refusal, if the reason is a common one."""
    if "loop" in reason.lower() or "pc[" in reason:
        return "Give each loop a constant bound, of up to 1024."
    if "null" in reason.lower():
        return "Check what edge_find returns before using it."
    if "bound" in reason:
        return "Check each read against `data_end`, or against the size of its array."
    return ""


def _refusal_as_mistake(refusal: Refusal, file_or_name: str) -> Mistake:
    """Words the verifier's refusal, with the source line if the verifier found one."""
    where = file_or_name
    quoted = ""
    if line := refusal["line"]:
        if line["number"]:
            where = f"{Path(line['file'])}:{line['number']}"
        if text := line["text"].strip():
            quoted = f"    {text}"
    fix = "\n".join(filter(None, [quoted, _advice(refusal["reason"])]))
    return Mistake(f"the plugin is refused: {refusal['reason']}", where=where, fix=fix)


def build(file_or_name: str, chains: list[dict[str, Any]] | None) -> Plugin:
    """Compiles and verifies a C file or a shipped plugin, for a host that has these `chains`.

    With None for `chains`, every CHAIN_ macro is accepted, so a plugin can be checked with no host.
    """
    path = _source(file_or_name)
    source = path.read_text(errors="replace")
    if chains is None:
        named = re.findall(r"\bCHAIN_\w+", source, re.ASCII)
        macros = dict.fromkeys(named, FIRST_CHAIN)
    else:
        macros = _chain_macros(chains)
    compiled = _compile(path, macros)
    done = subprocess.run([daemon.program(), "verify"], input=compiled, capture_output=True)
    if done.returncode:
        cause = "the plugin is refused: the verifier failed, or needed over 20 s or 2 GiB"
        raise Mistake(cause, where=file_or_name, fix="Make it simpler.")
    result = json.loads(done.stdout)
    if refusal := result.get("Err"):
        raise _refusal_as_mistake(refusal, file_or_name)
    # A map whose name starts with a dot is a data section, such as .rodata.
    maps = [shape for shape in result["Ok"]["maps"] if not shape["name"].startswith(".")]
    return Plugin(path.stem, compiled, len(result["Ok"]["code"]), maps)
