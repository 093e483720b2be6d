"""The JSON messages between `edgectl` and `edged`: on the control socket, and from subcommands.

edged/src/control/protocol.rs has the Rust types, and a table of the routes and subcommands.
"""

from typing import Any, NotRequired, TypedDict

# The keys of the status that count HTTP responses, by the class of the response's status.
RESPONSE_COUNTERS = {f"{digit}xx": f"responses_{digit}xx" for digit in range(1, 6)}

# The routes that deploy versions of chains

IS_RELOADING = "a reload is under way"  # the refusal of a change while a successor is connected


class LoadRequest(TypedDict):
    """The body of /load."""

    bundle: str  # the file's path
    secrets: dict[str, str]  # values, by name
    # 32 bytes in hexadecimal. Hosts that are given the same resume each other's TLS sessions.
    ticket_secret: NotRequired[str]
    number: int  # the chain's, which all of its versions share
    is_trial: bool  # only find out whether the chain would start, and keep nothing
    serves_early: NotRequired[bool]  # answer before the warm pools are full


class LoadReply(TypedDict):
    """The reply to /load, except to a trial, which gets null."""

    slot: int  # names the version in later requests
    memory: int  # the bytes that the version's warm pools take


class VersionRequest(TypedDict):
    """The body of /switch and of /version."""

    slot: int


class VersionReply(TypedDict):
    """The reply to /version."""

    digest: str  # of the bundle
    instances: int  # how many exist now
    started: int  # how many instances have started since the version was loaded
    crashed: int  # how many of those have crashed
    reports_responses: bool  # whether it has an `http` stage that counts its responses
    abandoned_requests: int  # how many HTTP requests have ended without a response (status 499)
    responses: int  # how many HTTP responses it has given
    responses_5xx: int  # how many of those were server errors
    recent_5xx: list[bool]  # whether each of its last 32 responses was one, the latest first


class RevisionRequest(TypedDict):
    """The body of /revision."""

    slot: int
    revision: int  # for the version's access log


class RetireRequest(TypedDict):
    """The body of /retire."""

    slot: int
    drain_ns: int  # how long the version's clients may stay
    is_provisional: NotRequired[bool]  # whether the drain of a newer version may shorten that


class Reservation(TypedDict):
    """An entry in the body of /reserve."""

    number: int  # as in the chain's `LoadRequest`
    listen: list[dict[str, Any]]  # as in its manifest
    addresses: list[str]


class DrainRequest(TypedDict):
    """The body of /drain."""

    timeout_ns: int  # how long the requests in flight may take


class DrainReply(TypedDict):
    has_finished: bool  # whether they all finished in that time


# The routes of a host in a host pool. The body of /peers/addresses maps each host's name to its
# "ADDRESS:PORT".


PARTITIONS = 64  # of each per-key chain's keys


class PeersRequest(TypedDict):
    """The body of /peers."""

    name: str  # this host's
    listen: str  # "ADDRESS:PORT", where the port may be 0
    ca: str  # PEM, like the next two
    cert: str
    key: str


class PeersReply(TypedDict):
    port: int


class LeaseRequest(TypedDict):
    """The body of /lease."""

    until_ns: int  # by CLOCK_BOOTTIME


class PartitionOwner(TypedDict):
    host: str
    epoch: int
    next: NotRequired[str | None]  # the host to which the partition is being moved


class KeySpaceRequest(TypedDict):
    """The body of /keyspace."""

    chain: str  # as `tenant/name`
    store_id: str
    secret: str  # 32 bytes in hexadecimal
    session_lifetime_ns: int
    new_session_lifetime_ns: int
    owners: list[PartitionOwner | None]  # by partition


class LogoutsRequest(TypedDict):
    """The body of /keyspace/logouts."""

    chain: str
    logouts: list[tuple[int, int]]  # the start of a key's digest, and a Unix time


class ChainRequest(TypedDict):
    """The body of /keyspace/remove."""

    chain: str


class ObjectStoreRequest(TypedDict):
    """The body of /object-store."""

    endpoint: str  # a URL without a path
    region: str
    bucket: str
    prefix: str
    path_style: bool  # whether the bucket goes in the path, and not in the host's name
    access_key: str
    secret_key: str
    ca: str | None  # PEM
    sealing_key: str  # 32 bytes in hexadecimal


