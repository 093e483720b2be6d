"""Drops etcd's old revisions. By default etcd keeps them all, until it is full."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.etcd_client import EtcdClient

_PERIOD = 300  # seconds
_PERIOD_BYTES = 2 << 20
_BYTES_PER_RECORD = 256


class Compactor:
    """Each period ends by dropping what came before its start, so the hosts that are reading or
    catching up have a whole period's history. A period ends early after many changes.
    """

    def __init__(self, client: EtcdClient) -> None:
        self._client, self._written, self._is_due = client, 0, asyncio.Event()
        self._refusal = ""

    def count(self, size: int, records: int) -> None:
        """Notes a change of `size` bytes. A pool of many records is slower to read, so it waits."""
        self._written += size + _BYTES_PER_RECORD
        if self._written > max(_PERIOD_BYTES, records * _BYTES_PER_RECORD):
            self._is_due.set()

    async def run(self, revision: Callable[[], int], leads: Callable[[], bool]) -> None:
        while True:
            start, self._written = revision(), 0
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
            if "has been compacted" not in (refusal := str(problem)) and refusal != self._refusal:
                fix = "Start etcd with --auto-compaction-retention, and set `compact: false`."
                log("warning", "cannot compact etcd", error=refusal, fix=fix)
            self._refusal = refusal
