"""The store of a standalone host, which keeps the desired state in its own SQLite file."""

import asyncio
import itertools
from typing import Any

from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import Key, Store


class LocalStore(Store):
    """Makes the host a host pool of one, so that the rest of the agent needs no other case."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self.problem = None  # nobody else writes the file, so this copy is never stale
        self._database = database
        self._revision_counter = itertools.count(1)
        for key, value in database.read("desired").items():
            self.announce(key, value)

    async def commit(self, read: dict[Key, int], written: dict[Key, Any]) -> bool:
        if any(self.revisions.get(key, 0) != revision for key, revision in read.items()):
            return False
        self._database.write("desired", written)
        for key, value in written.items():
            self.announce(key, value)
        return True

    def announce(self, key: Key, value: Any) -> None:
        self.apply(key, value, next(self._revision_counter))

    async def run(self) -> None:
        await asyncio.Event().wait()  # there is nothing to follow
