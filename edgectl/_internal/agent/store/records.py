"""The store's records, as JSON. A change to their formats needs a new FORMAT, and a migration.

| Kind | Name | Value |
| --- | --- | --- |
| pool | pool | `HostPool` |
| chains | TENANT/NAME | `Chain` |
| subscribers | TENANT/NAME | A list of `Segment`. In format 1, the packed list of subscribers. |
| subscriber-parts | TENANT/NAME/ID-NUMBER | A packed map of subscribers, by name |
| keyspaces | TENANT/NAME | `KeySpace` |
| partitions | TENANT/NAME | `PartitionTable`, only in a host pool |
| secrets | TENANT | A map of `Secret`, by name |
| tokens | ID | `Token` |
| members | HOST | `Member` |
| hosts | HOST | `Presence`, while the host's lease lasts |
| reports | TENANT/NAME/HOST | `Report`, while the host's lease lasts |
| drains | HOST | `DrainReport`, while the host's lease lasts |

acme_records.py has two more kinds, for certificates, and key_records.py those for managing keys.

Packed means JSON under zlib and base64. Format 2 adds segments, per-key chains and `drains` to
format 1, and its readers accept both.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from edgectl._internal.credentials import acme_settings

FORMAT = 2

# How a host gets traffic: from the kernel's sockets, on one interface, or between two.
Mode = Literal["sockets", "endpoint", "middlebox"]


class HostPool(TypedDict):
    """Identifies the host pool that the store belongs to."""

    format: int
    id: str  # random
    key: str  # a fingerprint of the key that seals the secrets


class Policy(TypedDict):
    """Where and how a release is rolled out."""

    replicas: int  # how many hosts serve it; 0 is every host that fits
    labels: dict[str, str]  # a host must have all of these
    batch: int  # how many hosts update at once; 0 is a quarter of the hosts
    drain_ns: int  # how long clients may stay on the previous version
    watch_ns: int  # how long each host watches the new version for crashes and 5xx


class Needs(TypedDict):
    """What a bundle needs of a host, and what a tenant must be granted to deploy it."""

    platforms: list[str]  # for which every group has an image
    isolation: str
    memory: dict[str, int]  # by isolation: the bytes that its warm pool takes at least
    modes: list[str]  # each `Mode` in which it can run
    listen: list[str]
    addresses: list[str]
    matches: list[list[str]]  # for each entry of the chain's `match`, its client prefixes
    backends: list[str]
    secrets: list[str]  # their names, except for those that `acme` supplies
    acme: NotRequired[acme_settings.Request]
    callees: NotRequired[dict[str, bool]]  # as `chain_calls.Role` has them
    keyless_callees: NotRequired[list[str]]  # likewise
    per_key: NotRequired[Literal[True]]
    # These are only for a per-key chain, which has both lifetimes.
    storage: NotRequired[int]
    session_lifetime_ns: NotRequired[int]
    new_session_lifetime_ns: NotRequired[int]


class KeySpace(TypedDict):
    """Made by a chain's first per-key release. It outlasts the chain for as long as data is kept.

    A standalone host uses none of the fields, since the chain's store there has its own secret.
    """

    store_id: str  # random; it names the chain's objects in the object store
    secret: str  # that signs the sessions' cookies: 32 bytes in hexadecimal, sealed
    object_store: NotRequired[str]  # the `pool.storage.url` of its latest release with `storage`
    kept: NotRequired[int]  # while no release is per-key: what the data takes of the tenant's quota
    restoring: NotRequired[str]  # the SHA-256 of a backup that is only partly restored


class PartitionTable(TypedDict):
    """Which host owns each partition of a chain's keys. partitions/table.py reads and writes it."""

    store_id: str  # the table is void unless the chain's `KeySpace` has the same
    holders: list[list[str]]  # each is a host's name and a term, as in its `Presence`
    # For each partition: the epoch; then the owner, if any; then the next owner, during a move.
    # Owners are indices into `holders`.
    entries: list[list[int]]


class Issued(TypedDict):
    """A certificate from ACME, with its key."""

    id: str  # random
    record: str  # the name of the `certificates` record that it was ordered for
    sealed: str  # both in PEM, by the names of their secrets
    directory: str  # of its certificate authority
    issuer: str
    received: float  # a Unix time
    expires: float  # likewise


class Release(TypedDict):
    """One revision of a chain: a bundle, with the secrets and the policy of its deploy."""

    id: str  # random, since a chain that is removed and deployed again reuses revision numbers
    revision: int
    digest: str  # of the bundle
    secrets: str  # their values, sealed
    content: str  # a fingerprint of all that is loaded; if it is the same, nothing restarts
    needs: Needs
    policy: Policy
    time: str
    by: str  # who deployed it
    object_store: NotRequired[str]  # in a host pool, with `storage`: its hosts' `pool.storage.url`
    certificate: NotRequired[Issued]  # only in a host's own copy; see `with_certificate`


