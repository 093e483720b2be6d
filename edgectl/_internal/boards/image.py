"""Links a board's kernel, or one group, for given addresses, and reads the result."""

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
    globals: bytes  # the initial values, which are copied from flash to RAM

    def address_of(self, symbol: str) -> int:
        return self.symbols[symbol].value

    @property
    def globals_size(self) -> int:
        """The bytes of RAM for all globals, those that start as zero included."""
        return self.address_of("bss_end") - self.address_of("data_start")

    @functools.cached_property
    def _lines(self) -> Any:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.file)
            return daemon.ask("lines", file.name)

    def source_location(self, address: int) -> str:
        """Text such as "on_message at counter.c:9", or "" if the address is not in this image."""
        # Each range runs from its start to the next one's, and has indices into "places".
        indices = []
        for start, range_indices in self._lines["ranges"]:
            if start <= address:
                indices = range_indices
        return str(self._lines["places"][indices[0]]) if indices else ""

    def symbol_sizes(self, *, in_ram: bool) -> dict[str, int]:
        """The size of each symbol that is in RAM, or else of each that is not."""
        ram = range(self.address_of("data_start"), self.address_of("bss_end"))
        return {
            name: symbol.size
            for name, symbol in self.symbols.items()
            if (symbol.value in ram) == in_ram
        }


def link(
    key: object,
    inputs: Inputs,
    entry: str,
    flash: int,
    state: int,
    symbols: Mapping[str, int | str],
    stages: int = 0,
) -> Image:
    """Links code at the address `flash` and globals at `state`, and defines `symbols`.

    `inputs` is called with the folder that the linker runs in, and only if the cache has no result.
    `key` identifies those inputs in the cache.
    """
    script = templates.render(
        "board.ld.j2", entry=entry, flash=flash, state=state, symbols=symbols, stages=stages
    )

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "image.ld").write_text(script)
            options = ["--nmagic", "--icf=all", *inputs(folder)]
            toolchain.zig(*linking.LINKER, *options, "-o", out, cwd=folder)

    file = linked_file.read(cache.cached(cache.entry(key, script), make))
    defined = {
        symbol.name.decode(errors="replace"): symbol for symbol in file.symbols if symbol.is_defined
    }
    return Image(file.content, defined, file.sections[".text"], file.sections.get(".data", b""))
