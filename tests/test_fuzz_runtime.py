"""Fuzzes the real runtime against hostile neighbouring groups. fuzz/runtime/ has the harness.

FUZZ_RUNS and FUZZ_SEED apply, as in test_fuzz.py.
"""

import random
import struct

import fuzz_harness
import pytest
from fuzz_harness import (
    BACKEND,
    COUNT_UP,
    DATAGRAM,
    FORWARD,
    LEAVE_OUTBOX,
    MORE,
    OTHER,
    PACKET,
    REPEAT,
    REPLY,
    REQUEST,
    STREAM,
    WAIT,
    ZERO,
    Group,
    both,
    opening,
    record,
)
from test_fuzz import RUNS, head, ip

from edgectl._internal.abi import ABI

SYN = ip(4, 6, struct.pack("!4xIIBBH4x", 0, 0, 0x50, 2, 9000))
GROUPS = {
    "between-streams": Group(both(STREAM, STREAM, REQUEST, REQUEST), ["probe"] * 3),
    "with-storage": Group(both(STREAM, STREAM, STREAM), ["probe"] * 2, storage=True),
    "from-packets": Group([(PACKET, PACKET), (PACKET, STREAM), (DATAGRAM, STREAM)], ["probe"] * 2),
    "at-the-end": Group(
        both(REQUEST, REQUEST), ["probe"], last=True, says=(b"\7\0\x0b\0G\0/\0\0a\0",)
    ),
    "datagrams": Group(both(PACKET, DATAGRAM, DATAGRAM), ["probe"] * 2, streams=False),
    "middlebox": Group(both(PACKET, PACKET, PACKET), ["probe"] * 2, last=True, streams=False),
    "tcp": Group([(PACKET, PACKET), (PACKET, STREAM)], ["tcp"], says=(SYN,)),
    "http": Group(
        both(STREAM, REQUEST),
        ["http"],
        settings={"http": {"max_body": "99999"}},
        says=(head("GET /"),),
    ),
    "proxy": Group(
        both(STREAM, STREAM),
        ["proxy"],
        settings={"proxy": {"backend": "a", "proxy_protocol": "v2"}},
    ),
    "memcached": Group(
        [(DATAGRAM, STREAM)] * 2,
        ["memcached"],
        settings={"memcached": {"capacity": "150000"}},
        says=(b"ms a 26000\r\n", b"\r\nmg a v\r\n"),
    ),
}


def storage_seeds():
    """Talks in which the probe uses storage often, and the host answers in every way."""
    rng = random.Random(1)
    listing = struct.pack("<QQII", 0, 1 << 20, 1, 0) + struct.pack("<HHI", 0, 1, 2) + b"abc"
    events = [record("DATA", b"a", steps) for steps in (FORWARD, WAIT, REPLY, REPEAT)] * 3
    events += [record("DATA", b"a", conn=OTHER), record("END", conn=OTHER), record("TIMER")]
    events += [record("DATA", steps=LEAVE_OUTBOX, filler=200), record("IDLE")]
    forged = [record("CALL", listing[:cut], kind=ABI["CALL_READ"]) for cut in (9, 30, 34, 35)]
    for number in range(120):
        talk = b"".join(rng.choices(events + forged * (number % 8 == 0), k=25))
        # 15 makes each handler act, and the act one of storage. As an answer, it is a failure.
        common = [15, 3, 3, 11, 0, 1] if number % 2 else [3, 3, 3, 15, 0, 1, 2, 13, 4] * 3
        chosen = bytes(rng.choice([*common, *common, rng.randrange(256)]) for _ in range(500))
        yield b"\0" + opening(6) + opening(6, conn=OTHER) + talk + bytes(40) + chosen


def seeds(group):
    def credit(amount, **keys):
        return record("CREDIT", struct.pack("<I", amount), **keys)

    def large(steps=FORWARD, **keys):
        return record("DATA", steps=steps, filler=100, **keys)

    response = struct.pack("<qII", 2, 200, 4) + b"a\0b\0hi"
    said = b"".join(record("DATA", text) for text in group.says)
    talks = [
        said + record("DATA", response, REPLY) + record("END") + record("END", steps=REPLY),
        said + large() * 3 + credit(26064, steps=REPLY) + large(REPLY) * 3 + credit(26064),
        large(LEAVE_OUTBOX | REPEAT) + large(LEAVE_OUTBOX | REPEAT | REPLY) + record("TIMER"),
        said + large(REPLY, conn=BACKEND) + record("CLOSE", steps=REPLY, conn=BACKEND),
        record("CLOSE", steps=REPLY) + record("CLOSE", steps=WAIT) + record("CLOSE", steps=MORE),
        record("SETTINGS", b"\0a\0b\0") + record("CALL", bytes(160)) + record("TIMER"),
        opening(6, steps=REPEAT | COUNT_UP),
        said + record("COOKIE", b"\1\0\0\0abc", REPLY, BACKEND) + record("IDLE") * 2 + said,
    ]
    lies = [
        *(opening(6, conn=conn) + record("DATA", b"a", conn=conn) for conn in (ZERO, BACKEND)),
        *(opening(6, facts, conn=OTHER) for facts in (b"half\0", b"a\0b")),
        record("OPEN", b"short", conn=OTHER) + record("OPEN", bytes(40), conn=OTHER),
        credit(1) + credit(1, steps=REPLY) + record("CREDIT"),
        record("CLOSE", b"a body", REPLY),
        record("DATA", b"too soon", REPLY),
        record("DATA", b"a", 2) + record("DATA", b"a", conn=BACKEND),
        record("SETTINGS", b"\0a\0", filler=255) + record("CALL", b"short"),
        record("INIT") + record("START") + record("KEY", b"late", kind=1),
        b"".join(record("COOKIE", b"abc", REPLY, BACKEND, filler) for filler in (0, 3)),
    ]
    # The probe's choices, first to last: none; to hold the connection; to add facts to the first
    # two; to connect to a backend; and each action in turn.
    choices = [b"", b"\1", b"\0\x08" * 8, b"\0\x09", bytes(n for it in range(32) for n in (3, it))]
    starts = [opening(6, b"a\0b\0"), opening(17)]
    gap = bytes(40)  # or further choices would be taken from the last record
    # Two probes that answer each other's large datagram, as often as an input has room for.
    bouncing = b"\0" + opening(17) + large() + gap + b"\2" * 800 + bytes(5)
    return [bouncing, *(storage_seeds() if group.storage else [])] + [
        b"\0" + start + talk + gap + chosen[::-1]
        for start in starts
        for talk in talks + lies
        for chosen in choices
    ]


@pytest.mark.parametrize("name", GROUPS)
def test_no_neighbour_breaks_the_runtime(name, tmp_path):
    program = fuzz_harness.build("neighbours", GROUPS[name], tmp_path)
    fuzz_harness.run(program, seeds(GROUPS[name]), RUNS)
