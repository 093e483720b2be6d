/* Turns the host's messages into calls of the stages, and their sends into calls or messages. */
#include "runtime.h"
#include <string.h>

/* In one entry. Each costs a frame, and the host takes only so many. */
#define MAX_CHECKPOINTS 256

bool rt_started;
static uint32_t first_stage;
static bool has_own_settings;

/* A stage that has called fwp_exit is never run again. While its streams drain, the call returns to
 * whoever ran its handler, because the stages before it are still needed. */
static uint16_t exited;
static void **landing;

static void run(uint32_t stage, struct fwp_msg *msg, enum hook hook, uint32_t conn)
{
    uint32_t caller = rt_control.stage;
    void *here[5], **outer = landing;
    rt_control.stage = stage;
    landing = here;
    if (exited >> stage & 1)
        fwp_close(conn);
    else if (!__builtin_setjmp(here))
        msg ? glue_message(stage, msg) : glue_hook(stage, hook, conn);
    landing = outer;
    rt_control.stage = caller;
}

void rt_hook(uint32_t stage, enum hook hook, uint32_t conn)
{
    run(stage, NULL, hook, conn);
}

void rt_message(uint32_t stage, struct fwp_msg *msg)
{
    run(stage, msg, 0, msg->conn);
}

static void hook_all(enum hook hook)
{
    for (uint32_t stage = first_stage; stage < glue_stages; stage++)
        rt_hook(stage, hook, 0);
}

static bool is_stream_at(const struct conn *conn, uint32_t edge)
{
    return glue_streams && conn->stream && rt_kind(conn, edge) >= FWP_STREAM;
}

/* ---- Opening and closing ---- */

static bool held;

void fwp_hold_open(void)
{
    held = true;
}

void rt_open_rest(struct conn *conn)
{
    for (uint32_t stage = conn->opened; stage < conn->last; stage++) {
        conn->opened++;
        held = false;
        rt_hook(stage, HOOK_OPEN, conn->id);
        if (held || conn->opened != stage + 1)
            return;
    }
    if (glue_last_group || conn->passed_on)
        return;
    uint8_t body[sizeof conn->peer + conn->facts_len];
    memcpy(body, &conn->peer, sizeof conn->peer);
    if (conn->facts)
        memcpy(body + sizeof conn->peer, conn->facts, conn->facts_len);
    struct abi_header header = {.event = ABI_EVENT_OPEN, .conn = conn->id, .len = sizeof body};
    conn->passed_on = rt_outbox_put(header, body) == FWP_OK;
    conn->owes_open = !conn->passed_on;
    if (conn->owes_open && !conn->stream)
        rt_crash("too many connections opened at once");
    if (conn->owes_open)
        rt_conn_retry_soon();
}

bool rt_ask_close(struct conn *conn, bool broken)
{
    uint8_t direction = rt_is_backend(conn->id) ? FWP_FORWARD : FWP_REPLY;
    struct abi_header header = {0, ABI_EVENT_CLOSE, direction, broken, conn->id, 0};
    return rt_outbox_put(header, NULL) == FWP_OK;
}

void rt_finish(struct conn *conn, bool broken)
{
    if (conn->passed_on && !rt_is_backend(conn->id))
        rt_outbox_put((struct abi_header){0, ABI_EVENT_CLOSE, FWP_FORWARD, broken, conn->id, 0},
                      NULL);
    for (uint32_t stage = conn->first; stage < conn->opened; stage++)
        rt_hook(stage, HOOK_CLOSE, conn->id);
}

int fwp_close(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    if (!conn)
        return FWP_NO_CONN;
    if (is_stream_at(conn, rt_control.stage))
        return glue_streams->close(conn);
    if (rt_ask_close(conn, false))
        return FWP_OK;
    rt_conn_refused(conn);
    return FWP_FULL;
}

void fwp_exit(void)
{
    if (!rt_started)
        rt_crash("fwp_exit was called in on_init, where there is no instance to end");
    bool draining = false;
    for (struct conn *conn = NULL; (conn = rt_conn_after(conn));)
        if (is_stream_at(conn, rt_control.stage))
            draining |= fwp_close(conn->id) == FWP_OK;
    rt_outbox_put((struct abi_header){.event = ABI_EVENT_EXIT, .more = draining}, NULL);
    if (draining) {
        exited |= (uint16_t)(1u << rt_control.stage);
        __builtin_longjmp(landing, 1);
    }
    rt_inbox_release();
    platform_yield();
}

/* ---- Sending ---- */

/* What the last send returned: a stage learns how its own fared further along the group. */
static int last_result;

static int cross(struct conn *conn, uint32_t edge, struct fwp_msg msg, bool may_change)
{
    msg.kind = rt_kind(conn, edge);
    if (!rt_stays(conn, edge, msg.direction)) {
        struct abi_header header = {msg.kind, ABI_EVENT_DATA, msg.direction,
                                    msg.more, msg.conn,       (uint32_t)msg.len};
        return rt_outbox_put(header, msg.data);
    }
    uint8_t copy[may_change ? 1 : msg.len + 1]; /* a stage may change what it is given */
    if (!may_change)
        msg.data = memcpy(copy, msg.data, msg.len);
    last_result = FWP_OK;
    rt_message(edge - (msg.direction == FWP_REPLY), &msg);
    return last_result;
}

static int send(const struct fwp_msg *msg, bool may_change)
{
    struct conn *conn = rt_conn(msg->conn);
    uint32_t edge = rt_edge_out(msg->direction);
    if (msg->len > MAX_LEN)
        return last_result = FWP_TOO_BIG;
    if (!conn)
        return last_result = FWP_NO_CONN;
    if (msg->direction == FWP_FORWARD && edge == conn->opened)
        rt_open_rest(conn);
    if (is_stream_at(conn, edge))
        return last_result = glue_streams->send(conn, msg, may_change);
    int result = cross(conn, edge, *msg, may_change);
    if (result == FWP_FULL)
        rt_conn_refused(conn);
    return last_result = result;
}

