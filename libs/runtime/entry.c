/* The guest's event loop. On each entry (one run of the guest, from the host's call to the guest's
 * yield), rt_run turns the messages in the inbox into calls of the stages, and then yields. */
#include "backend_tls.h"
#include "calls.h"
#include "gates.h"

/* The most data messages in one entry, on a platform with checkpoints. A checkpoint sends the
 * outbox to the host between two messages. Each takes an Ethernet frame, and the host accepts only
 * so many frames. */
#define MAX_CHECKPOINTS 256

bool rt_started;
bool rt_has_init_seed;
uintptr_t rt_init_frame;
static uint32_t first_stage; /* the host's sockets do the work of the stages before it */
static bool has_subscriber_settings;

void rt_hook_all(enum hook hook)
{
    for (uint32_t stage = first_stage; stage < glue_stages; stage++)
        rt_hook(stage, hook, 0);
}

static void init(const struct abi_init *init, size_t len)
{
    first_stage = init->skip;
    /* The settings come first, and the heap after them. */
    uint8_t *memory = platform_heap(len + init->heap_size + ABI_HEAP_SLACK);
    uint8_t *heap = rt_settings_store(memory, init + 1, len - sizeof *init);
    rt_heap_init(heap, init->heap_size);
#ifndef ON_BOARD
    rt_init_frame = (uintptr_t)__builtin_frame_address(0);
    if (rt_tls_init)
        rt_tls_init();
#endif
    rt_hook_all(HOOK_INIT);
}

static void open_conn(struct abi_header *header)
{
    struct conn *conn = rt_conn_add(header->conn, (void *)(header + 1));
    if (!conn) {
        rt_ask_close(&(struct conn){.id = header->conn}, true);
        return;
    }
    conn->first = conn->next_to_open = (uint8_t)first_stage;
    conn->last = (uint8_t)glue_stages;
    if (glue_streams && conn->peer.protocol == PROTOCOL_TCP) {
        conn->facts = (char *)(header + 1) + sizeof conn->peer;
        conn->facts_len = header->len - (uint32_t)sizeof conn->peer;
        glue_streams->open(conn);
    }
    if (conn->id) /* it is freed if the heap had no room for its stream */
        rt_continue_opening(conn);
}

/* The edge (a boundary between stages; see runtime.h) over which a message from the inbox enters
 * the group. */
static uint32_t edge_in(const struct conn *conn, const struct abi_header *header)
{
    return header->direction == FWP_FORWARD ? conn->first : conn->last;
}

static bool is_on_stream(const struct conn *conn, const struct abi_header *header)
{
    return rt_is_stream_at(conn, edge_in(conn, header));
}

/* Whether the connection may receive replies. The next group may send replies only once this group
 * has told it of the connection. An earlier reply could reach stages that have not had on_open. */
static bool accepts_replies(struct conn *conn)
{
    if (conn->is_open_downstream)
        return true;
    if (!glue_last_group || rt_is_stream_at(conn, conn->last))
        return false;
    /* In a middlebox the uplink may speak first, and its packet passes the later stages first. */
    while (conn->next_to_open < conn->last)
        rt_continue_opening(conn);
    return true;
}

/* Handles data, a half-close, a credit or a close. On a close, the header's `more` means that it is
 * an abort. On data, `more` is passed to the stage as it is. */
static void handle_for_conn(struct conn *conn, struct abi_header *header)
{
    bool is_close = header->event == ABI_EVENT_CLOSE;
    bool is_expected = header->direction == FWP_FORWARD
                           ? rt_comes_from_client(conn)
                           : header->direction == FWP_REPLY && accepts_replies(conn);
    if (!is_expected) {
        fwp_drop(NULL);
    } else if (is_close && header->direction == FWP_REPLY && !rt_is_backend(conn->id)) {
        rt_ask_close(conn, header->more); /* the next group's request, on its way to the host */
    } else if (is_on_stream(conn, header) || (is_close && conn->stream)) {
        glue_streams->receive(conn, header);
    } else if (is_close) {
        rt_announce_close(conn, header->more);
        rt_conn_remove(conn->id);
    } else if (header->event == ABI_EVENT_DATA) {
        struct fwp_msg msg = {(uint8_t *)(header + 1), header->len, conn->id,
                              .direction = header->direction, .more = header->more};
        rt_cross_edge(conn, edge_in(conn, header), &msg);
    }
}

