"""What a board's kernel is told of its chain, as the macros of config.h."""

import ipaddress
import socket

from edgectl._internal.boards import frames
from edgectl._internal.boards.board import Board
from edgectl._internal.build.chain import Chain
from edgectl._internal.caplets import channel, token
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake

DEFAULT_ADDRESS = "198.18.0.10"
DEFAULT_CLIENTS = 4
MAX_CLIENTS = 256
_IDLE_TIMEOUT = 30 * units.SECOND
_KEY_SIZES = {"shared": 0, "per-client": 4, "per-flow": 10}


def check(chain: Chain) -> None:
    file, where = chain.file, chain.stages[0].document.where
    refused = {
        "match": (file.match, "be a middlebox"),
        "listen": (file.listens_for("tcp"), "serve TCP"),
        "backends": (file.backends, "connect to backends"),
        "address": (file.address and not _ipv4(chain), "serve IPv6"),
    }
    for key, (is_asked, what) in refused.items():
        if is_asked:
            fix = "Boards serve UDP and ping, over IPv4."
            raise Mistake(f"a board cannot {what}", where=where((key,)), fix=fix)
    if clients(chain) > MAX_CLIENTS:
        cause = f"a board keeps at most {MAX_CLIENTS} clients"
        raise Mistake(
            cause, where=where(("max_clients",)), fix="Lower `max_clients`, or remove it."
        )


def _ipv4(chain: Chain) -> list[str]:
    return [it for it in chain.file.address if ipaddress.ip_address(it).version == 4]


def address(chain: Chain) -> str:
    return [*_ipv4(chain), DEFAULT_ADDRESS][0]


def ports(chain: Chain) -> list[int]:
    return [int(word[4:]) for word in chain.file.listen if word.startswith("udp/")]


def _is_limited(chain: Chain) -> bool:
    return "max_clients" in chain.file.model_fields_set


def clients(chain: Chain) -> int:
    if chain.file.sharing == "shared":
        return 1
    return chain.file.max_clients if _is_limited(chain) else DEFAULT_CLIENTS


def guard(chain: Chain) -> int:
    """The group that has `caplets`, or -1."""
    return next((n for n, it in enumerate(chain.groups) if it[0].is_built_in("caplets")), -1)


def header(chain: Chain, board: Board, key: bytes) -> str:
    file, own, sleep = chain.file, address(chain), chain.file.sleep
    poll = bytes([channel.VERSION, channel.Type.POLL]) + token.device_id(key)
    macros: dict[str, int | bytes | list[int]] = {
        "CLOCK_HZ": board.facts.clock_hz,
        "GROUPS": len(chain.groups),
        "GUARD": guard(chain),
        "STAGE_NAMES": " ".join(it.name for it in chain.stages).encode() + b"\0",
        "CLIENTS": clients(chain),
        "REFUSES_NEWCOMERS": _is_limited(chain),
        "KEY_SIZE": _KEY_SIZES[file.sharing],
        "IS_SHARED": file.sharing == "shared",
        "INSTANCES_END": file.sharing != "shared" or bool(file.idle_timeout),
        "IDLE_NS": file.idle_timeout or _IDLE_TIMEOUT,
        "CPU_LIMIT_NS": file.cpu_limit,
        "ADDRESS": socket.inet_aton(own),
        "MAC": frames.mac(own),
        "PORTS": [*ports(chain), 0],
        "ANSWERS_PING": file.listens_for("icmp"),
        "SLEEPS": bool(sleep),
        "EVERY_NS": sleep.every if sleep else 0,
        "AWAKE_NS": sleep.awake if sleep else 0,
        "NEXT_HOP": socket.inet_aton(sleep.router or sleep.hub[0]) if sleep else [0],
        "POLL": frames.udp((own, ports(chain)[0]), sleep.hub, poll) if sleep else [0],
    }

    def literal(value: int | bytes | list[int]) -> str:
        return f"({value:d})" if isinstance(value, int) else f"{{{', '.join(map(str, value))}}}"

    return "".join(f"#define {name} {literal(value)}\n" for name, value in macros.items())
