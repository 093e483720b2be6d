"""Records what clients read and write, and checks that one copy of each key could explain it.

Each key has a list to which clients only append, and each value is appended once. Every answer has
the whole list. So the answers show the order of the writes, and checking linearizability takes no
search. An answer also names its instance, and counts that instance's answers so far.
"""

import bisect
import itertools
import math
import time
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass

Answer = namedtuple("Answer", "values instance count")
Anomaly = namedtuple("Anomaly", "kind key text")

KINDS = {
    "lost": "an acknowledged write is missing at the end",
    "repeated": "a list has a value twice",
    "forked": "of two lists, neither is the start of the other",
    "stale": "an answer lacks what an answer before its request had",
    "phantom": "a list has a value that nobody had sent to that key",
    "cloned": "two answers have the same instance and count",
    "revived": "an instance answers after another has taken its place",
}


@dataclass
class Operation:
    """A read, or with `value` an append. Without an `answer`, an append may take effect at any
    time after its start, or never.
    """

    key: str
    value: str | None
    start: float
    end: float = math.inf
    answer: Answer | None = None
    error: str | None = None
    via: str | None = None  # the host that the client asked

    def __str__(self):
        what = f"the append of {self.value}" if self.value else "the read"
        text = f"{what} through {self.via} from {self.start:.3f} to {self.end:.3f} s"
        if not self.answer:
            return f"{text} ({self.error})"
        values, instance, count = self.answer
        tail = " ".join(values[-4:])
        return f"{text} (answer {count} of {instance}, with {len(values)} values up to [{tail}])"


class History:
    """Any thread may record in it."""

    def __init__(self):
        self.operations, self._values, self._zero = [], itertools.count(1), time.monotonic()

    def now(self):
        return time.monotonic() - self._zero

    def begin(self, key, is_append, via=None):
        """Call this before the request is sent, and `finish` after its answer or error."""
        value = f"{next(self._values):x}" if is_append else None
        self.operations.append(operation := Operation(key, value, self.now(), via=via))
        return operation

    def finish(self, operation, answer=None, error=None):
        operation.end, operation.error = self.now(), error
        operation.answer = answer
        return operation

    def check(self, volatile=()):
        """Fails for any anomaly. The lists of the `volatile` keys may start afresh."""
        found = [
            it
            for it in anomalies(self.operations)
            if it.key not in volatile or it.kind not in ("lost", "forked", "stale")
        ]
        counts = dict(Counter(it.kind for it in found))
        examples = {it.kind: it for it in reversed(found)}.values()
        assert not found, "\n".join([str(counts), *(": ".join(it) for it in examples)])


def acknowledged(operations):
    return [it for it in operations if it.value and it.answer]


def failed(operations):
    return [it for it in operations if it.error]


def anomalies(operations):
    """All that no single copy of each key could have answered. To find every lost write, end the
    history with a read of each key.
    """
    by_key = defaultdict(list)
    for operation in operations:
        by_key[operation.key].append(operation)
    found = []
    for key, own in by_key.items():
        if answered := sorted((it for it in own if it.answer), key=lambda it: it.end):
            checks = (
                _check_values(own, answered),
                _check_order(answered),
                _check_instances(answered),
            )
            found += [Anomaly(kind, key, text) for kind, text in itertools.chain(*checks)]
    return found


def _check_values(operations, answered):
    sent_at = {it.value: it.start for it in operations if it.value}
    last = max(answered, key=lambda it: it.start)
    kept = set(last.answer.values)
    for it in answered:
        values = it.answer.values
        if len(set(values)) < len(values):
            yield "repeated", f"{it} has {Counter(values).most_common(1)[0][0]} again"
        if unsent := [value for value in values if sent_at.get(value, math.inf) > it.end]:
            yield "phantom", f"{it} has {unsent[0]}"
        if it.value and values[-1:] != (it.value,):
            yield "lost", f"{it} does not end with its own value"
        elif it.value and it.end < last.start and it.value not in kept:
            yield "lost", f"{it} is missing from {last}"


def _length(operation):
    return len(operation.answer.values)


def _check_order(answered):
    """`answered` is in the order of the operations' ends."""
    ends = [it.end for it in answered]
    longest_so_far = list(itertools.accumulate(answered, lambda a, b: max(a, b, key=_length)))
    longest = longest_so_far[-1]
    for it in answered:
        if it.answer.values != longest.answer.values[: _length(it)]:
            yield "forked", f"{it} and {longest}"
        ended_before = bisect.bisect_left(ends, it.start)
        if ended_before and _length(it) < _length(earlier := longest_so_far[ended_before - 1]):
            yield "stale", f"{it} follows {earlier}"


def _check_instances(answered):
    by_count, first_answers, last_requests = {}, {}, {}
    for it in answered:
        _, instance, count = it.answer
        if (twin := by_count.setdefault((instance, count), it)) is not it:
            yield "cloned", f"{it} and {twin}"
        first_answers.setdefault(instance, it)
        last_requests[instance] = max(last_requests.get(instance, it), it, key=lambda op: op.start)
    # An instance lives at least from the end of its first answer to the start of its last request.
    for one, other in itertools.combinations(first_answers, 2):
        if (
            first_answers[one].end < last_requests[other].start
            and first_answers[other].end < last_requests[one].start
        ):
            yield "revived", f"{last_requests[one]} follows {first_answers[other]}"
