"""Reads a file that the linker made, with the facts about it that later steps need.

Those facts are cached beside the file, so a build that links nothing parses no ELF.
"""

import json
from pathlib import Path
from typing import NamedTuple

from edgectl._internal.build import cache, elf


class LinkedFile(NamedTuple):
    content: bytes
    sections: dict[str, bytes]
    symbols: list[elf.Symbol]  # empty if the file is stripped
    footprint: int  # the address at which its last segment ends


def read(path: Path) -> LinkedFile:
    """`path` is an entry of the build cache."""
    content = path.read_bytes()

    def parse(out: Path) -> None:
        # JSON has no bytes, and Latin-1 turns any into text and back.
        symbols = [[symbol.name.decode("latin-1"), *symbol[1:]] for symbol in elf.symbols(content)]
        parsed = {
            "sections": elf.section_extents(content),
            "symbols": symbols,
            "footprint": elf.footprint(content),
        }
        out.write_text(json.dumps(parsed))

    facts = json.loads(cache.cached(path.with_suffix(".facts"), parse).read_bytes())
    return LinkedFile(
        content,
        {name: elf.Extent(*extent).of(content) for name, extent in facts["sections"].items()},
        [elf.Symbol(name.encode("latin-1"), *rest) for name, *rest in facts["symbols"]],
        facts["footprint"],
    )
