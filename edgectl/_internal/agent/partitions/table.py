"""A chain's partition table, and its compact form in the store."""

from collections.abc import Mapping
from typing import NamedTuple

from edgectl._internal.agent.store.records import KeySpace, PartitionTable, Presence
from edgectl._internal.daemon_protocol import PARTITIONS

KIND = "partitions"


class Holder(NamedTuple):
    """A host in one of its terms. A host that has restarted is another holder."""

    host: str
    term: str


class Entry(NamedTuple):
    """Who owns one partition."""

    epoch: int  # it grows with each change of owner
    owner: Holder | None = None
    next: Holder | None = None  # the owner is moving the partition to this holder


Table = tuple[Entry, ...]  # by partition
EMPTY: Table = (Entry(epoch=0),) * PARTITIONS


def is_live(holder: Holder | None, hosts: Mapping[str, Presence]) -> bool:
    """Whether the holder's term lasts. What any other holder owns is void."""
    if holder is None or holder.host not in hosts:
        return False
    return hosts[holder.host].get("term") == holder.term


def is_valid(record: PartitionTable | None, key_space: KeySpace | None) -> bool:
    """False for a table that has outlasted the deletion of its chain's data."""
    return bool(record and key_space and record["store_id"] == key_space["store_id"])


def decode(record: PartitionTable | None, key_space: KeySpace | None) -> Table:
    if not record or not is_valid(record, key_space):
        return EMPTY
    holders = [Holder(*holder) for holder in record["holders"]]
    return tuple(
        Entry(epoch, *(holders[index] for index in indices))
        for epoch, *indices in record["entries"]
    )


def encode(table: Table, key_space: KeySpace) -> PartitionTable:
    indices: dict[Holder, int] = {}
    entries = []
    for entry in table:
        holders = (holder for holder in (entry.owner, entry.next) if holder)
        entries.append([entry.epoch, *(indices.setdefault(it, len(indices)) for it in holders)])
    return PartitionTable(
        store_id=key_space["store_id"], holders=[[*holder] for holder in indices], entries=entries
    )


def live_owners(table: Table, hosts: Mapping[str, Presence]) -> list[str | None]:
    """By partition, the name of the live host that owns it."""
    return [it.owner.host if it.owner and is_live(it.owner, hosts) else None for it in table]
