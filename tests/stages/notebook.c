/* Uses storage, after `http`. rust_notebook has most of the same paths.
 *
 * Each line of a request's body is a write: `put NAME LENGTH SEED` or `delete NAME`. After those,
 * the path says what to do, and the query is its argument. */
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXT(conn) ((void *)(uintptr_t)(conn))
#define CONN(context) ((uint32_t)(uintptr_t)(context))
#define UNCACHED 20000 /* bytes: a value that is read from the host each time */

static long loaded = -1; /* the counter at the instance's start */
static bool saves_on_close;
static long syncs_waiting, most_syncs_waiting, ticks;

static void say(uint32_t conn, int status, long number)
{
    char text[24];
    fwp_respond(conn, status, NULL, text, (size_t)snprintf(text, sizeof text, "%ld", number));
}

/* Returns the result of the last write that failed, or FWP_OK. */
static int write_all(struct fwp_request request)
{
    static uint8_t value[FWP_MAX_VALUE + 1];
    char text[request.body_len + 1], name[2 * FWP_MAX_NAME];
    memcpy(text, request.body, request.body_len);
    text[request.body_len] = 0;
    int failure = FWP_OK;
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        size_t len, seed;
        if (sscanf(line, "put %s %zu %zu", name, &len, &seed) == 3) {
            for (size_t n = 0; n < len; n++)
                value[n] = (uint8_t)((seed + n) % 251);
            failure = fwp_storage_put(name, value, len) ?: failure;
        } else {
            failure = fwp_storage_delete(line + strlen("delete ")) ?: failure;
        }
    }
    return failure;
}

static void on_value(void *context, int result, const void *value, size_t len)
{
    if (result == FWP_OK && (((const char *)value)[len] || (uintptr_t)value % 16))
        fwp_fail("a value has no zero after it, or is not aligned");
    int status = result == FWP_OK ? 200 : result == FWP_NOT_FOUND ? 404 : 500;
    fwp_respond(CONN(context), status, NULL, value, len);
}

/* A line for each entry, with the sum of its value's bytes. The status is 206 if more follow. */
static void on_page(void *context, int result, const struct fwp_page *page)
{
    static char text[60000];
    size_t len = 0;
    for (const struct fwp_entry *entry = page->entries; entry < page->entries + page->count;
         entry++) {
        unsigned sum = 0;
        for (size_t n = 0; n < entry->len; n++)
            sum += ((const uint8_t *)entry->value)[n];
        len += (size_t)sprintf(text + len, "%s %zu %u\n", entry->name, entry->len, sum);
    }
    fwp_respond(CONN(context), result ? 500 : page->more ? 206 : 200, NULL, text, len);
}

/* The query is LIMIT,PREFIX,AFTER. */
static void list(uint32_t conn, const char *query, bool names_only)
{
    char text[200], *rest = strcpy(text, query);
    struct fwp_list list = {.limit = strtoul(rest, &rest, 10),
                            .names_only = names_only,
                            .on_page = on_page,
                            .context = CONTEXT(conn)};
    char *comma = strchr(rest + 1, ',');
    *comma = 0;
    list.prefix = rest + 1;
    list.after = comma[1] ? comma + 1 : NULL;
    fwp_storage_list(&list);
}

static void on_commit(void *context, int result)
{
    syncs_waiting--;
    say(CONN(context), result == FWP_OK ? 200 : result == FWP_FULL ? 507 : 500, most_syncs_waiting);
}

static void reply_after_commit(uint32_t conn)
{
    if (++syncs_waiting > most_syncs_waiting)
        most_syncs_waiting = syncs_waiting;
    fwp_storage_sync(on_commit, CONTEXT(conn));
}

static void on_count(void *context, int result, const void *value, size_t len)
{
    char text[24];
    (void)len;
    long count = (result == FWP_OK ? atol(value) : 0) + 1;
    fwp_storage_put("count", text, (size_t)snprintf(text, sizeof text, "%ld", count));
    say(CONN(context), 200, count);
}

/* A counter that takes two reads from the host, and keeps its state in a global between them. */
static long between_reads;

