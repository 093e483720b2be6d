"""Makes one backup from the owners' parts, and restores one a partition at a time."""

import asyncio
import hashlib
import itertools
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from edgectl._internal.agent.api import keyed_chains, transfers
from edgectl._internal.agent.api.pooled_keys.owners import ALL, PATIENCE, Epochs, Owners
from edgectl._internal.agent.partitions import key_spaces, logouts
from edgectl._internal.agent.problems import Busy, Problem, Unavailable
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.key_records import ADOPTIONS, COPY_LOCKS, CopyLock, prefix_of
from edgectl._internal.agent.store.records import KeySpace
from edgectl._internal.agent.tasks import first_of
from edgectl._internal.config import units
from edgectl._internal.daemon_protocol import STORE_IS_NOT_EMPTY

held_locks: set[str] = set()  # the ids of the locks that this agent's requests hold


def check_whole(owners: Owners) -> None:
    """Raises Busy if the chain has only a part of a backup."""
    if "restoring" in owners.key_space():
        cause = f"a restore of {owners.chain} has not finished, so some keys are missing"
        fix = "If it has failed, restore the same file again, or remove the chain with its data."
        raise Busy(f"{cause}\n{fix}")


async def unlock(store: Store, chain: str, lock: CopyLock) -> bool:
    """Deletes the lock, and returns whether it was still there."""

    def edit(transaction: Transaction) -> bool:
        if is_there := bool(transaction.get(COPY_LOCKS, chain) == lock):
            transaction.put(COPY_LOCKS, chain, None)
        return is_there

    return await store.transact(edit)


@asynccontextmanager
async def _locked(owners: Owners) -> AsyncIterator[Callable[[], Coroutine[Any, Any, bool]]]:
    """Keeps adoptions and other copies away. The block gets a function that lets them in early.

    Owners copy their keys at different instants, so data on its way from one to another could be
    in neither copy, or in both.
    """
    store, chain = owners.host.store, owners.chain
    lock = CopyLock(id=os.urandom(8).hex(), host=owners.host.name)
    prefix = prefix_of(chain, owners.store_id)

    def take(transaction: Transaction) -> None:
        if other := transaction.get(COPY_LOCKS, chain):
            cause = f"host {other['host']} is backing up or restoring {chain}"
            raise Busy(f"{cause}\nTry again later.")
        transaction.put(COPY_LOCKS, chain, lock)

    def is_quiet() -> bool:
        is_adopting = any(name.startswith(prefix) for name in store.values[ADOPTIONS])
        return store.get(COPY_LOCKS, chain) == lock and not is_adopting

    held_locks.add(lock["id"])
    try:
        await store.until(lambda: not store.get(COPY_LOCKS, chain), PATIENCE)
        await store.transact(take)
        if not await store.until(is_quiet, PATIENCE):
            raise Busy(f"a login to {chain} is still moving a session's data\nTry again later.")
        yield lambda: unlock(store, chain, lock)
    finally:
        held_locks.remove(lock["id"])
        with suppress(Problem):  # the chores delete a lock that nobody holds
            await unlock(store, chain, lock)


async def back_up(owners: Owners, path: Path) -> Any:
    """Writes a backup to `path`."""
    host = owners.host
    numbers = itertools.count()
    left = set(ALL)
    all_copied = asyncio.Event()

    with transfers.scratch_folder(host, room=0) as folder:

        async def fetch(owner: str, epochs: Epochs) -> str:
            def on_copied() -> None:
                left.difference_update(partition for partition, _ in epochs)
                if not left:
                    all_copied.set()

            part = folder / str(next(numbers))
            await owners.send(owner, "backup", epochs, part, on_copied)
            return str(part)

        async with _locked(owners) as let_in:
            check_whole(owners)
            secret = key_spaces.open_secret(host.vault, owners.chain, owners.key_space())
            fetching = asyncio.ensure_future(owners.cover(ALL, fetch))
            try:
                # Logins need not wait for the parts to cross the network.
                await first_of(all_copied.wait(), asyncio.wait([fetching]))
                if all_copied.is_set() and not await let_in():
                    raise Unavailable("this host lost touch with its pool meanwhile\nTry again.")
                parts = await fetching
            finally:
                fetching.cancel()
        known = logouts.of_store(host.store, owners.chain, owners.store_id)
        body = {"parts": parts, "secret": secret, "logouts": [*known.items()], "path": str(path)}
        return await keyed_chains.call_daemon(host, "/keys/join", body)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


async def _edit_key_space(owners: Owners, edit: Callable[[KeySpace], object]) -> None:
    def write(transaction: Transaction) -> None:
        key_space = owners.key_space().copy()
        edit(key_space)
        transaction.put(key_spaces.KIND, owners.chain, key_space)

    await owners.host.store.transact(write)


async def restore(owners: Owners, path: Path) -> Any:
    """Restores a backup to a store that is empty, or has only a part of that same backup.

    The backup's cookies work only once all of its keys are there.
    """
    host, chain = owners.host, owners.chain
    digest = await asyncio.to_thread(_digest, path)
    with transfers.scratch_folder(host, room=path.stat().st_size) as folder:
        body = {"path": str(path), "folder": str(folder)}
        backup = await keyed_chains.call_daemon(host, "/keys/split", body)
        if backup["keys"] and "object_store" not in owners.key_space():
            raise Problem(f"chain {chain} has no `storage` for the backup's keys")
        revoked = dict(backup["logouts"])
        logouts.check_room(len(logouts.of_store(host.store, chain, owners.store_id) | revoked))

        def finish(key_space: KeySpace) -> None:
            key_space.pop("restoring", None)
            key_space["secret"] = key_spaces.seal_secret(host.vault, chain, backup["secret"])

        async with _locked(owners):
            is_resumed = owners.key_space().get("restoring") == digest
            if not is_resumed and (count := (await owners.totals())["count"]):
                cause = f"the chain's store has {units.show_count(count, 'key')}"
                raise Problem(f"{cause}.\nA backup is restored {STORE_IS_NOT_EMPTY}.")
            await _edit_key_space(owners, lambda it: it.update({"restoring": digest}))
            try:
                for partition in backup["partitions"]:
                    await owners.ask_each([partition], "restore", folder / str(partition))
                await logouts.add(host.store, chain, owners.store_id, revoked)
                await _edit_key_space(owners, finish)
            except Problem as problem:
                fix = "Only some keys may be restored. To finish, restore the same file again."
                problem.args = (f"{problem}\n{fix}",)
                raise
    await host.store.until(lambda: "restoring" not in owners.key_space(), PATIENCE)
    check_whole(owners)
    revision = host.store.revisions[key_spaces.KIND, chain]
    await logouts.await_hosts(host.store, revision, f"{chain} is restored", PATIENCE)
    return {"keys": backup["keys"]}
