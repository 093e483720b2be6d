/* Counts messages in memory, and acts on the notice of its end as its `idle` setting says. */
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long count;
static char text[24];

static size_t write_count(void)
{
    return (size_t)snprintf(text, sizeof text, "%ld", count);
}

static bool is_to(const char *action)
{
    return !strcmp(fwp_setting("idle") ?: "", action);
}

static void on_loaded(void *context, int result, const void *value, size_t len)
{
    (void)context, (void)len;
    count = result == FWP_OK ? atol(value) : 0;
}

static void on_start(void)
{
    if (is_to("save"))
        fwp_storage_get("count", on_loaded, NULL);
}

static void on_message(struct fwp_msg *msg)
{
    count++;
    if (msg->kind == FWP_REQUEST)
        fwp_respond(msg->conn, 200, NULL, text, write_count());
    else
        fwp_reply(msg, text, write_count());
}

static void report(void);

static void on_response(void *context, const struct fwp_response *response)
{
    static int reports;
    (void)context;
    fwp_log("reported: %d", response->status);
    if (++reports < 2)
        report();
}

static void report(void)
{
    fwp_fetch(&(struct fwp_fetch){"origin", "POST", .body = text, .body_len = write_count(),
                                  .on_response = on_response});
}

/* Enough for several host calls, all of which the instance must be left to make. */
static void save(void)
{
    static const char filler[FWP_MAX_VALUE];
    for (char name[] = "a"; *name < 'e'; ++*name)
        fwp_storage_put(name, filler, sizeof filler);
    fwp_storage_put("count", text, write_count());
}

static void on_idle(void)
{
    fwp_log("idle after %ld", count);
    if (is_to("save"))
        save();
    if (is_to("report"))
        report();
}

FWP_STAGE(.on_start = on_start, .on_message = on_message, .on_idle = on_idle);
