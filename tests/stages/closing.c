/* Logs each stream's end and each "log" that it serves. It can be told to crash, or to take its
 * time over a stream's end. */
#include "command.h"

static uint64_t delay_at_end_ns;

static void spin(uint64_t duration_ns)
{
    for (uint64_t end_ns = fwp_now_ns() + duration_ns; fwp_now_ns() < end_ns;)
        continue;
}

static void on_message(struct fwp_msg *msg)
{
    if (is(msg, "log"))
        fwp_log("served");
    if (is(msg, "delay"))
        delay_at_end_ns = number(msg);
    if (is(msg, "slowly crash")) {
        spin(20000000);
        abort();
    }
    count(msg);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    (void)direction;
    spin(delay_at_end_ns);
    fwp_log("ended");
    fwp_close(conn);
}

FWP_STAGE(.on_message = on_message, .on_end = on_end);
