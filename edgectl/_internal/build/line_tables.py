"""Edits a line table of `edged lines`: the texts of places, and the calls at each address."""

import re
from typing import Any


def rebuild(
    table: dict[str, Any],
    places: list[str],
    only_outermost_in: tuple[str, ...],
    hidden: re.Pattern[str] | None = None,
) -> None:
    """Gives the table's places these texts, drops some calls, and merges what is then equal.

    An inlined call is dropped if its text has one of `only_outermost_in`. A function that was not
    inlined is dropped if its text matches `hidden`.
    """
    is_hidden = [bool(hidden and hidden.search(place)) for place in places]
    is_hidden_if_inlined = [any(it in place for it in only_outermost_in) for place in places]
    index_of: dict[str, int] = {}
    ranges: list[tuple[int, list[int]]] = []
    for start, calls in table["ranges"]:  # the last call is the function that was not inlined
        kept = [it for it in calls[:-1] if not is_hidden_if_inlined[it]]
        kept += [it for it in calls[-1:] if not is_hidden[it]]
        kept = [index_of.setdefault(places[it], len(index_of)) for it in kept]
        if not ranges or ranges[-1][1] != kept:
            ranges.append((start, kept))
    table["places"] = list(index_of)
    table["ranges"] = ranges
