"""Gives a session's data to an account, although their partitions commit separately.

An `Adoption` record in etcd lets any host finish what another has begun. Each step is one commit,
and does nothing more if it is repeated.

| Step | Owner of | Effect |
| --- | --- | --- |
| hold | The session | Moves the data to a hidden key, which no client can reach, and sends a copy |
| give | The account | Takes the copy if the account is empty, and stores a receipt either way |
| | | The outcome in the receipt goes into the record. Owners now refuse `hold` and `give`. |
| release | The session | Deletes the hidden key if the account has the data, or moves it back |
| forget | The account | Deletes the receipt |

So at every moment the data is stored, and at most one of the two keys has it.
"""

import asyncio
import os
import time
from contextlib import suppress

from edgectl._internal.agent.api import transfers
from edgectl._internal.agent.api.pooled_keys.owners import PATIENCE, Owners
from edgectl._internal.agent.problems import Busy, Problem
from edgectl._internal.agent.store.desired_state import Transaction
from edgectl._internal.agent.store.key_records import (
    ADOPTIONS,
    COPY_LOCKS,
    Adoption,
    adoption_name,
)
from edgectl._internal.agent.tasks import first_of

_FOR_EVER = 1e9  # seconds


async def _advance(owners: Owners, name: str, record: Adoption) -> None:
    """Decides an adoption, or clears one away that has been decided."""
    session, account = record["session"], f"account:{record['account']}"
    fields = {
        "adoption": record["id"],
        "account": record["account"],
        "is_adopted": record["is_adopted"],
    }
    after = None
    if record["is_adopted"] is None:
        with transfers.scratch_folder(owners.host, room=0) as folder:
            await owners.ask("hold", session, folder / "entries", **fields)
            answer = await owners.ask("give", account, folder / "entries", **fields)
        after = {**record, "is_adopted": answer["adopted"]}
    else:
        await owners.ask("release", session, None, **fields)
        await owners.ask("forget", account, None, **fields)

    def edit(transaction: Transaction) -> None:
        if transaction.get(ADOPTIONS, name) == record:
            transaction.put(ADOPTIONS, name, after)

    await owners.host.store.transact(edit)


async def _advance_unless_overtaken(owners: Owners, name: str, record: Adoption) -> None:
    """Another host may be at work on the same adoption."""
    store = owners.host.store

    async def overtaken() -> None:
        await store.until(lambda: store.get(ADOPTIONS, name) != record, _FOR_EVER)

    await first_of(overtaken(), _advance(owners, name, record))


async def finish(owners: Owners, name: str, record: Adoption) -> bool:
    """Carries an adoption on, and returns whether the account has got the data.

    Raises Problem if that is not decided yet. A later failure is left to the chores.
    """
    store = owners.host.store
    while record["is_adopted"] is None:
        await _advance_unless_overtaken(owners, name, record)
        latest: Adoption | None = store.get(ADOPTIONS, name)
        if not latest or latest["id"] != record["id"]:
            # Another host has done all the rest. The account was empty at the start.
            return await _has_data(owners, f"account:{record['account']}")
        record = latest
    with suppress(Problem):
        await _advance_unless_overtaken(owners, name, record)
    return bool(record["is_adopted"])


async def _has_data(owners: Owners, key: str) -> bool:
    return bool((await owners.ask("size", key))["size"])


async def adopt(owners: Owners, session: str | None, account: str) -> bool:
    """Gives the session's data to the account, if only the session has any. Returns whether it did.

    An earlier login's adoption is finished first, even without a session. Otherwise the new cookie
    could store something in the account, which would then refuse that data.
    """
    store = owners.host.store
    name = adoption_name(owners.chain, owners.store_id, account)

    def begin(transaction: Transaction, record: Adoption) -> bool:
        is_free = not transaction.get(COPY_LOCKS, owners.chain)
        if is_free := is_free and not transaction.get(ADOPTIONS, name):
            transaction.put(ADOPTIONS, name, record)
        return is_free

    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        if (earlier := store.get(ADOPTIONS, name)) and await finish(owners, name, earlier):
            return bool(earlier["session"] == session)
        if not session or await _has_data(owners, f"account:{account}"):
            return False
        if not await _has_data(owners, session):
            # The same login, sent twice, may have taken the data a moment ago.
            if store.get(ADOPTIONS, name) in (None, earlier):
                return False
            continue
        record = Adoption(id=os.urandom(8).hex(), session=session, account=account, is_adopted=None)
        if await store.transact(lambda transaction: begin(transaction, record)):  # noqa: B023
            # The commit waits only a few seconds for this host's copy to show the record.
            if await store.until(lambda: store.get(ADOPTIONS, name), 0):
                return await finish(owners, name, record)
            break
        await store.until(
            lambda: not store.get(COPY_LOCKS, owners.chain), deadline - time.monotonic()
        )
        await asyncio.sleep(0.05)
    cause = f"the keys of {owners.chain} are being copied, or etcd is slow"
    raise Busy(f"the account cannot take the session's data yet: {cause}\nTry again.")
