"""The records with which a host pool manages the keys of per-key chains. All are of format 2.

| Kind | Name | Value |
| --- | --- | --- |
| logouts | TENANT/NAME/STORE-ID/BUCKET | Unix times of logouts, by the key's hexadecimal id |
| logouts-applied | HOST | A revision; see partitions/logouts.py. While the host's lease lasts. |
| adoptions | TENANT/NAME/STORE-ID/ACCOUNT-HASH | `Adoption` |
| copy-locks | TENANT/NAME | `CopyLock` |
| purges | STORE-ID | `Purge` |
| usage | TENANT/HOST | What the host's partitions take of the quota, while its lease lasts |

A record with a STORE-ID in the middle of its name is void once the chain's `KeySpace` has another.
"""

import hashlib
from typing import TypedDict

LOGOUTS = "logouts"
LOGOUTS_APPLIED = "logouts-applied"
ADOPTIONS = "adoptions"
COPY_LOCKS = "copy-locks"
PURGES = "purges"
USAGE = "usage"


class Adoption(TypedDict):
    """A session's data on its way to an account."""

    id: str  # random
    session: str  # its key, with all digits
    account: str  # its name
    is_adopted: bool | None  # None until the account's owner has decided


class CopyLock(TypedDict):
    """A host is backing up or restoring the chain, and no adoption may begin."""

    id: str  # random
    host: str


class Purge(TypedDict):
    """The objects of a deleted key space may still be in the object store."""

    chain: str  # as TENANT/NAME
    object_store: str  # a `pool.storage.url`


def prefix_of(chain: str, store_id: str) -> str:
    """How the names of a key space's logouts and adoptions start."""
    return f"{chain}/{store_id}/"


def store_of(name: str) -> tuple[str, str]:
    """The chain and the store's id, from a name that has that prefix."""
    chain, store_id, _ = name.rsplit("/", 2)
    return chain, store_id


def adoption_name(chain: str, store_id: str, account: str) -> str:
    return prefix_of(chain, store_id) + hashlib.sha256(account.encode()).hexdigest()[:32]
