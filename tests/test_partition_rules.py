"""The rules by which partitions change owner, in a seeded model with no etcd, daemon or clock.

Each activity of the model is a generator, which may be held up at any `yield` for any time. So
requests and answers arrive late, copies of the store are stale, and hosts freeze.
"""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from edgectl._internal.agent.partitions import rules, table
from edgectl._internal.agent.partitions.table import EMPTY, Entry, Holder
from edgectl._internal.agent.store.etcd_store import lease_deadline
from edgectl._internal.config.units import SECOND

TTL = 10
NAMES = "abc"


class Presence(NamedTuple):
    term: str
    lease: int
    revision: int


class Records(NamedTuple):
    """etcd's contents at one revision."""

    entries: tuple
    table_revision: int
    hosts: dict

    def is_live(self, holder):
        return holder.host in self.hosts and self.hosts[holder.host].term == holder.term

    def revision_of(self, host):
        return self.hosts[host].revision if host in self.hosts else 0


class Daemon:
    """What a daemon believes. A move's outcome runs ahead of the table until that catches up."""

    def __init__(self, size):
        self.listed, self.moved, self.until = [None] * size, {}, 0

    def define(self, owners):
        self.listed = owners
        self.moved = {
            partition: owner
            for partition, owner in self.moved.items()
            if not owners[partition] or owners[partition]["epoch"] < owner["epoch"]
        }

    def owner(self, partition):
        return self.listed[partition] and self.moved.get(partition, self.listed[partition])


class Host:
    def __init__(self, world, name):
        self.world, self.chance = world, world.chance
        self.own = Holder(name, str(next(world.numbers)))
        self.daemon = Daemon(len(world.now.entries))
        self.seen = len(world.history) - 1
        self.lease, self.deadline, self.decisions = None, 0, {}
        self.to_daemon = []  # requests on their way, in order
        self.frozen_until = 0
        self.activities = [
            it() for it in (self.watch, self.renew, self.publish, self.deliver, self.feed)
        ] + [self.lead(), self.give()]

    @property
    def copy(self):
        return self.world.history[self.seen]

    def watch(self):
        while True:
            self.seen = self.chance.randint(self.seen, len(self.world.history) - 1)
            self.decisions = {
                partition: it
                for partition, it in self.decisions.items()
                if self.copy.entries[partition] == it.before
            }
            yield

    def renew(self):
        world = self.world
        while True:
            sent = world.time
            yield
            lease = self.lease if self.lease in world.leases else next(world.numbers)
            world.leases[lease] = world.time + TTL * SECOND
            yield
            if world.flaw == "the deadline counts from the answer":
                sent = world.time
            self.lease, self.deadline = lease, lease_deadline(sent, TTL)

    def is_attached(self):
        presence = self.copy.hosts.get(self.own.host)
        return presence and (presence.term, presence.lease) == (self.own.term, self.lease)

    def publish(self):
        while True:
            if not self.is_attached():
                revision = self.copy.revision_of(self.own.host)
                self.world.send(self.world.put_presence, self.own, self.lease, revision)
            yield

    def send_table(self):
        entries = rules.with_decisions(self.copy.entries, self.decisions)
        if self.world.flaw == "a restart keeps its partitions":
            owners = rules.for_daemon(entries, Holder("", ""))
        else:
            owners = rules.for_daemon(entries, self.own)
        self.to_daemon.append(lambda: self.daemon.define(owners))

    def deliver(self):
        while True:
            for _ in range(self.chance.randint(0, len(self.to_daemon))):
                self.to_daemon.pop(0)()
            yield

    def feed(self):
        while True:
            self.send_table()
            if self.is_attached() or self.world.flaw == "a lease counts without its presence":
                self.to_daemon.append(
                    lambda until=self.deadline: setattr(self.daemon, "until", until)
                )
            yield

    def lead(self):
        """Every host believes that it leads."""
        while True:
            copy, relied_on = self.copy, set()

            def is_over(holder, copy=copy, relied_on=relied_on):
                if not copy.is_live(holder):
                    relied_on.add(holder.host)
                return not copy.is_live(holder)

            after = rules.take_over(copy.entries, is_over, self.live_holders())
            if self.world.flaw == "a takeover has no condition":
                relied_on.clear()
            if after != copy.entries:
                self.world.send(self.world.put_table, copy, after, relied_on)
            yield

    def live_holders(self):
        return [Holder(name, it.term) for name, it in sorted(self.copy.hosts.items())]

    def sync(self):
        self.send_table()
        last = self.to_daemon[-1]
        while last in self.to_daemon:
            yield

    def give(self):
        while True:
            yield
            copy = self.copy
            owned = rules.owned_by(copy.entries, self.own)
            group = self.live_holders()
            if self.decisions:
                if self.world.flaw != "the store hears of a decision first":
                    yield from self.sync()
                after = rules.with_decisions(self.copy.entries, self.decisions)
                self.world.send(self.world.put_table, self.copy, after, ())
            elif marked := [it for it in owned if copy.entries[it].next]:
                yield from self.sync()
                if self.copy.entries[marked[0]] == (entry := copy.entries[marked[0]]):
                    decide = yield from self.move(marked[0], entry)
                    self.decisions[marked[0]] = decide(entry)
            elif owned and self.world.is_stormy and self.chance.random() < 0.05:
                self.decisions[owned[0]] = rules.released(copy.entries[owned[0]])
            elif self.own in group:
                moves = rules.plan_balance(copy.entries, self.own, group, ())
                if self.world.is_stormy and self.chance.random() < 0.2:
                    others = [it for it in group if it != self.own]
                    moves = rules.plan_evacuation(copy.entries, self.own, others, None, ())
                if moves:
                    self.world.send(self.world.put_table, copy, rules.mark(copy.entries, moves), ())

    def move(self, partition, entry):
        """The daemons' part. Returns the rule for what the agent has heard of it."""
        name, to = self.own.host, entry.next.host
        marked = {"host": name, "epoch": entry.epoch, "next": to}
        arrived = {"host": to, "epoch": entry.epoch + 1}
        target = self.world.hosts[to].daemon
        if self.world.is_stormy and self.chance.random() < 0.2:
            return rules.moved  # the request was lost, so the agent cannot know
        if self.daemon.owner(partition) != marked or target.owner(partition) != marked:
            return rules.stayed
        self.daemon.moved[partition] = arrived

        def receive():
            if target.owner(partition) == marked:
                target.moved[partition] = arrived

        self.world.send(receive)
        yield
        return rules.stayed if self.world.flaw == "an uncertain move stays" else rules.moved