/* Handles one message from the inbox. Returns false, having done nothing, if the outbox has too
 * little room for what the stages might send in response. A stream's message needs no room, because
 * its output can wait on the heap; so two groups never deadlock on each other's rings. */
static bool handle(struct abi_header *header)
{
    struct conn *conn = rt_conn(header->conn);
    bool is_data = header->event == ABI_EVENT_DATA;
    bool is_open_or_close = header->event == ABI_EVENT_OPEN || header->event == ABI_EVENT_CLOSE;
#ifndef ON_BOARD /* on a board, every control message comes from the kernel */
    if (!is_data && !rt_is_well_formed(header)) {
        fwp_drop(NULL);
        return true;
    }
#endif
    if (is_open_or_close && !rt_outbox_has_room(header->len))
        return false;
    if (is_data && conn && !is_on_stream(conn, header) && !rt_outbox_has_room(ABI_MAX_LEN))
        return false;
    switch (header->event) {
    case ABI_EVENT_OPEN:
        open_conn(header);
        break;
    case ABI_EVENT_INIT:
        init((void *)(header + 1), header->len);
        break;
    case ABI_EVENT_START:
        rt_started = true;
        rt_random_seed(header + 1);
        rt_timers_start();
#ifndef ON_BOARD
        rt_notice_ask();
#endif
        if (has_subscriber_settings)
            rt_hook_all(HOOK_SETTINGS);
        rt_hook_all(HOOK_START);
        break;
#ifndef ON_BOARD
    case ABI_EVENT_SETTINGS:
        has_subscriber_settings = true;
        if (!rt_settings_replace(header + 1, header->len) || !rt_started)
            break;
        if (rt_gates.held_stages)
            rt_gates.owes_settings = true;
        else
            rt_hook_all(HOOK_SETTINGS);
        break;
    case ABI_EVENT_KEY:
    case ABI_EVENT_COOKIE:
        if (glue_streams)
            glue_streams->receive_key(header);
        break;
    case ABI_EVENT_IDLE:
        rt_notice_receive();
        break;
#endif
    case ABI_EVENT_TIMER:
        rt_conn_retry();
        rt_timers_fire();
        break;
    case ABI_EVENT_CALL:
        rt_call_answer(header);
        break;
    default:
#ifndef ON_BOARD
        if (!rt_started && is_data && header->len == ABI_SEED_SIZE) {
            rt_random_seed(header + 1);
            rt_has_init_seed = true;
        }
#endif
        if (conn)
            handle_for_conn(conn, header);
    }
    if (glue_streams)
        glue_streams->pump();
#ifndef ON_BOARD
    if (glue_storage)
        glue_storage->run();
#endif
    return true;
}

/* Handles the messages that are in the inbox now, while the outbox has room. The host then empties
 * the outbox, and enters again for the rest. */
void rt_run(void)
{
    rt_time_enter();
    rt_control.stage = glue_stages;
    uint32_t end = rt_inbox_end();
    uint32_t data_messages = 0;
    for (struct abi_header *header; (header = rt_inbox_next(end)); rt_inbox_release()) {
        if (platform_checkpoint && header->event == ABI_EVENT_DATA) {
            data_messages++;
            if (data_messages > MAX_CHECKPOINTS)
                break;
            if (data_messages > 1)
                platform_checkpoint();
        }
        if (!handle(header))
            break;
    }
#ifndef ON_BOARD
    if (glue_streams)
        rt_tasks_run();
    if (glue_storage)
        glue_storage->end_entry();
#endif
    rt_drops_report();
    rt_timers_report();
    platform_yield();
}
