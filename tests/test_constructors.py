"""A stage's constructors run before its on_init, and so before the snapshot."""

import pytest

STAGE = """#include <fwp.h>
#include <string.h>
static char order[16];
static void note(const char *text) { strcat(order, text); }
__attribute__((constructor)) static void plain(void) { note(fwp_setting("mark")); }
__attribute__((constructor(2000))) static void second(void) { note("2"); }
__attribute__((constructor(300))) static void first(void) { note("1"); }
__attribute__((destructor)) static void never(void) { fwp_fail("a destructor ran"); }
static void on_init(void) { note("i"); }
static void on_message(struct fwp_msg *msg)
{
    char out[32] = "";
    memcpy(out, msg->data, msg->len);
    strcat(out, order);
    fwp_send(msg->conn, FWP_FORWARD, out, strlen(out));
}
FWP_STAGE(.on_init = on_init, .on_message = on_message);
"""


@pytest.fixture
def stages(tmp_path):
    (tmp_path / "a.c").write_text(STAGE)
    return [*({"source": str(tmp_path / "a.c"), "with": {"mark": it}} for it in "ab"), "echo"]


def test_each_stage_runs_its_own_constructors_once_and_in_order(start, stages):
    host = start(*stages)
    for _ in range(2):
        assert host.client().request(b">") == b">12ai12bi"


def test_constructors_run_on_a_board(serve, chain, stages, on_board):
    host = serve(chain("udp", *stages), options=on_board)
    assert host.client(7000).request(b">") == b">12ai12bi"
