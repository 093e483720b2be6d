"""The checker of histories passes those of a correct store, and names each fault of a wrong one."""

import random
from collections import defaultdict

import pytest
from histories import KINDS, Answer, History, Operation, anomalies

SEEDS = range(40)
KEYS = "ab"


class Store:
    """One copy of each key. An operation takes effect at one instant."""

    def __init__(self):
        self.lists, self.instances, self.counts = defaultdict(tuple), defaultdict(int), {}
        self._started = 0

    def replace_instance(self, key):
        self._started += 1
        self.instances[key] = self._started

    def apply(self, key, value):
        if value:
            self.lists[key] += (value,)
        instance = f"{key}{self.instances[key]}"
        self.counts[instance] = self.counts.get(instance, 0) + 1
        return Answer(self.lists[key], instance, self.counts[instance])


def simulate(seed, fault=None):
    """200 overlapping operations, of which some get no answer, and then a read of each key.

    Half way, nothing is in flight. There `fault` gets the store and a function that makes one
    operation on the key "a".
    """
    chance, store, operations, now = random.Random(seed), Store(), [], 0

    def alone(value=None, key="a"):
        nonlocal now
        now += 10
        operations.append(Operation(key, value, now - 1, now + 1, store.apply(key, value)))
        now += 10

    for number in range(200):
        now += 1
        key, value = chance.choice(KEYS), chance.choice([None, str(number)])
        operation = Operation(key, value, now - chance.uniform(0, 5), now + chance.uniform(0, 5))
        operations.append(operation)
        match chance.choices(["answered", "answer lost", "request lost", "late"], [12, 1, 1, 1]):
            case ["answered"]:
                operation.answer = store.apply(key, value)
            case ["answer lost"]:
                store.apply(key, value)
                store.replace_instance(key)
            case ["late"]:  # it takes effect after its client has given up
                operation.start, operation.end = now - 20, now - 19
                store.apply(key, value)
        if number == 100 and fault:
            fault(store, alone)
    for key in KEYS:
        alone(key=key)
    chance.shuffle(operations)
    return operations


def loses_a_write(store, ask):
    ask("x")
    store.lists["a"] = store.lists["a"][:-1]


def applies_a_write_twice(store, ask):
    ask("x")
    store.lists["a"] += ("x",)


def swaps_two_writes(store, ask):
    ask("x")
    ask("y")
    store.lists["a"] = (*store.lists["a"][:-2], "y", "x")


def reads_an_old_copy(store, ask):
    old = store.lists["a"]
    ask("x")
    new, store.lists["a"] = store.lists["a"], old
    ask()
    store.lists["a"] = new


def shows_a_write_and_then_drops_it(store, ask):
    """The write was never acknowledged, so it is not lost, but a reader has seen it."""
    ask("x")
    store.lists["a"] += ("199",)
    ask()
    store.lists["a"] = store.lists["a"][:-1]
    ask()


def mixes_keys_up(store, ask):
    ask("x", "b")
    store.lists["a"] += ("x",)


def uses_an_image_twice(store, ask):
    ask()
    counts = dict(store.counts)
    ask()
    store.counts = counts
    ask()


def has_two_instances(store, ask):
    ask()
    old = store.instances["a"]
    store.replace_instance("a")
    ask()
    store.instances["a"] = old
    ask()


FAULTS = {
    loses_a_write: "lost",
    applies_a_write_twice: "repeated",
    swaps_two_writes: "forked",
    reads_an_old_copy: "stale",
    shows_a_write_and_then_drops_it: "stale",
    mixes_keys_up: "phantom",
    uses_an_image_twice: "cloned",
    has_two_instances: "revived",
}


def test_a_correct_store_passes():
    for seed in SEEDS:
        assert anomalies(simulate(seed)) == [], seed


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault):
    for seed in SEEDS:
        found = anomalies(simulate(seed, fault))
        assert FAULTS[fault] in {it.kind for it in found}, seed
        assert {it.key for it in found} == {"a"}


def test_each_kind_has_a_fault():
    assert set(FAULTS.values()) == set(KINDS)


def test_a_recorded_history_fails_with_the_operations_concerned():
    history = History()
    append = history.begin("a", is_append=True, via="edge1")
    history.finish(append, Answer((append.value,), "first", 1))
    history.check()
    history.finish(history.begin("a", is_append=False, via="edge2"), Answer((), "second", 1))
    with pytest.raises(AssertionError, match=r"lost: a: the append of 1 through edge1 .* edge2"):
        history.check()
