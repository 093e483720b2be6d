"""Reads a Cargo.toml, for the few facts that are needed before Cargo can run."""

import tomllib
from contextlib import suppress
from pathlib import Path


def lookup(manifest: Path, *keys: str) -> object:
    """The value under these nested keys, or None. It is for Cargo to report a malformed file."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        value = tomllib.loads(manifest.read_text("utf-8"))
        for key in keys:
            value = value[key]
        return value
    return None
