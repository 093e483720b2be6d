"""Edits a line table of `edged lines`: the texts of places, and the calls at each address."""

import re
from typing import Any

# A host prints no place in edgectl's own code, but may print an address that has no place at all.
_HIDDEN_PLACE = "? at <edgectl>/"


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
        texts = [places[it] for it in kept] or ([_HIDDEN_PLACE] if calls else [])
        kept = [index_of.setdefault(text, len(index_of)) for text in texts]
        if not ranges or ranges[-1][1] != kept:
            ranges.append((start, kept))
    table["places"] = list(index_of)
    table["ranges"] = ranges
