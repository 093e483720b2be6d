"""HTTP as a registry speaks it: challenges, redirects, rate limits and error bodies.

The password and the client certificate go only to the registry, and to the token service that the
registry itself names. Redirects are followed here, since aiohttp would hide who answered.

A host uses this for bundles, and a build for container images.
"""

import asyncio
import base64
import email.utils
import json
import random
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

Result = TypeVar("Result")

_MAX_REDIRECTS = 10
_MAX_TOKEN_ANSWER = 1 << 20  # bytes
_MAX_ERROR_BODY = 8 << 10  # bytes
_MAX_ERROR_SHOWN = 300  # characters
_TRIES_WHEN_BUSY = 6
_MAX_WAIT = 120  # seconds that one push or pull may wait for a busy registry, in all
_RETRY_PAUSES = (0.25, 1)  # seconds before each retry of a step
_SLOWEST_RATE = 64 << 10  # bytes a second, at which a large blob is given time to travel

# HTTP statuses.
_REDIRECTS = (301, 302, 303, 307, 308)
_BUSY = (429, 503)
_TRANSIENT = (408, 500, 502, 504)


class TransientError(ValueError):
    """A server's fault that may pass. The request may have been partly carried out."""


_RETRIABLE = (
    TransientError,
    aiohttp.ServerDisconnectedError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientOSError,
)


async def with_retries(step: Callable[[], Awaitable[Result]]) -> Result:
    """Runs a step, and retries all of it if it breaks off: a transfer is not resumed."""
    for pause in _RETRY_PAUSES:
        with suppress(*_RETRIABLE):
            return await step()
        await asyncio.sleep(pause)
    return await step()


class Login(NamedTuple):
    user: str
    password: str


class Content(NamedTuple):
    """A request's body, which is read again each time that it is sent."""

    size: int
    chunks: Callable[[], Iterable[bytes]]


@dataclass(frozen=True)
class Request:
    method: str
    url: URL
    headers: Mapping[str, str]
    content: Content | None = None
    max_size: int = _MAX_ERROR_BODY  # reading a successful answer stops past this many bytes
    sink: Callable[[bytes], object] | None = None  # gets a successful answer, in place of `body`


@dataclass(frozen=True)
class Answer:
    request: Request  # the last, after redirects
    response: aiohttp.ClientResponse
    body: bytes  # if it is longer than the request's `max_size`, it may be cut short

    @property
    def is_ok(self) -> bool:
        return 200 <= self.response.status < 300

    @property
    def location(self) -> URL:
        """The Location header's URL, still encoded as the server sent it: it may be signed."""
        if not (given := self.response.headers.get("Location")):
            raise ValueError(f"{self}, with no Location")
        encoded = quote(given, safe="%!#$&'()*+,/:;=?@[]|^{}", errors="surrogateescape")
        return URL(urljoin(str(self.request.url), encoded), encoded=True)

    def checked(self) -> "Answer":
        """Returns this answer, or raises ValueError if it is not a success."""
        if not self.is_ok:
            raise ValueError(str(self))
        return self

    def __str__(self) -> str:
        """Describes the answer. It leaves out the URL's query, which may be a credential."""
        response = self.response
        url = self.request.url
        place = f"{url.scheme}://{url.host_port_subcomponent}{url.raw_path[:200]}"
        status = f"{response.status} {response.reason} for {self.request.method} {place}"
        details = explanation(self.body)
        return f"{status}: {details}" if details else status


def explanation(body: bytes) -> str:
    """An error's body on one line: the specification's list of errors, or else any text."""
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        text = "; ".join(
            " ".join(str(error[key]) for key in ("code", "message", "detail") if error.get(key))
            for error in json.loads(body)["errors"]
        )
    return " ".join(text.split())[:_MAX_ERROR_SHOWN]


def challenges(header: str) -> dict[str, dict[str, str]]:
    """The parameters of each scheme in a WWW-Authenticate header (RFC 9110, section 11.6.1)."""
    schemes: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for name, value in re.findall(r'([\w-]+)(?:\s*=\s*("(?:[^"\\]|\\.)*"|[^\s,]+))?', header):
        if not value:
            parameters = schemes.setdefault(name.lower(), {})
        elif value.startswith('"'):
            parameters[name.lower()] = re.sub(r"\\(.)", r"\1", value[1:-1])
        else:
            parameters[name.lower()] = value
    return schemes


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, which it gives as a number or a date."""
    if re.fullmatch("[0-9]+", header):
        return float(header)
    try:
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0


def _is_same_origin(one: URL, other: URL) -> bool:
    """Compares scheme, host and port. The scheme's default port equals no port."""
    first, second = ((url.scheme, (url.raw_host or "").lower(), url.port) for url in (one, other))
    return first == second


@dataclass(frozen=True)
class Sessions:
    identified: aiohttp.ClientSession  # shows the client certificate
    anonymous: aiohttp.ClientSession
    uses_proxy: bool = False  # whether HTTPS_PROXY and its kin apply


