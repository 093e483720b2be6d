"""Drops etcd's old revisions. By default etcd keeps them all, until it is full."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.etcd_client import EtcdClient

_PERIOD = 300  # seconds
_PERIOD_BYTES = 2 << 20  # a period ends early once at least this much has been written in it
_BYTES_PER_RECORD = 256  # an estimate of what etcd stores beside each value


class Compactor:
    """Compacts etcd at the end of each period, up to the revision at which that period began.

    So a host that is reading or catching up always has a whole period's history. A period ends
    early after many changes.
    """

    def __init__(self, client: EtcdClient) -> None:
        self._client = client
        self._written = 0  # bytes, in this period
        self._is_due = asyncio.Event()
        self._refusal = ""  # etcd's latest, so that the same one is logged only once

    def count_change(self, size: int, records: int) -> None:
        """Counts a change of `size` bytes to a store that has `records` records.

        A host takes longer to read a larger store, so there a period may hold more changes.
        """
        self._written += size + _BYTES_PER_RECORD
        if self._written > max(_PERIOD_BYTES, records * _BYTES_PER_RECORD):
            self._is_due.set()

    async def run(self, revision: Callable[[], int], leads: Callable[[], bool]) -> None:
        """Runs for ever. `revision` gives etcd's latest, and `leads` whether this host compacts."""
        while True:
            start = revision()
            self._written = 0
            self._is_due.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD):
                    await self._is_due.wait()
            if leads():
                await self._compact(start)

    async def _compact(self, revision: int) -> None:
        try:
            await self._client.call("kv/compaction", {"revision": revision})
        except Problem as problem:
            refusal = str(problem)
            if "has been compacted" not in refusal and refusal != self._refusal:
                fix = "Start etcd with --auto-compaction-retention, and set `compact: false`."
                log("warning", "cannot compact etcd", error=refusal, fix=fix)
            self._refusal = refusal
