/* Uses the processor, memory, the log and a timer as it is told. */
#include "command.h"

static uint32_t waiting;

static void on_timer(void)
{
    count(&(struct fwp_msg){.conn = waiting});
}

static void on_message(struct fwp_msg *msg)
{
    if (is(msg, "work")) { /* for so many milliseconds in which it was running */
        uint64_t left = number(msg) * 1000000;
        for (uint64_t last = fwp_now_ns(), now; (int64_t)left > 0; last = now)
            if ((now = fwp_now_ns()) - last < 20000)
                left -= now - last;
    } else if (is(msg, "fill")) { /* so many KiB more */
        for (uint64_t n = 0; n < number(msg); n++)
            __asm__ volatile("" : : "r"(memset(malloc(1024), 1, 1024)) : "memory");
    } else if (is(msg, "log")) {
        fwp_log("a line");
    } else if (is(msg, "timer")) {
        waiting = msg->conn;
        fwp_set_timer(number(msg) * 1000000);
    } else if (is(msg, "crash")) {
        abort();
    } else if (is(msg, "now")) {
        say(msg->conn, "%llu", (unsigned long long)fwp_now_ns());
        return;
    }
    count(msg);
}

static void on_init(void)
{
    size_t size = fwp_setting("snapshot") ? strtoul(fwp_setting("snapshot"), NULL, 10) : 1;
    __asm__ volatile("" : : "r"(memset(malloc(size), 1, size)) : "memory");
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_timer = on_timer);
