"""Plans a deploy, a rollback or an edit of secrets, and commits it as one transaction.

A change concerns one tenant's chains and secrets. It only sets a chain's `target`: the leader then
rolls that release out.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from edgectl._internal.agent.acme import deploys as acme
from edgectl._internal.agent.api import call_warnings, views
from edgectl._internal.agent.api.grants import MAX_CHAINS
from edgectl._internal.agent.api.tokens import Caller
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.partitions import key_spaces, object_store
from edgectl._internal.agent.problems import Busy, Forbidden, NotFound, Problem, TooLarge
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.rollout.versions import Versions
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.records import (
    FORMAT,
    Chain,
    KeySpace,
    Needs,
    Policy,
    Release,
    Secret,
    newest_release,
    old_members,
)
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units
from edgectl._internal.credentials import acme_settings, secrets
from edgectl._internal.errors import shown, suggest

DEFAULT_POLICY = Policy(
    replicas=0, labels={}, batch=0, drain_ns=300 * units.SECOND, watch_ns=3 * units.SECOND
)
MAX_SECRETS = 512 << 10  # bytes of one tenant's secrets, as they are stored
_MAX_NEEDS = 32 << 10  # bytes, so that a chain with all its history fits one of etcd's requests
_SHORT_DIGEST = len("sha256:") + 12  # characters
_NEW_CHAIN = Chain(current=None, target=None, seats={}, history=[])


class Upload(NamedTuple):
    """A bundle that came with the request, and is not installed yet."""

    digest: str
    path: Path


class PlannedChain(TypedDict):
    chain: str
    revision: int
    changes: list[str]  # for people to read; empty if the chain stays as it is
    hosts: list[str]


class Plan(TypedDict):
    """What a change does, as the API answers it."""

    chains: list[PlannedChain]
    notes: list[str]


def _show_policy_value(key: str, value: Any) -> str:
    if key.endswith("_ns"):
        return units.show_duration(value)
    if key == "labels":
        return ",".join(f"{label}={text}" for label, text in sorted(value.items())) or "none"
    meaning_of_zero = {"replicas": "all", "batch": "a quarter"}
    return str(value or meaning_of_zero[key])


def chains_by_secret(pool: PoolView, tenant: str) -> dict[str, list[str]]:
    """For each of the tenant's secrets that is in use, the chains that use it."""
    found: dict[str, list[str]] = {}
    for name, chain in sorted(views.of_tenant(pool, tenant).items()):
        used: set[str] = set()
        for release in (chain["current"], chain["target"]):
            if release:
                used.update(release["needs"]["secrets"])
        for secret in used:
            found.setdefault(secret, []).append(name)
    return found


