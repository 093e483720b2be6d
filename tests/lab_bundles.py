"""A pytest plugin for ci/lab-tests, since building a chain under emulation is slow.

A run outside the lab VM keeps each bundle that a test builds, and a run inside finds it again.
The key is the chain's file alone, so the folder must be emptied when any source has changed.
"""

import hashlib
from pathlib import Path

import hosts

from edgectl._internal import places

build = hosts.bundled


def bundled(path, isolation):
    key = hashlib.sha256(Path(path).read_bytes() + isolation.encode()).hexdigest()
    kept = places.cache() / "lab-bundles" / f"{key}.bundle"
    if kept.exists():
        return kept
    built = build(path, isolation)
    if built != path:
        kept.parent.mkdir(exist_ok=True)
        kept.write_bytes(built.read_bytes())
    return built


hosts.bundled = bundled
