"""Type-checks a chain: each stage must take the kind of message that the one before it gives.

For a stage that does not, this searches for a small change to advise. UDP and TCP are followed
separately, since the stages `udp` and `tcp` let each other's traffic through unchanged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from edgectl._internal.build import stages
from edgectl._internal.config import model

# The built-in stages that turn one kind into another, in each way that they can be stacked.
_ADAPTERS = (["udp"], ["tcp"], ["http"], ["tcp", "http"])


@dataclass(frozen=True)
class Signature:
    """What a stage takes and gives."""

    name: str
    takes: Sequence[str]
    gives: str | None  # None if it gives the kind that it took
    socket: str | None  # the one protocol that it handles, for the stages `udp` and `tcp`

    @classmethod
    def of_built_in(cls, name: str) -> Self:
        declaration = stages.declaration(name)
        takes = declaration.get("takes", model.KINDS)
        return cls(name, takes, declaration.get("gives"), declaration.get("socket"))

    @classmethod
    def of_entry(cls, entry: model.Stage) -> Self:
        """For an entry of `stages`. An invalid one takes any kind, and chain.py reports it."""
        if (name := str(entry.use).lower()) in stages.names():
            return cls.of_built_in(name)
        if entry.is_program:
            name = entry.program[0] if entry.program else str(entry.image or entry.unikernel)
            return cls(name, ["datagram", "stream"], gives=None, socket=None)
        takes = ["datagram", "stream"] if entry.service else model.KINDS
        return cls(entry.source[0] if entry.source else name, takes, entry.gives, socket=None)


class _Change(NamedTuple):
    """A chain that differs a little from the user's, and the words that advise making it."""

    chain: list[Signature]
    advice: str


class Traffic:
    """The protocols that a chain gets from its clients, and how they pass through stages."""

    def __init__(self, file: model.ChainFile) -> None:
        self.listened = [name for name in ("udp", "tcp") if file.serves(name)]
        self.has_both = len(self.listened) == 2
        self.is_middlebox = bool(file.match)
        self.is_internal = file.is_internal
        self.first_kind = "stream" if file.is_internal else "packet"
        # The protocols that are followed for `Kinds.other` and `Kinds.tcp`. They are the same
        # unless the chain listens for both.
        self.other_protocol = self.listened[0] if self.listened else "udp"
        self.tcp_protocol = self.listened[-1] if self.listened else "udp"

    def starves(self, stage: Signature) -> bool:
        """Whether the stage handles only a protocol that the chain does not listen for."""
        return bool(stage.socket and self.listened and stage.socket not in self.listened)

    def kind_after(self, stage: Signature, protocol: str, kind: str) -> str | None:
        """The kind that leaves the stage when `kind` arrives, or None if the stage refuses it."""
        if self.has_both and stage.socket not in (None, protocol):
            return kind
        if kind not in stage.takes:
            return None
        return stage.gives or kind

    def fits(self, chain: Sequence[Signature]) -> bool:
        """Whether every stage takes what reaches it."""
        for protocol in (self.other_protocol, self.tcp_protocol):
            kind = self.first_kind
            for stage in chain:
                given = self.kind_after(stage, protocol, kind)
                if not given or self.starves(stage) or (self.is_middlebox and given != "packet"):
                    return False
                kind = given
        return True

    def advice(self, chain: list[Signature], index: int) -> str:
        """The fix to show for `chain[index]`, which is the first stage that does not fit."""
        # A change that mends the whole chain is better than one that mends it only this far.
        for stages_to_fit in (chain, chain[: index + 1]):
            for change in _changes(stages_to_fit, index):
                if self.fits(change.chain):
                    return change.advice

        stage = chain[index]
        if self.is_middlebox:
            return "A middlebox's stages all take packets. For a service, use `listen`."
        if self.is_internal and not {"stream", "request"} & {*stage.takes}:
            return "A chain without `listen` gets streams from its callers. Give it a `listen`."
        works_over_both = "datagram" in stage.takes and "stream" in stage.takes
        if "packet" not in stage.takes and not works_over_both:
            needed = "udp" if "datagram" in stage.takes else "tcp"
            other = "tcp" if needed == "udp" else "udp"
            only = f"`{stage.name}` works only over {needed.upper()}"
            if self.listened == [other]:
                return f"{only}. Listen on a `{needed}/` port, and start with `- use: {needed}`."
            if self.has_both:
                return f"{only}. Serve the `{other}/` port of `listen` from a chain of its own."
        handled_before = {earlier.socket for earlier in chain[:index]}
        if self.has_both and not handled_before.issuperset(("udp", "tcp")):
            return "With ports of both protocols, it needs `- use: udp` and `- use: tcp` before it."
        return "Moving one stage would not help. Remove this one, or the one that gives those."


def _changes(chain: list[Signature], index: int) -> Iterator[_Change]:
    """The candidates: `chain[index]` moved earlier, or a later stage or adapters put before it."""
    stage = chain[index]
    for earlier in reversed(range(index)):
        moved = [*chain[:earlier], stage, *chain[earlier:index], *chain[index + 1 :]]
        advice = f"Change the order: put `{stage.name}` before `{chain[earlier].name}`."
        yield _Change(moved, advice)
    for later in range(index + 1, len(chain)):
        moved = [*chain[:index], chain[later], *chain[index:later], *chain[later + 1 :]]
        yield _Change(moved, f"Change the order: put `{chain[later].name}` before `{stage.name}`.")
    for names in _ADAPTERS:
        added = [*chain[:index], *map(Signature.of_built_in, names), *chain[index:]]
        entries = " and ".join(f"`- use: {name}`" for name in names)
        yield _Change(added, f"Put {entries} before it.")
