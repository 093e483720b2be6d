"""Answers for a whole host pool what a standalone host's daemon answers for its own keys."""

from pathlib import Path
from typing import Any

from edgectl._internal import typed_keys
from edgectl._internal.agent.api.call import Call
from edgectl._internal.agent.api.keyed_chains import key_space_of, masked
from edgectl._internal.agent.api.pooled_keys import adoptions, backups, kept_data
from edgectl._internal.agent.api.pooled_keys.owners import (
    ALL,
    PATIENCE,
    Owners,
    partition_of,
    sum_up,
)
from edgectl._internal.agent.partitions import logouts
from edgectl._internal.agent.problems import NotFound, Problem
from edgectl._internal.daemon_protocol import HIDDEN_KEY, NO_SUCH_KEY


def owners_of(call: Call) -> Owners:
    return Owners(call.host, call.caller, call.chain, key_space_of(call)["store_id"])


async def _resolve(owners: Owners, key: str) -> str:
    """Gives a session all its digits. Their start says nothing of the partition."""
    if not key.startswith("session:") or typed_keys.is_whole_session(key):
        return key
    answers = await owners.ask_each(ALL, "find", key=key)
    found: list[str] = [whole for answer in answers for whole in answer]
    shown = typed_keys.shown(key)
    if not found:
        raise Problem(f"{NO_SUCH_KEY} {shown}")
    if len(found) > 1:
        digits = shown.removeprefix("session:")
        raise Problem(f"several sessions start with {digits}.\nGive more digits.")
    return found[0]


def merge_pages(pages: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    """One page from each owner's. A row's `next` is the cursor after it, and sorts as keys do."""
    rows = sorted((row for page in pages for row in page["keys"]), key=lambda row: row["next"])
    has_more = len(rows) > limit or any(page["next"] for page in pages)
    rows = rows[:limit]
    keys = [
        {name: value for name, value in row.items() if name != "next"}
        for row in rows
        if not row["key"].startswith(HIDDEN_KEY)
    ]
    return {"keys": keys, "next": rows[-1]["next"] if has_more else None, **sum_up(pages)}


async def _log_out(owners: Owners, key: str) -> Any:
    if not typed_keys.has_cookies(key):
        await owners.ask("size", key)  # which says what is wrong with an invalid key
        cause = f"key {masked(typed_keys.shown(key))} is a name, which has no cookies."
        raise Problem(f"{cause}\nGive a key that starts with `account:` or `session:`.")
    store, shown = owners.host.store, typed_keys.shown(key)
    revision = await logouts.log_out(store, owners.chain, owners.store_id, key)
    await logouts.await_hosts(store, revision, f"{shown} is logged out", PATIENCE)
    try:
        await owners.ask("end", key)
    except Problem as problem:
        problem.args = (f"{shown} is logged out, but its instance may still run: {problem}",)
        raise
    return {"key": shown}


async def _bind(owners: Owners, account: str, session: str | None) -> Any:
    partitions = [partition_of(f"account:{account}")]
    (answer,) = await owners.ask_each(partitions, "bind", account=account, session=session)
    is_adopted = await adoptions.adopt(owners, answer.pop("session"), account)
    return answer | {"adopted": is_adopted}


async def ask(call: Call, action: str, body: dict[str, Any]) -> Any:
    """Takes an action and a body of the daemon's routes under /v1/chains/CHAIN/instances."""
    owners = owners_of(call)
    if not call.host.partitions.has_keys(call.chain):
        if action != "summary":
            raise NotFound(f"chain {call.chain} has no keys: it is not `instance: per-key`")
        backups.check_whole(owners)
        return sum_up([await kept_data.totals(owners)])
    fields = dict(body)
    path = Path(fields.pop("path", ""))
    match action:
        case "summary":
            backups.check_whole(owners)
            return await owners.totals()
        case "":
            backups.check_whole(owners)
            return merge_pages(await owners.ask_each(ALL, "list", **fields), fields["limit"])
        case "layout":
            return (await owners.ask_each([owners.nearest_partition()], "layout"))[0]
        case "bind":
            return await _bind(owners, **fields)
        case "backup":
            return await backups.back_up(owners, path)
        case "restore":
            return await backups.restore(owners, path)
    key = await _resolve(owners, fields.pop("key"))
    match action:
        case "logout":
            return await _log_out(owners, key)
        case "export":
            await owners.ask("export", key, path)
            return {"key": typed_keys.shown(key)}
        case "import":
            return await owners.ask("import", key, path, **fields)
    return await owners.ask(action, key)
