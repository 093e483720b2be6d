/* A handler that takes its time. The query is how long each step takes, in milliseconds. */
#include "command.h"

#define PARTS 3

static uint32_t client;
static uint64_t step_ns, received;
static enum {
    ANSWER,
    STREAM,
    RESUME
} next;
static int parts_sent;

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    bool is_first_part = !received;
    client = msg->conn;
    step_ns = strtoull(request.query, NULL, 10) * 1000000;
    received += request.body_len;
    if (!strcmp(request.path, "/pause") && is_first_part) {
        next = RESUME;
        fwp_pause(client, FWP_FORWARD);
        fwp_set_timer(step_ns);
    } else if (!msg->more) {
        next = strcmp(request.path, "/stream") ? ANSWER : STREAM;
        fwp_set_timer(step_ns);
    }
}

static void on_timer(void)
{
    char text[32];
    if (next == RESUME) {
        fwp_resume(client, FWP_FORWARD);
    } else if (next == ANSWER) {
        fwp_respond(client, 200, NULL, text, (size_t)sprintf(text, "got %lu", received));
    } else {
        if (!parts_sent++)
            fwp_respond_start(client, 200, NULL, PARTS);
        fwp_respond_part(client, "x", 1, parts_sent < PARTS);
        if (parts_sent < PARTS)
            fwp_set_timer(step_ns);
    }
}

FWP_STAGE(.on_message = on_message, .on_timer = on_timer);
