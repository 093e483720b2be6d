"""Sends steps to the hosts that own a chain's partitions, and again when an owner changes.

Each partition that a step concerns is answered for exactly once, or the whole step fails.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import aiohttp
from yarl import URL

from edgectl._internal import typed_keys
from edgectl._internal.agent.api import forwarding
from edgectl._internal.agent.api.pooled_keys import steps
from edgectl._internal.agent.api.pooled_keys.steps import STEPS, Request
from edgectl._internal.agent.api.tokens import Caller
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.partitions import key_spaces, table
from edgectl._internal.agent.problems import (
    Misdirected,
    NotFound,
    Problem,
    Unavailable,
    storing,
)
from edgectl._internal.agent.store.records import KeySpace
from edgectl._internal.agent.tasks import first_of
from edgectl._internal.daemon_protocol import PARTITIONS

# Seconds for which a step waits for an owner. That outlasts the default lease, after which a lost
# host is replaced, and is less than the 30 s after which an `edgectl` command gives up.
PATIENCE = 15
ALL = range(PARTITIONS)
_FIRST_PAUSE = 0.05  # seconds between two tries, which double up to the longest
_LONGEST_PAUSE = 1
_TIMEOUT = aiohttp.ClientTimeout(connect=5, sock_read=25)
_CHUNK = 1 << 20  # bytes

Result = TypeVar("Result")
Epochs = list[tuple[int, int]]  # partitions, each with its epoch


def partition_of(key: str) -> int:
    """The partition of a key as users type it. A session must have all its digits."""
    return typed_keys.digest(key)[0] % PARTITIONS


class _Refusal(Problem):
    """Another host's refusal, with its status."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Owners:
    """The hosts that have the keys of one chain's store, as one caller asks them."""

    def __init__(self, host: Host, caller: Caller, chain: str, store_id: str) -> None:
        self.host = host
        self.chain = chain
        self.store_id = store_id
        self._caller = caller

    def key_space(self) -> KeySpace:
        """The chain's record as it is now. Raises Problem if the chain's data has been deleted."""
        self.host.store.check_fresh()
        key_space: KeySpace | None = self.host.store.get(key_spaces.KIND, self.chain)
        if not key_space or key_space["store_id"] != self.store_id:
            raise NotFound(f"the data of {self.chain} has been deleted meanwhile")
        return key_space

    def _shares(self, partitions: Iterable[int]) -> dict[str, Epochs]:
        """Those of the partitions that have a live owner, by that owner."""
        store = self.host.store
        entries = table.decode(store.get(table.KIND, self.chain), self.key_space())
        owners = table.live_owners(entries, store.values["hosts"])
        shares = defaultdict(list)
        for partition in partitions:
            if owner := owners[partition]:
                shares[owner].append((partition, entries[partition].epoch))
        return shares

    def nearest_partition(self) -> int:
        """A partition for a step that any owner can answer."""
        shares = self._shares(ALL)
        epochs = shares.get(self.host.name) or next(iter(shares.values()), [(0, 0)])
        return epochs[0][0]

    async def cover(
        self, partitions: Iterable[int], ask: Callable[[str, Epochs], Awaitable[Result]]
    ) -> list[Result]:
        """Calls `ask` for each owner's share of the partitions, and returns all the results.

        A share for which `ask` raises Misdirected is divided anew, for up to PATIENCE.
        """
        left = set(partitions)
        results: list[Result] = []
        deadline = None
        pause = _FIRST_PAUSE
        while True:
            shares = self._shares(sorted(left))
            outcomes = await asyncio.gather(
                *(ask(owner, epochs) for owner, epochs in shares.items()), return_exceptions=True
            )
            cause = "no live host owns them"
            for (owner, epochs), outcome in zip(shares.items(), outcomes, strict=True):
                if isinstance(outcome, Misdirected):
                    cause = f"host {owner} should have them, but {outcome}"
                elif isinstance(outcome, BaseException):
                    raise outcome
                else:
                    results.append(outcome)
                    left -= {partition for partition, _ in epochs}
            if not left:
                return results
            deadline = deadline or time.monotonic() + PATIENCE
            if time.monotonic() > deadline:
                fix = "Try again. `edgectl status` and `edgectl hosts` show what is wrong."
                raise Unavailable(f"some keys of {self.chain} are out of reach: {cause}\n{fix}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def ask_each(
        self, partitions: Iterable[int], step: str, path: Path | None = None, **fields: Any
    ) -> list[Any]:
        """The answer of each host that owns some of the partitions. A fetched file has none."""

        async def ask(owner: str, epochs: Epochs) -> bytes:
            return await self.send(owner, step, epochs, path, **fields)

        # Decoding here, and not in the tasks of `cover`, charges it to the caller's tenant.
        return [json.loads(answer) for answer in await self.cover(partitions, ask)]

    async def ask(self, step: str, key: str, path: Path | None = None, **fields: Any) -> Any:
        """The answer of the key's owner."""
        return (await self.ask_each([partition_of(key)], step, path, key=key, **fields))[0]

    async def totals(self) -> dict[str, int]:
        return sum_up(await self.ask_each(ALL, "totals"))

    async def send(
        self,
        to: str,
        step: str,
        epochs: Epochs,
        path: Path | None = None,
        on_done: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> bytes:
        """Has one host do a step, and returns its answer, as JSON.

        `on_done` is called once the step is done, and before its file is fetched. Raises
        Misdirected only before that, and only if the step may be sent again.
        """
        request = Request(store_id=self.store_id, epochs=epochs, **fields)
        if to == self.host.name:
            answer = await steps.run(self.host, self.chain, step, request, path)
            on_done()
            return answer
        if not self.host.store.get("members", to)["url"]:
            cause = f"host {to} has keys of {self.chain}, and no `api` that other hosts can reach"
            raise Unavailable(f"{cause}\nSet `api` in the file of each host that serves the chain.")
        is_done = False

        def note_done() -> None:
            nonlocal is_done
            is_done = True
            on_done()

        exchange = self._exchange(to, step, request, path, note_done)
        try:
            return await first_of(exchange, self._fail_once_lost(to))
        except forwarding.Untrusted as problem:
            fix = "Give every host an `api.ca` that vouches for the others' `api.cert`."
            raise Unavailable(f"host {to} has keys of {self.chain}, but {problem}\n{fix}") from None
        except forwarding.NotSent as problem:
            raise Misdirected(str(problem)) from None
        except Unavailable as problem:
            if STEPS[step].is_repeatable and not is_done:
                raise Misdirected(str(problem)) from None
            outcome = "" if STEPS[step].kind == "read" else "The change may have been made. "
            cause = f"host {to} has keys of {self.chain}, but {problem}"
            raise Unavailable(f"{cause}\n{outcome}Try again.") from None

    async def _fail_once_lost(self, name: str) -> NoReturn:
        """A host that is frozen or cut off closes no connection, but its lease ends."""
        store = self.host.store
        await store.until(lambda: name not in store.values["hosts"], forwarding.NO_TIME_LIMIT)
        raise Unavailable("it is lost")

    async def _exchange(
        self, to: str, name: str, request: Request, path: Path | None, on_done: Callable[[], None]
    ) -> bytes:
        step = STEPS[name]
        url = URL(f"/v1/chains/{self.chain}/steps/{name}")
        timeout = forwarding.BULK_TIMEOUT if step.file or step.is_slow else _TIMEOUT
        with ExitStack() as files:
            data: Any = request.model_dump_json(exclude_none=True)
            if path and step.file == "sent":
                data = aiohttp.FormData({"request": data})
                data.add_field("file", files.enter_context(path.open("rb")), filename="file")
            async with forwarding.asking(
                self.host, self._caller, to, "POST", url, data=data, timeout=timeout
            ) as response:
                if response.status != HTTPStatus.OK:
                    raise await _refusal_in(response)
                if not path or step.file != "fetched":
                    answer = await response.read()
                    on_done()
                    return answer
                on_done()
                with storing("data"):
                    file = files.enter_context(path.open("wb"))
                async for chunk in response.content.iter_chunked(_CHUNK):
                    with storing("data"):
                        file.write(chunk)
                        file.flush()
                return b"null"


async def _refusal_in(response: aiohttp.ClientResponse) -> Problem:
    answer = await response.json()
    text = str(answer.get("error") if isinstance(answer, dict) else answer)
    if response.status == Misdirected.status:
        return Misdirected(text)
    return _Refusal(response.status, text)


def sum_up(answers: list[dict[str, Any]]) -> dict[str, int]:
    """The `count` and `size` of all keys, from those of each owner's."""
    return {name: sum(answer[name] for answer in answers) for name in ("count", "size")}
