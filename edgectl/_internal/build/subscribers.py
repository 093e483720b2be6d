"""Subscribers as operators write them, checked against a chain and put as its host takes them."""

import collections
from ipaddress import ip_network
from pathlib import Path
from typing import Any

import click

from edgectl._internal.build import stages
from edgectl._internal.config import fields, traffic
from edgectl._internal.config.document import Document, Key, Limits
from edgectl._internal.errors import Mistake, shown, suggest

_EXAMPLE = "Write each like `shop: {prefixes: 198.18.0.16/28, with: {ratelimit: {rate: 10Mbit}}}`."
LIMITS = Limits(32 << 20, 4_000_000, _EXAMPLE, "Split it, and load each part.")


def read(path: Path) -> Document:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise Mistake(
            "subscribers come from YAML or JSON, not a table", where=str(path), fix=_EXAMPLE
        )
    from edgectl._internal.config import bulk_document  # `client set` has no need of it

    return bulk_document.read(path, LIMITS)


class _Encoder:
    def __init__(self, document: Document, chain: dict[str, Any]) -> None:
        self.document = document
        groups = (group for group in chain["groups"] if not group.get("required"))
        own = [stage for group in groups for stage in group["stages"]]
        self.stages = {stage["name"]: stage["built_in"] for stage in own}
        self.counts = collections.Counter(stage["name"] for stage in own)
        self.known: dict[str, dict[str, str]] = {}  # many subscribers have the same plan
        matches = chain["matches"] if all(each["clients"] for each in chain["matches"]) else []
        self.matched = [ip_network(prefix) for each in matches for prefix in each["clients"]]
        # The first prefix whose traffic would not reach the chain, unless a plugin sent it there.
        self.unmatched: str | None = None

    def mistake(self, key: Key, message: ValueError | str) -> Mistake:
        return Mistake.of(message, self.document.where(key))

    def folded(self, key: Key, value: object, known: list[str], what: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.mistake(key, f"{shown(key[-1])} must be a map\n{_EXAMPLE}")
        if all(typed in known for typed in value):
            return value
        folded = {}
        for typed, inner in value.items():
            word = next((it for it in known if it.lower() == typed.strip().lower()), None)
            if word is None or word in folded:
                problem = f"{shown(typed)} is given twice\nRemove one of the two."
                raise self.mistake(
                    (*key, typed),
                    problem if word else f"{what} {shown(typed)}\n{suggest(typed, known)}",
                )
            folded[word] = inner
        return folded

    def settings(self, key: Key, name: str, given: Any) -> dict[str, str]:
        if self.counts[name] > 1:
            raise self.mistake(
                key, f"the chain has several `{name}` stages\nSet them in chain.yaml."
            )
        try:
            settings = fields.settings(given)
        except ValueError as error:
            raise self.mistake(key, f"`{name}`: {error}") from None
        if any(it.startswith(fields.SECRET) and it != fields.EMPTY for it in settings.values()):
            raise self.mistake(
                key, "a subscriber's setting cannot be a secret\nGive the value itself."
            )
        if self.stages[name]:
            stage = stages.Stage(
                self.document,
                key,
                name,
                "",
                [],
                stages.declaration(name),
                settings=settings,
                settings_key=(),
            )
            if not stage.declaration.get("per_client"):
                raise self.mistake(
                    key, f"`{name}` has no settings for one subscriber\nSet them in chain.yaml."
                )
            stages.check_settings(stage)
            stage.hook("encode")
            return stage.settings
        # An empty list also takes the place of the chain's.
        return {key: value.replace(fields.EMPTY, "") for key, value in settings.items()}

    def client(self, name: str, value: object) -> dict[str, Any]:
        entry = self.folded((name,), value, ["prefixes", "with"], "unknown key")
        try:
            place: Key = (name,)
            name = fields.name(name)
            if "prefixes" not in entry:
                raise ValueError(f"subscriber {shown(name)} has no `prefixes`\n{_EXAMPLE}")
            place = (name, "prefixes")
            networks = traffic.prefixes(entry["prefixes"])
        except ValueError as error:
            raise self.mistake(place, error) from None
        prefixes = list(map(str, networks))
        for network in networks if self.matched and not self.unmatched else []:
            if not any(_overlap(network, it) for it in self.matched):
                self.unmatched = self.unmatched or str(network)
        given = self.folded(
            (name, "with"), entry.get("with", {}), list(self.stages), "the chain has no stage"
        )
        settings = {}
        for stage, own in given.items():
            if (text := repr([stage, own])) not in self.known:
                self.known[text] = self.settings((name, "with", stage), stage, own)
            settings[stage] = self.known[text]
        return {"name": name, "prefixes": prefixes, "settings": settings, "given": given}


def _overlap(one: traffic.Prefix, other: traffic.Prefix) -> bool:
    """As `overlaps`, which is slow enough to count in a file of 100,000."""
    free_bits = one.max_prefixlen - min(one.prefixlen, other.prefixlen)
    difference = int(one.network_address) ^ int(other.network_address)
    return one.version == other.version and not difference >> free_bits


def edit(document: Document, chain: dict[str, Any], *, replace: bool = False) -> dict[str, Any]:
    """The edit that gives a chain all of a file's subscribers."""
    encoder = _Encoder(document, chain)
    if not isinstance(document.value, dict):
        raise encoder.mistake((), f"it must be a map from names to subscribers\n{_EXAMPLE}")
    clients = []
    owners: dict[str, str] = {}
    for name, value in document.value.items():
        clients.append(encoder.client(name, value))
        for prefix in clients[-1]["prefixes"]:
            if owners.setdefault(prefix, name) != name:
                raise encoder.mistake(
                    (name, "prefixes"),
                    f"{shown(owners[prefix])} has `{prefix}` too\nTake it from one of them.",
                )
    if unmatched := encoder.unmatched:
        where = document.where((owners[unmatched], "prefixes"))
        click.echo(f"{where}: warning: the chain's `match` leaves out {unmatched}", err=True)
    return {"replace": replace, "remove": [], "set": clients}
