"""Finds the `chain://` backends whose calls are bound to fail, for `run` and `deploy` to warn of.

They are only warnings, since chains are deployed one at a time and in any order.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple


class Role(NamedTuple):
    """A chain's part in calls between chains."""

    callees: Mapping[str, bool]  # by a chain's name: whether a route gives that chain a key
    keyless_callees: Collection[str]  # the chains that a route or a proxy names no key for
    is_per_key: bool
    takes_calls: bool


def _backend_uses(manifest: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """The backend of each route and proxy, and whether that route has a key."""
    stages = (stage for group in manifest["groups"] for stage in group["stages"])
    for stage in (stage for stage in stages if stage["built_in"]):
        settings = stage["settings"]
        if stage["name"] == "route":
            keyed = {key[1] for name in settings if (key := re.match(r"([0-9]+)\.key\b", name))}
            for name, backend in settings.items():
                if route := re.fullmatch(r"([0-9]+)\.backend", name):
                    yield backend, route[1] in keyed
        elif stage["name"] == "proxy":
            for name, backend in settings.items():
                if name.partition(".")[0] in ("backend", "sni"):
                    yield backend, False


def keyless_callees_of(manifest: dict[str, Any]) -> list[str]:
    """The value for `Role.keyless_callees`."""
    keyless = {backend for backend, is_keyed in _backend_uses(manifest) if not is_keyed}
    backends = manifest["backends"].items()
    return sorted({it["chain"] for name, it in backends if name in keyless and it.get("chain")})


def callees_of(manifest: dict[str, Any]) -> dict[str, bool]:
    """The value for `Role.callees`. `manifest` is from `daemon.describe`."""
    keyed_backends = {backend for backend, is_keyed in _backend_uses(manifest) if is_keyed}
    callees: dict[str, bool] = {}
    for name, backend in manifest["backends"].items():
        if callee := backend.get("chain"):
            callees[callee] = callees.get(callee, False) or name in keyed_backends
    return callees


def is_internal(chain: Mapping[str, Any]) -> bool:
    """Whether only other chains reach the chain, given its manifest, status or needs."""
    return not chain["listen"] and not chain["matches"]


def takes_calls(chain: Mapping[str, Any]) -> bool:
    return is_internal(chain) or any(word.startswith("tcp/") for word in chain["listen"])


def role_of(manifest: dict[str, Any]) -> Role:
    is_per_key = manifest["instance"] == "per-key"
    keyless = keyless_callees_of(manifest)
    return Role(callees_of(manifest), keyless, is_per_key, takes_calls(manifest))


def callee_name(caller: str, callee: str) -> str:
    """The callee's TENANT/NAME, given the caller's."""
    return f"{caller.partition('/')[0]}/{callee}"


def warnings(roles: Mapping[str, Role], *, absent: str, about: str | None = None) -> Iterator[str]:
    """Describes each call that cannot work. `roles` has the chains by TENANT/NAME.

    `absent` says that a callee is not among them. With `about`, only that chain's calls and its
    callers' calls to it count.
    """
    for caller, role in sorted(roles.items()):
        for short_name, is_keyed in sorted(role.callees.items()):
            callee = callee_name(caller, short_name)
            if about not in (None, caller, callee):
                continue
            call = f"{caller} calls chain://{short_name}"
            if callee not in roles:
                yield f"{call}, which {absent}, so those calls fail"
            elif not roles[callee].takes_calls:
                yield f"{call}, which takes no TCP connections, so those calls fail"
            elif is_keyed and not roles[callee].is_per_key:
                yield (
                    f"{call} with a key, but {short_name} lacks `instance: per-key`, "
                    "so it ignores the key"
                )
            # A per-key caller passes its own key on.
            elif (
                roles[callee].is_per_key
                and short_name in role.keyless_callees
                and not role.is_per_key
            ):
                yield (
                    f"{call} without a key, but {short_name} has `instance: per-key`, "
                    "so those calls fail: use a route that has `key`"
                )