class World:
    def __init__(self, seed, flaw=None):
        self.chance, self.flaw, self.numbers = random.Random(seed), flaw, itertools.count(1)
        self.time, self.leases, self.in_flight, self.is_stormy = 0, {}, [], True
        self.history = [Records(EMPTY[:5], 0, {})]
        self.hosts = {name: Host(self, name) for name in NAMES}
        self.owners_by_epoch = {}

    @property
    def now(self):
        return self.history[-1]

    def send(self, action, *arguments):
        self.in_flight.append(lambda: action(*arguments))

    def put_presence(self, holder, lease, revision):
        if lease in self.leases and self.now.revision_of(holder.host) == revision:
            presence = Presence(holder.term, lease, len(self.history))
            self.history.append(self.now._replace(hosts=self.now.hosts | {holder.host: presence}))

    def put_table(self, read, entries, hosts):
        now = self.now
        if now.table_revision == read.table_revision and all(
            now.revision_of(it) == read.revision_of(it) for it in hosts
        ):
            assert all(
                new.epoch >= old.epoch for new, old in zip(entries, now.entries, strict=True)
            )
            self.history.append(Records(entries, len(self.history), now.hosts))

    def pass_time(self, seconds):
        self.time += int(seconds * SECOND)
        self.leases = {lease: end for lease, end in self.leases.items() if end > self.time}
        hosts = {name: it for name, it in self.now.hosts.items() if it.lease in self.leases}
        if hosts != self.now.hosts:
            self.history.append(self.now._replace(hosts=hosts))

    def step(self):
        chance = self.chance
        host = self.hosts[name := chance.choice(NAMES)]
        roll = chance.random() if self.is_stormy else 1
        if roll < 0.001:
            self.hosts[name] = Host(self, name)
        elif roll < 0.004:
            host.frozen_until = self.time + chance.randint(1, 2 * TTL) * SECOND
        elif roll < 0.012:  # one activity hangs, as when a host is cut off from etcd
            index = chance.randrange(len(host.activities))
            delay = itertools.repeat(None, chance.randint(1, 30))
            host.activities[index] = itertools.chain(delay, host.activities[index])
        elif self.in_flight and chance.random() < 0.2:
            self.in_flight.pop(chance.randrange(len(self.in_flight)))()
        elif host.frozen_until <= self.time:
            next(chance.choice(host.activities))
        self.pass_time(0.04 if self.is_stormy else 0.004)
        self.check()

    def believers(self, partition):
        return [
            (host.own, owner["epoch"])
            for name, host in self.hosts.items()
            if self.time < host.daemon.until
            and (owner := host.daemon.owner(partition))
            and owner["host"] == name
        ]

    def check(self):
        for partition in range(len(self.now.entries)):
            believers = self.believers(partition)
            assert len(believers) <= 1, f"two owners: {believers}"
            for holder, epoch in believers:
                first = self.owners_by_epoch.setdefault((partition, epoch), holder)
                assert first == holder, f"two owners in epoch {epoch}: {first} and {holder}"

    def run(self, steps):
        for _ in range(steps):
            self.step()


