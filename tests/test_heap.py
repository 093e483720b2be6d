"""The allocator: it is correct, it writes few pages, and a full heap is explained."""

import re
from pathlib import Path

import pytest
from support import built, children, under


@under("process")
def test_every_way_of_allocating_under_random_use(start):
    client = start({"source": "heap.c", "with": {"churn": 1}}, memory="1MiB").client()
    assert [client.request(b"churn %x" % seed) for seed in range(20)] == [b"ok"] * 20
    assert client.request(b"all %x" % ((1 << 20) - 16)) == b"1"  # nothing has leaked


@under("process")
def test_a_client_fills_the_gaps_of_a_large_init_only_when_room_gets_short(start):
    client = start({"source": "heap.c", "with": {"gaps": 1}}, memory="42MiB", workers=1).client()
    assert int(client.request(b"small %x" % 1000)) <= 1000 * 128 // 4096 + 2
    # The top of the heap has room for about 12,000 more, and the gaps for 10,000.
    assert int(client.request(b"small %x" % 20_000)) >= 10_000


def resident_kib(pid):
    """Of a process and all its descendants."""
    found = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1] if found else 0) + sum(map(resident_kib, children(pid)))


@under("process")
def test_large_blocks_grow_in_place_and_are_zeroed_without_being_touched(start):
    host = start("heap.c", memory="300MiB", workers=1)
    client = host.client()
    before = resident_kib(host.process.pid)
    assert client.request(b"calloc %x" % (40 << 20)) == b"0"
    assert client.request(b"grow %x" % (256 << 20)) == b"1"
    assert resident_kib(host.process.pid) - before < 10 << 10


def project(folder, on_init):
    (folder / "a.c").write_text(
        "#include <fwp.h>\n#include <stdlib.h>\nchar *volatile table;\n"
        f"static void on_init(void) {{ table = malloc(100000); {on_init} }}\n"
        "static void on_message(struct fwp_msg *msg) { table = malloc(200000); *table = 1; }\n"
        "FWP_STAGE(.on_init = on_init, .on_message = on_message);\n"
    )
    (folder / "chain.yaml").write_text(
        "{name: a, listen: udp/7000, isolation: process, stages: [{use: udp}, {source: a.c}]}"
    )
    return folder


FULL = "out of memory: no room for %d more bytes in a heap of 64 KiB; raise `memory` in chain.yaml"


@pytest.mark.parametrize("on_init", ["*table = 1;", "abort();", 'fwp_log("a"); *table = 1;'])
def test_an_init_that_crashes_with_a_full_heap_is_explained(edgectl, tmp_path, on_init):
    assert FULL % 100000 in edgectl("build", project(tmp_path, on_init), status=1)


def test_a_full_heap_is_reported_by_the_build_and_again_by_a_client(serve, tmp_path):
    bundle, said = built(project(tmp_path, ""))
    assert "warning: the init of stage `a` ran " + FULL % 100000 in said
    host = serve(bundle)
    host.client().send(b"")
    host.wait_for_log(FULL % 200000)
