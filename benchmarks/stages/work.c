/* The stage of bench_deadlines.py: does the work that a request asks for, and sends it back. */
#include "work.h"
#include <fwp.h>

static void on_message(struct fwp_msg *msg)
{
    work(msg->data);
    fwp_reply(msg, msg->data, msg->len);
}

FWP_STAGE(.on_message = on_message);
