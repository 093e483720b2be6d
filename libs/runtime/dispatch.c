/* Turns the host's messages into calls of the stages, and their sends into calls or messages. */
#include "runtime.h"
#include <string.h>

bool rt_started;
static uint32_t first_stage;

void rt_hook(uint32_t stage, enum hook hook, uint32_t conn)
{
    rt_control.stage = stage;
    glue_hook(stage, hook, conn);
}

static void hook_all(enum hook hook, uint32_t conn)
{
    for (uint32_t stage = first_stage; stage < glue_stages; stage++)
        rt_hook(stage, hook, conn);
}

static bool in_group(uint32_t stage)
{
    return stage >= first_stage && stage < glue_stages;
}

/* Edge n lies between stages n - 1 and n. */
static uint32_t stage_past(uint32_t edge, uint8_t direction)
{
    return direction == FWP_FORWARD ? edge : edge - 1;
}

static uint32_t edge_out(uint8_t direction)
{
    return rt_control.stage + (direction == FWP_FORWARD);
}

/* What the last send returned: a stage learns how its own fared further along the group. */
static int last_result;

static int cross(uint32_t edge, struct fwp_msg msg)
{
    struct conn *conn = rt_conn(msg.conn);
    if (msg.len > FWP_MAX_LEN)
        return FWP_TOO_BIG;
    if (!conn)
        return FWP_NO_CONN;

    int result;
    uint32_t from = rt_control.stage, to = stage_past(edge, msg.direction);
    msg.kind = glue_kinds[edge];
    if (in_group(to)) {
        rt_control.stage = to;
        last_result = FWP_OK;
        glue_message(to, &msg);
        result = last_result;
        rt_control.stage = from;
    } else {
        struct abi_header header = {msg.kind, ABI_EVENT_DATA, msg.direction,
                                    msg.more, msg.conn,       (uint32_t)msg.len};
        result = rt_outbox_put(header, msg.data);
    }
    if (result == FWP_FULL)
        rt_conn_refused(conn);
    return result;
}

int fwp_forward(struct fwp_msg *msg)
{
    return last_result = cross(edge_out(msg->direction), *msg);
}

int fwp_send(uint32_t conn, enum fwp_direction direction, const void *data, size_t len)
{
    struct fwp_msg msg = {(uint8_t *)data, len, conn, .direction = (uint8_t)direction};
    if (len > FWP_MAX_LEN || !in_group(stage_past(edge_out(msg.direction), msg.direction)))
        return fwp_forward(&msg);
    uint8_t copy[len + 1]; /* a stage may change what it is given, and data may be constant */
    msg.data = memcpy(copy, data, len);
    return fwp_forward(&msg);
}

int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len)
{
    return fwp_send(msg->conn, msg->direction == FWP_FORWARD ? FWP_REPLY : FWP_FORWARD, data, len);
}

int fwp_close(uint32_t conn)
{
    struct conn *open = rt_conn(conn);
    if (!open)
        return FWP_NO_CONN;
    struct abi_header header = {.event = ABI_EVENT_CLOSE, .direction = FWP_REPLY, .conn = conn};
    int result = rt_outbox_put(header, NULL);
    if (result == FWP_FULL)
        rt_conn_refused(open);
    return result;
}

void fwp_exit(void)
{
    if (!rt_started)
        rt_crash("fwp_exit was called in on_init, where there is no instance to end");
    rt_inbox_release();
    rt_outbox_put((struct abi_header){.event = ABI_EVENT_EXIT}, NULL);
    platform_yield();
}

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
    hook_all(HOOK_INIT, 0);
}

static void handle(struct abi_header *header)
{
    void *body = header + 1;
    switch (header->event) {
    case ABI_EVENT_DATA: {
        struct fwp_msg msg = {body, header->len, header->conn, .direction = header->direction,
                              .more = header->more};
        uint32_t edge = msg.direction == FWP_FORWARD ? first_stage : glue_stages;
        rt_control.stage = glue_stages; /* no stage sent this, so none is owed on_drain */
        cross(edge, msg);
        break;
    }
    case ABI_EVENT_OPEN:
        if (!rt_conn_add(header->conn, body))
            break;
        if (!glue_last_group)
            rt_outbox_put(*header, body);
        hook_all(HOOK_OPEN, header->conn);
        break;
    case ABI_EVENT_CLOSE:
        if (header->direction == FWP_REPLY || !glue_last_group)
            rt_outbox_put(*header, NULL);
        if (header->direction == FWP_FORWARD && rt_conn(header->conn)) {
            hook_all(HOOK_CLOSE, header->conn);
            rt_conn_remove(header->conn);
        }
        break;
    case ABI_EVENT_INIT:
        init(body, header->len);
        break;
    case ABI_EVENT_START:
        rt_started = true;
        rt_random_seed(body);
        rt_timers_start();
        hook_all(HOOK_START, 0);
        break;
    case ABI_EVENT_TIMER:
        rt_conn_drain();
        rt_timers_fire();
        break;
    }
}

/* Handles only what was there on entry, and stops while a handler can still send its longest
 * message. The host empties the outbox and enters again for the rest. */
void rt_run(void)
{
    rt_time_enter();
    uint32_t end = rt_inbox_end();
    struct abi_header *header;
    while (rt_outbox_has_room() && (header = rt_inbox_next(end))) {
        handle(header);
        rt_inbox_release();
    }
    rt_timers_report();
    platform_yield();
}