@pytest.mark.parametrize("seed", range(20))
def test_no_two_hosts_ever_believe_that_they_own_a_partition(seed):
    world = World(seed)
    world.run(8000)
    assert len(world.owners_by_epoch) > 20, "the partitions hardly changed hands"

    world.is_stormy = False
    for host in world.hosts.values():
        host.frozen_until = 0
    world.pass_time(TTL)
    world.run(4000)
    owners = [world.believers(it)[0][0].host for it in range(5)]
    assert sorted(Counter(owners).values()) == [1, 2, 2]


@pytest.mark.parametrize(
    ("flaw", "first_seed"),  # where a search is quick
    [
        ("the deadline counts from the answer", 1),
        ("a lease counts without its presence", 0),
        ("a restart keeps its partitions", 7),
        ("a takeover has no condition", 34),
        ("the store hears of a decision first", 5),
        ("an uncertain move stays", 1),
    ],
)
def test_the_model_finds_two_owners_if_a_rule_is_left_out(flaw, first_seed):
    def search():
        for seed in range(first_seed, first_seed + 100):
            World(seed, flaw).run(8000)

    with pytest.raises(AssertionError, match="two owners"):
        search()


def holders(count):
    return [Holder(f"host{n}", "1") for n in range(count)]


def moved_by(entries, plan):
    """The table once these moves have been made."""
    marked = rules.mark(entries, plan)
    return rules.with_decisions(marked, {it: rules.moved(marked[it]) for it in plan})


def balanced(entries, group, chance):
    """Lets the hosts even their shares out, in any order. Also returns how many moves that took."""
    count = 0
    for _ in range(3):
        for holder in chance.sample(group, len(group)):
            plan = rules.plan_balance(entries, holder, group, ())
            entries, count = moved_by(entries, plan), count + len(plan)
    return entries, count


@pytest.mark.parametrize("seed", range(3))
def test_only_the_share_of_a_host_that_comes_or_goes_moves(seed):
    chance, everyone = random.Random(seed), holders(70)
    entries = rules.take_over(EMPTY, lambda _: False, everyone[:1])
    for size in (2, 3, 4, 7, 8, 70):
        before, group = entries, everyone[:size]
        entries, count = balanced(entries, group, chance)
        shares = [len(rules.owned_by(entries, it)) for it in group]
        assert max(shares) - min(shares) <= 1
        had_some = {it.owner for it in before}
        assert count == sum(it.owner not in had_some for it in entries)

    group = everyone[:5]
    entries = rules.take_over(EMPTY, lambda _: False, group)
    while len(group) > 1:
        gone = group.pop(chance.randrange(len(group)))
        before = entries
        if chance.random() < 0.5:
            entries = rules.take_over(entries, gone.__eq__, group)
        else:
            entries = moved_by(entries, rules.plan_evacuation(entries, gone, group, None, ()))
        for old, new in zip(before, entries, strict=True):
            assert new == old if old.owner != gone else new.epoch == old.epoch + 1
        assert balanced(entries, group, chance) == (entries, 0)


def test_a_drain_prefers_its_target_and_goes_around_refusals():
    a, b, c = holders(3)
    entries = (Entry(1, a),) * 3 + (Entry(1, b),) * 9
    refused = {(1, b), (2, b), (2, c)}
    assert rules.plan_evacuation(entries, a, [b, c], b.host, refused) == {0: b, 1: c}


def test_the_move_of_a_lost_source_is_settled():
    source, target, other = holders(3)
    entries = (Entry(5, source, target),)
    assert rules.take_over(entries, target.__eq__, [other]) == entries
    assert rules.take_over(entries, source.__eq__, [other]) == (Entry(6, target),)
    assert rules.take_over(entries, other.__ne__, [other]) == (Entry(7, other),)


def test_a_table_is_stored_compactly_and_only_for_its_store():
    a, b = holders(2)
    entries = (Entry(3), Entry(1, a), Entry(2, b, a), *[Entry(1000, b)] * 61)
    record = table.encode(entries, {"store_id": "one"})
    assert table.decode(record, {"store_id": "one"}) == entries
    assert table.decode(record, {"store_id": "two"}) == table.decode(record, None) == EMPTY
    assert record["holders"] == [[*a], [*b]]
