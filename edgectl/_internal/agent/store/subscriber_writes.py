"""Writes a change of a chain's subscribers atomically, within etcd's limits on a request.

subscriber_records.py describes the head and the parts. New parts that do not fit in one transaction
with the head are written ahead of it. They have no effect until the head names them. If the write
never gets that far, a later edit deletes them.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.desired_state import Key, Store
from edgectl._internal.agent.store.records import FORMAT
from edgectl._internal.agent.store.subscriber_records import HEADS, PARTS, Subscribers

# The most that one transaction writes.
_BATCH_RECORDS = 100
_BATCH_BYTES = 1 << 20
_POOL = ("pool", "pool")


def may_write_segments(store: Store) -> bool:
    """False while the host pool is in format 1 and any member, even a lost one, knows only that."""
    if store.get(*_POOL)["format"] > 1:
        return True
    return all(member.get("format", 1) > 1 for member in store.values["members"].values())


def _batches(parts: dict[str, str | None]) -> Iterator[dict[Key, Any]]:
    """Groups writes of parts into transactions. It yields at least one, which may be empty."""
    batch: dict[Key, Any] = {}
    size = 0
    for name, packed in parts.items():
        size += len(packed or "")
        if batch and (len(batch) == _BATCH_RECORDS or size > _BATCH_BYTES):
            yield batch
            batch = {}
            size = len(packed or "")
        batch[PARTS, name] = packed
    yield batch


async def _delete(store: Store, names: list[str]) -> None:
    for batch in _batches(dict.fromkeys(names)):
        if batch:
            await store.commit({}, batch)


def _unused_parts(store: Store, used: Subscribers) -> list[str]:
    """The names of the chain's stored parts that `used` does not have.

    Some may belong to another write that is under way. So delete them only after writing the head,
    which makes that write fail.
    """
    stored = (name for name in store.values[PARTS] if name.startswith(f"{used.chain}/"))
    return [name for name in stored if name not in used.parts]


def _expected_revisions(store: Store, before: Subscribers) -> dict[Key, int] | None:
    """The revisions for a commit to compare, or None if `before` is stale or its chain gone."""
    store.check_fresh()
    chain = before.chain
    if (store.get(HEADS, chain) or None) != before.head or not store.get("chains", chain):
        return None
    return {key: store.revisions.get(key, 0) for key in (("chains", chain), (HEADS, chain), _POOL)}


async def _start_long_write(store: Store, before: Subscribers) -> bool:
    """Deletes the parts that unfinished writes have left, so that they cannot pile up.

    It first rewrites the head unchanged, to fail any such write. Returns False on a conflict.
    """
    read = _expected_revisions(store, before)
    unused = _unused_parts(store, before)
    if not read or not await store.commit(read, {(HEADS, before.chain): before.head or []}):
        return False
    await _delete(store, unused)
    return True


async def write(store: Store, before: Subscribers, after: Subscribers) -> bool:
    """Replaces `before` with `after` in the store. Returns False if another change came between."""
    *ahead, last = _batches(
        {name: packed for name, packed in after.parts.items() if name not in before.parts}
    )
    if ahead and not await _start_long_write(store, before):
        return False
    if not (read := _expected_revisions(store, before)):
        return False
    if after.head == before.head:
        return True
    if after.parts and (pool := store.get(*_POOL))["format"] < FORMAT:
        last[_POOL] = pool | {"format": FORMAT}  # from here on, an older host refuses to follow
    last[HEADS, after.chain] = after.head
    # The head's transaction also deletes as many unused parts as it has room for.
    unused = _unused_parts(store, after)
    room = max(_BATCH_RECORDS - len(last), 0)
    last |= {(PARTS, name): None for name in unused[:room]}
    for batch in (*ahead, last):
        if not await store.commit(read, batch):
            return False
    with suppress(Problem):  # the edit is stored, and the next edit deletes what is left
        await _delete(store, unused[room:])
    return True


async def delete_orphans(store: Store) -> None:
    """Deletes the parts of chains that have been removed."""
    chains = store.values["chains"]
    orphans = [name for name in store.values[PARTS] if name.rpartition("/")[0] not in chains]
    await _delete(store, orphans)
