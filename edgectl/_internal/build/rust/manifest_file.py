"""Reads a Cargo.toml, for the few facts that are needed before Cargo can run."""

import tomllib
from contextlib import suppress
from pathlib import Path


def lookup(manifest: Path, *keys: str) -> object:
    """The value under these nested keys, or None. It is for Cargo to report a malformed file."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        value = tomllib.loads(manifest.read_text("utf-8-sig"))
        for key in keys:
            value = value[key]
        return value
    return None


def workspace(manifest: Path) -> Path:
    """The Cargo.toml of the workspace that a package is in, or else the package's own."""
    candidates = (folder / manifest.name for folder in manifest.resolve().parents)
    return next((it for it in candidates if lookup(it, "workspace") is not None), manifest)
