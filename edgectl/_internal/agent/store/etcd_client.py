"""A client of etcd's JSON gateway. It logs in, and fails over among the members of the cluster."""

import asyncio
import json
import random
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp

from edgectl._internal import http_failures
from edgectl._internal.agent import http_client, settings
from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.agent.tasks import cancel_all, first_of

_RECENT = 0.25  # seconds for which an answer is taken to show that its member is still alive
# The errors that a new login cures. They share their codes with other errors, so match the text.
_NEEDS_LOGIN = (
    "user name is empty",
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
)
# Advice for the user, by a piece of text in the error.
_FIXES = {
    "CommonName of client": "With its authentication on, etcd's gateway takes no client certificate"
    " that has a Common Name. Use one without, along with `user` and `password_file`",
    "user name is empty": "Give `user` and `password_file`",
    "database space exceeded": "Run `etcdctl compact REVISION`, `etcdctl defrag --cluster` and"
    " `etcdctl alarm disarm`",
    "404 Not Found": "It must be etcd 3.4 or later, with `enable-grpc-gateway`",
}


def _unavailable(causes: dict[str, str]) -> Unavailable:
    """Makes one error from the causes of failure, by member.

    The same failures always give the same text, so that the caller can log it only once.
    """
    members = defaultdict(list)
    for member, cause in sorted(causes.items()):
        members[cause].append(member)
    text = "; ".join(f"etcd at {', '.join(names)}: {cause}" for cause, names in members.items())
    fixes = [fix for symptom, fix in _FIXES.items() if symptom in text]
    return Unavailable(". ".join([text, *fixes]))


def _result(response: aiohttp.ClientResponse, body: bytes) -> Any:
    """Decodes an answer. For an error, raises ValueError with etcd's text, JSON or not."""
    try:
        answer = json.loads(body)
    except ValueError:
        answer = None
    if isinstance(answer, dict):
        if refusal := answer.get("error") or answer.get("message"):
            details = refusal if isinstance(refusal, dict) else answer
            raise ValueError(details.get("message", refusal))
        if response.status == 200:
            return answer.get("result", answer)
    text = " ".join(body[:200].decode(errors="replace").split())
    raise ValueError(f"it answered {response.status} {response.reason}: {text}".removesuffix(": "))