class HistoryEntry(TypedDict):
    """A release whose rollout has ended."""

    revision: int
    digest: str
    needs: Needs
    time: str
    by: str
    error: str | None  # why the rollout failed, if it did


class Chain(TypedDict):
    current: Release | None  # the latest release whose rollout was completed
    target: Release | None  # the release that is being rolled out
    seats: dict[str, int]  # the placements: by host, the revision that it is to serve
    history: list[HistoryEntry]  # the oldest first


class Segment(TypedDict):
    """A batch of changes to a chain's subscribers; see subscriber_records.py."""

    id: str  # random
    parts: int  # how many `subscriber-parts` records hold it
    size: int  # in bytes of JSON


class Secret(TypedDict):
    sealed: str
    time: str
    file: str | None  # the fingerprint, at the last deploy, of the file that chain.yaml names


class Token(TypedDict):
    """An API token. Its text is not stored."""

    hash: str  # the SHA-256 of its text
    tenant: str | None  # None is the operator
    expires: float  # a Unix time
    grants: dict[str, Any]
    note: str
    only_metrics: bool
    # The TENANT/NAME of the one chain whose sessions the token may bind, which is all that it may
    # do. Such a token has `only_metrics` too, or a host of release 0.1.0 would allow it everything.
    only_bind: NotRequired[str]


class Drain(TypedDict):
    """An operator's request to drain a host."""

    id: str  # random
    to: str | None  # the host that is to get the instances


class Member(TypedDict):
    """A host that has joined the host pool. Without a `Presence` too, the host is "lost"."""

    identity: str  # a random id of its state folder
    labels: dict[str, str]
    arch: str
    isolations: list[str]  # those that work there
    auto: str  # the isolation that `auto` means there
    mode: Mode
    memory: int  # the bytes that warm pools may take
    url: str | None  # of its API
    draining: bool
    format: NotRequired[int]  # the newest that it knows; release 0.1.0, which knows 1, does not say
    acme: NotRequired[str]  # the directory that it would order certificates from
    object_store: NotRequired[str]  # its `pool.storage.url`
    drain: NotRequired[Drain]  # it counts only while `draining`


class Presence(TypedDict):
    """Shows that a host is live."""

    memory_used: int
    # The rest is only in a host pool, and not from release 0.1.0.
    term: NotRequired[str]  # random; new at each start of the host, and kept by a reload
    peer: NotRequired[str]  # the ADDRESS:PORT at which other daemons reach the host's daemon
    is_leaving: NotRequired[bool]  # whether the host is stopping


class Stayed(TypedDict):
    """Partitions or per-client instances of one chain that a drain could not move."""

    chain: str
    partitions: int
    clients: int
    reason: str


class DrainReport(TypedDict):
    """What has come of a host's drain so far."""

    id: str  # of the `Drain`
    is_settled: bool  # whether everything has been tried at least once
    partitions: int  # how many have moved
    uncertain: int  # how many of those may have lost their instances on the way
    uncertain_clients: int  # per-client instances that may have ended on the way
    keys: int  # how many per-key instances have moved with them
    clients: int  # how many per-client instances have moved
    longest_pause_ns: int
    stayed: list[Stayed]
    stayed_omitted: int  # how many more entries `stayed` would have, but for its limit


class Report(TypedDict):
    """What came of one host's placement for one chain."""

    release: str  # the release's id, or "" while the host changes from one release to another
    error: str | None  # None means that the host serves the release
    memory: int  # the bytes of the chain's warm pool there, which a quota may have cut


def drain_of(member: Member) -> Drain | None:
    return member.get("drain") if member["draining"] else None


def drain_target(member: Member) -> str | None:
    """The host that is to get the instances of a member that drains, if the operator named one."""
    drain = drain_of(member)
    return drain["to"] if drain else None


def old_members(members: Mapping[str, Member]) -> list[str]:
    """The members, even lost ones, that run release 0.1.0 and so know only format 1."""
    return sorted(name for name, member in members.items() if "format" not in member)


def placed_release(chain: Chain, host: str) -> Release | None:
    """The release that `host` is to serve, if the host has a placement."""
    revision = chain["seats"].get(host)
    for release in (chain["target"], chain["current"]):
        if release and release["revision"] == revision:
            return release
    return None


def newest_release(chain: Chain) -> Release | None:
    """Returns None only if no rollout of the chain is under way, and none has succeeded."""
    return chain["target"] or chain["current"]
