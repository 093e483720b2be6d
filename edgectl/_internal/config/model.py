"""chain.yaml as a pydantic model, from which its JSON Schema also comes.

This checks each key by itself, and build/chain.py checks how they fit together. `Section` and
`validate` serve edgectl's other YAML files too. A model's docstring would appear in the schema,
so the models have comments instead.

A key of `ChainFile`, `Pool` or `Backend` goes into a bundle's manifest as it is, unless
build/bundle.py says otherwise. `serialization_alias` is its name there, if that differs.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticCustomError

from edgectl._internal.config import backends as backend_fields
from edgectl._internal.config import fields, isolations, other_servers, programs, traffic, units
from edgectl._internal.config.document import Document, Key
from edgectl._internal.config.fields import AS_AMOUNT, AS_TEXT, bounded, keyword
from edgectl._internal.errors import Mistake, shown, suggest

MAX_STAGES = 16
MAX_POOL = 16_384
_MAX_BACKEND_CONNECTIONS = 10**6
KINDS = ("packet", "datagram", "stream", "request")  # of message, in `enum fwp_kind`'s order
SHARINGS = ("per-client", "per-flow", "per-key", "shared")  # the values of `instance`
# Docker Compose's keys, and a stage's keys for the same.
_COMPOSE_KEYS = {
    "command": "program",
    "entrypoint": "program",
    "environment": "env",
    "volumes": "files",
}
DEFAULT_IDLE_TIMEOUT = 30 * units.SECOND
# The keys that only a `per-key` chain has.
PER_KEY_KEYS = frozenset(("storage", "expire_after", "session_lifetime", "new_session_lifetime"))


def _key_error(key: str, message: str) -> PydanticCustomError:
    """An error about one of a map's keys, which `validate` reports at that key's line."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


