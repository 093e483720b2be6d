"""API tokens, which say who is asking."""

import hashlib
import hmac
import os
import re
import time
from dataclasses import dataclass
from typing import Any

from edgectl._internal.agent.api.grants import Grants, lacking
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.problems import Forbidden, Problem, Unauthorized, Unavailable
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import Needs, Token
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.errors import shown

_PASSED_ON_SECONDS = 60  # which is also how far hosts' clocks may differ


@dataclass(frozen=True)
class Caller:
    name: str
    tenant: str | None  # None is the operator
    grants: dict[str, Any]

    def check_operator(self) -> None:
        if self.tenant is not None:
            raise Forbidden("only the operator may do this")

    def check_tenant(self, tenant: str) -> None:
        if self.tenant not in (None, tenant):
            fix = f"For a chain of its own, write `tenant: {self.tenant}` in chain.yaml."
            raise Forbidden(f"this token is for tenant {self.tenant}, not {shown(tenant)}\n{fix}")

    def check_grants(self, needs: Needs) -> None:
        if self.tenant is not None and (options := lacking(self.grants, needs)):
            fix = f"Change the chain, or ask the operator for a token with {' '.join(options[:20])}"
            raise Forbidden(f"the chain claims more than tenant {self.tenant} was granted\n{fix}")


LOCAL = Caller("local", None, {})


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def mint(
    only_metrics: bool, tenant: str | None, seconds: float, grants: Grants, note: str
) -> tuple[str, str, Token]:
    """Its id, its text and its record, from which the text cannot be had."""
    name = os.urandom(6).hex()
    text, expires = f"edgectl_{name}_{os.urandom(24).hex()}", time.time() + seconds
    granted = grants.model_dump() if tenant else {}
    return (
        name,
        text,
        Token(
            hash=_hash(text),
            tenant=tenant,
            expires=expires,
            grants=granted,
            note=note,
            only_metrics=only_metrics,
        ),
    )


def pass_on(vault: Vault, caller: Caller, host: str) -> str:
    """A token with which this host asks another for the caller."""
    return "host_" + vault.seal(f"a request to {host}", [time.time(), caller.name, caller.tenant])


def authenticate(store: Store, vault: Vault, host: str, header: str, for_metrics: bool) -> Caller:
    """Out of touch with its pool, a host could miss a revocation, so it takes no token; except for
    the metrics, which are needed most then.
    """
    scheme, _, text = header.partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthorized("this needs a token\nSend it as `Authorization: Bearer TOKEN`.")
    unknown = Unauthorized("this token is not known, or has been revoked")
    if text.startswith("host_"):
        try:
            made, name, tenant = vault.open(f"a request to {host}", text[5:])
        except Problem:
            raise unknown from None
        if abs(time.time() - made) > _PASSED_ON_SECONDS:
            raise Unauthorized("the hosts' clocks are more than a minute apart")
        return Caller(name, tenant, Grants(chains=0).model_dump())
    if not (found := re.fullmatch(r"edgectl_([0-9a-f]+)_[0-9a-f]+", text)):
        raise unknown
    token: Token | None = store.get("tokens", found[1])
    if store.problem and not (for_metrics and token):
        fix = "Try another host, or `--host local` on this one."
        raise Unavailable(
            f"this host is out of touch with its pool, so it cannot check a token\n{fix}"
        )
    if not token or not hmac.compare_digest(token["hash"], _hash(text)):
        raise unknown
    if time.time() >= token["expires"]:
        raise Unauthorized(f"this token expired at {timestamp(token['expires'])}")
    if token["only_metrics"] and not for_metrics:
        raise Forbidden("this token is only for /v1/metrics")
    return Caller(f"token {found[1]}", token["tenant"], token["grants"])
