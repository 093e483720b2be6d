"""The C library: what links, and what it does in a sandbox."""

import pytest


@pytest.mark.on_stand_in
@pytest.mark.parametrize(("define", "first"), [("WITH_DATA", 41), ("ZEROS_ONLY", 11)])
def test_each_client_and_stage_has_its_own_thread_locals(start, define, first):
    host = start({"source": "thread_locals.c", "define": define}, workers=1)
    for _ in range(3):
        client = host.client()
        assert client.request(b"") == b"%d a 0 0" % first
        assert client.request(b"") == b"%d b 0 0" % (first + 1)
