/* Passes a request's parts on as they come, but refuses the request at a part that ends in "!". */
#include <fwp.h>

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    if (request.body_len && request.body[request.body_len - 1] == '!')
        fwp_respond(msg->conn, 403, NULL, NULL, 0);
    else
        fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message);
