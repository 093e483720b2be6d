"""The API's handlers for devices."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from pydantic import AfterValidator, Base64Bytes, Field, JsonValue, RootModel

from edgectl._internal.agent.api.call import Body, Call, between
from edgectl._internal.agent.devices.allow_list import Address
from edgectl._internal.agent.devices.delivery_queue import DeliveryQueue, check_sendable, service_of
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.devices.journal import Entry
from edgectl._internal.agent.problems import Busy, Forbidden, NotFound, Problem
from edgectl._internal.caplets.token import Kind, Token, covers
from edgectl._internal.config import units
from edgectl._internal.errors import shown, suggest
from edgectl._internal.proto.service import MAX_DESCRIPTOR, outline

MAX_QUEUE = 256
MAX_WAIT = 25  # seconds
MAX_ARGUMENTS = 64 << 10
_EVERY = 60 * units.SECOND


class NewDevice(Body):
    token: str = Field(description="A capability token, as `edgectl cap mint` prints it.")
    descriptor: Base64Bytes = Field(description="A FileDescriptorSet, with the service's last.")
    address: Annotated[str, AfterValidator(lambda it: str(Address.parse(it)))] | None = Field(
        None, description="ADDRESS:PORT, if it does not sleep."
    )
    read: str | None = Field(None, description="A procedure whose results are logged as readings.")
    every_ns: Annotated[int, between(units.SECOND, 7 * units.DAY)] | None = Field(
        None, description="Between readings. By default each poll, or with an address a minute."
    )


class Arguments(RootModel[JsonValue]):
    """The procedure's request, in the JSON form of Protocol Buffers."""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Problem(str(error)) from None


def _hub(call: Call) -> Hub:
    if not call.host.hub:
        raise Problem("this host is not a hub\nStart it with `edgectl serve --hub ADDRESS:PORT`.")
    return call.host.hub


def _queue_of(call: Call) -> DeliveryQueue:
    queues, tenant, name = _hub(call).queues, call.name("tenant"), call.name("device")
    if not (found := queues.get(f"{tenant}/{name}")):
        own = [it.partition("/")[2] for it in queues if it.startswith(f"{tenant}/")]
        fix = suggest(name, own) if own else "`edgectl device add` registers one."
        raise NotFound(f"tenant {tenant} has no device {shown(name)}\n{fix}")
    return found


def _row(hub: Hub, it: DeliveryQueue) -> dict[str, Any]:
    tenant, _, name = it.name.partition("/")
    return {
        "tenant": tenant,
        "name": name,
        "id": it.token.device.hex(),
        **it.settings,
        "queued": hub.journal.queued(it.name)[0],
        "last_heard": it.last_heard,
        "problem": it.problem,
    }


async def list_devices(call: Call) -> Any:
    """List the devices."""
    hub, tenant = call.host.hub, call.caller.tenant
    rows = sorted(hub.queues.items()) if hub else []
    return [_row(_hub(call), it) for name, it in rows if tenant in (None, name.partition("/")[0])]


async def show_device(call: Call) -> Any:
    """Show a device, and the procedures that the hub's token allows."""
    return _described(_hub(call), _queue_of(call))


def _described(hub: Hub, queue: DeliveryQueue) -> dict[str, Any]:
    rights = queue.token.rights
    procedures = {
        name: {"takes": it.request.name, "gives": it.reply.name, "idempotent": it.is_idempotent}
        for name, it in queue.service.procedures.items()
        if any(covers(held, (Kind.CAPABILITY, name.encode())) for held in rights)
    }
    messages = {it.name: outline(it) for it in queue.service.schema.messages.values()}
    return _row(hub, queue) | {"procedures": procedures, "messages": messages}


def _check_reach(call: Call, address: Address | None) -> list[str] | None:
    """Returns where the hub may send for this caller; None is anywhere."""
    tenant = call.caller.tenant
    granted: list[str] | None = call.caller.grants.get("devices", []) if tenant else None
    if granted is not None and not (address.is_within(granted) if address else granted):
        fix = f"Ask the operator for a token with --device {address or 'PREFIX'}"
        raise Forbidden(f"tenant {tenant} was not granted the device's address\n{fix}")
    if address and not _hub(call).can_reach(address):
        raise Problem(f"the hub's socket is not IPv{address.ip.version}\nUse `hub: '[::]:PORT'`.")
    return granted