class EtcdClient:
    """Sends requests to one member of the cluster, `member`, until another answers sooner.

    `probe_key` is a key that this client may read, to test a member. `call_hedged` asks the other
    members too after `hedge_after` seconds. The public methods raise Unavailable.
    """

    def __init__(self, etcd: settings.Etcd, probe_key: str, hedge_after: float) -> None:
        self._settings = etcd
        self._probe_key = probe_key
        self._hedge_after = hedge_after
        self._session = http_client.session(etcd.ca, etcd.cert, etcd.key)
        self._members = set(etcd.endpoints)
        self.member = random.choice(etcd.endpoints)
        self._has_moved = asyncio.Event()
        self._token = ""  # from the latest login
        self._last_answer = 0.0  # a monotonic time

    async def close(self) -> None:
        await self._session.close()

    def log_out(self) -> None:
        self._token = ""

    async def _post(
        self, member: str, route: str, body: object, token: str, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        # Without this header, a member that has lost etcd's leader keeps a watch open but silent.
        headers = {"Grpc-Metadata-hasleader": "true"}
        if token:
            headers["Authorization"] = token
        return await self._session.post(
            f"{member}/v3/{route}",
            json=body,
            headers=headers,
            timeout=timeout,
            allow_redirects=False,  # a redirect would take the password along
        )

    async def _exchange(self, member: str, route: str, body: object, seconds: float) -> Any:
        """Sends a request, logging in if etcd asks. Raises one of `http_failures.FAILURES`."""

        async def send(route: str, body: object, token: str) -> Any:
            timeout = aiohttp.ClientTimeout(seconds)
            async with await self._post(member, route, body, token, timeout) as response:
                return _result(response, await response.read())

        try:
            return await send(route, body, self._token)
        except ValueError as refusal:
            if not self._settings.user or not any(text in str(refusal) for text in _NEEDS_LOGIN):
                raise
        login = {"name": self._settings.user, "password": http_client.password(self._settings)}
        self._token = (await send("auth/authenticate", login, "")).get("token", "")
        return await send(route, body, self._token)

    async def call(self, route: str, body: object, seconds: float = 10) -> Any:
        """Sends a request once, to the present member."""
        member = self.member
        try:
            answer = await self._exchange(member, route, body, seconds)
        except http_failures.FAILURES as error:
            raise _unavailable({member: http_failures.cause(error)}) from None
        self._last_answer = time.monotonic()
        return answer

    async def call_repeatable(self, route: str, body: object, seconds: float = 10) -> Any:
        """Like `call`, but starts over if this client moves to another member meanwhile."""
        if len(self._members) == 1:
            return await self.call(route, body, seconds)
        while (answer := await first_of(self.call(route, body, seconds), self.moved())) is None:
            pass
        return answer

    async def call_hedged(self, route: str, body: object, seconds: float = 10) -> Any:
        """Sends a hedged request, which must be small and idempotent.

        The present member is asked first. If it fails or is slow, all members are asked, in rounds
        of doubling length, until the time is up or all have failed. This client moves to the first
        member that answers.
        """
        if len(self._members) == 1:
            return await self.call(route, body, seconds)
        deadline = time.monotonic() + seconds
        interval = self._hedge_after
        attempts: dict[asyncio.Task[Any], str] = {}  # the member of each request in flight
        causes: dict[str, str] = {}  # of failure, by member
        asked = {self.member}
        try:
            while time.monotonic() < deadline and (attempts or causes.keys() != self._members):
                for member in asked:
                    attempt = self._exchange(member, route, body, seconds)
                    attempts[asyncio.create_task(attempt)] = member
                round_end = min(time.monotonic() + interval, deadline)
                while attempts and (left := round_end - time.monotonic()) > 0:
                    done, _ = await asyncio.wait(
                        attempts, timeout=left, return_when=asyncio.FIRST_COMPLETED
                    )
                    for task in done:
                        member = attempts.pop(task)
                        try:
                            answer = task.result()
                        except (Problem, *http_failures.FAILURES) as error:
                            causes[member] = http_failures.cause(error)
                        else:
                            self._move_to(member)
                            return answer
                asked = self._members
                interval *= 2
        finally:
            await cancel_all(attempts)
        timed_out = dict.fromkeys(attempts.values(), http_failures.cause(TimeoutError()))
        raise _unavailable(timed_out | causes)

    def _move_to(self, member: str) -> None:
        self.member = member
        self._last_answer = time.monotonic()
        self._has_moved.set()
        self._has_moved.clear()

    async def moved(self) -> None:
        """Waits until this client has left its present member."""
        member = self.member
        while self.member == member:
            await self._has_moved.wait()

    async def find_member(self) -> None:
        """Moves to a member that has a quorum, and logs in if that is needed."""
        await self.call_hedged("kv/range", {"key": self._probe_key, "count_only": True})

    async def check_member(self) -> None:
        """Makes sure that the present member answers, unless it has just done so.

        Call this before a request that cannot be repeated, so that it is not sent to a hung member.
        """
        if len(self._members) > 1 and time.monotonic() - self._last_answer > _RECENT:
            await self.find_member()

    async def watch(self, request: object) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the present member's messages, until it raises Unavailable."""
        member = self.member
        timeout = aiohttp.ClientTimeout(connect=5)
        pending = bytearray()  # the start of a message; each message is one line
        try:
            async with await self._post(member, "watch", request, self._token, timeout) as response:
                async for chunk in response.content.iter_any():
                    pending += chunk
                    if b"\n" not in chunk:
                        continue
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        message = _result(response, bytes(line))
                        if message.get("canceled"):
                            raise ValueError(message.get("cancel_reason") or "it was compacted")
                        yield message
            cause = "its watch has ended"
        except http_failures.FAILURES as error:
            cause = f"its watch has ended: {http_failures.cause(error)}"
        raise _unavailable({member: cause})
