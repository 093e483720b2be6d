"""Real agents in the test's own process, on a real etcd, each with a daemon that follows a script.

They are for what a real daemon cannot be made to do on demand, and for more chains than it could
load quickly.
"""

import asyncio
import json
import secrets
import time
from collections import Counter
from contextlib import AsyncExitStack, closing, suppress

from support import TIMEOUT

from edgectl._internal.agent import settings
from edgectl._internal.agent.api.changes import Change
from edgectl._internal.agent.api.tokens import LOCAL
from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.vault import Vault, ensure_key_file

NEEDS = {
    "platforms": ["x86_64-sandbox", "aarch64-sandbox"],
    "isolation": "auto",
    "memory": {"process": 1},
    "modes": ["sockets"],
    **{key: [] for key in ("listen", "addresses", "matches", "backends", "secrets")},
}
PER_KEY = NEEDS | {"per_key": True, "session_lifetime_ns": 1, "new_session_lifetime_ns": 1}
MOVED = {"outcome": "moved", "instances": 1, "pause_ns": 1000, "reason": None}
VERSION = dict.fromkeys(("instances", "started", "crashed", "responses", "responses_5xx"), 0) | {
    "reports_responses": False,
    "abandoned_requests": 0,
    "recent_5xx": [],
}


class ScriptedDaemon(DaemonClient):
    """`replies` has each route's reply, or an async function that makes it from the body."""

    def __init__(self):
        self.startup_info = {"auto": "process"}
        self.requests, self.owners, self.until_ns = [], {}, 0
        self.replies = {
            "/v1/status": {"memory_limit": 1 << 34, "memory": 0, "chains": []},
            "/load": {"slot": 0, "memory": 1},
            "/version": VERSION,
            "/awaited": [],
            "/keys/usage": {},
            "/peers": {"port": 1},
            "/move/keys": MOVED,
        }

    def has_ended(self):
        return False

    def bodies(self, route):
        return [body for each, body in self.requests if each == route]

    async def read(self, route, body=None):
        self.requests.append((route, body))
        reply = self.replies.get(route.partition("?")[0])
        if callable(reply):
            reply = await reply(body)
        if route == "/keyspace":
            self.owners[body["chain"]] = body["owners"]
        elif route == "/lease":
            self.until_ns = body["until_ns"]
        await asyncio.sleep(0)
        return json.dumps(reply).encode()

    def has_lease(self):
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) < self.until_ns


class Agents(AsyncExitStack):
    """A host pool. `agents[NAME]` is a `Host`."""

    def __init__(self, folder, etcd_url):
        super().__init__()
        self._folder, self._key = folder, ensure_key_file(folder / "key")
        self.name = secrets.token_hex(4)
        self.lease = "10m"  # of the hosts that start from now on
        self._pool = {
            "name": self.name,
            "etcd": {"endpoints": etcd_url, "compact": "false"},
            "registry": {"url": f"{etcd_url}/no-registry"},
        }
        self._hosts, self._lives = {}, {}

    def __getitem__(self, name):
        return self._hosts[name]

    async def _live(self, name, daemon, state, started, more):
        (folder := self._folder / name).mkdir(exist_ok=True)
        pool = self._pool | {"lease": self.lease} | more.pop("pool", {})
        file = {"name": name, "secrets_key": str(self._key), "pool": pool, **more}
        file = settings.Host.model_validate(file)
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            database = stack.enter_context(closing(Database(folder)))
            host = Host(file, folder, database, Vault(self._key), daemon, tasks)
            stack.push_async_callback(host.close)
            if state:
                host.store.take_over(state)
            await host.start(["process"])
            started.set_result(host)

    async def start(self, name, daemon=None, state=None, **more):
        started = asyncio.get_running_loop().create_future()
        life = self._live(name, daemon or ScriptedDaemon(), state, started, more)
        self._lives[name] = asyncio.create_task(life)
        self.push_async_callback(self.stop, name)
        await self.until(started.done)
        host = self._hosts[name] = started.result()
        await self.until(lambda: all(it.store.get("hosts", name) for it in self._hosts.values()))
        await self.until(lambda: not host.store.problem)
        return host

    async def stop(self, name):
        self._hosts.pop(name, None)
        if life := self._lives.pop(name, None):
            life.cancel()
            with suppress(asyncio.CancelledError):
                await life

    async def kill(self, name):
        """Ends an agent, and leaves its lease to run out."""
        self[name].store.detach()
        await self.stop(name)

    async def until(self, condition):
        async with asyncio.timeout(6 * TIMEOUT):
            while not (result := condition()):
                for life in self._lives.values():
                    if life.done():
                        life.result()
                await asyncio.sleep(0.02)
        return result

    @property
    def any(self):
        return self._hosts[min(self._hosts)]

    async def deploy(self, *names, needs=PER_KEY, digest="sha256:1", **policy):
        """Starts rollouts, and does not wait for them."""
        while True:
            change = Change(self.any.store, self.any.vault, LOCAL, "default")
            for name in names:
                change.release(name, digest, needs, {"watch_ns": 0, **policy})
            if await change.commit():
                return change.plan

    def shares(self, chain):
        """How many partitions each host owns, once no move is under way."""
        partitions = self.any.partitions
        is_moving = any(entry.next for entry in partitions.link.table(chain))
        return {} if is_moving else Counter(partitions.owners(chain))

    async def until_shares(self, chain, *counts):
        await self.until(lambda: sorted(self.shares(chain).values()) == sorted(counts))
        await self.until(lambda: None not in self.shares(chain))

    async def drain(self, name, to=None):
        """Starts a drain. Returns a function that gives its report once it has settled."""
        drain = {"id": str(time.monotonic()), "to": to}

        def edit(transaction):
            member = transaction.get("members", name)
            transaction.put("members", name, member | {"draining": True, "drain": drain})

        def report():
            found = self.any.store.get("drains", name)
            return found and found["id"] == drain["id"] and found["is_settled"] and found

        await self.any.store.transact(edit)
        return report