# A map with fixed keys, which may be typed in any case.
class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    example: ClassVar[str]  # shown to a user who wrote something other than a map

    @classmethod
    def advice_on_key(cls, _key: str) -> str | None:
        """What to do about an unknown key that is no typing mistake."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError(f"it must be a map of keys\nWrite it like `{cls.example}`.")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        normalised = {}
        for key, inner in value.items():
            word = key.strip().lower()
            if word not in known:
                fix = cls.advice_on_key(word) or suggest(word, known)
                raise _key_error(key, f"unknown key {shown(key)}\n{fix}")
            if word in normalised:
                raise _key_error(key, f"`{word}` is given twice\nRemove one of the two.")
            normalised[word] = inner
        return normalised


Model = TypeVar("Model", bound=Section)


# The size of the chain's warm pool.
class Pool(Section):
    example = "pool: {warm: 64, max: 4096}"

    warm: Annotated[int, bounded(units.count, 0, MAX_POOL), AS_AMOUNT] = Field(
        64, description="Instances kept ready ahead."
    )
    max: Annotated[int, bounded(units.count, 1, MAX_POOL), AS_AMOUNT] = Field(
        4096, description="Instances in sandboxes at once."
    )


class OnBoard(Section):
    example = "board: {stack: 4KiB}"

    stack: Annotated[int, bounded(units.size_bytes, 1024, 1 << 20, units.show_size), AS_AMOUNT] = (
        Field(4096, description="The stack of each group.")
    )


_Period = Annotated[
    int, bounded(units.duration_ns, 10 * units.MILLISECOND, units.DAY, units.show_duration), AS_TEXT
]


# How a board that turns its link off polls its hub.
class Sleep(Section):
    example = "sleep: {hub: 192.0.2.1:7100, every: 1m}"

    hub: Annotated[fields.Endpoint, BeforeValidator(fields.ipv4_and_port), AS_TEXT] = Field(
        title="Hub", description="The host that keeps its requests."
    )
    router: Annotated[str | None, BeforeValidator(fields.ipv4), AS_TEXT] = Field(
        None, description="The way to the hub, if that is on another network."
    )
    every: _Period = Field(60 * units.SECOND, description="From one poll to the next.")
    awake: _Period = Field(units.SECOND, description="How long it listens after a poll or a reply.")


# A server that the chain's instances may connect to, or another chain that they may call.
class Backend(Section):
    example = "origin: tcp://127.0.0.1:8080"

    url: backend_fields.Urls = Field(
        description="tcp://HOST:PORT or tls://HOST:PORT, or several; or chain://NAME."
    )
    balance: Annotated[str, keyword(*backend_fields.BALANCES)] = Field(
        "first", description="Which of several addresses a connection takes."
    )
    retry_after: Annotated[
        int,
        bounded(units.duration_ns, units.MILLISECOND, 3600 * units.SECOND, units.show_duration),
        AS_TEXT,
    ] = Field(
        10 * units.SECOND,
        description="How long an address that has failed is avoided.",
        serialization_alias="retry_after_ns",
    )
    ca: backend_fields.Ca = Field(
        None, description="For tls://: whom to trust. A file or a secret."
    )
    server_name: Annotated[str | None, BeforeValidator(backend_fields.server_name), AS_TEXT] = (
        Field(None, description="For tls://: the name to verify, if not the URL's host.")
    )
    max_connections: Annotated[
        int, bounded(units.count, 1, _MAX_BACKEND_CONNECTIONS), AS_AMOUNT
    ] = Field(1024, description="From all of the chain's instances.")
    connect_timeout: Annotated[
        int,
        bounded(units.duration_ns, units.MILLISECOND, 60 * units.SECOND, units.show_duration),
        AS_TEXT,
    ] = Field(5 * units.SECOND, serialization_alias="connect_timeout_ns")

    @property
    def chain(self) -> str | None:
        """The name of the chain that a chain:// backend calls."""
        return self.url.name if isinstance(self.url, backend_fields.ChainUrl) else None

    @property
    def servers(self) -> list[backend_fields.Url]:
        """The hosts and ports, of which a chain:// backend has none."""
        return [] if isinstance(self.url, backend_fields.ChainUrl) else self.url

    @property
    def is_tls(self) -> bool:
        return any(server.is_tls for server in self.servers)

    @property
    def connection_limit(self) -> int:
        """`max_connections`. A called chain has limits of its own, so its default is high."""
        is_default = "max_connections" not in self.model_fields_set
        return _MAX_BACKEND_CONNECTIONS if self.chain and is_default else self.max_connections

    @property
    def server_names(self) -> list[str]:
        """For each URL, the name that its server's certificate must have."""
        return [self.server_name or backend_fields.server_name(url.host) for url in self.servers]

    @classmethod
    def advice_on_key(cls, key: str) -> str | None:
        if "verify" in key or "insecure" in key:
            return "Verification cannot be turned off. Give the server's own certificate as `ca`."
        return "Give `url` a list of addresses." if key in ("servers", "upstreams") else None

    @model_validator(mode="after")
    def _check_keys_against_url(self) -> Self:
        if self.chain and (misplaced := self.model_fields_set & _SERVER_KEYS):
            key = min(misplaced)
            fix = "Remove it: a call has one destination, and does not cross a network."
            raise _key_error(key, f"`{key}` is not for a chain:// backend\n{fix}")
        if not self.is_tls and (misplaced := self.model_fields_set & TLS_KEYS):
            key = min(misplaced)
            raise _key_error(key, f"`{key}` is only for TLS\nWrite the URL like `tls://HOST:443`.")
        if self.is_tls:
            _ = self.server_names  # raises for a host that no certificate can have
        return self


TLS_KEYS = frozenset(("ca", "server_name"))  # of a backend
_SERVER_KEYS = TLS_KEYS | {"balance", "retry_after"}


