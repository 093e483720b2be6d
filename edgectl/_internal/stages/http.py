"""Fills in the defaults of `http` that depend on the rest of the chain."""

from edgectl._internal import units
from edgectl._internal.chain import Chain
from edgectl._internal.stages import Stage

KEEPALIVE_TIMEOUT = 75 * units.SECOND


def prepare(stage: Stage, chain: Chain) -> None:
    # A chain's own `idle_timeout` already says how long its idle connections are to last.
    keepalive = 0 if chain.file.idle_timeout else KEEPALIVE_TIMEOUT
    stage.settings.setdefault("keepalive_timeout", str(keepalive))
    # A handler may give `//` a meaning, as in `/fetch/http://example.com`, but a folder cannot.
    has_static = any(it.is_built_in("static") for it in chain.stages)
    stage.settings.setdefault("merge_slashes", "true" if has_static else "false")
