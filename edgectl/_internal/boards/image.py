"""The kernel or one group, linked for given addresses."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgectl._internal import daemon
from edgectl._internal.build import cache, elf, linked_file, linking, templates, toolchain

Inputs = Callable[[Path], list[str | Path]]


@dataclass(frozen=True)
class Image:
    file: bytes  # ELF, with its debugging information
    symbols: dict[str, elf.Symbol]
    code: bytes
    globals: bytes  # their first values

    def at(self, name: str) -> int:
        return self.symbols[name].value

    @property
    def globals_size(self) -> int:
        return self.at("bss_end") - self.at("data_start")

    @functools.cached_property
    def _lines(self) -> Any:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.file)
            return daemon.ask("lines", file.name)

    def place_of(self, address: int) -> str:
        """Such as "on_message at counter.c:9", if the address is in this image."""
        before = [places for start, places in self._lines["ranges"] if start <= address]
        return str(self._lines["places"][before[-1][0]]) if before and before[-1] else ""

    def sizes(self, in_ram: bool) -> dict[str, int]:
        ram = range(self.at("data_start"), self.at("bss_end"))
        return {name: it.size for name, it in self.symbols.items() if (it.value in ram) == in_ram}


def link(
    key: object,
    inputs: Inputs,
    entry: str,
    flash: int,
    state: int,
    symbols: Mapping[str, int | str],
) -> Image:
    """`inputs` gets the folder in which the linker runs. `key` stands for them in the cache."""
    script = templates.render("board.ld.j2", entry=entry, flash=flash, state=state, symbols=symbols)

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "image.ld").write_text(script)
            options = ["--nmagic", "--icf=all", *inputs(folder)]
            toolchain.zig(*linking.LINKER, *options, "-o", out, cwd=folder)

    file = linked_file.read(cache.cached(cache.entry(key, script), make))
    found = {it.name.decode(errors="replace"): it for it in file.symbols if it.is_defined}
    return Image(file.content, found, file.sections[".text"], file.sections.get(".data", b""))
