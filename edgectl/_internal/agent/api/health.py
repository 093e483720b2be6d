"""The health checks for load balancers: /health for the host, and /health/CHAIN for one chain.

They need no token, so an unknown chain gets the same answer as one that is not ready.
"""

from aiohttp import web

from edgectl._internal.agent.api.http_server import HttpServer
from edgectl._internal.agent.host import Host


async def _state(host: Host, chain: str | None) -> str:
    if chain:
        is_served = host.reconciler.is_ready(chain if "/" in chain else f"default/{chain}")
    else:
        is_served = host.is_all_ready
    is_ready = is_served and await host.liveness.is_alive()
    if host.is_draining or host.is_stopping:
        return "draining"
    return "ready" if is_ready else "not ready"


def server(host: Host) -> HttpServer:
    async def check(request: web.Request) -> web.Response:
        state = await _state(host, request.match_info.get("chain"))
        return web.Response(text=f"{state}\n", status=200 if state == "ready" else 503)

    health = HttpServer()
    health.app.add_routes(web.get(path, check) for path in ("/health", "/health/{chain:.+}"))
    return health
