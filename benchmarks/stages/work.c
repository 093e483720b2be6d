#include "work.h"
#include <fwp.h>

static void on_message(struct fwp_msg *msg)
{
    work(msg->data);
    fwp_reply(msg, msg->data, msg->len);
}

FWP_STAGE(.on_message = on_message);
