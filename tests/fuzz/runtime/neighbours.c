/* The input is one byte for the size of the heap, and then records, each of which is a message:
 *
 *   byte 0     its event
 *   byte 1     bits 0 and 1: its direction; 2: `more`; then what the host does: see `enum step`
 *   byte 2     bits 0 to 3: its connection, as a place in CONNS; then its kind
 *   byte 3     how many bytes of body follow
 *   byte 4     how many times 260 bytes of filler come after those
 *
 * A real host refuses some of these, such as a second ABI_EVENT_INIT. The runtime gets them all. */
#include "gates.h"
#include "harness.h"

#define RECORD 5
#define MANY 300 /* more than a group has connections */

enum step {
    WAIT = 8,          /* the guest does not run yet, so this message and the next are one batch */
    LEAVE_OUTBOX = 16, /* the neighbours take nothing */
    REPEAT = 32,       /* the message comes MANY times */
    COUNT_UP = 64,     /* each time for the next connection */
};

/* 1 and 257 share a bucket. */
static const uint32_t CONNS[] = {
    1, 2, 257, 0, ABI_BACKEND, ABI_BACKEND + 1, ABI_BACKEND - 1, -1, ABI_CHILD, ABI_CHILD + 1};

static const uint8_t *choices_start, *choices;

uint8_t next_choice(void)
{
    return choices > choices_start ? *--choices : 0;
}

void on_sent(const struct abi_header *header)
{
}

static void run(bool empties_outbox)
{
    rt_control.clock.now_ns += 100000000;
    rt_control.capture = rt_control.inbox_head % 2 ? UINT32_MAX : 0; /* captures come and go */
    store_answer();
    host_run(empties_outbox);
}

/* A gate that never opened again would show as a timeout. */
static void run_until_idle(void)
{
    do
        run(true);
    while (!has_ended && (rt_control.inbox_tail != rt_control.inbox_head || rt_gates.held_stages ||
                          rt_gates.is_output_held));
}

/* ---- One input ---- */

static void deliver(const uint8_t record[RECORD], size_t given)
{
    uint8_t steps = record[1];
    struct abi_header header = {
        .kind = record[2] >> 4,
        .event = record[0] == ABI_EVENT_PAD ? 0 : record[0], /* that one is part of the ring */
        .direction = steps & 3,
        .more = steps & 4,
        .conn = CONNS[record[2] % 16 % (sizeof CONNS / sizeof *CONNS)],
        .len = given + record[4] * 260,
    };
    header.len = header.len < ABI_MAX_LEN ? header.len : ABI_MAX_LEN;
    if (header.event == ABI_EVENT_CALL && header.kind >= ABI_CALL_READ)
        store_spoil();
    for (int n = steps & REPEAT ? MANY : 1; n--; header.conn += (steps & COUNT_UP) != 0)
        host_push(header, record + RECORD, given);
    if (!(steps & WAIT))
        run(!(steps & LEAVE_OUTBOX));
}

/* Whatever came before, a reset of each connection leaves nothing of it. */
static void close_all(void)
{
    choices = choices_start;
    run_until_idle();
    for (struct conn *conn = NULL; !has_ended && (conn = rt_conn_after(conn));)
        host_push((struct abi_header){0, ABI_EVENT_CLOSE, rt_is_backend(conn->id), true, conn->id},
                  "", 0);
    host_push((struct abi_header){.event = ABI_EVENT_TIMER}, "", 0);
    run_until_idle();
    assert(has_ended || !rt_conn_after(NULL));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    if (!len)
        return 0;
    const uint8_t *at = data + 1;
    choices_start = choices = at;
    host_start();
    if (data[0])
        heap_leave(data[0]);
    size_t used_at_start = heap.used;
    for (choices = data + len; !has_ended && choices - at >= RECORD;) {
        size_t left = choices - at - RECORD, given = at[3] < left ? at[3] : left;
        const uint8_t *record = at;
        choices_start = at += RECORD + given;
        deliver(record, given);
    }
    close_all();
    assert(has_ended || !stages_free_everything || heap.used == used_at_start);
    return 0;
}