/* The usual case is kept short: the next stage is in this group, and there are no streams to drain
 * after an exit. */
int fwp_forward(struct fwp_msg *msg)
{
    struct conn *conn = glue_streams ? NULL : rt_conn(msg->conn);
    uint32_t caller = rt_control.stage, edge = rt_edge_out(msg->direction);
    if (!conn || msg->len > MAX_LEN || msg->direction > FWP_REPLY || edge >= conn->opened ||
        !rt_stays(conn, edge, msg->direction))
        return send(msg, true);
    struct fwp_msg next = {msg->data,           msg->len,       msg->conn,
                           rt_kind(conn, edge), msg->direction, msg->more};
    last_result = FWP_OK;
    glue_message(rt_control.stage = edge - msg->direction, &next);
    rt_control.stage = caller;
    return last_result;
}

int fwp_send(uint32_t conn, enum fwp_direction direction, const void *data, size_t len)
{
    struct fwp_msg msg = {(uint8_t *)data, len, conn, .direction = (uint8_t)direction};
    return send(&msg, false);
}

int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len)
{
    return fwp_send(msg->conn, msg->direction == FWP_FORWARD ? FWP_REPLY : FWP_FORWARD, data, len);
}

int fwp_respond_part(uint32_t conn, const void *data, size_t len, bool more)
{
    struct fwp_msg msg = {(uint8_t *)data, len, conn, .direction = FWP_REPLY, .more = more};
    return send(&msg, false);
}

/* ---- The host's messages ---- */

void rt_crash(const char *why)
{
    rt_log(why, strlen(why));
    platform_abort();
}

static void init(const struct abi_init *init, size_t len)
{
    first_stage = init->skip;
    uint8_t *heap = platform_heap(len + init->heap_size + 16);
    rt_heap_init(rt_settings_keep(heap, init + 1, len - sizeof *init), init->heap_size);
    hook_all(HOOK_INIT);
}

static void open_conn(struct abi_header *header)
{
    struct conn *conn = rt_conn_add(header->conn, (void *)(header + 1));
    if (!conn) {
        rt_ask_close(&(struct conn){.id = header->conn}, true);
        return;
    }
    conn->first = conn->opened = (uint8_t)first_stage;
    conn->last = (uint8_t)glue_stages;
    if (glue_streams && conn->peer.protocol == 6) {
        conn->facts = (char *)(header + 1) + sizeof conn->peer;
        conn->facts_len = header->len - (uint32_t)sizeof conn->peer;
        glue_streams->open(conn);
    }
    if (conn->id)
        rt_open_rest(conn);
}

static uint32_t edge_in(const struct conn *conn, const struct abi_header *header)
{
    return header->direction == FWP_FORWARD ? conn->first : conn->last;
}

static bool is_on_stream(const struct conn *conn, const struct abi_header *header)
{
    return is_stream_at(conn, edge_in(conn, header));
}

static void handle_on(struct conn *conn, struct abi_header *header)
{
    bool is_close = header->event == ABI_EVENT_CLOSE;
    if (is_close && header->direction == FWP_REPLY && !rt_is_backend(conn->id)) {
        rt_outbox_put(*header, NULL);
    } else if (is_on_stream(conn, header) || (is_close && conn->stream)) {
        glue_streams->receive(conn, header);
    } else if (is_close) {
        rt_finish(conn, header->more);
        rt_conn_remove(conn->id);
    } else if (header->event == ABI_EVENT_DATA) {
        struct fwp_msg msg = {(uint8_t *)(header + 1), header->len, conn->id,
                              .direction = header->direction, .more = header->more};
        cross(conn, edge_in(conn, header), msg, true);
    }
}

/* Returns false, having done nothing, if the outbox has too little room for what might follow. What
 * comes on a stream needs none: that way two groups never wait for each other. */
static bool handle(struct abi_header *header)
{
    struct conn *conn = rt_conn(header->conn);
    bool is_data = header->event == ABI_EVENT_DATA;
    bool is_notice = header->event == ABI_EVENT_OPEN || header->event == ABI_EVENT_CLOSE;
    if (is_notice && !rt_outbox_has_room(header->len))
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
        if (has_own_settings)
            hook_all(HOOK_SETTINGS);
        hook_all(HOOK_START);
        break;
#ifndef ON_BOARD
    case ABI_EVENT_SETTINGS:
        has_own_settings = true;
        if (rt_settings_replace(header + 1, header->len) && rt_started)
            hook_all(HOOK_SETTINGS);
        break;
#endif
    case ABI_EVENT_TIMER:
        rt_conn_drain();
        rt_timers_fire();
        break;
    case ABI_EVENT_LEDGER:
        rt_ledger_answer(header + 1);
        break;
    default:
        if (conn)
            handle_on(conn, header);
    }
    if (glue_streams)
        glue_streams->pump();
    return true;
}

/* Handles only what was there on entry. The host empties the outbox and enters again for the rest.
 */
void rt_run(void)
{
    rt_time_enter();
    rt_control.stage = glue_stages;
    uint32_t end = rt_inbox_end();
    struct abi_header *header;
    for (uint32_t data = 0; (header = rt_inbox_next(end)); rt_inbox_release()) {
        if (platform_checkpoint && header->event == ABI_EVENT_DATA && data++) {
            if (data > MAX_CHECKPOINTS)
                break;
            platform_checkpoint();
        }
        if (!handle(header))
            break;
    }
    rt_drops_report();
    rt_timers_report();
    platform_yield();
}
