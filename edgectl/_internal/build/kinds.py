"""Follows the kind of message through a chain's stages, and finds what would mend a misfit.

UDP and TCP are followed apart, since `udp` and `tcp` let each other's traffic through.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from edgectl._internal.build import stages
from edgectl._internal.config import model

# The built-in stages that turn one kind into another, in each way that they can be stacked.
_ADAPTERS = (["udp"], ["tcp"], ["http"], ["tcp", "http"])


@dataclass(frozen=True)
class Signature:
    """What a stage takes and gives."""

    name: str
    takes: Sequence[str]
    gives: str | None  # None: what it took
    socket: str | None

    @classmethod
    def of_built_in(cls, name: str) -> Self:
        declared = stages.declaration(name)
        takes = declared.get("takes", model.KINDS)
        return cls(name, takes, declared.get("gives"), declared.get("socket"))

    @classmethod
    def of_entry(cls, entry: model.Stage) -> Self:
        """An entry with a mistake of its own takes anything."""
        if (name := str(entry.use).lower()) in stages.names():
            return cls.of_built_in(name)
        takes = ["datagram"] if entry.service else model.KINDS
        return cls(entry.source[0] if entry.source else name, takes, entry.gives, None)


class Traffic:
    """What a chain gets from its clients."""

    def __init__(self, file: model.ChainFile) -> None:
        self.listened = [name for name in ("udp", "tcp") if file.listens_for(name)]
        self.is_middlebox = bool(file.match)
        # The protocols of a stage's two `takes`, and of its two `gives`.
        self.tracks = (self.listened * 2 or ["udp", "udp"])[:2]

    def starves(self, stage: Signature) -> bool:
        return bool(stage.socket and self.listened and stage.socket not in self.listened)

    def after(self, stage: Signature, protocol: str, kind: str) -> str | None:
        """The kind that leaves the stage, or None if the stage does not take this one."""
        if len(self.listened) == 2 and stage.socket not in (None, protocol):
            return kind
        return (stage.gives or kind) if kind in stage.takes else None

    def fits(self, chain: Sequence[Signature]) -> bool:
        for protocol in self.tracks:
            kind: str | None = "packet"
            for stage in chain:
                kind = self.after(stage, protocol, str(kind))
                if not kind or self.starves(stage) or (self.is_middlebox and kind != "packet"):
                    return False
        return True

    def advice(self, chain: list[Signature], index: int) -> str:
        """For the first stage that does not fit. A change is advised only if it makes that fit."""
        for stages_to_fit in (chain, chain[: index + 1]):
            for changed, advice in _changes(stages_to_fit, index):
                if self.fits(changed):
                    return advice
        stage = chain[index]
        if self.is_middlebox:
            return "A middlebox's stages all take packets. For a service, use `listen`."
        if "packet" not in stage.takes:
            needed = "udp" if "datagram" in stage.takes else "tcp"
            other = "tcp" if needed == "udp" else "udp"
            is_for_both = {"datagram", "stream"} <= {*stage.takes}
            only = f"`{stage.name}` works only over {needed.upper()}"
            if not is_for_both and self.listened == [other]:
                return f"{only}. Listen on a `{needed}/` port, and start with `- use: {needed}`."
            if not is_for_both and len(self.listened) == 2:
                return f"{only}. Serve the `{other}/` port of `listen` from a chain of its own."
        if len(self.listened) == 2 and not {"udp", "tcp"} <= {it.socket for it in chain[:index]}:
            return "With ports of both protocols, it needs `- use: udp` and `- use: tcp` before it."
        return "Moving one stage would not help. Remove this one, or the one that gives those."


def _changes(chain: list[Signature], index: int) -> Iterator[tuple[list[Signature], str]]:
    """Each chain that is one moved stage or some added adapters away, with how to get there."""
    stage = chain[index]
    for to in reversed(range(index)):
        moved = [*chain[:to], stage, *chain[to:index], *chain[index + 1 :]]
        yield moved, f"Change the order: put `{stage.name}` before `{chain[to].name}`."
    for later in range(index + 1, len(chain)):
        moved = [*chain[:index], chain[later], *chain[index:later], *chain[later + 1 :]]
        yield moved, f"Change the order: put `{chain[later].name}` before `{stage.name}`."
    for names in _ADAPTERS:
        added = [*chain[:index], *map(Signature.of_built_in, names), *chain[index:]]
        yield added, f"Put {' and '.join(f'`- use: {it}`' for it in names)} before it."
