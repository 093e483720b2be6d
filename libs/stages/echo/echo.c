/* The `echo` stage: sends each message back to the client. */
#include <fwp.h>

static void on_message(struct fwp_msg *msg)
{
    msg->direction = FWP_REPLY;
    fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message);
