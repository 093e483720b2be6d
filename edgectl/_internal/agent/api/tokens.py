"""Makes and checks the API's bearer tokens, which say who is asking.

A user's token is `edgectl_ID_SECRET`, and the store has its hash. A host that forwards a request
sends `host_` and the caller's identity, sealed with the key that the host pool shares.
"""

import hashlib
import hmac
import os
import re
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgectl._internal.agent.api.grants import Grants, lacking
from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.problems import Forbidden, Problem, Unauthorized, Unavailable
from edgectl._internal.agent.store.desired_state import Store
from edgectl._internal.agent.store.records import Needs, Token
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.errors import shown

_METRICS = "/v1/metrics"
_FORWARDING_PREFIX = "host_"
# The life of a forwarding token, which is also how far hosts' clocks may differ.
_FORWARDING_SECONDS = 60


@dataclass(frozen=True)
class Caller:
    """Who made a request. Each check raises Forbidden if it fails; the operator passes all."""

    name: str  # for the audit log and a chain's history
    tenant: str | None  # None is the operator
    grants: dict[str, Any]
    is_forwarded: bool = False  # whether another host asks on the caller's behalf

    def check_forwarded(self) -> None:
        if not self.is_forwarded:
            raise Forbidden("only another host of the pool may do this")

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


LOCAL = Caller("local", None, {})  # whoever can reach the host's Unix socket


class MintedToken(NamedTuple):
    id: str
    text: str  # what the user sends; it cannot be recovered from the record
    record: Token


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def mint(
    *,
    tenant: str | None,
    seconds: float,
    grants: Grants,
    only_metrics: bool,
    note: str,
    only_bind: str | None = None,
) -> MintedToken:
    """Makes a token that lasts for `seconds`. The caller stores its record."""
    token_id = os.urandom(6).hex()
    text = f"edgectl_{token_id}_{os.urandom(24).hex()}"
    record = Token(
        hash=_hash(text),
        tenant=tenant,
        expires=time.time() + seconds,
        grants=grants.model_dump() if tenant else {},
        note=note,
        only_metrics=only_metrics,
    )
    if only_bind:
        record |= {"only_bind": f"{tenant}/{only_bind}", "only_metrics": True, "grants": {}}
    return MintedToken(token_id, text, record)


def forwarding_token(vault: Vault, caller: Caller, host: str) -> str:
    """A token with which this host asks `host` on the caller's behalf. It carries no grants."""
    claims = [time.time(), caller.name, caller.tenant]
    return _FORWARDING_PREFIX + vault.seal(f"a request to {host}", claims)


def _check_scope(token: Token, path: str) -> None:
    """Raises Forbidden if the token is for one purpose, and a request for `path` has another."""
    if chain := token.get("only_bind"):
        routes = (f"/v1/chains/{chain}/instances/{action}" for action in ("bind", "logout"))
        if path not in ("/v1/self", *routes):
            raise Forbidden(f"this token is only for binding the sessions of {chain}")
    elif token["only_metrics"] and path != _METRICS:
        raise Forbidden(f"this token is only for {_METRICS}")


def authenticate(store: Store, vault: Vault, host: str, header: str, path: str) -> Caller:
    """Finds the caller from the Authorization header of a request for `path` on the host `host`.

    A host that is out of touch with its store could miss a revocation. It then takes no user's
    token, except for the metrics, which are needed most at such a time.
    """
    scheme, _, text = header.partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthorized("this needs a token\nSend it as `Authorization: Bearer TOKEN`.")
    unknown = Unauthorized("this token is not known, or has been revoked")
    if text.startswith(_FORWARDING_PREFIX):
        sealed = text.removeprefix(_FORWARDING_PREFIX)
        try:
            made_at, name, tenant = vault.open(f"a request to {host}", sealed)
        except Problem:
            raise unknown from None
        if abs(time.time() - made_at) > _FORWARDING_SECONDS:
            raise Unauthorized("the hosts' clocks are more than a minute apart")
        return Caller(name, tenant, Grants(chains=0).model_dump(), is_forwarded=True)
    if not (found := re.fullmatch(r"edgectl_([0-9a-f]+)_[0-9a-f]+", text)):
        raise unknown
    token_id = found[1]
    token: Token | None = store.get("tokens", token_id)
    if store.problem and not (path == _METRICS and token):
        fix = "Try another host, or `--host local` on this one."
        raise Unavailable(
            f"this host is out of touch with its pool, so it cannot check a token\n{fix}"
        )
    if not token or not hmac.compare_digest(token["hash"], _hash(text)):
        raise unknown
    if time.time() >= token["expires"]:
        raise Unauthorized(f"this token expired at {timestamp(token['expires'])}")
    _check_scope(token, path)
    return Caller(f"token {token_id}", token["tenant"], token["grants"])