def _check_size(name: str, release: Release) -> None:
    for what, size, limit in (
        ("its claims and its secrets' names", len(json.dumps(release["needs"])), _MAX_NEEDS),
        ("its secrets", len(release["secrets"]), MAX_SECRETS // 2),
    ):
        if size > limit:
            raise TooLarge(f"chain {name}: {what} take over {units.show_size(limit)}")


class Change:
    """Collects edits, and describes them in `plan`. Nothing is written before `commit`.

    A chain's `name` is TENANT/NAME. The methods raise Problem if they refuse an edit.
    """

    def __init__(self, store: Store, vault: Vault, caller: Caller, tenant: str) -> None:
        self._transaction = Transaction(store)
        self._pool = PoolView.of(store)
        self._vault = vault
        self._caller = caller
        self._tenant = tenant
        self._secrets: dict[str, Secret] | None = None  # a working copy, made at its first use
        self._given_secrets: set[str] = set()  # the names that `set_secrets` was given
        self._are_secrets_edited = False
        self.releases: dict[str, Release] = {}  # those whose rollouts this starts, by chain
        self.plan = Plan(chains=[], notes=[])

    def _note(self, text: str) -> None:
        self.plan["notes"].append(text)

    def _add_to_plan(self, name: str, revision: int, changes: list[str], hosts: list[str]) -> None:
        planned = PlannedChain(chain=name, revision=revision, changes=changes, hosts=hosts)
        self.plan["chains"].append(planned)

    # ---- Secrets ----

    def _tenant_secrets(self) -> dict[str, Secret]:
        if self._secrets is None:
            self._secrets = dict(self._transaction.get("secrets", self._tenant) or {})
        return self._secrets

    def _secret_value(self, secret: str) -> str | None:
        if not (stored := self._tenant_secrets().get(secret)):
            return None
        value: str = self._vault.open(f"secret {self._tenant}/{secret}", stored["sealed"])
        return value

    def set_secrets(self, values: dict[str, str], *, from_files: bool = False) -> None:
        """Sets secrets. `from_files` says that they come from files that chain.yaml names.

        Such a file counts only if it has changed since the last deploy, so that deploying again
        does not undo a rotation by `edgectl secret set`.
        """
        self._given_secrets |= values.keys()
        for secret, value in sorted(values.items()):
            stored = self._tenant_secrets().get(secret)
            old_value = self._secret_value(secret)
            old_file = stored["file"] if stored else None
            file = self._vault.fingerprint(value) if from_files else old_file
            if from_files and file == old_file and value != old_value:
                self._note(
                    f"secret {secret}: stays as it was set, since its file is the same as before"
                )
            elif value != old_value or file != old_file:
                sealed = self._vault.seal(f"secret {self._tenant}/{secret}", value)
                self._tenant_secrets()[secret] = Secret(sealed=sealed, time=timestamp(), file=file)
                self._are_secrets_edited = True
                if value != old_value:
                    self._note(f"secret {secret}: {'changed' if old_value else 'new'}")
        if values and len(json.dumps(self._tenant_secrets())) > MAX_SECRETS:
            raise TooLarge(f"a tenant's secrets may take {units.show_size(MAX_SECRETS)} together")

    def remove_secrets(self, names: list[str]) -> None:
        users = chains_by_secret(self._pool, self._tenant)
        for secret in dict.fromkeys(names):  # each only once
            if self._tenant_secrets().pop(secret, None) is None:
                raise NotFound(f"tenant {self._tenant} has no secret {shown(secret)}")
            if secret in users:
                raise Problem(
                    f"secret {secret} is used by {', '.join(users[secret])}\nRemove those first."
                )
            self._are_secrets_edited = True
            self._note(f"secret {secret}: removed")

    @functools.cached_property  # since a transaction does not see its own writes
    def _acme_thumbprint(self) -> str:
        return acme.ensure_account(self._transaction, self._vault, self._tenant)

    def _secrets_for(self, name: str, needs: Needs) -> dict[str, str]:
        """The values that a chain needs. Makes the tenant's self-signed certificate on demand."""
        if secrets.LOCAL_KEY in needs["secrets"] and self._secret_value(secrets.LOCAL_KEY) is None:
            from edgectl._internal.credentials import certificates  # slow to import

            self.set_secrets(certificates.self_signed(needs["addresses"]))
            self._note(f"{name} has no certificate, so it uses a self-signed one")
        values = {}
        for secret in needs["secrets"]:
            value = self._secret_value(secret)
            if value is None:
                given = f"{secret}=FILE"
                fix = f"Store it with `edgectl secret set {given}`, or add --secret {given}."
                raise Problem(f"chain {name} needs the secret {shown(secret)}\n{fix}")
            values[secret] = value
        if "acme" in needs:
            values[acme_settings.THUMBPRINT] = self._acme_thumbprint
        return values

    # ---- Releases ----

    def _differences(self, name: str, before: Release | None, after: Release) -> list[str]:
        """Describes what `after` changes: the bundle, the secrets' values and the policy."""
        digest = after["digest"][:_SHORT_DIGEST]
        if before is None:
            return [f"new, with bundle {digest}"]
        found = []
        if before["digest"] != after["digest"]:
            found.append(f"bundle {before['digest'][:_SHORT_DIGEST]} -> {digest}")
        old_secrets = self._vault.open(f"a release of {name}", before["secrets"])
        new_secrets = self._vault.open(f"a release of {name}", after["secrets"])
        for secret, value in new_secrets.items():
            if secret in old_secrets and old_secrets[secret] != value:
                found.append(f"secret {secret}")
        old_store, new_store = before.get("object_store"), after.get("object_store")
        if old_store and new_store and old_store != new_store:
            found.append(f"object store {old_store} -> {new_store}")
        old_policy: dict[str, Any] = {**before["policy"]}
        for key, value in after["policy"].items():
            if old_policy[key] != value:
                old = _show_policy_value(key, old_policy[key])
                found.append(f"{key.removesuffix('_ns')} {old} -> {_show_policy_value(key, value)}")
        return found

    def _check_room_for_chain(self, name: str) -> None:
        if len(self._pool.chains) >= MAX_CHAINS:
            raise Problem(f"there are {MAX_CHAINS} chains already, which is the most")
        limit = self._caller.grants.get("chains", MAX_CHAINS)
        chains = views.of_tenant(self._pool, self._tenant).keys()
        kept = key_spaces.of_tenant(self._transaction.store, self._tenant).keys() - chains - {name}
        if self._caller.tenant and len(chains) + len(kept) >= limit:
            fix = "Remove one, or ask the operator for a token with a higher --chains."
            if kept:
                fix += f" A removed chain counts while its data is kept, as {min(kept)} does."
            raise Forbidden(f"tenant {self._tenant} may have {limit} chains\n{fix}")

    def _choose_hosts(self, name: str, chain: Chain, release: Release) -> list[str]:
        """The hosts that the leader would choose. Raises Problem, with reasons, if none can."""
        chosen = self._pool.choose(name, chain, release)
        if not chosen:
            hosts = sorted(self._pool.members)[:10]
            reasons = (f"{host}: {self._pool.obstacle(chain, release, host)}" for host in hosts)
            raise Problem("\n".join([f"no host can serve {name}", *reasons]))
        replicas = release["policy"]["replicas"]
        if len(chosen) < replicas:
            self._note(f"{name}: only {len(chosen)} of {replicas} hosts can be had")
        return chosen

    def _require_newest_format(self, name: str) -> None:
        """Refuses a host pool that has a member of release 0.1.0, and keeps any such host out."""
        if old := old_members(self._pool.members):
            cause = f"{name} is per-key, and host {old[0]} runs release 0.1.0, which has no keys"
            raise Problem(f"{cause}\nUpgrade that host first, or forget it.")
        if (pool := self._transaction.get("pool", "pool"))["format"] < FORMAT:
            self._transaction.put("pool", "pool", pool | {"format": FORMAT})

    def _share_keys(
        self, name: str, chain: Chain, release: Release, *, is_deploy: bool
    ) -> KeySpace:
        """Gives a per-key release in a host pool what its hosts must have in common."""
        self._require_newest_format(name)
        key_space = key_spaces.ensure(self._transaction, self._vault, name)
        # A host that has missed the deletion of the chain's data must load the chain anew.
        release["content"] = self._vault.fingerprint([release["content"], key_space["store_id"]])
        if "storage" not in release["needs"]:
            return key_space
        before = newest_release(chain)
        old_url = before.get("object_store") if before else None
        if old_url and not is_deploy:
            release["object_store"] = old_url
        elif hosts := self._pool.choose(name, chain, release):
            url = release["object_store"] = object_store.shared_url(name, hosts, self._pool.members)
            # The key space also knows of data that a removal, or a release without `storage`, kept.
            if (old_url or key_space.get("object_store", url)) != url:
                self._note(f"warning: {name} will have only the data that is in {url}")
        return key_space

    def release(
        self,
        name: str,
        digest: str,
        needs: Needs,
        policy: dict[str, Any],
        *,
        is_deploy: bool = True,
    ) -> None:
        """Starts a rollout of a bundle, with the tenant's present secrets.

        `policy` has only the keys that change. If the result equals the chain's newest release,
        nothing starts, unless that release is the current one and has failed on some host. Only a
        deploy can change the chain's object store.
        """
        chain: Chain | None = self._transaction.get("chains", name)
        if chain is None:
            self._check_room_for_chain(name)
            chain = _NEW_CHAIN
        before = newest_release(chain)
        values = self._secrets_for(name, needs)
        release = Release(
            id=os.urandom(8).hex(),
            revision=1 + max((entry["revision"] for entry in chain["history"]), default=0),
            digest=digest,
            secrets=self._vault.seal(f"a release of {name}", values),
            content=self._vault.fingerprint([digest, values]),
            needs=needs,
            policy=cast(Policy, (before["policy"] if before else DEFAULT_POLICY) | policy),
            time=timestamp(),
            by=self._caller.name,
        )
        _check_size(name, release)
        if "per_key" in needs and self._transaction.store.is_shared:
            key_space = self._share_keys(name, chain, release, is_deploy=is_deploy)
            key_spaces.put_in_use(self._transaction, name, key_space, release)
        elif "per_key" in needs:
            key_spaces.ensure(self._transaction, self._vault, name)
        request = needs.get("acme")
        if request and (note := acme.hasten(self._transaction, self._tenant, request["domains"])):
            self._note(f"{name}: {note}")
        changes = self._differences(name, before, release)
        if before and not changes:
            reports = {host: self._pool.report(name, host, before) for host in chain["seats"]}
            failed = [host for host, report in reports.items() if report and report["error"]]
            if chain["target"] or not failed:
                self._add_to_plan(name, before["revision"], [], sorted(chain["seats"]))
                return
            changes = [f"another try on {', '.join(failed)}"]
        if chain["target"]:
            raise Busy(f"revision {chain['target']['revision']} of {name} is still rolling out")
        hosts = self._choose_hosts(name, chain, release)
        self._add_to_plan(name, release["revision"], changes, hosts)
        for warning in call_warnings.of_release(self._pool, name, needs, hosts):
            self._note(f"warning: {warning}")
        closed = [host for host in hosts if not self._pool.members[host]["url"]]
        if closed and "per_key" in needs and len(self._pool.members) > 1:
            cause = f"host {min(closed)} has no `api` that other hosts can reach"
            self._note(f"warning: {cause}, so they cannot manage its keys of {name}, or log in")
        self._transaction.put("chains", name, {**chain, "target": release})
        self.releases[name] = release

    def roll_back(self, name: str, to: int | None) -> None:
        """Stops the rollout that is under way, or rolls out the bundle of revision `to`.

        Without `to`, that is the bundle that was live before the current one.
        """
        chain: Chain | None = self._transaction.get("chains", name)
        if chain is None:
            raise NotFound(f"there is no chain {name}")
        current = chain["current"]
        target = chain["target"]
        if current and target and to in (None, current["revision"]):
            stopped = self._pool.with_outcome(chain, target, "as it was rolled back")
            self._transaction.put("chains", name, stopped)
            stop = f"the rollout of revision {target['revision']} stops"
            self._add_to_plan(name, current["revision"], [stop], sorted(chain["seats"]))
            return
        succeeded = [entry for entry in chain["history"] if not entry["error"]]
        if to:
            found = next((entry for entry in succeeded if entry["revision"] == to), None)
        else:  # the last entry is the current release
            found = succeeded[-2] if len(succeeded) >= 2 else None
        if not found:
            what = f"no revision {to} that was live and is kept" if to else "no earlier bundle"
            raise Problem(f"{name} has {what}\n`edgectl status {name}` shows its history.")
        self._caller.check_grants(found["needs"])
        self.release(name, found["digest"], found["needs"], {}, is_deploy=False)

    def release_users_of_secrets(self) -> None:
        """Calls `release` for each other chain that uses a secret which was set.

        That includes a secret that was set to the value it had, since the rollout of that value may
        have failed.
        """
        if not self._given_secrets:
            return
        users = chains_by_secret(self._pool, self._tenant)
        planned = {each["chain"] for each in self.plan["chains"]}
        if not planned:
            for secret in sorted(self._given_secrets - users.keys()):
                hint = suggest(secret, sorted(users)[:20]) if users else ""
                self._note(f"no chain uses {secret} yet. {hint}".strip())
        affected = {name for secret in self._given_secrets for name in users.get(secret, [])}
        for name in sorted(affected - planned):
            if release := newest_release(self._pool.chains[name]):
                self.release(name, release["digest"], release["needs"], {}, is_deploy=False)

    async def try_out(self, versions: Versions, host: str, upload: Upload | None) -> None:
        """Test-loads each new release that `host` would serve, to catch most mistakes early."""
        for planned in self.plan["chains"]:
            if (release := self.releases.get(planned["chain"])) and host in planned["hosts"]:
                path = upload.path if upload and upload.digest == release["digest"] else None
                await versions.try_load(planned["chain"], release, upload=path)

    async def commit(self) -> bool:
        """Writes the change. Returns False if another change came between."""
        # A release that only reads the secrets writes them back too. A rotation that runs at the
        # same time then conflicts and is retried, so it cannot miss this release's chain.
        if self._secrets is not None and (self._are_secrets_edited or self.releases):
            self._transaction.put("secrets", self._tenant, self._secrets or None)
        return await self._transaction.commit()