static void on_second_read(void *context, int result, const void *value, size_t len)
{
    static char text[UNCACHED];
    (void)result, (void)value, (void)len;
    snprintf(text, sizeof text, "%ld", between_reads + 1);
    fwp_storage_put("first", text, sizeof text);
    say(CONN(context), 200, between_reads + 1);
}

static void on_first_read(void *context, int result, const void *value, size_t len)
{
    char name[32];
    (void)len;
    between_reads = result == FWP_OK ? atol(value) : 0;
    snprintf(name, sizeof name, "absent-%ld", between_reads);
    fwp_storage_get(name, on_second_read, context);
}

static void on_response(void *context, const struct fwp_response *response)
{
    say(CONN(context), response->status, 0);
}

static void on_frame_count(void *context, int result, const void *value, size_t len)
{
    char text[24];
    len = (size_t)snprintf(text, sizeof text, "%ld", (result == FWP_OK ? atol(value) : 0) + 1);
    fwp_storage_put("count", text, len);
    fwp_websocket_send(CONN(context), FWP_TEXT, text, len, false);
}

static void on_frame(const struct fwp_websocket_msg *msg)
{
    fwp_storage_get("count", on_frame_count, CONTEXT(msg->conn));
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    const char *path = request.path;
    uint32_t conn = msg->conn;
    int result = write_all(request);
    if (fwp_is_websocket(msg)) {
        fwp_websocket_accept(conn, NULL, on_frame);
    } else if (!strcmp(path, "/get")) {
        if ((result = fwp_storage_get(request.query, on_value, CONTEXT(conn))))
            say(conn, 400, result);
    } else if (!strcmp(path, "/list") || !strcmp(path, "/names")) {
        list(conn, request.query, !strcmp(path, "/names"));
    } else if (!strcmp(path, "/sync")) {
        reply_after_commit(conn);
    } else if (!strcmp(path, "/sync-and-reply")) {
        reply_after_commit(0);
        say(conn, 200, result);
    } else if (!strcmp(path, "/count")) {
        fwp_storage_get("count", on_count, CONTEXT(conn));
    } else if (!strcmp(path, "/count-slowly")) {
        fwp_storage_get("first", on_first_read, CONTEXT(conn));
    } else if (!strcmp(path, "/loaded")) {
        say(conn, 200, loaded);
    } else if (!strcmp(path, "/tick")) {
        fwp_set_timer(1000);
        say(conn, 200, ticks);
    } else if (!strcmp(path, "/fetch")) {
        fwp_fetch(
            &(struct fwp_fetch){"origin", .on_response = on_response, .context = CONTEXT(conn)});
    } else if (!strcmp(path, "/pass")) {
        fwp_forward(msg);
    } else if (!strcmp(path, "/exit")) {
        say(conn, 200, result);
        fwp_exit();
    } else if (!strcmp(path, "/save-on-close")) {
        saves_on_close = true;
        say(conn, 200, result);
    } else if (!strcmp(path, "/crash")) {
        fwp_fail("asked to crash");
    } else if (strcmp(path, "/silent")) {
        say(conn, result ? 400 : 200, result);
    }
}

static void on_timer(void)
{
    ticks++;
}

static void on_loaded(void *context, int result, const void *value, size_t len)
{
    (void)context, (void)len;
    loaded = result == FWP_OK ? atol(value) : 0;
}

static void on_start(void)
{
    fwp_storage_get("count", on_loaded, NULL);
}

static void on_open(uint32_t conn)
{
    (void)conn;
    if (loaded < 0)
        fwp_fail("a connection opened before the state was loaded");
}

/* Writes more than an instance may have under way in calls, so that it needs further turns. */
static void on_close(uint32_t conn)
{
    static const char filler[FWP_MAX_VALUE];
    (void)conn;
    if (!saves_on_close)
        return;
    for (char name[] = "a"; *name <= 'z'; ++*name)
        fwp_storage_put(name, filler, sizeof filler);
    fwp_storage_put("closed", "yes", strlen("yes"));
}

static void on_init(void)
{
    if (fwp_setting("too_soon"))
        on_start();
}

FWP_STAGE(.on_init = on_init, .on_start = on_start, .on_open = on_open, .on_message = on_message,
          .on_close = on_close, .on_timer = on_timer);
