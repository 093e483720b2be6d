/* Answers with its setting `word` and a count. With `fault`, it crashes in init or on a message. */
#include <fwp.h>
#include <stdio.h>
#include <string.h>

static unsigned seen;

static void crash_if(const char *when)
{
    const char *fault = fwp_setting("fault");
    if (fault && !strcmp(fault, when))
        __builtin_trap();
}

static void on_init(void)
{
    crash_if("init");
}

static void on_message(struct fwp_msg *msg)
{
    char line[128];
    crash_if("message");
    if (msg->len == 3 && !memcmp(msg->data, "log", 3))
        fwp_log("said by %s", fwp_setting("word"));
    if (msg->len == 5 && !memcmp(msg->data, "count", 5))
        fwp_count(msg->conn, FWP_FORWARD, 1, msg->len);
    fwp_reply(msg, line, snprintf(line, sizeof line, "%s %u", fwp_setting("word"), ++seen));
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
