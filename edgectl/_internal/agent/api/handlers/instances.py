"""The API's handlers for a per-key chain's keys: their instances, data and sessions.

The daemon does the work, on files in a scratch folder. Keys and cookies travel only in bodies,
since URLs are logged.
"""

from typing import Any

from pydantic import Field

from edgectl._internal import key_archives
from edgectl._internal.abi import ABI
from edgectl._internal.agent import converter
from edgectl._internal.agent.api import transfers
from edgectl._internal.agent.api.call import Body, Call
from edgectl._internal.agent.api.keyed_chains import ask_daemon, masked
from edgectl._internal.agent.problems import NotFound, Problem
from edgectl._internal.agent.rollout import homes
from edgectl._internal.agent.store.records import newest_release
from edgectl._internal.config import units
from edgectl._internal.daemon_protocol import MAX_PAGE, Summary
from edgectl._internal.errors import Mistake

_MAX_TYPED_KEY = len("account:") + ABI["MAX_KEY"]
_MAX_RESTORE = 1 << 40  # bytes of a backup from the operator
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


async def _layout(call: Call) -> key_archives.Layout:
    status = await call.host.daemon.call(f"/v1/status?tenant={call.name('tenant')}")
    for chain in status["chains"]:
        if chain["name"] == call.name():
            try:
                return key_archives.Layout.of(chain)
            except Mistake as mistake:
                raise Problem(mistake.message.removeprefix("error: ")) from None
    raise NotFound(f"chain {call.chain} is not being served\nDeploy it first.")


def _audit(call: Call, key: str, *more: str) -> None:
    call.outcome = [", ".join([f"key {masked(key)!a}", *more])]


async def list_homes(call: Call) -> Any:
    """List the per-key chains, and the removed chains whose data is kept, with their hosts."""
    pool = call.pool()
    rows = []
    for name, home in sorted(homes.of_tenant(call.host.store, call.caller.tenant).items()):
        tenant, _, short_name = name.partition("/")
        host = homes.host_of(pool, home) or home["host"]
        if name not in pool.chains:
            state = "removed"
        elif (release := newest_release(pool.chains[name])) and "home" in release:
            state = "deployed"
        else:  # the chain is no longer per-key, or its first rollout has failed
            state = "unused"
        rows.append({"tenant": tenant, "name": short_name, "host": host, "state": state})
    return rows


async def summary(call: Call) -> Any:
    """Show how many of the chain's keys have data, and its size."""
    return await ask_daemon(call, "summary", {})


async def list_keys(call: Call) -> Any:
    """Show a page of the chain's keys, with their states, sizes, last uses and expiries."""
    if not 1 <= (limit := call.number("limit", MAX_PAGE)) <= MAX_PAGE:
        raise Problem(f"`limit` must be from 1 to {MAX_PAGE}")
    return await ask_daemon(call, "", {"after": call.request.query.get("after"), "limit": limit})


async def end(call: Call) -> Any:
    """End a key's instance. Its data stays."""
    answer = await ask_daemon(call, "end", (await call.body(OneKey)).model_dump())
    _audit(call, answer["key"], "ended" if answer["ended"] else "had no instance")
    return answer


async def delete(call: Call) -> Any:
    """End a key's instance, and delete its data."""
    answer = await ask_daemon(call, "delete", (await call.body(OneKey)).model_dump())
    _audit(call, answer["key"], "deleted" if answer["deleted"] else "had no data")
    return answer


async def log_out(call: Call) -> Any:
    """Make every cookie that an account or a session has so far invalid. Its data stays."""
    answer = await ask_daemon(call, "logout", (await call.body(OneKey)).model_dump())
    _audit(call, answer["key"], "logged out")
    return answer


async def export(call: Call) -> Any:
    """Get a key's data as a tar file."""
    key = (await call.body(OneKey)).key
    size = (await ask_daemon(call, "size", {"key": key}))["size"]
    with transfers.scratch_folder(call, room=2 * size) as folder:
        entries, archive = folder / "entries", folder / "archive"
        answer = await ask_daemon(call, "export", {"key": key, "path": str(entries)})
        await converter.write(call.name("tenant"), entries, archive)
        entries.unlink()
        _audit(call, answer["key"], "exported")
        return await transfers.send_file(call, archive, "application/x-tar")


async def import_(call: Call) -> Any:
    """Give a key the data of an export, or of a tar file. This ends the key's instance."""
    layout = await _layout(call)
    limit = min(layout.max_archive, transfers.max_upload(call))
    room = 2 * min(call.request.content_length or 0, limit)
    with transfers.scratch_folder(call, room=room) as folder:
        entries, archive = folder / "entries", folder / "archive"
        request = await transfers.receive_form(call, Import, "archive", archive, limit)
        await converter.read(call.name("tenant"), archive, entries, layout)
        archive.unlink()
        answer = await ask_daemon(call, "import", request.model_dump() | {"path": str(entries)})
    _audit(call, answer["key"], f"imported {units.show_size(answer['size'])}")
    return answer


async def bind(call: Call) -> Any:
    """After a login, get a new cookie that stands for an account."""
    request = await call.body(Bind)
    answer = await ask_daemon(call, "bind", request.model_dump())
    outcome = "bound, with the session's data" if answer["adopted"] else "bound"
    _audit(call, f"account:{request.account}", outcome)
    return answer


async def backup(call: Call) -> Any:
    """Get a consistent copy of the data of all keys. It includes the chain's session secret."""
    stored: Summary = await ask_daemon(call, "summary", {})
    with transfers.scratch_folder(call, room=stored["size"]) as folder:
        answer = await ask_daemon(call, "backup", {"path": str(folder / "backup")})
        call.outcome = [units.show_count(answer["keys"], "key")]
        return await transfers.send_file(call, folder / "backup", "application/octet-stream")


async def restore(call: Call) -> Any:
    """Restore a backup to a chain whose keys have no data. The backup's cookies work again."""
    is_operator = call.caller.tenant is None
    limit = _MAX_RESTORE if is_operator else transfers.max_upload(call)
    room = 2 * min(call.request.content_length or 0, limit)
    with transfers.scratch_folder(call, room=room) as folder:
        await transfers.receive_file(call, "backup", folder / "backup", limit)
        answer = await ask_daemon(call, "restore", {"path": str(folder / "backup")})
    call.outcome = [units.show_count(answer["keys"], "key")]
    return answer
