"""What a tenant's token lets its chains claim."""

from ipaddress import ip_address, ip_network
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from edgectl._internal.agent.devices.allow_list import read_range
from edgectl._internal.agent.store.records import Needs
from edgectl._internal.config import fields, traffic
from edgectl._internal.errors import shown

MAX_CHAINS = 4096
_STRENGTH = {"process": 0, "auto": 1, "kvm": 1, "firecracker": 2, "unikraft": 2}


def _listen(word: str) -> str:
    protocol, _, ports = word.strip().lower().partition("/")
    if (protocol, bool(ports)) not in (("tcp", True), ("udp", True), ("icmp", False)):
        raise ValueError(
            f"{shown(word)} cannot be read\nWrite `tcp/443`, `udp/7000-7099` or `icmp`."
        )
    return f"{protocol}/{traffic.show_ranges(traffic.ports(ports))}" if ports else protocol


def _backend(word: str) -> str:
    return "{}:{}".format(*fields.url(word))


_Prefix = Annotated[str, AfterValidator(lambda word: str(traffic.prefix(word)))]


class Grants(BaseModel):
    model_config = ConfigDict(extra="forbid")

    listen: list[Annotated[str, AfterValidator(_listen)]] = Field(default=[], max_length=256)
    addresses: list[_Prefix] = Field(default=[], max_length=256)
    matches: list[_Prefix] = Field(default=[], max_length=256)
    backends: list[Annotated[str, AfterValidator(_backend)]] = Field(default=[], max_length=256)
    devices: list[Annotated[str, AfterValidator(read_range)]] = Field(default=[], max_length=64)
    isolation: Literal["process", "kvm", "firecracker"] = "kvm"
    chains: int = Field(default=100, ge=0, le=MAX_CHAINS)


def _is_within(inner: str, granted: list[str]) -> bool:
    own = ip_network(inner)
    return any(own[0] in it and own[-1] in it for it in map(ip_network, granted))


def _may_listen(word: str, granted: list[str]) -> bool:
    protocol, _, port = word.partition("/")
    own = (it[4:] for it in granted if it.startswith(f"{protocol}/"))
    return word in granted or any(
        low <= int(port) <= high for it in own for low, high in traffic.ports(it)
    )


def lacking(grants: dict[str, Any], needs: Needs) -> list[str]:
    """The options of `edgectl token create` that would grant the rest."""
    isolation = needs["isolation"]
    clients = (it for match in needs["matches"] for it in match or ["0.0.0.0/0", "::/0"])
    return [
        *(f"--listen {it}" for it in needs["listen"] if not _may_listen(it, grants["listen"])),
        *(
            f"--address {ip_address(it)}"
            for it in needs["addresses"]
            if not _is_within(it, grants["addresses"])
        ),
        *(f"--match {it}" for it in clients if not _is_within(it, grants["matches"])),
        *(f"--backend {it}" for it in needs["backends"] if it.lower() not in grants["backends"]),
        *[f"--isolation {isolation.replace('auto', 'kvm')}"]
        * (_STRENGTH[isolation] < _STRENGTH[grants["isolation"]]),
    ]