class RegistryClient:
    """The state of one push or pull. Each logs in afresh, so a changed password takes effect."""

    def __init__(
        self,
        url: URL,
        sessions: Sessions,
        login: Callable[[], Login | None],
        warn: Callable[[str], object],
    ) -> None:
        """`login` is called when the registry asks for one, and `warn` gets its Warning headers."""
        self._url = url
        self._sessions = sessions
        self._login = login
        self._warn = warn
        self._credentials: dict[str, str] = {}  # the headers that the latest login gave
        self._waited = 0.0  # seconds of backoff so far

    async def send(self, request: Request) -> Answer:
        """Sends a request, and logs in if the registry asks for that.

        A refusal is returned like any other answer. Other failures raise one of
        `http_failures.FAILURES`.
        """
        answer = await self._send_following_redirects(request, self._url, self._credentials)
        if answer.response.status == 401 and _is_same_origin(answer.request.url, self._url):
            self._credentials = await self._log_in(answer)
            answer = await self._send_following_redirects(request, self._url, self._credentials)
        return answer

    async def _log_in(self, refusal: Answer) -> dict[str, str]:
        """Answers a 401's challenge. Returns the headers for Basic or Bearer authentication."""
        login = {}
        if given := self._login():
            pair = f"{given.user}:{given.password}"
            login["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        offered = challenges(", ".join(refusal.response.headers.getall("WWW-Authenticate", [])))
        if (bearer := offered.get("bearer")) is None:
            return login
        realm = URL(bearer.get("realm", ""))
        if not realm.absolute:
            raise ValueError("it asks for a token, but names no token service")
        if realm.scheme not in ("https", self._url.scheme):
            raise ValueError("it asks for the password to be sent without TLS")
        query = [("service", bearer["service"])] if "service" in bearer else []
        query += [("scope", scope) for scope in bearer.get("scope", "").split()]
        request = Request("GET", realm.update_query(query), {}, max_size=_MAX_TOKEN_ANSWER)
        body = (await self._send_following_redirects(request, realm, login)).checked().body
        with suppress(ValueError, AttributeError, RecursionError):
            issued = json.loads(body)
            if token := issued.get("token") or issued.get("access_token"):
                return {"Authorization": f"Bearer {token}"}
        raise ValueError(f"its token service at {realm.origin()} answered with no token")

    async def _send_following_redirects(
        self, request: Request, trusted: URL, credentials: dict[str, str]
    ) -> Answer:
        """Follows redirects. Only the origin of `trusted` is shown credentials."""
        for _ in range(_MAX_REDIRECTS):
            if _is_same_origin(request.url, trusted):
                answer = await self._send_with_backoff(
                    self._sessions.identified, request, credentials
                )
            else:
                answer = await self._send_with_backoff(self._sessions.anonymous, request, {})
            if answer.response.status in _TRANSIENT:
                raise TransientError(str(answer))
            if answer.response.status not in _REDIRECTS:
                return answer
            request = replace(request, url=answer.location)
            if answer.response.status == 303 and request.method != "HEAD":
                request = replace(request, method="GET", content=None)
        raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")

    async def _send_with_backoff(
        self, session: aiohttp.ClientSession, request: Request, credentials: dict[str, str]
    ) -> Answer:
        """Asks again, with exponential backoff, while the server says that it is busy."""
        tries = 0
        while True:
            proxy = _proxy_for(request.url) if self._sessions.uses_proxy else None
            answer = await _exchange(session, request, credentials, proxy)
            if warnings := answer.response.headers.getall("Warning", []):
                self._warn(", ".join(warnings)[:1000])
            if answer.response.status not in _BUSY:
                return answer
            asked = retry_after(answer.response.headers.get("Retry-After", ""))
            pause = max(asked, random.uniform(0.5, 0.75) * 2**tries)
            tries += 1
            if tries == _TRIES_WHEN_BUSY or self._waited + pause > _MAX_WAIT:
                advice = f"; it asks for a wait of {asked:.0f} s" if asked >= 1 else ""
                raise ValueError(f"{answer}{advice}")
            self._waited += pause
            await asyncio.sleep(pause)


def _proxy_for(url: URL) -> str | None:
    """aiohttp's `trust_env` would do this, but would also send the passwords of ~/.netrc."""
    if urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)


async def _read_in_thread(content: Content) -> AsyncIterator[bytes]:
    chunks = iter(content.chunks())
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


async def _exchange(
    session: aiohttp.ClientSession, request: Request, credentials: dict[str, str], proxy: str | None
) -> Answer:
    if request.url.scheme not in ("http", "https"):
        raise ValueError("it names a location that is not an HTTP URL")
    headers = {**request.headers, **credentials}
    size = request.max_size
    if request.content:
        size = request.content.size
        headers["Content-Length"] = str(size)
    usual = session.timeout
    async with session.request(
        request.method,
        request.url,
        headers=headers,
        data=_read_in_thread(request.content) if request.content else None,
        allow_redirects=False,
        proxy=proxy,
        timeout=aiohttp.ClientTimeout(
            total=usual.total and usual.total + size / _SLOWEST_RATE,
            connect=usual.connect,
            sock_read=usual.sock_read,
        ),
    ) as response:
        body = bytearray()
        is_ok = 200 <= response.status < 300
        write = request.sink if is_ok and request.sink else body.extend
        room = request.max_size if is_ok else _MAX_ERROR_BODY
        while room >= 0 and (part := await response.content.readany()):
            write(part)
            room -= len(part)
    return Answer(request, response, bytes(body))
