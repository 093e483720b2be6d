"""The API's handlers for hosts, tokens and the plugin."""

import asyncio
import time
from typing import Annotated, Any

from pydantic import AfterValidator, Field, RootModel

from edgectl._internal.agent.api import tokens, views
from edgectl._internal.agent.api.call import Body, Call, between
from edgectl._internal.agent.api.grants import Grants
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.problems import DiskError, NotFound, Problem
from edgectl._internal.agent.rollout import saved_steering
from edgectl._internal.agent.store.desired_state import Transaction
from edgectl._internal.agent.store.records import Token
from edgectl._internal.config import fields, units
from edgectl._internal.errors import shown, suggest

MAX_TOKENS = 10_000
_EXPIRED_KEPT = 30 * 86_400  # seconds in which a token is still told to have expired
_MAX_STEERING = 256 << 20
_steering = asyncio.Lock()


class NewToken(Body):
    tenant: Annotated[str, AfterValidator(fields.name)] | None = Field(
        description="null is the operator."
    )
    lifetime_ns: Annotated[int, between(units.SECOND, 3650 * units.DAY)]
    grants: Grants = Grants()
    only_metrics: bool = False
    note: str = Field("", max_length=200)


class HostEdit(Body):
    draining: bool


class Steering(RootModel[list[str | dict[str, Any]]]):
    """Changes of the plugin and its maps, as `edgectl plugin` makes them."""


async def show_self(call: Call) -> Any:
    """Show this host's name, and whose the token is."""
    return {"host": call.host.name, "tenant": call.caller.tenant, "grants": call.caller.grants}


async def list_hosts(call: Call) -> Any:
    """List the hosts."""
    return views.hosts(call.pool(), call.caller.tenant)


def _member(transaction: Transaction, name: str) -> dict[str, Any]:
    if (member := transaction.get("members", name)) is None:
        fix = suggest(name, transaction.store.values["members"])
        raise NotFound(f"there is no host {shown(name)}\n{fix}")
    return dict(member)


async def edit_host(call: Call) -> Any:
    """Drain a host, or resume it."""
    name, wish = call.name(), (await call.body(HostEdit)).model_dump()
    await call.host.store.transact(lambda it: it.put("members", name, _member(it, name) | wish))
    call.outcome = ["draining" if wish["draining"] else "resumed"]
    return {}


async def forget_host(call: Call) -> Any:
    """Forget a lost host, so that deploys no longer expect it."""

    def edit(transaction: Transaction) -> None:
        _member(transaction, name := call.name())
        if transaction.get("hosts", name):
            raise Problem(f"host {name} is live\nStop it first.")
        transaction.put("members", name, None)

    await call.host.store.transact(edit)
    return {}


def _token_row(name: str, token: Token) -> dict[str, Any]:
    told = {key: value for key, value in token.items() if key != "hash"}
    return {"id": name, **told, "expires": timestamp(token["expires"])}


async def list_tokens(call: Call) -> Any:
    """List the tokens, without their text."""
    call.host.store.check_fresh()
    return [_token_row(*each) for each in sorted(call.host.store.values["tokens"].items())]


async def create_token(call: Call) -> Any:
    """Make a token. Only this answer has its text."""
    wish = await call.body(NewToken)
    name, text, token = tokens.mint(
        wish.only_metrics, wish.tenant, wish.lifetime_ns / units.SECOND, wish.grants, wish.note
    )

    def edit(transaction: Transaction) -> None:
        known = transaction.store.values["tokens"]
        stale = [key for key, it in known.items() if it["expires"] + _EXPIRED_KEPT < time.time()]
        if len(known) - len(stale) >= MAX_TOKENS:
            raise Problem(f"there are {MAX_TOKENS} tokens already\nRevoke some.")
        for key in stale[:50]:
            transaction.put("tokens", key, None)
        transaction.put("tokens", name, token)

    await call.host.store.transact(edit)
    call.outcome = [
        f"token {name} for {f'tenant {wish.tenant}' if wish.tenant else 'the operator'}"
    ]
    return _token_row(name, token) | {"token": text}


async def revoke_token(call: Call) -> Any:
    """Revoke a token."""

    def edit(transaction: Transaction) -> None:
        if transaction.get("tokens", name := call.name("id")) is None:
            raise NotFound(f"there is no token {shown(name)}\n`edgectl token list` shows them.")
        transaction.put("tokens", name, None)

    await call.host.store.transact(edit)
    return {}


async def list_map(call: Call) -> Any:
    """List the keys and values of one of the plugin's maps, in hexadecimal."""
    return await call.host.daemon.read(f"/v1/map?number={call.number('number')}")


async def steer(call: Call) -> Any:
    """Change this host's plugin and its maps. They outlast a restart."""
    daemon, database = call.host.daemon, call.host.database
    changes = (await call.body(Steering, _MAX_STEERING)).root
    if any(isinstance(it, dict) and "clients" in it for it in changes):
        raise Problem("subscribers are changed through their chain's route")
    async with _steering:
        answer = await daemon.call("/v1/steering", changes)
        try:
            await saved_steering.save(database, daemon, changes)
        except DiskError:
            await daemon.call("/v1/steering", ["no_plugin", *saved_steering.changes(database)])
            raise
    return answer
