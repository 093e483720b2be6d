"""Finds a chain, among those that a host lists, by the name that a user typed."""

from typing import Any

from edgectl._internal.errors import Mistake, shown, suggest


def full_name(chain: dict[str, Any]) -> str:
    return f"{chain['tenant']}/{chain['name']}"


def find_chain(name: str, chains: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the one chain that NAME or TENANT/NAME means, or raises a Mistake."""
    matches = [chain for chain in chains if name in (full_name(chain), chain["name"])]
    if len(matches) > 1:
        fix = suggest("", map(full_name, matches))
        raise Mistake(f"several tenants have a chain {shown(name)}", fix=fix)
    if not matches:
        known = [full_name(chain).removeprefix("default/") for chain in chains]
        fix = suggest(name, known) if known else ""
        raise Mistake(f"there is no chain {shown(name)}", fix=fix)
    return matches[0]
