"""The API's handlers for hosts, reloads, tokens and the plugin."""

import asyncio
import os
import time
from typing import Annotated, Any

from pydantic import AfterValidator, Field, RootModel

from edgectl._internal.agent.api import tokens, views
from edgectl._internal.agent.api.call import Body, Call, duration_between
from edgectl._internal.agent.api.grants import Grants
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.partitions import candidates
from edgectl._internal.agent.problems import DiskError, Forbidden, NotFound, Problem
from edgectl._internal.agent.rollout import saved_steering
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.store.desired_state import Transaction
from edgectl._internal.agent.store.records import Drain, Token, old_members
from edgectl._internal.config import fields, units
from edgectl._internal.errors import shown, suggest

MAX_TOKENS = 10_000
RELOAD_SECONDS = 120  # by default
MAX_RELOAD_SECONDS = 400  # with the steps after it, less than the 600 s that a command waits
# Seconds for which an expired token is kept, so that its user is told "expired", not "unknown".
_EXPIRED_KEPT = 30 * 86_400
_MAX_PURGED = 50  # expired tokens that one transaction deletes, to stay within etcd's limits
_MAX_STEERING = 256 << 20  # bytes of a request
_steering_lock = asyncio.Lock()


class NewToken(Body):
    tenant: Annotated[str, AfterValidator(fields.name)] | None = Field(
        description="null is the operator."
    )
    lifetime_ns: Annotated[int, duration_between(units.SECOND, 3650 * units.DAY)]
    grants: Grants = Grants()
    only_metrics: bool = False
    only_bind: Annotated[str, AfterValidator(fields.name)] | None = Field(
        None, description="The tenant's one chain whose sessions it may bind, and nothing else."
    )
    note: str = Field("", max_length=200)


class HostEdit(Body):
    draining: bool
    to: Annotated[str, AfterValidator(fields.name)] | None = Field(
        None, description="The host that is to get the keys, and the per-client instances too."
    )


class Steering(RootModel[list[str | dict[str, Any]]]):
    """Changes of the plugin and its maps, as `edgectl plugin` makes them."""


async def show_self(call: Call) -> Any:
    """Show this host's name, and whose the token is."""
    return {"host": call.host.name, "tenant": call.caller.tenant, "grants": call.caller.grants}


async def list_hosts(call: Call) -> Any:
    """List the hosts."""
    return views.hosts(call.pool(), call.caller.tenant)


def _existing_member(transaction: Transaction, name: str) -> dict[str, Any]:
    if (member := transaction.get("members", name)) is None:
        fix = suggest(name, transaction.store.values["members"])
        raise NotFound(f"there is no host {shown(name)}\n{fix}")
    return dict(member)


def _check_drain_target(pool: PoolView, name: str, to: str) -> None:
    """Raises Problem unless the host `to` can take the instances of the host `name`."""
    if to == name:
        raise Problem(f"host {name} cannot drain to itself\nName another host, or none.")
    if old := old_members(pool.members):
        cause = f"host {old[0]} runs release 0.1.0, so instances cannot move in this pool"
        raise Problem(f"{cause}\nUpgrade that host first, or forget it.")
    if name not in pool.hosts:
        raise Problem(f"host {name} is lost, so it has no instances to move\nLeave out --to.")
    if to not in pool.hosts:
        raise Problem(f"host {to} is lost\nName a live host.")
    if pool.members[to]["draining"] or pool.hosts[to].get("is_leaving"):
        raise Problem(f"host {to} is draining or stopping itself\nName another host.")
    obstacles = candidates.obstacles_to_drain(pool, name, to)
    if obstacles:
        lines = [f"{chain}: {why}" for chain, why in sorted(obstacles.items())[:10]]
        raise Problem("\n".join([f"host {to} cannot take the chains of {name}", *lines]))


async def edit_host(call: Call) -> Any:
    """Drain a host, or resume it. The list of hosts shows the progress of the `drain` id."""
    name = call.name()
    store = call.host.store
    request = await call.body(HostEdit)
    if request.to and not request.draining:
        raise Problem("`to` is only for a drain")

    def edit(transaction: Transaction) -> str | None:
        member = _existing_member(transaction, name)
        member.pop("drain", None)
        pool = call.pool()
        if request.to:
            _existing_member(transaction, request.to)
            _check_drain_target(pool, name, request.to)
        can_move = store.is_shared and name in pool.hosts and not old_members(pool.members)
        drain_id = os.urandom(8).hex() if request.draining and can_move else None
        if drain_id:
            member["drain"] = Drain(id=drain_id, to=request.to)
        transaction.put("members", name, member | {"draining": request.draining})
        return drain_id

    drain_id = await store.transact(edit)
    draining = f"draining to {request.to}" if request.to else "draining"
    call.outcome = [draining if request.draining else "resumed"]
    return {"drain": drain_id}


