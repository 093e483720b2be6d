"""The API's handlers for the devices of a hub; docs/devices.md describes them."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from pydantic import AfterValidator, Base64Bytes, Field, JsonValue, RootModel

from edgectl._internal.agent.api.call import Body, Call, duration_between
from edgectl._internal.agent.devices.allow_list import Address
from edgectl._internal.agent.devices.delivery_queue import DeliveryQueue, check_sendable, service_of
from edgectl._internal.agent.devices.hub import Hub
from edgectl._internal.agent.devices.journal import DeviceSettings, Entry
from edgectl._internal.agent.problems import Busy, Forbidden, NotFound, Problem
from edgectl._internal.agent.tasks import first_of
from edgectl._internal.caplets.token import Kind, Token, covers
from edgectl._internal.config import units
from edgectl._internal.errors import shown, suggest
from edgectl._internal.proto.service import MAX_DESCRIPTOR, outline

MAX_QUEUE = 256  # requests that wait for one device
MAX_WAIT = 25  # seconds
MAX_ARGUMENTS = 64 << 10  # bytes of JSON
_DEFAULT_EVERY_NS = 60 * units.SECOND  # between readings of a device with a fixed address


class NewDevice(Body):
    token: str = Field(description="A capability token, as `edgectl cap mint` prints it.")
    descriptor: Base64Bytes = Field(description="A FileDescriptorSet, with the service's last.")
    address: Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))] | None = Field(
        None, description="ADDRESS:PORT, if it does not sleep."
    )
    read: str | None = Field(None, description="A procedure whose results are logged as readings.")
    every_ns: Annotated[int, duration_between(units.SECOND, 7 * units.DAY)] | None = Field(
        None, description="Between readings. By default each poll, or with an address a minute."
    )


class Arguments(RootModel[JsonValue]):
    """The procedure's request, in the JSON form of Protocol Buffers."""


@contextmanager
def _value_errors_as_problems() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Problem(str(error)) from None


def _hub(call: Call) -> Hub:
    if not call.host.hub:
        raise Problem("this host is not a hub\nStart it with `edgectl serve --hub ADDRESS:PORT`.")
    return call.host.hub


def _queue_of(call: Call) -> DeliveryQueue:
    """The queue of the device that the path names."""
    queues = _hub(call).queues
    tenant = call.name("tenant")
    name = call.name("device")
    if queue := queues.get(f"{tenant}/{name}"):
        return queue
    names = [key.partition("/")[2] for key in queues if key.startswith(f"{tenant}/")]
    fix = suggest(name, names) if names else "`edgectl device add` registers one."
    raise NotFound(f"tenant {tenant} has no device {shown(name)}\n{fix}")


def _summary(hub: Hub, queue: DeliveryQueue) -> dict[str, Any]:
    tenant, _, name = queue.name.partition("/")
    return {
        "tenant": tenant,
        "name": name,
        "id": queue.token.device.hex(),
        **queue.settings,
        "queued": hub.journal.queued(queue.name).requests,
        "last_heard": queue.last_heard,
        "problem": queue.problem,
    }


async def list_devices(call: Call) -> Any:
    """List the devices."""
    hub = call.host.hub
    if not hub:
        return []
    return [
        _summary(hub, queue)
        for name, queue in sorted(hub.queues.items())
        if call.caller.tenant in (None, name.partition("/")[0])
    ]


async def show_device(call: Call) -> Any:
    """Show a device, and the procedures that the hub's token allows."""
    return _detail(_hub(call), _queue_of(call))


def _allows(token: Token, procedure: str) -> bool:
    return any(covers(right, (Kind.CAPABILITY, procedure.encode())) for right in token.rights)


def _detail(hub: Hub, queue: DeliveryQueue) -> dict[str, Any]:
    procedures = {
        name: {
            "takes": procedure.request.name,
            "gives": procedure.reply.name,
            "idempotent": procedure.is_idempotent,
        }
        for name, procedure in queue.service.procedures.items()
        if _allows(queue.token, name)
    }
    schema = queue.service.schema
    messages = {message.name: outline(message) for message in schema.messages.values()}
    return _summary(hub, queue) | {"procedures": procedures, "messages": messages}


def _check_address(call: Call, address: Address | None) -> list[str] | None:
    """Checks that the hub may and can send to a device's address, which is None if it sleeps.

    Returns the caller's allow-list, or None for the operator, who may use any address.
    """
    allow_list: list[str] | None = None
    if tenant := call.caller.tenant:
        allow_list = call.caller.grants.get("devices", [])
        # A device that sleeps has its address checked at each poll, so any grant will do here.
        if not allow_list or (address and not address.is_within(allow_list)):
            fix = f"Ask the operator for a token with --device {address or 'PREFIX'}"
            raise Forbidden(f"tenant {tenant} was not granted the device's address\n{fix}")
    if address and not _hub(call).can_reach(address):
        raise Problem(f"the hub's socket is not IPv{address.ip.version}\nUse `hub: '[::]:PORT'`.")
    return allow_list