def _backends(value: object) -> object:
    """Checks the backends' names, and expands the short forms `NAME: URL` and `NAME: [URL]`."""
    if not isinstance(value, dict) or len(value) > fields.MAX_LIST:
        fix = f"Write it like `backends: {{{Backend.example}}}`."
        raise ValueError(f"it must be a map of up to {fields.MAX_LIST} names\n{fix}")
    return {
        fields.name(name): {"url": backend} if isinstance(backend, str | list) else backend
        for name, backend in value.items()
    }


def _words(read: Callable[[object], object]) -> BeforeValidator:
    """A validator for one of the readers in traffic.py."""
    return BeforeValidator(read, json_schema_input_type=str | int | list[str | int])


# One kind of traffic that passes through a middlebox. An empty list matches anything.
class Match(Section):
    example = "match: {proto: tcp, port: 80}"

    proto: Annotated[list[traffic.Range], _words(traffic.protocols)] = []
    client: Annotated[list[traffic.Prefix], _words(traffic.prefixes)] = Field(
        [], description="Prefixes on the clients' side."
    )
    remote: Annotated[list[traffic.Prefix], _words(traffic.prefixes)] = Field(
        [], description="Prefixes on the uplink's side."
    )
    port: Annotated[list[traffic.Range], _words(traffic.ports)] = Field(
        [], description="At the remote end."
    )
    client_port: Annotated[list[traffic.Range], _words(traffic.ports)] = []
    vlan: Annotated[list[traffic.Range], _words(traffic.vlans)] = Field(
        [], description="The outer tag; 0 is none."
    )

    @property
    def protocols(self) -> list[traffic.Range]:
        """`proto`, which defaults to TCP and UDP if a port is given."""
        return traffic.with_ports(self.proto) if self.port or self.client_port else self.proto

    @model_validator(mode="after")
    def _check_some_packet_matches(self) -> Self:
        if self.port or self.client_port:
            traffic.with_ports(self.proto)  # raises for a protocol that has no ports
        client_versions = {prefix.version for prefix in self.client}
        remote_versions = {prefix.version for prefix in self.remote}
        if self.client and self.remote and client_versions.isdisjoint(remote_versions):
            raise ValueError("no packet has such a client and remote\nUse one IP version for both.")
        return self


def _matches(value: object) -> object:
    """Reads `match` as a list, whether it is `all`, one map or several."""
    if isinstance(value, str) and value.strip().lower() in ("all", "any"):
        return [{}]
    if isinstance(value, str):
        raise ValueError(
            f"{shown(value)} cannot be read\nWrite `match: all`, or `{Match.example}`."
        )
    return fields.one_or_more(value)


# The load balancers that start each connection with a header of the PROXY protocol.
class ProxyProtocol(Section):
    example = "proxy_protocol: {from: [10.0.0.0/8]}"

    sources: Annotated[list[traffic.Prefix], _words(traffic.prefixes)] = Field(
        alias="from", description="Their addresses or prefixes. No other source is believed."
    )
    timeout: Annotated[
        int,
        bounded(units.duration_ns, 100 * units.MILLISECOND, 60 * units.SECOND, units.show_duration),
        AS_TEXT,
    ] = Field(5 * units.SECOND, description="For the whole header to come.")


# A request that a program serves before its snapshot is taken.
class WarmUp(Section):
    example = "warm_up: [/, {path: /search, times: 100}]"

    path: Annotated[str, BeforeValidator(programs.request_target), AS_TEXT]
    times: Annotated[int, bounded(units.count, 1, 100_000), AS_AMOUNT] = 1

    @classmethod
    def advice_on_key(cls, key: str) -> str | None:
        is_of_request = key in ("method", "headers", "host", "body")
        return "A warm-up is a GET, with only a `path` and `times`." if is_of_request else None


def _warm_ups(value: object) -> object:
    """Reads `warm_up` as a list, and expands the short form `PATH`."""
    if value == []:
        return []
    items = fields.one_or_more(value)
    assert isinstance(items, list)
    return [
        {"path": programs.request_target(item)} if isinstance(item, str) else item for item in items
    ]


