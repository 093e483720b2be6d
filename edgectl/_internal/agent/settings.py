"""The schema of host.yaml, the file of settings that `edgectl serve` takes."""

import ipaddress
import re
import socket
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from edgectl._internal import daemon
from edgectl._internal.agent.problems import Problem
from edgectl._internal.config import fields, isolations, stopping, units
from edgectl._internal.config.bind import read as read_bind
from edgectl._internal.config.document import Document, Limits
from edgectl._internal.config.model import Section, validate
from edgectl._internal.errors import shown

MAX_LABELS = 32
MAX_UPLOAD = 5 << 30
_FILE_LIMITS = Limits(64 << 10, 2000, "docs/deploying.md lists a host's settings.", "Shorten it.")
_DIRECTORIES = {
    "letsencrypt": "https://acme-v02.api.letsencrypt.org/directory",
    "letsencrypt-staging": "https://acme-staging-v02.api.letsencrypt.org/directory",
}

name = fields.name


def read_labels(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or len(value) > MAX_LABELS:
        raise ValueError(
            f"it must be a map of up to {MAX_LABELS} labels\nWrite it like `{{site: paris}}`."
        )
    return {name(key): name(label) for key, label in value.items()}


class AddressAndPort(NamedTuple):
    address: str
    port: int


def endpoint(value: object) -> AddressAndPort:
    """Reads `IPV4:PORT` or `[IPV6]:PORT`."""
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", fields.text(value).strip())
    try:
        if found and 1 <= int(found[3]) <= 65535:
            return AddressAndPort(str(ipaddress.ip_address(found[1] or found[2])), int(found[3]))
    except ValueError:
        pass
    fix = "Write it like `127.0.0.1:8080`, `0.0.0.0:8080` or `'[::]:8080'`."
    raise ValueError(f"{shown(value)} is not an address and a port\n{fix}")


def _existing_file(value: object, info: ValidationInfo) -> Path:
    """Resolves a path against the folder of host.yaml, which is the validation's context."""
    path = Path(info.context or "", Path(fields.text(value).strip()).expanduser())
    if not path.exists():
        raise ValueError(f"there is no file {shown(path)}\nPaths are relative to the host's file.")
    return path


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise Problem(f"cannot read {file}: {error.strerror}") from None


def _url(schemes: str, path: str, example: str) -> BeforeValidator:
    """A validator of URLs whose scheme and path match these regular expressions."""

    def read(value: object) -> str:
        url = fields.text(value).strip().rstrip("/")
        found = re.fullmatch(
            rf"{schemes}://(\[[0-9a-f:.]+\]|[\w.-]+)(?::([0-9]{{1,5}}))?{path}", url, re.A
        )
        if not found or int(found[2] or 0) > 65535:
            raise ValueError(f"{shown(value)} cannot be used\nWrite it like `{example}`.")
        return url

    return BeforeValidator(read)


File = Annotated[Path, BeforeValidator(_existing_file)]
Text = Annotated[str, BeforeValidator(lambda value: fields.text(value).strip())]
Endpoint = Annotated[AddressAndPort, BeforeValidator(endpoint)]


class Api(Section):
    """The API over TLS, for callers on other machines."""

    example = "api: {listen: 0.0.0.0:7443, cert: host.pem, key: host.key}"

    listen: Endpoint
    cert: File
    key: File
    url: Annotated[str | None, _url("https", "", "https://edge1.example:7443")] = None
    ca: File | None = None
    max_upload: Annotated[
        int, fields.bounded(units.size_bytes, 64 << 10, MAX_UPLOAD, units.show_size)
    ] = MAX_UPLOAD

    @property
    def advertised(self) -> str | None:
        """The URL at which other hosts reach this API, if it is set or follows from `listen`."""
        if self.url:
            return self.url
        address = ipaddress.ip_address(self.listen.address)
        if address.is_unspecified:
            return None
        host = f"[{address}]" if address.version == 6 else str(address)
        return f"https://{host}:{self.listen.port}"


class Service(Section):
    """The TLS files and the login for etcd or a registry."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    user: Text | None = None
    password_file: File | None = None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        for one, other in (("cert", "key"), ("user", "password_file")):
            if (getattr(self, one) is None) != (getattr(self, other) is None):
                raise ValueError(f"it has only one of `{one}` and `{other}`\nGive both.")
        return self


class Etcd(Service):
    example = "etcd: {endpoints: [https://etcd1.example:2379]}"

    endpoints: Annotated[
        list[Annotated[str, _url("https?", "", "https://etcd1.example:2379")]],
        BeforeValidator(fields.one_or_more),
    ]
    compact: Annotated[bool, fields.keyword("true", "false")] = True


class Registry(Service):
    example = "registry: {url: https://registry.example/edge/bundles}"

    url: Annotated[
        str, _url("https?", "(/[a-z0-9][a-z0-9._-]*)+", "https://registry.example/edge/bundles")
    ]


class Storage(Section):
    """The S3-compatible object store that holds the data of a host pool's per-key chains."""

    example = "storage: {url: https://s3.example/BUCKET, access_key: ID, secret_key_file: s3.key}"

    url: Annotated[
        str,
        _url("https?", r"/[a-z0-9][a-z0-9.-]+(/[\w-][\w.-]*)*", "https://s3.example/BUCKET/PREFIX"),
    ]
    region: fields.Name = "us-east-1"
    path_style: Annotated[bool, fields.keyword("true", "false")] = True
    access_key: Text
    secret_key_file: File
    ca: File | None = None

    @model_validator(mode="after")
    def _check_host(self) -> Self:
        host = urlsplit(self.url).hostname or ""
        if ":" in host or host.rpartition(".")[2].isdigit():
            ipaddress.ip_address(host)  # its ValueError names the text
            if not self.path_style:
                cause = "with `path_style: false`, `url` needs a host name, and not an address"
                raise ValueError(f"{cause}\nRequests would go to BUCKET.{host}.")
        return self

    def read_secret_key(self) -> str:
        key = _read_text(self.secret_key_file)
        if not re.fullmatch(r"[!-~]+", key):
            fix = "It must hold only the secret key that belongs to `access_key`."
            raise Problem(f"{self.secret_key_file} is empty, or is not one word\n{fix}")
        return key

    def read_ca(self) -> str | None:
        return _read_text(self.ca) if self.ca else None


def _reachable_endpoint(value: object) -> AddressAndPort:
    found = endpoint(value)
    if ipaddress.ip_address(found.address).is_unspecified:
        fix = "Write one of this host's own addresses."
        raise ValueError(f"other hosts cannot connect to {shown(value)}\n{fix}")
    return found


class Peers(Section):
    """Where the other hosts connect to this one, to forward calls and to move instances."""

    example = "peers: {listen: 10.0.0.1:7444}"

    listen: Endpoint | None = None
    address: Annotated[AddressAndPort | None, BeforeValidator(_reachable_endpoint)] = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if self.address and not self.listen:
            raise ValueError("it has `address` without `listen`\nAdd where that address leads.")
        return self


class Pool(Section):
    """The host pool that this host joins."""

    example = f"pool: {{{Etcd.example}, {Registry.example}}}"

    name: fields.Name = "default"
    lease: Annotated[
        int,
        fields.bounded(
            units.duration_ns, 2 * units.SECOND, 600 * units.SECOND, units.show_duration
        ),
    ] = 10 * units.SECOND
    etcd: Etcd
    registry: Registry
    storage: Storage | None = None
    peers: Peers = Peers()


def _directory(value: object) -> str:
    """Reads the URL of an ACME directory, or the name of a known one."""
    text = fields.text(value).strip()
    if known := _DIRECTORIES.get(text.lower()):
        return known
    found = re.fullmatch(r"https://(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?(/[!-~]*)?", text, re.A)
    if not found or int(found[2] or 0) > 65535:
        fix = "Write `letsencrypt`, `letsencrypt-staging`, or a directory's URL, with `https://`."
        raise ValueError(f"{shown(value)} cannot be used\n{fix}")
    return text


class ExternalAccount(Section):
    """The login that some certificate authorities ask for (external account binding)."""

    example = "external_account: {key_id: ID, key_file: eab.key}"

    key_id: Text
    key_file: File

    def read_key(self) -> str:
        key = _read_text(self.key_file)
        if not re.fullmatch(r"[A-Za-z0-9_-]+=*", key):
            fix = "It must hold only the HMAC key, as the certificate authority gave it."
            raise Problem(f"the key in {self.key_file} is not base64url\n{fix}")
        return key.rstrip("=")


class Acme(Section):
    """The certificate authority for chains with `acme`. Only the operator can name one."""

    example = "acme: {directory: letsencrypt, agree_to_terms: true}"

    directory: Annotated[str, BeforeValidator(_directory)]
    agree_to_terms: Annotated[bool, fields.keyword("true", "false")] = False
    ca: File | None = None
    external_account: ExternalAccount | None = None

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if not self.agree_to_terms:
            fix = f"Read those that {self.directory} links to, and add `agree_to_terms: true`."
            raise ValueError(f"you have not agreed to the certificate authority's terms\n{fix}")
        return self


class Host(Section):
    """The whole of host.yaml."""

    example = "bind: all"

    name: fields.Name = Field(
        default_factory=lambda: re.sub(r"[^\w.-]", "-", socket.gethostname())[: fields.MAX_NAME]
    )
    labels: Annotated[dict[str, str], BeforeValidator(read_labels)] = Field({})
    isolation: Annotated[str | None, fields.keyword(*isolations.CHOICES)] = None
    workers: Annotated[int | None, fields.bounded(units.count, 1, daemon.MAX_WORKERS)] = None
    bind: Annotated[str | None, BeforeValidator(read_bind)] = None
    interface: Text | None = None
    uplink: Text | None = None
    quotas: File | None = None
    before: File | None = None
    after: File | None = None
    health: Endpoint | None = None
    stop_delay: Annotated[int, BeforeValidator(stopping.read_time)] = stopping.DEFAULT_DELAY_NS
    stop_timeout: Annotated[int, BeforeValidator(stopping.read_time)] = stopping.DEFAULT_TIMEOUT_NS
    hub: Endpoint | None = None
    secrets_key: File | None = None
    api: Api | None = None
    pool: Pool | None = None
    acme: Acme | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.bind and self.interface:
            raise ValueError("it has both `bind` and `interface`\nRemove one of the two.")
        if self.pool and not self.secrets_key:
            fix = "Make one with `openssl rand -hex 32`, and give every host the same."
            raise ValueError(f"a host in a pool needs `secrets_key: FILE`\n{fix}")
        return self


def read(path: Path | None) -> Host:
    """Reads host.yaml. Without a path, every setting has its default."""
    return Host.model_validate({}) if path is None else validate(Host, Document(path, _FILE_LIMITS))
