"""The API's handlers for a chain's subscribers, which `edgectl client` manages."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pydantic import Field

from edgectl._internal import daemon_protocol
from edgectl._internal.agent.api.call import CONFLICT_TRIES, Body, Call, parse
from edgectl._internal.agent.json_stream import JsonStream
from edgectl._internal.agent.problems import Busy, Problem
from edgectl._internal.agent.store import subscriber_writes
from edgectl._internal.agent.store.subscriber_records import Changes, Subscribers
from edgectl._internal.config import fields

# The bytes of JSON that a chain's subscribers may take, by who edits them.
_MAX_SIZE_FOR_OPERATOR = 64 << 20
_MAX_SIZE_FOR_TENANT = 8 << 20
_locks = WeakValueDictionary[str, asyncio.Lock]()  # by chain


class Subscriber(Body):
    name: str
    prefixes: list[str]
    settings: dict[str, dict[str, str]] = Field(description="By stage, as it reads them.")
    given: Any = Field(description="The same as they were written, to show again.")


class SubscribersEdit(Body):
    replace: bool
    remove: list[str]
    set: list[Subscriber]


class _Edit(NamedTuple):
    """A `SubscribersEdit` that has been checked, with each subscriber left as JSON."""

    replace: bool
    remove: list[str]
    set: dict[str, str]  # by name, as JSON

    def trial(self, chain: str) -> bytes:
        """The request that asks a daemon whether it could make this edit."""
        request = daemon_protocol.TryEditRequest(
            chain=chain, edit={"replace": self.replace, "remove": self.remove, "set": []}
        )
        # The subscribers are JSON already, so they are spliced into the empty list at the end.
        end = "]}}"
        start = json.dumps(request).removesuffix(end)
        return f"{start}{','.join(self.set.values())}{end}".encode()


async def _read_edit(data: bytes) -> _Edit:
    """Checks a `SubscribersEdit` one subscriber at a time, so as not to hold up /health."""
    rest: dict[str, Any] = {}  # the body without its subscribers
    given: dict[str, str] = {}
    try:
        stream = JsonStream(data.decode())
        async for key in stream.object_keys():
            if key != "set" or stream.peek() != "[":
                rest[key] = stream.value()
                continue
            rest[key] = []
            given = {}  # if the key is repeated, the last one counts
            async for entry in stream.array_items():
                text = json.dumps(entry)
                given[parse(Subscriber, text.encode()).name] = text
        stream.end()
        edit = parse(SubscribersEdit, json.dumps(rest).encode())
    except (ValueError, RecursionError) as error:
        raise Problem(f"the request: Invalid JSON: {error}") from None
    return _Edit(edit.replace, edit.remove, given)


async def list_subscribers(call: Call) -> Any:
    """List a chain's subscribers."""
    chain = call.chain
    host = call.host
    only = call.request.query.get("name")
    call.pool(chain)  # checks that the chain exists
    # The daemon can look one subscriber up, whereas the store's segments must all be unpacked.
    if only is not None and re.fullmatch(fields.NAME, only) and chain in host.versions.served:
        await host.reconciler.follow_subscribers(chain)
        return await host.daemon.read(f"/v1/chains/{chain}/clients?name={only}")
    rows: dict[str, str] = {}  # as JSON, by name
    async for name, entry in Subscribers.read(host.store.get, chain).entries():
        if entry is None:
            rows.pop(name, None)
        elif only in (None, name):
            row = {"name": name, "prefixes": entry["prefixes"], "with": entry["given"]}
            rows[name] = json.dumps(row)
    return f"[{', '.join(rows[name] for name in sorted(rows))}]".encode()


async def _apply(call: Call, edit: _Edit, max_size: int) -> bool:
    """Has the daemon check the edit, and stores it. Returns False on a conflict."""
    chain = call.chain
    host = call.host
    call.pool(chain)  # checks that the chain still exists
    before = Subscribers.read(host.store.get, chain)
    start = Subscribers.none(chain) if edit.replace else before
    changes: Changes = {**dict.fromkeys(edit.remove), **edit.set}
    limit = max_size if edit.set else None  # an edit that only removes is never too large
    if subscriber_writes.may_write_segments(host.store):
        after = await start.edited(changes, limit)
    else:
        after = await start.edited_in_format_1(changes, limit)
    # The trial is valid only if the daemon has the subscribers that the edit builds on.
    await host.reconciler.follow_subscribers(chain)
    await host.daemon.call("/try", edit.trial(chain))
    return await subscriber_writes.write(host.store, before, after)


async def edit_subscribers(call: Call) -> Any:
    """Change a chain's subscribers on all its hosts. The host that is asked must serve it."""
    name = call.chain
    host = call.host
    call.pool(name)  # checks that the chain exists
    max_size = _MAX_SIZE_FOR_TENANT if call.caller.tenant else _MAX_SIZE_FOR_OPERATOR
    async with call.receiving(max_size):
        data = await call.request.content.read()
    edit = await _read_edit(data)
    if name not in host.versions.served:
        raise Problem(f"host {host.name} does not serve {name}\nAdd --pool, or ask one that does.")
    async with _locks.setdefault(name, asyncio.Lock()):
        for _ in range(CONFLICT_TRIES):
            if await _apply(call, edit, max_size):
                call.outcome = [f"{len(edit.set)} set, {len(edit.remove)} removed"]
                with suppress(Problem):  # the edit is stored, and the reconciler keeps trying
                    await host.reconciler.follow_subscribers(name)
                return {}
    raise Busy("others keep changing the same chain")
