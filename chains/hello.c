#include <fwp.h>
#include <stdio.h>

static void on_message(struct fwp_msg *msg)
{
    if (msg->more) /* more of a long body is coming */
        return;
    char text[128];
    int len = snprintf(text, sizeof text, "Hello, %.100s\n", fwp_request(msg).path + 1);
    fwp_respond(msg->conn, 200, FWP_PAIRS("Content-Type", "text/plain"), text, len);
}

FWP_STAGE(.on_message = on_message);
