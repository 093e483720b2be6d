"""Answers the rest of the agent's questions about partitions."""

from edgectl._internal.agent.partitions import key_spaces, table
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import KeySpace


class Partitions:
    def __init__(self, store: Store) -> None:
        self._store = store

    def key_space(self, chain: str) -> KeySpace | None:
        key_space: KeySpace | None = self._store.get(key_spaces.KIND, chain)
        return key_space

    def owners(self, chain: str) -> list[str | None]:
        """By partition, the live host that owns it. During a move, that is the source."""
        entries = table.decode(self._store.get(table.KIND, chain), self.key_space(chain))
        return table.live_owners(entries, self._store.values["hosts"])

    def owner_of(self, chain: str, partition: int) -> str | None:
        return self.owners(chain)[partition]
