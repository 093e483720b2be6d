/* Answers each HTTP request with the number of requests that this instance has had. */
#include <fwp.h>
#include <stdio.h>

static unsigned count;

static void on_message(struct fwp_msg *msg)
{
    char text[16];
    int len = snprintf(text, sizeof text, "%u\n", ++count);
    fwp_respond(msg->conn, 200, FWP_PAIRS("Content-Type", "text/plain"), text, len);
}

FWP_STAGE(.on_message = on_message);