async def add_device(call: Call) -> Any:
    """Register a device, or change one. Its queue and log stay."""
    hub, tenant, name = _hub(call), call.name("tenant"), call.name("device")
    wish = await call.body(NewDevice, 2 * MAX_DESCRIPTOR)
    granted = _check_reach(call, Address.parse(wish.address) if wish.address else None)
    with _refusing():
        token, service = hub.own_token(tenant, Token.parse(wish.token)), service_of(wish.descriptor)
        wanted = [(Kind.CAPABILITY, it.encode()) for it in service.procedures]
        if not any(covers(held, it) for held in token.rights for it in wanted):
            fix = f"Make one with --allow '{service.schema.name}.*'."
            raise ValueError(f"the token allows none of the service's procedures\n{fix}")
        if read := None if wish.read is None else service.find(wish.read).name:
            check_sendable(token, read, b"")
        elif wish.every_ns:
            raise ValueError("`every` is the time between readings\nGive `read` too.")
    every = wish.every_ns or (_EVERY if read and wish.address else None)
    settings = {"address": wish.address, "read": read, "every_ns": every, "granted": granted}
    return _described(hub, hub.register(f"{tenant}/{name}", settings, wish.descriptor, token))


async def remove_device(call: Call) -> Any:
    """Forget a device, its log and the requests that wait for it."""
    hub, queue = _hub(call), _queue_of(call)
    dropped = hub.journal.queued(queue.name)[0]
    hub.remove(queue)
    call.outcome = [f"dropped {dropped} requests"] * bool(dropped)
    return {"dropped": dropped}


def _patience(call: Call) -> int:
    if (seconds := call.number("wait")) > MAX_WAIT:
        raise Problem(f"`wait` can be at most {MAX_WAIT} seconds\nAsk again after that.")
    return seconds


async def _until(call: Call, is_done: Callable[[], object]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_patience(call)):
            while not is_done():
                await _queue_of(call).wait()


async def _answer_to(call: Call, number: int) -> Entry:
    def latest() -> Entry:
        if entry := _hub(call).journal.latest(_queue_of(call).name, number):
            return entry
        raise NotFound(f"the log has no request {number}, or no longer")

    await _until(call, lambda: "outcome" in latest())
    return latest()


async def call_device(call: Call) -> Any:
    """Queue a request. Gives its entry in the log, or its answer's if that came in time."""
    arguments, request = (await call.body(Arguments, MAX_ARGUMENTS)).root, call.request
    journal, queue = _hub(call).journal, _queue_of(call)
    key = request.headers.get("Idempotency-Key", request.query.get("key"))
    if key is not None and not re.fullmatch(r"[!-~]{1,128}", key):
        raise Problem("a key must be 1 to 128 printable ASCII characters, without spaces")
    _patience(call)
    with _refusing():
        service = queue.service
        procedure = service.find(request.match_info["procedure"])
        body = service.encode(procedure, arguments)
        about = {"procedure": procedure.name, "arguments": service.as_json(procedure.request, body)}
        if not (entry := journal.latest(queue.name, key) if key else None):
            check_sendable(queue.token, procedure.name, body)
    if entry and entry | about != entry:
        raise Problem(f"the key was used for another request, {entry['request']}\nUse a new one.")
    if not entry and journal.queued(queue.name)[0] >= MAX_QUEUE:
        raise Busy(f"{MAX_QUEUE} requests wait for {queue.name} already\nTry again later.")
    entry = entry or queue.submit(about | {"key": key, "by": call.caller.name}, body)
    call.outcome = [f"request {entry['request']}"]
    return await _answer_to(call, entry["request"])


async def show_request(call: Call) -> Any:
    """Show a request's answer, or the request while it has none."""
    if not re.fullmatch("[0-9]{1,18}", word := call.request.match_info["request"]):
        raise Problem(f"{shown(word)} is not a request's number")
    return await _answer_to(call, int(word))


async def show_device_log(call: Call) -> Any:
    """List the next requests, answers and readings, about 256 KiB of them at most."""

    def page() -> list[str]:
        return _hub(call).journal.page(_queue_of(call).name, call.number("after"))

    await _until(call, page)
    return f"[{', '.join(page())}]".encode()