class MoveKeysRequest(TypedDict):
    """The body of /move/keys."""

    chain: str
    partition: int


class MoveKeysReply(TypedDict):
    outcome: str  # "moved", "refused" or "uncertain"
    instances: int
    pause_ns: int
    reason: str | None  # unless the partition has moved


class MoveClientsRequest(TypedDict):
    """The body of /move/clients."""

    chain: str
    to: str  # a host's name


class MoveClientsReply(TypedDict):
    moved: int  # instances
    uncertain: int  # those that this host has given up, and that may have ended
    pause_ns: int
    stayed: dict[str, int]  # instances, by the reason


# Steering. Hosts store these messages, and get them from an `edgectl` of any release, so their
# shapes must not change.

HexKey = str
HexValue = str
# An entry of a plugin's map, which JSON has as `[key, value]`. It is a plain tuple because a map
# may have a million entries, and NamedTuples take twice as long to make and encode.
MapEntry = tuple[HexKey, HexValue]


class MapEdit(TypedDict):
    """An edit of one of the plugin's maps. Its steps are taken in the order of the fields."""

    name: str
    replace: bool  # start from an empty map
    remove: list[HexKey]
    set: list[MapEntry]


class Subscriber(TypedDict):
    name: str
    prefixes: list[str]
    settings: dict[str, dict[str, str]]  # by stage and then by name, as the stage reads them
    given: dict[str, Any]  # the settings as the operator wrote them, to be shown again


class SubscribersEdit(TypedDict):
    """An edit of one chain's subscribers. Its steps are taken in the order of the fields."""

    replace: bool  # start by removing all subscribers
    remove: list[str]  # names
    set: list[Subscriber]


class TryEditRequest(TypedDict):
    """The body of /try, which checks an edit and changes nothing."""

    chain: str  # as `tenant/name`
    edit: SubscribersEdit


# The routes under /v1/chains/CHAIN/instances

MAX_PAGE = 1000  # keys in one reply of the list
# The phrases by which the CLI recognises a refusal. tests/test_stores.py holds the daemon to them.
HAS_DATA = "has data already"  # an import would have to replace a key's data
NO_SUCH_KEY = "there is no key"
STORE_IS_NOT_EMPTY = "only into an empty store"  # of a restore
# In a host pool: how a refusal starts that is for another owner, and a key that lists leave out.
NOT_OWNED = "this host does not own"
HIDDEN_KEY = "session:~"


class KeyRow(TypedDict):
    key: str  # as lists show it
    state: str  # "running", "parked" or "stored"
    size: int  # in bytes
    last_used: int  # a Unix time
    expires: int | None  # likewise


class Summary(TypedDict):
    """The reply to /summary."""

    count: int  # of the keys that have data
    size: int  # in bytes


# What the subcommands print


class StartupInfo(TypedDict):
    """The line that `edged run` prints when it has started with no bundles."""

    auto: str  # the isolation of a chain that asks for none
    keeps_privileges: str | None  # why the daemon has kept all its capabilities, if it has
    link_hazards: list[dict[str, str]]  # each has a `link`, a `problem` and a `fix`


class TakeOverReport(TypedDict):
    """The line that `edged run --take-over` prints after `go`, once it has the clients."""

    instances: int
    connections: int
    ended: dict[str, int]  # by chain, the instances that would not come to rest
    pause_ns: int
    # By the slot of each version that the new settings have outdated, the one that serves instead.
    replaced: dict[str, LoadReply]


class SnapshotReport(TypedDict):
    """What `edged snapshot` prints."""

    snapshot_sizes: list[int]  # in bytes, in the order of the manifest's groups
    log: list[tuple[str, str]]  # the stage's name and the text of each line that the inits logged


class SourceLine(TypedDict):
    file: str
    number: int
    text: str


class Refusal(TypedDict):
    """Why `edged verify` refuses a plugin."""

    reason: str
    line: SourceLine | None  # the line that the reason is about, if that is known
