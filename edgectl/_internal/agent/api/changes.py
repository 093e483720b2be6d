"""A deploy, a rollback or new secrets: all that it changes of one tenant's, in one transaction."""

import json
import os
from pathlib import Path
from typing import Any, cast

from edgectl._internal.agent.api import views
from edgectl._internal.agent.api.grants import MAX_CHAINS
from edgectl._internal.agent.api.tokens import Caller
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.problems import Busy, Forbidden, NotFound, Problem, TooLarge
from edgectl._internal.agent.rollout.planner import PoolView
from edgectl._internal.agent.rollout.versions import Versions
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.records import (
    Chain,
    Needs,
    Policy,
    Release,
    Secret,
    newest_release,
)
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.config import units
from edgectl._internal.credentials import secrets
from edgectl._internal.errors import shown, suggest

FIRST_POLICY = Policy(
    replicas=0, labels={}, batch=0, drain_ns=300 * units.SECOND, watch_ns=3 * units.SECOND
)
MAX_SECRETS = 512 << 10  # of one tenant, as they are stored
_MAX_NEEDS = 32 << 10  # so that a chain with all its history fits one of etcd's requests
_NEW = Chain(current=None, target=None, seats={}, history=[])


def _shown(key: str, value: Any) -> str:
    if key.endswith("_ns"):
        return units.show_duration(value)
    if key == "labels":
        return ",".join(map("=".join, sorted(value.items()))) or "none"
    return str(value or {"replicas": "all", "batch": "a quarter"}[key])


def users(pool: PoolView, tenant: str) -> dict[str, list[str]]:
    """For each secret, the chains that use it."""
    found: dict[str, list[str]] = {}
    for name, chain in sorted(views.of_tenant(pool, tenant).items()):
        releases = (it for it in (chain["current"], chain["target"]) if it)
        for secret in {each for it in releases for each in it["needs"]["secrets"]}:
            found.setdefault(secret, []).append(name)
    return found


