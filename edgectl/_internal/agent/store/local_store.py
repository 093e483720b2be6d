"""The store of a host without a pool."""

import asyncio
import itertools
from typing import Any

from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import Key, Store


class LocalStore(Store):
    """Makes a host a pool of one."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database, self._revisions, self.problem = database, itertools.count(1), None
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
        self.apply(key, value, next(self._revisions))

    async def run(self) -> None:
        await asyncio.Event().wait()
