"""Checks an operator's subscribers against a running chain, and encodes them for its host.

A subscriber is a name, some IP prefixes, and settings for the chain's stages. `chain` here is the
JSON in which the host's API describes a chain. A file may hold 100,000 subscribers.
"""

import collections
from ipaddress import ip_network
from pathlib import Path
from typing import Any

import click

from edgectl._internal.build import stage_settings, stages
from edgectl._internal.config import fields, traffic
from edgectl._internal.config.document import Document, Key, Limits
from edgectl._internal.daemon_protocol import Subscriber, SubscribersEdit
from edgectl._internal.errors import Mistake, shown, suggest

_EXAMPLE = "Write each like `shop: {prefixes: 198.18.0.16/28, with: {ratelimit: {rate: 10Mbit}}}`."
LIMITS = Limits(
    size=32 << 20, values=4_000_000, content=_EXAMPLE, too_much="Split it, and load each part."
)


def read(path: Path) -> Document:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise Mistake(
            "subscribers come from YAML or JSON, not a table", where=str(path), fix=_EXAMPLE
        )
    from edgectl._internal.config import bulk_document  # slow to import

    return bulk_document.read(path, LIMITS)


class _Encoder:
    def __init__(self, document: Document, chain: dict[str, Any]) -> None:
        self.document = document
        # The groups that the host's operator requires around every chain take no such settings.
        groups = (group for group in chain["groups"] if not group.get("required"))
        chain_stages = [stage for group in groups for stage in group["stages"]]
        self.is_built_in = {stage["name"]: stage["built_in"] for stage in chain_stages}
        self.stage_counts = collections.Counter(stage["name"] for stage in chain_stages)
        # Encoded settings, by stage and typed settings, since many subscribers have the same plan.
        self.encoded: dict[str, dict[str, str]] = {}
        # The client prefixes in the chain's `match`, or none if it matches any client.
        self.matched: list[traffic.Prefix] = []
        if all(match["clients"] for match in chain["matches"]):
            self.matched = [
                ip_network(prefix) for match in chain["matches"] for prefix in match["clients"]
            ]
        # The first prefix whose traffic would not reach the chain, unless a plugin sent it there.
        self.unmatched: str | None = None

    def mistake(self, key: Key, message: ValueError | str) -> Mistake:
        return Mistake.of(message, self.document.where(key))

    def with_known_keys(
        self, key: Key, value: object, known: list[str], if_unknown: str
    ) -> dict[str, Any]:
        """Returns a map with its keys spelt as in `known`. `if_unknown` starts the error."""
        if not isinstance(value, dict):
            raise self.mistake(key, f"{shown(key[-1])} must be a map\n{_EXAMPLE}")
        if all(typed in known for typed in value):
            return value
        respelt = {}
        for typed, inner in value.items():
            word = next((name for name in known if name.lower() == typed.strip().lower()), None)
            if word is None:
                message = f"{if_unknown} {shown(typed)}\n{suggest(typed, known)}"
                raise self.mistake((*key, typed), message)
            if word in respelt:
                message = f"{shown(typed)} is given twice\nRemove one of the two."
                raise self.mistake((*key, typed), message)
            respelt[word] = inner
        return respelt

    def settings(self, key: Key, stage_name: str, given: Any) -> dict[str, str]:
        """Encodes a subscriber's settings for one stage."""
        if self.stage_counts[stage_name] > 1:
            cause = f"the chain has several `{stage_name}` stages"
            raise self.mistake(key, f"{cause}\nSet them in chain.yaml.")
        try:
            settings = fields.settings(given)
        except ValueError as error:
            raise self.mistake(key, f"`{stage_name}`: {error}") from None
        for value in settings.values():
            if value.startswith(fields.SECRET) and value != fields.EMPTY:
                cause = "a subscriber's setting cannot be a secret"
                raise self.mistake(key, f"{cause}\nGive the value itself.")
        if not self.is_built_in[stage_name]:
            # An empty list is kept, as empty text, since it overrides the chain's list.
            return {name: value.replace(fields.EMPTY, "") for name, value in settings.items()}

        stage = stages.Stage(
            self.document,
            key,
            stage_name,
            group="",
            sources=[],
            declaration=stages.declaration(stage_name),
            settings=settings,
            settings_key=(),
        )
        if not stage.declaration.get("per_client"):
            cause = f"`{stage_name}` has no settings for one subscriber"
            raise self.mistake(key, f"{cause}\nSet them in chain.yaml.")
        stage_settings.check(stage)
        stage.hook("encode")
        return stage.settings

    def subscriber(self, typed_name: str, value: object) -> Subscriber:
        """Encodes one entry of the file."""
        entry = self.with_known_keys((typed_name,), value, ["prefixes", "with"], "unknown key")
        try:
            name = fields.name(typed_name)
            if "prefixes" not in entry:
                raise ValueError(f"subscriber {shown(name)} has no `prefixes`\n{_EXAMPLE}")
        except ValueError as error:
            raise self.mistake((typed_name,), error) from None
        try:
            networks = traffic.prefixes(entry["prefixes"])
        except ValueError as error:
            raise self.mistake((name, "prefixes"), error) from None
        if self.matched and not self.unmatched:
            self.unmatched = self.first_unmatched(networks)

        given = self.with_known_keys(
            (name, "with"), entry.get("with", {}), list(self.is_built_in), "the chain has no stage"
        )
        settings = {}
        for stage, typed_settings in given.items():
            plan = repr([stage, typed_settings])
            if plan not in self.encoded:
                self.encoded[plan] = self.settings((name, "with", stage), stage, typed_settings)
            settings[stage] = self.encoded[plan]
        prefixes = list(map(str, networks))
        return {"name": name, "prefixes": prefixes, "settings": settings, "given": given}

    def first_unmatched(self, networks: list[traffic.Prefix]) -> str | None:
        for network in networks:
            if not any(_overlap(network, matched) for matched in self.matched):
                return str(network)
        return None


def _overlap(one: traffic.Prefix, other: traffic.Prefix) -> bool:
    """A faster `one.overlaps(other)`: whether they agree in all the bits of the shorter prefix."""
    host_bits = one.max_prefixlen - min(one.prefixlen, other.prefixlen)
    difference = int(one.network_address) ^ int(other.network_address)
    return one.version == other.version and difference >> host_bits == 0


def edit(document: Document, chain: dict[str, Any], *, replace: bool = False) -> SubscribersEdit:
    """The body of the API request that gives a chain all of a file's subscribers.

    With `replace`, the request also removes the subscribers that the file does not have.
    """
    encoder = _Encoder(document, chain)
    if not isinstance(document.value, dict):
        raise encoder.mistake((), f"it must be a map from names to subscribers\n{_EXAMPLE}")
    subscribers = []
    owners: dict[str, str] = {}  # subscribers' names, by prefix
    for name, value in document.value.items():
        subscriber = encoder.subscriber(name, value)
        subscribers.append(subscriber)
        for prefix in subscriber["prefixes"]:
            owner = owners.setdefault(prefix, name)
            if owner != name:
                message = f"{shown(owner)} has `{prefix}` too\nTake it from one of them."
                raise encoder.mistake((name, "prefixes"), message)
    if unmatched := encoder.unmatched:
        where = document.where((owners[unmatched], "prefixes"))
        click.echo(f"{where}: warning: the chain's `match` leaves out {unmatched}", err=True)
    return {"replace": replace, "remove": [], "set": subscribers}
