"""An HTTP server that takes one request on each connection, and gives every refusal as JSON."""

import errno
import logging
import socket
import ssl
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from aiohttp import web
from aiohttp.typedefs import Handler

from edgectl._internal.agent.api.listener import Listener
from edgectl._internal.agent.logs import log_sparingly
from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.errors import shown

MAX_UNAUTHENTICATED = 256  # connections to one socket that have not shown a token
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN, errno.ENOSPC)


def _unexpected_error_response(error: Exception) -> web.Response:
    """Logs an error that is not a Problem, and answers 503 for a shortage or 500 for a bug."""
    if isinstance(error, MemoryError):
        shortage = "Cannot allocate memory"
    elif isinstance(error, OSError) and error.errno in _SHORTAGES:
        shortage = str(error.strerror)
    else:
        log_sparingly("error", "a request failed", error="".join(traceback.format_exception(error)))
        return web.json_response({"error": "the host has a bug; see its log"}, status=500)
    log_sparingly("warning", "a request was refused for want of resources", error=shortage)
    cause = f"the host is short of resources: {shortage}\nTry again later."
    return web.json_response({"error": cause}, status=Unavailable.status)


class HttpServer:
    """Add routes to `app`, and then `open` it."""

    def __init__(self) -> None:
        self.app = web.Application(middlewares=[self._middleware])
        self.listener: Listener  # set by `open`

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns errors into JSON answers, and has the connection closed after the answer."""
        try:
            response = await handler(request)
        except Problem as problem:
            response = web.json_response({"error": str(problem)}, status=problem.status)
        except web.HTTPException as error:
            cause = f"there is no route {request.method} {shown(request.path)}"
            response = web.json_response({"error": cause}, status=error.status)
        except Exception as error:
            response = _unexpected_error_response(error)
        finally:
            self.listener.mark_answered(request.protocol)
        response.force_close()
        return response

    @asynccontextmanager
    async def open(
        self, sock: socket.socket, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Serves on `sock` while the block runs."""
        quiet = logging.Logger("quiet", logging.CRITICAL)
        runner = web.AppRunner(
            self.app, access_log=None, logger=quiet, auto_decompress=False, shutdown_timeout=0.1
        )
        await runner.setup()
        assert runner.server
        try:
            with closing(Listener(sock, tls, runner.server, MAX_UNAUTHENTICATED)) as self.listener:
                yield
        finally:
            await runner.cleanup()
