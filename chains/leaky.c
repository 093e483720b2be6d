/* Has a bug on purpose, like Heartbleed: it echoes as many bytes as the query claims were sent. */
#include <fwp.h>
#include <stdlib.h>
#include <string.h>

static char buffer[256];

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    memcpy(buffer, request.body, request.body_len % sizeof buffer);
    fwp_respond(msg->conn, 200, NULL, buffer, strtoul(request.query, NULL, 10) % sizeof buffer);
}

FWP_STAGE(.on_message = on_message);
