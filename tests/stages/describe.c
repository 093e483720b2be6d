/* Answers each request with its path, query and host, a line for each. */
#include <fwp.h>
#include <stdio.h>

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    const char *host = fwp_header(msg, "Host");
    char text[1024];
    int len = snprintf(text, sizeof text, "%.300s\n%.300s\n%.300s", request.path, request.query,
                       host ? host : "");
    fwp_respond(msg->conn, 200, NULL, text, (size_t)len);
}

FWP_STAGE(.on_message = on_message);
