/* Does not yield. */
#include "command.h"

static void spin(void)
{
    for (;;) /* the loop */
        ;
}

static void on_init(void)
{
    if (fwp_setting("in_init"))
        spin();
}

static void on_message(struct fwp_msg *msg)
{
    if (is(msg, "spin")) {
        say(msg->conn, "spinning");
        spin();
    }
    if (is(msg, "work")) {
        /* Its registers have to survive preemption. */
        double sum = 0;
        uint64_t steps = 0;
        for (uint64_t end = fwp_now_ns() + number(msg) * 1000000; fwp_now_ns() < end; steps++)
            sum += 0.5;
        say(msg->conn, "%s", sum * 2 == (double)steps ? "done" : "wrong");
        return;
    }
    count(msg);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
