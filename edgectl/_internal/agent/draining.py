"""The steps by which a host that has been told to stop lets its clients finish."""

import asyncio
import signal
import time
from contextlib import suppress

from edgectl._internal.agent import settings
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem
from edgectl._internal.config import stopping, units
from edgectl._internal.daemon_protocol import DrainReply, DrainRequest


def _delay(host_settings: settings.Host) -> float:
    """The seconds that a load balancer gets to notice the stop."""
    return host_settings.stop_delay / units.SECOND if host_settings.health else 0


def longest(host_settings: settings.Host) -> float:
    """The most seconds that `drain` takes, unless the daemon hangs."""
    timeout = host_settings.stop_timeout / units.SECOND
    return _delay(host_settings) + timeout + stopping.NOTICE_SECONDS


async def _move_keys_away(host: Host, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            await host.partitions.leave()
    except (TimeoutError, Problem) as error:
        log("warning", "some keys have not moved to other hosts", error=str(error) or "timed out")


async def drain(host: Host) -> None:
    """Fails the health checks, moves the host's keys away, and has the daemon finish its work."""
    host.is_stopping = True
    host.daemon.process.send_signal(signal.SIGCONT)  # a stopped process would finish nothing
    await asyncio.sleep(_delay(host.settings))

    timeout = host.settings.stop_timeout / units.SECOND
    end = time.monotonic() + timeout
    await _move_keys_away(host, timeout / 2)  # the rest is for the requests

    request = DrainRequest(timeout_ns=int(max(end - time.monotonic(), 0) * units.SECOND))
    with suppress(Problem):  # the host stops all the same
        reply: DrainReply = await host.daemon.call("/drain", request)
        if not reply["has_finished"]:
            log("warning", "some requests were still in flight at the `stop_timeout`")
