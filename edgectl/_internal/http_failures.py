"""Names and describes the ways in which an HTTP request through aiohttp fails."""

import os
import re

import aiohttp

# What a request raises if the network or the server fails it. `cause` describes any of these.
FAILURES = (aiohttp.ClientError, OSError, ValueError)


def cause(error: BaseException) -> str:
    """Describes a failed request for people. A URL loses its query, which may be a credential."""
    if (
        isinstance(error, aiohttp.ClientConnectorError)
        and isinstance(error.os_error, ConnectionError)
        and error.errno
    ):
        return os.strerror(error.errno)
    if isinstance(error, aiohttp.ClientResponseError):
        return f"its answer is not HTTP: {' '.join(error.message.split())[:200]}"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "its answer was cut short"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", str(error)) or type(error).__name__
