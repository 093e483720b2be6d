"""What is stored, as JSON. A change to these needs a new FORMAT, and a migration.

| Kind | Name | Value |
| --- | --- | --- |
| pool | pool | `Pool` |
| chains | TENANT/NAME | `Chain` |
| subscribers | TENANT/NAME | A list of `Segment`. In format 1, the packed list of subscribers. |
| subscriber-parts | TENANT/NAME/ID-NUMBER | A packed map of subscribers, by name |
| secrets | TENANT | A `Secret` by name |
| tokens | ID | `Token` |
| members | HOST | `Member` |
| hosts | HOST | `Presence`, while its lease lasts |
| reports | TENANT/NAME/HOST | `Report`, likewise |

Packed means JSON under zlib and base64. Format 2 added segments, and still reads all of format 1.
"""

from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 2


class HostPool(TypedDict):
    format: int
    id: str
    key: str  # a fingerprint of the secrets' key


class Policy(TypedDict):
    replicas: int  # 0 is every host that fits
    labels: dict[str, str]
    batch: int  # 0 is a quarter of the hosts
    drain_ns: int
    watch_ns: int


class Needs(TypedDict):
    """What a bundle needs of a host, and what a tenant must be granted to deploy it."""

    platforms: list[str]
    isolation: str
    memory: dict[str, int]  # of its warm pool at the least, by isolation
    modes: list[str]
    listen: list[str]
    addresses: list[str]
    matches: list[list[str]]  # each entry's clients
    backends: list[str]
    secrets: list[str]


class Release(TypedDict):
    id: str  # random, since revisions start anew with a chain that was removed
    revision: int
    digest: str
    secrets: str  # their values, sealed
    content: str  # a fingerprint of those two: a host that serves the same has nothing to do
    needs: Needs
    policy: Policy
    time: str
    by: str


class HistoryEntry(TypedDict):
    revision: int
    digest: str
    needs: Needs
    time: str
    by: str
    error: str | None


class Chain(TypedDict):
    current: Release | None  # the last whose rollout was completed
    target: Release | None  # while one is under way
    seats: dict[str, int]  # the revision that each host is to serve
    history: list[HistoryEntry]  # the oldest first


class Segment(TypedDict):
    """Some changes of a chain's subscribers; see subscriber_records.py."""

    id: str  # random
    parts: int
    size: int  # as JSON


class Secret(TypedDict):
    sealed: str
    time: str
    file: str | None  # a fingerprint of what chain.yaml's file held at the last deploy


class Token(TypedDict):
    hash: str
    tenant: str | None  # None is the operator
    expires: float
    grants: dict[str, Any]
    note: str
    only_metrics: bool


class Member(TypedDict):
    identity: str  # of its state folder
    labels: dict[str, str]
    arch: str
    isolations: list[str]
    auto: str
    mode: Literal["sockets", "endpoint", "middlebox"]
    memory: int  # for warm pools
    url: str | None
    draining: bool
    format: NotRequired[int]  # the newest that it knows; release 0.1.0, which knows 1, does not say


class Presence(TypedDict):
    memory_used: int


class Report(TypedDict):
    release: str  # its id, or empty between two
    error: str | None  # without one, the host serves it
    memory: int  # of the warm pool that it has, which a quota may have cut


def placed_release(chain: Chain, host: str) -> Release | None:
    releases = (it for it in (chain["target"], chain["current"]) if it)
    return next((it for it in releases if it["revision"] == chain["seats"].get(host)), None)


def newest_release(chain: Chain) -> Release | None:
    return chain["target"] or chain["current"]
