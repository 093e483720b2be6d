"""Checks that a chain can run on a board, and describes it to the kernel in config.h."""

import ipaddress
import socket
from typing import NoReturn

from edgectl._internal.boards import frames
from edgectl._internal.boards.board import Board
from edgectl._internal.build.chain import Chain
from edgectl._internal.caplets import channel, token
from edgectl._internal.config import model
from edgectl._internal.errors import Mistake

DEFAULT_ADDRESS = "198.18.0.10"
DEFAULT_CLIENTS = 4
MAX_CLIENTS = 256
# By the chain's `instance`: how many bytes of the kernel's `struct flow_key` identify a client.
_KEY_SIZES = {"shared": 0, "per-client": 4, "per-flow": 10}


def check(chain: Chain) -> None:
    """Raises a Mistake for a chain that asks for what no board can do."""
    file = chain.file
    where = chain.stages[0].document.where

    def refuse(key: str, what: str) -> NoReturn:
        fix = "Boards serve UDP and ping, over IPv4."
        raise Mistake(f"a board cannot {what}", where=where((key,)), fix=fix)

    if chain.program:
        fix = "A program needs a Linux host. For a board, write the stage in C."
        raise Mistake("a board cannot run a program", where=chain.program.where, fix=fix)
    if file.match:
        refuse("match", "be a middlebox")
    if file.is_internal:
        refuse("instance", "be called by other chains")
    if file.listens_for("tcp"):
        refuse("listen", "serve TCP")
    if file.backends:
        refuse("backends", "connect to backends")
    if file.address and not _ipv4_addresses(chain):
        refuse("address", "serve IPv6")
    if clients(chain) > MAX_CLIENTS:
        cause = f"a board keeps at most {MAX_CLIENTS} clients"
        raise Mistake(
            cause, where=where(("max_clients",)), fix="Lower `max_clients`, or remove it."
        )


def _ipv4_addresses(chain: Chain) -> list[str]:
    return [text for text in chain.file.address if ipaddress.ip_address(text).version == 4]


def address(chain: Chain) -> str:
    """The board's address: the chain's first of IPv4, or else the default."""
    addresses = _ipv4_addresses(chain)
    return addresses[0] if addresses else DEFAULT_ADDRESS


def ports(chain: Chain) -> list[int]:
    """The UDP ports that the chain listens on."""
    return [int(word.removeprefix("udp/")) for word in chain.file.listen if word.startswith("udp/")]


def _sets_max_clients(chain: Chain) -> bool:
    return "max_clients" in chain.file.model_fields_set


def clients(chain: Chain) -> int:
    """How many instances the board has memory for."""
    if chain.file.sharing == "shared":
        return 1
    return chain.file.max_clients if _sets_max_clients(chain) else DEFAULT_CLIENTS


def caplets_group(chain: Chain) -> int | None:
    """The index of the group that has the `caplets` stage, if there is one."""
    for index, group in enumerate(chain.groups):
        if group[0].is_built_in("caplets"):
            return index
    return None


def _c_literal(value: int | bytes | list[int]) -> str:
    """A number, or an array's initialiser."""
    if isinstance(value, int):
        return f"({value:d})"
    return "{" + ", ".join(map(str, value)) + "}"


def header(chain: Chain, board: Board, key: bytes) -> str:
    """The text of config.h. `key` is the device's key for `caplets`, or empty."""
    file = chain.file
    own_address = address(chain)
    sleep = file.sleep
    caplets_index = caplets_group(chain)
    # What a board that sleeps sends to its hub when it wakes.
    poll = bytes([channel.VERSION, channel.Type.POLL]) + token.device_id(key)
    macros: dict[str, int | bytes | list[int]] = {
        "CLOCK_HZ": board.facts.clock_hz,
        "GROUPS": len(chain.groups),
        "CAPLETS_GROUP": -1 if caplets_index is None else caplets_index,
        "STAGE_NAMES": " ".join(stage.name for stage in chain.stages).encode() + b"\0",
        "CLIENTS": clients(chain),
        "REFUSES_NEWCOMERS": _sets_max_clients(chain),
        "KEY_SIZE": _KEY_SIZES[file.sharing],
        "IS_SHARED": file.sharing == "shared",
        "INSTANCES_END": file.sharing != "shared" or bool(file.idle_timeout),
        "IDLE_NS": file.idle_timeout or model.DEFAULT_IDLE_TIMEOUT,
        "CPU_LIMIT_NS": file.cpu_limit,
        "ADDRESS": socket.inet_aton(own_address),
        "MAC": frames.mac(own_address),
        "PORTS": [*ports(chain), 0],  # the zero ends the list
        "ANSWERS_PING": file.listens_for("icmp"),
        "SLEEPS": bool(sleep),
        "EVERY_NS": sleep.every if sleep else 0,
        "AWAKE_NS": sleep.awake if sleep else 0,
        "NEXT_HOP": socket.inet_aton(sleep.router or sleep.hub[0]) if sleep else [0],
        "POLL": frames.udp((own_address, ports(chain)[0]), sleep.hub, poll) if sleep else [0],
    }
    return "".join(f"#define {name} {_c_literal(value)}\n" for name, value in macros.items())