# An entry of `stages`, as typed. build/stages has the stage that is made from it.
class Stage(Section):
    example = "- use: udp"

    @classmethod
    def advice_on_key(cls, key: str) -> str | None:
        if key in ChainFile.model_fields:
            return "It is a key of the whole chain. Move it to the top level, beside `stages`."
        if key in _COMPOSE_KEYS:
            return f"Did you mean `{_COMPOSE_KEYS[key]}`?"
        known = [field.alias or name for name, field in cls.model_fields.items()]
        return f"{suggest(key, known)} The stage's own settings go under `with:`."

    use: fields.Name | None = Field(None, description="A built-in stage.")
    source: fields.Paths | None = Field(
        None, description="C or C++ files, .o or .a files, or globs; or a Cargo.toml."
    )
    include: fields.Paths = Field([], description="Folders to search for headers.")
    define: fields.Defines = Field({}, description="Macros, each a number or a string.")
    service: Annotated[str | None, BeforeValidator(fields.text), AS_TEXT] = Field(
        None, description="A .proto file, whose procedures it defines."
    )
    calls: fields.Calls = Field(
        {}, description="By chain:// backend: a .proto file, whose procedures it calls."
    )
    gives: Annotated[str | None, keyword(*KINDS)] = Field(
        None, description="The kind of message it gives, if not the kind it takes."
    )
    group: fields.Name = Field("main", description="A new sandbox starts where this changes.")
    settings: fields.Settings = Field({}, alias="with", description="Data read at run time.")

    program: programs.Command | None = Field(
        None, description="An unmodified Linux program, and its arguments."
    )
    image: Annotated[str | None, BeforeValidator(programs.image), AS_TEXT] = Field(
        None, description="A registry's reference, an OCI layout or a `docker save` file."
    )
    unikernel: Annotated[str | None, BeforeValidator(fields.text), AS_TEXT] = Field(
        None, description="Your own Unikraft image: its kernel's file, or KraftKit's OCI package."
    )
    initrd: Annotated[str | None, BeforeValidator(fields.text), AS_TEXT] = Field(
        None, description="The root file system of a `unikernel`, as a cpio archive."
    )
    args: programs.Arguments | None = Field(None, description="The arguments of a `unikernel`.")
    files: programs.Files = Field(
        {}, description="By path inside: a file or a folder of the building machine."
    )
    exclude: programs.Patterns = Field(
        [], description="Paths inside that the folders of `files` are packed without."
    )
    allow_private_keys: fields.Paths = Field(
        [], description="Files or folders that may be packed although they hold private keys."
    )
    env: programs.Environment = Field({}, description="The program's environment variables.")
    workdir: Annotated[str | None, BeforeValidator(programs.path_inside), AS_TEXT] = Field(
        None, description="The folder that the program starts in."
    )
    user: Annotated[str | None, BeforeValidator(programs.user), AS_AMOUNT] = Field(
        None, description="USER or USER:GROUP, by name or number."
    )
    port: Annotated[int | None, bounded(units.count, 1, fields.MAX_PORT), AS_AMOUNT] = Field(
        None, description="The program's port that gets the clients, if it listens on several."
    )
    warm_up: Annotated[
        list[WarmUp],
        BeforeValidator(_warm_ups, json_schema_input_type=str | WarmUp | list[str | WarmUp]),
    ] = Field([], description="HTTP GETs that are served before the snapshot.")
    start_timeout: Annotated[
        int,
        bounded(
            units.duration_ns, 100 * units.MILLISECOND, 600 * units.SECOND, units.show_duration
        ),
        AS_TEXT,
    ] = Field(30 * units.SECOND, description="For the program to listen, and serve the warm-up.")

    @property
    def is_program(self) -> bool:
        return self.program is not None or self.image is not None or self.unikernel is not None


