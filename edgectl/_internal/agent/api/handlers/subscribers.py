"""The API's handlers for a chain's subscribers."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pydantic import Field

from edgectl._internal.agent.api.call import Body, Call, parse
from edgectl._internal.agent.api.handlers.chains import TRIES
from edgectl._internal.agent.json_stream import JsonStream
from edgectl._internal.agent.problems import Busy, Problem
from edgectl._internal.agent.store import subscriber_writes
from edgectl._internal.agent.store.subscriber_records import Changes, Subscribers
from edgectl._internal.config import fields

_MAX_SUBSCRIBERS, _MAX_TENANT_S_SUBSCRIBERS = 64 << 20, 8 << 20  # as JSON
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
    replace: bool
    remove: list[str]
    set: dict[str, str]  # by name, as JSON

    def trial(self, chain: str) -> bytes:
        """The request that asks a daemon whether it could make this edit."""
        start = json.dumps([chain, {"replace": self.replace, "remove": self.remove}])[:-2]
        return f'{start}, "set": [{",".join(self.set.values())}]}}]'.encode()


async def _read_edit(data: bytes) -> _Edit:
    """Checks a `SubscribersEdit` a subscriber at a time: all at once would hold up /health."""
    rest: dict[str, Any] = {}
    given: dict[str, str] = {}
    try:
        stream = JsonStream(data.decode())
        async for key in stream.object_keys():
            if key != "set" or stream.peek() != "[":
                rest[key] = stream.value()
                continue
            rest[key], given = [], {}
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
    chain, host, only = call.chain, call.host, call.request.query.get("name")
    call.pool(chain)
    if only is not None and re.fullmatch(fields.NAME, only) and chain in host.versions.served:
        await host.reconciler.follow_subscribers(chain)
        return await host.daemon.read(f"/v1/chains/{chain}/clients?name={only}")
    rows = {
        name: it and json.dumps({"name": name, "prefixes": it["prefixes"], "with": it["given"]})
        async for name, it in Subscribers.read(host.store.get, chain).entries()
        if only in (None, name)
    }
    return f"[{', '.join(rows[name] for name in sorted(rows) if rows[name])}]".encode()


async def _make(call: Call, edit: _Edit, most: int) -> bool:
    """Returns False if another change came between."""
    chain, host = call.chain, call.host
    call.pool(chain)
    before = Subscribers.read(host.store.get, chain)
    start = Subscribers.none(chain) if edit.replace else before
    has_segments = subscriber_writes.may_write_segments(host.store)
    changes: Changes = {**dict.fromkeys(edit.remove), **edit.set}
    limit = most if edit.set else None
    after = await (start.edited if has_segments else start.edited_in_format_1)(changes, limit)
    # The trial is worth something only if the daemon has all that the edit builds on.
    await host.reconciler.follow_subscribers(chain)
    await host.daemon.call("/try", edit.trial(chain))
    return await subscriber_writes.write(host.store, before, after)


async def edit_subscribers(call: Call) -> Any:
    """Change a chain's subscribers on all its hosts. The host that is asked must serve it."""
    name, host = call.chain, call.host
    call.pool(name)
    most = _MAX_TENANT_S_SUBSCRIBERS if call.caller.tenant else _MAX_SUBSCRIBERS
    async with call.receiving(most):
        data = await call.request.content.read()
    edit = await _read_edit(data)
    if name not in host.versions.served:
        raise Problem(f"host {host.name} does not serve {name}\nAdd --pool, or ask one that does.")
    async with _locks.setdefault(name, asyncio.Lock()):
        for _ in range(TRIES):
            if await _make(call, edit, most):
                call.outcome = [f"{len(edit.set)} set, {len(edit.remove)} removed"]
                with suppress(Problem):  # it is stored, and the steward keeps trying
                    await host.reconciler.follow_subscribers(name)
                return {}
    raise Busy("others keep changing the same chain")
