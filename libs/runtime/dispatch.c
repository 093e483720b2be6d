/* Runs the stages' handlers, and turns their sends into calls or into messages for the host. */
#include "gates.h"
#include "request.h"
#include "runtime.h"
#include <string.h>

/* A bit for each stage that has called fwp_exit while it had open streams, or during an exit delay.
 * Such a stage never runs again, but the stages before it must, to deliver what it sent. */
static uint16_t exited_stages;
/* The __builtin_setjmp buffer with which fwp_exit returns to the caller of the running handler. */
static void **exit_jump;
uint32_t rt_handled_conn, rt_handlers_begun;

#ifdef ON_BOARD
static const bool may_delay_exit = false;
static const uint16_t delaying_stages = 0;
static bool is_exit_delayed;
#else
static bool may_delay_exit, is_exit_delayed;
static uint16_t delaying_stages; /* a bit for each stage that has called rt_delay_exit */

void rt_enable_exit_delay(void)
{
    may_delay_exit = true;
}

void rt_delay_exit(void)
{
    delaying_stages |= (uint16_t)(1u << rt_control.stage);
}

bool rt_end_exit_delay(void)
{
    delaying_stages &= (uint16_t)~(1u << rt_control.stage);
    return is_exit_delayed;
}
#endif

/* Passes on an event that is not for the stage's own handlers: one of a connection that a library
 * has taken over or watches, or a WebSocket's data. Returns false for any other. */
static bool divert(struct fwp_msg *msg, enum hook hook, uint32_t id)
{
#ifdef ON_BOARD
    (void)msg, (void)hook, (void)id;
    return false;
#else
    if (msg && rt_is_tunnel_data(msg)) {
        rt_deliver_tunnel_data(msg);
        return true;
    }
    const struct conn *conn = id && (rt_is_backend(id) || !msg) ? rt_conn(id) : NULL;
    if (conn && conn->watcher && conn->watcher->stage == rt_control.stage)
        return conn->watcher->on_hook(conn->watcher, hook);
    if (!conn || !conn->backend_hooks)
        return false;
    if (msg)
        conn->backend_hooks->on_reply(msg);
    else
        conn->backend_hooks->on_hook(id, hook);
    return true;
#endif
}

/* Calls the stage's handler for `msg`; or, if `msg` is NULL, the stage's `hook`. `conn` is the
 * connection's number. */
static void call(uint32_t stage, struct fwp_msg *msg, enum hook hook, uint32_t conn)
{
    if (glue_streams && divert(msg, hook, conn))
        return;
    if (msg)
        glue_handlers[stage][msg->direction != FWP_FORWARD](msg);
    else
        glue_hook(stage, hook, conn);
}

NO_INLINE static void call_catching_exit(uint32_t stage, struct fwp_msg *msg, enum hook hook,
                                         uint32_t conn)
{
    void *jump[5], **outer = exit_jump;
    exit_jump = jump;
#ifndef ON_BOARD
    uint32_t outer_conn = rt_handled_conn;
    rt_handled_conn = conn;
    rt_handlers_begun++;
#endif
    if (exited_stages >> stage & 1)
        fwp_close(conn);
    else if (!__builtin_setjmp(jump))
        call(stage, msg, hook, conn);
    exit_jump = outer;
#ifndef ON_BOARD
    rt_handled_conn = outer_conn;
#endif
}

