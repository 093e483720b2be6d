"""Puts a chain's changed subscribers in the store, all or none, within etcd's limits on a request.

New parts that do not fit one transaction with the head go ahead of it. They mean nothing until the
head names them, and a later edit deletes those that it never came to name.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store.desired_state import Key, Store
from edgectl._internal.agent.store.records import FORMAT
from edgectl._internal.agent.store.subscriber_records import HEADS, PARTS, Subscribers

_BATCH_RECORDS, _BATCH_BYTES = 100, 1 << 20
_POOL = ("pool", "pool")


def may_write_segments(store: Store) -> bool:
    """Not while the pool has a member, even a lost one, that knows only format 1."""
    members = store.values["members"].values()
    return store.get(*_POOL)["format"] > 1 or all(it.get("format", 1) > 1 for it in members)


def _batches(parts: dict[str, str | None]) -> Iterator[dict[Key, Any]]:
    """There is always one, which may be empty."""
    batch: dict[Key, Any] = {}
    size = 0
    for name, packed in parts.items():
        size += len(packed or "")
        if batch and (len(batch) == _BATCH_RECORDS or size > _BATCH_BYTES):
            yield batch
            batch, size = {}, len(packed or "")
        batch[PARTS, name] = packed
    yield batch


async def _delete(store: Store, names: list[str]) -> None:
    for batch in filter(None, _batches(dict.fromkeys(names))):
        await store.commit({}, batch)


def _unused_parts(store: Store, used: Subscribers) -> list[str]:
    """They may be deleted after the next write of the head, which fails any write under way."""
    own = (name for name in store.values[PARTS] if name.startswith(f"{used.chain}/"))
    return [name for name in own if name not in used.parts]


def _revisions(store: Store, before: Subscribers) -> dict[Key, int] | None:
    """What a transaction has to compare; or None if the subscribers have changed or are gone."""
    store.check_fresh()
    chain = before.chain
    if (store.get(HEADS, chain) or None) != before.head or not store.get("chains", chain):
        return None
    return {key: store.revisions.get(key, 0) for key in (("chains", chain), (HEADS, chain), _POOL)}


async def _start_long_write(store: Store, before: Subscribers) -> bool:
    """Clears away what unfinished writes have left, so that it cannot pile up."""
    read, unused = _revisions(store, before), _unused_parts(store, before)
    if not read or not await store.commit(read, {(HEADS, before.chain): before.head or []}):
        return False
    await _delete(store, unused)
    return True


async def write(store: Store, before: Subscribers, after: Subscribers) -> bool:
    """Returns False if another change came between."""
    *ahead, last = _batches({n: it for n, it in after.parts.items() if n not in before.parts})
    if ahead and not await _start_long_write(store, before):
        return False
    if not (read := _revisions(store, before)):
        return False
    if after.head == before.head:
        return True
    if after.parts and (pool := store.get(*_POOL))["format"] < FORMAT:
        last[_POOL] = pool | {"format": FORMAT}  # from here on, an older host refuses to follow
    last[HEADS, after.chain] = after.head
    unused, room = _unused_parts(store, after), max(_BATCH_RECORDS - len(last), 0)
    last |= {(PARTS, name): None for name in unused[:room]}
    for batch in (*ahead, last):
        if not await store.commit(read, batch):
            return False
    with suppress(Problem):  # the change is made, and the next one deletes these
        await _delete(store, unused[room:])
    return True


async def sweep(store: Store) -> None:
    """Deletes the parts of chains that have been removed."""
    chains = store.values["chains"]
    await _delete(store, [it for it in store.values[PARTS] if it.rpartition("/")[0] not in chains])
