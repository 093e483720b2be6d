"""The rules by which partitions change owner. They do no I/O, so a seeded model tests them.

No two hosts may believe at once that they own a partition. An entry therefore changes in only two
ways, each by compare-and-swap:

- Its owner changes it, by `mark` and then by a `Decision`. The owner's daemon learns of a decision
  before the store does.
- The leader changes it by `take_over`, on the condition that the owner's term is over. That owner's
  daemon is then past its lease's deadline, and gets a new one only after it has the new table.
"""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from edgectl._internal.agent.partitions.table import Entry, Holder, Table
from edgectl._internal.daemon_protocol import PartitionOwner

Moves = dict[int, Holder]  # by partition, the next owner
Refusals = Container[tuple[int, Holder]]  # the moves that are not to be tried again for now


def owned_by(table: Table, holder: Holder) -> list[int]:
    return [partition for partition, entry in enumerate(table) if entry.owner == holder]


def for_daemon(table: Table, own: Holder) -> list[PartitionOwner | None]:
    """The table as the daemon of `own` gets it. A daemon knows hosts only by name, so it must not
    see what belongs to an earlier term of its host.
    """

    def is_earlier_term(holder: Holder) -> bool:
        return holder.host == own.host and holder != own

    def convert(entry: Entry) -> PartitionOwner | None:
        if not entry.owner or is_earlier_term(entry.owner):
            return None
        owner = PartitionOwner(host=entry.owner.host, epoch=entry.epoch)
        if entry.next and not is_earlier_term(entry.next):
            owner["next"] = entry.next.host
        return owner

    return [convert(entry) for entry in table]


def _shares(table: Table) -> Counter[Holder | None]:
    """How many partitions each holder will have once the moves under way are made."""
    return Counter(entry.next or entry.owner for entry in table)


def take_over(
    table: Table, is_over: Callable[[Holder], bool], heirs: Sequence[Holder], now_ms: int = 0
) -> Table:
    """Gives each partition that has no owner, or whose owner's term is over, to the heir that has
    the fewest. Of equals, that is the first.

    A partition that has had an owner gets an epoch of at least `now_ms`, the Unix time. A table
    from a backup of etcd lacks later epochs, and the object store refuses an owner below those.
    """
    entries = list(table)
    vacant = []
    for partition, entry in enumerate(table):
        if entry.owner and not is_over(entry.owner):
            continue
        if entry.next and not is_over(entry.next):  # it may have the instances already
            entries[partition] = Entry(entry.epoch + 1, entry.next)
        else:
            vacant.append(partition)
    shares = _shares(tuple(entries))
    for partition in vacant if heirs else []:
        heir = min(heirs, key=lambda holder: shares[holder])
        shares[heir] += 1
        entry = table[partition]
        # A next owner may have written to the object store in the epoch after the entry's.
        epoch = entry.epoch + (2 if entry.next else 1)
        entries[partition] = Entry(max(epoch, now_ms) if entry.epoch else epoch, heir)
    return tuple(entries)


def plan_balance(table: Table, own: Holder, group: Sequence[Holder], refused: Refusals) -> Moves:
    """The fewest moves from `own` that even out the shares of `group`, which includes it."""
    shares = _shares(table)
    # The odd partitions stay with holders that have them already.
    even, odd = divmod(len(table), len(group))
    ranked = sorted(group, key=lambda holder: shares[holder] <= even)
    quotas = {holder: even + 1 if rank < odd else even for rank, holder in enumerate(ranked)}
    moves: Moves = {}
    for partition in owned_by(table, own):
        if shares[own] <= quotas[own]:
            break
        short = [it for it in group if shares[it] < quotas[it] and (partition, it) not in refused]
        if short and not table[partition].next:
            moves[partition] = target = min(short, key=lambda holder: shares[holder])
            shares[target] += 1
            shares[own] -= 1
    return moves


def plan_evacuation(
    table: Table, own: Holder, targets: Sequence[Holder], preferred: str | None, refused: Refusals
) -> Moves:
    """Moves all that `own` has: to the host `preferred`, or else to the target with the fewest."""
    shares = _shares(table)
    moves: Moves = {}
    for partition in owned_by(table, own):
        willing = [holder for holder in targets if (partition, holder) not in refused]
        if willing and not table[partition].next:
            moves[partition] = target = min(
                willing, key=lambda holder: (holder.host != preferred, shares[holder])
            )
            shares[target] += 1
    return moves


def mark(table: Table, moves: Moves) -> Table:
    """Records moves before they start, so that the leader can settle those of a lost source."""
    return tuple(
        entry._replace(next=moves[partition]) if partition in moves else entry
        for partition, entry in enumerate(table)
    )


class Decision(NamedTuple):
    """An owner's change of one of its entries. It lapses if the stored entry changes first."""

    before: Entry
    after: Entry


def moved(entry: Entry) -> Decision:
    """For a move that has been made, or may have been.

    If the next owner has been lost meanwhile, `take_over` replaces it in the epoch after this one.
    """
    return Decision(entry, Entry(entry.epoch + 1, entry.next))


def stayed(entry: Entry) -> Decision:
    """For a move that was refused or never tried. The epoch stays, and so do the instances."""
    return Decision(entry, entry._replace(next=None))


def released(entry: Entry) -> Decision:
    """For a partition whose owner no longer serves the chain."""
    return Decision(entry, Entry(entry.epoch))


def with_decisions(table: Table, decisions: Mapping[int, Decision]) -> Table:
    entries = list(table)
    for partition, decision in decisions.items():
        if entries[partition] == decision.before:
            entries[partition] = decision.after
    return tuple(entries)