# The keys that only a `unikernel` has, and those that it shares with other programs.
UNIKERNEL_KEYS = frozenset(("unikernel", "initrd", "args"))
UNIKERNEL_SHARED_KEYS = frozenset(("group", "env", "port", "warm_up", "start_timeout"))
# The keys that only a program has.
PROGRAM_KEYS = frozenset(
    {"files", "exclude", "allow_private_keys", "env", "workdir", "user"}
    | {"port", "warm_up", "start_timeout"}
)


def _sharing(value: object) -> str:
    if re.fullmatch(r"per.(session|user|account|room|path|cookie)", str(value).strip().lower()):
        fix = (
            "Write `instance: per-key`. The `key` of the calling chain's route says what a key is."
        )
        raise ValueError(f"{shown(value)} is not known\n{fix}")
    return fields.choice(value, SHARINGS)


_SessionLifetime = Annotated[
    int, bounded(units.duration_ns, units.SECOND, 400 * units.DAY, units.show_duration), AS_TEXT
]


class ChainFile(Section):
    """An edgectl chain."""

    model_config = ConfigDict(title="chain.yaml")
    example = "name: counter"

    @classmethod
    def advice_on_key(cls, key: str) -> str | None:
        return other_servers.advice(key)

    name: fields.Name = Field(description="Unique within its tenant.")
    tenant: fields.Name = "default"
    address: fields.Addresses = Field(
        [], description="Service addresses, for --interface.", serialization_alias="addresses"
    )
    listen: fields.Listens = Field([], description="tcp/PORT, udp/PORT or icmp.")
    match: Annotated[
        list[Match],
        BeforeValidator(_matches, json_schema_input_type=Literal["all"] | Match | list[Match]),
    ] = Field([], description="In place of listen: the traffic that passes through a middlebox.")
    proxy_protocol: ProxyProtocol | None = Field(
        None, description="Take the client's address from a trusted load balancer."
    )
    instance: Annotated[
        str | None, BeforeValidator(_sharing, json_schema_input_type=Literal[SHARINGS])
    ] = Field(None, description="Who gets an instance of their own.")
    isolation: Annotated[str, keyword(*isolations.CHOICES)] = "auto"
    deadline: Annotated[
        int | None,
        bounded(units.duration_ns, 1000, 60 * units.SECOND, units.show_duration),
        AS_TEXT,
    ] = Field(
        None,
        description="From a packet's arrival to its reply leaving.",
        serialization_alias="deadline_ns",
    )
    cpu_limit: Annotated[
        int,
        bounded(units.duration_ns, units.MILLISECOND, 60 * units.SECOND, units.show_duration),
        AS_TEXT,
    ] = Field(
        units.SECOND,
        description="How long a group may run without yielding.",
        serialization_alias="cpu_limit_ns",
    )
    idle_timeout: Annotated[
        int | None,
        bounded(units.duration_ns, units.MILLISECOND, 7 * units.DAY, units.show_duration),
        AS_TEXT,
    ] = Field(None, description="How long an instance outlasts its traffic.")
    memory: Annotated[
        int | None, bounded(units.size_bytes, 0, 1 << 30, units.show_size), AS_AMOUNT
    ] = Field(None, description="The heap of each group.")
    pool: Pool = Pool.model_construct()
    max_clients: Annotated[int, bounded(units.count, 1, 10**7), AS_AMOUNT] = 100_000
    storage: Annotated[
        int | None, bounded(units.size_bytes, 1 << 10, 1 << 30, units.show_size), AS_AMOUNT
    ] = Field(None, description="With per-key: how much each key may store.")
    expire_after: Annotated[
        int | None,
        bounded(units.duration_ns, units.SECOND, 3650 * units.DAY, units.show_duration),
        AS_TEXT,
    ] = Field(
        None,
        description="How long the storage of a name or an account outlasts its last use.",
        serialization_alias="expire_after_ns",
    )
    session_lifetime: _SessionLifetime = Field(
        30 * units.DAY,
        description="How long a session outlasts its last request.",
        serialization_alias="session_lifetime_ns",
    )
    new_session_lifetime: _SessionLifetime = Field(
        900 * units.SECOND,
        description="How long a session lasts if its cookie never comes back.",
        serialization_alias="new_session_lifetime_ns",
    )
    stop_grace: Annotated[
        int,
        bounded(units.duration_ns, units.MILLISECOND, 60 * units.SECOND, units.show_duration),
        AS_TEXT,
    ] = Field(
        5 * units.SECOND,
        description="How long an instance may go on after notice of its end.",
        serialization_alias="stop_grace_ns",
    )
    backends: Annotated[
        dict[str, Backend],
        BeforeValidator(_backends, json_schema_input_type=dict[str, str | list[str] | Backend]),
    ] = Field({}, description="All that an instance may connect to.")
    board: OnBoard = Field(OnBoard.model_construct(), description="Only for --board.")
    sleep: Sleep | None = Field(None, description="Only for --board: turn the link off, and poll.")
    stages: list[Stage] = Field(min_length=1, max_length=MAX_STAGES)

    def listens_for(self, protocol: str) -> bool:
        return any(word.startswith(protocol) for word in self.listen)

    @property
    def is_internal(self) -> bool:
        """Whether only other chains reach the chain."""
        return not self.listen and not self.match

    def serves(self, protocol: str) -> bool:
        """Like `listens_for`, but a call to an internal chain counts as a TCP connection."""
        return protocol == "tcp" if self.is_internal else self.listens_for(protocol)

    @property
    def sharing(self) -> str:
        """`instance`, with its default filled in."""
        only_tcp = self.listens_for("tcp") and not self.listens_for("udp")
        return self.instance or ("per-flow" if only_tcp else "per-client")

    @property
    def has_streams(self) -> bool:
        return self.serves("tcp") or bool(self.backends)


