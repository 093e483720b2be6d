"""Removes from an image's line table what would only clutter the backtrace of a Rust stage.

Rust inlines the standard library many calls deep, and names a function with all its type arguments.
Left as they are, those would crowd the stage's own calls out of a backtrace, and would make the
table larger than a host accepts.
"""

import re
from typing import Any

from edgectl._internal.build import line_tables

_STD_FOLDER = re.compile(r"^(/rustc/\w+/)?library/")
# The fwp crate's panic hook, and the functions between the code that panics and that hook.
_PANIC_MACHINERY = re.compile(
    r"fwp::dispatch::crash_on_panic|<std>/(\w+/src/panicking|std/src/sys/backtrace)\.rs"
)
# A host takes 32 MiB of tables, and a group may have three. A range takes about 40 bytes.
_MAX_RANGES = 200_000


def tidy(table: dict[str, Any]) -> None:
    """Changes a table of `edged lines`. A table without Rust code stays as it is."""
    places = [_shortened(place) for place in table["places"]]
    if not any(" at <std>/" in place for place in places):
        return
    line_tables.rebuild(table, places, only_outermost_in=(" at <std>/",), hidden=_PANIC_MACHINERY)
    if len(table["ranges"]) > _MAX_RANGES:  # so keep lines only for the user's own code
        libraries = (" at <std>/", " at <crates>/")
        places = [
            re.sub(r":\d+$", "", place) if any(it in place for it in libraries) else place
            for place in table["places"]
        ]
        line_tables.rebuild(table, places, only_outermost_in=libraries, hidden=_PANIC_MACHINERY)


def _shortened(place: str) -> str:
    function, _, file = place.partition(" at ")
    if not re.search(r"\.rs(:\d+)?$", file):
        return place
    return f"{without_type_arguments(function)} at {_STD_FOLDER.sub('<std>/', file)}"


def without_type_arguments(function: str) -> str:
    """Turns `<Vec<u8> as Extend<u8>>::extend::<Take<Bytes>>` into `<Vec as Extend>::extend`."""
    kept = ""
    depth = 0  # of the brackets that are being left out
    for token in re.split(r"(->|<|>)", function):
        if depth:
            depth += (token == "<") - (token == ">")
        elif token == "<" and re.match(r"[\w:]", kept[-1:]):
            kept = kept.removesuffix("::")
            depth = 1
        else:
            kept += token
    return kept
