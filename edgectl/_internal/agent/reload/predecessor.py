"""The old agent's part in a reload. protocol.py has the order of the steps.

Up to the commit, any failure kills the new agent and its daemon, and leaves this host as it was.
"""

import asyncio
import os
from contextlib import AsyncExitStack, suppress
from typing import NoReturn, TypedDict

from edgectl._internal.agent import logs
from edgectl._internal.agent.api.application import Servers
from edgectl._internal.agent.api.listener import Listener
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.logs import log
from edgectl._internal.agent.problems import Problem, Unavailable
from edgectl._internal.agent.reload import pausing, protocol
from edgectl._internal.agent.reload.new_agent import NewAgent
from edgectl._internal.agent.reload.supervision import Supervision
from edgectl._internal.agent.sockets import HostSockets
from edgectl._internal.daemon_protocol import TakeOverReport

# All in seconds.
_SWITCH_LIMIT = 30  # from `go` until the commit
_OPEN_LIMIT = 120  # from the commit until the new agent serves, which may migrate its databases
_LINGER_LIMIT = 600  # for the requests that were passed on, and for the old daemon to end
_LINGER_POLL = 0.02


class Outcome(TypedDict):
    """The answer to a reload."""

    release: str  # of the edgectl that serves now
    instances: int  # that were handed over
    connections: int
    ended: dict[str, int]  # by chain, the instances that would not come to rest
    pause_ns: int
    warnings: list[str]


class Predecessor:
    def __init__(self, host: Host, supervisor: Supervision, sockets: HostSockets) -> None:
        self._host = host
        self._supervisor = supervisor
        self._sockets = sockets
        self.servers: Servers  # set before `has_started`
        self.has_started = asyncio.Event()  # a reload waits for the host's start
        self.has_committed = asyncio.Event()
        self._have_tasks_ended = asyncio.Event()
        self._is_over = asyncio.Event()
        self._is_promoted = False

    def _offer(self, hello: protocol.Hello) -> protocol.Offer:
        host = self._host
        if not (common := set(hello["versions"]) & set(protocol.VERSIONS)):
            theirs = f"edgectl {hello['release']} reloads by protocol {min(hello['versions'])}"
            cause = f"{theirs}, and the running one knows {max(protocol.VERSIONS)}"
            raise Problem(f"{cause}\nRestart the host instead.")
        is_in_touch = host.settings.pool and not host.store.problem
        object_store = host.partitions.object_store
        return protocol.Offer(
            version=max(common),
            fixed=protocol.fixed_settings(host.settings),
            key=host.vault.fingerprint("key"),
            formats=protocol.FORMATS,
            pool_id=host.store.get("pool", "pool")["id"] if is_in_touch else None,
            object_store=object_store.fingerprint if object_store else None,
        )

    async def _prepare(self, new: NewAgent, pause: AsyncExitStack, seconds: float) -> str:
        """Takes the reload up to `go`, with this host paused in `pause`. Returns the release."""
        host = self._host
        deadline = asyncio.get_running_loop().time() + seconds
        async with new.within(seconds, yields_to_stop=True):
            hello: protocol.Hello = await new.receive("hello", "the new edgectl to start")
            new.send("offer", self._offer(hello), self._sockets.descriptors())
            await new.receive("prepared", "the new edgectl to check its settings")
            new.awaited = "the host to finish starting"
            await self.has_started.wait()
            try:
                resting = pausing.paused(host, self.servers.admission, deadline)
                await pause.enter_async_context(resting)
            finally:
                new.awaited = pausing.under_way(host)
            new.send("paused", protocol.Paused(slots=host.versions.hand_over()))
            await new.receive("daemon", "the new daemon to start")
            await new.receive("loaded", "the new daemon to load the chains")
        if host.is_stopping:  # by a signal that did not go through the supervisor
            raise Problem("the host is stopping")
        return hello["release"]

    async def _failure(self, problem: Problem) -> Problem:
        """Logs a failure before the commit, and adds what has become of the host."""
        log("error", "the reload has failed", error=str(problem))
        if self._host.daemon.process.poll() is not None:
            return Unavailable(f"{problem}\nThe old daemon has ended too, so the host ends.")
        return Problem(f"{problem}\nThe reload has changed nothing.")

    async def _release(self) -> protocol.Released:
        """Gives up all that only one agent may have."""
        host = self._host
        self.servers.close_api()
        await self.servers.admission.hand_over()
        released = protocol.Released(
            store=host.store.hand_over(),
            hub=host.hub.hand_over() if host.hub else {},
            reloads=host.reloads + 1,
            log_lines_lost=logs.writer().lost,
            connections_dropped=Listener.dropped,
        )
        host.store.detach()
        self.has_committed.set()
        await self._have_tasks_ended.wait()
        self.servers.save_open_audits()
        host.database.close()
        return released

    async def _complete(self, new: NewAgent) -> protocol.Serving:
        """The steps after the commit. If one fails, the host ends."""
        try:
            async with new.within(_OPEN_LIMIT):
                new.awaited = "this agent's tasks to end"
                new.send("released", await self._release())
                serving: protocol.Serving = await new.receive("serving", "the new agent to serve")
        except Problem as problem:
            log("error", "the new agent has failed after taking over", error=str(problem))
            fix = "It had taken over already, so the host ends. The host's log may say more."
            raise Unavailable(f"{problem}\n{fix}") from None
        else:
            self._supervisor.tell("promote")
            self._is_promoted = True
            return serving
        finally:
            self.servers.close_health()
            self.has_committed.set()
            self._is_over.set()

    async def reload(self, seconds: float) -> Outcome:
        """Hands the host over, or raises Problem. The new daemon must be ready in `seconds`."""
        log("info", "reloading")
        async with AsyncExitStack() as stack:
            new = stack.enter_context(NewAgent(self._supervisor))
            try:
                release = await self._prepare(new, stack, seconds)
                stack.enter_context(self._host.daemon.being_replaced())
                async with new.within(_SWITCH_LIMIT):
                    new.send("go")
                    report: TakeOverReport = await new.receive(
                        "committed", "the new daemon to take the clients"
                    )
            except Problem as problem:
                await new.kill()
                raise await self._failure(problem) from None
            except Exception:
                await new.kill()
                raise
            serving = await self._complete(new)
        outcome = Outcome(
            release=release,
            instances=report["instances"],
            connections=report["connections"],
            ended=report["ended"],
            pause_ns=report["pause_ns"],
            warnings=serving["warnings"],
        )
        log("info", "reloaded", **outcome)
        return outcome

    async def retire(self) -> NoReturn:
        """Ends this process once its last requests are answered. The host's tasks have ended."""
        self._have_tasks_ended.set()
        await self._is_over.wait()
        daemon = self._host.daemon.process
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_LIMIT if self._is_promoted else 1):
                # The old daemon may still be closing its files, and would end with this process.
                while self.servers.has_connections() or daemon.poll() is None:
                    await asyncio.sleep(_LINGER_POLL)
        daemon.kill()
        logs.flush()
        os._exit(0 if self._is_promoted else 1)  # all that an orderly stop ends is the successor's
