/* Logs each stream's end and each "log" that it serves, and crashes when it is told to. */
#include "command.h"

static void on_message(struct fwp_msg *msg)
{
    if (is(msg, "log"))
        fwp_log("served");
    if (is(msg, "slowly crash")) {
        for (uint64_t end_ns = fwp_now_ns() + 20000000; fwp_now_ns() < end_ns;)
            continue;
        abort();
    }
    count(msg);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    (void)direction;
    fwp_log("ended");
    fwp_close(conn);
}

FWP_STAGE(.on_message = on_message, .on_end = on_end);