static void run(uint32_t stage, struct fwp_msg *msg, enum hook hook, uint32_t conn)
{
    uint32_t caller = rt_control.stage;
    rt_control.stage = stage;
    if (glue_streams || may_delay_exit)
        call_catching_exit(stage, msg, hook, conn);
    else
        call(stage, msg, hook, conn);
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

#ifndef ON_BOARD
void rt_callback(uint32_t stage, uint32_t conn, void (*function)(void *), void *argument)
{
    void *jump[5], **outer = exit_jump;
    uint32_t caller = rt_control.stage, outer_conn = rt_handled_conn;
    exit_jump = jump;
    rt_control.stage = stage;
    rt_handled_conn = conn;
    rt_handlers_begun++;
    if (!(exited_stages >> stage & 1) && !__builtin_setjmp(jump))
        function(argument);
    exit_jump = outer;
    rt_control.stage = caller;
    rt_handled_conn = outer_conn;
}
#endif

/* Returns to the caller of the running handler, whose stage never runs again. */
static _Noreturn void leave_stage(void)
{
    exited_stages |= (uint16_t)(1u << rt_control.stage);
    __builtin_longjmp(exit_jump, 1);
}

void fwp_exit(void)
{
    if (!rt_started)
        rt_crash("fwp_exit was called in on_init, where there is no instance to end");
    bool draining = false;
    for (struct conn *conn = NULL; (conn = rt_conn_after(conn));)
        if (rt_is_stream_at(conn, rt_control.stage))
            draining |= fwp_close(conn->id) == FWP_OK;
    if (!draining && delaying_stages) {
        is_exit_delayed = true;
        leave_stage();
    }
#ifndef ON_BOARD
    if (rt_gates.is_output_held) { /* the host is told once the writes are on disk */
        rt_gates.owes_exit = rt_gates.has_dependent_output = true;
        leave_stage();
    }
#endif
    /* On an exit, `more` asks the host to wait until the instance's streams have closed. */
    rt_outbox_put((struct abi_header){.event = ABI_EVENT_EXIT, .more = draining}, NULL);
    if (draining)
        leave_stage();
    rt_inbox_release();
    platform_yield();
}

/* ---- Sending ---- */

/* The result of the latest send by any stage. If the next stage passes a message on, the first
 * sender gets the result of that later send, and so learns whether the message left the group. */
static int last_result;

ALWAYS_INLINE int rt_cross_edge(struct conn *conn, uint32_t edge, const struct fwp_msg *msg)
{
    uint8_t kind = rt_kind(conn, edge);
    if (!rt_stays_in_group(conn, edge, msg->direction)) {
        struct abi_header header = {.kind = kind,
                                    .event = ABI_EVENT_DATA,
                                    .direction = msg->direction,
                                    .more = msg->more,
                                    .conn = msg->conn,
                                    .len = (uint32_t)msg->len};
        return rt_outbox_put(header, msg->data);
    }
    struct fwp_msg next = {msg->data, msg->len, msg->conn, kind, msg->direction, msg->more};
    last_result = FWP_OK;
    rt_message(rt_receiver(edge, next.direction), &next);
    return last_result;
}

/* rt_cross_edge with a copy of the bytes, for a sender that still needs them: the receiving stage
 * may change what it is given. The copy has one spare byte, because an array may not be empty. */
static int cross_with_copy(struct conn *conn, uint32_t edge, struct fwp_msg msg)
{
    uint8_t copy[msg.len + 1];
    msg.data = memcpy(copy, msg.data, msg.len);
    return rt_cross_edge(conn, edge, &msg);
}

/* Sends from the running stage. `may_change` says whether the receiver may overwrite the bytes. */
ALWAYS_INLINE static int send(const struct fwp_msg *msg, bool may_change)
{
    struct conn *conn = rt_conn(msg->conn);
    uint32_t edge = rt_edge_out(msg->direction);
    if (msg->len > MAX_LEN)
        return last_result = FWP_TOO_BIG;
    if (!conn)
        return last_result = FWP_NO_CONN;
    if (edge == conn->next_to_open && msg->direction == FWP_FORWARD)
        rt_continue_opening(conn);
    if (rt_is_stream_at(conn, edge))
        return last_result = glue_streams->send(conn, msg, may_change);
    bool needs_copy = !may_change && rt_stays_in_group(conn, edge, msg->direction);
    int result = needs_copy ? cross_with_copy(conn, edge, *msg) : rt_cross_edge(conn, edge, msg);
    if (result == FWP_FULL)
        rt_conn_owe_drain(conn);
    return last_result = result;
}

int fwp_forward(struct fwp_msg *msg)
{
    return send(msg, true);
}

int fwp_send(uint32_t conn, enum fwp_direction direction, const void *data, size_t len)
{
    struct fwp_msg msg = {(uint8_t *)data, len, conn, .direction = (uint8_t)direction};
    return send(&msg, false);
}

int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len)
{
    return fwp_send(msg->conn, rt_opposite(msg->direction), data, len);
}

int fwp_respond_part(uint32_t conn, const void *data, size_t len, bool more)
{
    struct fwp_msg msg = {(uint8_t *)data, len, conn, .direction = FWP_REPLY, .more = more};
    if (!len) /* `data` may be NULL, which memcpy may not be given */
        msg.data = (uint8_t *)"";
    return send(&msg, false);
}
