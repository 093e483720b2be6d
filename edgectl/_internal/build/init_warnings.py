"""Warns of what the stages' init did during a build: reading the clock, or running out of memory.

The C library logs both; see libs/libc/host_clock_reads.c and malloc.c.
"""

import bisect
import json
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from edgectl._internal.build.chain import Chain

_CLOCK_LINE = re.compile(r"init (read|seeded|took) .* \(called from((?: 0x[0-9a-f]+)+)\)")
# A library keeps its generator to itself, so a seed is told from any other use of the clock by the
# names in the calls that read it.
_GENERATOR = re.compile(r"seed|random|(?<![a-z])s?rand|rng|mt19937", re.IGNORECASE)
_PLACE = re.compile(r"(.*) at (.*):(\d+)")

# By the verb in the log's line.
_MESSAGES = {
    "read": "note: the init of stage `{stage}` reads the clock, so every client starts with the "
    "same time, and with whatever is derived from it{stack}",
    "seeded": "warning: the init of stage `{stage}` seeds a random generator from the clock, so "
    "every client gets the same numbers{stack}\n"
    "Seed the generator in on_start, from fwp_random. If you already do, all is well.",
    "took": "warning: the init of stage `{stage}` takes random bytes, so every client starts "
    "with the same ones, and with whatever is derived from them{stack}\n"
    "Make keys, and seed generators again, in on_start. If you already do, all is well.",
}


class _Call(NamedTuple):
    function: str
    file: str  # from the chain's folder
    line: int


def warnings(
    chain: Chain, log: Iterable[tuple[str, str]], line_tables: Sequence[bytes]
) -> list[str]:
    """`log` has a stage's name and the text of each line, and `line_tables` one for each group."""
    tables = {
        stage.name: table
        for group, table in zip(chain.linked_groups, line_tables, strict=True)
        for stage in group
    }
    found = []
    events: dict[tuple[str, str], list[_Call]] = {}  # the first of each stage and kind
    for stage, text in log:
        if text.startswith("out of memory: "):
            found.append(f"warning: the init of stage `{stage}` ran {text}")
        elif (event := _CLOCK_LINE.fullmatch(text)) and stage in tables:
            kind = event[1]
            calls = list(_calls(tables[stage], [int(word, 16) for word in event[2].split()]))
            if kind == "read" and any(_names_generator(chain, call) for call in calls):
                kind = "seeded"
            events.setdefault((stage, kind), calls)

    for (stage, kind), calls in events.items():
        if kind != "read" or (stage, "seeded") not in events:
            stack = "".join(f"\n    {call.function} at {call.file}:{call.line}" for call in calls)
            found.append(_MESSAGES[kind].format(stage=stage, stack=stack))
    return found


def snapshot_notes(log: Iterable[tuple[str, str]]) -> list[str]:
    """What the Linux layer has said of when it took the snapshot of a `per-key` program."""
    texts = (text for _, text in log if text.startswith("edgectl: the snapshot "))
    return [f"note: {text.removeprefix('edgectl: ')}" for text in texts]


def _calls(line_table: bytes, addresses: list[int]) -> Iterator[_Call]:
    """The calls at these addresses, innermost first, without those in edgectl and its libraries."""
    table = json.loads(line_table)
    for address in addresses:
        after = bisect.bisect_right(table["ranges"], address, key=lambda entry: entry[0])
        for index in table["ranges"][after - 1][1] if after else []:
            place = _PLACE.fullmatch(table["places"][index])
            if place and not place[2].startswith("<") and not place[1].startswith("fwp_stage_"):
                yield _Call(place[1], place[2], int(place[3]))


def _names_generator(chain: Chain, call: _Call) -> bool:
    source_line = linecache.getline(str(chain.folder / call.file), call.line)
    return bool(_GENERATOR.search(f"{call.function} {source_line}"))
