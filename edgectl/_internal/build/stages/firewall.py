"""Packs a firewall's rules as `struct rule`, one for each combination of a rule's lists."""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import fields, traffic
from edgectl._internal.errors import shown, suggest

MAX_RULES = 512
_RULE = struct.Struct("<7Bx4H16s16s")
_WAYS = {"out": 1, "in": 2, "both": 3}
_READERS: dict[str, Callable[[list[str]], Any]] = {
    "action": lambda words: fields.choice(",".join(words), ["accept", "drop"]),
    "direction": lambda words: fields.choice(",".join(words), list(_WAYS)),
    "proto": traffic.protocols,
    "source": lambda words: traffic.prefixes(words, MAX_RULES),
    "destination": lambda words: traffic.prefixes(words, MAX_RULES),
    "port": traffic.ports,
    "source_port": traffic.ports,
}


def _read(stage: Stage, place: str, given: dict[str, list[str]]) -> dict[str, Any]:
    rule = {}
    try:
        for name, words in given.items():
            if name not in _READERS:
                raise ValueError(f"a rule has no such key\n{suggest(name, _READERS)}")
            rule[name] = _READERS[name](words)
        if "action" not in rule:
            name = "action"
            raise ValueError("a rule needs it\nAdd `action: accept` or `action: drop`.")
        if {"port", "source_port"} & rule.keys():
            name = "proto"
            rule[name] = traffic.with_ports(rule.get(name, []))
    except ValueError as error:
        cause, _, fix = str(error).partition("\n")
        raise stage.mistake(f"{place}.{name}", f"{shown(name)}: {cause}", fix) from None
    return rule


def _packed(rule: dict[str, Any]) -> Iterator[bytes]:
    for version in (4, 6) if {"source", "destination"} & rule.keys() else (0,):
        anywhere = traffic.prefix("::/0" if version == 6 else "0.0.0.0/0")
        lists = [
            *(
                [it for it in rule.get(end, [anywhere]) if it.version == anywhere.version]
                for end in ("source", "destination")
            ),
            rule.get("proto", [(0, 255)]),
            *(rule.get(name, [(0, 65535)]) for name in ("source_port", "port")),
        ]
        for source, destination, protocols, source_ports, ports in itertools.product(*lists):
            yield _RULE.pack(
                *(rule["action"] == "accept", _WAYS[rule.get("direction", "both")], version),
                *(*protocols, source.prefixlen, destination.prefixlen, *source_ports, *ports),
                *(source.network_address.packed, destination.network_address.packed),
            )


def encode(stage: Stage) -> None:
    given: dict[str, dict[str, list[str]]] = {}
    for name in [name for name in stage.settings if name.startswith("rules.")]:
        _, index, key, *rest = name.split(".")
        if rest and not (len(rest) == 1 and rest[0].isdecimal()):
            raise stage.mistake(
                name, f"{shown(key)} must be a value or a list", "Check the indentation."
            )
        given.setdefault(f"rules.{index}", {}).setdefault(key, []).append(stage.settings.pop(name))
    packed: list[bytes] = []
    for place, rule in given.items():
        own = list(itertools.islice(_packed(_read(stage, place, rule)), MAX_RULES + 1))
        if not own:
            raise stage.mistake(
                place, "no packet has such a source and destination", "Use one IP version for both."
            )
        packed += own
        if len(packed) > MAX_RULES:
            cause = f"there are over {MAX_RULES} rules, counting each combination of a rule's lists"
            raise stage.mistake(place, cause, "Use ranges and shorter prefixes.")
    if packed:
        stage.settings["rules"] = b"".join(packed).hex()


def prepare(stage: Stage, _: Chain) -> None:
    if not stage.settings:
        stage.settings = {"rules.0.action": "accept", "rules.0.direction": "out"}
    encode(stage)
    stage.settings = {"rules": "", "default": "drop"} | stage.settings
