"""The table of isolations, from which all of edgectl's Python takes their names and properties.

pool/src/isolation.rs is the daemon's table, and tests/test_facts.py holds the two together. Many
commands import this module as they start, so it must stay quick to import.
"""

from typing import NamedTuple

SANDBOX_PLATFORM = "sandbox"


class Isolation(NamedTuple):
    name: str
    # A grant of an isolation allows every isolation that is at least as strong.
    strength: int
    # A microVM runs an image of its own, for the platform of the same name in build/platforms.py.
    is_micro_vm: bool
    needs_x86_64: bool


ALL = (
    Isolation("process", strength=0, is_micro_vm=False, needs_x86_64=False),
    Isolation("kvm", strength=1, is_micro_vm=False, needs_x86_64=True),
    Isolation("firecracker", strength=2, is_micro_vm=True, needs_x86_64=True),
    Isolation("unikraft", strength=2, is_micro_vm=True, needs_x86_64=True),
)
BY_NAME = {isolation.name: isolation for isolation in ALL}

# The values of chain.yaml's `isolation`, and of a host's.
CHOICES = ("auto", *BY_NAME)
# Unless the operator has chosen, `auto` is the first of these that works on the host.
AUTO_ORDER = ("kvm", "process")
# The weakest grant that allows `auto`. A token has this grant by default.
AUTO_GRANT = "kvm"


def _first_of_each_strength() -> tuple[str, ...]:
    names: dict[int, str] = {}
    for isolation in ALL:
        names.setdefault(isolation.strength, isolation.name)
    return tuple(names.values())


# The values of a token's grant.
GRANTS = _first_of_each_strength()


def platform_of(name: str) -> str:
    """The platform whose image an isolation runs.

    A newer host of a host pool may name an isolation that is not in the table. That isolation is
    taken to have a platform of its own.
    """
    isolation = BY_NAME.get(name)
    return SANDBOX_PLATFORM if isolation and not isolation.is_micro_vm else name


def working_on(arch: str) -> list[str]:
    """The names of the isolations that a host with this processor can have."""
    return [isolation.name for isolation in ALL if arch == "x86_64" or not isolation.needs_x86_64]
