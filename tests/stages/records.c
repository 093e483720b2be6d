/* An HTTP handler that also sends the host records of its own making, as a taken-over `http` could.
 *
 * /forge?CONN  sends the request's body as a record, for that connection, or with 0 for its own.
 * /flood?N     sends the body N times, numbered in `sent`, and answers when all have gone.
 * /hang        never answers.
 * /crash       crashes.
 * /NNN         answers with that status. Any other path gets that of the setting `status`.
 */
#include "runtime.h"
#include <stdlib.h>
#include <string.h>

static union {
    struct abi_response response;
    uint8_t bytes[ABI_RESPONSE_SIZE + ABI_MAX_ACCESS_TEXT];
} record;
static struct abi_header header = {.event = ABI_EVENT_RESPONSE};
static uint64_t flood_size;
static int usual_status = 200;

static void on_init(void)
{
    const char *status = fwp_setting("status");
    if (status)
        usual_status = atoi(status);
}

static void flood(void)
{
    for (; record.response.sent < flood_size; record.response.sent++) {
        /* Room is left for the timer's message and for the answer. */
        if (!rt_outbox_has_room(4 * sizeof record) || rt_outbox_put(header, &record) != FWP_OK)
            return fwp_set_timer(1000);
    }
    fwp_respond(header.conn, 200, NULL, NULL, 0);
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    uint32_t number = (uint32_t)strtoul(request.query, NULL, 10);
    memcpy(&record, request.body, request.body_len);
    header.len = (uint32_t)request.body_len;
    header.conn = msg->conn;
    if (!strcmp(request.path, "/flood")) {
        flood_size = number;
        return flood();
    }
    if (!strcmp(request.path, "/hang"))
        return fwp_log("hanging");
    if (!strcmp(request.path, "/crash"))
        __builtin_trap();
    if (!strcmp(request.path, "/forge")) {
        header.conn = number ? number : msg->conn;
        rt_outbox_put(header, &record);
    }
    int status = atoi(request.path + 1);
    fwp_respond(msg->conn, status ? status : usual_status, NULL, "hello", 5);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_timer = flood);
