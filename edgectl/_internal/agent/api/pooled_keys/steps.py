"""Carries out one step of an action on the keys of partitions that this host owns.

A step names the partitions with the epochs in which its sender believes this host to own them. The
agent and the daemon both check those, so a step is never done by a former owner.
"""

import asyncio
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from edgectl._internal.agent.api import keyed_chains, transfers
from edgectl._internal.agent.api.call import Body, Call
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.partitions import key_spaces, table
from edgectl._internal.agent.problems import Misdirected, Problem
from edgectl._internal.agent.store.key_records import ADOPTIONS, Adoption, adoption_name
from edgectl._internal.daemon_protocol import NOT_OWNED, PARTITIONS

VERSION = 1  # of `Request`, and of the steps' answers
_CATCH_UP_SECONDS = 1  # for which this host waits to hear what the sender has heard from etcd


class Step(NamedTuple):
    # "change" counts among a tenant's few changes at once. "login" changes data too, and does not.
    kind: Literal["read", "login", "change"]
    file: Literal["sent", "fetched"] | None = None  # as the sender sees it
    is_repeatable: bool = True  # whether it may be sent again if its outcome is unknown
    is_slow: bool = False  # whether it may take minutes, although it has no file


# edged/src/control/pooled_keys.rs has a table of what they do.
STEPS = {
    "layout": Step("read"),
    "list": Step("read"),
    "find": Step("read"),
    "totals": Step("read"),
    "size": Step("read"),
    "export": Step("read", "fetched"),
    "backup": Step("read", "fetched"),
    "bind": Step("read"),
    "end": Step("login"),
    "delete": Step("change", is_repeatable=False),
    "import": Step("change", "sent", is_repeatable=False),
    "restore": Step("change", "sent"),
    "hold": Step("login", "fetched"),
    "give": Step("login", "sent"),
    "release": Step("login"),
    "forget": Step("login"),
    # These name no partition. Any host that has the chain's object store can do them.
    "stored": Step("read", is_slow=True),
    "purge": Step("change", is_slow=True),
}


class Request(Body):
    """A step as it goes to another host. Each step uses some of the fields after `epochs`."""

    version: int = VERSION
    store_id: str
    epochs: list[tuple[Annotated[int, Field(ge=0, lt=PARTITIONS)], int]]  # by partition
    key: str | None = None
    after: str | None = None
    limit: int | None = None
    replace: bool | None = None
    account: str | None = None
    session: str | None = None
    adoption: str | None = None  # its id
    is_adopted: bool | None = None

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"it is {version}, and this host knows {VERSION}\nUpgrade edgectl.")
        return version


def _is_current(host: Host, chain: str, request: Request) -> bool:
    """Whether this host's copy of the records agrees with the step."""
    store = host.store
    key_space = store.get(key_spaces.KIND, chain)
    if store.problem or not key_space or key_space["store_id"] != request.store_id:
        return False
    entries = table.decode(store.get(table.KIND, chain), key_space)
    if any(entries[partition].epoch != epoch for partition, epoch in request.epochs):
        return False
    if request.adoption is None:
        return True
    name = adoption_name(chain, request.store_id, request.account or "")
    record: Adoption | None = store.get(ADOPTIONS, name)
    if record is None:
        return False
    return (record["id"], record["is_adopted"]) == (request.adoption, request.is_adopted)


def _check_object_store(host: Host, chain: str) -> None:
    """A release without `storage` may be on a host that cannot see what earlier ones stored."""
    url = (host.store.get(key_spaces.KIND, chain) or {}).get("object_store")
    if url and not (host.settings.pool and host.settings.pool.storage):
        raise Problem(
            f"the data of {chain} is in {url}, but host {host.name} has no `pool.storage`"
        )


async def _ask_daemon(
    host: Host, chain: str, name: str, request: Request, path: Path | None
) -> bytes:
    if name == "layout":
        if not (row := await keyed_chains.status_row(host, chain)):
            raise Misdirected("it does not serve the chain")
        return json.dumps({key: row[key] for key in ("name", "storage", "has_program")}).encode()
    body = request.model_dump(exclude_none=True) | {"chain": chain}
    if path:
        body["path"] = str(path)
    try:
        return await keyed_chains.read_daemon(host, f"/keys/{name}", body)
    except Problem as problem:
        if str(problem).startswith(NOT_OWNED):
            raise Misdirected("its partitions are changing hands") from None
        raise


async def _run(host: Host, chain: str, name: str, request: Request, path: Path | None) -> bytes:
    # A change waits for a move of its partition, and for other changes. So no step of an adoption
    # that has passed the check below can be overtaken by a later step.
    is_edit = STEPS[name].kind != "read" and request.epochs
    async with host.partitions.lock(chain, request.epochs[0][0]) if is_edit else nullcontext():
        if request.epochs and not _is_current(host, chain, request):
            raise Misdirected(host.store.problem or "its partitions are changing hands")
        _check_object_store(host, chain)
        return await _ask_daemon(host, chain, name, request, path)


async def run(host: Host, chain: str, name: str, request: Request, path: Path | None) -> bytes:
    """Returns the step's answer, as JSON. Raises Misdirected if the step is for another host."""
    if request.epochs:
        await host.store.until(lambda: _is_current(host, chain, request), _CATCH_UP_SECONDS)
    # The daemon goes on if the caller leaves, so the partition's lock must stay taken.
    return await asyncio.shield(_run(host, chain, name, request, path))


async def answer(name: str, call: Call) -> Any:
    """Handles a step that another host has sent on a caller's behalf."""
    host, chain, step = call.host, call.chain, STEPS[name]
    if step.file is None:
        return await run(host, chain, name, await call.body(Request), None)
    if step.file == "fetched":
        request = await call.body(Request)
        with transfers.scratch_folder(host, room=0) as folder:
            await run(host, chain, name, request, folder / "file")
            return await transfers.send_file(call, folder / "file", "application/octet-stream")
    # What a login carries is no upload: the chain has stored it already.
    limit = transfers.MAX_BACKUP if step.kind == "login" else transfers.max_backup(call)
    room = 2 * min(call.request.content_length or 0, limit)
    with transfers.scratch_folder(host, room=room) as folder:
        request = await transfers.receive_form(call, Request, "file", folder / "file", limit)
        return await run(host, chain, name, request, folder / "file")
