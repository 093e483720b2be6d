"""Brings the old agent to rest, so that its daemon's chains stay as they are during a reload."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from edgectl._internal.agent.api.admission import Admission
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.problems import Problem

# All in seconds.
_ORDER_WAIT = 15  # for ACME orders. The new agent starts any that are cut short again.
_TENANT_WAIT = 10  # for a tenant's request, which could otherwise put every reload off
_LONGEST_HOLD = 15  # for which changes wait for the work under way, before they get a turn again
_TURN = 1
_SHORT_WATCH = 5  # a longer watch is waited out while changes, such as a rollback, go on


def under_way(host: Host) -> str:
    """What keeps the host from resting."""
    work = [*host.changes.under_way, *host.versions.gate.under_way, *host.orders.under_way]
    return work[0] if work else "the changes under way"


async def _outwait_long_watches(host: Host, deadline: float) -> None:
    loop = asyncio.get_running_loop()
    while watches := host.versions.watched:
        chain = max(watches, key=watches.__getitem__)
        left = watches[chain] - loop.time()
        if watches[chain] > deadline:
            fix = f"Reload after that, or stop the rollout with `edgectl rollback {chain}`."
            raise Problem(f"a new version of {chain} is watched for {left:.0f} s more\n{fix}")
        if left < _SHORT_WATCH:
            return
        await asyncio.sleep(_TURN)


async def _close_gates(host: Host, admission: Admission, gates: AsyncExitStack) -> None:
    """Requests may wait for moves and rollouts, so those are stopped only after the requests."""
    gates.enter_context(host.changes.closed())
    with suppress(TimeoutError):
        async with asyncio.timeout(_TENANT_WAIT):
            await host.changes.until_empty()
    admission.cut_off_tenants()
    await host.changes.until_empty()
    await gates.enter_async_context(host.partitions.paused())
    gates.enter_context(host.versions.gate.closed())
    await host.versions.gate.until_empty()


@asynccontextmanager
async def paused(host: Host, admission: Admission, deadline: float) -> AsyncIterator[None]:
    """Waits for the changes under way, and starts no other while the block runs.

    The caller limits the wait. This refuses at once a wait that is sure to pass `deadline`, which
    is on the event loop's clock.
    """
    with host.orders.closed():
        with suppress(TimeoutError):
            async with asyncio.timeout(_ORDER_WAIT):
                await host.orders.until_empty()
        while True:
            await _outwait_long_watches(host, deadline)
            async with AsyncExitStack() as gates:
                is_at_rest = False
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_HOLD):
                        await _close_gates(host, admission, gates)
                    is_at_rest = True
                if is_at_rest:
                    yield
                    return
            await asyncio.sleep(_TURN)
