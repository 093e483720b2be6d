/* Answers each request with the number of visits to its path. */
#include "counter.pb.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void on_total(void *context, const struct fwp_call_result *result, const struct Total *total)
{
    uint32_t conn = (uint32_t)(uintptr_t)context;
    char text[24];
    if (result->status != FWP_CALL_OK)
        return (void)fwp_respond(conn, 502, NULL, result->error, strlen(result->error));
    fwp_respond(conn, 200, NULL, text, (size_t)sprintf(text, "%" PRIu64 "\n", total->count));
}

static void on_message(struct fwp_msg *msg)
{
    if (msg->more)
        return;
    struct fwp_call options = {.key = fwp_request(msg).path};
    int result =
        counter_Add(&options, &(struct Amount){.by = 1}, on_total, (void *)(uintptr_t)msg->conn);
    if (result != FWP_OK)
        fwp_respond(msg->conn, result == FWP_INVALID ? 414 : 503, NULL, "", 0);
}

FWP_STAGE(.on_message = on_message);
