"""Decides in which order a host that is starting restores its chains.

A chain is *urgent* if it is a middlebox, if a client waits at one of its ports, or if an urgent
chain calls it. Urgent chains go first, and never wait for another chain's load to end. A chain
starts after the chains that it calls, so that its first requests do not fail.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress

from edgectl._internal import chain_calls
from edgectl._internal.agent.store.records import Needs

# How many chains may be loading at once. Urgent chains and the others each have these limits.
MAX_LOADS = 16
MAX_TENANT_LOADS = 2
_POLL = 0.05  # seconds between two looks at who is waiting


def _tenant(name: str) -> str:
    return name.partition("/")[0]


def _reachable(name: str, callees: Mapping[str, set[str]]) -> set[str]:
    """The chains that a chain calls, directly or through others."""
    found: set[str] = set()
    unvisited = [name]
    while unvisited:
        new = callees[unvisited.pop()] - found
        found |= new
        unvisited += new
    return found


class RestoreOrder:
    """The policy alone, with no clock and no daemon."""

    def __init__(self, chains: Mapping[str, Needs]) -> None:
        direct = {
            name: {chain_calls.callee_name(name, it) for it in needs.get("callees", ())}
            & chains.keys()
            for name, needs in chains.items()
        }
        self._callees = {name: _reachable(name, direct) for name in chains}
        # Chains that call each other cannot wait for each other.
        self._prerequisites = {
            name: {callee for callee in callees if name not in self._callees[callee]}
            for name, callees in self._callees.items()
        }
        self._queued = list(chains)
        self._unfinished = set(chains)
        self._loading: dict[str, bool] = {}  # whether each was urgent when it started
        self._urgent: set[str] = set()
        self.hurry([name for name, needs in chains.items() if needs["matches"]])

    @property
    def has_queued(self) -> bool:
        return bool(self._queued)

    def hurry(self, names: Collection[str]) -> None:
        for name in self._callees.keys() & names:
            self._urgent |= {name, *self._callees[name]}

    def take_startable(self) -> list[str]:
        """The chains whose loads are to start now."""
        by_kind = Counter(self._loading.values())
        by_tenant = Counter((urgent, _tenant(name)) for name, urgent in self._loading.items())
        started = []
        for name in sorted(self._queued, key=lambda name: name not in self._urgent):
            is_urgent = name in self._urgent
            if (
                by_kind[is_urgent] < MAX_LOADS
                and by_tenant[is_urgent, _tenant(name)] < MAX_TENANT_LOADS
                and self._prerequisites[name].isdisjoint(self._unfinished)
            ):
                by_kind[is_urgent] += 1
                by_tenant[is_urgent, _tenant(name)] += 1
                self._loading[name] = is_urgent
                started.append(name)
        self._queued = [name for name in self._queued if name not in self._loading]
        return started

    def finish(self, name: str) -> None:
        """Records that a chain's load has ended, whether or not it succeeded."""
        del self._loading[name]
        self._unfinished.remove(name)


async def restore_all(
    chains: Mapping[str, Needs],
    restore: Callable[[str], Awaitable[None]],
    awaited: Callable[[], Awaitable[Collection[str]]],
) -> None:
    """Calls `restore` for each chain in its turn. `awaited` finds those that clients wait for."""
    order = RestoreOrder(chains)
    has_room = asyncio.Event()

    async def take_turn(name: str) -> None:
        await restore(name)
        order.finish(name)
        has_room.set()

    async with asyncio.TaskGroup() as tasks:
        while order.has_queued:
            order.hurry(await awaited())
            has_room.clear()
            for name in order.take_startable():
                tasks.create_task(take_turn(name))
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL):
                    await has_room.wait()
