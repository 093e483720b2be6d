"""Fuzzes both ends of typed calls, on the real runtime: stages/typed/relay.c serves hostile callers
by calling hostile callees. fuzz/runtime/peers.c says what the input means.

FUZZ_RUNS and FUZZ_SEED apply, as in test_fuzz.py.
"""

import fuzz_harness
from fuzz_harness import STREAM, Group, both
from support import STAGES
from test_fuzz import RUNS, service_seeds
from typed_calls import BUSY, CALL, FAILURE, HEADER, RESULT, UNREADABLE, frame

from edgectl._internal.build.proto import compiler

SEND, REPEAT, TRICKLE, END, CLOSE, STALL, SLEEP, USE_HEAP = range(8)
CALLER, OTHER_CALLER, CALLEE = range(3)


def step(action, who=CALLER, data=b"", number=0):
    return bytes([action | who << 4, len(data), number]) + data


def seeds():
    calls = [frame(CALL, id, body) for id, body in enumerate(service_seeds())]
    ask = step(SEND, CALLER, calls[0])
    answers = [frame(RESULT, 1, it.partition(b"\n")[2]) for it in service_seeds()]
    answers += [frame(kind, 1, "é".encode()) for kind in range(FAILURE, UNREADABLE + 1)]
    for call in calls:
        yield step(TRICKLE, CALLER, call, 2) + step(END) + step(SEND, CALLEE, answers[0])
    for answer in answers:
        yield ask + step(TRICKLE, CALLEE, answer, 4) + ask + step(CLOSE, CALLEE, number=1)
    yield ask + step(SLEEP, number=255) + step(SEND, CALLEE, answers[0])
    yield ask + step(CLOSE) + step(SEND, CALLEE, answers[0]) + step(END, CALLEE)
    yield (
        ask
        + step(SEND, OTHER_CALLER, calls[1])
        + step(USE_HEAP)
        + step(TRICKLE, CALLEE, answers[2])
    )
    yield step(SEND, CALLER, HEADER.pack(1, CALL, 32_832, 1), 200)
    yield ask + step(SEND, CALLEE, HEADER.pack(1, FAILURE, 32_832, 1), 200)
    yield step(REPEAT, CALLER, calls[4], 255) * 5 + step(SEND, CALLEE, frame(BUSY, 9))
    # Each of these fills a stream whose reader has stalled, and then lets it drain.
    service = compiler.read(STAGES / "mirror.proto")
    arguments = service.encode(
        service.find("Print"), {"text": "a" * 130, "i32": -1, "counts": [-1] * 8}
    )
    large = frame(CALL, 1, b"Mirror.Print\n" + arguments)
    yield (
        step(SEND, CALLER, large)
        + step(STALL, CALLEE)
        + (step(REPEAT, CALLER, large, 255) + step(REPEAT, OTHER_CALLER, large, 255)) * 2
        + step(STALL, CALLEE)
    )
    unknown = step(REPEAT, CALLER, frame(CALL, 1) * 31, 255)
    yield ask + step(STALL) + unknown * 6 + step(SEND, CALLEE, answers[0]) + step(END) + step(STALL)


def test_no_caller_or_callee_breaks_a_stage(tmp_path):
    group = Group(both(STREAM, STREAM), ["relay"], last=True)
    program = fuzz_harness.build("peers", group, tmp_path)
    fuzz_harness.run(program, list(seeds()), RUNS // 5, max_len=2048)