class Change:
    """Nothing is written before `commit`."""

    def __init__(self, store: Store, vault: Vault, caller: Caller, tenant: str) -> None:
        self._transaction, self._pool = Transaction(store), PoolView.of(store)
        self._vault, self._caller, self._tenant = vault, caller, tenant
        self._secrets: dict[str, Secret] | None = None
        self._named: set[str] = set()
        self._is_edited = False
        self.releases: dict[str, Release] = {}  # the new ones
        self.plan: dict[str, Any] = {"chains": [], "notes": []}

    def _stored(self) -> dict[str, Secret]:
        """Using them counts as changing them, so that a rotation cannot miss a new chain."""
        if self._secrets is None:
            self._secrets = dict(self._transaction.get("secrets", self._tenant) or {})
        return self._secrets

    def _value(self, name: str) -> str | None:
        stored = self._stored().get(name)
        return (
            self._vault.open(f"secret {self._tenant}/{name}", stored["sealed"]) if stored else None
        )

    def set_secrets(self, values: dict[str, str], *, from_files: bool = False) -> None:
        """A file in chain.yaml that has not changed does not undo a rotation."""
        self._named |= values.keys()
        for name, value in sorted(values.items()):
            stored, before = self._stored().get(name), self._value(name)
            known = stored["file"] if stored else None
            file = self._vault.fingerprint(value) if from_files else known
            if from_files and file == known and before != value:
                self.plan["notes"].append(
                    f"secret {name}: stays as it was set, since its file is the same as before"
                )
            elif (before, known) != (value, file):
                sealed = self._vault.seal(f"secret {self._tenant}/{name}", value)
                self._stored()[name] = {"sealed": sealed, "time": timestamp(), "file": file}
                self._is_edited = True
                self.plan["notes"] += [f"secret {name}: {'changed' if before else 'new'}"] * (
                    before != value
                )
        if values and len(json.dumps(self._stored())) > MAX_SECRETS:
            raise TooLarge(f"a tenant's secrets may take {units.show_size(MAX_SECRETS)} together")

    def remove_secrets(self, names: list[str]) -> None:
        used = users(self._pool, self._tenant)
        for name in dict.fromkeys(names):
            if self._stored().pop(name, None) is None:
                raise NotFound(f"tenant {self._tenant} has no secret {shown(name)}")
            if name in used:
                raise Problem(
                    f"secret {name} is used by {', '.join(used[name])}\nRemove those first."
                )
            self._is_edited = True
            self.plan["notes"].append(f"secret {name}: removed")

    def _values(self, name: str, needs: Needs) -> dict[str, str | None]:
        if secrets.LOCAL_KEY in needs["secrets"] and self._value(secrets.LOCAL_KEY) is None:
            from edgectl._internal.credentials import certificates  # slow to import

            self.set_secrets(certificates.self_signed(needs["addresses"]))
            self.plan["notes"].append(f"{name} has no certificate, so it uses a self-signed one")
        values = {secret: self._value(secret) for secret in needs["secrets"]}
        for secret in (secret for secret, value in values.items() if value is None):
            fix = (
                f"Store it with `edgectl secret set {secret}=FILE`, or add --secret {secret}=FILE."
            )
            raise Problem(f"chain {name} needs the secret {shown(secret)}\n{fix}")
        return values

    def _differences(self, name: str, before: Release | None, after: Release) -> list[str]:
        if before is None:
            return [f"new, with bundle {after['digest'][:19]}"]
        found = [f"bundle {before['digest'][:19]} -> {after['digest'][:19]}"] * (
            before["digest"] != after["digest"]
        )
        old, new = (
            self._vault.open(f"a release of {name}", it["secrets"]) for it in (before, after)
        )
        found += [f"secret {it}" for it in new if old.get(it, new[it]) != new[it]]
        was: dict[str, Any] = {**before["policy"]}
        for key, value in after["policy"].items():
            if was[key] != value:
                found.append(
                    f"{key.removesuffix('_ns')} {_shown(key, was[key])} -> {_shown(key, value)}"
                )
        return found

    def _check_count(self) -> None:
        if len(self._pool.chains) >= MAX_CHAINS:
            raise Problem(f"there are {MAX_CHAINS} chains already, which is the most")
        most = self._caller.grants.get("chains", MAX_CHAINS)
        if self._caller.tenant and len(views.of_tenant(self._pool, self._tenant)) >= most:
            fix = "Remove one, or ask the operator for a token with a higher --chains."
            raise Forbidden(f"tenant {self._tenant} may have {most} chains\n{fix}")

    def _check_hosts(self, name: str, chain: Chain, release: Release) -> list[str]:
        if chosen := self._pool.choose(name, chain, release):
            if len(chosen) < (replicas := release["policy"]["replicas"]):
                self.plan["notes"].append(
                    f"{name}: only {len(chosen)} of {replicas} hosts can be had"
                )
            return chosen
        hosts = sorted(self._pool.members)[:10]
        reasons = (f"{host}: {self._pool.obstacle(chain, release, host)}" for host in hosts)
        raise Problem("\n".join([f"no host can serve {name}", *reasons]))

    def _enter(self, name: str, revision: int, changes: list[str], hosts: list[str]) -> None:
        self.plan["chains"].append(
            {"chain": name, "revision": revision, "changes": changes, "hosts": hosts}
        )

    def release(self, name: str, digest: str, needs: Needs, policy: dict[str, Any]) -> None:
        """Starts a rollout, unless that is what the chain has or is getting."""
        if (chain := self._transaction.get("chains", name)) is None:
            self._check_count()
        chain = cast(Chain, chain or _NEW)
        before, values = newest_release(chain), self._values(name, needs)
        release = Release(
            id=os.urandom(8).hex(),
            revision=1 + max((it["revision"] for it in chain["history"]), default=0),
            digest=digest,
            secrets=self._vault.seal(f"a release of {name}", values),
            content=self._vault.fingerprint([digest, values]),
            needs=needs,
            policy=cast(Policy, (before["policy"] if before else FIRST_POLICY) | policy),
            time=timestamp(),
            by=self._caller.name,
        )
        for what, size, most in (
            ("its claims and its secrets' names", len(json.dumps(needs)), _MAX_NEEDS),
            ("its secrets", len(release["secrets"]), MAX_SECRETS // 2),
        ):
            if size > most:
                raise TooLarge(f"chain {name}: {what} take over {units.show_size(most)}")
        changes = self._differences(name, before, release)
        if before and not changes:
            reports = {host: self._pool.report(name, host, before) for host in chain["seats"]}
            failed = [host for host, it in reports.items() if it and it["error"]]
            if chain["target"] or not failed:
                return self._enter(name, before["revision"], [], sorted(chain["seats"]))
            changes = [f"another try on {', '.join(failed)}"]
        if chain["target"]:
            raise Busy(f"revision {chain['target']['revision']} of {name} is still rolling out")
        self._enter(name, release["revision"], changes, self._check_hosts(name, chain, release))
        self._transaction.put("chains", name, {**chain, "target": release})
        self.releases[name] = release

    def roll_back(self, name: str, to: int | None) -> None:
        chain: Chain | None = self._transaction.get("chains", name)
        if chain is None:
            raise NotFound(f"there is no chain {name}")
        current, target = chain["current"], chain["target"]
        if current and target and to in (None, current["revision"]):
            self._transaction.put(
                "chains", name, self._pool.with_outcome(chain, target, "as it was rolled back")
            )
            stop = f"the rollout of revision {target['revision']} stops"
            return self._enter(name, current["revision"], [stop], sorted(chain["seats"]))
        good = [it for it in chain["history"] if not it["error"]]
        found = [it for it in good if it["revision"] == to] if to else good[-2:-1]
        if not found:
            what = f"no revision {to} that was live and is kept" if to else "no earlier bundle"
            raise Problem(f"{name} has {what}\n`edgectl status {name}` shows its history.")
        self._caller.check_grants(found[0]["needs"])
        self.release(name, found[0]["digest"], found[0]["needs"], {})

    def roll_users(self) -> None:
        """Of the secrets that were set, also to what they were, since a rollout may have failed."""
        used = users(self._pool, self._tenant) if self._named else {}
        planned = {it["chain"] for it in self.plan["chains"]}
        for secret in sorted(self._named - used.keys()) if not planned else []:
            hint = suggest(secret, sorted(used)[:20]) if used else ""
            self.plan["notes"].append(f"no chain uses {secret} yet. {hint}".strip())
        for name in sorted({it for secret in self._named for it in used.get(secret, [])} - planned):
            if release := newest_release(self._pool.chains[name]):
                self.release(name, release["digest"], release["needs"], {})

    async def try_out(self, versions: Versions, host: str, upload: tuple[str, Path] | None) -> None:
        """Runs the inits that this host would, so that most mistakes change nothing."""
        for planned in self.plan["chains"]:
            if (release := self.releases.get(planned["chain"])) and host in planned["hosts"]:
                path = upload[1] if upload and upload[0] == release["digest"] else None
                await versions.load(planned["chain"], release, is_trial=True, upload=path)

    async def commit(self) -> bool:
        """Returns False if another change came between."""
        if self._secrets is not None and (self._is_edited or self.releases):
            self._transaction.put("secrets", self._tenant, self._secrets or None)
        return await self._transaction.commit()
