"""Removes from an image's line table what would only clutter the backtrace of a C++ stage.

The standard library is inlined many calls deep, which would crowd out the stage's own calls. And a
template's name can be so long that a host would cut off the file and the line that follow it.
"""

import re
from typing import Any

from edgectl._internal.build import line_tables

_IN_LIBRARY = " at <libc++>/"
_NOISE = re.compile(r"\[abi:\w+\]|(?<=std::)__1::")
_STRING = "std::basic_string<char, std::char_traits<char>, std::allocator<char> >"
_MAX_NAME = 120  # characters


def tidy(table: dict[str, Any]) -> None:
    """Changes a table of `edged lines`. A table without C++ code stays as it is."""
    places = table["places"] = [shortened(place) for place in table["places"]]
    if any(_IN_LIBRARY in place for place in places):
        line_tables.rebuild(table, places, only_outermost_in=(_IN_LIBRARY,))


def shortened(place: str) -> str:
    """Abbreviates the name in a text like "NAME at FILE:LINE"."""
    name, at, location = place.partition(" at ")
    if name.startswith("_Z"):
        name = _qualified_name(name)
    elif "(" not in name or re.search(r"\.rs(:\d+)?$", location):
        return place  # which is not C++, or is short already
    name = _NOISE.sub("", name).replace(_STRING, "std::string")
    if len(name) > _MAX_NAME:
        name = _without_template_arguments(name)
    if len(name) > _MAX_NAME:
        name = f"{name[:_MAX_NAME]}..."
    return name + at + location


def _qualified_name(mangled: str) -> str:
    """The start of a name that the daemon could not demangle, such as one that has a concept.

    Each part of a mangled name is a length and then that many characters. `St` is for `std`.
    """
    start = re.match(r"_Z[A-Z]*?(St)?(?=\d)", mangled)
    if not start:
        return mangled
    parts = ["std"] if start[1] else []
    rest = mangled[start.end() :]
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts) + "<...>"


def _without_template_arguments(name: str) -> str:
    kept = []
    depth = 0
    for token in re.findall(r"operator(?:<=>|<<|>>|->|<|>)|.", name):
        if token == ">" and depth:
            depth -= 1
        if not depth:
            kept.append("<..." if token == "<" else token)
        if token == "<":
            depth += 1
    return "".join(kept)
