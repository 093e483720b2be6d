"""On the leader, checks that the registry has a tag on each bundle that the host pool may need.

A registry may delete a bundle without a tag of its own, and release 0.1.0 pushes bundles under the
referrers tag only (see `registry.tag_of`).
"""

import asyncio

from edgectl._internal.agent.logs import log, log_sparingly
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout.bundles import BundleFiles
from edgectl._internal.agent.rollout.registry import Registry
from edgectl._internal.agent.store.desired_state import Store

_PAUSE = 10  # seconds between rounds; it doubles after each round with a failure
_LONGEST_PAUSE = 600


def _needed(store: Store) -> set[str]:
    """The digests that are served, are being rolled out, or could be rolled back to."""
    return {
        release["digest"]
        for chain in store.values["chains"].values()
        for release in (chain["current"], chain["target"], *chain["history"])
        if release and not release.get("error")
    }


async def _retag(registry: Registry, bundles: BundleFiles, digest: str) -> None:
    """Tags the bundle. If the registry has lost it, pushes this host's copy."""
    if await registry.tag(digest):
        return
    with bundles.holding(path := bundles.path(digest)):
        if await bundles.is_intact(digest):
            await registry.push(digest, path)
            log("info", "pushed a bundle that the registry had lost", digest=digest)
        else:
            log("warning", "the registry has lost a bundle", digest=digest)


async def keep_tagged(store: Store, host: str, registry: Registry, bundles: BundleFiles) -> None:
    """Runs for ever, and checks each needed bundle once."""
    checked: set[str] = set()
    pause = _PAUSE
    while True:
        await store.until(lambda: not store.problem, _LONGEST_PAUSE)
        needed = _needed(store) if store.is_leader(host) else checked  # only the leader checks more
        checked &= needed
        for digest in needed - checked:
            try:
                await _retag(registry, bundles, digest)
                checked.add(digest)
            except Problem as error:
                log_sparingly("warning", "cannot tag a bundle", digest=digest, error=str(error))
        pause = _PAUSE if checked == needed else min(2 * pause, _LONGEST_PAUSE)
        await asyncio.sleep(pause)
