"""The API's handlers for chains and secrets."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from aiohttp import BodyPartReader
from aiohttp.http import HttpProcessingError
from pydantic import AfterValidator, Field

from edgectl._internal.agent import settings
from edgectl._internal.agent.api import views
from edgectl._internal.agent.api.call import MAX_BODY, Body, Call, between, parse
from edgectl._internal.agent.api.changes import Change, users
from edgectl._internal.agent.problems import Busy, Problem, TooLarge
from edgectl._internal.agent.rollout import bundles
from edgectl._internal.agent.store import subscriber_writes
from edgectl._internal.agent.store.desired_state import Transaction
from edgectl._internal.agent.store.records import Secret
from edgectl._internal.config import fields, units
from edgectl._internal.credentials import expiry, secrets
from edgectl._internal.errors import shown

TRIES = 5
_LONGEST_WAIT = 10

Name = Annotated[str, AfterValidator(fields.name)]
Secrets = dict[
    Name, Annotated[str, Field(min_length=1, max_length=secrets.MAX_SIZE, pattern=r"^[^\x00]*$")]
]


class Deploy(Body):
    """What is left out stays as the last deploy set it."""

    replicas: int | None = Field(None, ge=0, le=10_000, description="0 is every host that fits.")
    labels: Annotated[dict[str, str], AfterValidator(settings.read_labels)] | None = None
    batch: int | None = Field(None, ge=0, le=10_000, description="0 is a quarter of the hosts.")
    drain_ns: Annotated[int, between(0, 7 * units.DAY)] | None = None
    watch_ns: Annotated[int, between(0, 3600 * units.SECOND)] | None = None
    secrets: Secrets = Field({})
    file_secrets: Secrets = Field(
        {}, description="Secrets that are set only if they differ from the last deploy's."
    )
    dry_run: bool = False


class Rollback(Body):
    to: int | None = Field(None, ge=1, description="A revision. Without it, the bundle before.")
    dry_run: bool = False


class SecretsEdit(Body):
    set: Secrets = Field({})
    remove: list[Name] = Field([])
    dry_run: bool = False


async def _make(
    call: Call,
    edit: Callable[[Change], None],
    dry_run: bool,
    upload: tuple[str, Path] | None = None,
) -> Any:
    host = call.host
    for _ in range(TRIES):
        edit(change := Change(host.store, host.vault, call.caller, call.name("tenant")))
        change.roll_users()
        await change.try_out(host.versions, host.name, upload)
        plan = change.plan
        changed = (
            f"{it['chain']} revision {it['revision']}: {', '.join(it['changes'])}"
            for it in plan["chains"]
            if it["changes"]
        )
        call.outcome = ["a dry run"] if dry_run else [*plan["notes"], *changed] or ["no change"]
        if dry_run:
            return plan
        if upload:
            if host.bundles.registry and change.releases:
                await host.bundles.registry.push(*upload)
            await host.bundles.keep(*upload)
            upload = None
        if await change.commit():
            return plan
    raise Busy("others keep changing the same chain")


async def _receive(call: Call, path: Path) -> Deploy:
    api, request, has_bundle = call.host.settings.api, bytearray(), False
    shape = "the request must be multipart/form-data, with the parts `request` and `bundle`"
    if call.request.content_type != "multipart/form-data":
        raise Problem(shape)
    async with call.receiving(api.max_upload if api else settings.MAX_UPLOAD):
        try:
            async for part in await call.request.multipart():
                if (
                    not isinstance(part, BodyPartReader)
                    or part.name not in ("request", "bundle")
                    or (has_bundle and part.name == "bundle")
                ):
                    raise Problem(shape)
                has_bundle |= part.name == "bundle"
                while chunk := await part.read_chunk(1 << 20):
                    if part.name == "bundle":
                        with bundles.storing(), path.open("ab") as file:
                            file.write(chunk)
                    elif len(request := request + chunk) > MAX_BODY:
                        raise TooLarge("the part `request` is larger than 1 MiB")
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
            raise Problem(shape) from None
    if not path.exists():
        raise Problem(shape)
    return parse(Deploy, request or b"{}")


async def deploy(call: Call) -> Any:
    """Start a rollout of a bundle. The answer lists each chain that changes, with its revision."""
    name, kept = call.chain, call.host.bundles
    call.host.store.check_fresh()
    with kept.scratch() as path:
        request = await _receive(call, path)
        bundle = await bundles.describe(path)
        if (own := f"{bundle['tenant']}/{bundle['name']}") != name:
            raise Problem(f"the bundle is of chain {own}, not {name}")
        call.caller.check_grants(needs := bundles.needs_of(bundle))
        for secret in sorted((request.secrets | request.file_secrets).keys() - needs["secrets"]):
            raise Problem(
                f"the chain does not use the secret {shown(secret)}\n`edgectl inspect` lists them."
            )
        policy = request.model_dump(
            exclude_none=True, exclude={"secrets", "file_secrets", "dry_run"}
        )

        def edit(change: Change) -> None:
            change.set_secrets(request.file_secrets, from_files=True)
            change.set_secrets(request.secrets)
            change.release(name, bundle["digest"], needs, policy)

        with kept.holding(kept.path(bundle["digest"])):
            return await _make(call, edit, request.dry_run, (bundle["digest"], path))


async def roll_back(call: Call) -> Any:
    """Stop a rollout, or start one of an earlier bundle with the current secrets."""
    request = await call.body(Rollback)
    return await _make(call, lambda it: it.roll_back(call.chain, request.to), request.dry_run)


async def edit_secrets(call: Call) -> Any:
    """Change secrets together, and start a rollout of each chain that uses one of them."""
    request = await call.body(SecretsEdit)

    def edit(change: Change) -> None:
        change.remove_secrets(request.remove)
        change.set_secrets(request.set)

    return await _make(call, edit, request.dry_run)


async def list_secrets(call: Call) -> Any:
    """List a tenant's secrets, without their values."""
    used = users(call.pool(), tenant := call.name("tenant"))
    stored = sorted((call.host.store.get("secrets", tenant) or {}).items())

    def row(name: str, secret: Secret) -> dict[str, object]:
        value = call.host.vault.open(f"secret {tenant}/{name}", secret["sealed"])
        chains, expires = used.get(name, []), expiry.end_of(value)
        return {"name": name, "time": secret["time"], "chains": chains, "expires": expires}

    return await asyncio.to_thread(lambda: [row(name, it) for name, it in stored])


