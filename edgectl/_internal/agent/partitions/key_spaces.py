"""Makes and reads each per-key chain's `KeySpace` record: its store's id and its session secret."""

import os

from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.records import KeySpace, Release
from edgectl._internal.agent.store.vault import Vault

KIND = "keyspaces"


def _purpose(chain: str) -> str:
    return f"the session secret of {chain}"


def seal_secret(vault: Vault, chain: str, secret: str) -> str:
    """The value for a `KeySpace`'s `secret`, given the secret in hexadecimal."""
    return vault.seal(_purpose(chain), secret)


def open_secret(vault: Vault, chain: str, key_space: KeySpace) -> str:
    secret: str = vault.open(_purpose(chain), key_space["secret"])
    return secret


def ensure(transaction: Transaction, vault: Vault, chain: str) -> KeySpace:
    """The chain's key space, which is made if there is none."""
    key_space: KeySpace | None = transaction.get(KIND, chain)
    if not key_space:
        secret = seal_secret(vault, chain, os.urandom(32).hex())
        key_space = KeySpace(store_id=os.urandom(8).hex(), secret=secret)
        transaction.put(KIND, chain, key_space)
    return key_space


def put_in_use(transaction: Transaction, chain: str, key_space: KeySpace, release: Release) -> None:
    """Notes where a new release keeps the data, which its owners count from now on."""
    changed = key_space.copy()
    changed.pop("kept", None)
    if "object_store" in release:
        changed["object_store"] = release["object_store"]
    if changed != key_space:
        transaction.put(KIND, chain, changed)


def of_tenant(store: Store, tenant: str | None) -> dict[str, KeySpace]:
    """The key spaces of a tenant's chains, by TENANT/NAME. The operator, as None, gets all."""
    prefix = "" if tenant is None else f"{tenant}/"
    return {name: it for name, it in store.values[KIND].items() if name.startswith(prefix)}
