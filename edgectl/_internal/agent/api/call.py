"""The types that handlers are written with: a request (`Call`), its `Body`, and its `Route`."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from aiohttp import web
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from edgectl._internal.agent.api.tokens import Caller
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.problems import NotFound, Problem, TooLarge, TooSlow
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.config import fields, units
from edgectl._internal.errors import shown

PATIENCE = 10  # seconds over which the rate of a body's arrival is measured
MIN_BODY_RATE = 16 << 10  # bytes a second; a body that arrives more slowly is refused
MAX_BODY = 1 << 20  # bytes, unless the handler allows another size
LONGEST_WAIT = 10  # seconds for which a handler waits for the hosts to act
CONFLICT_TRIES = 5  # how often a handler tries a change that keeps conflicting with others


class Body(BaseModel):
    """The base of the models of JSON bodies. An unknown key is refused."""

    model_config = ConfigDict(extra="forbid")


def duration_between(shortest_ns: int, longest_ns: int) -> AfterValidator:
    show = units.show_duration
    return AfterValidator(lambda ns: fields.within(show(ns), ns, shortest_ns, longest_ns, show))


Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], data: bytes | bytearray) -> Model:
    """Validates JSON. Raises Problem with the first mistake, and where it is."""
    try:
        return model.model_validate_json(data)
    except ValidationError as errors:
        error = errors.errors()[0]
        # The message leaves out the error's input, which may be a secret.
        path = ".".join(str(part)[:64] for part in error["loc"])
        place = path.replace("_ns", "") or "the request"  # users know `drain_ns` as `drain`
        raise Problem(f"{place}: {error['msg'].removeprefix('Value error, ')}") from None


@dataclass
class Call:
    """One authenticated request. Its methods raise Problem if the request is invalid."""

    host: Host
    request: web.Request
    caller: Caller
    source: str | None = None  # the caller's address, unless it is on the local socket
    outcome: list[str] = field(default_factory=list)  # what the handler did, for the audit log

    def name(self, part: str = "name") -> str:
        """The path's parameter `part`, which must be a valid name."""
        if not re.fullmatch(fields.NAME, text := self.request.match_info[part]):
            raise Problem(f"{shown(text)} is not a valid name")
        return text

    @property
    def chain(self) -> str:
        """TENANT/NAME, from the path."""
        return f"{self.name('tenant')}/{self.name()}"

    def pool(self, chain: str | None = None) -> PoolView:
        """A view of the host pool. Raises if the store may be stale, or lacks the given chain."""
        self.host.store.check_fresh()
        pool = PoolView.of(self.host.store)
        if chain and chain not in pool.chains:
            raise NotFound(f"there is no chain {chain}")
        return pool

    def number(self, name: str, default: int = 0) -> int:
        """A whole number from the query."""
        if not re.fullmatch("[0-9]{1,18}", text := self.request.query.get(name, str(default))):
            raise Problem(f"`{name}` must be a whole number")
        return int(text)

    @asynccontextmanager
    async def receiving(self, max_size: int) -> AsyncIterator[None]:
        """Wraps a block that reads the body, and refuses a body that is too large or too slow."""
        content = self.request.content
        if self.request.content_length is None:
            raise Problem("the request needs a body, and a Content-Length")
        if self.request.content_length > max_size:
            raise TooLarge(f"the request is larger than {units.show_size(max_size)}")

        async def expire_if_slow(timeout: asyncio.Timeout) -> None:
            while True:
                before = content.total_bytes
                await asyncio.sleep(PATIENCE)
                if content.total_bytes - before < PATIENCE * MIN_BODY_RATE and not content.is_eof():
                    timeout.reschedule(asyncio.get_running_loop().time())  # expires at once
                    return

        try:
            async with asyncio.timeout(None) as timeout:
                watchdog = asyncio.create_task(expire_if_slow(timeout))
                try:
                    yield
                finally:
                    watchdog.cancel()
        except TimeoutError:
            raise TooSlow(
                f"the request came at under {units.show_size(MIN_BODY_RATE)} a second"
            ) from None
        except ConnectionError:
            raise Problem("the request was cut short") from None

    async def body(self, model: type[Model], max_size: int = MAX_BODY) -> Model:
        async with self.receiving(max_size):
            data = await self.request.content.read()
        return parse(model, data)


# A handler returns a response, the bytes of a body, or a value to send as JSON.
Handler = Callable[[Call], Awaitable[Any]]
# "tenant" admits the tenant that the path names, and the operator. "anyone" still needs a token.
# "host" is like "tenant", but only for a request that another host makes on the caller's behalf.
Access = Literal["anyone", "operator", "tenant", "host"]


@dataclass(frozen=True)
class Route:
    """One entry of the table in routes.py."""

    method: str
    path: str
    access: Access
    handler: Handler
    body: type[BaseModel] | None = None  # only for OpenAPI; the handler reads the body itself
    query: dict[str, str] = field(default_factory=dict)  # each parameter's description
    content_type: str = "application/json"  # of the answer
    is_per_host: bool = False  # each host answers for itself, so `?host=NAME` forwards the request
    upload: str | None = None  # only for OpenAPI: a file in the body, beside any `body`
    is_login: bool = False  # users wait for it, so it is not one of a tenant's few changes at once
    outlasts_reload: bool = False  # a reload does not wait for it, though it is audited
    is_read: bool = False  # it changes nothing, although it is no GET
    is_public: bool = True  # False if it exposes the daemon's own encodings, which may change

    @property
    def is_audited(self) -> bool:
        """What a host asks of another is audited on the host that took the caller's request."""
        return self.method != "GET" and self.access != "host"

    @property
    def is_change(self) -> bool:
        """Whether it is one of a tenant's few changes at once."""
        return self.method != "GET" and not (self.is_login or self.is_read)