async def list_chains(call: Call) -> Any:
    """List the deployed chains, with their state on each host."""
    return views.summaries(call.pool(), call.caller.tenant)


async def show_chain(call: Call) -> Any:
    """Show a chain's hosts, settings and history."""
    name, after = call.chain, call.request.query.get("after")
    await call.host.store.until(
        lambda: views.detail(call.pool(name), name)["tag"] != after, _LONGEST_WAIT
    )
    return views.detail(call.pool(name), name)


async def remove(call: Call) -> Any:
    """End a chain everywhere. `missed` lists the hosts that may still serve it."""
    name, store = call.chain, call.host.store
    placements = {*call.pool(name).chains[name]["seats"]}

    def edit(transaction: Transaction) -> None:
        for kind in ("chains", "subscribers"):
            transaction.put(kind, name, None)

    def remaining() -> set[str]:
        return {host for host in placements if store.get("reports", f"{name}/{host}")}

    await store.transact(edit)
    with suppress(Problem):  # the chain is gone, and the next removal tries again
        await subscriber_writes.sweep(store)
    await store.until(lambda: not remaining(), _LONGEST_WAIT)
    call.host.sweep()
    missed = remaining() | (placements - store.values["hosts"].keys())
    return {"chain": name, "hosts": sorted(placements - missed), "missed": sorted(missed)}