async def forget_host(call: Call) -> Any:
    """Forget a lost host, so that deploys no longer expect it."""

    def edit(transaction: Transaction) -> None:
        name = call.name()
        _existing_member(transaction, name)
        if transaction.get("hosts", name):
            raise Problem(f"host {name} is live\nStop it first.")
        transaction.put("members", name, None)

    await call.host.store.transact(edit)
    return {}


async def reload(call: Call) -> Any:
    """Hand this host over to the installed edgectl, with new settings. Only on the local socket."""
    if call.source is not None:
        raise Forbidden("a host reloads only on its local socket\nRun `edgectl reload` there.")
    if not 1 <= (seconds := call.number("timeout", RELOAD_SECONDS)) <= MAX_RELOAD_SECONDS:
        raise Problem(f"the timeout must be from 1 to {MAX_RELOAD_SECONDS} seconds")
    call.outcome = ["reloaded"]  # stored at the commit, after which this agent has no database
    return await call.host.reload(seconds)


def _token_row(token_id: str, token: Token) -> dict[str, Any]:
    public = {key: value for key, value in token.items() if key != "hash"}
    if "only_bind" in token:
        public["only_metrics"] = False
    return {"id": token_id, **public, "expires": timestamp(token["expires"])}


async def list_tokens(call: Call) -> Any:
    """List the tokens, without their text."""
    call.host.store.check_fresh()
    stored = call.host.store.values["tokens"]
    return [_token_row(token_id, token) for token_id, token in sorted(stored.items())]


async def create_token(call: Call) -> Any:
    """Make a token. Only this answer has its text."""
    body = await call.body(NewToken)
    if body.only_bind and (not body.tenant or body.only_metrics or body.grants != Grants()):
        raise Problem("a token that only binds sessions is a tenant's, and can have nothing else")
    new = tokens.mint(
        tenant=body.tenant,
        seconds=body.lifetime_ns / units.SECOND,
        grants=body.grants,
        only_metrics=body.only_metrics,
        only_bind=body.only_bind,
        note=body.note,
    )

    def edit(transaction: Transaction) -> None:
        stored = transaction.store.values["tokens"]
        cutoff = time.time() - _EXPIRED_KEPT
        stale = [token_id for token_id, token in stored.items() if token["expires"] < cutoff]
        if len(stored) - len(stale) >= MAX_TOKENS:
            raise Problem(f"there are {MAX_TOKENS} tokens already\nRevoke some.")
        for token_id in stale[:_MAX_PURGED]:
            transaction.put("tokens", token_id, None)
        transaction.put("tokens", new.id, new.record)

    await call.host.store.transact(edit)
    owner = f"tenant {body.tenant}" if body.tenant else "the operator"
    call.outcome = [f"token {new.id} for {owner}"]
    return _token_row(new.id, new.record) | {"token": new.text}


async def revoke_token(call: Call) -> Any:
    """Revoke a token."""

    def edit(transaction: Transaction) -> None:
        name = call.name("id")
        if transaction.get("tokens", name) is None:
            raise NotFound(f"there is no token {shown(name)}\n`edgectl token list` shows them.")
        transaction.put("tokens", name, None)

    await call.host.store.transact(edit)
    return {}


async def list_map(call: Call) -> Any:
    """List the keys and values of one of the plugin's maps, in hexadecimal."""
    return await call.host.daemon.read(f"/v1/map?number={call.number('number')}")


async def steer(call: Call) -> Any:
    """Change this host's plugin and its maps. They outlast a restart."""
    daemon = call.host.daemon
    database = call.host.database
    changes = (await call.body(Steering, _MAX_STEERING)).root
    if any(isinstance(change, dict) and "clients" in change for change in changes):
        raise Problem("subscribers are changed through their chain's route")
    async with _steering_lock:
        answer = await daemon.call("/v1/steering", changes)
        try:
            await saved_steering.save(database, daemon, changes)
        except DiskError:  # undo the changes in the daemon, since a restart would lose them
            await daemon.call("/v1/steering", ["no_plugin", *saved_steering.changes(database)])
            raise
    return answer
