"""The build's part of the `http` stage: HTTP/2, and the defaults that depend on the chain."""

import itertools

from edgectl._internal.build import nghttp2
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import Target
from edgectl._internal.config import units

KEEPALIVE_TIMEOUT = 75 * units.SECOND


def prepare(stage: Stage, chain: Chain) -> None:
    # A chain's own `idle_timeout` already says how long its idle connections are to last.
    keepalive = 0 if chain.file.idle_timeout else KEEPALIVE_TIMEOUT
    stage.settings.setdefault("keepalive_timeout", str(keepalive))
    if stage.settings["max_body"] == "0":
        fix = "For what 0 means to nginx, write the largest limit, `1024GiB`."
        stage.warn("max_body", f"`max_body: 0` refuses every request that has a body. {fix}")
    _choose_who_merges_slashes(stage, chain)
    _choose_what_is_streamed(stage, chain)


def flags(stage: Stage) -> list[str]:
    return nghttp2.flags(stage)


def jobs(stage: Stage, target: Target) -> list[Job]:
    return nghttp2.jobs(stage, target)


def _choose_who_merges_slashes(stage: Stage, chain: Chain) -> None:
    """Decides whether `http` or `static` turns `//` in a path into `/`, unless the user has.

    A handler may give `//` a meaning, as in `/fetch/http://example.com`, but a folder cannot. So a
    `static` right after `http` merges slashes for itself. But if a stage between them could guard
    `/admin`, `http` merges them for all, or `//admin` would get past the guard.
    """
    if "merge_slashes" in stage.settings:
        return
    later = chain.stages[chain.position_of(stage) + 1 :]
    unguarded = list(itertools.takewhile(lambda other: other.is_built_in("static"), later))
    for static in unguarded:
        static.settings["merges_slashes"] = "true"
    may_be_guarded = any(other.is_built_in("static") for other in later[len(unguarded) :])
    stage.settings["merge_slashes"] = "true" if may_be_guarded else "false"


def _choose_what_is_streamed(stage: Stage, chain: Chain) -> None:
    """Has `http` pass bodies on as they come if a `route` follows, which needs that.

    A handler before the `route` still gets a short body whole, if its length was announced.
    """
    later = chain.stages[chain.position_of(stage) + 1 :]
    before = list(itertools.takewhile(lambda other: not other.is_built_in("route"), later))
    if len(before) < len(later):
        only_static = all(other.is_built_in("static") for other in before)
        stage.settings["streams"] = "all" if only_static else "long"
