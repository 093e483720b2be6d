/* Makes the body of a request for /raw a host call, of the kind in its query, as a stage that has
 * been taken over could. The response is the answer, with the status 200 plus ten times its own. */
#include <calls.h>
#include <stdlib.h>
#include <string.h>

static void on_answer(const struct rt_answer *answer)
{
    fwp_respond(answer->tag, 200 + answer->status * 10, NULL, answer->data, answer->len);
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    if (!strcmp(request.path, "/raw"))
        rt_call((uint8_t)atoi(request.query), msg->conn, request.body, request.body_len, on_answer);
    else
        fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message);