async def add_device(call: Call) -> Any:
    """Register a device, or change one. Its queue and log stay."""
    hub = _hub(call)
    tenant = call.name("tenant")
    name = call.name("device")
    body = await call.body(NewDevice, 2 * MAX_DESCRIPTOR)  # room for base64, and the other keys
    allow_list = _check_address(call, Address.parse(body.address) if body.address else None)
    read = None
    with _value_errors_as_problems():
        token = hub.derive_token(tenant, Token.parse(body.token))
        service = service_of(body.descriptor)
        if not any(_allows(token, procedure) for procedure in service.procedures):
            fix = f"Make one with --allow '{service.schema.name}.*'."
            raise ValueError(f"the token allows none of the service's procedures\n{fix}")
        if body.read is not None:
            read = service.find(body.read).name
            check_sendable(token, read, b"")
        elif body.every_ns:
            raise ValueError("`every` is the time between readings\nGive `read` too.")
    every_ns = body.every_ns
    if not every_ns and read and body.address:
        every_ns = _DEFAULT_EVERY_NS
    settings = DeviceSettings(
        address=body.address, read=read, every_ns=every_ns, granted=allow_list
    )
    return _detail(hub, hub.register(f"{tenant}/{name}", settings, body.descriptor, token))


async def remove_device(call: Call) -> Any:
    """Forget a device, its log and the requests that wait for it."""
    hub = _hub(call)
    queue = _queue_of(call)
    dropped = hub.journal.queued(queue.name).requests
    hub.remove(queue)
    if dropped:
        call.outcome = [f"dropped {dropped} requests"]
    return {"dropped": dropped}


def _wait_seconds(call: Call) -> int:
    if (seconds := call.number("wait")) > MAX_WAIT:
        raise Problem(f"`wait` can be at most {MAX_WAIT} seconds\nAsk again after that.")
    return seconds


async def _until(call: Call, is_done: Callable[[], object]) -> None:
    """Waits for the device's log to satisfy `is_done`, for up to the query's `wait` seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_wait_seconds(call)):
            while not is_done():
                await _queue_of(call).wait()


async def _answer_to(call: Call, number: int) -> Entry:
    """Waits for a request's answer. Returns its log entry, or the request's if none came."""

    def latest() -> Entry:
        if entry := _hub(call).journal.latest(_queue_of(call).name, number):
            return entry
        raise NotFound(f"the log has no request {number}, or no longer")

    await _until(call, lambda: "outcome" in latest())
    return latest()


async def call_device(call: Call) -> Any:
    """Queue a request. Gives its entry in the log, or its answer's if that came in time."""
    arguments = (await call.body(Arguments, MAX_ARGUMENTS)).root
    request = call.request
    journal = _hub(call).journal
    queue = _queue_of(call)
    key = request.headers.get("Idempotency-Key", request.query.get("key"))
    if key is not None and not re.fullmatch(r"[!-~]{1,128}", key):
        raise Problem("a key must be 1 to 128 printable ASCII characters, without spaces")
    _wait_seconds(call)  # refuses an invalid `wait` before anything is queued
    with _value_errors_as_problems():
        service = queue.service
        procedure = service.find(request.match_info["procedure"])
        body = service.encode(procedure, arguments)
        about = {"procedure": procedure.name, "arguments": service.as_json(procedure.request, body)}
        entry = journal.latest(queue.name, key) if key else None
        if not entry:
            check_sendable(queue.token, procedure.name, body)
    if entry:  # the key has been used, so this call must repeat that one
        if entry["procedure"] != about["procedure"] or entry["arguments"] != about["arguments"]:
            cause = f"the key was used for another request, {entry['request']}"
            raise Problem(f"{cause}\nUse a new one.")
    elif journal.queued(queue.name).requests >= MAX_QUEUE:
        raise Busy(f"{MAX_QUEUE} requests wait for {queue.name} already\nTry again later.")
    else:
        entry = queue.submit(about | {"key": key, "by": call.caller.name}, body)
    call.outcome = [f"request {entry['request']}"]
    # A reload waits for this handler, so the handler does not wait on through a reload.
    await first_of(_answer_to(call, entry["request"]), call.host.changes.until_closed())
    return journal.latest(queue.name, entry["request"]) or entry


async def show_request(call: Call) -> Any:
    """Show a request's answer, or the request while it has none."""
    if not re.fullmatch("[0-9]{1,18}", text := call.request.match_info["request"]):
        raise Problem(f"{shown(text)} is not a request's number")
    return await _answer_to(call, int(text))


async def show_device_log(call: Call) -> Any:
    """List the next requests, answers and readings, about 256 KiB of them at most."""

    def page() -> list[str]:
        return _hub(call).journal.page(_queue_of(call).name, call.number("after"))

    await _until(call, page)
    return f"[{', '.join(page())}]".encode()
