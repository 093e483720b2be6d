"""Reads a device's service, and a procedure's JSON arguments, for `cap call` and `device`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgectl._internal.build.on_demand import not_a_bundle
from edgectl._internal.errors import Mistake, shown

if TYPE_CHECKING:
    from edgectl._internal.proto.service import Service

MAX_JSON = 64 << 10


def read_service(path: Path) -> "Service":
    """Compiles the service in a .proto file, or the one that a chain names."""
    from edgectl._internal.build import chain  # slow to import
    from edgectl._internal.build.proto import compiler

    if path.suffix.lower() == ".proto":
        return compiler.read(path)
    if not (service := chain.load(not_a_bundle(path)).service):
        fix = "Give a `source` stage `service: FILE.proto`."
        raise Mistake("the chain has no `service`", where=str(path), fix=fix)
    return service


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a JSON object's dict, and refuses a key that is given twice."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{shown(key)} is given twice")
        found[key] = value
    return found


def read_json(given: str) -> Any:
    """Parses a JSON argument. `-` means standard input. Empty text or `null` gives `{}`."""
    text = sys.stdin.buffer.read(MAX_JSON + 1) if given == "-" else given.removeprefix("\ufeff")
    try:
        if len(text) > MAX_JSON:
            raise ValueError("they are larger than 64 KiB")
        value = json.loads(text.strip() or "{}", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        fix = """Write them like '{"ml": 50}', with the quotes."""
        raise Mistake(f"the arguments are not JSON: {error}", fix=fix) from None
    return {} if value is None else value
