"""The API's handlers for a per-key chain's keys: their instances, data and sessions.

The daemon does the work, on files in a scratch folder; in a host pool, the daemons of the keys'
owners do. Keys and cookies travel only in bodies, since URLs are logged.
"""

from typing import Any

from pydantic import Field

from edgectl._internal import key_archives
from edgectl._internal.abi import ABI
from edgectl._internal.agent import converter
from edgectl._internal.agent.api import transfers
from edgectl._internal.agent.api.call import Body, Call
from edgectl._internal.agent.api.keyed_chains import ask_daemon, key_space_of, masked, status_row
from edgectl._internal.agent.api.pooled_keys import actions
from edgectl._internal.agent.partitions import key_spaces
from edgectl._internal.agent.problems import NotFound, Problem
from edgectl._internal.agent.store.records import newest_release
from edgectl._internal.config import units
from edgectl._internal.daemon_protocol import MAX_PAGE, Summary
from edgectl._internal.errors import Mistake

_MAX_TYPED_KEY = len("account:") + ABI["MAX_KEY"]
_KEY = "As lists show it: `lobby`, `name:a:b`, `account:alice`, or `session:` and the hash's start."


class OneKey(Body):
    key: str = Field(min_length=1, max_length=_MAX_TYPED_KEY, description=_KEY)


class Import(OneKey):
    replace: bool = Field(False, description="Without this, a key that has data is refused.")


class Bind(Body):
    account: str = Field(min_length=1, max_length=ABI["MAX_KEY"], description="Such as `alice`.")
    session: str | None = Field(
        None,
        max_length=4096,
        description="The client's cookie. An account without data takes over that session's.",
    )


async def _ask(call: Call, action: str, body: dict[str, Any]) -> Any:
    """Has the chain's keys acted on, by this host's daemon or by their owners in a host pool."""
    if action == "summary":
        key_space_of(call)
    else:
        _check_deployed(call)
    if call.host.settings.pool:
        return await actions.ask(call, action, body)
    return await ask_daemon(call, action, body)


def _check_deployed(call: Call) -> None:
    key_space_of(call)
    if call.chain not in call.pool().chains:
        raise NotFound(f"chain {call.chain} has been removed\nDeploy it again to reach its data.")


async def _layout(call: Call) -> key_archives.Layout:
    key_space_of(call)
    if call.host.settings.pool:
        row = await _ask(call, "layout", {})
    elif not (row := await status_row(call.host, call.chain)):
        raise NotFound(f"chain {call.chain} is not being served\nDeploy it first.")
    try:
        return key_archives.Layout.of(row)
    except Mistake as mistake:
        raise Problem(mistake.message.removeprefix("error: ")) from None


def _audit(call: Call, key: str, *more: str) -> None:
    call.outcome = [", ".join([f"key {masked(key)!a}", *more])]


async def list_stores(call: Call) -> Any:
    """List the per-key chains, and the removed chains whose data is kept, with their hosts."""
    host, pool = call.host, call.pool()
    rows = []
    for name in sorted(key_spaces.of_tenant(host.store, call.caller.tenant)):
        tenant, _, short_name = name.partition("/")
        if name not in pool.chains:
            state = "removed"
        elif (release := newest_release(pool.chains[name])) and "per_key" in release["needs"]:
            state = "deployed"
        else:  # the chain is no longer per-key, or its first rollout has failed
            state = "unused"
        owners = host.partitions.owners(name) if host.settings.pool else [host.name]
        hosts = ",".join(sorted({owner for owner in owners if owner})) or None
        rows.append({"tenant": tenant, "name": short_name, "host": hosts, "state": state})
    return rows


async def summary(call: Call) -> Any:
    """Show how many of the chain's keys have data, and its size."""
    return await _ask(call, "summary", {})


async def list_keys(call: Call) -> Any:
    """Show a page of the chain's keys, with their states, sizes, last uses and expiries."""
    if not 1 <= (limit := call.number("limit", MAX_PAGE)) <= MAX_PAGE:
        raise Problem(f"`limit` must be from 1 to {MAX_PAGE}")
    return await _ask(call, "", {"after": call.request.query.get("after"), "limit": limit})


async def end(call: Call) -> Any:
    """End a key's instance. Its data stays."""
    answer = await _ask(call, "end", (await call.body(OneKey)).model_dump())
    _audit(call, answer["key"], "ended" if answer["ended"] else "had no instance")
    return answer


async def delete(call: Call) -> Any:
    """End a key's instance, and delete its data."""
    answer = await _ask(call, "delete", (await call.body(OneKey)).model_dump())
    _audit(call, answer["key"], "deleted" if answer["deleted"] else "had no data")
    return answer


async def log_out(call: Call) -> Any:
    """Make every cookie that an account or a session has so far invalid. Its data stays."""
    answer = await _ask(call, "logout", (await call.body(OneKey)).model_dump())
    _audit(call, answer["key"], "logged out")
    return answer


async def export(call: Call) -> Any:
    """Get a key's data as a tar file."""
    key = (await call.body(OneKey)).key
    size = (await _ask(call, "size", {"key": key}))["size"]
    with transfers.scratch_folder(call.host, room=2 * size) as folder:
        entries, archive = folder / "entries", folder / "archive"
        answer = await _ask(call, "export", {"key": key, "path": str(entries)})
        await converter.write(call.name("tenant"), entries, archive)
        entries.unlink()
        _audit(call, answer["key"], "exported")
        return await transfers.send_file(call, archive, "application/x-tar")


async def import_(call: Call) -> Any:
    """Give a key the data of an export, or of a tar file. This ends the key's instance."""
    layout = await _layout(call)
    limit = min(layout.max_archive, transfers.max_upload(call))
    room = 2 * min(call.request.content_length or 0, limit)
    with transfers.scratch_folder(call.host, room=room) as folder:
        entries, archive = folder / "entries", folder / "archive"
        request = await transfers.receive_form(call, Import, "archive", archive, limit)
        await converter.read(call.name("tenant"), archive, entries, layout)
        archive.unlink()
        answer = await _ask(call, "import", request.model_dump() | {"path": str(entries)})
    _audit(call, answer["key"], f"imported {units.show_size(answer['size'])}")
    return answer


async def bind(call: Call) -> Any:
    """After a login, get a new cookie that stands for an account."""
    request = await call.body(Bind)
    answer = await _ask(call, "bind", request.model_dump())
    outcome = "bound, with the session's data" if answer["adopted"] else "bound"
    _audit(call, f"account:{request.account}", outcome)
    return answer


async def backup(call: Call) -> Any:
    """Get a consistent copy of the data of all keys. It includes the chain's session secret."""
    stored: Summary = await _ask(call, "summary", {})
    copies = 2 if call.host.settings.pool else 1  # the owners' parts are joined into the backup
    with transfers.scratch_folder(call.host, room=copies * stored["size"]) as folder:
        answer = await _ask(call, "backup", {"path": str(folder / "backup")})
        call.outcome = [units.show_count(answer["keys"], "key")]
        return await transfers.send_file(call, folder / "backup", "application/octet-stream")


async def restore(call: Call) -> Any:
    """Restore a backup to a chain whose keys have no data. The backup's cookies work again."""
    key_space_of(call)
    limit = transfers.max_backup(call)
    room = 2 * min(call.request.content_length or 0, limit)
    with transfers.scratch_folder(call.host, room=room) as folder:
        await transfers.receive_file(call, "backup", folder / "backup", limit)
        answer = await _ask(call, "restore", {"path": str(folder / "backup")})
    call.outcome = [units.show_count(answer["keys"], "key")]
    return answer
