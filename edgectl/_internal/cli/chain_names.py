"""Finds a chain, among those that a host lists, by the name that a user typed."""

from typing import Any

from edgectl._internal.errors import Mistake, shown, suggest


def full_name(chain: dict[str, Any]) -> str:
    return f"{chain['tenant']}/{chain['name']}"


def find_chain(name: str, chains: list[dict[str, Any]]) -> dict[str, Any]:
    """`name` is NAME or TENANT/NAME."""
    full = list(map(full_name, chains))
    found = [it for it in full if name in (it, it.partition("/")[2])]
    if len(found) > 1:
        raise Mistake(f"several tenants have a chain {shown(name)}", fix=suggest("", found))
    if not found:
        raise Mistake(
            f"there is no chain {shown(name)}",
            fix=suggest(name, [it.removeprefix("default/") for it in full]) if full else "",
        )
    return chains[full.index(found[0])]
