"""The API's handlers for chains and secrets."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from edgectl._internal.agent import settings
from edgectl._internal.agent.api import transfers, views
from edgectl._internal.agent.api.call import (
    CONFLICT_TRIES,
    LONGEST_WAIT,
    Body,
    Call,
    duration_between,
)
from edgectl._internal.agent.api.changes import Change, Plan, Upload, chains_by_secret
from edgectl._internal.agent.problems import Busy, Problem
from edgectl._internal.agent.rollout import bundles
from edgectl._internal.agent.store.records import Secret
from edgectl._internal.config import fields, units
from edgectl._internal.credentials import expiry, secrets
from edgectl._internal.errors import shown

Name = Annotated[str, AfterValidator(fields.name)]
Secrets = dict[
    Name, Annotated[str, Field(min_length=1, max_length=secrets.MAX_SIZE, pattern=r"^[^\x00]*$")]
]


Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class Partial(Body):
    """Says that the part `bundle` leaves out blobs that the host has."""

    digest: Digest = Field(description="The bundle's.")
    left_out: list[Digest] = Field(max_length=256)


class Deploy(Body):
    """What is left out stays as the last deploy set it."""

    replicas: int | None = Field(None, ge=0, le=10_000, description="0 is every host that fits.")
    labels: Annotated[dict[str, str], AfterValidator(settings.read_labels)] | None = None
    batch: int | None = Field(None, ge=0, le=10_000, description="0 is a quarter of the hosts.")
    drain_ns: Annotated[int, duration_between(0, 7 * units.DAY)] | None = None
    watch_ns: Annotated[int, duration_between(0, 3600 * units.SECOND)] | None = None
    secrets: Secrets = Field({})
    file_secrets: Secrets = Field(
        {}, description="Secrets that are set only if they differ from the last deploy's."
    )
    partial: Partial | None = None
    dry_run: bool = False


class Rollback(Body):
    to: int | None = Field(None, ge=1, description="A revision. Without it, the bundle before.")
    dry_run: bool = False


class SecretsEdit(Body):
    set: Secrets = Field({})
    remove: list[Name] = Field([])
    dry_run: bool = False


def _audit_outcome(plan: Plan) -> list[str]:
    lines = list(plan["notes"])
    for planned in plan["chains"]:
        if planned["changes"]:
            changes = ", ".join(planned["changes"])
            lines.append(f"{planned['chain']} revision {planned['revision']}: {changes}")
    return lines or ["no change"]


async def _apply(
    call: Call, edit: Callable[[Change], None], *, dry_run: bool, upload: Upload | None = None
) -> Plan:
    """Builds a change with `edit`, tries it out and commits it. A conflict starts it over."""
    host = call.host
    for _ in range(CONFLICT_TRIES):
        change = Change(host.store, host.vault, call.caller, call.name("tenant"))
        edit(change)
        change.release_users_of_secrets()
        if upload and (release := change.releases.get(call.chain)):
            await host.partitions.check_store(release)
        await change.try_out(host.versions, host.name, upload)
        if dry_run:
            call.outcome = ["a dry run"]
            return change.plan
        call.outcome = _audit_outcome(change.plan)
        if upload:  # the bundle must be there before any host learns of its release
            if host.bundles.registry and change.releases:
                await host.bundles.registry.push(upload.digest, upload.path)
            await host.bundles.install(upload.digest, upload.path)
            upload = None
        if await change.commit():
            return change.plan
    raise Busy("others keep changing the same chain")


def _reusable_bundles(call: Call) -> list[str]:
    """The bundles from which a deploy may take blobs.

    Only the tenant's own count, or a digest would be enough to get another tenant's files.
    """
    releases: list[Any] = []
    for name, chain in views.of_tenant(call.pool(), call.name("tenant")).items():
        releases += [chain["current"], chain["target"]]
        if name == call.chain:
            releases += chain["history"]
    return list(dict.fromkeys(release["digest"] for release in releases if release))


async def list_blobs(call: Call) -> Any:
    """List the digests of the blobs that a deploy of this chain to this host may leave out."""
    return await call.host.bundles.blobs_in(_reusable_bundles(call))


async def deploy(call: Call) -> Any:
    """Start a rollout of a bundle. The answer lists each chain that changes, with its revision."""
    name = call.chain
    files = call.host.bundles
    call.host.store.check_fresh()
    with files.scratch() as path:
        limit = transfers.max_upload(call)
        request = await transfers.receive_form(call, Deploy, "bundle", path, limit)
        if partial := request.partial:
            sources = _reusable_bundles(call)
            await files.complete(path, partial.digest, partial.left_out, sources, limit)
        bundle = await bundles.describe(path)
        bundle_name = f"{bundle['tenant']}/{bundle['name']}"
        if bundle_name != name:
            raise Problem(f"the bundle is of chain {bundle_name}, not {name}")
        needs = bundles.needs_of(bundle)
        call.caller.check_grants(needs)
        if unused := (request.secrets | request.file_secrets).keys() - needs["secrets"]:
            fix = "`edgectl inspect` lists them."
            raise Problem(f"the chain does not use the secret {shown(min(unused))}\n{fix}")
        policy = request.model_dump(
            exclude_none=True, exclude={"secrets", "file_secrets", "partial", "dry_run"}
        )

        def edit(change: Change) -> None:
            change.set_secrets(request.file_secrets, from_files=True)
            change.set_secrets(request.secrets)
            change.release(name, bundle["digest"], needs, policy)

        # Between its installation and the commit, no release protects the bundle from deletion.
        with files.holding(files.path(bundle["digest"])):
            upload = Upload(bundle["digest"], path)
            return await _apply(call, edit, dry_run=request.dry_run, upload=upload)


async def roll_back(call: Call) -> Any:
    """Stop a rollout, or start one of an earlier bundle with the current secrets."""
    request = await call.body(Rollback)

    def edit(change: Change) -> None:
        change.roll_back(call.chain, request.to)

    return await _apply(call, edit, dry_run=request.dry_run)


async def edit_secrets(call: Call) -> Any:
    """Change secrets together, and start a rollout of each chain that uses one of them."""
    request = await call.body(SecretsEdit)

    def edit(change: Change) -> None:
        change.remove_secrets(request.remove)
        change.set_secrets(request.set)

    return await _apply(call, edit, dry_run=request.dry_run)


async def list_secrets(call: Call) -> Any:
    """List a tenant's secrets, without their values."""
    pool = call.pool()
    tenant = call.name("tenant")
    users = chains_by_secret(pool, tenant)
    stored = sorted((call.host.store.get("secrets", tenant) or {}).items())

    def row(name: str, secret: Secret) -> dict[str, object]:
        value = call.host.vault.open(f"secret {tenant}/{name}", secret["sealed"])
        chains = users.get(name, [])
        expires = expiry.end_of(value)
        return {"name": name, "time": secret["time"], "chains": chains, "expires": expires}

    return await asyncio.to_thread(lambda: [row(name, secret) for name, secret in stored])


async def list_chains(call: Call) -> Any:
    """List the deployed chains, with their state on each host."""
    return views.summaries(call.pool(), call.caller.tenant)


async def show_chain(call: Call) -> Any:
    """Show a chain's hosts, settings and history."""
    name = call.chain
    after = call.request.query.get("after")
    await call.host.store.until(
        lambda: views.detail(call.pool(name), name)["tag"] != after, LONGEST_WAIT
    )
    return views.detail(call.pool(name), name)
