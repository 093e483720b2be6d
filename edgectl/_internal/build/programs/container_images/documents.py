"""The JSON documents of the OCI image specification, as far as a build reads them.

Docker's own manifests and manifest lists have the same keys.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from edgectl._internal.build import oci
from edgectl._internal.build.programs.errors import ProgramError, quoted

MAX_SIZE = 4 << 20  # bytes in one document
MAX_LAYERS = 128
_MAX_INDEXES = 16  # that are read in the search for one image

Parsed = TypeVar("Parsed")
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Wanted(NamedTuple):
    """The platform that an image must be for, and the words for one that is not."""

    platform: str
    users: str
    fix: str

    def refusal(self, found: str) -> ProgramError:
        cause = f"the image is for {found}, and {self.users} run only on {self.platform}"
        return ProgramError(cause, self.fix)


LINUX = Wanted("linux/amd64", "programs", "Use one that was built with `--platform linux/amd64`.")


def _null_as(empty: object) -> BeforeValidator:
    """Go writes an empty list or map as null."""
    return BeforeValidator(lambda value: empty if value is None else value)


class Platform(BaseModel):
    os: str = ""
    architecture: str = ""

    @property
    def name(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(BaseModel):
    digest: Digest
    size: int = Field(ge=0)
    platform: Platform | None = None
    annotations: Annotated[dict[str, str], _null_as({})] = {}


class Manifest(BaseModel):
    """An image's manifest, which has `config`; or an index, which has `manifests`."""

    manifests: Annotated[list[Descriptor], _null_as([])] = []
    config: Descriptor | None = None
    layers: Annotated[list[Descriptor], _null_as([])] = []


class Defaults(BaseModel):
    entrypoint: Annotated[list[Text], _null_as([])] = Field(default=[], alias="Entrypoint")
    arguments: Annotated[list[Text], _null_as([])] = Field(default=[], alias="Cmd")
    environment: Annotated[list[Text], _null_as([])] = Field(default=[], alias="Env")
    workdir: Annotated[Text, _null_as("")] = Field(default="", alias="WorkingDir")
    user: Annotated[Text, _null_as("")] = Field(default="", alias="User")


class _RootFs(BaseModel):
    diff_ids: Annotated[list[Digest], _null_as([])] = []  # of the layers, once decompressed


class Config(Platform):
    defaults: Annotated[Defaults, _null_as({})] = Field(Defaults(), alias="config")
    rootfs: _RootFs


def damaged(cause: str) -> ProgramError:
    return ProgramError(f"the image is damaged: {cause}", "Make or fetch it again.")


def parse(kind: type[Parsed], what: str, data: bytes) -> Parsed:
    """`what` names the document in an error."""
    if len(data) > MAX_SIZE:
        raise ProgramError(f"the image's {what} is larger than {MAX_SIZE >> 20} MiB")
    try:
        return TypeAdapter(kind).validate_json(data)
    except ValidationError as errors:
        error: Any = errors.errors()[0]
        place = f" at {quoted('.'.join(map(str, error['loc'])))}" if error["loc"] else ""
        cause = f"the image's {what} is not valid{place}: {error['msg']}"
        raise ProgramError(cause, "Is it a container image?") from None


def verified(digest: str, data: bytes) -> bytes:
    if len(data) <= MAX_SIZE and oci.digest_of(data) != digest:  # `parse` refuses a larger one
        raise damaged(f"{digest} does not match its digest")
    return data


def parse_config(data: bytes, wanted: Wanted) -> Config:
    config = parse(Config, "configuration", data)
    if config.name != wanted.platform:
        raise wanted.refusal(quoted(config.name))
    return config


def fitting(descriptors: list[Descriptor], wanted: Wanted) -> list[Descriptor]:
    """The entries of an index that are not marked as for another platform, best first."""
    found = [it for it in descriptors if not it.platform or it.platform.name == wanted.platform]
    if not found:
        names = sorted(
            {it.platform.name for it in descriptors if it.platform} - {"unknown/unknown"}
        )
        raise wanted.refusal(quoted(", ".join(names)) if names else "no platform")
    return sorted(found, key=lambda descriptor: descriptor.platform is None)


def choose(
    data: bytes, fetch: Callable[[str], bytes], wanted: Wanted
) -> tuple[Descriptor, list[Descriptor]]:
    """Follows any indexes from a manifest, and returns the image's config and layers.

    `fetch` gives the verified manifest that has a digest.
    """
    for _ in range(_MAX_INDEXES):
        manifest = parse(Manifest, "manifest", data)
        if manifest.config:
            return manifest.config, manifest.layers
        if not manifest.manifests:
            cause = "the image's manifest names no configuration, and no other manifest"
            raise ProgramError(cause, "If it has Docker's old schema 1, push it again.")
        data = fetch(fitting(manifest.manifests, wanted)[0].digest)
    raise damaged(f"its indexes are nested over {_MAX_INDEXES} deep")
