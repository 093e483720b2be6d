"""The build's part of the `firewall` stage: packs its rules as firewall.c's `struct rule`.

A typed rule may have lists, and becomes one struct for each combination of their entries. The stage
gets them all, in hexadecimal, as its setting `rules`.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import fields, traffic
from edgectl._internal.errors import Mistake, shown, suggest

MAX_RULES = 512  # after lists are expanded
_RULE = struct.Struct("<7Bx4H16s16s")  # struct rule
_DIRECTIONS = {"out": 1, "in": 2, "both": 3}  # a bit for each `enum fwp_direction`
_ANY_VERSION = 0
_ANY_PROTOCOL = traffic.Range(0, traffic.MAX_PROTOCOL)
_ANY_PORT = traffic.Range(0, fields.MAX_PORT)

# The reader for each key of a rule.
_READERS: dict[str, Callable[[list[str]], Any]] = {
    "action": lambda words: fields.choice(",".join(words), ["accept", "drop"]),
    "direction": lambda words: fields.choice(",".join(words), list(_DIRECTIONS)),
    "proto": traffic.protocols,
    "source": lambda words: traffic.prefixes(words, MAX_RULES),
    "destination": lambda words: traffic.prefixes(words, MAX_RULES),
    "port": traffic.ports,
    "source_port": traffic.ports,
}


def _pop_typed_rules(stage: Stage) -> dict[str, dict[str, list[str]]]:
    """Removes the settings `rules.N.KEY` and `rules.N.KEY.M`, and groups them by `rules.N`."""
    rules: dict[str, dict[str, list[str]]] = {}
    for name in [name for name in stage.settings if name.startswith("rules.")]:
        _, index, key, *rest = name.split(".")
        is_list_entry = len(rest) == 1 and rest[0].isdecimal()
        if rest and not is_list_entry:
            cause = f"{shown(key)} must be a value or a list"
            raise stage.mistake(name, cause, "Check the indentation.")
        rule = rules.setdefault(f"rules.{index}", {})
        rule.setdefault(key, []).append(stage.settings.pop(name))
    return rules


def _read_rule(stage: Stage, setting: str, typed: dict[str, list[str]]) -> dict[str, Any]:
    """Parses the values of one rule, whose dotted name is `setting`."""

    def mistake(key: str, message: ValueError | str) -> Mistake:
        cause, _, fix = str(message).partition("\n")
        return stage.mistake(f"{setting}.{key}", f"{shown(key)}: {cause}", fix)

    rule = {}
    for key, words in typed.items():
        if key not in _READERS:
            raise mistake(key, f"a rule has no such key\n{suggest(key, _READERS)}")
        try:
            rule[key] = _READERS[key](words)
        except ValueError as error:
            raise mistake(key, error) from None
    if "action" not in rule:
        raise mistake("action", "a rule needs it\nAdd `action: accept` or `action: drop`.")
    if "port" in rule or "source_port" in rule:
        try:
            rule["proto"] = traffic.with_ports(rule.get("proto", []))
        except ValueError as error:
            raise mistake("proto", error) from None
    return rule


def _prefixes(rule: dict[str, Any], key: str, version: int) -> list[traffic.Prefix]:
    """A rule's sources or destinations of one IP version. If it has no such key, all addresses."""
    if key not in rule:
        return [traffic.prefix("::/0" if version == 6 else "0.0.0.0/0")]
    return [prefix for prefix in rule[key] if prefix.version == version]


def _pack_rule(rule: dict[str, Any]) -> Iterator[bytes]:
    names_addresses = "source" in rule or "destination" in rule
    versions = (4, 6) if names_addresses else (_ANY_VERSION,)
    for version in versions:
        combinations = itertools.product(
            _prefixes(rule, "source", version),
            _prefixes(rule, "destination", version),
            rule.get("proto", [_ANY_PROTOCOL]),
            rule.get("source_port", [_ANY_PORT]),
            rule.get("port", [_ANY_PORT]),
        )
        for source, destination, protocols, source_ports, ports in combinations:
            yield _RULE.pack(
                rule["action"] == "accept",
                _DIRECTIONS[rule.get("direction", "both")],
                version,
                *protocols,
                source.prefixlen,
                destination.prefixlen,
                *source_ports,
                *ports,
                source.network_address.packed,
                destination.network_address.packed,
            )


def encode(stage: Stage) -> None:
    packed: list[bytes] = []
    for setting, typed in _pop_typed_rules(stage).items():
        rule = _read_rule(stage, setting, typed)
        # A rule's combinations can be very many, so no more are made than it takes to refuse it.
        structs = list(itertools.islice(_pack_rule(rule), MAX_RULES + 1))
        if not structs:
            cause = "no packet has such a source and destination"
            raise stage.mistake(setting, cause, "Use one IP version for both.")
        packed += structs
        if len(packed) > MAX_RULES:
            cause = f"there are over {MAX_RULES} rules, counting each combination of a rule's lists"
            raise stage.mistake(setting, cause, "Use ranges and shorter prefixes.")
    if packed:
        stage.settings["rules"] = b"".join(packed).hex()


def prepare(stage: Stage, _: Chain) -> None:
    """A firewall with no settings at all accepts the connections that its clients open."""
    if not stage.settings:
        stage.settings = {"rules.0.action": "accept", "rules.0.direction": "out"}
    encode(stage)
    stage.settings = {"rules": "", "default": "drop"} | stage.settings
