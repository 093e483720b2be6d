/* Writes to its rings behind the runtime's back. */
#include "command.h"
#include <runtime.h>

static void put(struct abi_header header)
{
    memcpy(rt_outbox + rt_control.outbox_head * ABI_SLOT, &header, sizeof header);
    rt_control.outbox_head++;
}

/* Mostly small numbers, which get further than wild ones. */
static void scribble(volatile void *at, size_t len, unsigned *seed)
{
    for (size_t i = 0; i < len; i++)
        ((volatile uint8_t *)at)[i] = rand_r(seed) % 4 ? 0 : (uint8_t)(rand_r(seed) % 10);
}

static void on_message(struct fwp_msg *msg)
{
    uint32_t value = (uint32_t)number(msg);
    if (is(msg, "stall"))
        platform_yield();
    if (is(msg, "head") || is(msg, "tail")) {
        *(is(msg, "head") ? &rt_control.outbox_head : &rt_control.inbox_tail) = value;
        platform_yield();
    }
    if (is(msg, "length"))
        put((struct abi_header){0, ABI_EVENT_DATA, FWP_REPLY, 0, msg->conn, value});
    if (is(msg, "event"))
        put((struct abi_header){.event = (uint8_t)value});
    if (is(msg, "others"))
        for (uint32_t conn = 0; conn < value; conn++)
            if (conn != msg->conn)
                put((struct abi_header){0, ABI_EVENT_DATA, FWP_REPLY, 0, conn, 1});
    if (is(msg, "scribble")) {
        rt_inbox_release();
        if (value % 4 == 0)
            scribble(&rt_control, sizeof rt_control, &value);
        scribble(rt_outbox, 64 * ABI_SLOT, &value);
        scribble(rt_inbox, 64 * ABI_SLOT, &value);
        rt_control.outbox_head = (uint32_t)rand_r(&value) % 64;
        platform_yield();
    }
    count(msg);
}

FWP_STAGE(.on_message = on_message);
