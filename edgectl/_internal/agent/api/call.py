"""A request to the API as its handler sees it, and the table that says which handler that is."""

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

PATIENCE, SLOWEST = 10, 16 << 10  # seconds before a body counts as slow, and its bytes a second
MAX_BODY = 1 << 20


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


def between(shortest_ns: int, longest_ns: int) -> AfterValidator:
    show = units.show_duration
    return AfterValidator(lambda ns: fields.within(show(ns), ns, shortest_ns, longest_ns, show))


Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], data: bytes | bytearray) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as errors:
        error = errors.errors()[0]  # without its input, which may be a secret
        place = ".".join(str(it)[:64] for it in error["loc"]).replace("_ns", "") or "the request"
        raise Problem(f"{place}: {error['msg'].removeprefix('Value error, ')}") from None


@dataclass
class Call:
    host: Host
    request: web.Request
    caller: Caller
    outcome: list[str] = field(default_factory=list)  # for the audit log

    def name(self, part: str = "name") -> str:
        if not re.fullmatch(fields.NAME, word := self.request.match_info[part]):
            raise Problem(f"{shown(word)} is not a valid name")
        return word

    @property
    def chain(self) -> str:
        return f"{self.name('tenant')}/{self.name()}"

    def pool(self, chain: str | None = None) -> PoolView:
        """Refuses if it may be stale, or lacks that chain."""
        self.host.store.check_fresh()
        pool = PoolView.of(self.host.store)
        if chain and chain not in pool.chains:
            raise NotFound(f"there is no chain {chain}")
        return pool

    def number(self, name: str, default: int = 0) -> int:
        if not re.fullmatch("[0-9]{1,18}", word := self.request.query.get(name, str(default))):
            raise Problem(f"`{name}` must be a whole number")
        return int(word)

    @asynccontextmanager
    async def receiving(self, most: int) -> AsyncIterator[None]:
        """Bounds the size of the body, and the time that the block may wait for it."""
        content, loop = self.request.content, asyncio.get_running_loop()
        if self.request.content_length is None:
            raise Problem("the request needs a body, and a Content-Length")
        if self.request.content_length > most:
            raise TooLarge(f"the request is larger than {units.show_size(most)}")

        async def keep_pace(timeout: asyncio.Timeout) -> None:
            while True:
                before = content.total_bytes
                await asyncio.sleep(PATIENCE)
                if content.total_bytes - before < PATIENCE * SLOWEST and not content.is_eof():
                    return timeout.reschedule(loop.time())

        try:
            async with asyncio.timeout(None) as timeout:
                pace = asyncio.create_task(keep_pace(timeout))
                try:
                    yield
                finally:
                    pace.cancel()
        except TimeoutError:
            raise TooSlow(
                f"the request came at under {units.show_size(SLOWEST)} a second"
            ) from None
        except ConnectionError:
            raise Problem("the request was cut short") from None

    async def body(self, model: type[Model], most: int = MAX_BODY) -> Model:
        async with self.receiving(most):
            data = await self.request.content.read()
        return parse(model, data)


Handler = Callable[[Call], Awaitable[Any]]
Access = Literal["anyone", "operator", "tenant"]


@dataclass(frozen=True)
class Route:
    """`tenant` is for the one in the path, and the operator. `anyone` still needs a token."""

    method: str
    path: str
    access: Access
    handler: Handler
    body: type[BaseModel] | None = None
    query: dict[str, str] = field(default_factory=dict)
    gives: str = "application/json"
    is_per_host: bool = False  # so it can be passed on to another
    is_public: bool = True  # or else it has the daemon's own encodings, and may change

    @property
    def is_audited(self) -> bool:
        return self.method != "GET"
