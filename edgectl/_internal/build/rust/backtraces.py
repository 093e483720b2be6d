"""Removes from an image's line table what would only clutter the backtrace of a Rust stage."""

import re
from typing import Any

_IN_STD = " at <std>/"
_STD_FOLDER = re.compile(r" at (/rustc/\w+/)?library/")
# The functions between the code that panics and the panic's hook.
_PANIC_MACHINERY = re.compile(r" at <std>/(\w+/src/panicking\.rs|std/src/(sys/backtrace|rt)\.rs)")


def tidy(table: dict[str, Any]) -> None:
    """Changes a table of `edged lines`. A table without Rust code stays as it is.

    Rust inlines the standard library many calls deep, so those calls would crowd out the stage's
    own, and would make up most of the table.
    """
    places = [_STD_FOLDER.sub(_IN_STD, place, count=1) for place in table["places"]]
    is_in_std = [_IN_STD in place for place in places]
    if not any(is_in_std):
        return
    is_hidden = [bool(_PANIC_MACHINERY.search(place)) for place in places]

    new_index: dict[int, int] = {}
    ranges: list[tuple[int, list[int]]] = []
    for start, calls in table["ranges"]:  # the last call is the function that was not inlined
        kept = [it for it in calls[:-1] if not is_in_std[it]]
        kept += [it for it in calls[-1:] if not is_hidden[it]]
        kept = [new_index.setdefault(it, len(new_index)) for it in kept]
        if not ranges or ranges[-1][1] != kept:
            ranges.append((start, kept))
    table["places"] = [places[index] for index in new_index]
    table["ranges"] = ranges