def parse(document: Document) -> ChainFile:
    return validate(ChainFile, document)


def validate(model: type[Model], document: Document) -> Model:
    """Reads a document as a model. Its first error becomes a Mistake with a file and line."""
    try:
        return model.model_validate(document.value, context=document.path.parent)
    except ValidationError as errors:
        error = errors.errors()[0]
    key = error["loc"]
    context = error.get("ctx", {})
    field = next((f"`{part}`" for part in reversed(key) if isinstance(part, str)), "the file")
    if error["type"] == "key":
        key = (*key, context["key"])
        message = context["message"]
    elif error["type"] == "value_error":
        message = f"{field}: {context['error']}"
    elif error["type"] == "missing":
        hints = {"backends": "A backend needs it.", "sleep": f"Write it like `{Sleep.example}`."}
        needs = hints.get(str(key[0]), document.limits.content)
        if key[0] == "proxy_protocol":
            needs = f"List your load balancers, like `{ProxyProtocol.example}`."
        if "warm_up" in key:
            needs = f"Write it like `{WarmUp.example}`."
        message = f"{field} is missing\n{needs}"
    else:  # `stages` is the only field that pydantic checks without a reader of ours
        message = f"{field} must be a list of 1 to {MAX_STAGES}\nStart each like `- use: udp`."
    raise Mistake.of(message, document.where(_as_in_document(key, document)))


def _as_in_document(key: Key, document: Document) -> Key:
    """Drops the list index from a key under `match`, if the user wrote one map and not a list.

    `where` falls back to an ancestor, so a key that the file lacks gets the line of `match` itself.
    """
    if key[:1] != ("match",):
        return key
    at_match = document.where(("match",))
    if document.where(key[:2]) == at_match and document.where(key) == at_match:
        return ("match", *key[2:])
    return key


class _AsTyped(GenerateJsonSchema):
    """Leaves defaults and None out of the schema: they are parsed values, not what a user types."""

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])


def json_schema() -> dict[str, Any]:
    schema = ChainFile.model_json_schema(schema_generator=_AsTyped)
    return {"$schema": _AsTyped.schema_dialect, **schema}
